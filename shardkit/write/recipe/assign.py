"""Decides which fields take which role, and what the axes of images and masks mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from shlex import quote
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.formats.roles import BESIDE_BOXES, BOXES, IMAGE, MASK, ROLES, Role
from shardkit.options import PixelOptions, option_names
from shardkit.pixels.geometry import Geometry
from shardkit.write.recipe.values import PICTORIAL, ValueInfo, named_in

_MOST_CHANNELS = 4  # An axis no longer than this is taken for channels, coordinates or a matrix, not for pixels.


def geometry_of(options: PixelOptions) -> Geometry:
    return Geometry(options.resize, options.crop, options.pad, options.interpolation or "bilinear")


def is_mask(name: str, options: PixelOptions) -> bool:
    """Whether a field of pixels is a mask, to judge by its name and the options alone."""
    return name in options.mask or (name.lower() in MASK.default_names and name not in options.image)


def assign_roles(options: PixelOptions, seen: Mapping[str, ValueInfo], known: Mapping[str, Role]) -> dict[str, Role]:
    """The role of each field that has one. `known` are roles that the source or an earlier dataset settles."""
    roles = {name: role for name, role in known.items() if name in seen or role.is_of_objects}
    roles |= _named_roles(options, seen, roles)
    for name, role in BESIDE_BOXES.items() if BOXES in roles.values() else ():
        if name in seen and _may_be(role, seen[name]):
            roles.setdefault(name, role)
    pictures = [name for name, info in seen.items() if info.form in PICTORIAL]
    if not (pictures or roles or options.given()):
        return roles
    arrays = [name for name, info in seen.items() if info.form == "array" and 2 <= len(info.shape) <= 4]
    for role in ROLES.values():
        for name in (*pictures, *arrays) if role.is_grid else arrays:
            if name.lower() in role.default_names:
                roles.setdefault(name, role)
    images = [name for name, role in roles.items() if role.has_channels]
    candidates = [name for name in pictures if name not in roles]
    # An array beside an image file may be anything. It matters only if it would have to move with the image.
    if not images and options.given() and (not candidates or geometry_of(options).axes):
        arrays = [name for name in arrays if name not in roles]
        likely = [name for name in arrays if sum(length > _MOST_CHANNELS for length in seen[name].shape) >= 2]
        candidates += likely if likely or candidates else arrays
    if candidates and len(names := [*images, *candidates]) > 1:
        raise UsageError(
            f"The fields {', '.join(map(repr, names))} all look like images. Say what each is, for example with "
            f"--image {quote(names[0])} --mask {quote(','.join(names[1:]))}, or --image {quote(','.join(names))}; "
            "or leave some out with --fields."
        )
    roles |= dict.fromkeys(candidates, IMAGE)
    if not (images or candidates):
        _refuse_image_options(options, seen, has_mask=MASK in roles.values())
    return roles


def _may_be(role: Role, info: ValueInfo) -> bool:
    """Whether a field with the usual name of some role beside boxes has a form that fits it."""
    if role.has_planes:
        return info.form == "array" and (len(info.shape) == 3 or info.shape == (0,))
    return info.form in ("array", "json", "text", "number")


def _named_roles(options: PixelOptions, seen: Mapping[str, ValueInfo], known: Mapping[str, Role]) -> dict[str, Role]:
    for name, role in named_in(options):
        if name not in seen and name not in known:
            forms = " The forms are :xyxy, :xywh, :cxcywh and :relative." if role is BOXES and ":" in name else ""
            raise UsageError(
                f"{role.flag} names {name!r}, which is not a field. The fields are: {_listing(seen)}.{forms}"
            )
        # Objects may come as text that spells a list, and a lone value is the row of a lone box.
        others = PICTORIAL if role.is_grid else ("json", "text", "number") if role.is_of_objects else ()
        if name in seen and seen[name].form not in ("array", *others):
            raise UsageError(
                f"{role.flag} names {name!r}, which holds {seen[name].form} values in {seen[name].origin}. "
                f"Name a field of {role.holds}."
            )
    return dict(named_in(options))


def _refuse_image_options(options: PixelOptions, seen: Mapping[str, ValueInfo], has_mask: bool) -> None:
    """Raise if an option is given that does nothing in a dataset without images."""
    for_coordinates = {role.flag for role in ROLES.values() if not role.is_grid}
    given = options.given(option_names(lambda option: option.for_role == IMAGE.name)) if has_mask else options.given()
    if idle := [option for option in given if option not in for_coordinates]:
        raise UsageError(
            f"{idle[0]} is for images, and no field is one. The fields are: {_listing(seen)}. "
            "Name an array of 2 to 4 axes with --image, or leave the option out."
        )


def refuse_mask_options(options: PixelOptions, roles: Mapping[str, Role]) -> None:
    """Raise if an option for masks is given, and no field is one."""
    idle = options.given(option_names(lambda option: option.for_role == MASK.name))
    if idle and MASK not in roles.values():
        raise UsageError(f"{idle[0]} is for masks, and no field is one. Name it with --mask, or leave the option out.")


def _listing(seen: Mapping[str, ValueInfo]) -> str:
    return ", ".join(f"{name} ({info.form} {info.shape or ''}".rstrip() + ")" for name, info in seen.items())


def _image_axes(name: str, image: ValueInfo, mask: ValueInfo | None, options: PixelOptions) -> str:
    """An image's axes in the source, as a permutation of "hw", "dhw" or "thw", with or without "c"."""
    shape = image.shape
    if image.axes is not None:
        # A multi-page file does not say whether its pages are slices, bands or frames.
        is_stack = image.form == "file" and image.axes == "dhwc"
        return _stack_axes(shape, options.axes) if is_stack and options.axes else image.axes
    if options.axes and len(options.axes) != len(shape):
        raise UsageError(
            f"--axes {options.axes} names {len(options.axes)} axes, but {name!r} has the shape {shape} in "
            f"{image.origin}. Name the axes of one sample."
        )
    if not 2 <= len(shape) <= 4:
        raise UsageError(f"{name!r} has the shape {shape} in {image.origin}. An image has 2 to 4 axes.")
    if axes := options.axes or _guess_axes(image, mask, geometry_of(options).axes == 3):
        return axes
    choices = "chw, hwc, or dhw for a volume" if len(shape) == 3 else "dhwc, cdhw, or thwc or tchw for video"
    raise UsageError(f"The axes of {name!r}, of shape {shape} in {image.origin}, are in doubt. Give --axes {choices}.")


def _stack_axes(shape: tuple[int, ...], axes: str) -> str:
    """`--axes`, checked against a file of several pages."""
    if len(axes) == 3 and shape[-1] != 1:
        raise UsageError(f"--axes {axes} names 3 axes, but the pages stack to the shape {shape}. Name all 4.")
    if len(axes) < 3:
        raise UsageError(f"--axes {axes} leaves out the {shape[0]} pages. Give dhw, chw or thw.")
    return axes


def _guess_axes(image: ValueInfo, mask: ValueInfo | None, three_dimensional: bool) -> str | None:
    """The axes of an array that does not state them, or None if they are in doubt."""
    shape, before = image.shape, image.shape_before
    if len(shape) == 2:
        return "hw"
    if len(shape) == 3 and three_dimensional:
        return "dhw"
    spatial = "dhw"[1 - len(shape) :]
    last, first = f"{spatial}c", f"c{spatial}"
    if shape[-1] <= _MOST_CHANNELS < shape[0] or (len(shape) == 4 and shape[-1] <= _MOST_CHANNELS):
        return last
    if shape[0] <= _MOST_CHANNELS < shape[-1] and (len(shape) == 3 or shape[1] > _MOST_CHANNELS):
        return first
    # The lengths alone leave it open. A transform keeps the number of channels, and a mask the size.
    fitting = []
    if before:
        channels = {last: shape[-1], first: shape[0]} if len(before) == len(shape) else {}
        channels |= {"dhw": 1} if (len(before), len(shape)) == (4, 3) else {}
        fitting = [axes for axes, count in channels.items() if count == before[-1]]
    if mask is not None and len(fitting) != 1:
        size = mask.shape[:-1] if mask.axes and mask.axes.endswith("c") else mask.shape
        sizes = {last: shape[:-1], first: shape[1:]} | ({"dhw": shape} if len(shape) == 3 else {})
        fitting = [axes for axes, wanted in sizes.items() if wanted == size]
    return last if before == shape else fitting[0] if len(fitting) == 1 else None


def _mask_axes(name: str, mask: ValueInfo, partner: str | None, options: PixelOptions) -> str:
    """A mask's axes in the source, given those of its image."""
    shape = mask.shape
    if mask.axes is not None:
        return "thwc" if mask.axes == "dhwc" and mask.form == "file" and "t" in (partner or "") else mask.axes
    partner = partner or options.axes
    if partner is None:
        return _image_axes(name, mask, None, options)
    spatial = partner.replace("c", "")
    if len(shape) == len(spatial):
        return spatial
    if len(shape) == len(spatial) + 1:
        for axes in (partner, f"{spatial}c", f"c{spatial}"):
            if "c" in axes and shape[axes.index("c")] == 1:
                return axes
        if "c" in partner and shape[partner.index("c")] == 3:
            return partner
    raise UsageError(
        f"The mask {name!r} has the shape {shape} in {mask.origin}, but its image has the axes {partner}, and a mask "
        "holds one id a pixel. Turn it into ids with transform=, name it in --image, or rename it with --fields. "
        "One mask for each object takes --instance-masks."
    )


def stored_axes(source_axes: str) -> str:
    """The same axes in the order in which they are stored, which has channels last."""
    return "".join(axis for axis in "tdhwc" if axis in source_axes)


@dataclass(frozen=True)
class SourcePixels:
    """What an image or mask field's values are like in the source."""

    axes: str
    dtype: str
    color: str = "keep"


def infer_source_pixels(
    options: PixelOptions,
    roles: Mapping[str, Role],
    usable: Mapping[str, Sequence[ValueInfo]],
    earlier: Mapping[str, SourcePixels],
) -> dict[str, SourcePixels]:
    """The axes, type and colour of each image and mask. `earlier` are those of a dataset that this one must be like."""
    grids = [name for name in usable if name in roles and roles[name].is_grid]
    images = [name for name in grids if roles[name].has_channels]
    masks = [name for name in grids if name not in images]
    found = {}
    for name in images:
        first, before = usable[name][0], earlier.get(name)
        if before and first.axes is None and options.axes is None and len(before.axes) == len(first.shape):
            axes = before.axes
        else:
            axes = _image_axes(name, first, usable[masks[0]][0] if masks else None, options)
        color = options.color or (before or first).color
        found[name] = SourcePixels(axes, before.dtype if before else pixel_dtype(first.dtype).name, color)
    for name in masks:
        axes = _mask_axes(name, usable[name][0], found[images[0]].axes if images else None, options)
        found[name] = SourcePixels(axes, earlier[name].dtype if name in earlier else _id_dtype(usable[name]).name)
    return found


def pixel_dtype(dtype: Any) -> np.dtype[Any]:
    """The type in which such values count as pixels: Booleans are bytes."""
    return np.dtype(np.uint8 if np.dtype(dtype).kind == "b" else dtype)


def _id_dtype(infos: Sequence[ValueInfo]) -> np.dtype[Any]:
    """An integer type for all the masks seen. Scans often keep their ids as floats."""
    dtypes = [pixel_dtype(seen.dtype) for seen in infos if seen.dtype is not None]
    dtype = np.result_type(*(dtype if dtype.kind in "iu" else np.int32 for dtype in dtypes))
    return dtype if dtype.kind in "iu" else np.dtype(np.int64)
