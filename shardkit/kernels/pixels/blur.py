"""Blur many images, each with weights of its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit import kernels
from shardkit.kernels.pixels.images import Images, filter_as_floats, is_filtered_directly, paired, rounded


def blur(source: Images, weights: NDArray[Any], target: Images) -> None:
    """Filter each frame down and across, mirroring its edges. The targets may be the sources.

    `weights` is (N, 2, taps): for the height and the width, from the centre outward. Zeros at the end cost nothing,
    and an image that has no weight but the centre's is copied.
    """
    images, dtype = paired(source, target, weights), source.values.dtype
    weights = np.ascontiguousarray(weights, np.float32)
    if not is_filtered_directly(dtype):
        filter_as_floats(blur, source, weights, target)
    elif kernels.compiled is None or dtype == np.float64:
        for at, (down, across) in enumerate(weights):
            pixels = source[at]
            if pixels.size and weights[at, :, 1:].any():
                floats = pixels.astype(np.promote_types(dtype, np.float32))
                pixels = rounded(_blurred(_blurred(floats, down).swapaxes(1, 2), across).swapaxes(1, 2), dtype)
            target[at][...] = pixels
    else:
        kernels.compiled.blur(*images, weights, source.channels, dtype.itemsize)


def _blurred(pixels: NDArray[Any], weights: NDArray[np.float32]) -> NDArray[Any]:
    """Filter along the second axis, adding in the kernel's order."""
    reach, length = int(np.flatnonzero(weights).max(initial=0)), pixels.shape[1]
    padded = pixels.take(np.pad(np.arange(length), reach, "reflect"), 1)
    sums: NDArray[Any] = weights[0] * pixels
    with np.errstate(all="ignore"):
        for tap in range(1, reach + 1):
            sums += weights[tap] * (padded[:, reach - tap :][:, :length] + padded[:, reach + tap :][:, :length])
    return sums
