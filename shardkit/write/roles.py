"""Which fields are images, masks and points, and what their axes mean."""

from collections.abc import Mapping

from shardkit.errors import UsageError
from shardkit.formats.schema import Role
from shardkit.write.pixel_options import PixelOptions
from shardkit.write.sightings import PICTORIAL, Sighting

_MASK_NAMES = ("mask", "masks")
_MOST_CHANNELS = 4  # An axis no longer than this is taken for channels, coordinates or a matrix, not for pixels.
_FOR_IMAGES = ("fill", "normalize", "window", "dtype", "color", "quality")


def is_mask(name: str, options: PixelOptions) -> bool:
    return name in options.mask or (name.lower() in _MASK_NAMES and name not in options.image)


def assign_roles(options: PixelOptions, seen: Mapping[str, Sighting], known: Mapping[str, Role]) -> dict[str, Role]:
    """The role of each field that has one. `known` are roles that the source or an earlier dataset settles."""
    roles = {name: role for name, role in known.items() if name in seen} | _named_roles(options, seen)
    pictures = [name for name, sighting in seen.items() if sighting.form in PICTORIAL]
    if not (pictures or roles or options.given()):
        return roles
    grids = [name for name, sighting in seen.items() if sighting.form == "array" and 2 <= len(sighting.shape) <= 4]
    for name in (*pictures, *grids):
        if is_mask(name, options):
            roles.setdefault(name, "mask")
    candidates = [name for name in pictures if name not in roles]
    has_image = "image" in roles.values()
    # An array beside an image file may be anything. It matters only if it would have to move with the image.
    if not has_image and options.given() and (not candidates or options.geometry.axes):
        grids = [name for name in grids if name not in roles]
        likely = [name for name in grids if sum(length > _MOST_CHANNELS for length in seen[name].shape) >= 2]
        candidates += likely if likely or candidates else grids
    if len(candidates) + has_image > 1:
        names = [*(name for name, role in roles.items() if role == "image"), *candidates]
        raise UsageError(
            f"The fields {', '.join(map(repr, names))} all look like images. Say what each is, for example with "
            f"--image {names[0]} --mask {','.join(names[1:])}, or --image {','.join(names)}; "
            "or leave some out with --fields."
        )
    roles |= dict.fromkeys(candidates, "image")
    _check_options_apply(options, seen, set(roles.values()))
    return roles


def _named_roles(options: PixelOptions, seen: Mapping[str, Sighting]) -> dict[str, Role]:
    named: dict[Role, tuple[str, ...]] = {"image": options.image, "mask": options.mask, "points": options.points}
    for role, names in named.items():
        for name in names:
            if name not in seen:
                raise UsageError(f"--{role} names {name!r}, which is not a field. The fields are: {_listing(seen)}.")
            if seen[name].form not in ("array", *(PICTORIAL if role != "points" else ())):
                raise UsageError(
                    f"--{role} names {name!r}, which holds {seen[name].form} values in {seen[name].origin}. "
                    f"Name a field of {'x, y pairs' if role == 'points' else 'arrays or image files'}."
                )
    return {name: role for role, names in named.items() for name in names}


def _check_options_apply(options: PixelOptions, seen: Mapping[str, Sighting], roles: set[Role]) -> None:
    idle = options.given(_FOR_IMAGES) if "mask" in roles else [flag for flag in options.given() if flag != "--points"]
    if "image" not in roles and idle:
        raise UsageError(
            f"{idle[0]} is for images, and no field is one. The fields are: {_listing(seen)}. "
            "Name an array of 2 to 4 axes with --image, or leave the option out."
        )


def check_mask_options(options: PixelOptions, roles: Mapping[str, Role]) -> None:
    if "mask" not in roles.values() and (idle := options.given(["mask_map", "mask_fill"])):
        raise UsageError(f"{idle[0]} is for masks, and no field is one. Name it with --mask, or leave the option out.")


def _listing(seen: Mapping[str, Sighting]) -> str:
    return ", ".join(
        f"{name} ({sighting.form} {sighting.shape or ''}".rstrip() + ")" for name, sighting in seen.items()
    )


def image_axes(name: str, image: Sighting, mask: Sighting | None, options: PixelOptions) -> str:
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
    if axes := options.axes or _guess_axes(image, mask, options.geometry.axes == 3):
        return axes
    choices = "chw, hwc, or dhw for a volume" if len(shape) == 3 else "dhwc, cdhw, or thwc or tchw for video"
    raise UsageError(f"The axes of {name!r}, of shape {shape} in {image.origin}, are in doubt. Give --axes {choices}.")


def _stack_axes(shape: tuple[int, ...], axes: str) -> str:
    if len(axes) == 3 and shape[-1] != 1:
        raise UsageError(f"--axes {axes} names 3 axes, but the pages stack to the shape {shape}. Name all 4.")
    if len(axes) < 3:
        raise UsageError(f"--axes {axes} leaves out the {shape[0]} pages. Give dhw, chw or thw.")
    return axes


def _guess_axes(image: Sighting, mask: Sighting | None, three_dimensional: bool) -> str | None:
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


def mask_axes(name: str, mask: Sighting, partner: str | None, options: PixelOptions) -> str:
    """A mask's axes in the source, given those of its image."""
    shape = mask.shape
    if mask.axes is not None:
        return "thwc" if mask.axes == "dhwc" and mask.form == "file" and "t" in (partner or "") else mask.axes
    partner = partner or options.axes
    if partner is None:
        return image_axes(name, mask, None, options)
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
        "holds one id a pixel. Turn it into ids with transform=, name it in --image, or rename it with --fields."
    )


def stored_axes(source_axes: str, role: Role) -> str:
    return "".join(axis for axis in "tdhw" if axis in source_axes) + ("c" if role == "image" else "")
