"""Applies a recipe to many samples at once, where the result is sure to be what `Recipe.prepare` gives for each."""

import numpy as np
from numpy.typing import NDArray

from shardkit.formats.block import Block, Payloads
from shardkit.formats.codecs import codec_of
from shardkit.formats.containers import CONTAINERS
from shardkit.formats.schema import Field, fits_shape
from shardkit.kernels.pack import pack
from shardkit.sources.columns import Column, Values
from shardkit.sources.samples import Samples
from shardkit.sources.shards.column import StoredColumn
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.recipe.values import json_text
from shardkit.write.tasks import LoadSettings

_BLOCK_BYTES = 6 << 20  # From 4 MiB on, NumPy asks for huge pages, which spare a fault for every few rows.
_FRAMING_BYTES = 512
_FEWEST_SAMPLES = 8  # Samples so large that fewer fit gain nothing from blocks.


def samples_per_block(recipe: Recipe, samples: Samples, settings: LoadSettings) -> int:
    """How many of these samples make a block, or 0 if they must be prepared one by one."""
    if settings.transform is not None or recipe.needs_statistics:
        return 0
    if samples.fields.keys() != {field.name for field in recipe.fields} or (size := samples.block_bytes()) is None:
        return 0
    if settings.is_remote and not all(isinstance(column, StoredColumn | Values) for column in samples.columns()):
        return 0
    made = [field for field in recipe.fields if not _is_copied(recipe, field, samples.fields[field.name].column)]
    if not all(_takes_blocks(recipe, field, samples.fields[field.name].column) for field in made):
        return 0
    images = [recipe.steps[field.name] for field in made if field.is_image]
    if images and any(field.role and not field.is_image for field in recipe.fields):
        return 0  # Each mask must be checked against its new image.
    growths = (steps.field.numpy_dtype.itemsize // np.dtype(steps.source.dtype).itemsize for steps in images)
    count = _BLOCK_BYTES // (size * max([1, *growths]) + _FRAMING_BYTES * len(recipe.fields))
    return count if count >= _FEWEST_SAMPLES else 0


def prepare_block(recipe: Recipe, samples: Samples, numbers: slice, container: str) -> Block | None:
    """Load these samples and frame them as a shard holds them. None if any of them needs a closer look."""
    if (names := samples.names.block(numbers)) is None:
        return None
    block = Block(samples.rows[numbers], names)
    for field in recipe.fields:
        column = samples.fields[field.name].column
        if isinstance(column, StoredColumn):
            if (payloads := column.payloads(numbers)) is None:
                return None
            block.payloads[field.name] = payloads
        elif (values := _json_block(column, numbers) if field.kind == "json" else column.block(numbers)) is None:
            return None
        elif field.is_image and values.dtype.kind != "O":
            block.payloads[field.name] = Payloads.of_rows(*recipe.steps[field.name].store_block(values))
        elif values.dtype != (field.dtype or object) or not fits_shape(values.shape[1:], field.shape):
            return None
        elif field.kind == "number":  # Through Python's numbers, as single ones go, which settles the bits of a NaN.
            block.values[field.name] = np.array(values.tolist(), field.dtype)
        elif field.inline:
            block.values[field.name] = values
        else:
            block.payloads[field.name] = Payloads.of_rows(values)
    block.packed = pack(CONTAINERS[container].frame_block(recipe.fields, block), len(block))
    return block


def _is_copied(recipe: Recipe, field: Field, column: Column) -> bool:
    return isinstance(column, StoredColumn) and all(recipe.copies(field, shard.field) for shard in column.shards)


def _json_block(column: Column, numbers: slice) -> NDArray[np.object_] | None:
    values = column.values()[numbers]
    return np.array(list(map(json_text, values)), object) if set(map(type, values)) <= {list, dict} else None


def _takes_blocks(recipe: Recipe, field: Field, column: Column) -> bool:
    if field.name.endswith("affine"):  # It may place a scan, which is then aligned with its partners.
        return False
    if isinstance(column, StoredColumn) or not codec_of(field).is_verbatim:
        return False
    if field.kind == "json":
        return field.inline and isinstance(column, Values)
    if field.role:
        return field.name in recipe.steps and recipe.steps[field.name].takes_blocks
    if field.kind == "number":
        return field.numpy_dtype.char not in "gFDG"  # JSON cannot hold these.
    return field.kind == "array" or (field.kind == "text" and field.inline)
