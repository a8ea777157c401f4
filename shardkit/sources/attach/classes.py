"""Reads attached labels as ids or as names of the source's classes."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from shardkit.errors import DataError
from shardkit.sources.columns import Column
from shardkit.sources.labels import plain_spelling
from shardkit.sources.samples import Listing
from shardkit.sources.tables.cells import whole_numbers
from shardkit.sources.tables.types import Table, shown
from shardkit.text import some

LABEL_TITLES = ("label:id", "label:name")
"""Titles of a column of labels that say which of the two it holds."""
_UNLABELLED = -1


def class_ids(listing: Listing, table: Table, column: str, is_whole: bool) -> list[Any]:
    """Each cell's class id. Numbers are ids and texts are names, but CSV does not tell the two apart."""
    classes, cells = list(listing.label_names["label"]), whole_numbers(table.columns[column])
    ids = {name: number for number, name in enumerate(classes)}
    if own := table.label_names.get(column):
        return _by_name(
            listing, table, [own[cell] if _is_id(cell, own) and cell >= 0 else None for cell in cells], False
        )
    filled = {row: cell for row, cell in enumerate(cells) if cell is not None}
    if not all(isinstance(cell, str | int | float | np.number | np.bool_) for cell in filled.values()):
        return cells
    texts = table.texts(column)
    is_text = any(isinstance(cell, str) for cell in filled.values())
    if column == "label:name" or (is_text and column != "label:id"):
        return _by_name(listing, table, texts, is_whole)
    not_ids = [row for row, cell in filled.items() if not _is_id(cell, classes)]
    if column != "label:id" and column in table.spellings and all(texts[row] in ids for row in filled):
        doubts = [row for row, cell in filled.items() if ids[texts[row] or ""] != cell]
        if not_ids or not doubts:
            return _by_name(listing, table, texts, False)
        raise DataError(
            f"{table.origin(doubts[0])}: {texts[doubts[0]]} may be the name of a class or its id, since the classes "
            f"are {some(classes)}. Title the column label:name or label:id."
        )
    if not_ids:
        raise DataError(
            f"{table.origin(not_ids[0])}: {texts[not_ids[0]]} is no class id: the ids are 0 to {len(classes) - 1}, for "
            f"{some(classes)}. For a new class give names, in a column titled label:name. For other labels "
            "altogether, attach them under another name and give that to --label."
        )
    return [None if cell is None else int(cell) for cell in cells]


def check_ids(listing: Listing, name: str, column: Column, origin: Callable[[int], str]) -> None:
    """Refuse values that are not class ids, for a field such as `box_labels` whose ids have names."""
    classes = list(listing.label_names[name])
    for row, value in enumerate(column.values()):
        if value is not None and (others := [item for item in np.ravel(value) if not _is_id(item, classes)]):
            raise DataError(
                f"{origin(row)}: {others[0]} is no class id, and {name} holds those of {some(classes)}. Give ids from "
                f"0 to {len(classes) - 1}."
            )


def _is_id(cell: Any, classes: list[str]) -> bool:
    return isinstance(cell, int | np.integer) and _UNLABELLED <= int(cell) < len(classes)


def _by_name(listing: Listing, table: Table, names: list[str | None], is_whole: bool) -> list[int | None]:
    """New names become classes after the others. If all labels are replaced by new names, only those are left."""
    classes = list(listing.label_names["label"])
    composed = {unicodedata.normalize("NFC", name): name for name in classes} | {name: name for name in classes}
    names = [name and (composed.get(name) or composed.get(unicodedata.normalize("NFC", name), name)) for name in names]
    used = {name for name in names if name is not None}
    new = sorted(used - set(classes))
    alike = {plain_spelling(name): name for name in classes}
    has_numbers = any(map(str.isdecimal, classes)) or "label:name" in table.columns
    for name in new:
        if (meant := alike.get(plain_spelling(name))) or (name.isdecimal() and not has_numbers):
            advice = f"Write it as {meant!r}." if meant else "Give ids alone, or names alone."
            raise DataError(f"{table.origin(names.index(name))}: {shown(name)} is not among {some(classes)}. {advice}")
    if is_whole and len(new) == len(used):
        listing.notices.append(f"{table.path}: the classes {some(new)} replace {some(classes)}.")
        classes = []
    elif new:
        listing.notices.append(f"{table.origin(names.index(new[0]))}: the classes gain {some(new)}, after the others.")
    listing.label_names["label"] = classes = classes + new
    ids = {name: number for number, name in enumerate(classes)}
    return [None if name is None else ids[name] for name in names]
