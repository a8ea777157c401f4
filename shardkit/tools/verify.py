"""Checking that a dataset is, byte for byte, what was written."""

import dataclasses
import json
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from typing import IO, Any, Literal

import numpy as np

from shardkit.errors import DamagedError, DataError, ShardkitError, storage_errors
from shardkit.formats.container import Entry, Measures
from shardkit.formats.index.index import Index, entries_at
from shardkit.formats.manifest import (
    MANIFEST,
    WORK_FOLDER,
    Manifest,
    ShardInfo,
    datasets_in,
    read_manifest,
    splits_in,
    store_of_shards,
)
from shardkit.formats.scan.foreign import read_foreign_samples
from shardkit.formats.scan.own import MALFORMED
from shardkit.formats.scan.shards import ShardSchema, open_shard, schema_of
from shardkit.formats.scan.stream import ShardInput
from shardkit.kernels.gather import crc32c
from shardkit.options import describe_changes, option_names
from shardkit.parallel.background import Background
from shardkit.read.stored import StoredDataset
from shardkit.sources.shards.paths import is_shard_name
from shardkit.storage import open_store
from shardkit.storage.buffers import Scratch
from shardkit.storage.checksum import join_checksums
from shardkit.storage.names import is_hidden
from shardkit.storage.ranges import Ranges, ReadHints
from shardkit.storage.store import Store
from shardkit.write.report import show_progress

_RECORDS_AT_ONCE = 1024
_THREADS = 8
_SEGMENT = 32 << 20  # Segments of one shard are read side by side, so that a single large shard is as fast.
_READS_A_SEGMENT = 16
Verdict = Literal["damaged", "missing", "foreign", "unreadable"]


@dataclass(frozen=True)
class SampleHit:
    """A sample whose bytes are damaged or gone."""

    name: str
    row: int
    record: int
    """Its number in the shard, from 0."""


def _samples_hit(store: Store, manifest: Manifest, shard: ShardInfo, index: Index, first: int) -> list[SampleHit]:
    """The samples whose bytes no longer say what the index does. `first` is the shard's first record."""
    size, schema, hit = store.size(shard.name) or 0, schema_of(store, manifest), []
    path = store.locate(shard.name)
    for start in range(0, shard.samples, _RECORDS_AT_ONCE):
        records = first + np.arange(start, min(start + _RECORDS_AT_ONCE, shard.samples))
        entries = entries_at(index, manifest.fields, records)
        intact = [False] * len(entries)
        if size:
            with store.open(shard.name) as file:
                intact = [0 <= e.start <= size - e.size and _is_intact(file, path, schema, e) for e in entries]
        hit += [SampleHit(e.name, e.row, start + at) for at, e in enumerate(entries) if not intact[at]]
    return hit


def _is_another_shard(store: Store, shard: ShardInfo) -> bool:
    """Whether a file that holds none of the expected samples is nonetheless a whole shard."""
    try:
        with open_shard(store, shard.name) as (stream, container):
            count = sum(1 for _ in read_foreign_samples(stream, container, {}))
    except ShardkitError:
        return False
    # A tar's only sample, with one byte changed, is also a whole shard that holds something else.
    return count > 1 or (count == 1 and stream.position != shard.size)


def _is_intact(file: IO[bytes], path: str, schema: ShardSchema, expected: Entry) -> bool:
    with storage_errors(path, "read"):
        file.seek(expected.start)
    try:
        [found] = schema.entries(ShardInput(file, path, expected.start + expected.size, expected.start), whole=False)
        return _content(schema, found) == _content(schema, expected)
    except (ShardkitError, *MALFORMED):
        return False


def _content(schema: ShardSchema, entry: Entry) -> list[Any]:
    """An entry in a form that compares exactly, whether it came from a shard or from the index."""
    content: list[Any] = [entry.placements, (entry.row, entry.name) if schema.own else None]
    for field in schema.fields:
        if field.name in entry.values:
            value = entry.values[field.name]
            content += [field.name, repr(np.array(value, field.dtype).tolist()) if field.dtype else json.dumps(value)]
        for measured in vars(entry.measures.get(field.name, Measures())).values():
            content.append(repr(np.ravel([] if measured is None else measured).tolist()))
    return content


@dataclass(frozen=True)
class Problem:
    """What is wrong with one file, and what to do about it."""

    file: str
    status: Verdict
    cause: str
    advice: str
    samples: list[SampleHit] = dataclasses.field(default_factory=list)


@dataclass
class Report:
    """What was found in one dataset."""

    path: str
    samples: int = 0
    shards: int = 0
    size: int = 0
    problems: list[Problem] = dataclasses.field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {"ok": not self.problems, **asdict(self)}


def verify(path: str | os.PathLike[str], segment: int = _SEGMENT) -> list[Report]:
    """Check a dataset, or each split in a directory. One thread reads `segment` bytes of a shard at a time."""
    root = open_store(path)
    stores = datasets_at(root)
    reports = {store.locate(): _verify(store, segment) for store in stores}
    for folder, problem in _problems_of_splits(root) if stores != [root] else ():
        report = reports.setdefault(folder.locate(), Report(folder.locate()))
        if all(found.file != problem.file for found in report.problems):
            report.problems.append(problem)
    return list(reports.values())


def _problems_of_splits(root: Store) -> Iterator[tuple[Store, Problem]]:
    """The splits that the others were written with and that are gone, and those from another conversion."""
    manifests, alone, present = {}, {}, set(splits_in(root))
    for name in sorted(present):
        with suppress(ShardkitError):  # Its own report says why.
            manifest = read_manifest(root.child(name))
            present.add(manifest.split)  # Its folder may have been renamed.
            if manifest.split == name:
                manifests[name] = manifest
            elif not manifest.split:
                alone[name] = manifest
    expected = {name for manifest in manifests.values() for write in manifest.writes for name in _splits_of(write)}
    for name in sorted(expected - present):
        advice = "Restore it from a copy, or run the same `shardkit convert` command again."
        yield root.child(name), Problem(root.child(name).locate(MANIFEST), "missing", "the split is gone", advice)
    for name in sorted(expected & alone.keys()):
        ids = (zip(alone[name].classes or (), one.classes or (), strict=False) for one in manifests.values())
        if any(ours != theirs for pairs in ids for ours, theirs in pairs):
            cause = "the split was converted alone, and its labels stand for other classes than in the other splits"
            advice = f"Convert it again with --overwrite --like {root.locate(min(manifests))}"
            yield root.child(name), Problem(root.child(name).locate(MANIFEST), "foreign", cause, advice)
    firsts = {name: manifest.writes[0] for name, manifest in manifests.items() if not manifest.writes[0].get("append")}
    for name, write in firsts.items():
        peers = (other for other in _splits_of(write) if other in firsts and other < name)
        if other := next((other for other in peers if _are_at_odds(write, firsts[other])), None):
            cause = f"the split comes from another conversion than {other}, so the two may share samples"
            advice = "Convert them again with --overwrite."
            yield root.child(name), Problem(root.child(name).locate(MANIFEST), "foreign", cause, advice)


def _splits_of(write: Mapping[str, Any]) -> list[str]:
    """The splits that a write found in its source."""
    counts = write.get("source", {}).get("samples", {})
    return [name for name, count in counts.items() if name and count]


def _are_at_odds(write: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two splits' first writes made their samples in different ways, or drew them from different sources."""
    options, theirs = write.get("options", {}), other.get("options", {})
    is_drawn = options.get("split") or options.get("split_by")
    changes = describe_changes(options, theirs, option_names(lambda option: option.append != "ignored"))
    return write["split"] in _splits_of(other) and bool(changes or (is_drawn and write["source"] != other["source"]))


def datasets_at(store: Store) -> list[Store]:
    """The dataset in a store, or each of its splits, including any split that has lost its manifest."""
    if "" in (splits := datasets_in(store)):
        return [store]
    folders = sorted(name for name, size in store.entries().items() if size is None and not is_hidden(name))
    return [store.child(name) for name in folders if name in splits or _was_dataset(store.child(name))]


def _was_dataset(store: Store) -> bool:
    return any(name == WORK_FOLDER or (name.startswith("shard-") and is_shard_name(name)) for name in store.entries())


def _verify(store: Store, segment: int) -> Report:
    try:
        manifest = read_manifest(store)
    except DataError as error:
        is_missing = store.size(MANIFEST) is None
        if not isinstance(error, DamagedError) and not (is_missing and store.size("") is None and _was_dataset(store)):
            raise
        problem = _problem(store.locate(MANIFEST), "missing" if is_missing else "damaged", error)
        return Report(store.locate(), problems=[problem])
    report = Report(store.locate(), manifest.samples, len(manifest.shards), manifest.size)
    index = _checked_index(store, manifest, report)
    first, checked, home = 0, 0, store_of_shards(store, manifest)
    with show_progress("Verifying", len(manifest.shards), lambda: checked, unit="shards"):
        for shard, found in zip(manifest.shards, _checksums(home, manifest, segment), strict=True):
            if found != shard.checksum:
                report.problems.append(_examine(home, manifest, shard, found, index, first))
            first += shard.samples
            checked += 1
    report.problems += _unlisted_shards(store, manifest)
    return report


def _problem(path: str, status: Verdict, error: ShardkitError) -> Problem:
    """The problem that an error describes. Its message has the form "FILE: cause. Advice."."""
    message = str(error).removeprefix(path + ": ").removeprefix(os.path.dirname(path) + ": ")
    *cause, advice = re.split(r"(?<!\.\.)\. ", message)  # The dots of `SHARDS...` end no sentence.
    return Problem(path, status, ". ".join(cause), advice)


def _checked_index(store: Store, manifest: Manifest, report: Report) -> Index | None:
    try:
        index = StoredDataset(store, manifest).index
        index.check_all()
    except ShardkitError as error:
        status: Verdict = "damaged" if isinstance(error, DataError) else "unreadable"
        is_missing = status == "damaged" and store.size(manifest.index.name) is None
        report.problems.append(_problem(store.locate(manifest.index.name), "missing" if is_missing else status, error))
        return None
    return index


def _checksums(store: Store, manifest: Manifest, segment: int) -> Iterator[int | ShardkitError | None]:
    """For each shard: its checksum, the error that reading it gave, or None if it is missing or of another size."""
    scratch = Scratch()

    def start(shard: ShardInfo) -> list[tuple[Future[int], int]] | None:
        """Begin to read each segment, and give its length."""
        if store.size(shard.name) != shard.size:
            return None
        step = segment // _READS_A_SEGMENT
        spans = [range(at, min(at + segment, shard.size), step) for at in range(0, shard.size, segment)]
        return [(pool.submit(_checksum_of, store, shard, span, scratch), span.stop - span.start) for span in spans]

    with Background(_THREADS) as pool:
        started = (pool.submit(start, shard) for shard in manifest.shards)
        waiting = deque(islice(started, 2 * _THREADS))
        while waiting:
            waiting.extend(islice(started, 1))
            try:
                segments, total = waiting.popleft().result(), 0
                for future, length in segments or ():
                    total = join_checksums(total, future.result(), length)
                yield None if segments is None else total
            except ShardkitError as error:
                yield error


def _checksum_of(store: Store, shard: ShardInfo, offsets: range, scratch: Scratch) -> int:
    # Direct I/O, so that the disk is checked and not a copy in memory, and other work keeps the page cache.
    reader, checksum = store.reader([shard.name], [shard.size], ReadHints(long_lived=True, direct=True)), 0
    try:
        for offset in offsets:
            block = scratch.get(min(offsets.step, offsets.stop - offset))
            reader.read(Ranges(*np.array([[0], [offset], [len(block)]])), block, np.zeros(1, np.int64))
            checksum = crc32c(block.data, checksum)
    finally:
        reader.close()
    return checksum


def _examine(
    store: Store, manifest: Manifest, shard: ShardInfo, found: object, index: Index | None, first: int
) -> Problem:
    """Say what is wrong with a shard that is not as written, and which samples that touches."""
    path = store.locate(shard.name)
    if isinstance(found, ShardkitError):
        return _problem(path, "unreadable", found)
    size = store.size(shard.name)
    hit = [] if index is None else _samples_hit(store, manifest, shard, index, first)
    again = "index the shards again" if manifest.foreign else "run the same `shardkit convert` command again"
    if size is None:
        return Problem(path, "missing", "the shard is missing", f"Restore it from a copy, or {again}.", hit)
    advice = f"Restore it from a copy, or {again if manifest.foreign else f'delete it and {again}'}."
    if len(hit) == shard.samples and _is_another_shard(store, shard):
        return Problem(path, "foreign", "another shard has taken its place", advice, hit)
    if size != shard.size:
        cause = f"the shard {'is cut short' if size < shard.size else 'has grown'}: {size:,} bytes, not {shard.size:,}"
    else:
        cause = "the shard fails its checksum"
    if index is not None and not hit:
        cause += ", though no sample's values have changed"
    return Problem(path, "damaged", cause, advice, hit)


def _unlisted_shards(store: Store, manifest: Manifest) -> list[Problem]:
    """Shards that the manifest does not list, which a reader that globs would take for the dataset's."""
    if manifest.foreign:
        return []
    entries, listed = store.entries(), {shard.name for shard in manifest.shards}
    advice = "Move it out of the directory."
    if WORK_FOLDER in entries:
        advice = "An --append or --overwrite has not finished: run its command again."
    return [
        Problem(store.locate(name), "foreign", "the shard is not part of the dataset", advice)
        for name, size in sorted(entries.items())
        if size is not None and is_shard_name(name) and not is_hidden(name) and name not in listed
    ]
