"""Finds a lost shard's samples in the source, so that it can be written again."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from shardkit.errors import DataError
from shardkit.formats.index.index import NAME
from shardkit.read.stored import StoredDataset
from shardkit.sources.samples import Samples
from shardkit.storage.ranges import Int64s
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.request import Request
from shardkit.write.shard import ShardTask


def repair_tasks(request: Request) -> tuple[list[ShardTask], DataError | None]:
    """A task for each shard that is missing or of the wrong size, and the error if the source cannot give them all.

    The index says which samples a shard held. Each source that was appended can mend its own shards.
    """
    tasks, failure, settings = [], None, request.settings._replace(skip=False)
    for split, manifest in request.out.datasets.items():
        store, start = request.out.folder(split), 0
        index, sizes = StoredDataset(store, manifest).index, store.entries()
        if all(sizes.get(shard.name) == shard.size for shard in manifest.shards):
            continue
        finder, recipe = _Finder(request, split), Recipe.from_json(manifest.recipe)
        for number, shard in enumerate(manifest.shards):
            records, start = np.arange(start, start + shard.samples), start + shard.samples
            if sizes.get(shard.name) != shard.size:
                rows, names = index.numbers("row", records), list(index.values(NAME, records))
                try:
                    samples = finder.find(store.locate(shard.name), rows, names)
                except DataError as error:
                    failure = failure or error
                    continue
                is_appended = number >= manifest.writes[0]["shards"]  # Only an append gives samples other rows.
                samples, seen = replace(samples, rows=rows), samples.rows if is_appended else rows
                tasks.append(
                    ShardTask(samples, settings, store, shard.name, manifest.container, recipe, shard, source_rows=seen)
                )
    return tasks, failure


class _Finder:
    """Finds stored samples in the source: by row and name or, where the source has since grown, by name alone."""

    def __init__(self, request: Request, split: str) -> None:
        splits = request.listing.splits
        self._splits = [splits[split]] if split in splits else []
        if request.draws_splits:  # A grown source is drawn differently, so a sample may be listed under any split.
            self._splits += [samples for name, samples in splits.items() if name != split]

    def find(self, shard: str, rows: Int64s, names: list[str]) -> Samples:
        """The samples of a lost shard, under the rows that they have in the source."""
        if not self._splits:
            raise _not_in_source(shard, "its split")
        numbers = [self._number_of(shard, row, name) for row, name in zip(rows.tolist(), names, strict=True)]
        return self._stacked.take(np.array(numbers, np.int64))

    def _number_of(self, shard: str, row: int, name: str) -> int:
        start = 0
        for split in self._splits:
            number = int(split.rows.searchsorted(row))
            if number < len(split) and split.rows[number] == row and split.name(number) == name:
                return start + number
            start += len(split)
        if name not in self._by_name:
            raise _not_in_source(shard, f"its sample {name}")
        return self._by_name[name]

    @cached_property
    def _stacked(self) -> Samples:
        return replace(Samples.stack(self._splits), rows=np.concatenate([split.rows for split in self._splits]))

    @cached_property
    def _by_name(self) -> dict[str, int]:
        """Of samples that share a name, the last one in the first split that has any."""
        found: dict[str, int] = {}
        start = 0
        for split in self._splits:
            found = {split.name(number): start + number for number in range(len(split))} | found
            start += len(split)
        return found


def _not_in_source(shard: str, what: str) -> DataError:
    return DataError(
        f"{shard}: the shard is lost, and the source lacks {what}. "
        "Run the command that wrote it, or convert again with --overwrite."
    )
