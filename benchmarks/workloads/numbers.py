"""Very many tiny samples. Sample n holds `x`, 16 bytes that follow from n, and the label n % 10."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness.model import require


def values_of(numbers: np.ndarray) -> np.ndarray:
    return np.stack([numbers, ~numbers], axis=1).astype("<i8")


def write_converted(count: int, folder: Path, shards: int | None = None) -> None:
    import shardkit

    numbers = np.arange(count)
    np.savez(source := folder.with_suffix(".npz"), x=values_of(numbers), label=numbers % 10)
    try:
        shardkit.convert(source, folder, format="tfrecord", shards=shards)
    finally:
        source.unlink()


def write_synthetic(count: int, folder: Path) -> None:
    """A whole index, laid out as the converter does it, over shards that are all links to one real shard."""
    from shardkit.formats.index import Index
    from shardkit.formats.index_writing import join_indexes
    from shardkit.formats.manifest import IndexInfo, read_manifest, write_manifest
    from shardkit.storage.store import open_store

    class Repeated(Index):
        """The rows are dealt round-robin, so that neighbours in the order lie far apart in the index."""

        number = 0

        def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
            rows = super().read(name, start, stop)
            return rows * copies + self.number if name == "row" else rows

    def piece(number: int) -> Index:
        index = Repeated.open(store, "one.bin")
        index.number = number
        return index

    copies, store = count // repeated_samples(count), open_store(folder)
    write_converted(repeated_samples(count), folder, shards=1)
    manifest = read_manifest(store)
    (one,) = manifest.shards
    shards = tuple(replace(one, name=f"copy-{number:05}.tfrecord") for number in range(copies))
    for shard in shards:
        (folder / shard.name).hardlink_to(folder / one.name)
    (folder / manifest.index.name).rename(folder / "one.bin")
    with store.publish(manifest.index.name) as file, store.spool() as spool:
        index = IndexInfo(manifest.index.name, *join_indexes(file, [partial(piece, n) for n in range(copies)], spool))
    write_manifest(store, replace(manifest, shards=shards, index=index))
    for name in ("one.bin", one.name):
        store.delete(name)


def repeated_samples(count: int) -> int:
    """The samples of the one shard behind a synthetic index."""
    return min(250_000, count // 4)


def check_batch(batch: dict, copies: int) -> None:
    numbers = batch["__index__"].numpy() // copies
    require(np.array_equal(batch["x"], values_of(numbers)), "a sample is wrong")
    require(np.array_equal(batch["label"], numbers % 10), "a label is wrong")
