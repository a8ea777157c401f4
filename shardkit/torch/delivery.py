"""Finished batches as tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkit.formats.schema import Field
from shardkit.read.outputs import is_padded
from shardkit.read.sample import Sample
from shardkit.read.selection import marks_padding
from shardkit.storage.buffers import BufferPool
from shardkit.torch.conversion import Conversion, Conversions, as_tensor, channel_axis

Batch = dict[str, Any]


class HostDelivery:
    """Converts in the reading threads, into pooled memory."""

    def __init__(self, conversions: Conversions, device: torch.device) -> None:
        self.pool, self.device = BufferPool(), device
        self._conversions = conversions

    def conversion(self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Conversion | None:
        return self._conversions.of(field, dtype, shape)

    def finish(self, batch: Sample) -> Batch:
        return as_tensors(batch, self._conversions, self._tensor)

    def hand_over(self, batch: Batch) -> Batch:
        """Runs in the consumer's thread, because not every kind of device can be used from another."""
        if self.device.type == "cpu":
            return batch
        return {name: value.to(self.device) if torch.is_tensor(value) else value for name, value in batch.items()}

    def _tensor(self, array: NDArray[Any], conversion: Conversion | None) -> torch.Tensor:
        if conversion is None:
            return as_tensor(array)
        tensor = conversion.view(self.pool.lend(array.size * conversion.itemsize), array.shape)
        conversion.apply(array, tensor)
        return tensor


def as_tensors(
    batch: Sample, conversions: Conversions, make: Callable[[NDArray[Any], Conversion | None], torch.Tensor]
) -> Batch:
    """The batch with each value that is still an array replaced by what `make` makes of it."""
    tensors = dict(batch)
    for name, value in batch.items():
        field = batch.fields.get(name) or Field(name, "array")
        if isinstance(value, np.ndarray):
            conversion, axis = conversions.of(field, value.dtype, value.shape), channel_axis(field)
            tensor = make(value, conversion)
            tensors[name] = tensor if conversion or axis is None else tensor.movedim(-1, axis)
        if field.role == "image" and torch.is_tensor(tensors[name]) and tensors[name].is_floating_point():
            _clear_padding(tensors[name], field, batch)
    return tensors


def _clear_padding(images: torch.Tensor, field: Field, batch: Sample) -> None:
    """Make padding and absent images zero again, where a normalisation has shifted them."""
    lengths = batch.get(f"{field.name}_length")
    if lengths is not None and is_padded(field) and marks_padding(field, batch.fields):
        frames = images if field.is_video else images.transpose(1, 2)
        for row, length in enumerate(lengths.tolist()):
            if length < frames.shape[1]:
                frames[row, length:].zero_()
    if field.optional and (present := batch.get(f"{field.name}_present")) is not None:
        for row in np.flatnonzero(np.logical_not(present)).tolist():
            images[row].zero_()
