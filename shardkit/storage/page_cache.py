"""Emptying the page cache of some files, and checking that it worked. Neither needs root."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import storage_errors

Paths = Iterable[str | os.PathLike[str]]
_MAPPED_AT_ONCE = 1 << 30


def evict(paths: Paths) -> None:
    """Ask the system to forget these files' pages. It is only advice: confirm with `cached_share`."""
    if not hasattr(os, "posix_fadvise"):
        return
    for path in paths:
        with storage_errors(path, "read"), open(path, "rb") as file, suppress(OSError):
            with suppress(OSError):
                os.fsync(file.fileno())  # Pages that are not yet written are never dropped.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_share(paths: Paths) -> float | None:
    """The share of these files' pages that is in memory, or None where the system does not tell."""
    if sys.platform == "win32":
        return None
    cached = total = 0
    for path in paths:
        with storage_errors(path, "read"), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            # Of a file that one neither owns nor may write, Linux reports every page as cached.
            if os.geteuid() not in (0, status.st_uid) and not os.access(path, os.W_OK):
                return None
            for offset in range(0, status.st_size, _MAPPED_AT_ONCE):
                pages = _resident_pages(file.fileno(), offset, min(_MAPPED_AT_ONCE, status.st_size - offset))
                if pages is None:
                    return None
                cached, total = cached + int(pages.sum()), total + len(pages)
    return cached / total if total else 0.0


def _resident_pages(descriptor: int, offset: int, length: int) -> NDArray[np.bool_] | None:
    pages = np.zeros(-(-length // mmap.PAGESIZE), np.uint8)
    try:
        with mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=offset) as mapping:
            address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
            failed = ctypes.CDLL(None).mincore(address, ctypes.c_size_t(length), ctypes.c_void_p(pages.ctypes.data))
    except (OSError, AttributeError):
        return None
    return None if failed else pages & 1 == 1
