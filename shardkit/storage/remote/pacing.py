"""How many requests go to a server at once, and when one that failed is tried again.

The retries are a short loop because `tenacity` draws its jitter from the global generator, which users seed.
"""

import random
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from time import monotonic
from traceback import walk_stack
from typing import TypeAlias, TypeVar

from shardkit.errors import ShardkitError
from shardkit.parallel.background import check_stop, pause, wait_for
from shardkit.storage.remote.failures import BusyError, is_final, remote_error, requested_pause
from shardkit.storage.urls import origin_of
from shardkit.text import Notices

MOST_AT_ONCE = 64
_FIRST_AT_ONCE = 8
_LONGEST_PAUSE = 30.0
_BETWEEN_NOTICES = 60.0
Reply = TypeVar("Reply")
_Turn: TypeAlias = "threading.Lock"
"""Released when its request may run. An Event would be ten objects for the garbage collector to go through."""
_jitter = random.SystemRandom()


@dataclass(frozen=True)
class Patience:
    """A request's limits. Times are in seconds."""

    stall: float = 30.0
    """How long an attempt may go without progress."""
    attempts: int = 7
    first_pause: float = 0.1
    """Doubles with each attempt."""
    busy: float = 900.0
    """How long a server may turn the request away as busy. Those attempts are not counted."""
    silent: float = 3.0
    """How long to wait for a busy server without a notice."""

    @lru_cache(16)  # noqa: B019
    def within(self, timeout: float | None) -> "Patience":
        """Shorter limits, so that a request fails and names its cause before a Loader's `timeout` ends."""
        if not timeout:
            return self
        return replace(self, stall=min(self.stall, timeout / 8), busy=min(self.busy, timeout * 0.95))


USUAL = Patience()
BRIEF = Patience(stall=2.0, attempts=1, busy=0.0)
"""For tidying up, which nobody wants to wait for."""


def is_giving_up() -> bool:
    """Whether this thread is tidying up after Ctrl-C, or after a server stayed busy.

    It is not if the program has caught that exception itself, and starts new work from its `except` clause.
    """
    error = sys.exception()
    if not isinstance(error, KeyboardInterrupt | BusyError) or error.__traceback__ is None:
        return False
    is_handled_here = error.__traceback__.tb_frame.f_globals.get("__name__", "").startswith("shardkit.")
    return is_handled_here or any(frame.f_code.co_name == "__exit__" for frame, _ in walk_stack(sys._getframe()))


class Pace:
    """Gives one server's requests their turns, in order.

    One more may run at once after each quick reply, one fewer after a slow one, and half as many after a stall or a
    busy answer.
    """

    def __init__(self) -> None:
        self.at_once = _FIRST_AT_ONCE
        self._lock = threading.Lock()
        self._running: set[_Turn] = set()
        self._waiting: deque[_Turn] = deque()
        self._halved = self._succeeded = self._resume = self._next_notice = -float("inf")

    def retried(self, url: str, action: str, attempt: Callable[[], Reply], patience: Patience) -> Reply:
        """Try again, ever more slowly, after any failure that may pass. A stall counts as two failures."""
        failures, refusals, busy_since, turn = 0, 0, None, threading.Lock()
        try:
            while True:
                if turn not in self._running:
                    self._await(turn, is_retry=bool(failures or refusals))
                while 0 < (held := self._resume - monotonic()) <= patience.busy:  # A longer one ends in an error.
                    pause(held)
                began = monotonic()
                try:
                    return self._observed(attempt, patience.stall)
                except (ShardkitError, CancelledError):
                    raise
                except Exception as error:
                    if (asked := requested_pause(error)) is None:
                        failures += 2 if isinstance(error, TimeoutError) else 1
                        seconds = _backoff(patience, failures)
                        gives_up = failures >= patience.attempts or is_final(error)
                    else:
                        refusals, busy_since = refusals + 1, busy_since or monotonic()
                        left = busy_since + patience.busy - monotonic()
                        seconds = max(asked, min(_backoff(patience, refusals), left))
                        if not (gives_up := asked >= left):
                            self._hold_back(url, asked, left - seconds <= patience.busy - patience.silent, left)
                    if gives_up:
                        raise remote_error(url, action, error) from None
                # Make way if the server is only crowded. If it is down, all who wait would have to fail first.
                if asked is not None or self._succeeded > began:
                    self._end(turn)
                pause(seconds)
        finally:
            self._end(turn)

    def _observed(self, attempt: Callable[[], Reply], stall: float) -> Reply:
        """Make an attempt, and let its outcome change how many may run at once."""
        check_stop()
        began, change = monotonic(), 0
        try:
            reply = attempt()
            self._succeeded = now = monotonic()
            change = 1 if now - began < stall / 8 else -1 if now - began > stall / 3 else 0
            return reply
        except Exception as error:
            # Requests that set out together fail together, which is one sign, not many.
            if began > self._halved and (isinstance(error, TimeoutError) or requested_pause(error) is not None):
                self._halved, change = monotonic(), -(self.at_once // 2)
            raise
        finally:
            with self._lock:
                self.at_once = min(max(self.at_once + change, 1), MOST_AT_ONCE)

    def _hold_back(self, url: str, asked: float, is_long: bool, left: float) -> None:
        """Keep all requests from a busy server for as long as it has asked, and say so if the wait is long."""
        with self._lock:
            self._resume = max(self._resume, monotonic() + asked)
            if not is_long or monotonic() < self._next_notice:
                return
            self._next_notice = monotonic() + _BETWEEN_NOTICES
        wait = f"{asked:.0f} s, as it asks" if asked else f"up to {left:.0f} s"
        Notices().add(f"{origin_of(url)}: the server is busy or limits requests. Waiting {wait}.")

    def _await(self, turn: _Turn, is_retry: bool) -> None:
        turn.acquire(blocking=False)
        with self._lock:
            self._waiting.insert(0 if is_retry else len(self._waiting), turn)
            self._admit()
        wait_for(partial(turn.acquire, True))

    def _end(self, turn: _Turn) -> None:
        with self._lock:
            self._running.discard(turn)
            if turn in self._waiting:
                self._waiting.remove(turn)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self.at_once:
            self._running.add(turn := self._waiting.popleft())
            turn.release()


def _backoff(patience: Patience, failures: int) -> float:
    return min(patience.first_pause * 2 ** min(failures - 1, 30), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
