"""From stored pixels of any type and channel count to what a screen can show."""

import colorsys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.formats.schema import Field

Color = tuple[int, int, int]
NOT_A_NUMBER: Color = (255, 0, 255)
_CLASS_COLORS: tuple[Color, ...] = (
    (255, 64, 64), (40, 200, 80), (50, 120, 255), (255, 210, 0), (0, 220, 220), (255, 130, 0), (160, 90, 255),
    (170, 230, 0),
)  # fmt: skip
_OUTLIER_PERCENT = 0.5
_MOST_MEASURED = 1 << 18
_NEARLY_BLACK = 16  # Grey 8-bit images that stay below this are on a scale of their own, such as 0 and 1.


def displayed(field: Field, pictures: NDArray[Any]) -> tuple[NDArray[np.uint8], str]:
    """One sample's (N, H, W, C) pictures as RGB, all on one scale, and a note on what was done to show them."""
    channels = pictures.shape[-1]
    shown = 3 if channels >= 3 else 1
    notes = [] if shown == channels else [f"band{'s 0-2' if shown == 3 else ' 0'} of {channels}"]
    values = _source_values(field, pictures[..., :shown])
    finite = np.isfinite(values)
    limits = _natural_limits(field, values)
    if limits is None:
        low, high = _stretched_limits(values, by_band=channels > 3)
        if finite.any():
            notes.append(f"range {_number(np.min(low))} to {_number(np.max(high))}")
    else:
        low, high = map(np.asarray, limits)
    with np.errstate(all="ignore"):
        levels = np.where(high > low, (values - low) / (high - low), np.where(low == 0, 0, 0.5))
    rgb = np.rint(np.nan_to_num(levels).clip(0, 1) * 255).astype(np.uint8).repeat(3 // shown, axis=-1)
    if not finite.all():
        rgb[~finite.all(axis=-1)] = NOT_A_NUMBER
        notes.append("magenta: NaN")
    return rgb, ", ".join(notes)


def color_of(class_id: int) -> Color:
    """The same for an id on every sheet."""
    if 1 <= class_id <= len(_CLASS_COLORS):
        return _CLASS_COLORS[class_id - 1]
    red, green, blue = colorsys.hsv_to_rgb(class_id * 0.618034 % 1, 0.6 + 0.2 * (class_id % 3), 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def _source_values(field: Field, stored: NDArray[Any]) -> NDArray[Any]:
    values = stored.astype(np.result_type(stored.dtype, np.float32))
    if (how := field.normalization) is None or how.deferred:
        return values
    mean, std = (np.array(constants[: stored.shape[-1]], values.dtype) for constants in (how.mean, how.std))
    return (values * std + mean) * (how.high - how.low) + how.low


def _natural_limits(field: Field, values: NDArray[Any]) -> tuple[float, float] | None:
    """Black and white, where a window or an 8-bit source fixes them."""
    how = field.normalization
    if how is not None and how.clip:
        return how.low, how.high
    is_8_bit = field.dtype == "uint8" or (how is not None and how.high == 255)
    if is_8_bit and not (values.shape[-1] == 1 and 0.5 < values.max() < _NEARLY_BLACK + 0.5):
        return 0, 255
    return None


def _stretched_limits(values: NDArray[Any], by_band: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """Limits that leave out the few extreme values. A colour image gets one pair, so that its hues stay."""
    limits = []
    for band in np.moveaxis(values, -1, 0) if by_band else [values]:
        known = band[np.isfinite(band)]
        if not known.size:
            limits.append((0.0, 1.0))
            continue
        some = known if known.size <= _MOST_MEASURED else np.random.default_rng(0).choice(known, _MOST_MEASURED)
        low, high = np.percentile(some.astype(np.float64), (_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT))
        limits.append((low, high) if high > low else (known.min(), known.max()))
    lows, highs = np.array(limits, values.dtype).T
    return lows, highs


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
