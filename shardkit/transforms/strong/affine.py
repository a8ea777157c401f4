"""Random rotation, shift, scale and shear."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.kernels.pixels.affine import TAPS
from shardkit.transforms.base import BuiltIn, as_python, checked_interpolation, checked_range
from shardkit.transforms.geometric import Fill
from shardkit.transforms.layers import Array
from shardkit.transforms.plan import DEPTH, TransformPlan


@dataclass
class RandomAffine(BuiltIn):
    """Shear, scale and turn clockwise about `center`, then shift by up to `translate` of the width and height.

    `degrees` and `shear` are a number x for ± x, or (min, max). Two more numbers in `shear` are the range along y.
    """

    degrees: float | Sequence[float]
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: float | Sequence[float] | None = None
    interpolation: str = "nearest"
    fill: Fill | None = 0
    center: Sequence[float] | None = None
    _: KW_ONLY
    mask_fill: int = 0

    def __post_init__(self) -> None:
        self.interpolation = checked_interpolation(self.interpolation, tuple(TAPS))
        shear = 0 if self.shear is None else as_python(self.shear)
        along_x, along_y = (shear[:2], shear[2:]) if isinstance(shear, Sequence) and len(shear) == 4 else (shear, 0)
        shifts = [0, 0] if self.translate is None else _pair("translate", self.translate, 0, 1)
        self._ranges = [
            _angles("degrees", self.degrees, math.inf),
            *((-shift, shift) for shift in shifts),
            (1.0, 1.0) if self.scale is None else checked_range("scale", self.scale, low=1e-6),
            *(_angles("shear", ends, 180) for ends in (along_x, along_y)),
        ]
        if self.center is not None:
            self.center = _pair("center", self.center, -math.inf, math.inf)

    def extend(self, plan: TransformPlan) -> None:
        plan.begin_geometry()
        (low, high), sides = np.transpose(self._ranges), plan.sizes[:, :DEPTH:-1]
        drawn = low + (high - low) * plan.draws.uniform(len(low))
        center = sides / 2 if self.center is None else np.array(self.center)
        matrices = affine_matrices(center, drawn[:, 0], np.rint(drawn[:, 1:3] * sides), drawn[:, 3], drawn[:, 4:])
        plan.affine(matrices, self.interpolation, self.fill, self.mask_fill)


def affine_matrices(center: Array, degrees: Array, shift: Array, scale: Array | float, shear: Array) -> Array:
    """The (N, 2, 3) matrices of torchvision's `affine`. `center`, `shift` and `shear` have an x and a y."""
    turn, (along_x, along_y) = np.radians(degrees), np.radians(shear).T
    first = np.stack([np.cos(turn - along_y), np.sin(turn - along_y)]) / np.cos(along_y)
    second = np.stack([-np.sin(turn), np.cos(turn)]) - first * np.tan(along_x)
    first, second = (first * scale).T, (second * scale).T
    return np.stack([first, second, center + shift - first * center[..., :1] - second * center[..., 1:]], axis=-1)


def _angles(name: str, ends: Any, most: float) -> tuple[float, float]:
    ends = as_python(ends)
    if isinstance(ends, Real):
        if not (0 <= float(ends) <= most and math.isfinite(ends)):
            raise UsageError(f"{name} cannot be {ends!r}. Give degrees from 0 to {most:g}, or (min, max).")
        return -float(ends), float(ends)
    return checked_range(name, ends, -most, most)


def _pair(name: str, given: Any, low: float, high: float) -> list[float]:
    pair = as_python(given)
    is_pair = isinstance(pair, Sequence) and len(pair) == 2
    if is_pair and all(isinstance(one, Real) and math.isfinite(one) and low <= float(one) <= high for one in pair):
        return [float(one) for one in pair]
    unit = "in pixels" if math.isinf(high) else f"as shares of the width and height, from {low:g} to {high:g}"
    raise UsageError(f"{name} cannot be {given!r}. Give (x, y) {unit}.")
