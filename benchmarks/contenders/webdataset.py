"""WebDataset: its reader under a DataLoader, and its TarWriter."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np

from benchmarks.harness.model import CORES, PEERS, Contender, Data
from benchmarks.workloads.arrays import Arrays
from benchmarks.workloads.epochs import Batch, reading

_BUFFER = 1000
_BUFFER_BYTES = 150_000_000


def shuffle_buffer(arrays: Arrays) -> int:
    """The usual 1,000 samples, or fewer where filling it would take much of the epoch."""
    return _BUFFER if _BUFFER * arrays.sample_bytes < 2 * _BUFFER_BYTES else round(_BUFFER_BYTES / arrays.sample_bytes)


def over_tar(arrays: Arrays, shards: Data, batch_size: int, limit: float) -> Contender:
    buffer = shuffle_buffer(arrays)
    reader, shuffle = partial(_read, shards.path, batch_size, buffer), f"shards, buffer of {buffer:,}"
    return reading("WebDataset", reader, arrays, shards, limit, environment=PEERS, shuffle=shuffle)


def write_shard(path: Path, samples: Iterable[tuple[np.ndarray, int]]) -> None:
    import webdataset

    with open(path, "wb") as file, webdataset.TarWriter(file) as writer:
        for number, (pixels, label) in enumerate(samples):
            writer.write({"__key__": f"{path.stem}-{number:07}", "npy": pixels, "cls": label})


def _read(folder: Path, batch_size: int, buffer: int) -> Iterator[Iterable[Batch]]:
    return read([str(path) for path in sorted(folder.glob("*.tar"))], batch_size, buffer)


def read(shards: list[str], batch_size: int, buffer: int) -> Iterator[Iterable[Batch]]:
    import torch
    import webdataset
    from torch.utils.data import DataLoader

    samples = webdataset.WebDataset(shards, shardshuffle=100, select_files=lambda name: not name.endswith(".json"))
    pairs = samples.shuffle(buffer).decode().to_tuple("npy;array.npy", "cls")
    # torch's collation builds each batch in shared memory, which saves a copy.
    batches = pairs.batched(batch_size, collation_fn=torch.utils.data.default_collate)
    return repeat(DataLoader(batches, batch_size=None, num_workers=CORES, persistent_workers=True))
