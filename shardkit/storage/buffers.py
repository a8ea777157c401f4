"""Memory that is reused, because fresh memory costs a page fault for every page."""

import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20
_SMALLEST_POOLED = 64 << 10  # The allocator already reuses smaller blocks.


def allocate(size: int, for_direct_io: bool = False, huge_pages: bool = True) -> mmap.mmap:
    """Page-aligned private memory, in huge pages where the system has them."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        if for_direct_io:  # A fork during a direct read into private memory can corrupt it.
            memory.madvise(mmap.MADV_DONTFORK)
        if size >= _HUGE_PAGE:
            memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return memory


class Scratch(threading.local):
    """One growing buffer per thread, valid until that thread's next `get`."""

    def __init__(self, for_direct_io: bool = False) -> None:
        self._for_direct_io = for_direct_io
        self._array: NDArray[np.uint8] = np.empty(0, np.uint8)

    def get(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._array):
            self._array = np.frombuffer(allocate(_size_class(size), self._for_direct_io), np.uint8)
        return self._array[:size]


class BufferPool:
    """Lends memory, and takes it back when the last array or tensor over it is gone. It never blocks."""

    def __init__(self, allocator: Callable[[int], Any] = allocate) -> None:
        self.limit = 0
        """Idle memory is freed rather than let the pool grow past this many bytes."""
        self._allocator = allocator
        self._idle: list[Any] = []
        self._lent = 0
        # A finalizer can run inside any allocation, even one made under the lock, so it never waits for the lock.
        self._returned: deque[Any] = deque()
        self._lock = threading.Lock()

    def lend(self, size: int) -> NDArray[np.uint8]:
        """`size` bytes of any content."""
        if size < _SMALLEST_POOLED and self._allocator is allocate:
            return np.empty(size, np.uint8)
        wanted = _size_class(max(size, 1))
        with self._lock:
            self._collect()
            sizes = list(map(len, self._idle))
            fitting = [held for held in set(sizes) if size <= held <= 2 * wanted]
            memory = self._idle.pop(sizes.index(min(fitting))) if fitting else None
            self._lent += wanted if memory is None else len(memory)
            if memory is None:
                self._trim(self.limit - self._lent)
        if memory is None:
            memory = self._allocator(wanted)
        # Every view and tensor keeps this root alive; a finalizer on one of those would fire too early.
        root = np.frombuffer(memoryview(memory), np.uint8)
        weakref.finalize(root, _give_back, weakref.ref(self), memory).atexit = False
        return root[:size]

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
            self._lent -= len(self._idle[-1])
        self._trim(self.limit)

    def _trim(self, allowed: int) -> None:
        total = sum(map(len, self._idle))
        while self._idle and total > allowed:
            total -= len(self._idle.pop(0))

    def _receive(self, memory: Any) -> None:
        self._returned.append(memory)
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()


def _give_back(pool: "weakref.ref[BufferPool]", memory: Any) -> None:
    if (alive := pool()) is not None:
        alive._receive(memory)


def _size_class(size: int) -> int:
    """Round up by at most an eighth, so that batches of nearly one size share buffers."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
    return size + -size % step
