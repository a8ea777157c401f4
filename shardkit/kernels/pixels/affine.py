"""Rotate, shear, scale and shift many images, each by a matrix of its own."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit import kernels
from shardkit.kernels.pixels.images import Images, filter_as_floats, is_filtered_directly, paired, rounded

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
"""The filters of Pillow's `transform`, which are not antialiased, and how many pixels each takes along an axis."""
IDENTITY = np.eye(2, 3)


def affine(source: Images, matrices: NDArray[Any], target: Images, filter: str = "nearest", fill: Any = 0) -> None:
    """Make each target from its source, which must lie elsewhere. `fill` is a value or a pixel.

    A (2, 3) matrix takes (x, y, 1) in the target to (x, y) in the source, in pixels from the top left corner.
    """
    images, dtype, taps = paired(source, target, matrices), source.values.dtype, TAPS[filter]
    pixel, matrices = np.full(source.channels, fill, dtype), np.ascontiguousarray(matrices, np.float64)
    if taps > 1 and not is_filtered_directly(dtype):
        filter_as_floats(partial(affine, filter=filter, fill=pixel), source, matrices, target)
    elif kernels.compiled is None or (taps > 1 and dtype == np.float64):
        for at, matrix in enumerate(matrices):
            pixels = source[at]
            with np.errstate(all="ignore"):
                stays = not pixels.size or (matrix == IDENTITY).all()
                target[at][...] = pixels if stays else _moved(pixels, matrix, taps, pixel)
    else:
        kernels.compiled.affine(*images, matrices, pixel, dtype.itemsize, taps)


def _moved(pixels: NDArray[Any], matrix: NDArray[np.float64], taps: int, fill: NDArray[Any]) -> NDArray[Any]:
    height, width = pixels.shape[1:3]
    rows, columns = np.arange(height)[:, None] + 0.5, np.arange(width) + 0.5
    x, y = (across * columns + (down * rows + shift) for across, down, shift in matrix)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    x, y = np.where(inside, x, 0), np.where(inside, y, 0)
    if taps == 1:
        return np.where(inside[..., None], pixels[:, y.astype(np.intp), x.astype(np.intp)], fill)
    floats = pixels.astype(np.promote_types(pixels.dtype, np.float32))
    (across, right), (down, bottom) = np.modf(x + 0.5), np.modf(y + 0.5)
    steps = range(-taps // 2, taps // 2)
    lines = [(bottom + step).astype(np.intp).clip(0, height - 1) for step in steps]
    places = [(right + step).astype(np.intp).clip(0, width - 1) for step in steps]
    blended = _between([_between([floats[:, line, place] for place in places], across) for line in lines], down)
    return np.where(inside[..., None], rounded(blended, pixels.dtype), fill)


def _between(values: list[NDArray[Any]], share: NDArray[np.float64]) -> Any:
    """A `share` of the way between the middle two values, adding in the kernel's order."""
    t = share.astype(values[0].dtype)[..., None]
    if len(values) == 2:
        return values[0] + (values[1] - values[0]) * t
    a, b, c, d = values
    return b + t * (c - a + t * (2 * (a - b) + c - d + t * (b - a - c + d)))
