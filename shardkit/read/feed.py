"""One pass over a dataset in threads: steps in, batches out."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from shardkit.formats.schema import Field
from shardkit.read.batching import BatchJob, Delivery, PlainJob
from shardkit.read.clock import IDLE, Clock
from shardkit.read.dataset import Dataset
from shardkit.read.fetch import Fetcher
from shardkit.read.options import IOOptions, cache_settings, thread_count, wants_direct_io
from shardkit.read.order import Step
from shardkit.read.prefetch import UNKNOWN_SIZE, Job, Prefetcher
from shardkit.read.transforming import TransformedJob, Transformer
from shardkit.storage.sizes import parse_size
from shardkit.storage.store import ReadHints
from shardkit.storage.urls import is_url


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

    def job(self, step: Step, fetcher: Fetcher, delivery: Delivery) -> BatchJob:
        plan = self.dataset._plan(step.positions, self.fields, step.draw)
        job: BatchJob
        if self.transformer is None:
            job = PlainJob(step, plan, fetcher, delivery)
        else:
            job = TransformedJob(step, plan, fetcher, delivery, self.transformer)
        if step.upcoming is not None and len(step.upcoming):
            fetcher.will_need(self.dataset._plan(step.upcoming, self.fields, step.draw).pieces)
        return job

    def _read_ahead_bytes(self) -> int:
        """Runs of remote shards wait in this process's memory, so they take their share of the budget."""
        is_remote = any(is_url(stored.shard_store.locate()) for stored in self.dataset._stored)
        return parse_size(self.io.memory, "memory") * 2 // 3 if is_remote and self.reads_runs else 0


class Jobs(Protocol):
    """A Reading, or something that has its jobs done elsewhere."""

    @property
    def io(self) -> IOOptions: ...

    def fetcher(self) -> Fetcher: ...

    def job(self, step: Step, fetcher: Fetcher, delivery: Delivery) -> Job: ...


class ThreadFeed:
    """`take` gives each step with the bytes that it read and its batch."""

    def __init__(
        self, reading: Jobs, steps: Iterator[Step], delivery: Delivery, prepare_thread: Callable[[], None]
    ) -> None:
        fetcher, io = reading.fetcher(), reading.io
        memory = parse_size(io.memory, "memory") - fetcher.hints.read_ahead

        def jobs() -> Iterator[Job]:
            for step in steps:
                job = reading.job(step, fetcher, delivery)
                size = 0 if job.size == UNKNOWN_SIZE else job.size
                # The consumer still holds its last batch while it takes the next, and sizes are rounded up.
                delivery.pool.limit = max(delivery.pool.limit, (max(memory, 2 * size) + size) * 9 // 8)
                yield job

        def start_thread() -> Clock:
            prepare_thread()
            return fetcher.clock

        self._fetcher = fetcher
        self._prefetcher = Prefetcher(jobs(), thread_count(io), memory, io.timeout, start_thread)

    def start(self) -> None:
        self._prefetcher.start()

    def take(self) -> tuple[Step, int, Any]:
        return self._prefetcher.take()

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
            self._fetcher.close()
