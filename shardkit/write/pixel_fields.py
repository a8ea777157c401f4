"""Deciding how an image or mask field is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.formats.schema import Field, Normalization, Role
from shardkit.pixels.color import channels_of
from shardkit.pixels.normalize import IMAGENET, cast
from shardkit.write.pixel_options import PixelOptions
from shardkit.write.roles import stored_axes
from shardkit.write.sightings import Sighting

_ENCODABLE = {"jpeg": (("uint8",), (1, 3)), "png": (("uint8", "uint16"), (1, 2, 3, 4))}


@dataclass(frozen=True)
class Intake:
    """What an image or mask field's values are like in the source."""

    axes: str
    dtype: str
    color: str = "keep"


def infer_image(name: str, seen: Sighting, intake: Intake, options: PixelOptions) -> Field:
    source = np.dtype(intake.dtype)
    if source.kind == "c":
        raise UsageError(f"{name!r} holds complex numbers, which are not pixels. Convert it with no image option.")
    found = seen.shape[intake.axes.index("c")] if "c" in intake.axes else 1
    channels = channels_of(intake.color, found)
    axes, size = _axes_and_size(name, intake, "image", options)
    normalized = options.normalizes and not options.defers
    field = Field(
        name,
        "array",
        options.dtype or ("float16" if normalized else source.name),
        (*size, channels),
        role="image",
        axes=axes,
        encoding=options.encode,
        color=intake.color if options.encode == "original" else None,
        tile=options.tile,
        normalization=_normalization(name, source, channels, options) if options.normalizes else None,
    )
    _check_encoding(field, seen, intake, options)
    _check_fill(name, source, channels, options)
    return field


def infer_mask(name: str, sightings: Sequence[Sighting], intake: Intake, options: PixelOptions) -> Field:
    axes, size = _axes_and_size(name, intake, "mask", options)
    extra_ids = [options.mask_fill or 0, *(new for _, new in options.mask_map)]
    dtype = np.result_type(intake.dtype, *map(np.min_scalar_type, extra_ids)) if any(extra_ids) else intake.dtype
    dtype = np.dtype(np.int64 if np.dtype(dtype).kind == "f" else dtype)
    untouched = all(seen.has_files for seen in sightings) and not options.mask_map
    if options.encode == "original" and untouched and (axes != "thw" or sightings[0].form == "video"):
        encoding = "original"
    elif options.encode != "raw" and "d" not in axes and dtype.name in _ENCODABLE["png"][0]:
        encoding = "png"
    else:
        encoding = "raw"
    return Field(name, "array", dtype.name, size, role="mask", axes=axes, encoding=encoding, tile=options.tile)


def pixel_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(np.uint8 if np.dtype(dtype).kind == "b" else dtype)


def id_dtype(sightings: Sequence[Sighting]) -> np.dtype[Any]:
    """An integer type for all the masks seen. Scans often keep their ids as floats."""
    dtypes = [pixel_dtype(seen.dtype) for seen in sightings if seen.dtype is not None]
    dtype = np.result_type(*(dtype if dtype.kind in "iu" else np.int32 for dtype in dtypes))
    return dtype if dtype.kind in "iu" else np.dtype(np.int64)


def _axes_and_size(name: str, intake: Intake, role: Role, options: PixelOptions) -> tuple[str, tuple[int | None, ...]]:
    axes = stored_axes(intake.axes, role)
    if options.geometry.axes == 3 and "d" not in axes:
        raise UsageError(f"A size of DxHxW is for volumes, but {name!r} has the axes {axes}. Give S or HxW.")
    if options.tile and "t" in axes:
        raise UsageError(f"--tile is for images and volumes, but {name!r} is video, which is stored frame by frame.")
    return axes, options.geometry.fixed_size(len(axes.removesuffix("c")))


def _normalization(name: str, source: np.dtype[Any], channels: int, options: PixelOptions) -> Normalization:
    low, high = options.window or (0.0, float(np.iinfo(source).max) if source.kind == "u" else 1.0)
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
    if (options.window or source.kind == "u") and max(mean) > 1:
        raise UsageError(
            f"--normalize has a mean of {max(mean):g}, but {name!r} is first scaled from {low:g}..{high:g} to 0..1. "
            f"Give the constants on that scale: a mean of {(max(mean) - low) / (high - low):.4g}, for one."
        )
    return Normalization(low, high, options.window is not None, mean, std, options.defers)


def _check_encoding(field: Field, seen: Sighting, intake: Intake, options: PixelOptions) -> None:
    name, encoding = field.name, field.encoding
    if encoding == "original" and not (seen.has_files and intake.axes == seen.axes):
        raise UsageError(
            f"--encode original keeps the bytes of image files, but {name!r} does not come as such files, or is "
            "changed by transform= or --axes. Use --encode jpeg, png or raw."
        )
    if encoding == "original" and field.dtype != intake.dtype:
        raise UsageError(f"--encode original keeps {name!r} as {intake.dtype}. Leave out --dtype {options.dtype}.")
    if encoding not in _ENCODABLE:
        return
    dtypes, channels = _ENCODABLE[encoding]
    if field.axes == "dhwc":
        raise UsageError(f"--encode {encoding} is for images and video, but {name!r} is a volume. Leave it out.")
    if field.dtype not in dtypes or field.shape[-1] not in channels:
        raise UsageError(
            f"--encode {encoding} holds {' or '.join(dtypes)} in {', '.join(map(str, channels))} channels, but "
            f"{name!r} is {field.describe()}. Use another --encode, or --color or --dtype if the values allow."
        )


def _check_fill(name: str, source: np.dtype[Any], channels: int, options: PixelOptions) -> None:
    if options.fill is None:
        return
    if len(options.fill) not in (1, channels):
        raise UsageError(f"--fill has {len(options.fill)} values, but {name!r} has {channels} channels. Give one each.")
    try:
        cast(np.array(options.fill), source)
    except OverflowError:
        raise UsageError(
            f"--fill {','.join(f'{value:g}' for value in options.fill)} is no {source} value. "
            f"Give it in the units of {name!r} before normalisation."
        ) from None
