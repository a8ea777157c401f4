"""Find the delimiter and the header of a CSV or TSV file from its first rows."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from shardkit.errors import DataError
from shardkit.sources.table_model import looks_like_file, shown

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_DECLARATION = re.compile(rb'"?sep=(.)"?[,;\t ]*(?:\r|\n|$)', re.I)


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header_line: int
    """Counted from 1. All that is above it is a title."""
    names: list[str]


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]
    width: int
    """The number of cells, up to the last that is not empty."""
    above_gap: bool


def lines_of(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")


def find_layout(data: bytes, path: str) -> Layout:
    if declared := _DECLARATION.match(data):
        delimiter = declared[1].decode()
        rows = _first_rows(data, delimiter)[1:]
    else:
        delimiter, rows = _find_delimiter(data, path)
    if not rows:
        raise DataError(f"{path} has only empty cells. Check that it was saved whole.")
    header, *body = rows[_header_position(rows) :]
    names = header.cells[: header.width]
    if _is_data(names, body):
        raise DataError(
            f"{path}, line {header.line}: {shown(delimiter.join(names))} looks like data, not column names. "
            "Add a first line that names the columns, such as 'image,label'."
        )
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes it
    return Layout(delimiter, header.line, names)


def _first_rows(data: bytes, delimiter: str) -> list[_Row]:
    reader = csv.reader(lines_of(data), delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows: list[_Row] = []
    line = 1
    for record in reader:
        cells = [cell.strip() for cell in record]
        if any(cells):
            width = max(position for position, cell in enumerate(cells, 1) if cell)
            rows.append(_Row(line, cells, width, above_gap=False))
        elif rows:
            rows[-1] = _Row(rows[-1].line, rows[-1].cells, rows[-1].width, above_gap=True)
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
    if header.width < 2:
        return 0.0, 0
    fitting = sum(1 if row.width <= header.width <= len(row.cells) else 0.5 * (len(row.cells) > 1) for row in body)
    titles = len(rows) - len(body) - 1
    return (1 + fitting + 0.49 * titles) / len(rows), header.width


def _header_position(rows: list[_Row]) -> int:
    """Pass over titles: rows of one cell, and narrow rows that are comments or stand above a blank line."""
    if sum(len(row.cells) > 1 for row in rows) * 2 < len(rows) and rows[-1].width == 1:
        return 0
    width = max(2, Counter(row.width for row in reversed(rows)).most_common(1)[0][0])
    first_wide = next((position for position, row in enumerate(rows) if row.width >= width), 0)
    start = 0
    for position, row in enumerate(islice(rows, first_wide)):
        is_title = row.width == 1 or row.cells[0].startswith("#")
        if (row.above_gap and not any(map(_has_digits_only, rows[first_wide].cells))) or (
            is_title and position == start
        ):
            start = position + 1
    # What follows a header of one name is data, though a comma in it may make it look wider.
    return 0 if start and _is_data(rows[start].cells[: rows[start].width], rows[start + 1 :]) else start


def _has_digits_only(cell: str) -> bool:
    return re.fullmatch(r"[-+]?[0-9.,]*[0-9]", cell) is not None


def _is_data(names: list[str], body: list[_Row]) -> bool:
    if any(map(looks_like_file, names)):
        return True
    named = [name for name in names if name]
    if named == [str(number) for number in range(len(named))] and (len(named) > 1 or not names[0]):
        return False  # pandas' default names
    outlines = [_outline(row.cells[: row.width]) for row in body]
    first = _outline(names)[0]
    if re.search("[0-9]", names[0]) and first != "0" and body and all(outline[0] == first for outline in outlines):
        return True  # an id like those below it
    return all(map(_has_digits_only, names)) or (any(map(_has_digits_only, names)) and _outline(names) in outlines)


def _outline(cells: list[str]) -> list[str]:
    return [re.sub(r"-?[0-9][0-9.,]*", "0", cell) for cell in cells]
