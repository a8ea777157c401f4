"""Opening datasets, and helpers for readers that stream whole shards."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from shardkit.errors import DamagedError, UsageError
from shardkit.formats.manifest import Manifest, read_manifest
from shardkit.read.dataset import Dataset
from shardkit.read.locator import Locator, ShardSet
from shardkit.read.views.base import Concatenation
from shardkit.read.views.mix import Mix
from shardkit.storage import open_store
from shardkit.storage.store import Store

_SHUFFLE_BYTES = 512_000_000
_MOST_SHUFFLED = 100_000  # Small samples cost more in bookkeeping than in bytes.


def open(path: str | os.PathLike[str]) -> Dataset:
    """Open a dataset. Only its manifest and the end of its index are read."""
    return StoredDataset(open_store(path))


def as_dataset(dataset: Dataset | str | os.PathLike[str]) -> Dataset:
    if isinstance(dataset, Dataset):
        return dataset
    if not isinstance(dataset, str | os.PathLike):
        raise TypeError(f"Give a dataset's path or what shardkit.open() returned, not a {type(dataset).__name__}.")
    return open(dataset)


def concat(datasets: Iterable[Dataset | str | os.PathLike[str]]) -> Dataset:
    """A view of several datasets, one after another. They must agree in fields, classes and normalisation."""
    return Dataset(Concatenation(_locators(datasets, "concat")))


def mix(
    datasets: Iterable[Dataset | str | os.PathLike[str]], weights: ArrayLike, samples: int | None = None
) -> Dataset:
    """A view that draws from several datasets by weight, `samples` an epoch: by default as many as they hold.

    It goes through each without replacement, and on from one epoch to the next. Classes are united by name.
    """
    return Dataset(Mix(_locators(datasets, "mix"), weights, samples))


def _locators(datasets: Iterable[Dataset | str | os.PathLike[str]], caller: str) -> list[Locator]:
    if isinstance(datasets, Dataset | str | os.PathLike) or not (parts := [as_dataset(one) for one in datasets]):
        raise UsageError(f"Give {caller}() a list of one or more datasets.")
    return [part.locator for part in parts]


class StoredDataset(Dataset):
    """A whole dataset in one folder, as opposed to a view. It also gives access to its manifest, index and shards."""

    locator: ShardSet

    def __init__(self, store: Store, manifest: Manifest | None = None) -> None:
        manifest = manifest or read_manifest(store)
        super().__init__(shards := ShardSet(store, manifest))
        self.store, self.manifest, self.path, self.index = store, manifest, shards.path, shards.index
        self.shard_store, self.shard_sizes, self.shard_path = shards.shard_store, shards.shard_sizes, shards.shard_path

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredDataset, (self.store, self.manifest)


class ShardRun(NamedTuple):
    """Consecutive records that lie in one shard."""

    shard: int
    skipped: int
    """How many of the shard's records come before the run."""
    records: range


def shard_runs(dataset: StoredDataset, records: range) -> list[ShardRun]:
    """Cut a range of records where one shard ends and the next begins."""
    runs, first = [], 0
    for number, shard in enumerate(dataset.manifest.shards):
        if inside := range(max(first, records.start), min(first + shard.samples, records.stop)):
            runs.append(ShardRun(number, inside.start - first, inside))
        first += shard.samples
    return runs


def check_shard_size(dataset: StoredDataset, number: int) -> None:
    """Raise DamagedError if a shard is missing, or has another size than the manifest says."""
    shard = dataset.manifest.shards[number]
    if (size := dataset.shard_store.size(shard.name)) != shard.size:
        fault = "is missing" if size is None else f"has {size:,} bytes, but was written with {shard.size:,}"
        raise DamagedError(
            f"{dataset.shard_path(number)}: the shard {fault}. Restore it from a copy, or run the conversion again."
        )


def shuffle_buffer_size(dataset: StoredDataset) -> int:
    """How many stored samples a streaming reader mixes at a time."""
    return min(max(2, _SHUFFLE_BYTES // dataset.locator.sample_bytes), _MOST_SHUFFLED)
