"""Measuring the storage by itself, with no Loader, check or copy in the way, and emptying its page cache."""

import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from statistics import median_low
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import storage_errors
from shardkit.read.stored import StoredDataset
from shardkit.storage.buffers import Scratch
from shardkit.storage.local.descriptors import Descriptors
from shardkit.storage.local.direct import ALIGNMENT, supports_direct_io
from shardkit.storage.local.store import LocalStore
from shardkit.storage.ranges import Ranges, ReadHints

FilePaths = Iterable[str | os.PathLike[str]]
_MAPPED_AT_ONCE = 1 << 30
_MOST_CACHED_WHEN_COLD = 0.02
_MOST_REPEATS = 5
_REQUEST = 1 << 20
_LOCAL_THREADS, _REMOTE_THREADS = 16, 32
_MOST_REQUESTS = 1 << 18
ReadInto = Callable[[int, int, NDArray[np.uint8]], object]


def evict(paths: FilePaths) -> None:
    """Ask the system to forget these files' pages. It is only advice: confirm with `cached_share`."""
    if not hasattr(os, "posix_fadvise"):
        return
    for path in paths:
        with storage_errors(path, "read"), open(path, "rb") as file, suppress(OSError):
            with suppress(OSError):
                os.fsync(file.fileno())  # Pages that are not yet written are never dropped.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_share(paths: FilePaths) -> float | None:
    """The share of these files' pages that is in memory, or None where the system does not tell."""
    if sys.platform == "win32":
        return None
    cached = total = 0
    for path in paths:
        with storage_errors(path, "read"), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            # Of a file that one neither owns nor may write, Linux reports every page as cached.
            if os.geteuid() not in (0, status.st_uid) and not os.access(path, os.W_OK):
                return None
            for offset in range(0, status.st_size, _MAPPED_AT_ONCE):
                pages = _resident_pages(file.fileno(), offset, min(_MAPPED_AT_ONCE, status.st_size - offset))
                if pages is None:
                    return None
                cached, total = cached + int(pages.sum()), total + len(pages)
    return cached / total if total else 0.0


def _resident_pages(descriptor: int, offset: int, length: int) -> NDArray[np.bool_] | None:
    pages = np.zeros(-(-length // mmap.PAGESIZE), np.uint8)
    try:
        with mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=offset) as mapping:
            address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
            failed = ctypes.CDLL(None).mincore(address, ctypes.c_size_t(length), ctypes.c_void_p(pages.ctypes.data))
    except (OSError, AttributeError):
        return None
    return None if failed else pages & 1 == 1


@dataclass(frozen=True, order=True)
class Rate:
    samples_per_second: float
    bytes_per_second: float

    @classmethod
    def of(cls, samples: float, size: float, seconds: float) -> "Rate":
        return cls(samples / seconds, size / seconds)


class PageCache:
    """The page cache of the files under test. For remote files, which have none here, `paths` is empty."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self.doubt: str | None = None
        """Why a cold measurement may not have been cold."""

    def empty(self) -> None:
        evict(self._paths)
        if share := cached_share(self._paths):
            gc.collect()  # Mapped pages cannot be evicted, and the jobs of a stopped epoch may still hold a mapping.
            evict(self._paths)
            share = cached_share(self._paths)
        if share is None:
            self.doubt = "this system does not show whether the files left the page cache"
        elif share > _MOST_CACHED_WHEN_COLD:
            self.doubt = f"{share:.0%} of the data stayed in memory (a RAM disk, or another process reading it)"


def typical(measure: Callable[[float], Rate], seconds: float) -> Rate:
    """The median rate of as many runs as fit in the time, and at least one. `measure` is given the seconds left."""
    deadline, rates = perf_counter() + seconds, []
    while True:
        began = perf_counter()
        rates.append(measure(deadline - began))
        now = perf_counter()
        if len(rates) == _MOST_REPEATS or now + (now - began) > deadline:
            return median_low(rates)


def storage_rate(dataset: StoredDataset, shards: int, cache: PageCache, in_order: bool, seconds: float) -> Rate:
    """The rate of cold reads from the first shards: large reads in order, or sample-sized ones at random offsets."""
    length = _REQUEST if in_order else min(dataset.locator.sample_bytes, _REQUEST)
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

    def drain(read: ReadInto, queue: Iterator[tuple[int, int, int]], deadline: float) -> int:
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
        return Rate.of(size / dataset.locator.sample_bytes, size, perf_counter() - began)

    with _reader(dataset, scratch) as read, ThreadPoolExecutor(threads) as pool:
        return typical(measure, seconds)


@contextmanager
def _reader(dataset: StoredDataset, scratch: Scratch) -> Iterator[ReadInto]:
    """The plainest way to read the shards: direct I/O where there is that, else the store's reader."""
    store = dataset.shard_store
    if isinstance(store, LocalStore) and supports_direct_io(dataset.shard_path(0)):
        names = [shard.name for shard in dataset.manifest.shards]
        with closing(Descriptors(store.path, names, dataset.shard_sizes.tolist(), keep=True)) as files:
            files.extra_flags = os.O_DIRECT
            yield partial(_read_sectors, files, scratch)
        return
    with closing(dataset.locator.reader(ReadHints(long_lived=True))) as reader:
        start = np.zeros(1, np.int64)
        yield lambda file, offset, out: reader.read(Ranges(*np.array([[file], [offset], [len(out)]])), out, start)


def _read_sectors(files: Descriptors, scratch: Scratch, file: int, offset: int, out: NDArray[np.uint8]) -> None:
    length = offset % ALIGNMENT + len(out)
    with files.opened(file) as descriptor, storage_errors(files.path(file), "read"):
        os.preadv(descriptor, [scratch.get(length + -length % ALIGNMENT).data], offset - offset % ALIGNMENT)
