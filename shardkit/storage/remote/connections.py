"""urllib's handling of proxies, redirects and cookies, over connections that stay open.

urllib3 and aiohttp quote URLs again, which breaks signatures, and copy every byte on its way to the caller's buffer.
"""

import io
import os
import re
import socket
import ssl
import string
import struct
import sys
import urllib.request
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from importlib import import_module
from time import monotonic
from typing import Any, cast
from urllib.error import HTTPError
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

from shardkit.storage.remote.failures import AnswerError
from shardkit.storage.urls import origin_of

_IDLE_SECONDS = 15.0  # Routers forget a silent connection without a word.
_LARGEST_SKIPPED = 64 << 10
_LEAST_AWAITED = 256 << 10
_SESSION_BUFFER = 4 << 20  # With aiohttp's default, reading pauses and resumes for every packet.
_BARE_PERCENT = re.compile("%(?![0-9a-fA-F]{2})")
_PROXY_KEY = "Proxy-authorization"
_idle: dict[HTTPConnection, tuple[object, float]] = {}
"""Each one's route and last use. One table for all servers, so that many hosts do not use up the descriptors."""
_MOST_IDLE = 128


class Client:
    """Sends GET requests, from any number of threads."""

    def __init__(self) -> None:
        self._opener = urllib.request.OpenerDirector()
        plain = urllib.request.ProxyHandler, urllib.request.HTTPCookieProcessor, urllib.request.UnknownHandler
        for handler in (*plain, _Sender, _Redirects):
            self._opener.add_handler(handler())

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str], stall: float) -> Iterator[HTTPResponse]:
        """A reply of status 200, 206 or 416. It times out after `stall` seconds without a byte."""
        address, credentials = as_sent(url)
        try:
            reply = self._opener.open(urllib.request.Request(address, headers={**headers, **credentials}), None, stall)
        except HTTPError as error:
            raise OSError("the server redirects in a circle, or away from the web") from error
        try:
            yield _checked(reply)
        finally:
            _release(reply)


class SessionClient(Client):
    """Sends them through fsspec's aiohttp session instead, for settings that only it knows, such as `ssl`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str], stall: float) -> Iterator[HTTPResponse]:
        system, address = self._backend.system, as_sent(url)[0]
        address = origin_of(url) + address.removeprefix(origin_of(address))  # aiohttp takes the password from it.
        timeout = import_module("aiohttp").ClientTimeout(sock_connect=stall, sock_read=stall)
        options = {"read_bufsize": _SESSION_BUFFER, **system.kwargs, "headers": headers, "timeout": timeout}

        async def send() -> Any:
            return await (await system.set_session()).get(system.encode_url(address), **options)

        response = self._backend.run(send)
        try:
            with HTTPResponse(cast(socket.socket, _Relayed(response, self._backend.run))) as reply:
                reply.begin()
                yield _checked(reply)
        finally:
            system.loop.call_soon_threadsafe(response.release)


class _Relayed(io.RawIOBase):
    """An aiohttp response as the socket that HTTPResponse reads, so that both clients' replies get the same checks."""

    def __init__(self, response: Any, run: Callable[[Any], bytes]) -> None:
        lines = [b": ".join(pair) for pair in response.raw_headers if pair[0].lower() != b"transfer-encoding"]
        status = f"HTTP/1.1 {response.status} {response.reason}".encode(errors="replace")
        self._head, self._body, self._run = io.BytesIO(b"\r\n".join([status, *lines, b"\r\n"])), response.content, run

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._run(partial(self._body.read, len(buffer)))
        buffer[: len(data)] = data
        return len(data)


def _checked(reply: HTTPResponse) -> HTTPResponse:
    if reply.status not in (200, 206, 416):
        _skip_body(reply)
        raise AnswerError(reply.status, reply.reason, reply.headers)
    return reply


@contextmanager
def receiver(reply: Any) -> Iterator[Callable[[memoryview], int]]:
    """A `readinto` for the reply's body. Without TLS it waits in the kernel, and so takes the GIL only once."""
    sock: Any = hasattr(reply, "way") and reply.way[1].sock
    stall: float = sock and sock.gettimeout()
    if sys.platform != "linux" or type(sock) is not socket.socket or (reply.length or 0) < _LEAST_AWAITED:
        yield reply.readinto
        return

    def receive(out: memoryview) -> int:
        if head := early.readinto(out):
            return head
        try:
            count = sock.recv_into(out, min(len(out), reply.length), socket.MSG_WAITALL) if reply.length else 0
        except BlockingIOError:
            raise TimeoutError from None
        reply.length -= count
        return count

    early = io.BytesIO(reply.read1(len(reply.peek())))  # What came with the headers.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(stall), int(stall % 1 * 1e6)))
    sock.settimeout(None)
    yield receive
    sock.settimeout(stall)
    if not reply.length:
        reply.read()  # Marks its end.


@lru_cache(1024)
def as_sent(url: str) -> tuple[str, Mapping[str, str]]:
    """The URL with only what HTTP forbids quoted, and the header that takes the place of its `user:password@`."""
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    path = quote(_BARE_PERCENT.sub("%25", parts.path), "/%:@!$&'()*+,;=[]|", errors="surrogateescape")
    address = f"{parts.scheme}://{host if host.isascii() else host.encode('idna').decode()}"
    address = urljoin(address, path) if "./" in path and not path.startswith("//") else address + path
    query = quote(parts.query, string.punctuation, errors="surrogateescape")
    key = b64encode(unquote_to_bytes(user if ":" in user else f"{user}:")).decode()
    return f"{address}?{query}" if query else address, {"Authorization": f"Basic {key}"} if user else {}


class _Sender(urllib.request.BaseHandler):
    def http_open(self, request: Any) -> HTTPResponse:
        headers, tunnel = dict(request.header_items()), request._tunnel_host
        for_proxy = {_PROXY_KEY: headers.pop(_PROXY_KEY)} if tunnel and _PROXY_KEY in headers else {}
        trusted = _trusted(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR")) if request.type == "https" else None
        route = request.host, tunnel, trusted
        if connection := _take_idle(route):
            with suppress(ConnectionError, ssl.SSLEOFError):  # The server has closed it meanwhile.
                connection.sock.settimeout(request.timeout)
                return _send(connection, route, request.selector, headers)
        connection = HTTPSConnection(request.host, context=trusted) if trusted else HTTPConnection(request.host)
        connection.timeout = request.timeout
        if tunnel:
            connection.set_tunnel(tunnel, headers=for_proxy)
        return _send(connection, route, request.selector, headers)

    https_open = http_open


class _Redirects(urllib.request.HTTPRedirectHandler):
    def http_response(self, request: Any, reply: Any) -> Any:
        if reply.status not in (301, 302, 303, 307, 308) or "location" not in reply.headers:
            return reply
        _skip_body(reply)
        _release(reply)
        return self.http_error_302(request, reply, reply.status, reply.reason, reply.headers)

    https_response = http_response

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        """Passwords, tokens and cookies go only to the server that they were given for."""
        address, credentials = as_sent(newurl)
        is_same = urlsplit(address)[:2] == urlsplit(req.full_url)[:2]
        private = (_PROXY_KEY,) if is_same else (_PROXY_KEY, "Authorization", "Cookie", "Host")
        kept = {name: value for name, value in req.headers.items() if name not in private}
        return urllib.request.Request(address, headers={**kept, **credentials})


@lru_cache(4)
def _trusted(*variables: str | None) -> ssl.SSLContext:
    """The system's authorities, which take long to load. OpenSSL reads the variables itself."""
    return ssl.create_default_context()


def _send(connection: HTTPConnection, route: object, target: str, headers: dict[str, str]) -> HTTPResponse:
    try:
        connection.request("GET", target, headers=headers)
        reply: Any = connection.getresponse()
    except BaseException:
        connection.close()
        raise
    reply.way = route, connection
    return reply


def _skip_body(reply: HTTPResponse) -> None:
    """Read a short body that nobody wants, so that the connection can be used again."""
    with suppress(Exception):
        reply.read(_LARGEST_SKIPPED)


def _release(reply: Any) -> None:
    route, connection = reply.way
    is_reusable = reply.isclosed() and not reply.length and not reply.will_close
    reply.close()
    if not is_reusable:
        connection.close()
        return
    _idle[connection] = route, monotonic()
    for oldest in list(_idle)[:-_MOST_IDLE]:
        if _idle.pop(oldest, None):
            oldest.close()


def _take_idle(route: object) -> HTTPConnection | None:
    """No lock is needed: a connection belongs to the thread that pops it."""
    for connection, (leads_to, since) in reversed(_idle.copy().items()):
        is_old = monotonic() - since > _IDLE_SECONDS
        if (is_old or leads_to == route) and _idle.pop(connection, None) is not None:
            if not is_old:
                return connection
            connection.close()
    return None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # That closes only the child's descriptors, and sends nothing.
