"""Threads for work that mostly waits. Unlike a ThreadPoolExecutor's, it can be stopped, and never delays an exit."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, InvalidStateError
from contextlib import suppress
from functools import partial
from time import monotonic, sleep
from typing import Any, TypeVar

LOOK_SECONDS = 0.1
_IDLE_SECONDS = 5.0
Result = TypeVar("Result")
_own = threading.local()


class Background(Executor):
    """Runs calls in order, on up to `most` threads that come and go with the work."""

    def __init__(self, most: int) -> None:
        self._most, self._threads, self._idle = most, 0, 0
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._unfinished: set[Future[Any]] = set()
        self._added = threading.Condition()  # Its lock is reentrant, as the garbage collector may need.

    def submit(self, call: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        """Cancelling the future also ends a call that has begun, at its next `check_stop`, `pause` or `wait_for`."""
        future: Future[Result] = Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        with self._added:
            self._calls.append((future, partial(call, *arguments, **options)))
            self._added.notify()
            if is_needed := len(self._calls) > self._idle and self._threads < self._most:
                self._threads += 1
        if is_needed:
            threading.Thread(target=self._serve, name="shardkit-background", daemon=True).start()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = True) -> None:
        """Cancel all that is unfinished, whatever the arguments, and wait for none of it."""
        for future in self._unfinished.copy():
            future.cancel()

    def _serve(self) -> None:
        while True:
            with self._added:
                self._idle += 1
                self._added.wait_for(lambda: self._calls, _IDLE_SECONDS)
                self._idle -= 1
                if not self._calls:
                    self._threads -= 1
                    return
                work = self._calls.popleft()
            _run(*work)
            del work  # Or an idle thread would keep the result's memory.


def _run(future: Future[Result], call: Callable[[], Result]) -> None:
    stop_when(future.cancelled)
    with suppress(InvalidStateError):  # It was cancelled meanwhile.
        try:
            check_stop()
            result = call()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
    del _own.is_stopped


def stop_when(is_stopped: Callable[[], bool]) -> None:
    """Have this thread's waits end with CancelledError once `is_stopped` says so."""
    _own.is_stopped = is_stopped


def check_stop() -> None:
    """Raise CancelledError if this thread runs a call that has been cancelled."""
    if getattr(_own, "is_stopped", bool)():
        raise CancelledError


def wait_for(has_happened: Callable[[float], object]) -> None:
    """Call something like `Event.wait` until it returns true."""
    while not has_happened(LOOK_SECONDS):
        check_stop()


def result_of(future: Future[Result]) -> Result:
    """`future.result()`, as a wait that can be stopped."""
    while not future.done():
        with suppress(TimeoutError):
            future.exception(LOOK_SECONDS)
        check_stop()
    return future.result()


def pause(seconds: float) -> None:
    end = monotonic() + seconds
    while (left := end - monotonic()) > 0:
        check_stop()
        sleep(min(left, LOOK_SECONDS))
