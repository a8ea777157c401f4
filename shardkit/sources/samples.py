"""The model of a source: a `Listing` holds a `Samples` for each split, and that is a table of lazy columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, UsageError, redact
from shardkit.formats.schema import Field
from shardkit.parallel.system import available_memory
from shardkit.sources.columns import BadValueError, Column, Mapped, Numbers, Stacked
from shardkit.sources.files import Fingerprint
from shardkit.text import some

_PLANNED_ROW_BYTES = 24  # A plan holds three 8-byte numbers a row: as listed, as shuffled, and in its shard.
_NESTED = (list, tuple, dict)
SourceSample = dict[str, Any]
"""Field name to value: an array, a number, text, JSON (list or dict), bytes, None (absent), or a class below."""


@dataclass(frozen=True)
class ImageFile:
    """An image still encoded, so that the converter can keep its bytes, decode it reduced, or read it as a mask."""

    path: str
    data: bytes


@dataclass(frozen=True)
class Volume:
    """A scan whose axes are known from its file: (D, H, W, C)."""

    path: str
    voxels: NDArray[Any]
    affine: NDArray[np.float64] | None = None
    """Takes the first three indices in its file to world coordinates."""
    step: float = 0.0
    """For a file that stores scaled integers, the difference between one value and the next."""
    original_size: tuple[int, ...] | None = None
    """The size in its file, once it has been turned or resampled."""


class Video(ABC):
    """Frames that arrive one at a time, already sampled and upright, and are never held whole."""

    path: str

    @abstractmethod
    def frames(self) -> Iterator[tuple[float, NDArray[np.uint8] | ImageFile]]:
        """Each frame's time in seconds from the first, and its (H, W, 3) pixels or its file."""

    @abstractmethod
    def expected_frames(self) -> int:
        """A cheap guess at the number of frames, for size estimates only."""


class Ref(NamedTuple):
    """Where a field's values come from: a column, or one key of a column of dicts, perhaps through a function."""

    column: Column
    key: str | None = None
    convert: Callable[[Any], Any] | None = None

    def alone(self) -> Column:
        """A column of this field's values."""
        is_whole = self.key is None and self.convert is None
        return self.column if is_whole else Mapped(self.column, partial(_pick, self.key, self.convert))


def _pick(key: str | None, convert: Callable[[Any], Any] | None, value: Any) -> Any:
    if key is not None and value is not None:
        value = value.get(key)
    return convert(value) if convert else value


@dataclass(eq=False)
class Samples:
    """The samples of one split, numbered from 0, as a table of lazy columns.

    It can be pickled: files are opened on first use, in the process that loads. `load` is thread-safe.
    """

    names: Column
    origins: Column
    fields: dict[str, Ref]
    rows: Numbers = field(default_factory=lambda: np.empty(0, np.int64))
    """Each sample's row in the source: by default 0, 1, 2 and so on. In a listing they increase."""
    chunks: Numbers | None = None
    """For a source of compressed chunks, each sample's chunk. Samples that share one are cheap to load together."""
    examples: Sequence[int] = ()
    """Samples for the planner to try besides the first ones, so that it meets every optional field."""
    declared: Mapping[str, Field] = field(default_factory=dict)
    """Fields whose kind and type are known for all samples, such as a table's columns. Others are inferred."""
    open_ended: tuple[Column, frozenset[str]] | None = None
    """For samples whose fields are not all known in advance: a column of dicts, and the keys that are known.

    `load` adds every other key as a field, so that none is lost.
    """
    file_starts: Sequence[int] = ()
    """The rows at which another file begins, where the samples' names do not show it."""

    def __post_init__(self) -> None:
        if not len(self.rows):
            self.rows = np.arange(len(self.names), dtype=np.int64)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, number: int) -> str:
        """The sample's name in the dataset."""
        return self.names.get(number)

    def origin(self, number: int) -> str:
        """Where a user finds the sample, for messages: a path, or a path and a row."""
        return redact(self.origins.get(number))

    def load(self, number: int) -> SourceSample:
        """Read one sample. Undecodable content raises BadSampleError, failed I/O StorageError."""
        loaded: dict[Column, Any] = {}
        sample = {}
        try:
            for name, (column, key, convert) in self.fields.items():
                if column not in loaded:
                    loaded[column] = column.get(number)
                sample[name] = _pick(key, convert, loaded[column])
            if self.open_ended:
                column, listed = self.open_ended
                whole = loaded.get(column, {}) if self.fields else column.get(number)
                sample |= {key: value for key, value in whole.items() if key not in listed}
        except BadValueError as error:
            raise BadSampleError(f"{self.origin(number)}: {error}") from None
        return sample

    def block_bytes(self) -> int | None:
        """About how many bytes a sample takes, if each field is a whole column that gives blocks. Otherwise None."""
        sizes = [ref.column.block_bytes() for ref in self.fields.values()]
        return sum(filter(None, sizes)) if self._has_plain_fields() and None not in sizes else None

    def take(self, numbers: Numbers) -> "Samples":
        """These samples, in this order, with their names and rows. The result pickles without the others."""
        numbers = np.asarray(numbers, np.int64)
        taken = {column: column.take(numbers) for column in self.columns()}
        column, listed = self.open_ended or (None, frozenset())
        return Samples(
            self.names.take(numbers),
            self.origins.take(numbers),
            {name: ref._replace(column=taken[ref.column]) for name, ref in self.fields.items()},
            self.rows[numbers],
            None if self.chunks is None else self.chunks[numbers],
            np.flatnonzero(np.isin(numbers, self.examples)).tolist(),
            self.declared,
            (taken[column], listed) if column is not None and column in taken else None,
            self.file_starts,
        )

    @staticmethod
    def stack(parts: Sequence["Samples"]) -> "Samples":
        """The parts one after the other, each sample with the fields that it had. Rows count on through them all."""
        if len(parts) == 1:
            return replace(parts[0], rows=np.arange(len(parts[0]), dtype=np.int64))
        names, origins = Stacked.of([part.names for part in parts]), Stacked.of([part.origins for part in parts])
        stacked, first = Samples(names, origins, {}, chunks=_stack_chunks(parts)), parts[0].fields
        if all(part.fields.keys() == first.keys() and part._has_plain_fields() for part in parts):
            stacked.fields = {name: Ref(Stacked.of([part.fields[name].column for part in parts])) for name in first}
        else:
            stacked.open_ended = Stacked.of([_WholeSamples(part) for part in parts]), frozenset()
        return stacked

    def _has_plain_fields(self) -> bool:
        return not self.open_ended and all(ref == Ref(ref.column) for ref in self.fields.values())

    def columns(self) -> list[Column]:
        """The columns that `load` reads, each once."""
        if self.open_ended and not self.fields:
            return [self.open_ended[0]]
        return list(dict.fromkeys(ref.column for ref in self.fields.values()))

    def close(self) -> None:
        """Close any open files. A later `load` opens them again."""
        for column in self.columns():
            column.close()

    def finished(self) -> "Samples":
        """These samples with `declared` and `examples` filled in, less undeclared fields that none of them has."""
        fields, declared, examples = {}, {}, set(self.examples)
        for name, ref in self.fields.items():
            present = ref.column.present()
            if present is not None:
                if not (present.any() or (name in self.declared and self.declared[name].optional)):
                    continue
                examples.add(int(present.argmax()))
            fields[name] = ref
            if known := ref.column.declared():
                declared[name] = replace(known, name=name, optional=known.optional or present is not None)
        return replace(self, fields=fields, declared=declared, examples=sorted(examples))


def row_numbers(where: str, count: int) -> Numbers:
    """0, 1, 2 and so on, for a source that says that it has `count` rows, unless no plan for so many would fit."""
    if count * _PLANNED_ROW_BYTES <= available_memory():
        with suppress(MemoryError):
            return np.arange(count, dtype=np.int64)
    raise DataError(
        f"{where}: it has {count:,} rows, and there is not enough memory to list so many. "
        "Check that its first axis counts samples, or divide it into smaller sources."
    )


def is_too_deep(values: Iterable[Any], limit: int) -> bool:
    """Whether any of the values nests lists or dicts more than `limit` levels deep, the value of --max-json-depth."""
    for _ in range(limit + 1):
        # Each is taken once, because a Python list may hold itself.
        level = {id(value): value for value in values if isinstance(value, _NESTED)}
        if not level:
            return False
        values = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level.values())
    return True


class _WholeSamples(Column):
    """Each sample as one dict, so that samples with different fields can share a column."""

    is_costly = True

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self.holds_video = any(column.holds_video for column in samples.columns())

    def __len__(self) -> int:
        return len(self._samples)

    def get(self, number: int) -> SourceSample:
        return self._samples.load(number)

    def take(self, numbers: Numbers) -> Column:
        return _WholeSamples(self._samples.take(numbers))

    def close(self) -> None:
        self._samples.close()


def _stack_chunks(parts: Sequence[Samples]) -> Numbers | None:
    if all(part.chunks is None for part in parts):
        return None
    stacked, count = [], 0
    for part in parts:
        stacked.append(count + (np.arange(len(part)) if part.chunks is None else part.chunks))
        count = int(stacked[-1].max(initial=count)) + 1
    return np.concatenate(stacked)


@dataclass
class Listing:
    """All that is known of a conversion's input before any sample is decoded.

    The source's kind fills it in, and `list_source` then applies the options that work on every kind.
    """

    where: str
    """The source, for messages."""
    paths: list[str]
    """The files and folders that are read, which OUT must stay out of. A Python source has none."""
    splits: dict[str, Samples] = field(default_factory=dict)
    """By folder name under OUT, the training split first. The only key is "" where there are no splits."""
    digest: Fingerprint = field(default_factory=Fingerprint)
    """Each file that is read is added to it, so that a rerun sees whether the source has changed."""
    notices: list[str] = field(default_factory=list)
    classes: Sequence[str] | None = None
    """Class names by id. `Samples.load` gives `label` as ids already."""
    box_classes: str | None = None
    """The per-box field that holds the ids of `classes`, where `label` does not."""
    empty_classes: Sequence[str] = ()
    """Class names that no sample has."""
    label_names: dict[str, Sequence[str]] = field(default_factory=dict)
    """For fields of integers, the name that the source gives to each value."""
    label_columns: Sequence[str] = ()
    """The fields that --label has made one vector of, in its order."""
    options_used: set[str] = field(default_factory=set)
    """Of the options that are only for some sources, those that apply to this one."""
    by_row: bool = False
    """Whether samples are rows, rather than files."""
    is_opened: bool = False
    """Whether the source is a dataset that the program has opened, which its own conversion may replace."""

    @property
    def fingerprint(self) -> str | None:
        """Changes when any source file's name, size or time does. None for Python sources."""
        return str(self.digest) if self.paths else None

    @property
    def changed_last(self) -> str:
        """The path of the local file that was written, renamed or touched most recently."""
        return self.digest.latest[1]

    @property
    def holds_video(self) -> bool:
        """Whether any field is a video. For a Python source, its first samples decide."""
        return any(column.holds_video for samples in self.splits.values() for column in samples.columns())

    def field_names(self) -> list[str]:
        return list(dict.fromkeys(name for samples in self.splits.values() for name in samples.fields))

    def require(self, names: Iterable[str], option: str) -> None:
        """Refuse names that are not fields of the source."""
        known = self.field_names()
        if unknown := [name for name in names if name not in known]:
            raise UsageError(f"{option}: {self.where} has no field {unknown[0]!r}. Choose from: {some(known, 40)}.")
