"""Infers and stores a sample's boxes and the fields that have one row for each box."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from shlex import quote
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, ShardkitError, UsageError
from shardkit.formats.codecs import ZSTD, codec_of
from shardkit.formats.container import Payload, Record
from shardkit.formats.roles import BOXES, PER_BOX, Role
from shardkit.formats.schema import Field, role_of
from shardkit.options import PixelOptions
from shardkit.pixels.geometry import ResolvedGeometry
from shardkit.pixels.normalize import cast
from shardkit.read.objects import has_area, leading_boxes, looks_like_boxes, roles_of, undeclared_notice
from shardkit.sources.objects.nested import boxes_among
from shardkit.sources.samples import SourceSample
from shardkit.sources.shards.values import StoredValue
from shardkit.write.recipe.objects.boxes import Size, checked_boxes, form_notice, in_pixels, parsed, rows_of
from shardkit.write.recipe.plain import store_plain
from shardkit.write.recipe.values import array_of, describe, located, plain

Probes = Sequence[tuple[str, SourceSample]]
_CORNER_FIELDS = re.compile(r"(?<!\S)(x_?(?:min|1)) y_?(?:min|1) x_?(?:max|2) (y_?(?:max|2))(?!\S)", re.I)


def check_roles(roles: Mapping[str, Role], options: PixelOptions) -> None:
    """Raise if per-box fields need boxes to belong to, and have no one field of them."""
    boxes = [name for name, role in roles.items() if role is BOXES]
    rows = [name for name, role in roles.items() if role.is_per_box and (boxes or role is PER_BOX)]
    if rows and not boxes and (options.per_box or options.crop):
        raise UsageError(
            f"{rows[0]!r} has one row for each box, but no field holds boxes. Name it with --boxes, and keep it in any "
            "--fields."
        )
    if rows and boxes and leading_boxes(roles) is None:
        raise UsageError(
            f"{rows[0]!r} has one row for each box, but {' and '.join(map(repr, boxes))} hold boxes. It belongs to the "
            "field named 'boxes', so give one that name with --fields."
        )


def infer_object_field(name: str, role: Role, probes: Probes, declared: Field | None) -> Field:
    """The field for boxes or for their rows. Samples without objects say nothing of its type."""
    if role.has_planes:
        return Field(name, "array", "uint8", (None, None, None), role.name, encoding=ZSTD.name)
    if role.move:
        return Field(name, "array", "float32", (*[None] * (1 + role.is_per_box), role.width), role.name)
    values = [as_rows(sample[name]) for _, sample in probes if sample.get(name) is not None]
    telling = [rows for rows in values if len(rows)]
    if not telling and declared is not None and declared.kind == "array":
        telling = [np.empty([0] * len(declared.shape), declared.dtype)]
    if not telling and name == "box_labels":
        telling = [np.empty(0, np.int64)]
    telling = telling or [rows for rows in values if not isinstance(rows, list)]
    if not telling or any(isinstance(rows, list) or rows.shape[1:] != telling[0].shape[1:] for rows in telling):
        return Field(name, "json", role=role.name)
    dtype = np.result_type(*(rows.dtype for rows in telling))
    dtype = np.dtype(np.int64) if name == "box_labels" and dtype.kind in "iu" else dtype
    return Field(name, "array", dtype.name, (None,) * telling[0].ndim, role.name)


def as_rows(value: Any) -> Any:
    """A per-box value as an array if it is a regular grid of numbers, and else as a list. One value is one row."""
    if isinstance(value := parsed(value), np.ndarray):
        return value
    rows = value if isinstance(value, list) else [value]
    try:
        array = np.array(rows)
    except ValueError:
        return rows
    return array if rows and array.dtype.kind in "biuf" else rows


def object_notices(options: PixelOptions, fields: Sequence[Field], probes: Probes, has_geometry: bool) -> Iterator[str]:
    """What the first samples suggest: undeclared boxes or per-box fields, or boxes in another form."""
    if has_geometry and (match := _CORNER_FIELDS.search(" ".join(field.name for field in fields))):
        yield (
            f"The fields {match[0]} look like the corners of a box, and do not follow the resize, crop or pad. Where "
            f"they are a table's columns, add --stack box={match[1]}..{match[2]} --boxes box."
        )
    leading = leading_boxes(roles_of({field.name: field for field in fields}))
    for field in fields:
        if field.role not in (None, BOXES.name) or field.kind not in ("array", "json"):
            continue
        values = [sample.get(field.name) for _, sample in probes]
        if field.role:
            yield from form_notice(field.name, values, options)
        elif has_geometry and looks_like_boxes(_as_seen(field, values)):
            yield undeclared_notice(field.name, "the resize, crop or pad", "Add")
        elif leading and _has_row_for_each(values, [sample.get(leading) for _, sample in probes]):
            yield (
                f"{field.name!r} has one row for each box in the first samples, but keeps all its rows when a box is "
                f"dropped. If they belong to the boxes, name it in --per-box, as in --per-box {quote(field.name)}."
            )


def nested_notices(fields: Iterable[Field], probes: Probes) -> Iterator[str]:
    """Speak up for boxes inside a dict, since the Loader cannot see that they are there."""
    for name in (field.name for field in fields if field.kind == "json"):
        if boxes := boxes_among(sample.get(name) for _, sample in probes):
            yield (
                f"{name!r} is kept as JSON, so its {boxes!r} will not follow a resize, crop or flip. Add --boxes "
                f"{boxes} if they are x1, y1, x2, y2 in pixels, or else with :xywh, :cxcywh or :relative. In a stream "
                "or a sidecar, they must first be a field of their own."
            )


def untyped_fields(fields: Sequence[Field], probes: Probes) -> tuple[str, ...]:
    """The per-box fields that are stored as JSON only because these samples have no row to show a better type."""
    names = [field.name for field in fields if field.role == PER_BOX.name and field.kind == "json"]
    return tuple(
        name
        for name in names
        if not any(len(as_rows(sample[name])) for _, sample in probes if sample.get(name) is not None)
    )


def _as_seen(field: Field, values: Sequence[Any]) -> Field:
    """An array field with the last axis that the first samples have."""
    widths = {value.shape[-1] for value in values if isinstance(value, np.ndarray) and value.ndim and value.size}
    if len(widths) != 1 or not field.shape:
        return field
    counts = {len(value) for value in values if isinstance(value, np.ndarray) and value.ndim == 2}
    first = (counts.pop(),) if counts == {4} else field.shape[:-1]  # A matrix, such as an affine or a pose.
    return replace(field, shape=(*first, widths.pop()))


def _has_row_for_each(values: Sequence[Any], boxes: Sequence[Any]) -> bool:
    try:
        pairs = [(parsed(own), rows_of(each)) for own, each in zip(values, boxes, strict=True) if each is not None]
    except ShardkitError:
        return False
    fits = [isinstance(own, list | np.ndarray) and len(own) == len(each) for own, each in pairs]
    return all(fits) and any(len(each) for _, each in pairs)


class SampleObjects:
    """Stores the objects of one sample, whose image has `size` and goes through `layout`, if it has either."""

    def __init__(self, options: PixelOptions, size: Size | None, layout: ResolvedGeometry | None) -> None:
        self._options, self._size, self._layout = options, size, layout
        self._stored_size = layout.size[-2:] if layout else size or (math.inf, math.inf)

    def store(self, fields: Mapping[str, Field], sample: SourceSample, origin: str, record: Record) -> None:
        """Put the values of these fields, of which the boxes come first, in the record."""
        leading, kept = leading_boxes(roles_of(fields)), np.zeros(0, bool)
        for name, field in fields.items():
            if (value := sample.get(name)) is None:
                continue
            try:
                rows = self._rows(field, value)
                if role_of(field) is BOXES:
                    own = has_area(rows)
                    rows, kept = rows[own], own if name == leading else kept
                elif leading is not None:
                    if len(rows) != len(kept):
                        raise BadSampleError(
                            f"it has {len(rows)} rows, but {leading!r} has {len(kept)} boxes. Give it one row for each."
                        )
                    rows = list(compress(rows, kept)) if isinstance(rows, list) else rows[kept]
                if self._is_as_stored(field, value, rows):
                    record.payloads[name] = Payload(value.parts(), value.shape, codec_of(field).suffix)
                else:
                    store_plain(field, rows, record)
            except DataError as error:
                raise located(error, origin, name, value) from error

    def _is_as_stored(self, field: Field, value: Any, rows: Any) -> bool:
        """Whether these are a dataset's own instance masks, none of them moved or dropped."""
        if not isinstance(value, StoredValue) or self._layout or self._options.level:
            return False
        return (value.field.role, value.field.encoding, value.shape) == (field.role, field.encoding, rows.shape)

    def _rows(self, field: Field, value: Any) -> Any:
        role = role_of(field)
        if role.has_planes:
            return self._masks(array_of(plain(value)))
        if not role.move:
            return _per_box(field, parsed(value))
        if role is BOXES:
            values = checked_boxes(field.name, value, self._options, self._size)
        else:
            values = as_keypoints(in_pixels(field.name, value, self._options, self._size, role.width))
        move = self._layout.points if self._layout else np.asarray
        return role.moved(values, move, np.array(self._stored_size[::-1])).astype(np.float32)

    def _masks(self, masks: NDArray[Any]) -> NDArray[np.uint8]:
        if not len(masks):
            return np.zeros((0, *self._stored_size) if self._size else (0, 0, 0), np.uint8)
        if masks.ndim != 3 or masks.shape[1:] != (self._size or masks.shape[1:]):
            wanted = "(K, {}, {})".format(*self._size or "HW")
            is_turned = masks.shape[:0:-1] == self._size
            turned = " They may have been drawn without the image's EXIF rotation." if is_turned else ""
            raise BadSampleError(f"it holds {describe(masks)}, but this image's instance masks are {wanted}.{turned}")
        inside = masks != 0
        if masks.dtype.kind == "f" and (masks[inside] % 1).any():
            raise BadSampleError("instance masks hold 0 outside an object and 1 inside, but these hold fractions.")
        planes = inside.view(np.uint8)
        return np.stack([self._layout.mask(plane) for plane in planes]) if self._layout else planes


def as_keypoints(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keypoints as (K, J, 3), from that or from COCO's flat rows."""
    if not len(points):
        return np.zeros((0, points.shape[1] if points.ndim == 3 else 0, 3))
    if not (points.shape[2:] == (3,) or (points.ndim == 2 and points.shape[1] % 3 == 0)):
        raise BadSampleError(f"keypoints are x, y, visibility triples, as (K, J, 3), but these are {points.shape}.")
    return points.reshape(len(points), -1, 3)


def _per_box(field: Field, value: Any) -> Any:
    if field.kind == "json":
        return value.tolist() if isinstance(value, np.ndarray) else value if isinstance(value, list) else [value]
    rows = as_rows(value)
    if not len(rows) and (isinstance(rows, list) or rows.ndim != len(field.shape)):
        return np.empty([0] * len(field.shape), field.dtype)
    if isinstance(rows, list):
        raise BadSampleError(f"it holds {str(rows)[:60]}, but the field is {field.describe()}.")
    try:
        return cast(rows, field.numpy_dtype)
    except OverflowError as error:
        raise DataError(f"{error}, the type that it has in the first samples. Give all one type.") from None
