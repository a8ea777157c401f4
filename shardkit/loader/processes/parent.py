"""The parent's side: starting and ending worker processes, and jobs that ask them for batches."""

import multiprocessing
import os
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import wait
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from shardkit.errors import LoaderError
from shardkit.loader.delivery import Built, Delivery, Rows
from shardkit.loader.options import IOOptions
from shardkit.loader.order import Step
from shardkit.loader.pipeline import ReadSettings
from shardkit.loader.prefetch import UNKNOWN_SIZE, ReadTask
from shardkit.loader.processes.messages import (
    BatchRequest,
    Channel,
    Failed,
    Finished,
    WorkerProgress,
    cannot_travel,
    pack,
)
from shardkit.loader.processes.shared import CAN_SHARE, Bytes, SharedBlock, SharedBlocks
from shardkit.loader.processes.worker import serve
from shardkit.loader.resident import ResidentReading
from shardkit.parallel.system import interrupts_held
from shardkit.read.fetch import Fetcher, StageTimer
from shardkit.storage.ranges import ReadHints

_LEAST_START_SECONDS = 120.0  # Importing a framework is slow on a busy machine, however short the timeout for reads.
_EXIT_SECONDS = 3.0
_SPARE_BLOCKS = 8  # Beyond two for each worker: for batches that wait for the loop, or that it still holds.


class Worker:
    """The parent's handle on one worker process."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._channel, self._has_answered = Channel(ours), False
        arguments = theirs, os.getpid(), threading.current_thread() is threading.main_thread()
        context = multiprocessing.get_context("spawn")
        self._process = context.Process(target=serve, args=arguments, name="shardkit-worker", daemon=True)
        try:
            with theirs:
                self._process.start()
        except BaseException:
            ours.close()
            raise

    def send(self, subject: Step | bytes | None, block: SharedBlock | None = None) -> None:
        with self._alive():
            self._channel.send(BatchRequest(subject, block is not None))
            if block is not None:
                self._channel.send_block(block)

    def receive(self, allocate: Callable[[int], Any] = bytearray, shared: Bytes | None = None) -> Any:
        with self._alive():
            reply = self._channel.receive(allocate, shared)
        self._has_answered = True
        if isinstance(reply, Failed):
            reply.error.add_note(f"In the worker process:\n{reply.traceback}")
            raise reply.error
        return reply

    def await_answer(self, seconds: float | None) -> None:
        if not wait([self._channel.socket], seconds):
            raise LoaderError(
                f"A worker process did not start within {seconds:g} s. Each imports your script again, so keep slow "
                'work under `if __name__ == "__main__":`, or raise IOOptions(timeout=...).'
            )

    def kill(self) -> None:
        self._process.kill()

    def release(self) -> None:
        self._process.join(_EXIT_SECONDS)
        self._channel.socket.close()
        with suppress(ValueError):  # One that is stuck inside the kernel cannot end yet.
            self._process.close()

    @contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError:
            self._process.join(_EXIT_SECONDS)
            raise LoaderError(self._describe_death(self._process.exitcode)) from None

    def _describe_death(self, status: int | None) -> str:
        who = f"A worker process (pid {self._process.pid})"
        if status is not None and status < 0:
            name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
            if name == "SIGKILL":
                return f"{who} was killed by {name}. If memory ran out, use fewer processes or a smaller batch."
            return f"{who} was killed by {name}. If the transform crashed, look for the cause with processes=0."
        if self._has_answered:
            return f"{who} exited with status {status}. Look for the cause in its output, or with processes=0."
        return (
            f"{who} exited with status {status} while starting. Each imports your script again, so the code that "
            'uses the Loader must be in a file, under `if __name__ == "__main__":`.'
        )


class Workers:
    """A Loader's worker processes. They end when closed, when dropped, and with their parent."""

    def __init__(self, count: int) -> None:
        self.members: list[Worker] = []
        self.idle: SimpleQueue[Worker] = SimpleQueue()
        self.blocks = SharedBlocks(2 * count + _SPARE_BLOCKS)
        self.owner, self._count = os.getpid(), count
        self.close = weakref.finalize(self, _end, self.members, self.blocks, self.owner)

    def begin(self, reading: ReadSettings, delivery: Delivery) -> None:
        """Start any that are missing, and give all the transform as it is now: it may change between epochs."""
        try:
            packed = pack((reading, delivery.listed, delivery.converter))
        except Exception as error:
            raise cannot_travel(error) from error
        while len(self.members) < self._count:
            with interrupts_held():
                self.members.append(Worker())
            self.idle.put(self.members[-1])
        patience = reading.io.timeout and min(max(reading.io.timeout, _LEAST_START_SECONDS), 1e6)
        for worker in self.members:
            worker.send(None)
            worker.await_answer(patience)  # Only then is it sure to take a request larger than the socket's buffer.
            worker.receive()
            worker.send(packed, reading.held.block if isinstance(reading, ResidentReading) else None)
        for worker in self.members:
            worker.await_answer(patience)
            worker.receive()

    def kill(self) -> None:
        """Kill the workers, which wakes every thread that waits for one. They have nothing to clean up."""
        for worker in self.members if os.getpid() == self.owner else ():
            worker.kill()


def _end(members: list[Worker], blocks: SharedBlocks, owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in members:
        worker.kill()
    while members:
        members.pop().release()
    blocks.close()


class ProcessJobs:
    """The jobs of a pass in worker processes. Each has one thread ask an idle worker for one batch."""

    only_computes = False

    def __init__(self, io: IOOptions, workers: Workers) -> None:
        self.io, self.idle, self.blocks = replace(io, threads=io.processes), workers.idle, workers.blocks
        self.largest = 0
        """The most bytes that a batch has taken so far."""

    def fetcher(self) -> Fetcher:
        return Fetcher(ReadHints())  # For its clocks: the workers do the reading.

    def jobs(self, steps: Iterable[Step], fetcher: Fetcher, delivery: Delivery) -> Iterator["_ProcessJob"]:
        return (_ProcessJob(self, step, fetcher, delivery) for step in steps)


class _ProcessJob:
    def __init__(self, jobs: ProcessJobs, step: Step, fetcher: Fetcher, delivery: Delivery) -> None:
        self._jobs, self._step, self._fetcher, self._delivery = jobs, step, fetcher, delivery
        self.tasks = [ReadTask(self._ask, 0)]

    @property
    def size(self) -> int:
        return self._jobs.largest or UNKNOWN_SIZE

    def finish(self) -> list[Built]:
        self._fetcher.clock.enter("convert")
        reply = self._reply
        size = sum(map(_bytes_of, reply.batch.values()))
        copied = max(0, size - reply.shareable) if CAN_SHARE else size
        self._jobs.largest = max(self._jobs.largest, max(size, reply.held) + copied)
        return [Built(self._step, reply.bytes_read, self._delivery.finish(reply.batch, reply.converted))]

    def _ask(self) -> None:
        worker, blocks, clock = self._jobs.idle.get(), self._jobs.blocks, self._fetcher.clock
        try:
            clock.enter("hand-off")
            block, shared = blocks.lend(self._delivery.pool.limit) or (None, None)
            worker.send(self._step, block)
            self._reply = self._await(worker, shared, clock)
            blocks.wanted = max(blocks.wanted, self._reply.shareable)
        finally:
            self._jobs.idle.put(worker)

    def _await(self, worker: Worker, shared: Bytes | None, clock: StageTimer) -> Finished:
        """Wait for a worker's batch. Meanwhile `clock` shows the worker's stage, and at the end takes its times."""
        began = clock.since
        while isinstance(reply := worker.receive(self._delivery.pool.lend, shared), WorkerProgress):
            clock.stage, clock.subject, clock.since = reply.stage, reply.subject, perf_counter()
        for stage, seconds in reply.seconds.items():
            clock.seconds[stage] += seconds
        clock.stage, clock.since = "hand-off", min(perf_counter(), began + sum(reply.seconds.values()))
        return reply


def _bytes_of(value: Any) -> int:
    if isinstance(value, Rows):
        return sum(row.nbytes for row in value if row is not None)
    if isinstance(value, list):
        return sum(len(entry) for entry in value if isinstance(entry, str | bytes))
    return value.nbytes
