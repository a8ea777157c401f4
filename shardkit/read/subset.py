"""A view of chosen samples."""

import hashlib
import operator
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shardkit.errors import UsageError
from shardkit.read.dataset import Dataset
from shardkit.read.selection import Selection
from shardkit.storage.store import Int64s


class View(Dataset):
    """A dataset made of another's samples. `recipe` is all that tells it from other views of that one."""

    def __init__(self, parent: Dataset, *recipe: object) -> None:
        self._parent = parent
        self.fields, self.classes = parent.fields, parent.classes
        self._stored, self._sample_bytes = parent._stored, parent._sample_bytes
        self._identity = hashlib.sha256(repr((parent._identity, *recipe)).encode()).hexdigest()[:16]


class Subset(View):
    def __init__(self, parent: Dataset, positions: Int64s) -> None:
        super().__init__(parent, hashlib.sha256(positions.astype("<i8").data).hexdigest())
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    def _locate(self, positions: Int64s, draw: int) -> list[Selection]:
        return self._parent._locate(self._positions[positions], draw)


def select(
    dataset: Dataset, positions: ArrayLike | slice | None, rows: Iterable[int] | None, names: Iterable[str] | None
) -> Dataset:
    if sum(given is not None for given in (positions, rows, names)) != 1:
        raise UsageError("Give select() exactly one of: positions, rows=, names=.")
    if rows is not None:
        return Subset(dataset, _find(dataset, "row", dataset.rows.tolist(), [operator.index(row) for row in rows]))
    if names is not None:
        wanted = [names] if isinstance(names, str) else [str(name) for name in names]
        return Subset(dataset, _find(dataset, "name", dataset.names, wanted))
    if isinstance(positions, slice):
        return Subset(dataset, np.arange(*positions.indices(len(dataset))))
    chosen = np.ma.filled(positions, False) if np.ma.isMaskedArray(positions) else np.asarray(positions)
    if chosen.dtype == bool and chosen.shape == (len(dataset),):
        return Subset(dataset, np.flatnonzero(chosen))
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise UsageError(
            f"select() takes integer positions, or one true or false for each of the {len(dataset):,} samples. "
            "For names, use select(names=...)."
        )
    return Subset(dataset, dataset._checked(chosen.astype(np.int64)))


def _find(dataset: Dataset, what: str, held: list[Any], wanted: list[Any]) -> Int64s:
    """The positions of the wanted rows or names. A video's clips, like an image's patches, all match."""
    found: defaultdict[Any, list[int]] = defaultdict(list)
    asked = set(wanted)
    for position, key in enumerate(held):
        if key in asked:
            found[key].append(position)
    skipped = {entry[what] for stored in dataset._stored for entry in stored.manifest.skipped}
    lacking = [key for key in wanted if key not in found]
    if unknown := [key for key in lacking if key not in skipped]:
        example = f" Its {what}s look like {held[0]!r}." if held else ""
        raise UsageError(f"The dataset has no sample with the {what} {_some(unknown)}.{example}")
    if lacking:
        warnings.warn(f"Left out, because the conversion skipped them: {_some(lacking)}.", stacklevel=4)
    if len(dataset._stored) > 1:
        _refuse_ambiguous(dataset, what, found)
    return np.array([position for key in wanted for position in found.get(key, ())], np.int64)


def _refuse_ambiguous(dataset: Dataset, what: str, found: dict[Any, list[int]]) -> None:
    for key, positions in found.items():
        if len(positions) > 1 and len({some.stored.path for some in dataset._locate(np.array(positions), 0)}) > 1:
            raise UsageError(f"Several of the joined datasets have the {what} {key!r}. Call select() before concat().")


def _some(keys: list[Any]) -> str:
    return ", ".join(map(repr, keys[:5])) + (f" and {len(keys) - 5:,} more" if len(keys) > 5 else "")
