"""The views behind `clips()` and `patches()`, in which each sample of the parent gives some windows."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError, whole_number
from shardkit.formats.index.index import column_name
from shardkit.formats.schema import Field, role_of
from shardkit.read.locator import ClipLengths, Locator, Selection, Window, shifted_dtype
from shardkit.read.objects import warn_of_undeclared
from shardkit.read.permutation import Draw, below, derive_key, uniform
from shardkit.read.views.base import View
from shardkit.read.views.steps import is_whole_rows
from shardkit.storage.ranges import Int64s

_WHETHER_CENTRED, _WHICH_CENTRE = -1, -2  # Keys of random draws. The keys from 0 up are those of the axes.


class Windows(View):
    """Windows of one size on the fields in `cut`. Subclasses say how many each sample has, and where they lie."""

    def __init__(self, parent: Locator, kind: str, cut: list[Field], size: tuple[int, ...], *settings: object) -> None:
        super().__init__(parent, kind, size, *settings)
        self._size, self._lead, self.has_windows = size, cut[0], True
        self._cut = frozenset(field.name for field in cut)
        resized = {field.name: replace(field, shape=size + field.shape[len(size) :]) for field in cut}
        self.fields = {**parent.fields, **resized}
        self._sizes = parent.per_sample(lambda selection: self._checked_sizes(selection, cut))
        """Each parent sample's extent on the axes that are cut."""

    def _count(self, counts: Int64s, added: list[Field]) -> None:
        """Finish the view, given each sample's number of windows and the fields it adds."""
        if taken := [field.name for field in added if field.name in self.fields]:
            raise UsageError(f"This view adds a field {taken[0]!r}, which the dataset has. Rename it with --fields.")
        self.fields = {**self.fields, **{field.name: field for field in added}}
        self._starts = np.concatenate([[0], np.cumsum(counts)])
        self.sample_bytes = max(1, self._parent.sample_bytes * len(self._parent) // max(1, len(self)))

    @abstractmethod
    def _corners(
        self, selection: Selection, sizes: Int64s, numbers: Int64s, positions: Int64s, draw: Draw
    ) -> tuple[Int64s, dict[str, NDArray[Any]]]:
        """The corners of the windows that have these numbers within their samples, and the added fields."""

    def __len__(self) -> int:
        return int(self._starts[-1])

    def locate(self, positions: Int64s, draw: Draw) -> list[Selection]:
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        numbers, located = positions - self._starts[owners], []
        for selection in self._parent.locate(owners, draw):
            own = selection.numbers
            corners, added = self._corners(selection, self._sizes[owners[own]], numbers[own], positions[own], draw)
            window = Window(self._cut, corners, self._size)
            located.append(replace(selection, window=window, extras={**selection.extras, **added}))
        return located

    def _checked_sizes(self, selection: Selection, cut: list[Field]) -> Int64s:
        """The extent of each sample on the axes that are cut, which must be the same in all of the fields."""
        if not is_whole_rows(selection):
            raise UsageError("Clips, patches and windows cannot be cut again. Crop them in a transform.")
        stored, records = selection.stored, selection.records
        lead, *others = (stored.fields[field.name] for field in cut)
        sizes = stored.index.shapes(lead, records)[:, : len(self._size)]
        for other in others:
            differing = (stored.index.shapes(other, records)[:, : len(self._size)] != sizes).any(axis=1)
            if (differing := differing & stored.index.present(other, records)).any():
                raise UsageError(
                    f"{stored.path}: {lead.name!r} and {other.name!r} differ in size in the sample "
                    f"{stored.name_of(records[differing][0])!r}, so they cannot be cut together. Convert them apart."
                )
        return sizes


class Clips(Windows):
    """Runs of frames of each video: all of them at a stride, or a random one."""

    def __init__(self, parent: Locator, length: int, stride: int | None, random: bool, drop_last: bool) -> None:
        videos = [field for field in _grids(parent) if field.is_video]
        if not videos:
            raise UsageError("clips() needs a video field. Convert videos, or folders of frames with --frames.")
        times = [parent.fields[name] for video in videos if (name := f"{video.name}_times") in parent.fields]
        times = [field for field in times if field.shape]
        length = whole_number("The clip length", length)
        self._stride, self._random = None if stride is None else whole_number("stride", stride), bool(random)
        super().__init__(parent, "Clips", videos + times, (length,), self._stride, self._random, bool(drop_last))
        self._stride = self._stride or (1 if random else length)

        frames = self._sizes[:, 0]
        whole = np.maximum((frames - length) // self._stride + 1, 0)
        covered = np.where(whole > 0, (whole - 1) * self._stride + length, 0)
        has_tail = frames > np.maximum(covered, whole * self._stride)
        counts = whole if drop_last else np.where(has_tail, whole + 1, whole)
        self._lengths = [f"{video.name}_length" for video in videos]
        added = [Field(f"{self._lead.name}_{aspect}", "number", "int64", inline=True) for aspect in ("row", "start")]
        added += [ClipLengths(name, "number", "int64", inline=True) for name in self._lengths]
        self._count(np.minimum(counts, 1) if random else counts, added)

    def _corners(
        self, selection: Selection, sizes: Int64s, numbers: Int64s, positions: Int64s, draw: Draw
    ) -> tuple[Int64s, dict[str, NDArray[Any]]]:
        assert self._stride is not None
        frames, (length,), name = sizes[:, 0], self._size, self._lead.name
        if self._random:
            numbers = below(np.maximum(frames - length, 0) // self._stride + 1, positions, derive_key(draw.key))
        starts = numbers * self._stride
        return starts[:, None], {
            f"{name}_row": selection.stored.index.numbers("row", selection.records),
            f"{name}_start": starts,
            **{key: np.minimum(frames - starts, length) for key in self._lengths},
        }


class Patches(Windows):
    """Boxes of each image or volume: random ones, or a grid that covers it."""

    def __init__(
        self, parent: Locator, size: int | Sequence[int], per_sample: int, foreground: float, grid: bool
    ) -> None:
        cut = _grids(parent)
        if not cut or any(field.is_video for field in cut):
            raise UsageError(
                "patches() needs images or volumes. Convert arrays with --image FIELD; use clips() on video."
            )
        axes = cut[0].spatial_axes
        sides = [whole_number("A patch's size", side) for side in (size if np.ndim(size) else [size] * axes)]  # type: ignore[union-attr]
        for field in cut:
            if field.spatial_axes != len(sides):
                raise UsageError(
                    f"{field.name!r} has the axes {field.axes!r}, so a patch needs {field.spatial_axes} sizes."
                )
        if not (isinstance(foreground, Real) and 0 <= float(foreground) <= 1):
            raise UsageError(f"foreground is a share of the patches, from 0 to 1, not {foreground!r}.")
        self._mask: Field | None = next((field for field in cut if field.is_mask), None)
        if foreground and self._mask is None:
            raise UsageError("foreground= needs a mask. Convert with mask=PATH or --mask FIELD.")
        per_sample = whole_number("per_sample", per_sample)
        if grid and (foreground or per_sample != 1):
            raise UsageError("grid=True covers each sample, so it takes neither per_sample nor foreground.")
        self._foreground: float = float(foreground)
        self._grid: bool = bool(grid)
        super().__init__(parent, "Patches", cut, tuple(sides), per_sample, self._foreground, self._grid)
        counts = (-(-self._sizes // sides)).prod(axis=1) if grid else np.where(self._sizes.all(axis=1), per_sample, 0)
        shifted = [field for field in parent.fields.values() if field.is_coordinates]
        self.fields = {**self.fields, **{f.name: replace(f, dtype=shifted_dtype(f).name) for f in shifted}}
        planes = [field for field in parent.fields.values() if role_of(field).has_planes]
        self.fields = {**self.fields, **{field.name: replace(field, shape=(None, *sides)) for field in planes}}
        self._cut |= {field.name for field in planes}
        warn_of_undeclared(parent.fields.values(), "the patches")
        row = Field("patch_row", "number", "int64", inline=True)
        self._count(counts, [row, Field("patch_start", "array", "int64", (axes,), inline=True)])

    def _corners(
        self, selection: Selection, sizes: Int64s, numbers: Int64s, positions: Int64s, draw: Draw
    ) -> tuple[Int64s, dict[str, NDArray[Any]]]:
        size = np.array(self._size)
        last = np.maximum(sizes - size, 0)
        if self._grid:
            corners = _unravel(numbers, -(-sizes // size)) * size
        else:
            draws = [below(last[:, axis] + 1, positions, derive_key(draw.key, axis)) for axis in range(len(size))]
            corners = np.stack(draws, axis=1)
            if self._foreground:
                chosen, centres = self._centres(selection, positions, draw)
                corners[chosen] = _unravel(centres, sizes[chosen]) - size // 2
        corners = np.clip(corners, 0, last)
        rows = selection.stored.index.numbers("row", selection.records)
        return corners, {"patch_row": rows, "patch_start": corners.copy()}

    def _centres(self, selection: Selection, positions: Int64s, draw: Draw) -> tuple[NDArray[np.bool_], Int64s]:
        """Which patches are centred, and on which of the foreground elements that the index keeps."""
        assert self._mask is not None
        index, column = selection.stored.index, column_name(self._mask, "foreground")
        starts, counts = index.runs(column, selection.records)
        chosen = (counts > 0) & (uniform(positions, derive_key(draw.key, _WHETHER_CENTRED)) < self._foreground)
        picks = below(counts[chosen], positions[chosen], derive_key(draw.key, _WHICH_CENTRE))
        return chosen, index.numbers(column, starts[chosen] + picks)


def _grids(parent: Locator) -> list[Field]:
    """The images, then the masks."""
    return sorted((field for field in parent.fields.values() if field.is_grid), key=lambda field: field.is_mask)


def _unravel(flat: Int64s, shapes: Int64s) -> Int64s:
    """`np.unravel_index` with a shape for each value."""
    indices = np.empty_like(shapes)
    for axis in reversed(range(shapes.shape[1])):
        flat, indices[:, axis] = np.divmod(flat, shapes[:, axis])
    return indices
