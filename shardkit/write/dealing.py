"""Which samples go to which shard. Pure functions of the plan, so that no worker count changes a byte."""

import math

import numpy as np

from shardkit.read.permutation import derive_key, permute
from shardkit.storage.store import Int64s
from shardkit.write.options import MAX_SHARDS, JobOptions

DEFAULT_SHARD_SIZE = 256_000_000
_MOST_SAMPLES_BY_DEFAULT = 250_000  # A writer holds its shard's index, which for tiny samples outweighs the data.
_DEALING, _DRAWING = 101, 102  # Keep these permutations apart from each other and from an epoch's.


def count_shards(samples: int, sample_size: float, options: JobOptions) -> int:
    if options.shards:
        return options.shards
    count = math.ceil(samples * sample_size / (options.shard_size or DEFAULT_SHARD_SIZE))
    if options.shard_size is None:
        count = max(count, math.ceil(samples / _MOST_SAMPLES_BY_DEFAULT))
    return max(1, min(count, samples, MAX_SHARDS))


def deal(count: int, shards: int, seed: int | None, chunks: Int64s | None) -> list[Int64s]:
    """Each shard's samples, in the order they are stored. A `seed` of None means no shuffle."""
    order = np.arange(count)
    if seed is not None:
        key = derive_key(seed, _DEALING, 0, 0)
        if chunks is not None:
            distinct, chunk_of_sample = np.unique(chunks, return_inverse=True)
            ranks = permute(np.arange(len(distinct)), len(distinct), key)
            return np.array_split(np.argsort(ranks[chunk_of_sample], kind="stable"), shards)
        order = permute(order, count, key)
    return [order[shard::shards] for shard in range(shards)]


def draw(count: int, most: int, seed: int) -> Int64s:
    """A seeded choice of up to `most` samples, in source order."""
    return np.sort(permute(np.arange(min(count, most)), count, derive_key(seed, _DRAWING, 0, 0)))
