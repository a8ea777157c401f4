"""The usual conversion script: joblib, Pillow, NumPy and WebDataset's TarWriter. And Pillow's decoding alone."""

import io
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.contenders.webdataset import write_shard
from benchmarks.harness.model import CORES, Trial
from benchmarks.workloads.photos import labelled, normalized

_SHARDS = 4 * CORES

Items = list[tuple[str, int]]


def convert(source: Path, out: Path) -> None:
    out.mkdir()
    _in_parallel(partial(_write, out), source)


def read_back(folder: Path) -> tuple[int, Iterable[tuple[np.ndarray, int]]]:
    def members() -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
        for path in sorted(folder.iterdir()):
            with tarfile.open(path) as shard:
                yield from ((shard, member) for member in shard)

    contents = (shard.extractfile(member).read() for shard, member in members())
    samples = ((np.load(io.BytesIO(next(contents))), int(label)) for label in contents)
    return sum(member.name.endswith(".npy") for _, member in members()), samples


def decoding_trials(source: Path, few: Path) -> Iterator[Trial]:
    _in_parallel(_decode, few)
    return repeat(Trial(partial(_in_parallel, _decode, source), lambda counts: {"samples": sum(counts)}))


def _in_parallel(work: Callable[[int, Items], Any], source: Path) -> list[Any]:
    from joblib import Parallel, delayed

    items = labelled(source)
    return Parallel(CORES)(delayed(work)(shard, items[shard::_SHARDS]) for shard in range(_SHARDS))


def _write(out: Path, shard: int, items: Items) -> None:
    write_shard(out / f"{shard:05}.tar", ((normalized(path), label) for path, label in items))


def _decode(shard: int, items: Items) -> int:
    for path, _ in items:
        Image.open(path).load()
    return len(items)
