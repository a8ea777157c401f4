"""The view behind `windows()`, whose samples are consecutive rows of the parent, and how such samples are read."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError, whole_number
from shardkit.formats.index.index import NAME, expand_runs
from shardkit.formats.schema import Field
from shardkit.read.fetch import Fetcher
from shardkit.read.field_reads import FieldReads
from shardkit.read.locator import Locator, Selection
from shardkit.read.permutation import Draw
from shardkit.read.views.base import View
from shardkit.storage.ranges import Int64s

_ROW_NAME = re.compile(r"(.*:)?(\d+)", re.S)
_FILE_NAME = re.compile(r".*\.(?=\d*[A-Za-z])\w{2,6}", re.S)


@dataclass(frozen=True)
class Stacks(Selection):
    """Samples that each consist of several records. `records` holds the first of each."""

    _: KW_ONLY
    steps: Int64s
    """The records of each sample, as (samples, length)."""

    def flattened(self) -> Selection:
        return Selection(self.stored, np.arange(self.steps.size), self.steps.reshape(-1))

    def present(self, name: str) -> NDArray[np.bool_]:
        """Which samples have a field: those whose every step has it."""
        found = self.stored.index.present(self.stored.fields[name], self.steps.reshape(-1))
        return np.logical_and.reduce(found.reshape(self.steps.shape), axis=1)

    def _indexed_values(self, name: str, chosen: slice) -> NDArray[Any] | list[Any]:
        return self._stacked_values(name)[chosen]

    def _stacked_values(self, name: str) -> NDArray[Any] | list[Any]:
        """A field that the index holds: one array with an axis for the steps, or a list for each sample."""
        values = self.stored.index.values(self.stored.fields[name], self.steps.reshape(-1))
        if not isinstance(values, list):
            return values.reshape(*self.steps.shape, *values.shape[1:])
        length, present = self.steps.shape[1], self.present(name).tolist()
        return [values[at * length : (at + 1) * length] if has else None for at, has in enumerate(present)]


def is_whole_rows(selection: Selection) -> bool:
    """Whether each sample is one stored record, neither cut nor stacked."""
    return selection.window is None and not isinstance(selection, Stacks)


class ConsecutiveRows(View):
    """Every `stride`-th run of `length` rows that follow one another in one source file."""

    def __init__(self, parent: Locator, length: int, stride: int) -> None:
        self._length, stride = whole_number("The length of a window", length), whole_number("stride", stride)
        super().__init__(parent, "ConsecutiveRows", self._length, stride)
        self.fields = {name: _stacked(field, self._length) for name, field in parent.fields.items()}
        self.sample_bytes = parent.sample_bytes * self._length
        series: dict[tuple[int, object], int] = {}
        places = parent.per_sample(lambda selection: _places(selection, series))
        firsts = np.flatnonzero((np.diff(places, axis=0, prepend=places[:1]) != (0, 1, 1)).any(axis=1))
        if self._length > 1 and len(series) == len(parent) > 1:
            raise UsageError(
                "windows() never crosses source files, and each of these samples comes from a file of its own. "
                "For folders of frames, convert with --frames and use clips()."
            )
        counts = np.maximum((np.diff(firsts, append=len(parent)) - self._length) // stride + 1, 0)
        self._starts = np.repeat(firsts, counts) + stride * expand_runs(np.zeros_like(counts), counts)

    def __len__(self) -> int:
        return len(self._starts)

    def locate(self, positions: Int64s, draw: Draw) -> list[Selection]:
        wanted = self._starts[positions, None] + np.arange(self._length)
        # The first draw is the one in which the rows were found to follow one another.
        parts = self._parent.locate(wanted.reshape(-1), Draw())
        records, located = np.empty_like(wanted), list[Selection]()
        for part in parts:
            records.put(part.numbers, part.records)
        extras = {name: self._stacked_extra(name, parts) for name in {name for part in parts for name in part.extras}}
        for part in parts:
            numbers = part.numbers[part.numbers % self._length == 0] // self._length
            own = {name: values[numbers] for name, values in extras.items()}
            steps = records[numbers]
            located.append(Stacks(part.stored, numbers, steps[:, 0], extras=own, new_ids=part.new_ids, steps=steps))
        return located

    def _stacked_extra(self, name: str, parts: list[Selection]) -> NDArray[Any]:
        """Each window's values of a field that the parent replaces, as a mix does its labels."""
        order = np.argsort(np.concatenate([part.numbers for part in parts]))
        joined = np.concatenate([part.inline_values(name) for part in parts])[order]
        return joined.reshape(len(joined) // self._length, self._length, *joined.shape[1:])


def _stacked(field: Field, length: int) -> Field:
    """A field with a new first axis. Images become video, so that a transform treats all steps alike."""
    if field.kind not in ("array", "number"):
        return replace(field, kind="json")
    return replace(field, kind="array", shape=(length, *field.shape), axes=field.axes and f"t{field.axes}")


def _places(selection: Selection, series: dict[tuple[int, object], int]) -> Int64s:
    """For each sample, the number in `series` of its source file, its row in the source, and its row in that file."""
    if not is_whole_rows(selection):
        raise UsageError("windows() stacks whole rows, so it cannot follow clips(), patches() or windows().")
    stored = selection.stored
    rows = stored.index.numbers("row", selection.records)
    names, places = stored.index.values(NAME, selection.records), []
    for name, row in zip(names, rows.tolist(), strict=True):
        if found := _ROW_NAME.fullmatch(name):
            own = int(found[2]) % 2**62
            file = found[1] or bisect_right(stored.manifest.file_starts, own)
        else:  # A program may name its samples as it likes, such as run7/0001.
            file, own = name if _FILE_NAME.fullmatch(name) else name.rpartition("/")[0], row
        places.append((series.setdefault((id(stored), file), len(series)), row, own))
    return np.array(places, np.int64).reshape(-1, 3)


class StackedReads:
    """Reads one field of `Stacks`, as `FieldReads` does for single records."""

    def __init__(self, selection: Stacks, field: Field) -> None:
        self._rows = rows = FieldReads(selection.flattened(), field)
        self.field, self.numbers, self.pieces, self.is_verbatim = (
            field,
            selection.numbers,
            rows.pieces,
            rows.is_verbatim,
        )
        self._length, self.present = selection.steps.shape[1], selection.present(field.name)
        self.stored_bytes = rows.stored_bytes.reshape(selection.steps.shape).sum(axis=1)
        self.staged_bytes = rows.staged_bytes.reshape(selection.steps.shape).sum(axis=1)
        shapes = rows.shapes.reshape(*selection.steps.shape, rows.shapes.shape[1])
        if (differing := (shapes != shapes[:, :1]).any(axis=(1, 2)) & self.present).any():
            raise UsageError(
                f"{selection.stored.path}: {field.name!r} differs in shape within the window that starts at "
                f"{selection.stored.name_of(selection.records[differing][0])!r}, so it cannot be stacked. Give it one "
                "size when converting, or leave it out with the Loader's fields=."
            )
        self.shapes = np.insert(shapes[:, 0], 0, self._length, axis=1) * self.present[:, None]

    def read_into(self, fetcher: Fetcher, first: int, stop: int, out: NDArray[Any], rows: Int64s) -> None:
        length, present = self._length, self.present[first:stop]
        if present.all():
            steps = (rows[:, None] * length + np.arange(length)).reshape(-1)
            flat = out.reshape(len(out) * length, *out.shape[2:])
            self._rows.read_into(fetcher, first * length, stop * length, flat, steps)
            return
        out[rows[~present]] = 0
        for at in np.flatnonzero(present).tolist():
            self.read_into(fetcher, first + at, first + at + 1, out, rows[at : at + 1])

    def read_packed(self, fetcher: Fetcher, first: int, stop: int, out: NDArray[Any], starts: Int64s) -> None:
        steps = starts[:, None] + self.shapes[first:stop, 1:].prod(axis=1, keepdims=True) * np.arange(self._length)
        self._rows.read_packed(fetcher, first * self._length, stop * self._length, out, steps.reshape(-1))

    def values(self, fetcher: Fetcher, first: int, stop: int) -> Iterator[Any]:
        values = self._rows.values(fetcher, first * self._length, stop * self._length)
        for is_present in self.present[first:stop].tolist():
            steps = list(islice(values, self._length))
            yield None if not is_present else np.stack(steps) if self.field.kind == "array" else steps
