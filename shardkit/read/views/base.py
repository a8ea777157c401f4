"""The views behind `select()` and `concat()`, and what all views share."""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shardkit.errors import UsageError
from shardkit.formats.schema import Field
from shardkit.read.locator import Locator, Selection, ShardSet
from shardkit.read.permutation import Draw
from shardkit.storage.ranges import Int64s
from shardkit.text import some


def identity_of(settings: str) -> str:
    """Saved Loader states hold a view's identity, so the text of its settings must never change."""
    return hashlib.sha256(settings.encode()).hexdigest()[:16]


class View(Locator):
    """Samples taken from one parent. `settings` are all that tells this view from others of the same parent."""

    def __init__(self, parent: Locator, *settings: object) -> None:
        self._parent = parent
        self.fields, self.classes, self.sample_bytes = parent.fields, parent.classes, parent.sample_bytes
        self.has_windows, self.identity = parent.has_windows, identity_of(repr((parent.identity, *settings)))

    @property
    def shard_sets(self) -> Sequence[ShardSet]:
        return self._parent.shard_sets


class Subset(View):
    """The parent's samples at some positions, in their order."""

    def __init__(self, parent: Locator, positions: Int64s) -> None:
        super().__init__(parent, hashlib.sha256(positions.astype("<i8").data).hexdigest())
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    def locate(self, positions: Int64s, draw: Draw) -> list[Selection]:
        return self._parent.locate(self._positions[positions], draw._replace(keeps_samples=True))


def chosen_positions(dataset: Locator, positions: ArrayLike | slice | None) -> Int64s:
    """The positions that a slice, a boolean mask or a list of integers chooses."""
    if isinstance(positions, slice):
        return np.arange(*positions.indices(len(dataset)))
    chosen = np.ma.filled(positions, False) if np.ma.isMaskedArray(positions) else np.asarray(positions)
    if chosen.dtype == bool and chosen.shape == (len(dataset),):
        return np.flatnonzero(chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise UsageError(
            f"select() takes integer positions, or one true or false for each of the {len(dataset):,} samples. "
            "For names, use select(names=...)."
        )
    return dataset.checked_positions(chosen.astype(np.int64))


def find_positions(dataset: Locator, what: str, held: list[Any], wanted: list[Any]) -> Int64s:
    """The positions of the wanted rows or names, given each position's. All clips or patches of a sample match."""
    found: defaultdict[Any, list[int]] = defaultdict(list)
    asked = set(wanted)
    for position, key in enumerate(held):
        if key in asked:
            found[key].append(position)
    skipped = {entry[what] for stored in dataset.shard_sets for entry in stored.manifest.skipped}
    lacking = [key for key in wanted if key not in found]
    if unknown := [key for key in lacking if key not in skipped]:
        example = f" Its {what}s look like {held[0]!r}." if held else ""
        raise UsageError(f"The dataset has no sample with the {what} {_some(unknown)}.{example}")
    if lacking:
        warnings.warn(f"Left out, because the conversion skipped them: {_some(lacking)}.", stacklevel=3)
    if len(dataset.shard_sets) > 1:
        _refuse_ambiguous(dataset, what, found)
    return np.array([position for key in wanted for position in found.get(key, ())], np.int64)


def _refuse_ambiguous(dataset: Locator, what: str, matches: dict[Any, list[int]]) -> None:
    for key, positions in matches.items():
        if len(positions) > 1 and len({found.stored.path for found in dataset.locate(np.array(positions), Draw())}) > 1:
            raise UsageError(f"Several of the joined datasets have the {what} {key!r}. Call select() before concat().")


def _some(keys: list[Any]) -> str:
    return some([repr(key) for key in keys])


class Joined(Locator):
    """Samples taken from several parts."""

    def __init__(self, parts: Sequence[Locator]) -> None:
        self._parts, self.has_windows = parts, any(part.has_windows for part in parts)

    @property
    def shard_sets(self) -> list[ShardSet]:
        return list(dict.fromkeys(stored for part in self._parts for stored in part.shard_sets))


class Concatenation(Joined):
    """Several datasets end to end."""

    def __init__(self, parts: Sequence[Locator]) -> None:
        for part in parts[1:]:
            if part.fields.keys() != parts[0].fields.keys():
                raise _unlike(parts[0], part, "joined", "their fields", list(parts[0].fields), list(part.fields))
            if part.classes != parts[0].classes:
                raise _unlike(parts[0], part, "joined", "their classes", parts[0].classes, part.classes)
            if (ours := parts[0].label_names) and (theirs := part.label_names) and _is_reordered(ours, theirs):
                raise _unlike(parts[0], part, "joined", "the columns of their labels", ours, theirs)
        super().__init__(parts)
        self._starts = np.cumsum([0, *map(len, parts)])
        self.fields = united_fields(parts, [part.fields for part in parts], "joined")
        self.classes, self.is_drawn = parts[0].classes, any(part.is_drawn for part in parts)
        self.sample_bytes = max(1, sum(part.sample_bytes * len(part) for part in parts) // max(1, len(self)))
        self.identity = identity_of(" ".join(part.identity for part in parts))

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def pools(self) -> list[Locator]:
        return [pool for part in self._parts for pool in part.pools]

    def locate(self, positions: Int64s, draw: Draw) -> list[Selection]:
        return [
            replace(selection, numbers=own[selection.numbers])
            for part, own in self._by_part(positions)
            for selection in self._parts[part].locate(
                positions[own] - self._starts[part], draw._replace(offset=draw.offset + part)
            )
        ]

    def positions_of(self, records: Int64s) -> Int64s:
        positions = np.empty_like(records)
        for part, own in self._by_part(records):
            start = self._starts[part]
            positions[own] = start + self._parts[part].positions_of(records[own] - start)
        return positions

    def _by_part(self, numbers: Int64s) -> list[tuple[int, Int64s]]:
        """Each part that holds some of these positions or records, and which of them."""
        parts = np.searchsorted(self._starts, numbers, side="right") - 1
        return [(part, np.flatnonzero(parts == part)) for part in np.unique(parts).tolist() or [0]]


def _is_reordered(ours: list[str], theirs: list[str]) -> bool:
    """Whether a name stands at different places in the two lists."""
    places = {name.lower(): at for at, name in enumerate(ours)}
    return any(places.get(name.lower(), at) != at for at, name in enumerate(theirs))


def united_fields(parts: Sequence[Locator], fields: Sequence[Mapping[str, Field]], verb: str) -> dict[str, Field]:
    """Fields that describe the values of all parts, given each one's. Raises UsageError if they do not go together."""
    for part, own in zip(parts[1:], fields[1:], strict=True):
        for name, first in fields[0].items():
            for difference in _differences(first, own[name]):
                raise _unlike(parts[0], part, verb, *difference)
    return {name: _united([own[name] for own in fields]) for name in fields[0]}


def _differences(ours: Field, theirs: Field) -> Iterator[tuple[str, object, object]]:
    name = ours.name
    if (ours.kind, ours.dtype, len(ours.shape)) != (theirs.kind, theirs.dtype, len(theirs.shape)):
        yield f"the types of {name!r}", ours.describe(), theirs.describe()
    if ours.kind == "array" and (ours.inline or theirs.inline) and ours != replace(theirs, optional=ours.optional):
        yield f"the shapes of {name!r}", ours.describe(), theirs.describe()
    if (ours.role, ours.axes) != (theirs.role, theirs.axes):
        yield f"the roles of {name!r}", (ours.role, ours.axes), (theirs.role, theirs.axes)
    if ours.normalization != theirs.normalization:
        yield f"the normalisations of {name!r}", ours.normalization, theirs.normalization


def _unlike(first: Locator, other: Locator, verb: str, what: str, ours: object, theirs: object) -> UsageError:
    advice = "the second with --like FIRST" if verb == "joined" else "both with the same options and constants"
    return UsageError(
        f"{first.path} and {other.path} cannot be {verb}: {what} differ, {ours} against {theirs}. Convert {advice}."
    )


def _united(fields: Sequence[Field]) -> Field:
    """One field that describes the values of all of these."""
    sizes = zip(*(field.shape for field in fields), strict=True)
    shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in sizes)
    optional, inline = any(field.optional for field in fields), all(field.inline for field in fields)
    return replace(fields[0], shape=shape, optional=optional, inline=inline)
