"""`StoredColumn`: a field whose values lie in shards, loaded one by one or copied in blocks."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError
from shardkit.formats.block import Payloads
from shardkit.formats.codecs import ORIGINAL, RAW, codec_of
from shardkit.formats.container import Measures
from shardkit.formats.index.index import Index, column_name, expand_runs
from shardkit.formats.schema import Field, role_of
from shardkit.kernels.gather import CHECKSUM, FILE, LENGTH, OFFSET
from shardkit.kernels.pack import Slices
from shardkit.pixels.picture import suffix_of
from shardkit.sources.columns import BadValueError, Column, Numbers, groups_of, pick
from shardkit.sources.files import check_size
from shardkit.sources.samples import ImageFile
from shardkit.sources.shards.values import ShardFile, StoredValue
from shardkit.storage.ranges import RangeReader, Ranges, ReadHints

_LARGEST_BLOCK = 64 << 20  # A block is sized by the average sample, and may meet much larger ones.
_SIGNATURE_BYTES = 64


class Runs(NamedTuple):
    """A varying number of rows for each sample, held end to end."""

    rows: NDArray[Any]
    ends: Numbers

    @classmethod
    def of(cls, rows: NDArray[Any], counts: Numbers) -> "Runs":
        return cls(rows, np.cumsum(counts))

    def get(self, number: int) -> NDArray[Any]:
        return self.rows[self.ends[number - 1] if number else 0 : self.ends[number]]

    def take(self, numbers: Numbers) -> "Runs":
        starts = np.where(numbers > 0, self.ends[numbers - 1], 0)
        counts = self.ends[numbers] - starts
        return Runs.of(self.rows[expand_runs(starts, counts)], counts)


class FieldInShard(NamedTuple):
    """A shard, and how a field is stored there. Joined datasets may each store it in their own way."""

    file: ShardFile
    field: Field


@dataclass(eq=False)
class StoredColumn(Column):
    """A field whose values lie in shards."""

    field: Field
    shards: Sequence[FieldInShard]
    shard_numbers: Numbers
    has_value: NDArray[np.bool_]
    shapes: Numbers
    extents: Runs
    original_sizes: Numbers
    measured: Runs
    """An image's moments, or a mask's foreground."""
    max_bytes: int
    is_picture: bool = False
    """Whether a bytes field holds image files."""
    source_axes: str | None = None
    """The axes of the arrays that an image or mask came from. None if it came from files that state their own."""
    _readers: dict[int, RangeReader] = dataclasses.field(default_factory=dict, init=False)
    """The readers of blocks, one for each folder, by the number of its first shard."""

    is_costly = suits_threads = True

    def __post_init__(self) -> None:
        self.holds_video = self.field.is_video

    @classmethod
    def read(
        cls,
        field: Field,
        parts: Sequence[tuple[Index, Numbers, Field]],
        shards: Sequence[FieldInShard],
        shard_numbers: Numbers,
        max_bytes: int,
    ) -> "StoredColumn":
        """The column of some records of each index, end to end. `shard_numbers` says where each record lies."""
        pieces = zip(*(_columns_of(*part) for part in parts), strict=True)
        present, shapes, extents, extent_counts, sizes, measured, measured_counts = map(np.concatenate, pieces)
        extents_of, measured_of = Runs.of(extents, extent_counts), Runs.of(measured, measured_counts)
        return cls(field, shards, shard_numbers, present, shapes, extents_of, sizes, measured_of, max_bytes)

    def __len__(self) -> int:
        return len(self.has_value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}

    def get(self, number: int) -> Any:
        if not self.has_value[number]:
            return None
        (shard, field), extents = self.shards[self.shard_numbers[number]], self.extents.get(number)
        if not field.is_video:
            check_size(shard.path, int(extents[:, 1].sum()), self.max_bytes)
        measures = Measures()
        if aspect := role_of(field).measure:
            measures = Measures.from_index(aspect, self.original_sizes[number].tolist(), self.measured.get(number))
        value = StoredValue(field, shard, tuple(self.shapes[number].tolist()), extents.tolist(), measures)
        if field.is_grid or _is_packed(field):
            return value
        try:
            return ImageFile(shard.path, value.unpacked()) if self.is_picture else value.unpacked()
        except BadSampleError as error:
            raise BadValueError(str(error)) from error

    def take(self, numbers: Numbers) -> Column:
        used, shard_numbers = np.unique(self.shard_numbers[numbers], return_inverse=True)
        return replace(
            self,
            shards=pick(self.shards, used),
            shard_numbers=shard_numbers,
            has_value=self.has_value[numbers],
            shapes=self.shapes[numbers],
            extents=self.extents.take(numbers),
            original_sizes=self.original_sizes[numbers],
            measured=self.measured.take(numbers),
        )

    def block_bytes(self) -> int | None:
        if self.is_picture or self.field.kind == "json" or self.field.name.endswith("affine"):
            return None  # These may change on their way.
        if not self.has_value.all() or any(file.compressed or field.in_parts for file, field in self.shards):
            return None
        return max(1, int(self.extents.rows[:, 1].mean()))

    def payloads(self, numbers: slice) -> Payloads | None:
        """A run of values as they are stored, for one call to read and check. None if any needs a closer look."""
        field, codec, extents = self.field, codec_of(self.field), self.extents.rows[numbers]
        lengths, shapes = extents[:, 1], self.shapes[numbers]
        if lengths.min() < 0 or lengths.max() > min(self.max_bytes, _LARGEST_BLOCK) or lengths.sum() > _LARGEST_BLOCK:
            return None
        is_raw = field.kind == "array" and codec.is_verbatim
        if is_raw and (shapes.prod(axis=1) * field.numpy_dtype.itemsize != lengths).any():
            return None
        read = partial(self._read, np.column_stack([self.shard_numbers[numbers], extents]))
        if not codec.keeps_file:
            return self._with_measures(Payloads(Slices(b"", 0, lengths, True, read), shapes, [codec.suffix]), numbers)
        data, starts = np.empty(lengths.sum(), np.uint8), np.cumsum(lengths) - lengths
        read(data, starts)  # A file's first bytes decide its member's name, so they are needed before the framing.
        heads = zip(starts.tolist(), (starts + np.minimum(lengths, _SIGNATURE_BYTES)).tolist(), strict=True)
        suffixes = [suffix_of(data.data[start:end]) or "" for start, end in heads]
        payloads = Payloads(Slices(data, starts, lengths, True), shapes, suffixes)
        return self._with_measures(payloads, numbers) if all(suffixes) else None

    def _read(self, pieces: Numbers, out: NDArray[np.uint8], starts: Numbers) -> Numbers:
        """Fill `out` from a table of pieces, and give the checksums that they have passed."""
        files = [shard.file for shard in self.shards]
        sizes = np.array([file.size for file in files])[pieces[:, FILE]]
        if ((pieces[:, OFFSET] < 0) | (pieces[:, OFFSET] > sizes - pieces[:, LENGTH])).any():
            raise BadValueError("a value lies outside its shard")
        folders: dict[int, int] = {}
        numbers = np.array([folders.setdefault(id(file.location.store), at) for at, file in enumerate(files)])
        for first, own in groups_of(numbers[pieces[:, FILE]]):
            store, members = files[first].location.store, np.flatnonzero(numbers == first)
            table, reader = pieces[own], self._readers.get(first)
            table[:, FILE] = members.searchsorted(table[:, FILE])
            if reader is None:
                names = [file.location.name for file in pick(files, members)]
                reader = store.reader(names, [file.size for file in pick(files, members)], ReadHints(long_lived=True))
                reader = self._readers.setdefault(first, reader)
            elif reader.waits:
                reader.will_need(Ranges.of(table))
            if reader.read_checked(table, out, starts[own]):
                raise BadValueError("a value fails its checksum")
        return pieces[:, CHECKSUM]

    def _with_measures(self, payloads: Payloads, numbers: slice) -> Payloads | None:
        """None where the index lacks measures, as that of other programs' shards does."""
        if not role_of(self.field).measure:
            return payloads
        sizes, (rows, ends) = self.original_sizes[numbers], self.measured.take(np.arange(*numbers.indices(len(self))))
        if not sizes.any(axis=1).all():
            return None
        if not self.field.is_image:
            is_measured = np.diff(ends, prepend=0).all() or not codec_of(self.field).keeps_file
            return payloads._replace(original_sizes=sizes, measured=np.split(rows, ends[:-1])) if is_measured else None
        if (np.diff(ends, prepend=0) != self.field.shape[-1]).any():
            return None
        return payloads._replace(original_sizes=sizes, measured=rows.reshape(len(sizes), -1, 3))

    def present(self) -> NDArray[np.bool_] | None:
        return None if self.has_value.all() else self.has_value

    def declared(self) -> Field:
        field = replace(self.field, shape=(None,) * len(self.field.shape), optional=False)
        if field.is_grid:
            return replace(field, shape=(*field.shape[:-1], self.field.shape[-1]))
        return field if _is_packed(field) else replace(field, encoding=ORIGINAL.name if self.is_picture else RAW.name)

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()


def _is_packed(field: Field) -> bool:
    """Whether it is an array in an encoding that a conversion writes, so that a copy spares encoding it again."""
    return field.kind == "array" and codec_of(field).encode is not None and not codec_of(field).is_verbatim


def _columns_of(index: Index, records: Numbers, field: Field) -> tuple[NDArray[Any], ...]:
    """One index's share of the arrays of a `StoredColumn`."""
    present = index.take(column_name(field, "present"), records).astype(bool)
    nothing, none = np.empty((len(records), 0), np.int64), np.zeros(len(records), np.int64)
    shapes = index.numbers(column_name(field, "shape"), records) if field.kind == "array" else nothing
    extents, counts = index.parts(field, records)
    if not (aspect := role_of(field).measure):
        return present, shapes, extents.astype(np.int64), counts, nothing, none[:0], none
    sizes = index.numbers(column_name(field, "original_size"), records)
    return present, shapes, extents.astype(np.int64), counts, sizes, *index.ragged(column_name(field, aspect), records)
