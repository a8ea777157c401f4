"""`shardkit.torch.Loader`: the NumPy Loader with tensors, devices and torch's process group."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal, NoReturn

import torch
from numpy.typing import ArrayLike

from shardkit.errors import UsageError
from shardkit.loader import loader
from shardkit.loader.building.transforming import Transform
from shardkit.loader.delivery import Batch, Delivery, Normalize, Ragged
from shardkit.loader.options import IOOptions, torch_process_group
from shardkit.loader.order import Cursor, Shuffle, Steps
from shardkit.loader.passes import BatchTransform, Pass
from shardkit.read.dataset import Dataset
from shardkit.torch.accelerate import SchedulerWatch, refuse_skipping, shown_to_accelerate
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
        shuffle: Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        fields: Iterable[str] | None = None,
        weights: ArrayLike | str | None = None,
        transform: Transform | None = None,
        batch_transform: BatchTransform | None = None,
        normalize: Normalize = None,
        dtype: torch.dtype | Literal["stored"] | None = None,
        ragged: Ragged = "pad",
        even_batches: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        io: IOOptions = IOOptions(),
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            fields=fields,
            weights=weights,
            transform=transform,
            batch_transform=batch_transform,
            normalize=normalize,
            dtype=dtype,
            ragged=ragged,
            even_batches=even_batches,
            rank=rank,
            world_size=world_size,
            io=io,
        )
        self._device = parse_device(device)
        self._schedulers = SchedulerWatch()

    @property
    def prefetch_factor(self) -> NoReturn:
        """Absent. It is the one attribute by which accelerate's `skip_first_batches` can be told what to do instead."""
        refuse_skipping()
        raise AttributeError("A Loader has no prefetch_factor. IOOptions(memory=...) says how far it reads ahead.")

    def _note_progress(self, this: Pass, start: Cursor, restarts: int, batch: Batch) -> Batch:
        self._schedulers.check(this.delivered)
        return super()._note_progress(this, start, restarts, batch)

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
