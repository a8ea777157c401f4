"""Change the colour and tone of many 8-bit images, each by steps of its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit import kernels
from shardkit.kernels.pixels.images import Images, paired

JITTERS = ("brightness", "contrast", "saturation", "hue")
CHANGES = (*JITTERS, "sharpness", "posterize", "solarize", "autocontrast", "equalize", "nothing")
STEP = np.dtype([("change", np.int64), ("amount", np.float64)])
"""A position in CHANGES, and a factor: a saturation of 0 gives grey. The amount of "hue" is a share of a turn, of
"posterize" the bits to keep, and of "solarize" the share of white from which values are inverted."""


def colour(source: Images, steps: NDArray[np.void], target: Images, by_frame: bool) -> None:
    """Apply a row of `steps` to each grey or RGB image. The targets may be the sources.

    Means, extremes and histograms are those of each frame if `by_frame`, and else of the whole volume.
    """
    images = paired(source, target, steps)
    if source.values.dtype != np.uint8:
        raise ValueError("only images of bytes can be changed")
    if kernels.compiled is not None:
        kernels.compiled.colour(*images, np.ascontiguousarray(steps, STEP), source.channels, by_frame)
        return
    for at, own in enumerate(steps.tolist()):
        for pixels, out in zip(source[at], target[at], strict=True) if by_frame else [(source[at], target[at])]:
            if pixels.size:
                out[...] = np.moveaxis(_colour_twin(np.moveaxis(pixels, -1, 0), own), 0, -1)


def _colour_twin(planes: NDArray[Any], steps: list[tuple[int, float]]) -> NDArray[Any]:
    planes = planes.astype(np.int32, order="C")
    for number, amount in steps:
        match CHANGES[number]:
            case "brightness":
                planes = _stretched(0, planes, amount)
            case "contrast":
                grey = _luma(planes) if len(planes) == 3 else planes
                planes = _stretched((2 * int(grey.sum()) + grey.size) // (2 * grey.size), planes, amount)
            case "saturation" if len(planes) == 3:
                planes = _stretched(_luma(planes), planes, amount)
            case "hue" if len(planes) == 3:
                planes = _turned(planes, amount)
            case "sharpness":
                planes = _stretched(np.rint(smoothed(planes)), planes, amount)
            case "posterize":
                planes = planes & 0xFF00 >> int(min(amount, 8))
            case "solarize":
                planes = np.where(planes < amount * 255, planes, 255 - planes)
            case "autocontrast":
                planes = np.stack([_stretched_to_ends(plane) for plane in planes])
            case "equalize":
                planes = np.stack([equalized(plane) for plane in planes])
    return planes


def smoothed(planes: NDArray[Any]) -> NDArray[Any]:
    """Pillow's SMOOTH filter over the last two axes, as floats. It leaves the border as it is."""
    result = planes.astype(np.promote_types(planes.dtype, np.float32))
    rows = result[..., :-2, :] + result[..., 1:-1, :] + result[..., 2:, :]
    result[..., 1:-1, 1:-1] = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * result[..., 1:-1, 1:-1]) / 13
    return result


def equalized(plane: NDArray[Any]) -> NDArray[Any]:
    """Levels from 0 to 255, spread so that each is about as common as any other."""
    counts = np.bincount(plane.ravel(), minlength=1)
    step = (plane.size - counts[-1]) // 255
    return np.minimum((counts.cumsum() - counts + step // 2) // step, 255)[plane] if step else plane


def _stretched_to_ends(plane: NDArray[Any]) -> NDArray[Any]:
    low, high = int(plane.min()), int(plane.max())
    return (plane * (255 / (high - low)) - low * (255 / (high - low))).astype(np.int32) if low < high else plane


def _luma(planes: NDArray[Any]) -> NDArray[Any]:
    return (planes[0] * 19595 + planes[1] * 38470 + planes[2] * 7471 + 32768) >> 16


def _single(values: Any) -> NDArray[np.float32]:
    return np.asarray(values, np.float32)


def _stretched(base: Any, planes: NDArray[Any], factor: float) -> NDArray[Any]:
    return (_single(base) + _single(min(factor, 256)) * _single(planes - base)).astype(np.int32).clip(0, 255)


def _turned(planes: NDArray[Any], turns: float) -> NDArray[Any]:
    """The hue, with every rounding where the kernel has it."""
    red, green, blue = planes
    top = planes.max(axis=0)
    chroma = top - planes.min(axis=0)
    leading, spread = [red == top, green == top], _single(np.maximum(chroma, 1))
    ahead = _single(top - np.select(leading, [blue, red], green)) / spread
    behind = _single(top - np.select(leading, [green, blue], red)) / spread
    sixths = _single(np.select(leading, [0.0, 2.0], 4.0) + ahead - behind).astype(np.float64)
    wheel = _single(sixths / 6 + np.where(sixths < 0, 1, 0)).astype(np.float64)
    hue = 6 * (((wheel * 255).astype(np.int32) + int(turns * 255)) & 255)
    saturation = ((_single(chroma) / _single(np.maximum(top, 1))).astype(np.float64) * 255).astype(np.int32)
    depth = _single(top * saturation) * (_single(1) / _single(255 * 255))
    phases = np.stack([(hue + own * 255) % 1530 for own in (5, 3, 1)])
    return (_single(top) - depth * _single(np.minimum(phases, 1020 - phases).clip(0, 255)) + 0.5).astype(np.int32)
