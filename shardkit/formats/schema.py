"""What a dataset's fields are."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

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

    @property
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
        if field.kind in ("array", "number") and (field.dtype is None or field.numpy_dtype.kind not in "biufc"):
            raise ValueError(f"field {field.name!r} has the type {field.dtype!r}, which is not numeric")
        return field


def tiled_shape(field: Field, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The stored shape of a tiled array: the grid of tiles, then one tile, then any channel axis."""
    assert field.tile is not None
    count = field.spatial_axes
    return (*(math.ceil(size / field.tile) for size in shape[:count]), *[field.tile] * count, *shape[count:])
