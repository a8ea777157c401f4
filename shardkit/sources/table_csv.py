"""Split a CSV or TSV file into columns of text, and have them typed."""

import csv
import re
from array import array
from collections.abc import Iterator
from itertools import islice

from shardkit.errors import DataError
from shardkit.sources.table_layout import Layout, find_layout, lines_of
from shardkit.sources.table_model import CELL_SEPARATOR, Table, check_distinct, check_width, shown
from shardkit.sources.table_types import add_typed_columns

_CHUNK_ROWS = 256  # few enough that rows die young, which spares the garbage collector
_LONGEST_CELL = 2**31 - 1
_AMOUNT = re.compile(r"[-+]?[0-9][0-9.,]*$")
_UNIT = re.compile(r"[^0-9]+[23]?\W?$")
_TOTAL = re.compile(r"((grand )?totals?|sum|mean|average):?$", re.I)


class _QuotingError(DataError):
    pass


def read_csv(data: bytes, path: str, max_fields: int) -> Table:
    # The default of 128 KB is less than a run-length mask or a document.
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    layout = find_layout(data, path)
    check_width(path, len(layout.names), max_fields)
    try:
        table, packed = _split(data, path, layout, quoted=True)
    except _QuotingError:
        try:
            table, packed = _split(_without_spaces_after_quotes(data, layout.delimiter), path, layout, quoted=True)
        except _QuotingError:
            if layout.delimiter != "\t":
                raise
            # Many tab-separated files have no quoting, so a quote in them is part of the text.
            table, packed = _split(data, path, layout, quoted=False)
    if len(table) > 2:
        _check_ends(table, list(packed.values()))
    if len(table):
        add_typed_columns(table, packed, layout.delimiter)
    return table


def _check_ends(table: Table, columns: list[str]) -> None:
    """Refuse a row of units under the header and a row of totals at the bottom, which would become samples."""
    tops = [column.split(CELL_SEPARATOR, 2)[:2] for column in columns]
    units = [(first, second) for first, second in tops if first]
    if not tops[0][0] and tops[0][1] and all(_UNIT.match(first) and _AMOUNT.match(second) for first, second in units):
        raise DataError(
            f"{table.origin(0)}: {shown(units[0][0])} looks like a unit or a second header, not data. Delete the row."
        )
    name, *amounts = filter(None, (column[column.rfind(CELL_SEPARATOR) + 1 :] for column in columns))
    if _TOTAL.match(name) and amounts and all(map(_AMOUNT.match, amounts)):
        column = next(column for column in columns if column.endswith(CELL_SEPARATOR + name))
        if column.split(CELL_SEPARATOR).count(name) == 1:
            raise DataError(
                f"{table.origin(len(table) - 1)}: the last row, {shown(name)}, looks like a summary of the others. "
                "Delete it, or move it up if it is a sample."
            )


def _without_spaces_after_quotes(data: bytes, delimiter: str) -> bytes:
    edge = re.escape(delimiter.encode()) + rb"\r\n"
    return re.sub(rb'(?<![^%b]) *("(?:[^"]++|"")*+") *(?![^%b])' % (edge, edge), rb"\1", data)


def _split(data: bytes, path: str, layout: Layout, *, quoted: bool) -> tuple[Table, dict[str, str]]:
    """A table with no columns yet, and each column's cells packed into a string."""
    lines = array("q")
    table = Table(path, {}, lines)
    if titles := [line.strip() for line in islice(lines_of(data), layout.header_line - 1) if _is_title(line)]:
        table.notices.append(f"{path}: the header is on line {layout.header_line}; {shown(titles[0])} is left out.")
    chunks: list[list[str]] = [[] for _ in layout.names]
    rows = _rows(_records(data, path, layout, quoted), layout, table, lines)
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        for column, cells in zip(chunks, zip(*chunk, strict=True), strict=True):
            column.append(CELL_SEPARATOR.join(cells))
    named = []
    for number, (name, column) in enumerate(zip(layout.names, chunks, strict=True), 1):
        packed = CELL_SEPARATOR.join(column)
        column.clear()
        if name or packed.strip(CELL_SEPARATOR):
            named.append((name or f"column{number}", packed))
    check_distinct(f"{path}, line {layout.header_line}", [name for name, _ in named])
    return table, dict(named)


def _is_title(line: str) -> bool:
    return re.match(r'[\s,;|"]*(sep=.*\s*)?$', line, re.I) is None


def _records(data: bytes, path: str, layout: Layout, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """The first line and the trimmed cells of each record below the header that is not blank."""
    reader = csv.reader(
        islice(lines_of(data), layout.header_line - 1, None),
        delimiter=layout.delimiter,
        skipinitialspace=layout.delimiter != " ",
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line = layout.header_line
    try:
        for record in reader:
            cells = list(map(str.strip, record))
            if any(cells) and line > layout.header_line:
                yield line, cells
            line = layout.header_line + reader.line_num
    except csv.Error as error:
        text = next(islice(lines_of(data), line - 1, None), "").strip()
        raise _QuotingError(
            f"{path}, line {line}: a quoted cell in {shown(text)} is not closed properly. "
            'Close the quote, and write a quote inside a cell as "".'
        ) from error


def _rows(
    records: Iterator[tuple[int, list[str]]], layout: Layout, table: Table, lines: "array[int]"
) -> Iterator[list[str]]:
    """Each record at the header's width. Their line numbers are added to `lines`."""
    width = len(layout.names)
    short = array("q")
    for line, cells in records:
        if len(cells) != width:
            if any(cells[width:]):
                raise DataError(
                    f"{table.path}, line {line}: {shown(layout.delimiter.join(cells))} has {len(cells)} cells, but "
                    f"the header on line {layout.header_line} names {width}. Put quotes around cells that contain "
                    f"{layout.delimiter!r}, name every column, and delete any title above the header."
                )
            if len(cells) < width:
                short.append(line)
            cells = (cells + [""] * width)[:width]
        if cells != layout.names:  # files joined with `cat` repeat their header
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
