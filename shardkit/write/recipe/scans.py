"""Puts a sample's scans on one voxel grid, turns and resamples them, and keeps the affine of the stored grid.

A scan's field `affine` or `NAME_affine` describes its file. `grid_affine` or `NAME_grid_affine` describes the stored
voxels, and is there wherever an option changes the grid.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, UsageError, import_extra
from shardkit.options import PixelOptions
from shardkit.pixels.decode import check_size
from shardkit.pixels.geometry import ResolvedGeometry
from shardkit.pixels.resize import resize_box
from shardkit.sources.samples import SourceSample, Volume
from shardkit.sources.shards.values import StoredValue
from shardkit.write.recipe.assign import geometry_of, is_mask
from shardkit.write.recipe.pixels import show_size
from shardkit.write.recipe.values import located, named_in

Affine = NDArray[np.float64]
_SAME_PLACE = 0.1  # Of a voxel. Programs round an affine when they save it.
_SAME_NUMBER = 1e-4


@dataclass(frozen=True)
class _Scan:
    name: str
    value: Volume | StoredValue
    is_mask: bool
    affine: Affine | None
    """Of the voxels as they are in `value`. None if it is not known."""
    key: str | None
    """The sample's field that holds the affine of its file."""

    @property
    def size(self) -> tuple[int, ...]:
        return (self.value.voxels if isinstance(self.value, Volume) else self.value).shape[:3]

    def volume(self) -> Volume:
        if isinstance(value := self.value, Volume):
            return value
        voxels = value.unpacked().reshape(*self.size, -1)
        return Volume(value.shard.path, voxels, original_size=value.measures.original_size)


def on_one_grid(sample: SourceSample, options: PixelOptions, origin: str) -> SourceSample:
    """The sample with its scans aligned with each other, turned to `--orient` and resampled to `--spacing`."""
    asked = options.orient or options.spacing
    scans = _scans_in(sample, options)
    if all(scan.affine is None for scan in scans):
        if asked and (scans or all(value is not None for value in sample.values())):
            raise UsageError(
                f"{options.given(['orient', 'spacing'])[0]} is for NIfTI scans, and {origin} has none whose grid is "
                "known. Leave it out, or convert the NIfTI files."
            )
        return sample
    scans += list(_followers(sample, scans, options, origin)) if asked else []
    sample, leads = dict(sample), list[_Scan]()
    for found in sorted(map(_with_whole_ids, scans), key=lambda scan: (scan.affine is None, scan.is_mask)):
        try:
            scan = _aligned(found, leads)
            if scan.key and scan.value is not found.value:
                sample[_grid_key(scan.key) if _grid_key(scan.key) in sample else scan.key] = scan.affine
            if not (leads and scan.is_mask):
                leads.append(scan)
            scan = _regridded(scan, options) if asked else scan
        except BadSampleError as error:
            raise located(error, origin, found.name, found.value) from error
        sample[scan.name] = scan.value
        if scan.key and (asked or geometry_of(options).axes):
            sample[_grid_key(scan.key)] = scan.affine
    return sample


def is_grid_affine(name: str) -> bool:
    return name == "grid_affine" or name.endswith("_grid_affine")


def moved_affine(affine: Affine, layout: ResolvedGeometry) -> Affine:
    """The affine of a grid after a resize, crop or pad."""
    scales = np.divide(layout.source, layout.resized)
    return affine @ _resampling(scales, scales * layout.offset)


def unaligned_notices(probes: Sequence[tuple[str, SourceSample]]) -> Iterator[str]:
    """A notice for the first scan that stays on another grid than its partner."""
    for origin, sample in probes:
        others = [key for key in map(str, sample) if key.endswith("_affine") and not is_grid_affine(key)]
        for key in others if _is_affine(sample.get("affine")) else ():
            if _is_affine(sample[key]) and not np.allclose(sample[key], sample["affine"], atol=0.01, equal_nan=True):
                yield (
                    f"{origin}: {key} differs from affine, and the scans are paired as their voxels lie in the files. "
                    "Check that they match with `shardkit preview`."
                )
                return


def _is_affine(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.shape == (4, 4) and value.dtype.kind == "f"


def _grid_key(key: str) -> str:
    return key.removesuffix("affine") + "grid_affine"


def _scans_in(sample: Mapping[str, Any], options: PixelOptions) -> list[_Scan]:
    scans: list[_Scan] = []
    for name, value in sample.items():
        if isinstance(value, Volume):
            keys = [
                key
                for key in sample
                if _is_affine(sample[key]) and sample[key] is value.affine and key.endswith("affine")
            ]
            scans.append(_Scan(name, value, is_mask(name, options), value.affine, next(iter(keys), None)))
        elif isinstance(value, StoredValue) and (value.field.axes or "").startswith("d"):
            taken = [scan.key for scan in scans]
            keys = [key for key in (f"{name}_affine", "affine") if _is_affine(sample.get(key)) and key not in taken]
            key, is_as_in_file = next(iter(keys), None), value.measures.original_size == value.shape[:3]
            affine = sample.get(_grid_key(key), sample[key] if is_as_in_file else None) if key else None
            scans.append(_Scan(name, value, value.field.is_mask, affine, key))
    return scans


def _followers(sample: SourceSample, scans: Sequence[_Scan], options: PixelOptions, origin: str) -> Iterator[_Scan]:
    """The masks and images that come as bare arrays, and so must be turned and resampled with the scans."""
    sizes = {scan.name: scan.size for scan in scans}
    spatial = [name for name, role in named_in(options) if role.is_spatial]
    for name, value in sample.items():
        if name in sizes or value is None or not (is_mask(name, options) or name in spatial):
            continue
        if not (isinstance(value, np.ndarray) and value.ndim <= 4 and value.shape[:3] in sizes.values()):
            raise UsageError(
                f"{origin}: {name!r} cannot follow --orient or --spacing, since it is neither a NIfTI scan nor an "
                "array of the scan's size. Leave it out with --fields."
            )
        yield _Scan(name, Volume(origin, value.reshape(*value.shape[:3], -1)), is_mask(name, options), None, None)


def _with_whole_ids(scan: _Scan) -> _Scan:
    """A mask without the error that a file's scale and offset leave in its ids."""
    if not (scan.is_mask and isinstance(volume := scan.value, Volume) and volume.voxels.dtype.kind == "f"):
        return scan
    ids = np.rint(volume.voxels)
    with np.errstate(invalid="ignore"):
        is_whole = np.abs(ids - volume.voxels).max() <= _SAME_NUMBER + min(volume.step / 2, 0.25)
    return replace(scan, value=replace(volume, voxels=ids)) if is_whole else scan


def _aligned(scan: _Scan, leads: Sequence[_Scan]) -> _Scan:
    """The scan on the grid of one of the earlier ones. An image of another size keeps a grid of its own."""
    for lead in leads:
        if scan.affine is None and scan.size == lead.size:
            return replace(scan, affine=lead.affine)
        if scan.affine is None or lead.affine is None:
            continue
        if scan.size == lead.size and np.array_equal(scan.affine, lead.affine, equal_nan=True):
            return scan
        corners = np.array([(*corner, 1) for corner in product(*((0, length - 1) for length in lead.size))]).T
        for order, flips in product(permutations(range(3)), product((False, True), repeat=3)):
            if tuple(scan.size[axis] for axis in order) == lead.size:
                gaps = (scan.affine @ _turning(scan.size, order, flips) - lead.affine) @ corners
                if np.abs(gaps).max() <= _SAME_PLACE * _spacing(lead.affine).min():
                    is_turned = order != (0, 1, 2) or any(flips)
                    return replace(_turned(scan, order, flips), affine=lead.affine) if is_turned else scan
    for lead in leads:
        if scan.affine is None or lead.affine is None:
            continue
        if scan.size == lead.size and _states_no_place(scan) and not np.array_equal(lead.affine, np.eye(4)):
            return replace(scan, affine=lead.affine)
        if scan.is_mask or scan.size == lead.size:
            raise BadSampleError(
                f"its grid ({_describe(scan)}) is not that of {lead.name!r} ({_describe(lead)}), and no flip or swap "
                "of axes makes it so. Correct its affine, or resample it with nibabel.processing.resample_from_to."
            )
    return scan


def _states_no_place(scan: _Scan) -> bool:
    """Whether its affine is what programs write for a bare array: unit steps, from zero or around it."""
    if scan.affine is None or not np.array_equal(np.abs(scan.affine[:3, :3]), np.eye(3)):
        return False
    offsets = np.abs(scan.affine[:3, 3])
    return not offsets.any() or np.array_equal(2 * offsets + 1, scan.size)


def _describe(scan: _Scan) -> str:
    assert scan.affine is not None
    return f"{show_size(scan.size)} with the affine {(scan.affine[:3].round(3) + 0).tolist()}"


def _regridded(scan: _Scan, options: PixelOptions) -> _Scan:
    affine = scan.affine
    if affine is None or not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise BadSampleError("it has no affine that gives each axis a direction and a spacing. Correct its header.")
    volume = scan.volume()
    scan = replace(scan, value=replace(volume, original_size=volume.original_size or scan.size))
    if options.orient:
        turns = import_extra("nibabel", "nifti", "--orient").orientations
        turn = turns.ornt_transform(turns.io_orientation(affine), turns.axcodes2ornt(options.orient))
        order = turn[:, 0].argsort()
        scan = _turned(scan, order.tolist(), (turn[order, 1] < 0).tolist())
    return _respaced(scan, options) if options.spacing else scan


def _turned(scan: _Scan, order: Sequence[int], flips: Sequence[bool]) -> _Scan:
    """The scan with its axes in this order, and then those reversed that `flips` marks."""
    assert scan.affine is not None
    volume = scan.volume()
    voxels = np.flip(volume.voxels.transpose(*order, 3), tuple(np.flatnonzero(flips).tolist()))
    turned = replace(volume, voxels=np.ascontiguousarray(voxels))
    return replace(scan, value=turned, affine=scan.affine @ _turning(scan.size, order, flips))


def _respaced(scan: _Scan, options: PixelOptions) -> _Scan:
    """The scan at exactly `--spacing`, from the same corner. The far sides move by up to half a new voxel."""
    assert scan.affine is not None and options.spacing
    volume, scales = scan.volume(), options.spacing / _spacing(scan.affine)
    scales[np.abs(scales - 1) < _SAME_NUMBER] = 1
    size = tuple(max(round(length), 1) for length in (scan.size / scales).tolist())
    if math.prod(size) > math.prod(scan.size):
        check_size(size, volume.voxels.shape[3], options.max_pixels)
    extent = np.minimum(size * scales, np.multiply(2, scan.size))  # One new voxel may be far larger than the scan.
    overhangs = np.ceil(extent - scan.size).clip(0).astype(int).tolist()
    voxels = np.pad(volume.voxels, [(0, overhang) for overhang in (*overhangs, 0)], "edge")
    how = "nearest" if scan.is_mask else geometry_of(options).interpolation
    voxels = resize_box(voxels, size, (0, 0, 0, *extent.tolist()), how)
    return replace(scan, value=replace(volume, voxels=voxels), affine=scan.affine @ _resampling(scales, np.zeros(3)))


def _spacing(affine: Affine) -> NDArray[np.float64]:
    return np.linalg.norm(affine[:3, :3], axis=0)


def _turning(size: Sequence[int], order: Sequence[int], flips: Sequence[bool]) -> Affine:
    """Takes the indices of a turned scan to those that it had."""
    matrix = np.diag([0.0, 0.0, 0.0, 1.0])
    for new, (old, is_flipped) in enumerate(zip(order, flips, strict=True)):
        matrix[old, [new, 3]] = (-1, size[old] - 1) if is_flipped else (1, 0)
    return matrix


def _resampling(scales: NDArray[np.float64], corner: NDArray[np.float64]) -> Affine:
    """Takes the indices of voxels `scales` times as large, which start at `corner`, to the old indices."""
    matrix = np.diag([*scales, 1.0])
    matrix[:3, 3] = corner + (scales - 1) / 2  # An index stands for the centre of its voxel.
    return matrix
