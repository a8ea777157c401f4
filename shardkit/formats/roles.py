"""The table of roles. A role says what an array means, and so how it follows a resize, crop, flip or patch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MovePairs = Callable[[NDArray[Any]], NDArray[Any]]
"""A change of geometry, as a function from (..., K, 2) of x and y to the same shape. It may change its argument."""


@dataclass(frozen=True)
class Role:
    """What an array field means: a grid of pixels (`is_grid`), or coordinates in the sample's image (`move`)."""

    name: str
    """As the manifest stores it. The option that gives fields this role has the same name."""
    holds: str
    """What the values are, for messages."""
    default_names: tuple[str, ...] = ()
    """The lower-case field names that take this role without an option."""
    is_grid: bool = False
    has_channels: bool = False
    """Whether a grid holds intensities, which are interpolated and normalised. Without channels it holds ids."""
    measure: str | None = None
    """The index column that summarises each sample's grid."""
    batch_dtype: str | None = None
    """The type to which a loader widens whole numbers."""
    move: Callable[[NDArray[Any], MovePairs], NDArray[Any]] | None = None
    """Applies a change of geometry to coordinates, and keeps their shape. Conversion, transforms and patches use it."""
    width: int = 2
    """How many numbers make one item of coordinates. A field holds (K, width) of them, or the same flattened."""
    has_sides: bool = False
    """Whether items can be a left and a right one, which swap in a mirror image: see `RandomFlip(pairs=)`."""
    format_version: int = 1
    """The first version of the format that has it."""

    def pairs(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """The (N, 2) x, y pairs that coordinates consist of."""
        assert self.move is not None
        found = [np.empty((0, 2))]

        def collect(pairs: NDArray[Any]) -> NDArray[Any]:
            found.append(pairs.reshape(-1, 2))
            return pairs

        self.move(values, collect)
        return np.concatenate(found)


def _move_points(points: NDArray[Any], move_pairs: MovePairs) -> NDArray[Any]:
    if not points.size:
        return points
    is_flat = points.ndim == 1 or points.shape[-1] != 2
    return move_pairs(points.reshape(*points.shape[:-1], -1, 2) if is_flat else points).reshape(points.shape)


_GRIDS = "arrays or image files"
IMAGE = Role("image", _GRIDS, is_grid=True, has_channels=True, measure="moments")
MASK = Role("mask", _GRIDS, ("mask", "masks"), is_grid=True, measure="foreground", batch_dtype="int64")
POINTS = Role("points", "x, y pairs", move=_move_points, has_sides=True)

ROLES = {role.name: role for role in (IMAGE, MASK, POINTS)}
"""In the order in which a sample's fields are converted: the others follow the geometry of an image."""
NO_ROLE = Role("", "any values")
"""The properties of a field that has no role."""
