"""Resizing, cropping, flipping and turning, with torchvision's sizes and sampling rules."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np

from shardkit.errors import UsageError, check_choice
from shardkit.options import INTERPOLATIONS
from shardkit.transforms.base import (
    BuiltIn,
    Lengths,
    as_python,
    check_probability,
    checked_interpolation,
    checked_range,
    checked_size,
)
from shardkit.transforms.coordinates import ChosenSamples
from shardkit.transforms.layers import Array
from shardkit.transforms.plan import DEPTH, HEIGHT, WIDTH, TransformPlan

PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]
Fill = float | Sequence[float]
_ATTEMPTS = 10
_AXES = {"d": DEPTH, "h": HEIGHT, "w": WIDTH}


@dataclass
class Resize(BuiltIn):
    """Scale the shorter side to `size`, or the whole to (height, width) or (depth, height, width)."""

    size: Any
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        self.size = checked_size(self.size)
        self.interpolation = checked_interpolation(self.interpolation, INTERPOLATIONS)

    def extend(self, plan: TransformPlan) -> None:
        plan.begin_geometry()
        if isinstance(self.size, int):
            sizes, plane = plan.sizes.copy(), plan.sizes[:, HEIGHT:]
            sizes[:, HEIGHT:] = self.size * plane // plane.min(axis=1, keepdims=True)
        else:
            sizes = plan.target(self.size)
        plan.resize(sizes, self.interpolation)


@dataclass
class CenterCrop(BuiltIn):
    """Cut `size` from the middle, padding a smaller sample."""

    size: Any
    _: KW_ONLY
    fill: Fill = 0
    mask_fill: int = 0

    def __post_init__(self) -> None:
        self.size = checked_size(self.size)

    def extend(self, plan: TransformPlan) -> None:
        plan.begin_geometry()
        sizes = plan.target(self.size)
        half = (plan.sizes - sizes) / 2
        # Cutting rounds half to even, and padding puts the odd pixel right or down.
        starts = np.where(half < 0, np.ceil(half), np.rint(half)).astype(np.int64)
        plan.crop(starts, sizes, "constant", self.fill, self.mask_fill)


@dataclass
class RandomCrop(BuiltIn):
    """Cut `size` from anywhere in the sample, after `padding`: one number, (x, y) or (left, top, right, bottom)."""

    size: Any
    padding: Lengths | None = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: PaddingMode = "constant"
    _: KW_ONLY
    mask_fill: int = 0

    def __post_init__(self) -> None:
        self.size = checked_size(self.size)
        check_choice("padding_mode", self.padding_mode, get_args(PaddingMode))
        padding = as_python(self.padding)
        sides = list(padding) if isinstance(padding, Sequence) else [padding or 0]
        if len(sides) not in (1, 2, 4) or not all(isinstance(side, Integral) and int(side) >= 0 for side in sides):
            raise UsageError(f"padding cannot be {self.padding!r}. Give pixels, (x, y) or (left, top, right, bottom).")
        left, top, right, bottom = sides * (4 // len(sides))
        depth = left if len(sides) == 1 and (isinstance(self.size, int) or len(self.size) == 3) else 0
        self._margins = (depth, depth), (top, bottom), (left, right)

    def extend(self, plan: TransformPlan) -> None:
        plan.begin_geometry()
        sizes = plan.target(self.size)
        before, after = np.transpose(self._margins) * (1 if plan.is_volume else np.array([0, 1, 1]))
        spare = plan.sizes - sizes + (before + after)
        if not self.pad_if_needed and spare.min() < 0:
            at, axes = spare.min(axis=1).argmin(), slice(DEPTH if plan.is_volume else HEIGHT, None)
            raise UsageError(
                f"RandomCrop cannot cut {tuple(sizes[at, axes].tolist())} from a sample of size "
                f"{tuple(plan.sizes[at, axes].tolist())}. Pass pad_if_needed=True, or resize first."
            )
        starts = plan.draws.below(np.abs(spare) + 1) + np.minimum(spare, 0) - before
        plan.crop(starts, sizes, self.padding_mode, self.fill, self.mask_fill)


@dataclass
class RandomResizedCrop(BuiltIn):
    """Cut a random share (`scale`) of the area at a random width over height (`ratio`), and resize it to `size`."""

    size: Any
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        size = checked_size(self.size, (2,))
        self.size = (size, size) if isinstance(size, int) else size
        self.scale = checked_range("scale", self.scale)
        self.ratio = checked_range("ratio", self.ratio, low=1e-6)
        self.interpolation = checked_interpolation(self.interpolation, INTERPOLATIONS)

    def extend(self, plan: TransformPlan) -> None:
        plan.begin_geometry()
        starts, sizes, target = np.zeros_like(plan.sizes), plan.sizes.copy(), plan.target(self.size)
        (least, most), (narrowest, widest) = self.scale, self.ratio
        waiting = np.arange(len(sizes))  # The samples for which no attempt has fitted yet.
        for _ in range(_ATTEMPTS):
            drawn, whole = plan.draws.uniform(4, waiting), plan.sizes[waiting, HEIGHT:]
            area = whole[:, 0] * whole[:, 1] * (least + (most - least) * drawn[:, 0])
            ratio = narrowest * (widest / narrowest) ** drawn[:, 1]
            box = np.rint(np.sqrt([area / ratio, area * ratio])).T
            fits = ((box > 0) & (box <= whole)).all(axis=1)
            starts[waiting[fits], HEIGHT:] = (drawn[:, 2:] * (whole - box + 1))[fits]
            sizes[waiting[fits], HEIGHT:] = box[fits]
            if not len(waiting := waiting[~fits]):
                break
        else:
            whole = plan.sizes[waiting, HEIGHT:]
            box = np.rint([whole[:, 1] / narrowest, whole[:, 0] * widest]).T.clip(1, whole)
            starts[waiting, HEIGHT:], sizes[waiting, HEIGHT:] = (whole - box) // 2, box
        plan.crop(starts, sizes)
        plan.resize(target, self.interpolation)


@dataclass(frozen=True)
class RandomFlip(BuiltIn):
    """Mirror each of `axes` with probability `p`. `pairs` lists the points that swap, such as the two eyes."""

    p: float = 0.5
    axes: str = "w"
    pairs: Sequence[tuple[int, int]] = ()

    def __post_init__(self) -> None:
        check_probability(self.p)
        _check_axes(self.axes, (1, 2, 3), "Give one or more of")
        pairs = map(as_python, self.pairs)
        paired = [number for pair in pairs if isinstance(pair, Sequence) and len(pair) == 2 for number in pair]
        if len(set(paired)) != 2 * len(self.pairs) or not all(isinstance(n, Integral) and int(n) >= 0 for n in paired):
            raise UsageError(f"pairs cannot be {self.pairs!r}. Give positions as in [(0, 1), (3, 4)], each only once.")

    def extend(self, plan: TransformPlan) -> None:
        plan.begin_geometry()
        chosen = np.zeros(plan.sizes.shape, bool)
        chosen[:, _axes_in(plan, self.axes)] = (plan.draws.uniform(len(self.axes)) < self.p) & plan.chosen[:, None]
        plan.flip(chosen)
        if len(self.pairs):
            # Two mirrorings make a half turn, after which left is still left.
            plan.coordinates.swap_sides(partial(self._swapped, chosen.sum(axis=1) % 2 == 1))

    def _swapped(self, is_mirrored: Array, points: Array, rows: ChosenSamples) -> Array:
        if not is_mirrored[rows].any():
            return points
        order = list(range(points.shape[-2]))
        for left, right in self.pairs:
            if max(left, right) >= len(order):
                raise UsageError(f"pairs has {(left, right)}, but there are {len(order)} points, counted from 0.")
            order[left], order[right] = right, left
        return np.where(is_mirrored[rows, None, None, None], points[..., order, :], points)


@dataclass(frozen=True)
class RandomRot90(BuiltIn):
    """Turn 0 to 3 times, all equally likely, in the plane of two `axes`."""

    axes: str = "hw"

    def __post_init__(self) -> None:
        _check_axes(self.axes, (2,), "Give two of")

    def extend(self, plan: TransformPlan) -> None:
        plan.begin_geometry()
        first, second = sorted(_axes_in(plan, self.axes))
        if first == DEPTH and plan.coordinates.has_any():
            raise UsageError("RandomRot90 cannot turn x, y points out of their plane. Use axes='hw'.")
        turns = plan.draws.below(np.full((len(plan.sizes), 1), 4))[:, 0]
        chosen = np.zeros(plan.sizes.shape, bool)
        chosen[:, first], chosen[:, second] = turns >= 2, (turns == 1) | (turns == 2)
        plan.flip(chosen)
        plan.transpose(first, second, turns % 2 == 1)


def _check_axes(axes: str, counts: tuple[int, ...], advice: str) -> None:
    if not isinstance(axes, str) or len(axes) not in counts or len(set(axes) & _AXES.keys()) != len(axes):
        raise UsageError(f"axes cannot be {axes!r}. {advice} the letters d (depth), h (height) and w (width): 'hw'.")


def _axes_in(plan: TransformPlan, axes: str) -> list[int]:
    if "d" in axes and not plan.is_volume:
        raise UsageError(f"{plan.owner} got axes={axes!r}, but the sample is no volume. Leave out 'd'.")
    return [_AXES[letter] for letter in axes]
