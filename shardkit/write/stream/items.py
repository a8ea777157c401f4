"""A stream's samples once they are taken in, and where they wait: a run in memory, and a temporary file."""

import pickle
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from shardkit.sources.columns import Column, Numbers, Values
from shardkit.sources.samples import Ref, Samples, SourceSample
from shardkit.write.tasks import LoadSettings, MapTask, Work

T = TypeVar("T")
_MOST_RECORDS = 32  # In a run that is no block. Small files may decode to large images.


class Item(NamedTuple):
    """A sample that shares no memory with the caller."""

    number: int
    """How many came before it in the stream."""
    row: int
    name: str
    origin: str
    sample: SourceSample
    size: int
    """Roughly, its bytes."""


class Run:
    """Consecutive items that are encoded together.

    In one that is meant as a block, the arrays after the first item's are copied from the caller straight into one
    array for each field, for as long as they are alike.
    """

    def __init__(self, first: Item, limit: int, is_block: bool) -> None:
        self.items, self.size, self.is_block = [first], first.size, is_block
        self._limit, self._most = limit, limit // first.size + 1 if is_block else _MOST_RECORDS
        arrays = {name: value for name, value in first.sample.items() if is_block and isinstance(value, np.ndarray)}
        self._stacks = {name: np.empty((self._most, *array.shape), array.dtype) for name, array in arrays.items()}

    @property
    def is_full(self) -> bool:
        return self.size >= self._limit or len(self.items) >= self._most

    def room(self) -> dict[str, NDArray[Any]]:
        """Where the next item's arrays belong."""
        return {name: stack[len(self.items)] for name, stack in self._stacks.items()}

    def append(self, item: Item) -> None:
        self.items.append(item)
        self.size += item.size
        if item.sample.keys() != self.items[0].sample.keys():
            self.is_block, self._stacks = False, {}
        for name, stack in self._stacks.items():
            value = item.sample[name]
            if not isinstance(value, np.ndarray) or (value.shape, value.dtype) != (stack.shape[1:], stack.dtype):
                self.is_block, self._stacks = False, {}
            elif value.base is not stack:  # It was taken in before the run began.
                stack[len(self.items) - 1] = value

    def table(self) -> Samples:
        """The items of a block, with a column for each field. The first item's arrays are missing."""
        names, rows = Values([item.name for item in self.items]), np.array([item.row for item in self.items], np.int64)
        columns = {name: Values([item.sample[name] for item in self.items]) for name in self.items[0].sample}
        columns |= {name: _Stack(cast(Any, stack[: len(rows)])) for name, stack in self._stacks.items()}
        return Samples(names, names, {name: Ref(column) for name, column in columns.items()}, rows)


class _Stack(Values):
    """The rows of an array."""

    def block(self, numbers: slice) -> Any:
        return self.items[numbers]


class Spool:
    """Items that wait in a temporary file for the end of the stream. Several threads may read it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.numbers = array("q")
        self.finish: Callable[[Item], Item] = lambda item: item
        """Applied to each item as it is read."""
        self._file, self._starts, self._lock = file, array("q"), threading.Lock()

    def append(self, item: Item) -> None:
        self.numbers.append(item.number)
        self._starts.append(self._file.tell())
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, at: int) -> Item:
        with self._lock:
            self._file.seek(self._starts[at])
            return self.finish(pickle.load(self._file))

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))


@dataclass(eq=False)
class _Aspect(Column):
    """One attribute of some items."""

    items: Sequence[Item] | Spool
    chosen: Numbers
    attribute: str

    def __len__(self) -> int:
        return len(self.chosen)

    def get(self, number: int) -> Any:
        return getattr(self.items[self.chosen.item(number)], self.attribute)

    def take(self, numbers: Numbers) -> Column:
        return replace(self, chosen=self.chosen[numbers])


def samples_of(items: Sequence[Item] | Spool, rows: Sequence[int]) -> Samples:
    """The items as a source would list them."""
    names, origins, values = (_Aspect(items, np.arange(len(items)), each) for each in ("name", "origin", "sample"))
    return Samples(names, origins, {}, np.array(rows, np.int64), open_ended=(values, frozenset()))


def task_of(items: Sequence[Item], settings: LoadSettings, work: Work[T]) -> MapTask[T]:
    """A task that transforms these items and works on each, with the errors and skips of any conversion."""
    samples = samples_of(items, [item.row for item in items])
    return MapTask(samples, settings, work, source_rows=np.array([item.number for item in items]))
