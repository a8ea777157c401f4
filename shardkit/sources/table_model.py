"""A parsed table, whatever file it came from."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shardkit.errors import DataError

CELL_SEPARATOR = "\0"
"""Packs a column into one string, a tenth of the size of a list of them. Text tables never contain it."""

_MEDIA_NAME = re.compile(
    r".\.(jpe?g|png|gif|bmp|webp|avif|hei[cf]|tiff?|nii|nii\.gz|np[yz]|dcm|mp4|m4v|mov|mkv|webm|avi|wav)$", re.I
)


@dataclass
class Table:
    """Columns of equal length. A column's cells share one type, and None is an empty cell."""

    path: str
    columns: dict[str, list[Any]]
    places: Sequence[int]
    """Each row's number in the file, counted in `unit`s from 1."""
    unit: str = "line"
    spellings: dict[str, str] = field(default_factory=dict)
    """The cells as typed, packed, for the columns that were parsed from text into another type."""
    notices: list[str] = field(default_factory=list)
    """What the user should know about how the file was read."""

    def __len__(self) -> int:
        return len(self.places)

    def origin(self, row: int) -> str:
        """Where a user finds the row, for messages."""
        return f"{self.path}, {self.unit} {self.places[row]}"

    def texts(self, column: str) -> list[str | None]:
        """The cells as typed, for use as names: `1.10` is not `1.1`."""
        cells = self.columns[column]
        if column in self.spellings:
            typed = self.spellings[column].split(CELL_SEPARATOR)
            return [None if cell is None else text for cell, text in zip(cells, typed, strict=True)]
        return [cell if cell is None or type(cell) is str else as_text(cell) for cell in cells]


def as_text(cell: object) -> str:
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return str(cell)


def shown(cell: object) -> str:
    """A cell, quoted and short enough for a message."""
    text = repr(cell)
    return text if len(text) <= 60 else text[:57] + "..."


def looks_like_file(text: str) -> bool:
    return _MEDIA_NAME.search(text) is not None


def check_width(path: str, count: int, max_fields: int) -> None:
    if count > max_fields:
        raise DataError(
            f"{path} has {count:,} columns or more, over the limit of {max_fields:,}. "
            "Remove some, or raise the limit with --max-fields."
        )


def check_distinct(origin: str, names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise DataError(f"{origin}: the name {shown(name)} is used twice. Rename or remove one of them.")
        seen.add(name)
