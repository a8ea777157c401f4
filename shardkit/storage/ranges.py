"""Byte ranges of files, and the interface for reading many at once."""

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.kernels.gather import CHECKSUM, FILE, LENGTH, OFFSET, crc32c
from shardkit.storage.buffers import allocate
from shardkit.storage.mappings import Mappings

Int64s = NDArray[np.int64]
_VIEW_UNIT = 16384
_LARGEST_FETCHED_WHOLE = 16 << 20  # One request for a small index beats a round trip for each column of each batch.


class Ranges(NamedTuple):
    """Byte ranges in a reader's files, as parallel arrays."""

    files: Int64s
    offsets: Int64s
    lengths: Int64s

    @classmethod
    def of(cls, pieces: Int64s) -> "Ranges":
        """Those of a table of pieces, as `kernels.gather` takes it."""
        return cls(pieces[:, FILE], pieces[:, OFFSET], pieces[:, LENGTH])


@dataclass(frozen=True)
class CacheSettings:
    folder: str
    size: int | None
    key: str = ""
    """Names the files' content."""


@dataclass(frozen=True)
class ReadHints:
    """How a RangeReader will be used. No hint changes the bytes that it returns."""

    long_lived: bool = False
    """Whether to keep files open between reads."""
    direct: bool = False
    """Whether to bypass the page cache, where the file system allows it."""
    read_gaps: bool = True
    """Whether the bytes between two nearby ranges may be read, to save a request."""
    read_ahead: int = 0
    """How many bytes of remote files may wait in memory after `will_need`."""
    timeout: float | None = None
    """The seconds without progress after which the consumer gives up."""
    cache: CacheSettings | None = None
    """Where to keep a copy of remote files."""
    mappings: Mappings | None = None
    """Where local files stay mapped for later readers. Without it nothing is mapped."""


class Arrivals:
    """When bytes last came from any server, by `perf_counter`. It tells a slow read from one that has stalled."""

    latest = 0.0


class RangeReader(ABC):
    """Reads ranges of a fixed list of files, from any number of threads."""

    waits = True
    """Whether the latest read had to wait for a disk or a network."""
    checks_for_free = False
    """Whether `read_checked` is the quicker way to read, even where nobody wants the check."""

    @abstractmethod
    def read(self, ranges: Ranges, out: NDArray[np.uint8], starts: Int64s) -> None:
        """Fill `out[start : start + length]` from each range."""

    def read_checked(self, pieces: Int64s, out: NDArray[np.uint8], starts: Int64s) -> list[int]:
        """`read` for a table of pieces. Returns the numbers of those that fail their checksums."""
        self.read(Ranges.of(pieces), out, starts)
        data, columns = out.data, (starts.tolist(), pieces[:, LENGTH].tolist(), pieces[:, CHECKSUM].tolist())
        rows = enumerate(zip(*columns, strict=True))
        return [
            number for number, (start, length, checksum) in rows if crc32c(data[start : start + length]) != checksum
        ]

    @abstractmethod
    def will_need(self, ranges: Ranges) -> None:
        """Start fetching ranges that are about to be read in pieces."""

    def may_differ_if_read_again(self, ranges: Ranges) -> bool:
        """Forget any copy of ranges that arrived damaged, and say whether another read is worth trying."""
        return False

    @abstractmethod
    def close(self) -> None:
        """Release the files, as soon as the reads in progress have returned."""


class SeekableStream(io.RawIOBase):
    """A read-only file of `size` bytes. A subclass gives `readinto`, which reads at `_position` and moves it on."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position


class ByteView:
    """A whole file as one array, of which only the loaded parts may be looked at."""

    def __init__(self, array: NDArray[np.uint8]) -> None:
        self.array = array

    def load(self, offsets: Int64s, lengths: Int64s) -> None:
        """Make these ranges of `array` valid."""


class FetchedView(ByteView):
    """A file that cannot be mapped, as an array. Only the parts that are loaded take memory."""

    def __init__(self, reader: RangeReader, size: int) -> None:
        super().__init__(np.frombuffer(allocate(size + 1, huge_pages=False), np.uint8)[:size])
        self._reader = reader
        self._loaded = np.zeros(-(-size // _VIEW_UNIT), bool)

    def load(self, offsets: Int64s, lengths: Int64s) -> None:
        wanted = np.full(len(self._loaded), len(self.array) <= _LARGEST_FETCHED_WHOLE)
        for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
            wanted[offset // _VIEW_UNIT : -(-(offset + length) // _VIEW_UNIT)] = True
        units = np.flatnonzero(wanted & ~self._loaded)
        if not len(units):
            return
        starts = units * _VIEW_UNIT
        sizes = np.minimum(_VIEW_UNIT, len(self.array) - starts)
        ranges, fetched = Ranges(np.zeros_like(units), starts, sizes), np.empty((len(units), _VIEW_UNIT), np.uint8)
        self._reader.read(ranges, fetched.reshape(-1), np.arange(len(units)) * _VIEW_UNIT)
        for unit, start, size, data in zip(units.tolist(), starts.tolist(), sizes.tolist(), fetched, strict=True):
            if not self._loaded[unit]:  # What another thread has loaded may have been checked already.
                self.array.data[start : start + size] = data.data[:size]
                self._loaded[unit] = True


class Spans(NamedTuple):
    """Span `s` of `ranges` covers the original ranges numbered `order[bounds[s] : bounds[s + 1]]`."""

    ranges: Ranges
    order: Int64s
    bounds: Int64s


def join_ranges(ranges: Ranges, max_gap: int, max_span: int) -> Spans:
    """Join ranges of one file that lie at most `max_gap` apart. A span's ranges all start within `max_span` bytes."""
    order = np.lexsort((ranges.offsets, ranges.files))
    files, offsets = ranges.files[order], ranges.offsets[order]
    ends = offsets + ranges.lengths[order]
    opens = np.ones(len(order), bool)
    opens[1:] = (
        (files[1:] != files[:-1])
        | (offsets[1:] - ends[:-1] > max_gap)
        | (offsets[1:] // max_span != offsets[:-1] // max_span)
    )
    firsts = np.flatnonzero(opens)
    lengths = np.maximum.reduceat(ends, firsts) - offsets[firsts]
    return Spans(Ranges(files[firsts], offsets[firsts], lengths), order, np.append(firsts, len(order)))
