"""A sample's values, whatever library made them, in the few forms that the recipe knows."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError
from shardkit.pixels.decode import check_size, open_picture
from shardkit.pixels.picture import Picture, decoding
from shardkit.sources.protocol import ImageFile, Video, Volume
from shardkit.sources.shard_values import StoredValue

_AS_THEY_ARE = (int, float, complex, str, bytes, list, dict, ImageFile, Volume, Video, type(None))


@dataclass(frozen=True)
class Pixels:
    """An array that is an image or mask, because it was one before the user's transform."""

    array: NDArray[Any]
    shape_before: Callable[[], tuple[int, ...]]
    """(H, W, C) or (D, H, W, C). A hint at the axes, wanted of the first samples only."""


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
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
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
