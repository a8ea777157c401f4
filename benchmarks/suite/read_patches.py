"""Random patches of volumes: tiles, HDF5 chunks and whole NIfTI files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.contenders import ours
from benchmarks.harness.model import CACHED, COLD, Benchmark, Contender, Data, Figures, Setting, Target, Trial, require

_PATCH, _TILE = 64, 32
_PATCHES, _NIFTI_PATCHES = 32, 2

Patch = tuple[int, tuple[int, ...], np.ndarray]
"""A volume's number, a corner in it, and the voxels from there."""


@dataclass(frozen=True)
class Volumes:
    side: int
    count: int

    def corners(self, seed: int, patches: int) -> list[tuple[int, tuple[int, ...]]]:
        corners = np.random.default_rng(seed).integers(self.side - _PATCH + 1, size=(patches, 3)).tolist()
        return [(number % self.count, tuple(corner)) for number, corner in enumerate(corners)]


def define(setting: Setting) -> Iterator[Benchmark]:
    small = Volumes(setting.scaled(256, 96), 8)
    tiles, chunks, nifti = _contenders(small, setting)
    large_tiles, large_chunks, _ = _contenders(Volumes(2 * small.side, 1), setting)
    goals = [(tiles, nifti, 0.2), (tiles, chunks, 1), (large_tiles, large_chunks, 1), (large_tiles, tiles, 1.25)]
    yield Benchmark(
        "read-patches",
        "Reading patches of volumes",
        f"{_PATCHES} random {_PATCH}³ patches ({_NIFTI_PATCHES} for NIfTI), one at a time on one thread, from eight "
        f"int16 volumes of {small.side}³ or one of {2 * small.side}³. shardkit has `--tile {_TILE}` and is read by "
        f"`ds.patches(...)[i]`; HDF5 has uncompressed {_TILE}³ chunks; nibabel loads the whole `.nii.gz`.",
        [tiles, large_tiles, chunks, large_chunks, nifti],
        ["ms_per_sample"],
        [
            Target(subject.name, "ms_per_sample", [other.name], at_most=goal, condition=condition)
            for condition in (COLD, CACHED)
            for subject, other, goal in goals
        ],
        [COLD, CACHED],
    )


def _contenders(volumes: Volumes, setting: Setting) -> list[Contender]:
    name = f"volumes-{volumes.side}"
    nifti = Data(setting.data / f"nifti-{name}", partial(_write_nifti, volumes))
    hdf5 = Data(setting.data / f"hdf5-{name}", partial(_write_hdf5, volumes))
    tiled = Data(setting.data / f"shardkit-{name}", partial(ours.convert, nifti.path, tile=_TILE), [nifti])
    readers = {"shardkit": (_from_tiles, tiled), "HDF5": (_from_hdf5, hdf5), "NIfTI": (_from_nifti, nifti)}
    return [
        Contender(f"{title}, {volumes.side}³", partial(_trials, partial(reader, volumes, data.path)), data)
        for title, (reader, data) in readers.items()
    ]


def _voxels(volume: int, corner: tuple[int, ...], side: int) -> np.ndarray:
    """A slope with six bits of noise, which depends on nothing but the place."""
    z, y, x = (axis.astype(np.uint32) for axis in np.ogrid[tuple(slice(start, start + side) for start in corner)])
    noise = (z * 73856093 ^ y * 19349663 ^ x * 83492791) * 2654435761 >> 26
    return (z + y + x + 100 * volume + noise).astype(np.int16)


def _write_nifti(volumes: Volumes, folder: Path) -> None:
    import nibabel

    for volume in range(volumes.count):
        image = nibabel.Nifti1Image(_voxels(volume, (0, 0, 0), volumes.side), np.eye(4))
        nibabel.save(image, folder / f"{volume}.nii.gz")


def _write_hdf5(volumes: Volumes, folder: Path) -> None:
    import h5py

    with h5py.File(folder / "volumes.h5", "w") as file:
        for volume in range(volumes.count):
            file.create_dataset(str(volume), data=_voxels(volume, (0, 0, 0), volumes.side), chunks=(_TILE,) * 3)


def _trials(opened: Callable[[int], Callable[[], list[Patch]]]) -> Iterator[Trial]:
    opened(0)()
    return (Trial(opened(seed), _check) for seed in count(1))


def _check(patches: list[Patch]) -> Figures:
    for volume, corner, voxels in patches:
        require(np.array_equal(voxels, _voxels(volume, corner, _PATCH)), f"the patch at {corner} is wrong")
    return {"samples": len(patches)}


def _box(corner: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(start, start + _PATCH) for start in corner)


def _from_tiles(volumes: Volumes, folder: Path, seed: int) -> Callable[[], list[Patch]]:
    import shardkit

    per_volume = _PATCHES // volumes.count
    per_sample = (seed + 1) * per_volume  # Indexing has no seed, so each trial goes on to new patches.
    patches = shardkit.open(folder).patches(_PATCH, per_sample=per_sample)
    positions = [position for position in range(len(patches)) if position % per_sample >= seed * per_volume]
    return lambda: [
        (int(patch["patch_row"]), tuple(patch["patch_start"]), patch["image"][..., 0])
        for patch in map(patches.__getitem__, positions)
    ]


def _from_hdf5(volumes: Volumes, folder: Path, seed: int) -> Callable[[], list[Patch]]:
    import h5py

    file, corners = h5py.File(folder / "volumes.h5"), volumes.corners(seed, _PATCHES)
    return lambda: [(volume, corner, file[str(volume)][_box(corner)]) for volume, corner in corners]


def _from_nifti(volumes: Volumes, folder: Path, seed: int) -> Callable[[], list[Patch]]:
    import nibabel

    return lambda: [
        (volume, corner, np.asarray(nibabel.load(folder / f"{volume}.nii.gz").dataobj)[_box(corner)].copy())
        for volume, corner in volumes.corners(seed, _NIFTI_PATCHES)
    ]
