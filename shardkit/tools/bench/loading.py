"""Timing the Loader, and each of its stages by itself. Without torch, batches stop as NumPy arrays."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from time import perf_counter
from typing import Any

from shardkit.read.batching import Delivery, StoredDelivery
from shardkit.read.bundling import or_raise
from shardkit.read.clock import IDLE
from shardkit.read.dataset import Dataset
from shardkit.read.feed import Reading, ThreadFeed
from shardkit.read.options import IOOptions
from shardkit.read.order import Cursor, Order, Shuffle, Step
from shardkit.read.prefetch import run_alone
from shardkit.read.steps import Steps
from shardkit.storage.buffers import BufferPool
from shardkit.tools.bench.rates import Cache, Rate, typical


def has_torch() -> bool:
    return find_spec("torch") is not None


@dataclass(frozen=True)
class Setup:
    """One way of making a Loader."""

    dataset: Dataset
    batch_size: int
    io: IOOptions
    shuffle: Shuffle = True
    converts: bool = True
    """False stands for dtype="stored"."""

    def with_io(self, **changes: Any) -> "Setup":
        return replace(self, io=replace(self.io, **changes))


class Runner:
    """Runs the Loader's own threads and conversions, keeping its buffers from run to run as it does between epochs."""

    def __init__(self, dataset: Dataset) -> None:
        self._deliveries: dict[bool, Delivery] = dict.fromkeys((True, False), StoredDelivery(BufferPool()))
        self._prepare_thread = lambda: None
        self._epoch = 0
        if has_torch():
            import torch

            from shardkit.torch.conversion import Conversions
            from shardkit.torch.delivery import HostDelivery
            from shardkit.torch.threads import use_one_core

            for converts, dtype in ((True, None), (False, "stored")):
                conversions = Conversions(dataset.fields, None, dtype)  # type: ignore[arg-type]
                self._deliveries[converts] = HostDelivery(conversions, torch.device("cpu"))
            self._prepare_thread = use_one_core

    def rate(self, setup: Setup, seconds: float, cold: Cache | None = None) -> Rate:
        """An epoch's rate, or that of as much of it as fits in the time."""

        def measure(left: float) -> Rate:
            if cold:
                cold.empty()
            samples, began = 0, perf_counter()
            with closing(self._batches(setup)) as batches:
                for count in batches:
                    samples, elapsed = samples + count, perf_counter() - began
                    if elapsed > left:
                        break
            # Whole records, headers included, so that the rate compares with the storage's.
            return Rate.of(samples, samples * setup.dataset._sample_bytes, elapsed)

        return typical(measure, seconds)

    def stage_seconds(self, setup: Setup, seconds: float) -> dict[str, float]:
        """Each stage's time per sample, with the stages run one after another in a single thread."""
        with ThreadPoolExecutor(1, initializer=self._prepare_thread) as thread:
            return thread.submit(self._time_stages, setup, seconds).result()

    def _time_stages(self, setup: Setup, seconds: float) -> dict[str, float]:
        reading, steps, _ = self._pass(setup)
        samples, deadline = 0, perf_counter() + seconds
        with closing(reading.fetcher()) as fetcher:
            fetcher.clock.enter("index")
            for job in reading.jobs(steps, fetcher, self._deliveries[setup.converts]):
                samples += sum(len(or_raise(built).step.slots) for built in run_alone(job))
                fetcher.clock.enter("index")
                if perf_counter() > deadline:
                    break
            return {stage: spent / samples for stage, spent in fetcher.clock.seconds.items() if stage != IDLE}

    def _pass(self, setup: Setup) -> tuple[Reading, Iterator[Step], int]:
        self._epoch += 1
        order, whole = Order(setup.dataset, setup.shuffle, 0), Steps(len(setup.dataset), 1, setup.batch_size)
        reading = Reading(setup.dataset, setup.dataset.fields, None, setup.io, order.reads_runs)
        return reading, order.steps(Cursor(self._epoch), whole, 0), len(whole)

    def _batches(self, setup: Setup) -> Generator[int, None, None]:
        reading, steps, count = self._pass(setup)
        with closing(ThreadFeed(reading, steps, self._deliveries[setup.converts], self._prepare_thread)) as feed:
            feed.start()
            for _ in range(count):
                step, _, _batch = feed.take()
                yield len(step.slots)
