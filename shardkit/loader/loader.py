"""`Loader`: where the next pass over a dataset begins, for which rank, and how far the latest has come."""

import logging
import multiprocessing
import os
import pickle
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from shardkit.errors import UsageError, whole_number
from shardkit.loader.building.transforming import Transform, Transformer
from shardkit.loader.delivery import ArrayDelivery, Batch, Conversions, Delivery, Normalize, Ragged
from shardkit.loader.options import (
    IOOptions,
    Turn,
    checked_ranks,
    dataloader_turn,
    jax_process_group,
    resolve_ranks,
    torch_process_group,
)
from shardkit.loader.order import Cursor, Order, Shuffle, Step, Steps, refuse_empty
from shardkit.loader.passes import BatchTransform, BatchTransformer, LoaderStats, Pass
from shardkit.loader.pipeline import ReadSettings
from shardkit.loader.processes.messages import pack
from shardkit.loader.processes.parent import Workers
from shardkit.loader.resident import make_resident
from shardkit.read.dataset import Dataset
from shardkit.read.stored import as_dataset
from shardkit.transforms.base import BuiltIn
from shardkit.transforms.views import viewed_fields

_log = logging.getLogger("shardkit")
_RESTARTS_BEFORE_WARNING = 2


class Loader:
    """Batches of a dataset as dicts of NumPy arrays, channels last, split over the ranks.

    It imports no framework. A framework's subclass overrides the methods from `_float_name` on.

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
        batch_transform: `batch_transform(batch, rng)` gets each finished batch, and returns what the loop gets.
        normalize: `(mean, std)` for stored pixels, in the units of `dataset.stats()`, or "imagenet". False leaves a
            deferred normalisation undone.
        dtype: The floating-point type of images, or "stored" for no conversion of anything.
        ragged: "pad" pads arrays whose first axis varies. "list" gives all fields of varying shape as lists.
        even_batches: Give every rank's last batch the same size, with fillers whose `__index__` is -1.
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
        batch_transform: BatchTransform | None = None,
        normalize: Normalize = None,
        dtype: Any = None,
        ragged: Ragged = "pad",
        even_batches: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        io: IOOptions = IOOptions(),
    ) -> None:
        self.dataset = as_dataset(dataset)
        self.batch_size, self.drop_last = whole_number("batch_size", batch_size), bool(drop_last)
        self._even_batches = bool(even_batches)
        seed = whole_number("seed", seed, least=0)
        if not isinstance(io, IOOptions):
            raise UsageError(f"io must be an IOOptions, such as IOOptions(threads=4), not {io!r}.")
        _check_function("transform", transform, "(sample, rng)", "Compose joins several.")
        _check_function("batch_transform", batch_transform, "(batch, rng)", "Call several from one of your own.")
        if isinstance(batch_transform, BuiltIn):
            raise UsageError(f"{type(batch_transform).__name__} takes single samples. Pass it as transform=.")
        self._batch_transform, self._seed = batch_transform, seed
        refuse_empty(self.dataset)
        if rank is not None or world_size is not None:
            checked_ranks(rank, world_size)
        self._given_ranks = rank, world_size
        self._made_in_worker = dataloader_turn() is not None
        """Such a Loader may have been given only its worker's part, so splitting it further could lose samples."""
        self._order = Order(self.dataset, shuffle, seed, weights)
        chosen = self.dataset.locator.chosen_fields(fields)
        dtype_name = dtype if dtype is None or dtype == "stored" else self._float_name(dtype)
        self._conversions = Conversions(viewed_fields(transform, chosen), normalize, dtype_name, ragged)
        transformer = None if transform is None else Transformer(transform, seed, self._conversions.pending)
        self._reading = ReadSettings(self.dataset, chosen, transformer, io, self._order.reads_runs)
        self.delivery = self._new_delivery()
        """Kept from pass to pass, with its buffers."""
        self._idle_workers: Workers | None = None
        self._resident: tuple[Delivery, ReadSettings] | None = None
        """How to read what is resident, and the Delivery for which it was loaded."""
        self._start = Cursor()
        """Where the next pass begins. A pass moves the cursor only while this is the very object that it began at."""
        self._cursor = self._start
        """How far the latest pass has come."""
        self._pass: Pass | None = None
        self._open_passes = self._restarts = 0
        self._announced = self._warned = self._epoch_is_set = self._told_turns = False

    def __len__(self) -> int:
        """The batches in a whole epoch, the same on every rank."""
        return len(self._epoch_steps(self._ranks()[1]))

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that nothing is decided before the first batch is asked for: trainers set the epoch late.
        start, before = self._start, (self._start, self._cursor, self._pass)
        rank, steps = self._begin()
        turn = self._turn()
        numbers = _own_numbers(replace(steps, start=start.slot), turn)
        if not numbers:
            self._move_to(Cursor(start.epoch + 1))
            return
        own_steps = islice(self._order.steps(start, steps, rank), numbers.start, None, numbers.step)
        this = self._pass = self._new_pass(own_steps, len(numbers), rank)
        self._open_passes += 1
        try:
            with self._watching(this, replace(steps, start=start.slot)), closing(this.batches()) as batches:
                # No local name holds a batch, so its memory is free as soon as the consumer drops it.
                yield from map(partial(self._note_progress, this, start, self._restarts), batches)
        except GeneratorExit:
            if self._open_passes > 1 and this.delivered == 1 and self._cursor is this.cursor:  # A peek inside a loop.
                self._start, self._cursor, self._pass = before
            raise
        finally:
            self._open_passes -= 1
            if turn.copies > 1 and self._start is start:  # Another copy may have finished, and all must agree.
                self._move_to(Cursor(start.epoch + 1))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and the cursor, but no thread, process or buffer. Its transforms may be lambdas."""
        state = {
            **vars(self),
            "_pass": None,
            "_open_passes": 0,
            "delivery": None,
            "_idle_workers": None,
            "_resident": None,
            "_batch_transform": pack(self._batch_transform),
        }
        state["_reading"] = replace(self._reading, transformer=None), pack(self._reading.transformer)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        reading, transformer = state["_reading"]
        vars(self).update(state, _reading=replace(reading, transformer=pickle.loads(transformer)))
        self._batch_transform = pickle.loads(state["_batch_transform"])
        self.delivery = self._new_delivery()

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next one."""
        return self._cursor.epoch

    @property
    def sampler(self) -> Self:
        """The Loader itself: trainers, and loops written for a DistributedSampler, call `sampler.set_epoch`."""
        return self

    batch_sampler = sampler  # Lightning takes it that whatever has the one has the other.

    @property
    def stats(self) -> LoaderStats:
        """How long the loop has waited in the latest pass, and on which stage."""
        return self._pass.stats() if self._pass else LoaderStats()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A state loaded from the middle of that very epoch stays in force."""
        if whole_number("epoch", epoch, least=0) != self._start.epoch:
            self._move_to(Cursor(int(epoch)))
        self._epoch_is_set = True

    def state_dict(self) -> dict[str, Any]:
        """How far the run has come with the last batch delivered: a little JSON, equal on all ranks."""
        return self._order.state(self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved state, with any world and batch size."""
        self._move_to(self._order.cursor(state))

    def _for_gathering(self, in_source_order: bool) -> Self:
        """A Loader over the same samples with even batches and a cursor of its own. It shares the transforms."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _pass=None, _open_passes=0, _idle_workers=None, _even_batches=True)
        if in_source_order:
            twin._order, twin.drop_last = Order(self.dataset, False, seed=0), False  # As `dataset[i]` gives them.
            twin._reading, twin._resident = replace(self._reading, reads_runs=False), None
        twin._move_to(Cursor())
        return twin

    def _move_to(self, cursor: Cursor) -> None:
        self._start = self._cursor = cursor

    def _ranks(self) -> tuple[int, int, str]:
        return resolve_ranks(*self._given_ranks, self._process_group())

    def _epoch_steps(self, world_size: int) -> Steps:
        return Steps(len(self.dataset), world_size, self.batch_size, self.drop_last, even=self._even_batches)

    def _new_pass(self, steps: Iterator[Step], count: int, rank: int) -> Pass:
        delivery, workers, loading = self._current_delivery(), self._take_workers(), 0.0
        if self._reading.io.resident and not (self._resident and self._resident[0] is delivery):
            began, self._resident = perf_counter(), None
            self._resident = delivery, make_resident(self._reading, delivery)
            loading = perf_counter() - began
        reading = self._resident[1] if self._resident else self._reading
        last = None
        if self._batch_transform is not None:
            last = BatchTransformer(self._batch_transform, self._seed, rank, len(self.dataset.classes or ()))
        return Pass(reading, steps, count, delivery, workers, loading, last)

    def _take_workers(self) -> Workers | None:
        """The last pass's workers, or new ones. No two passes share them."""
        io = self._reading.io
        if io.processes and multiprocessing.current_process().daemon:
            _log.warning("shardkit: a daemon process cannot start worker processes, so this Loader uses threads.")
            self._reading = replace(self._reading, io=replace(io, processes=0))
            return None
        idle, self._idle_workers = self._idle_workers, None
        if idle and idle.owner == os.getpid():
            return idle
        return Workers(io.processes) if io.processes else None

    def _begin(self) -> tuple[int, Steps]:
        """Prepare a new pass, and return this rank and the steps of a whole epoch."""
        rank, world_size, origin = self._ranks()
        steps = self._epoch_steps(world_size)
        steps.refuse_none()
        if world_size > 1 and not self._announced:
            self._announced = True
            _log.warning("shardkit: reading as rank %d of %d, from %s.", rank, world_size, origin)
        self._restarts = self._restarts + 1 if self._cursor != self._start else 0
        if self._restarts == _RESTARTS_BEFORE_WARNING and not self._warned:
            self._warned = True
            warnings.warn(
                f"This Loader has started epoch {self.epoch} again more than once without finishing it, and gives the "
                "same batches each time. Keep one iterator, or call set_epoch() with a new epoch before each pass.",
                stacklevel=3,
            )
        self._cursor = self._start
        return rank, steps

    def _turn(self) -> Turn:
        """Which batches fall to this copy. A DataLoader iterates one in each of its workers, in turns."""
        if (turn := dataloader_turn()) is None:
            return Turn(0, 1)
        notices = []
        if turn.copies > 1 and self._made_in_worker:
            notices.append(
                "It was made in a worker, so it cannot know what the others read, and gives all of its batches. Unless "
                "each worker has its own part, samples repeat: make the Loader before the DataLoader starts instead."
            )
        elif turn.copies > 1:
            notices.append("They take turns, so do not split the data among them yourself.")
        if not self._epoch_is_set:
            notices.append("Call its set_epoch() before each epoch, or new workers repeat the same order and draws.")
        if notices and turn.number == 0 and not self._told_turns:
            self._told_turns = True
            _log.warning("shardkit: this Loader runs in the workers of a DataLoader. %s", " ".join(notices))
        return Turn(0, 1) if self._made_in_worker else turn

    def _note_progress(self, this: Pass, start: Cursor, restarts: int, batch: Batch) -> Batch:
        """The pass that delivered last decides the state, so a loop takes it back from any pass begun inside it."""
        if this.is_finished:
            this.cursor = Cursor(start.epoch + 1)  # Also for a copy whose last turn is not the epoch's last step.
            self._idle_workers = this.release_workers()
        if self._start is start:
            self._pass, self._cursor, self._restarts = this, this.cursor, restarts
            if this.is_finished:
                self._start = this.cursor
        return batch

    def _float_name(self, dtype: Any) -> str:
        """The name of the floating-point type that `dtype=` gives. Raises UsageError for anything else."""
        with suppress(TypeError, ValueError):
            if np.dtype(dtype).kind == "f" or np.dtype(dtype).name == "bfloat16":  # JAX's, which NumPy takes as opaque.
                return np.dtype(dtype).name
        raise UsageError(f'dtype cannot be {dtype!r}. Give a floating-point type such as numpy.float16, or "stored".')

    def _new_delivery(self) -> Delivery:
        return ArrayDelivery(self._conversions)

    def _current_delivery(self) -> Delivery:
        """The Delivery for the pass that is about to begin."""
        return self.delivery

    def _watching(self, this: Pass, steps: Steps) -> AbstractContextManager[None]:
        """A block that lasts as long as a pass over these steps."""
        return nullcontext()

    def _process_group(self) -> tuple[int, int] | None:
        """The rank and world size that the framework knows of, if any."""
        return jax_process_group() or torch_process_group()


def _check_function(name: str, function: object, arguments: str, advice: str) -> None:
    if isinstance(function, type):
        raise UsageError(f"{name} is the class {function.__name__}. Call it: {function.__name__}(...).")
    if not (function is None or callable(function)):
        raise UsageError(f"{name} must be a function of {arguments}, not {function!r}. {advice}")


def _own_numbers(steps: Steps, turn: Turn) -> range:
    """Which of the remaining steps fall to one copy. Turns count from the epoch's start, to survive a resume."""
    done = -(-steps.start // (steps.world_size * steps.batch_size))
    return range((turn.number - done) % turn.copies, len(steps), turn.copies)
