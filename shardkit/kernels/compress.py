"""Zstandard with a byte shuffle, and the unshuffle kernel, which puts decompressed parts in their places.

A part is one zstd frame. A shuffled one holds the first byte of every value, then every second byte, and so on.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from shardkit import kernels

DEFAULT_LEVEL = 3
SHUFFLED = b"\x50\x2a\x4d\x18\0\0\0\0"
"""What stands before a shuffled frame. It is an empty skippable frame, so any zstd program passes over it."""
_SHORTEST_FRAME = 9
_HAS_BATCHES = "multi_decompress_to_buffer" in zstandard.backend_features  # Not if built on the system's libzstd.


class Spans(NamedTuple):
    """Stretches of one buffer."""

    data: NDArray[np.uint8]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]

    def each(self) -> Iterator[NDArray[np.uint8]]:
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return (self.data[start : start + length] for start, length in spans)


class BadPartError(ValueError):
    """A part does not decompress to the size that it must have."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(cause)
        self.number = number


def compress(values: NDArray[Any], level: int | None) -> bytes:
    """An array's bytes as one part, shuffled if that makes it smaller."""
    compressor = zstandard.ZstdCompressor(level or DEFAULT_LEVEL)
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    plain = compressor.compress(data.data)
    if values.itemsize == 1:
        return plain
    stream, shuffled = compressor.compressobj(len(data)), [SHUFFLED]
    for plane in data.reshape(-1, values.itemsize).T:  # Each ends a block, and so gets a Huffman code of its own.
        shuffled += [stream.compress(plane.tobytes()), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return min(plain, b"".join([*shuffled, stream.flush()]), key=len)


def decompress(parts: Spans, targets: Spans, itemsize: int) -> None:
    """Fill each target with its part's values, which have `itemsize` bytes each. Raises BadPartError.

    Two calls do the work for all parts, and neither holds the GIL.
    """
    # zstandard takes a size of 0 to mean whatever size the frame claims.
    if kernels.compiled is not None and _HAS_BATCHES and targets.lengths.all() and len(parts.starts):
        with suppress(zstandard.ZstdError, BadPartError):  # The twin then says which part is at fault.
            return _decompress_at_once(parts, targets, itemsize)
    return decompress_twin(parts, targets, itemsize)


def _decompress_at_once(parts: Spans, targets: Spans, itemsize: int) -> None:
    if (lengths := parts.lengths).min() < _SHORTEST_FRAME:
        raise BadPartError(int(lengths.argmin()), "it is cut short")
    heads = parts.data[parts.starts[:, None] + np.arange(len(SHUFFLED))]
    is_shuffled = heads.view("<u8")[:, 0] == int.from_bytes(SHUFFLED, "little")
    frames = np.empty((len(lengths), 2), np.int64)
    skipped = is_shuffled * len(SHUFFLED)
    frames[:, 0], frames[:, 1] = parts.starts + skipped, lengths - skipped
    expanded = zstandard.ZstdDecompressor().multi_decompress_to_buffer(
        zstandard.BufferWithSegments(parts.data.data, frames.tobytes()),  # type: ignore[arg-type]
        targets.lengths.tobytes(),
    )
    kernels.compiled.unshuffle(expanded, is_shuffled, itemsize, targets.data, np.ascontiguousarray(targets.starts))


def decompress_twin(parts: Spans, targets: Spans, itemsize: int) -> None:
    """The same, a part at a time."""
    decompressor = zstandard.ZstdDecompressor()
    for number, (part, target) in enumerate(zip(parts.each(), targets.each(), strict=True)):
        is_shuffled = part[: len(SHUFFLED)].tobytes() == SHUFFLED
        frame = part[len(SHUFFLED) if is_shuffled else 0 :].data
        try:
            if (size := zstandard.frame_content_size(frame)) != len(target):
                raise BadPartError(number, f"its zstd frame holds {size:,} bytes, not {len(target):,}")
            data = np.frombuffer(decompressor.decompress(frame), np.uint8)
        except zstandard.ZstdError as error:
            raise BadPartError(number, f"zstd: {error}") from None
        width = itemsize if is_shuffled else 1
        for byte, plane in enumerate(data.reshape(width, len(data) // width)):
            target[byte::width] = plane
