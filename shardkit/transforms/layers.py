"""Finding the images, masks and coordinates among the fields of some samples, from their types and shapes alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.roles import BESIDE_BOXES, BOXES, IMAGE, NO_ROLE, PER_BOX, ROLES, Role
from shardkit.formats.schema import Field, role_of
from shardkit.read.objects import leading_boxes
from shardkit.storage.ranges import Int64s

Array = NDArray[Any]
_VIDEO = "video"


class FieldShapes(NamedTuple):
    """The type of one field's arrays, and a row for each sample's shape."""

    dtype: np.dtype[Any]
    shapes: Int64s


@dataclass(frozen=True)
class Layer:
    """One image or mask of each sample. The kernels see it as (depth, height, width, channels)."""

    name: str
    field: Field | None
    dtype: np.dtype[Any]
    sizes: Int64s
    channels: int
    is_mask: bool
    is_volume: bool
    has_frames: bool
    """Whether its depth counts frames, which geometry leaves alone."""
    has_channel_axis: bool
    has_planes: bool = False
    """Whether its frames are the masks of single objects."""

    @property
    def spatial_sizes(self) -> Int64s:
        """`sizes`, with a depth of 1 in place of a count of frames."""
        return self.sizes * (0, 1, 1) + (1, 0, 0) if self.has_frames else self.sizes

    def with_frames(self, sizes: Int64s, rows: slice) -> Int64s:
        """Some samples' new spatial sizes, with their counts of frames put back."""
        return np.column_stack([self.sizes[rows, 0], sizes[:, 1:]]) if self.has_frames else sizes

    def size_at(self, sample: int) -> tuple[int, ...]:
        return tuple(self.sizes[sample, 0 if self.is_volume else 1 :].tolist())

    def shapes(self, sizes: Int64s) -> Int64s:
        """The shapes of the samples' own arrays at these sizes."""
        shapes = np.full((len(sizes), 4), self.channels)
        shapes[:, :3] = sizes
        return shapes[:, 0 if self.is_volume or self.has_frames else 1 : 4 if self.has_channel_axis else 3]

    def fill(self, fill: Any, mask_fill: int) -> Any:
        """Which of a transform's values pads it. Padding is part of no object."""
        return 0 if self.has_planes else mask_fill if self.is_mask else fill

    def check_fill(self, fill: Any) -> None:
        values = np.asarray(fill)
        fits = self.dtype.kind == "f" or (values.astype(self.dtype) == values).all()
        if values.size not in (1, self.channels) or not fits:
            raise UsageError(
                f"{fill!r} cannot pad {self.name!r}, which has {self.channels} channel(s) of {self.dtype}. "
                "Give one value of that type, or one for each channel."
            )


def role_in(fields: Mapping[str, Field], name: str) -> Role:
    """A value's role: its field's, or by its name if no dataset describes it."""
    if name in fields:
        return role_of(fields[name])
    if name == _VIDEO:
        return IMAGE
    return next((role for role in ROLES.values() if name in (role.name, *role.default_names)), NO_ROLE)


def roles_in(sample: Mapping[str, Any]) -> dict[str, Role]:
    """The role of each value. One that no dataset describes is an object's only if it has the shape of one too."""
    fields, roles = getattr(sample, "fields", {}), {}
    for name, value in sample.items():
        role = role_in(fields, name)
        if value is not None and (name in fields or not role.is_of_objects or _has_shape_of(role, value)):
            roles[name] = role
    if (boxes := leading_boxes(roles)) is not None:
        for name in (*BESIDE_BOXES, "labels"):  # torchvision's detectors take `labels`.
            if roles.get(name) is NO_ROLE and name not in fields and np.iterable(sample[name]):
                roles[name] = PER_BOX if name != "labels" or len(sample[name]) == len(sample[boxes]) else NO_ROLE
    return roles


def _has_shape_of(role: Role, value: Any) -> bool:
    shape = np.asarray(value, object).shape if isinstance(value, list | tuple) else getattr(value, "shape", ())
    if role is BOXES:
        return len(shape) == 2 or shape == (role.width,)
    return len(shape) == 3 and (role.has_planes or shape[-1] == role.width)


def moving_values(sample: Mapping[str, Any], owner: str) -> dict[str, Array]:
    """The values of a sample that geometry changes, as arrays."""
    fields, found = getattr(sample, "fields", {}), {}
    for name, role in roles_in(sample).items():
        if not role.is_spatial:
            continue
        value = sample[name]
        if role.has_planes and np.ndim(value) != 3:
            raise UsageError(
                f"{owner} needs {name!r} as (K, H, W), but got {np.shape(value)}. Leave it out with fields=."
            )
        if role.is_grid and not (isinstance(value, np.ndarray) and 2 <= value.ndim <= (4 if role.has_channels else 3)):
            given = f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
            raise UsageError(
                f"{owner} needs {name!r} as a NumPy array with its channels last (a mask has none), but got {given}. "
                "Change the step before it, or move that step to the end."
            )
        found[name] = np.asarray(value)
    if not any(role_in(fields, name).has_channels for name in found):
        for name in (name for name in sample if role_in(fields, name).has_channels):
            which = f"the sample {own!r}" if (own := getattr(sample, "name", None)) else "a sample"
            raise UsageError(f"{owner} needs {name!r}, which {which} lacks. Leave such samples out with select().")
        raise UsageError(
            f"{owner} found no image among the fields {', '.join(map(repr, sample))}. "
            "Convert with --image FIELD to say which it is, and keep it in the Loader's fields=."
        )
    return found


def find_layers(
    forms: Mapping[str, FieldShapes], fields: Mapping[str, Field]
) -> tuple[dict[str, Layer], dict[str, Role]]:
    """The images and then the masks, and the role of each field of coordinates. There must be an image."""
    roles = {name: role_in(fields, name) for name in forms}
    layers: dict[str, Layer] = {}
    for name in sorted((name for name in forms if not roles[name].move), key=lambda name: not roles[name].has_channels):
        (dtype, shapes), field, is_mask = forms[name], fields.get(name), not roles[name].has_channels
        has_channel_axis = not is_mask and shapes.shape[1] > 2
        channels, sides = (int(shapes[0, -1]), shapes[:, :-1]) if has_channel_axis else (1, shapes)
        is_deep = sides.shape[1] == 3
        if is_mask:
            is_volume = is_deep and not roles[name].has_planes and next(iter(layers.values())).is_volume
        else:
            is_volume = is_deep and not (field.is_video if field else name == _VIDEO)
        sizes = np.ones((len(sides), 3), np.int64)
        sizes[:, -sides.shape[1] :] = sides
        has_frames = is_deep and not is_volume
        kind = is_mask, is_volume, has_frames, has_channel_axis, roles[name].has_planes
        layers[name] = Layer(name, field, dtype, sizes, channels, *kind)
    return layers, {name: role for name, role in roles.items() if role.move}
