"""What a dataset's fields are."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

Kind = Literal["array", "number", "text", "json", "bytes"]
Role = Literal["image", "mask", "points"]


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
    role: Role | None = None
    axes: str | None = None
    """Images: "hwc", "thwc" (video) or "dhwc" (volume). Masks: the same without "c"."""
    encoding: str = "raw"
    """How an array's bytes are stored: a key of `codecs.DECODERS`, or "raw"."""
    color: str | None = None
    """How an image kept in its original file is decoded: "rgb", "gray" or "keep"."""
    tile: int | None = None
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
        if wrong := [aspect for aspect, fits in _checks(field) if not fits]:
            raise ValueError(f"field {field.name!r} has an impossible {wrong[0]}")
        return field


def fields_from_json(entries: Iterable[Mapping[str, Any]]) -> tuple[Field, ...]:
    """A list of fields from a file. Raises ValueError, TypeError or KeyError if it is not one."""
    fields = tuple(map(Field.from_json, entries))
    if len({field.name for field in fields}) < len(fields):
        raise ValueError("two fields have one name")
    return fields


def _checks(field: Field) -> Iterator[tuple[str, bool]]:
    """Whether each aspect of a field from a file is one that readers can rely on."""
    is_array, is_picture = field.kind == "array", field.role in ("image", "mask")
    yield "name", isinstance(field.name, str)
    yield "kind", field.kind in get_args(Kind) and type(field.inline) is type(field.optional) is bool
    is_numeric = isinstance(field.dtype, str) and field.dtype.isalnum() and field.numpy_dtype.kind in "biufc"
    yield "type", is_numeric or (field.kind not in ("array", "number") and field.dtype is None)
    sizes = [size for size in field.shape if size is not None]
    fits = all(type(size) is int and size >= 0 for size in sizes) and math.prod(size or 1 for size in sizes) < 2**48
    yield "shape", fits and len(field.shape) <= (32 if is_array else 0) and (field.is_fixed or not field.inline)
    yield "role", field.role is None or (is_array and field.role in get_args(Role))
    known = ("hwc", "thwc", "dhwc") if field.role == "image" else ("hw", "thw", "dhw")
    yield "order of axes", field.axes in known and len(field.axes) == len(field.shape) if is_picture else not field.axes
    yield "encoding", isinstance(field.encoding, str) and field.color in (None, "rgb", "gray", "keep")
    yield "tile", field.tile is None or (is_picture and type(field.tile) is int and 0 < field.tile < 2**31)
    if (constants := field.normalization) is not None:
        numbers = (constants.low, constants.high, *constants.mean, *constants.std)
        fits = all(type(number) in (int, float) for number in numbers) and constants.low != constants.high
        yield "normalisation", fits and is_array and bool(constants.mean and constants.std)


def tiled_shape(field: Field, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The stored shape of a tiled array: the grid of tiles, then one tile, then any channel axis."""
    assert field.tile is not None
    count = field.spatial_axes
    return (*(math.ceil(size / field.tile) for size in shape[:count]), *[field.tile] * count, *shape[count:])
