"""Reduces a sample's values, whatever library made them, to a few forms, and describes those of the first samples."""

import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, ShardkitError, printable
from shardkit.formats.codecs import codec_of, encode_text
from shardkit.formats.roles import INSTANCES, ROLES, Role
from shardkit.options import PixelOptions
from shardkit.options.parsers import FieldForm
from shardkit.pixels.decode import check_size, open_picture
from shardkit.pixels.picture import Picture, decoding
from shardkit.sources.python import without_tensor
from shardkit.sources.samples import ImageFile, SourceSample, Video, Volume
from shardkit.sources.shards.values import StoredValue

_AS_THEY_ARE = (int, float, complex, str, bytes, list, dict, ImageFile, Volume, Video, type(None))
PICTORIAL = ("file", "pillow", "volume", "video", "pixels")
"""The forms of value that are images or masks without an option that says so."""


@dataclass(frozen=True)
class Pixels:
    """An array that is an image or mask, because it was one before the user's transform."""

    array: NDArray[Any]
    shape_before: Callable[[], tuple[int, ...]]
    """Gives its (H, W, C) or (D, H, W, C) before the transform, which helps to tell its axes."""


def is_pillow_image(value: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def plain(value: Any) -> Any:
    """Tensors as native-order arrays, 0-d arrays as scalars, and arrays of text as lists."""
    if isinstance(value, (*_AS_THEY_ARE, Pixels)) or is_pillow_image(value):
        return value
    if isinstance(value, StoredValue):
        return value.unpacked()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    value = without_tensor(value)
    if not hasattr(value, "__array__"):
        raise DataError(f"a {type(value).__name__} cannot be stored. Give an array, a number, text, JSON or bytes.")
    return _plain_array(value)


def _plain_array(value: Any) -> Any:
    if np.ma.is_masked(value):
        raise DataError("a masked array would lose its mask. Store array.filled(value) instead.")
    array = np.asarray(value)
    if array.dtype.kind in "biufc":
        array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        return array if array.ndim else array[()]
    if array.dtype.kind in "UTO" or (array.dtype.kind == "S" and not array.ndim):
        return plain(array.tolist())
    raise DataError(f"an array of type {array.dtype} cannot be stored. Give numbers or text.")


def json_text(value: Any) -> str:
    """Compact JSON, in which arrays and tensors become lists."""

    def simplified(item: Any) -> Any:
        item = plain(item)
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        if isinstance(item, list | dict | str):
            return item
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        return json.dumps(value, separators=(",", ":"), default=simplified)
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"it cannot be stored as JSON: {error}. Make that part a field of its own.") from None


def picture_of(value: Any, max_pixels: int) -> Picture | None:
    """An image file, its bytes or a Pillow image, not yet decoded. None for anything else."""
    if isinstance(value, ImageFile):
        return open_picture(value.data, max_pixels)
    if isinstance(value, bytes):
        return open_picture(value, max_pixels)
    if not is_pillow_image(value):
        return None
    from shardkit.pixels.pillow import PillowPicture

    with decoding("image"):
        picture = PillowPicture(value)
    if 0 in picture.size:
        raise BadSampleError("the image has no pixels.")
    check_size(picture.size, picture.channels, max_pixels)
    return picture


def array_of(value: Any) -> NDArray[Any]:
    """The array behind a value that has a role."""
    if isinstance(value, Volume):
        return plain(value.voxels)
    if isinstance(value, Pixels):
        return value.array
    if isinstance(value, list):
        try:
            array = np.array(value)
            return array if array.dtype.kind in "biuf" else np.array(value, np.float64)  # None becomes NaN.
        except (TypeError, ValueError):
            raise BadSampleError("it is a list, but not a regular grid of numbers.") from None
    if not isinstance(value, np.ndarray):
        raise BadSampleError(f"it holds {describe(value)}, where an array or an image file is expected.")
    return value


def describe(value: Any) -> str:
    """A value's kind, for messages."""
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} {value.shape}"
    if isinstance(value, str | int | float | np.number):
        return f"the {'text' if isinstance(value, str) else 'number'} {str(value)[:60]!r}"
    return f"a value of type {type(value).__name__}"


@dataclass(frozen=True)
class ValueInfo:
    """What one value in one of the first samples is like."""

    origin: str
    form: str
    """One of PICTORIAL, or a Field's kind."""
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()
    axes: str | None = None
    """Its axes, if the value states them, as an image file does."""
    color: str = "keep"
    """The default for --color."""
    size: int = 0
    """The length of text or JSON, in bytes."""
    has_files: bool = False
    """Whether there are bytes for --encode original to keep."""
    shape_before: tuple[int, ...] = ()
    """The shape of the picture from which a transform made this array."""
    failure: BadSampleError | None = None
    """The error that reading the value raised. Only `origin` and `form` are then set."""


def located(error: ShardkitError, origin: str, name: str, value: Any) -> ShardkitError:
    """The same error, with a message that starts with the sample and the file or field at fault."""
    path = printable(value.path) if isinstance(value, ImageFile | Volume | Video) else None
    message, origin = str(error), printable(origin)
    if path is None:
        message = f"field {name!r}: {message}"
    elif not message.startswith(path) and path != origin:
        message = f"{path}: {message}"
    return type(error)(message if message.startswith(f"{origin}:") else f"{origin}: {message}")


def named_in(options: PixelOptions) -> list[tuple[str, Role]]:
    """Each field that a role's option, such as --mask, names, with that role."""
    named = [(text, role) for role in ROLES.values() for text in getattr(options, role.option, ())]
    return [(FieldForm.parse(text).name if role.move else text, role) for text, role in named]


@lru_cache(8)
def forms_in(options: PixelOptions) -> dict[str, FieldForm]:
    """The form of each field of coordinates that an option names."""
    texts = [text for role in ROLES.values() if role.move for text in getattr(options, role.option, ())]
    return {form.name: form for form in map(FieldForm.parse, texts)}


def without_named(options: PixelOptions, names: Collection[str]) -> PixelOptions:
    """The options, less these fields where a role's option names them."""
    for name, role in named_in(options):
        if name in names:
            texts = getattr(options, role.option)
            kept: Any = tuple(text for text in texts if name not in (text, FieldForm.parse(text).name))
            options = replace(options, **{role.option: kept})
    return options


def survey(probes: Iterable[tuple[str, SourceSample]], options: PixelOptions) -> dict[str, list[ValueInfo]]:
    """Describe each field's values in some (origin, sample) pairs. A field that is always None gets an empty list."""
    seen: dict[str, list[ValueInfo]] = {}
    for origin, sample in probes:
        for name, value in sample.items():
            if not isinstance(name, str) or not name:
                raise DataError(f"{origin}: a field cannot be named {name!r}. Field names are non-empty text.")
            infos = seen.setdefault(name, [])
            # Opening a video is slow, and one tells as much as many.
            if value is None or any(known.form == "video" and not known.failure for known in infos):
                continue
            try:
                infos.append(_as_indexed(origin, value) or _inspect(origin, name, plain(value), options))
            except BadSampleError as error:
                failure = BadSampleError(str(located(error, origin, name, value)))
                infos.append(ValueInfo(origin, "video" if isinstance(value, Video) else "file", failure=failure))
            except ShardkitError as error:
                raise located(error, origin, name, value) from error
    return seen


def _as_indexed(origin: str, value: Any) -> ValueInfo | None:
    """What the index says of a stored array, which spares decoding it. None for any other value."""
    if not isinstance(value, StoredValue) or value.field.is_video or codec_of(value.field).keeps_file:
        return None
    dtype = value.field.numpy_dtype
    dtype = np.result_type(dtype, np.float32) if value.field.is_normalized else dtype
    return ValueInfo(origin, "array", dtype, value.shape)


def _inspect(origin: str, name: str, value: Any, options: PixelOptions) -> ValueInfo:
    has_role = name in dict(named_in(options))
    if isinstance(value, Video):
        return _inspect_video(origin, value, options)
    if isinstance(value, ImageFile) or is_pillow_image(value) or (has_role and isinstance(value, bytes)):
        return _inspect_picture(origin, value, options)
    if isinstance(value, Volume):
        return ValueInfo(origin, "volume", array_of(value).dtype, value.voxels.shape, "dhwc")
    if isinstance(value, Pixels):
        return ValueInfo(origin, "pixels", value.array.dtype, value.array.shape, shape_before=value.shape_before())
    if (has_role or (options.boxes and name == INSTANCES.name)) and isinstance(value, list):
        with suppress(BadSampleError):
            value = array_of(value)
    return _inspect_data(origin, value)


def _inspect_data(origin: str, value: Any) -> ValueInfo:
    if isinstance(value, np.ndarray):
        return ValueInfo(origin, "array", value.dtype, value.shape)
    if isinstance(value, str):
        return ValueInfo(origin, "text", size=len(encode_text(value)))
    if isinstance(value, bytes):
        return ValueInfo(origin, "bytes")
    if isinstance(value, list | dict) or value is None:
        return ValueInfo(origin, "json", size=len(json_text(value)))
    if type(value) is int:
        return ValueInfo(origin, "number", np.dtype(np.int64 if value < 2**63 else np.uint64))
    return ValueInfo(origin, "number", np.asarray(value).dtype)


def _inspect_picture(origin: str, value: Any, options: PixelOptions) -> ValueInfo:
    picture = picture_of(value, options.max_pixels)
    assert picture is not None
    form, shape = "pillow" if is_pillow_image(value) else "file", (*picture.size, picture.channels)
    axes = "dhwc"[-len(shape) :]
    return ValueInfo(origin, form, picture.dtype, shape, axes, picture.default_color, has_files=form == "file")


def _inspect_video(origin: str, video: Video, options: PixelOptions) -> ValueInfo:
    for _, frame in video.frames():
        if isinstance(frame, ImageFile):
            still = _inspect_picture(origin, frame, options)
        else:
            still = ValueInfo(origin, "array", frame.dtype, frame.shape, color="rgb")
        return replace(still, form="video", shape=(1, *still.shape[-3:]), axes="thwc")
    raise BadSampleError("the video has no frames. Replace or remove it.")
