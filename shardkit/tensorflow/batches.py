"""What a batch holds, and the last steps from stored values to model input."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from shardkit.errors import UsageError
from shardkit.formats.schema import Field, Normalization
from shardkit.read.outputs import is_padded
from shardkit.read.selection import marks_padding

Batch = dict[str, Any]
INDEX = "__index__"


def has_lengths(field: Field) -> bool:
    return field.shape[:1] == (None,) and is_padded(field)


def companions(field: Field) -> dict[str, Any]:
    """The types of the values that come beside a field."""
    lengths = {f"{field.name}_length": tf.int64} if has_lengths(field) else {}
    return lengths | ({f"{field.name}_present": tf.bool} if field.optional else {})


def stored_specs(fields: Mapping[str, Field], rows: int | None) -> dict[str, Any]:
    """The types and shapes of a batch before `finish`."""
    specs = {INDEX: tf.TensorSpec([rows], tf.int64)}
    for name, field in fields.items():
        specs |= {key: tf.TensorSpec([rows], dtype) for key, dtype in companions(field).items()}
        specs[name] = tf.TensorSpec([rows, *field.shape], tensor_type(field))
    return specs


def tensor_type(field: Field) -> Any:
    if field.kind not in ("array", "number"):
        return tf.string
    if field.numpy_dtype.char in "gG":
        raise UsageError(f"TensorFlow has no type for {field.name!r}, a {field.dtype}. Leave it out with fields=.")
    return tf.as_dtype(field.dtype)


def finish(batch: Batch, fields: Mapping[str, Field], normalize: bool) -> Batch:
    """Normalised images become float32, and masks and class ids int64."""
    batch = dict(batch)
    for name, field in fields.items():
        if field.is_normalized:
            batch[name] = tf.cast(batch[name], tf.float32)
        elif field.normalization is not None and normalize:
            batch[name] = _cleared(_normalized(batch[name], field.normalization), field, fields, batch)
        elif field.role == "mask" or (name == "label" and field.kind == "number" and field.numpy_dtype.kind in "biu"):
            batch[name] = tf.cast(batch[name], tf.int64)
    return batch


def _normalized(pixels: Any, constants: Normalization) -> Any:
    values = pixels if pixels.dtype == tf.float64 else tf.cast(pixels, tf.float32)
    if constants.clip:
        values = tf.clip_by_value(values, constants.low, constants.high)
    span = constants.high - constants.low
    offset, scale = constants.low + span * np.array(constants.mean), 1 / (span * np.array(constants.std))
    return tf.cast((values - offset) * scale, tf.float32)


def _cleared(images: Any, field: Field, fields: Mapping[str, Field], batch: Batch) -> Any:
    """Make padding and absent images zero again."""
    lengths = batch.get(f"{field.name}_length")
    if lengths is not None and is_padded(field) and marks_padding(field, fields):
        real = tf.sequence_mask(lengths, tf.shape(images)[1])
    elif field.optional:
        real = batch[f"{field.name}_present"]
    else:
        return images
    real = real[(..., *[None] * (images.shape.rank - real.shape.rank))]
    return tf.ensure_shape(tf.where(real, images, 0.0), images.shape)
