"""What some built-in transforms do to many samples, folded into as few kernel calls as give the same result."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.schema import Field
from shardkit.kernels.draw import Draws, SomeDraws
from shardkit.kernels.pixels.affine import IDENTITY, affine
from shardkit.kernels.pixels.images import Images
from shardkit.kernels.pixels.warp import Maps, identity_maps
from shardkit.pixels.resize import warp_any
from shardkit.storage.ranges import Int64s
from shardkit.transforms.coordinates import ChosenSamples, Coordinates, xy
from shardkit.transforms.layers import Array, FieldShapes, Layer, find_layers

DEPTH, HEIGHT, WIDTH = range(3)
BYTES_AT_ONCE = 16 << 20
"""Of pixels. A task is cut by what it stores and delivers, and its samples may be far larger on the way."""


class Stage(NamedTuple):
    """One pass over the pixels."""

    run: Callable[[Layer, Images, slice, Images], None]
    """Makes a layer's target images from its source images, which are those of some rows of the plan."""
    sizes: Int64s | None = None
    """Each sample's depth, height and width after it. None if it leaves pixels, and so masks, where they are."""


@dataclass
class _Warp:
    """A crop, a resize, then padding, and crops, flips and turns anywhere after the resize."""

    maps: Maps
    sizes: Int64s
    interpolation: str = "nearest"
    padding: str = "constant"
    fill: Any = 0
    mask_fill: int = 0
    resizes_depth: bool = False
    can_resize: bool = True
    can_pad: bool = True

    def run(self, layer: Layer, source: Images, rows: slice, target: Images) -> None:
        maps = self.maps[rows]
        if layer.has_frames:
            maps = maps.copy()
            maps[:, DEPTH] = identity_maps(source.sizes)[:, DEPTH]
        interpolation, fill = "nearest" if layer.is_mask else self.interpolation, layer.fill(self.fill, self.mask_fill)
        warp_any(source, maps, target, interpolation, self.padding, fill, self.resizes_depth)


class TransformPlan:
    """Each transform in turn draws its parameters for all samples, and says here what it does. No pixel is needed."""

    def __init__(self, forms: Mapping[str, FieldShapes], fields: Mapping[str, Field], draws: Draws, owner: str) -> None:
        self.draws = draws
        self.owner = owner
        """The name of the transform whose turn it is, for messages."""
        self.layers, self._coordinate_roles = find_layers(forms, fields)
        first = next(iter(self.layers.values()))
        self.is_volume = first.is_volume
        self.sizes = first.spatial_sizes
        """Each sample's depth, height and width so far. Only a volume's depth is other than 1."""
        self.coordinates = Coordinates(forms, fields)
        """The points and boxes. Each step that moves pixels adds its map to them."""
        self.chosen = np.ones(len(self.sizes), bool)
        """The samples that the transform applies to. The methods below leave the others alone, and so must a stage."""
        self._stages: list[Stage | _Warp] = []
        self._has_geometry = False

    # What transforms call.

    @contextmanager
    def only(self, chosen: NDArray[np.bool_]) -> Iterator[None]:
        """Have the transforms in the block draw for, and change, only some of the samples."""
        before = self.draws, self.chosen
        self.chosen = self.chosen & chosen
        self.draws = SomeDraws(self.draws, self.chosen)
        yield
        self.draws, self.chosen = before

    def begin_geometry(self) -> None:
        """Check that the fields can move together."""
        if self._has_geometry:
            return
        self._has_geometry = True
        first, *others = self.layers.values()
        for layer in others:
            differing = (layer.spatial_sizes != self.sizes).any(axis=1) | (layer.is_volume != self.is_volume)
            if differing.any():
                at = int(differing.argmax())
                raise UsageError(
                    f"{self.owner} cannot move {first.name!r} of size {first.size_at(at)} together with {layer.name!r} "
                    f"of size {layer.size_at(at)}. Give them one size when converting, or leave one out with fields=."
                )
        self.coordinates.begin(self._coordinate_roles, self.sizes, self.owner)

    def target(self, size: int | tuple[int, ...]) -> Int64s:
        """Sizes from an argument: one number is a square or cube, and two leave a volume's depth alone."""
        axes = 3 if self.is_volume else 2
        lengths = (size,) * axes if isinstance(size, int) else size
        if len(lengths) > axes:
            raise UsageError(f"{self.owner} got the size {size}, but the sample is no volume. Give (height, width).")
        sizes = self.sizes.copy()
        sizes[self.chosen, -len(lengths) :] = lengths
        return sizes

    def crop(self, starts: Int64s, sizes: Int64s, padding: str = "constant", fill: Any = 0, mask_fill: int = 0) -> None:
        """Cut a window from each sample, padded where it reaches outside."""
        starts, sizes = starts * self.chosen[:, None], np.where(self.chosen[:, None], sizes, self.sizes)
        pads = bool(((starts < 0) | (starts + sizes > self.sizes)).any())
        if not pads and (sizes == self.sizes).all():
            return
        warp = self._warp(lambda last: last.can_pad or not pads)
        if pads:
            warp.padding, warp.can_resize = padding, False
        if pads and padding == "constant":
            for layer in self.layers.values():
                layer.check_fill(layer.fill(fill, mask_fill))
            warp.fill, warp.mask_fill = np.reshape(fill, -1), mask_fill
        warp.maps["start"] += warp.maps["step"] * starts
        warp.can_pad = False
        warp.sizes = self.sizes = sizes
        self.coordinates.add(lambda pairs, rows: pairs - xy(starts, rows), self.sizes)

    def resize(self, sizes: Int64s, interpolation: str) -> None:
        """Scale each sample. As in torchvision, the filter sees nothing that an earlier crop has cut off."""
        before, sizes = self.sizes, np.where(self.chosen[:, None], sizes, self.sizes)
        if (sizes == before).all():
            return
        warp = self._warp(lambda last: last.can_resize)
        maps = warp.maps
        maps["window_start"], maps["window"], maps["extent"], maps["scaled"] = maps["start"], before, before, sizes
        maps["start"] = 0
        warp.resizes_depth = bool((sizes[:, DEPTH] != before[:, DEPTH]).any())
        warp.interpolation, warp.can_resize, warp.can_pad = interpolation, False, True
        warp.sizes = self.sizes = sizes
        self.coordinates.add(lambda pairs, rows: pairs * (xy(sizes, rows) / xy(before, rows)), self.sizes)

    def flip(self, chosen: NDArray[np.bool_]) -> None:
        """Mirror the axes that `chosen`, which is (N, 3), marks for each sample."""
        if not (chosen := chosen & self.chosen[:, None]).any():
            return
        warp, sizes = self._warp(), self.sizes
        warp.maps["start"] += warp.maps["step"] * (sizes - 1) * chosen
        warp.maps["step"] *= np.where(chosen, -1, 1)
        warp.can_resize = False
        self.coordinates.add(lambda pairs, rows: np.where(xy(chosen, rows), xy(sizes, rows) - pairs, pairs), self.sizes)

    def transpose(self, first: int, second: int, chosen: NDArray[np.bool_]) -> None:
        """Exchange two axes of the chosen samples."""
        if not (chosen := chosen & self.chosen).any():
            return
        order = [DEPTH, HEIGHT, WIDTH]
        order[first], order[second] = second, first
        warp = self._warp()
        warp.maps[chosen], warp.can_resize = warp.maps[chosen][:, order], False
        warp.sizes = self.sizes = np.where(chosen[:, None], self.sizes[:, order], self.sizes)
        self.coordinates.add(
            lambda pairs, rows: np.where(chosen[rows, None, None, None], pairs[..., ::-1], pairs), self.sizes
        )

    def affine(self, matrices: Array, interpolation: str, fill: Any, mask_fill: int) -> None:
        """Move what is at x, y to `matrix @ (x, y, 1)`, in every frame or slice. Sizes stay as they are."""
        fill = 0 if fill is None else fill
        for layer in self.layers.values():
            layer.check_fill(layer.fill(fill, mask_fill))
        moves = self.chosen & (matrices != IDENTITY).any(axis=(1, 2))
        if not moves.any():
            return
        (a, b, x), (c, d, y) = np.where(moves, matrices.transpose(1, 2, 0), IDENTITY[..., None])
        inverses = np.array([[d, -b, b * y - d * x], [-c, a, c * x - a * y]]) / (a * d - b * c)
        inverses, fill = inverses.transpose(2, 0, 1), np.reshape(fill, -1)

        def run(layer: Layer, source: Images, rows: slice, target: Images) -> None:
            how = "nearest" if layer.is_mask else interpolation
            affine(source, inverses[rows], target, how, layer.fill(fill, mask_fill))

        def move(pairs: Array, rows: ChosenSamples) -> Array:
            own = matrices[rows, None, None]
            moved = own[..., 0] * pairs[..., :1] + own[..., 1] * pairs[..., 1:] + own[..., 2]
            return np.where(moves[rows, None, None, None], moved, pairs)

        self.add(Stage(run, self.sizes))
        self.coordinates.add(move, self.sizes)

    def add(self, stage: Stage | _Warp) -> None:
        self._stages.append(stage)

    def _warp(self, can_take: Callable[[_Warp], bool] = lambda last: True) -> _Warp:
        """The last stage if it can take one more step, or else a new one."""
        last = self._stages[-1] if self._stages else None
        if not (isinstance(last, _Warp) and can_take(last)):
            self.add(last := _Warp(identity_maps(self.sizes), self.sizes))
        return last

    # Carrying it out, for any of the samples.

    def stages_of(self, layer: Layer) -> list[Stage | _Warp]:
        return [stage for stage in self._stages if stage.sizes is not None or not layer.is_mask]

    def final_sizes(self, layer: Layer) -> Int64s:
        return layer.with_frames(self.sizes, slice(None)) if self._has_geometry else layer.sizes

    def samples_at_once(self, first: int, stop: int) -> int:
        """How many of these samples are small enough, at every stage, to be carried out together."""
        return max(1, BYTES_AT_ONCE // int(self._largest_bytes[first:stop].max(initial=1)))

    @cached_property
    def _largest_bytes(self) -> Int64s:
        total = np.zeros(len(self.sizes), np.int64)
        for layer in self.layers.values():
            sizes = [layer.with_frames(stage.sizes, slice(None)) for stage in self._stages if stage.sizes is not None]
            total += np.prod([layer.sizes, *sizes], axis=2).max(axis=0) * (layer.channels * layer.dtype.itemsize)
        return total

    def run(self, layer: Layer, source: Images, rows: slice, target: Images) -> None:
        """Make the `target` images, of the final sizes, from one layer of some samples."""
        stages, given = self.stages_of(layer) or [_Warp(identity_maps(layer.spatial_sizes), self.sizes)], source
        for number, stage in enumerate(stages):
            if all(later.sizes is None for later in stages[number + 1 :]):
                result = target
            elif stage.sizes is None and source is not given:
                result = source
            else:
                sizes = source.sizes if stage.sizes is None else layer.with_frames(stage.sizes[rows], rows)
                result = Images.empty(sizes, layer.channels, layer.dtype)
            stage.run(layer, source, rows, result)
            source = result
