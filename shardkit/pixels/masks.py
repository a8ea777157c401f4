"""Changing a mask's ids, and finding its foreground."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.pixels.normalize import cast

_BLOCK = 1 << 20


def remap(ids: NDArray[Any], pairs: Sequence[tuple[int, int]], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`ids` as `dtype`, with all (old, new) pairs applied at once. Raises OverflowError if an id does not fit."""
    if not pairs:
        return cast(ids, dtype)
    places = [(ids == old, new) for old, new in pairs]
    kept = ids.copy()
    for place, _ in places:
        np.putmask(kept, place, 0)
    mapped = cast(kept, dtype)
    for place, new in places:
        np.putmask(mapped, place, new)
    return mapped


def foreground_of(ids: NDArray[Any], limit: int) -> NDArray[np.int64]:
    """Increasing flat positions of up to `limit` non-zero elements: one from each of `limit` equal runs of them."""
    flat = ids.reshape(-1)
    starts = range(0, len(flat), _BLOCK)
    counts = [np.count_nonzero(flat[start : start + _BLOCK]) for start in starts]
    total = int(sum(counts))
    drawn = min(limit, total)
    bounds = np.arange(drawn + 1) * total // max(drawn, 1)
    # A fixed hash picks within each run: even steps could fall in line with the rows, and a generator could change.
    mixed = (np.arange(drawn, dtype=np.uint64) + np.uint64(total)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(24)
    ranks = bounds[:-1] + mixed.astype(np.int64) % np.diff(bounds)
    positions = [np.empty(0, np.int64)]
    for start, count in zip(starts, counts, strict=True):
        if len(here := ranks[(ranks >= 0) & (ranks < count)]):
            positions.append(np.flatnonzero(flat[start : start + _BLOCK] != 0)[here] + start)
        ranks -= count
    return np.concatenate(positions)
