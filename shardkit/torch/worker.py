"""Inside a worker process: building the batches that the Loader asks for."""

import pickle
import random
import socket
import threading
import traceback
from contextlib import suppress

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from shardkit.errors import LoaderError, ShardkitError, UsageError
from shardkit.read.batching import StoredDelivery
from shardkit.read.clock import IDLE
from shardkit.read.feed import Reading
from shardkit.read.order import Step
from shardkit.read.permutation import derive_key
from shardkit.read.prefetch import run_alone
from shardkit.storage.buffers import BufferPool
from shardkit.storage.processes import die_with_starting_thread, exit_after_parent, leave_interrupts_to_parent
from shardkit.torch.channel import Channel, Failed, Finished, Progress


def serve(end: socket.socket, parent: int, by_main_thread: bool) -> None:
    """Answer each Step with its batch. A pickled Reading begins a pass, and None asks whether the worker is up."""
    leave_interrupts_to_parent()
    if by_main_thread:
        die_with_starting_thread()
    end.set_inheritable(False)  # A program that the transform starts must not hide this one's death.
    torch.set_num_threads(1)
    _Server(Channel(end), parent).run()


def cannot_travel(error: Exception) -> UsageError:
    return UsageError(
        f"The transform cannot be sent to a worker process ({type(error).__name__}: {error}). "
        "Have it open its files and make its locks on first use, or leave out IOOptions(processes=...)."
    )


class _Server:
    def __init__(self, channel: Channel, parent: int) -> None:
        self._channel, self._parent = channel, parent
        self._delivery = StoredDelivery(BufferPool())
        self._packed = b""
        self._pass: _WorkerPass | None = None
        self._replying = threading.Lock()
        self._reported = 0.0

    def run(self) -> None:
        threading.Thread(target=exit_after_parent, args=(self._parent, self._report_progress), daemon=True).start()
        with suppress(ConnectionError):
            while True:
                self._answer(self._channel.receive())

    def _answer(self, request: Step | bytes | None) -> None:
        try:
            if isinstance(request, bytes):
                self._begin(request)
            reply = self._pass.build(request) if self._pass and isinstance(request, Step) else None
            with self._replying:
                self._channel.send(reply)
        except Exception as error:
            expected = error if isinstance(error, ShardkitError) else LoaderError(f"A worker process met {error!r}.")
            self._channel.send(Failed(expected, traceback.format_exc()))

    def _begin(self, packed: bytes) -> None:
        if self._pass:
            self._pass.fetcher.close()
        if self._pass and packed == self._packed:  # Whatever the transform has loaded so far is kept.
            reading = self._pass.reading
        else:
            try:
                reading = pickle.loads(packed)
            except ShardkitError:
                raise
            except Exception as error:
                raise cannot_travel(error) from error
            threadpool_limits(1)
        self._packed, self._pass = packed, _WorkerPass(reading, self._delivery)

    def _report_progress(self) -> None:
        """So that the timeout can tell slow from stuck."""
        with self._replying, suppress(OSError):
            clock = self._pass and self._pass.clock
            if clock and clock.stage != IDLE and clock.since != self._reported:
                self._reported = clock.since
                self._channel.send(Progress(clock.stage, str(clock.subject or "")))


class _WorkerPass:
    def __init__(self, reading: Reading, delivery: StoredDelivery) -> None:
        self.reading, self._delivery = reading, delivery
        self.fetcher = reading.fetcher()
        self.clock = self.fetcher.clock

    def build(self, step: Step) -> Finished:
        self.clock.enter("index")
        self.clock.seconds.clear()
        try:
            if self.reading.transformer:
                _seed_global_generators(derive_key(self.reading.transformer.seed, step.epoch, 3, step.slots.start))
            (job,) = self.reading.jobs([step], self.fetcher, self._delivery)
            ((_, bytes_read, batch),) = run_alone(job)
            self._delivery.pool.limit = max(self._delivery.pool.limit, 2 * job.size)
        finally:
            self.clock.enter(IDLE)
        return Finished(bytes_read, batch, dict(self.clock.seconds))


def _seed_global_generators(key: int) -> None:
    """For transforms that draw from these instead of `rng`: no two batches share draws, and a rerun repeats them."""
    random.seed(key)
    np.random.seed(divmod(key % 2**64, 2**32))
    torch.default_generator.manual_seed(key % 2**63)
