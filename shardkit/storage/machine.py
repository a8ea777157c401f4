"""What this process may use of the machine."""

from contextlib import suppress
from pathlib import Path

import psutil

_MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    """The least of the system's cores, the affinity mask and the container's quota."""
    from joblib import cpu_count

    return cpu_count()


def available_memory() -> int:
    """Bytes that the page cache could fill, within a container's limit."""
    available = psutil.virtual_memory().available
    for path in _MEMORY_LIMIT_FILES:
        with suppress(OSError, ValueError):
            available = min(available, int(Path(path).read_text()))
    return available
