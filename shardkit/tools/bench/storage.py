"""The storage's own limits on a dataset's files, with no Loader, check or copy in the way."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import storage_errors
from shardkit.read.stored import StoredDataset
from shardkit.storage.buffers import Scratch
from shardkit.storage.descriptors import Descriptors
from shardkit.storage.local import LocalStore
from shardkit.storage.local_reader import ALIGNMENT, supports_direct_io
from shardkit.storage.store import Ranges, ReadHints
from shardkit.tools.bench.rates import Cache, Rate, typical

_REQUEST = 1 << 20
_LOCAL_THREADS, _REMOTE_THREADS = 16, 32
_MOST_REQUESTS = 1 << 18

Read = Callable[[int, int, NDArray[np.uint8]], object]


def storage_rate(dataset: StoredDataset, shards: int, cache: Cache, in_order: bool, seconds: float) -> Rate:
    """Cold reads of the first shards: large ones in order, or ones of a sample's size at random places."""
    length = _REQUEST if in_order else min(dataset._sample_bytes, _REQUEST)
    counts = -(-dataset.shard_sizes[:shards] // length)
    total = int(counts.sum())
    count = min(total, _MOST_REQUESTS)
    numbers = np.arange(count) if in_order else np.random.default_rng(0).choice(total, count, replace=False)
    files = np.searchsorted(np.cumsum(counts), numbers, side="right")
    offsets = (numbers - (np.cumsum(counts) - counts)[files]) * length
    lengths = np.minimum(length, dataset.shard_sizes[files] - offsets)
    requests = list(zip(files.tolist(), offsets.tolist(), lengths.tolist(), strict=True))
    threads = _LOCAL_THREADS if isinstance(dataset.shard_store, LocalStore) else _REMOTE_THREADS
    scratch = Scratch(for_direct_io=True)

    def drain(read: Read, queue: Iterator[tuple[int, int, int]], deadline: float) -> int:
        size = 0
        for file, offset, wanted in queue:
            read(file, offset, scratch.get(2 * _REQUEST)[:wanted])
            size += wanted
            if perf_counter() > deadline:
                break
        return size

    def measure(left: float) -> Rate:
        cache.empty()
        queue, began = iter(requests), perf_counter()
        size = sum(work.result() for work in [pool.submit(drain, read, queue, began + left) for _ in range(threads)])
        return Rate.of(size / dataset._sample_bytes, size, perf_counter() - began)

    with _reader(dataset, scratch) as read, ThreadPoolExecutor(threads) as pool:
        return typical(measure, seconds)


@contextmanager
def _reader(dataset: StoredDataset, scratch: Scratch) -> Iterator[Read]:
    store = dataset.shard_store
    if isinstance(store, LocalStore) and supports_direct_io(dataset.shard_path(0)):
        names = [shard.name for shard in dataset.manifest.shards]
        with closing(Descriptors(store.path, names, dataset.shard_sizes.tolist(), keep=True)) as files:
            files.extra_flags = os.O_DIRECT
            yield partial(_read_sectors, files, scratch)
        return
    with closing(dataset.reader(ReadHints(long_lived=True))) as reader:
        start = np.zeros(1, np.int64)
        yield lambda file, offset, out: reader.read(Ranges(*np.array([[file], [offset], [len(out)]])), out, start)


def _read_sectors(files: Descriptors, scratch: Scratch, file: int, offset: int, out: NDArray[np.uint8]) -> None:
    length = offset % ALIGNMENT + len(out)
    descriptor = files.acquire(file)
    try:
        with storage_errors(files.path(file), "read"):
            os.preadv(descriptor, [scratch.get(length + -length % ALIGNMENT).data], offset - offset % ALIGNMENT)
    finally:
        files.release(file, descriptor)
