"""Reading JSON and JSON Lines, in the shapes that people give to a table."""

import json
import math
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any

from shardkit.errors import DataError
from shardkit.sources.files import check_field_count
from shardkit.sources.layout.splits import is_split_word
from shardkit.sources.samples import is_too_deep
from shardkit.sources.tables.types import Table, as_text, check_distinct, first_filled, lines_of, looks_like_file, shown

_SCALARS = {str, int, float, bool}


class _RepeatedKeyError(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise _RepeatedKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def read_json(data: bytes, path: str, max_fields: int, max_depth: int) -> Table:
    if _is_one_value_a_line(data, path):
        lines = array("q")
        table = Table(path, _gather(_parse_lines(data, path, lines), path, max_fields), lines)
    else:
        columns = _document_columns(_parse(data.decode(), path, None), path, max_fields)
        table = Table(path, columns, range(1, len(next(iter(columns.values()), ())) + 1), "record")
        if _are_splits(columns):
            table.notices.append(
                f"{path}: the lists {', '.join(columns)} are read as columns, side by side. "
                "If they are splits, save a file for each."
            )
    check_field_count(path, len(table.columns), max_fields)
    check_distinct(path, [name.strip() for name in table.columns])
    table.columns = {name.strip(): _one_type(table, name, cells, max_depth) for name, cells in table.columns.items()}
    return table


def _is_one_value_a_line(data: bytes, path: str) -> bool:
    """Whether the file is JSON Lines. The content decides, since each kind often has the other's suffix."""
    lines = (line.strip() for line in lines_of(data) if not line.isspace())
    first = next(lines, "")
    named_so = not path.lower().endswith(".json")
    if next(lines, None) is None:
        return named_so and not first.startswith("[")
    try:
        _DECODER.decode(first)
    except (ValueError, RecursionError):
        return named_so and not first.startswith("[") and first != "{"
    return True


def _parse_lines(data: bytes, path: str, lines: "array[int]") -> Iterator[Any]:
    for number, line in enumerate(lines_of(data), 1):
        if not line.isspace():
            lines.append(number)
            yield _parse(line.strip(), path, number)


def _parse(text: str, path: str, line: int | None) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        nearby = text[max(0, error.pos - 25) : error.pos + 25]
        raise DataError(
            f"{path}, line {line or error.lineno}: this is not valid JSON ({error.msg.lower()}) near {nearby!r}. "
            "JSON needs double quotes and allows no comments or trailing commas; check too that the file is whole."
        ) from error
    except (ValueError, RecursionError) as error:
        origin = f"{path}, line {line}" if line else path
        if isinstance(error, _RepeatedKeyError):
            problem = f"an object has the key {shown(error.args[0])} twice. Rename or remove one of them."
        elif isinstance(error, RecursionError):
            problem = "values are nested too deeply to be read. Flatten them."
        else:
            problem = "a number has thousands of digits. Put quotes around it."
        raise DataError(f"{origin}: {problem}") from error


def _gather(records: Iterable[Any], path: str, max_fields: int) -> dict[str, list[Any]]:
    """Columns from records whose keys may differ. Bare strings are file names."""
    columns: dict[str, list[Any]] = {}
    kind = None
    for row, record in enumerate(records):
        kind = kind or type(record)
        if type(record) is not kind or kind not in (dict, str):
            raise DataError(
                f"{path}, record {row + 1}: {shown(record)} cannot be a row. Make every row an object, such as "
                '{"image": "a.jpg", "label": "cat"}, or every row a file name.'
            )
        members = record if kind is dict else {"file": record}
        for name, value in members.items():
            if name not in columns:
                check_field_count(path, len(columns) + 1, max_fields)
                columns[name] = [None] * row
            columns[name].append(value)
        if len(members) < len(columns):
            for name in columns.keys() - members.keys():
                columns[name].append(None)
    return columns


def _document_columns(document: Any, path: str, max_fields: int) -> dict[str, list[Any]]:
    if not isinstance(document, dict):
        return _gather(document if isinstance(document, list) else [document], path, max_fields)
    if {"columns", "data"} <= document.keys() <= {"columns", "data", "index"}:
        return _from_rows(document["columns"], document["data"], path)
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if lists and not all(map(looks_like_file, document)):
        return _from_lists(lists, len(lists) == len(document), path, max_fields)
    values = list(document.values())
    if not all(isinstance(value, dict) for value in values):
        if len(values) == 1 or all(map(looks_like_file, document)) or len(set(map(type, values))) == 1:
            return {"id": list(document), "value": values}
        return _gather([document], path, max_fields)
    if _is_pandas_columns(document):
        return {name: [column[row] for row in values[0]] for name, column in document.items()}
    columns = _gather(values, path, max_fields)
    key_name = "id"
    while key_name in columns:
        key_name = "_" + key_name
    return {key_name: list(document), **columns}


def _is_pandas_columns(document: dict[str, dict[str, Any]]) -> bool:
    """Whether this is `DataFrame.to_json()`: for each column, its cells by row number."""
    rows = next(iter(document.values()), {}).keys()
    if not rows or not all(map(str.isdigit, rows)) or any(map(looks_like_file, document)):
        return False
    return all(column.keys() == rows for column in document.values())


def _from_rows(names: Any, rows: Any, path: str) -> dict[str, list[Any]]:
    lists = isinstance(names, list) and isinstance(rows, list)
    if not lists or any(not isinstance(row, list) or len(row) != len(names) for row in rows):
        raise DataError(f'{path}: each row of "data" must be a list as long as "columns". Export the table again.')
    check_distinct(path, list(map(str, names)))
    return {str(name): [row[position] for row in rows] for position, name in enumerate(names)}


def _are_splits(names: Collection[str]) -> bool:
    return len(names) > 1 and all(map(is_split_word, names))


def _from_lists(lists: dict[str, list[Any]], alone: bool, path: str, max_fields: int) -> dict[str, list[Any]]:
    """Columns from the lists in a JSON object. `alone` says that it has no other members, such as a version."""
    records = [name for name, cells in lists.items() if cells and all(isinstance(cell, dict) for cell in cells)]
    others = [cells for name, cells in lists.items() if name not in records]
    even = len(set(map(len, lists.values()))) == 1
    has_files = any(isinstance(cell, str) and looks_like_file(cell) for cell in chain(*others))
    splits = _are_splits(lists) and (records or has_files)
    if even and not splits and (not records or (alone and len(records) < len(lists))):
        return lists
    if len(records) == 1 and not splits and not has_files:
        return _gather(lists[records[0]], path, max_fields)
    sizes = ", ".join(f"{name!r} ({len(cells):,})" for name, cells in list(lists.items())[:6])
    raise DataError(
        f"{path} holds several lists that are not the columns of one table: {sizes}. "
        "Save one list with a record for each sample, or a file for each split."
        + (" If it is COCO's, add --annotations coco." if "images" in lists else "")
    )


def _one_type(table: Table, name: str, cells: list[Any], max_depth: int) -> list[Any]:
    """A column's cells, brought to one type."""
    kinds = set(map(type, cells))
    if float in kinds:  # pandas writes NaN for an empty cell of any type
        cells = [None if type(cell) is float and math.isnan(cell) else cell for cell in cells]
        kinds = set(map(type, cells))
    if str in kinds and len(kinds - {type(None)}) > 1:
        cells = [None if cell == "" else cell for cell in cells]
        kinds = set(map(type, cells))
    kinds.discard(type(None))
    if kinds <= _SCALARS:
        return _one_scalar_type(table, name, cells, kinds)
    if len(kinds) > 1:
        first = first_filled(cells)
        row = next(row for row, cell in enumerate(cells) if cell is not None and type(cell) is not type(first))
        raise DataError(
            f"{table.origin(row)}: {name!r} is {shown(cells[row])} here but {shown(first)} earlier. "
            "Give it the same type in every record, or null."
        )
    for row, cell in enumerate(cells):
        if is_too_deep([cell], max_depth):
            raise DataError(
                f"{table.origin(row)}: {name!r} is nested more than {max_depth} deep. "
                "Flatten it, or raise the limit with --max-json-depth."
            )
    return cells


def _one_scalar_type(table: Table, name: str, cells: list[Any], kinds: set[type]) -> list[Any]:
    limit = 2**53 if float in kinds else 2**63
    fits = int not in kinds or all(-limit <= cell < limit for cell in cells if type(cell) is int)
    if fits and len(kinds) <= 1:
        return cells
    if fits and kinds == {int, float}:
        return [None if cell is None else float(cell) for cell in cells]
    if fits:
        row = next(row for row, cell in enumerate(cells) if type(cell) is (str if str in kinds else bool))
        table.notices.append(
            f"{table.origin(row)}: {name!r} is {shown(cells[row])} here and of another type elsewhere, so the "
            "column is read as text. Give it one type, or null, in every record."
        )
    return [None if cell is None else as_text(cell) for cell in cells]
