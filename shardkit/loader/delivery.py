"""What each field becomes in a batch: its type, its normalisation and its padding. Frameworks only apply this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardkit.errors import UsageError, check_choice
from shardkit.formats.schema import Field, Normalization, role_of
from shardkit.kernels.pixels.finish import Finish, holder_of
from shardkit.loader.order import Step
from shardkit.pixels.normalize import IMAGENET, normalize
from shardkit.read.dataset import scaling_of
from shardkit.read.locator import ClipLengths
from shardkit.read.sample import Sample
from shardkit.storage.buffers import BufferPool
from shardkit.storage.ranges import Int64s

INDEX = "__index__"
Batch = dict[str, Any]
Normalize = tuple[ArrayLike, ArrayLike] | Literal["imagenet", False] | None
Ragged = Literal["pad", "list"]


class Rows(list[NDArray[Any] | None]):
    """A field that the loop gets as a list of arrays. Until then each is a batch of one sample, or None if absent."""


def is_padded(field: Field) -> bool:
    """Whether samples that differ in their first axis are padded to one length. Pictures of two heights are not."""
    return field.axes not in ("hwc", "hw")


def has_lengths(field: Field) -> bool:
    """Whether a batch has `FIELD_length` beside this field, because its stored samples differ in length."""
    return field.shape[:1] == (None,) and is_padded(field)


def padding_of(field: Field, fields: Mapping[str, Field], batch: Mapping[str, Any]) -> tuple[Any, Any]:
    """The batch's lengths of a field, and which samples have it; None for either that says nothing about padding."""
    key = f"{field.name}_length"
    is_added = key not in fields or isinstance(fields[key], ClipLengths) or has_lengths(field)
    lengths = batch.get(key) if is_added and is_padded(field) else None
    return lengths, batch.get(f"{field.name}_present") if field.optional else None


def finished_value(batch: Sample, name: str, finish: Callable[[NDArray[Any], Any, Any], Any]) -> Any:
    """What `finish(array, lengths, present)` makes of a batch's array, or of each of its `Rows`. Other lists stay."""
    value = batch[name]
    if not isinstance(value, list):
        return finish(value, *padding_of(field_of(batch, name), batch.fields, batch))
    if not isinstance(value, Rows):
        return value
    is_clip = isinstance(batch.fields.get(key := f"{name}_length"), ClipLengths) and key in batch
    lengths = batch[key][:, None] if is_clip else [None] * len(value)
    return [None if row is None else finish(row, own, None)[0] for row, own in zip(value, lengths, strict=True)]


def field_of(batch: Sample, name: str) -> Field:
    """A value's field. What the Loader or a transform has added is a plain array."""
    return batch.fields.get(name) or _plain_field(name)


_plain_field = lru_cache(256)(partial(Field, kind="array"))


def channel_axis(field: Field) -> int | None:
    """Where torch has the channels of a batch of this field: (B, C, H, W), (B, T, C, H, W) or (B, C, D, H, W)."""
    if not field.is_image:
        return None
    return 2 if field.is_video else 1


def offset_and_scale(constants: Normalization) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """A normalisation as `(value - offset) * scale` for each channel."""
    span = constants.high - constants.low
    return constants.low + span * np.array(constants.mean), 1 / (span * np.array(constants.std))


@dataclass(frozen=True)
class Conversion:
    """The type that a field's values are given, and the normalisation on the way."""

    dtype: str
    """The name that NumPy, torch and TensorFlow share for the type."""
    normalization: Normalization | None = None
    channel_axis: int | None = None
    """Where a batch's channels go, if they do not stay last."""

    @property
    def holder(self) -> np.dtype[Any]:
        """The type of the array that holds the result."""
        return holder_of(self.dtype)

    def shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        axis = self.channel_axis
        return stored if axis is None else (*stored[:axis], stored[-1], *stored[axis:-1])

    def apply(self, source: NDArray[Any], target: NDArray[Any]) -> None:
        """Convert some samples into the same number of samples of a contiguous batch."""
        if self.holder.kind == "i":
            target[...] = source
        else:
            _finish_of(self.dtype, self.normalization)(source, target, self.channel_axis)

    def normalized(self, values: NDArray[Any]) -> NDArray[Any]:
        """The values after any normalisation, and before the cast."""
        if (how := self.normalization) is None or not values.size:
            return values
        wide = np.promote_types(self.dtype, np.float32)
        return normalize(values, how.low, how.high, how.clip, how.mean, how.std, wide)


Converter = Callable[[Field, np.dtype[Any], tuple[int, ...]], Conversion | None]


@lru_cache(maxsize=64)
def _finish_of(dtype: str, constants: Normalization | None) -> Finish:
    if constants is None:
        return Finish(dtype)
    offsets, scales = (tuple(values.tolist()) for values in offset_and_scale(constants))
    return Finish(dtype, offsets, scales, *((constants.low, constants.high) if constants.clip else ()))


class Conversions:
    """Decides what each field becomes from a Loader's `normalize=`, `ragged=`, and `dtype=` as a name or "stored"."""

    def __init__(
        self, fields: Mapping[str, Field], normalize: Normalize, dtype: str | None = None, ragged: Ragged = "pad"
    ) -> None:
        check_choice("ragged", ragged, ("pad", "list"))
        self.listed = {name for name, field in fields.items() if not field.is_fixed} if ragged == "list" else None
        self._dtype, self._applies_deferred = dtype, normalize is not False
        images = [field for field in fields.values() if field.is_image]
        self._given = None if normalize is None or normalize is False else _checked_constants(normalize, images, dtype)
        arrays = [field for field in fields.values() if field.kind == "array" and not field.role]
        inputs = [] if images else [field for field in arrays if field.name != "label"]
        floats = [field for field in inputs if field.numpy_dtype.kind == "f"]
        self._cast = {field.name for field in floats or inputs}
        """The arrays that take `dtype=` where there are no images."""

    def of(self, field: Field, dtype: np.dtype[Any], shape: Sequence[int | None]) -> Conversion | None:
        """The conversion of a batch of this type and shape, or None if it is handed over as it is."""
        if self._dtype == "stored":
            return None
        if field.is_image:
            constants = self.pending(field, dtype, shape[-1])
            if constants is None and not field.is_normalized and self._dtype is None:
                return None
            return Conversion(self._dtype or "float32", constants)
        widened = "int64" if field.name == "label" and len(shape) == 1 else role_of(field).batch_dtype
        if widened and dtype.kind in "biu" and dtype != widened:
            return Conversion(widened)
        if field.name in self._cast and self._dtype is not None and dtype.kind != "c":
            return Conversion(self._dtype)
        return None

    def channels_first_of(self, field: Field, dtype: np.dtype[Any], shape: Sequence[int | None]) -> Conversion | None:
        """As `of`, with an image's channels where torch has them."""
        how = self.of(field, dtype, shape)
        return None if how is None else Conversion(how.dtype, how.normalization, channel_axis(field))

    def pending(self, field: Field, dtype: np.dtype[Any], channels: int | None) -> Normalization | None:
        """The normalisation that is still to be applied to an image field."""
        if self._dtype == "stored":
            return None
        if self._given is not None:
            constants = replace(scaling_of(field), mean=self._given[0], std=self._given[1])
        elif field.normalization is not None and field.normalization.deferred and self._applies_deferred:
            constants = field.normalization
        else:
            return None
        if dtype != field.numpy_dtype and not dtype.kind == field.numpy_dtype.kind == "f":
            raise UsageError(
                f"The transform turned {field.name!r} from {field.dtype} into {dtype}, so the Loader cannot know its "
                f"scale in order to normalise it. Return {field.dtype}, or normalise it there and pass normalize=False."
            )
        if channels is not None and not {len(constants.mean), len(constants.std)} <= {1, channels}:
            raise UsageError(
                f"{field.name!r} has {channels} channels, but its normalisation has {len(constants.mean)} means and "
                f"{len(constants.std)} deviations. Pass normalize=(mean, std) with one value for each channel."
            )
        return constants


def _checked_constants(
    normalize: Any, images: Sequence[Field], dtype: str | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The means and deviations that `normalize=` gives, if they can be right for these images."""
    if isinstance(normalize, str) and normalize == "imagenet":
        normalize = IMAGENET
    try:
        mean, std = (tuple(np.asarray(values, np.float64).reshape(-1).tolist()) for values in normalize)
        if not (np.isfinite(mean + std).all() and mean and min(std) > 0):
            raise ValueError
    except (TypeError, ValueError):
        raise UsageError(
            f'normalize must be (mean, std), finite and with std above 0, or "imagenet", not {normalize!r}.'
        ) from None
    if dtype == "stored":
        raise UsageError('dtype="stored" hands pixels over untouched, so it cannot go with normalize=. Drop one.')
    if not images:
        raise UsageError("normalize= needs an image field. To treat an array as one, convert it with --image FIELD.")
    for field in images:
        if field.is_normalized:
            raise UsageError(
                f"The pixels of {field.name!r} were normalised at conversion, and normalize= would do so twice. "
                "Convert without --normalize, or with --dtype uint8 or --encode jpeg, which store the pixels."
            )
        if field.numpy_dtype.kind == "u" and max(mean) > 1:
            raise UsageError(
                f"normalize= has the mean {max(mean):g}, but {field.dtype} pixels are first scaled to 0..1. "
                "Give mean and std on that scale, as ds.stats() does."
            )
    return mean, std


class Built(NamedTuple):
    """A finished batch, and the step that it answers."""

    step: Step
    bytes_read: int
    batch: Any


class BatchSource(Protocol):
    """Threads that build the batches of one pass."""

    def start(self) -> None: ...

    def take(self) -> Built: ...

    def stage_seconds(self) -> dict[str, float]: ...

    def close(self) -> None: ...


class Delivery:
    """What becomes of batches between the shards and the training loop. This base leaves them as they are stored."""

    def __init__(
        self, pool: BufferPool | None = None, listed: set[str] | None = None, converter: Converter | None = None
    ) -> None:
        self.pool, self.listed = pool or BufferPool(), listed
        """The arrays that are `Rows` in every batch, or None if those of different shapes are padded instead."""
        self.converter = converter
        """Decides each `conversion`. It can be sent to a worker process, which imports no framework."""

    def lists(self, name: str, shapes: Int64s) -> bool:
        """Whether a batch holds arrays of these shapes as `Rows`."""
        return self.listed is not None and (name in self.listed or bool((shapes != shapes[:1]).any()))

    def prepare_thread(self) -> None:
        """Called in each reading thread as it starts."""

    def conversion(self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Conversion | None:
        """How a batch of this type and shape is converted as it is filled, while it is in the processor's cache."""
        return self.converter(field, dtype, shape) if self.converter else None

    def finish(self, batch: Sample, converted: Mapping[str, Conversion]) -> Batch:
        """The batch in its final form, given which values were converted as they were filled. Runs in any thread."""
        return batch

    def relay(self, source: BatchSource, count: int) -> BatchSource:
        """Where the loop takes a pass's `count` batches from. A subclass can add a stage after the reading threads."""
        return source

    def hand_over(self, batch: Batch) -> Batch:
        """The last step, in the loop's own thread."""
        return batch


class ArrayDelivery(Delivery):
    """Delivers converted NumPy arrays with their channels last. A framework's subclass makes its tensors instead."""

    def __init__(self, conversions: Conversions, pool: BufferPool | None = None) -> None:
        super().__init__(pool, conversions.listed, conversions.of)

    def finish(self, batch: Sample, converted: Mapping[str, Conversion]) -> Batch:
        finishes = {name: partial(self._finished, field_of(batch, name), converted.get(name)) for name in batch}
        return Sample({name: finished_value(batch, name, finish) for name, finish in finishes.items()}, batch.fields)

    def hand_over(self, batch: Batch) -> Batch:
        return dict(batch)  # JAX takes no subclass of dict.

    def _finished(self, field: Field, conversion: Conversion | None, value: NDArray[Any], *padding: Any) -> Any:
        if conversion is None and (conversion := self.conversion(field, value.dtype, value.shape)):
            memory = self.pool.lend(value.size * conversion.holder.itemsize)
            stored, value = value, memory.view(conversion.holder).reshape(conversion.shape(value.shape))
            conversion.apply(stored, value)
        if field.is_image and (conversion or value.dtype.kind == "f"):
            axis = conversion and conversion.channel_axis
            clear_padding(np.moveaxis(value, axis, -1) if axis else value, *padding)
        return self._final_value(field, value, conversion)

    def _final_value(self, field: Field, array: NDArray[Any], conversion: Conversion | None) -> Any:
        """What the loop gets for an array, which has been through `conversion`."""
        return array.view(conversion.dtype) if conversion else array


def clear_padding(images: Any, lengths: Any, present: Any) -> None:
    """Make padding and absent images zero again, where a normalisation has shifted them."""
    if lengths is not None:
        for number, length in enumerate(lengths.tolist()):
            if length < images.shape[1]:
                images[number, length:] = 0
    if present is not None:
        for number in np.flatnonzero(np.logical_not(present)).tolist():
            images[number] = 0
