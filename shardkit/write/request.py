"""One call of `convert`, with its options completed from the datasets that it builds on and its source listed."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import joblib
import numpy as np

from shardkit.errors import DataError, UsageError, check_choice
from shardkit.formats.codecs import RAW
from shardkit.formats.containers import CONTAINERS
from shardkit.formats.manifest import Manifest, datasets_in, label_order, read_manifest
from shardkit.options import (
    Options,
    SourceOptions,
    describe_changes,
    given_options,
    option_names,
    with_appended,
    with_like,
)
from shardkit.options.parsers import is_range
from shardkit.parallel.backends import choose_executor
from shardkit.parallel.executor import Executor
from shardkit.read.stored import StoredDataset
from shardkit.sources import files
from shardkit.sources.columns import Values
from shardkit.sources.layout.caller import Caller, no_progress
from shardkit.sources.listing import list_source
from shardkit.sources.samples import Listing, Samples
from shardkit.sources.select import read_name_lists
from shardkit.sources.shards.axes import reread_axes
from shardkit.storage import open_store
from shardkit.storage.ranges import Int64s
from shardkit.storage.urls import is_private, is_url
from shardkit.text import Notices
from shardkit.write.append import labels
from shardkit.write.destination import Destination, just_written, refuse_overlap
from shardkit.write.plan import codec_versions
from shardkit.write.recipe.kept import carried_options, forget_storage
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.recipe.storage import check_storage
from shardkit.write.report import show_progress
from shardkit.write.tasks import LoadSettings, SampleTask, judge_death, worker_hooks

T = TypeVar("T")
STREAM = object()
"""Stands for a source whose samples are yet to come, and so cannot be listed."""
_STREAM = "the stream"
_FEWEST_SHARED_OUT = 200  # Fewer samples are not worth starting processes for.
_RESIZERS = ("cykooz.resizer", "warp")


@dataclass
class Request:
    """All that planning and writing need to know of one call, and the executor that runs its tasks."""

    options: Options
    listing: Listing
    out: Destination
    like: Manifest | None
    """The manifest of the `--like` dataset."""
    appending: bool
    """Whether `--append` was given and there is something to append to."""
    notices: Notices
    is_label_order_unknown: bool
    """Whether the dataset appended to has a label vector whose columns it does not name."""
    executor: Executor = field(init=False)

    @classmethod
    def build(cls, source: Any, path: str | os.PathLike[str], keywords: Mapping[str, Any]) -> "Request":
        """Parse the arguments of `convert`, look at OUT, and list the source. Nothing is written."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(f"OUT cannot be {path!r}. Give the path of a new or empty folder.")
        notices = Notices()
        given = read_name_lists(given_options(keywords), notices)
        options = parse_options(given)
        job = options.job
        out = Destination.survey(open_store(path), job.overwrite)
        is_finished = out.plan is None or out.plan.append or out.is_about_to_replace or out.is_committed(out.plan)
        appending = bool(job.append and out.datasets and is_finished)
        existing = next(iter(out.datasets.values()), None)
        like = _read_like(job.like) if job.like is not None and not appending else None
        known, may_add, order = (labels.known_classes([like], like.classes) if like else None), False, None
        if existing and appending:
            options, order = _options_of_append(out, existing, given)
        elif like:
            options = _options_like(like, given)
        reading = options.source
        if existing and (appending or (len(existing.writes) > 1 and not job.overwrite)):
            known, may_add = labels.known_classes(out.datasets.values(), out.known_classes()), True
            reading = replace(reading, label=order or label_order(out.datasets.values()) or reading.label)
            folder = out.folder(next(iter(out.datasets)))
            if (
                reading.classes
                and "classes" not in given
                and labels.classes_are_folders(StoredDataset(folder, existing))
            ):
                reading = replace(reading, classes=None)  # It would say that integer labels are ids already.
        shown = partial(show_progress, unit="files") if job.progress else no_progress
        who = Caller(os.fspath(path), given_options(keywords), shown, pixels=options.pixels)

        def list_with(reading: SourceOptions) -> Listing:
            if source is STREAM:
                return Listing(_STREAM, [], {"": Samples(Values([]), Values([]), {})})
            return list_source(source, reading, known, may_add, who)

        with joblib.parallel_config(n_jobs=job.workers) if job.workers else nullcontext():  # Shards are scanned here.
            listing = labels.listed_like(like, reading, list_with) if like else list_with(reading)
        refuse_overlap(out.store, () if listing.is_opened else listing.paths)
        _watch_shards(listing)
        reread_axes(listing, options.pixels.axes if "axes" in given or not like else None)
        if not (appending or like):
            options = replace(options, pixels=carried_options(options.pixels, given, listing))
        if "encode" in given and options.pixels.encode == RAW.name:
            forget_storage(listing)
        for notice in listing.notices:
            notices.add(notice)
        ends = sum(len(name.split("..")) for name in reading.label or ())
        is_unknown = appending and is_range(reading.label) and len(listing.label_columns) > ends + 1
        return cls(options, listing, out, like, appending, notices, is_unknown)

    @property
    def has_fingerprint(self) -> bool:
        """Whether a change to the input would be noticed, which it is not in a Python source or transform."""
        return self.listing.fingerprint is not None and self.options.job.transform is None

    @property
    def draws_splits(self) -> bool:
        """Whether the splits are drawn from one source, and so share its names and rows."""
        return bool(self.options.source.split or self.options.source.split_by)

    def changed_codecs(self, recorded: Mapping[str, Any]) -> list[str]:
        """A phrase for each library on which this request's stored bytes depend, and whose version has changed."""
        versions, pixels = codec_versions(), self.options.pixels
        unused: tuple[str, ...] = () if pixels.resize or pixels.pad or self.options.job.transform else _RESIZERS
        unused += () if "zstandard" in recorded else ("zstandard",)  # The first release compressed nothing.
        names = sorted({*recorded, *versions}.difference(unused))
        return [
            f"{name} was {recorded.get(name, 'absent')} and is now {versions.get(name, 'absent')}"
            for name in names
            if recorded.get(name) != versions.get(name)
        ]

    def inputs(self) -> dict[str, Any]:
        """The `source` and `options` that a plan records, by which a later run sees whether anything has changed."""
        counts = {name: len(split) for name, split in self.listing.splits.items()}
        like, kind = None, {"stream": True} if self.listing.where == _STREAM else {}
        if self.like is not None:
            like = hashlib.sha256(json.dumps([self.like.recipe, self.like.classes]).encode()).hexdigest()[:16]
        return {
            "source": {"fingerprint": self.listing.fingerprint, "samples": counts, **kind},
            "options": {**self.options.to_json(), "like": like},
        }

    @cached_property
    def settings(self) -> LoadSettings:
        job, is_remote = self.options.job, any(map(is_url, self.listing.paths))
        skip, seed = job.on_error == "skip", self.options.source.seed
        return LoadSettings(self.options.pixels, job.transform, skip, is_remote, job.allow_truncated, seed)

    def take_over(self, stack: ExitStack) -> None:
        """Lock OUT for the life of `stack`, and check that it still holds what the request was built on."""
        out, job = self.out, self.options.job
        if not job.dry_run:
            out.lock(stack, self.notices)
        if Destination.survey(out.store, job.overwrite) != out:
            raise just_written(out.store)
        if not job.dry_run:
            out.finish_commit()
        out.refuse_nested_plan(self.listing.splits)
        if not job.dry_run:
            out.delete_partial_files()
        if out.plan and out.plan.is_stream:  # It cannot be resumed, so it stands in nobody's way.
            if not job.dry_run:
                out.close_plan()
            out.plan = None

    def accept(self, recipe: Recipe) -> None:
        """Refuse a new recipe whose fields the container cannot hold, and pass on its notices."""
        CONTAINERS[self.options.job.format].check_fields(recipe.fields)
        for notice in recipe.notices:
            self.notices.add(notice)

    def note_leaving_splits(self) -> None:
        """Warn that a split that is overwritten alone shares nothing with the others."""
        out = self.out
        if out.parent is not None and out.siblings and self.like is None:
            other = out.parent.locate("train" if "train" in out.siblings else min(out.siblings))
            self.notices.add(
                f"{out.store.locate()}: this becomes a dataset of its own, whose class ids and constants may differ "
                f"from those of the other splits. To keep theirs, add --like {other}"
            )

    def start_executor(self) -> Executor:
        """Choose where the tasks run. OUT must be locked by now, because workers on other hosts look for the lock."""
        job, out, paths = self.options.job, self.out.store, self.listing.paths
        self.executor = choose_executor(
            job.workers,
            job.backend,
            job.address,
            confined=any(map(is_private, [*paths, out.address()])),
            may_crash=self.listing.holds_video,
            keep_unopened=not self.has_fingerprint,
            hooks=worker_hooks(paths, out),
            notices=self.notices,
        )
        return self.executor

    def run(self, tasks: Iterable[SampleTask[T]]) -> Iterator[T]:
        """The tasks' results in order. They run as the results are asked for."""
        return self.executor.map(tasks, partial(judge_death, self.notices))

    def share_out(self, count: int, most: int) -> list[Int64s]:
        """The numbers below `count`, as runs for tasks: several for each core, and none longer than `most`."""
        runs = min(count, max(4 * self.executor.cores, math.ceil(count / most))) if count > _FEWEST_SHARED_OUT else 1
        return np.array_split(np.arange(count), runs)

    @contextmanager
    def progress(self, action: str, total: int, kept: int = 0) -> Iterator[None]:
        """Show the progress of the tasks that run in the block."""
        before = self.executor.items_done()
        shown = show_progress(action, total, lambda: self.executor.items_done() - before, kept)
        with shown if self.options.job.progress else nullcontext():
            yield


def parse_options(given: Mapping[str, Any]) -> Options:
    """Parse the options, and check them against the tables of containers, codecs and roles."""
    options = Options.parse(given)
    check_choice("--format", options.job.format, CONTAINERS)
    check_storage(options.pixels)
    return options


def _watch_shards(listing: Listing) -> None:
    """Watch the files of a source whose fingerprint comes from their checksums, and not from their sizes and times."""
    if next(listing.digest.paths(), None) is None:
        listing.digest.watch(shards := files.Fingerprint())
        for path in (path for path in listing.paths if not files.is_folder(path) and files.exists(path)):
            shards.add_file(path)


def _read_like(path: Any) -> Manifest:
    store, *_ = datasets_in(open_store(path)).values()
    manifest = read_manifest(store)
    if not manifest.writes:
        raise DataError(f"{store.locate()}: the dataset has no recipe. Give --like one that `shardkit convert` wrote.")
    return manifest


def _options_like(like: Manifest, given: Mapping[str, Any]) -> Options:
    stored = like.writes[0]["options"]
    options = parse_options(with_like(stored, given))
    if changes := describe_changes(stored, options.to_json(), option_names(lambda option: option.like == "fixed")):
        raise UsageError(
            f"--like takes the stored types and constants from its dataset, but {'; '.join(changes)}. Drop one."
        )
    return options


def _options_of_append(
    out: Destination, existing: Manifest, given: Mapping[str, Any]
) -> tuple[Options, tuple[str, ...] | None]:
    """The options of an append, and the columns of the label vector if they are known."""
    if not existing.writes:
        raise DataError(f"{out.store.locate()}: the dataset has no recipe, so nothing can be appended to it.")
    stored = existing.writes[0]["options"]
    order, given = labels.order_for_append(list(out.datasets.values()), given)
    options = parse_options(with_appended(stored, given))
    if changes := describe_changes(stored, options.to_json(), option_names(lambda option: option.append == "fixed")):
        raise UsageError(
            f"{out.store.locate()}: --append keeps the stored recipe, but {'; '.join(changes)}. "
            "Use the dataset's own options, or convert everything again with --overwrite."
        )
    if options.source.group_by:
        raise UsageError(
            f"{out.store.locate()}: the splits were drawn with --group-by, and an append could put one group in "
            "two of them. Convert everything again with --overwrite."
        )
    if "" in out.datasets and (options.source.split or options.source.split_by):
        raise UsageError(
            f"{out.store.locate()}: this split was drawn from one source with others, whose samples would pass for "
            "new. Give the folder that holds the splits as OUT."
        )
    return options, order
