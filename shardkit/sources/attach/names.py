"""Finds the samples that the rows of an attached table name."""

from collections.abc import Sequence
from unicodedata import normalize

import numpy as np

from shardkit.errors import DataError, UsageError
from shardkit.sources.attach.fields import Cells
from shardkit.sources.columns import Numbers, first_repeat
from shardkit.sources.samples import Listing
from shardkit.sources.tables.types import Table, shown
from shardkit.text import counted, some

_USUAL_TITLES = ("name", "__name__", "sample", "sample_name", "key", "id", "file", "filename", "file_name", "path")
_ROW_NUMBERS = ("column1", "Unnamed: 0", "__index_level_0__")  # What pandas' index is called once it is saved.
_SHARED = -1


def cells_of(listing: Listing, table: Table, key: str, field: str) -> list[Cells]:
    """The table's columns, but that of the sample names (`key`, if it is given). `field` renames the only one."""
    known = _known_names(listing)
    if key and key not in table.columns:
        raise UsageError(f"{table.path}: it has no column {key!r}. Choose from: {some(table.columns, 20)}.")
    key = key or _column_of_names(listing, table, known)
    if key in known and table.header_doubt:
        raise DataError(f"{table.origin(0)}: the table has no header. Add a first line such as 'name,label'.")
    columns = [column for column in table.columns if column != key and not _is_row_numbers(table, column)]
    columns = [field] if field in columns else columns
    if not columns or (field and len(columns) > 1):
        advice = f"Leave out {field}=, and they keep their names." if columns else "Add a column for each field."
        raise UsageError(f"{table.path}: beside its names it has {counted(len(columns), 'column')}. {advice}")
    places = places_of(listing, table, table.texts(key), known)
    spellings = {name.lower(): name for name in listing.field_names()} | {name: name for name in listing.field_names()}
    return [
        Cells(field or spellings.get(column) or spellings.get(column.lower(), column), table, column, places)
        for column in columns
    ]


def places_of(
    listing: Listing, table: Table, names: Sequence[str | None], known: dict[str, int] | None = None
) -> Numbers:
    """The number, counted through all splits, of the sample that each row names."""
    known = known or _known_names(listing)
    if None in names:
        raise DataError(
            f"{table.origin(names.index(None))}: the sample's name is empty. Fill it in, or delete the row."
        )
    if unknown := [row for row, name in enumerate(names) if name not in known]:
        others = f", nor those of {counted(len(unknown) - 1, 'more row')}" if unknown[1:] else ""
        raise DataError(
            f"{table.origin(unknown[0])}: {listing.where} has no sample named {shown(names[unknown[0]])}{others}. "
            f"Its names look like {next(iter(known))!r}."
        )
    places = np.array([known[name or ""] for name in names], np.int64)
    if (places == _SHARED).any():
        name = names[row := int((places == _SHARED).argmax())]
        qualified = [own for split in listing.splits if known.get(own := f"{split}/{name}", _SHARED) != _SHARED]
        advice = f"Put the split first, as in {qualified[0]}" if qualified else "Attach an array, by position."
        raise DataError(f"{table.origin(row)}: {listing.where} has several samples named {shown(name)}. {advice}")
    if pair := first_repeat(places.tolist()):
        first, second = pair
        raise DataError(
            f"{table.origin(second)}: the name {shown(names[second])} is repeated: {table.unit} "
            f"{table.numbers[first]} has it too. Keep one of the two."
        )
    return places


def _known_names(listing: Listing) -> dict[str, int]:
    """Each sample's number by its name, and by its other forms where those are no sample's name."""
    exact: dict[str, int] = {}
    others: dict[str, int] = {}
    first = 0
    for split, samples in listing.splits.items():
        for number, name in enumerate(samples.names.values(), first):
            exact[name] = _SHARED if name in exact else number
            for form in _other_forms(split, name) if split or not name.isascii() else ():
                others[form] = _SHARED if form in others else number
        first += len(samples)
    return exact | {form: number for form, number in others.items() if form not in exact}


def _other_forms(split: str, name: str) -> set[str]:
    """The name after its split, and with its accents composed or not: macOS and spreadsheets differ in that."""
    spellings = {name} if name.isascii() else {name, normalize("NFC", name), normalize("NFD", name)}
    return spellings | {f"{split}/{spelling}" for spelling in spellings if split}


def _column_of_names(listing: Listing, table: Table, known: dict[str, int]) -> str:
    """The column with a usual title or, since any numbers may pass for row names, the only one with other names."""
    matches = {column: known.keys() & table.texts(column) for column in table.columns if _holds_scalars(table, column)}
    worded = [column for column, found in matches.items() if not all(str(name).isdecimal() for name in found)]
    titled = [column for title in _USUAL_TITLES for column in matches if column.lower() == title]
    titled = [column for column in titled if column in worded or not _is_other_field(listing, column)]
    if named := [column for column in titled if matches[column]]:
        named = named[:1] if named[0].lower() == "name" else named
    if len(named := named or worded or titled[:1]) == 1:
        return named[0]
    doubt = f"{some(named)} all hold" if named else f"none of its columns, {some(table.columns)}, clearly holds"
    raise UsageError(
        f"{table.path}: {doubt} names of samples, such as {next(iter(known))!r}. Give the column that does, as in "
        f"--attach {table.path}:COLUMN"
    )


def _is_other_field(listing: Listing, title: str) -> bool:
    """Whether the source has a field of this name, such as `id`, whose values are not the samples' names."""
    for samples in listing.splits.values():
        for column in (ref.alone() for name, ref in samples.fields.items() if name.lower() == title.lower()):
            if column.is_costly or list(map(str, column.values())) != list(samples.names.values()):
                return True
    return False


def _holds_scalars(table: Table, column: str) -> bool:
    first = next((cell for cell in table.columns[column] if cell is not None), None)
    return isinstance(first, str | int | float | np.number)


def _is_row_numbers(table: Table, column: str) -> bool:
    return column in _ROW_NUMBERS and all(isinstance(cell, int | np.integer) for cell in table.columns[column])
