"""What this process may use of the machine."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

_MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    """The least of the system's cores, the affinity mask, the container's quota and a cluster task's share."""
    from joblib import cpu_count

    return min(cpu_count(), granted_cores() or sys.maxsize)


def granted_cores() -> int | None:
    """What Ray or Dask has given to the task that this code runs in. None outside one."""
    ray = sys.modules.get("ray")
    if (
        ray is not None
        and ray.is_initialized()
        and (context := ray.get_runtime_context()).worker.mode == ray.WORKER_MODE
    ):
        return max(1, int(context.get_assigned_resources().get("CPU", 1)))
    return 1 if in_dask_task() else None


def in_dask_task() -> bool:
    if (distributed := sys.modules.get("distributed")) is not None:
        with suppress(ValueError):
            return distributed.get_worker() is not None
    return False


def available_memory() -> int:
    """Bytes that the page cache could fill, within a container's limit."""
    available = psutil.virtual_memory().available
    for path in _MEMORY_LIMIT_FILES:
        with suppress(OSError, ValueError):
            available = min(available, int(Path(path).read_text()))
    return available
