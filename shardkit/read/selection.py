"""What every dataset and view resolves positions to: stored samples, and the part of each that is wanted."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from shardkit.storage.store import Int64s

if TYPE_CHECKING:
    from shardkit.read.stored import StoredDataset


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
