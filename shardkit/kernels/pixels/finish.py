"""The finish kernel: stored values into model input, clipped, normalised, cast and with their channels first."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit import kernels

TYPES = ("uint8", "int8", "uint16", "int16", "int32", "float32", "float16", "bfloat16")
_BLOCK = 3072
_TWIN_STEP_BYTES = 1 << 20  # The twin makes several passes, and each should find its rows in the cache.
_CODES = {np.dtype(name): code for code, name in enumerate(TYPES[:-1])}


def holder_of(dtype: str) -> np.dtype[Any]:
    """The NumPy type that holds results of this type: bfloat16's bits are uint16, and 8-bit floats wait as float32."""
    return np.dtype("uint16" if dtype == "bfloat16" else "float32" if dtype.startswith(("float8", "float4")) else dtype)


@dataclass(frozen=True)
class Finish:
    """`(clip(value, low, high) - offset) * scale` as `dtype`, with one offset and scale for each channel or for all."""

    dtype: str
    offsets: tuple[float, ...] = (0.0,)
    scales: tuple[float, ...] = (1.0,)
    low: float = -math.inf
    high: float = math.inf

    def __call__(self, source: NDArray[Any], target: NDArray[Any], channel_axis: int | None = None) -> None:
        """Fill a contiguous `target`, which has the source's last axis at `channel_axis` if that is given."""
        code, channels = _CODES.get(source.dtype), source.shape[-1]
        if channel_axis is None and len(self.offsets) == len(self.scales) == 1:
            channels = 1
        if not (
            kernels.compiled and source.size and channels <= _BLOCK and code is not None and self.dtype in TYPES[-3:]
        ):
            self.twin(source, target, channel_axis)
            return
        pixels = source.size // channels if channel_axis is None else math.prod(source.shape[channel_axis:-1])
        shapes = pixels, channels, channel_axis is not None
        source, constants = np.require(source, requirements=["C", "A"]), (*self._repeated, self.low, self.high)
        kernels.compiled.finish(source, code, target, TYPES.index(self.dtype), *shapes, *constants)

    def twin(self, source: NDArray[Any], target: NDArray[Any], channel_axis: int | None = None) -> None:
        """The same in NumPy, for every type."""
        # Half types cannot hold 16-bit pixels or the sums on the way, so only the result is rounded to them.
        wide: Any = np.float64 if np.float64 in (source.dtype, target.dtype) else np.float32
        shape = (-1,) if channel_axis is None else (-1, *[1] * (source.ndim - 1 - channel_axis))
        offsets, scales = (np.array(values, wide).reshape(shape) for values in (self.offsets, self.scales))
        source = source if channel_axis is None else np.moveaxis(source, -1, channel_axis)
        step = max(1, _TWIN_STEP_BYTES // max(1, target[:1].nbytes))
        with np.errstate(all="ignore"):
            for first in range(0, len(source), step):
                values = source[first : first + step].astype(wide, order="C")
                if (self.low, self.high) != (-math.inf, math.inf):
                    values.clip(wide(self.low), wide(self.high), out=values)
                values -= offsets
                values *= scales
                target[first : first + step] = _bfloat_bits(values) if self.dtype == "bfloat16" else values

    @cached_property
    def _repeated(self) -> list[NDArray[np.float32]]:
        return [np.resize(np.array(values, np.float32), _BLOCK) for values in (self.offsets, self.scales)]


def _bfloat_bits(values: NDArray[Any]) -> NDArray[Any]:
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
