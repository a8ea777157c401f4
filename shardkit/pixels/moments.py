"""Per-channel count, mean and summed squared deviation (M2), which combine without loss of precision."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_EXACT_ROWS = 256  # The squares of this many bytes sum within float32's 24 bits, in any order.
_BLOCK = 1 << 18


def measure(pixels: NDArray[Any], window: tuple[float, float] | None = None) -> NDArray[np.float64]:
    """(C, 3) of count, mean and M2 along the last axis, after clipping to `window`. NaN and infinities are left out."""
    if pixels.dtype == np.uint8 and window is None:
        return _measure_bytes(pixels)
    values = pixels.reshape(-1, pixels.shape[-1])
    step = max(_BLOCK // values.shape[1], 1)
    return merge([_measure_block(values[start : start + step], window) for start in range(0, len(values), step)])


def merge(moments: ArrayLike) -> NDArray[np.float64]:
    """The (C, 3) moments of the union of N parts, given theirs as (N, C, 3)."""
    counts, means, squares = np.moveaxis(np.asarray(moments, np.float64), -1, 0)
    count = counts.sum(axis=0)
    mean = (counts * means).sum(axis=0) / np.maximum(count, 1)
    return np.stack([count, mean, (squares + counts * (means - mean) ** 2).sum(axis=0)], axis=-1)


def combine(moments: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each channel's mean and population standard deviation from (N, C, 3) moments; NaN where it has no values."""
    count, mean, squares = merge(moments).T
    return np.where(count > 0, mean, np.nan), np.where(count > 0, np.sqrt(squares / np.maximum(count, 1)), np.nan)


def _measure_bytes(pixels: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Sums down the columns, which vectorise whatever the channel count, and are exact."""
    channels = pixels.shape[-1]
    rows = pixels.reshape(-1, pixels.shape[-2] * channels)
    totals = np.zeros((2, rows.shape[1]))
    for start in range(0, len(rows), _EXACT_ROWS):
        block = rows[start : start + _EXACT_ROWS].astype(np.float32)
        totals[0] += np.einsum("ij->j", block)
        totals[1] += np.einsum("ij,ij->j", block, block)
    count = pixels.size // channels
    sums, squares = np.einsum("kwc->kc", totals.astype(np.int64).reshape(2, -1, channels)).tolist()
    return np.array([(count, s / count, (q * count - s * s) / count) for s, q in zip(sums, squares, strict=True)])


def _measure_block(values: NDArray[Any], window: tuple[float, float] | None) -> NDArray[np.float64]:
    planes = np.array(values.T, np.float64, order="C")
    if window is not None:
        planes.clip(*window, out=planes)
    count = np.full(len(planes), planes.shape[1])
    unknown = None
    if values.dtype.kind == "f" and not (known := np.isfinite(planes)).all():
        count, unknown = known.sum(axis=1), ~known
        planes[unknown] = 0
    mean = planes.sum(axis=1) / np.maximum(count, 1)
    planes -= mean[:, None]
    if unknown is not None:
        planes[unknown] = 0
    planes *= planes
    return np.stack([count, mean, planes.sum(axis=1)], axis=-1)
