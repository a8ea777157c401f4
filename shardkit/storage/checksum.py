"""CRC32C, the one checksum of shards, index and manifest."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from fastcrc import crc32
from numpy.typing import NDArray

Buffer = bytes | bytearray | memoryview

crc32c = cast(Callable[..., int], crc32.iscsi)
"""`crc32c(data)`, or `crc32c(more, previous)` to continue. Releases the GIL on large buffers."""


def bytes_of(array: NDArray[Any]) -> memoryview:
    """An array's bytes, little-endian and in C order, copied only if they are not so already."""
    ordered = np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("<"))
    return ordered.reshape(-1).view(np.uint8).data
