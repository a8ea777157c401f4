"""Paint over a rectangle of each of many images, with one colour or with noise."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit import kernels
from shardkit.kernels.pixels.images import Images, paired


def erase(source: Images, patches: NDArray[np.int64], target: Images, palette: NDArray[Any]) -> None:
    """Paint each image's patch, which is (top, left, height, width, seed). The targets may be the sources.

    `palette` is (colours, channels). The seed picks a row of it for every value, alike in all frames.
    """
    images, dtype = paired(source, target, patches), source.values.dtype
    palette = np.ascontiguousarray(palette, dtype)
    if kernels.compiled is not None:
        kernels.compiled.erase(
            *images, np.ascontiguousarray(patches, np.int64), palette, source.channels, dtype.itemsize
        )
        return
    for at, (top, left, height, width, seed) in enumerate(patches.tolist()):
        bits = (np.arange(height * width * source.channels, dtype=np.uint64) + (seed << 32)) * 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        picks = ((bits >> 32) * len(palette) >> 32).reshape(height, width, source.channels)
        target[at][...] = source[at]
        target[at][:, top : top + height, left : left + width] = palette[picks, np.arange(source.channels)]
