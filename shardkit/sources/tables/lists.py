"""Reading the plain lists that come with datasets: on each line a path and its values, often with no header."""

import re
from array import array
from collections.abc import Collection, Sequence
from itertools import islice, takewhile

from shardkit.errors import DataError
from shardkit.sources.files import base_name, check_field_count, stem
from shardkit.sources.tables.stack import ROWS_AT_ONCE
from shardkit.sources.tables.types import (
    CELL_SEPARATOR,
    Table,
    add_typed_columns,
    check_distinct,
    lines_of,
    shown,
)

FILE_COLUMN = "file_name"
"""What a list's column of paths is called where no header names it."""
_LINES_TRIED = 200
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_CELL = re.compile(r'"([^"]*)"(?!\S)|(\S+)')


class ListReader:
    """Splits lines at spaces, except inside a path, whose end is known by its suffix."""

    def __init__(self, suffixes: Collection[str]) -> None:
        ending = f"(?:{'|'.join(map(re.escape, suffixes))})"
        self._suffixes = tuple(suffixes)
        self._path_then_space = re.compile(rf'^[^,;|\t]*?{ending}"? +[^\s,;|]', re.IGNORECASE)
        self._path_end = re.compile(rf"{ending}(?!\S)", re.IGNORECASE)

    def has_spaces_after_paths(self, data: bytes) -> bool:
        """Whether most lines have values after a path with only spaces between, as no CSV file does."""
        lines = [line for line in islice(lines_of(data), _LINES_TRIED) if line.strip()][-_LINES_TRIED // 2 :]
        return 2 * sum(map(bool, map(self._path_then_space.match, lines))) >= len(lines)

    def read(self, data: bytes, path: str, max_fields: int) -> Table:
        numbered = [(number, text) for number, line in enumerate(lines_of(data), 1) if (text := line.strip())]
        while len(numbered) > 1 and numbered[0][1].startswith("#") and not self._path_end.search(numbered[0][1]):
            del numbered[0]
        stated = None
        if len(numbered) > 1 and numbered[0][1].isdecimal() and not numbered[1][1].isdecimal():
            stated = numbered.pop(0)[1]
        header = numbered.pop(0)[1].split() if self._is_header([text for _, text in numbered[:2]]) else []
        table = Table(path, {}, array("q", (number for number, _ in numbered)), is_list=True)
        if stated and int(stated) != len(table):
            table.notices.append(
                f"{path}: it starts with the count {stated}, but has {len(table):,} rows. Is it whole?"
            )
        lines = [text for _, text in numbered]
        has_ids = all(re.match(r"[0-9]+\s+\S", line) for line in lines)
        columns = _columns(table, [CELL_SEPARATOR.join(self._cells(line, has_ids)) for line in lines], header)
        check_field_count(path, len(columns), max_fields)
        names = self._names(columns, header, table)
        check_distinct(path, names)
        add_typed_columns(table, dict(zip(names, columns, strict=True)), ",")
        return table

    def _is_header(self, lines: list[str]) -> bool:
        """Whether the first of two lines is all words, and the second is not."""
        is_data = [bool(self._path_end.search(line) or any(map(_NUMBER.fullmatch, line.split()))) for line in lines]
        return is_data == [False, True] and "/" not in lines[0].split()[0]

    def _cells(self, line: str, has_ids: bool) -> list[str]:
        if '"' in line:
            return [quoted or plain for quoted, plain in _CELL.findall(line)]
        cells = line.split()
        if cells[has_ids].lower().endswith(self._suffixes):
            return cells
        number, rest = line.split(maxsplit=1) if has_ids else ("", line)
        if not (end := self._path_end.search(rest)):
            return cells
        return [*number.split(), rest[: end.end()], *rest[end.end() :].split()]

    def _names(self, columns: list[str], header: list[str], table: Table) -> list[str]:
        if len(header) == len(columns) - 1:  # As R writes a table, and as CelebA's attributes come.
            return [FILE_COLUMN, *header]
        if header and len(header) != len(columns):
            raise DataError(
                f"{table.origin(0)}: the row has {len(columns)} cells between spaces, but the header above it names "
                f"{len(header)}. Name every column, and delete any title."
            )
        return header or [f"column{number}" for number in range(1, len(columns) + 1)]

    def name_columns(self, table: Table) -> None:
        """In a list with no header, name the paths, an `id` that counts the rows, and a lone value as the `label`."""
        if not table.is_list or next(iter(table.columns)) != "column1":
            return
        firsts = {name: cells[0] for name, cells in table.columns.items()}
        paths = [name for name, cell in firsts.items() if isinstance(cell, str) and self._path_end.search(cell)]
        names = dict.fromkeys(paths[:1] or (["column1"] if isinstance(firsts["column1"], str) else []), FILE_COLUMN)
        if len(firsts) > 1 and type(firsts["column1"]) is int and len(set(table.columns["column1"])) == len(table):
            names["column1"] = "id"
        others = [name for name in firsts if name not in names]
        if names and len(others) == 1 and others[0] not in paths:
            names[others[0]] = "label"
        table.rename(names)


def _columns(table: Table, rows: list[str], header: list[str]) -> list[str]:
    """Each column's packed cells. Where rows differ in width, the words at their end are one cell: a class's name."""
    widths = [row.count(CELL_SEPARATOR) + 1 for row in rows]
    width = min(widths)
    if max(widths) > width:
        width = max(width, len(header)) if header else max(2, min(width, _first_words(rows) + 1))
        for number, row in enumerate(rows):
            *cells, last = row.split(CELL_SEPARATOR, width - 1)
            words = last.split(CELL_SEPARATOR)
            if widths[number] < width or (len(words) > 1 and all(map(_NUMBER.fullmatch, words))):
                short, long = widths.index(min(widths)), widths.index(max(widths))
                raise DataError(
                    f"{table.origin(short)}: {shown(rows[short].replace(CELL_SEPARATOR, ' '))} has {widths[short]} "
                    f"cells between spaces, but line {table.numbers[long]} has {widths[long]}. Check that the file "
                    "is whole, and put quotes around a cell that contains spaces."
                )
            rows[number] = CELL_SEPARATOR.join([*cells, " ".join(words)])
    chunks: list[list[str]] = [[] for _ in range(width)]
    for start in range(0, len(rows), ROWS_AT_ONCE):
        cells = CELL_SEPARATOR.join(rows[start : start + ROWS_AT_ONCE]).split(CELL_SEPARATOR)
        for position, column in enumerate(chunks):
            column.append(CELL_SEPARATOR.join(cells[position::width]))
    return [CELL_SEPARATOR.join(column) for column in chunks]


def _first_words(rows: list[str]) -> int:
    """The position of the first column after the first that holds a word: something that is no number and no path."""
    tried = zip(*(row.split(CELL_SEPARATOR)[1:] for row in rows[:_LINES_TRIED]), strict=False)
    plain = takewhile(lambda cells: all(_NUMBER.fullmatch(cell) or "." in cell[:-1] for cell in cells), tried)
    return 1 + len(list(plain))


def add_folders(table: Table) -> None:
    """Add the column `folder`: the name of the folder that each of a list's paths lies in."""
    key = FILE_COLUMN if FILE_COLUMN in table.columns else next(iter(table.columns))
    paths = ((text or "").replace("\\", "/") for text in table.texts(key))
    table.columns.setdefault("folder", [base_name(path.rpartition("/")[0]) or None for path in paths])


def side_by_side(tables: Sequence[Table]) -> Table | None:
    """Lists whose first columns hold the same keys, as one table. A column with no header is named after its list."""
    if len(tables) < 2 or not all(table.is_list for table in tables):
        return None
    keys = [table.texts(next(iter(table.columns))) for table in tables]
    if any(len(own) != len(set(own)) or set(own) != set(keys[0]) for own in keys):
        return None
    joined = Table(tables[0].path, {}, tables[0].numbers, is_list=True)
    for table, own in zip(tables, keys, strict=True):
        rows = {key: row for row, key in enumerate(own)}
        order, title = [rows[key] for key in keys[0]], stem(base_name(table.path))
        for name in list(table.columns)[table is not tables[0] :]:
            is_taken = name in joined.columns or re.fullmatch("column[0-9]+", name)
            new = title if name == "label" else f"{title}_{name}" if is_taken else name
            check_distinct(table.path, [*joined.columns, new])
            joined.columns[new] = [table.columns[name][row] for row in order]
            if name in table.spellings:
                typed = table.spellings[name].split(CELL_SEPARATOR)
                joined.spellings[new] = CELL_SEPARATOR.join([typed[row] for row in order])
        joined.notices += table.notices
    return joined
