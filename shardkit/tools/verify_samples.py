"""Finding the samples that a shard's damage has hit."""

import json
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from shardkit.errors import ShardkitError, storage_errors
from shardkit.formats.foreign_reading import read_foreign_samples
from shardkit.formats.index import Index
from shardkit.formats.index_entries import entries_at
from shardkit.formats.manifest import Manifest, ShardInfo
from shardkit.formats.own_reading import MALFORMED
from shardkit.formats.record import Entry, Measures
from shardkit.formats.scanning import Scheme, open_shard, scheme_of
from shardkit.formats.shard_input import ShardInput
from shardkit.storage.store import Store

_RECORDS_AT_ONCE = 1024


@dataclass(frozen=True)
class SampleHit:
    name: str
    row: int
    record: int
    """Its number in the shard, from 0."""


def samples_hit(store: Store, manifest: Manifest, shard: ShardInfo, index: Index, first: int) -> list[SampleHit]:
    """The samples whose bytes no longer say what the index does. `first` is the shard's first record."""
    size, scheme, hit = store.size(shard.name) or 0, scheme_of(store, manifest), []
    path = store.locate(shard.name)
    for start in range(0, shard.samples, _RECORDS_AT_ONCE):
        records = first + np.arange(start, min(start + _RECORDS_AT_ONCE, shard.samples))
        entries = entries_at(index, manifest.fields, records)
        intact = [False] * len(entries)
        if size:
            with store.open(shard.name) as file:
                intact = [0 <= e.start <= size - e.size and _is_intact(file, path, scheme, e) for e in entries]
        hit += [SampleHit(e.name, e.row, start + at) for at, e in enumerate(entries) if not intact[at]]
    return hit


def is_another_shard(store: Store, shard: ShardInfo) -> bool:
    """Whether a file that holds none of the expected samples is nonetheless a whole shard."""
    try:
        with open_shard(store, shard.name) as (stream, container):
            count = sum(1 for _ in read_foreign_samples(stream, container, {}))
    except ShardkitError:
        return False
    # A tar's only sample, with one byte changed, is also a whole shard that holds something else.
    return count > 1 or (count == 1 and stream.position != shard.size)


def _is_intact(file: IO[bytes], path: str, scheme: Scheme, expected: Entry) -> bool:
    with storage_errors(path, "read"):
        file.seek(expected.start)
    try:
        [found] = scheme.entries(ShardInput(file, path, expected.start + expected.size, expected.start), whole=False)
        return _content(scheme, found) == _content(scheme, expected)
    except (ShardkitError, *MALFORMED):
        return False


def _content(scheme: Scheme, entry: Entry) -> list[Any]:
    """An entry in a form that compares exactly, whether it came from a shard or from the index."""
    content: list[Any] = [entry.placements, (entry.row, entry.name) if scheme.own else None]
    for field in scheme.fields:
        if field.name in entry.values:
            value = entry.values[field.name]
            content += [field.name, repr(np.array(value, field.dtype).tolist()) if field.dtype else json.dumps(value)]
        for measured in vars(entry.measures.get(field.name, Measures())).values():
            content.append(repr(np.ravel([] if measured is None else measured).tolist()))
    return content
