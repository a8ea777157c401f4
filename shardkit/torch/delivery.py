"""Finished batches as tensors in this process's memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardkit.formats.schema import Field
from shardkit.read.outputs import is_padded
from shardkit.read.sample import Sample
from shardkit.storage.buffers import BufferPool
from shardkit.torch.conversion import Conversion, Conversions, as_tensor, channel_axis


class HostDelivery:
    """Converts in the reading threads, into pooled memory."""

    def __init__(self, conversions: Conversions) -> None:
        self.pool = BufferPool()
        self._conversions = conversions

    def conversion(self, field: Field, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Conversion | None:
        return self._conversions.of(field, dtype, shape)

    def finish(self, batch: Sample) -> dict[str, Any]:
        tensors = dict(batch)
        for name, value in batch.items():
            if isinstance(value, np.ndarray):
                tensors[name] = self._tensor(batch.fields.get(name), value)
        clear_padding(tensors, batch.fields)
        return tensors

    def _tensor(self, field: Field | None, array: np.ndarray[Any, Any]) -> torch.Tensor:
        if field is None:
            return as_tensor(array)
        if conversion := self.conversion(field, array.dtype, array.shape):  # Values from the index, such as labels.
            tensor = conversion.view(self.pool.lend(array.size * conversion.itemsize), array.shape)
            conversion.apply(array, tensor)
            return tensor
        axis = channel_axis(field)
        return as_tensor(array) if axis is None else as_tensor(array).movedim(-1, axis)


def clear_padding(tensors: dict[str, Any], fields: Mapping[str, Field]) -> None:
    """Make padding zero again where a normalisation has shifted it."""
    for name, field in fields.items():
        images, lengths = tensors.get(name), tensors.get(f"{name}_length")
        if field.role == "image" and is_padded(field) and images is not None and lengths is not None:
            frames = images if field.is_video else images.transpose(1, 2)
            for row, length in enumerate(lengths.tolist()):
                if length < frames.shape[1] and images.is_floating_point():
                    frames[row, length:] = 0
