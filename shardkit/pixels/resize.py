"""Resizing with Pillow's filters, for what the warp kernel does not take by itself: any type, NaN, and depth."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.kernels.pixels.images import Images
from shardkit.kernels.pixels.warp import AXIS, FILTERED_TYPES, Maps, identity_maps, warp

Box = Sequence[float]
"""The corner, then the size, in source pixels: (top, left, height, width), or six numbers for a volume."""


def resize_box(
    pixels: NDArray[Any], size: Sequence[int], box: Box | None = None, interpolation: str = "bilinear"
) -> NDArray[Any]:
    """Resize `box` (default: all) of an (H, W, C) image or (D, H, W, C) volume, or of a mask without its C.

    As in Pillow, the filter reaches outside the box, so this equals resizing the whole and cropping. NaN is left
    out of the averages, and stays where it covers most of a new pixel. The result has the type of `pixels`.
    """
    axes = len(size)
    voxels = pixels.reshape(*[1] * (3 - axes), *pixels.shape[:axes], -1)
    box = (*[0] * axes, *pixels.shape[:axes]) if box is None else box
    corner, extent, scaled = (0, *box[:axes])[-3:], (1, *box[axes:])[-3:], (1, *size)[-3:]
    maps = np.array([[(at, 0, voxels.shape[at], corner[at], extent[at], scaled[at], 0, 1) for at in range(3)]], AXIS)
    return _resized(voxels, maps, interpolation, in_depth=axes == 3).reshape(*size, *pixels.shape[axes:])


def warp_any(
    source: Images, maps: Maps, target: Images, interpolation: str, padding: str, fill: Any, in_depth: bool
) -> None:
    """The warp kernel, with the resizing of `resize_box`. `in_depth` says whether any map resizes a depth."""
    if _suits_kernel(source.values, interpolation, in_depth):
        warp(source, maps, target, interpolation, padding, fill)
        return
    for at, axes in enumerate(maps):
        resizing = axes[axes["source_axis"].argsort()]
        window = tuple(slice(first, first + count) for first, count in resizing[["window_start", "window"]].tolist())
        resizing["window_start"], resizing["start"], resizing["step"] = 0, 0, 1
        has_new_depth = resizing["scaled"][0] != resizing["window"][0]
        resized = Images.of(_resized(source[at][window], resizing[None], interpolation, has_new_depth))
        placing = identity_maps(resized.sizes)[:, axes["source_axis"]]
        placing["start"], placing["step"] = axes["start"], axes["step"]
        warp(resized, placing, Images.of(target[at]), "nearest", padding, fill)


def _suits_kernel(values: NDArray[Any], interpolation: str, in_depth: bool) -> bool:
    if interpolation == "nearest":
        return True
    if in_depth or values.dtype not in FILTERED_TYPES:
        return False
    if values.dtype == np.uint16:
        return interpolation == "bilinear"
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def _resized(voxels: NDArray[Any], maps: Maps, interpolation: str, in_depth: bool) -> NDArray[Any]:
    """One (D, H, W, C) array through a map that only resizes."""
    if _suits_kernel(voxels, interpolation, in_depth):
        return _warped(voxels, maps, interpolation)
    if voxels.dtype == np.uint16 and not in_depth:
        # Overshoot is clipped between the two passes, so their order shows. As in Pillow, the width goes first.
        across = _warped(voxels, _only(maps, [2], voxels), interpolation)
        return _warped(across, _only(maps, [1], across), interpolation)
    if voxels.dtype.kind != "f" or (known := np.isfinite(voxels)).all():
        return rounded(_resized_as_floats(voxels, maps, interpolation, in_depth), voxels.dtype)
    total = _resized_as_floats(np.where(known, voxels, 0), maps, interpolation, in_depth)
    share = _resized_as_floats(known.astype(total.dtype), maps, interpolation, in_depth)
    nearest = _warped(voxels, maps, "nearest")
    unknown = np.where(np.isinf(nearest), nearest, np.nan)
    return np.where(share >= 0.5, rounded(total / np.maximum(share, 0.5), voxels.dtype), unknown)


def _resized_as_floats(voxels: NDArray[Any], maps: Maps, interpolation: str, in_depth: bool) -> NDArray[Any]:
    floats = voxels.astype(np.float32 if np.can_cast(voxels.dtype, np.float32) else np.float64, copy=False)
    slices = _warped(floats, _only(maps, [1, 2], floats), interpolation)
    if not in_depth:
        return slices
    # The kernel filters rows, so each slice becomes one row of a single image.
    rows = slices.reshape(1, len(slices), -1, 1)
    return _warped(rows, _only(maps[:, [0, 0, 0]], [1], rows), interpolation).reshape(-1, *slices.shape[1:])


def _only(maps: Maps, axes: list[int], voxels: NDArray[Any]) -> Maps:
    """A map of `voxels` that follows `maps` along some axes, and leaves the others alone."""
    chosen = identity_maps(np.array([voxels.shape[:3]]))
    chosen[:, axes] = maps[:, axes]
    chosen["source_axis"] = 0, 1, 2
    return chosen


def _warped(voxels: NDArray[Any], maps: Maps, interpolation: str) -> NDArray[Any]:
    result = np.empty((*maps["scaled"][0].tolist(), voxels.shape[3]), voxels.dtype)
    warp(Images.of(voxels), maps, Images.of(result), interpolation)
    return result


def rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The nearest values that `dtype` holds. Halves go to the even one, where the kernels' go up."""
    if values.dtype == dtype:
        return values
    if dtype.kind == "f":
        return np.clip(values, np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
    if dtype.kind == "b":
        return values >= 0.5
    limits = np.iinfo(dtype)
    highest = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max
    return np.clip(np.rint(values), limits.min, highest).astype(dtype)
