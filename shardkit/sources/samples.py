"""The source that every kind is listed as: named columns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardkit.errors import BadSampleError, UsageError, redact
from shardkit.formats.schema import Field
from shardkit.sources.columns import BadValueError, Column, Mapped, Numbers, Stacked
from shardkit.sources.files import Fingerprint
from shardkit.sources.names import some
from shardkit.sources.protocol import Sample, Source, Split


class Ref(NamedTuple):
    """Where a field comes from: a column, or one key of a column whose values are dicts."""

    column: Column
    key: str | None = None
    field: Field | None = None
    """What the key's values are known to be."""
    convert: Callable[[Any], Any] | None = None

    def pick(self, value: Any) -> Any:
        return _pick(self.key, self.convert, value)

    def alone(self) -> Column:
        """A column of this field's values."""
        is_whole = self.key is None and self.convert is None
        return self.column if is_whole else Mapped(self.column, partial(_pick, self.key, self.convert))


def _pick(key: str | None, convert: Callable[[Any], Any] | None, value: Any) -> Any:
    if key is not None and value is not None:
        value = value.get(key)
    return convert(value) if convert else value


@dataclass(frozen=True)
class Samples(Source):
    """Samples whose fields are columns."""

    names: Column
    origins: Column
    fields: dict[str, Ref]
    open_ended: tuple[Column, frozenset[str]] | None = None
    """A column of dicts and the keys seen in it so far. Keys that turn up later are passed on, not lost."""

    def __len__(self) -> int:
        return len(self.names)

    def name(self, number: int) -> str:
        return self.names.get(number)

    def origin(self, number: int) -> str:
        return redact(self.origins.get(number))

    def load(self, number: int) -> Sample:
        loaded: dict[Column, Any] = {}
        sample = {}
        try:
            for name, ref in self.fields.items():
                if ref.column not in loaded:
                    loaded[ref.column] = ref.column.get(number)
                sample[name] = ref.pick(loaded[ref.column])
        except BadValueError as error:
            raise BadSampleError(f"{self.origin(number)}: {error}") from None
        if self.open_ended:
            column, seen = self.open_ended
            sample |= {key: value for key, value in loaded.get(column, {}).items() if key not in seen}
        return sample

    def take(self, numbers: Numbers) -> "Samples":
        numbers = np.asarray(numbers, np.int64)
        taken = {column: column.take(numbers) for column in self.columns()}
        fields = {name: ref._replace(column=taken[ref.column]) for name, ref in self.fields.items()}
        column, seen = self.open_ended or (None, frozenset())
        open_ended = (taken[column], seen) if column is not None and column in taken else None
        return Samples(self.names.take(numbers), self.origins.take(numbers), fields, open_ended)

    def close(self) -> None:
        for column in self.columns():
            column.close()

    def columns(self) -> list[Column]:
        return list(dict.fromkeys(ref.column for ref in self.fields.values()))


@dataclass(frozen=True)
class Part:
    """One split while options are being applied to it."""

    samples: Samples
    rows: Numbers
    chunks: Numbers | None = None
    examples: Sequence[int] = ()

    @classmethod
    def of(cls, samples: Samples, chunks: Numbers | None = None) -> "Part":
        return cls(samples, np.arange(len(samples), dtype=np.int64), chunks)

    @classmethod
    def stack(cls, parts: Sequence["Part"]) -> "Part":
        """Parts with the same fields, one after the other."""
        if len(parts) == 1:
            return parts[0]
        fields, stacked = {}, {}
        for name, ref in parts[0].samples.fields.items():
            if ref.column not in stacked:
                stacked[ref.column] = Stacked.of([part.samples.fields[name].column for part in parts])
            fields[name] = ref._replace(column=stacked[ref.column])
        names = Stacked.of([part.samples.names for part in parts])
        origins = Stacked.of([part.samples.origins for part in parts])
        return cls.of(Samples(names, origins, fields), _stack_chunks(parts))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def fields(self) -> dict[str, Ref]:
        return self.samples.fields

    def with_fields(self, fields: dict[str, Ref]) -> "Part":
        return replace(self, samples=replace(self.samples, fields=fields))

    def take(self, numbers: Numbers) -> "Part":
        chunks = None if self.chunks is None else self.chunks[numbers]
        examples = np.flatnonzero(np.isin(numbers, self.examples)).tolist()
        return Part(self.samples.take(numbers), self.rows[numbers], chunks, examples)

    def to_split(self) -> Split:
        """The finished split, less the fields that none of its samples has."""
        fields, declared, examples = {}, {}, set(self.examples)
        for name, ref in self.fields.items():
            present = ref.column.present()
            if present is not None:
                if not present.any():
                    continue
                examples.add(int(present.argmax()))
            fields[name] = ref
            if known := ref.field or ref.column.declared():
                declared[name] = replace(known, name=name, optional=known.optional or present is not None)
        return Split(replace(self.samples, fields=fields), self.rows, self.chunks, declared, sorted(examples))


def _stack_chunks(parts: Sequence[Part]) -> Numbers | None:
    if all(part.chunks is None for part in parts):
        return None
    stacked, count = [], 0
    for part in parts:
        stacked.append(count + (np.arange(len(part)) if part.chunks is None else part.chunks))
        count = int(stacked[-1].max(initial=count)) + 1
    return np.concatenate(stacked)


@dataclass
class Found:
    """A source as its own kind lists it, before the options that work on any kind."""

    where: str
    """The source, for messages."""
    parts: dict[str, Part]
    paths: list[str]
    fingerprint: Fingerprint | None
    notices: list[str] = field(default_factory=list)
    options_used: set[str] = field(default_factory=set)
    """Those of the options for particular kinds that apply to this one."""
    empty_classes: Sequence[str] = ()
    """Class names that no sample has."""
    label_names: dict[str, Sequence[str]] = field(default_factory=dict)
    """For fields of integers, what the source says that they stand for."""
    by_row: bool = False
    """Whether samples are rows, rather than files."""

    def field_names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts.values() for name in part.fields))

    def require(self, names: Iterable[str], option: str) -> None:
        """Refuse names that are not fields of the source."""
        known = self.field_names()
        if unknown := [name for name in names if name not in known]:
            raise UsageError(f"{option}: {self.where} has no field {unknown[0]!r}. Choose from: {some(known, 40)}.")
