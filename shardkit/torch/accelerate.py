"""Telling accelerate where a pass ends, as its own DataLoaders do, for `accumulate` and `gather_for_metrics`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shardkit.loader.order import Steps
from shardkit.loader.passes import Pass


@dataclass(eq=False)
class _Progress:
    """What accelerate asks of the DataLoader that is being iterated."""

    watched: Pass
    remainder: int
    """How many of the last step's gathered rows are real, or 0 to keep all."""

    @property
    def end_of_dataloader(self) -> bool:
        return self.watched.is_finished


@contextmanager
def shown_to_accelerate(watched: Pass, steps: Steps) -> Iterator[None]:
    """Make this pass accelerate's current one, if the program has an Accelerator. Imports nothing."""
    module = sys.modules.get("accelerate.state")
    state = module.GradientState() if module and module.GradientState._shared_state else None
    # A prepared DataLoader that is in progress may be reading ahead from this very Loader, and then knows better.
    if state is None or not (steps.even or isinstance(state.active_dataloader, _Progress | None)):
        yield
        return
    last = steps.end_of(len(steps) - 1) - steps.end_of(len(steps) - 2)
    state._add_dataloader(progress := _Progress(watched, last if steps.even and last % steps.world_size else 0))
    try:
        yield
    finally:
        if state.initialized:
            state._remove_dataloader(progress)
