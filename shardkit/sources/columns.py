"""Columns: one value for each sample, loaded on demand.

Every kind of source is listed as columns, which is why each option works on all of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, UsageError
from shardkit.formats.schema import Field
from shardkit.sources.files import Fingerprint, join
from shardkit.text import some

Numbers = NDArray[np.int64]
_COSTLY_VALUES_TRIED = 16
TEXT_BYTES = 256
"""A guess at the size of a text in a block."""


class BadValueError(Exception):
    """A value is unusable. `Samples.load` reports it as a BadSampleError, with the sample's origin."""


class Column(ABC):
    """One value for each sample, by the sample's number. A column can be pickled, and read by several threads."""

    is_costly = False
    """Whether getting a value reads a file or calls the user's code, so that getting them all is slow."""
    holds_video = False
    """Whether its values are videos, or dicts with a video in them."""
    suits_threads = False
    """Whether threads can read its blocks as well as processes: they neither wait for each other nor risk a crash."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get(self, number: int) -> Any:
        """Load one value. None means that the sample has none."""

    @abstractmethod
    def take(self, numbers: Numbers) -> "Column":
        """These values, as a column that pickles without the others."""

    def values(self) -> Sequence[Any]:
        """All values. A bad one is given as a BadValueError, so that it fails or is skipped only when it is loaded."""
        return [self._tried(number) for number in range(len(self))]

    def block_bytes(self) -> int | None:
        """About how many bytes each value takes in a `block`. None for a column whose values must come one by one."""
        return None

    def block(self, numbers: slice) -> NDArray[Any] | None:
        """A run of values as one array: of their own numeric type, or of objects for text. None if they make none."""
        return as_block([self.get(number) for number in range(len(self))[numbers]])

    def first(self) -> Any:
        """The first value that is there and can be read, or None."""
        for number in range(min(len(self), _COSTLY_VALUES_TRIED) if self.is_costly else len(self)):
            if not isinstance(value := self._tried(number), BadValueError | None):
                return value
        return None

    def _tried(self, number: int) -> Any:
        try:
            return self.get(number)
        except (BadSampleError, BadValueError) as error:
            return BadValueError(str(error))

    def present(self) -> NDArray[np.bool_] | None:
        """Which samples have a value. None if all do, or if only loading them would tell."""
        return None

    def declared(self) -> Field | None:
        """The kind and type of all values, if they are known without loading any."""
        return None

    def check(self, fingerprint: Fingerprint) -> None:  # noqa: B027
        """Make sure that each sample's own file is there, and add it to the fingerprint."""

    def close(self) -> None:  # noqa: B027
        """Let go of open files and cached data."""


def pick(items: Sequence[Any], numbers: Numbers) -> list[Any]:
    return [items[number] for number in numbers.tolist()]


def span_of(item: str, names: Sequence[str], option: str, where: str, noun: str = "column") -> range:
    """Where a column, or the columns FIRST..LAST, are. Letter case counts only where it tells two columns apart."""
    known = {name.lower(): position for position, name in enumerate(names)}
    known |= {name: position for position, name in enumerate(names)}
    ends = [item] if item in known or item.lower() in known else item.split("..", 1)
    found = [known.get(end, known.get(end.lower(), -1)) for end in ends]
    if -1 in found:
        listed = f"{some(names, 40)}, the last being {names[-1]}" if len(names) > 40 else some(names, 40)
        raise UsageError(f"{option}: {where} has no {noun} {ends[found.index(-1)]!r}. Choose from: {listed}.")
    if found[0] > found[-1]:
        raise UsageError(f"{option}: {ends[1]} comes before {ends[0]} in {where}. Give {ends[1]}..{ends[0]}.")
    return range(found[0], found[-1] + 1)


def groups_of(keys: Numbers) -> list[tuple[int, Numbers]]:
    """Each distinct key with the indices at which it stands, in the order in which the keys first appear."""
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return [(keys.item(indices[0]), indices) for indices in sorted(groups, key=itemgetter(0))]


def gathered(keys: Numbers, read: Callable[[int, Numbers], NDArray[Any] | None]) -> NDArray[Any] | None:
    """One block from `read(key, indices)` for each of `groups_of(keys)`. None if the parts are not of one type."""
    block = None
    for key, indices in groups_of(keys):
        part = read(key, indices)
        if part is None or len(indices) == len(keys):
            return part
        block = np.empty((len(keys), *part.shape[1:]), part.dtype) if block is None else block
        if (part.dtype, part.shape[1:]) != (block.dtype, block.shape[1:]):
            return None
        block[indices] = part
    return block


def first_repeat(keys: Iterable[Hashable]) -> tuple[int, int] | None:
    """The two indices of the first key that comes again, if any does."""
    seen: dict[Hashable, int] = {}
    return next(((seen[key], at) for at, key in enumerate(keys) if seen.setdefault(key, at) != at), None)


def as_block(items: Sequence[Any]) -> NDArray[Any] | None:
    """Values as `Column.block` gives them. None unless they are texts, numbers or arrays, of one type and shape."""
    kind, *others = set(map(type, items))
    if others or (kind is np.ndarray and len(set(map(attrgetter("dtype", "shape"), items))) > 1):
        return None
    if kind is str:
        return np.array(items, object)
    if kind is int:
        return np.array(items, np.int64) if -(2**63) <= min(items) <= max(items) < 2**63 else None
    if kind not in (float, np.ndarray) and not issubclass(kind, bool | np.bool_ | np.number):
        return None
    block = np.array(items)
    return block if block.dtype.kind in "biufc" else None


def presence(items: Sequence[Any]) -> NDArray[np.bool_] | None:
    """`Column.present` for values in memory."""
    present = np.fromiter((item is not None for item in items), bool, len(items))
    return None if present.all() else present


@dataclass(eq=False)
class Values(Column):
    """Values held in memory."""

    items: Sequence[Any]
    field: Field | None = None
    suits_threads = True

    def __len__(self) -> int:
        return len(self.items)

    def get(self, number: int) -> Any:
        item = self.items[number]
        if isinstance(item, BadValueError):
            raise BadValueError(*item.args)
        return item.copy() if isinstance(item, np.ndarray) else item

    def take(self, numbers: Numbers) -> Column:
        return replace(self, items=pick(self.items, numbers))

    def values(self) -> Sequence[Any]:
        return self.items

    def block_bytes(self) -> int | None:
        first = self.items[0] if len(self.items) else None
        return first.nbytes if isinstance(first, np.ndarray) else TEXT_BYTES

    def block(self, numbers: slice) -> NDArray[Any] | None:
        return as_block(self.items[numbers])

    def present(self) -> NDArray[np.bool_] | None:
        return presence(self.items)

    def declared(self) -> Field | None:
        return self.field


@dataclass(eq=False)
class Numbered(Column):
    """A prefix followed by each sample's row, as text: the names or origins of samples that have no file."""

    prefix: str
    rows: Numbers

    def __len__(self) -> int:
        return len(self.rows)

    def get(self, number: int) -> str:
        return f"{self.prefix}{self.rows[number]}"

    def take(self, numbers: Numbers) -> Column:
        return Numbered(self.prefix, self.rows[numbers])

    def block(self, numbers: slice) -> NDArray[Any] | None:
        return np.array(list(map(self.prefix.__add__, map(str, self.rows[numbers].tolist()))), object)


@dataclass(eq=False)
class Paths(Column):
    """The paths of files, kept as one folder and their names in it."""

    root: str
    names: Sequence[Any]

    def __len__(self) -> int:
        return len(self.names)

    def get(self, number: int) -> Any:
        return join(self.root, self.names[number])

    def take(self, numbers: Numbers) -> Column:
        return replace(self, names=pick(self.names, numbers))


@dataclass(eq=False)
class Mapped(Column):
    """Another column's values, passed through a picklable function as they are loaded."""

    column: Column
    function: Callable[[Any], Any]

    def __post_init__(self) -> None:
        self.is_costly, self.holds_video = self.column.is_costly, self.column.holds_video
        self.suits_threads = self.column.suits_threads

    def __len__(self) -> int:
        return len(self.column)

    def get(self, number: int) -> Any:
        return self.function(self.column.get(number))

    def take(self, numbers: Numbers) -> Column:
        return Mapped(self.column.take(numbers), self.function)

    def values(self) -> Sequence[Any]:
        if self.is_costly:
            return super().values()
        return [value if isinstance(value, BadValueError) else self.function(value) for value in self.column.values()]

    def block_bytes(self) -> int | None:
        return self.column.block_bytes()

    def close(self) -> None:
        self.column.close()


@dataclass(eq=False)
class Stacked(Column):
    """Values gathered from several columns. Value n is value `inner[n]` of `columns[which[n]]`."""

    columns: Sequence[Column]
    which: Numbers
    inner: Numbers

    def __post_init__(self) -> None:
        self.holds_video = any(column.holds_video for column in self.columns)
        self.suits_threads = all(column.suits_threads for column in self.columns)

    @classmethod
    def of(cls, columns: Sequence[Column]) -> Column:
        """The columns, one after the other."""
        if len(columns) == 1:
            return columns[0]
        lengths = [len(column) for column in columns]
        which = np.repeat(np.arange(len(columns)), lengths)
        return cls(columns, which, np.arange(len(which)) - (np.cumsum(lengths) - lengths)[which])

    def __len__(self) -> int:
        return len(self.which)

    def get(self, number: int) -> Any:
        return self.columns[self.which[number]].get(int(self.inner[number]))

    def take(self, numbers: Numbers) -> Column:
        used, which, counts = np.unique(self.which[numbers], return_inverse=True, return_counts=True)
        order, starts = np.argsort(which, kind="stable"), np.cumsum(counts) - counts
        wanted = self.inner[numbers][order]
        columns = [self.columns[i].take(wanted[at : at + n]) for i, at, n in zip(used, starts, counts, strict=True)]
        inner = np.empty(len(numbers), np.int64)
        inner[order] = np.arange(len(numbers)) - starts[which[order]]
        return Stacked(columns, which, inner)

    def values(self) -> Sequence[Any]:
        parts = [column.values() for column in self.columns]
        return [parts[which][inner] for which, inner in zip(self.which.tolist(), self.inner.tolist(), strict=True)]

    def block_bytes(self) -> int | None:
        sizes = [column.block_bytes() for column in self.columns]
        return None if None in sizes else max(filter(None, sizes), default=0)

    def block(self, numbers: slice) -> NDArray[Any] | None:
        inner = self.inner[numbers]
        return gathered(self.which[numbers], lambda which, at: self.columns[which].take(inner[at]).block(slice(None)))

    def close(self) -> None:
        for column in self.columns:
            column.close()
