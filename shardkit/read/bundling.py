"""Reading several small batches as one, because a job costs as much in Python as copying a megabyte."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.read.batching import Built, Delivery, PlainJob
from shardkit.read.fetch import Fetcher
from shardkit.read.order import Step
from shardkit.read.plan import Plan
from shardkit.read.prefetch import Task, run_alone

_BUNDLE_BYTES = 8 << 20
_BUNDLES_IN_MEMORY = 64  # Enough for every thread, even where conversion makes each four times as large.
_OBJECT_BYTES = 1 << 10  # What Python and the framework keep for one field of one batch.
_MOST_STEPS = 64
_MOST_SAMPLES_AWAITED = 1024  # One read shows no progress until it ends, and slow storage must not seem stalled.

Run = tuple[Sequence[Step], Plan]


def singly(steps: Sequence[Step], plan: Plan) -> Iterator[Run]:
    """Each step with its part of the plan."""
    stop = 0
    for step in steps:
        first, stop = stop, stop + len(step.positions)
        yield [step], plan.part(first, stop)


def bundled(steps: Sequence[Step], plan: Plan, memory: int, waits: bool) -> Iterator[Run]:
    """Runs of steps with their parts of the plan. A large batch goes alone, as does one that is padded."""
    arrays = [plan.fields[name] for name in plan.reads if plan.fields[name].kind == "array"]
    if len(steps) == 1 or not all(field.is_fixed for field in arrays):
        yield from singly(steps, plan)
        return
    limit = min(_BUNDLE_BYTES, memory // _BUNDLES_IN_MEMORY)
    decoded = sum(math.prod(size or 0 for size in field.shape) * field.numpy_dtype.itemsize for field in arrays)
    sizes = np.maximum(plan.stored_bytes(), max(decoded, limit // _MOST_SAMPLES_AWAITED if waits else 0))
    rows = np.cumsum([0, *(len(step.positions) for step in steps)]).tolist()
    totals = np.cumsum(np.add.reduceat(sizes, rows[:-1]) + _OBJECT_BYTES * (len(plan.fields) + 1))
    first = 0
    while first < len(steps):
        fitting = int(totals.searchsorted(limit + (totals[first - 1] if first else 0), "right"))
        stop = min(max(fitting, first + 1), first + _MOST_STEPS)
        yield steps[first:stop], plan.part(rows[first], rows[stop])
        first = stop


def or_raise(built: Built | ShardkitError) -> Built:
    if not isinstance(built, ShardkitError):
        return built
    try:
        raise built
    finally:
        del built  # Its traceback holds this frame.


class Bundle:
    def __init__(self, steps: Sequence[Step], plan: Plan, fetcher: Fetcher, delivery: Delivery) -> None:
        self._whole = PlainJob(steps, plan, fetcher, delivery)
        self._singly = (PlainJob(*one, fetcher, delivery) for one in singly(steps, plan))
        self._built: list[Built | ShardkitError] = []
        self.size = self._whole.size
        self.tasks = [Task(self._build, max(task.working for task in self._whole.tasks))]

    def finish(self) -> list[Built | ShardkitError]:
        """The batches, up to and with the error of the first that fails."""
        return self._built

    def _build(self) -> None:
        with suppress(ShardkitError):
            self._built += run_alone(self._whole)
        del self._whole
        if not self._built:
            self._build_singly()

    def _build_singly(self) -> None:
        """So that an error comes in its own batch's turn, after the good batches before it."""
        try:
            for job in self._singly:
                self._built += run_alone(job)
        except ShardkitError as error:
            self._built.append(error)
