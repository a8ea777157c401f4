"""Local files mapped into memory for the gather kernel."""

import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from shardkit import kernels
from shardkit.storage.buffers import BufferPool

_MOST_MAPPED = 30_000  # Half of what Linux allows a process by default.


class MappedFile:
    """Valid at `address` for as long as this object lives. It holds no descriptor."""

    def __init__(self, descriptor: int, status: os.stat_result) -> None:
        self.status = status
        self._keeper, self.address = kernels.compiled.map_file(descriptor, status.st_size)
        _alive.add(self)


_alive: weakref.WeakSet[MappedFile] = weakref.WeakSet()


class Mappings:
    """Keeps files mapped from epoch to epoch, because the first touch of each page costs more than copying it."""

    def __init__(self) -> None:
        self._by_path: dict[str, MappedFile] = {}
        self.buffers = BufferPool()
        """What remote files are received into, kept for the same reason."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Mappings, ()

    def of(self, path: str, descriptor: int, size: int) -> MappedFile | None:
        """The mapping of this open file, which must have `size` bytes. None where it cannot be mapped."""
        if kernels.compiled is None:
            return None
        known = self._by_path.pop(path, None)
        with suppress(OSError):
            status = os.fstat(descriptor)
            if known is None or not os.path.samestat(known.status, status) or known.status.st_size != size:
                known = MappedFile(descriptor, status) if status.st_size == size and _has_room() else None
            if known is not None:
                self._by_path[path] = known
            return known
        return None


def _has_room() -> bool:
    """Under `ulimit -v`, mapped shards would use up the address space that the model needs."""
    if sys.platform == "win32":
        return False
    import resource

    return len(_alive) < _MOST_MAPPED and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
