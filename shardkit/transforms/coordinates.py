"""Moving the points and boxes of many samples, as a plan moves their pixels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.formats.roles import BOXES, Role
from shardkit.formats.schema import Field
from shardkit.read.objects import drop_empty, warn_of_undeclared
from shardkit.storage.ranges import Int64s
from shardkit.transforms.layers import Array, FieldShapes, roles_in

ChosenSamples = slice | Int64s
"""Some of a plan's samples."""
Move = Callable[[Array, ChosenSamples], Array]
"""Moves the (samples, N, K, 2) x, y pairs of some samples."""


class Coordinates:
    """The steps that a plan's geometry takes, and the fields that follow them. Iterating gives their names."""

    def __init__(self, forms: Mapping[str, FieldShapes], fields: Mapping[str, Field]) -> None:
        self._forms, self._fields = forms, fields
        self._roles: dict[str, Role] = {}
        self._steps: list[tuple[Move, Int64s | None]] = []
        """Each with the sizes after it, or None if it only exchanges left and right items."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._roles)

    def __contains__(self, name: str) -> bool:
        return name in self._roles

    def begin(self, roles: Mapping[str, Role], sizes: Int64s, owner: str) -> None:
        """Check the fields that have these roles, and have them follow the steps that are added."""
        warn_of_undeclared(self._fields.values(), "the transforms")
        for name, role in roles.items():
            shapes = self._forms[name].shapes
            widths = shapes[:, -1] if shapes.size else np.ones(len(shapes), int)
            for shape in shapes[widths != role.width if role.clip else widths % role.width > 0]:
                form = f"(K, {role.width})" + ("" if role.clip else " or flat")
                raise UsageError(f"{owner} needs {name!r} as {role.holds}, {form}, but got {tuple(shape.tolist())}.")
        self._roles = dict(roles)
        if any(role.clip for role in roles.values()):  # A step that changes nothing is left out, but must clip too.
            self.add(lambda pairs, rows: pairs, sizes)

    def has_any(self) -> bool:
        return any(self._forms[name].shapes.all(axis=1).any() for name in self._roles)

    def add(self, move: Move, sizes: Int64s) -> None:
        """Add an affine map, after which the samples have these depths, heights and widths."""
        self._steps.append((move, sizes))

    def swap_sides(self, swap: Move) -> None:
        """Exchange left and right items, in the fields whose role has them."""
        self._steps.append((swap, None))

    def move(self, name: str, values: Array, rows: ChosenSamples) -> Array:
        """The stacked coordinates of some samples after the steps. Integers become float32, and empty boxes zeros."""
        role, moved = self._roles[name], values.astype(np.float64)[:, None]
        assert role.move is not None
        for move, sizes in self._steps if values.size else ():
            if sizes is not None:
                size = sizes[rows, :0:-1].reshape(-1, *[1] * (moved.ndim - 1 - role.is_per_box), 2)
                moved = role.moved(moved, _on_rows(move, rows), size)
            elif role.has_sides:  # A keypoint takes its visibility along.
                moved = _on_rows(move, rows)(moved) if role.is_per_box else role.move(moved, _on_rows(move, rows))
        return moved[:, 0].astype(moved_dtype(values.dtype))

    def move_each(self, name: str, values: Sequence[Array], first: int) -> list[Array]:
        """`move` for the samples from `first` on, whose shapes may differ."""
        moved: dict[int, Array] = {}
        for boxes in values if self._roles[name] is BOXES else ():
            if not (is_sound := (boxes[..., 2:] >= boxes[..., :2]).all(axis=-1)).all():
                raise UsageError(
                    f"A transform got the box {boxes[~is_sound][0].tolist()} in {name!r}, which is inverted or not "
                    "finite. Give boxes as x1, y1, x2, y2 in pixels."
                )
        for shape in {value.shape for value in values}:
            alike = [at for at, value in enumerate(values) if value.shape == shape]
            stacked = self.move(name, np.stack([values[at] for at in alike]), np.add(alike, first))
            moved.update(zip(alike, stacked, strict=True))
        return [moved[at] for at in range(len(values))]

    def settled(self, sample: dict[str, Any]) -> dict[str, Any]:
        """A moved sample, from which the boxes that were left empty have been dropped with their rows."""
        if any(role.is_of_objects for role in self._roles.values()):
            drop_empty(sample, roles_in(sample))
        return sample


def moved_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "f" else np.dtype(np.float32)


def xy(values: Array, rows: ChosenSamples) -> Array:
    """The width's and the height's entries of some rows of (N, 3) values, shaped to go with their pairs."""
    return values[rows, None, None, :0:-1]


def _on_rows(move: Move, rows: ChosenSamples) -> Callable[[Array], Array]:
    return lambda pairs: move(pairs.reshape(len(pairs), -1, *pairs.shape[-2:]), rows).reshape(pairs.shape)
