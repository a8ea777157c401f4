"""Several datasets end to end."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from shardkit.errors import UsageError
from shardkit.formats.schema import Field
from shardkit.read.dataset import Dataset
from shardkit.read.selection import Selection
from shardkit.read.stored import as_dataset
from shardkit.storage.store import Int64s


def concat(datasets: Iterable[Dataset | str | os.PathLike[str]]) -> Dataset:
    """A view of several datasets, one after another. They must agree in fields, classes and normalisation."""
    if isinstance(datasets, Dataset | str | os.PathLike) or not (parts := [as_dataset(one) for one in datasets]):
        raise UsageError("Give concat() a list of one or more datasets.")
    return Concatenation(parts)


class Concatenation(Dataset):
    def __init__(self, parts: Sequence[Dataset]) -> None:
        for part in parts[1:]:
            _check_alike(parts[0], part)
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self.fields = {name: _united([part.fields[name] for part in parts]) for name in parts[0].fields}
        self.classes = parts[0].classes
        self._stored = list({id(stored): stored for part in parts for stored in part._stored}.values())
        self._sample_bytes = max(1, sum(part._sample_bytes * len(part) for part in parts) // max(1, len(self)))
        self._identity = hashlib.sha256(" ".join(part._identity for part in parts).encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _locate(self, positions: Int64s, draw: int) -> list[Selection]:
        return [
            replace(selection, places=places[selection.places])
            for number, places in self._by_part(positions)
            for selection in self._parts[number]._locate(positions[places] - self._starts[number], draw + number)
        ]

    def _in_storage_order(self, places: Int64s) -> Int64s:
        positions = np.empty_like(places)
        for number, own in self._by_part(places):
            start = self._starts[number]
            positions[own] = start + self._parts[number]._in_storage_order(places[own] - start)
        return positions

    def _by_part(self, numbers: Int64s) -> list[tuple[int, Int64s]]:
        parts = np.searchsorted(self._starts, numbers, side="right") - 1
        return [(part, np.flatnonzero(parts == part)) for part in np.unique(parts).tolist() or [0]]


def _check_alike(first: Dataset, other: Dataset) -> None:
    def refuse(what: str, ours: object, theirs: object) -> UsageError:
        return UsageError(
            f"{first._stored[0].path} and {other._stored[0].path} cannot be joined: {what} differ, {ours} against "
            f"{theirs}. Convert the second with --like FIRST."
        )

    if first.fields.keys() != other.fields.keys():
        raise refuse("their fields", list(first.fields), list(other.fields))
    if first.classes != other.classes:
        raise refuse("their classes", first.classes, other.classes)
    for name, ours in first.fields.items():
        theirs = other.fields[name]
        if (ours.kind, ours.dtype, len(ours.shape)) != (theirs.kind, theirs.dtype, len(theirs.shape)):
            raise refuse(f"the types of {name!r}", ours.describe(), theirs.describe())
        if ours.kind == "array" and (ours.inline or theirs.inline) and ours != replace(theirs, optional=ours.optional):
            raise refuse(f"the shapes of {name!r}", ours.describe(), theirs.describe())
        if (ours.role, ours.axes) != (theirs.role, theirs.axes):
            raise refuse(f"the roles of {name!r}", (ours.role, ours.axes), (theirs.role, theirs.axes))
        if ours.normalization != theirs.normalization:
            raise refuse(f"the normalisations of {name!r}", ours.normalization, theirs.normalization)


def _united(fields: Sequence[Field]) -> Field:
    sizes = zip(*(field.shape for field in fields), strict=True)
    shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in sizes)
    optional, inline = any(field.optional for field in fields), all(field.inline for field in fields)
    return replace(fields[0], shape=shape, optional=optional, inline=inline)
