"""Batches built in worker processes. One reading thread serves each, so order, budget and timeout work as ever."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from shardkit.read.batching import Built, Delivery
from shardkit.read.clock import Clock
from shardkit.read.fetch import Fetcher
from shardkit.read.options import IOOptions
from shardkit.read.order import Step
from shardkit.read.prefetch import UNKNOWN_SIZE, Task
from shardkit.storage.store import ReadHints
from shardkit.torch.channel import Finished, Progress
from shardkit.torch.workers import Worker


class RemoteJobs:
    def __init__(self, io: IOOptions) -> None:
        self.io = replace(io, threads=io.processes)
        self.idle: SimpleQueue[Worker] = SimpleQueue()
        self.largest = 0
        """The most bytes that a batch has taken so far."""

    def fetcher(self) -> Fetcher:
        return Fetcher(ReadHints())  # For its clocks: the workers do the reading.

    def jobs(self, steps: Iterable[Step], fetcher: Fetcher, delivery: Delivery) -> Iterator["_RemoteJob"]:
        return (_RemoteJob(self, step, fetcher, delivery) for step in steps)


class _RemoteJob:
    def __init__(self, jobs: RemoteJobs, step: Step, fetcher: Fetcher, delivery: Delivery) -> None:
        self._jobs, self._step, self._fetcher, self._delivery = jobs, step, fetcher, delivery
        self.tasks = [Task(self._ask, 0)]

    @property
    def size(self) -> int:
        return self._jobs.largest or UNKNOWN_SIZE

    def finish(self) -> list[Built]:
        self._fetcher.clock.enter("convert")
        arrays = self._reply.batch
        batch = self._delivery.finish(arrays)
        # Twice at least: the worker's copy and this one, or this one and its conversion.
        self._jobs.largest = max(self._jobs.largest, sum(map(_bytes_of, [*arrays.values(), *batch.values()])))
        return [Built(self._step, self._reply.bytes_read, batch)]

    def _ask(self) -> None:
        worker, clock = self._jobs.idle.get(), self._fetcher.clock
        try:
            clock.enter("hand-off")
            worker.send(self._step)
            self._reply = self._await(worker, clock)
        finally:
            self._jobs.idle.put(worker)

    def _await(self, worker: Worker, clock: Clock) -> Finished:
        """The clock shows what the worker is doing, and takes over its times."""
        began = clock.since
        while isinstance(reply := worker.receive(self._delivery.pool.lend), Progress):
            clock.stage, clock.subject, clock.since = reply.stage, reply.subject, perf_counter()
        for stage, seconds in reply.seconds.items():
            clock.seconds[stage] += seconds
        clock.stage, clock.since = "hand-off", min(perf_counter(), began + sum(reply.seconds.values()))
        return reply


def _bytes_of(value: Any) -> int:
    if isinstance(value, list):
        return sum(len(entry) for entry in value if isinstance(entry, str | bytes))
    return value.nbytes
