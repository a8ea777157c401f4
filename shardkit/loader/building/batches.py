"""Building batches straight from the shards, as tasks that any thread may run."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.codecs import codec_of
from shardkit.formats.schema import Field
from shardkit.loader.delivery import INDEX, Built, Conversion, Delivery, Rows, has_lengths, is_padded
from shardkit.loader.order import FILLER, Step
from shardkit.loader.prefetch import ReadTask
from shardkit.read.fetch import Fetcher
from shardkit.read.objects import drop_empty_rows, drop_unasked
from shardkit.read.read_plan import ReadPlan
from shardkit.read.sample import Sample
from shardkit.storage.buffers import BufferPool
from shardkit.storage.ranges import Int64s

_TASK_BYTES = 4 << 20  # Large enough to hide Python's cost per task, small enough to stay in the processor's cache.
_COPYING_TASK_BYTES = 48 << 20  # A plain copy from memory is so quick that Python's cost would still show.
_OR_LIST = 'To get lists of different sizes, pass ragged="list" to a Loader.'


class BatchArray:
    """One array field of one batch. Its memory is borrowed only when the first row arrives."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], pool: BufferPool, conversion: Conversion | None
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._holder = conversion.holder if conversion else dtype
        self.size = math.prod(shape) * self._holder.itemsize
        self.staged_per_row = math.prod(shape[1:]) * dtype.itemsize if conversion else 0
        self._pool, self._conversion = pool, conversion
        self._array: NDArray[Any] | None = None
        self._lock = threading.Lock()

    @property
    def array(self) -> NDArray[Any]:
        with self._lock:
            if self._array is None:
                shape = self._conversion.shape(self.shape) if self._conversion else self.shape
                self._array = self._pool.lend(self.size).view(self._holder).reshape(shape)
            return self._array

    def fill(self, fetcher: Fetcher, first: int, stop: int, read: Callable[[NDArray[Any]], None]) -> None:
        """Let `read` write some rows: straight into the batch, unless they are to be converted."""
        if self._conversion is None:
            read(self.array[first:stop])
            return
        staged = fetcher.scratch("decoded", (stop - first) * self.staged_per_row)
        rows = staged.view(self.dtype).reshape(stop - first, *self.shape[1:])
        read(rows)
        fetcher.clock.enter("convert")
        self._conversion.apply(rows, self.array[first:stop])

    def put(self, row: int, value: NDArray[Any] | None) -> None:
        """Write one row, with zeros where the value is absent or ends early."""
        if value is None or value.shape != self.shape[1:]:
            padded = np.zeros(self.shape[1:], self.dtype)
            if value is not None:
                padded[: len(value)] = value
            value = padded
        if self._conversion is None:
            self.array[row] = value
        else:
            self._conversion.apply(value[None], self.array[row : row + 1])


def can_batch(field: Field) -> bool:
    """Whether all stored samples of a field can share a batch, because they differ only where they are padded."""
    return None not in (field.shape[1:] if is_padded(field) else field.shape)


def batch_shape(field: Field, shapes: Int64s, numbers: Int64s, name_at: Callable[[int], str]) -> tuple[int, ...]:
    """The shape to which samples of these shapes, with these numbers in the batch, are padded."""
    if not len(shapes):
        return tuple(size or 0 for size in field.shape)
    fixed = shapes[:, 1:] if is_padded(field) else shapes
    if (differing := (fixed != fixed[0]).any(axis=1)).any():
        other = int(np.argmax(differing))
        raise mixed_shapes(field, *((name_at(numbers[at]), tuple(shapes[at].tolist())) for at in (0, other)))
    return tuple(shapes.max(axis=0).tolist())


def mixed_shapes(field: Field, *samples: tuple[str, tuple[int, ...]]) -> UsageError:
    advice = "Give them one shape in a transform, leave the field out with fields=, or use batch_size=1."
    if field.is_grid:
        advice = (
            "Pass a transform that gives one size, such as shardkit.transforms.Resize((224, 224)) or "
            "RandomResizedCrop(224); convert with --resize and --crop, or --pad; or use batch_size=1."
        )
    described = " and ".join(f"{shape} in {name!r}" for name, shape in samples)
    return UsageError(f"The field {field.name!r} has different sizes in one batch: {described}. {advice} {_OR_LIST}")


def runs_of(costs: Int64s, size: int) -> Iterator[tuple[int, int]]:
    """The bounds of runs of rows that cost about `size` each."""
    bounds = [0, len(costs)]
    if costs.sum() > size:
        bounds[1:1] = (np.flatnonzero(np.diff((np.cumsum(costs) - costs) // size)) + 1).tolist()
    return pairwise(bounds)


class BatchJob(ABC):
    """The tasks that fill the batches of some steps, and what finishes those batches."""

    size: int
    """The bytes held from the first task until the batch is handed over."""
    tasks: list[ReadTask]

    def __init__(self, steps: Sequence[Step], plan: ReadPlan, fetcher: Fetcher, delivery: Delivery) -> None:
        self._steps, self._plan, self._fetcher, self._delivery = steps, plan, fetcher, delivery
        self._stored_bytes = plan.stored_bytes()
        self._converted: dict[str, Conversion] = {}
        """The values that are converted as they are filled."""

    def finish(self) -> list[Built]:
        self._fetcher.clock.enter("convert")
        built, stop = [], 0
        for step in self._steps:
            first, stop = stop, stop + len(step.positions)
            batch = self._assemble(slice(first, stop))
            drop_unasked(batch, self._plan.fields)
            batch[INDEX] = step.positions.copy()
            if step.fillers:
                batch[INDEX][-step.fillers :] = FILLER
            finished = self._delivery.finish(batch, self._converted)
            built.append(Built(step, int(self._stored_bytes[first:stop].sum()), finished))
        return built

    @abstractmethod
    def _assemble(self, rows: slice) -> Sample:
        """One step's batch."""

    def _output(
        self, name: str, field: Field, dtype: np.dtype[Any], row_shape: Sequence[int], rows: int = 0
    ) -> BatchArray:
        shape = (rows or self._plan.count, *row_shape)
        if conversion := self._delivery.conversion(field, dtype, shape):
            self._converted[name] = conversion
        return BatchArray(shape, dtype, self._delivery.pool, conversion)

    def _add_companion(self, batch: Sample, name: str, values: Any) -> None:
        """Put a field's lengths or presence beside it. A user's field of that name must hold the same values."""
        if name in batch and not np.array_equal(batch[name], values):
            raise UsageError(
                f"The Loader adds {name!r} to this batch, but a field has that name and other values. "
                "Leave it out with fields=, or rename it with --fields."
            )
        batch[name] = values
        self._converted.pop(name, None)

    def _split(self, run: Callable[[int, int], None], costs: Int64s, working: Int64s) -> Iterator[ReadTask]:
        """Tasks over runs of rows of about equal `costs`. `working` is each row's need for temporary memory."""
        size = _TASK_BYTES if working.any() or self._fetcher.waits() else _COPYING_TASK_BYTES
        for first, stop in runs_of(costs, size):
            yield ReadTask(partial(run, first, stop), int(working[first:stop].sum()))


class PlainJob(BatchJob):
    """Builds batches without a transform. The index gives every shape, so samples go straight into their rows."""

    def __init__(self, steps: Sequence[Step], plan: ReadPlan, fetcher: Fetcher, delivery: Delivery) -> None:
        super().__init__(steps, plan, fetcher, delivery)
        self._outputs: dict[str, BatchArray] = {}
        self._lists: dict[str, list[Any]] = {}
        self._lengths: dict[str, Int64s] = {}
        self._ragged: list[str] = []
        self._apart: dict[str, list[BatchArray]] = {}
        """The ragged fields that have an array for each sample. The others are padded, and cut into rows at the end."""
        for name in plan.reads:
            self._add_output(name, plan.fields[name])
        outputs = [*self._outputs.values(), *(row for rows in self._apart.values() for row in rows)]
        self.size = sum(output.size for output in outputs) + (plan.listed_bytes() if self._lists else 0)
        working = plan.staged_bytes() + sum(output.staged_per_row for output in self._outputs.values())
        for rows in self._apart.values():
            working += [row.staged_per_row for row in rows]
        # Decoding leaves the caches cold, so that Python's cost for each task is several times as high.
        decodes = any(not codec_of(plan.fields[name]).is_verbatim for name in [*self._outputs, *self._apart])
        delivered = self.size // plan.count // (4 if decodes else 2)
        self.tasks = list(self._split(self._read, np.maximum(self._stored_bytes, delivered), working))

    def _add_output(self, name: str, field: Field) -> None:
        if field.kind != "array":
            self._lists[name] = [None] * self._plan.count
            return
        shapes, dtype = self._plan.shapes(name), field.numpy_dtype
        if self._delivery.lists(name, shapes[self._plan.present[name]] if field.optional else shapes):
            self._ragged.append(name)
            if not (field.is_fixed or (can_batch(field) and not field.is_grid)):
                self._apart[name] = [self._output(name, field, dtype, shape, 1) for shape in shapes.tolist()]
                return
        elif has_lengths(field) and self._delivery.listed is None:
            self._lengths[f"{name}_length"] = shapes[:, 0].copy()
        self._outputs[name] = self._output(name, field, dtype, self._row_shape(field))

    def _row_shape(self, field: Field) -> tuple[int, ...]:
        if field.is_fixed:
            return cast(tuple[int, ...], field.shape)
        plan = self._plan
        numbers = np.flatnonzero(plan.present[field.name]) if field.optional else np.arange(plan.count)
        return batch_shape(field, plan.shapes(field.name)[numbers], numbers, plan.name)

    def _read(self, first: int, stop: int) -> None:
        for low, high, read in self._plan.readers(self._fetcher, first, stop):
            for name, output in self._outputs.items():
                output.fill(self._fetcher, low, high, partial(read, name, low))
            for name, outputs in self._apart.items():
                for row, output in enumerate(outputs[low:high], low):
                    if output.size:
                        output.fill(self._fetcher, 0, 1, partial(read, name, row))
        for name, values in self._lists.items():
            values[first:stop] = list(self._plan.values(self._fetcher, name, first, stop))

    def _rows(self, name: str, rows: slice) -> Rows:
        if name in self._apart:
            arrays = [output.array for output in self._apart[name][rows]]
        elif self._plan.fields[name].is_fixed:
            arrays = list(self._outputs[name].array[rows, None])
        else:
            padded = zip(self._outputs[name].array[rows], self._plan.shapes(name)[rows, 0].tolist(), strict=True)
            arrays = [row[None, :length] for row, length in padded]
        if (present := self._plan.present.get(name)) is None:
            return Rows(arrays)
        return Rows(array if is_present else None for array, is_present in zip(arrays, present[rows], strict=True))

    def _assemble(self, rows: slice) -> Sample:
        plan = self._plan
        values = {name: column[rows].copy() for name, column in plan.inline.items()}
        values |= {name: listed[rows] for name, listed in self._lists.items()}
        values |= {name: output.array[rows] for name, output in self._outputs.items()}
        values |= {name: self._rows(name, rows) for name in self._ragged}
        batch = Sample({name: values[name] for name in plan.fields}, plan.fields)
        for name, present in plan.present.items():
            if not isinstance(batch[name], list):
                self._add_companion(batch, f"{name}_present", present[rows].copy())
        for name, lengths in self._lengths.items():
            self._add_companion(batch, name, lengths[rows])
        drop_empty_rows(batch, plan.fields)
        return batch
