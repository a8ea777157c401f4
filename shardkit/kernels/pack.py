"""The pack kernel: many rows into the records of a shard, framed and checksummed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit import kernels
from shardkit.kernels.gather import crc32c

_COPIED, _CHECKED = -2, -1
_SEAL_SIZE = 4


class Slices(NamedTuple):
    """A slice of `data` for each record. One number stands for all records."""

    data: bytes | NDArray[np.uint8]
    starts: NDArray[np.int64] | int
    lengths: NDArray[np.int64] | int
    is_checked: bool = False
    """Whether `pack` reports where each slice went, and its CRC32C."""
    fill: Callable[[NDArray[np.uint8], NDArray[np.int64]], NDArray[Any]] | None = None
    """In the place of `data`: reads the slices straight to their places in a buffer, and gives their checksums."""

    @classmethod
    def of_rows(cls, rows: NDArray[Any]) -> "Slices":
        """The little-endian bytes of each row of an array."""
        data = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
        size = len(data) // len(rows)
        return cls(data, np.arange(len(rows)) * size, size)


class Seal(NamedTuple):
    """Four bytes that check the pieces before them: their CRC32C, masked as TFRecord asks."""

    pieces: int
    """How many pieces it covers."""


Piece = bytes | Slices | Seal
"""One part of every record. Plain bytes are the same in all."""


class Packed(NamedTuple):
    data: NDArray[np.uint8]
    starts: NDArray[np.int64]
    """Where each record begins in `data`."""
    offsets: NDArray[np.int64]
    checksums: NDArray[np.uint32]
    """`offsets` and `checksums` have a row for each checked piece, and a column for each record."""


def length_of(pieces: Sequence[Piece]) -> Any:
    """How many bytes these pieces take: one number, or an array with one for each record."""
    return sum(_as_slices(piece).lengths for piece in pieces)


def masked(checksum: int) -> bytes:
    """A CRC32C as TFRecord stores it."""
    return (((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(_SEAL_SIZE, "little")


def pack(pieces: Sequence[Piece], count: int) -> Packed:
    """Lay `count` records end to end, each made of these pieces in turn."""
    slices = list(map(_as_slices, pieces))
    kinds = np.array([_CHECKED if piece.is_checked else _COPIED for piece in slices], np.int64)
    starts, lengths, places = np.zeros((3, len(pieces), count), np.int64)
    sizes = np.zeros(count, np.int64)
    for number, piece in enumerate(pieces):
        starts[number], lengths[number], places[number] = slices[number].starts, slices[number].lengths, sizes
        sizes += lengths[number]
        if isinstance(piece, Seal):
            kinds[number] = number - piece.pieces
    places += np.cumsum(sizes) - sizes
    out, checksums = np.empty(sizes.sum(), np.uint8), np.zeros(starts.shape, np.uint32)
    filled = {number: piece.fill(out, places[number]) for number, piece in enumerate(slices) if piece.fill}
    lengths[list(filled)] = 0
    kernel = kernels.compiled.pack if kernels.compiled else _pack_twin
    kernel(tuple(piece.data for piece in slices), kinds, starts, lengths, places, out, checksums)
    for number, known in filled.items():
        checksums[number] = known
    return Packed(out, places[0], places[kinds == _CHECKED], checksums[kinds == _CHECKED])


def _as_slices(piece: Piece) -> Slices:
    if isinstance(piece, Seal):
        piece = bytes(_SEAL_SIZE)
    return Slices(piece, 0, len(piece)) if isinstance(piece, bytes) else piece


def _pack_twin(
    sources: Sequence[Any],
    kinds: NDArray[np.int64],
    starts: NDArray[np.int64],
    lengths: NDArray[np.int64],
    places: NDArray[np.int64],
    out: NDArray[np.uint8],
    checksums: NDArray[np.uint32],
) -> None:
    target = out.data
    for piece, (source, kind) in enumerate(zip(sources, kinds.tolist(), strict=True)):
        view = memoryview(source)
        cells = zip(starts[piece].tolist(), lengths[piece].tolist(), places[piece].tolist(), strict=True)
        for record, (start, length, place) in enumerate(cells):
            data = view[start : start + length] if kind < 0 else masked(crc32c(target[places[kind, record] : place]))
            target[place : place + length] = data
            if kind == _CHECKED:
                checksums[piece, record] = crc32c(data)
