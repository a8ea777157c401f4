"""The executor that runs tasks in local processes.

The pools of joblib and Pebble would not do: a worker must neither outlive its parent nor take others with it.
"""

import ctypes
import itertools
import mmap
import os
import re
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from multiprocessing import reduction
from typing import IO, Any

from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from shardkit.errors import storage_errors
from shardkit.parallel import system
from shardkit.parallel.executor import (
    WAIT_SECONDS,
    Completions,
    Death,
    InlineExecutor,
    OnDeath,
    Running,
    TaskState,
    pack,
    unpack,
)

_THREAD_VARIABLES = (
    *(f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR", "RAYON")),
    *("VECLIB_MAXIMUM_THREADS", "BLOSC_NTHREADS", "OPENCV_FOR_THREADS_NUM"),
)
# Without these, glibc hands each large buffer back to the system, and the next one pays a fault for every page.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
_CRASHES = {"SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL", "SIGTRAP", "EXIT"}
_AHEAD_PER_CORE = 16  # Tasks. It bounds the results that wait in memory behind a slow one.

_state = TaskState()
"""Inside a worker, the state that it shares with its parent."""


class ProcessExecutor(InlineExecutor):
    """Runs tasks in up to `cores` processes. A lone task is not worth a process, and runs inline unless `isolated`."""

    def __init__(self, cores: int, isolated: bool, initializer: Callable[[], object] | None) -> None:
        super().__init__(cores)
        self._isolated, self._initializer = isolated, initializer
        self._workers: list[_TaskProcess] = []

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def _run(self, queue: Iterator[Running], on_death: OnDeath) -> Completions:
        first = list(itertools.islice(queue, 2))
        if len(first) < 2 and not self._isolated:
            return super()._run(iter(first), on_death)
        return self._run_in_workers(itertools.chain(first, queue), on_death)

    def _run_in_workers(self, queue: Iterator[Running], on_death: OnDeath) -> Completions:
        busy: dict[Future[Any], tuple[Running, _TaskProcess]] = {}

        def submit(running: Running) -> None:
            worker = self._worker_besides([worker for _, worker in busy.values()])
            busy[worker.submit(running)] = running, worker

        try:
            upcoming = next(queue, None)
            while upcoming or busy:
                limit = min(self._running) + _AHEAD_PER_CORE * self.cores
                while upcoming and len(busy) < self.cores and upcoming.number < limit:
                    submit(upcoming)
                    upcoming = next(queue, None)
                self._share_cores([running for running, _ in busy.values()])
                for future in wait(busy, WAIT_SECONDS, FIRST_COMPLETED).done:
                    running, worker = busy.pop(future)
                    try:
                        result = future.result()
                    except BrokenProcessPool as error:
                        self._workers.remove(worker)
                        worker.stop()
                        running.deaths += 1
                        on_death(running.task, Death(running.deaths, running.state.current, *_cause_of(error)))
                        submit(running)
                    else:
                        yield running.number, result, running.state.done
        except BaseException:
            self.close()
            raise

    def _worker_besides(self, busy: "list[_TaskProcess]") -> "_TaskProcess":
        if len(busy) == len(self._workers):
            self._workers.append(_TaskProcess(self._initializer))
        return next(worker for worker in self._workers if worker not in busy)


class _TaskProcess:
    """A process that runs one task at a time. Each has its own loky pool, because a death breaks a whole pool."""

    def __init__(self, initializer: Callable[[], object] | None) -> None:
        system.start_quiet_tracker()
        self._shared = _SharedState()
        # A crash is reported by the item's name, so loky's dump of the stack is left off unless asked for.
        defaults = {"PYTHONFAULTHANDLER": "", **_KEEP_FREED_MEMORY}
        env = {name: os.environ.get(name, value) for name, value in defaults.items()}
        env |= dict.fromkeys(_THREAD_VARIABLES, "1")
        arguments = os.getpid(), self._shared, initializer
        self._pool = ProcessPoolExecutor(1, initializer=_start, initargs=arguments, env=env)

    def submit(self, running: Running) -> Future[Any]:
        packed = pack(running.task)
        self._shared.state.reset()
        running.state = self._shared.state
        try:
            with system.interrupts_held():
                return self._pool.submit(_run_here, packed)
        except (BrokenProcessPool, BrokenPipeError) as error:  # It died while idle, or while starting.
            failed: Future[Any] = Future()
            failed.set_exception(BrokenProcessPool(str(error)))
            return failed

    def stop(self) -> None:
        with system.interrupts_held():
            self._pool.shutdown(wait=True, kill_workers=True)
            self._shared.close()


class _SharedState:
    """A TaskState in memory that a worker shares with its parent. Unpickling this in the worker gives that state.

    The memory belongs to no named file, so a killed run leaves nothing behind.
    """

    def __init__(self) -> None:
        if sys.platform == "win32":
            self._tag = f"shardkit-{secrets.token_hex(8)}"
            self.state = _attach(self._tag)
        else:
            with storage_errors(tempfile.gettempdir(), "write"):
                self._file = _nameless_file()
                self._file.write(TaskState())
            self.state = _attach(self._file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            return _attach, (self._tag,)
        return _attach, (reduction.DupFd(self._file.fileno()),)

    def close(self) -> None:
        if sys.platform != "win32":
            self._file.close()


def _nameless_file() -> IO[bytes]:
    """In memory where the system can do that, since TMPDIR may be on a mount that refuses to map files."""
    with suppress(AttributeError, OSError):
        return open(os.memfd_create("shardkit"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _attach(handle: Any) -> TaskState:
    size = ctypes.sizeof(TaskState)
    if sys.platform == "win32":
        return TaskState.from_buffer(mmap.mmap(-1, size, tagname=handle))
    return TaskState.from_buffer(mmap.mmap(handle if isinstance(handle, int) else handle.detach(), size))


def _cause_of(error: BrokenProcessPool) -> tuple[str, bool]:
    """What ended a worker, and whether that was a crash of its own rather than a kill from outside."""
    match = re.search(r"\{(\w+)\((-?\d+)\)\}", str(error))
    if match is None:
        return "cause unknown", False
    return f"exit status {match[2]}" if match[1] == "EXIT" else match[1], match[1] in _CRASHES


def _start(parent: int, state: TaskState, initializer: Callable[[], object] | None) -> None:
    global _state
    _state = state
    system.leave_interrupts_to_parent()
    system.allow_memory_growth()
    system.die_with_starting_thread()
    threading.Thread(target=system.exit_after_parent, args=(parent,), daemon=True).start()
    if initializer is not None:
        initializer()


def _run_here(packed: bytes) -> Any:
    return unpack(packed)(_state)
