"""The `Table` that every reader returns, and the way from a file's text to its typed columns."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, filterfalse
from typing import Any

from shardkit.errors import DataError
from shardkit.sources.files import decode_text, encoding_notices
from shardkit.text import shortened

CELL_SEPARATOR = "\0"
"""Packs a column into one string, a tenth of the size of a list of them. Text tables never contain it."""
_MEDIA_NAME = re.compile(
    r".\.(jpe?g|png|gif|bmp|webp|avif|hei[cf]|tiff?|nii|nii\.gz|np[yz]|dcm|mp4|m4v|mov|mkv|webm|avi|wav)$", re.I
)
_ALWAYS_EMPTY = frozenset({"", "#N/A", "<NA>", "\\N"})
EMPTY_AMONG_NUMBERS = _ALWAYS_EMPTY | {
    spelling
    for word in ("na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "-", "--", "\u2013", "\u2014", "?", ".")
    for spelling in (word, word.upper(), word.title())
} | {"NaN"}  # fmt: skip
_BOOLEAN = re.compile("true|false", re.I | re.ASCII)
_SPACERS = "'\u2019\u00a0\u202f"  # not the plain space: "12 345" may be two numbers
_SIGN = "[-+\u2212]?"
_WHOLE = "(?:0|[1-9][0-9]*)"
_PLAIN = {
    ".": str.maketrans("\u2212", "-", "," + _SPACERS),
    ",": str.maketrans("\u2212,", "-.", "." + _SPACERS),
}
_NOT_PLAIN = re.compile(f"[,\u2212{_SPACERS}]")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_HEX_ID = re.compile(r"[0-9]+(?:[eE][0-9]+)?")
_DOTTED_ID = re.compile(r"[0-9]+(?:[.,][0-9]+){2,}")
_EXCEL_TEXT = re.compile(r'(?<![^\0])="([^"\0]*)"(?![^\0])')
_OTHER_FILES = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
}


@dataclass
class Table:
    """Columns of equal length. A column's cells share one type, and None is an empty cell."""

    path: str
    columns: dict[str, list[Any]]
    numbers: Sequence[int]
    """Each row's number in the file, counted in `unit`s from 1."""
    unit: str = "line"
    spellings: dict[str, str] = field(default_factory=dict)
    """For each column of numbers or Booleans that was parsed from text, its cells joined by CELL_SEPARATOR."""
    notices: list[str] = field(default_factory=list)
    """What the user should know about how the file was read."""
    header_doubt: str = ""
    """The message for a header that may be a row of data, if it may be."""
    is_list: bool = False
    """Whether it is a plain list of paths and values, whose columns may have had no names."""
    label_names: dict[str, list[str]] = field(default_factory=dict)
    """For columns of class ids, the name that the file gives to each id."""
    item_names: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """The same for ids in lists, by column and by the member of its structs, or ""."""
    per_box: set[str] = field(default_factory=set)
    """The columns that came from beside the boxes in a column of objects."""

    def __len__(self) -> int:
        return len(self.numbers)

    def origin(self, row: int) -> str:
        """Where a user finds the row, for messages."""
        return f"{self.path}, {self.unit} {self.numbers[row]}"

    def texts(self, column: str) -> list[str | None]:
        """The cells as typed, for use as names: `1.10` is not `1.1`."""
        cells = self.columns[column]
        if column in self.spellings:
            typed = self.spellings[column].split(CELL_SEPARATOR)
            return [None if cell is None else text for cell, text in zip(cells, typed, strict=True)]
        return [cell if cell is None or type(cell) is str else as_text(cell) for cell in cells]

    def rename(self, names: Mapping[str, str]) -> None:
        """Give some columns new names."""
        self.label_names = {names.get(n, n): ids for n, ids in self.label_names.items() if n in self.columns}
        self.columns = {names.get(name, name): cells for name, cells in self.columns.items()}
        self.per_box = {names.get(name, name) for name in self.per_box}
        self.spellings = {names.get(name, name): texts for name, texts in self.spellings.items()}


def as_utf8(data: bytes, path: str) -> tuple[bytes, list[str]]:
    """A text table as UTF-8, and a notice if it was read as Windows-1252."""
    for start, kind in _OTHER_FILES.items():
        if data.startswith(start):
            raise DataError(f"{path} is {kind}, whatever its name says. Export or unpack it as plain text first.")
    text, encoding = decode_text(data, path)
    # Files joined with `cat` carry a byte order mark at each join. DOS tools end a file with Ctrl-Z.
    text = text.replace("\n\ufeff", "\n").removeprefix("\ufeff").removesuffix("\x1a")
    return text.encode(), encoding_notices(text, encoding, path)


def lines_of(data: bytes) -> io.TextIOWrapper:
    """The lines of UTF-8 text, which as bytes takes a quarter of the memory of a `StringIO`."""
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")


def as_text(cell: object) -> str:
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return str(cell)


def first_filled(cells: Iterable[Any]) -> Any:
    """The first cell that is not empty, or None."""
    return next((cell for cell in cells if cell is not None), None)


def shown(cell: object) -> str:
    """A cell, quoted and short enough for a message."""
    return shortened(repr(cell))


def looks_like_file(text: str) -> bool:
    return _MEDIA_NAME.search(text) is not None


def check_distinct(origin: str, names: Sequence[str]) -> None:
    if repeated := [name for name, uses in Counter(names).items() if uses > 1]:
        raise DataError(f"{origin}: the name {shown(repeated[0])} is used twice. Rename or remove one of them.")


def _number_pattern(mark: str, grouper: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{grouper}{_SPACERS}][0-9]{{3}})+"
    digits = rf"(?:(?:{_WHOLE}|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    return re.compile(rf"{_SIGN}(?:{digits}(?:[eE][-+]?[0-9]+)?|(?i:inf|infinity))")


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def add_typed_columns(table: Table, packed: dict[str, str], delimiter: str) -> None:
    """Fill `table.columns` from each column's packed cells, giving it the one type that loses nothing."""
    marks = {}
    for name, column in packed.items():
        if '="' in column:
            packed[name] = _EXCEL_TEXT.sub(r"\1", column)
        marks[name] = _decimal_marks(packed[name])
    proven = {found for found in marks.values() if len(found) == 1}
    for name in list(packed):
        column = packed.pop(name)
        cells = column.split(CELL_SEPARATOR)
        values: dict[str, Any] | None = None
        if marks[name]:
            if mark := _choose_mark(table, name, cells, marks[name], proven, delimiter):
                values = _numbers(list(set(cells) - EMPTY_AMONG_NUMBERS), mark)
        elif all(map(_BOOLEAN.fullmatch, _filled(cells))):
            values = {text: text.lower() == "true" for text in _filled(set(cells))}
        elif notice := _why_text(table, name, cells):
            table.notices.append(notice)
        if values is None:
            shared: dict[str, str | None] = dict.fromkeys(_ALWAYS_EMPTY)  # equal cells become one string
            table.columns[name] = list(map(shared.setdefault, cells, cells))
        else:
            table.spellings[name] = column
            table.columns[name] = list(map(values.get, cells))


def holds_no_words(column: str) -> bool:
    """Whether a packed column's cells are all numbers, all Booleans or all file names."""
    filled = list(_filled(column.split(CELL_SEPARATOR)))
    tests = (_INTEGER.fullmatch, _NUMBER["."].fullmatch, _NUMBER[","].fullmatch, _BOOLEAN.fullmatch, looks_like_file)
    return bool(filled) and any(all(map(test, filled)) for test in tests)


def _filled(cells: Iterable[str]) -> Iterator[str]:
    return filterfalse(EMPTY_AMONG_NUMBERS.__contains__, cells)


def _decimal_marks(column: str) -> str:
    """The decimal marks under which every cell is a number: none, one or both of "." and ","."""
    filled = list(_filled(set(column.split(CELL_SEPARATOR))))
    if all(map(_HEX_ID.fullmatch, filled)) and not all(map(str.isdigit, filled)):
        return ""
    if all(map(_DOTTED_ID.fullmatch, filled)):  # 10.100.200.201, a box such as 10,100,200,201, or no cells at all
        return ""
    return "".join(mark for mark, pattern in _NUMBER.items() if all(map(pattern.fullmatch, filled)))


def _choose_mark(
    table: Table, name: str, cells: list[str], marks: str, proven: Collection[str], delimiter: str
) -> str | None:
    """The column's decimal mark, or None if it must stay text. `proven` has the marks that other columns use."""
    if marks == ".":
        return marks
    row = _first(cells, {text for text in _filled(set(cells)) if "," in text or "." in text}.__contains__)
    if row is None:
        return "."
    cell = f"{table.origin(row)}: {shown(cells[row])} in column {name!r}"
    has_commas = any("," in text for text in cells)
    if delimiter == "," and has_commas:
        table.notices.append(
            f"{cell} may be a number or a list, so the column stays text. "
            "For numbers, use a decimal point and no thousands separator."
        )
        return None
    if marks == ",":
        if delimiter != ";":
            table.notices.append(f"{cell} was read as a number with a decimal comma.")
        return marks
    if not has_commas and delimiter != ";" and "," not in proven:
        return "."
    if len(proven) == 1 and (mark := next(iter(proven))) in cells[row]:
        return mark
    raise DataError(
        f"{cell} could be {cells[row].translate(_PLAIN['.']).replace('.', '')} or {cells[row].replace(',', '.')}. "
        "Save the table with commas between cells, decimal points and no thousands separators."
    )


def _numbers(typed: list[str], mark: str) -> dict[str, Any] | None:
    """The value of each text, or None where 64 bits would change one of them."""
    texts = typed
    if mark == "," or _NOT_PLAIN.search("".join(texts)):
        texts = [text.translate(_PLAIN[mark]) for text in texts]
    if all(map(_INTEGER.fullmatch, texts)):
        if max(map(len, texts)) > 20:
            return None
        integers = list(map(int, texts))
        return dict(zip(typed, integers, strict=True)) if min(integers) >= -(2**63) and max(integers) < 2**63 else None
    floats = list(map(float, texts))
    if max(map(abs, floats)) >= 2**53 and any(map(_is_changed, texts, floats)):
        return None
    return dict(zip(typed, floats, strict=True))


def _is_changed(text: str, value: float) -> bool:
    """Whether the float overflowed, or rounded a whole number."""
    if math.isinf(value):
        return "inf" not in text.lower()
    return _INTEGER.fullmatch(text) is not None and int(text) != value


def _why_text(table: Table, name: str, cells: list[str]) -> str | None:
    """A notice for a text column that the user may take for numbers, or for having empty cells."""
    numeric = re.compile(r"[-+$\u20ac\u00a3(]? ?[0-9][0-9.,]*([eE][-+]?[0-9]+)? ?[%$\u20ac\u00a3)]?").fullmatch
    sample = list(_filled(cells[:1000]))
    if sum(numeric(text) is not None for text in sample) * 2 > len(sample) and not all(map(_HEX_ID.fullmatch, sample)):
        row = _first(cells, lambda text: text not in EMPTY_AMONG_NUMBERS and not _NUMBER["."].fullmatch(text))
        if row is not None:
            return (
                f"{table.origin(row)}: {shown(cells[row])} is not a plain number, so column {name!r} stays text. "
                "Correct or empty such cells if it should hold numbers."
            )
    row = _first(cells, (EMPTY_AMONG_NUMBERS - _ALWAYS_EMPTY - {"none", "None"}).__contains__)
    if row is not None:
        return (
            f"{table.origin(row)}: {shown(cells[row])} is kept as text, like the rest of column {name!r}. "
            "Empty such cells if they mean that there is no value."
        )
    return None


def _first(cells: list[str], test: Callable[[str], bool]) -> int | None:
    return next(compress(count(), map(test, cells)), None)
