"""Threads that work ahead of the consumer, within a budget of bytes, and hand results over in order."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from shardkit.errors import LoaderError
from shardkit.parallel.background import stop_when
from shardkit.read.fetch import IDLE, StageTimer
from shardkit.storage.ranges import Arrivals

UNKNOWN_SIZE = 2**60
"""The size of a job that cannot be foreseen. Only two such are held at once."""

_JOBS_AHEAD = 6  # Enough to ride out jitter. More only cools the processor's cache, unless threads would idle.
_FREE_WORKING_BYTES = 128 << 20  # Ordinary tasks always fit in this, so a small budget does not stop the threads.
_LOOK_SECONDS = 0.25  # A Ctrl-C that comes just before a wait begins is not seen until it ends.
_JOIN_SECONDS = 3.0
_LEAVING_SECONDS = 1.0


class ReadTask(NamedTuple):
    """A part of a job, which any thread may run."""

    run: Callable[[], None]
    working: int
    """Bytes needed only while it runs."""


class BatchWork(Protocol):
    """A job: tasks that may run at the same time, and a result that holds `size` bytes."""

    tasks: list[ReadTask]

    @property
    def size(self) -> int: ...

    def finish(self) -> Any:
        """Called once all tasks are done, by the thread that did the last."""


def run_alone(job: BatchWork) -> Any:
    """Do a whole job in the calling thread."""
    tasks, job.tasks = job.tasks, []  # They refer to the job, and the cycle would hold the batch's memory.
    for task in tasks:
        task.run()
    return job.finish()


def leave_if_exiting() -> None:
    """End a daemon thread without a traceback if the program is exiting, which stops a Loader's threads and workers."""
    keeps_running = any(thread.is_alive() and not thread.daemon for thread in threading.enumerate())
    if threading.current_thread().daemon and not (keeps_running or threading.main_thread().is_alive()):
        raise SystemExit


@dataclass
class _Flight:
    """A job that has been admitted, until its result is taken."""

    job: BatchWork | None
    task_count: int = 0
    remaining: int = 0
    size: int = 0
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class Prefetcher:
    """Runs jobs in threads. Those also draw the jobs from `jobs`, so the consumer does none of the work."""

    def __init__(
        self,
        jobs: Iterator[BatchWork],
        threads: int,
        memory: int,
        timeout: float | None,
        start_thread: Callable[[], StageTimer],
        useful_threads: Callable[[], int] | None = None,
    ) -> None:
        """`useful_threads` says how many of the threads should be at work just now."""
        self.clocks: list[StageTimer] = []
        self._jobs, self._memory, self._timeout = jobs, memory, timeout
        lock = threading.RLock()
        self._work, self._progress = threading.Condition(lock), threading.Condition(lock)
        self._flights: deque[_Flight] = deque()
        self._tasks: deque[tuple[_Flight, ReadTask]] = deque()
        self._waiting: BatchWork | None = None
        self._may_plan = True
        self._handed_over: list[int] = []
        """The size of the result that the consumer is working on, which counts until it asks for the next."""
        self._useful_threads = useful_threads or (lambda: threads)
        self._running = self._working = 0
        self._closed = False
        self._process = os.getpid()
        self._threads = [
            threading.Thread(target=self._serve, args=(start_thread,), name=f"shardkit-reader-{number}", daemon=True)
            for number in range(threads)
        ]

    def start(self) -> None:
        _started.add(self)
        _consumers.add(threading.current_thread())
        leave_if_exiting()
        for thread in self._threads:
            thread.start()

    def take(self) -> Any:
        """The next job's result. A job's error is raised when its turn comes."""
        with self._progress:
            self._handed_over = []
            self._wake_one()
            asked = perf_counter()
            while not (self._flights and self._flights[0].done):
                if self._closed:
                    leave_if_exiting()
                    raise LoaderError("The reading threads have been stopped.")
                self._progress.wait(min(self._patience(asked), _LOOK_SECONDS))
            flight = self._flights.popleft()
            self._handed_over = [flight.size]
        if flight.error is not None:
            raise flight.error
        return flight.result

    def close(self) -> None:
        """Stop the threads. One that is stuck in a read or a transform ends when that returns."""
        _started.discard(self)
        if self._closed or os.getpid() != self._process:
            return
        with self._work:
            self._closed = True
            self._flights.clear()
            self._tasks.clear()
            self._jobs = iter(())
            self._drop_waiting()
            self._work.notify_all()
            self._progress.notify_all()
        deadline = perf_counter() + _JOIN_SECONDS
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - perf_counter()))

    def _patience(self, asked: float) -> float:
        """How much longer to wait. Raises once no thread has moved and no byte has come for the whole timeout."""
        if self._timeout is None:
            return float("inf")
        moves = [asked, *(clock.since for clock in self.clocks)]
        if any(clock.stage in ("read", "index") for clock in self.clocks):
            moves.append(Arrivals.latest)
        left = max(moves) + self._timeout - perf_counter()
        if left > 0:
            return left
        stuck = [clock for clock in self.clocks if clock.stage != IDLE]
        doing = "; ".join(sorted({f"{c.stage} of {c.subject}" if c.subject else c.stage for c in stuck})[:3])
        raise LoaderError(
            f"No data arrived for {self._timeout:g} s. Still waiting for: {doing or 'the threads to start'}. "
            "If that is only slow, raise IOOptions(timeout=...)."
        )

    def _serve(self, start_thread: Callable[[], StageTimer]) -> None:
        stop_when(lambda: self._closed)
        clock = start_thread()
        self.clocks.append(clock)
        while self._serve_one(clock):
            clock.enter(IDLE)

    def _serve_one(self, clock: StageTimer) -> bool:
        with self._work:
            while True:
                if self._closed:
                    return False
                self._admit()
                if self._may_plan and self._waiting is None:
                    self._may_plan, claimed = False, None
                    self._running += 1
                    if self._tasks:
                        self._wake_one()
                    break
                if claimed := self._claim():
                    break
                self._work.wait()
        if claimed:
            self._run(*claimed)
        else:
            clock.enter("index")
            self._plan()
        with self._work:
            self._running -= 1
        return True

    def _admit(self) -> None:
        """Queue the tasks of the job that is planned and waiting, if the budget has room for it."""
        job = self._waiting
        if job is None:
            return
        if len(self._flights) + len(self._handed_over) >= 2:
            enough_work = sum(flight.task_count for flight in self._flights) >= 2 * self._useful_threads()
            if self._held() + job.size > self._memory or (len(self._flights) >= _JOBS_AHEAD and enough_work):
                return
        flight = _Flight(job, len(job.tasks), len(job.tasks), job.size)
        self._flights.append(flight)
        self._tasks.extend((flight, task) for task in job.tasks)
        self._drop_waiting()

    def _drop_waiting(self) -> None:
        """A job's tasks refer to it, and that cycle would hold its memory and mappings until a collection."""
        if self._waiting is not None:
            self._waiting.tasks, self._waiting = [], None

    def _wake_one(self) -> None:
        if self._running < self._useful_threads():
            self._work.notify()

    def _held(self) -> int:
        return sum(self._handed_over) + sum(flight.size for flight in self._flights)

    def _claim(self) -> tuple[_Flight, ReadTask] | None:
        if not self._tasks or self._running >= self._useful_threads():
            return None
        needed = self._working + self._tasks[0][1].working
        if self._working and needed > _FREE_WORKING_BYTES and needed > self._memory - self._held():
            return None
        self._running, self._working = self._running + 1, needed
        if len(self._tasks) > 1:
            self._wake_one()
        return self._tasks.popleft()

    def _plan(self) -> None:
        try:
            job = next(self._jobs, None)
        except BaseException as error:
            with self._progress:
                self._flights.append(_Flight(None, done=True, error=error))
                self._progress.notify()
            return
        with self._work:
            self._waiting, self._may_plan = job, job is not None
            if self._closed:
                self._drop_waiting()

    def _run(self, flight: _Flight, task: ReadTask) -> None:
        job = flight.job
        if job is None:  # Another of its tasks has failed.
            with self._work:
                self._working -= task.working
            return
        try:
            try:
                task.run()
            finally:
                with self._work:
                    self._working -= task.working
            with self._work:
                flight.remaining -= 1
                if flight.remaining or flight.done:
                    return
            result, error = job.finish(), None
        except BaseException as raised:
            result, error = None, raised
        with self._progress:
            if not flight.done:
                flight.result, flight.error, flight.size, flight.job, flight.done = result, error, job.size, None, True
                self._progress.notify()


_started: set[Prefetcher] = set()
_consumers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """Stop the threads, and give their consumers time to leave: one inside native code at exit aborts the process."""
    for prefetcher in _started.copy():
        prefetcher.close()
    deadline = perf_counter() + _LEAVING_SECONDS
    for thread in threading.enumerate():
        if thread.daemon and thread in _consumers:
            with suppress(AssertionError, RuntimeError):  # A thread that Python did not start cannot be joined.
                thread.join(max(0, deadline - perf_counter()))
