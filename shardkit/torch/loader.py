"""`shardkit.torch.Loader`: the NumPy Loader with tensors, devices and torch's process group."""

import inspect
import os
from contextlib import AbstractContextManager
from typing import Any

import torch

from shardkit.errors import UsageError
from shardkit.loader import loader
from shardkit.loader.delivery import Delivery
from shardkit.loader.options import torch_process_group
from shardkit.loader.order import Steps
from shardkit.loader.passes import Pass
from shardkit.read.dataset import Dataset
from shardkit.torch.accelerate import shown_to_accelerate
from shardkit.torch.cuda import CudaUploader, available_device, parse_device
from shardkit.torch.tensors import TensorDelivery


class Loader(loader.Loader):
    """Batches of a dataset as dicts of tensors, channels first, split over the ranks. It is no DataLoader.

    It takes the arguments of `shardkit.Loader`, with a torch type as `dtype`, and `device`, where the tensors arrive.
    "cuda" is the device that is current when a pass begins.
    """

    def __init__(
        self,
        dataset: Dataset | str | os.PathLike[str],
        batch_size: int,
        *,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dataset, batch_size, **options)
        self._device = parse_device(device)

    def _float_name(self, dtype: Any) -> str:
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise UsageError(
                f'dtype cannot be {dtype!r}. Give a floating-point type such as torch.float16, or "stored".'
            )
        return str(dtype).removeprefix("torch.")

    def _new_delivery(self) -> Delivery:
        return TensorDelivery(self._conversions, torch.device("cpu"))

    def _current_delivery(self) -> Delivery:
        device = available_device(self._device)
        if not (isinstance(self.delivery, TensorDelivery) and self.delivery.device == device):
            self.delivery = (CudaUploader if device.type == "cuda" else TensorDelivery)(self._conversions, device)
        return self.delivery

    def _watching(self, this: Pass, steps: Steps) -> AbstractContextManager[None]:
        return shown_to_accelerate(this, steps)

    def _process_group(self) -> tuple[int, int] | None:
        return torch_process_group()


# So that help(), and tools that fill in arguments from a signature, see those that `options` stands for.
_shared = inspect.signature(loader.Loader.__init__).parameters.values()
_device = inspect.signature(Loader.__init__).parameters["device"]
vars(Loader.__init__)["__signature__"] = inspect.Signature([*_shared, _device])
