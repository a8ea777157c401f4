"""The random numbers that each sample's `rng` would give, drawn for many samples at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit import kernels

_LOW = 2**64 - 1


class Draws:
    """One stream of random numbers for each sample. Every method gives one row for each stream.

    This class asks NumPy's generators one by one, and is the twin of the compiled one.
    """

    def __init__(self, generators: Sequence[np.random.Generator]) -> None:
        self._generators = generators

    def part(self, first: int, stop: int) -> "Draws":
        """Some of the streams. Drawing from them moves these on too."""
        return Draws(self._generators[first:stop])

    def uniform(self, count: int, chosen: NDArray[np.int64] | None = None) -> NDArray[np.float64]:
        """`rng.random(count)` from the `chosen` streams, by default from all."""
        generators = self._generators if chosen is None else [self._generators[at] for at in chosen.tolist()]
        return np.array([rng.random(count) for rng in generators]).reshape(len(generators), count)

    def below(self, limits: NDArray[np.int64]) -> NDArray[np.int64]:
        """`rng.integers(limit)` for each limit in a stream's row."""
        rows = zip(self._generators, limits.tolist(), strict=True)
        return np.array([[rng.integers(limit) for limit in row] for rng, row in rows], np.int64).reshape(limits.shape)

    def orders(self, count: int, chosen: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        """`rng.permutation(count)` from the `chosen` streams, by default from all."""
        generators = self._generators if chosen is None else [self._generators[at] for at in chosen.tolist()]
        orders = [rng.permutation(count) for rng in generators]
        return np.array(orders, np.int64).reshape(len(orders), count)

    @contextmanager
    def generator(self, at: int) -> Iterator[np.random.Generator]:
        """One stream as a NumPy generator. Later draws go on from where the block leaves it."""
        yield self._generators[at]


class _CompiledDraws(Draws):
    def __init__(self, key: int, slots: NDArray[np.uint64], streams: NDArray[np.uint64]) -> None:
        self._key, self._slots, self._streams = key, slots, streams
        self._made: dict[int, np.random.Generator] = {}

    def part(self, first: int, stop: int) -> Draws:
        return _CompiledDraws(self._key, self._slots[first:stop], self._streams[first:stop])

    def uniform(self, count: int, chosen: NDArray[np.int64] | None = None) -> NDArray[np.float64]:
        chosen = np.arange(len(self._streams)) if chosen is None else np.ascontiguousarray(chosen, np.int64)
        numbers = np.empty((len(chosen), count))
        kernels.compiled.draw_uniform(self._streams, chosen, numbers)
        return numbers

    def below(self, limits: NDArray[np.int64]) -> NDArray[np.int64]:
        if len(limits) != len(self._streams):
            raise ValueError("each stream needs one row of limits")
        numbers = np.array(limits, np.int64, order="C")
        kernels.compiled.draw_below(self._streams, numbers)
        return numbers

    def orders(self, count: int, chosen: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        rows = slice(None) if chosen is None else chosen
        streams = self._streams[rows]
        orders = np.empty((len(streams), count), np.int64)
        kernels.compiled.draw_orders(streams, orders)
        self._streams[rows] = streams
        return orders

    @contextmanager
    def generator(self, at: int) -> Iterator[np.random.Generator]:
        if at not in self._made:  # Seeded and kept, since `rng.spawn` goes by the seed and by its earlier calls.
            self._made[at] = np.random.default_rng([self._key, int(self._slots[at])])
        rng = self._made[at]
        high, low, increment_high, increment_low, has_spare, spare = self._streams[at].tolist()
        pcg = {"state": high << 64 | low, "inc": increment_high << 64 | increment_low}
        rng.bit_generator.state = {"bit_generator": "PCG64", "state": pcg, "has_uint32": has_spare, "uinteger": spare}
        yield rng
        after: Any = rng.bit_generator.state
        state, increment = after["state"]["state"], after["state"]["inc"]
        halves = state >> 64, state & _LOW, increment >> 64, increment & _LOW
        self._streams[at] = *halves, after["has_uint32"], after["uinteger"]


class SomeDraws(Draws):
    """Draws from only the streams that are `in_use`. The others stay where they are, and give the lowest result."""

    def __init__(self, draws: Draws, in_use: NDArray[np.bool_]) -> None:
        self._draws, self._in_use = draws, in_use

    def uniform(self, count: int, chosen: NDArray[np.int64] | None = None) -> NDArray[np.float64]:
        chosen = np.arange(len(self._in_use)) if chosen is None else chosen
        numbers, in_use = np.zeros((len(chosen), count)), self._in_use[chosen]
        numbers[in_use] = self._draws.uniform(count, chosen[in_use])
        return numbers

    def below(self, limits: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._draws.below(np.where(self._in_use[:, None], limits, 1))  # A limit of 1 draws nothing.

    def orders(self, count: int, chosen: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        chosen = np.arange(len(self._in_use)) if chosen is None else chosen
        orders, in_use = np.tile(np.arange(count), (len(chosen), 1)), self._in_use[chosen]
        orders[in_use] = self._draws.orders(count, chosen[in_use])
        return orders


def seeded_draws(key: int, slots: NDArray[np.int64]) -> Draws:
    """The streams of `np.random.default_rng([key, slot])`, for a key of 64 bits."""
    if kernels.compiled is None:
        return Draws([np.random.default_rng([key, slot]) for slot in slots.tolist()])
    numbers = slots.astype(np.uint64)
    streams = np.empty((len(slots), 6), np.uint64)
    kernels.compiled.seed_streams(streams, numbers, key)
    return _CompiledDraws(key, numbers, streams)
