"""Writing again the lost shards of a finished dataset."""

import numpy as np

from shardkit.errors import DataError
from shardkit.formats.index import NAME
from shardkit.formats.manifest import ShardInfo
from shardkit.read.stored import StoredDataset
from shardkit.sources.protocol import Source
from shardkit.storage.store import Int64s
from shardkit.write.recipe import Recipe
from shardkit.write.request import Request
from shardkit.write.shard_task import ShardTask


def repair_tasks(request: Request) -> list[ShardTask]:
    """A task for each shard that is missing or of the wrong size. The index says which samples it held."""
    tasks = []
    for split, manifest in request.output.datasets.items():
        store, start = request.output.folder(split), 0
        index, sizes = StoredDataset(store, manifest).index, store.entries()
        if all(sizes.get(shard.name) == shard.size for shard in manifest.shards):
            continue
        finder, recipe = _Finder(request, split), Recipe.from_json(manifest.recipe)
        for shard in manifest.shards:
            records, start = np.arange(start, start + shard.samples), start + shard.samples
            if sizes.get(shard.name) != shard.size:
                rows = index.numbers("row", records)
                feed = request.feed(finder.find(shard, rows, list(index.values(NAME, records))), skip=False)
                tasks.append(ShardTask(feed, store, shard.name, manifest.container, recipe, rows, shard))
    return tasks


class _Finder:
    """Finds stored samples in the source by row or, since an append renumbers nothing, by name."""

    def __init__(self, request: Request, split: str) -> None:
        self._store = request.output.folder(split)
        self._split = request.listing.splits.get(split)
        self._by_name: dict[str, int] = {}

    def find(self, shard: ShardInfo, rows: Int64s, names: list[str]) -> Source:
        if self._split is None:
            raise self._lacking(shard, "its split")
        source, numbers = self._split.source, np.searchsorted(self._split.rows, rows)
        for at, (number, name) in enumerate(zip(numbers.tolist(), names, strict=True)):
            if number == len(source) or source.name(number) != name:
                self._by_name = self._by_name or {source.name(number): number for number in range(len(source))}
                if name not in self._by_name:
                    raise self._lacking(shard, f"its sample {name}")
                numbers[at] = self._by_name[name]
        return source.take(numbers)

    def _lacking(self, shard: ShardInfo, what: str) -> DataError:
        return DataError(
            f"{self._store.locate(shard.name)}: the shard is lost, and the source lacks {what}. "
            "Run the command that wrote it, or convert again with --overwrite."
        )
