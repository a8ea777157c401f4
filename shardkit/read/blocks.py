"""The shuffle that reads long runs: blocks in random order, mixed within each rank's share of a window."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardkit.read.permutation import derive_key, permute
from shardkit.storage.store import Int64s

# Fixed, not taken from IOOptions, which must never change results.
_BLOCK_BYTES = 4_000_000
_WINDOW_BYTES = 256_000_000
_FEWEST_BLOCKS = 256


class Layout(NamedTuple):
    """From slot `origin` on, windows are shared out for these ranks, one of whose steps begins at `anchor`."""

    origin: int
    anchor: int
    world_size: int
    batch_size: int

    @property
    def stride(self) -> int:
        return self.world_size * self.batch_size


@dataclass(frozen=True)
class Blocks:
    """One epoch's mapping from slots to places in storage order."""

    samples: int
    sample_bytes: int
    key: int

    def window_steps(self, batch_size: int) -> int:
        return max(1, _WINDOW_BYTES // (self.sample_bytes * batch_size))

    def window(self, layout: Layout, slot: int) -> tuple[int, int]:
        """The bounds of the window that holds a slot."""
        length = self.window_steps(layout.batch_size) * layout.stride
        number = max(0, (slot - layout.anchor) // length)
        first = layout.anchor + number * length if number else layout.origin
        return first, min(self.samples, layout.anchor + (number + 1) * length)

    def layouts_from(self, slot: int, world_size: int, batch_size: int, saved: Sequence[Layout]) -> tuple[Layout, ...]:
        """The layouts for the rest of an epoch. A window that was begun keeps its own, or samples would repeat."""
        begun = [layout for layout in saved if layout.origin < slot]
        if not begun:
            return (Layout(slot, slot, world_size, batch_size),)
        latest, stride = saved[-1], world_size * batch_size
        in_step = (slot - latest.anchor) % stride == 0 or self.samples - slot <= stride
        if (latest.world_size, latest.batch_size) == (world_size, batch_size) and in_step:
            return tuple(saved)
        origin = self.window(begun[-1], slot - 1)[1]
        return begun[-1], Layout(origin, origin + (slot - origin) % stride, world_size, batch_size)

    def places(self, slots: Int64s, layouts: Sequence[Layout], mixed: bool = True) -> Int64s:
        """The places for increasing slots. Unmixed, each rank's come in the order in which they are best read."""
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

    def _turns(self, slots: Int64s, layout: Layout, first: int, end: int, mixed: bool) -> Int64s:
        """Give each rank's slots of a window one unbroken part of it."""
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
