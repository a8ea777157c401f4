"""What every dataset and view resolves positions to: stored samples, and the part of each that is wanted."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.formats.schema import Field
from shardkit.storage.store import Int64s

if TYPE_CHECKING:
    from shardkit.read.stored import StoredDataset


class ClipLengths(Field):
    """The `FIELD_length` that clips() adds. A user's own column of that name says nothing about padding."""


def marks_padding(padded: Field, fields: Mapping[str, Field]) -> bool:
    """Whether a batch's `FIELD_length`, if it has one, says where the padding of this field starts."""
    lengths = fields.get(f"{padded.name}_length")
    return lengths is None or isinstance(lengths, ClipLengths) or padded.shape[:1] == (None,)


def shifted_dtype(points: Field) -> np.dtype[Any]:
    """The type of points in a patch. Those left of it or above it are negative."""
    return np.result_type(points.numpy_dtype, np.int16)


@dataclass(frozen=True)
class Window:
    """A box on the leading axes of some fields. What lies beyond a sample's end is filled with zeros."""

    fields: frozenset[str]
    corners: Int64s
    """One row per sample."""
    size: tuple[int, ...]


@dataclass(frozen=True)
class Selection:
    """The requested samples that lie in one stored dataset."""

    stored: "StoredDataset"
    places: Int64s
    """Where each stands in the request, increasing."""
    records: Int64s
    window: Window | None = None
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Values of the fields that a view adds."""
