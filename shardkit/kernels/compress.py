"""Zstandard with a byte shuffle, and the unshuffle kernel, which puts decompressed parts in their places.

A part is one zstd frame. A shuffled one holds the first of every `width` bytes, then every second, and so on.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from shardkit import kernels

DEFAULT_LEVEL = 3
SHUFFLED = b"\x50\x2a\x4d\x18\x04\0\0\0"
"""This and a 32-bit width precede a shuffled frame. They are a skippable frame, which zstd programs pass over."""
_LEAD = len(SHUFFLED) + 4
_MOST_CHANNELS = 4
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
    """An array's bytes as one part: plain, shuffled by value or shuffled by pixel, whichever is smallest."""
    compressor = zstandard.ZstdCompressor(level or DEFAULT_LEVEL)
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    channels = values.shape[-1] if values.ndim > 1 and values.shape[-1] <= _MOST_CHANNELS else 1
    widths = sorted({values.itemsize, values.itemsize * channels} - {0, 1})
    return min([compressor.compress(data.data), *(_shuffled(compressor, data, width) for width in widths)], key=len)


def _shuffled(compressor: zstandard.ZstdCompressor, data: NDArray[np.uint8], width: int) -> bytes:
    stream, pieces = compressor.compressobj(len(data)), [SHUFFLED, width.to_bytes(4, "little")]
    for plane in data.reshape(-1, width).T:  # Each ends a block, and so gets a Huffman code of its own.
        pieces += [stream.compress(plane.tobytes()), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*pieces, stream.flush()])


def decompress(parts: Spans, targets: Spans) -> None:
    """Fill each target with its part's bytes. Raises BadPartError.

    Two calls do the work for all parts, and neither holds the GIL.
    """
    # zstandard takes a size of 0 to mean whatever size the frame claims.
    if kernels.compiled is not None and _HAS_BATCHES and targets.lengths.all() and len(parts.data):
        with suppress(zstandard.ZstdError, ValueError):  # The twin then says which part is at fault.
            return _decompress_at_once(parts, targets)
    return decompress_twin(parts, targets)


def _decompress_at_once(parts: Spans, targets: Spans) -> None:
    leads = parts.data.take(parts.starts[:, None] + np.arange(_LEAD), mode="clip")
    is_shuffled = (leads[:, : len(SHUFFLED)] == np.frombuffer(SHUFFLED, np.uint8)).all(axis=1)
    widths = np.where(is_shuffled, leads.view("<u4")[:, -1], 1).astype(np.int64)
    frames = np.empty((len(widths), 2), np.int64)
    frames[:, 0], frames[:, 1] = parts.starts + is_shuffled * _LEAD, parts.lengths - is_shuffled * _LEAD
    if frames[:, 1].min() <= 0:
        raise ValueError("a part has no frame")
    expanded = zstandard.ZstdDecompressor().multi_decompress_to_buffer(
        zstandard.BufferWithSegments(parts.data.data, frames.tobytes()),
        targets.lengths.tobytes(),
    )
    kernels.compiled.unshuffle(expanded, widths, targets.data, np.ascontiguousarray(targets.starts))


def decompress_twin(parts: Spans, targets: Spans) -> None:
    """The same, a part at a time."""
    decompressor = zstandard.ZstdDecompressor()
    for number, (part, target) in enumerate(zip(parts.each(), targets.each(), strict=True)):
        is_shuffled = part[: len(SHUFFLED)].tobytes() == SHUFFLED
        width = int.from_bytes(part[len(SHUFFLED) : _LEAD].data, "little") if is_shuffled else 1
        if not width or len(target) % width:
            raise BadPartError(number, f"its {len(target):,} bytes cannot have been shuffled by {width:,}")
        frame = part[_LEAD if is_shuffled else 0 :].data
        try:
            if (size := zstandard.frame_content_size(frame)) != len(target):
                raise BadPartError(number, f"its zstd frame holds {size:,} bytes, not {len(target):,}")
            data = np.frombuffer(decompressor.decompress(frame), np.uint8)
        except zstandard.ZstdError as error:
            raise BadPartError(number, f"zstd: {error}") from None
        target.reshape(-1, width)[...] = data.reshape(width, -1).T
