"""Reading CSV and TSV: finding the delimiter and the header, and splitting the rows into columns of text.

`csv.Sniffer` is not used, because it fails on a file of one column and on titles above the header.
"""

import csv
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from operator import itemgetter

from shardkit.errors import DataError
from shardkit.options.parsers import Stack
from shardkit.sources.files import check_field_count
from shardkit.sources.tables.stack import ROWS_AT_ONCE, Stacker, stacked_positions
from shardkit.sources.tables.types import (
    CELL_SEPARATOR,
    Table,
    add_typed_columns,
    check_distinct,
    holds_no_words,
    lines_of,
    looks_like_file,
    shown,
)

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_DECLARATION = re.compile(rb'"?sep=(.)"?[,;\t ]*(?:\r|\n|$)', re.I)
_LONGEST_CELL = 2**31 - 1
_DIGITS_ONLY = re.compile(r"[-+]?[0-9.,]*[0-9]")
_AMOUNT = re.compile(r"[-+]?[0-9][0-9.,]*$")
_UNIT = re.compile(r"[^0-9]+[23]?\W?$")
_TOTAL = re.compile(r"((grand )?totals?|sum|mean|average):?$", re.I)


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    """Counted from 1. All that is above it is a title."""
    names: list[str]
    resembles_data: bool
    is_row: bool = False
    """Whether the line is the first row of data, and the names are made up."""


@dataclass
class _Row:
    """One of the first rows, from which the delimiter and the header are found."""

    line: int
    cells: list[str]
    width: int
    """The number of cells, up to the last that is not empty."""
    above_gap: bool = False


class _QuotingError(DataError):
    pass


def read_csv(data: bytes, path: str, max_fields: int, stacks: Sequence[Stack] = (), is_list: bool = False) -> Table:
    """Parse UTF-8 `data`. A row that may not be a sample is kept, with a notice. A list needs no header."""
    # The default of 128 KB is less than a run-length mask or a document.
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    header = _find_header(data, path)
    if header.resembles_data and (is_list or _cannot_be_names(header.names, stacks)):
        names = [f"column{number}" for number in range(1, len(header.names) + 1)]
        header = replace(header, names=names, resembles_data=False, is_row=True)
    stacked = stacked_positions(Stacker(stack, header.names, Table(path, {}, ())) for stack in stacks)
    check_field_count(path, len(header.names) - len(stacked), max_fields)
    try:
        table, packed = _split(data, path, header, stacks, quoted=True)
    except _QuotingError:
        try:
            tidied = _without_spaces_after_quotes(data, header.delimiter)
            table, packed = _split(tidied, path, header, stacks, quoted=True)
        except _QuotingError:
            if header.delimiter != "\t":
                raise
            # Many tab-separated files have no quoting, so a quote in them is part of the text.
            table, packed = _split(data, path, header, stacks, quoted=False)
    if header.resembles_data or (is_list and not header.is_row):
        table.header_doubt = (
            f"{path}, line {header.line}: {shown(header.delimiter.join(header.names))} looks like data, not column "
            "names. If it is data, add a first line that names the columns, such as 'image,label'."
        )
        table.notices += [table.header_doubt] if header.resembles_data else []
    if not header.names[-1]:
        table.notices.append(
            f"{path}, line {header.line}: the last column has no name. If this line is a title, delete it."
        )
    if len(table) > 2 and packed:
        table.notices += _units_and_totals(table, list(packed.values()))
    if len(table):
        add_typed_columns(table, packed, header.delimiter)
    table.is_list = is_list and header.is_row
    if header.is_row and not is_list:
        table.notices.append(f"{path}: it has no header, so its columns are called column1..{header.names[-1]}.")
    return table


def has_delimiter(data: bytes) -> bool:
    """Whether one of the delimiters of CSV splits most of the first rows."""
    return any(_regularity(_first_rows(data, delimiter))[0] >= 0.5 for delimiter in _DELIMITERS)


def _cannot_be_names(cells: list[str], stacks: Sequence[Stack]) -> bool:
    """Whether the first line must be data: it is numbers with repeats, or --stack uses names such as column1."""
    by_position = any(re.match("column[0-9]+", item) for _, items, _ in stacks for item in items)
    return by_position or (len(set(cells)) < len(cells) and all(map(_AMOUNT.match, cells)))


def _find_header(data: bytes, path: str) -> _Header:
    if declared := _DECLARATION.match(data):
        delimiter = declared[1].decode()
        rows = _first_rows(data, delimiter)[1:]
    else:
        delimiter, rows = _find_delimiter(data, path)
    if not rows:
        raise DataError(f"{path} has only empty cells. Check that it was saved whole.")
    header, *body = rows[_header_position(rows) :]
    width = header.width
    if all(len(row.cells) == len(header.cells) for row in body):  # The last columns may have data and no name.
        width = max(row.width for row in (header, *body))
    first, *others = header.cells[:width]
    first = first.removeprefix("# ")  # as numpy.savetxt writes it
    return _Header(delimiter, header.line, [first, *others], _resembles_data(header, body))


def _first_rows(data: bytes, delimiter: str) -> list[_Row]:
    """The first rows that are not blank, as this delimiter splits them."""
    reader = csv.reader(lines_of(data), delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows: list[_Row] = []
    line = 1
    for record in reader:
        cells = [cell.strip() for cell in record]
        if any(cells):
            width = max(position for position, cell in enumerate(cells, 1) if cell)
            rows.append(_Row(line, cells, width))
        elif rows:
            rows[-1].above_gap = True
        if len(rows) == _SAMPLE_ROWS:
            break
        line = reader.line_num + 1
    return rows


def _find_delimiter(data: bytes, path: str) -> tuple[str, list[_Row]]:
    usual = "\t" if path.lower().endswith(".tsv") else ","
    samples = {delimiter: _first_rows(data, delimiter) for delimiter in _DELIMITERS}
    scores = {delimiter: _regularity(rows) for delimiter, rows in samples.items()}
    top = max(scores.values())
    best = [delimiter for delimiter, score in scores.items() if score == top]
    if top[0] < 0.5 or (usual == "\t" and usual in best):
        best = [usual]
    if len(best) > 1:
        raise DataError(
            f"{path}: the columns could be separated by {best[0]!r} or by {best[1]!r}. "
            f"Say which in a new first line, such as sep={best[1]}"
        )
    return best[0], samples[best[0]]


def _regularity(rows: list[_Row]) -> tuple[float, int]:
    """How well a delimiter fits: the share of rows that it splits, those as long as the header counting most."""
    if not rows:
        return 0.0, 0
    header, *body = rows[_header_position(rows) :]
    if len(header.cells) < 2:
        return 0.0, 0
    uneven = [row for row in body if not row.width <= header.width <= len(row.cells)]
    split_unevenly = sum(len(row.cells) > 1 for row in uneven)
    titles = len(rows) - len(body) - 1
    return (1 + len(body) - len(uneven) + 0.5 * split_unevenly + 0.49 * titles) / len(rows), header.width


def _header_position(rows: list[_Row]) -> int:
    """The first row after any titles: rows of one cell, and narrow rows that are comments or stand above a gap."""
    if sum(len(row.cells) > 1 for row in rows) * 2 < len(rows) and rows[-1].width == 1:
        return 0
    width = max(2, Counter(row.width for row in reversed(rows)).most_common(1)[0][0])
    first_wide = next((position for position, row in enumerate(rows) if row.width >= width), 0)
    wide_row_is_words = not any(map(_DIGITS_ONLY.fullmatch, rows[first_wide].cells))
    start = 0
    for position, row in enumerate(rows[:first_wide]):
        is_title = row.width == 1 or row.cells[0].startswith("#")
        if (row.above_gap and wide_row_is_words) or (is_title and position == start):
            start = position + 1
    # What follows a header of one name is data, though a delimiter in it may make it look wider.
    header, *body = rows[start:]
    return start if body and not _resembles_data(header, body) else 0


def _resembles_data(header: _Row, body: list[_Row]) -> bool:
    """Whether the header's cells are file names, or numbers or ids like those below them."""
    names = header.cells[: header.width]
    if any(map(looks_like_file, names)):
        return True
    named = [name for name in names if name]
    if named == [str(number) for number in range(len(named))] and (len(named) > 1 or not names[0]):
        return False  # pandas' default names
    outlines = [_outline(row.cells[: row.width]) for row in body]
    first = _outline(names)[0]
    if re.search("[0-9]", names[0]) and first != "0" and body and all(outline[0] == first for outline in outlines):
        return True
    numbers = [_DIGITS_ONLY.fullmatch(name) for name in names]
    return all(numbers) or (any(numbers) and _outline(names) in outlines)


def _outline(cells: list[str]) -> list[str]:
    """The cells with each number replaced by 0."""
    return [re.sub(r"-?[0-9][0-9.,]*", "0", cell) for cell in cells]


def _units_and_totals(table: Table, columns: list[str]) -> Iterator[str]:
    """Notices for a first row that may hold units, and a last row that may hold totals."""
    tops = [column.split(CELL_SEPARATOR, 2)[:2] for column in columns]
    units = [(first, second) for first, second in tops if first]
    are_units = units and all(_UNIT.match(first) and _AMOUNT.match(second) for first, second in units)
    if are_units and not tops[0][0] and tops[0][1]:
        yield (
            f"{table.origin(0)}: {shown(units[0][0])} looks like a unit or a second header. "
            "The row is kept; delete it if it is not a sample."
        )
    name, *amounts = list(filter(None, (column[column.rfind(CELL_SEPARATOR) + 1 :] for column in columns))) or [""]
    if _TOTAL.match(name) and amounts and all(map(_AMOUNT.match, amounts)):
        yield (
            f"{table.origin(len(table) - 1)}: the last row, {shown(name)}, looks like a summary of the others. "
            "It is kept; delete it if it is not a sample."
        )


def _without_spaces_after_quotes(data: bytes, delimiter: str) -> bytes:
    edge = re.escape(delimiter.encode()) + rb"\r\n"
    return re.sub(rb'(?<![^%b]) *("(?:[^"]++|"")*+") *(?![^%b])' % (edge, edge), rb"\1", data)


def _split(
    data: bytes, path: str, header: _Header, stacks: Sequence[Stack], *, quoted: bool
) -> tuple[Table, dict[str, str]]:
    """A table with only its stacked columns, and each other column's cells packed into a string."""
    lines = array("q")
    table = Table(path, {}, lines)
    if titles := [line.strip() for line in islice(lines_of(data), header.line - 1) if _is_title(line)]:
        table.notices.append(f"{path}: the header is on line {header.line}; {shown(titles[0])} is left out.")
    stackers = [Stacker(stack, header.names, table) for stack in stacks]
    chunks: dict[int, list[str]] = {position: [] for position in range(len(header.names))}
    for position in stacked_positions(stackers):
        del chunks[position]
    header_copies: set[int] = set()
    rows = _rows(_records(data, path, header, quoted), header, table, lines, header_copies)
    while chunk := list(islice(rows, ROWS_AT_ONCE)):
        for position, column in chunks.items():
            column.append(CELL_SEPARATOR.join(map(itemgetter(position), chunk)))
        for stacker in stackers:
            stacker.add(chunk)
    positions = list(chunks)
    columns = [CELL_SEPARATOR.join(chunks.pop(position)) for position in positions]
    if header_copies:
        columns = _settle_header_copies(table, header.names, columns, header_copies)
    named = [
        (header.names[position] or f"column{position + 1}", column)
        for position, column in zip(positions, columns, strict=True)
        if header.names[position] or column.strip(CELL_SEPARATOR)
    ]
    check_distinct(f"{path}, line {header.line}", [name for name, _ in named])
    for stacker in stackers if lines else ():
        stacker.finish()
    return table, dict(named)


def _settle_header_copies(table: Table, names: list[str], columns: list[str], copies: set[int]) -> list[str]:
    """Keep the rows that equal the header, unless they stand among numbers or file names, as in joined files."""
    found = f"{table.origin(min(copies))}: the row repeats the header ({len(copies):,} such in all)."
    is_other = [row not in copies for row in range(len(table))]
    others = [CELL_SEPARATOR.join(compress(column.split(CELL_SEPARATOR), is_other)) for column in columns]
    names_are_words = not all(_DIGITS_ONLY.fullmatch(name) for name in names if name)
    if names_are_words and any(map(holds_no_words, others)):
        table.notices.append(f"{found} Such rows are left out.")
        table.numbers = array("q", compress(table.numbers, is_other))
        return others
    table.notices.append(f"{found} Such rows are kept; delete them if they are not samples.")
    return columns


def _is_title(line: str) -> bool:
    return re.match(r'[\s,;|"]*(sep=.*\s*)?$', line, re.I) is None


def _records(data: bytes, path: str, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """The first line and the trimmed cells of each record below the header that is not blank."""
    reader = csv.reader(
        islice(lines_of(data), header.line - 1, None),
        delimiter=header.delimiter,
        skipinitialspace=header.delimiter != " ",
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line = header.line
    try:
        for record in reader:
            cells = list(map(str.strip, record))
            if any(cells) and (line > header.line or header.is_row):
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        text = next(islice(lines_of(data), line - 1, None), "").strip()
        raise _QuotingError(
            f"{path}, line {line}: a quoted cell in {shown(text)} is not closed properly. "
            'Close the quote, and write a quote inside a cell as "".'
        ) from error


def _rows(
    records: Iterator[tuple[int, list[str]]], header: _Header, table: Table, lines: "array[int]", copies: set[int]
) -> Iterator[list[str]]:
    """Each record at the header's width. Its line goes into `lines`, and its row into `copies` if it is the header."""
    width = len(header.names)
    short = array("q")
    for line, cells in records:
        if len(cells) != width:
            if any(cells[width:]):
                raise DataError(
                    f"{table.path}, line {line}: {shown(header.delimiter.join(cells))} has {len(cells)} cells, but "
                    f"the header on line {header.line} names {width}. Put quotes around cells that contain "
                    f"{header.delimiter!r}, name every column, and delete any title above the header."
                )
            if len(cells) < width:
                short.append(line)
            cells = (cells + [""] * width)[:width]
        if cells == header.names:
            copies.add(len(lines))
        lines.append(line)
        yield cells
    if short and short[0] == lines[-1]:
        raise DataError(
            f"{table.path}, line {short[0]}: the last row has fewer cells than the header's {width}, so it is a "
            "footer or the file is cut short. Complete the row or delete it."
        )
    if short:
        table.notices.append(
            f"{table.path}, line {short[0]}: the row has fewer cells than the header's {width} "
            f"({len(short):,} such in all). The last cells were taken as empty."
        )
