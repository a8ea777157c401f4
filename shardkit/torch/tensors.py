"""Batches as tensors, with their channels first."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from numpy.typing import NDArray

from shardkit.formats.schema import Field
from shardkit.loader.delivery import ArrayDelivery, Batch, Conversion, Conversions, channel_axis
from shardkit.storage.buffers import BufferPool


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A tensor over the same memory, where torch allows it."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array)


def channels_first(field: Field, array: NDArray[Any]) -> NDArray[Any]:
    """A view of a stored batch with the axes that torch's layers take."""
    if (axis := channel_axis(field)) is None:
        return array
    return array.transpose(*range(axis), -1, *range(axis, array.ndim - 1))


def each_tensor(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """A batch's value with `function` applied to it if it is a tensor, or to the tensors in it if it is a list."""
    if isinstance(value, list):
        return [function(entry) if torch.is_tensor(entry) else entry for entry in value]
    return function(value)


class TensorDelivery(ArrayDelivery):
    """Converts in the reading threads, into pooled memory, and moves the result to any device but a CUDA one."""

    def __init__(self, conversions: Conversions, device: torch.device, pool: BufferPool | None = None) -> None:
        super().__init__(conversions, pool)
        self.device, self.converter = device, conversions.channels_first_of

    def hand_over(self, batch: Batch) -> Batch:
        if self.device.type == "cpu":
            return dict(batch)
        # Not done in the reading threads, because not every kind of device can be used from them.
        return {name: each_tensor(value, lambda tensor: tensor.to(self.device)) for name, value in batch.items()}

    def _final_value(self, field: Field, array: NDArray[Any], conversion: Conversion | None) -> torch.Tensor:
        if conversion is None:
            return as_tensor(channels_first(field, array))
        tensor, dtype = torch.from_numpy(array), getattr(torch, conversion.dtype)
        if tensor.dtype == dtype:
            return tensor
        return tensor.view(dtype) if dtype == torch.bfloat16 else tensor.to(dtype)

    def prepare_thread(self) -> None:
        """Limit torch's operators to one core, in the calling thread alone.

        `torch.set_num_threads` would also slow every training thread that starts later. OpenMP's own setting is
        per thread, and looking it up through torch's library finds the very runtime that torch uses.
        """
        torch.get_num_threads()  # Torch sets up each thread on first use, which would undo the limit.
        with suppress(OSError, AttributeError):
            ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
