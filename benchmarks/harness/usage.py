"""What a process and its descendants have used."""

import re
import resource
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

import psutil

_POLL_SECONDS = 0.2


def family(pid: int | None = None) -> list[psutil.Process]:
    head = psutil.Process(pid)
    return [head, *head.children(recursive=True)]


def cpu_seconds() -> float:
    """User and system time of this process and all its descendants, living or ended."""
    total = sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    for process in family()[1:]:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def disk_bytes() -> int:
    """What the disk has read for this process, read-ahead included."""
    return psutil.Process().io_counters().read_bytes


def wait_until_idle() -> None:
    """Prefetching that outlives a trial would slow the next contender."""
    for _ in range(100):
        before = cpu_seconds()
        time.sleep(0.1)
        if cpu_seconds() - before < 0.025:
            return


def forget_peak_memory(pid: int) -> None:
    for process in family(pid):
        with suppress(OSError):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def peak_memory_until(done: Future, pid: int) -> int:
    """The highest resident size that any one process of the family reaches."""
    peak, running = 0, True
    while running:
        running = bool(wait([done], _POLL_SECONDS).not_done)
        for process in family(pid):
            with suppress(OSError):
                if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peak = max(peak, int(found[1]) * 1024)
    return peak
