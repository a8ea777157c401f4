"""Boxes cut from images or volumes and their masks."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError, whole_number
from shardkit.formats.index import column_name
from shardkit.formats.schema import Field
from shardkit.read.dataset import Dataset
from shardkit.read.permutation import below, derive_key, uniform
from shardkit.read.selection import Selection, shifted_dtype
from shardkit.read.windows import Windows
from shardkit.storage.store import Int64s

_WHETHER_CENTRED, _WHICH_CENTRE = -1, -2  # Streams of draws; each axis has its own from 0 up.


class Patches(Windows):
    def __init__(
        self, parent: Dataset, size: int | Sequence[int], per_sample: int, foreground: float, grid: bool
    ) -> None:
        cut = [field for role in ("image", "mask") for field in parent.fields.values() if field.role == role]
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
        self._mask: Field | None = next((field for field in cut if field.role == "mask"), None)
        if foreground and self._mask is None:
            raise UsageError("foreground= needs a mask. Convert with mask=PATH or --mask FIELD.")
        per_sample = whole_number("per_sample", per_sample)
        if grid and (foreground or per_sample != 1):
            raise UsageError("grid=True covers each sample, so it takes neither per_sample nor foreground.")
        self._foreground: float = float(foreground)
        self._grid: bool = bool(grid)
        super().__init__(parent, cut, tuple(sides), per_sample, self._foreground, self._grid)
        counts = (-(-self._sizes // sides)).prod(axis=1) if grid else np.where(self._sizes.all(axis=1), per_sample, 0)
        points = [field for field in parent.fields.values() if field.role == "points"]
        self.fields = {**self.fields, **{f.name: replace(f, dtype=shifted_dtype(f).name) for f in points}}
        row = Field("patch_row", "number", "int64", inline=True)
        self._count(counts, [row, Field("patch_start", "array", "int64", (axes,), inline=True)])

    def _place(
        self, selection: Selection, sizes: Int64s, numbers: Int64s, positions: Int64s, draw: int
    ) -> tuple[Int64s, dict[str, NDArray[Any]]]:
        size = np.array(self._size)
        last = np.maximum(sizes - size, 0)
        if self._grid:
            corners = _unravel(numbers, -(-sizes // size)) * size
        else:
            draws = [below(last[:, axis] + 1, positions, derive_key(draw, axis)) for axis in range(len(size))]
            corners = np.stack(draws, axis=1)
            if self._foreground:
                chosen, centres = self._centres(selection, positions, draw)
                corners[chosen] = _unravel(centres, sizes[chosen]) - size // 2
        corners = np.clip(corners, 0, last)
        rows = selection.stored.index.numbers("row", selection.records)
        return corners, {"patch_row": rows, "patch_start": corners.copy()}

    def _centres(self, selection: Selection, positions: Int64s, draw: int) -> tuple[NDArray[np.bool_], Int64s]:
        """Which patches are centred, and on which of the foreground elements that the index keeps."""
        assert self._mask is not None
        index, column = selection.stored.index, column_name(self._mask, "foreground")
        starts, counts = index.runs(column, selection.records)
        chosen = (counts > 0) & (uniform(positions, derive_key(draw, _WHETHER_CENTRED)) < self._foreground)
        picks = below(counts[chosen], positions[chosen], derive_key(draw, _WHICH_CENTRE))
        return chosen, index.numbers(column, starts[chosen] + picks)


def _unravel(flat: Int64s, shapes: Int64s) -> Int64s:
    """`np.unravel_index` with a shape for each value."""
    places = np.empty_like(shapes)
    for axis in reversed(range(shapes.shape[1])):
        flat, places[:, axis] = np.divmod(flat, shapes[:, axis])
    return places
