"""The view behind `mix()`, which draws from several datasets by weight."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError, whole_number
from shardkit.formats.schema import Field, role_of
from shardkit.read.locator import Locator, Selection
from shardkit.read.permutation import Draw, derive_key, permute
from shardkit.read.read_plan import renumbered
from shardkit.read.views.base import Joined, identity_of, united_fields
from shardkit.storage.ranges import Int64s
from shardkit.text import some

_CYCLES = 3  # Keeps these keys apart from those of an epoch's order, views and transforms.
_FINEST_SHARE = 10**9
_MOST_SAMPLES = 2**63 // _FINEST_SHARE - 1


class Mix(Joined):
    """An endless sequence of samples, cut into epochs.

    The parts take turns, as evenly as their weights allow. Each goes through all of its samples in a seeded order (a
    *cycle*), and then again in another. Nothing is kept: any turn can be computed from its number.
    """

    is_drawn = is_shuffled = True

    def __init__(self, parts: Sequence[Locator], weights: Any, samples: int | None) -> None:
        shares = _checked_shares(parts, weights)
        self.classes = _united_classes(parts)
        self._class_ids = [_class_ids(part, self.classes) for part in parts]
        self.fields = united_fields(parts, _shared_fields(parts, self._class_ids, self.classes), "mixed")
        super().__init__(parts)
        self._length = sum(map(len, parts)) if samples is None else whole_number("samples", samples)
        if self._length > _MOST_SAMPLES:
            raise UsageError(f"An epoch of a mix holds at most {_MOST_SAMPLES:,} samples. Lower samples=.")
        self._shares = {
            number: (share / sum(shares[number:])).limit_denominator(_FINEST_SHARE)
            for number, share in enumerate(shares)
            if share
        }
        """For each part that is drawn from, its share of the turns that the parts before it leave."""
        self.sample_bytes = max(1, int(sum(s * part.sample_bytes for s, part in zip(shares, parts, strict=True))))
        settings = [part.identity for part in parts], list(map(str, self._shares.items())), self._length
        self.identity = identity_of(repr(("Mix", *settings)))

    def __len__(self) -> int:
        return self._length

    @property
    def pools(self) -> list[Locator]:
        return [pool for number in self._shares for pool in self._parts[number].pools]

    def locate(self, positions: Int64s, draw: Draw) -> list[Selection]:
        sequence = Draw() if draw.keeps_samples else draw
        # A turn's number is `first`, which may be of any size, plus its offset.
        first, offsets, waiting = sequence.epoch * self._length, positions, np.arange(len(positions))
        located: list[Selection] = []
        for number, share in self._shares.items():
            before, rest = divmod(first * share.numerator, share.denominator)
            taken, left = np.divmod(rest + offsets * share.numerator, share.denominator)
            is_own = left + share.numerator >= share.denominator
            if is_own.any() or not (len(positions) or located):
                own = waiting[is_own]
                for found, selection in self._from_part(number, before, taken[is_own], sequence.seed, draw):
                    located.append(self._renumbered(number, replace(selection, numbers=own[found])))
            first, offsets, waiting = first - before, (offsets - taken)[~is_own], waiting[~is_own]
        return located

    def _from_part(
        self, number: int, first: int, offsets: Int64s, seed: int, draw: Draw
    ) -> Iterator[tuple[Int64s, Selection]]:
        """The samples of some of a part's own turns, each selection with the indices of its turns."""
        part = self._parts[number]
        first_cycle, start = divmod(first, len(part))
        later, positions = np.divmod(start + offsets, len(part))
        order = np.argsort(later, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(later[order])) + 1)
        cycles = {first_cycle + int(later[own[0]]): own for own in groups if len(own)}
        for cycle, own in cycles.items():
            if not part.is_shuffled:
                positions[own] = permute(positions[own], len(part), derive_key(seed, cycle, _CYCLES, number))
        if not (cycles and (part.is_drawn or part.has_windows)):
            yield from ((selection.numbers, selection) for selection in part.locate(positions, Draw()))
            return
        for cycle, own in cycles.items():  # Each cycle is an epoch of the part, with clips or patches of its own.
            offset = derive_key(draw.key if draw.keeps_samples else draw._replace(epoch=0).key, number)
            for selection in part.locate(positions[own], Draw(derive_key(seed, number), cycle, offset)):
                yield own[selection.numbers], selection

    def _renumbered(self, number: int, selection: Selection) -> Selection:
        """A part's samples with the class ids of the mix."""
        ids, label = self._class_ids[number], self.fields.get(self._parts[number].class_field)
        if ids is None or label is None or not label.dtype:
            return selection
        if role_of(label).is_per_box:
            known = selection.new_ids.get(label.name)
            return replace(selection, new_ids={label.name: ids if known is None else ids[known]})
        values = np.asarray(selection.inline_values(label.name))
        new: NDArray[Any] = np.zeros((len(values), *map(int, label.shape)), label.numpy_dtype)  # type: ignore[arg-type]
        present = selection.present(label.name)
        if _is_vector(self._parts[number]):
            new[...] = _unknown(label)
            new[..., ids] = values
        else:
            new[present] = renumbered(values[present], ids)
        return replace(selection, extras={**selection.extras, label.name: new})


def _checked_shares(parts: Sequence[Locator], weights: Any) -> list[Fraction]:
    try:
        values = np.asarray(weights, np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.shape != (len(parts),) or not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise UsageError(
            f"mix() takes one weight for each of its {len(parts)} datasets, finite, none negative and not all zero, "
            f"not {weights!r}."
        )
    for part, weight in zip(parts, values, strict=True):
        if weight and not len(part):
            raise UsageError(f"{part.path}: the dataset, or this view of it, has no samples to mix. Leave it out.")
    exact = list(map(Fraction, values.tolist()))
    return [weight / sum(exact) for weight in exact]


def _united_classes(parts: Sequence[Locator]) -> list[str] | None:
    """The first part's classes with their ids, and then those that each later part adds."""
    named = [part for part in parts if part.label_names]
    for name, first in {part.class_field: part for part in reversed(named)}.items():
        is_shared = all(name in part.fields and part.fields[name].dtype for part in parts)
        for part in parts if is_shared else ():
            if not part.label_names or part.class_field != name:
                raise UsageError(
                    f"{first.path} and {part.path} cannot be mixed: classes are united by name, and the second "
                    f"has no names for its labels in {name!r}. Convert it with --classes NAME,NAME,..."
                )
    return list(dict.fromkeys(name for part in named for name in part.label_names or ())) or None


def _class_ids(part: Locator, classes: list[str] | None) -> Int64s | None:
    """The id in `classes` of each of a part's own."""
    if not (classes and part.label_names):
        return None
    ids = {name: number for number, name in enumerate(classes)}
    return np.array([ids[name] for name in part.label_names], np.int64)


def _is_vector(part: Locator) -> bool:
    """Whether the label has one value for each class, and is not a class id or a window of them."""
    return part.shard_sets[0].fields["label"].kind == "array"


def _shared_fields(
    parts: Sequence[Locator], class_ids: Sequence[Int64s | None], classes: list[str] | None
) -> list[Mapping[str, Field]]:
    """Each part's fields as the mix delivers them: those that all have, with labels for the united classes."""
    names = [name for name in parts[0].fields if all(name in part.fields for part in parts)]
    if not names:
        held = "; ".join(f"{part.path} has {', '.join(part.fields)}" for part in parts)
        raise UsageError(f"The datasets have no field in common: {held}. Convert with --fields NEW=OLD to rename some.")
    if others := sorted({name for part in parts for name in part.fields} - set(names)):
        warnings.warn(f"The mix leaves out {some(list(map(repr, others)))}, which some datasets lack.", stacklevel=4)
    masks = [repr(name) for name in names if parts[0].fields[name].role == "mask"]
    for part, ids in zip(parts, class_ids, strict=True):
        if masks and ids is not None and (ids != np.arange(len(ids))).any():
            warnings.warn(
                f"{part.path}: its classes have other ids in the mix, but {some(masks)} keeps its own. If those are "
                "class ids, renumber them in a transform at conversion.",
                stacklevel=4,
            )
    shared = [{name: part.fields[name] for name in names} for part in parts]
    for part, ids, fields in zip(parts, class_ids, shared, strict=True):
        label = fields.get(part.class_field)
        if ids is not None and classes and label and label.dtype and not role_of(label).is_per_box:
            fields["label"] = _united_label(part, label, classes)
    return list(shared)


def _united_label(part: Locator, label: Field, classes: list[str]) -> Field:
    own = part.label_names or []
    if not (label.inline and (label.shape[-1] == len(own) if _is_vector(part) else label.numpy_dtype.kind in "biu")):
        raise UsageError(
            f"{part.path}: its label, {label.describe()}, is neither a class id nor one value for each class, so it "
            "cannot be mixed. Rename it with --fields NEW=label."
        )
    if not _is_vector(part):
        return replace(label, dtype="int64")
    if lacking := [name for name in classes if name not in own]:
        given = f"so the mix gives its samples {_unknown(label)} there"
        warnings.warn(f"{part.path} has no label for {some(lacking)}, {given}.", stacklevel=5)
    return replace(label, shape=(*label.shape[:-1], len(classes)))


def _unknown(label: Field) -> float:
    """The value for a class that a dataset says nothing about: that of a table's empty cell, where the type has it."""
    return np.nan if label.numpy_dtype.kind == "f" else 0
