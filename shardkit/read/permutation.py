"""Seeded draws that can be computed for any number, with no state and no dependence on NumPy's generators.

Saved Loader states and the bytes of converted datasets depend on these values: a change needs a new ORDER_VERSION.
"""

import hashlib
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.storage.ranges import Int64s

ORDER_VERSION = 1
_LARGEST_SORTED = 65536  # A Feistel network is visibly biased on few items, where sorting is cheap anyway.
_ROUNDS = 8


def derive_key(*parts: int) -> int:
    """One 64-bit key from any integers."""
    text = ",".join(str(int(part)) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


class Draw(NamedTuple):
    """Fixes what is random in a view: its clips, its patches, and the samples of a mix.

    Outside a Loader it is `Draw()`, that of the first epoch with seed 0.
    """

    seed: int = 0
    epoch: int = 0
    offset: int = 0
    """Keeps apart the draws of datasets that are joined."""
    keeps_samples: bool = False
    """Whether a mix gives the samples of `Draw()`, because they were chosen by their positions."""

    @property
    def key(self) -> int:
        """Independent of the key of the epoch's order."""
        return derive_key(self.seed, self.epoch, 1) + self.offset


def uniform(numbers: Int64s, key: int) -> NDArray[np.float64]:
    """A float in [0, 1) for each of the numbers."""
    return (_hash(numbers.astype(np.uint64), key) >> np.uint64(11)) * 2.0**-53


def below(limits: Int64s, numbers: Int64s, key: int) -> Int64s:
    """An integer in [0, limit) for each of the numbers."""
    return (uniform(numbers, key) * limits).astype(np.int64)


def permute(numbers: Int64s, count: int, key: int) -> Int64s:
    """The elements with these numbers in a pseudo-random permutation of `range(count)`."""
    if count <= _LARGEST_SORTED:
        return _sorted_permutation(count, key)[numbers]
    values = _feistel(numbers.astype(np.uint64), count, key)
    # The network permutes a slightly larger rectangle; following a value's cycle leads back into range.
    while (outside := np.flatnonzero(values >= count)).size:
        values[outside] = _feistel(values[outside], count, key)
    return values.astype(np.int64)


@lru_cache(maxsize=8)
def _sorted_permutation(count: int, key: int) -> Int64s:
    return np.argsort(_hash(np.arange(count, dtype=np.uint64), key))  # The hash is one-to-one, so there are no ties.


def _feistel(values: NDArray[np.uint64], count: int, key: int) -> NDArray[np.uint64]:
    height = math.isqrt(count - 1) + 1
    left_size, right_size = np.uint64(height), np.uint64(-(-count // height))
    left, right = np.divmod(values, right_size)
    for number in range(_ROUNDS):
        step = (_hash(right, derive_key(key, number)) >> np.uint64(32)) * left_size >> np.uint64(32)
        total = left + step
        left, right = right, np.minimum(total, total - left_size)  # Modulo, by way of unsigned wrap-around.
        left_size, right_size = right_size, left_size
    return left * right_size + right


def _hash(values: NDArray[np.uint64], key: int) -> NDArray[np.uint64]:
    """SplitMix64's output at these steps of the stream that `key` seeds."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)
