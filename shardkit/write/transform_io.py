"""What the user's `transform=` is given, and how its result keeps the roles."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from shardkit.errors import BadSampleError, ShardkitError
from shardkit.pixels.color import recolor
from shardkit.pixels.decode import decoded_shape, open_picture
from shardkit.pixels.picture import ids_of
from shardkit.sources.protocol import ImageFile, Sample, Volume
from shardkit.sources.shard_values import StoredValue
from shardkit.write.pixel_options import PixelOptions
from shardkit.write.roles import is_mask
from shardkit.write.sightings import located
from shardkit.write.values import Pixels, array_of, is_pillow_image, plain


def decoded_for_transform(sample: Sample, options: PixelOptions, origin: str) -> Sample:
    """`sample` with image files and volumes as arrays, and no array that the transform could not write to."""
    decoded = {}
    for name, value in sample.items():
        try:
            array = _decoded(value, is_mask(name, options), options)
        except ShardkitError as error:
            raise located(error, origin, name, value) from error
        # A source may hand out its own memory, and is read more than once.
        borrowed = isinstance(array, np.ndarray) and not (isinstance(value, ImageFile) and array.flags.writeable)
        decoded[name] = array.copy() if borrowed else array
    return decoded


def _decoded(value: Any, mask: bool, options: PixelOptions) -> Any:
    if isinstance(value, StoredValue):
        value, mask = value.unpacked(), value.field.role == "mask"
    # A mask in colours comes as it is, for the transform to turn into ids.
    if isinstance(value, ImageFile):
        if mask:
            with suppress(BadSampleError):
                return open_picture(value.data, options.max_pixels).ids()
        picture = open_picture(value.data, options.max_pixels)
        return picture.pixels(picture.default_color if mask else options.color or picture.default_color)
    if not isinstance(value, Volume):
        return value
    if mask:
        with suppress(BadSampleError):
            return ids_of(array_of(value))
    return recolor(array_of(value), "keep" if mask else options.color or "keep")


def with_pictures_marked(result: Sample, loaded: Sample, origin: str) -> Sample:
    """A transform's `result`, in which the fields that were pictures in the `loaded` sample are still known to be."""
    marked = dict(result)
    for name, before in loaded.items():
        if name in result and (isinstance(before, ImageFile | Volume) or is_pillow_image(before)):
            try:
                after = plain(result[name])
            except ShardkitError as error:
                raise located(error, origin, name, None) from error
            if isinstance(after, np.ndarray) and 2 <= after.ndim <= 4:
                marked[name] = Pixels(after, partial(_shape_of, before))
    return marked


def _shape_of(picture: Any) -> tuple[int, ...]:
    if isinstance(picture, ImageFile):
        return decoded_shape(picture.data)
    return picture.voxels.shape if isinstance(picture, Volume) else (*picture.size[::-1], len(picture.getbands()))
