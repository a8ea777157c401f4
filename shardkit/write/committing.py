"""From finished shards to a dataset: the index, then the manifest."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardkit.errors import StorageError, UsageError
from shardkit.formats.index import Index
from shardkit.formats.index_writing import join_indexes
from shardkit.formats.manifest import WORK_FOLDER, IndexInfo, Manifest
from shardkit.read.stored import StoredDataset
from shardkit.storage.store import Store
from shardkit.write.plan import DatasetPlan, Plan
from shardkit.write.recipe import Recipe
from shardkit.write.shard_task import finished_shards, open_piece


def write_index(store: Store, plan: Plan, dataset: DatasetPlan, earlier: Manifest | None) -> Manifest:
    """Publish the index of the planned shards, after those of `earlier`. Returns the manifest that commits it."""
    shards, skipped = list(earlier.shards if earlier else ()), []
    pieces = [partial(Index.open, store, earlier.index.name)] if earlier else []
    names = plan.shard_names(dataset)
    for name, finished in zip(names, finished_shards(store, names), strict=True):
        if finished is None:
            raise StorageError(f"{store.locate(name)}: the shard was written but is gone. Run the same command again.")
        shards.append(finished[0])
        skipped += finished[1]
        pieces.append(partial(open_piece, store, name))
    with store.publish(plan.index_name) as file, store.child(WORK_FOLDER).spool() as spool:
        size, checksum = join_indexes(file, pieces, spool)
    index = Index.open(store, plan.index_name)
    manifest = Manifest(
        container=plan.options["format"],
        fields=tuple(map(index.settle, Recipe.from_json(dataset.recipe).fields)),
        shards=tuple(shards),
        index=IndexInfo(plan.index_name, size, checksum),
        classes=None if plan.classes is None else tuple(plan.classes),
        recipe=dataset.recipe,
        skipped=sorted(skipped, key=lambda entry: entry["row"]),
        writes=[*(earlier.writes if earlier else ()), plan.entry(dataset)],
    )
    stored = StoredDataset(store, manifest)
    if earlier and earlier.skipped:
        added = set(stored.select(slice(earlier.samples, None)).names)  # A file that was mended is skipped no more.
        still = [entry for entry in earlier.skipped if entry["name"] not in added]
        manifest = replace(manifest, skipped=still + manifest.skipped)
    return replace(manifest, statistics=_statistics(stored))


def _statistics(dataset: StoredDataset) -> dict[str, Any]:
    statistics = {}
    for name in (name for name, field in dataset.fields.items() if field.role == "image"):
        with suppress(UsageError):  # There are no images, or they differ in channels.
            mean, std = dataset.stats(name)
            if np.isfinite([mean, std]).all():  # JSON has no NaN.
                statistics[name] = {"mean": mean.tolist(), "std": std.tolist()}
    return statistics
