"""`Field`, which describes one named value of every sample, and its form in the manifest."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from shardkit.formats.roles import NO_ROLE, PER_BOX, ROLES, Role

Kind = Literal["array", "number", "text", "json", "bytes"]


@dataclass(frozen=True)
class Normalization:
    """How an image field's source values become model input: (clip(value) - low) / (high - low), then mean and std."""

    low: float = 0.0
    high: float = 1.0
    """`low` and `high` map to 0 and 1: 0 and 255 for uint8, 0 and 1 for types that are not scaled, or the window."""
    clip: bool = False
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """One value per channel, or one for all."""
    deferred: bool = False
    """True where source values are stored and readers apply the constants."""


@dataclass(frozen=True)
class Field:
    """One named value of every sample."""

    name: str
    kind: Kind
    dtype: str | None = None
    """NumPy's name for the decoded type of an array or number."""
    shape: tuple[int | None, ...] = ()
    """An array's decoded shape, with None for an axis that varies."""
    role: str | None = None
    """What the values mean: a key of `ROLES`. `role_of` gives the entry."""
    axes: str | None = None
    """Images: "hwc", "thwc" (video) or "dhwc" (volume). Masks: the same without "c"."""
    encoding: str = "raw"
    """How an array's bytes are stored: a key of `CODECS`. `codec_of` gives the entry."""
    color: str | None = None
    """How an image kept in its original file is decoded: "rgb", "gray" or "keep"."""
    tile: int | None = None
    """The side of the tiles in which an image or mask is stored."""
    normalization: Normalization | None = None
    inline: bool = False
    """Whether the index holds the value itself, so that reading it touches no shard."""
    optional: bool = False
    """Whether some samples lack it."""

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype).newbyteorder("<")

    @property
    def is_fixed(self) -> bool:
        return None not in self.shape

    @property
    def is_grid(self) -> bool:
        """Whether it holds pixels: an image or a mask."""
        return role_of(self).is_grid

    @property
    def is_image(self) -> bool:
        """Whether it holds intensities with a channel axis: a picture, a volume or a video."""
        return role_of(self).has_channels

    @property
    def is_mask(self) -> bool:
        """Whether it holds one id a pixel."""
        return self.is_grid and not self.is_image

    @property
    def is_coordinates(self) -> bool:
        """Whether it holds positions in the sample's image, which its role's `move` keeps in step with the pixels."""
        return role_of(self).move is not None

    @property
    def is_video(self) -> bool:
        return self.axes is not None and self.axes.startswith("t")

    @property
    def is_normalized(self) -> bool:
        """Whether the stored values have had their normalisation applied."""
        return self.normalization is not None and not self.normalization.deferred

    @property
    def in_parts(self) -> bool:
        """Whether each frame or tile has its own offset and checksum."""
        return self.is_video or self.tile is not None

    @property
    def spatial_axes(self) -> int:
        """How many leading axes of an image or mask are not channels."""
        return len((self.axes or "").removesuffix("c"))

    def describe(self) -> str:
        """A short summary such as `uint8 (224, 224, 3)`."""
        if self.kind != "array":
            return self.dtype or self.kind
        return f"{self.dtype} ({', '.join('?' if size is None else str(size) for size in self.shape)})"

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Field":
        values = {**entry, "shape": tuple(entry["shape"])}
        if constants := entry.get("normalization"):
            per_channel = {"mean": tuple(constants["mean"]), "std": tuple(constants["std"])}
            values["normalization"] = Normalization(**{**constants, **per_channel})
        field = cls(**values)
        for aspect, fits in _checks(field):
            if not fits:
                raise ValueError(f"field {field.name!r} has an impossible {aspect}")
        return field


def role_of(field: Field) -> Role:
    """The field's entry in `ROLES`, or `NO_ROLE`."""
    return ROLES[field.role] if field.role else NO_ROLE


def fields_from_json(entries: Iterable[Mapping[str, Any]]) -> tuple[Field, ...]:
    """A list of fields from a file. Raises ValueError, TypeError or KeyError if it is not one."""
    fields = tuple(map(Field.from_json, entries))
    if len({field.name for field in fields}) < len(fields):
        raise ValueError("two fields have one name")
    return fields


def _checks(field: Field) -> Iterator[tuple[str, bool]]:
    """Each aspect of a field that was read from a file, and whether it is valid. Later checks rely on earlier ones."""
    is_array = field.kind == "array"
    yield "name", isinstance(field.name, str)
    yield "kind", field.kind in get_args(Kind) and type(field.inline) is type(field.optional) is bool
    is_numeric = isinstance(field.dtype, str) and field.dtype.isalnum() and field.numpy_dtype.kind in "biufc"
    yield "type", is_numeric or (field.kind not in ("array", "number") and field.dtype is None)
    sizes = [size for size in field.shape if size is not None]
    fits = all(type(size) is int and size >= 0 for size in sizes) and math.prod(size or 1 for size in sizes) < 2**48
    yield "shape", fits and len(field.shape) <= (32 if is_array else 0) and (field.is_fixed or not field.inline)
    is_list = field.kind == "json" and field.role == PER_BOX.name
    yield "role", field.role is None or is_list or (is_array and isinstance(field.role, str) and field.role in ROLES)
    if is_array and (role := role_of(field)).is_of_objects:
        has_rank = len(field.shape) >= 1 if role is PER_BOX else len(field.shape) == (3 if role.is_per_box else 2)
        yield "shape", has_rank and field.shape[0] is None and (not role.move or field.shape[-1] == role.width)
    known = ("hwc", "thwc", "dhwc") if field.is_image else ("hw", "thw", "dhw")
    has_axes = field.axes in known and len(field.axes) == len(field.shape)
    yield "order of axes", has_axes if field.is_grid else not field.axes
    yield "encoding", isinstance(field.encoding, str) and field.color in (None, "rgb", "gray", "keep")
    yield "tile", field.tile is None or (field.is_grid and type(field.tile) is int and 0 < field.tile < 2**31)
    if (constants := field.normalization) is not None:
        numbers = (constants.low, constants.high, *constants.mean, *constants.std)
        fits = all(type(number) in (int, float) for number in numbers) and constants.low != constants.high
        yield "normalisation", fits and is_array and bool(constants.mean and constants.std)


def fits_shape(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    """Whether `shape` is the wanted one, in which None stands for any length."""
    return len(shape) == len(wanted) and all(size in (None, own) for own, size in zip(shape, wanted, strict=True))


def tiled_shape(field: Field, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The stored shape of a tiled array: the grid of tiles, then one tile, then any channel axis."""
    assert field.tile is not None
    count = field.spatial_axes
    return (*(math.ceil(size / field.tile) for size in shape[:count]), *[field.tile] * count, *shape[count:])
