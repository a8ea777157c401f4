"""TensorFlow: tf.data, and its TFRecordWriter."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np

from benchmarks.contenders.ours import field_of
from benchmarks.contenders.webdataset import shuffle_buffer
from benchmarks.harness.model import PEERS, Contender, Data
from benchmarks.workloads.arrays import Arrays
from benchmarks.workloads.epochs import Batch, reading


def over_tfrecord(arrays: Arrays, shards: Data, batch_size: int, limit: float) -> Contender:
    reader, shuffle = partial(_read, arrays, shards.path, batch_size), f"shards, buffer of {shuffle_buffer(arrays):,}"
    return reading("tf.data", reader, arrays, shards, limit, environment=PEERS, shuffle=shuffle, checks="CRC32C")


def write_shard(path: Path, samples: Iterable[tuple[np.ndarray, int]]) -> None:
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for pixels, label in samples:
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(pixels.tobytes())
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def _read(arrays: Arrays, folder: Path, batch_size: int) -> Iterator[Iterable[Batch]]:
    import tensorflow as tf

    field, auto = field_of(arrays), tf.data.AUTOTUNE
    features = {field: tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def parse(records: tf.Tensor) -> Batch:
        parsed = tf.io.parse_example(records, features)
        return tf.reshape(tf.io.decode_raw(parsed[field], arrays.dtype), [-1, *arrays.shape]), parsed["label"]

    shards = [str(path) for path in sorted(folder.glob("*.tfrecord"))]
    files = tf.data.Dataset.from_tensor_slices(shards).shuffle(len(shards))
    records = files.interleave(tf.data.TFRecordDataset, num_parallel_calls=auto, deterministic=False)
    batches = records.shuffle(shuffle_buffer(arrays)).batch(batch_size)
    return repeat(batches.map(parse, num_parallel_calls=auto, deterministic=False).prefetch(auto))
