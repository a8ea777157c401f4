"""A worker process's side: it builds one batch for each request, on one thread, and imports no framework."""

import pickle
import random
import socket
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np
from threadpoolctl import threadpool_limits

from shardkit.errors import LoaderError, ShardkitError
from shardkit.loader.delivery import Batch, Conversion, Delivery
from shardkit.loader.order import Step
from shardkit.loader.pipeline import ReadSettings
from shardkit.loader.prefetch import run_alone
from shardkit.loader.processes.messages import BatchRequest, Channel, Failed, Finished, WorkerProgress, cannot_travel
from shardkit.loader.processes.shared import CAN_SHARE, BlockPool, Bytes
from shardkit.loader.resident import ResidentReading
from shardkit.parallel.system import die_with_starting_thread, exit_after_parent, leave_interrupts_to_parent
from shardkit.read.fetch import IDLE, Fetcher, StageTimer
from shardkit.read.permutation import derive_key
from shardkit.read.sample import Sample
from shardkit.storage.ranges import Arrivals, ReadHints


def serve(end: socket.socket, parent: int, by_main_thread: bool) -> None:
    """Answer each Request until the parent is gone."""
    leave_interrupts_to_parent()
    if by_main_thread:
        die_with_starting_thread()
    end.set_inheritable(False)  # A program that the transform starts must not hide this one's death.
    _Server(Channel(end), parent).run()


class _Globals:
    """The global generators, and torch's threads. A transform may import torch at any time, so this watches imports."""

    def __init__(self) -> None:
        self._key = 0
        sys.meta_path.insert(0, self)
        if torch := sys.modules.get("torch"):
            self._set_up(torch)

    def seed(self, key: int) -> None:
        """Seed for transforms that ignore `rng`, so that no two batches share draws and a rerun repeats them."""
        self._key = key % 2**63
        random.seed(key)
        np.random.seed(divmod(key % 2**64, 2**32))
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(self._key)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Leaves finding torch to the other finders, and has it set up as soon as it has loaded."""
        others = [finder for finder in sys.meta_path if finder is not self] if name == "torch" else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_set_up(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    self._set_up(module)

            spec.loader.exec_module = load_and_set_up  # type: ignore[method-assign]
        return spec

    def _set_up(self, torch: ModuleType) -> None:
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(self._key)


class _Filling(Delivery):
    """Converts as the parent's Delivery does while a batch is filled, and leaves the finish to that one."""

    pool: BlockPool
    converted: Mapping[str, Conversion]

    def finish(self, batch: Sample, converted: Mapping[str, Conversion]) -> Batch:
        self.converted = converted
        return batch


class _Server:
    def __init__(self, channel: Channel, parent: int) -> None:
        self._channel, self._parent, self._globals = channel, parent, _Globals()
        self._delivery, self._packed = _Filling(BlockPool()), b""
        self._fetcher, self._clock = Fetcher(ReadHints()), StageTimer()  # Each pass replaces them.
        self._replying = threading.Lock()
        self._reported = 0.0

    def run(self) -> None:
        threading.Thread(target=exit_after_parent, args=(self._parent, self._report_progress), daemon=True).start()
        with suppress(ConnectionError):
            while True:
                self._answer(self._channel.receive())

    def _answer(self, request: BatchRequest) -> None:
        subject = request.subject
        try:
            block = self._channel.receive_block(at_once=isinstance(subject, Step)) if request.has_block else None
            if isinstance(subject, bytes):
                self._begin(subject, block)
            reply = self._build(subject, block) if isinstance(subject, Step) else None
            with self._replying:
                self._channel.send(reply, block)
        except Exception as error:
            expected = error if isinstance(error, ShardkitError) else LoaderError(f"A worker process met {error!r}.")
            self._channel.send(Failed(expected, traceback.format_exc()))

    def _begin(self, packed: bytes, resident: Bytes | None) -> None:
        self._fetcher.close()
        if packed != self._packed:  # Otherwise, whatever the transform has loaded so far is kept.
            try:
                reading, listed, converter = pickle.loads(packed)
            except ShardkitError:
                raise
            except Exception as error:
                raise cannot_travel(error) from error
            self._reading: ReadSettings = reading
            self._delivery = _Filling(BlockPool(), listed, converter)
            if resident is not None and isinstance(reading, ResidentReading):
                reading.held.attach(resident, reading.dataset.locator.shard_sets)
            threadpool_limits(1)
        self._packed, self._fetcher = packed, self._reading.fetcher()
        self._clock = self._fetcher.clock

    def _build(self, step: Step, block: Bytes | None) -> Finished:
        self._clock.enter("index")
        self._clock.seconds.clear()
        pool = self._delivery.pool
        pool.begin(block)
        try:
            if transformer := self._reading.transformer:
                self._globals.seed(derive_key(transformer.seed, step.epoch, 3, step.slots.start))
            (job,) = self._reading.jobs([step], self._fetcher, self._delivery)
            ((_, bytes_read, batch),) = run_alone(job)
            pool.limit = 0 if CAN_SHARE else max(pool.limit, 2 * job.size)
        finally:
            shareable = pool.end()
            self._clock.enter(IDLE)
        return Finished(bytes_read, batch, self._delivery.converted, job.size, shareable, dict(self._clock.seconds))

    def _report_progress(self) -> None:
        """Tell the parent of each new stage and of arriving bytes, so that its timeout can tell slow from stuck."""
        with self._replying, suppress(OSError):
            clock = self._clock
            moved = max(clock.since, Arrivals.latest)
            if clock.stage != IDLE and moved != self._reported:
                self._reported = moved
                self._channel.send(WorkerProgress(clock.stage, str(clock.subject or "")))
