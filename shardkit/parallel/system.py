"""The cores and memory that this process may use, and the signals that tie a worker process to its parent."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import NoReturn

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_PR_SET_PDEATHSIG = 1
_WATCH_SECONDS = 0.1


def usable_cores() -> int:
    """The least of the system's cores, the affinity mask, any CPU quota and a cluster task's share."""
    from joblib import cpu_count

    return min(cpu_count(), granted_cores() or sys.maxsize, *_cpu_quotas())


def _cpu_quotas() -> Iterator[int]:
    """In whole cores. joblib looks only at the topmost control group."""
    for group in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No quota is "max" in version 2, and -1 in version 1.
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    yield -(-quota // period)


def granted_cores() -> int | None:
    """The cores that Ray or Dask has given to the task that this code runs in. None outside such a task."""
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
    for group, name in product(_control_groups("memory"), ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):
            available = min(available, int((group / name).read_text()))
    return available


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and all above it. SLURM and systemd limit a nested group."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            root, relative = _CGROUPS / controller if controllers else _CGROUPS, Path(group.lstrip("/"))
            yield from (root / folder for folder in (relative, *relative.parents))


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Delay Ctrl-C. A process started in the block inherits that, so it prints no traceback while it loads."""
    if sys.platform == "win32":
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # Starting it later would lift the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_quiet_tracker() -> None:
    """Start the process that tidies up after loky, so that it says nothing of what a killed run has left to it."""
    from joblib.externals.loky.backend import resource_tracker

    sys.warnoptions.append(option := "ignore:resource_tracker")  # It starts with this process's options.
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions.remove(option)


def allow_memory_growth() -> None:
    """In a loky worker: do not take 300 MB more than after the first task for a leak, and leave with a warning."""
    from joblib.externals.loky import process_executor

    process_executor._USE_PSUTIL = False


def leave_interrupts_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def die_with_starting_thread() -> None:
    """Have Linux kill this process when the thread that started it ends, even inside a call that never returns."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def exit_after_parent(parent: int, meanwhile: Callable[[], None] = lambda: None) -> NoReturn:
    """Exit once the parent is gone. It covers other systems than Linux, and a parent that died very early."""
    while _is_alive(parent):
        time.sleep(_WATCH_SECONDS)
        meanwhile()
    os._exit(1)


def _is_alive(parent: int) -> bool:
    if sys.platform == "win32":  # There, getppid() goes on naming a dead parent.
        return bool(psutil.pid_exists(parent))
    return os.getppid() == parent
