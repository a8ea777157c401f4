"""Encodes a stream's samples on threads, and writes them in order into one shard after another."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError, UsageError
from shardkit.formats.block import Block
from shardkit.formats.container import Record
from shardkit.formats.manifest import WORK_FOLDER
from shardkit.parallel.background import stop_when
from shardkit.parallel.executor import TaskState
from shardkit.sources.samples import SourceSample
from shardkit.write.blocks import prepare_block, samples_per_block
from shardkit.write.plan import DEFAULT_SHARD_SIZE, MOST_SAMPLES_BY_DEFAULT, Plan
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.request import Request
from shardkit.write.shard import Omissions, OpenShard, new_shard
from shardkit.write.stream.items import Item, Run, task_of
from shardkit.write.tasks import Skip

THREAD_NAME = "shardkit-writer"
MOST_OPEN_SHARDS = 32  # Each holds a descriptor and, for a URL, a part of its upload.
_RUN_BYTES = 4 << 20
_RUNS_IN_A_SHARD = 16  # At least, since a shard cannot end inside a block.
_BLOCK_BYTES = 8 << 20
_LARGEST_IN_BLOCKS = 256 << 10  # For larger samples, packing a block costs more than it saves.
_IN_BLOCKS = (np.ndarray, np.generic, int, float, str, list, dict)
_MOST_WAITING_BYTES = 256 << 20


class Shards:
    """The shards of a stream. Each is filled up to its size in turn or, if their number is given, all in rotation."""

    def __init__(self, request: Request, plan: Plan, recipe: Recipe, total: int | None) -> None:
        """`total` is the number of samples to come, where they have been counted."""
        self.count = 0
        self._job, self._store, self._plan, self._recipe = request.options.job, request.out.store, plan, recipe
        self._total = total
        self._in_rotation = bool(self._job.shards and self._job.shards <= MOST_OPEN_SHARDS)
        self._open: list[OpenShard] = []
        self._stack = ExitStack()
        self._samples = self._first = self._last_start = 0

    def add(self, item: Record | Block) -> None:
        if self._in_rotation:
            if len(self._open) < (self._job.shards or 0):
                self._open_another()
        elif isinstance(item, Record):  # A block cannot begin a shard.
            if not self._open or self._is_full(self._open[0].writer.size):
                self._begin_next()
            self._last_start = self._open[0].writer.size
        self._open[self._samples % len(self._open)].add(item)
        self._samples += len(item) if isinstance(item, Block) else 1

    def finish(self, omissions: Omissions) -> None:
        while self.count < (self._job.shards or 1):
            self._begin_next()
        self._open[-1].omissions = omissions
        self._stack.close()

    def discard(self) -> None:
        dropped = UsageError("The shard is given up.")
        with suppress(ShardkitError):
            self._stack.__exit__(type(dropped), dropped, None)

    def _is_full(self, size: int) -> bool:
        job = self._job
        if job.shards:
            return self._samples * job.shards >= self.count * (self._total or 0)
        if job.shard_size is None and self._samples - self._first >= MOST_SAMPLES_BY_DEFAULT:
            return True
        return size + (size - self._last_start) > (job.shard_size or DEFAULT_SHARD_SIZE)

    def _begin_next(self) -> None:
        self._stack.close()
        self._open, self._first = [], self._samples
        self._open_another()

    def _open_another(self) -> None:
        opened = new_shard(self._store, self._plan.shard_name(self.count), self._job.format, self._recipe.fields)
        self._open.append(self._stack.enter_context(opened))
        self.count += 1


class Encoder:
    """Cuts a stream into runs, which any thread prepares and one thread writes. The cuts depend on the data alone."""

    def __init__(
        self,
        request: Request,
        recipe: Recipe,
        check: Callable[[SourceSample, str], None],
        shards: Shards,
        omissions: Omissions,
    ) -> None:
        """`check` is for what the transform gives."""
        job, cores = request.options.job, request.executor.cores
        self.shards = shards
        self._recipe, self._check, self._omissions = recipe, check, omissions
        self._settings, self._spool = request.settings, request.out.store.child(WORK_FOLDER).spool
        self._most_bytes = (job.shard_size or DEFAULT_SHARD_SIZE) // _RUNS_IN_A_SHARD
        self._may_use_blocks, self._container = not job.shards, job.format
        self._run: Run | None = None
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._cores, self._state = cores, TaskState()
        self._closing = threading.Event()  # Ends a wait for a busy server.
        self._preparing = ThreadPoolExecutor(cores, THREAD_NAME)
        self._writing = ThreadPoolExecutor(1, THREAD_NAME, stop_when, (self._closing.is_set,))

    def room(self) -> dict[str, Any]:
        """Arrays into which those of the next sample are best copied."""
        return self._run.room() if self._run else {}

    def put(self, item: Item) -> None:
        """Queue a sample, and wait while too many are queued. Raises what an earlier sample has met with."""
        if self._run is None:
            self._run = self._new_run(item)
        else:
            self._run.append(item)
        if self._run.is_full:
            self._send(self._run)
        while self._waiting and self._waiting[0][0].done():
            self._waiting.popleft()[0].result()

    def finish(self) -> None:
        if self._run:
            self._send(self._run)
        while self._waiting:
            self._waiting.popleft()[0].result()
        self.shards.finish(self._omissions)

    def close(self) -> None:
        """End the threads, and drop the shards that are unfinished."""
        self._state.threads = 0
        self._closing.set()
        for threads in (self._preparing, self._writing):
            threads.shutdown(cancel_futures=True)
        self._run = None
        self._waiting.clear()
        self.shards.discard()

    def _send(self, run: Run) -> None:
        self._run = None
        if self._cores == 1:
            self._write(run, lambda: self._prepare(run))
            return
        prepared = self._preparing.submit(self._prepare, run)
        self._waiting.append((self._writing.submit(self._write, run, prepared.result), run.size))
        while len(self._waiting) > self._cores + 2 or (
            len(self._waiting) > 1 and sum(size for _, size in self._waiting) > _MOST_WAITING_BYTES
        ):
            self._waiting.popleft()[0].result()

    def _new_run(self, first: Item) -> Run:
        if self._settings.transform and self._cores == 1:  # It may then fill the same array for its next sample.
            return Run(first, 0, is_block=False)
        is_data = all(isinstance(value, _IN_BLOCKS) for value in first.sample.values())
        if self._may_use_blocks and is_data and first.size <= _LARGEST_IN_BLOCKS:
            run = Run(first, min(_BLOCK_BYTES, self._most_bytes), is_block=True)
            if samples_per_block(self._recipe, run.table(), self._settings):
                return run
        return Run(first, min(_RUN_BYTES, self._most_bytes), is_block=False)

    def _prepare(self, run: Run) -> list[Record | Block | Skip]:
        if run.is_block and len(run.items) > 2:
            with suppress(ShardkitError):  # Only one by one can a bad sample be named or skipped.
                block = prepare_block(self._recipe, run.table(), slice(1, None), self._container)
                if block is not None and isinstance(first := self._records(run.items[:1])[0], Record):
                    return [first, block]
        return list(self._records(run.items))

    def _records(self, items: list[Item]) -> list[Record | Skip]:
        task = task_of(items, self._settings, self._record)
        records = task(self._state)
        self._omissions.truncated += task.truncated()
        return records

    def _record(self, sample: SourceSample, row: int, name: str, origin: str) -> Record:
        if self._settings.transform:
            self._check(sample, origin)
        return self._recipe.prepare(sample, row, name, origin, self._spool)

    def _write(self, run: Run, prepared: Callable[[], list[Record | Block | Skip]]) -> None:
        for item, result in zip(run.items, prepared(), strict=False):
            self._state.check()
            if isinstance(result, Skip):
                self._omissions.add(item.row, item.name, result)
            else:
                self.shards.add(result)
