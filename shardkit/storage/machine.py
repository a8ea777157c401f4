"""What this process may use of the machine."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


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
    """Bytes that the page cache could fill, within a container's or a batch job's limit."""
    available = psutil.virtual_memory().available
    for path in _memory_limit_files():
        with suppress(OSError, ValueError):
            available = min(available, int(path.read_text()))
    return available


def _memory_limit_files() -> Iterator[Path]:
    """Those of this process's control group and all above it: SLURM and systemd set theirs on a nested one."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
            relative = Path(group.lstrip("/"))
            yield from (root / folder / name for folder in (relative, *relative.parents))
