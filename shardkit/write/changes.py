"""Saying how a request differs from the write that OUT holds."""

from collections.abc import Mapping
from typing import Any

from shardkit.errors import DataError, ShardkitError
from shardkit.read.stored import StoredDataset
from shardkit.write.options import describe_changes
from shardkit.write.plan import Plan
from shardkit.write.recipe import codec_versions
from shardkit.write.request import Request


def changes_since(earlier: Mapping[str, Any], request: Request) -> list[str]:
    """`earlier` has the `source` and `options` of a plan."""
    now = request.inputs()
    changes = describe_changes(earlier["options"], now["options"], now["options"])
    before, after = earlier["source"]["samples"], now["source"]["samples"]
    if before != after:
        changes.append(f"the source had {_counts(before)} and now has {_counts(after)}")
    elif earlier["source"] != now["source"] and not changes:
        latest = f" (the last to change was {path})" if (path := request.listing.changed_last) else ""
        changes.append(f"the source's files differ in name, size or modification time{latest}")
    if not changes and not request.has_fingerprint and not request.options.job.resume:
        changes.append("a Python source or transform may have changed unseen (if it has not, pass resume=True)")
    return changes


def changes_since_plan(plan: Plan, request: Request) -> list[str]:
    changes = changes_since(plan.inputs(), request)
    if plan.append != request.appending:
        changes.append(f"--append was {'on' if plan.append else 'off'}")
    if plan.append:  # Its plan holds only what these datasets lacked.
        lost = sorted(plan.replaced.keys() - request.output.datasets.keys())
        changes += [f"the dataset in {request.output.folder(split).locate()} is gone" for split in lost]
    versions = codec_versions()
    return changes + [
        f"{name} was {plan.codecs.get(name, 'absent')} and is now {versions.get(name, 'absent')}"
        for name in sorted({*plan.codecs, *versions})
        if plan.codecs.get(name) != versions.get(name)
    ]


def refusal_of_unfinished(request: Request, changes: list[str]) -> DataError:
    return DataError(
        f"{request.output.store.locate()}: an unfinished conversion is here, and {'; '.join(changes)}. "
        "Run it as it was to resume it, or add --overwrite to start again."
    )


def refusal_of_finished(request: Request, changes: list[str]) -> DataError:
    new, gone = _changed_names(request)
    changes = changes + [f"{_some(names)} {verb}" for names, verb in ((new, "new"), (gone, "gone")) if names]
    return DataError(
        f"{request.output.store.locate()}: a finished dataset is here, and {'; '.join(changes)}. "
        f"Add --overwrite to replace it{', or --append to add the new samples' if new else ''}."
    )


def _changed_names(request: Request) -> tuple[set[str], set[str]]:
    stored: set[str] = set()
    try:
        for split, manifest in request.output.datasets.items():
            stored.update(StoredDataset(request.output.folder(split), manifest).names)
            stored.update(entry["name"] for entry in manifest.skipped)
    except ShardkitError:  # A lost index only makes the message less exact.
        return set(), set()
    sources = [split.source for split in request.listing.splits.values()]
    listed = {source.name(number) for source in sources for number in range(len(source))}
    return listed - stored, stored - listed


def _some(names: set[str]) -> str:
    return f"{min(names)} is" if len(names) == 1 else f"{min(names)} and {len(names) - 1:,} more are"


def _counts(samples: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {split}".rstrip() for split, count in samples.items()) + " samples"
