"""Writing again the lost shards of a finished dataset."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shardkit.errors import DataError
from shardkit.formats.index import NAME
from shardkit.formats.manifest import ShardInfo
from shardkit.read.stored import StoredDataset
from shardkit.sources.protocol import Sample, Source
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
        self._store, splits = request.output.folder(split), request.listing.splits
        # Once the source has grown, --split draws differently, and a sample may be listed under any split.
        is_drawn = request.options.source.split or request.options.source.split_by
        names = sorted((name for name in splits if is_drawn or name == split), key=lambda name: name != split)
        self._splits = [splits[name] for name in names]

    def find(self, shard: ShardInfo, rows: Int64s, names: list[str]) -> Source:
        if not self._splits:
            raise self._lacking(shard, "its split")
        places = [
            self._by_row(row, name) or self._by_name.get(name) for row, name in zip(rows.tolist(), names, strict=True)
        ]
        if None in places:
            raise self._lacking(shard, f"its sample {names[places.index(None)]}")
        return _Gathered([split.source for split in self._splits], np.array(places, np.int64).reshape(-1, 2))

    def _by_row(self, row: int, name: str) -> tuple[int, int] | None:
        for which, split in enumerate(self._splits):
            number = int(split.rows.searchsorted(row))
            if number < len(split.rows) and split.rows[number] == row and split.source.name(number) == name:
                return which, number
        return None

    @cached_property
    def _by_name(self) -> dict[str, tuple[int, int]]:
        sources = reversed(list(enumerate(split.source for split in self._splits)))
        return {source.name(number): (which, number) for which, source in sources for number in range(len(source))}

    def _lacking(self, shard: ShardInfo, what: str) -> DataError:
        return DataError(
            f"{self._store.locate(shard.name)}: the shard is lost, and the source lacks {what}. "
            "Run the command that wrote it, or convert again with --overwrite."
        )


class _Gathered(Source):
    """Samples from several sources. Each row of `places` is a source and a sample's number in it."""

    def __init__(self, sources: Sequence[Source], places: Int64s) -> None:
        self._sources, self._places = list[Source](), places.copy()
        for which in np.unique(places[:, 0]):
            own = np.flatnonzero(places[:, 0] == which)
            self._places[own, 0], self._places[own, 1] = len(self._sources), np.arange(len(own))
            self._sources.append(sources[which].take(places[own, 1]))

    def __len__(self) -> int:
        return len(self._places)

    def name(self, number: int) -> str:
        which, own = self._places[number].tolist()
        return self._sources[which].name(own)

    def origin(self, number: int) -> str:
        which, own = self._places[number].tolist()
        return self._sources[which].origin(own)

    def load(self, number: int) -> Sample:
        which, own = self._places[number].tolist()
        return self._sources[which].load(own)

    def take(self, numbers: Int64s) -> Source:
        return _Gathered(self._sources, self._places[numbers])

    def close(self) -> None:
        for source in self._sources:
            source.close()
