"""Real scans and their masks, compressed without loss: their size, and random patches from them."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import ours
from benchmarks.harness.model import CACHED, COLD, Benchmark, Contender, Data, Figures, Setting, Target, Trial, require

_PATCH, _TILE = 64, 32
_BATCH = 8
_MOST_SCANS = 8
_PATCHES_A_SCAN = 16
_STRIDE = 9  # Of the voxels that are kept for checking. Keeping all would time page faults.
_FIELDS = ("image", "mask")

Patch = tuple[int, list[int], list[np.ndarray]]
"""A scan's number, a corner in it, and the voxels of its image and its mask from there."""
Reader = Callable[[Path, int], Callable[[], list[Patch]]]


def define(setting: Setting) -> Iterator[Benchmark]:
    arrays = Data(setting.data / "scans", partial(_write_arrays, setting.scans))
    hdf5 = Data(setting.data / "hdf5-scans", partial(_write_hdf5, arrays.path), [arrays])
    tiled = Data(setting.data / "shardkit-scans", partial(_write_shards, arrays.path, "zstd"), [arrays])
    tighter = Data(setting.data / "shardkit-scans-9", partial(_write_shards, arrays.path, "zstd:9"), [arrays])
    readers = {"shardkit Loader": (_from_loader, tiled), "shardkit `ds[i]`": (_from_tiles, tiled)}
    peer = "HDF5, gzip and shuffle"
    others = {"shardkit Loader, `zstd:9`": (_from_loader, tighter), peer: (_from_hdf5, hdf5)}
    yield Benchmark(
        "read-compressed",
        "Compressed scans",
        f"{_PATCHES_A_SCAN} random {_PATCH}³ patches of each real scan and its mask, on one thread. shardkit has "
        f"`--tile {_TILE} --compress zstd`, and its Loader has batches of {_BATCH} and `threads=1`. All deliver "
        f"the stored types. HDF5 has {_TILE}³ "
        "chunks, shuffle, gzip at h5py's level 4, and no chunk cache, as with more scans than a cache holds. Sizes "
        "count every file.",
        [
            Contender(name, partial(_trials, reader, data.path, arrays.path), data, [arrays])
            for name, (reader, data) in (readers | others).items()
        ],
        ["samples_per_s", "ms_per_sample", "file_mb"],
        [
            Target("shardkit Loader", "file_mb", [peer], at_most=1.1),
            *(
                Target(name, "samples_per_s", [peer], at_least=3, condition=condition)
                for condition in (COLD, CACHED)
                for name in readers
            ),
        ],
        [COLD, CACHED],
    )


def _write_arrays(scans: Path | None, folder: Path) -> None:
    """The scans in one type, int16 if that holds them all, so that both formats are given the same bytes."""
    import nibabel

    require(scans, "give a folder of scans with --scans")
    paths = sorted(scans.glob("images/[!.]*.nii*"))[:_MOST_SCANS]
    require(paths, f"there is no NIfTI file in {scans / 'images'}")
    images = [np.asarray(nibabel.load(path).dataobj) for path in paths]
    dtype = np.int16 if all(np.array_equal(image, image.astype(np.int16)) for image in images) else np.float32
    for number, (path, image) in enumerate(zip(paths, images, strict=True)):
        mask = np.asarray(nibabel.load(scans / "masks" / path.name).dataobj)
        require(image.shape == mask.shape and min(image.shape) >= _PATCH, f"{path} is too small, or unlike its mask")
        for field, array in zip(_FIELDS, (image.astype(dtype), mask.astype(np.uint8)), strict=True):
            (folder / field).mkdir(exist_ok=True)
            np.save(folder / field / f"{number}.npy", np.ascontiguousarray(array))


@cache
def _scans(arrays: Path) -> list[dict[str, np.ndarray]]:
    names = sorted(path.name for path in (arrays / "image").iterdir())
    return [{field: np.load(arrays / field / name, mmap_mode="r") for field in _FIELDS} for name in names]


def _write_shards(arrays: Path, compress: str, folder: Path) -> None:
    ours.convert(_scans(arrays), folder, axes="dhw", tile=_TILE, compress=compress, workers=1)


def _write_hdf5(arrays: Path, folder: Path) -> None:
    import h5py

    with h5py.File(folder / "scans.h5", "w") as file:
        for number, scan in enumerate(_scans(arrays)):
            for field, array in scan.items():
                file.create_dataset(f"{number}/{field}", data=array, chunks=(_TILE,) * 3, compression=4, shuffle=True)


def _trials(opened: Reader, folder: Path, arrays: Path) -> Iterator[Trial]:
    opened(folder, 0)()
    return (Trial(opened(folder, seed), partial(_check, folder, arrays)) for seed in count(1))


def _check(folder: Path, arrays: Path, patches: list[Patch]) -> Figures:
    for number, corner, found in patches:
        expected = _kept(*(array[_box(corner)] for array in _scans(arrays)[number].values()))
        require(all(map(np.array_equal, found, expected)), f"the patch at {corner} is wrong")
    return {"samples": len(patches), "file_bytes": sum(path.stat().st_size for path in folder.iterdir())}


def _kept(*patches: np.ndarray) -> list[np.ndarray]:
    return [patch[::_STRIDE, ::_STRIDE, ::_STRIDE].copy() for patch in patches]


def _box(corner: list[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + _PATCH) for start in corner)


@cache
def _loader(folder: Path) -> Any:
    import shardkit
    from shardkit.torch import IOOptions, Loader

    patches = shardkit.open(folder).patches(_PATCH, per_sample=_PATCHES_A_SCAN)
    return Loader(patches, _BATCH, shuffle=True, dtype="stored", io=IOOptions(threads=1))


def _from_loader(folder: Path, seed: int) -> Callable[[], list[Patch]]:
    loader = _loader(folder)
    loader.set_epoch(seed)
    return lambda: [
        (row, corner, _kept(image[0], mask))
        for batch in loader
        for row, corner, image, mask in zip(
            batch["patch_row"].tolist(),
            batch["patch_start"].tolist(),
            batch["image"].numpy(),
            batch["mask"].numpy(),
            strict=True,
        )
    ]


def _from_tiles(folder: Path, seed: int) -> Callable[[], list[Patch]]:
    import shardkit

    per_sample = (seed + 1) * _PATCHES_A_SCAN  # Indexing has no seed, so each trial goes on to new patches.
    patches = shardkit.open(folder).patches(_PATCH, per_sample=per_sample)
    positions = [position for position in range(len(patches)) if position % per_sample >= seed * _PATCHES_A_SCAN]
    return lambda: [
        (int(patch["patch_row"]), patch["patch_start"].tolist(), _kept(patch["image"][..., 0], patch["mask"]))
        for patch in map(patches.__getitem__, positions)
    ]


def _from_hdf5(folder: Path, seed: int) -> Callable[[], list[Patch]]:
    import h5py

    file, rng = h5py.File(folder / "scans.h5", rdcc_nbytes=0), np.random.default_rng(seed)
    scans = [[file[f"{number}/{field}"] for field in _FIELDS] for number in range(len(file))]
    corners = [
        (number, rng.integers(np.array(scans[number][0].shape) - _PATCH + 1).tolist())
        for number in list(range(len(scans))) * _PATCHES_A_SCAN
    ]
    return lambda: [(number, at, _kept(*(array[_box(at)] for array in scans[number]))) for number, at in corners]
