"""Measured rates, and the cache state that they were measured in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_low
from time import perf_counter

from shardkit.storage.page_cache import cached_share, evict

_MOST_CACHED_WHEN_COLD = 0.02
_MOST_REPEATS = 5


@dataclass(frozen=True, order=True)
class Rate:
    samples_per_second: float
    bytes_per_second: float

    @classmethod
    def of(cls, samples: float, size: float, seconds: float) -> "Rate":
        return cls(samples / seconds, size / seconds)


class Cache:
    """The page cache of the files under test. Remote files, which have none here, give no paths."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self.doubt: str | None = None
        """Why a cold measurement may not have been cold."""

    def empty(self) -> None:
        evict(self._paths)
        share = cached_share(self._paths)
        if share is None:
            self.doubt = "this system does not show whether the files left the page cache"
        elif share > _MOST_CACHED_WHEN_COLD:
            self.doubt = f"{share:.0%} of the data stayed in memory (a RAM disk, or another process reading it)"


def typical(measure: Callable[[float], Rate], seconds: float) -> Rate:
    """The median of as many runs as fit in the time, each told how much is left. Large data takes one run."""
    deadline, rates = perf_counter() + seconds, []
    while True:
        began = perf_counter()
        rates.append(measure(deadline - began))
        now = perf_counter()
        if len(rates) == _MOST_REPEATS or now + (now - began) > deadline:
            return median_low(rates)
