"""Flips and quarter turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.transforms.arguments import check_probability, plain
from shardkit.transforms.scene import Array, Scene

# Counted from the end of a size. In an array with channels, an axis is one further from the end.
_AXES = {"d": -3, "h": -2, "w": -1}


@dataclass(frozen=True)
class RandomFlip:
    """Mirror each of `axes` with probability `p`. `pairs` lists the points that swap places, such as the two eyes."""

    p: float = 0.5
    axes: str = "w"
    pairs: Sequence[tuple[int, int]] = ()

    def __post_init__(self) -> None:
        check_probability(self.p)
        _check_axes(self.axes, (1, 2, 3), "Give one or more of")
        pairs = map(plain, self.pairs)
        paired = [number for pair in pairs if isinstance(pair, Sequence) and len(pair) == 2 for number in pair]
        if len(set(paired)) != 2 * len(self.pairs) or not all(isinstance(n, Integral) and int(n) >= 0 for n in paired):
            raise UsageError(f"pairs cannot be {self.pairs!r}. Give positions as in [(0, 1), (3, 4)], each only once.")

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        scene = Scene(sample, self)
        flipped = [axis for axis in _axes_in(scene, self.axes) if rng.random() < self.p]
        if not flipped:
            return scene.moved(lambda layer: layer.pixels, lambda points: points)

        def move_points(points: Array) -> Array:
            for axis in set(flipped) - {_AXES["d"]}:
                points[..., -1 - axis] = scene.size[axis] - points[..., -1 - axis]
            # Two mirrorings make a half turn, after which left is still left.
            return self._swapped(points) if len(flipped) % 2 else points

        array_axes = tuple(axis - 1 for axis in flipped)
        return scene.moved(lambda layer: _contiguous(np.flip(layer.pixels, array_axes)), move_points)

    def _swapped(self, points: Array) -> Array:
        order = list(range(points.shape[-2]))
        for left, right in self.pairs:
            if max(left, right) >= len(order):
                raise UsageError(f"pairs has {(left, right)}, but there are {len(order)} points, counted from 0.")
            order[left], order[right] = right, left
        return points[..., order, :]


@dataclass(frozen=True)
class RandomRot90:
    """Turn 0 to 3 times, all equally likely, in the plane of two `axes`."""

    axes: str = "hw"

    def __post_init__(self) -> None:
        _check_axes(self.axes, (2,), "Give two of")

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        scene = Scene(sample, self)
        first, second = sorted(_axes_in(scene, self.axes))
        turns = int(rng.integers(4))

        def move_points(points: Array) -> Array:
            if first == _AXES["d"]:
                raise UsageError("RandomRot90 cannot turn x, y points out of their plane. Use axes='hw'.")
            height, width = scene.size[-2:]
            for _ in range(turns):
                points = np.stack([points[..., 1], width - points[..., 0]], axis=-1)
                height, width = width, height
            return points

        return scene.moved(
            lambda layer: _contiguous(np.rot90(layer.pixels, turns, (first - 1, second - 1))), move_points
        )


def _check_axes(axes: str, counts: tuple[int, ...], advice: str) -> None:
    if not isinstance(axes, str) or len(axes) not in counts or len(set(axes) & _AXES.keys()) != len(axes):
        raise UsageError(f"axes cannot be {axes!r}. {advice} the letters d (depth), h (height) and w (width): 'hw'.")


def _axes_in(scene: Scene, axes: str) -> list[int]:
    if "d" in axes and len(scene.size) < 3:
        raise UsageError(f"{scene.owner} got axes={axes!r}, but the sample is no volume. Leave out 'd'.")
    return [_AXES[letter] for letter in axes]


def _contiguous(view: Array) -> Array:
    channels = view.shape[-1]
    if channels > 4 or view.strides[-2] == channels * view.itemsize:
        return np.ascontiguousarray(view)
    # NumPy would copy a pixel at a time. A channel at a time is several times faster.
    copy = np.empty(view.shape, view.dtype)
    for channel in range(channels):
        copy[..., channel] = view[..., channel]
    return copy
