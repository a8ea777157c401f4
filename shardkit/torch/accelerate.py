"""Fitting in with accelerate, which knows only DataLoaders. Nothing here imports it."""

import gc
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from shardkit.errors import UsageError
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
    """Tell any Accelerator where this pass ends, for `accumulate` and `gather_for_metrics`."""
    module = sys.modules.get("accelerate.state")
    state = module.GradientState() if module and module.GradientState._shared_state else None
    # A prepared DataLoader that is in progress may be reading ahead from this very Loader, and then knows better.
    if state is None or not (steps.even or isinstance(state.active_dataloader, _Progress | None)):
        yield
        return
    last = steps.end_of(len(steps) - 1) - steps.end_of(len(steps) - 2)
    has_fillers = last % steps.world_size if steps.even else last < steps.world_size
    state._add_dataloader(progress := _Progress(watched, last if has_fillers else 0))
    try:
        yield
    finally:
        if state.initialized:
            state._remove_dataloader(progress)


class SchedulerWatch:
    """Warns once if the loop steps a prepared scheduler that accelerate then moves once for each rank.

    It is not corrected, because the program may have made its schedule that much longer.
    """

    def __init__(self) -> None:
        self._has_warned = False
        self._steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        """The step at which each such scheduler was found in this pass."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SchedulerWatch, ()

    def check(self, delivered: int) -> None:
        """Call with each batch of a pass. Looking begins at the second, so that a peek costs nothing."""
        if self._has_warned or delivered < 2:
            return
        if delivered == 2:
            self._steps = WeakKeyDictionary({found: found.last_epoch for found in _multiplied_schedulers()})
        elif self._steps and any(scheduler.last_epoch != first for scheduler, first in self._steps.items()):
            self._has_warned = True
            ranks = _accelerate_ranks()
            warnings.warn(
                f"accelerate moves the prepared scheduler {ranks} times for each step, but len(loader) counts one "
                f"rank's batches, so a schedule sized by it runs {ranks} times too fast. Make the Accelerator with "
                "dataloader_config=DataLoaderConfiguration(split_batches=True), unless the schedule allows for this.",
                stacklevel=4,
            )


def _accelerate_ranks() -> int:
    module = sys.modules.get("accelerate.state")
    return int(module.PartialState._shared_state.get("num_processes", 1)) if module else 1


def _multiplied_schedulers() -> list[Any]:
    if _accelerate_ranks() == 1:
        return []
    kind = sys.modules["accelerate.scheduler"].AcceleratedScheduler
    prepared = [found for found in gc.get_referrers(kind) if type(found) is kind]  # accelerate has no global list.
    multiplied = [found.scheduler for found in prepared if found.step_with_optimizer and not found.split_batches]
    return [scheduler for scheduler in multiplied if hasattr(scheduler, "last_epoch")]


def refuse_skipping() -> None:
    """Raise UsageError if the caller was reached from accelerate's `skip_first_batches`."""
    if any(frame.f_code.co_name == "skip_first_batches" for frame, _ in traceback.walk_stack(sys._getframe())):
        raise UsageError(
            "skip_first_batches takes only a DataLoader, and a Loader does not need it. Leave it out, and call "
            "accelerator.register_for_checkpointing(loader): after load_state, the Loader is at its next batch."
        )
