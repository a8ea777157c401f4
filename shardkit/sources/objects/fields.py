"""The fields of a source's objects: their roles, which of them holds the classes, and the ids of those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.formats.roles import BOXES, PER_BOX, Role, likely_classes
from shardkit.formats.schema import Field, role_of
from shardkit.options import SourceOptions
from shardkit.options.parsers import FieldForm
from shardkit.sources.columns import BadValueError, Values
from shardkit.sources.labels import final_classes, own_or_renamed
from shardkit.sources.layout.caller import caller
from shardkit.sources.samples import Listing, Ref, Samples

_NO_CLASS = -1


@dataclass(frozen=True)
class _Ids:
    """Turns a sample's classes, as the source gives them, into ids."""

    ids: Mapping[Any, int]
    """By name, and by the number that the source gives."""
    count: int

    def __call__(self, labels: Any) -> Any:
        if labels is None:
            return None
        try:
            return np.array([self.ids[label] for label in np.ravel(labels).tolist()], np.int64)
        except (KeyError, TypeError, ValueError):
            raise BadValueError(
                f"not all of {labels} are names of classes, or ids from 0 to {self.count - 1}. Correct them, or list "
                "every class with --classes."
            ) from None


class ObjectFields:
    """What a source says of its boxes and their rows, under the names that --fields gives them.

    Make it before --fields is applied. A source states roles in `Samples.declared`, and names in `label_names`.
    """

    def __init__(self, listing: Listing, options: SourceOptions) -> None:
        declared = {name: field for samples in listing.splits.values() for name, field in samples.declared.items()}
        chosen = options.fields or [(name, name) for name in (*declared, *listing.label_names)]
        self._listing, self._options = listing, options
        self._names = {new: listing.label_names[old] for new, old in chosen if old in listing.label_names}
        self._plain_names = None if "label" in listing.field_names() else listing.label_names.get("label")
        """The classes of a source that does not say which field they name, such as a Python dataset."""
        self._stated = {
            new: replace(declared[old], name=new)
            for new, old in chosen
            if old in declared and role_of(declared[old]).is_of_objects
        }

    def _stated_as(self, role: Role) -> list[str]:
        """A dataset that is converted again states its roles in its columns."""
        refs = (item for samples in self._listing.splits.values() for item in samples.fields.items())
        fields = {name: ref.column.declared() for name, ref in refs} | self._stated
        return [name for name, field in fields.items() if field and role_of(field) is role]

    def check_forms(self) -> None:
        """Refuse a form that --attach may be meant to follow, for boxes that the source has in pixels already."""
        who = caller()
        for form in map(FieldForm.parse, who.pixels.boxes if {"attach", "boxes"} <= who.given.keys() else ()):
            if (form.order != "xyxy" or form.is_relative) and form.name in self._stated_as(BOXES):
                raise UsageError(
                    f"--boxes {form}: the source has that field as corners in pixels, and what replaces it must be so "
                    f"too. For another form, attach the boxes under a new name, and give --fields {form.name}=NEW,..."
                )

    def class_field(self) -> str | None:
        """The field that holds each box's class, if that is what `ds.classes` is to name."""
        pixels, fields = caller().pixels, self._listing.field_names()
        per_box = self._stated_as(PER_BOX)
        per_box += [name for name in ("box_labels", *pixels.per_box) if pixels.boxes and name in fields]
        named = [name for name in per_box if name in self._names]
        is_labelled = "label" in fields and "label" not in per_box
        if is_labelled and named:
            self._listing.notices.append(
                f"{self._listing.where}: ds.classes will be those of the field label. For those of {named[0]}, leave "
                "out or rename label with --fields."
            )
        return None if is_labelled else named[0] if named else likely_classes(per_box)

    def assign_ids(self, field: str, known: Sequence[str] | None, may_add: bool) -> list[str] | None:
        """Turn the boxes' classes into ids, and return their names. Those `known` from another dataset keep theirs."""
        own, given = self._names.get(field, self._plain_names), self._options.classes
        holders = [samples for samples in self._listing.splits.values() if field in samples.fields]
        texts = [] if own else _texts([samples.fields[field] for samples in holders])
        if not (own := texts or own_or_renamed(own, given) or given or known):
            return None
        classes = final_classes(self._listing, own, given, known, may_add)
        ids = {name: number for number, name in enumerate(classes)}
        to_ids = _Ids(ids | {number: ids[name] for number, name in enumerate(own)} | {_NO_CLASS: _NO_CLASS}, len(own))
        is_table = any(isinstance(samples.fields[field].column, Values) for samples in holders)
        is_checked = field in self._stated_as(PER_BOX) and not is_table
        if is_checked and classes[: len(own)] == list(own):
            return classes
        for samples in holders:
            samples.fields[field] = samples.fields[field]._replace(convert=to_ids)
        is_optional = any(samples.fields[field].column.present() is not None for samples in holders)
        self._stated[field] = Field(field, "array", "int64", (None,), PER_BOX.name, optional=is_optional)
        return classes

    def declared_in(self, samples: Samples) -> Samples:
        """Finished samples, with the roles that the source states."""
        stated = {name: field for name, field in self._stated.items() if name in samples.fields}
        return replace(samples, declared={**samples.declared, **stated})


def _texts(refs: Sequence[Ref]) -> list[str]:
    """The sorted classes of a table's column that holds lists of names."""
    cells = (cell for ref in refs if isinstance(ref.column, Values) for cell in ref.column.items)
    return sorted({name for cell in cells if isinstance(cell, list) for name in cell if isinstance(name, str)})
