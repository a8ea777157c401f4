"""Works on one task's items with the threads that the task is granted, and delivers the results in order."""

import threading
import time
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

from shardkit.parallel.executor import TaskState

T = TypeVar("T")

MAX_WAITING_BYTES = 32 << 20
_MAX_WAITING = 64  # Results. Each may hold an open file.
_CHEAPEST_SHARED = 150e-6  # Seconds. Cheaper items only make threads queue for the interpreter's lock.
_SLOW_IN_A_ROW = 8  # A longer task starts its threads after this many items in a row that were worth sharing.
_FEW = 256  # A task of no more items starts its threads at once, since each item may take an hour.


def in_order(
    work: Callable[[int], T],
    count: int,
    state: TaskState,
    size_of: Callable[[T], int],
    threaded: bool = True,
    first: int = 0,
) -> Generator[T]:
    """Yield `work(first)` and so on up to `count`, keeping `state.threads` busy, the consumer's thread among them.

    `size_of` gives a result's bytes, to limit the work done ahead. Unless `threaded`, none is done ahead.
    """
    slow = 0
    for number in range(first, count):
        if threaded and state.threads > 1 and (count <= _FEW or slow >= _SLOW_IN_A_ROW):
            yield from _Team(work, number, count, state, size_of).results()
            return
        state.current, started = number, time.perf_counter()
        result = work(number)
        slow = slow + 1 if time.perf_counter() - started > _CHEAPEST_SHARED else 0
        yield result


class _Team(Generic[T]):
    """The consumer and its helper threads, each of which claims the next item whenever there is room."""

    def __init__(
        self, work: Callable[[int], T], first: int, count: int, state: TaskState, size_of: Callable[[T], int]
    ) -> None:
        self._work, self._count, self._state, self._size_of = work, count, state, size_of
        self._next = first
        self._waiting: dict[int, tuple[T | Exception, int]] = {}
        self._waiting_bytes = 0
        self._changed = threading.Condition()
        self._helpers: list[threading.Thread] = []

    def results(self) -> Generator[T]:
        try:
            for number in range(self._next, self._count):
                while len(self._helpers) < min(self._state.threads, self._count - number) - 1:
                    helper = threading.Thread(target=self._help, name="shardkit-decode", daemon=True)
                    helper.start()
                    self._helpers.append(helper)
                yield self._result(number)
        except KeyboardInterrupt:
            self._helpers.clear()  # Do not keep the user waiting for the end of a long item.
            raise
        finally:
            with self._changed:
                self._count = 0
                self._changed.notify_all()
            for helper in self._helpers:
                helper.join()

    def _result(self, number: int) -> T:
        """Wait for a result, working on later items meanwhile."""
        while (claimed := self._claim(unless=lambda: number in self._waiting)) is not None:
            self._run(claimed)
        with self._changed:
            result, size = self._waiting.pop(number)
            self._waiting_bytes -= size
            self._changed.notify_all()
        if isinstance(result, Exception):
            raise result
        return result

    def _help(self) -> None:
        while (claimed := self._claim(unless=lambda: self._next >= self._count)) is not None:
            try:
                self._run(claimed)
            except BaseException as error:  # Such as sys.exit() in a transform, which would leave the consumer waiting.
                self._put(claimed, RuntimeError(f"a decoding thread was ended by {error!r}"), 0)

    def _claim(self, unless: Callable[[], bool]) -> int | None:
        """The number of the next item, once there is room for its result."""
        with self._changed:
            self._changed.wait_for(lambda: unless() or self._has_room())
            if unless():
                return None
            self._next += 1
            return self._next - 1

    def _has_room(self) -> bool:
        return (
            self._next < self._count and self._waiting_bytes < MAX_WAITING_BYTES and len(self._waiting) < _MAX_WAITING
        )

    def _run(self, number: int) -> None:
        try:
            result = self._work(number)
            self._put(number, result, self._size_of(result))
        except Exception as error:
            self._put(number, error, 0)

    def _put(self, number: int, result: T | Exception, size: int) -> None:
        with self._changed:
            self._waiting[number] = result, size
            self._waiting_bytes += size
            self._changed.notify_all()
