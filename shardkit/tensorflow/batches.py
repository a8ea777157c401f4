"""Batches in TensorFlow: their types, feeding them from the Loader's threads, and converting them in the graph."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from shardkit.errors import UsageError
from shardkit.formats.codecs import encode_value
from shardkit.formats.schema import Field, Normalization
from shardkit.loader.delivery import (
    INDEX,
    Batch,
    Conversion,
    Conversions,
    Delivery,
    has_lengths,
    offset_and_scale,
    padding_of,
)
from shardkit.loader.options import IOOptions
from shardkit.loader.order import Shuffle
from shardkit.loader.passes import Pass
from shardkit.loader.pipeline import ReadSettings
from shardkit.read.dataset import Dataset
from shardkit.read.sample import Sample
from shardkit.tensorflow.share import Share


def companions(field: Field) -> dict[str, Any]:
    """The keys that a batch has besides a field's own, NAME_length and NAME_present, with their types."""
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


def finish(batch: Batch, fields: Mapping[str, Field], conversions: Conversions) -> Batch:
    """Apply each field's Conversion to a stored batch."""
    batch = dict(batch)
    for name, field in fields.items():
        is_numeric = field.kind in ("array", "number")
        if not (is_numeric and (conversion := conversions.of(field, field.numpy_dtype, (None, *field.shape)))):
            continue
        if conversion.normalization is not None:
            normalized = _normalized(batch[name], conversion.normalization)
            batch[name] = _cleared(normalized, *padding_of(field, fields, batch))
        batch[name] = tf.cast(batch[name], conversion.dtype)
    return batch


def _normalized(pixels: Any, constants: Normalization) -> Any:
    values = pixels if pixels.dtype == tf.float64 else tf.cast(pixels, tf.float32)
    if constants.clip:
        values = tf.clip_by_value(values, constants.low, constants.high)
    offset, scale = offset_and_scale(constants)
    return (values - offset) * scale


def _cleared(images: Any, lengths: Any, present: Any) -> Any:
    """Make padding and absent images zero again."""
    real = present if lengths is None else tf.sequence_mask(lengths, tf.shape(images)[1])
    if real is None:
        return images
    real = real[(..., *[None] * (images.shape.rank - real.shape.rank))]
    return tf.ensure_shape(tf.where(real, images, tf.zeros((), images.dtype)), images.shape)


def fed_batches(dataset: Dataset, fields: Mapping[str, Field], share: Share, shuffle: Shuffle, seed: int) -> Any:
    """A `tf.data.Dataset` of stored batches that the Loader's threads read. Each iteration is the next epoch."""
    reading = ReadSettings(dataset, fields, None, IOOptions(), shuffle == "stored")
    delivery, epochs = _StringDelivery(), itertools.count()

    def one_epoch() -> Iterator[Batch]:
        steps = share.epoch_steps(dataset.locator, shuffle, seed, next(epochs))
        yield from Pass(reading, steps, share.steps, delivery).batches()

    return tf.data.Dataset.from_generator(one_epoch, output_signature=stored_specs(fields, None))


class _StringDelivery(Delivery):
    """Hands batches over as stored, with text, JSON and bytes as strings of bytes."""

    def finish(self, batch: Sample, converted: Mapping[str, Conversion]) -> Batch:
        arrays = dict(batch)
        for name, field in batch.fields.items():
            if isinstance(values := batch.get(name), list):
                strings = [b"" if value is None else encode_value(field, value) for value in values]
                arrays[name] = np.array(strings, object)
                if field.optional:
                    arrays[f"{name}_present"] = np.array([value is not None for value in values])
        return arrays
