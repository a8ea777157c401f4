"""Which sample stands in each slot of an epoch, and the state that is a place in that sequence."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardkit.errors import UsageError, check_choice
from shardkit.read.blocks import Blocks, Layout
from shardkit.read.dataset import Dataset
from shardkit.read.permutation import ORDER_VERSION, derive_key, permute, uniform, view_draw
from shardkit.read.steps import Steps
from shardkit.storage.store import Int64s

Shuffle = bool | Literal["blocks", "stored"]
FILLER = -1

_SLOTS_AT_ONCE = 16384  # NumPy's cost per call would outweigh one batch's arithmetic.
_STORED_AHEAD_BYTES = 64_000_000


@dataclass(frozen=True)
class Cursor:
    """A place in the run: `slot` samples of `epoch` have been delivered, by all ranks together."""

    epoch: int = 0
    slot: int = 0
    layouts: tuple[Layout, ...] = ()


class Step(NamedTuple):
    """One rank's batch."""

    slots: range
    positions: Int64s
    is_filler: bool
    draw: int
    """Fixes the epoch's random clips and patches."""
    upcoming: Int64s | None
    """Places in storage order that are best fetched now, in long runs, for later batches."""
    epoch: int
    after: Cursor
    places: Int64s | None = None
    """The positions' places in storage order, if the order began with those. They spare a scattered look-up."""


class Order:
    """A dataset's epochs as sequences of positions, the same on every rank."""

    def __init__(self, dataset: Dataset, shuffle: Shuffle, seed: int, weights: ArrayLike | str | None = None) -> None:
        check_choice("shuffle", shuffle, (False, True, "blocks", "stored"))
        self.reads_runs = isinstance(shuffle, str)
        if self.reads_runs and weights is not None:
            raise UsageError(f"weights= draws samples one by one, so it cannot go with shuffle={shuffle!r}.")
        self._dataset, self._seed = dataset, seed
        self._shuffle = shuffle if self.reads_runs else bool(shuffle)
        self._cumulative = None if weights is None else _cumulative_weights(dataset, weights)
        self._identity = {"version": ORDER_VERSION, "dataset": dataset._identity, "samples": len(dataset), "seed": seed}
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
        count, draw = len(steps), view_draw(self._seed, cursor.epoch)
        at_once = max(1, _SLOTS_AT_ONCE // steps.batch_size)
        for first in range(0, count, at_once):
            numbers = range(first, min(count, first + at_once))
            own = [steps.slots(number, rank) for number in numbers]
            filled = [slots or range(steps.samples - 1, steps.samples) for slots in own]
            places = self._places(cursor, _joined(filled)) if self.reads_runs else None
            positions = (
                self._drawn(cursor, _joined(filled)) if places is None else self._dataset._in_storage_order(places)
            )
            stop = 0
            for number, slots, used in zip(numbers, own, filled, strict=True):
                part, stop = slice(stop, stop + len(used)), stop + len(used)
                after = replace(cursor, slot=steps.end_of(number)) if number < count - 1 else Cursor(cursor.epoch + 1)
                step = Step(used, positions[part], not slots, draw, None, cursor.epoch, after)
                if places is not None:
                    step = step._replace(places=places[part], upcoming=self._upcoming(cursor, steps, number, rank))
                yield step

    def state(self, cursor: Cursor) -> dict[str, Any]:
        layouts = [list(layout) for layout in cursor.layouts]
        return {**self._identity, "epoch": cursor.epoch, "position": cursor.slot, "layouts": layouts}

    def cursor(self, state: Mapping[str, Any]) -> Cursor:
        """The place that a state names. A state of another sequence is refused."""
        try:
            differing = [key for key, value in self._identity.items() if state[key] != value]
            layouts = tuple(Layout(*map(int, layout)) for layout in state["layouts"])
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
        return Blocks(len(self._dataset), self._dataset._sample_bytes, derive_key(self._seed, epoch))

    def _drawn(self, cursor: Cursor, slots: Int64s) -> Int64s:
        """The positions in these slots, for orders that do not follow the storage."""
        key = derive_key(self._seed, cursor.epoch)
        if self._cumulative is not None:
            return np.searchsorted(self._cumulative, uniform(slots, key), side="right")
        return permute(slots, len(self._dataset), key) if self._shuffle else slots

    def _places(self, cursor: Cursor, slots: Int64s, mixed: bool = True) -> Int64s:
        """The places in storage order in these slots, for orders that do."""
        return self._blocks(cursor.epoch).places(slots, cursor.layouts, mixed) if self._shuffle == "blocks" else slots

    def _upcoming(self, cursor: Cursor, steps: Steps, number: int, rank: int) -> Int64s:
        """Each step fetches one step's worth of the next window, and the first step all up to there."""
        if self._shuffle == "blocks":
            ahead = self._blocks(cursor.epoch).window_steps(steps.batch_size)
        else:
            ahead = max(1, _STORED_AHEAD_BYTES // (self._dataset._sample_bytes * steps.batch_size))
        numbers = range(number + ahead if number else 0, min(len(steps), number + ahead + 1))
        slots = _joined([steps.slots(later, rank) for later in numbers])
        return self._places(cursor, slots, mixed=False)


def _joined(ranges: list[range]) -> Int64s:
    return np.concatenate([np.arange(0), *(np.arange(slots.start, slots.stop) for slots in ranges)])


def _cumulative_weights(dataset: Dataset, weights: ArrayLike | str) -> NDArray[np.float64]:
    if isinstance(weights, str):
        check_choice("weights", weights, ("balanced",))
        _, labels, counts = np.unique(dataset._class_ids(), return_inverse=True, return_counts=True)
        weights = 1 / counts[labels]
    values = np.asarray(weights, np.float64)
    if values.shape != (len(dataset),):
        raise UsageError(f"weights= has the shape {values.shape}. Give one weight for each of {len(dataset)} samples.")
    if not np.isfinite(values).all() or (values < 0).any() or not values.any():
        raise UsageError("weights= must be finite, none negative, and not all zero.")
    cumulative = np.cumsum(values / values.max())
    return cumulative / cumulative[-1]
