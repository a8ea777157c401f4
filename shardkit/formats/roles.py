"""The table of roles. A role says what an array means, and so how it follows a resize, crop, flip or patch."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MovePairs = Callable[[NDArray[Any]], NDArray[Any]]
"""A change of geometry, as a function from (..., K, 2) of x and y to the same shape. It may change its argument."""
CLASS_WORD = re.compile("categor|label|class", re.I)
_THINNEST = 1e-3  # Of a pixel. Rounding can leave this much of a box that ends where a crop begins.


@dataclass(frozen=True)
class Role:
    """What a field means: a grid of pixels (`is_grid`), coordinates in the image (`move`), or a row for each box."""

    name: str
    """As the manifest stores it. See also `option`."""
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
    clip: Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]] | None = None
    """Confines coordinates to an image of some width and height. It is called after every `move`."""
    is_per_box: bool = False
    """Whether it has one row for each box, which is dropped with that box."""
    has_planes: bool = False
    """Whether each row is a mask of the image's size."""
    format_version: int = 1
    """The first version of the format that has it."""

    @property
    def option(self) -> str:
        """The name of the option that gives fields this role."""
        return "instance_masks" if self.has_planes else self.name

    @property
    def flag(self) -> str:
        return "--" + self.option.replace("_", "-")

    @property
    def is_spatial(self) -> bool:
        """Whether geometry changes its values."""
        return self.is_grid or self.has_planes or self.move is not None

    @property
    def is_of_objects(self) -> bool:
        """Whether its first axis counts the sample's objects, of which geometry may drop some."""
        return self.is_per_box or self is BOXES

    def moved(self, values: NDArray[Any], move_pairs: MovePairs, size: NDArray[Any]) -> NDArray[Any]:
        """Coordinates after a change of geometry. `size` is the new width and height, shaped to go with the pairs."""
        assert self.move is not None
        values = self.move(values, move_pairs)
        return self.clip(values, size) if self.clip else values

    def pairs(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """The (N, 2) x, y pairs that coordinates consist of."""
        return values.reshape(-1, self.width)[:, : self.width // 2 * 2].reshape(-1, 2).astype(np.float64)


def _move_points(points: NDArray[Any], move_pairs: MovePairs) -> NDArray[Any]:
    if not points.size:
        return points
    is_flat = points.ndim == 1 or points.shape[-1] != 2
    return move_pairs(points.reshape(*points.shape[:-1], -1, 2) if is_flat else points).reshape(points.shape)


def _move_boxes(boxes: NDArray[Any], move_pairs: MovePairs) -> NDArray[Any]:
    """Each box becomes the smallest upright one around its four moved corners."""
    if not boxes.size:
        return boxes
    rows = boxes.reshape(*boxes.shape[:-1], -1, 4)
    corners = move_pairs(rows[..., [[0, 1], [2, 1], [0, 3], [2, 3]]])
    return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1).reshape(boxes.shape)


def _clip_boxes(boxes: NDArray[Any], size: NDArray[Any]) -> NDArray[Any]:
    """A box with nothing left becomes four zeros, so that no later step can give it an area again."""
    corners = np.clip(boxes.reshape(*boxes.shape[:-1], 2, 2), 0, size)
    has_area = (corners[..., 1, :] - corners[..., 0, :] > _THINNEST).all(axis=-1, keepdims=True)
    return np.where(has_area, corners.reshape(boxes.shape), 0)


def _move_keypoints(points: NDArray[Any], move_pairs: MovePairs) -> NDArray[Any]:
    return np.concatenate([_move_points(points[..., :2], move_pairs), points[..., 2:]], axis=-1)


def _hide_keypoints(points: NDArray[Any], size: NDArray[Any]) -> NDArray[Any]:
    """A point that is outside the image, or has a visibility of 0, becomes 0, 0, 0: COCO's "not labelled"."""
    is_inside = ((points[..., :2] >= 0) & (points[..., :2] <= size)).all(axis=-1, keepdims=True)
    return np.where(is_inside & (points[..., 2:] != 0), points, 0)


_GRIDS = "arrays or image files"
IMAGE = Role("image", _GRIDS, is_grid=True, has_channels=True, measure="moments")
MASK = Role("mask", _GRIDS, ("mask", "masks"), is_grid=True, measure="foreground", batch_dtype="int64")
POINTS = Role("points", "x, y pairs", move=_move_points, has_sides=True)
BOXES = Role("boxes", "x1, y1, x2, y2 corners", move=_move_boxes, width=4, clip=_clip_boxes, format_version=2)
INSTANCES = Role("instances", "masks, one for each box", is_per_box=True, has_planes=True, format_version=2)
KEYPOINTS = Role(
    "keypoints",
    "x, y, visibility triples for each box",
    move=_move_keypoints,
    width=3,
    has_sides=True,
    clip=_hide_keypoints,
    is_per_box=True,
    format_version=2,
)
PER_BOX = Role("per_box", "lists or arrays with one row for each box", is_per_box=True, format_version=2)
BESIDE_BOXES = {"box_labels": PER_BOX, "instances": INSTANCES}
"""The field names that take a role without an option, where some field has the role of boxes."""

ROLES = {role.name: role for role in (IMAGE, MASK, POINTS, BOXES, INSTANCES, KEYPOINTS, PER_BOX)}
"""In the order in which a sample's fields are converted: the others follow the geometry of an image."""
NO_ROLE = Role("", "any values")
"""The properties of a field that has no role."""


def likely_classes(per_box: Iterable[str]) -> str | None:
    """Which of some per-box fields holds each box's class, to judge by their names."""
    return min(filter(CLASS_WORD.search, per_box), key=lambda name: name != "box_labels", default=None)
