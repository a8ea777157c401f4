"""Decodes a sample for a conversion's `transform=`, and marks the pictures in what that gives back."""

from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from shardkit.errors import BadSampleError, ShardkitError
from shardkit.formats.schema import Field
from shardkit.options import PixelOptions
from shardkit.pixels.color import recolor
from shardkit.pixels.decode import decoded_shape, open_picture
from shardkit.pixels.picture import ids_of
from shardkit.sources.rasters import with_no_data_masked
from shardkit.sources.samples import ImageFile, SourceSample, Volume
from shardkit.sources.shards.values import StoredValue
from shardkit.write.recipe.assign import is_mask
from shardkit.write.recipe.values import Pixels, array_of, is_pillow_image, located, named_in, plain


def fields_by_role(sample: SourceSample, options: PixelOptions) -> dict[str, Field]:
    """Stand-ins for the fields whose roles the options give, so that built-in transforms move them."""
    return {name: Field(name, "array", role=role.name) for name, role in named_in(options) if name in sample}


def decoded_for_transform(sample: SourceSample, options: PixelOptions, origin: str) -> SourceSample:
    """The sample as a user's transform gets it: images and volumes are arrays, and every value is its own to change."""
    decoded = {}
    for name, value in sample.items():
        try:
            array = _decoded(value, is_mask(name, options), options)
        except ShardkitError as error:
            raise located(error, origin, name, value) from error
        # A source may hand out its own memory, and is read more than once.
        borrowed = isinstance(array, np.ndarray) and not (isinstance(value, ImageFile) and array.flags.writeable)
        decoded[name] = array.copy() if borrowed else deepcopy(array) if isinstance(array, list | dict) else array
    return decoded


def _decoded(value: Any, mask: bool, options: PixelOptions) -> Any:
    if isinstance(value, StoredValue):
        value, mask = value.unpacked(), value.field.is_mask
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


def with_pictures_marked(result: SourceSample, loaded: SourceSample, origin: str) -> SourceSample:
    """A transform's `result`, with the arrays marked as pictures whose fields were pictures in the `loaded` sample."""
    marked = dict(result)
    for name, before in loaded.items():
        if name in result and (isinstance(before, ImageFile | Volume) or is_pillow_image(before)):
            try:
                after = plain(result[name])
            except ShardkitError as error:
                raise located(error, origin, name, None) from error
            if isinstance(after, np.ndarray) and 2 <= after.ndim <= 4:
                marked[name] = Pixels(with_no_data_masked(after, before), partial(_shape_of, before))
    return marked


def _shape_of(picture: Any) -> tuple[int, ...]:
    if isinstance(picture, ImageFile):
        return decoded_shape(picture.data)
    return picture.voxels.shape if isinstance(picture, Volume) else (*picture.size[::-1], len(picture.getbands()))
