"""Infers and stores the fields that hold no pixels: numbers, text, JSON, bytes, coordinates and other arrays."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError
from shardkit.formats.codecs import codec_of, encode_parts, encode_text
from shardkit.formats.container import Payload, Record
from shardkit.formats.roles import Role
from shardkit.formats.schema import Field, fits_shape, role_of
from shardkit.pixels.geometry import ResolvedGeometry
from shardkit.pixels.normalize import cast
from shardkit.write.recipe.values import ValueInfo, array_of, describe, json_text

_MOST_INLINE_BYTES = 1024
_LONGEST_INLINE_LABEL = 4096
_SAME_TYPE = "A field has one type, taken from the first samples. Give it the same in all, with transform= if need be."


def infer_plain(name: str, infos: Sequence[ValueInfo], declared: Field | None) -> Field:
    """The field that the source declares, or else one that holds the values seen. Small values go in the index."""
    field = replace(declared, name=name) if declared else _field_seen(name, infos)
    if field.kind in ("text", "json"):
        return replace(field, inline=all(info.size <= _MOST_INLINE_BYTES for info in infos))
    if field.kind == "array" and name == "label" and len(field.shape) == 1:
        shapes = {field.shape} if declared else {info.shape for info in infos}
        shape = shapes.pop()
        if not shapes and 0 < (shape[0] or 0) <= _LONGEST_INLINE_LABEL:
            return replace(field, shape=shape, inline=True)
    return replace(field, inline=field.kind == "number")


def _field_seen(name: str, infos: Sequence[ValueInfo]) -> Field:
    first, forms = infos[0], {info.form for info in infos}
    if "json" in forms:
        return Field(name, "json")
    if first.form == "array":
        return Field(name, "array", str(first.dtype), (None,) * len(first.shape))
    if first.form == "number":
        dtypes = {info.dtype for info in infos if info.form == "number"}
        whole = dtypes == {np.dtype(np.int64), np.dtype(np.uint64)}  # NumPy would make floats of these.
        return Field(name, "number", "uint64" if whole else np.result_type(*dtypes).name)
    return Field(name, "text" if first.form == "text" else "bytes")


def infer_coordinates(name: str, role: Role, infos: Sequence[ValueInfo], moved: bool) -> Field:
    """The field for coordinates. Those that a resize, crop or pad will move become floats."""
    arrays = [info for info in infos if info.form == "array"]
    dtype = np.result_type(*(info.dtype for info in arrays))
    if moved and (dtype.kind != "f" or dtype.itemsize < 4):
        dtype = np.dtype(np.float32)
    return Field(name, "array", dtype.name, (None,) * max(len(info.shape) for info in arrays), role=role.name)


def store_plain(field: Field, value: Any, record: Record, level: int | None = None) -> None:
    """Check a value against its field and put it in the record. `level` is that of `--compress`."""
    if field.kind == "number":
        record.values[field.name] = _number(field, value)
    elif field.kind == "array":
        array = _array(field, value)
        if field.inline:
            record.values[field.name] = array.astype(field.numpy_dtype)
        else:
            record.payloads[field.name] = Payload(
                encode_parts(field, array, level), array.shape, codec_of(field).suffix
            )
    elif field.kind == "json" and isinstance(value, list | dict | str | int | float | np.generic):
        text = json_text(value)
        if field.inline:
            record.values[field.name] = json.loads(text)
        else:
            record.payloads[field.name] = Payload([text.encode()])
    elif field.kind == "text" and isinstance(value, str):
        if field.inline:
            record.values[field.name] = str(value)
        else:
            record.payloads[field.name] = Payload([encode_text(value)])
    elif field.kind == "bytes" and isinstance(value, bytes):
        record.payloads[field.name] = Payload([value])
    else:
        raise _mismatch(field, value)


def store_coordinates(field: Field, value: Any, layout: ResolvedGeometry | None, record: Record) -> None:
    """Check coordinates, move them by `layout` if there is one, and put them in the record."""
    role, values = role_of(field), array_of(value)
    if values.size == 0 and values.ndim < len(field.shape):
        values = values.reshape((0,) * (len(field.shape) - 1) + (role.width,))
    is_whole = values.size % role.width == 0 if values.ndim == 1 else values.shape[-1] == role.width
    if values.dtype.kind not in "iuf" or not is_whole:
        raise BadSampleError(
            f"{role.name} are {role.holds}, of shape (K, {role.width}) or flat, but these are {values.dtype} "
            f"{values.shape}. Keep other columns in a field of their own."
        )
    if layout is not None and role.move is not None:
        values = role.move(values, layout.points)
    try:
        store_plain(field, cast(values, field.numpy_dtype), record)
    except OverflowError as error:
        raise DataError(f"{error}. {_SAME_TYPE}") from None


def _mismatch(field: Field, value: Any) -> DataError:
    return DataError(f"it holds {describe(value)}, but the field is {field.describe()}. {_SAME_TYPE}")


def _number(field: Field, value: Any) -> Any:
    """The value in the field's type, if that holds it exactly."""
    if type(value) is int and field.dtype == "int64" and -(2**63) <= value < 2**63:
        return np.int64(value)
    if not isinstance(value, int | float | complex | np.number | np.bool_):
        raise _mismatch(field, value)
    exact: Any = value.item() if isinstance(value, np.generic) else value
    try:
        with np.errstate(all="ignore"):
            stored = np.dtype(field.dtype).type(exact)
    except (OverflowError, ValueError, TypeError):
        raise _mismatch(field, value) from None
    if stored.item() != exact and (exact == exact or stored == stored):  # NaN may stay NaN.
        raise _mismatch(field, value)
    return stored


def _array(field: Field, value: Any) -> NDArray[Any]:
    if not isinstance(value, np.ndarray) or value.dtype != field.dtype or value.ndim != len(field.shape):
        raise _mismatch(field, value)
    if not fits_shape(value.shape, field.shape):
        advice = "Labels of varying length need another name: use --fields NEW=label." if field.inline else _SAME_TYPE
        raise DataError(f"it holds {describe(value)}, but the field is {field.describe()}. {advice}")
    return value
