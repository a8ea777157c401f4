"""Reading an index: the values, shapes and byte ranges of samples.

Columns are in storage order: a sample's *record* number counts through the shards. So an index is its shards'
indexes end to end, plus the two columns that map positions to records and back.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.formats.codecs import decode_value
from shardkit.formats.container import Entry, Measures, Placement
from shardkit.formats.index.pages import ColumnFile
from shardkit.formats.schema import Field, role_of
from shardkit.storage.ranges import Int64s
from shardkit.storage.store import Store

NAME = Field("__name__", "text", inline=True)
RECORD_AT_POSITION = "record"
POSITION_OF_RECORD = "position"
END = ".end"
"""The column `X.end` says where each sample's run of rows in the ragged column `X` stops."""


def column_name(field: Field, aspect: str) -> str:
    return f"{field.name}:{aspect}"


def expand_runs(starts: Int64s, counts: Int64s) -> Int64s:
    """`start, start + 1, ...` for each run, end to end."""
    ends = np.cumsum(counts)
    return np.repeat(starts - ends + counts, counts) + np.arange(ends[-1] if len(ends) else 0)


class Index(ColumnFile):
    """The index of a dataset, or of one shard."""

    @classmethod
    def open(cls, store: Store, name: str) -> "Index":
        return cls(store.view(name), store.locate(name))

    def has(self, field: Field, aspect: str) -> bool:
        return column_name(field, aspect) in self.columns

    def numbers(self, name: str, records: Int64s) -> Int64s:
        """Rows of an integer column."""
        return self.take(name, records).astype(np.int64, copy=False)

    def present(self, field: Field, records: Int64s) -> NDArray[np.bool_]:
        if not field.optional:
            return np.ones(len(records), bool)
        return self.take(column_name(field, "present"), records).astype(bool)

    def shapes(self, field: Field, records: Int64s) -> Int64s:
        """Each sample's decoded shape, one row each; zeros where the field is absent."""
        if field.is_fixed and not field.optional:
            return np.broadcast_to(np.array(field.shape, np.int64), (len(records), len(field.shape)))
        shapes = self.numbers(column_name(field, "shape"), records)
        if shapes.shape[1:] != (len(field.shape),) or (shapes < 0).any():
            raise self.damaged(f"the shapes of {field.name!r} are impossible")
        return shapes

    def runs(self, name: str, records: Int64s) -> tuple[Int64s, Int64s]:
        """Where each sample's rows start in a ragged column, and how many it has."""
        ends = self.numbers(name + END, records)
        starts = np.where(records > 0, self.numbers(name + END, np.maximum(records - 1, 0)), 0)
        total = self.columns[name].rows if name in self.columns else 0
        if ((starts < 0) | (ends < starts) | (ends > total)).any():
            raise self.damaged(f"the runs of its column {name!r} are impossible")
        return starts, ends - starts

    def ragged(self, name: str, records: Int64s) -> tuple[NDArray[Any], Int64s]:
        """The samples' rows of a ragged column, end to end, and how many each has."""
        starts, counts = self.runs(name, records)
        return self.take(name, expand_runs(starts, counts)), counts

    def parts(self, field: Field, records: Int64s) -> tuple[NDArray[Any], Int64s]:
        """The offset, length and checksum of the samples' stored parts, end to end, and how many each has."""
        if field.in_parts:
            return self.ragged(column_name(field, "parts"), records)
        columns = [self.numbers(column_name(field, aspect), records) for aspect in ("offset", "length", "crc")]
        return np.stack(columns, axis=1), np.ones(len(records), np.int64)

    def values(self, field: Field, records: Int64s) -> NDArray[Any] | list[Any]:
        """An inline field. Absent numbers are NaN or 0, absent text and JSON None."""
        name = column_name(field, "value")
        if field.kind in ("number", "array"):
            values = self.take(name, records)
            if values.dtype != field.numpy_dtype or values.shape[1:] != field.shape:
                raise self.damaged(f"the values of {field.name!r} are not of the field's type")
            return values
        heap, counts = self.ragged(name, records)
        data, ends = heap.tobytes(), np.cumsum(counts)
        bounds = zip((ends - counts).tolist(), ends.tolist(), self.present(field, records).tolist(), strict=True)
        if field.kind == "text" and not field.optional and data.isascii():  # Such as names, of which there are many.
            text = data.decode()
            return [text[start:end] for start, end, _ in bounds]
        try:
            return [decode_value(field, data[start:end]) if present else None for start, end, present in bounds]
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"a value of {field.name!r} cannot be decoded ({error})") from error

    def settle(self, field: Field) -> Field:
        """The field with the shape that its samples share, and optional if any sample lacks it."""
        present = self.read(column_name(field, "present")).astype(bool)
        field = replace(field, optional=not present.all())
        if not self.has(field, "shape") or not present.any():
            return field
        shapes = self.read(column_name(field, "shape"))
        shapes = shapes[:1] if self.columns[column_name(field, "shape")].constant else shapes[present]
        role = role_of(field)
        if role.is_per_box and not role.has_planes and shapes[:, 0].any():
            shapes = shapes[shapes[:, 0] > 0]  # An empty list does not tell the shape of a row.
        bounds = zip(shapes.min(axis=0).tolist(), shapes.max(axis=0).tolist(), strict=True)
        shape = tuple(low if low == high else None for low, high in bounds)
        return replace(field, shape=(None, *shape[1:]) if role.is_of_objects else shape)  # Geometry drops some.


def entries_at(index: Index, fields: Sequence[Field], records: Int64s) -> list[Entry]:
    """The entries of these records. The caller must check that their offsets and lengths fit the shard."""
    rows, starts, sizes = (index.numbers(name, records).tolist() for name in ("row", "start", "size"))
    spans = zip(rows, index.values(NAME, records), starts, sizes, strict=True)
    entries = [Entry(row, name, start, size, {}, {}, {}) for row, name, start, size in spans]
    for field in fields:
        present = index.present(field, records)
        owners, held = list(compress(entries, present.tolist())), records[present]
        if field.inline:
            for entry, value in zip(owners, index.values(field, held), strict=True):
                entry.values[field.name] = value
            continue
        shapes = index.shapes(field, held).tolist() if field.kind == "array" else [()] * len(held)
        for entry, shape, parts in zip(owners, shapes, _by_sample(*index.parts(field, held)), strict=True):
            entry.placements[field.name] = Placement(tuple(shape), *parts.T.tolist())
        if aspect := role_of(field).measure:
            sizes = index.numbers(column_name(field, "original_size"), held).tolist()
            measured = _by_sample(*index.ragged(column_name(field, aspect), held))
            for entry, size, run in zip(owners, sizes, measured, strict=True):
                entry.measures[field.name] = Measures.from_index(aspect, size, run)
    return entries


def _by_sample(rows: NDArray[Any], counts: Int64s) -> list[NDArray[Any]]:
    return np.split(rows, np.cumsum(counts))[:-1]
