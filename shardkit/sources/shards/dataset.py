"""A dataset, or a view of one, as a table of columns. Whole samples stay in their shards, to be copied from there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardkit.errors import DamagedError, DataError
from shardkit.formats.codecs import RAW, codec_of
from shardkit.formats.schema import Field
from shardkit.read.dataset import Dataset
from shardkit.read.fetch import Fetcher
from shardkit.read.locator import Locator, Selection, ShardSet
from shardkit.read.permutation import Draw
from shardkit.read.read_plan import ReadPlan
from shardkit.read.views.steps import is_whole_rows
from shardkit.sources.columns import BadValueError, Column, Numbers, Values, pick
from shardkit.sources.samples import Ref, Samples
from shardkit.sources.shards.column import FieldInShard, StoredColumn
from shardkit.sources.shards.paths import Location
from shardkit.sources.shards.values import ShardFile, before_normalization
from shardkit.storage.ranges import ReadHints

_MOST_AXES = 3  # Of a grid, beside its channels. A window of volumes has more, and is stored as a plain array.


def is_opened_dataset(source: Any) -> bool:
    """Whether it is what `shardkit.open` or a view gives. A subclass that makes its own samples is not."""
    return isinstance(source, Dataset) and type(source).__getitem__ is Dataset.__getitem__


def samples_of(dataset: Dataset, max_bytes: int) -> Samples:
    """The samples in the dataset's order. They keep their rows if those increase, and are numbered anew if not."""
    selections = dataset.locator.locate(np.arange(len(dataset)), Draw())
    order = np.argsort(np.concatenate([some.numbers for some in selections]), kind="stable")
    shards, shard_numbers = _shards_read(selections)
    fields = {}
    for name, field in dataset.fields.items():
        if field.inline:
            column: Column = _inline_column(selections, field)
        elif all(_is_whole(some, field) for some in selections):
            parts = [(some.stored.index, some.records, some.stored.fields[name]) for some in selections]
            own = [FieldInShard(file, stored.fields[name]) for stored, file in shards]
            common = _common_storage(field, [part[2] for part in parts if len(part[1])])
            column = StoredColumn.read(common, parts, own, shard_numbers, max_bytes).take(order)
        else:
            column = _Viewed(dataset.locator, field, np.arange(len(dataset)), _presence(selections, field))
        fields[name] = Ref(column)
    names, rows = list(dataset.names), np.array(dataset.rows)
    origins = Origins(names, [file.path for _, file in shards], shard_numbers[order])
    starts = {start for stored in dataset.locator.shard_sets for start in stored.manifest.file_starts}
    rows = rows if (np.diff(rows) > 0).all() else np.arange(len(rows))
    stated = {name: known for name, ref in fields.items() if (known := ref.column.declared()) and known.role}
    return Samples(Values(names), origins, fields, rows, declared=stated, file_starts=sorted(starts))


def _shards_read(selections: Sequence[Selection]) -> tuple[list[tuple[ShardSet, ShardFile]], Numbers]:
    """The shards that hold the samples, and the number among them of each sample's."""
    shards: list[tuple[ShardSet, ShardFile]] = []
    numbers = []
    for some in selections:
        stored = some.stored
        used, own = np.unique(stored.shards_of(some.records), return_inverse=True)
        numbers.append(len(shards) + own)
        for info in pick(stored.manifest.shards, used):
            location = Location(stored.shard_store, info.name)
            if (size := location.size) is None:
                raise DamagedError(
                    f"{location.path}: the shard is missing. Restore it, or give the other shards by name."
                )
            shards.append((stored, ShardFile(location, size, info.checksum, False)))  # Its real size: it may be cut.
        for field in stored.fields.values():
            if field.kind == "array" and not codec_of(field).decode_into:
                raise DataError(f"{stored.path}: the field {field.name!r} has an unknown encoding. Upgrade shardkit.")
    return shards, np.concatenate(numbers)


def _is_whole(selection: Selection, field: Field) -> bool:
    """Whether the view gives the field's values just as the shards hold them."""
    stored, window = selection.stored.fields.get(field.name), selection.window
    if stored is None or stored.inline or field.name in (*selection.extras, *selection.new_ids):
        return False
    return is_whole_rows(selection) or (window is not None and field.name not in window.fields and not field.role)


def _common_storage(field: Field, stored: Sequence[Field]) -> Field:
    """The field as all its datasets store it. Where they differ it is raw, which loses nothing."""
    first, *others = {(one.encoding, one.tile, one.color) for one in stored or [field]}
    encoding, tile, color = (RAW.name, None, None) if others else first
    return replace(field, encoding=encoding, tile=tile, color=color)


def _presence(selections: Sequence[Selection], field: Field) -> Any:
    return ReadPlan(selections, {field.name: field}).present.get(field.name)


def _inline_column(selections: Sequence[Selection], field: Field) -> Values:
    plan = ReadPlan(selections, {field.name: field})
    held = plan.inline[field.name]
    is_plain = isinstance(held, np.ndarray) and held.ndim == 1 and held.dtype == np.int64
    values = np.asarray(held).tolist() if is_plain else list(held)  # Python's integers are much quicker to handle.
    for number in np.flatnonzero(~plan.present[field.name]).tolist() if field.optional else ():
        values[number] = None
    return Values(values, Field(field.name, field.kind, field.dtype, field.shape, field.role, inline=True))


@dataclass(eq=False)
class _Viewed(Column):
    """A field that a view cuts or stacks, and that is therefore decoded."""

    locator: Locator
    field: Field
    positions: Numbers
    has_value: Any
    """Which samples have the field. None if all do."""

    is_costly = True

    def __len__(self) -> int:
        return len(self.positions)

    def get(self, number: int) -> Any:
        name = self.field.name
        plan = ReadPlan(self.locator.locate(self.positions[number : number + 1], Draw()), {name: self.field})
        try:
            value = next(plan.samples(Fetcher(ReadHints()), 0, 1))[name]
        except DamagedError as error:
            raise BadValueError(str(error)) from error
        return value if value is None else before_normalization(self.declared(), value)

    def take(self, numbers: Numbers) -> Column:
        has_value = None if self.has_value is None else self.has_value[numbers]
        return replace(self, positions=self.positions[numbers], has_value=has_value)

    def present(self) -> Any:
        return None if self.has_value is None or self.has_value.all() else self.has_value

    def declared(self) -> Field:
        """Encoding a lossy field's pieces would change them again, so they are raw, as are those of original files."""
        field, codec = self.field, codec_of(self.field)
        shape: tuple[int | None, ...] = (None,) * len(field.shape)
        if not field.is_grid:
            return Field(field.name, field.kind, field.dtype, shape, role=field.role)
        if field.spatial_axes > _MOST_AXES:
            return Field(field.name, field.kind, field.dtype, shape)
        encoding = codec.name if codec.encode and codec.is_lossless else RAW.name
        tile = None if field.is_video else field.tile
        shape = (*shape[:-1], field.shape[-1])
        return replace(field, shape=shape, encoding=encoding, tile=tile, color=None, optional=False)


class Origins(Column):
    """Each sample's shard and name, for messages."""

    def __init__(self, names: Sequence[str], paths: Sequence[str], shard_numbers: Numbers) -> None:
        self._names, self._paths, self._shard_numbers = names, paths, shard_numbers

    def __len__(self) -> int:
        return len(self._names)

    def get(self, number: int) -> str:
        return f"{self._paths[self._shard_numbers[number]]}, sample {self._names[number]}"

    def take(self, numbers: Numbers) -> Column:
        used, shard_numbers = np.unique(self._shard_numbers[numbers], return_inverse=True)
        return Origins(pick(self._names, numbers), pick(self._paths, used), shard_numbers)
