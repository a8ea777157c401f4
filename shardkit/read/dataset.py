"""`Dataset`: what a user can ask of any dataset or view."""

import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardkit.errors import UsageError
from shardkit.formats.index.index import NAME, column_name
from shardkit.formats.schema import Field, Normalization
from shardkit.pixels.normalize import combine
from shardkit.read.fetch import Fetcher
from shardkit.read.locator import Locator, Selection
from shardkit.read.objects import drop_unasked
from shardkit.read.permutation import Draw
from shardkit.read.read_plan import ReadPlan
from shardkit.read.sample import Sample
from shardkit.read.views.base import Subset, chosen_positions, find_positions
from shardkit.read.views.steps import ConsecutiveRows, is_whole_rows
from shardkit.read.views.windows import Clips, Patches
from shardkit.storage.ranges import Int64s, ReadHints

_MOST_CLASSES = 1 << 24


def image_field(fields: Mapping[str, Field], name: str | None, any_of_several: bool = False) -> Field:
    """The image field called `name`, or else the only one, or the one called "image"."""
    images = {key: field for key, field in fields.items() if field.is_image}
    if not images:
        raise UsageError("The dataset has no image field. To treat an array as one, convert it with --image FIELD.")
    if name is None and (len(images) == 1 or any_of_several or "image" in images):
        return images.get("image") or next(iter(images.values()))
    if name is None or name not in images:
        raise UsageError(f"Name one of the dataset's image fields: {', '.join(images)}.")
    return images[name]


def scaling_of(field: Field) -> Normalization:
    """The field's constants, or the scaling that its type implies: unsigned integers go to 0..1."""
    if field.normalization is not None:
        return field.normalization
    return Normalization(high=float(np.iinfo(field.numpy_dtype).max) if field.numpy_dtype.kind == "u" else 1.0)


def channel_stats(field: Field, selections: Iterable[Selection]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The mean and standard deviation of each channel over some samples, from the moments that the index keeps."""
    channels = field.shape[-1]
    if channels is None:
        raise UsageError(f"The images of {field.name!r} differ in channels. Convert them with --color rgb or gray.")
    totals = []
    for selection in selections:
        if not is_whole_rows(selection):
            raise UsageError(
                "Statistics are kept per whole sample. Call stats() before clips(), patches() or windows()."
            )
        index = selection.stored.index
        moments, counts = index.ragged(column_name(field, "moments"), selection.records)
        if (counts != channels * index.present(field, selection.records)).any():
            raise UsageError(f"{selection.stored.path}: the index has no statistics. `shardkit convert` records them.")
        if len(moments):
            moments = moments.reshape(-1, channels, 3)
            count, (mean, std) = moments[..., 0].sum(axis=0), combine(moments)
            totals.append(np.where(count[:, None] > 0, np.stack([count, mean, std**2 * count], axis=1), 0))
    if not totals:
        raise UsageError("There are no images to take statistics of.")
    mean, std = combine(np.stack(totals))
    scaling = scaling_of(field)
    return (mean - scaling.low) / (scaling.high - scaling.low), std / (scaling.high - scaling.low)


class Dataset:
    """Samples by position, in source order. Picklable, safe in threads, and holds no shard open."""

    fields: Mapping[str, Field]
    classes: list[str] | None

    def __init__(self, locator: Locator) -> None:
        self.locator, self.fields, self.classes = locator, locator.fields, locator.classes

    def __len__(self) -> int:
        return len(self.locator)

    def __getitem__(self, position: int) -> Sample:
        """One sample as a dict of NumPy values, decoded but otherwise as stored. An absent field is None."""
        if isinstance(position, slice | list | str):
            raise TypeError("A dataset takes one position. Use select() for several samples, or column() for a field.")
        return self.__getitems__([operator.index(position)])[0]

    def __getitems__(self, positions: Sequence[int]) -> list[Sample]:
        """Several samples at the cost of one look-up; torch's DataLoader calls this."""
        return list(self._samples(self.locator.checked_positions(np.asarray(positions, np.int64)), self.fields))

    def __iter__(self) -> Iterator[Sample]:
        for positions in self.locator.runs(1024):
            yield from self._samples(positions, self.fields)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {field.describe()}" for name, field in self.fields.items())
        return f"<shardkit dataset of {len(self):,} samples; {fields}>"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("names", "rows")}

    @cached_property
    def names(self) -> list[str]:
        """Each sample's name in the source."""
        return self.locator.per_sample(lambda some: _objects(some.stored.index.values(NAME, some.records))).tolist()

    @cached_property
    def rows(self) -> Int64s:
        """Each sample's source row."""
        rows = self.locator.per_sample(lambda some: some.stored.index.numbers("row", some.records))
        rows.flags.writeable = False
        return rows

    def column(self, name: str) -> NDArray[Any]:
        """One field of every sample, or "original_size". Numbers and short text come from the index alone.

        Absent floats are NaN, absent integers are masked, and anything else absent is None.
        """
        if name == "original_size" and name not in self.fields:
            column = column_name(image_field(self.fields, None, any_of_several=True), name)
            return self.locator.per_sample(lambda some: some.stored.index.numbers(column, some.records))
        fields = self.locator.chosen_fields([name])
        field = fields[name]
        if not field.inline:
            values = [sample[name] for positions in self.locator.runs() for sample in self._samples(positions, fields)]
            is_regular = field.kind == "array" and field.is_fixed and not field.optional and values
            return np.stack(values) if is_regular else _objects(values)
        blocks = []
        presence: list[NDArray[np.bool_]] = []
        for positions in self.locator.runs():
            plan = self._plan(positions, fields)
            blocks.append(_objects(held) if isinstance(held := plan.inline[name], list) else held)
            presence += plan.present.values()
        joined = np.concatenate(blocks)
        if field.optional and joined.dtype.kind in "biu":
            return np.ma.MaskedArray(joined, np.broadcast_to(~np.concatenate(presence), joined.T.shape).T.copy())
        return joined

    def class_weights(self) -> NDArray[np.float32]:
        """`samples / (classes * count)` by class id, for a weighted loss. A class with no samples gets 0."""
        labels = class_ids(self)
        if labels.size and labels.min() < 0:
            raise UsageError("Class weights need labels from 0 up. Leave out the negative ones with select().")
        if labels.size and labels.max() >= max(len(self.classes or ()), len(labels), _MOST_CLASSES):
            raise UsageError(
                f"The label {labels.max():,} is too large for a class id, and there would be a weight for each number "
                "below it. Number the classes from 0, or leave such samples out with select()."
            )
        counts = np.bincount(labels, minlength=len(self.classes or ()))
        return np.where(counts > 0, len(labels) / (len(counts) * np.maximum(counts, 1)), 0).astype(np.float32)

    def stats(self, field: str | None = None) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each channel's mean and standard deviation before normalisation, in the units that `normalize=` takes."""
        selections = (some for positions in self.locator.runs() for some in self.locator.locate(positions, Draw()))
        return channel_stats(image_field(self.fields, field), selections)

    def select(
        self,
        positions: ArrayLike | slice | None = None,
        *,
        rows: Iterable[int] | None = None,
        names: Iterable[str] | None = None,
    ) -> "Dataset":
        """A view of some samples, in the order given. Those skipped at conversion warn, and unknown ones raise."""
        if sum(given is not None for given in (positions, rows, names)) != 1:
            raise UsageError("Give select() exactly one of: positions, rows=, names=.")
        if rows is not None:
            chosen = find_positions(self.locator, "row", self.rows.tolist(), [operator.index(row) for row in rows])
        elif names is not None:
            wanted = [names] if isinstance(names, str) else [str(name) for name in names]
            chosen = find_positions(self.locator, "name", self.names, wanted)
        else:
            chosen = chosen_positions(self.locator, positions)
        if self.locator.is_drawn:
            warnings.warn(
                "A selection from a mix keeps to samples of its first epoch. To draw from all, select() before mix().",
                stacklevel=2,
            )
        return Dataset(Subset(self.locator, chosen))

    def clips(
        self, length: int, stride: int | None = None, *, random: bool = False, drop_last: bool = False
    ) -> "Dataset":
        """A view of every window of `length` frames or, with `random`, of one per video that differs each epoch."""
        return Dataset(Clips(self._settled("clips"), length, stride, random, drop_last))

    def patches(
        self, size: int | Sequence[int], *, per_sample: int = 1, foreground: float = 0.0, grid: bool = False
    ) -> "Dataset":
        """A view of random patches, a `foreground` share of them centred on the mask, or of a covering `grid`."""
        return Dataset(Patches(self._settled("patches"), size, per_sample, foreground, grid))

    def windows(self, length: int, stride: int = 1) -> "Dataset":
        """A view of `length` consecutive rows of one source file, stacked on a new first axis, every `stride` rows."""
        return Dataset(ConsecutiveRows(self._settled("windows"), length, stride))

    def _settled(self, view: str) -> Locator:
        """The locator, for a view that looks at each sample once and for all."""
        if self.locator.is_drawn:
            raise UsageError(f"A mix holds other samples in each epoch. Call {view}() on its datasets, before mix().")
        return self.locator

    def _plan(self, positions: Int64s, fields: Mapping[str, Field]) -> ReadPlan:
        return ReadPlan(self.locator.locate(positions, Draw()), fields)

    def _samples(self, positions: Int64s, fields: Mapping[str, Field]) -> Iterator[Sample]:
        plan, fetcher = self._plan(positions, fields), Fetcher(ReadHints())
        for number in range(plan.count):
            (sample,) = plan.samples(fetcher, number, number + 1)
            drop_unasked(sample, plan.fields)
            yield sample


def class_ids(dataset: Dataset) -> Int64s:
    """Every sample's label. Raises UsageError unless all have one, and it is a whole number."""
    label = dataset.fields.get("label")
    if label is None or label.kind != "number" or label.numpy_dtype.kind not in "biu":
        raise UsageError("The dataset has no class ids in a field `label`. Convert it with --label FIELD.")
    labels = dataset.column("label")
    if np.ma.is_masked(labels):
        raise UsageError("Some samples have no label. Leave them out with select().")
    return np.asarray(labels, np.int64)


def _objects(values: Sequence[Any] | NDArray[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object, len(values))
