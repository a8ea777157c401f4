"""Check the arguments of transforms when they are made, not in the middle of an epoch."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from shardkit.errors import UsageError

Size = int | Sequence[int]


def plain(argument: Any) -> Any:
    """NumPy arrays and numbers as Python's own lists and numbers."""
    return argument.tolist() if isinstance(argument, np.ndarray | np.generic) else argument


def checked_size(size: Size, lengths: tuple[int, ...] = (2, 3)) -> int | tuple[int, ...]:
    sides = tuple(listed) if isinstance(listed := plain(size), Sequence) else (size,)
    if len(sides) not in (1, *lengths) or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        forms = "(height, width) or (depth, height, width)" if 3 in lengths else "or (height, width)"
        raise UsageError(f"size cannot be {size!r}. Give a positive whole number, {forms}.")
    return int(sides[0]) if len(sides) == 1 else tuple(map(int, sides))


def checked_range(name: str, ends: object, low: float = 0.0, high: float = math.inf) -> tuple[float, float]:
    ends = plain(ends)
    if isinstance(ends, Sequence) and len(ends) == 2 and all(isinstance(end, Real) for end in ends):
        first, last = map(float, ends)
        if low <= first <= last <= high and math.isfinite(last):
            return first, last
    raise UsageError(f"{name} cannot be {ends!r}. Give (min, max), in that order, between {low:g} and {high:g}.")


def check_probability(p: float) -> None:
    if not isinstance(plain(p), int | float) or not 0 <= p <= 1:
        raise UsageError(f"p cannot be {p!r}. Give a probability from 0 to 1.")
