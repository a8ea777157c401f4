"""A worker's batches, read by shardkit's own threads, for what TFRecordDataset cannot give."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from shardkit.formats.codecs import encode_value
from shardkit.formats.schema import Field
from shardkit.read.dataset import Dataset
from shardkit.read.feed import Reading, ThreadFeed
from shardkit.read.options import IOOptions
from shardkit.read.order import Cursor, Shuffle, Step
from shardkit.read.permutation import derive_key, permute, view_draw
from shardkit.read.sample import Sample
from shardkit.storage.buffers import BufferPool
from shardkit.tensorflow.batches import Batch, stored_specs
from shardkit.tensorflow.workers import Share


def batches(dataset: Dataset, fields: Mapping[str, Field], share: Share, shuffle: Shuffle, seed: int) -> Any:
    reading = Reading(dataset, fields, None, IOOptions(), shuffle == "stored")
    delivery, epochs = _Arrays(), itertools.count()

    def one_epoch() -> Iterator[Batch]:
        feed = ThreadFeed(reading, _steps(dataset, share, shuffle, seed, next(epochs)), delivery, lambda: None)
        try:
            feed.start()
            for left in reversed(range(share.steps)):
                batch = feed.take()[2]
                if not left:  # Keras counts batches, and never asks for one more.
                    feed.close()
                yield batch
        finally:
            feed.close()

    return tf.data.Dataset.from_generator(one_epoch, output_signature=stored_specs(fields, None))


def _steps(dataset: Dataset, share: Share, shuffle: Shuffle, seed: int, epoch: int) -> Iterator[Step]:
    own, draw, first = share.places, view_draw(seed, epoch), 0
    for size in share.sizes:
        slots = range(first, first + size)
        places = np.arange(first, first + size)
        if not size:
            positions = np.zeros(1, np.int64)
        elif shuffle == "stored":
            positions = dataset._in_storage_order(own.start + places)
        elif shuffle:
            # The outer permutation never changes. It spreads a source sorted by class over the workers.
            positions = permute(own.start + permute(places, len(own), derive_key(seed, epoch)), len(dataset), 0)
        else:
            positions = own.start + places
        first += size
        yield Step(slots, positions, not size, draw, None, epoch, Cursor(epoch, first))


class _Arrays:
    """Hands batches over as stored, with text, JSON and bytes as strings of bytes."""

    def __init__(self) -> None:
        self.pool = BufferPool()

    def conversion(self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        return None

    def finish(self, batch: Sample) -> Batch:
        arrays = dict(batch)
        for name, field in batch.fields.items():
            if isinstance(values := batch[name], list):
                strings = [b"" if value is None else encode_value(field, value) for value in values]
                arrays[name] = np.array(strings, object)
                if field.optional:
                    arrays[f"{name}_present"] = np.array([value is not None for value in values])
        return arrays
