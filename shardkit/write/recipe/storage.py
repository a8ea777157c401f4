"""Decides how each image and mask is stored: its type, codec, tiles and normalisation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardkit.errors import UsageError, check_choice
from shardkit.formats.codecs import CODECS, RAW, codec_of
from shardkit.formats.roles import ROLES, Role
from shardkit.formats.schema import Field, Normalization
from shardkit.options import PixelOptions, option_names
from shardkit.pixels.color import channels_of
from shardkit.pixels.normalize import IMAGENET, cast
from shardkit.sources.samples import Listing
from shardkit.write.recipe.assign import SourcePixels, geometry_of, stored_axes
from shardkit.write.recipe.values import ValueInfo, named_in


def check_storage(options: PixelOptions) -> None:
    """Refuse options that contradict the tables of codecs and roles. It needs no sample, so call it first."""
    if options.encode in (compressors := [name for name, codec in CODECS.items() if codec.decompress]):
        raise UsageError(f"{options.encode} compresses any raw array. Use --compress {options.encode}, not --encode.")
    if options.compress:
        check_choice("--compress", options.compress.partition(":")[0], [*compressors, "none"])
    check_choice("--encode", options.encode, [name for name, codec in CODECS.items() if codec.can_write])
    codec = CODECS[options.encode]
    named = [name for name, _ in named_in(options)]
    if repeated := [name for name in named if named.count(name) > 1]:
        *flags, last = (role.flag for role in ROLES.values())
        raise UsageError(f"{repeated[0]!r} is named twice in {', '.join(flags)} and {last}. Give it one role.")
    if options.quality is not None and codec.is_lossless:
        raise UsageError("--quality is for JPEG. Add --encode jpeg, or leave it out.")
    if options.tile and not codec.holds_raw:
        raise UsageError(f"--tile stores raw pixels, so it excludes --encode {codec.name}. Choose one.")
    if codec.keeps_file and (others := options.given(option_names(lambda option: option.part_of == "geometry"))):
        raise UsageError(
            f"--encode {codec.name} keeps each file's bytes, so {others[0]} cannot be applied. "
            "Use --encode jpeg or png, or leave it out."
        )
    if options.dtype and not codec.holds(options.dtype):
        raise UsageError(
            f"--encode {codec.name} cannot hold --dtype {options.dtype}. Leave one out; "
            "the Loader's dtype= sets the type of batches."
        )


def _defers(options: PixelOptions) -> bool:
    """Whether normalising is left to readers, because the codec or the stored type cannot hold its results."""
    return not CODECS[options.encode].holds_normalized or "int" in (options.dtype or "")


def infer_image(name: str, role: Role, seen: ValueInfo, source: SourcePixels, options: PixelOptions) -> Field:
    dtype = np.dtype(source.dtype)
    if dtype.kind == "c":
        raise UsageError(f"{name!r} holds complex numbers, which are not pixels. Convert it with no image option.")
    found = seen.shape[source.axes.index("c")] if "c" in source.axes else 1
    channels = channels_of(source.color, found)
    axes, size = _axes_and_size(name, source, options)
    normalized = options.normalizes and not _defers(options)
    field = Field(
        name,
        "array",
        options.dtype or ("float16" if normalized else dtype.name),
        (*size, channels),
        role=role.name,
        axes=axes + "c",
        encoding=options.encode,
        color=source.color if CODECS[options.encode].keeps_file else None,
        tile=options.tile,
        normalization=_normalization(name, dtype, channels, options) if options.normalizes else None,
    )
    _check_encoding(field, seen, source, options)
    _check_fill(name, dtype, channels, options)
    return field


def infer_mask(name: str, role: Role, infos: Sequence[ValueInfo], source: SourcePixels, options: PixelOptions) -> Field:
    axes, size = _axes_and_size(name, source, options)
    extra_ids = [options.mask_fill or 0, *(new for _, new in options.mask_map)]
    dtype = np.result_type(source.dtype, *map(np.min_scalar_type, extra_ids)) if any(extra_ids) else source.dtype
    dtype = np.dtype(np.int64 if np.dtype(dtype).kind == "f" else dtype)
    untouched = all(seen.has_files for seen in infos) and not options.mask_map
    codec = CODECS[options.encode]
    if not (codec.keeps_file and untouched and (axes != "thw" or infos[0].form == "video")):
        codec = RAW if options.compress else codec.mask_codec or codec
        if not (codec.is_lossless and codec.holds(dtype.name) and (codec.holds_volumes or "d" not in axes)):
            codec = RAW
    return Field(name, "array", dtype.name, size, role=role.name, axes=axes, encoding=codec.name, tile=options.tile)


def compressed(field: Field, options: PixelOptions) -> Field:
    """The field with the codec of `--compress` if that applies to it, or raw if the option is not given."""
    if not _is_compressible(field):
        return field
    return replace(field, encoding=options.compress.partition(":")[0] if options.compress else RAW.name)


def _is_compressible(field: Field) -> bool:
    """Whether `--compress` decides how it is stored. Coordinates, affines and frame times are too small to gain."""
    is_small = field.inline or field.role or field.name == "affine" or field.name.endswith(("_affine", "_times"))
    is_plain = field.kind == "array" and not is_small
    return (field.is_grid or is_plain) and codec_of(field).holds_raw


def compression_notices(fields: Sequence[Field], options: PixelOptions) -> list[str]:
    if not options.compress or any(map(_is_compressible, fields)):
        return []
    return ["--compress has no effect here: it is for raw arrays and masks, and no field is one."]


def _axes_and_size(name: str, source: SourcePixels, options: PixelOptions) -> tuple[str, tuple[int | None, ...]]:
    """The stored axes other than channels, and their lengths where the geometry fixes them."""
    axes = stored_axes(source.axes).removesuffix("c")
    if geometry_of(options).axes == 3 and "d" not in axes:
        raise UsageError(f"A size of DxHxW is for volumes, but {name!r} has the axes {axes}. Give S or HxW.")
    if options.tile and "t" in axes:
        raise UsageError(f"--tile is for images and volumes, but {name!r} is video, which is stored frame by frame.")
    return axes, geometry_of(options).fixed_size(len(axes))


def _white(dtype: np.dtype[Any]) -> float:
    """The value that is scaled to 1."""
    return float(np.iinfo(dtype).max) if dtype.kind == "u" else 1.0


def _normalization(name: str, dtype: np.dtype[Any], channels: int, options: PixelOptions) -> Normalization:
    low, high = options.window or (0.0, _white(dtype))
    if isinstance(options.normalize, tuple):
        mean, std = options.normalize
    else:
        mean, std = IMAGENET if options.normalize == "imagenet" else ((0.0,), (1.0,))
    if (count := max(len(mean), len(std))) not in (1, channels):
        other = "Add --color rgb, or give" if count == 3 and channels <= 4 else "Give"
        raise UsageError(
            f"--normalize has constants for {count} channels, but {name!r} has {channels}. "
            f"{other} one mean and deviation per channel, or use --normalize auto."
        )
    if (options.window or dtype.kind == "u") and max(mean) > 1:
        raise UsageError(
            f"--normalize has a mean of {max(mean):g}, but {name!r} is first scaled from {low:g}..{high:g} to 0..1. "
            f"Give the constants on that scale: a mean of {(max(mean) - low) / (high - low):.4g}, for one."
        )
    return Normalization(low, high, options.window is not None, mean, std, _defers(options))


def _check_encoding(field: Field, seen: ValueInfo, source: SourcePixels, options: PixelOptions) -> None:
    name, codec = field.name, codec_of(field)
    if codec.keeps_file and not (seen.has_files and source.axes == seen.axes):
        raise UsageError(
            f"--encode original keeps the bytes of image files, but {name!r} does not come as such files, or is "
            "changed by transform= or --axes. Use --encode jpeg, png or raw."
        )
    if codec.keeps_file and field.dtype != source.dtype:
        raise UsageError(f"--encode original keeps {name!r} as {source.dtype}. Leave out --dtype {options.dtype}.")
    if field.axes == "dhwc" and not codec.holds_volumes:
        raise UsageError(f"--encode {codec.name} is for images and video, but {name!r} is a volume. Leave it out.")
    if not codec.holds(field.dtype) or (codec.channels and field.shape[-1] not in codec.channels):
        dtypes, channels = " or ".join(codec.dtypes), ", ".join(map(str, codec.channels))
        raise UsageError(
            f"--encode {codec.name} holds {dtypes or 'any type'} in {channels or 'any'} channels, but "
            f"{name!r} is {field.describe()}. Use another --encode, or --color or --dtype if the values allow."
        )


def _check_fill(name: str, dtype: np.dtype[Any], channels: int, options: PixelOptions) -> None:
    if options.fill is None:
        return
    if len(options.fill) not in (1, channels):
        raise UsageError(f"--fill has {len(options.fill)} values, but {name!r} has {channels} channels. Give one each.")
    try:
        cast(np.array(options.fill), dtype)
    except OverflowError:
        raise UsageError(
            f"--fill {','.join(f'{value:g}' for value in options.fill)} is no {dtype} value. "
            f"Give it in the units of {name!r} before normalisation."
        ) from None


def carried_options(options: PixelOptions, given: Mapping[str, Any], listing: Listing) -> PixelOptions:
    """The options for converting shards again: pixels stay stored as they are, unless an option asks otherwise."""
    declared = [field for split in listing.splits.values() for field in split.declared.values()]
    packed = [field.encoding for field in declared if codec_of(field).decompress and _is_compressible(field)]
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
        if options.normalizes or _defers(options):
            raise _already_normalized(stored)
        return
    wanted = like.normalization or Normalization(high=_white(np.dtype(source.dtype)))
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
    return how.clip or (how.low, how.high) == (0, _white(dtype))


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
