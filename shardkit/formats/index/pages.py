"""A file of fixed-width columns, readable by range and checksummed by page."""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamagedError
from shardkit.formats.codecs import encode_json
from shardkit.kernels.gather import crc32c
from shardkit.storage.checksum import Buffer
from shardkit.storage.ranges import ByteView, Int64s

PAGE = 16384
ALIGNMENT = 64
_MAGIC = b"SKINDEX1"
_FOOTER = struct.Struct("<QQI8s")  # Size of the pages, size of the directory, checksum of all after the pages, magic.
_CHECKED_AT_ONCE = 64  # A column of so few pages is checked whole at first use.


@dataclass(frozen=True)
class IndexColumn:
    """Where one column lies in the file. A constant column stores its one repeated row.

    The names and order of these fields are part of the format: they are the keys in the file's directory.
    """

    dtype: str
    rows: int
    shape: tuple[int, ...]
    constant: bool
    offset: int

    @cached_property
    def row_size(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.row_size * (1 if self.constant else self.rows)


def write_column_file(
    file: IO[bytes], blocks: Iterable[Buffer], columns: Mapping[str, IndexColumn], meta: Mapping[str, Any]
) -> tuple[int, int]:
    """Write the columns' bytes, then the page checksums and the directory. Returns the file's size and checksum."""
    checksums: list[int] = []
    size = 0
    for block in blocks:
        file.write(block)
        rest = memoryview(block)
        while rest:
            part = rest[: PAGE - size % PAGE]
            checksums.append(crc32c(part, checksums.pop() if size % PAGE else 0))
            size, rest = size + len(part), rest[len(part) :]
    listing = {"columns": {name: asdict(column) for name, column in columns.items()}, "meta": meta}
    directory = encode_json(listing)
    trailer = np.array(checksums, "<u4").tobytes() + directory
    checksum = crc32c(trailer)
    file.write(trailer + _FOOTER.pack(size, len(directory), checksum, _MAGIC))
    return size + len(trailer) + _FOOTER.size, checksum


class ColumnFile:
    """Gives rows of columns, checking each page the first time it is used. Threads may share one without a lock."""

    def __init__(self, view: ByteView, path: str) -> None:
        self.path = path
        self._view = view
        self._arrays: dict[str, NDArray[Any]] = {}
        self._whole: set[str] = set()
        try:
            self._read_trailer()
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, SyntaxError) as error:
            raise self.damaged(f"its directory is not valid ({error})") from error

    def damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.path}: the index is damaged: {cause}. Rebuild it with `shardkit index DATASET`.")

    def take(self, name: str, rows: Int64s) -> NDArray[Any]:
        """A copy of these rows of a column."""
        column, array = self._open(name)
        if rows.size and rows.astype(np.uint64).max() >= column.rows:  # Negative rows wrap round to large ones.
            raise self.damaged(f"it points past the end of its column {name!r}")
        if name not in self._whole:
            starts = column.offset + rows * column.row_size
            self._check_pages(np.concatenate([starts, starts + column.row_size - 1]) // PAGE)
            if self._checked[column.offset // PAGE : -(-(column.offset + column.size) // PAGE)].all():
                self._whole.add(name)
        return array[:1].repeat(len(rows), axis=0) if column.constant else array.take(rows, axis=0)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """A read-only run of rows of a column."""
        column, array = self._open(name)
        stop = column.rows if stop is None else stop
        if not 0 <= start <= stop <= column.rows:
            raise self.damaged(f"it points past the end of its column {name!r}")
        if name not in self._whole:
            self._check_bytes(column.offset + start * column.row_size, column.offset + stop * column.row_size)
        return array[start:stop]

    def check_all(self) -> None:
        """Check every page, including those that hold only padding."""
        self._check_bytes(0, self._pages_size)

    def _open(self, name: str) -> tuple[IndexColumn, NDArray[Any]]:
        column = self.columns.get(name)
        if column is None:
            raise self.damaged(f"it lacks the column {name!r}")
        if name not in self._arrays:
            # `take` looks only at the first and last page of a row, so wide rows are checked here.
            if column.size <= _CHECKED_AT_ONCE * PAGE or column.row_size > PAGE:
                self._check_bytes(column.offset, column.offset + column.size)
                self._whole.add(name)
            stored = self._view.array[column.offset : column.offset + column.size].view(column.dtype)
            stored = stored.reshape(1 if column.constant else column.rows, *column.shape)
            self._arrays[name] = np.broadcast_to(stored, (column.rows, *column.shape))
        return column, self._arrays[name]

    def _check_bytes(self, start: int, stop: int) -> None:
        if start < stop:
            self._check_pages(np.arange(start // PAGE, (stop - 1) // PAGE + 1))

    def _check_pages(self, pages: Int64s) -> None:
        pages = pages[~self._checked[pages]]
        if not pages.size:
            return
        pages = np.unique(pages)
        self._view.load(pages * PAGE, np.minimum(PAGE, self._pages_size - pages * PAGE))
        data = self._view.array[: self._pages_size].data
        for page, expected in zip(pages.tolist(), self._checksums[pages].tolist(), strict=True):
            if crc32c(data[page * PAGE : (page + 1) * PAGE]) != expected:
                raise self.damaged(f"page {page} fails its checksum")
        self._checked[pages] = True

    def _load(self, start: int, stop: int) -> bytes:
        self._view.load(np.array([start]), np.array([stop - start]))
        return self._view.array[start:stop].tobytes()

    def _read_trailer(self) -> None:
        self.size = len(self._view.array)
        end = self.size - _FOOTER.size
        if end < 0:
            raise self.damaged("it is cut short")
        self._pages_size, directory_size, self.checksum, magic = _FOOTER.unpack(self._load(end, self.size))
        page_count = -(-self._pages_size // PAGE)
        if magic != _MAGIC or self._pages_size + 4 * page_count + directory_size != end:
            raise self.damaged("it is cut short, or its footer is wrong")
        trailer = self._load(self._pages_size, end)
        if crc32c(trailer) != self.checksum:
            raise self.damaged("its directory fails its checksum")
        self._checksums = np.frombuffer(trailer, "<u4", page_count)
        self._checked = np.zeros(page_count, bool)
        listing = json.loads(trailer[4 * page_count :])
        self.meta: dict[str, Any] = dict(listing["meta"])
        self.columns = {name: self._column(entry) for name, entry in listing["columns"].items()}

    def _column(self, entry: Mapping[str, Any]) -> IndexColumn:
        column = IndexColumn(entry["dtype"], entry["rows"], tuple(entry["shape"]), entry["constant"], entry["offset"])
        numbers = (column.rows, column.offset, *column.shape)
        if not all(type(number) is int and 0 <= number < 2**48 for number in numbers) or len(column.shape) > 8:
            raise ValueError("a column has a wrong size")
        if not isinstance(column.dtype, str) or np.dtype(column.dtype).kind not in "biufc":
            raise ValueError("a column is not numeric")
        if column.offset + column.size > self._pages_size or column.rows * column.row_size >= 2**60:
            raise ValueError("a column lies outside the file")
        return column
