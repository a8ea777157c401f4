"""`shardkit.convert`: decides, from what OUT holds, whether to write, resume, append, repair or do nothing."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from shardkit.errors import DataError, ShardkitError
from shardkit.options import describe_changes
from shardkit.read.stored import StoredDataset
from shardkit.sources.archives.store import keeping_archives
from shardkit.sources.files import without_hub_hashes
from shardkit.sources.python import is_stream
from shardkit.sources.shards.values import INFLATED
from shardkit.write.append.planning import plan_append, refuse_missing_share
from shardkit.write.append.repair import repair_tasks
from shardkit.write.job import Job
from shardkit.write.plan import Plan, generation_of
from shardkit.write.planner import plan_conversion
from shardkit.write.report import DatasetResult, Result, Status, result_of
from shardkit.write.request import Request
from shardkit.write.stream.writer import write_all


def convert(source: Any, out: str | os.PathLike[str], **options: Any) -> Result:
    """Convert `source` into a dataset at `out`, or into one per split under it.

    `source` is a path, a list of paths, a `{name: path}` dict, any sequence or map-style dataset, or any other
    iterable of samples, which is written as a `Writer` would. The options are
    the flags of `shardkit convert` with underscores (`resize=256, on_error="skip"`), and two more:
    `transform`, a function applied to each sample's dict before the image options, which may return None to leave
    the sample out; and `resume=True`, which vouches that a Python source or transform is what it was in the
    interrupted run.
    """
    try:
        if is_stream(source):
            return write_all(source, out, options)
        return _convert(source, out, options)
    except MemoryError as error:
        raise DataError(
            f"{os.fspath(out)}: there is not enough memory for this conversion. Check the sizes that the source "
            "declares, or convert it in parts."
        ) from error


def _convert(source: Any, out: str | os.PathLike[str], options: Mapping[str, Any]) -> Result:
    with keeping_archives(), ExitStack() as stack:
        request = Request.build(source, out, options)
        stack.callback(INFLATED.close)
        request.take_over(stack)
        stack.enter_context(closing(request.start_executor()))
        plan, repaired = _decide(request)
        if plan is None:
            return _result_without_plan(request, repaired)
        job = Job(request, plan)
        job.check_space()
        if request.options.job.dry_run:
            datasets = [DatasetResult.planned(request.out, dataset, plan.classes) for dataset in plan.datasets]
            return result_of("planned", datasets, job.samples_left, request.notices)
        job.run()
        return result_of(
            "appended" if plan.append else "written", _finished(request), job.samples_left, request.notices
        )


def _decide(request: Request) -> tuple[Plan | None, list[int]]:
    """The plan to carry out, if any. Lost shards are repaired on the way, and each one's count of samples is given."""
    out = request.out
    if out.plan and _may_resume(request, out.plan):
        return out.plan, _repair(request) if out.plan.append else []
    out.refuse_other_data(request.listing.splits)
    if request.options.job.overwrite or not out.datasets:
        request.note_leaving_splits()
        return plan_conversion(request), []
    if not request.appending:
        _refuse_changes(request)
    repaired = _repair(request)
    return plan_append(request) if request.appending else _plan_lost_splits(request), repaired


def _may_resume(request: Request, plan: Plan) -> bool:
    """Whether the unfinished plan in OUT is this request's. If not, it is closed, or else the request is refused."""
    out, job = request.out, request.options.job
    if out.is_about_to_replace and not job.overwrite:
        if not request.appending:
            raise DataError(
                f"{out.store.locate()}: an unfinished --overwrite is here, beside the dataset it would replace. "
                "Add --overwrite to replace that dataset, or --append to keep it and add to it."
            )
        request.notices.add(f"{out.store.locate()}: the unfinished --overwrite is dropped, and the dataset is kept.")
    if not (changes := _changes_since_plan(plan, request)):
        return True
    if not (out.is_committed(plan) or job.overwrite or request.appending):
        raise DataError(
            f"{out.store.locate()}: an unfinished conversion is here, and {'; '.join(changes)}. "
            "Run it as it was to resume it, or add --overwrite to start again."
        )
    if not job.dry_run:
        out.close_plan()
    return False


def _refuse_changes(request: Request) -> None:
    """Refuse a request that is not the same as one of those that wrote the finished dataset."""
    writes = [write for manifest in request.out.datasets.values() for write in manifest.writes]
    changes = [_changes_since(write["source"], write["options"], request) for write in writes]
    if not all(changes):
        return
    reasons = changes[-1] if changes else ["it has no record of how it was made"]
    new, gone = _changed_names(request)
    for names, state in ((new, "new"), (gone, "gone")):
        if names:
            others = f"and {len(names) - 1:,} more are" if len(names) > 1 else "is"
            reasons.append(f"{min(names)} {others} {state}")
    raise DataError(
        f"{request.out.store.locate()}: a finished dataset is here, and {'; '.join(reasons)}. "
        f"Add --overwrite to replace it{', or --append to add the new samples' if new else ''}."
    )


def _changes_since(source: Mapping[str, Any], options: Mapping[str, Any], request: Request) -> list[str]:
    """How the request differs from the `source` and `options` that an earlier write recorded, in words."""
    now = request.inputs()
    changes = describe_changes(options, now["options"])
    before, after = source["samples"], now["source"]["samples"]
    fingerprint = request.listing.fingerprint
    released = {**now["source"], "fingerprint": fingerprint and without_hub_hashes(fingerprint)}
    if before != after:
        changes.append(f"the source had {_counts(before)} and now has {_counts(after)}")
    elif source not in (now["source"], released) and not changes:
        latest = f" (the last to change was {path})" if (path := request.listing.changed_last) else ""
        changes.append(f"the source's files differ in name, size or modification time{latest}")
    if not changes and not request.has_fingerprint and not request.options.job.resume:
        changes.append("a Python source or transform may have changed unseen (if it has not, pass resume=True)")
    return changes


def _changes_since_plan(plan: Plan, request: Request) -> list[str]:
    changes = _changes_since(plan.source, plan.options, request)
    if plan.append != request.appending:
        changes.append(f"--append was {'on' if plan.append else 'off'}")
    if plan.append:  # Its plan holds only what these datasets lacked.
        lost = sorted(plan.replaced.keys() - request.out.datasets.keys())
        changes += [f"the dataset in {request.out.folder(split).locate()} is gone" for split in lost]
    return changes + request.changed_codecs(plan.codecs)


def _changed_names(request: Request) -> tuple[set[str], set[str]]:
    """The names that only the source has, and those that only the dataset has."""
    stored: set[str] = set()
    try:
        for split, manifest in request.out.datasets.items():
            stored.update(StoredDataset(request.out.folder(split), manifest).names)
            stored.update(entry["name"] for entry in manifest.skipped)
    except ShardkitError:  # A lost index only makes the message less exact.
        return set(), set()
    listed = {split.name(number) for split in request.listing.splits.values() for number in range(len(split))}
    return listed - stored, stored - listed


def _counts(samples: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {split}".rstrip() for split, count in samples.items()) + " samples"


def _repair(request: Request) -> list[int]:
    """Write lost shards again, and return the number of samples in each."""
    tasks, failure = repair_tasks(request)
    for task in tasks:
        request.notices.add(f"{task.store.locate(task.name)}: the shard is missing or cut, and needs writing again.")
    counts = [len(task.samples) for task in tasks]
    if tasks and not request.options.job.dry_run:
        try:
            with request.progress("Repairing", sum(counts)):
                list(request.run(tasks))
        finally:
            request.out.delete_partial_files()
    if failure:
        raise failure
    return counts


def _plan_lost_splits(request: Request) -> Plan | None:
    """Plan to write again the splits whose whole folder was deleted. None if there are none."""
    out = request.out
    if not (lost := [split for split in request.listing.splits if split not in out.datasets]):
        return None
    if any(len(manifest.writes) > 1 for manifest in out.datasets.values()):
        refuse_missing_share(request, out.datasets)
        raise DataError(f"{out.folder(lost[0]).locate()}: the split is missing. Add --append to write it again.")
    plan = plan_conversion(request)
    generation = max(map(generation_of, out.datasets.values()))
    datasets = [dataset for dataset in plan.datasets if dataset.split in lost]
    return replace(plan, generation=generation, datasets=datasets, replaced={})


def _result_without_plan(request: Request, repaired: list[int]) -> Result:
    status: Status = "planned" if request.options.job.dry_run else "repaired"
    if not repaired:
        state = "the source has no new sample" if request.appending else "the dataset is already complete"
        request.notices.add(f"{request.out.store.locate()}: {state}, so there is nothing to do.")
        status = "unchanged"
    return result_of(status, _finished(request), sum(repaired), request.notices)


def _finished(request: Request) -> list[DatasetResult]:
    out = request.out
    splits = [split for split in dict.fromkeys([*request.listing.splits, *out.datasets]) if split in out.datasets]
    return [DatasetResult.finished(out, split, out.datasets[split]) for split in splits]
