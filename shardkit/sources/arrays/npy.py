"""npy and npz files: whole, as one sample, or by row.

Ranges of a zip member are read by hand, because `zipfile` inflates again from the start on each backward seek.
"""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, storage_errors
from shardkit.formats.npy import HEAD_BYTES, NpyHeader, header_size, parse_header
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.archives.zip import HEADER, data_start
from shardkit.sources.arrays.rows import StoredArray, members, samples_by_row
from shardkit.sources.columns import Numbers
from shardkit.sources.samples import Listing, Samples, SourceSample

_DEFLATED_READ_SIZE = 1 << 16
_MOST_CHECKPOINTS = 1024
_MAX_HEADER_BYTES = 1 << 20
_FORTRAN_BLOCK_BYTES = 32 << 20
_READ_SIZE = 4 << 20


@dataclass(init=False, unsafe_hash=True)
class ZipMember:
    """One array of an npz file, readable by range. It is a cache key, and so compares its checksum too."""

    where: str
    path: str
    start: int
    size: int
    stored_size: int
    method: int
    crc: int

    def __init__(self, where: str, path: str, archive: IO[bytes], entry: zipfile.ZipInfo) -> None:
        self.start = archive.seek(entry.header_offset) + data_start(archive.read(HEADER.size), where)
        self.where, self.path, self.method, self.crc = where, path, entry.compress_type, entry.CRC
        self.size, self.stored_size = entry.file_size, entry.compress_size

    @property
    def spacing(self) -> int:
        """The inflated bytes between two checkpoints, the points from which inflating can start."""
        return max(1 << 18, self.size // _MOST_CHECKPOINTS)

    @property
    def block_bytes(self) -> int:
        """How much is worth reading at once, or 0 where any range costs only its own bytes."""
        return 0 if self.method == zipfile.ZIP_STORED else min(4 * self.spacing, 32 << 20)

    def verify(self) -> None:
        """Check the member's CRC, which reading by range cannot."""
        if self.method == zipfile.ZIP_DEFLATED:
            _checkpoints(self)
            return
        if self.method != zipfile.ZIP_STORED:
            raise DataError(f"{self.where}: its compression is not NumPy's. Save it again with np.savez_compressed.")
        crc = 0
        with files.open_file(self.path) as file, storage_errors(self.path, "read"):
            file.seek(self.start)
            for done in range(0, self.size, _READ_SIZE):
                crc = zlib.crc32(file.read(min(_READ_SIZE, self.size - done)), crc)
        if crc != self.crc:
            raise self.damaged()

    def read_ranges(self, offsets: Numbers, length: int, out: memoryview) -> None:
        """Fill `out` with `length` bytes from each offset. In a compressed member the offsets should increase."""
        if self.method == zipfile.ZIP_STORED:
            files.store_for(self.path).read_rows(self.path, (self.start + offsets).tolist(), length, out)
            return
        checkpoints, number, piece, filled = _checkpoints(self), -1, b"", 0
        with files.open_file(self.path) as file, storage_errors(self.path, "read"):
            for offset in offsets.tolist():
                end = offset + length
                while offset < end:
                    if offset // self.spacing != number:
                        number = offset // self.spacing
                        piece = next(self.inflate(file, *checkpoints[number]))[0]
                    part = memoryview(piece)[offset % self.spacing :][: end - offset]
                    if not part:
                        raise self.damaged()
                    out[filled : filled + len(part)] = part
                    offset, filled = offset + len(part), filled + len(part)

    def inflate(self, file: IO[bytes], position: int, state: Any) -> Iterator[tuple[bytes, int, Any]]:
        """Pieces of `spacing` bytes from a checkpoint on, each with the checkpoint that follows it."""
        state = state.copy()
        while True:
            pieces, wanted = [], self.spacing
            while wanted and not state.eof:
                file.seek(self.start + position)
                data = file.read(min(_DEFLATED_READ_SIZE, self.stored_size - position))
                try:
                    pieces.append(state.decompress(data, wanted))
                except zlib.error as error:
                    raise self.damaged() from error
                if not data and not pieces[-1] and not state.eof:
                    raise self.damaged()
                position += len(data) - len(state.unconsumed_tail)
                wanted -= len(pieces[-1])
            yield b"".join(pieces), position, state

    def damaged(self) -> DataError:
        return DataError(f"{self.where}: it is damaged: its checksum does not match. Restore the file from a copy.")


@lru_cache(maxsize=8)
def _checkpoints(member: ZipMember) -> list[tuple[int, Any]]:
    """Inflate a member once in this process, checking it and noting the inflater's state at regular distances."""
    checkpoints, crc = [(0, zlib.decompressobj(-zlib.MAX_WBITS))], 0
    with files.open_file(member.path) as file, storage_errors(member.path, "read"):
        pieces = member.inflate(file, *checkpoints[0])
        for _ in range(0, member.size, member.spacing):
            piece, position, state = next(pieces)
            crc = zlib.crc32(piece, crc)
            checkpoints.append((position, state.copy()))
    if crc != member.crc:
        raise member.damaged()
    return checkpoints


def has_signature(file: IO[bytes]) -> bool:
    return file.read(6) == np.lib.format.MAGIC_PREFIX


def load_file(path: str, options: SourceOptions) -> SourceSample:
    """All that a file holds: `array`, or its members under their own names."""
    loaded: SourceSample = {}
    total = 0
    with _opened(path) as file:
        for name, stream, size, _ in _streams(file):
            header = _read_header(stream, size)
            _refuse_pickle(f"{path}, member {name}" if name else path, header.dtype)
            total += header.nbytes
            files.check_size(path, total, options.max_sample_bytes)
            data = bytearray()
            while piece := stream.read(min(_READ_SIZE, header.nbytes - len(data))):
                data += piece
            array = np.ndarray(header.shape, header.dtype, data, order="F" if header.fortran else "C")
            loaded |= members(array, name or ("" if header.dtype.names else "array"))
    if not loaded:
        raise BadSampleError(f"{path}: it holds no arrays. Replace or remove the file.")
    return loaded


def list_rows(listing: Listing, path: str, prefix: str, options: SourceOptions) -> dict[str, Samples]:
    """One sample for each row of the file's arrays."""
    arrays: dict[str, StoredArray] = {}
    try:
        with _opened(path) as file:
            for name, stream, size, entry in _streams(file):
                where, header = f"{path}, member {name}" if name else path, _read_header(stream, size)
                member = ZipMember(where, path, file, entry) if entry else None
                arrays[name or "array"] = _NpyArray(where, path, header, member)
    except BadSampleError as error:
        raise DataError(str(error)) from error
    return {"": samples_by_row(listing, path, arrays, prefix, options)}


@contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    """The open file. Signs of damage that are met in the block are raised as BadSampleError."""
    with files.open_file(path) as file, storage_errors(path, "read"):
        try:
            yield file
        except (ValueError, EOFError, RuntimeError, struct.error, zipfile.BadZipFile, zlib.error) as error:
            cause = "it is cut short or damaged" if "not a zip" in str(error) else error
            raise BadSampleError(f"{path}: cannot read it as NumPy data: {cause}. Replace or remove it.") from error


def _streams(file: IO[bytes]) -> Iterator[tuple[str, IO[bytes], int, zipfile.ZipInfo | None]]:
    """Each array's name, stream, size and zip entry. The content tells npy from npz, not the extension."""
    is_zip = file.read(2) == b"PK"
    size = file.seek(0, 2)
    file.seek(0)
    if not is_zip:
        yield "", file, size, None
        return
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith(".npy"):
                with archive.open(entry) as stream:
                    yield entry.filename[:-4], stream, entry.file_size, entry


def _read_header(stream: IO[bytes], size: int) -> NpyHeader:
    head = stream.read(HEAD_BYTES)
    if head.startswith(b"\x80"):
        raise ValueError("it is a pickle, and loading one can run any code")
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError("it does not start as an npy or npz file does" if size else "it is empty")
    rest = min(max(header_size(head) - HEAD_BYTES, 0), _MAX_HEADER_BYTES)
    header = parse_header(head + stream.read(rest))
    if size < header.size + header.nbytes and not header.dtype.hasobject:
        raise ValueError(f"it is cut short: it has {size:,} of {header.size + header.nbytes:,} bytes")
    return header


def _refuse_pickle(where: str, dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise BadSampleError(
            f"{where}: it holds pickled Python objects, and loading a pickle can run any code. If you trust it, load "
            "it with np.load(allow_pickle=True) and pass a list of its samples to shardkit.convert."
        )


class _NpyArray(StoredArray):
    """An array in an npy or npz file. It is read, not mapped, because mapped pages count as the process's memory."""

    suits_threads = True

    def __init__(self, where: str, path: str, header: NpyHeader, member: ZipMember | None) -> None:
        super().__init__(where, header.shape, header.dtype)
        self._path, self._offset, self._member = path, header.size, member
        self._is_strided = header.fortran and math.prod(header.shape[1:]) > 1
        block_bytes = _FORTRAN_BLOCK_BYTES if self._is_strided else member.block_bytes if member else 0
        self.chunk_rows = max(1, block_bytes // max(self.row_bytes, 1))

    def examine(self, fingerprint: files.Fingerprint) -> list[str]:
        _refuse_pickle(self.where, self.dtype)
        if self._member:
            self._member.verify()
        return []

    def read(self, start: int, stop: int) -> NDArray[Any]:
        count, itemsize = stop - start, self.dtype.itemsize
        if self._is_strided and count < self.shape[0]:
            data = self._bytes(np.arange(start * itemsize, self.nbytes, self.shape[0] * itemsize), count * itemsize)
        else:
            data = self._bytes(np.array([start * self.row_bytes]), count * self.row_bytes)
        return np.ndarray((count, *self.shape[1:]), self.dtype, data, order="F" if self._is_strided else "C")

    def read_at(self, rows: Numbers) -> NDArray[Any]:
        if self._is_strided:
            return super().read_at(rows)
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, self._bytes(rows * self.row_bytes, self.row_bytes))

    def _bytes(self, offsets: Numbers, length: int) -> NDArray[np.uint8]:
        """`length` bytes from each of these offsets into the values, end to end."""
        data = np.empty(len(offsets) * length, np.uint8)
        if self._member:
            self._member.read_ranges(self._offset + offsets, length, data.data)
        else:
            files.store_for(self._path).read_rows(self._path, (self._offset + offsets).tolist(), length, data.data)
        return data
