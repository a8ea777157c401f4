"""Crop, resize, pad, flip and turn many images, each by a map of its own."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit import kernels
from shardkit.kernels.pixels.images import Images

ROUNDING_VERSION = "1"
"""Conversions record it beside their libraries' versions. Raise it with any change that could move a pixel."""
FILTERS = ("bilinear", "bicubic", "lanczos", "nearest")
"""Pillow's filters. The first three are antialiased, and reach 1, 2 and 3 pixels."""
PADDINGS = ("constant", "edge", "reflect", "symmetric")
"""As in `np.pad`."""
FILTERED_TYPES = tuple(map(np.dtype, (np.uint8, np.uint16, np.float32, np.float64)))
"""The types that the antialiased filters take. "nearest" takes any."""
AXIS = np.dtype(
    [
        ("source_axis", np.int64),  # The source's axis along which this one runs.
        ("window_start", np.int64),  # The source's pixels that exist for the filter: the first, and how many.
        ("window", np.int64),
        ("corner", np.float64),  # The part of the window that is resized: where it begins, and its length.
        ("extent", np.float64),
        ("scaled", np.int64),  # How many pixels that part becomes.
        ("start", np.int64),  # The target's pixel i is the scaled pixel start + i * step, or else padding.
        ("step", np.int64),  # 1 or -1.
    ]
)
"""How one axis of a target is made. A *map* is three of these: for the depth, the height and the width."""
Maps = NDArray[np.void]


def identity_maps(sizes: NDArray[np.int64]) -> Maps:
    """The (N, 3) maps that copy images of these sizes."""
    maps = np.zeros(sizes.shape, AXIS)
    maps["source_axis"], maps["step"] = (0, 1, 2), 1
    maps["window"] = maps["extent"] = maps["scaled"] = sizes
    return maps


def warp(
    source: Images, maps: Maps, target: Images, filter: str = "nearest", padding: str = "constant", fill: Any = 0
) -> None:
    """Make each target from its source. Only "nearest" can resize the depth. `fill` is a value or a pixel."""
    dtype = source.values.dtype
    if (dtype, source.channels) != (target.values.dtype, target.channels) or dtype.hasobject:
        raise ValueError("the sources and targets must have one type of number, and one number of channels")
    if filter != "nearest" and dtype not in FILTERED_TYPES:
        raise ValueError(f"{filter} cannot filter {dtype}")
    pixel = np.full(source.channels, fill, dtype)
    if kernels.compiled is None:
        for at, axes in enumerate(maps.tolist()):
            _warp_twin(source[at], [_Axis(*axis) for axis in axes], target[at], filter, padding, pixel)
        return
    kernels.compiled.warp(
        *(source.values, source.starts, source.sizes, target.values, target.starts, target.sizes),
        *(np.ascontiguousarray(maps, AXIS), pixel, dtype.itemsize, FILTERS.index(filter), PADDINGS.index(padding)),
    )


class _Axis(NamedTuple):
    source_axis: int
    window_start: int
    window: int
    corner: float
    extent: float
    scaled: int
    start: int
    step: int

    @property
    def rescales(self) -> bool:
        return (self.corner, self.extent, self.scaled) != (0, self.window, self.window)


def _warp_twin(
    pixels: NDArray[Any], axes: list[_Axis], out: NDArray[Any], filter: str, padding: str, fill: NDArray[Any]
) -> None:
    ordered = sorted(axes)
    pixels = pixels[tuple(slice(axis.window_start, axis.window_start + axis.window) for axis in ordered)]
    if not pixels.size:
        out[...] = fill
        return
    if filter == "nearest":
        for axis in (axis for axis in axes if axis.rescales):
            steps = np.full(axis.scaled, axis.extent / axis.scaled)
            steps[0] = axis.corner + steps[0] / 2
            pixels = pixels.take(steps.cumsum().astype(np.intp), axis.source_axis, mode="clip")
    elif any(axis.rescales for axis in axes):
        pixels = _blended(pixels, ordered[1], filter)
        if ordered[2].rescales:
            pixels = _blended(pixels.swapaxes(1, 2), ordered[2], filter).swapaxes(1, 2)
    pixels = pixels.transpose(*(axis.source_axis for axis in axes), 3)
    outside = []
    for number, (axis, length) in enumerate(zip(axes, out.shape, strict=False)):
        shown = axis.start + axis.step * np.arange(length)
        before, after = -shown.min(initial=0), max(shown.max(initial=0) + 1 - axis.scaled, 0)
        if (before or after) and padding != "constant":
            shown = np.pad(np.arange(axis.scaled), (before, after), padding)[shown + before]  # type: ignore[call-overload]
        pixels = pixels.take(shown, number, mode="clip")
        outside.append((shown < 0) | (shown >= axis.scaled))
    out[...] = pixels
    out[outside[0]] = out[:, outside[1]] = out[:, :, outside[2]] = fill


def _blended(pixels: NDArray[Any], axis: _Axis, filter: str) -> NDArray[Any]:
    """Filter along the second axis. A matrix product would round differently with each BLAS and thread count."""
    pixels = np.ascontiguousarray(pixels)
    first, weights = _taps(axis, filter)
    initial: Any = np.float64(0.5 if pixels.dtype == np.uint16 else 0)
    if pixels.dtype == np.uint8:
        bits = next(bits for bits in range(21, 0, -1) if weights.max() * 2**bits < 32767.5)
        weights = (weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
        initial = np.int32(2 ** (bits - 1))
    sums = np.full((len(pixels), axis.scaled, *pixels.shape[2:]), initial)
    with np.errstate(all="ignore"):
        for tap, column in enumerate(weights.T):
            sums += pixels.take(first + tap, 1) * column[:, None, None]
        if pixels.dtype == np.uint8:
            sums >>= bits
        if pixels.dtype.kind == "u":
            sums.clip(0, np.iinfo(pixels.dtype).max, out=sums)
        return sums.astype(pixels.dtype)


def _taps(axis: _Axis, filter: str) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """For each scaled pixel, the first source pixel that it averages, and the weights from there on."""
    scale = axis.extent / axis.scaled
    stretch = max(scale, 1)
    reach = (FILTERS.index(filter) + 1) * stretch
    count = min(math.ceil(2 * reach), axis.window)
    centres = axis.corner + (np.arange(axis.scaled) + 0.5) * scale
    first = (centres - reach + 0.5).astype(np.intp).clip(0, axis.window - count)
    x = np.abs(first[:, None] + np.arange(count) + 0.5 - centres[:, None]) * (1 / stretch)
    if filter == "bilinear":
        weights = np.where(x < 1, 1 - x, 0)
    elif filter == "bicubic":
        weights = np.select([x < 1, x < 2], [(1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5])
    else:
        weights = np.where(x < 3, _sinc(x) * _sinc(x / 3), 0)
    return first, weights / weights.cumsum(axis=1)[:, -1:]  # `sum` would add in another order than the kernel.


def _sinc(x: NDArray[np.float64]) -> NDArray[np.float64]:
    turns = np.floor(x + 0.5)
    rest, series = x - turns, np.ones_like(x)
    for k in range(8, 0, -1):
        series = 1 - series * ((math.pi * rest) ** 2 * (1 / (2 * k * (2 * k + 1))))
    return np.divide(series * rest, np.where(turns % 2, -x, x), out=series, where=turns > 0)
