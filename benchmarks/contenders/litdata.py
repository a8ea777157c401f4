"""LitData."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders.dataloader import import_torchvision
from benchmarks.harness.model import CORES, PEERS, Contender, Data, Setting
from benchmarks.workloads.arrays import Arrays
from benchmarks.workloads.epochs import Batch, reading
from benchmarks.workloads.photos import labelled, normalized


def over_arrays(arrays: Arrays, setting: Setting, batch_size: int, limit: float) -> Contender:
    write = partial(_optimize, partial(_array, arrays), range(arrays.count))
    data = Data(arrays.folder(setting, "litdata"), write, environment=PEERS)
    reader = partial(_read, data.path, batch_size)
    return reading("LitData", reader, arrays, data, limit, environment=PEERS, shuffle="chunks, and within each")


def convert(source: Path, out: Path) -> None:
    _optimize(_photo, labelled(source), out)


def read_back(folder: Path) -> tuple[int, Iterable[tuple[np.ndarray, int]]]:
    dataset = _litdata().StreamingDataset(str(folder))
    return len(dataset), map(dataset.__getitem__, range(len(dataset)))


def _litdata() -> Any:
    import_torchvision()
    import litdata

    return litdata


def _array(arrays: Arrays, number: int) -> tuple[np.ndarray, int]:
    return arrays[number]


def _photo(item: tuple[str, int]) -> tuple[np.ndarray, int]:
    return normalized(item[0]), item[1]


def _optimize(sample: Callable[[Any], Any], inputs: Sequence[Any], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = f"{cache}/chunks"
        os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = f"{cache}/data"
        # Forked workers do not import torch again, which would be start-up time.
        _litdata().optimize(
            sample, list(inputs), str(folder), chunk_bytes="64MB", num_workers=CORES, start_method="fork"
        )


def _read(folder: Path, batch_size: int) -> Iterator[Iterable[Batch]]:
    litdata = _litdata()
    # By default it decodes arrays in windows, and a shuffled epoch decodes each window many times over.
    dataset = litdata.StreamingDataset(str(folder), shuffle=True, batch_decode=0)
    # With persistent_workers, an epoch that follows an abandoned one repeats samples.
    return repeat(litdata.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=CORES))
