"""Keeps a field of source shards stored as it is there, unless an option or a transform changes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.formats.codecs import CODECS, PNG, RAW, codec_of
from shardkit.formats.schema import Field, Normalization
from shardkit.options import PixelOptions
from shardkit.sources.samples import Listing, SourceSample
from shardkit.sources.shards.values import StoredValue
from shardkit.write.recipe.assign import SourcePixels, geometry_of
from shardkit.write.recipe.storage import defers, is_compressible, white_of
from shardkit.write.recipe.values import ValueInfo


def carried_options(options: PixelOptions, given: Mapping[str, Any], listing: Listing) -> PixelOptions:
    """The options for converting shards again: pixels stay stored as they are, unless an option asks otherwise."""
    declared = [field for split in listing.splits.values() for field in split.declared.values()]
    packed = [field.encoding for field in declared if codec_of(field).decompress and is_compressible(field)]
    if packed and "compress" not in given:
        options = replace(options, compress=packed[0])
    stored = [field for field in declared if field.is_image or (not field.role and codec_of(field).keeps_file)]
    stored = stored or [field for field in declared if field.is_mask]
    if not (ways := {(field.encoding, field.tile) for field in stored}):
        return options
    colors = {field.color or "keep" for field in stored if field.is_image}
    # Arrays keep their channels anyway. Files and video frames would be taken to RGB.
    if options.color is None and len(colors) == 1 and any(field.color or field.is_video for field in stored):
        options = replace(options, color=colors.pop())
    codec, asked = codec_of(stored[0]), CODECS[options.encode]
    if len(ways) > 1 or options.tile or (given.get("encode") and not asked.keeps_file):
        return options
    if codec.holds_raw:
        return replace(options, tile=stored[0].tile) if asked.holds_raw else options
    if codec.keeps_file:
        is_possible = not (geometry_of(options).axes or options.dtype or given.get("transform"))
    else:
        is_possible = options.dtype in (None, stored[0].dtype)
    return replace(options, encode=codec.name) if is_possible else options


def carried_field(field: Field, stored: Field | None, like: Field | None, options: PixelOptions) -> Field:
    """An image field with the normalisation that it has in the `like` dataset, or else in source shards (`stored`).

    An option's constants replace both.
    """
    stored = like or stored
    if stored is None or (how := stored.normalization) is None or options.normalizes:
        return field
    if how.deferred:
        if max(len(how.mean), len(how.std)) not in (1, field.shape[-1]):
            raise UsageError(
                f"{field.name!r} has constants for {len(how.mean)} channels, which the Loader applies, and would now "
                f"have {field.shape[-1]}. Give new ones with --normalize."
            )
        return replace(field, normalization=how)
    if field.shape[-1] != stored.shape[-1]:
        raise _already_normalized(field)
    return replace(field, dtype=options.dtype or stored.dtype, normalization=how)


def refuse_second_normalization(stored: Field, like: Field | None, source: SourcePixels, options: PixelOptions) -> None:
    """Normalised pixels are turned back only for a `like` dataset, and only to the range of values that it expects."""
    if (how := stored.normalization) is None or how.deferred:
        return
    if like is None:
        if options.normalizes or defers(options):
            raise _already_normalized(stored)
        return
    wanted = like.normalization or Normalization(high=white_of(np.dtype(source.dtype)))
    if (how.low, how.high, how.clip) != (wanted.low, wanted.high, wanted.clip) and (how.clip or not wanted.clip):
        raise UsageError(
            f"{stored.name!r} is normalised in the source from {how.low:g}..{how.high:g}, which is not the range of "
            "the other dataset's values. Convert from the original files."
        )


def pixels_to_match(
    like: Field, source: SourcePixels, infos: Sequence[ValueInfo], options: PixelOptions
) -> SourcePixels:
    """What the pixels of the `like` dataset were before it stored them, as far as these first values tell."""
    dtype = next((info.dtype for info in infos if info.dtype is not None), None)
    return (
        replace(source, dtype=dtype.name) if dtype is not None and fits_carried_range(like, dtype, options) else source
    )


def fits_carried_range(field: Field, dtype: np.dtype[Any], options: PixelOptions) -> bool:
    """Whether the field came normalised from other shards, with constants that suit pixels of this type.

    Such a field knows only the range that its pixels had, and not their type.
    """
    how = field.normalization
    if how is None or how.deferred or options.normalizes:
        return False
    return how.clip or (how.low, how.high) == (0, white_of(dtype))


def without_carried(options: PixelOptions, dropped: Sequence[Field], kept: Sequence[Field]) -> PixelOptions:
    """The options less those that `carried_options` may have set for images and masks that a transform then dropped."""
    if dropped and not any(field.is_image for field in kept):
        options = replace(options, color=None) if any(field.color or field.is_video for field in dropped) else options
        ways = {(RAW.name if codec_of(field).holds_raw else field.encoding, field.tile) for field in dropped}
        if not kept and (options.encode, options.tile) in ways:
            options = replace(options, encode=RAW.name, tile=None)
    return options


def _already_normalized(field: Field) -> UsageError:
    return UsageError(
        f"{field.name!r} is already normalised in the source, so it takes no --normalize, --window, --color, "
        "--encode or integer --dtype. Leave them out, or convert from the original files."
    )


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
