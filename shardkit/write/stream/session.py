"""One stream's way into OUT, from taking the lock to the commit."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from shardkit.errors import DataError, ShardkitError, UsageError, storage_errors
from shardkit.formats.manifest import WORK_FOLDER, Manifest
from shardkit.parallel.backends import count_cores
from shardkit.parallel.executor import InlineExecutor
from shardkit.read.stored import StoredDataset
from shardkit.text import counted
from shardkit.write.append.planning import first_free_row
from shardkit.write.destination import Destination
from shardkit.write.job import write_index
from shardkit.write.plan import DatasetPlan, Plan
from shardkit.write.planner import measure_recipe, new_plan, nothing_to_write
from shardkit.write.report import DatasetResult, Result, Status, result_of
from shardkit.write.request import Request
from shardkit.write.shard import Omissions
from shardkit.write.stream.classes import Classes
from shardkit.write.stream.encoding import MOST_OPEN_SHARDS, Encoder, Shards
from shardkit.write.stream.inspection import Inspector
from shardkit.write.stream.items import Item, Spool, samples_of

_NAMES_AT_ONCE = 1 << 14


class Session:
    """Takes items from one thread at a time. `admit` may refuse one and go on; after any other error, `close` it."""

    def __init__(self, request: Request, classes: Sequence[str] | None, varying: Collection[str] | None) -> None:
        self.omissions = Omissions()
        self._request, self._out = request, request.out
        self._spool: Spool | None = None
        self._encoder: Encoder | None = None
        self._accepted = 0
        request.executor = InlineExecutor(count_cores(request.options.job.workers))
        with ExitStack() as stack:
            request.take_over(stack)
            self._make_way()
            stack.callback(self._clear_up)
            self._earlier = self._out.datasets[""] if request.appending else None
            self.first_row = first_free_row(StoredDataset(self._out.store, self._earlier)) if self._earlier else 0
            self._classes, self._inspector = Classes(request, classes, varying or ()), Inspector(request, varying)
            self.stack = stack.pop_all()

    def room(self) -> dict[str, Any]:
        return self._encoder.room() if self._encoder else {}

    def admit(self, item: Item) -> bool:
        """Check a sample, and tell whether it is to be `put`."""
        self._classes.number(item)
        if self._spool is None and self._encoder is None and self._must_see_all():
            self._spool = Spool(self.stack.enter_context(self._out.store.child(WORK_FOLDER).spool()))
            for held in self._inspector.give_back() if self._inspects_last else ():
                self._pass_on(held)
        if self._inspects_last:
            return True
        skip = self._inspector.check(item) if self._inspector.recipe else self._inspector.probe(item)
        if skip:
            self.omissions.add(item.row, item.name, skip)
        return not skip

    def put(self, item: Item) -> None:
        self._accepted += 1
        if self._inspector.recipe or self._inspects_last:
            self._pass_on(item)
        elif self._inspector.has_enough:
            self._release()

    def commit(self, has_names: bool) -> Result:
        request, out, earlier = self._request, self._out, self._earlier
        if self._inspector.has_any:
            self._release()
        if self._spool is not None:
            self._replay(self._spool)
        if self._encoder is None:
            if earlier and not self.omissions.skipped:
                request.notices.add(f"{out.store.locate()}: no sample was added, so there is nothing to do.")
                return self._result("unchanged", 0)
            if not (earlier or request.like):
                raise self._nothing_to_write()
            self._inspector.settle()
        encoder = self._encoder or self._start()
        encoder.finish()
        plan = self._finished_plan(encoder.shards.count)
        manifest = write_index(out.store, plan, plan.datasets[0], earlier)
        if not (manifest.samples or request.like):
            raise self._nothing_to_write()
        self._note_surprises(manifest, has_names)
        out.commit(plan, {"": manifest})
        out.close_plan()
        return self._result(
            "appended" if earlier else "written", manifest.samples - (earlier.samples if earlier else 0)
        )

    @property
    def _inspects_last(self) -> bool:
        """Whether samples are looked at only in the end, since a transform may go by ids that are not known yet."""
        return self._spool is not None and self._request.settings.transform is not None

    def _make_way(self) -> None:
        """Refuse an OUT that the options do not allow to change, and drop an unfinished write that they do."""
        request, out = self._request, self._out
        where, may_replace = out.store.locate(), request.options.job.overwrite
        if out.plan and not (may_replace or request.appending or out.is_committed(out.plan)):
            raise DataError(f"{where}: an unfinished conversion is here. Finish it, or pass overwrite=True.")
        if out.datasets and not (may_replace or request.appending):
            raise DataError(
                f"{where}: a finished dataset is here, and whether it holds this stream's samples cannot be told. "
                "Pass overwrite=True to replace it, or append=True to add to it."
            )
        if request.appending and "" not in out.datasets:
            raise UsageError(f"{where}: this holds one dataset per split. Give one split's folder as OUT.")
        out.close_plan()
        out.refuse_other_data([""])
        if may_replace:
            request.note_leaving_splits()

    def _must_see_all(self) -> bool:
        """Whether nothing can be encoded before the stream has ended. If so, a notice says why."""
        request, options = self._request, self._request.options
        if self._classes.ids and not self._classes.are_settled:
            why = "class ids follow the order of all the names. To write at once, pass classes="
        elif options.pixels.normalize == "auto" and not (request.appending or request.like):
            why = 'normalize="auto" draws from all of them. To write at once, give the constants'
        elif (options.job.shards or 0) > MOST_OPEN_SHARDS:
            why = f"at most {MOST_OPEN_SHARDS} shards are filled together. To write at once, pass shard_size="
        else:
            return False
        request.notices.add(f"The samples wait in a temporary file until the last has come, because {why}.")
        return True

    def _release(self) -> None:
        for item, skip in self._inspector.settle():
            if skip:
                self.omissions.add(item.row, item.name, skip)
            else:
                self._pass_on(item)

    def _pass_on(self, item: Item) -> None:
        if self._spool is None:
            (self._encoder or self._start()).put(item)
            return
        with storage_errors(self._out.store.locate(), "write a temporary file for"):
            self._spool.append(item)

    def _replay(self, spool: Spool) -> None:
        """Settle what had to wait for the end of the stream, and then encode all of it."""
        if not self._classes.are_settled and (ids := self._classes.sort()):
            spool.finish = lambda item: _relabelled(item, ids)
        inspector, skips = self._inspector, Omissions()
        for item in spool if inspector.recipe is None else ():
            if skip := inspector.probe(item):
                skips.add(item.row, item.name, skip)
            if inspector.has_enough:
                break
        if inspector.has_any:
            inspector.settle()
        if inspector.recipe is None:
            self.omissions.extend(skips)
            return
        inspector.recipe = measure_recipe(self._request, samples_of(spool, spool.numbers), inspector.recipe)
        encoder = self._start(len(spool))
        for item in spool:
            encoder.put(item)

    def _start(self, total: int | None = None) -> Encoder:
        """Save a plan, by which the next run knows this one's files, and start encoding."""
        request, out, recipe = self._request, self._out, self._inspector.recipe
        assert recipe is not None
        plan = new_plan(request, [DatasetPlan("", 0, 0, recipe.to_json(), 0, 0, {})])
        out.begin(plan, request.notices)
        shards = Shards(request, plan, recipe, total)
        self._encoder = Encoder(request, recipe, self._inspector.check_shapes, shards, self.omissions)
        return self.stack.enter_context(closing(self._encoder))

    def _finished_plan(self, shards: int) -> Plan:
        plan = self._out.plan
        assert plan is not None
        dataset = replace(plan.datasets[0], samples=self._accepted, shards=shards)
        source = {**plan.source, "samples": {"": self._accepted}}
        return replace(plan, datasets=[dataset], source=source, classes=list(self._classes.ids) or None)

    def _nothing_to_write(self) -> ShardkitError:
        if skipped := self.omissions.skipped:
            return nothing_to_write(f"{skipped[0]['name']}: {skipped[0]['reason']}")
        if self.omissions.left_out:
            return nothing_to_write(None)
        return DataError(
            f"{self._out.store.locate()}: no sample was given, so nothing is written. An iterator gives its samples "
            "only once. For an empty dataset with the fields of another, pass like=."
        )

    def _note_surprises(self, manifest: Manifest, has_names: bool) -> None:
        notices = self._request.notices
        before = {field.name for field in self._earlier.fields if field.optional} if self._earlier else set()
        if lacking := [field.name for field in manifest.fields if field.optional and field.name not in before]:
            notices.add(f"Some samples lack fields that others have: {', '.join(lacking)}.")
        if has_names and (repeated := _repeated_names(StoredDataset(self._out.store, manifest))):
            notices.add(
                f"{counted(repeated[1], 'sample')} of the dataset had a name that an earlier one has, such as "
                f"{repeated[0]!r}. All are stored, but a name does not tell them apart."
            )

    def _result(self, status: Status, written: int) -> Result:
        datasets = [DatasetResult.finished(self._out, "", self._out.datasets[""])]
        return result_of(status, datasets, written, self._request.notices)

    def _clear_up(self) -> None:
        """Delete what is not committed. OUT is read afresh, since an interrupt may have come just after a commit."""
        out = self._out
        with suppress(ShardkitError):  # Then the next run does it.
            out.confirm_lock()
            out.finish_commit()
            found = Destination.survey(out.store, self._request.options.job.overwrite)
            out.datasets, out.plan = found.datasets, found.plan
            out.close_plan()


def _relabelled(item: Item, ids: list[int]) -> Item:
    if item.sample.get("label") is not None:
        item.sample["label"] = ids[item.sample["label"]]
    return item


def _repeated_names(dataset: StoredDataset) -> tuple[str, int] | None:
    """A name that several samples have, and how many samples repeat a name. Only hashes of the names are held."""
    hashes = np.empty(len(dataset), np.int64)
    for start in range(0, len(dataset), _NAMES_AT_ONCE):
        run = slice(start, start + _NAMES_AT_ONCE)
        hashes[run] = list(map(hash, dataset.select(run).names))
    ordered = np.sort(hashes)
    if not len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        return None
    return dataset.select([int(np.isin(hashes, repeats).argmax())]).names[0], len(repeats)
