"""Building one batch from samples that pass through the user's transform."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import LoaderError, ShardkitError, UsageError
from shardkit.formats.schema import Field
from shardkit.kernels.draw import Draws, seeded_draws
from shardkit.loader.building.batches import BatchArray, BatchJob, batch_shape, mixed_shapes
from shardkit.loader.building.clips import ShortClips
from shardkit.loader.delivery import Delivery, Rows, is_padded
from shardkit.loader.order import Step
from shardkit.loader.prefetch import UNKNOWN_SIZE
from shardkit.read.fetch import Fetcher
from shardkit.read.locator import ClipLengths
from shardkit.read.objects import roles_of, warn_if_out_of_step
from shardkit.read.permutation import derive_key
from shardkit.read.read_plan import ReadPlan
from shardkit.read.sample import Sample
from shardkit.transforms.base import Run, segments, telling
from shardkit.transforms.strong.erasing import PENDING, Pending
from shardkit.transforms.views import STAND_INS, Views, detached, view_result

Transform = Callable[[Sample, np.random.Generator], Mapping[str, Any]]


class Transformer:
    """The user's transform, its seed, and how large its results have been, for the memory budget."""

    def __init__(self, transform: Transform, seed: int, pending: Pending) -> None:
        self.transform, self.seed = transform, seed
        self.pending = pending
        """Gives the normalisation that follows the transform."""
        self.growth: float | None = None
        """The most bytes that a batch has held for each decoded byte, once one is finished."""

    def draws(self, steps: Sequence[Step]) -> Draws:
        """The `rng` of each sample in these steps of one epoch."""
        slots = np.concatenate([np.arange(step.slots.start, step.slots.stop) for step in steps])
        return seeded_draws(derive_key(self.seed, steps[0].epoch, 2), slots)


class TransformedJob(BatchJob):
    """Builds one batch through a transform.

    Shapes are known only after the transform. Pictures go into the batch as they come, and the rest is stacked last.
    """

    def __init__(
        self, step: Step, plan: ReadPlan, fetcher: Fetcher, delivery: Delivery, transformer: Transformer
    ) -> None:
        super().__init__([step], plan, fetcher, delivery)
        self._transformer, self._draws = transformer, transformer.draws([step])
        self._samples: list[dict[str, Any]] = [{}] * plan.count
        self._fields = dict(plan.fields)
        self._pictures: dict[str, tuple[BatchArray, int]] = {}
        self._stand_ins: dict[str, list[str]] = {}
        self._lock = threading.Lock()
        self._clips = [name for name in plan.fields if isinstance(plan.fields.get(f"{name}_length"), ClipLengths)]
        decoded = self._stored_bytes + 1
        for name, field in plan.fields.items():
            if field.kind == "array" and not field.inline:
                decoded = np.maximum(decoded, plan.shapes(name).prod(axis=1) * field.numpy_dtype.itemsize)
        self._decoded_size = int(decoded.sum())
        self.tasks = list(self._split(self._transform, decoded, 2 * decoded))

    @property
    def size(self) -> int:  # type: ignore[override]
        growth = self._transformer.growth
        return UNKNOWN_SIZE if growth is None else int(growth * self._decoded_size)

    def _transform(self, first: int, stop: int) -> None:
        stored = self._plan.samples(self._fetcher, first, stop)
        roles = roles_of(self._plan.fields)
        with telling(PENDING, self._transformer.pending), telling(STAND_INS, self._stand_ins):
            samples = self._through(self._transformer.transform, stored, self._draws.part(first, stop), first)
            for number, result in enumerate(samples, first):
                self._fetcher.clock.enter("convert")
                fields = getattr(result, "fields", None) or self._plan.fields
                warn_if_out_of_step(result, roles)
                self._samples[number] = {
                    name: self._accept(name, value, fields, number) for name, value in result.items()
                }

    def _through(self, transform: Transform, samples: Iterable[Any], draws: Draws, first: int) -> Iterable[Any]:
        for segment in segments(transform):
            if isinstance(segment, Run):
                samples = self._apply(segment, samples, draws, first)
            elif type(segment) is Views:
                samples = self._view(segment, samples, draws, first)
            else:
                samples = self._call_each(segment, samples, draws, first)
        return samples

    def _view(self, views: Views, samples: Iterable[Any], draws: Draws, first: int) -> Iterator[Any]:
        given, made = list(map(detached, samples)), []
        for view in views.views.values():
            copies = list(map(detached, given))
            made.append(list(map(view_result, given, copies, self._through(view, copies, draws, first))))
        return map(views.joined, given, zip(*made, strict=True))

    def _apply(self, run: Run, samples: Iterable[Any], draws: Draws, first: int) -> Iterator[Any]:
        clock = self._fetcher.clock

        def arriving() -> Iterator[Any]:
            for sample in samples:
                clock.enter("transform")
                yield sample

        try:
            for result in run.apply(arriving(), draws):
                yield result
                clock.enter("transform")
        except (ValueError, TypeError) as error:
            if isinstance(error, ShardkitError):
                raise
            where = f"{_Named(self._plan, first)} or one after it"
            raise LoaderError(f"A built-in transform raised {error!r} on {where}.") from error

    def _call_each(self, function: Transform, samples: Iterable[Any], draws: Draws, first: int) -> Iterator[Any]:
        for at, sample in enumerate(samples):
            sample_name = _Named(self._plan, first + at)
            self._fetcher.clock.enter("transform", sample_name)
            short = ShortClips(sample, self._clips) if self._clips else None
            try:
                with draws.generator(at) as rng:
                    result = function(sample, rng)
            except ShardkitError:
                raise
            except Exception as error:
                raise LoaderError(f"transform(sample, rng) raised {error!r} on {sample_name}.") from error
            if not isinstance(result, Mapping):
                raise UsageError(
                    f"A transform must return the sample as a dict, not a {type(result).__name__}, as it did for "
                    f"{sample_name}. To leave samples out, use select(), or a transform at conversion."
                )
            yield short.realigned(result) if short else result

    def _accept(self, name: str, value: Any, fields: Mapping[str, Field], number: int) -> Any:
        """The value to stack later, or the BatchArray that already holds it."""
        field = fields.get(name)
        if field is not None and name not in self._fields:
            self._fields[name] = field
        if value is None or field is None or not field.is_grid:
            return value
        self._fields[name] = field
        pixels = _channels_last(field, value)
        if is_padded(field):
            return pixels
        if self._delivery.listed is not None:
            return pixels.copy()  # Whether it is stacked depends on the others. A function may fill it again.
        with self._lock:
            if name not in self._pictures:
                self._pictures[name] = self._output(name, field, pixels.dtype, pixels.shape), number
        output, first = self._pictures[name]
        if pixels.shape != output.shape[1:]:
            raise mixed_shapes(
                field, (self._plan.name(first), output.shape[1:]), (self._plan.name(number), pixels.shape)
            )
        if pixels.dtype != output.dtype:
            raise UsageError(f"The transform gave {name!r} as {output.dtype} and as {pixels.dtype}. Return one type.")
        output.put(number, pixels)
        return output

    def _assemble(self, rows: slice) -> Sample:
        batch, companions, held = Sample(fields=self._fields), {}, 0
        for name in dict.fromkeys(name for sample in self._samples for name in sample):
            values = self._column(name)
            field = self._fields.get(name) or Field(name, "array")
            present = np.array([value is not None for value in values])
            if _is_listed(field, values):
                batch[name] = values
                held += sum(len(value) for value in values if isinstance(value, str | bytes))
                continue
            if listed := self._rows(name, field, values):
                batch[name] = listed
                held += 2 * sum(row.nbytes for row in listed if row is not None)  # The samples wait beside it.
                continue
            if name in self._pictures:
                output = self._pictures[name][0]
                for number in np.flatnonzero(~present).tolist():
                    output.put(number, None)
            else:
                output, lengths = self._stack(name, field, values, np.flatnonzero(present))
                held += output.size  # The samples wait beside their batch.
                if lengths is not None:
                    companions[f"{name}_length"] = lengths
            if field.optional or not present.all():
                companions[f"{name}_present"] = present
                self._fields[name] = replace(field, optional=True)
            batch[name], held = output.array, held + output.size
        for name, values in companions.items():
            self._add_companion(batch, name, values)
        self._transformer.growth = max(self._transformer.growth or 0, held / self._decoded_size)
        return batch

    def _column(self, name: str) -> list[Any]:
        """Each sample's value. Where a view has left a field alone, that is the shared one."""
        if name not in self._stand_ins:
            return [sample.get(name) for sample in self._samples]
        others = self._stand_ins[name]
        found = [[sample[key] for key in (name, *others) if key in sample] for sample in self._samples]
        if not all(found) and not any(key in sample for sample in self._samples for key in others):
            raise UsageError(
                f"A view changes {others[-1]!r} in only some samples, and the others have neither it nor {name!r}. "
                f"Keep {others[-1]!r} in the sample, or have the view always assign it a new value."
            )
        return [values[0] if values else None for values in found]

    def _rows(self, name: str, field: Field, values: list[Any]) -> Rows | None:
        """The values as a list of arrays, if that is how the loop gets them."""
        if self._delivery.listed is None:
            return None
        arrays = {number: np.asarray(value) for number, value in enumerate(values) if value is not None}
        axes = {array.ndim for array in arrays.values()}
        if len(axes) > 1 or axes == {0} or not self._delivery.lists(name, np.array([a.shape for a in arrays.values()])):
            return None
        rows, dtype = Rows([None] * len(values)), np.result_type(*{array.dtype for array in arrays.values()} or [bool])
        for number, array in arrays.items():
            output = self._output(name, field, dtype, array.shape, 1)
            output.put(0, array.astype(dtype, copy=False))
            rows[number] = output.array
        return rows

    def _stack(self, name: str, field: Field, values: list[Any], numbers: NDArray[Any]) -> tuple[BatchArray, Any]:
        """One array from values that may differ in their first axis, and their lengths if they can."""
        arrays = [None if value is None else np.asarray(value) for value in values]
        given = [array for array in arrays if array is not None]
        if len({array.ndim for array in given}) > 1:
            raise UsageError(f"The transform gave {field.name!r} with different numbers of axes. Return one form.")
        dtype = np.result_type(*{array.dtype for array in given}) if given else field.numpy_dtype
        shape = batch_shape(field, np.array([array.shape for array in given], np.int64), numbers, self._plan.name)
        # A field whose stored lengths vary gets its lengths in every batch, even in one where they are all equal.
        varies = field.shape[:1] == (None,) or any(array.shape != shape for array in given)
        output = self._output(name, field, dtype, shape)
        nothing = np.full((), np.nan, dtype) if not shape and dtype.kind in "fc" else None
        for number, array in enumerate(arrays):
            output.put(number, nothing if array is None else array.astype(dtype, copy=False))
        if not (shape and varies and is_padded(field)) or self._delivery.listed is not None:
            return output, None
        return output, np.array([0 if array is None else len(array) for array in arrays])


class _Named:
    """A sample's name, looked up only if it is shown."""

    def __init__(self, plan: ReadPlan, number: int) -> None:
        self._plan, self._number = plan, number

    def __str__(self) -> str:
        return f"the sample {self._plan.name(self._number)!r}"


def _is_listed(field: Field, values: list[Any]) -> bool:
    """Whether a batch holds these values as a list: all but numbers and arrays of numbers."""
    value = next((value for value in values if value is not None), None)
    if value is None:
        return field.dtype is None
    if isinstance(value, BatchArray):
        return False
    if field.kind == "json" and not hasattr(value, "dtype"):
        return True
    if isinstance(value, str | bytes | Mapping) or (isinstance(value, list | tuple) and field.dtype is None):
        return True
    return np.asarray(value).dtype.kind not in "biufc"


def _channels_last(field: Field, value: Any) -> NDArray[Any]:
    """A transformed image or mask in its stored layout. Tensors are taken to be channels-first, as torch has them."""
    assert field.axes is not None
    pixels = np.asarray(value)
    if field.is_mask:
        return pixels
    channel_axis = 1 if field.is_video else 0
    if pixels.ndim == len(field.axes) - 1 == 2:
        return pixels[..., None]
    if pixels.ndim == len(field.axes) and hasattr(value, "permute"):
        return np.moveaxis(pixels, channel_axis, -1)
    channels = field.shape[-1] or 3
    if pixels.ndim != len(field.axes) or (
        pixels.shape[channel_axis] == channels and pixels.shape[-1] > max(channels, 8)
    ):
        raise UsageError(
            f"The transform gave {field.name!r} with the shape {pixels.shape}, but its axes are {field.axes!r}. "
            "Return a channels-last array or a channels-first tensor, or use a new key for another layout."
        )
    return pixels
