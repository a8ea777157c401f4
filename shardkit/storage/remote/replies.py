"""One HTTP reply, read from any source of bytes."""

import io
import re
from collections.abc import Callable
from http.client import HTTPException, HTTPMessage, HTTPResponse, RemoteDisconnected, parse_headers
from time import perf_counter
from typing import Any

from shardkit.parallel.background import check_stop
from shardkit.storage.ranges import Arrivals

_STATUS_LINE = re.compile(r"HTTP/1\.(\d) +([1-9]\d\d)\b *(.*)")
_LONGEST_HEAD = 1 << 20


class Reply(HTTPResponse):
    """`http.client` reads the body. The head is read here, since its email parser showed in the Loader's rate.

    `receive` is a `readinto`. `fields` has the headers, by their names in lower case.
    """

    def __init__(self, receive: Callable[[memoryview], int]) -> None:
        incoming: Any = _Incoming(receive)
        super().__init__(incoming)
        self.status, self._room = 100, _LONGEST_HEAD
        while self.status < 200:  # Such replies only announce the real one.
            if not (parts := _STATUS_LINE.match(first := self._line())):
                raise HTTPException(f"the server's reply is not HTTP, but begins with {first[:40]!r}")
            is_kept_unasked, self.status, self.reason = parts[1] != "0", int(parts[2]), parts[3]
            self._lines = list(iter(self._line, ""))
        self.fields: dict[str, str] = {}
        for name, _, value in (line.partition(":") for line in self._lines):
            self.fields.setdefault(name.lower(), value.strip(" \t"))
        self.chunked, self.chunk_left = self.fields.get("transfer-encoding", "").lower() == "chunked", None
        length = "0" if self.status in (204, 304) else self.fields.get("content-length", "")
        self.length = int(length) if length.isdecimal() and not self.chunked else None
        wish = self.fields.get("connection", "").lower()
        is_kept = "close" not in wish and (is_kept_unasked or "keep-alive" in wish)
        self.will_close = not is_kept or (self.length is None and not self.chunked)

    def info(self) -> HTTPMessage:
        """All headers, repeated ones too, for a CookieJar."""
        return parse_headers(io.BytesIO("\r\n".join(self._lines).encode("latin-1")))

    def _line(self) -> str:
        line = self.fp.readline(self._room)
        self._room -= len(line)
        if line.endswith(b"\n"):
            return line.decode("latin-1").rstrip("\r\n")
        if self._room:
            raise RemoteDisconnected("the server closed the connection without a reply")
        raise HTTPException("the headers of the server's reply do not end")


class _Incoming(io.RawIOBase):
    """Stands for the socket that HTTPResponse reads. Each arrival counts as progress, and is a chance to stop."""

    def __init__(self, receive: Callable[[memoryview], int]) -> None:
        self._receive = receive

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        check_stop()
        count = self._receive(buffer)
        Arrivals.latest = perf_counter()
        return count
