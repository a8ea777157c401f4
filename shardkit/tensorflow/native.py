"""A worker's batches, read by TFRecordDataset with no Python in the graph."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from shardkit.formats.schema import Field
from shardkit.read.dataset import Dataset
from shardkit.read.order import FILLER
from shardkit.read.permutation import derive_key
from shardkit.read.shard_runs import check_shard_size, shard_runs, shuffle_buffer_size
from shardkit.read.stored import StoredDataset
from shardkit.storage.local import LocalStore
from shardkit.tensorflow.batches import INDEX, Batch, companions
from shardkit.tensorflow.parsing import can_parse, parse
from shardkit.tensorflow.workers import Share

_SHARDS_AT_ONCE = 16
_READ_BUFFER = 1 << 20
_ADVICE = "Run `shardkit verify` on the dataset."


def can_read(dataset: Dataset, fields: Mapping[str, Field]) -> bool:
    if not isinstance(dataset, StoredDataset) or not isinstance(dataset.shard_store, LocalStore):
        return False
    names_clash = any(name in fields for field in fields.values() for name in companions(field))
    is_own = dataset.manifest.container == "tfrecord" and not dataset.manifest.foreign
    return is_own and all(map(can_parse, fields.values())) and not names_clash


def batches(dataset: StoredDataset, fields: Mapping[str, Field], share: Share, shuffle: bool, seed: int) -> Any:
    def parsed(records: Any, positions: Any, rows: Any) -> Batch:
        batch, found = parse(records, fields)
        message = f"{dataset.path}: a shard holds other samples than the index says. {_ADVICE}"
        with tf.control_dependencies([tf.Assert(tf.reduce_all(found == rows), [os.fsencode(message)])]):
            return {**batch, INDEX: tf.identity(positions)}

    sizes = [size for size in share.sizes if size]
    parts = []
    if sizes:
        records = _records(dataset, share.places, derive_key(seed, share.rank) >> 33 if shuffle else None)
        batched = records.take(sum(sizes)).batch(share.batch_size)
        parts.append(
            batched.rebatch(sizes) if min(sizes[:-1], default=share.batch_size) < share.batch_size else batched
        )
    if len(sizes) < share.steps:
        filler = _records(dataset, range(1), None).map(lambda record, _, row: (record, np.int64(FILLER), row))
        parts.append(filler.batch(1))
    joined = parts[0] if len(parts) == 1 else parts[0].concatenate(parts[1])
    return joined.map(parsed, num_parallel_calls=tf.data.AUTOTUNE)


def _records(dataset: StoredDataset, places: range, seed: int | None) -> Any:
    """Each record with its position and source row, shuffled if there is a seed."""
    runs = shard_runs(dataset, places)
    for run in runs:
        check_shard_size(dataset, run.shard)
    numbers = np.arange(places.start, places.stop)
    positions, rows = (
        tf.constant(dataset._in_storage_order(numbers)),
        tf.constant(dataset.index.numbers("row", numbers)),
    )
    paths = [os.fsencode(os.path.abspath(dataset.shard_path(run.shard))) for run in runs]
    bounds = np.array([(run.skipped, run.records.start - places.start, len(run.records)) for run in runs], np.int64)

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
    return mixed.shuffle(min(len(places), shuffle_buffer_size(dataset)), seed + 1)


def _raise_cut(path: Any) -> Any:
    message = tf.strings.join([path, f": the shard is cut short: it has fewer records than were written. {_ADVICE}"])
    with tf.control_dependencies([tf.Assert(False, [message])]):
        return tf.identity(path)
