"""The arrays of a batch: their shapes, their memory, and any conversion on the way into it."""

import math
import threading
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.schema import Field
from shardkit.read.fetch import Fetcher
from shardkit.storage.buffers import BufferPool
from shardkit.storage.store import Int64s


class Conversion(Protocol):
    """A change of type or layout, made in the reading threads while the samples are still in the processor's cache."""

    @property
    def itemsize(self) -> int: ...

    def view(self, memory: NDArray[np.uint8], shape: tuple[int, ...]) -> Any:
        """The converted batch over this memory, given its shape before conversion."""

    def apply(self, source: NDArray[Any], target: Any) -> None:
        """Convert some rows into the same rows of a `view`."""


class Output:
    """One array field of one batch. Its memory is borrowed only when the first row arrives."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], pool: BufferPool, conversion: Conversion | None
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.size = math.prod(shape) * (conversion.itemsize if conversion else dtype.itemsize)
        self.staged_per_row = math.prod(shape[1:]) * dtype.itemsize if conversion else 0
        self._pool, self._conversion = pool, conversion
        self._array: Any = None
        self._lock = threading.Lock()

    @property
    def array(self) -> Any:
        with self._lock:
            if self._array is None:
                self._memory = self._pool.lend(self.size)
                self._array = self._view(self._memory, self.shape)
            return self._array

    def rows(self, rows: slice) -> Any:
        """Some rows by themselves: slices of one tensor would share its storage, and its record of changes in place."""
        array, count = self.array, rows.stop - rows.start
        if count == self.shape[0]:
            return array
        row_size = self.size // self.shape[0]
        return self._view(self._memory[rows.start * row_size : rows.stop * row_size], (count, *self.shape[1:]))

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

    def _view(self, memory: NDArray[np.uint8], shape: tuple[int, ...]) -> Any:
        return self._conversion.view(memory, shape) if self._conversion else memory.view(self.dtype).reshape(shape)


def is_padded(field: Field) -> bool:
    """Whether samples may differ in their first axis. A picture's height is no length, so pictures may not."""
    return field.axes not in ("hwc", "hw")


def batch_shape(field: Field, shapes: Int64s, places: Int64s, name_at: Callable[[int], str]) -> tuple[int, ...]:
    """The shape to which samples of these shapes, at these places in the batch, are padded."""
    if not len(shapes):
        return tuple(size or 0 for size in field.shape)
    fixed = shapes[:, 1:] if is_padded(field) else shapes
    if (differing := (fixed != fixed[0]).any(axis=1)).any():
        other = int(np.argmax(differing))
        raise mixed_shapes(field, *((name_at(places[at]), tuple(shapes[at].tolist())) for at in (0, other)))
    return tuple(shapes.max(axis=0).tolist())


def mixed_shapes(field: Field, *samples: tuple[str, tuple[int, ...]]) -> UsageError:
    advice = "Give them one shape in a transform, leave the field out with fields=, or use batch_size=1."
    if field.role in ("image", "mask"):
        advice = (
            "Pass a transform that gives one size, such as shardkit.transforms.Resize((224, 224)) or "
            "RandomResizedCrop(224); convert with --resize and --crop, or --pad; or use batch_size=1."
        )
    described = " and ".join(f"{shape} in {name!r}" for name, shape in samples)
    return UsageError(f"The field {field.name!r} has different sizes in one batch: {described}. {advice}")
