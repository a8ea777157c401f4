"""Ranges of local files, through the page cache or by direct IO."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import ShardkitError, StorageError, storage_error
from shardkit.storage.buffers import Scratch, allocate
from shardkit.storage.descriptors import Descriptors
from shardkit.storage.spans import join_ranges
from shardkit.storage.store import Int64s, RangeReader, Ranges, ReadHints

ALIGNMENT = 4096  # Direct IO needs offset, length and address aligned to the sector, which is at most this.
_MAX_READ = 2 << 20
_MAX_ADVICE = 1 << 20  # Linux cuts one read-ahead request to the device's largest transfer.
_SMALL = 32 << 10  # Below this, the system call costs more than the copy.
_MAX_GAP = 4096  # The headers and small members between two samples.

Piece = tuple[int, int, int, int]
"""File, offset, length, and start in the output."""


def supports_direct_io(path: str) -> bool:
    """Try a real read: some file systems accept the flag and fail only later."""
    if not hasattr(os, "O_DIRECT"):
        return False
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT | os.O_NONBLOCK)
        try:
            os.preadv(descriptor, [allocate(ALIGNMENT)], 0)
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return True


class LocalReader(RangeReader):
    def __init__(self, folder: str, names: Sequence[str], sizes: Sequence[int], hints: ReadHints) -> None:
        self._files = Descriptors(folder, names, sizes, keep=hints.long_lived)
        self.direct = hints.direct and bool(names) and supports_direct_io(self._files.path(0))
        if self.direct:
            self._files.extra_flags = os.O_DIRECT
        self._max_gap = _MAX_GAP if hints.read_gaps else 0
        self._can_poll = hasattr(os, "RWF_NOWAIT") and not self.direct
        self._span_scratch = Scratch()
        self._direct_scratch = Scratch(for_direct_io=True)
        self._small_reads = threading.Lock()
        self._state = threading.Lock()
        self._active = 0
        self._closed = False
        self._turns = itertools.cycle(range(len(names)))

    def read(self, ranges: Ranges, out: NDArray[np.uint8], starts: Int64s) -> None:
        with self._in_use():
            self._check_one_file()
            pieces: list[Piece] = list(zip(*(column.tolist() for column in (*ranges, starts)), strict=True))
            small = len(pieces) > 1 and int(ranges.lengths.sum()) < _SMALL * len(pieces)
            if self._can_poll:
                # Threads that trade the GIL for every small copy are slower than one thread alone.
                with self._small_reads if small else nullcontext():
                    done = self._read_cached(pieces, out.data)
                if done == len(pieces):
                    return
                pieces, ranges = pieces[done:], Ranges(*(column[done:] for column in ranges))
            if len(pieces) > 1:
                self._advise(ranges)
            if small:
                self._read_joined(ranges, pieces, out)
            else:
                for file, offset, length, start in pieces:
                    self._read_one(file, offset, out[start : start + length])

    def will_need(self, ranges: Ranges) -> None:
        with self._in_use():
            self._advise(ranges)

    def close(self) -> None:
        with self._state:
            self._closed = True
            if not self._active:
                self._files.close()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Delay `close`, so that a stalled read never meets a descriptor that has been reused."""
        with self._state:
            self._active += 1
        try:
            yield
        finally:
            with self._state:
                self._active -= 1
                if self._closed and not self._active:
                    self._files.close()

    def _check_one_file(self) -> None:
        """An open file outlives its deletion, so look at each in turn rather than fail only in the next epoch."""
        file = next(self._turns, 0)
        if (descriptor := self._files.kept.get(file)) is not None:
            self._files.check(file, descriptor)

    def _read_cached(self, pieces: list[Piece], out: memoryview) -> int:
        """Copy pieces out of the page cache until one is not there, and return how many were."""
        files, kept, preadv, flag = self._files, self._files.kept, os.preadv, os.RWF_NOWAIT
        for done, (file, offset, length, start) in enumerate(pieces):
            descriptor = kept.get(file) or files.acquire(file)
            try:
                if preadv(descriptor, (out[start : start + length],), offset, flag) != length:
                    return done
            except BlockingIOError:
                return done
            except (OSError, NotImplementedError):  # No such flag here. A real fault shows again in the plain read.
                self._can_poll = False
                return done
            finally:
                if kept.get(file) != descriptor:
                    os.close(descriptor)
        return len(pieces)

    def _advise(self, ranges: Ranges) -> None:
        """Queue the ranges at the disk all at once, instead of waiting for each in turn."""
        if self.direct or not hasattr(os, "posix_fadvise"):
            return
        spans = join_ranges(ranges, self._max_gap, _MAX_ADVICE).ranges
        for file, offset, length in zip(*(column.tolist() for column in spans), strict=True):
            descriptor = self._files.acquire(file)
            with suppress(OSError):
                for at in range(offset, offset + length, _MAX_ADVICE):
                    os.posix_fadvise(descriptor, at, min(_MAX_ADVICE, offset + length - at), os.POSIX_FADV_WILLNEED)
            self._files.release(file, descriptor)

    def _read_joined(self, ranges: Ranges, pieces: list[Piece], out: NDArray[np.uint8]) -> None:
        spans = join_ranges(ranges, self._max_gap, _MAX_READ)
        members, target = spans.order.tolist(), out.data
        columns = (*spans.ranges, spans.bounds[:-1], spans.bounds[1:])
        for file, offset, length, first, last in zip(*(column.tolist() for column in columns), strict=True):
            span = self._span_scratch.get(length)
            self._read_one(file, offset, span)
            source = span.data
            for member in members[first:last]:
                _, at, size, start = pieces[member]
                target[start : start + size] = source[at - offset : at - offset + size]

    def _read_one(self, file: int, offset: int, out: NDArray[np.uint8]) -> None:
        descriptor = self._files.acquire(file)
        try:
            done = 0
            while done < len(out):
                count = (self._read_direct if self.direct else _read_buffered)(descriptor, offset + done, out[done:])
                if count <= 0:
                    self._files.check(file, descriptor)
                    raise StorageError(f"{self._files.path(file)}: a read at byte {offset + done:,} gave nothing.")
                done += count
        except ShardkitError:
            raise
        except OSError as error:
            raise storage_error(self._files.path(file), "read", error) from error
        finally:
            self._files.release(file, descriptor)

    def _read_direct(self, descriptor: int, offset: int, out: NDArray[np.uint8]) -> int:
        """Samples are not aligned in their shards, so read the sectors around one and copy it out."""
        lead = offset % ALIGNMENT
        wanted = min(len(out), _MAX_READ - lead)
        sectors = self._direct_scratch.get(_MAX_READ)[: lead + wanted + -(lead + wanted) % ALIGNMENT]
        count = min(wanted, os.preadv(descriptor, (sectors.data,), offset - lead) - lead)
        if count > 0:
            out[:count] = sectors[lead : lead + count]
        return count


def _read_buffered(descriptor: int, offset: int, out: NDArray[np.uint8]) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, (out.data,), offset)
    if hasattr(os, "pread"):
        data = os.pread(descriptor, min(len(out), _MAX_READ), offset)
    else:  # Windows, where no descriptor is shared.
        os.lseek(descriptor, offset, os.SEEK_SET)
        data = os.read(descriptor, min(len(out), _MAX_READ))
    out.data[: len(data)] = data
    return len(data)
