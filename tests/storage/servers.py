"""Servers on loopback that behave as real services and networks do."""

import io
import select
import socket
import threading
from contextlib import suppress
from typing import Any, NamedTuple

from tests.loopback import LoopbackServer, QuietHandler


class Request(NamedTuple):
    method: str
    path: str
    headers: Any
    body: bytes


class Scripted(LoopbackServer):
    """`answer(request)` gives a status, headers and a body. A body that is not bytes is sent piece by piece."""

    def __init__(self, answer, tls=None):
        super().__init__(_ScriptedHandler)
        self.answer, self.seen, self.connections = answer, [], 0
        if tls:
            self.socket, self.url = tls.wrap_socket(self.socket, server_side=True), self.url.replace("http", "https")

    def process_request(self, *arguments):
        self.connections += 1
        super().process_request(*arguments)


def ranged(request, data, **headers):
    """The answer of a server that honours ranges."""
    if "Range" not in request.headers:
        return 200, headers, data
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    if first >= len(data):
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    part = data[first : last + 1]
    return 206, {**headers, "Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}, part


def unchunked(stream):
    body = b""
    while size := int(stream.readline(), 16):
        body += stream.read(size + 2)[:-2]
    while stream.readline().strip():
        pass
    return body


class _ScriptedHandler(QuietHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Transfer-Encoding"] == "chunked":
            body = unchunked(self.rfile)
        if self.headers["Content-Encoding"] == "aws-chunked":
            body = unchunked(io.BytesIO(body))
        self.server.seen.append(request := Request(self.command, self.path, self.headers, body))
        status, headers, body = self.server.answer(request)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body), **headers} if isinstance(body, bytes) else headers).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in () if self.command == "HEAD" else [body] if isinstance(body, bytes) else body:
            self.wfile.write(piece)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def do_CONNECT(self):
        """As a proxy does, but only ever to the loopback port that is named."""
        self.server.seen.append(Request(self.command, self.path, self.headers, b""))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as target, suppress(OSError):
            self.send_response_only(200)
            self.end_headers()
            ends = {self.connection: target, target: self.connection}
            while data := (source := select.select(list(ends), [], [])[0][0]).recv(1 << 16):
                ends[source].sendall(data)
        self.close_connection = True


class NarrowLink:
    """Lets replies through a few bytes at a time, one piece for each `seconds`, however many share it."""

    def __init__(self, piece, seconds):
        self._piece, self._seconds, self._lock, self._never = piece, seconds, threading.Lock(), threading.Event()

    def carry(self, status, headers, body):
        def pieces():
            for start in range(0, len(body), self._piece):
                with self._lock:
                    self._never.wait(self._seconds)
                yield body[start : start + self._piece]

        return status, {**headers, "Content-Length": len(body)}, pieces()
