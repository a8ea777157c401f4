"""The choice of an executor, and the executor for joblib's other backends, such as threading and Ray."""

import itertools
import multiprocessing
import platform
from collections.abc import Iterator
from functools import partial
from typing import Any

import joblib
from joblib.parallel import LokyBackend, MultiprocessingBackend, SequentialBackend, ThreadingBackend, get_active_backend

from shardkit.errors import UsageError
from shardkit.parallel.dask import DaskExecutor, WorkerHooks
from shardkit.parallel.executor import (
    Completions,
    Executor,
    InlineExecutor,
    OnDeath,
    Running,
    Task,
    TaskState,
    pack,
    unpack,
)
from shardkit.parallel.processes import ProcessExecutor
from shardkit.parallel.system import granted_cores, usable_cores
from shardkit.text import Notices


def choose_executor(
    workers: int | None = None,
    backend: str | None = None,
    address: str | None = None,
    *,
    confined: bool = False,
    may_crash: bool = False,
    keep_unopened: bool = False,
    hooks: WorkerHooks | None = None,
    notices: Notices | None = None,
) -> Executor:
    """The executor for a worker count, a backend's name and a Dask address. `joblib.parallel_config` fills in None.

    Three facts about the tasks decide between this process and local ones:

    - `confined`: they use something that only this process can see, such as a `memory://` file.
    - `may_crash`: they may take their process down, so they get another even on one core.
    - `keep_unopened`: they run a user's code, which may open a file and then no longer pickle. So with several
      cores even a lone task gets a process.
    """
    found, configured = _find_backend(None if backend == "dask" else backend)
    workers, hooks = workers or configured or -1, hooks or WorkerHooks()
    kind = type(found).__name__  # By name, because Dask and Ray are slow to import.
    enclosing_dask = found if kind == "DaskDistributedBackend" else None
    if enclosing_dask or backend == "dask" or address:
        return DaskExecutor(address, enclosing_dask, workers if workers > 0 else None, hooks, notices or Notices())
    if kind == "RayBackend" and granted_cores():
        found = LokyBackend()  # Ray's actors might wait for the very cores that the calling task holds.
    if isinstance(found, SequentialBackend):
        return InlineExecutor(1)
    cores = count_cores(workers)
    if getattr(found, "uses_threads", False):
        return JoblibExecutor(cores, found, None)
    if not isinstance(found, LokyBackend | MultiprocessingBackend):
        return JoblibExecutor(found.effective_n_jobs(workers), found, hooks)
    if confined or multiprocessing.current_process().daemon or (cores == 1 and not may_crash):
        return InlineExecutor(cores)
    initializer, arguments = found.backend_kwargs.get("initializer"), found.backend_kwargs.get("initargs", ())
    return ProcessExecutor(cores, may_crash or keep_unopened, initializer and partial(initializer, *arguments))


def count_cores(workers: int | None) -> int:
    """The cores that a worker count stands for. None and -1 are all that are usable, -2 all but one."""
    return workers if workers and workers > 0 else max(usable_cores() + 1 + (workers or -1), 1)


def in_threads(executor: Executor) -> Executor:
    """Close an executor of local processes, and return one with as many threads. Any other is returned as it is."""
    if not isinstance(executor, ProcessExecutor):
        return executor
    executor.close()
    return JoblibExecutor(executor.cores, ThreadingBackend(), None)


class JoblibExecutor(Executor):
    """Runs tasks on a joblib backend. `hooks` is None for one whose workers are threads of this process."""

    def __init__(self, cores: int, backend: Any, hooks: WorkerHooks | None) -> None:
        super().__init__(cores)
        self._backend, self._hooks = backend, hooks

    def _run(self, queue: Iterator[Running], on_death: OnDeath) -> Completions:
        first = list(itertools.islice(queue, self.cores))
        calls = (
            joblib.delayed(_call)(one.number, pack(one.task) if self._hooks else one.task, one.state, self._hooks)
            for one in itertools.chain(first, queue)
        )
        streams = getattr(self._backend, "supports_return_generator", False)
        settings = {"batch_size": 1, "return_as": "generator_unordered" if streams else "list"}
        try:
            self._share_spare_cores()
            for finished in joblib.Parallel(self.cores, self._backend, **settings)(calls):
                yield finished
                self._share_spare_cores()
        finally:
            for running in list(self._running.values()):
                running.state.stop()  # joblib cannot end a thread, which would go on writing after a failure.

    def _share_spare_cores(self) -> None:
        running = list(self._running.values())
        if self._hooks is None and len(running) < self.cores:
            self._share_cores(running)


def _call(number: int, task: Task[Any] | bytes, state: TaskState, hooks: WorkerHooks | None) -> tuple[int, Any, int]:
    if hooks:
        hooks.check(f"a worker on {platform.node()}")
    with state.in_use():
        return number, (unpack(task) if isinstance(task, bytes) else task)(state), state.done


def _find_backend(name: str | None) -> tuple[Any, int | None]:
    """The backend that is named or else enclosing, and the `n_jobs` of an enclosing `joblib.parallel_config`."""
    backend, jobs = get_active_backend()
    if name is None:
        return backend, jobs
    known = sorted({*joblib.parallel.BACKENDS, *joblib.parallel.EXTERNAL_BACKENDS})
    if name not in known:
        raise UsageError(f"--backend cannot be {name!r}. Choose from: {', '.join(known)}.")
    try:
        with joblib.parallel_config(name):
            return get_active_backend()[0], jobs
    except (ImportError, ValueError) as error:
        raise UsageError(f"--backend {name} cannot be used: {error}") from error
