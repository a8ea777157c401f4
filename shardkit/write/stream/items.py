"""A stream's samples once they are taken in, and two places for them to wait: a list, and a temporary file."""

import pickle
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from shardkit.parallel.executor import TaskState
from shardkit.sources.columns import Column, Numbers
from shardkit.sources.samples import Samples, SourceSample
from shardkit.write.tasks import LoadSettings, SampleTask, Skip, load_samples

T = TypeVar("T")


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

    def skipped(self, reason: str) -> dict[str, Any]:
        return {"row": self.row, "name": self.name, "reason": reason.removeprefix(f"{self.origin}: ")}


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


@dataclass
class ItemTask(SampleTask[list[T | Skip]]):
    """Transforms some items and works on each, with the errors and skips of any conversion."""

    work: Callable[[SourceSample, int, str, str], T]

    @classmethod
    def of(
        cls, items: Sequence[Item], settings: LoadSettings, work: Callable[[SourceSample, int, str, str], T]
    ) -> "ItemTask[T]":
        samples = samples_of(items, [item.row for item in items])
        return cls(samples, settings, work, source_rows=np.array([item.number for item in items]))

    def __call__(self, state: TaskState) -> list[T | Skip]:
        return list(load_samples(self, self.work, state, threaded=False))
