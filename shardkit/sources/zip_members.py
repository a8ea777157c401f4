"""Reading any part of a zip member, compressed or not, without reading all that lies before it each time."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

from shardkit.errors import DataError, storage_errors
from shardkit.sources import files

_READ_SIZE = 1 << 16
_MOST_CHECKPOINTS = 1024


@dataclass(init=False, unsafe_hash=True)
class ZipMember:
    """Equal members have equal content, since the checksum is compared too."""

    where: str
    path: str
    start: int
    size: int
    stored_size: int
    method: int
    crc: int

    def __init__(self, where: str, path: str, archive: IO[bytes], entry: zipfile.ZipInfo) -> None:
        archive.seek(entry.header_offset + 26)
        self.start = entry.header_offset + 30 + sum(struct.unpack("<HH", archive.read(4)))
        self.where, self.path, self.method, self.crc = where, path, entry.compress_type, entry.CRC
        self.size, self.stored_size = entry.file_size, entry.compress_size

    @property
    def spacing(self) -> int:
        """The bytes between two places where inflating can start."""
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
            for done in range(0, self.size, 16 * _READ_SIZE):
                crc = zlib.crc32(file.read(min(16 * _READ_SIZE, self.size - done)), crc)
        if crc != self.crc:
            raise self.damaged()

    def read_ranges(self, offsets: range, length: int, out: memoryview) -> None:
        """Fill `out` with `length` bytes from each of these increasing offsets."""
        if self.method == zipfile.ZIP_STORED:
            files.read_ranges(self.path, (self.start + offset for offset in offsets), length, out)
            return
        checkpoints, number, piece, filled = _checkpoints(self), -1, b"", 0
        with files.open_file(self.path) as file, storage_errors(self.path, "read"):
            for offset in offsets:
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
                data = file.read(min(_READ_SIZE, self.stored_size - position))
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
