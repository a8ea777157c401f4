"""One pass over a dataset in threads: steps in, batches out."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.formats.schema import Field
from shardkit.read.batching import Built, Delivery, PlainJob
from shardkit.read.bundling import Bundle, bundled, or_raise, singly
from shardkit.read.clock import IDLE, Clock
from shardkit.read.dataset import Dataset
from shardkit.read.fetch import Fetcher
from shardkit.read.options import IOOptions, cache_settings, thread_count, wants_direct_io
from shardkit.read.order import Step
from shardkit.read.plan import Plan
from shardkit.read.prefetch import UNKNOWN_SIZE, Job, Prefetcher
from shardkit.read.transforming import TransformedJob, Transformer
from shardkit.storage.machine import usable_cores
from shardkit.storage.sizes import parse_size
from shardkit.storage.store import ReadHints
from shardkit.storage.urls import is_url

_SAMPLES_PLANNED_AT_ONCE = 4096
_BYTES_PLANNED_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Reading:
    """What to read, and how."""

    dataset: Dataset
    fields: Mapping[str, Field]
    transformer: Transformer | None
    io: IOOptions
    reads_runs: bool

    def fetcher(self) -> Fetcher:
        dataset = self.dataset
        direct = wants_direct_io(self.io, dataset._sample_bytes * len(dataset), self.reads_runs)
        every_payload = all(field.inline or name in self.fields for name, field in dataset.fields.items())
        hints = ReadHints(
            long_lived=True,
            direct=direct,
            read_gaps=every_payload,
            read_ahead=self._read_ahead_bytes(),
            timeout=self.io.timeout,
            cache=cache_settings(self.io),
        )
        return Fetcher(hints, self.io.checksums)

    def jobs(self, steps: Iterable[Step], fetcher: Fetcher, delivery: Delivery) -> Iterator[Job]:
        """The jobs that build these steps of one epoch."""
        may_bundle = self.transformer is None and not self._is_remote()
        memory = parse_size(self.io.memory, "memory")
        for group in self._groups(iter(steps)):
            draw = group[0].draw
            if places := [step.places for step in group if step.places is not None]:
                plan = Plan(self.dataset._locate_places(np.concatenate(places), draw), self.fields)
            else:
                plan = self.dataset._plan(np.concatenate([step.positions for step in group]), self.fields, draw)
            if upcoming := [step.upcoming for step in group if step.upcoming is not None and len(step.upcoming)]:
                fetcher.will_need(Plan(self.dataset._locate_places(np.concatenate(upcoming), draw), self.fields).pieces)
            for run, part in bundled(group, plan, memory, fetcher.waits()) if may_bundle else singly(group, plan):
                if self.transformer is None:
                    yield (Bundle if len(run) > 1 else PlainJob)(run, part, fetcher, delivery)
                else:
                    yield TransformedJob(run[0], part, fetcher, delivery, self.transformer)

    def _groups(self, steps: Iterator[Step]) -> Iterator[list[Step]]:
        """Steps to plan together. The first ones go alone, so that a large index does not delay them."""
        samples = min(_SAMPLES_PLANNED_AT_ONCE, _BYTES_PLANNED_AT_ONCE // self.dataset._sample_bytes)
        done = 0
        for step in steps:
            group = [step, *islice(steps, max(0, min(done // 2, samples // len(step.positions)) - 1))]
            done += len(group)
            yield group

    def _read_ahead_bytes(self) -> int:
        """Runs of remote shards wait in this process's memory, so they take their share of the budget."""
        # Worker processes could not share what each has fetched ahead, so they fetch only their own samples.
        reads_ahead = self.reads_runs and self._is_remote() and not self.io.processes
        return parse_size(self.io.memory, "memory") * 2 // 3 if reads_ahead else 0

    def _is_remote(self) -> bool:
        return any(is_url(stored.shard_store.locate()) for stored in self.dataset._stored)


class Jobs(Protocol):
    """A Reading, or something that has its jobs done elsewhere."""

    @property
    def io(self) -> IOOptions: ...

    def fetcher(self) -> Fetcher: ...

    def jobs(self, steps: Iterable[Step], fetcher: Fetcher, delivery: Delivery) -> Iterator[Job]: ...


class ThreadFeed:
    def __init__(
        self, reading: Jobs, steps: Iterator[Step], delivery: Delivery, prepare_thread: Callable[[], None]
    ) -> None:
        fetcher, io = reading.fetcher(), reading.io
        memory = parse_size(io.memory, "memory") - fetcher.hints.read_ahead

        def jobs() -> Iterator[Job]:
            for job in reading.jobs(steps, fetcher, delivery):
                size = 0 if job.size == UNKNOWN_SIZE else job.size
                # The consumer still holds its last batch while it takes the next, and sizes are rounded up.
                delivery.pool.limit = max(delivery.pool.limit, (max(memory, 2 * size) + size) * 9 // 8)
                yield job

        def start_thread() -> Clock:
            prepare_thread()
            return fetcher.clock

        self._fetcher = fetcher
        self._built: deque[Built | ShardkitError] = deque()
        threads = thread_count(io)
        # While nothing waits for storage, threads beyond the cores only take turns at the GIL and cool the caches.
        computing = io.threads or min(threads, usable_cores())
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
        return or_raise(self._built.popleft())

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
