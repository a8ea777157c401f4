"""What every worker process needs of the system: Ctrl-C left to its parent, and no life after it."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_WATCH_SECONDS = 0.1


@contextmanager
def interrupts_held() -> Iterator[None]:
    """A process started in this block inherits the mask, so Ctrl-C cannot make it print a traceback as it loads."""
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


def leave_interrupts_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def die_with_starting_thread() -> None:
    """Have Linux kill this process when the thread that started it ends, even inside a call that never returns."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def exit_after_parent(parent: int, meanwhile: Callable[[], None] = lambda: None) -> NoReturn:
    """For systems that send no signal, and for a parent that died before the signal was asked for."""
    while _is_alive(parent):
        time.sleep(_WATCH_SECONDS)
        meanwhile()
    os._exit(1)


def _is_alive(parent: int) -> bool:
    if sys.platform == "win32":  # There, getppid() goes on naming a dead parent.
        import psutil

        return bool(psutil.pid_exists(parent))
    return os.getppid() == parent
