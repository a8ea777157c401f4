"""Images of any sizes in one array, which is how the pixel kernels take and give them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Images:
    """Each is a contiguous (depth, height, width, channels) part of `values`. The depth counts slices or frames."""

    values: NDArray[Any]
    """Flat and contiguous."""
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]
    """(N, 3): depth, height and width."""
    channels: int

    @classmethod
    def over(cls, values: NDArray[Any], sizes: NDArray[np.int64], channels: int) -> "Images":
        """Images that lie end to end in a contiguous array, such as the rows of a batch."""
        counts = sizes.prod(axis=1) * channels
        return cls(values.reshape(-1), counts.cumsum() - counts, np.ascontiguousarray(sizes), channels)

    @classmethod
    def empty(cls, sizes: NDArray[np.int64], channels: int, dtype: np.dtype[Any]) -> "Images":
        return cls.over(np.empty(sizes.prod(axis=1).sum() * channels, dtype), sizes, channels)

    @classmethod
    def of(cls, voxels: NDArray[Any]) -> "Images":
        """One image of four axes. It is copied only if it is not contiguous."""
        values = voxels.ravel() if voxels.flags.aligned else voxels.flatten()
        return cls(values, np.zeros(1, np.int64), np.array([voxels.shape[:3]], np.int64), voxels.shape[3])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, at: int) -> NDArray[Any]:
        start, (depth, height, width) = int(self.starts[at]), self.sizes[at].tolist()
        own = self.values[start : start + depth * height * width * self.channels]
        return own.reshape(depth, height, width, self.channels)


def paired(source: Images, target: Images, rows: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """The first arguments of a kernel that keeps each image's size, and takes one of `rows` for each."""
    dtype, sizes = source.values.dtype, np.ascontiguousarray(source.sizes)
    alike = (dtype, source.channels) == (target.values.dtype, target.channels) and np.array_equal(sizes, target.sizes)
    if not alike or dtype.hasobject or len(rows) != len(source):
        raise ValueError("each source needs a target of its type and shape, and a row of parameters")
    return source.values, source.starts, target.values, target.starts, sizes


def is_filtered_directly(dtype: np.dtype[Any]) -> bool:
    return dtype in (np.uint8, np.uint16, np.float32, np.float64)


def filter_as_floats(
    kernel: Callable[[Images, NDArray[Any], Images], None], source: Images, rows: NDArray[Any], target: Images
) -> None:
    """Run a kernel on images of any other type, through floats that are wide enough."""
    dtype = source.values.dtype
    for at in range(len(source)):
        floats = Images.of(source[at].astype(np.promote_types(dtype, np.float32)))
        result = Images.empty(floats.sizes, floats.channels, floats.values.dtype)
        kernel(floats, rows[at : at + 1], result)
        target[at][...] = rounded(result[0], dtype)


def rounded(floats: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Floats as the nearest values of a type, halves going up as in the kernels."""
    if dtype.kind == "f":
        return floats.astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.floor(floats + 0.5).clip(low, high).astype(dtype)
