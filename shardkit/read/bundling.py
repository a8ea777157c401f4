"""Reading several small batches as one, because a job costs as much in Python as copying a megabyte."""

import math
from collections.abc import Iterator, Sequence

from shardkit.errors import ShardkitError
from shardkit.read.batching import Built, Delivery, PlainJob
from shardkit.read.fetch import Fetcher
from shardkit.read.order import Step
from shardkit.read.plan import Plan
from shardkit.read.prefetch import Task, run_alone

_BUNDLE_BYTES = 8 << 20
_BUNDLES_IN_MEMORY = 64  # Enough for every thread, even where conversion makes each four times as large.


def steps_per_bundle(plan: Plan, steps: int, memory: int) -> int:
    """How many of a plan's steps to read as one. A batch that is padded to its longest sample goes alone."""
    arrays = [plan.fields[name] for name in plan.reads if plan.fields[name].kind == "array"]
    if steps == 1 or not all(field.is_fixed for field in arrays):
        return 1
    decoded = sum(math.prod(size or 0 for size in field.shape) * field.numpy_dtype.itemsize for field in arrays)
    size = max(int(plan.stored_bytes().sum()), decoded * plan.count, 1)
    return max(1, min(_BUNDLE_BYTES, memory // _BUNDLES_IN_MEMORY) * steps // size)


def divide(steps: Sequence[Step], plan: Plan, at_once: int) -> Iterator[tuple[Sequence[Step], Plan]]:
    """Runs of steps, each with its part of the plan."""
    stop = 0
    for number in range(0, len(steps), at_once):
        run = steps[number : number + at_once]
        first, stop = stop, stop + sum(len(step.positions) for step in run)
        yield run, plan.part(first, stop)


def or_raise(built: Built | ShardkitError) -> Built:
    if isinstance(built, ShardkitError):
        raise built
    return built


class Bundle:
    def __init__(self, steps: Sequence[Step], plan: Plan, fetcher: Fetcher, delivery: Delivery) -> None:
        self._whole = PlainJob(steps, plan, fetcher, delivery)
        self._singly = (PlainJob(*one, fetcher, delivery) for one in divide(steps, plan, 1))
        self._built: list[Built | ShardkitError] = []
        self.size = self._whole.size
        self.tasks = [Task(self._build, max(task.working for task in self._whole.tasks))]

    def finish(self) -> list[Built | ShardkitError]:
        """The batches, up to and with the error of the first that fails."""
        return self._built

    def _build(self) -> None:
        try:
            self._built += run_alone(self._whole)
        except ShardkitError:
            self._build_singly()

    def _build_singly(self) -> None:
        """So that an error comes in its own batch's turn, after the good batches before it."""
        try:
            for job in self._singly:
                self._built += run_alone(job)
        except ShardkitError as error:
            self._built.append(error)
