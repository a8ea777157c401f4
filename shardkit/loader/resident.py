"""`IOOptions(resident=True)`: samples that are read and checked once, and from then on gathered from memory.

A field whose stored bytes are its batch's rows stays on the Loader's device, if that gathers. The stored bytes of all
others stay in the host's memory, where they stand in for the shards, so that a batch is built as it always is.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, starmap
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import LoaderError, UsageError
from shardkit.formats.codecs import codec_of
from shardkit.formats.schema import Field
from shardkit.kernels.gather import FILE, GOOD, LENGTH, OFFSET, gather_from
from shardkit.loader.delivery import Delivery
from shardkit.loader.options import IOOptions, thread_count
from shardkit.loader.pipeline import ReadSettings
from shardkit.loader.prefetch import Prefetcher, ReadTask
from shardkit.loader.processes.shared import CAN_SHARE, Bytes, SharedBlock
from shardkit.parallel.system import available_memory
from shardkit.read.dataset import Dataset
from shardkit.read.fetch import Fetcher, Pieces
from shardkit.read.locator import Locator, Selection, ShardSet
from shardkit.read.permutation import Draw
from shardkit.read.read_plan import ReadPlan
from shardkit.read.views.base import View
from shardkit.storage.buffers import allocate
from shardkit.storage.ranges import Int64s, ReadHints
from shardkit.text import format_size, parse_size

_USABLE_SHARE = 0.8
_READ_AT_ONCE = 8 << 20
_PIECES_AT_ONCE = 1024  # One read shows no progress until it ends, and slow storage must not seem stalled.
_PLANNED_AT_ONCE = 16384
_ENTRY_BYTES = 16
_LOADING_BYTES = 128  # What each piece takes besides its bytes, until all are read.


@runtime_checkable
class Gatherer(Protocol):
    """A Delivery that can keep fields on its device. A batch then names each sample by its row there."""

    def free_bytes(self) -> int:
        """How much more the device can hold."""

    def keep(self, field: Field, count: int, runs: Iterable[NDArray[Any]]) -> None:
        """Put `count` stored samples on the device, as they come in runs. Raises MemoryError if they do not fit."""


class Held:
    """Pieces of shards end to end in one stretch of memory, after a table of where each came from and where it lies.

    A pickled copy has no memory until `attach` is given that of `block`.
    """

    def __init__(self, pieces: Sequence[Pieces], is_shared: bool) -> None:
        """Make room for the pieces of each stored dataset, which are in storage order."""
        self._count = sum(len(some.table) for some in pieces)
        lengths = np.concatenate([[0], *(some.table[:, LENGTH] for some in pieces)])
        size = int(lengths.sum()) + _ENTRY_BYTES * (self._count + 1)
        try:
            self.block = SharedBlock(size) if is_shared else None
            memory = self.block.memory if self.block else allocate(size)
        except OSError as error:
            raise MemoryError from error
        self.attach(np.frombuffer(memory, np.uint8), [some.stored for some in pieces])
        self._places[:] = np.concatenate([*map(self._places_of, pieces), [np.iinfo(np.int64).max]])
        np.cumsum(lengths, out=self.starts)

    def __getstate__(self) -> dict[str, Any]:
        return {"_count": self._count, "block": None}

    def attach(self, memory: Bytes, shard_sets: Sequence[ShardSet]) -> None:
        table = _ENTRY_BYTES * (self._count + 1)
        self._places, self.starts = memory[:table].view(np.int64).reshape(2, -1)
        self.data, total = memory[table:], 0
        self._shard_places: dict[ShardSet, Int64s] = {}
        for stored in shard_sets:
            sizes = stored.shard_sizes
            self._shard_places[stored], total = total + np.cumsum(sizes) - sizes, total + int(sizes.sum())

    def copy(self, pieces: Pieces, out: Bytes, starts: Int64s) -> list[int]:
        """Copy each piece to its start in `out`. Returns the numbers of any that are not held."""
        places, table = self._places_of(pieces), pieces.table.copy()
        found = self._places.searchsorted(places)
        table[:, FILE], table[:, OFFSET] = 0, self.starts[found]
        lengths = self.starts.take(found + 1, mode="clip") - table[:, OFFSET]
        is_held = (self._places[found] == places) & (lengths == table[:, LENGTH])
        lacking = np.flatnonzero(~is_held & (table[:, LENGTH] > 0))
        table[lacking, LENGTH] = 0
        outcomes = gather_from(self.data, table, out, starts)
        if outcomes.count(GOOD) != len(outcomes):  # The kernel gives up at a page that has been swapped out.
            for number in np.flatnonzero(np.frombuffer(outcomes, np.uint8) != GOOD).tolist():
                start, offset, length = starts[number], table[number, OFFSET], table[number, LENGTH]
                out[start : start + length] = self.data[offset : offset + length]
        return lacking.tolist()

    def _places_of(self, pieces: Pieces) -> Int64s:
        """Where the pieces would begin if all shards lay end to end."""
        return self._shard_places[pieces.stored][pieces.table[:, FILE]] + pieces.table[:, OFFSET]


class _ResidentFetcher(Fetcher):
    def __init__(self, hints: ReadHints, checksums: bool, held: Held) -> None:
        super().__init__(hints, checksums)
        self._held = held

    def fetch(self, pieces: Pieces, out: Bytes, starts: Int64s) -> None:
        self.clock.enter("read", pieces)
        if lacking := self._held.copy(pieces, out, starts):
            super().fetch(pieces.part(lacking), out, starts[lacking])

    def will_need(self, pieces: Sequence[Pieces]) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class ResidentReading(ReadSettings):
    """Settings under which the shards' bytes come from `held`."""

    held: Held

    def fetcher(self) -> Fetcher:
        return _ResidentFetcher(super().fetcher().hints, self.io.checksums, self.held)

    def _is_remote(self) -> bool:
        return False


class _WithRows(View):
    """The parent's samples, with their rows on the device as the values of some fields."""

    def __init__(self, parent: Locator, held: Sequence[Selection], names: Sequence[str]) -> None:
        super().__init__(parent)
        self._held, self._names = {some.stored: some for some in held}, names

    def __len__(self) -> int:
        return len(self._parent)

    def locate(self, positions: Int64s, draw: Draw) -> list[Selection]:
        return list(map(self._with_rows, self._parent.locate(positions, draw)))

    def locate_records(self, records: Int64s, draw: Draw) -> list[Selection]:
        return list(map(self._with_rows, self._parent.locate_records(records, draw)))

    def _with_rows(self, selection: Selection) -> Selection:
        held = self._held[selection.stored]
        found = held.records.searchsorted(selection.records)
        if (found == len(held.records)).any() or (held.records[found] != selection.records).any():
            raise LoaderError("This view holds other samples in each epoch, so they cannot be resident on a device.")
        return replace(selection, extras={**selection.extras, **dict.fromkeys(self._names, held.numbers[found])})


def make_resident(reading: ReadSettings, delivery: Delivery) -> ResidentReading:
    """Read and check all that `reading` can ask for. Raises UsageError, before any is read, if it cannot fit."""
    dataset, io = reading.dataset, reading.io
    if io.processes and not CAN_SHARE:
        raise UsageError("Only on Linux can worker processes share resident data. Leave out resident= or processes=.")
    device = delivery if isinstance(delivery, Gatherer) and reading.transformer is None and not io.processes else None
    rows = {name: field for name, field in reading.fields.items() if device and _is_rows(dataset.locator, field)}
    samples, pieces = _survey(reading, rows, device.free_bytes() if device else 0)
    with closing(Fetcher(replace(reading.fetcher().hints, mappings=None, read_ahead=0), io.checksums)) as fetcher:
        try:
            held = Held(pieces, is_shared=io.processes > 0)
            for field in rows.values():
                with closing(_in_threads(_row_reads(field, samples, fetcher), fetcher, io)) as runs:
                    cast(Gatherer, device).keep(field, sum(len(some.records) for some in samples), runs)
        except MemoryError as error:
            raise _no_room(dataset, "the memory that could be had") from error
        deque(_in_threads(_piece_reads(pieces, held, fetcher), fetcher, io), maxlen=0)
    if rows:
        numbers = {name: Field(name, "number", "int64", inline=True) for name in rows}
        with_rows = Dataset(_WithRows(dataset.locator, samples, list(numbers)))
        reading = replace(reading, dataset=with_rows, fields={**reading.fields, **numbers})
    return ResidentReading(**vars(reading), held=held)


def _is_rows(locator: Locator, field: Field) -> bool:
    """Whether a batch of this field is stored samples of one shape, with nothing to decode or pad."""
    if field.inline or field.kind != "array" or field.optional or not field.is_fixed or 0 in field.shape:
        return False
    if any(pool.has_windows for pool in locator.pools):  # Clips and patches are cut on the host.
        return False
    stored = [shard_set.fields[field.name] for shard_set in locator.shard_sets]
    return all(codec_of(own).is_verbatim and own.shape == field.shape for own in stored)


def _row_bytes(field: Field) -> int:
    return math.prod(size or 0 for size in field.shape) * field.numpy_dtype.itemsize


def _survey(
    reading: ReadSettings, on_device: dict[str, Field], device_room: int
) -> tuple[list[Selection], list[Pieces]]:
    """All samples that can be asked for, numbered through, and their pieces that stay on the host, in storage order.

    It looks in the index alone, and no further than to the first sample that does not fit.
    """
    locator = reading.dataset.locator
    on_host = [name for name, field in reading.fields.items() if not field.inline and name not in on_device]
    seen = {stored: np.zeros(len(stored), bool) for stored in locator.shard_sets}
    found: dict[ShardSet, list[Pieces]] = {stored: [] for stored in seen}
    host_room, on_host_bytes, on_device_bytes = _host_room(), 0, 0
    runs = ((pool, positions) for pool in locator.pools for positions in pool.runs(_PLANNED_AT_ONCE))
    for selection in (some for pool, positions in runs for some in pool.locate(positions, Draw())):
        stored, records = selection.stored, selection.flattened().records
        records = np.unique(records[~seen[stored][records]])
        seen[stored][records] = True
        pieces = _whole(stored, records, on_host).pieces if len(records) else []
        found[stored] += pieces
        on_host_bytes += sum(int(some.table[:, LENGTH].sum()) + _LOADING_BYTES * len(some.table) for some in pieces)
        on_device_bytes += len(records) * sum(map(_row_bytes, on_device.values()))
        if on_host_bytes > host_room:
            raise _no_room(reading.dataset, f"the {format_size(host_room)} of memory that this process can spare")
        if on_device_bytes > device_room:
            raise _no_room(reading.dataset, f"the {format_size(device_room)} that the device has free")
    samples, first = [], 0
    for stored, is_seen in seen.items():
        records = np.flatnonzero(is_seen)
        samples.append(Selection(stored, np.arange(first, first := first + len(records)), records))
    return samples, [_in_storage_order(*pair) for pair in found.items()]


def _whole(stored: ShardSet, records: Int64s, names: Iterable[str]) -> ReadPlan:
    """The plan for some fields of whole stored samples."""
    return ReadPlan(
        [Selection(stored, np.arange(len(records)), records)], {name: stored.fields[name] for name in names}
    )


def _in_storage_order(stored: ShardSet, pieces: Sequence[Pieces]) -> Pieces:
    table = np.concatenate([np.empty((0, 4), np.int64), *(some.table for some in pieces)])
    records = np.concatenate([np.empty(0, np.int64), *(some.records for some in pieces)])
    order = np.lexsort((table[:, OFFSET], table[:, FILE]))
    order = order[table[order, LENGTH] > 0]
    return Pieces(stored, table[order], records[order])


def _host_room() -> int:
    """The bytes that this process may keep. Each of the ranks that torchrun starts on a host keeps its own copy."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(_USABLE_SHARE * available_memory()) // (max(1, int(ranks)) if ranks.isdecimal() else 1)


def _no_room(dataset: Dataset, room: str) -> UsageError:
    return UsageError(
        f"{dataset.locator.path}: the samples cannot be resident, because they take more than {room}. "
        "Leave out resident=True, or keep less with fields= or select()."
    )


def _piece_reads(pieces: Sequence[Pieces], held: Held, fetcher: Fetcher) -> Iterator[Callable[[], None]]:
    stop = 0
    for some in pieces:
        starts = held.starts[stop : (stop := stop + len(some.table))]
        firsts = np.flatnonzero(np.diff(starts // _READ_AT_ONCE, prepend=-1))
        bounds = np.union1d(firsts, np.arange(0, len(starts), _PIECES_AT_ONCE)).tolist()
        for run in starmap(slice, pairwise([*bounds, len(starts)])):
            yield partial(fetcher.fetch, some.part(run), held.data, starts[run])


def _row_reads(field: Field, samples: Sequence[Selection], fetcher: Fetcher) -> Iterator[Callable[[], NDArray[Any]]]:
    def read(stored: ShardSet, records: Int64s) -> NDArray[Any]:
        rows = np.empty((len(records), *cast(tuple[int, ...], field.shape)), field.numpy_dtype)
        _whole(stored, records, [field.name]).read_into(fetcher, field.name, 0, rows)
        return rows

    length = min(max(1, _READ_AT_ONCE // _row_bytes(field)), _PIECES_AT_ONCE)
    for some in samples:
        for first in range(0, len(some.records), length):
            yield partial(read, some.stored, some.records[first : first + length])


class _Read:
    """The job of one call."""

    size = _READ_AT_ONCE

    def __init__(self, read: Callable[[], Any]) -> None:
        self._results: list[Any] = []
        self.tasks = [ReadTask(lambda: self._results.append(read()), 0)]

    def finish(self) -> Any:
        return self._results.pop()


def _in_threads(reads: Iterable[Callable[[], Any]], fetcher: Fetcher, io: IOOptions) -> Generator[Any, None, None]:
    """Each call's result in turn, with the Loader's threads, budget and timeout."""
    calls, memory = list(reads), parse_size(io.memory, "memory")
    jobs = map(_Read, calls)
    with closing(Prefetcher(jobs, thread_count(io), memory, io.timeout, lambda: fetcher.clock)) as prefetcher:
        prefetcher.start()
        for _ in calls:
            yield prefetcher.take()
