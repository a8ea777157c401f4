"""Gives a conversion's `transform=` its boxes and their rows in the form that the Loader's transforms get."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from shardkit.errors import BadSampleError, DataError
from shardkit.formats.roles import BOXES, Role
from shardkit.formats.schema import Field, role_of
from shardkit.options import PixelOptions
from shardkit.read.sample import Sample
from shardkit.sources.samples import ImageFile, SourceSample
from shardkit.write.recipe.objects.boxes import (
    InPixels,
    Size,
    checked_boxes,
    corners_of,
    in_pixels,
    numbers_of,
    rows_of,
)
from shardkit.write.recipe.objects.fields import as_keypoints, as_rows
from shardkit.write.recipe.values import array_of, forms_in, is_pillow_image, located, named_in, plain, without_named


def bring_to_pixels(
    decoded: Sample, loaded: SourceSample, options: PixelOptions, declared: Mapping[str, Field], checked_in: str | None
) -> list[str]:
    """Make arrays of the objects in `decoded`, with coordinates in pixels, and give them their roles.

    Returns the fields whose form has been applied. With `checked_in`, the sample's origin, a faulty value is an error.
    Without, it is left for the user's function to correct.
    """
    stated = {name: role_of(field) for name, field in declared.items() if role_of(field).is_of_objects}
    options, changed = without_named(options, stated), []
    forms = forms_in(options)
    relative = {name for name, form in forms.items() if form.is_relative}
    roles = stated | {name: role for name, role in named_in(options) if role.is_of_objects or name in relative}
    size = _image_size(decoded, loaded, options) if roles else None
    for name, role in roles.items():
        if (value := decoded.get(name)) is None:
            continue
        try:
            decoded[name] = _as_arrays(name, role, value, options, size, checked_in is not None)
        except BadSampleError as error:
            if checked_in is not None:
                raise located(error, checked_in, name, None) from error
            continue
        decoded.fields = {**decoded.fields, name: Field(name, "array", role=role.name)}
        changed += [name] if name in forms else []
    return changed


def mark_in_pixels(result: SourceSample, names: Iterable[str]) -> SourceSample:
    """A transform's result, with a mark on the fields whose form must not be applied again."""
    for name in (name for name in names if result.get(name) is not None):
        with suppress(DataError):  # It is reported when the sample is stored.
            result[name] = numbers_of(result[name]).view(InPixels)
    return result


def _as_arrays(name: str, role: Role, value: Any, options: PixelOptions, size: Size | None, checks: bool) -> Any:
    if role is BOXES:
        form = forms_in(options).get(name)
        return checked_boxes(name, value, options, size) if checks else corners_of(rows_of(value), form, size)
    if role.move:
        points = in_pixels(name, value, options, size, role.width)
        return as_keypoints(points) if role.is_per_box else points
    if not role.has_planes:
        return as_rows(value)
    masks = array_of(plain(value))
    return masks if len(masks) else np.zeros((0, *(size or (0, 0))), np.uint8)


def _image_size(decoded: Sample, loaded: SourceSample, options: PixelOptions) -> Size | None:
    """The height and width of the first image, before any role has been inferred."""
    pictures = [name for name, value in loaded.items() if isinstance(value, ImageFile) or is_pillow_image(value)]
    name = next((name for name in (*options.image, "image", *pictures) if decoded.get(name) is not None), "")
    if is_pillow_image(image := decoded.get(name)):
        return tuple(image.size[::-1])  # type: ignore[union-attr]
    shape = tuple(getattr(image, "shape", ()))
    if options.axes and len(options.axes) == len(shape) and name not in pictures:
        return shape[options.axes.index("h")], shape[options.axes.index("w")]
    if len(shape) < 2:
        return None
    has_channels_last = len(shape) > 2 and (name in pictures or shape[-1] <= shape[0] or shape[-1] <= 4)
    return shape[-3:-1] if has_channels_last else shape[-2:]
