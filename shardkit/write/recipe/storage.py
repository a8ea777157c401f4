"""Decides how each image and mask is stored: its type, codec, tiles and normalisation."""

from collections.abc import Sequence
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


def defers(options: PixelOptions) -> bool:
    """Whether normalising is left to readers, because the codec or the stored type cannot hold its results."""
    return not CODECS[options.encode].holds_normalized or "int" in (options.dtype or "")


def infer_image(name: str, role: Role, seen: ValueInfo, source: SourcePixels, options: PixelOptions) -> Field:
    dtype = np.dtype(source.dtype)
    if dtype.kind == "c":
        raise UsageError(f"{name!r} holds complex numbers, which are not pixels. Convert it with no image option.")
    found = seen.shape[source.axes.index("c")] if "c" in source.axes else 1
    channels = channels_of(source.color, found)
    axes, size = _axes_and_size(name, source, options)
    normalized = options.normalizes and not defers(options)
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
    if not is_compressible(field):
        return field
    return replace(field, encoding=options.compress.partition(":")[0] if options.compress else RAW.name)


def is_compressible(field: Field) -> bool:
    """Whether `--compress` decides how it is stored. Coordinates, affines and frame times are too small to gain."""
    is_small = field.inline or field.role or field.name == "affine" or field.name.endswith(("_affine", "_times"))
    is_plain = field.kind == "array" and not is_small
    return (field.is_grid or is_plain) and codec_of(field).holds_raw


def compression_notices(fields: Sequence[Field], options: PixelOptions) -> list[str]:
    if not options.compress or any(map(is_compressible, fields)):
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


def white_of(dtype: np.dtype[Any]) -> float:
    """The value that is scaled to 1."""
    return float(np.iinfo(dtype).max) if dtype.kind == "u" else 1.0


def _normalization(name: str, dtype: np.dtype[Any], channels: int, options: PixelOptions) -> Normalization:
    low, high = options.window or (0.0, white_of(dtype))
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
    return Normalization(low, high, options.window is not None, mean, std, defers(options))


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
