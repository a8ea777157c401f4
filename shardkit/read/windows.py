"""What clips and patches share: a view in which each sample of the parent gives some windows."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.schema import Field
from shardkit.read.dataset import Dataset
from shardkit.read.selection import Selection, Window
from shardkit.read.subset import View
from shardkit.storage.store import Int64s


class Windows(View):
    """Subclasses say how many windows each sample has, and where each lies."""

    def __init__(self, parent: Dataset, cut: list[Field], size: tuple[int, ...], *recipe: object) -> None:
        super().__init__(parent, type(self).__name__, size, *recipe)
        self._size, self._lead = size, cut[0]
        self._cut = frozenset(field.name for field in cut)
        resized = {field.name: replace(field, shape=size + field.shape[len(size) :]) for field in cut}
        self.fields = {**parent.fields, **resized}
        self._sizes = parent._per_sample(lambda selection: self._checked_sizes(selection, cut))
        """Each parent sample's extent on the axes that are cut."""

    def _count(self, counts: Int64s, added: list[Field]) -> None:
        """Finish the view, given each sample's number of windows and the fields it adds."""
        if taken := [field.name for field in added if field.name in self.fields]:
            raise UsageError(f"This view adds a field {taken[0]!r}, which the dataset has. Rename it with --fields.")
        self.fields = {**self.fields, **{field.name: field for field in added}}
        self._starts = np.concatenate([[0], np.cumsum(counts)])
        self._sample_bytes = max(1, self._parent._sample_bytes * len(self._parent) // max(1, len(self)))

    @abstractmethod
    def _place(
        self, selection: Selection, sizes: Int64s, numbers: Int64s, positions: Int64s, draw: int
    ) -> tuple[Int64s, dict[str, NDArray[Any]]]:
        """The corners of the windows that have these numbers within their samples, and the added fields."""

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _locate(self, positions: Int64s, draw: int) -> list[Selection]:
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        numbers, located = positions - self._starts[owners], []
        for selection in self._parent._locate(owners, draw):
            own = selection.places
            corners, extras = self._place(selection, self._sizes[owners[own]], numbers[own], positions[own], draw)
            located.append(replace(selection, window=Window(self._cut, corners, self._size), extras=extras))
        return located

    def _checked_sizes(self, selection: Selection, cut: list[Field]) -> Int64s:
        if selection.window is not None:
            raise UsageError("Clips and patches cannot be cut again. Crop them in a transform.")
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
