"""One pass over a dataset, from starting its threads and processes to ending them, and its statistics."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from shardkit.errors import LoaderError, ShardkitError, UsageError
from shardkit.formats.schema import Field
from shardkit.loader.delivery import Batch, Delivery
from shardkit.loader.order import Cursor, Step
from shardkit.loader.pipeline import BatchStream, ReadSettings
from shardkit.loader.prefetch import leave_if_exiting
from shardkit.loader.processes.parent import ProcessJobs, Workers
from shardkit.read.permutation import derive_key
from shardkit.text import format_size
from shardkit.transforms.base import telling
from shardkit.transforms.mixing import CURRENT_BATCH, BatchFacts

BatchTransform = Callable[[Batch, np.random.Generator], Any]


@dataclass(frozen=True)
class LoaderStats:
    """How much one pass has delivered so far, how long the training loop has waited, and for what."""

    batches: int = 0
    samples: int = 0
    bytes_read: int = 0
    seconds: float = 0.0
    """From the request for the first batch to the delivery of the latest."""
    waited: float = 0.0
    """The part of `seconds` that the loop spent waiting for a batch."""
    stages: dict[str, float] = field(default_factory=dict)
    """`waited`, shared among the stages in proportion to the time that threads and processes spent in each."""

    @property
    def slowest_stage(self) -> str | None:
        return max(self.stages, key=self.stages.__getitem__, default=None)

    def __str__(self) -> str:
        if not self.batches:
            return "no batches yet"
        cause = f", mostly for the {self.slowest_stage} stage" if self.stages else ""
        return (
            f"{self.samples:,} samples ({format_size(self.bytes_read)}) in {self.seconds:.2f} s; "
            f"waited {self.waited:.2f} s ({self.waited / self.seconds:.1%}){cause}"
        )


@dataclass(frozen=True)
class BatchTransformer:
    """The user's `batch_transform`, with what fixes its `rng`, and the dataset's number of classes."""

    function: BatchTransform
    seed: int
    rank: int
    classes: int

    def __call__(self, batch: Batch, fields: Mapping[str, Field], step: Step) -> Any:
        rng = np.random.default_rng(derive_key(self.seed, step.epoch, 4, step.slots.start, self.rank))
        try:
            with telling(CURRENT_BATCH, BatchFacts(fields, self.classes, step.fillers > 0)):
                result = self.function(batch, rng)
        except ShardkitError:
            raise
        except Exception as error:
            where = f"the batch that begins with position {step.positions[0]}"
            raise LoaderError(f"batch_transform(batch, rng) raised {error!r} on {where}.") from error
        if result is None:
            raise UsageError("batch_transform returned None. Return the batch, or whatever the loop is to get.")
        return result


class Pass:
    """Turns `count` steps into batches, in threads or, if there are any, in worker processes."""

    def __init__(
        self,
        reading: ReadSettings,
        steps: Iterator[Step],
        count: int,
        delivery: Delivery,
        workers: Workers | None = None,
        loading: float = 0.0,
        transformer: BatchTransformer | None = None,
    ) -> None:
        """`loading` is how many seconds the loop has already waited, for resident data."""
        self.latest: Step | None = None
        self.cursor = Cursor()
        """How far the run has come with the latest batch."""
        self._reading, self._count, self._delivery, self._workers = reading, count, delivery, workers
        jobs = ProcessJobs(reading.io, workers) if workers else reading
        self._source = delivery.relay(BatchStream(jobs, steps, delivery), count)
        self._began = self._latest = perf_counter() - loading
        self.delivered = self._samples = self._bytes = 0
        self._starting, self._waited = loading, 0.0
        self._transformer, self._transforming = transformer, 0.0

    @property
    def is_finished(self) -> bool:
        return self.delivered == self._count

    def batches(self) -> Generator[Batch, None, None]:
        """The batches in order. However the iteration ends, so do the threads, and any workers not released."""
        try:
            if self._workers:
                self._workers.begin(self._reading, self._delivery)
                self._starting = perf_counter() - self._began
            self._source.start()
            while not self.is_finished:
                yield self._take()
        except Exception:
            leave_if_exiting()
            raise
        finally:
            self._close()

    def release_workers(self) -> Workers | None:
        """Give up the worker processes. Those of a finished pass are idle, and can serve the next."""
        workers, self._workers = self._workers, None
        return workers

    def stats(self) -> LoaderStats:
        if not self.delivered:
            return LoaderStats()
        spent = self._source.stage_seconds()
        total = sum(spent.values()) or 1.0
        stages = {stage: self._waited * seconds / total for stage, seconds in spent.items()}
        if self._starting:
            stages["start"] = self._starting
        if self._transformer:
            stages["batch_transform"] = self._transforming
        seconds, waited = self._latest - self._began, self._waited + self._starting + self._transforming
        return LoaderStats(self.delivered, self._samples, self._bytes, seconds, waited, stages)

    def _take(self) -> Batch:
        asked = perf_counter()
        step, bytes_read, batch = self._source.take()
        fields, batch = getattr(batch, "fields", {}), self._delivery.hand_over(batch)
        self._latest = arrived = perf_counter()
        self._waited += arrived - asked
        if self._transformer:
            batch = self._transformer(batch, fields, step)
            self._latest = perf_counter()
            self._transforming += self._latest - arrived
        self.delivered += 1
        self._samples += len(step.slots)
        self._bytes += bytes_read
        self.latest, self.cursor = step, step.after
        if self.is_finished:  # Trainers that count batches never ask for one more, so the pass ends here.
            self._source.close()
        return batch

    def _close(self) -> None:
        workers = self.release_workers()
        try:
            if workers:
                workers.kill()
            self._source.close()
        finally:
            if workers:
                workers.close()
