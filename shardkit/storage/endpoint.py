"""Requests to one remote file system: concurrent, limited in time, and tried again."""

import asyncio
import os
import random
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

import fsspec
import fsspec.asyn

from shardkit.errors import DamagedError, ShardkitError, StorageError, UsageError, import_extra
from shardkit.storage.urls import is_web, redact, scheme_of

REQUESTS_AT_ONCE = 64
STALL_SECONDS = 30.0

_ATTEMPTS = 7
_FIRST_PAUSE = 0.05  # Doubles with each attempt.
_SLOWEST_RATE = 100_000  # Bytes a second. Where a stall cannot be seen, a reply slower than this counts as one.
_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")

Result = TypeVar("Result")


class Endpoint:
    """The file system behind a URL. Credentials are found by fsspec's backends, in their usual ways."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._opened: tuple[int, Any, asyncio.Semaphore] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._url,)

    @property
    def system(self) -> Any:
        """The fsspec file system. One made before a fork cannot be used after it, so each process makes its own."""
        return self._connect()[1]

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Start work on fsspec's own event loop."""
        try:
            self._connect()
        except BaseException:
            work.close()
            raise
        return asyncio.run_coroutine_threadsafe(work, fsspec.asyn.get_loop())

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    async def get(self, url: str, offset: int, length: int, size: int | None, stall: float = STALL_SECONDS) -> bytes:
        """Exactly these bytes of a file, which must have `size` bytes if that is given."""

        async def attempt() -> bytes:
            if is_web(url):
                data, total = await self._get_from_web(url, offset, length, stall)
            else:
                request = self.call("cat_file", url, start=offset, end=offset + length)
                data, total = await asyncio.wait_for(request, stall + length / _SLOWEST_RATE), None
            if len(data) != length and total is None:
                total = (await asyncio.wait_for(self.call("info", url), stall))["size"]
            if size is not None and total not in (None, size):
                raise DamagedError(
                    f"{redact(url)}: the file has {total:,} bytes, not {size:,}. If the dataset was replaced, open it "
                    "again; otherwise restore the file, or delete it and run the conversion again."
                )
            if len(data) != length:
                raise OSError(f"the reply had {len(data):,} bytes instead of {length:,}")
            return data

        return await self.retried(url, "read", attempt) if length else b""

    async def size(self, url: str) -> int | None:
        """A file's size, or None if there is no such file."""

        async def attempt() -> int | None:
            try:
                if is_web(url):
                    return (await self._get_from_web(url, 0, 1, STALL_SECONDS, pages=False))[1]
                info = await asyncio.wait_for(self.call("info", url), STALL_SECONDS)
            except FileNotFoundError:
                return None
            return info["size"] if info["type"] == "file" else None

        return await self.retried(url, "read", attempt)

    async def call(self, method: str, url: str, **options: Any) -> Any:
        """One of the file system's methods, whether or not the backend is asynchronous."""
        system = self.system
        path = system._strip_protocol(url)
        if system.async_impl:
            return await getattr(system, f"_{method}")(path, **options)
        return await asyncio.to_thread(getattr(system, method), path, **options)

    async def retried(self, url: str, action: str, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Try again, ever more slowly, after any failure that may pass. A stall counts as several failures."""
        failures = 0
        while True:
            try:
                async with self._connect()[2]:
                    return await attempt()
            except ShardkitError:
                raise
            except Exception as error:
                failures += 2 if isinstance(error, TimeoutError) else 1
                if failures >= _ATTEMPTS or _is_final(error):
                    raise remote_error(url, action, error) from None
            await asyncio.sleep(_FIRST_PAUSE * 2**failures * _jitter.uniform(0.5, 1))

    async def _get_from_web(
        self, url: str, offset: int, length: int, stall: float, pages: bool = True
    ) -> tuple[bytes, int | None]:
        """A range and the file's size. fsspec's own request would take a whole file for a range without noticing."""
        import aiohttp

        system = self.system
        options = {key: value for key, value in system.kwargs.items() if key not in ("headers", "timeout")}
        headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        headers["Range"] = f"bytes={offset}-{offset + length - 1}"
        timeout = aiohttp.ClientTimeout(sock_connect=stall, sock_read=stall)
        session = await system.set_session()
        async with session.get(system.encode_url(url), headers=headers, timeout=timeout, **options) as reply:
            if reply.status in (404, 410) or (reply.status == 200 and reply.content_type == "text/html" and not pages):
                raise FileNotFoundError
            if reply.status in (401, 403):
                raise PermissionError(f"the server answered {reply.status} {reply.reason}")
            if reply.status == 200:
                if offset == 0 and reply.content_length is not None and reply.content_length <= length:
                    return await reply.read(), reply.content_length
                raise StorageError(
                    f"{redact(url)}: the server ignores Range requests, so the file cannot be read in parts. "
                    "Serve it with one that honours them, such as nginx or an object store, or download it."
                )
            span = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if reply.status == 416:
                return b"", int(span[2]) if span else (None if offset else 0)
            if reply.status != 206:
                raise OSError(f"the server answered {reply.status} {reply.reason}")
            if not span or span[1] != str(offset) or (reply.content_length or 0) > length:
                raise OSError("the server sent another range than was asked for")
            return await reply.read(), int(span[2])

    def _connect(self) -> tuple[int, Any, asyncio.Semaphore]:
        if self._opened is None or self._opened[0] != os.getpid():
            self._opened = os.getpid(), _file_system(self._url), asyncio.Semaphore(REQUESTS_AT_ONCE)
        return self._opened


_jitter = random.SystemRandom()  # Not the global generator, which users seed.


def _file_system(url: str) -> Any:
    scheme = scheme_of(url) or ""
    options: dict[str, Any] = {}
    if package := ("aiohttp", "http") if is_web(url) else _EXTRAS.get(scheme):
        import_extra(*package, f"A URL that starts with {scheme}://")
    if scheme in ("s3", "s3a"):  # The default of ten connections would be the limit on any real network.
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": REQUESTS_AT_ONCE, **configured}
    try:
        fsspec.get_filesystem_class(scheme)
    except (ValueError, ImportError) as error:
        raise UsageError(
            f"{redact(url)}: fsspec cannot reach it: {error}. Check the URL, or install its backend."
        ) from None
    with remote_errors(url, "reach"):
        # A cached listing would hide shards that another process has written since.
        return fsspec.url_to_fs(url, use_listings_cache=False, **options)[0]


def _is_final(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError | PermissionError | NotImplementedError) or _lacks_credentials(error)


def _lacks_credentials(error: Exception) -> bool:
    return "Credentials" in type(error).__name__


def remote_error(url: str, action: str, error: Exception) -> StorageError:
    """Describe a backend's failure. Raise it `from None`: the original may show a signed URL."""
    if isinstance(error, FileNotFoundError):
        cause, advice = "it does not exist", "Check the URL. If a dataset was replaced, open it again."
    elif isinstance(error, PermissionError) or _lacks_credentials(error):
        cause, advice = str(error), "Check your credentials and their rights."
    else:
        cause = "the server did not answer in time" if isinstance(error, TimeoutError) else str(error)
        advice = "Check the connection and the server, then try again."
    return StorageError(redact(f"{url}: cannot {action} it: {(cause or type(error).__name__).rstrip('.')}. {advice}"))


@contextmanager
def remote_errors(url: str, action: str) -> Iterator[None]:
    """Backends raise errors of many types. Turn each into a StorageError."""
    try:
        yield
    except ShardkitError:
        raise
    except Exception as error:
        raise remote_error(url, action, error) from None
