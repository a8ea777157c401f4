"""torch's DataLoader over npy files, HDF5 and an ImageFolder."""

import importlib.util
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.model import CORES, PEERS, Contender, Data, Setting
from benchmarks.workloads.arrays import Arrays
from benchmarks.workloads.epochs import Batch, Expected, reading
from benchmarks.workloads.photos import SIDE

WORKERS_THAT_WAIT = 2 * CORES
"""Workers that read one sample at a time spend much of a cold epoch waiting for the disk."""


def npy_files(arrays: Arrays, setting: Setting) -> Data:
    return Data(arrays.folder(setting, "npy"), partial(_write_npy, arrays))


def over_npy(arrays: Arrays, setting: Setting, batch_size: int, limit: float) -> Contender:
    data = npy_files(arrays, setting)
    reader = partial(_read, NpyFiles(data.path, arrays.count), batch_size)
    return reading("DataLoader, npy files", reader, arrays, data, limit, environment=PEERS, shuffle="full")


def over_hdf5(arrays: Arrays, setting: Setting, batch_size: int, limit: float) -> Contender:
    data = Data(arrays.folder(setting, "hdf5"), partial(_write_hdf5, arrays))
    reader = partial(_read, _Hdf5Rows(data.path / "data.h5", arrays.count), batch_size)
    return reading("DataLoader, HDF5", reader, arrays, data, limit, environment=PEERS, shuffle="full")


def over_image_folder(expected: Expected, data: Data, batch_size: int, limit: float) -> Contender:
    reader = partial(_read_image_folder, data.path, batch_size)
    return reading("ImageFolder on the originals", reader, expected, data, limit, environment=PEERS, shuffle="full")


def image_folder(folder: Path) -> Any:
    import_torchvision()
    from torchvision import datasets, transforms

    # np.array in ToTensor's place: like the others, it delivers uint8.
    recipe = transforms.Compose([transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), np.array])
    return datasets.ImageFolder(folder, recipe)


def import_torchvision() -> None:
    """Beside a CPU-only torch its compiled detection operators cannot load, and the import fails for want of them.

    Nothing measured here calls them, so they are declared without an implementation.
    """
    import torch

    if "torchvision" in sys.modules:
        return
    try:
        torch.ops.load_library(next(Path(importlib.util.find_spec("torchvision").origin).parent.glob("_C*.so")))
    except OSError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    import torchvision  # noqa: F401


class NpyFiles:
    def __init__(self, path: Path, count: int) -> None:
        self._path, self._count = path, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:
        return np.load(f"{self._path}/{number:07}.npy"), number


class _Hdf5Rows:
    def __init__(self, path: Path, count: int) -> None:
        self._path, self._count = path, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> tuple[np.ndarray, int]:
        return self._rows[number], number

    @cached_property
    def _rows(self) -> Any:
        """Opened once in each worker."""
        import h5py

        return h5py.File(self._path)["samples"]


def _read(dataset: Any, batch_size: int, workers: int = WORKERS_THAT_WAIT) -> Iterator[Iterable[Batch]]:
    from torch.utils.data import DataLoader

    return repeat(DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, persistent_workers=True))


def _read_image_folder(folder: Path, batch_size: int) -> Iterator[Iterable[Batch]]:
    return _read(image_folder(folder), batch_size, CORES)


def _write_npy(arrays: Arrays, folder: Path) -> None:
    for sample, number in arrays:
        np.save(folder / f"{number:07}.npy", sample)


def _write_hdf5(arrays: Arrays, folder: Path) -> None:
    import h5py

    with h5py.File(folder / "data.h5", "w") as file:
        rows = file.create_dataset("samples", (arrays.count, *arrays.shape), arrays.dtype)
        for sample, number in arrays:
            rows[number] = sample
