"""Requests to one server or bucket: paced, limited in time, and tried again."""

import os
import ssl
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache, partial
from time import monotonic, perf_counter
from typing import Any, Literal

from shardkit.errors import DamagedError, StorageError
from shardkit.parallel.background import Background
from shardkit.storage.ranges import Arrivals
from shardkit.storage.remote import pacing
from shardkit.storage.remote.backends import Backend
from shardkit.storage.remote.failures import AnswerError, BusyError, is_final, is_missing, requested_pause
from shardkit.storage.remote.pacing import BRIEF, MOST_AT_ONCE, Pace, Patience, Reply, is_giving_up
from shardkit.storage.remote.web import Link, Web
from shardkit.storage.store import HUB_HASH, FileStatus
from shardkit.storage.urls import is_s3, is_web, origin_of

_SLOWEST_RATE = 100_000  # Bytes a second, at first, where a backend shows no progress.
_UNLINKED_SECONDS = 300.0
_VERSION_KEYS = ("ETag", "md5Hash", "crc32c", "etag", "mtime", "LastModified", "last_modified", "modify", "created")


class Limits:
    """The time limits of one request's attempts."""

    def __init__(self, stall: float) -> None:
        self.stall, self._factor = stall, 0.5

    def of(self, size: int) -> float:
        """The seconds for a transfer that shows no progress. They double with each use, in case it was only slow."""
        self._factor *= 2
        return self.stall + self._factor * size / _SLOWEST_RATE


class Endpoint:
    """One server or bucket, in one process. Its methods wait for their replies, and any thread may call them."""

    def __init__(self, url: str) -> None:
        self.backend, self.pace = Backend(url), Pace()
        self._web, self._threads = Web(self.backend.client()), Background(MOST_AT_ONCE)
        self._unlinked_until = -float("inf")

    def submit(self, call: Callable[[], Reply]) -> Future[Reply]:
        """Start a call in the background."""
        return self._threads.submit(call)

    def read_into(self, url: str, offset: int, out: memoryview, size: int | None, timeout: float | None = None) -> None:
        """Fill `out` from an offset of a file, which must have `size` bytes if that is given."""

        def through_backend(limits: Limits) -> tuple[int, int | None]:
            data = self.backend.call("cat_file", url, start=offset, end=offset + len(out), limit=limits.of(len(out)))
            if len(data) != len(out):
                return len(data), self.backend.call("info", url, limit=limits.stall)["size"]
            out[:] = data
            return len(data), None

        def attempt(limits: Limits) -> None:
            by_link = partial(self._web.read_into, offset=offset, out=out, stall=limits.stall)
            count, total = self._either(url, limits, by_link, through_backend)
            if size is not None and total not in (None, size):
                raise DamagedError(
                    f"{url}: the file has {total:,} bytes, not {size:,}. If the dataset was replaced, open it "
                    "again; otherwise restore the file, or delete it and run the conversion again."
                )
            if count != len(out):
                raise OSError(f"the reply had {count:,} bytes instead of {len(out):,}")

        patience = pacing.USUAL.within(timeout)
        try:
            if len(out):
                self.retried(url, "read", attempt, patience)
        except BusyError as error:
            if patience.busy == pacing.USUAL.busy:
                raise
            raise BusyError(f"{error} To wait longer, raise IOOptions(timeout=...).") from None

    def read(self, url: str, most: int | None) -> bytes:
        """In one request, a whole file or at least its first `most` bytes."""

        def through_backend(limits: Limits) -> bytes:
            try:
                return self.backend.call("cat_file", url, start=0 if most else None, end=most, limit=None)
            except Exception as error:  # An empty file has no range to give.
                is_known = is_final(error) or requested_pause(error) is not None
                if is_known or self.backend.call("info", url, limit=limits.stall)["size"]:
                    raise
                return b""

        def attempt(limits: Limits) -> bytes:
            return self._either(url, limits, partial(self._web.read, most=most, stall=limits.stall), through_backend)

        return self.retried(url, "read", attempt)

    def status(self, url: str) -> FileStatus | Literal["folder"] | None:
        """What is at the URL: a file's status, "folder" (never on the web), or None."""

        def attempt(limits: Limits) -> FileStatus | Literal["folder"] | None:
            try:
                if is_web(url) and (link := self.backend.link(url, limits.stall)):
                    return self._web.status(link, limits.stall)
                return _status_of(self.backend.call("info", url, limit=limits.stall)) or "folder"
            except OSError as error:
                if is_missing(error):
                    return None
                raise

        return self.retried(url, "read", attempt)

    def listing(self, url: str, deep: bool = False) -> dict[str, FileStatus | None]:
        """What a folder holds, by relative name, with None for a folder. A deep listing may leave folders out."""

        def attempt(limits: Limits) -> Iterable[dict[str, Any]]:
            call = partial(self.backend.call, limit=limits.stall if is_giving_up() else None)  # It has many pages.
            with suppress(FileNotFoundError, NotADirectoryError):
                if not deep:
                    return call("ls", url, detail=True)
                if is_s3(url):  # Its `find` takes time by the square of the number of folders.
                    return call("lsdir", url, delimiter="")
                return call("find", url, detail=True).values()
            return []

        if is_web(url):
            return {}
        listed = self.retried(url, "list", attempt)
        own = self.backend.path_of(url).strip("/")
        prefix = f"{own}/" if own else ""
        named = ((entry["name"].strip("/"), entry) for entry in listed)
        return {path.removeprefix(prefix): _status_of(entry) for path, entry in named if path != own}

    def retried(
        self, url: str, action: str, attempt: Callable[[Limits], Reply], patience: Patience | None = None
    ) -> Reply:
        """The result of the first attempt that succeeds. `action` is the verb for the error if none does."""
        patience = BRIEF if is_giving_up() else patience or pacing.USUAL
        return self.pace.retried(url, action, partial(attempt, Limits(patience.stall)), patience)

    def _either(
        self, url: str, limits: Limits, by_link: Callable[[Link], Reply], by_backend: Callable[[Limits], Reply]
    ) -> Reply:
        """Read by a link. If an object store refuses it, by policy or certificate, use the backend for a while."""
        link = self.backend.link(url, limits.stall) if monotonic() > self._unlinked_until else None
        if link:
            try:
                return by_link(link)
            except (AnswerError, ssl.SSLCertVerificationError, StorageError) as error:
                if is_web(url) or (isinstance(error, AnswerError) and (error.code >= 500 or error.code == 429)):
                    raise
        reply = by_backend(limits)
        Arrivals.latest = perf_counter()
        if link:
            self._unlinked_until = monotonic() + _UNLINKED_SECONDS
        return reply


def endpoint_of(url: str) -> Endpoint:
    """The endpoint for the URL's server. One made before a fork cannot be used after it, so do not keep it."""
    return _shared(origin_of(url))


_shared = lru_cache(256)(Endpoint)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.cache_clear)


def _status_of(entry: dict[str, Any]) -> FileStatus | None:
    if entry["type"] == "directory" or entry["name"].endswith("/"):  # A key that ends so stands for a folder.
        return None
    version = next((str(entry[key]).strip('"') for key in _VERSION_KEYS if entry.get(key)), "")
    return FileStatus(entry["size"], version or (HUB_HASH + entry["blob_id"] if entry.get("blob_id") else ""))
