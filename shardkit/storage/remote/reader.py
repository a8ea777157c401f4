"""Ranges of remote files: joined where they lie close, requested together, and fetched ahead into memory."""

import io
import sys
import threading
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from shardkit import kernels
from shardkit.errors import StorageError
from shardkit.kernels.gather import FILE, OFFSET, crc32c, gather
from shardkit.parallel.background import result_of
from shardkit.storage.buffers import BufferPool
from shardkit.storage.ranges import Int64s, RangeReader, Ranges, ReadHints, SeekableStream, join_ranges
from shardkit.storage.remote.requests import endpoint_of

Bytes = NDArray[np.uint8]
_MAX_GAP = 16 << 10  # A request costs far more than this many bytes.
_MAX_SPAN = 8 << 20
_LONGEST_KEPT_BACK = 4 << 20
_NO_RANGES = Ranges(*np.empty((3, 0), np.int64))
_by_offset = attrgetter("offset")
_LEAST_AHEAD = 64 << 10
_MOST_AHEAD = 8 << 20
_LARGEST_FETCHED_WHOLE = 1 << 20


@dataclass(eq=False)
class _Fetch:
    """One request, and how many ranges are still to be copied out of it."""

    file: int
    offset: int
    length: int
    unread: int
    born: int = 0
    """How many bytes the reader had handed out when this was requested ahead."""
    reply: Future[Bytes] = field(init=False)
    data: Bytes = field(init=False)
    address: int = 0
    """Of `data`, once that has come."""


class RemoteReader(RangeReader):
    """Reads ranges of remote files. `url_of` gives a file's URL from its number."""

    def __init__(self, url_of: Callable[[int], str], sizes: Sequence[int], hints: ReadHints):
        self._url_of, self._sizes, self._timeout = cache(url_of), sizes, hints.timeout
        self._max_gap = _MAX_GAP if hints.read_gaps else 0
        self._room = hints.read_ahead * 5 // 6  # A buffer is often larger than what it is lent for.
        self.checks_for_free = kernels.compiled is not None
        self._buffers = hints.mappings.buffers if hints.mappings else BufferPool()
        self._buffers.limit = max(hints.read_ahead, 4 * _MAX_SPAN if hints.long_lived else 0)
        self._lock = threading.RLock()
        self._ahead: defaultdict[int, list[_Fetch]] = defaultdict(list)
        """By file, in order of offset."""
        self._by_age: dict[_Fetch, None] = {}
        self._queued: dict[_Fetch, None] = {}
        """Those of `_ahead` that wait for room in memory, oldest first. The others are in `_by_age`."""
        self._held = self._consumed = self._announced = 0
        self._leaving = 0
        """The bytes of spans that are no longer `_held`, but whose last ranges are still being copied."""
        self._kept_back = _NO_RANGES
        """The last ranges that `will_need` was given. The next will probably go on from them, in one request."""
        self._pending: set[Future[Bytes]] = set()
        self._closed = False

    def read(self, ranges: Ranges, out: NDArray[np.uint8], starts: Int64s) -> None:
        columns = (column.tolist() for column in (ranges.offsets, ranges.lengths, starts))
        with self._fetched(ranges) as spans:
            for span, offset, length, start in zip(spans, *columns, strict=True):
                out[start : start + length] = span.data[offset - span.offset :][:length]

    def read_checked(self, pieces: Int64s, out: NDArray[np.uint8], starts: Int64s) -> list[int]:
        if not self.checks_for_free:
            return super().read_checked(pieces, out, starts)
        with self._fetched(Ranges.of(pieces)) as spans:
            table = np.array([(span.address, span.length, -1) for span in spans], np.int64).reshape(-1, 3)
            in_memory = pieces.copy()  # Each piece's reply stands for its file.
            in_memory[:, FILE] = np.arange(len(spans))
            in_memory[:, OFFSET] -= np.array([span.offset for span in spans], np.int64)
            wrong = []
            for number in np.flatnonzero(gather(table, in_memory, out, starts, True).outcomes).tolist():
                # The kernel also leaves what was swapped out.
                _, offset, length, checksum = in_memory[number].tolist()
                out[starts[number] :][:length] = data = spans[number].data[offset : offset + length]
                wrong += [number] if crc32c(data.data) != checksum else []
        return wrong

    @contextmanager
    def _fetched(self, ranges: Ranges) -> Iterator[list[_Fetch]]:
        """For each range, the request whose reply holds it, once all have come."""
        files, offsets, lengths = (column.tolist() for column in ranges)
        (spans, used_up), requested = self._take_ahead(files, offsets, lengths), []
        try:
            self.waits = None in spans  # More threads would not bring what has been requested any sooner.
            if None in spans:
                lacking = np.array([number for number, span in enumerate(spans) if span is None], np.int64)
                for span, members in self._joined(Ranges(*(column[lacking] for column in ranges))):
                    requested.append(self._request(span))
                    for member in lacking[members].tolist():
                        spans[member] = span
            holders = cast(list[_Fetch], spans)
            for holder in holders:
                if not holder.address:
                    holder.data = result_of(holder.reply)
                    holder.address = holder.data.ctypes.data
            yield holders
        except CancelledError:
            raise StorageError("The reader was closed during a read.") from None
        finally:
            for reply in requested:
                reply.cancel()
            if used_up:
                with self._lock:
                    self._leaving -= used_up
                    self._request_queued(self._room - self._leaving)

    def will_need(self, ranges: Ranges) -> None:
        with self._lock:
            # Drop old requests that were never read, as after a resume. They would use up the read-ahead for good.
            while self._by_age and self._consumed - (oldest := next(iter(self._by_age))).born > 2 * self._room:
                self._drop(oldest)
            ranges = Ranges(*map(np.concatenate, zip(self._kept_back, ranges, strict=True)))
            self._announced = self._consumed
            self._fetch_ahead(ranges, last=len(ranges.files) - 1)

    def _fetch_ahead(self, ranges: Ranges, last: int = -1) -> None:
        self._kept_back = _NO_RANGES
        for span, members in sorted(self._joined(ranges), key=lambda joined: joined[1][0]):  # As they are needed.
            if span.length < _LONGEST_KEPT_BACK and last in members:
                self._kept_back = Ranges(*(column[members] for column in ranges))
            elif span.length <= self._room:
                self._queued[span] = None
                insort(self._ahead[span.file], span, key=_by_offset)
        self._request_queued(self._room - self._leaving)

    def _request_queued(self, room: int) -> None:
        while self._queued and self._held + (span := next(iter(self._queued))).length <= room:
            del self._queued[span]
            self._request(span)
            span.born, self._by_age[span] = self._consumed, None
            self._held += span.length

    def may_differ_if_read_again(self, ranges: Ranges) -> bool:
        with self._lock:
            spans, used_up = self._take_ahead(*(column.tolist() for column in ranges))
            self._leaving -= used_up
            for span in set(spans):
                if span in self._by_age:
                    self._drop(span)
        return True

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._ahead.clear()
            self._by_age.clear()
            self._queued.clear()
            pending = list(self._pending)
        for reply in pending:
            reply.cancel()

    def request(self, file: int, offset: int, length: int) -> Future[Bytes]:
        """Start fetching one range. Closing the reader cancels it."""
        url = self._url_of(file)
        endpoint = endpoint_of(url)

        def download() -> Bytes:
            data = self._buffers.lend(length)
            endpoint.read_into(url, offset, data.data, self._sizes[file], self._timeout)
            return data

        reply = endpoint.submit(download)
        self._pending.add(reply)
        reply.add_done_callback(self._pending.discard)
        if self._closed:
            reply.cancel()
        return reply

    def _request(self, span: _Fetch) -> Future[Bytes]:
        span.reply = self.request(span.file, span.offset, span.length)
        return span.reply

    def _joined(self, ranges: Ranges) -> Iterator[tuple[_Fetch, Int64s]]:
        if not len(ranges.files):
            return
        spans = join_ranges(ranges, self._max_gap, sys.maxsize)
        if spans.ranges.lengths.max() > _MAX_SPAN:  # Only then, since it cuts short runs too.
            spans = join_ranges(ranges, self._max_gap, _MAX_SPAN)
        columns = (*spans.ranges, spans.bounds[:-1], spans.bounds[1:])
        for file, offset, length, first, stop in zip(*(column.tolist() for column in columns), strict=True):
            yield _Fetch(file, offset, length, stop - first), spans.order[first:stop]

    def _take_ahead(self, files: list[int], offsets: list[int], lengths: list[int]) -> tuple[list[_Fetch | None], int]:
        """For each range, the span fetched ahead that holds it, if any; and the bytes of those now used up."""
        found: list[_Fetch | None] = [None] * len(files)
        used_up = 0
        if not self._room:
            return found, used_up
        with self._lock:
            self._consumed += sum(lengths)
            if len((kept := self._kept_back).files):
                is_asked = not set(zip(kept.files.tolist(), kept.offsets.tolist(), strict=True)).isdisjoint(
                    zip(files, offsets, strict=True)
                )
                if is_asked or self._consumed - self._announced > 4 * _MAX_SPAN:  # Nothing more is coming.
                    self._fetch_ahead(kept)
            for number, (file, offset, length) in enumerate(zip(files, offsets, lengths, strict=True)):
                spans = self._ahead[file]
                at = bisect_right(spans, offset, key=_by_offset)
                if not at or offset + length > (span := spans[at - 1]).offset + span.length:
                    continue
                if span in self._queued:
                    self._request_queued(self._room)
                if span in self._queued:  # Too late: its ranges are fetched one by one.
                    del self._queued[span], spans[at - 1]
                    continue
                found[number] = span
                span.unread -= 1
                if not span.unread:
                    self._drop(span)
                    used_up += span.length
            self._leaving += used_up
        return found, used_up

    def _drop(self, span: _Fetch) -> None:
        self._ahead[span.file].remove(span)
        del self._by_age[span]
        self._held -= span.length


def open_stream(url: str, size: int) -> IO[bytes]:
    return io.BufferedReader(_Stream(url, size))


class _Stream(SeekableStream):
    """A seekable remote file. Its requests grow while reading goes straight on, and are small again after a jump."""

    def __init__(self, url: str, size: int) -> None:
        super().__init__(size)
        self._url = url
        self._start, self._held = 0, bytearray()

    def readall(self) -> bytes:
        data = self._get(self._position, self._size - self._position)
        self._position += len(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        if self._position >= self._size or not len(out):
            return 0
        if not self._start <= self._position < self._start + len(self._held):
            self._fetch(len(out))
        data = memoryview(self._held)[self._position - self._start :][: len(out)]
        out[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, wanted: int) -> None:
        ahead = 4 * len(self._held) if self._position == self._start + len(self._held) else 0
        start, length = self._position, min(max(wanted, ahead, _LEAST_AHEAD), _MOST_AHEAD)
        if self._size <= _LARGEST_FETCHED_WHOLE:
            start, length = 0, self._size
        self._start, self._held = start, self._get(start, length)

    def _get(self, offset: int, length: int) -> bytearray:
        data = bytearray(max(0, min(length, self._size - offset)))
        endpoint_of(self._url).read_into(self._url, offset, memoryview(data), self._size)
        return data
