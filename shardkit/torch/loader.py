"""The Loader: which pass comes next, and handing its batches over."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from numpy.typing import ArrayLike

from shardkit.errors import UsageError, whole_number
from shardkit.read.dataset import Dataset
from shardkit.read.feed import Reading, ThreadFeed
from shardkit.read.options import IOOptions
from shardkit.read.order import Cursor, Order, Shuffle
from shardkit.read.ranks import checked_ranks, resolve_ranks
from shardkit.read.steps import Steps
from shardkit.read.stored import as_dataset
from shardkit.read.transforming import Transform, Transformer
from shardkit.torch.conversion import Conversions, DType, Normalize
from shardkit.torch.delivery import HostDelivery
from shardkit.torch.stats import LoaderStats
from shardkit.torch.threads import use_one_core

_log = logging.getLogger("shardkit")
_RESTARTS_BEFORE_WARNING = 2


class Loader:
    """Batches of a dataset, as dicts of tensors, split over the ranks. A plain iterable, not a DataLoader.

    Args:
        dataset: A dataset's path, or what `shardkit.open` or one of its views returned.
        batch_size: Samples for each rank in each step.
        shuffle: True for a permutation of the whole dataset, "blocks" to read long runs and mix them within windows,
            "stored" for storage order, False for source order.
        seed: Fixes the order, random clips and patches, and the transform's `rng`. The same on all ranks.
        drop_last: Omit the samples that do not fill a step.
        fields: Read only these fields.
        weights: "balanced", or one weight per sample: each epoch draws `len(dataset)` samples with replacement.
        transform: `transform(sample, rng)` returns the sample to batch.
        normalize: `(mean, std)` for stored pixels, in the units of `dataset.stats()`. False leaves a deferred
            normalisation undone.
        dtype: The floating-point type of images, or "stored" for no conversion of anything.
        device: Where the tensors arrive.
        rank, world_size: By default from the process group, else from RANK and WORLD_SIZE.
        io: Settings that change speed, never results.
    """

    def __init__(
        self,
        dataset: Dataset | str | os.PathLike[str],
        batch_size: int,
        *,
        shuffle: Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        fields: Iterable[str] | None = None,
        weights: ArrayLike | str | None = None,
        transform: Transform | None = None,
        normalize: Normalize = None,
        dtype: DType = None,
        device: torch.device | str | int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        io: IOOptions = IOOptions(),
    ) -> None:
        self.dataset = as_dataset(dataset)
        self.batch_size, self.drop_last = whole_number("batch_size", batch_size), bool(drop_last)
        seed = whole_number("seed", seed, least=0)
        if not len(self.dataset):
            raise UsageError(f"{self.dataset._stored[0].path}: the dataset, or this view of it, has no samples.")
        if rank is not None or world_size is not None:
            checked_ranks(rank, world_size)
        self._given_ranks = rank, world_size
        self._order = Order(self.dataset, shuffle, seed, weights)
        chosen = self.dataset._chosen(fields)
        transformer = None if transform is None else Transformer(transform, seed)
        self._reading = Reading(self.dataset, chosen, transformer, io, self._order.reads_runs)
        self._delivery = HostDelivery(Conversions(chosen, normalize, dtype))
        self._start = Cursor()
        """Where the next pass begins."""
        self._cursor = self._start
        """How far the latest pass has come."""
        self._pass: _Pass | None = None
        self._restarts = 0
        self._announced = False

    def __len__(self) -> int:
        """The batches in a whole epoch, the same on every rank."""
        return len(self._epoch_steps(self._ranks()[1]))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # A generator, so that nothing is decided before the first batch is asked for: trainers set the epoch late.
        rank, steps = self._begin()
        count = len(replace(steps, start=self._start.slot))
        if not count:
            self._start = self._cursor = Cursor(self._start.epoch + 1)
            return
        feed = ThreadFeed(self._reading, self._order.steps(self._start, steps, rank), self._delivery, use_one_core)
        this = self._pass = _Pass(feed)
        try:
            feed.start()
            for left in reversed(range(count)):
                # No local name holds the batch, so its memory is free as soon as the consumer drops it.
                yield self._next_batch(this, is_last=not left)
        finally:
            feed.close()

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next one."""
        return self._cursor.epoch

    @property
    def sampler(self) -> "Loader":
        """The Loader itself: trainers, and loops written for a DistributedSampler, call `sampler.set_epoch`."""
        return self

    @property
    def stats(self) -> LoaderStats:
        """How long the loop has waited in the latest pass, and on which stage."""
        return self._pass.stats() if self._pass else LoaderStats()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A state loaded from the middle of that very epoch keeps its place."""
        if whole_number("epoch", epoch, least=0) != self._start.epoch:
            self._move_to(Cursor(int(epoch)))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered: a little JSON, equal on all ranks."""
        return self._order.state(self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved place, with any world and batch size."""
        self._move_to(self._order.cursor(state))

    def _move_to(self, cursor: Cursor) -> None:
        self._start = self._cursor = cursor
        if self._pass:
            self._pass.moves_cursor = False

    def _ranks(self) -> tuple[int, int, str]:
        group = None
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            group = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return resolve_ranks(*self._given_ranks, group)

    def _epoch_steps(self, world_size: int) -> Steps:
        return Steps(len(self.dataset), world_size, self.batch_size, self.drop_last)

    def _begin(self) -> tuple[int, Steps]:
        rank, world_size, origin = self._ranks()
        steps = self._epoch_steps(world_size)
        if not len(steps):
            raise UsageError(
                f"drop_last leaves no batches: {len(self.dataset)} samples do not fill one step of {world_size} x "
                f"{self.batch_size}. Lower batch_size, or keep the last batch."
            )
        if world_size > 1 and not self._announced:
            self._announced = True
            _log.warning("shardkit: reading as rank %d of %d, from %s.", rank, world_size, origin)
        if self._cursor != self._start:
            self._restarts += 1
            if self._restarts == _RESTARTS_BEFORE_WARNING:
                warnings.warn(
                    f"This Loader has started epoch {self.epoch} again more than once without finishing it, and gives "
                    "the same batches each time. Keep one iterator, or call set_epoch() before each pass.",
                    stacklevel=3,
                )
        self._move_to(self._start)
        return rank, steps

    def _next_batch(self, this: "_Pass", is_last: bool) -> dict[str, Any]:
        cursor, batch = this.take()
        if this.moves_cursor:
            self._cursor = cursor
        if is_last:  # Trainers that count batches never ask for one more, so the epoch ends here.
            if this.moves_cursor:
                self._start = cursor
            this.feed.close()
        return batch


class _Pass:
    """One iteration's feed, and the time spent waiting for it."""

    def __init__(self, feed: ThreadFeed) -> None:
        self.feed = feed
        self.moves_cursor = True
        self._began = self._latest = perf_counter()
        self._batches = self._samples = self._bytes = 0
        self._waited = 0.0

    def take(self) -> tuple[Cursor, dict[str, Any]]:
        asked = perf_counter()
        step, size, batch = self.feed.take()
        self._latest = perf_counter()
        self._waited += self._latest - asked
        self._batches, self._samples, self._bytes = (
            self._batches + 1,
            self._samples + len(step.slots),
            self._bytes + size,
        )
        return step.after, batch

    def stats(self) -> LoaderStats:
        spent = self.feed.stage_seconds()
        total = sum(spent.values()) or 1.0
        stages = {stage: self._waited * seconds / total for stage, seconds in spent.items()}
        return LoaderStats(self._batches, self._samples, self._bytes, self._latest - self._began, self._waited, stages)
