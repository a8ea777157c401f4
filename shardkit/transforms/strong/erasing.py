"""Erasing a random rectangle, with a value that is given as the model will see it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.formats.schema import Field, Normalization
from shardkit.kernels.pixels.erase import erase
from shardkit.kernels.pixels.images import rounded
from shardkit.storage.ranges import Int64s
from shardkit.transforms.base import BuiltIn, as_python, check_probability, checked_range
from shardkit.transforms.layers import Array, Layer
from shardkit.transforms.plan import HEIGHT, Stage, TransformPlan

Pending = Callable[[Field, np.dtype[Any], int], Normalization | None]
"""Gives the normalisation that is still to come for an image of this field, type and number of channels."""
_ATTEMPTS = 10
_NOISE_LEVELS = 4096


def _deferred(field: Field, dtype: np.dtype[Any], channels: int) -> Normalization | None:
    return None if field.is_normalized else field.normalization


PENDING: ContextVar[Pending] = ContextVar("pending", default=_deferred)


@dataclass
class RandomErasing(BuiltIn):
    """With probability `p`, paint over a share (`scale`) of the area, at a height over width of `ratio`.

    `value` is a number, one for each channel, or "random". It is what the batch holds after the Loader has normalised
    it, so 0 is the mean colour. `inplace` has no effect.
    """

    p: float = 0.5
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: float | Sequence[float] | str = 0.0
    inplace: bool = False

    def __post_init__(self) -> None:
        check_probability(self.p)
        self.scale = checked_range("scale", self.scale, high=1)
        self.ratio = checked_range("ratio", self.ratio, low=1e-6)
        self.value = as_python(self.value)
        values = self.value if isinstance(self.value, list | tuple) else [self.value]
        if self.value != "random" and not (values and all(isinstance(value, Real) for value in values)):
            raise UsageError(f'value cannot be {self.value!r}. Give a number, one for each channel, or "random".')

    def extend(self, plan: TransformPlan) -> None:
        images = [layer for layer in plan.layers.values() if not layer.is_mask]
        for layer in images:
            if (plan.final_sizes(layer)[:, HEIGHT:] != plan.sizes[:, HEIGHT:]).any():
                raise UsageError(
                    f"RandomErasing cannot erase one rectangle from {images[0].name!r} and {layer.name!r}, which "
                    "differ in size. Give them one size when converting, or leave one out with fields=."
                )
        patches, palettes = self._patches(plan), {layer.name: self._palette(layer) for layer in images}
        plan.add(Stage(lambda layer, source, rows, target: erase(source, patches[rows], target, palettes[layer.name])))

    def _patches(self, plan: TransformPlan) -> Int64s:
        patches = np.zeros((len(plan.sizes), 5), np.int64)
        (least, most), (flattest, tallest) = self.scale, self.ratio
        waiting = np.flatnonzero((plan.draws.uniform(1)[:, 0] < self.p) & plan.chosen)
        for _ in range(_ATTEMPTS):
            if not len(waiting):
                break
            drawn, whole = plan.draws.uniform(5, waiting), plan.sizes[waiting, HEIGHT:]
            area = whole[:, 0] * whole[:, 1] * (least + (most - least) * drawn[:, 0])
            ratio = flattest * (tallest / flattest) ** drawn[:, 1]
            box = np.rint(np.sqrt([area * ratio, area / ratio])).T
            fits = (box < whole).all(axis=1)
            patches[waiting[fits]] = np.hstack([drawn[:, 2:4] * (whole - box + 1), box, drawn[:, 4:] * 2**32])[fits]
            waiting = waiting[~fits]
        return patches

    def _palette(self, layer: Layer) -> Array:
        """The stored pixels that become `value` in the batch: one, or the equally likely levels of the noise."""
        field, dtype, is_noise = layer.field, layer.dtype, self.value == "random"
        # A step that changed the type has taken the scale into its own hands.
        is_as_stored = field is not None and (dtype == field.numpy_dtype or dtype.kind == field.numpy_dtype.kind == "f")
        later = PENDING.get()(field, dtype, layer.channels) if field and is_as_stored else None
        if is_noise and later is None and dtype.kind == "u":
            values = np.floor(_shares() * (np.iinfo(dtype).max + 1.0))
        else:
            values = _normal_levels() if is_noise else np.array(self.value, np.float64).reshape(1, -1)
        if values.shape[1] not in (1, layer.channels):
            raise UsageError(
                f"RandomErasing has {values.shape[1]} values, but {layer.name!r} has {layer.channels} channel(s). "
                "Give one value, or one for each channel."
            )
        if later is not None:
            values = later.low + (later.high - later.low) * (values * later.std + later.mean)
        pixels = rounded(np.broadcast_to(values, (len(values), layer.channels)), dtype)
        if not is_noise and dtype.kind != "f" and not (np.abs(pixels - values) <= (0.5 if later else 0)).all():
            advice = (
                "Give it as after normalising, where 0 is the mean colour." if later else "Give a value of that type."
            )
            raise UsageError(f"RandomErasing cannot put value={self.value!r} into {layer.name!r}, of {dtype}. {advice}")
        return pixels


def _shares() -> Array:
    return (np.arange(_NOISE_LEVELS)[:, None] + 0.5) / _NOISE_LEVELS


@cache
def _normal_levels() -> Array:
    from statistics import NormalDist

    return np.array([[NormalDist().inv_cdf(share)] for share in _shares()[:, 0].tolist()])
