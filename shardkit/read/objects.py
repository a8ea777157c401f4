"""Keeps a sample's boxes and its per-box fields in step.

Geometry turns a box that it empties into four zeros, so that the index still gives every shape. Such boxes are dropped
here, last, together with their rows of the other fields.
"""

import re
import shlex
import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import fields as attributes
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.roles import BOXES, Role
from shardkit.formats.schema import Field, role_of
from shardkit.storage.ranges import Int64s

_BOX_WORD = "(box|(?<![a-z])(rect|rectangle|roi))(e?s)?"
_NAMED_AS_BOXES = re.compile(f"{_BOX_WORD}(_?(xyxy|xywh|cxcywh|2d))?$", re.I)


class _UnaskedBoxes(Field):
    """Boxes that `fields=` leaves out. They are read only to tell which rows of the per-box fields stay."""


def leading_boxes(roles: Mapping[str, Role]) -> str | None:
    """The boxes to which the per-box fields belong: the only field of boxes, or else the one named `boxes`."""
    names = [name for name, role in roles.items() if role is BOXES]
    return names[0] if len(names) == 1 else BOXES.name if BOXES.name in names else None


def roles_of(fields: Mapping[str, Field]) -> dict[str, Role]:
    return {name: role_of(field) for name, field in fields.items() if field.role}


def with_boxes(chosen: Mapping[str, Field], stored: Mapping[str, Field]) -> Mapping[str, Field]:
    """The fields to read: those chosen, and the boxes of any per-box fields among them."""
    if not any(role_of(field).is_per_box for field in chosen.values()):
        return chosen
    name = leading_boxes(roles_of(stored))
    if name is None or name in chosen:
        return chosen
    return {**chosen, name: _UnaskedBoxes(*(getattr(stored[name], each.name) for each in attributes(Field)))}


def drop_unasked(values: MutableMapping[str, Any], fields: Mapping[str, Field]) -> None:
    """Take from a sample or a batch what `with_boxes` has added."""
    for name, field in {**fields, **getattr(values, "fields", {})}.items():
        if isinstance(field, _UnaskedBoxes):
            for key in {name, f"{name}_length", f"{name}_present"} - (fields.keys() - {name}):
                values.pop(key, None)


def _groups(roles: Mapping[str, Role]) -> list[list[str]]:
    """Each field of boxes, followed by the fields that have a row for each of its boxes."""
    leading, per_box = leading_boxes(roles), [name for name, role in roles.items() if role.is_per_box]
    return [[name, *per_box] if name == leading else [name] for name, role in roles.items() if role is BOXES]


def has_area(boxes: NDArray[Any]) -> NDArray[np.bool_]:
    return np.greater(boxes[..., 2], boxes[..., 0])


def drop_empty(sample: MutableMapping[str, Any], roles: Mapping[str, Role]) -> None:
    """Drop a sample's empty boxes and their rows. Boxes that `windows()` has stacked keep their places."""
    for name, *others in _groups(roles):
        if sample.get(name) is None or np.ndim(sample[name]) != 2:
            continue
        kept = has_area(sample[name])
        if key := _out_of_step(sample, len(kept), others):
            which = f"The sample {sample_name!r}" if (sample_name := getattr(sample, "name", "")) else "A sample"
            count = len(sample[key]) if np.iterable(sample[key]) else "no"
            raise UsageError(f"{which} has {len(kept)} boxes in {name!r}, but {count} rows in {key!r}. {_rule(others)}")
        for key in () if kept.all() else (name, *others):
            if (rows := sample.get(key)) is not None:
                sample[key] = list(compress(rows, kept)) if isinstance(rows, list | tuple) else rows[kept]


def warn_if_out_of_step(sample: Mapping[str, Any], roles: Mapping[str, Role]) -> None:
    """Warn of rows that a function has parted from their boxes. That may be meant, as in padding to a fixed count."""
    for name, *others in _groups(roles):
        if np.iterable(boxes := sample.get(name)) and (key := _out_of_step(sample, len(boxes), others)):  # type: ignore[arg-type]
            warnings.warn(
                f"After the transform, {key!r} does not have one row for each box. {_rule(others)}", stacklevel=2
            )


def _out_of_step(sample: Mapping[str, Any], count: int, names: Iterable[str]) -> str | None:
    """The first of these fields that does not have `count` rows."""
    present = ((name, rows) for name in names if (rows := sample.get(name)) is not None)
    return next((name for name, rows in present if _count_of(rows) != count), None)


def _count_of(rows: Any) -> int | None:
    return len(rows) if np.iterable(rows) else None  # type: ignore[arg-type]


def _rule(per_box: Iterable[str]) -> str:
    return (
        f"A transform that adds or removes boxes must do the same to {', '.join(map(repr, per_box))}. Leave out with "
        "fields= those that you do not need. Pass a built-in transform the sample itself: a plain dict has no roles."
    )


def drop_empty_rows(batch: MutableMapping[str, Any], fields: Mapping[str, Field]) -> None:
    """`drop_empty` for a batch. It corrects each `FIELD_length`, and pads only to the longest that is left."""
    for name, *others in _groups(roles_of(fields)):
        if len(fields[name].shape) != 2:
            continue
        if f"{name}_length" not in batch:  # The Loader has ragged="list".
            each = [None if boxes is None else has_area(boxes).reshape(-1) for boxes in batch[name]]
            for key in (name, *others):
                _drop_from_list(batch[key], each)
            continue
        kept = has_area(batch[name])
        counts = kept.sum(axis=1)
        for key in (name, *others) if (counts != batch[f"{name}_length"]).any() else ():
            if isinstance(values := batch[key], list):
                _drop_from_list(values, kept)
                continue
            lengths = batch[f"{key}_length"] = np.minimum(batch[f"{key}_length"], counts)  # Absent ones stay at 0.
            samples, rows = np.nonzero(kept & (lengths > 0)[:, None])
            batch[key] = np.zeros((len(values), lengths.max(), *values.shape[2:]), values.dtype)
            batch[key][np.arange(lengths.max()) < lengths[:, None]] = values[samples, rows]


def _drop_from_list(values: Any, kept: Iterable[Any]) -> None:
    """Drop rows from each sample's list, or from its array, which is a batch of one. Unasked boxes may be no list."""
    for at, own in enumerate(kept) if isinstance(values, list) else ():
        if (rows := values[at]) is not None and own is not None and not own.all():
            values[at] = list(compress(rows, own)) if isinstance(rows, list) else rows.compress(own, axis=1)


def with_row_shapes(field: Field, shapes: Int64s, present: NDArray[np.bool_]) -> Int64s:
    """Samples' shapes, in which those without objects have the field's shape of a row: their source may give none."""
    if not role_of(field).is_per_box or role_of(field).has_planes or not field.shape or None in field.shape[1:]:
        return shapes
    return np.where((present & (shapes[:, 0] == 0))[:, None], np.array([0, *field.shape[1:]]), shapes)


def looks_like_boxes(field: Field) -> bool:
    """Whether a field without a role is named as boxes are, or holds a varying number of rows of four."""
    if field.role or field.kind not in ("array", "json"):
        return False
    has_four = field.shape[-1:] == (4,)
    if _NAMED_AS_BOXES.search(field.name):
        return field.kind == "json" or has_four or field.shape[-1:] == (None,)
    return has_four and (field.shape == (None, 4) or "box" in field.name.lower())


def undeclared_notice(name: str, geometry: str, remedy: str) -> str:
    option = f"--boxes {shlex.quote(name)}"
    return (
        f"{name!r} looks like boxes, but is not declared as such, so it does not follow {geometry}. {remedy} {option} "
        f"if it holds x1, y1, x2, y2 in pixels; else add :xywh or :cxcywh, and :relative for shares of the image."
    )


def warn_of_undeclared(fields: Iterable[Field], geometry: str) -> None:
    for field in filter(looks_like_boxes, fields):
        warnings.warn(undeclared_notice(field.name, geometry, "Convert from the original files with"), stacklevel=2)
