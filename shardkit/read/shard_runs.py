"""For readers that stream whole shards: which records of which shards make up a run of storage order."""

from typing import NamedTuple

from shardkit.errors import DamagedError
from shardkit.read.stored import StoredDataset

_SHUFFLE_BYTES = 512_000_000
_MOST_SHUFFLED = 100_000  # Small samples cost more in bookkeeping than in bytes.


class ShardRun(NamedTuple):
    shard: int
    skipped: int
    """How many of the shard's records come before the run."""
    records: range


def shard_runs(dataset: StoredDataset, records: range) -> list[ShardRun]:
    runs, first = [], 0
    for number, shard in enumerate(dataset.manifest.shards):
        if inside := range(max(first, records.start), min(first + shard.samples, records.stop)):
            runs.append(ShardRun(number, inside.start - first, inside))
        first += shard.samples
    return runs


def check_shard_size(dataset: StoredDataset, number: int) -> None:
    shard = dataset.manifest.shards[number]
    if (size := dataset.shard_store.size(shard.name)) != shard.size:
        fault = "is missing" if size is None else f"has {size:,} bytes, but was written with {shard.size:,}"
        raise DamagedError(
            f"{dataset.shard_path(number)}: the shard {fault}. Restore it from a copy, or run the conversion again."
        )


def shuffle_buffer_size(dataset: StoredDataset) -> int:
    """How many stored samples a streaming reader mixes at a time."""
    return min(max(2, _SHUFFLE_BYTES // dataset._sample_bytes), _MOST_SHUFFLED)
