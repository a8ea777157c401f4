"""Carrying out a plan, or what is left of it."""

from collections.abc import Iterator
from contextlib import suppress

from shardkit.errors import DataError, ShardkitError, StorageError
from shardkit.formats.manifest import Manifest, write_manifest
from shardkit.storage.sizes import format_size
from shardkit.write.appending import part_of
from shardkit.write.committing import write_index
from shardkit.write.dealing import deal
from shardkit.write.local_output import free_space
from shardkit.write.plan import DatasetPlan, Plan, save_plan
from shardkit.write.recipe import Recipe
from shardkit.write.request import Request
from shardkit.write.shard_task import ShardTask, finished_shards


class Job:
    def __init__(self, request: Request, plan: Plan) -> None:
        self._request, self._plan, self._output = request, plan, request.output
        self._open = [
            dataset for dataset in plan.datasets if not plan.is_committed_in(self._output.datasets.get(dataset.split))
        ]
        self._left = {dataset.split: self._unwritten(dataset) for dataset in self._open}
        self.samples_left = sum(
            len(range(shard, dataset.samples, dataset.shards))
            for dataset in self._open
            for shard in self._left[dataset.split]
        )

    def check_space(self) -> None:
        free, expected, least = free_space(self._output.store), 0.0, 0.0
        for dataset in self._open:
            share = len(self._left[dataset.split]) / max(dataset.shards, 1)
            expected, least = expected + share * dataset.size, least + share * dataset.least_size
        if free is None or expected <= free:
            return
        message = (
            f"{self._output.store.locate()}: the shards need about {format_size(expected)}, and only "
            f"{format_size(free)} of disk space is free. Free some space, choose another OUT, or store images smaller "
            "(--resize, --dtype uint8, --encode jpeg)."
        )
        if least > free and not self._request.options.job.dry_run:
            raise StorageError(message)
        self._request.notices.add(message)

    def run(self) -> None:
        request, plan, output = self._request, self._plan, self._output
        total, count = sum(dataset.samples for dataset in plan.datasets), sum(map(len, self._left.values()))
        resuming = output.plan is not None
        if resuming:
            shards = sum(dataset.shards for dataset in plan.datasets)
            request.notices.add(f"Resuming: {shards - count:,} of {shards:,} shards are already written.")
        else:
            save_plan(output.store, plan)
            output.plan = plan
        try:
            with request.progress("Converting", total, kept=total - self.samples_left):
                request.pool.run(self._tasks(), count)
        except BaseException:
            request.pool.close()
            with suppress(ShardkitError):
                self._tidy_after_failure()
            raise
        request.pool.close()
        self._commit()
        output.close_plan()

    def _unwritten(self, dataset: DatasetPlan) -> list[int]:
        store, names = self._output.folder(dataset.split), self._plan.shard_names(dataset)
        if self._output.plan is None:
            return list(range(len(names)))
        may_skip = self._request.options.job.on_error == "skip"
        found = finished_shards(store, names)
        return [number for number, shard in enumerate(found) if shard is None or (shard[1] and not may_skip)]

    def _tasks(self) -> Iterator[ShardTask]:
        options = self._request.options
        seed = options.source.seed if options.job.shuffle else None
        for dataset in (dataset for dataset in self._open if self._left[dataset.split]):
            split = self._request.listing.splits[dataset.split]
            if dataset.numbers is not None and dataset.rows is not None:
                split = part_of(split, dataset.numbers, dataset.rows)
            store, recipe = self._output.folder(dataset.split), Recipe.from_json(dataset.recipe)
            names, hands = self._plan.shard_names(dataset), deal(dataset.samples, dataset.shards, seed, split.chunks)
            for shard in self._left[dataset.split]:
                feed = self._request.feed(split.source.take(hands[shard]))
                yield ShardTask(feed, store, names[shard], options.job.format, recipe, split.rows[hands[shard]])

    def _commit(self) -> None:
        """Every index before any manifest, so that the splits change as nearly together as they can."""
        plan, output = self._plan, self._output
        manifests = {}
        for dataset in self._open:
            earlier = output.datasets.get(dataset.split) if plan.append else None
            manifests[dataset.split] = write_index(output.folder(dataset.split), plan, dataset, earlier)
            if earlier:
                self._note_lacking_fields(earlier, manifests[dataset.split])
        if len(manifests) == len(plan.datasets) and not any(manifest.samples for manifest in manifests.values()):
            output.close_plan()
            raise DataError(
                f"{output.store.locate()}: every sample was skipped. Run without --on-error skip to see why."
            )
        output.confirm_lock()
        for split, manifest in manifests.items():
            write_manifest(output.folder(split), manifest)
            output.datasets[split] = manifest

    def _note_lacking_fields(self, earlier: Manifest, grown: Manifest) -> None:
        pairs = zip(earlier.fields, grown.fields, strict=True)
        if lacking := [now.name for before, now in pairs if now.optional and not before.optional]:
            self._request.notices.add(f"Some new samples lack fields that all earlier ones have: {', '.join(lacking)}.")

    def _tidy_after_failure(self) -> None:
        """With no shard to keep, forget the plan too, so that the mended command needs no --overwrite."""
        output = self._output
        output.delete_partial_files()
        nothing_to_keep = len(self._open) == len(self._plan.datasets) and not any(
            any(finished_shards(output.folder(dataset.split), self._plan.shard_names(dataset)))
            for dataset in self._open
        )
        if nothing_to_keep:
            output.close_plan()
