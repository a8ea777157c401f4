"""The order of an epoch: which sample fills each of its slots, which rank gets it, and the state that resumes it."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardkit.errors import UsageError, check_choice
from shardkit.formats.index.index import expand_runs
from shardkit.loader.options import even_share
from shardkit.read.dataset import Dataset, class_ids
from shardkit.read.permutation import ORDER_VERSION, Draw, derive_key, permute, uniform
from shardkit.storage.ranges import Int64s

# These three decide the order, so they are fixed: IOOptions must never change results.
_BLOCK_BYTES = 4_000_000
_WINDOW_BYTES = 256_000_000
_FEWEST_BLOCKS = 256
Shuffle = bool | Literal["blocks", "stored"]
FILLER = -1
_SLOTS_AT_ONCE = 16384  # NumPy's cost per call would outweigh one batch's arithmetic.
_STORED_AHEAD_BYTES = 64_000_000


def refuse_empty(dataset: Dataset) -> None:
    if not len(dataset):
        raise UsageError(f"{dataset.locator.path}: the dataset, or this view of it, has no samples.")


@dataclass(frozen=True)
class Steps:
    """The steps that take an epoch of `samples` slots from slot `start` to its end."""

    samples: int
    world_size: int
    batch_size: int
    drop_last: bool = False
    start: int = 0
    even: bool = False
    """Whether fillers give all ranks' last batches one size. In the ranks' order, they follow all samples."""

    def __len__(self) -> int:
        whole, tail = divmod(self.samples - self.start, self.world_size * self.batch_size)
        return whole + 1 if tail and not self.drop_last else whole

    def refuse_none(self) -> None:
        """Raise UsageError if there is not even one step."""
        if not len(self):
            raise UsageError(
                f"drop_last leaves no batches: {self.samples} samples do not fill one step of {self.world_size} x "
                f"{self.batch_size}. Lower batch_size, or keep the last batch."
            )

    def end_of(self, step: int) -> int:
        """The first slot after a step, for all ranks together. Step -1 ends at `start`."""
        stride = self.world_size * self.batch_size
        tail = (self.samples - self.start) % stride
        if 0 < tail < self.world_size < stride and not (self.drop_last or self.even) and 0 <= step == len(self) - 2:
            # The tail cannot feed every rank, so the last two steps share what is left.
            return self.samples - (stride + tail) // 2
        return min(self.samples, self.start + (step + 1) * stride)

    def slots(self, step: int, rank: int) -> range:
        """A rank's slots in a step. Empty only where the ranks before it have taken all."""
        if self.even:
            return range((filled := self.filled(step, rank)).start, min(filled.stop, self.samples))
        return even_share(range(self.end_of(step - 1), self.end_of(step)), rank, self.world_size)

    def filled(self, step: int, rank: int) -> range:
        """A rank's slots and then those of its fillers, which may lie past the epoch's end."""
        if not self.even:
            return self.slots(step, rank) or range(self.samples - 1, self.samples)
        first = self.end_of(step - 1)
        size = -(-(self.end_of(step) - first) // self.world_size)
        return range(first + rank * size, first + (rank + 1) * size)


class BlockLayout(NamedTuple):
    """How the windows of shuffle="blocks" are shared among the ranks, from slot `origin` on.

    Steps begin at slot `anchor`, which is after `origin` where a run has resumed with another world or batch size.
    """

    origin: int
    anchor: int
    world_size: int
    batch_size: int

    @property
    def stride(self) -> int:
        return self.world_size * self.batch_size


@dataclass(frozen=True)
class Blocks:
    """One epoch of shuffle="blocks", as a mapping from slots to records.

    The records are cut into blocks, which are shuffled. That sequence is cut into windows. Each rank takes one
    unbroken part of each window, and shuffles it sample by sample.
    """

    samples: int
    sample_bytes: int
    key: int

    def window_steps(self, batch_size: int) -> int:
        return max(1, _WINDOW_BYTES // (self.sample_bytes * batch_size))

    def window(self, layout: BlockLayout, slot: int) -> tuple[int, int]:
        """The bounds of the window that holds a slot."""
        length = self.window_steps(layout.batch_size) * layout.stride
        number = max(0, (slot - layout.anchor) // length)
        first = layout.anchor + number * length if number else layout.origin
        return first, min(self.samples, layout.anchor + (number + 1) * length)

    def layouts_from(
        self, slot: int, world_size: int, batch_size: int, saved: Sequence[BlockLayout]
    ) -> tuple[BlockLayout, ...]:
        """The layouts for the rest of an epoch. A window that was begun keeps its own, or samples would repeat."""
        begun = [layout for layout in saved if layout.origin < slot]
        if not begun:
            return (BlockLayout(slot, slot, world_size, batch_size),)
        latest, stride = saved[-1], world_size * batch_size
        in_step = (slot - latest.anchor) % stride == 0 or self.samples - slot <= stride
        if (latest.world_size, latest.batch_size) == (world_size, batch_size) and in_step:
            return tuple(saved)
        origin = self.window(begun[-1], slot - 1)[1]
        return begun[-1], BlockLayout(origin, origin + (slot - origin) % stride, world_size, batch_size)

    def records(self, slots: Int64s, layouts: Sequence[BlockLayout], mixed: bool = True) -> Int64s:
        """The records for increasing slots. Unmixed, each rank's come in the order in which they are best read."""
        turns = np.empty_like(slots)
        done = 0
        while done < len(slots):
            layout = next(layout for layout in reversed(layouts) if layout.origin <= slots[done])
            first, end = self.window(layout, int(slots[done]))
            stop = int(np.searchsorted(slots, end))
            turns[done:stop] = self._turns(slots[done:stop], layout, first, end, mixed)
            done = stop
        length = max(1, min(_BLOCK_BYTES // self.sample_bytes, self.samples // _FEWEST_BLOCKS))
        block, within = np.divmod(turns, length)
        whole = block < self.samples // length
        block[whole] = permute(block[whole], self.samples // length, self.key)
        # The rotation moves the blocks' borders, and the short last block, from epoch to epoch.
        return (block * length + within + self.key % self.samples) % self.samples

    def _turns(self, slots: Int64s, layout: BlockLayout, first: int, end: int, mixed: bool) -> Int64s:
        """Where these slots of a window lie in the sequence of shuffled blocks."""
        size = layout.batch_size

        def held_by_ranks_below(rank: int, before: int | Int64s) -> Int64s:
            steps, rest = np.divmod(before - layout.anchor, layout.stride)
            return steps * rank * size + np.minimum(rest, rank * size)

        def held_by(rank: int, before: int | Int64s) -> Int64s:
            return held_by_ranks_below(rank + 1, before) - held_by_ranks_below(rank, before)

        turns = np.empty_like(slots)
        ranks = (slots - layout.anchor) % layout.stride // size
        for rank in np.unique(ranks).tolist():
            own = held_by(rank, slots[ranks == rank]) - held_by(rank, first)
            if mixed:
                own = permute(own, int(held_by(rank, end) - held_by(rank, first)), derive_key(self.key, first, rank))
            turns[ranks == rank] = first + held_by_ranks_below(rank, end) - held_by_ranks_below(rank, first) + own
        return turns


@dataclass(frozen=True)
class Cursor:
    """How far a run has come: `slot` samples of `epoch` have been delivered, by all ranks together."""

    epoch: int = 0
    slot: int = 0
    layouts: tuple[BlockLayout, ...] = ()


class Step(NamedTuple):
    """The samples of one rank's batch."""

    slots: range
    positions: Int64s
    fillers: int
    """How many of them, at the end, are repeats that keep a rank in step with the others when samples run out."""
    draw: Draw
    """Fixes the epoch's random clips and patches."""
    upcoming: Int64s | None
    """Records that are best fetched now, in long runs, for later batches."""
    epoch: int
    after: Cursor
    records: Int64s | None = None
    """The positions' records, if the order was made of those. They spare a scattered look-up in the index."""


class Order:
    """A dataset's epochs as sequences of positions, the same on every rank."""

    def __init__(self, dataset: Dataset, shuffle: Shuffle, seed: int, weights: ArrayLike | str | None = None) -> None:
        check_choice("shuffle", shuffle, (False, True, "blocks", "stored"))
        if weights is not None and dataset.locator.is_drawn:
            raise UsageError("weights= goes by position, and a mix holds other samples in each epoch. Weigh in mix().")
        if dataset.locator.is_shuffled:  # Another order would repeat some samples before others have come.
            if isinstance(shuffle, str):
                warnings.warn(f"A mix is read sample by sample, also with shuffle={shuffle!r}.", stacklevel=3)
            shuffle = False
        self.reads_runs = isinstance(shuffle, str)
        if self.reads_runs and weights is not None:
            raise UsageError(f"weights= draws samples one by one, so it cannot go with shuffle={shuffle!r}.")
        self._dataset, self._seed = dataset, seed
        self._shuffle = shuffle if self.reads_runs else bool(shuffle)
        self._cumulative = None if weights is None else _cumulative_weights(dataset, weights)
        self._identity = {
            "version": ORDER_VERSION,
            "dataset": dataset.locator.identity,
            "samples": len(dataset),
            "seed": seed,
        }
        self._identity["shuffle"] = self._shuffle
        if self._cumulative is not None:
            self._identity["shuffle"] = f"weights {hashlib.sha256(self._cumulative.tobytes()).hexdigest()[:16]}"

    def steps(self, cursor: Cursor, whole_epoch: Steps, rank: int) -> Iterator[Step]:
        """A rank's steps from the cursor to the end of its epoch."""
        steps = replace(whole_epoch, start=cursor.slot)
        if self._shuffle == "blocks":
            blocks = self._blocks(cursor.epoch)
            layouts = blocks.layouts_from(cursor.slot, steps.world_size, steps.batch_size, cursor.layouts)
            cursor = replace(cursor, layouts=layouts)
        count, draw = len(steps), Draw(self._seed, cursor.epoch)
        at_once = max(1, _SLOTS_AT_ONCE // steps.batch_size)
        for first in range(0, count, at_once):
            numbers = range(first, min(count, first + at_once))
            own = [steps.slots(number, rank) for number in numbers]
            filled = [
                slots if len(slots) == steps.batch_size else steps.filled(number, rank)
                for number, slots in zip(numbers, own, strict=True)
            ]
            joined = np.minimum(_joined(filled), steps.samples - 1)
            records = self._records(cursor, joined) if self.reads_runs else None
            positions = self._drawn(cursor, joined) if records is None else self._dataset.locator.positions_of(records)
            upcoming = self._upcoming(cursor, steps, numbers, rank) if self.reads_runs else [None] * len(numbers)
            stop = 0
            for number, slots, used, later in zip(numbers, own, filled, upcoming, strict=True):
                part, stop = slice(stop, stop + len(used)), stop + len(used)
                is_last = number == count - 1
                after = (
                    Cursor(cursor.epoch + 1) if is_last else Cursor(cursor.epoch, steps.end_of(number), cursor.layouts)
                )
                stored = None if records is None else records[part]
                yield Step(used, positions[part], len(used) - len(slots), draw, later, cursor.epoch, after, stored)

    def state(self, cursor: Cursor) -> dict[str, Any]:
        layouts = [list(layout) for layout in cursor.layouts]
        return {**self._identity, "epoch": cursor.epoch, "position": cursor.slot, "layouts": layouts}

    def cursor(self, state: Mapping[str, Any]) -> Cursor:
        """The cursor that a state holds. A state of another sequence is refused."""
        try:
            differing = [key for key, value in self._identity.items() if state[key] != value]
            layouts = tuple(BlockLayout(*map(int, layout)) for layout in state["layouts"])
            cursor = Cursor(int(state["epoch"]), int(state["position"]), layouts)
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise UsageError(f"This is not a Loader's state ({error!r}). Pass what state_dict() returned.") from error
        if differing:
            both = "; ".join(f"{key} {state[key]!r} in the state, {self._identity[key]!r} here" for key in differing)
            raise UsageError(
                f"The state belongs to another sequence of samples: {both}. "
                "Make the Loader as it was, or start an epoch afresh with set_epoch()."
            )
        lacks_layout = self._shuffle == "blocks" and cursor.slot > 0 and not layouts
        if not 0 <= cursor.slot < len(self._dataset) or cursor.epoch < 0 or lacks_layout:
            raise UsageError(f"The state's position {cursor.slot} is impossible. Pass what state_dict() returned.")
        return cursor

    def _blocks(self, epoch: int) -> Blocks:
        return Blocks(len(self._dataset), self._dataset.locator.sample_bytes, derive_key(self._seed, epoch))

    def _drawn(self, cursor: Cursor, slots: Int64s) -> Int64s:
        """The positions in these slots, for orders that do not follow the storage."""
        key = derive_key(self._seed, cursor.epoch)
        if self._cumulative is not None:
            return np.searchsorted(self._cumulative, uniform(slots, key), side="right")
        return permute(slots, len(self._dataset), key) if self._shuffle else slots

    def _records(self, cursor: Cursor, slots: Int64s, mixed: bool = True) -> Int64s:
        """The records in these slots, for orders that follow the storage."""
        return self._blocks(cursor.epoch).records(slots, cursor.layouts, mixed) if self._shuffle == "blocks" else slots

    def _upcoming(self, cursor: Cursor, steps: Steps, numbers: range, rank: int) -> Sequence[Int64s | None]:
        """For each of these steps, the records of later steps to fetch ahead.

        The first step asks for a whole window, which its batch needs. The lead then grows by half, or else requests
        would dry up while the first batch of each later window waits for that window's last blocks.
        """
        if self._shuffle == "blocks":
            window = self._blocks(cursor.epoch).window_steps(steps.batch_size)
        else:
            window = max(1, _STORED_AHEAD_BYTES // (self._dataset.locator.sample_bytes * steps.batch_size))

        def asked_before(number: int) -> int:
            return min(len(steps), number + window + min(number - 1, window // 2)) if number else 0

        bounds = [asked_before(number) for number in range(numbers.start, numbers.stop + 1)]
        slots = [steps.slots(later, rank) for later in range(bounds[0], bounds[-1])]
        records, rows = self._records(cursor, _joined(slots), mixed=False), [0, *accumulate(map(len, slots))]
        return [records[rows[first - bounds[0]] : rows[stop - bounds[0]]] for first, stop in pairwise(bounds)]


def _joined(ranges: list[range]) -> Int64s:
    starts, stops = np.array([(slots.start, slots.start + len(slots)) for slots in ranges], np.int64).reshape(-1, 2).T
    return expand_runs(starts, stops - starts)


def _cumulative_weights(dataset: Dataset, weights: ArrayLike | str) -> NDArray[np.float64]:
    if isinstance(weights, str):
        check_choice("weights", weights, ("balanced",))
        _, labels, counts = np.unique(class_ids(dataset), return_inverse=True, return_counts=True)
        weights = 1 / counts[labels]
    values = np.asarray(weights, np.float64)
    if values.shape != (len(dataset),):
        raise UsageError(f"weights= has the shape {values.shape}. Give one weight for each of {len(dataset)} samples.")
    if not np.isfinite(values).all() or (values < 0).any() or not values.any():
        raise UsageError("weights= must be finite, none negative, and not all zero.")
    cumulative = np.cumsum(values / values.max())
    return cumulative / cumulative[-1]
