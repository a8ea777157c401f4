"""From steps to the jobs that build their batches, and `BatchStream`, which runs those jobs in threads."""

import dataclasses
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.formats.schema import Field
from shardkit.kernels import announce_absence
from shardkit.loader.building.batches import PlainJob
from shardkit.loader.building.compiling import compiled_plan
from shardkit.loader.building.transforming import TransformedJob, Transformer
from shardkit.loader.delivery import Built, Delivery
from shardkit.loader.options import IOOptions, cache_settings, thread_count, wants_direct_io
from shardkit.loader.order import Step
from shardkit.loader.prefetch import UNKNOWN_SIZE, BatchWork, Prefetcher, ReadTask, run_alone
from shardkit.parallel.system import usable_cores
from shardkit.read.dataset import Dataset
from shardkit.read.fetch import IDLE, Fetcher, StageTimer
from shardkit.read.read_plan import ReadPlan
from shardkit.storage.mappings import Mappings
from shardkit.storage.ranges import ReadHints
from shardkit.storage.urls import is_url
from shardkit.text import parse_size
from shardkit.transforms.views import as_program

_BUNDLE_BYTES = 16 << 20
_BUNDLES_IN_MEMORY = 64  # Enough for every thread, even where conversion makes each four times as large.
_OBJECT_BYTES = 1 << 10  # What Python and the framework keep for one field of one batch.
_MOST_STEPS = 64
_MOST_SAMPLES_AWAITED = 1024  # One read shows no progress until it ends, and slow storage must not seem stalled.
_SAMPLES_PLANNED_AT_ONCE = 8192
_BYTES_PLANNED_AT_ONCE = 16 << 20
_PLANS_IN_READ_AHEAD = 5
PlannedSteps = tuple[Sequence[Step], ReadPlan]


def singly(steps: Sequence[Step], plan: ReadPlan) -> Iterator[PlannedSteps]:
    """Each step with its part of the plan."""
    stop = 0
    for step in steps:
        first, stop = stop, stop + len(step.positions)
        yield [step], plan.part(first, stop)


def bundled(steps: Sequence[Step], plan: ReadPlan, memory: int, waits: bool) -> Iterator[PlannedSteps]:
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


def _or_raise(built: Built | ShardkitError) -> Built:
    if not isinstance(built, ShardkitError):
        return built
    try:
        raise built
    finally:
        del built  # Its traceback holds this frame.


class Bundle:
    """Builds several small batches as one large one, which spares Python's cost for each."""

    def __init__(self, steps: Sequence[Step], plan: ReadPlan, fetcher: Fetcher, delivery: Delivery) -> None:
        self._whole = PlainJob(steps, plan, fetcher, delivery)
        self._singly = (PlainJob(*one, fetcher, delivery) for one in singly(steps, plan))
        self._built: list[Built | ShardkitError] = []
        self.size = self._whole.size
        self.tasks = [ReadTask(self._build, max(task.working for task in self._whole.tasks))]
        self._whole_tasks, self._whole.tasks = self._whole.tasks, []  # No cycle, in case this is never run.

    def finish(self) -> list[Built | ShardkitError]:
        """The batches, up to and with the error of the first that fails."""
        return self._built

    def _build(self) -> None:
        self._whole.tasks, self._whole_tasks = self._whole_tasks, []
        with suppress(ShardkitError):
            self._built += run_alone(self._whole)
        del self._whole
        if not self._built:
            self._build_singly()

    def _build_singly(self) -> None:
        """Build the batches one by one, so that an error comes in its own turn, after the good batches."""
        try:
            for job in self._singly:
                self._built += run_alone(job)
        except ShardkitError as error:
            self._built.append(error)


@dataclass(frozen=True)
class ReadSettings:
    """What to read, and how."""

    dataset: Dataset
    fields: Mapping[str, Field]
    transformer: Transformer | None
    io: IOOptions
    reads_runs: bool
    """Whether the order follows the storage, so that long runs of records are read."""
    mappings: Mappings = dataclasses.field(default_factory=Mappings, compare=False)

    @property
    def only_computes(self) -> bool:
        """Whether a thread beyond the cores is of no use once the bytes are there. A user's function may be waiting."""
        return self.transformer is None or as_program(self.transformer.transform) is not None or self.io.threads is None

    def fetcher(self) -> Fetcher:
        dataset = self.dataset
        direct = wants_direct_io(self.io, dataset.locator.sample_bytes * len(dataset), self.reads_runs)
        every_payload = all(field.inline or name in self.fields for name, field in dataset.fields.items())
        hints = ReadHints(
            long_lived=True,
            direct=direct,
            read_gaps=every_payload,
            read_ahead=self._read_ahead_bytes(),
            timeout=self.io.timeout,
            cache=cache_settings(self.io),
            mappings=None if direct else self.mappings,
        )
        return Fetcher(hints, self.io.checksums)

    def jobs(self, steps: Iterable[Step], fetcher: Fetcher, delivery: Delivery) -> Iterator[BatchWork]:
        """The jobs that build these steps of one epoch."""
        may_bundle = not self._is_remote()
        locator, memory = self.dataset.locator, parse_size(self.io.memory, "memory")
        for group in self._groups(iter(steps)):
            draw = group[0].draw
            if records := [step.records for step in group if step.records is not None]:
                selections = locator.locate_records(np.concatenate(records), draw)
            else:
                selections = locator.locate(np.concatenate([step.positions for step in group]), draw)
            plan = ReadPlan(selections, self.fields)
            if upcoming := [step.upcoming for step in group if step.upcoming is not None and len(step.upcoming)]:
                fetcher.will_need(ReadPlan(locator.locate_records(np.concatenate(upcoming), draw), self.fields).pieces)
            if self.transformer and (compiled := compiled_plan(plan, group, self.transformer)):
                plan = compiled
            elif self.transformer:
                for (step,), part in singly(group, plan):
                    yield TransformedJob(step, part, fetcher, delivery, self.transformer)
                continue
            for run, part in bundled(group, plan, memory, fetcher.waits()) if may_bundle else singly(group, plan):
                yield (Bundle if len(run) > 1 else PlainJob)(run, part, fetcher, delivery)

    def _groups(self, steps: Iterator[Step]) -> Iterator[list[Step]]:
        """Steps to plan together. The first ones go alone, so that a large index does not delay them."""
        samples, done = _SAMPLES_PLANNED_AT_ONCE, 0
        if self.reads_runs or any(field.in_parts for field in self.fields.values()):
            # Planning then also fetches ahead, or goes tile by tile.
            planned = max(_BYTES_PLANNED_AT_ONCE, self._read_ahead_bytes() // _PLANS_IN_READ_AHEAD)
            samples = min(samples, planned // self.dataset.locator.sample_bytes)
        for step in steps:
            group = [step, *islice(steps, max(0, min(done, samples // len(step.positions)) - 1))]
            done += len(group)
            yield group

    def _read_ahead_bytes(self) -> int:
        """The part of the memory budget that holds runs of remote shards until they are needed."""
        # Worker processes could not share what each has fetched ahead, so they fetch only their own samples.
        reads_ahead = self.reads_runs and self._is_remote() and not self.io.processes
        return parse_size(self.io.memory, "memory") * 2 // 3 if reads_ahead else 0

    def _is_remote(self) -> bool:
        return any(is_url(stored.shard_store.locate()) for stored in self.dataset.locator.shard_sets)


class Jobs(Protocol):
    """Makes the jobs of a pass: `ReadSettings` for this process, `ProcessJobs` for worker processes."""

    @property
    def io(self) -> IOOptions: ...

    @property
    def only_computes(self) -> bool: ...

    def fetcher(self) -> Fetcher: ...

    def jobs(self, steps: Iterable[Step], fetcher: Fetcher, delivery: Delivery) -> Iterator[BatchWork]: ...


class BatchStream:
    """The threads of one pass. They build the steps' batches ahead of the consumer, which takes them in order."""

    def __init__(self, reading: Jobs, steps: Iterator[Step], delivery: Delivery) -> None:
        announce_absence()
        fetcher, io = reading.fetcher(), reading.io
        memory = parse_size(io.memory, "memory") - fetcher.hints.read_ahead

        def jobs() -> Iterator[BatchWork]:
            for job in reading.jobs(steps, fetcher, delivery):
                size = 0 if job.size == UNKNOWN_SIZE else job.size
                # The consumer still holds its last batch while it takes the next, and sizes are rounded up.
                delivery.pool.limit = max(delivery.pool.limit, (max(memory, 2 * size) + size) * 9 // 8)
                yield job

        def start_thread() -> StageTimer:
            delivery.prepare_thread()
            return fetcher.clock

        self._fetcher = fetcher
        self._built: deque[Built | ShardkitError] = deque()
        threads = thread_count(io)
        # While nothing waits for storage, threads beyond the cores only take turns at the GIL and cool the caches.
        computing = min(threads, usable_cores()) if reading.only_computes else threads
        self._prefetcher = Prefetcher(
            jobs(), threads, memory, io.timeout, start_thread, lambda: threads if fetcher.waits() else computing
        )

    def start(self) -> None:
        self._prefetcher.start()

    def take(self) -> Built:
        """The next step's batch."""
        if not self._built:
            taken = self._prefetcher.take()
            self._built += taken
            taken.clear()  # The traceback of an error in it would keep the list, and so the batches.
        return _or_raise(self._built.popleft())

    def stage_seconds(self) -> dict[str, float]:
        """The threads' time so far, by stage."""
        seconds: Counter[str] = Counter()
        for clock in self._prefetcher.clocks:
            seconds.update(dict(clock.seconds))
        return {stage: spent for stage, spent in seconds.items() if stage != IDLE}

    def close(self) -> None:
        try:
            self._prefetcher.close()
        finally:
            self._built.clear()
            self._fetcher.close()
