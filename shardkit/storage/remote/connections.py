"""GET requests through proxies and redirects, over connections that stay open.

urllib3 and aiohttp quote URLs again, which breaks signatures, and copy every byte on its way to the caller's buffer.
urllib's opener closes each connection, and its sockets give up the GIL a dozen times for each request.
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
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from http.client import HTTPConnection, HTTPSConnection, IncompleteRead
from http.cookiejar import CookieJar
from importlib import import_module
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

from shardkit.parallel.background import LOOK_SECONDS, check_stop
from shardkit.storage.remote.failures import AnswerError
from shardkit.storage.remote.replies import Reply
from shardkit.storage.urls import is_web, origin_of, scheme_of

_IDLE_SECONDS = 15.0  # Routers forget a silent connection without a word.
_LARGEST_SKIPPED = 64 << 10
_SESSION_BUFFER = 4 << 20  # With aiohttp's default, reading pauses and resumes for every packet.
_BARE_PERCENT = re.compile("%(?![0-9a-fA-F]{2})")
_LINE_BREAK = re.compile("[\r\n]")
_PROXY_KEY = "Proxy-Authorization"
_PRIVATE = ("Authorization", _PROXY_KEY, "Cookie", "Host")
"""The headers that go only to the server that they were given for."""
_MOST_REDIRECTS = 10
_MOST_IDLE = 128
_idle: dict["_Connection", float] = {}
"""Each one's last use. One table for all servers, so that many hosts do not use up the descriptors."""


class Client:
    """Sends GET requests, from any number of threads."""

    def __init__(self) -> None:
        self._proxies, self._cookies, self._has_cookies = urllib.request.getproxies(), CookieJar(), False

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str], stall: float) -> Iterator[Reply]:
        """A reply of status 200, 206 or 416. It times out after `stall` seconds without a byte."""
        headers = {name.title(): _as_octets(value) for name, value in headers.items()}
        for _ in range(1 + _MOST_REDIRECTS):
            address, credentials = as_sent(url)
            headers.update(credentials)
            connection, reply = self._send(address, headers, stall)
            try:
                if "set-cookie" in reply.fields:
                    self._cookies.extract_cookies(reply, urllib.request.Request(address, headers=headers))
                    self._has_cookies = True
                if reply.status not in (301, 302, 303, 307, 308) or "location" not in reply.fields:
                    yield _checked(reply)
                    return
                _skip_body(reply)
            except IncompleteRead:
                reply.will_close = True  # After a broken chunk it counts as ended, though more may come.
                raise
            finally:
                connection.release(reply)
            if not is_web(url := urljoin(address, quote(reply.fields["location"], string.punctuation, "latin-1"))):
                break
            if origin_of(as_sent(url)[0]) != origin_of(address):
                headers = {name: value for name, value in headers.items() if name not in _PRIVATE}
        raise OSError("the server redirects in a circle, or away from the web")

    def _send(self, address: str, headers: dict[str, str], stall: float) -> tuple["_Connection", Reply]:
        if self._has_cookies:
            self._cookies.add_cookie_header(request := urllib.request.Request(address, headers=headers))
            headers = {**headers, **request.unredirected_hdrs}
        route, target, added = self._way_to(address)
        if route.tunnel and _PROXY_KEY in headers:  # What goes through the tunnel reaches the server.
            headers = dict(headers)
            key = (_PROXY_KEY, headers.pop(_PROXY_KEY))
            route = route._replace(tunnel_headers=route.tunnel_headers or (key,))
        lines = [f"GET {target} HTTP/1.1", *(f"{name}: {value}" for name, value in {**added, **headers}.items())]
        if _LINE_BREAK.search("".join(lines)):
            raise ValueError("Invalid header value")  # As http.client words it, which `remote_error` explains.
        message = "\r\n".join([*lines, "", ""]).encode("latin-1")
        if connection := _take_idle(route):
            with suppress(ConnectionError, ssl.SSLEOFError):  # The server has closed it meanwhile.
                return connection, connection.send(message, stall)
        connection = _Connection(route, stall)
        return connection, connection.send(message, stall)

    def _way_to(self, address: str) -> tuple["_Route", str, dict[str, str]]:
        """Where to connect, what to ask for there, and the headers that this takes."""
        scheme, host, path, query, _ = urlsplit(address)
        target = (path or "/") + (query and f"?{query}")
        added = {"Host": host.removesuffix(":443" if scheme == "https" else ":80")}
        if not (proxy := self._proxies.get(scheme)) or urllib.request.proxy_bypass(host):
            return _Route(host, _trusted(scheme)), target, added
        kind, _, rest = (proxy if scheme_of(proxy) else f"http://{proxy}").partition("://")
        if (kind := kind.lower()) not in ("http", "https"):
            raise NotImplementedError(f"{scheme}_proxy names a {kind} proxy, and only HTTP proxies are supported")
        user, _, place = rest.rpartition("@")
        place, key = place.partition("/")[0], _basic(_PROXY_KEY, user)
        if scheme == "https":
            return _Route(place, _trusted(scheme), host, tuple(key.items())), target, added
        return _Route(place, _trusted(kind)), f"http://{host}{target}", {**added, **key}


class SessionClient(Client):
    """Sends them through fsspec's aiohttp session instead, for settings that only it knows, such as `ssl`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str], stall: float) -> Iterator[Reply]:
        system, address = self._backend.system, as_sent(url)[0]
        address = origin_of(url) + address.removeprefix(origin_of(address))  # aiohttp takes the password from it.
        timeout = import_module("aiohttp").ClientTimeout(sock_connect=stall, sock_read=stall)
        options = {"read_bufsize": _SESSION_BUFFER, **system.kwargs, "headers": headers, "timeout": timeout}

        async def send() -> Any:
            return await (await system.set_session()).get(system.encode_url(address), **options)

        def receive(buffer: memoryview) -> int:
            data = head.read(len(buffer)) or self._backend.run(partial(response.content.read, len(buffer)))
            buffer[: len(data)] = data
            return len(data)

        response = self._backend.run(send)
        try:
            # Parsed again, so that both clients' replies get the same checks.
            lines = [b": ".join(pair) for pair in response.raw_headers if pair[0].lower() != b"transfer-encoding"]
            status = f"HTTP/1.1 {response.status} {response.reason}".encode(errors="replace")
            head = io.BytesIO(b"\r\n".join([status, *lines, b"\r\n"]))
            with Reply(receive) as reply:
                yield _checked(reply)
        finally:
            system.loop.call_soon_threadsafe(response.release)


class _Route(NamedTuple):
    host: str
    trusted: ssl.SSLContext | None
    tunnel: str | None = None
    tunnel_headers: tuple[tuple[str, str], ...] = ()


class _Connection:
    """A socket whose waits are short, so that a request can be stopped and a slow one shows its progress."""

    def __init__(self, route: _Route, stall: float) -> None:
        self.route = route
        opener = HTTPSConnection(route.host, context=route.trusted) if route.trusted else HTTPConnection(route.host)
        opener.timeout = stall
        if route.tunnel:
            opener.set_tunnel(route.tunnel, headers=dict(route.tunnel_headers))
        with closing(opener):
            opener.connect()
            self.socket, opener.sock = opener.sock, None
        # Where the kernel can keep the time, one call without the GIL receives a whole range.
        self._waits_for_all = sys.platform == "linux" and not route.trusted
        self.socket.settimeout(None if self._waits_for_all else LOOK_SECONDS)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO) if self._waits_for_all else ():
            self.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(LOOK_SECONDS * 1e6)))

    def send(self, message: bytes, stall: float) -> Reply:
        try:
            self.socket.sendall(message)
            return Reply(partial(self._receive, stall))
        except BaseException:
            self.socket.close()
            raise

    def release(self, reply: Reply) -> None:
        is_reusable = reply.isclosed() and not reply.length and not reply.will_close
        reply.close()
        if not is_reusable:
            self.socket.close()
            return
        _idle[self] = monotonic()
        for oldest in list(_idle)[:-_MOST_IDLE]:
            if _idle.pop(oldest, None):
                oldest.socket.close()

    def _receive(self, stall: float, buffer: memoryview) -> int:
        # BufferedReader asks for more than its own buffer only if Reply expects that much.
        flags = socket.MSG_WAITALL if self._waits_for_all and len(buffer) > io.DEFAULT_BUFFER_SIZE else 0
        end = monotonic() + stall
        while True:
            try:
                return self.socket.recv_into(buffer, len(buffer), flags)
            except (BlockingIOError, TimeoutError):
                if monotonic() > end:
                    raise TimeoutError from None
            check_stop()


def _take_idle(route: _Route) -> _Connection | None:
    """No lock is needed: a connection belongs to the thread that pops it."""
    for connection, since in reversed(_idle.copy().items()):
        is_old = monotonic() - since > _IDLE_SECONDS
        if (is_old or connection.route == route) and _idle.pop(connection, None) is not None:
            if not is_old:
                return connection
            connection.socket.close()
    return None


def _checked(reply: Reply) -> Reply:
    if reply.status not in (200, 206, 416):
        _skip_body(reply)
        raise AnswerError(reply.status, reply.reason, reply.fields)
    return reply


def _skip_body(reply: Reply) -> None:
    """Read a short body that nobody wants, so that the connection can be used again."""
    try:
        reply.read(_LARGEST_SKIPPED)
    except Exception:
        reply.will_close = True


@lru_cache(1024)
def as_sent(url: str) -> tuple[str, Mapping[str, str]]:
    """The URL with only what HTTP forbids quoted, and the header that takes the place of its `user:password@`."""
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    path = quote(_BARE_PERCENT.sub("%25", parts.path), "/%:@!$&'()*+,;=[]|", errors="surrogateescape")
    address = f"{parts.scheme}://{host if host.isascii() else host.encode('idna').decode()}"
    address = urljoin(address, path) if "./" in path and not path.startswith("//") else address + path
    query = quote(parts.query, string.punctuation, errors="surrogateescape")
    return f"{address}?{query}" if query else address, _basic("Authorization", user)


def _as_octets(value: object) -> str:
    """A header's value with a character for each byte, as those of replies have."""
    return (value if isinstance(value, bytes) else str(value).encode()).decode("latin-1")


def _basic(header: str, user: str) -> dict[str, str]:
    key = b64encode(unquote_to_bytes(user if ":" in user else f"{user}:")).decode()
    return {header: f"Basic {key}"} if user else {}


def _trusted(scheme: str) -> ssl.SSLContext | None:
    return _authorities(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR")) if scheme == "https" else None


@lru_cache(4)
def _authorities(*variables: str | None) -> ssl.SSLContext:
    """The system's authorities, which take long to load. OpenSSL reads the variables itself."""
    return ssl.create_default_context()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # That closes only the child's descriptors, and sends nothing.
