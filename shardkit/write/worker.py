"""A worker process, which neither outlives its parent nor takes another worker with it."""

import ctypes
import os
import pickle
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from shardkit.errors import UsageError
from shardkit.write.feed import Task
from shardkit.write.gauge import Gauge, SharedGauge

_THREAD_VARIABLES = (
    *(f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR", "RAYON")),
    *("VECLIB_MAXIMUM_THREADS", "BLOSC_NTHREADS", "OPENCV_FOR_THREADS_NUM"),
)
_CRASHES = {"SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL", "SIGTRAP", "EXIT"}
_PR_SET_PDEATHSIG = 1

_gauge = Gauge()
"""Inside a worker, the one that it shares with its parent."""


class Worker:
    """Runs one task at a time. Each has its own loky executor, because a death breaks a whole executor."""

    def __init__(self, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]) -> None:
        self.gauge = SharedGauge()
        # A crash is reported by the sample's name, so loky's dump of the stack is left off unless asked for.
        env = {"PYTHONFAULTHANDLER": os.environ.get("PYTHONFAULTHANDLER", ""), **dict.fromkeys(_THREAD_VARIABLES, "1")}
        self._executor = ProcessPoolExecutor(
            1, initializer=_start, initargs=(os.getpid(), self.gauge, initializer, initargs), env=env
        )

    def submit(self, task: Task[Any]) -> Future[Any]:
        packed = pack(task)
        self.gauge.reset()
        try:
            with _interrupts_held():
                return self._executor.submit(_run_here, packed)
        except (BrokenProcessPool, BrokenPipeError) as error:  # It died while idle, or while starting.
            failed: Future[Any] = Future()
            failed.set_exception(BrokenProcessPool(str(error)))
            return failed

    def stop(self) -> None:
        with _interrupts_held():
            self._executor.shutdown(wait=True, kill_workers=True)
            self.gauge.close()


def cause_of_death(error: BaseException) -> tuple[str, bool]:
    """What ended a worker, and whether that was a crash of its own rather than a kill from outside."""
    match = re.search(r"\{(\w+)\((-?\d+)\)\}", str(error))
    if match is None:
        return "cause unknown", False
    return f"exit status {match[2]}" if match[1] == "EXIT" else match[1], match[1] in _CRASHES


def pack(task: Task[Any]) -> bytes:
    try:
        return cloudpickle.dumps(task)
    except Exception as error:
        raise _cannot_travel(error) from error


def run_packed(packed: bytes, gauge: Gauge) -> Any:
    try:
        task = pickle.loads(packed)
    except Exception as error:
        raise _cannot_travel(error) from error
    return task.run(gauge)


def _cannot_travel(error: Exception) -> UsageError:
    return UsageError(
        f"The source or transform cannot be sent to a worker process ({type(error).__name__}: {error}). "
        'Have it open its files on first use, or pass workers=1 or backend="threading".'
    )


def _run_here(packed: bytes) -> Any:
    return run_packed(packed, _gauge)


def _start(parent: int, gauge: Gauge, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]) -> None:
    global _gauge
    _gauge = gauge
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    if initializer is not None:
        initializer(*initargs)


def _follow(parent: int) -> None:
    """For systems that send no signal, and for a parent that died before the signal was asked for."""
    if sys.platform == "win32":
        import psutil

        with suppress(psutil.Error):
            psutil.Process(parent).wait()
    else:
        while os.getppid() == parent:
            time.sleep(0.25)
    os._exit(1)


@contextmanager
def _interrupts_held() -> Iterator[None]:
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
