"""Checking many equal-sized pieces that lie end to end with one CRC32C over them all.

A CRC is linear, so that of the whole follows from those of the pieces. Damage to one piece is noticed exactly when its
own checksum would notice it. This spares a Python call for each piece, which is most of the cost of small ones.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardkit.storage.checksum import crc32c
from shardkit.storage.store import Int64s

_GROUP = 256


def run_matches(data: memoryview, length: int, checksums: Int64s) -> bool:
    """Whether `data` is pieces of `length` bytes that have these checksums."""
    table, rows = _carry_table(length)
    checksum_bytes = checksums.astype("<u4").view(np.uint8)
    for first in range(0, len(checksums), _GROUP):
        own = checksum_bytes[4 * first : 4 * (first + _GROUP)]
        expected = np.bitwise_xor.reduce(table.take(rows[-len(own) :] + own))
        if crc32c(data[first * length : (first + _GROUP) * length]) != expected:
            return False
    return True


@lru_cache(maxsize=16)
def _carry_table(length: int) -> tuple[NDArray[np.uint32], Int64s]:
    """What each byte of each piece's checksum adds to a full group's, and where each byte's 256 entries start."""
    zeros = bytes(length)
    one_piece = np.array([crc32c(zeros, 1 << bit) ^ crc32c(zeros) for bit in range(32)], np.uint32)
    table = np.empty((_GROUP, 4, 256), np.uint32)
    table[-1] = np.arange(256, dtype=np.uint32) << 8 * np.arange(4, dtype=np.uint32)[:, None]
    bits = (table[-1][..., None] >> np.arange(32, dtype=np.uint32) & 1).astype(np.uint32)
    carried = np.bitwise_xor.reduce(bits * one_piece, axis=-1)
    for piece in reversed(range(_GROUP - 1)):
        later = table[piece + 1]
        table[piece] = np.bitwise_xor.reduce([carried[byte][later >> 8 * byte & 255] for byte in range(4)])
    return table.reshape(-1), 256 * np.arange(4 * _GROUP)
