"""`shardkit.tensorflow.dataset`: checking the request, and choosing who reads."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import tensorflow as tf

from shardkit.errors import UsageError, check_choice, whole_number
from shardkit.formats.schema import Field
from shardkit.loader.building.batches import can_batch
from shardkit.loader.delivery import INDEX, Batch, Conversions
from shardkit.loader.order import Steps, refuse_empty
from shardkit.read.dataset import Dataset
from shardkit.read.stored import StoredDataset, as_dataset
from shardkit.tensorflow import native
from shardkit.tensorflow.batches import companions, fed_batches, finish, stored_specs
from shardkit.tensorflow.share import Share, resolve_worker

BatchKeys = str | Sequence[str] | None
_BATCHES_AHEAD = 2
_log = logging.getLogger("shardkit")


def dataset(
    path: Dataset | str | os.PathLike[str],
    batch_size: int,
    *,
    shuffle: bool | Literal["stored"] = False,
    seed: int = 0,
    drop_last: bool = False,
    fields: Iterable[str] | None = None,
    x: BatchKeys = None,
    y: BatchKeys = None,
    normalize: bool = True,
    rank: int | None = None,
    world_size: int | None = None,
    input_context: Any = None,
) -> Any:
    """One epoch of this worker's batches, as a `tf.data.Dataset` of dicts. Images are channels-last.

    Args:
        path: A dataset's path, or what `shardkit.open` or one of its views returned.
        batch_size: Samples for this worker in each step.
        shuffle: True for a new order in each pass, "stored" for storage order, False for source order.
        seed: Fixes the orders, and random clips and patches.
        drop_last: Omit the samples that do not fill a step.
        fields: Read only these fields.
        x, y: Give `(x, y)` tuples for Keras instead of dicts. Each is a key of the batch, or a list for a dict.
        normalize: False leaves a deferred normalisation undone.
        rank, world_size, input_context: Which worker this is. By default from TF_CONFIG.
    """
    data = as_dataset(path)
    check_choice("shuffle", shuffle, (False, True, "stored"))
    if not isinstance(normalize, bool):
        raise UsageError("normalize must be True or False. For other constants, pass False and apply them in map().")
    seed, batch_size = whole_number("seed", seed, least=0), whole_number("batch_size", batch_size)
    share = Share(len(data), *resolve_worker(rank, world_size, input_context), batch_size, bool(drop_last))
    refuse_empty(data)
    Steps(len(data), share.world_size, batch_size, share.drop_last).refuse_none()
    chosen = data.locator.chosen_fields(_needed_fields(data, fields, x, y))
    conversions = Conversions(chosen, None if normalize else False)
    specs = stored_specs(chosen, batch_size if share.is_regular else None)
    if isinstance(data, StoredDataset) and batch_size > 1:
        _refuse_mixed_shapes(data, chosen)

    if x is not None and 0 in share.sizes and INDEX not in _keys(x, y):
        _log.warning(
            "shardkit: worker %d runs out of samples, so its last step repeats one, which x= and y= do not mark. "
            "For exact metrics, pass world_size=1, or add %r to x= and ignore the samples where it is -1.",
            share.rank,
            INDEX,
        )

    if shuffle and isinstance(data, StoredDataset) and native.can_read(data, chosen):
        batches = native.batches(data, chosen, share, shuffle != "stored", seed)
    else:
        batches = fed_batches(data, chosen, share, shuffle, seed)

    def delivered(stored: Batch) -> Any:
        shaped = {key: tf.ensure_shape(stored[key], spec.shape) for key, spec in specs.items()}
        batch = finish(shaped, chosen, conversions)
        if x is None:
            return batch
        return _picked(batch, x) if y is None else (_picked(batch, x), _picked(batch, y))

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    batches = batches.map(delivered, num_parallel_calls=tf.data.AUTOTUNE)
    counted = batches.apply(tf.data.experimental.assert_cardinality(share.steps))
    return counted.prefetch(_BATCHES_AHEAD).with_options(options)


def _needed_fields(data: Dataset, fields: Iterable[str] | None, x: BatchKeys, y: BatchKeys) -> Iterable[str] | None:
    if x is None:
        if y is not None:
            raise UsageError('y= needs x=, as in x="image", y="label".')
        return fields
    if fields is not None:
        raise UsageError("x= and y= already choose the fields to read. Leave out fields=.")
    owners = {key: name for name, field in data.fields.items() for key in companions(field) if key not in data.fields}
    return [owners.get(key, key) for key in _keys(x, y) if key != INDEX]


def _keys(x: BatchKeys, y: BatchKeys) -> list[str]:
    return [key for keys in (x or (), y or ()) for key in ([keys] if isinstance(keys, str) else keys)]


def _picked(batch: Batch, keys: str | Sequence[str]) -> Any:
    return batch[keys] if isinstance(keys, str) else {key: batch[key] for key in keys}


def _refuse_mixed_shapes(data: StoredDataset, fields: Mapping[str, Field]) -> None:
    for field in fields.values():
        if not can_batch(field):
            raise UsageError(
                f"{data.path}: {field.name!r} is {field.describe()}: its samples differ in size, so they cannot be "
                "batched. Convert with --resize and --crop, or --pad; leave it out with fields=; or use batch_size=1, "
                "then unbatch(), resize in map() and batch()."
            )
