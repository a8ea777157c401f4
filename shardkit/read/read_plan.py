"""`ReadPlan`: where each field of some requested samples is stored, and reading them from there."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.index.index import expand_runs
from shardkit.formats.schema import Field
from shardkit.read.fetch import Fetcher, Pieces
from shardkit.read.field_reads import FieldReads
from shardkit.read.locator import Selection
from shardkit.read.objects import drop_empty, roles_of, with_boxes
from shardkit.read.sample import Sample, StoredOrigin
from shardkit.read.views.steps import StackedReads, Stacks
from shardkit.storage.ranges import Int64s

Reader = Callable[[str, int, NDArray[Any]], None]


class _Sizes(NamedTuple):
    """For each sample, what the methods `shapes`, `stored_bytes`, `staged_bytes` and `listed_bytes` report."""

    shapes: dict[str, Int64s]
    stored: Int64s
    staged: Int64s
    listed: Int64s


class ReadPlan:
    """What the index says about some samples, numbered from 0 as they were requested. Making one reads no shard."""

    def __init__(self, selections: Sequence[Selection], fields: Mapping[str, Field]) -> None:
        fields = with_boxes(fields, selections[0].stored.fields) if selections else fields
        self.fields, self._selections = fields, selections
        self._first = 0
        self.count = sum(len(selection.numbers) for selection in selections)
        self.inline: dict[str, NDArray[Any] | list[Any]] = {}
        self.reads: dict[str, list[FieldReads | StackedReads]] = {}
        self._new_ids: dict[object, Int64s] = {}
        self.present: dict[str, NDArray[np.bool_]] = {}
        """Which samples have each optional field."""
        for name, field in fields.items():
            if field.inline:
                self.inline[name] = self._gather([selection.inline_values(name) for selection in selections])
            else:
                own = [(selection, selection.stored.fields[name]) for selection in selections]
                made = [(_reads(*pair), pair[0].new_ids.get(name)) for pair in own if not pair[1].inline]
                self.reads[name] = [reads for reads, _ in made]
                self._new_ids |= {reads: ids for reads, ids in made if ids is not None}
            if field.optional:
                self.present[name] = self._gather([selection.present(name) for selection in selections])

    @property
    def pieces(self) -> list[Pieces]:
        """All byte ranges to be read. A `part` gives those of the whole plan."""
        return [reads.pieces for field_reads in self.reads.values() for reads in field_reads]

    def part(self, first: int, stop: int) -> "ReadPlan":
        """Some of the samples, numbered from 0. Planning many small batches at once spares NumPy's cost per call."""
        part = copy.copy(self)
        part._sizes, part._first, part.count = self._sizes, self._first + first, stop - first
        part.inline = {name: values[first:stop] for name, values in self.inline.items()}
        part.present = {name: present[first:stop] for name, present in self.present.items()}
        return part

    def shapes(self, name: str) -> Int64s:
        return self._sizes.shapes[name][self._first : self._first + self.count]

    def stored_bytes(self) -> Int64s:
        """How many bytes each sample reads."""
        return self._sizes.stored[self._first : self._first + self.count]

    def staged_bytes(self) -> Int64s:
        """How many bytes each sample reads into a temporary buffer, to be decoded or cut from there."""
        return self._sizes.staged[self._first : self._first + self.count]

    def listed_bytes(self) -> int:
        """The size of the text, JSON and bytes that are read from the shards."""
        return int(self._sizes.listed[self._first : self._first + self.count].sum())

    def name(self, number: int) -> str:
        return self._origins(number, number + 1)[0].name

    def readers(self, fetcher: Fetcher, first: int, stop: int) -> Iterator[tuple[int, int, Reader]]:
        """These samples in runs, each with its bounds and its `read_into`, which holds until the next run."""
        yield first, stop, partial(self.read_into, fetcher)

    def read_into(self, fetcher: Fetcher, name: str, first: int, out: NDArray[Any]) -> None:
        """Fill a contiguous batch with one array field of the samples from `first` on."""
        first += self._first
        for reads in self.reads[name]:
            low, high = reads.numbers.searchsorted((first, first + len(out))).tolist()
            reads.read_into(fetcher, low, high, out, rows := reads.numbers[low:high] - first)
            if (ids := self._new_ids.get(reads)) is not None:
                is_padding = np.arange(out.shape[1]) >= reads.shapes[low:high, :1]
                out[rows] = np.where(is_padding.T, 0, renumbered(out[rows], ids).T).T

    def read_packed(self, fetcher: Fetcher, name: str, first: int, out: NDArray[Any], starts: Int64s) -> None:
        """Put one array field of the samples from `first` on, each in its own shape, at `starts` in a flat array."""
        first += self._first
        for reads in self.reads[name]:
            low, high = reads.numbers.searchsorted((first, first + len(starts))).tolist()
            reads.read_packed(fetcher, low, high, out, own := starts[reads.numbers[low:high] - first])
            if (ids := self._new_ids.get(reads)) is not None:
                written = expand_runs(own, reads.shapes[low:high].prod(axis=1))
                out[written] = renumbered(out[written], ids)

    def values(self, fetcher: Fetcher, name: str, first: int, stop: int) -> Iterator[Any]:
        """One field of the samples `first` to `stop`, None where it is absent."""
        if name in self.inline:
            present = self.present.get(name)
            return (self.inline[name][at] if present is None or present[at] else None for at in range(first, stop))
        streams: list[Iterator[Any]] = [iter(())] * (stop - first)
        first, stop = first + self._first, stop + self._first
        for selection in self._selections:
            if selection.stored.fields[name].inline:  # Of joined datasets, only some may hold a text in the index.
                low, high = np.searchsorted(selection.numbers, (first, stop)).tolist()
                held = selection.inline_values(name, slice(low, high))
                for number, value in zip(selection.numbers[low:high].tolist(), held, strict=True):
                    streams[number - first] = iter([value])
        for reads in self.reads[name]:
            low, high = np.searchsorted(reads.numbers, (first, stop)).tolist()
            stream = reads.values(fetcher, low, high)
            if (ids := self._new_ids.get(reads)) is not None:
                stream = map(partial(renumbered, ids=ids), stream)
            for number in reads.numbers[low:high].tolist():
                streams[number - first] = stream
        return map(next, streams)

    def samples(self, fetcher: Fetcher, first: int, stop: int) -> Iterator[Sample]:
        streams = {name: self.values(fetcher, name, first, stop) for name in self.fields}
        roles = roles_of(self.fields) if any(selection.window for selection in self._selections) else {}
        for origin in self._origins(first, stop):
            sample = Sample({name: next(stream) for name, stream in streams.items()}, self.fields, origin)
            if roles:
                drop_empty(sample, roles)
            yield sample

    def _origins(self, first: int, stop: int) -> list[StoredOrigin]:
        first, stop, found = first + self._first, stop + self._first, {}
        for selection in self._selections:
            own = slice(*selection.numbers.searchsorted((first, stop)).tolist())
            for number, record in zip(selection.numbers[own].tolist(), selection.records[own].tolist(), strict=True):
                found[number] = StoredOrigin(selection.stored, record)
        return [found[number] for number in range(first, stop)]

    @cached_property
    def _sizes(self) -> _Sizes:
        sizes = _Sizes({}, *np.zeros((3, self.count), np.int64))
        for name, field_reads in self.reads.items():
            if is_array := self.fields[name].kind == "array":
                sizes.shapes[name] = self._gather([reads.shapes for reads in field_reads])
            for reads in field_reads:
                own = slice(None) if len(reads.numbers) == self.count else reads.numbers
                sizes.stored[own] += reads.stored_bytes
                if not is_array:
                    sizes.listed[own] += reads.stored_bytes
                if not (is_array and reads.is_verbatim):
                    sizes.staged[own] += reads.staged_bytes
        return sizes

    def _gather(self, parts: Sequence[Any]) -> Any:
        """Each selection's values, put in the order of the request."""
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate([selection.numbers for selection in self._selections]))
        if isinstance(parts[0], list):
            joined = [value for part in parts for value in part]
            return [joined[at] for at in order.tolist()]
        return np.concatenate(parts)[order]


def renumbered(values: Any, ids: Int64s) -> Any:
    """Class ids through a table. None stays, and so does a negative id, which stands for no class."""
    if values is None:
        return None
    values = values.astype(np.int64)
    if values.size and values.max() >= len(ids):
        raise UsageError(
            f"The label {values.max()} has no name among its dataset's {len(ids)} classes, so it has no id in a mix. "
            "Leave such samples out with select()."
        )
    return np.where(values < 0, values, ids[np.maximum(values, 0)])


def _reads(selection: Selection, field: Field) -> FieldReads | StackedReads:
    return StackedReads(selection, field) if isinstance(selection, Stacks) else FieldReads(selection, field)
