"""A remote file as a seekable stream."""

import io
from typing import IO, Any

from shardkit.storage.endpoint import Endpoint

_LEAST_AHEAD = 64 << 10
_MOST_AHEAD = 8 << 20
_LARGEST_FETCHED_WHOLE = 1 << 20


def open_stream(endpoint: Endpoint, url: str, size: int) -> IO[bytes]:
    return io.BufferedReader(_Stream(endpoint, url, size))


class _Stream(io.RawIOBase):
    """Requests grow while reading goes straight on, and are small again after a jump."""

    def __init__(self, endpoint: Endpoint, url: str, size: int) -> None:
        self._endpoint, self._url, self._size = endpoint, url, size
        self._position = self._start = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readall(self) -> bytes:
        data = self._get(self._position, self._size - self._position)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        if self._position >= self._size or not len(out):
            return 0
        if not self._start <= self._position < self._start + len(self._held):
            self._fetch(len(out))
        data = memoryview(self._held)[self._position - self._start :][: len(out)]
        out[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, wanted: int) -> None:
        ahead = 4 * len(self._held) if self._position == self._start + len(self._held) else 0
        start, length = self._position, min(max(wanted, ahead, _LEAST_AHEAD), _MOST_AHEAD)
        if self._size <= _LARGEST_FETCHED_WHOLE:
            start, length = 0, self._size
        self._start, self._held = start, self._get(start, length)

    def _get(self, offset: int, length: int) -> bytes:
        length = max(0, min(length, self._size - offset))
        return self._endpoint.run(self._endpoint.get(self._url, offset, length, self._size))
