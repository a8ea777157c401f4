"""`Compose`, running consecutive built-in transforms as one, and checks of their arguments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from itertools import dropwhile, groupby
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from shardkit.errors import UsageError, check_choice
from shardkit.formats.schema import Field
from shardkit.kernels.draw import Draws
from shardkit.kernels.pixels.images import Images
from shardkit.read.sample import Sample
from shardkit.transforms.layers import Array, FieldShapes, moving_values, role_in
from shardkit.transforms.plan import BYTES_AT_ONCE, TransformPlan

Function = Callable[[Any, np.random.Generator], Mapping[str, Any]]
Lengths = int | Sequence[int]
_Value = TypeVar("_Value")


class BuiltIn(ABC):
    """A transform that can say what it does to many samples without seeing their pixels."""

    @property
    def is_compiled(self) -> bool:
        """Whether `extend` says all that it does. A subclass with a `__call__` of its own counts as a function."""
        return type(self).__call__ is BuiltIn.__call__

    @abstractmethod
    def extend(self, plan: TransformPlan) -> None:
        """Draw each sample's parameters from `plan.draws`, and add the result to the plan."""

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        return Run([self])(sample, rng)


class Branching:
    """A transform that makes several results of a sample, each with a geometry of its own."""


class Run:
    """Consecutive built-in transforms, planned together."""

    def __init__(self, steps: Sequence[BuiltIn]) -> None:
        self._steps, self._owner = steps, _name_of(steps[0]) if steps else "Views"

    def plan(self, forms: Mapping[str, FieldShapes], fields: Mapping[str, Field], draws: Draws) -> TransformPlan:
        plan = TransformPlan(forms, fields, draws, self._owner)
        self.extend(plan)
        return plan

    def extend(self, plan: TransformPlan) -> None:
        for step in self._steps:
            plan.owner = _name_of(step)
            step.extend(plan)

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        return next(self._changed([sample], [moving_values(sample, self._owner)], Draws([rng])))

    def apply(self, samples: Iterable[dict[str, Any]], draws: Draws) -> Iterator[dict[str, Any]]:
        """Transform many samples, holding few at a time. Neighbours whose fields are alike share their kernel calls."""
        waiting: list[dict[str, Any]] = []
        values: list[dict[str, Array]] = []
        first, size, kinds = 0, 0, None
        for at, sample in enumerate(samples):
            # Copied as they come, since a user's function may fill the same array for its next sample.
            own = {name: array.copy() for name, array in moving_values(sample, self._owner).items()}
            earlier, kinds = kinds, _kinds(sample, own)
            if waiting and (kinds != earlier or size >= BYTES_AT_ONCE):
                yield from self._changed(waiting, values, draws.part(first, at))
                waiting, values, first, size = [], [], at, 0
            waiting.append(sample.copy())
            waiting[-1].update(own)
            values.append(own)
            size += sum(array.nbytes for array in own.values())
        if waiting:
            yield from self._changed(waiting, values, draws.part(first, first + len(waiting)))

    def _changed(
        self, samples: list[dict[str, Any]], values: list[dict[str, Array]], draws: Draws
    ) -> Iterator[dict[str, Any]]:
        """Copies of samples that are alike, with their `values` transformed."""
        arrays = {name: [own[name] for own in values] for name in values[0]}
        forms = {
            name: FieldShapes(own[0].dtype, np.array([array.shape for array in own], int))
            for name, own in arrays.items()
        }
        plan = self.plan(forms, getattr(samples[0], "fields", {}), draws)
        length = plan.samples_at_once(0, len(samples)) if len(samples) > 1 else 1
        for rows in (slice(at, min(at + length, len(samples))) for at in range(0, len(samples), length)):
            results = [sample.copy() for sample in samples[rows]]
            for name, layer in plan.layers.items():
                if plan.stages_of(layer):
                    source = Images.over(_joined(arrays[name][rows]), layer.sizes[rows], layer.channels)
                    target = Images.empty(plan.final_sizes(layer)[rows], layer.channels, layer.dtype)
                    plan.run(layer, source, rows, target)
                    for at, shape in enumerate(layer.shapes(target.sizes).tolist()):
                        results[at][name] = target[at].reshape(shape)
            for name in plan.coordinates:
                each = plan.coordinates.move_each(name, arrays[name][rows], rows.start)
                for result, moved in zip(results, each, strict=True):
                    result[name] = moved
            yield from map(plan.coordinates.settled, results)


def _name_of(step: BuiltIn) -> str:
    return next(kind.__name__ for kind in type(step).__mro__ if not kind.__name__.startswith("_"))


def _kinds(sample: dict[str, Any], values: dict[str, Array]) -> object:
    """What samples must have in common to be planned together."""
    fields = getattr(sample, "fields", {})
    channels = {name: array.shape[2:][-1:] for name, array in values.items() if role_in(fields, name).has_channels}
    return fields, channels, [(name, array.dtype, array.ndim) for name, array in values.items()]


def _joined(arrays: list[Array]) -> Array:
    if len(arrays) == 1:
        return np.require(arrays[0], requirements=("C", "A"))
    return np.concatenate(arrays, axis=None, dtype=arrays[0].dtype)


class Compose:
    """Apply `transforms` in order. Each is any callable that takes `(sample, rng)` and returns a dict."""

    def __init__(self, transforms: Iterable[Function]) -> None:
        self.transforms = tuple(transforms)
        for step in self.transforms:
            if isinstance(step, type) or not callable(step):
                raise UsageError(f"Compose takes transforms, such as RandomFlip() or a function, not {step!r}.")
        for step in dropwhile(lambda step: not isinstance(step, Branching), _flattened(self.transforms)):
            if _is_compiled(step):
                raise UsageError(f"{type(step).__name__} cannot follow Views. Put it before them, or in each view.")

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        sample = sample.copy()
        for step in _joined_into_runs(self.transforms):
            result = step(sample, rng)
            if result is None and isinstance(sample, Sample) and sample.origin and sample.origin.is_converting:
                return result
            if not isinstance(result, Mapping):
                raise UsageError(
                    f"{step!r} returned {type(result).__name__}. A transform must return the sample. "
                    "Only at conversion can it return None, to leave the sample out."
                )
            if isinstance(sample, Sample):
                sample = sample.replaced_by(result)
            else:
                sample = result if isinstance(result, Sample) else dict(result)
        return sample

    def __repr__(self) -> str:
        return f"Compose({list(self.transforms)!r})"


def segments(transform: Function) -> list[Run | Function]:
    """A transform as runs of built-in steps, and the functions between them, which take one sample at a time."""
    if not (_behaves_as(transform, Compose) or _is_compiled(transform)):
        return [transform]
    steps = _joined_into_runs([transform])
    return [step if isinstance(step, Run | Branching) else Compose([step]) for step in steps]


def as_run(steps: Sequence[Run | Function]) -> Run | None:
    """A transform's `segments` as one run, if all of its steps are built in."""
    if not steps:
        return Run([])
    return steps[0] if len(steps) == 1 and isinstance(steps[0], Run) else None


def _is_compiled(step: object) -> bool:
    return isinstance(step, BuiltIn) and step.is_compiled


def _behaves_as(step: object, kind: type) -> bool:
    """A subclass with a `__call__` of its own counts as a user's function."""
    return type(step).__call__ is kind.__call__


def _flattened(steps: Iterable[Any]) -> Iterator[Any]:
    for step in steps:
        yield from _flattened(step.transforms) if _behaves_as(step, Compose) else [step]


def _joined_into_runs(steps: Iterable[Function]) -> Iterator[Run | Function]:
    for is_built_in, group in groupby(_flattened(steps), _is_compiled):
        alike = list(group)
        yield from [Run(alike)] if is_built_in else alike


@contextmanager
def telling(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    """A block in which the transforms that this thread runs, however deep in a user's function, find this value."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def as_python(argument: Any) -> Any:
    """NumPy arrays and numbers as Python's own lists and numbers."""
    return argument.tolist() if isinstance(argument, np.ndarray | np.generic) else argument


def checked_size(size: Lengths, lengths: tuple[int, ...] = (2, 3)) -> int | tuple[int, ...]:
    sides = tuple(listed) if isinstance(listed := as_python(size), Sequence) else (size,)
    if len(sides) not in (1, *lengths) or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        forms = "(height, width) or (depth, height, width)" if 3 in lengths else "or (height, width)"
        raise UsageError(f"size cannot be {size!r}. Give a positive whole number, {forms}.")
    return int(sides[0]) if len(sides) == 1 else tuple(map(int, sides))


def checked_range(name: str, ends: object, low: float = 0.0, high: float = math.inf) -> tuple[float, float]:
    ends = as_python(ends)
    if isinstance(ends, Sequence) and len(ends) == 2 and all(isinstance(end, Real) for end in ends):
        first, last = map(float, ends)
        if low <= first <= last <= high and math.isfinite(last):
            return first, last
    raise UsageError(f"{name} cannot be {ends!r}. Give (min, max), in that order, between {low:g} and {high:g}.")


def check_probability(p: float) -> None:
    if not isinstance(as_python(p), int | float) or not 0 <= p <= 1:
        raise UsageError(f"p cannot be {p!r}. Give a probability from 0 to 1.")


def checked_interpolation(given: object, choices: Sequence[str]) -> str:
    """A filter's name, which may be given as torchvision's `InterpolationMode`."""
    name = given.value if isinstance(given, Enum) else given
    check_choice("interpolation", name, choices)
    return str(name)
