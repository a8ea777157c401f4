"""From a batch of serialised Examples to tensors, in TensorFlow's own operations."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from shardkit.formats.codecs import encode_text
from shardkit.formats.schema import Field
from shardkit.tensorflow.batches import Batch, has_lengths, tensor_type

_SIGNED = {tf.uint32: tf.int32, tf.uint64: tf.int64}  # decode_raw takes neither.


def can_parse(field: Field) -> bool:
    """Original files are not parsed: TensorFlow ignores their orientation, and cannot decode every kind."""
    has_plain_name = field.name and encode_text(field.name) == field.name.encode(errors="replace")
    return field.encoding in ("raw", "jpeg", "png") and not field.optional and bool(has_plain_name)


def parse(records: Any, fields: Mapping[str, Field]) -> tuple[Batch, Any]:
    """The stored values, padded, and each record's source row."""
    features = {"__key__": tf.io.FixedLenFeature([], tf.string)}
    for name, field in fields.items():
        if field.is_video and field.encoding != "raw":
            features[name] = tf.io.RaggedFeature(tf.string)
        else:
            features[name] = tf.io.FixedLenFeature([], tf.int64 if _is_integer(field) else tf.string)
        if not field.is_fixed:
            features[_shape_feature(field)] = tf.io.FixedLenFeature([len(field.shape)], tf.int64)
    parsed, batch = tf.io.parse_example(records, features), {}
    for name, field in fields.items():
        if field.kind not in ("array", "number"):
            batch[name] = parsed[name]
        elif _is_integer(field):
            batch[name] = (tf.bitcast if field.dtype == "uint64" else tf.cast)(parsed[name], tensor_type(field))
        elif field.is_fixed and field.encoding == "raw" and not field.tile:
            batch[name] = tf.reshape(_numbers(parsed[name], field), [tf.size(records), *field.shape])
        else:
            shapes = tf.tile([field.shape], [tf.size(records), 1]) if field.is_fixed else parsed[_shape_feature(field)]
            batch[name] = _padded(field, parsed[name], tf.cast(shapes, tf.int64))
            if has_lengths(field):
                batch[f"{name}_length"] = shapes[:, 0]
    return batch, tf.strings.to_number(parsed["__key__"], tf.int64)


def _is_integer(field: Field) -> bool:
    return field.kind == "number" and field.numpy_dtype.kind in "biu"


def _shape_feature(field: Field) -> str:
    return f"{field.name}/full_shape" if field.tile else f"{field.name}/shape"


def _numbers(data: Any, field: Field) -> Any:
    dtype = tensor_type(field)
    return (
        tf.bitcast(tf.io.decode_raw(data, _SIGNED[dtype]), dtype) if dtype in _SIGNED else tf.io.decode_raw(data, dtype)
    )


def _padded(field: Field, stored: Any, shapes: Any) -> Any:
    largest = tf.reduce_max(shapes, axis=0)

    def one(row: Any) -> Any:
        array = _array(field, stored[row], shapes[row])
        if field.is_fixed:
            return array
        ends = largest - shapes[row]
        return tf.pad(array, tf.stack([tf.zeros_like(ends), ends], axis=1))

    return tf.map_fn(one, tf.range(tf.shape(shapes)[0]), fn_output_signature=tensor_type(field))


def _array(field: Field, stored: Any, shape: Any) -> Any:
    if field.tile:
        return _untiled(field, _numbers(stored, field), shape)
    if field.encoding == "raw":
        values = _numbers(stored, field)
    elif field.is_video:
        values = tf.map_fn(lambda frame: _picture(field, frame), stored, fn_output_signature=tensor_type(field))
    else:
        values = _picture(field, stored)
    return tf.reshape(values, shape)


def _picture(field: Field, data: Any) -> Any:
    if field.encoding == "jpeg":
        return tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE")  # The default differs from other decoders.
    return tf.io.decode_png(data, dtype=tensor_type(field))


def _untiled(field: Field, values: Any, shape: Any) -> Any:
    assert field.tile is not None
    count = field.spatial_axes
    grid, channels = tf.unstack((shape[:count] + field.tile - 1) // field.tile, count), shape[count:]
    # Channels are folded into a tile's last axis, which keeps the transposition at six axes or fewer.
    tiles = tf.reshape(values, [*grid, *[field.tile] * (count - 1), -1])
    interleaved = tf.transpose(tiles, [axis for first in range(count) for axis in (first, count + first)])
    whole = tf.reshape(interleaved, tf.concat([tf.stack(grid) * field.tile, channels], axis=0))
    return tf.slice(whole, tf.zeros_like(shape), shape)
