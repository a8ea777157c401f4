"""RandAugment and TrivialAugmentWide, which draw from the same fourteen operations."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from shardkit.errors import UsageError
from shardkit.kernels.pixels.affine import TAPS
from shardkit.kernels.pixels.colour import CHANGES
from shardkit.transforms.base import BuiltIn, checked_interpolation
from shardkit.transforms.color import change_colours, check_colours
from shardkit.transforms.geometric import Fill
from shardkit.transforms.layers import Array
from shardkit.transforms.plan import DEPTH, TransformPlan
from shardkit.transforms.strong.affine import affine_matrices

_MOVES = ("shear x", "shear y", "translate x", "translate y", "rotate")
_FACTORS = ("brightness", "saturation", "contrast", "sharpness")
OPERATIONS = ("nothing", *_MOVES, *_FACTORS, "posterize", "solarize", "autocontrast", "equalize")
"""In torchvision's order."""
_CHANGES = np.array([CHANGES.index("nothing" if name in _MOVES else name) for name in OPERATIONS])


class _Strongest(NamedTuple):
    """What the operations do at the highest magnitude."""

    shear: float
    pixels: Array | float
    degrees: float
    factor: float
    bits_dropped: int


@dataclass
class RandAugment(BuiltIn):
    """Apply `num_ops` operations, each drawn from fourteen, at `magnitude` on a scale of `num_magnitude_bins`."""

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Fill | None = None
    _: KW_ONLY
    mask_fill: int = 0

    def __post_init__(self) -> None:
        _check_shared(self)
        _check_whole("num_ops", self.num_ops, 0)
        _check_whole("magnitude", self.magnitude, 0, self.num_magnitude_bins - 1)

    def extend(self, plan: TransformPlan) -> None:
        plan.begin_geometry()
        strongest = _Strongest(0.3, 150 / 331 * plan.sizes[:, :DEPTH:-1], 30, 0.9, 4)
        for _ in range(self.num_ops):
            operations, signs = plan.draws.below(np.tile([len(OPERATIONS), 2], (len(plan.sizes), 1))).T
            _apply(self, plan, strongest, operations, np.full(len(signs), self.magnitude), signs)


@dataclass
class TrivialAugmentWide(BuiltIn):
    """Apply one operation, drawn from fourteen, at a magnitude drawn from `num_magnitude_bins`."""

    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Fill | None = None
    _: KW_ONLY
    mask_fill: int = 0

    def __post_init__(self) -> None:
        _check_shared(self)

    def extend(self, plan: TransformPlan) -> None:
        plan.begin_geometry()
        drawn = plan.draws.below(np.tile([len(OPERATIONS), self.num_magnitude_bins, 2], (len(plan.sizes), 1)))
        _apply(self, plan, _Strongest(0.99, 32, 135, 0.99, 6), *drawn.T)


def _apply(
    policy: RandAugment | TrivialAugmentWide,
    plan: TransformPlan,
    strongest: _Strongest,
    operations: Array,
    magnitudes: Array,
    is_negative: Array,
) -> None:
    """Add one operation for each sample: an affine map for some, and a change of colour for the others."""
    check_colours(plan)
    last, sign = policy.num_magnitude_bins - 1, 1 - 2 * is_negative
    drawn = {name: operations == number for number, name in enumerate(OPERATIONS)}
    shears, shifts = (np.column_stack([drawn[f"{name} x"], drawn[f"{name} y"]]) for name in ("shear", "translate"))
    signed = sign * magnitudes / last
    matrices = affine_matrices(
        center=plan.sizes[:, :DEPTH:-1] / 2 * drawn["rotate"][:, None],  # Shearing keeps the top left corner.
        degrees=-strongest.degrees * signed * drawn["rotate"],
        shift=np.trunc(_spaced(0, strongest.pixels, magnitudes[:, None], last)) * sign[:, None] * shifts,
        scale=1.0,
        shear=np.degrees(np.arctan(strongest.shear * signed))[:, None] * shears,
    )
    plan.affine(matrices, policy.interpolation, policy.fill, policy.mask_fill)
    amounts = np.select(
        [drawn["posterize"], drawn["solarize"]],
        [np.rint(8 - magnitudes / (last / strongest.bits_dropped)), _spaced(1, 0, magnitudes, last)],
        1 + sign * _spaced(0, strongest.factor, magnitudes, last),
    )
    change_colours(plan, _CHANGES[operations, None], amounts[:, None])


def _spaced(first: float, final: Array | float, at: Array, last: int) -> Array:
    """`torch.linspace(first, final, last + 1)[at]`. Its rounding decides whole pixels and levels."""
    final = np.asarray(final, np.float32)
    step = ((final - first) / np.float32(last)).astype(np.float64)
    spaced = np.where(at < (last + 1) // 2, first + step * at, final - step * (last - at))
    return spaced.astype(np.float32).astype(np.float64)


def _check_shared(policy: RandAugment | TrivialAugmentWide) -> None:
    _check_whole("num_magnitude_bins", policy.num_magnitude_bins, 2)
    policy.interpolation = checked_interpolation(policy.interpolation, tuple(TAPS))


def _check_whole(name: str, number: object, low: int, high: int | None = None) -> None:
    if not isinstance(number, Integral) or int(number) < low or (high is not None and int(number) > high):
        ends = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise UsageError(f"{name} cannot be {number!r}. Give a whole number {ends}.")
