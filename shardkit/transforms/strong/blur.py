"""Blurring by a random amount."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from shardkit.errors import UsageError
from shardkit.kernels.pixels.blur import blur
from shardkit.transforms.base import BuiltIn, Lengths, as_python, checked_range
from shardkit.transforms.plan import Stage, TransformPlan

_WIDEST = 8191
_NEGLIGIBLE = 2.0**-24
"""Lighter weights are lost in rounding. They are left out, so a wide kernel costs only what its sigma needs."""


@dataclass
class GaussianBlur(BuiltIn):
    """Blur with a Gaussian of `kernel_size`, which is odd or (width, height). `sigma` is fixed or (min, max)."""

    kernel_size: Lengths
    sigma: float | Sequence[float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        given = as_python(self.kernel_size)
        sides = list(given) if isinstance(given, Sequence) else [given]
        if len(sides) not in (1, 2) or not all(
            isinstance(side, Integral) and side in range(1, _WIDEST + 1, 2) for side in sides
        ):
            raise UsageError(
                f"kernel_size cannot be {given!r}. Give an odd number up to {_WIDEST}, or (width, height)."
            )
        self._reaches = np.array([sides[-1], sides[0]]) // 2
        sigma = as_python(self.sigma)
        ends = list(sigma) if isinstance(sigma, Sequence) else [sigma]
        self._sigmas = checked_range("sigma", ends * 2 if len(ends) == 1 else sigma, low=1e-6)

    def extend(self, plan: TransformPlan) -> None:
        (low, high), distances = self._sigmas, np.arange(self._reaches.max() + 1)
        sigmas = low + (high - low) * plan.draws.uniform(1)
        weights = np.exp(-0.5 * np.minimum(distances / sigmas, 10) ** 2)[:, None] * (
            distances <= self._reaches[:, None]
        )
        weights[weights < _NEGLIGIBLE] = weights[~plan.chosen, :, 1:] = 0
        weights /= 2 * weights.sum(axis=-1, keepdims=True) - 1
        plan.add(Stage(lambda layer, source, rows, target: blur(source, weights[rows], target)))
