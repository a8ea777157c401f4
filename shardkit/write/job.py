"""Carries out a plan: writes the shards that are still missing, then commits the indexes and manifests."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardkit.errors import DataError, ShardkitError, StorageError, UsageError
from shardkit.formats.index.build import join_indexes
from shardkit.formats.index.index import Index
from shardkit.formats.manifest import WORK_FOLDER, IndexInfo, Manifest
from shardkit.parallel.backends import in_threads
from shardkit.read.stored import StoredDataset
from shardkit.storage.store import Store
from shardkit.text import format_size
from shardkit.write.blocks import samples_per_block
from shardkit.write.plan import DatasetPlan, Plan, deal
from shardkit.write.planner import nothing_to_write
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.request import Request
from shardkit.write.shard import Omissions, ShardTask, finished_shards, open_piece

_MOST_VALUES_IN_THREADS = 200_000  # Framing them holds the interpreter's lock for about as long as a process starts.
_SECONDS_BETWEEN_CHECKS = 30.0


class Job:
    """What is left to do of a plan."""

    def __init__(self, request: Request, plan: Plan) -> None:
        self._request, self._plan, self._out = request, plan, request.out
        self._uncommitted = [
            dataset for dataset in plan.datasets if not plan.is_committed_in(self._out.datasets.get(dataset.split))
        ]
        self._left = {dataset.split: self._unwritten(dataset) for dataset in self._uncommitted}
        self.samples_left = sum(
            len(range(shard, dataset.samples, dataset.shards))
            for dataset in self._uncommitted
            for shard in self._left[dataset.split]
        )

    def check_space(self) -> None:
        """Refuse to start if the shards cannot fit on the disk, and warn if they may not."""
        free, expected, least = self._out.store.free_space(), 0.0, 0.0
        for dataset in self._uncommitted:
            share = len(self._left[dataset.split]) / max(dataset.shards, 1)
            expected, least = expected + share * dataset.size, least + share * dataset.least_size
        if free is None or expected <= free:
            return
        message = (
            f"{self._out.store.locate()}: the shards need about {format_size(expected)}, and only "
            f"{format_size(free)} of disk space is free. Free some space, choose another OUT, or store images smaller "
            "(--resize, --dtype uint8, --encode jpeg)."
        )
        if least > free and not self._request.options.job.dry_run:
            raise StorageError(message)
        self._request.notices.add(message)

    def run(self) -> None:
        """Save the plan, write the missing shards, commit, and delete what the plan replaced."""
        if self._suits_threads():
            self._request.executor = in_threads(self._request.executor)
        request, plan, out = self._request, self._plan, self._out
        total, count = sum(dataset.samples for dataset in plan.datasets), sum(map(len, self._left.values()))
        if out.plan is not None:
            shards = sum(dataset.shards for dataset in plan.datasets)
            request.notices.add(f"Resuming: {shards - count:,} of {shards:,} shards are already written.")
        else:
            out.begin(plan, request.notices)
        try:
            with closing(request.executor), request.progress("Converting", total, kept=total - self.samples_left):
                changed = self._write_shards()
        except BaseException as error:
            with suppress(ShardkitError):
                self._tidy_after_failure()
            # A file that is being rewritten often fails to decode. When the storage fails, files only seem gone.
            if not isinstance(error, DataError) or not (changed := request.listing.digest.changed_file()):
                raise
        if changed:
            out.close_plan()
            raise DataError(
                f"{changed}: the source changed while it was being converted, so nothing was published. "
                "Once it is at rest, run the same command again."
            )
        self._commit()
        out.close_plan()

    def _write_shards(self) -> str | None:
        """Write the missing shards, unless a file of the source changes. Returns that file."""
        digest, due = self._request.listing.digest, time.monotonic() + _SECONDS_BETWEEN_CHECKS
        for _ in self._request.run(self._tasks()):
            if (started := time.monotonic()) >= due:
                if changed := digest.changed_file():
                    return changed
                due = started + max(_SECONDS_BETWEEN_CHECKS, 50 * (time.monotonic() - started))  # 2% of the time.
        return digest.changed_file() if self._uncommitted else None

    def _unwritten(self, dataset: DatasetPlan) -> list[int]:
        """The numbers of the shards to write. One with skipped samples is written again unless skipping is allowed."""
        store, names = self._out.folder(dataset.split), self._plan.shard_names(dataset)
        if self._out.plan is None:
            return list(range(len(names)))
        may_skip = self._request.options.job.on_error == "skip"
        found = finished_shards(store, names)
        return [at for at, shard in enumerate(found) if shard is None or (shard.omissions.skipped and not may_skip)]

    def _suits_threads(self) -> bool:
        """Whether all samples move in blocks, and are so few that processes would not repay the time to start them."""
        request, values = self._request, 0
        for dataset in (dataset for dataset in self._uncommitted if self._left[dataset.split]):
            split, recipe = request.listing.splits[dataset.split], Recipe.from_json(dataset.recipe)
            if not samples_per_block(recipe, split, request.settings):
                return False
            if not all(column.suits_threads for column in split.columns()):
                return False
            values += dataset.samples * len(recipe.fields)
        return values <= _MOST_VALUES_IN_THREADS and request.options.job.backend is None

    def _tasks(self) -> Iterator[ShardTask]:
        options, settings = self._request.options, self._request.settings
        seed = options.source.seed if options.job.shuffle else None
        for dataset in (dataset for dataset in self._uncommitted if self._left[dataset.split]):
            split = self._request.listing.splits[dataset.split]
            if dataset.numbers is not None:
                split = split.take(np.array(dataset.numbers, np.int64))
            source_rows = split.rows
            if dataset.rows is not None:
                split = replace(split, rows=np.array(dataset.rows, np.int64))
            store, recipe = self._out.folder(dataset.split), Recipe.from_json(dataset.recipe)
            names, dealt = self._plan.shard_names(dataset), deal(dataset.samples, dataset.shards, seed, split.chunks)
            for shard in self._left[dataset.split]:
                samples, rows = split.take(dealt[shard]), source_rows[dealt[shard]]
                yield ShardTask(samples, settings, store, names[shard], options.job.format, recipe, source_rows=rows)

    def _commit(self) -> None:
        """Publish every index, and then the manifests of all splits in one step."""
        plan, out = self._plan, self._out
        manifests = {}
        for dataset in self._uncommitted:
            earlier = out.datasets.get(dataset.split) if plan.append else None
            listed = self._request.listing.splits.get(dataset.split)  # A split may only learn of a new class.
            starts = listed.file_starts if listed else ()
            manifests[dataset.split] = write_index(out.folder(dataset.split), plan, dataset, earlier, starts)
            if earlier:
                self._note_lacking_fields(earlier, manifests[dataset.split])
        if len(manifests) == len(plan.datasets) and not any(manifest.samples for manifest in manifests.values()):
            out.close_plan()
            if not any(manifest.skipped for manifest in manifests.values()):
                raise nothing_to_write(None)
            raise DataError(f"{out.store.locate()}: every sample was skipped. Run without --on-error skip to see why.")
        out.commit(plan, manifests)

    def _note_lacking_fields(self, earlier: Manifest, grown: Manifest) -> None:
        pairs = zip(earlier.fields, grown.fields, strict=True)
        if lacking := [now.name for before, now in pairs if now.optional and not before.optional]:
            self._request.notices.add(f"Some new samples lack fields that all earlier ones have: {', '.join(lacking)}.")

    def _tidy_after_failure(self) -> None:
        """Delete partial files and, if no shard is finished, the plan, so that the next run needs no --overwrite."""
        out = self._out
        out.delete_partial_files()
        nothing_to_keep = len(self._uncommitted) == len(self._plan.datasets) and not any(
            any(finished_shards(out.folder(dataset.split), self._plan.shard_names(dataset)))
            for dataset in self._uncommitted
        )
        if nothing_to_keep:
            out.close_plan()


def write_index(
    store: Store, plan: Plan, dataset: DatasetPlan, earlier: Manifest | None, file_starts: Iterable[int] = ()
) -> Manifest:
    """Publish the index of the planned shards, after those of `earlier`. Returns the manifest that commits it."""
    shards = list(earlier.shards if earlier else ())
    omissions = Omissions(truncated=list(earlier.truncated if earlier else ()))
    pieces = [partial(Index.open, store, earlier.index.name)] if earlier else []
    names = plan.shard_names(dataset)
    for name, finished in zip(names, finished_shards(store, names), strict=True):
        if finished is None:
            raise StorageError(f"{store.locate(name)}: the shard was written but is gone. Run the same command again.")
        shards.append(finished.info)
        omissions.extend(finished.omissions)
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
        skipped=sorted(omissions.skipped, key=lambda entry: entry["row"]),
        writes=[*(earlier.writes if earlier else ()), plan.entry(dataset, omissions.left_out)],
        truncated=sorted(omissions.truncated, key=lambda entry: entry["row"]),
        file_starts=sorted({*file_starts, *(earlier.file_starts if earlier else ())}),
    )
    stored = StoredDataset(store, manifest)
    if earlier and earlier.skipped:
        added = set(stored.select(slice(earlier.samples, None)).names)  # A file that was mended is skipped no more.
        still = [entry for entry in earlier.skipped if entry["name"] not in added]
        manifest = replace(manifest, skipped=still + manifest.skipped)
    return replace(manifest, statistics=_statistics(stored))


def _statistics(dataset: StoredDataset) -> dict[str, Any]:
    statistics = {}
    for name in (name for name, field in dataset.fields.items() if field.is_image):
        with suppress(UsageError):  # There are no images, or they differ in channels.
            mean, std = dataset.stats(name)
            if np.isfinite([mean, std]).all():  # JSON has no NaN.
                statistics[name] = {"mean": mean.tolist(), "std": std.tolist()}
    return statistics
