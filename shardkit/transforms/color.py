"""Random changes of colour and tone."""

import math
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np

from shardkit.errors import UsageError
from shardkit.kernels.pixels.colour import CHANGES, JITTERS, STEP, colour, equalized, smoothed
from shardkit.kernels.pixels.images import Images
from shardkit.transforms.base import BuiltIn, check_probability, checked_range
from shardkit.transforms.layers import Array, Layer
from shardkit.transforms.plan import Stage, TransformPlan

Strength = float | tuple[float, float]
_NOTHING = CHANGES.index("nothing")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_OVERSHOOT = 0.75  # Resizing floats can carry them past 0 and 1: by rounding, and at sharp edges by much more.


@dataclass
class ColorJitter(BuiltIn):
    """Apply the four changes in random order. A number x draws a factor from 1 ± x, or a hue shift from ± x turns."""

    brightness: Strength = 0.0
    contrast: Strength = 0.0
    saturation: Strength = 0.0
    hue: Strength = 0.0

    def __post_init__(self) -> None:
        self._ranges = []
        for name in JITTERS:
            neutral, low, high = (0.0, -0.5, 0.5) if name == "hue" else (1.0, 0.0, math.inf)
            ends = getattr(self, name)
            if isinstance(ends, Real):
                if not 0 <= float(ends) <= high:
                    raise UsageError(f"{name} cannot be {ends!r}. Give a number from 0 to {high:g}, or (min, max).")
                ends = max(low, neutral - float(ends)), neutral + float(ends)
            if (ends := checked_range(name, ends, low, high)) != (neutral, neutral):
                self._ranges.append((CHANGES.index(name), *ends))

    def extend(self, plan: TransformPlan) -> None:
        changes, low, high = np.reshape(self._ranges, (-1, 3)).T
        check_colours(plan, any_channels=bool((changes == CHANGES.index("brightness")).all()))
        amounts, orders = low + (high - low) * plan.draws.uniform(len(changes)), plan.draws.orders(len(changes))
        change_colours(plan, changes[orders], np.take_along_axis(amounts, orders, axis=1))


@dataclass(frozen=True)
class RandomGrayscale(BuiltIn):
    """With probability `p`, put the luma into all three channels."""

    p: float = 0.1

    def __post_init__(self) -> None:
        check_probability(self.p)

    def extend(self, plan: TransformPlan) -> None:
        check_colours(plan)
        is_grey = plan.draws.uniform(1) < self.p
        change_colours(plan, np.where(is_grey, CHANGES.index("saturation"), _NOTHING), np.zeros(is_grey.shape))


def check_colours(plan: TransformPlan, any_channels: bool = False) -> None:
    """Refuse images whose colours mean nothing, whichever samples and changes are drawn."""
    for layer in (layer for layer in plan.layers.values() if not layer.is_mask):
        if layer.field is not None and layer.field.is_normalized:
            raise UsageError(
                f"{plan.owner} cannot change {layer.name!r}: its pixels are already normalised. Convert with "
                "--dtype uint8 or --encode jpeg, and the Loader will normalise them after the transform."
            )
        if layer.channels not in (1, 3) and not any_channels:
            raise UsageError(
                f"{plan.owner} needs grey or RGB, and {layer.name!r} has {layer.channels} channels. "
                "Convert with --color rgb, or use ColorJitter with brightness alone."
            )
        if layer.dtype.kind not in "uf":
            raise _unscaled(plan.owner, layer, "")


def change_colours(plan: TransformPlan, changes: Array, amounts: Array) -> None:
    """Apply a row of the colour kernel's steps to each chosen sample."""
    steps = np.empty(changes.shape, STEP)
    steps["change"], steps["amount"] = changes, amounts
    steps[~plan.chosen] = _NOTHING, 0
    plan.add(Stage(partial(_recolour, steps, plan.owner)))


def _recolour(all_steps: Array, owner: str, layer: Layer, source: Images, rows: slice, target: Images) -> None:
    # Each frame has its own mean, as in torchvision.
    if layer.dtype == np.uint8 and layer.channels in (1, 3):
        colour(source, all_steps[rows], target, by_frame=not layer.is_volume)
        return
    for at, steps in enumerate(all_steps[rows].tolist()):
        pixels = source[at]
        if steps and all(change == _NOTHING for change, _ in steps):
            target[at][...] = pixels
            continue
        if pixels.dtype.kind == "f" and (np.abs(pixels - 0.5) > 0.5 + _OVERSHOOT).any():
            raise _unscaled(owner, layer, f" from {np.nanmin(pixels)} to {np.nanmax(pixels)}")
        for part in [slice(None)] if layer.is_volume else range(len(pixels)):
            target[at][part] = _changed_as_floats(pixels[part], steps)


def _unscaled(owner: str, layer: Layer, values: str) -> UsageError:
    return UsageError(
        f"{owner} needs unsigned integers or floats from 0 to 1, but {layer.name!r} is {layer.dtype}{values}. "
        "Convert with --dtype uint8 or --encode jpeg."
    )


def _changed_as_floats(pixels: Array, steps: list[tuple[int, float]]) -> Array:
    is_integer = pixels.dtype.kind == "u"
    white = np.iinfo(pixels.dtype).max if is_integer else 1
    values = np.clip(pixels.astype(np.promote_types(pixels.dtype, np.float32)) / white, 0, 1)
    for change, amount in steps:
        values = _changed(values, CHANGES[change], amount)
    return (np.rint(values * white) if is_integer else values).astype(pixels.dtype)


def _changed(values: Array, change: str, amount: float) -> Array:
    """One change of floats from 0 to 1, by torchvision's rules for them. NaN stays NaN."""
    is_rgb = values.shape[-1] == 3
    base: Array
    match change:
        case "brightness":
            return np.clip(values * amount, 0, 1)
        case "contrast":
            base = np.asarray(np.nanmean(_luma(values) if is_rgb else values))
        case "saturation" if is_rgb:
            base = _luma(values)
        case "sharpness":
            base = np.moveaxis(smoothed(np.moveaxis(values, -1, 0)), 0, -1)
        case "hue" if is_rgb:
            return _hue_shifted(values, amount)
        case "posterize":
            return np.asarray(np.minimum(np.floor(values * 2**amount), 2**amount - 1) / 2**amount)
        case "solarize":
            return np.where(values < amount, values, 1 - values)
        case "autocontrast":
            low, high = (end.reduce(values.reshape(-1, values.shape[-1])) for end in (np.fmin, np.fmax))
            return np.divide(values - low, high - low, out=values.copy(), where=high > low)
        case "equalize":
            result = values.copy()
            for plane in np.moveaxis(result, -1, 0):
                known = ~np.isnan(plane)
                plane[known] = equalized((plane[known] * 255.999).astype(np.uint8)) / 255
            return result
        case _:
            return values
    return np.asarray(np.clip(base + (values - base) * amount, 0, 1))


def _luma(rgb: Array) -> Array:
    return np.asarray((rgb * _LUMA).sum(axis=-1, keepdims=True))


def _hue_shifted(rgb: Array, turns: float) -> Array:
    red, green, blue = np.moveaxis(rgb, -1, 0)
    top = np.maximum(np.maximum(red, green), blue)
    chroma = top - np.minimum(np.minimum(red, green), blue)
    scaled = np.select([top == red, top == green], [green - blue, blue - red + 2 * chroma], red - green + 4 * chroma)
    sixths = scaled / np.where(chroma > 0, chroma, 1) + 6 * turns
    phases = [(sixths + offset) % 6 for offset in (5, 3, 1)]
    return np.stack([top - chroma * np.clip(np.minimum(phase, 4 - phase), 0, 1) for phase in phases], axis=-1)
