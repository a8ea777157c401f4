"""Batches on a GPU: copied in their stored type ahead of the consumer, and converted there."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.schema import Field, Normalization
from shardkit.loader.delivery import (
    Batch,
    BatchSource,
    Built,
    Conversion,
    Conversions,
    channel_axis,
    clear_padding,
    field_of,
    finished_value,
    offset_and_scale,
)
from shardkit.loader.prefetch import UNKNOWN_SIZE, Prefetcher, ReadTask
from shardkit.parallel.system import available_memory
from shardkit.read.fetch import IDLE, StageTimer
from shardkit.read.sample import Sample
from shardkit.storage.buffers import BufferPool
from shardkit.torch.tensors import TensorDelivery, as_tensor, channels_first, each_tensor


def parse_device(device: torch.device | str | int | None) -> torch.device:
    """The device that `device=` names. It is not touched, because the process may not have chosen its GPU yet."""
    try:
        return torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise _unavailable(device, error) from error


def available_device(device: torch.device) -> torch.device:
    """The device with its number: "cuda" is the calling thread's current one, which other threads do not share."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise _unavailable(device, error) from error


def _unavailable(device: object, error: Exception) -> UsageError:
    cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    return UsageError(f"The device {str(device)!r} is not available: {cause}. Choose another, or leave out device=.")


class Uploader(TensorDelivery, ABC):
    """Leaves batches in their stored type in the reading threads, moves them to a device, and converts them there."""

    def __init__(self, conversions: Conversions, device: torch.device) -> None:
        super().__init__(conversions, device, BufferPool(self._allocate))
        self._conversions, self.converter = conversions, None
        self._resident: dict[str, tuple[Field, torch.Tensor]] = {}
        """The fields that stay on the device. Each sample is a row of bytes, which torch can gather for every type."""

    def finish(self, batch: Sample, converted: Mapping[str, Conversion]) -> Batch:
        return batch

    def relay(self, source: BatchSource, count: int) -> BatchSource:
        return UploadStream(source, count, self)

    def free_bytes(self) -> int:
        return available_memory()

    def keep(self, field: Field, count: int, runs: Iterable[NDArray[Any]]) -> None:
        """Put `count` stored samples on the device. In a batch, the field then holds the numbers of their rows."""
        self._resident.pop(field.name, None)
        width, first = math.prod(size or 0 for size in field.shape) * field.numpy_dtype.itemsize, 0
        with self._queue():
            try:
                rows = torch.empty((count, width), dtype=torch.uint8, device=self.device)
            except torch.cuda.OutOfMemoryError as error:
                raise MemoryError from error
            for run in runs:
                rows[first : (first := first + len(run))] = as_tensor(run.reshape(len(run), -1).view(np.uint8))
        self._resident[field.name] = field, rows

    def upload(self, batch: Sample) -> Batch:
        """The batch on the device. Waits for the copy to end, so that its buffers cannot be reused too early."""
        with self._queue():
            moves = {name: partial(self._on_device, name, field_of(batch, name)) for name in batch}
            fields = {**batch.fields, **{name: field for name, (field, _) in self._resident.items()}}
            return Sample({name: finished_value(batch, name, move) for name, move in moves.items()}, fields)

    @abstractmethod
    def hand_over(self, batch: Batch) -> Batch:
        """Make an uploaded batch safe to use in the calling thread."""

    @abstractmethod
    def _allocate(self, size: int) -> NDArray[np.uint8]:
        """Host memory that the device copies from quickly."""

    @abstractmethod
    def _queue(self) -> AbstractContextManager[None]:
        """A block whose operations run beside the consumer's, and have all finished when it ends."""

    def _on_device(self, name: str, field: Field, array: NDArray[Any], *padding: Any) -> torch.Tensor:
        dtype, shape = array.dtype, array.shape
        tensor = as_tensor(channels_first(field, array)).to(self.device, non_blocking=True)
        if name in self._resident:
            field, rows = self._resident[name]
            dtype, stored_type = field.numpy_dtype, getattr(torch, field.numpy_dtype.name)
            shape = (len(array), *cast(tuple[int, ...], field.shape))
            tensor = rows.index_select(0, tensor).view(stored_type).view(shape)
            tensor = tensor if (axis := channel_axis(field)) is None else tensor.movedim(-1, axis)
        if conversion := self._conversions.channels_first_of(field, dtype, shape):
            tensor = converted_on_device(tensor, conversion)
        if (axis := channel_axis(field)) is not None and tensor.is_floating_point():
            clear_padding(tensor.movedim(axis, -1), *padding)
        return tensor


def converted_on_device(stored: torch.Tensor, conversion: Conversion) -> torch.Tensor:
    """What the finish kernel makes of a batch, with torch's operators. Its channels are first already."""
    dtype, constants = getattr(torch, conversion.dtype), conversion.normalization
    if constants is None:
        return stored.to(dtype, memory_format=torch.contiguous_format, copy=True)
    assert conversion.channel_axis is not None
    # Half types cannot hold 16-bit pixels or the sums on the way, so only the result is rounded to them.
    wide = torch.float64 if torch.float64 in (stored.dtype, dtype) else torch.float32
    values = stored.to(wide, memory_format=torch.contiguous_format, copy=True)
    if constants.clip:
        values.clamp_(constants.low, constants.high)
    offset, scale = _affine(constants, values.ndim - 1 - conversion.channel_axis, wide, values.device)
    return values.sub_(offset).mul_(scale).to(dtype)


@lru_cache(maxsize=64)
def _affine(
    constants: Normalization, trailing_axes: int, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (-1, *[1] * trailing_axes)
    offset, scale = (torch.tensor(part, dtype=dtype, device=device).view(shape) for part in offset_and_scale(constants))
    return offset, scale


class CudaUploader(Uploader):
    """Uploads from pinned memory, on a stream of its own."""

    def __init__(self, conversions: Conversions, device: torch.device) -> None:
        super().__init__(conversions, device)
        self._stream = torch.cuda.Stream(device)  # One for all passes: torch caches device memory by stream.

    def hand_over(self, batch: Batch) -> Batch:
        stream = torch.cuda.current_stream(self.device)
        for value in batch.values():  # Or the next upload could take their memory while the model still reads it.
            each_tensor(value, lambda tensor: tensor.record_stream(stream))
        return dict(batch)

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        with torch.cuda.device(self.device):  # Or pinning would make a context on device 0 in every rank.
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    @contextmanager
    def _queue(self) -> Iterator[None]:
        torch.cuda.set_device(self.device)
        with torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                done = torch.cuda.Event(blocking=True)  # Sleeps instead of spinning.
                done.record(self._stream)
                done.synchronize()


class UploadStream:
    """A thread that keeps one batch, and no more, on the device ahead of the consumer."""

    def __init__(self, source: BatchSource, count: int, uploader: Uploader) -> None:
        clock = StageTimer()
        self._source, self._clock = source, clock
        uploads = (_Upload(source, uploader, clock) for _ in range(count))
        self._prefetcher = Prefetcher(uploads, threads=1, memory=0, timeout=None, start_thread=StageTimer)

    def start(self) -> None:
        self._source.start()
        self._prefetcher.start()

    def take(self) -> Built:
        return self._prefetcher.take()

    def stage_seconds(self) -> dict[str, float]:
        return {**self._source.stage_seconds(), "upload": self._clock.seconds["upload"]}

    def close(self) -> None:
        try:
            self._source.close()  # First, because the uploading thread may be waiting for it.
        finally:
            self._prefetcher.close()


class _Upload:
    """The job of taking the next batch and uploading it."""

    size = UNKNOWN_SIZE

    def __init__(self, source: BatchSource, uploader: Uploader, clock: StageTimer) -> None:
        self._source, self._uploader, self._clock = source, uploader, clock
        self.tasks = [ReadTask(self._take, 0)]

    def _take(self) -> None:
        self._taken = self._source.take()

    def finish(self) -> Built:
        step, bytes_read, batch = self._taken
        self._clock.enter("upload")
        tensors = self._uploader.upload(batch)
        self._clock.enter(IDLE)
        return Built(step, bytes_read, tensors)
