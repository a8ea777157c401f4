"""Keeps a field of source shards stored as it is there, unless an option or a transform changes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardkit.formats.codecs import PNG, RAW, codec_of
from shardkit.formats.schema import Field
from shardkit.options import PixelOptions
from shardkit.sources.samples import Listing, SourceSample
from shardkit.sources.shards.values import StoredValue
from shardkit.write.recipe.assign import SourcePixels, geometry_of
from shardkit.write.recipe.values import ValueInfo


def with_own_storage(
    field: Field, stored: Field | None, infos: Sequence[ValueInfo], source: SourcePixels, options: PixelOptions
) -> Field:
    """An image or mask in the encoding that it is `stored` in, where no one set of options describes all the fields.

    That is so where fields or splits differ in storage, and for original files that a transform may leave alone.
    """
    if stored is None or not stored.is_grid or options.encode != RAW.name or options.tile:
        return field
    codec = codec_of(stored)
    if not codec.can_write or _form(field) != _form(stored):
        return field
    if not codec.keeps_file:
        return replace(field, encoding=stored.encoding, tile=stored.tile)
    is_changed = geometry_of(options).axes or options.mask_map or not all(info.has_files for info in infos)
    # A picture that the transform changes after all is kept as a PNG file.
    fits_png = PNG.holds(field.dtype) and "d" not in source.axes and (field.is_mask or field.shape[-1] in PNG.channels)
    if is_changed or not fits_png:
        return field
    return replace(field, encoding=codec.name, color=source.color if field.is_image else None)


def _form(field: Field) -> tuple[Any, ...]:
    return field.role, field.dtype, field.axes, field.is_normalized, field.is_image and field.shape[-1]


def forget_storage(listing: Listing) -> None:
    """Have stored images and masks count as raw, since an explicit --encode raw looks like no option at all."""
    for samples in listing.splits.values():
        grids = {name: field for name, field in samples.declared.items() if field.is_grid}
        bare = {name: replace(field, encoding=RAW.name, tile=None) for name, field in grids.items()}
        samples.declared = {**samples.declared, **bare}


def snapshot(loaded: SourceSample, decoded: Mapping[str, Any], options: PixelOptions) -> SourceSample:
    """The decoded values that could be copied as stored. Arrays are copies, as a transform may edit them in place."""
    is_moved = bool(geometry_of(options).axes)
    return {
        name: decoded[name].copy() if isinstance(decoded[name], np.ndarray) else decoded[name]
        for name, value in loaded.items()
        if isinstance(value, StoredValue) and (value.field.is_video or not (is_moved and value.field.role))
    }


def left_alone(result: Mapping[str, Any], before: SourceSample) -> list[str]:
    """The fields of a `snapshot` that a transform's result has unchanged."""
    return [name for name, value in before.items() if _is_same(result.get(name), value)]


def _is_same(after: Any, before: Any) -> bool:
    if not (type(after) is type(before) is np.ndarray):
        return after is before
    return (after.dtype, after.shape) == (before.dtype, before.shape) and after.tobytes() == before.tobytes()
