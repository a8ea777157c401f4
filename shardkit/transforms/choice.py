"""Applying transforms to only some samples."""

from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.transforms.base import BuiltIn, Compose, Function, as_run, check_probability, segments
from shardkit.transforms.plan import TransformPlan


class RandomApply(BuiltIn):
    """Apply all of `transforms` in order with probability `p`, and else none. They can be your own functions."""

    def __init__(self, transforms: list[Function] | tuple[Function, ...], p: float = 0.5) -> None:
        if not isinstance(transforms, list | tuple) or not transforms:
            raise UsageError(f"RandomApply takes a list of transforms, such as [GaussianBlur(23)], not {transforms!r}.")
        check_probability(p)
        self.transforms, self.p = Compose(transforms).transforms, p

    @property
    def is_compiled(self) -> bool:
        return type(self).__call__ is RandomApply.__call__ and as_run(segments(Compose(self.transforms))) is not None

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        if as_run(segments(Compose(self.transforms))):
            return super().__call__(sample, rng)
        return Compose(self.transforms)(sample, rng) if rng.random() < self.p else sample.copy()

    def __repr__(self) -> str:
        return f"RandomApply({list(self.transforms)!r}, p={self.p!r})"

    def extend(self, plan: TransformPlan) -> None:
        run = as_run(segments(Compose(self.transforms)))
        assert run is not None
        # Planned even if no sample is chosen, so that errors and the types of results do not depend on the draw.
        with plan.only(plan.draws.uniform(1)[:, 0] < self.p):
            run.extend(plan)
