"""Loading remote samples before they are wanted, so that a core does not wait out each round trip."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from shardkit.sources.protocol import ImageFile, Sample, Source, Volume

_MOST_SAMPLES = 16
_MOST_BYTES = 64 << 20


class ReadAhead:
    """For numbers that are asked for once each, in roughly increasing order, by any threads."""

    def __init__(self, source: Source, wanted: Callable[[int], bool]) -> None:
        self._source, self._wanted = source, wanted
        self._threads = ThreadPoolExecutor(_MOST_SAMPLES, "shardkit-download")
        self._lock = threading.Lock()
        self._started: dict[int, Future[Sample]] = {}
        self._next = self._largest = 0

    def load(self, number: int) -> Sample:
        with self._lock:
            ahead = min(_MOST_SAMPLES, _MOST_BYTES // self._largest) if self._largest else 0
            stop = max(self._next, min(number + 1 + ahead, len(self._source)))
            for later in filter(self._wanted, range(self._next, stop)):
                self._started[later] = self._threads.submit(self._source.load, later)
            self._next = stop
            started = self._started.pop(number)
        sample = started.result()
        self._largest = max(self._largest, 1, sum(map(_size_of, sample.values())))
        return sample

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _size_of(value: object) -> int:
    value = value.data if isinstance(value, ImageFile) else value.voxels if isinstance(value, Volume) else value
    return value.nbytes if isinstance(value, np.ndarray) else len(value) if isinstance(value, bytes | str) else 0
