"""Index entries back out of an index: the inverse of `IndexBuilder`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.formats.index import NAME, Index, column_name
from shardkit.formats.record import Entry, Measures, Placement
from shardkit.formats.schema import Field
from shardkit.storage.store import Int64s


def entries_at(index: Index, fields: Sequence[Field], records: Int64s) -> list[Entry]:
    """The entries of these records. Their offsets and lengths are not yet known to fit the shard."""
    rows, starts, sizes = (index.numbers(name, records).tolist() for name in ("row", "start", "size"))
    spans = zip(rows, index.values(NAME, records), starts, sizes, strict=True)
    entries = [Entry(row, name, start, size, {}, {}, {}) for row, name, start, size in spans]
    for field in fields:
        places = np.flatnonzero(index.present(field, records))
        owners, held = [entries[place] for place in places.tolist()], records[places]
        if field.inline:
            for entry, value in zip(owners, index.values(field, held), strict=True):
                entry.values[field.name] = value
            continue
        for entry, placement in zip(owners, _placements(index, field, held), strict=True):
            entry.placements[field.name] = placement
        if field.role in ("image", "mask"):
            for entry, measures in zip(owners, _measures(index, field, held), strict=True):
                entry.measures[field.name] = measures
    return entries


def _placements(index: Index, field: Field, records: Int64s) -> list[Placement]:
    shapes = index.shapes(field, records).tolist() if field.kind == "array" else [()] * len(records)
    if field.in_parts:
        tables = _runs(index, column_name(field, "parts"), records)
    else:
        columns = [index.numbers(column_name(field, aspect), records) for aspect in ("offset", "length", "crc")]
        tables = list(np.stack(columns, axis=1)[:, None])
    return [Placement(tuple(shape), *table.T.tolist()) for shape, table in zip(shapes, tables, strict=True)]


def _measures(index: Index, field: Field, records: Int64s) -> list[Measures]:
    aspect = "moments" if field.role == "image" else "foreground"
    sizes = index.numbers(column_name(field, "original_size"), records).tolist()
    runs = _runs(index, column_name(field, aspect), records)
    return [
        Measures(tuple(size) if any(size) else None, **{aspect: run if len(run) else None})
        for size, run in zip(sizes, runs, strict=True)
    ]


def _runs(index: Index, name: str, records: Int64s) -> list[NDArray[Any]]:
    rows, counts = index.ragged(name, records)
    return np.split(rows, np.cumsum(counts))[:-1]
