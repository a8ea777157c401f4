"""What an executor and a task are, and the executor that runs tasks in the calling thread."""

import ctypes
import pickle
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import cloudpickle
from threadpoolctl import ThreadpoolController

from shardkit.errors import ShardkitError, UsageError

T = TypeVar("T")
WAIT_SECONDS = 0.2
"""The longest single wait for a result. A signal that another thread receives does not end a wait."""


class TaskState(ctypes.Structure):
    """The numbers that a running task and its executor exchange. As a C struct, it can lie in shared memory."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("threads", "done", "current"))
    threads: int
    """How many threads the task may keep busy. It rises as other tasks end, and 0 tells the task to stop."""
    done: int
    """How many of its items the task has finished."""
    current: int
    """The number of the item that the task is working on, or -1. It is not kept up while several threads work."""
    _in_use = False

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.threads, self.done, self.current = 1, 0, -1

    def check(self) -> None:
        """Raise if the task has been told to stop."""
        if not self.threads:
            raise CancelledError

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds a task that runs in a thread, so that `stop` can wait for it."""
        self._in_use = True
        try:
            self.check()
            yield
        finally:
            self._in_use = False

    def stop(self) -> None:
        """Tell the task to stop at its next item, and wait until it has."""
        self.threads = 0
        while self._in_use:
            time.sleep(0.005)


Task = Callable[[TaskState], T]
"""Work that can be pickled and is safe to repeat."""


class Death(NamedTuple):
    """The end of a worker while it ran a task."""

    times: int
    """How often this task has lost its worker, this time included."""
    item: int
    """The task's `current` item at that moment."""
    cause: str | None = None
    """The signal or exit status. None on a Dask cluster, which does not tell."""
    crashed: bool = False
    """Whether the worker crashed, as opposed to being killed from outside."""


OnDeath = Callable[[Any, Death], None]
"""Called with a task whose worker died. It returns to have the task run again, or raises to end all tasks."""


def _give_up(task: Task[Any], death: Death) -> None:
    raise ShardkitError(f"A worker died ({death.cause or 'cause unknown'}). If memory ran out, use fewer --workers.")


@dataclass
class Running:
    """A task that has been handed out and has not finished."""

    number: int
    task: Task[Any]
    state: TaskState = field(default_factory=TaskState)
    deaths: int = 0


Completions = Generator[tuple[int, Any, int]]
"""For each task as it finishes: its number, its result, and how many items it did."""


@lru_cache(1)
def _thread_pools(imported_modules: int) -> ThreadpoolController:
    """The BLAS and OpenMP libraries in this process. The search is slow, so only an import has it repeated."""
    return ThreadpoolController()


class Executor(ABC):
    """Runs tasks, keeping at most `cores` busy."""

    def __init__(self, cores: int) -> None:
        self.cores = cores
        self._running: dict[int, Running] = {}
        self._finished_items = 0

    def map(self, tasks: Iterable[Task[T]], on_death: OnDeath = _give_up) -> Generator[T]:
        """Yield the tasks' results in order. A failure, or closing the generator, stops the tasks still running."""
        self._running, results, upcoming = {}, {}, 0
        pools = _thread_pools(len(sys.modules))
        with pools.limit(limits=1), closing(self._run(self._hand_out(tasks), on_death)) as finished:
            for number, result, items in finished:
                del self._running[number]
                self._finished_items += items
                results[number] = result
                while upcoming in results:
                    yield results.pop(upcoming)
                    upcoming += 1

    def items_done(self) -> int:
        """How many items all tasks so far have finished. Any thread may ask."""
        return self._finished_items + sum(running.state.done for running in list(self._running.values()))

    def close(self) -> None:  # noqa: B027
        """End the executor's own processes and connections. A later `map` starts new ones."""

    @abstractmethod
    def _run(self, queue: Iterator[Running], on_death: OnDeath) -> Completions:
        """Run the tasks in any order. However the generator ends, it leaves none running."""

    def _hand_out(self, tasks: Iterable[Task[Any]]) -> Iterator[Running]:
        for number, task in enumerate(tasks):
            self._running[number] = Running(number, task)
            yield self._running[number]

    def _share_cores(self, among: list[Running]) -> None:
        """Tell each task how many threads to use. After a death it gets one, so that the item at fault is known."""
        for rank, running in enumerate(among):
            share = len(range(rank, self.cores, len(among)))
            running.state.threads = 1 if running.deaths else share


class InlineExecutor(Executor):
    """Runs one task at a time in the calling thread, and lets it use all the cores through threads."""

    def _run(self, queue: Iterator[Running], on_death: OnDeath) -> Completions:
        for running in queue:
            running.state.threads = self.cores
            yield running.number, running.task(running.state), running.state.done


def pack(task: Task[Any]) -> bytes:
    """Pickle a task here, rather than leave it to a pool, so that a failure gets a clear message."""
    try:
        return cloudpickle.dumps(task)
    except Exception as error:
        raise _cannot_travel(error) from error


def unpack(packed: bytes) -> Task[Any]:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise _cannot_travel(error) from error


def _cannot_travel(error: Exception) -> UsageError:
    return UsageError(
        f"The source or transform cannot be sent to a worker process ({type(error).__name__}: {error}). "
        'Have it open its files on first use, or pass workers=1 or backend="threading".'
    )
