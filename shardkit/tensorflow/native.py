"""A worker's batches, read by TFRecordDataset with no Python in the graph."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from shardkit.formats.codecs import codec_of, encode_text
from shardkit.formats.schema import Field
from shardkit.loader.delivery import INDEX, Batch, has_lengths
from shardkit.loader.order import FILLER
from shardkit.read.dataset import Dataset
from shardkit.read.permutation import derive_key
from shardkit.read.stored import StoredDataset, check_shard_size, shard_runs, shuffle_buffer_size
from shardkit.storage.local.store import LocalStore
from shardkit.tensorflow.batches import companions, tensor_type
from shardkit.tensorflow.share import Share

_SIGNED = {tf.uint32: tf.int32, tf.uint64: tf.int64}  # decode_raw takes neither.
_SHARDS_AT_ONCE = 16
_READ_BUFFER = 1 << 20
_ADVICE = "Run `shardkit verify` on the dataset."
# Original files are left out: TensorFlow ignores their orientation, and cannot decode every kind.
_DECODERS = {
    "jpeg": lambda data, _: tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE"),  # The default is less exact.
    "png": lambda data, dtype: tf.io.decode_png(data, dtype=dtype),
}


def can_parse(field: Field) -> bool:
    """Whether TensorFlow's own operations can find and decode a field."""
    has_plain_name = field.name and encode_text(field.name) == field.name.encode(errors="replace")
    is_decodable = codec_of(field).is_verbatim or field.encoding in _DECODERS
    return is_decodable and not field.optional and bool(has_plain_name)


def parse(records: Any, fields: Mapping[str, Field]) -> tuple[Batch, Any]:
    """Parse a batch of records into their stored values, padded, and each one's source row."""
    features = {"__key__": tf.io.FixedLenFeature([], tf.string)}
    for name, field in fields.items():
        if field.is_video and not codec_of(field).is_verbatim:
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
        elif field.is_fixed and codec_of(field).is_verbatim and not field.tile:
            batch[name] = tf.reshape(_numbers(parsed[name], field), [tf.size(records), *field.shape])
        else:
            shapes = tf.tile([field.shape], [tf.size(records), 1]) if field.is_fixed else parsed[_shape_feature(field)]
            # A sample without objects may be stored without the shape of a row.
            known = tf.constant([-1 if size is None else size for size in field.shape], tf.int64)
            batch[name] = _padded(field, parsed[name], tf.where(known < 0, tf.cast(shapes, tf.int64), known))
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
    if codec_of(field).is_verbatim:
        values = _numbers(stored, field)
    elif field.is_video:
        values = tf.map_fn(lambda frame: _picture(field, frame), stored, fn_output_signature=tensor_type(field))
    else:
        values = _picture(field, stored)
    return tf.reshape(values, shape)


def _picture(field: Field, data: Any) -> Any:
    return _DECODERS[field.encoding](data, tensor_type(field))


def _untiled(field: Field, values: Any, shape: Any) -> Any:
    assert field.tile is not None
    count = field.spatial_axes
    grid, channels = tf.unstack((shape[:count] + field.tile - 1) // field.tile, count), shape[count:]
    # Channels are folded into a tile's last axis, which keeps the transposition at six axes or fewer.
    tiles = tf.reshape(values, [*grid, *[field.tile] * (count - 1), -1])
    interleaved = tf.transpose(tiles, [axis for first in range(count) for axis in (first, count + first)])
    whole = tf.reshape(interleaved, tf.concat([tf.stack(grid) * field.tile, channels], axis=0))
    return tf.slice(whole, tf.zeros_like(shape), shape)


def can_read(dataset: Dataset, fields: Mapping[str, Field]) -> bool:
    """Whether the graph can read these fields by itself: only from local TFRecord shards that shardkit wrote."""
    if not isinstance(dataset, StoredDataset) or not isinstance(dataset.shard_store, LocalStore):
        return False
    names_clash = any(name in fields for field in fields.values() for name in companions(field))
    is_own = dataset.manifest.container == "tfrecord" and not dataset.manifest.foreign
    return is_own and all(map(can_parse, fields.values())) and not names_clash


def batches(dataset: StoredDataset, fields: Mapping[str, Field], share: Share, shuffle: bool, seed: int) -> Any:
    """A `tf.data.Dataset` of stored batches, in storage order or mixed in a buffer."""

    def parsed(records: Any, positions: Any, rows: Any) -> Batch:
        batch, found = parse(records, fields)
        message = f"{dataset.path}: a shard holds other samples than the index says. {_ADVICE}"
        with tf.control_dependencies([tf.Assert(tf.reduce_all(found == rows), [os.fsencode(message)])]):
            return {**batch, INDEX: tf.identity(positions)}

    sizes = [size for size in share.sizes if size]
    parts = []
    if sizes:
        records = _records(dataset, share.span, derive_key(seed, share.rank) >> 33 if shuffle else None)
        batched = records.take(sum(sizes)).batch(share.batch_size)
        parts.append(
            batched.rebatch(sizes) if min(sizes[:-1], default=share.batch_size) < share.batch_size else batched
        )
    if len(sizes) < share.steps:
        filler = _records(dataset, range(1), None).map(lambda record, _, row: (record, np.int64(FILLER), row))
        parts.append(filler.batch(1))
    joined = parts[0] if len(parts) == 1 else parts[0].concatenate(parts[1])
    return joined.map(parsed, num_parallel_calls=tf.data.AUTOTUNE)


def _records(dataset: StoredDataset, span: range, seed: int | None) -> Any:
    """Each record with its position and source row, shuffled if there is a seed."""
    runs = shard_runs(dataset, span)
    for run in runs:
        check_shard_size(dataset, run.shard)
    numbers = np.arange(span.start, span.stop)
    positions, rows = (
        tf.constant(dataset.locator.positions_of(numbers)),
        tf.constant(dataset.index.numbers("row", numbers)),
    )
    paths = [os.fsencode(os.path.abspath(dataset.shard_path(run.shard))) for run in runs]
    bounds = np.array([(run.skipped, run.records.start - span.start, len(run.records)) for run in runs], np.int64)

    def read(path: Any, bounds: Any) -> Any:
        skipped, first, count = bounds[0], bounds[1], bounds[2]  # take() of a tf.unstack output crashes TensorFlow.
        # TensorFlow ends without a word where a file is cut between records, so what follows the last one raises.
        cut = tf.data.Dataset.from_tensors(path).map(_raise_cut)
        records = tf.data.TFRecordDataset(path, buffer_size=_READ_BUFFER).skip(skipped).concatenate(cut).take(count)
        known = (tf.data.Dataset.from_tensor_slices(column[first : first + count]) for column in (positions, rows))
        return tf.data.Dataset.zip((records, *known))

    shards = tf.data.Dataset.from_tensor_slices((paths, bounds))
    if seed is None:
        return shards.flat_map(read)
    mixed = shards.shuffle(len(runs), seed).interleave(
        read, min(len(runs), _SHARDS_AT_ONCE), num_parallel_calls=tf.data.AUTOTUNE
    )
    return mixed.shuffle(min(len(span), shuffle_buffer_size(dataset)), seed + 1)


def _raise_cut(path: Any) -> Any:
    message = tf.strings.join([path, f": the shard is cut short: it has fewer records than were written. {_ADVICE}"])
    with tf.control_dependencies([tf.Assert(False, [message])]):
        return tf.identity(path)
