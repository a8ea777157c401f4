"""Resize, crop and pad by torchvision's rules, applied alike to an image, its masks and its points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.pixels.normalize import with_nan
from shardkit.pixels.resize import Box, resize_box, rounded

Size = tuple[int, ...]
"""(H, W) or (D, H, W)."""


def resized_size(size: Sequence[int], resize: int | Sequence[int]) -> Size:
    """The size after `Resize`: one number sets the short side, and the long one is truncated. HxW keeps the depth."""
    if not isinstance(resize, int):
        return (*size[: len(size) - len(resize)], *resize)
    *depth, height, width = size
    if width <= height:
        return (*depth, int(resize * height / width), resize)
    return (*depth, resize, int(resize * width / height))


def crop_offset(size: int, crop: int) -> int:
    """Where `CenterCrop` starts along one axis. Negative where it pads, the odd pixel going right or down."""
    return round((size - crop) / 2) if size >= crop else -((crop - size) // 2)


@dataclass(frozen=True)
class Geometry:
    """Either `resize` and then `crop`, or `pad`, which scales to fit inside a size and fills the rest."""

    resize: int | Size | None = None
    crop: Size | None = None
    pad: Size | None = None
    interpolation: str = "bilinear"

    @property
    def axes(self) -> int:
        """How many axes it names: 0 where it does nothing, 2 or 3."""
        sizes = (self.resize, self.crop, self.pad)
        return max((2 if isinstance(size, int) else len(size) for size in sizes if size), default=0)

    def layout(self, source: Size) -> "ResolvedGeometry":
        """What becomes of an image or volume of this size."""
        resized = source
        if self.pad:
            kept = len(source) - len(self.pad)
            scale = min(limit / length for limit, length in zip(self.pad, source[kept:], strict=True))
            resized = (*source[:kept], *(max(round(length * scale), 1) for length in source[kept:]))
        elif self.resize:
            resized = resized_size(source, self.resize)
        size = resized_size(resized, self.pad or self.crop or ())
        return ResolvedGeometry(source, resized, size, tuple(map(crop_offset, resized, size)), self.interpolation)

    def fixed_size(self, axes: int) -> tuple[int | None, ...]:
        """The lengths that every result has, with None for those that depend on the source."""
        size: list[int | None] = [None] * axes
        for step in (self.resize, self.crop, self.pad):
            if isinstance(step, tuple):
                size[axes - len(step) :] = step
        return tuple(size)


@dataclass(frozen=True)
class ResolvedGeometry:
    """A `Geometry` worked out for one size of `source`.

    The source is scaled to `resized`. The window of `size` at `offset` is then kept, and filled where it overhangs.
    """

    source: Size
    resized: Size
    size: Size
    offset: Size
    interpolation: str

    def image(self, pixels: NDArray[Any], fill: Sequence[float] = (0,), extent: Box | None = None) -> NDArray[Any]:
        """Apply it to channels-last pixels. If they were decoded reduced, `extent` is the source's box in them."""
        if type(pixels) is not np.ndarray and isinstance(pixels, np.ma.MaskedArray):
            return self._with_gaps(pixels, fill)
        if self.resized == self.source or self.interpolation == "nearest":
            return self._padded(self._nearest(pixels), fill)
        axes = len(self.source)
        extent = (*[0] * axes, *self.source) if extent is None else extent
        scales = [length / resized for length, resized in zip(extent[axes:], self.resized, strict=True)]
        corner = [extent[axis] + window.start * scales[axis] for axis, window in enumerate(self._windows())]
        visible = tuple(map(min, self.size, self.resized))
        box = (*corner, *(length * scale for length, scale in zip(visible, scales, strict=True)))
        return self._padded(resize_box(pixels, visible, box, self.interpolation), fill)

    def mask(self, ids: NDArray[Any], fill: int = 0) -> NDArray[Any]:
        """Apply it to a mask, by nearest neighbour."""
        return self._padded(self._nearest(ids), (fill,))

    def points(self, xy: NDArray[Any]) -> NDArray[np.float64]:
        """Move (..., 2) coordinates, whose origin is the top left corner of the first pixel."""
        scale = [self.resized[axis] / self.source[axis] for axis in (-1, -2)]
        return xy * np.array(scale) - [self.offset[-1], self.offset[-2]]

    def _with_gaps(self, pixels: np.ma.MaskedArray[Any, Any], fill: Sequence[float]) -> NDArray[Any]:
        """Apply it to integers whose masked values are left out as NaN is. New gaps hold the array's `fill_value`."""
        if self.resized == self.source or self.interpolation == "nearest":
            return np.ma.MaskedArray(self.image(np.asarray(pixels), fill), self.mask(np.ma.getmaskarray(pixels)))
        floats = self.image(with_nan(pixels), fill)
        gaps = np.isnan(floats)
        whole = rounded(np.where(gaps, 0, floats).astype(np.float64), pixels.dtype)
        whole[gaps] = pixels.fill_value
        return np.ma.MaskedArray(whole, gaps)

    def _windows(self) -> list[slice]:
        """The part of the resized source that is kept."""
        return [
            slice(max(offset, 0), min(offset + size, resized))
            for offset, size, resized in zip(self.offset, self.size, self.resized, strict=True)
        ]

    def _nearest(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.resized != self.source:
            values = resize_box(values, self.resized, None, "nearest")
        return values[tuple(self._windows())]

    def _padded(self, values: NDArray[Any], fill: Sequence[float]) -> NDArray[Any]:
        axes = len(self.size)
        if values.shape[:axes] == self.size:
            return values
        padded = np.empty((*self.size, *values.shape[axes:]), values.dtype)
        padded[0] = np.array(fill).astype(values.dtype)
        padded[1:] = padded[0]  # Broadcasting rows is many times faster than broadcasting a colour.
        corner = [max(-offset, 0) for offset in self.offset]
        padded[tuple(slice(at, at + length) for at, length in zip(corner, values.shape, strict=False))] = values
        return padded
