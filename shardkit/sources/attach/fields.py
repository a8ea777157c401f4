"""Puts attached values into a listing, as a new field or in the place of some or all of a field's values."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DataError, UsageError
from shardkit.formats.schema import Field, fits_shape
from shardkit.sources.attach.classes import LABEL_TITLES, check_ids, class_ids
from shardkit.sources.columns import Column, Numbers, Values
from shardkit.sources.files import Fingerprint
from shardkit.sources.labels import is_class, without_unit_axes
from shardkit.sources.samples import Listing, Ref
from shardkit.sources.shards.column import StoredColumn
from shardkit.sources.tables.cells import typed_column
from shardkit.sources.tables.types import Table, shown
from shardkit.text import counted

_SIMPLE = (str, bytes, int, float, list, dict, np.ndarray, np.generic)


class Cells(NamedTuple):
    """A table's column, the field that it is for, and the sample of each row, counted through all splits."""

    field: str
    table: Table
    column: str
    places: Numbers


def put_columns(listing: Listing, name: str, columns: Mapping[str, Column], where: str) -> None:
    """Give a field all its values, by split. They have their own type, but keep the field's role and classes."""
    if name == "label" and _has_classes(listing):
        labels = [without_unit_axes(Ref(column)).alone() for column in columns.values()]
        if is_class(labels[0].first()):
            values = [value for column in labels for value in column.values()]
            table = Table(where, {name: values}, range(len(values)), "row")
            put_cells(listing, Cells(name, table, name, np.arange(len(values))), np.ones(len(values), bool))
            return
    if name != "label" and name in listing.label_names:
        for column in columns.values():
            check_ids(listing, name, column, lambda row: f"{where}, row {row}")
    for split, column in columns.items():
        fields = listing.splits[split].fields
        if name in fields and (old := _type_of(fields[name].alone(), where, name)) and old.role:
            column = _Replaced(None, column, np.arange(len(column)), _with_role_of(old, column.first()))
        fields[name] = Ref(column)


def put_cells(listing: Listing, cells: Cells, wanted: NDArray[np.bool_]) -> None:
    """Give a field the values of some samples. A new field needs a row for each `wanted` sample."""
    name, table = "label" if cells.field in LABEL_TITLES else cells.field, cells.table
    values, lacking = table.columns[cells.column], wanted.copy()
    lacking[cells.places] = False
    olds = [samples.fields[name].alone() for samples in listing.splits.values() if name in samples.fields]
    is_empty = np.array([value is None for value in values], bool)
    if not olds and lacking.any():
        raise DataError(
            f"{table.path}: the new field {name!r} needs a row for every sample, and {int(lacking.sum()):,} have none, "
            f"such as {_name_at(listing, int(lacking.argmax()))!r}. Add them, with an empty cell for no value. To "
            f"replace a field, title the column as it is named: {', '.join(listing.field_names())}."
        )
    if olds and is_empty.any():
        listing.notices.append(
            f"{table.origin(int(is_empty.argmax()))}: {name} is empty, so the sample keeps what it has "
            f"({counted(int(is_empty.sum()), 'such cell')} in all)."
        )
    is_whole = not (lacking.any() or (olds and is_empty.any()))
    if name == "label" and _has_classes(listing):
        values = class_ids(listing, table, cells.column, is_whole)
    elif name == "label" and (names := table.label_names.get(cells.column)) and not olds:
        listing.label_names["label"] = names
    new, field = typed_column(values), None
    if olds:
        new, field = _fitted(cells._replace(field=name), values, _type_of(olds[0], table.path, name), is_whole)
    if name in listing.label_names and name != "label":
        check_ids(listing, name, new, table.origin)
    first = 0
    for samples in listing.splits.values():
        rows = np.flatnonzero((cells.places >= first) & (cells.places < first + len(samples)) & ~is_empty)
        places = np.full(len(samples), -1)
        places[cells.places[rows] - first], first = rows, first + len(samples)
        old = samples.fields[name].alone() if name in samples.fields else None
        if len(rows) or not olds:
            samples.fields[name] = Ref(_merged(old, new, places, field or new.declared()))


def _has_classes(listing: Listing) -> bool:
    """Whether the labels are ids of named classes."""
    labels = (
        samples.fields["label"].alone().first() for samples in listing.splits.values() if "label" in samples.fields
    )
    return "label" in listing.label_names and isinstance(next(labels, None), int | np.integer)


def _name_at(listing: Listing, place: int) -> str:
    return [name for samples in listing.splits.values() for name in samples.names.values()][place]


def _type_of(column: Column, where: str, name: str) -> Field | None:
    """What the values of a field that is to be replaced are like. None if they are files, or if there are none."""
    field = column.declared()
    if field is None and isinstance(first := column.first(), _SIMPLE):
        return typed_column([first]).declared()
    if field is not None and field.is_normalized:
        raise UsageError(
            f"{where}: {name!r} is stored normalised, and new pixels may or may not be. Attach them under another "
            "name, or change them with transform=, which works in the units before normalisation."
        )
    return replace(field, shape=column.field.shape) if field and isinstance(column, StoredColumn) else field


def _with_role_of(old: Field, value: Any) -> Field:
    """The field that values like this one make in the place of `old`. An image's axes may have to be guessed."""
    shape = np.shape(value)
    if not old.is_grid:
        return replace(old, dtype=np.asarray(value).dtype.name, shape=(None,) * len(shape))
    return old if old.is_mask or shape[-1:] == old.shape[-1:] else replace(old, axes=None)


def _fitted(cells: Cells, values: list[Any], old: Field | None, is_whole: bool) -> tuple[Column, Field | None]:
    """The values in the type of the field that they replace. If they replace all of it, they may widen that."""
    table = cells.table
    if old is None:
        raise UsageError(f"{table.path}: {cells.field!r} holds files, which cells cannot replace. Give another name.")
    fitted, texts = [], table.texts(cells.column) if old.kind == "text" else values
    for row, (value, text) in enumerate(zip(values, texts, strict=True)):
        try:
            fitted.append(None if value is None else _as_type(old, value, text))
        except (ValueError, TypeError, ArithmeticError):
            own = (column := typed_column(values)).declared()
            if is_whole and own is not None and own.kind == old.kind and not old.role:
                return column, None
            raise DataError(
                f"{table.origin(row)}: {shown(value)} does not fit the field {cells.field!r}, which is "
                f"{old.describe()}. Correct it, or give the column another name to add a field."
            ) from None
    return Values(fitted), old if old.inline or old.is_grid else replace(old, shape=(None,) * len(old.shape))


def _as_type(field: Field, value: Any, text: Any) -> Any:
    """A cell in the field's type. Raises if that would change it, other than by rounding a float."""
    if field.kind in ("text", "bytes"):
        if isinstance(value, list | dict | np.ndarray) or isinstance(value, bytes) != (field.kind == "bytes"):
            raise TypeError
        return text
    if isinstance(value, str) and (field.kind != "json" or value.startswith(("[", "{"))):
        with suppress(ValueError):  # CSV holds lists as text, and so too the numbers in a column with one bad cell.
            value = json.loads(value)
    if field.kind == "json":
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    given = np.asarray(value)
    if not given.size and given.ndim < len(field.shape):
        given = given.reshape(0, *(size or 0 for size in field.shape[1:]))
    if given.dtype.kind not in "biuf" or given.ndim != len(field.shape):
        raise TypeError
    with np.errstate(all="raise", under="ignore"):
        array = given.astype(field.dtype)
    is_exact = field.numpy_dtype.kind in "fc" or np.array_equal(array, given)
    if not is_exact or not fits_shape(given.shape[bool(field.role) :], field.shape[bool(field.role) :]):
        raise ValueError
    return array[()]


def _merged(old: Column | None, new: Column, places: Numbers, field: Field | None) -> Column:
    """`new[place]` for each sample, and the old value where the place is -1."""
    if old is not None and old.is_costly:
        return _Replaced(old, new, places, field)
    values, news = [None] * len(places) if old is None else list(old.values()), new.values()
    for number in np.flatnonzero(places >= 0).tolist():
        value = news[places[number]]
        # Numbers of two types in one column would keep its samples out of blocks.
        is_python = field is not None and isinstance(value, np.generic) and type(values[number]) in (int, float, bool)
        values[number] = value.item() if is_python else value
    return Values(values, field)


@dataclass(eq=False)
class _Replaced(Column):
    """A column with other values for some or all samples. The rest stay where they are, to be copied."""

    old: Column | None
    new: Column
    places: Numbers
    """Each sample's number in `new`, or -1."""
    field: Field | None

    is_costly = True

    def __len__(self) -> int:
        return len(self.places)

    def get(self, number: int) -> Any:
        place = int(self.places[number])
        return self.old.get(number) if place < 0 and self.old is not None else self.new.get(place)

    def take(self, numbers: Numbers) -> Column:
        is_new = self.places[numbers] >= 0
        old = None if self.old is None else self.old.take(numbers)
        new = self.new.take(self.places[numbers][is_new])
        return _Replaced(old, new, np.where(is_new, np.cumsum(is_new) - 1, -1), self.field)

    def present(self) -> NDArray[np.bool_] | None:
        present = None if self.old is None else self.old.present()
        return None if present is None else present | (self.places >= 0)

    def declared(self) -> Field | None:
        return self.field

    def check(self, fingerprint: Fingerprint) -> None:
        if self.old is not None:
            self.old.check(fingerprint)

    def close(self) -> None:
        for column in (self.old, self.new):
            if column is not None:
                column.close()
