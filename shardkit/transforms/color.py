"""Random changes of brightness, contrast, saturation and hue."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from shardkit.errors import UsageError
from shardkit.kernels.colour import CHANGES, JITTERS, STEP, colour
from shardkit.kernels.images import Images
from shardkit.transforms.base import BuiltIn, checked_range
from shardkit.transforms.layers import Array, Layer
from shardkit.transforms.plan import TransformPlan

Strength = float | tuple[float, float]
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
        steps = np.empty((len(plan.sizes), len(changes)), STEP)
        steps["change"], steps["amount"] = changes, low + (high - low) * plan.draws.uniform(len(changes))
        for layer in plan.layers.values():
            if not layer.is_mask:
                _check_layer(layer, changes)
        plan.add(_Jitter(np.take_along_axis(steps, plan.draws.orders(len(changes)), axis=1)))


@dataclass
class _Jitter:
    """The stage that applies each sample's row of steps."""

    steps: Array
    sizes: None = None

    def run(self, layer: Layer, source: Images, rows: slice, target: Images) -> None:
        # Each frame has its own mean, as in torchvision.
        if layer.dtype == np.uint8 and layer.channels in (1, 3):
            colour(source, self.steps[rows], target, by_frame=not layer.is_volume)
            return
        for at, steps in enumerate(self.steps[rows].tolist()):
            pixels, named = source[at], [(CHANGES[change], amount) for change, amount in steps]
            _check_values(layer.name, pixels)
            if layer.channels == 1:
                named = [(name, amount) for name, amount in named if name in ("brightness", "contrast")]
            for part in [slice(None)] if layer.is_volume else range(len(pixels)):
                target[at][part] = _jitter_floats(pixels[part], named)


def _check_layer(layer: Layer, changes: Array) -> None:
    if layer.field is not None and layer.field.is_normalized:
        raise UsageError(
            f"ColorJitter cannot change {layer.name!r}: its pixels are already normalised. Convert with "
            "--dtype uint8 or --encode jpeg, and the Loader will normalise them after the transform."
        )
    if layer.channels not in (1, 3) and (changes != CHANGES.index("brightness")).any():
        raise UsageError(
            f"ColorJitter needs grey or RGB for all but brightness, and {layer.name!r} has {layer.channels} "
            "channels. Convert with --color rgb, or use brightness alone."
        )


def _check_values(name: str, pixels: Array) -> None:
    if pixels.dtype.kind not in "uf" or (pixels.dtype.kind == "f" and (np.abs(pixels - 0.5) > 0.5 + _OVERSHOOT).any()):
        raise UsageError(
            f"ColorJitter needs unsigned integers or floats from 0 to 1, but {name!r} is {pixels.dtype} from "
            f"{np.nanmin(pixels)} to {np.nanmax(pixels)}. Convert with --dtype uint8 or --encode jpeg."
        )


def _jitter_floats(pixels: Array, steps: list[tuple[str, float]]) -> Array:
    is_integer = pixels.dtype.kind == "u"
    white = np.iinfo(pixels.dtype).max if is_integer else 1
    values = np.clip(pixels.astype(np.promote_types(pixels.dtype, np.float32)) / white, 0, 1)
    for name, amount in steps:
        if name == "hue":
            values = _hue_shifted(values, amount)
        elif name == "brightness":
            values = np.clip(values * amount, 0, 1)
        else:
            grey = values if values.shape[-1] == 1 else (values * _LUMA).sum(axis=-1, keepdims=True)
            base = np.nanmean(grey) if name == "contrast" else grey
            values = np.clip(base + (values - base) * amount, 0, 1)
    return (np.rint(values * white) if is_integer else values).astype(pixels.dtype)


def _hue_shifted(rgb: Array, turns: float) -> Array:
    red, green, blue = np.moveaxis(rgb, -1, 0)
    top = np.maximum(np.maximum(red, green), blue)
    chroma = top - np.minimum(np.minimum(red, green), blue)
    scaled = np.select([top == red, top == green], [green - blue, blue - red + 2 * chroma], red - green + 4 * chroma)
    sixths = scaled / np.where(chroma > 0, chroma, 1) + 6 * turns
    phases = [(sixths + offset) % 6 for offset in (5, 3, 1)]
    return np.stack([top - chroma * np.clip(np.minimum(phase, 4 - phase), 0, 1) for phase in phases], axis=-1)
