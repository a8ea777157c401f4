"""--stack: making one array a row from many columns of numbers, or from one cell that holds them all."""

import math
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DataError, UsageError
from shardkit.options.parsers import Stack
from shardkit.sources.columns import span_of
from shardkit.sources.tables.types import EMPTY_AMONG_NUMBERS, Table, shown

ROWS_AT_ONCE = 256
"""Few enough that the rows' cells die young, which spares the garbage collector."""
_INTEGER_TYPES = (np.uint8, np.int16, np.uint16, np.int32, np.int64)
_FEWEST_PIXELS = 64
_NUMBERS_IN_TEXT = re.compile(r"\[? *[-+.0-9e]+(?:[, ]+[-+.0-9e]+)* *\]?")


class Stacker:
    """Gathers one --stack of a table, some rows at a time, so that its cells are never all held as text."""

    def __init__(self, stack: Stack, names: Sequence[str], table: Table) -> None:
        self.name, items, self._shape = stack
        self.positions = [position for item in items for position in span_of(item, names, "--stack", table.path)]
        self._names, self._table = [names[position] for position in self.positions], table
        self._width = math.prod(self._shape) if self._shape else len(self._names) if len(self._names) > 1 else None
        if len(self._names) not in (1, self._width):
            raise UsageError(
                f"--stack {self.name}: that is {len(self._names):,} columns of {table.path}, but the shape holds "
                f"{self._width:,} values. Correct the columns or the shape."
            )
        if self.name in names and names.index(self.name) not in self.positions:
            raise UsageError(f"--stack {self.name}: {table.path} has such a column already. Choose another name.")
        self._blocks: list[NDArray[Any]] = []
        self._is_present: list[bool] = []

    def add(self, rows: Sequence[Sequence[Any]]) -> None:
        """Take in the next rows, each with all its cells."""
        first, rows = len(self._is_present), list(map(itemgetter(*self.positions), rows))
        if len(self._names) == 1:
            rows = list(map(_values_in, rows))
        self._is_present += [len(row) > 0 for row in rows]
        numbered = {first + number: row for number, row in enumerate(rows) if len(row)}
        for number, row in numbered.items():
            self._width = self._width or len(row)
            if len(row) != self._width:
                raise DataError(
                    f"{self._table.origin(number)}: {self._names[0]!r} holds {len(row):,} values, and --stack "
                    f"{self.name} needs {self._width:,} in every row. Correct the row or the shape."
                )
        if numbered:
            self._blocks.append(_narrowed(self._numbers(numbered)))

    def _numbers(self, rows: dict[int, Sequence[Any]]) -> NDArray[Any]:
        try:
            block = _parsed(list(rows.values()))
            if block.shape == (len(rows), self._width) and block.dtype.kind in "biuf":
                return block
        except (TypeError, ValueError):
            pass  # Cell by cell, the gap or the fault is found.
        return np.array([[self._number(row, *cell) for cell in enumerate(cells)] for row, cells in rows.items()])

    def _number(self, row: int, position: int, cell: Any) -> float:
        try:
            return math.nan if cell is None or cell in EMPTY_AMONG_NUMBERS else float(cell)
        except (TypeError, ValueError):
            raise DataError(
                f"{self._table.origin(row)}: {shown(cell)} in the column {self._names[position % len(self._names)]!r} "
                f"is not a plain number, which --stack {self.name} needs. Correct the cell, or stack other columns."
            ) from None

    def finish(self) -> None:
        """Add the arrays to the table as a column. They share the narrowest type that holds every value."""
        table = self._table
        if not self._blocks:
            raise DataError(f"{table.path}: the column {self._names[0]!r} is empty. Give --stack another one.")
        whole = np.concatenate(self._blocks)
        self._blocks.clear()
        if whole.dtype.kind == "f" and (gaps := np.isnan(whole).any(axis=1)).any():
            row = int(np.flatnonzero(self._is_present)[gaps.argmax()])
            table.notices.append(
                f"{table.origin(row)}: {self.name} has NaN for an empty cell ({gaps.sum():,} such rows)."
            )
        arrays = iter(whole.reshape(len(whole), *(self._shape or [-1])))
        table.columns[self.name] = [next(arrays) if is_present else None for is_present in self._is_present]


def stack_columns(table: Table, stacks: Iterable[Stack]) -> None:
    """Apply --stack to a table whose columns are all parsed."""
    names = list(table.columns)
    stackers = [Stacker(stack, names, table) for stack in stacks]
    rows = zip(*table.columns.values(), strict=True)
    while stackers and (chunk := list(islice(rows, ROWS_AT_ONCE))):
        for stacker in stackers:
            stacker.add(chunk)
    for position in stacked_positions(stackers):
        del table.columns[names[position]]
    for stacker in stackers:
        stacker.finish()


def stacked_positions(stackers: Iterable[Stacker]) -> set[int]:
    return {position for stacker in stackers for position in stacker.positions}


def _values_in(cell: Any) -> Any:
    """The values of a cell that is a list, or is text such as `70 80 82` or `[70, 80, 82]`."""
    if isinstance(cell, str):
        return cell.replace(",", " ").replace("[", " ").replace("]", " ").split()
    return () if cell is None else np.ravel(np.asarray(cell, object if isinstance(cell, list) else None)).tolist()


def _parsed(rows: list[Sequence[Any]]) -> NDArray[Any]:
    if not isinstance(rows[0][0], str):
        return np.array(rows)
    lines = [",".join(row) for row in rows]
    is_whole = not any(mark in line for line in lines for mark in ".eEnN")  # Integers parse in half the time.
    return np.loadtxt(lines, np.int64 if is_whole else np.float64, delimiter=",", comments=None, ndmin=2)


def _narrowed(block: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        if block.dtype.kind == "f" and not np.array_equal(block.astype(np.int32), block):  # pandas may write 255.0.
            return block.astype(np.float32) if np.array_equal(block.astype(np.float32), block, True) else block
    least, most = int(block.min()), int(block.max())
    fitting = (kind for kind in _INTEGER_TYPES if np.iinfo(kind).min <= least and most <= np.iinfo(kind).max)
    return block.astype(next(fitting, block.dtype))


def stack_hints(table: Table) -> Iterator[str]:
    """Notices for columns that look like the pixels of an image."""
    series: dict[str, list[str]] = {}
    for name, cells in table.columns.items():
        first = cells[0]
        if isinstance(first, str) and _NUMBERS_IN_TEXT.fullmatch(first):
            if (count := len(_values_in(first))) >= _FEWEST_PIXELS:
                yield f"{table.path}: the column {name} is kept as text. {_advice(name, count)}"
        elif isinstance(first, int | float | np.number):
            series.setdefault(re.sub("[0-9]+", "0", name), []).append(name)
    for names in series.values():
        start = list(table.columns).index(names[0])
        if len(names) >= _FEWEST_PIXELS and list(table.columns)[start : start + len(names)] == names:
            names = names[1:] if _shape_of(len(names) - 1) else names  # Without a header, the label is numbered too.
            columns = f"{names[0]}..{names[-1]}"
            yield f"{table.path}: each of the columns {columns} is a field of its own. {_advice(columns, len(names))}"


def _shape_of(count: int) -> str:
    """The shape of a square grey or colour image of so many values, if there is one."""
    grey, colour = math.isqrt(count), math.isqrt(count // 3)
    return f"{grey}x{grey}" if grey**2 == count else f"{colour}x{colour}x3" if 3 * colour**2 == count else ""


def _advice(columns: str, count: int) -> str:
    if shape := _shape_of(count):
        return f"If those are pixels, add --stack {shlex.quote(f'image={columns}:{shape}')}."
    return f"For one array of {count:,} values, add --stack {shlex.quote(f'values={columns}')}."
