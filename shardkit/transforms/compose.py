"""Chain transforms."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.read.sample import Sample

Transform = Callable[[Any, np.random.Generator], Mapping[str, Any]]


class Compose:
    """Apply `transforms` in order. Each is any callable that takes `(sample, rng)` and returns a dict."""

    def __init__(self, transforms: Iterable[Transform]) -> None:
        self.transforms = tuple(transforms)
        for step in self.transforms:
            if isinstance(step, type) or not callable(step):
                raise UsageError(f"Compose takes transforms, such as RandomFlip() or a function, not {step!r}.")

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        sample = sample.copy()
        for step in self.transforms:
            result = step(sample, rng)
            if not isinstance(result, Mapping):
                raise UsageError(f"{step!r} returned {type(result).__name__}. A transform must return the sample.")
            if isinstance(result, Sample):
                sample = result
            else:
                sample = Sample(result, sample.fields) if isinstance(sample, Sample) else dict(result)
        return sample

    def __repr__(self) -> str:
        return f"Compose({list(self.transforms)!r})"
