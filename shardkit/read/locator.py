"""`Locator`, the internal interface of a dataset: which stored records, and which parts of them, its positions mean."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamagedError, DataError, StorageError, UsageError
from shardkit.formats.index.build import IndexBuilder
from shardkit.formats.index.index import NAME, POSITION_OF_RECORD, RECORD_AT_POSITION, Index
from shardkit.formats.manifest import Manifest, label_order, read_manifest, store_of_shards
from shardkit.formats.schema import Field
from shardkit.read.permutation import Draw
from shardkit.storage.ranges import Int64s, RangeReader, ReadHints
from shardkit.storage.store import Store

_LOCATED_AT_ONCE = 1 << 16


class ClipLengths(Field):
    """The `FIELD_length` that clips() adds. A user's own column of that name says nothing about padding."""


def shifted_dtype(coordinates: Field) -> np.dtype[Any]:
    """The type of coordinates in a patch. It is signed, because they can lie left of the patch or above it."""
    return np.result_type(coordinates.numpy_dtype, np.int16)


@dataclass(frozen=True)
class Window:
    """A box on the leading axes of some fields. What lies beyond a sample's end is filled with zeros."""

    fields: frozenset[str]
    corners: Int64s
    """Where the box begins in each sample."""
    size: tuple[int, ...]


@dataclass(frozen=True)
class Selection:
    """Those of the requested samples that lie in one stored dataset."""

    stored: "ShardSet"
    numbers: Int64s
    """Which of the requested samples they are, in increasing order."""
    records: Int64s
    window: Window | None = None
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Values of the fields that a view adds or replaces."""
    new_ids: Mapping[str, Int64s] = field(default_factory=dict)
    """For fields of class ids in the shards, what each id is in the view."""

    def flattened(self) -> "Selection":
        """Every record that the samples are read from. A subclass's samples may each have several."""
        return self

    def present(self, name: str) -> NDArray[np.bool_]:
        """Which of the samples have a stored field."""
        return self.stored.index.present(self.stored.fields[name], self.records)

    def inline_values(self, name: str, chosen: slice = slice(None)) -> NDArray[Any] | list[Any]:
        """The values of a field that a view gives, or else the index."""
        return self.extras[name][chosen] if name in self.extras else self._indexed_values(name, chosen)

    def _indexed_values(self, name: str, chosen: slice) -> NDArray[Any] | list[Any]:
        return self.stored.index.values(self.stored.fields[name], self.records[chosen])


class Locator(ABC):
    """Says where each sample of a dataset is stored. Every `Dataset` has one as `locator`; a view's wraps its parent's.

    A *position* numbers the samples as the user sees them. A *record* numbers them in the order of the shards.
    """

    fields: Mapping[str, Field]
    classes: list[str] | None
    identity: str
    """Equal for datasets that hold the same samples in the same order. Saved Loader states contain it."""
    sample_bytes: int
    """A sample's average size in the shards."""
    is_drawn = False
    """Whether a position holds another sample in each epoch."""
    is_shuffled = False
    """Whether the positions come in a seeded order that must be kept."""
    has_windows = False
    """Whether any sample is a clip or a patch."""

    @abstractmethod
    def __len__(self) -> int: ...

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_storage_order"}

    @property
    @abstractmethod
    def shard_sets(self) -> Sequence["ShardSet"]:
        """The stored datasets that hold the samples."""

    @cached_property
    def path(self) -> str:
        """What messages call it: the folder of its first stored dataset."""
        return self.shard_sets[0].path

    @property
    def label_names(self) -> list[str] | None:
        """The classes, or else the names of the columns that make the label."""
        return self.classes or list(label_order(stored.manifest for stored in self.shard_sets) or ()) or None

    @property
    def class_field(self) -> str:
        """The field that `label_names` describes."""
        manifests = (stored.manifest for stored in self.shard_sets)
        return next((manifest.class_field for manifest in manifests if manifest.classes), "label")

    @property
    def pools(self) -> Sequence["Locator"]:
        """Datasets or views that are not drawn, and that together hold the samples of all epochs."""
        return [self]

    @abstractmethod
    def locate(self, positions: Int64s, draw: Draw) -> list[Selection]:
        """The stored samples at these positions. `draw` fixes where random clips and patches lie."""

    def positions_of(self, records: Int64s) -> Int64s:
        """The positions of the samples that have these numbers in storage order."""
        return self._storage_order[records]

    def locate_records(self, records: Int64s, draw: Draw) -> list[Selection]:
        """As `locate`, for samples that are numbered in storage order."""
        return self.locate(self.positions_of(records), draw)

    def chosen_fields(self, names: Iterable[str] | None) -> Mapping[str, Field]:
        """The fields that a user's `fields=` names, with the lengths of any clips among them."""
        if names is None:
            return self.fields
        names = [names] if isinstance(names, str) else list(names)
        for name in names:
            if name not in self.fields:
                raise UsageError(f"The dataset has no field {name!r}. Its fields are: {', '.join(self.fields)}.")
        names += [key for name in names if isinstance(self.fields.get(key := f"{name}_length"), ClipLengths)]
        return {name: self.fields[name] for name in names}

    def checked_positions(self, positions: Int64s) -> Int64s:
        """The positions counted from the start. Raises IndexError for one outside the dataset."""
        outside = (positions < -len(self)) | (positions >= len(self))
        if outside.any():
            raise IndexError(f"Position {positions[outside][0]} is outside a dataset of {len(self):,} samples.")
        return np.where(positions < 0, positions + len(self), positions)

    def runs(self, length: int = _LOCATED_AT_ONCE) -> Iterator[Int64s]:
        """All positions, a run at a time. An empty dataset gives one empty run, so that results keep their types."""
        for first in range(0, max(len(self), 1), length):
            yield np.arange(first, min(first + length, len(self)))

    def per_sample(self, look_up: Callable[[Selection], NDArray[Any]]) -> NDArray[Any]:
        """What `look_up` finds in the index for each position."""
        blocks = []
        for positions in self.runs():
            selections = self.locate(positions, Draw())
            order = np.argsort(np.concatenate([some.numbers for some in selections]), kind="stable")
            blocks.append(np.concatenate([look_up(some) for some in selections])[order])
        return np.concatenate(blocks)

    @cached_property
    def _storage_order(self) -> Int64s:
        sizes = [len(stored) for stored in self.shard_sets]
        bases = {id(stored): sum(sizes[:number]) for number, stored in enumerate(self.shard_sets)}
        return np.argsort(self.per_sample(lambda some: some.records + bases[id(some.stored)]), kind="stable")


class ShardSet(Locator):
    """The shards of one stored dataset, with its manifest and its open index."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest, self.path = store, manifest, store.locate()
        self.fields = {field.name: field for field in manifest.fields}
        self.classes = None if manifest.classes is None else list(manifest.classes)
        self.shard_sizes = np.array([shard.size for shard in manifest.shards], np.int64)
        self._shard_names = [shard.name for shard in manifest.shards]
        self.shard_store = store_of_shards(store, manifest)
        self._shard_ends = np.cumsum([shard.samples for shard in manifest.shards], dtype=np.int64)
        self._count = manifest.samples
        self.identity = manifest.id
        self.sample_bytes = max(1, manifest.size // max(1, self._count))
        self.index: Index = _open_index(store, manifest)

    def __len__(self) -> int:
        return self._count

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardSet, (self.store, self.manifest)

    @property
    def shard_sets(self) -> list["ShardSet"]:
        return [self]  # Not an attribute: a reference cycle would keep the index mapped until the next collection.

    def locate(self, positions: Int64s, draw: Draw) -> list[Selection]:
        return self.locate_records(self._look_up(RECORD_AT_POSITION, positions), draw)

    def positions_of(self, records: Int64s) -> Int64s:
        return self._look_up(POSITION_OF_RECORD, records)

    def locate_records(self, records: Int64s, draw: Draw) -> list[Selection]:
        return [Selection(self, np.arange(len(records)), records)]

    def shards_of(self, records: Int64s) -> Int64s:
        return np.searchsorted(self._shard_ends, records, side="right")

    def shard_path(self, number: int) -> str:
        return self.shard_store.locate(self._shard_names[number])

    def name_of(self, record: int) -> str:
        return self.index.values(NAME, np.array([record]))[0]

    def reader(self, hints: ReadHints) -> RangeReader:
        if hints.cache is not None:
            hints = replace(hints, cache=replace(hints.cache, key=self.identity))
        return self.shard_store.reader(self._shard_names, self.shard_sizes.tolist(), hints)

    def _look_up(self, column: str, numbers: Int64s) -> Int64s:
        found = self.index.numbers(column, numbers)
        if found.shape != numbers.shape or (found.size and not 0 <= found.min() <= found.max() < self._count):
            raise self.index.damaged("it points past the last sample")
        return found


class _LastingIndex(Index):
    """A dataset's index, whose entries can still be taken once an append has deleted its file.

    A remote index is fetched page by page, and the one that replaces it has the same entries for the same samples.
    """

    def __init__(self, store: Store, name: str, opened: Manifest) -> None:
        self._store, self._name, self._opened = store, name, opened
        self._successor: _LastingIndex | None = None
        super().__init__(store.view(name), store.locate(name))

    def take(self, name: str, rows: Int64s) -> NDArray[Any]:
        while True:
            newest = self._successor or self
            try:
                return Index.take(newest, name, rows)
            except StorageError:
                if self._store.size(newest._name) is not None:
                    raise
            self._successor = _open_index(self._store, self._opened)


def _open_index(store: Store, opened: Manifest) -> _LastingIndex:
    """The index that a manifest names or, if appends have replaced that, the newest."""
    manifest = opened
    while True:
        try:
            index = _LastingIndex(store, manifest.index.name, opened)
            break
        except StorageError:
            if store.size(manifest.index.name) is not None:
                raise
        manifest = _later_manifest(store, manifest)
    if (index.size, index.checksum) != (manifest.index.size, manifest.index.checksum):
        raise index.damaged("it is not the one that the manifest names")
    order = index.columns.get(RECORD_AT_POSITION)
    if order is None or order.constant or order.rows != manifest.samples:
        raise index.damaged("it does not count the samples that the manifest does")
    IndexBuilder(manifest.fields).check(index, manifest.samples)
    return index


def _later_manifest(store: Store, earlier: Manifest) -> Manifest:
    """The manifest of the appends that have deleted an earlier one's index. Raises if anything else has."""
    later = read_manifest(store)
    if later.shards[: len(earlier.shards)] != earlier.shards:
        raise DataError(f"{store.locate()}: the dataset was replaced after it was opened. Open it again.")
    if later.index.name == earlier.index.name:
        raise DamagedError(
            f"{store.locate(later.index.name)}: the index is missing. "
            f"Rebuild it with `shardkit index {shlex.quote(store.locate())}`."
        )
    return later
