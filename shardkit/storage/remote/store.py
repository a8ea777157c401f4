"""A directory in an object store, on a web server, or behind any other fsspec URL."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import IO, Literal, cast

from shardkit.errors import StorageError, UsageError, redact, storage_errors
from shardkit.storage.names import is_hidden, natural_key
from shardkit.storage.ranges import ByteView, FetchedView, RangeReader, ReadHints
from shardkit.storage.remote.lease import leased
from shardkit.storage.remote.pacing import MOST_AT_ONCE
from shardkit.storage.remote.reader import RemoteReader, open_stream
from shardkit.storage.remote.requests import Endpoint, Limits, endpoint_of
from shardkit.storage.remote.uploads import abort_uploads, start_upload
from shardkit.storage.store import FileStatus, Store, TooLargeError, Tree
from shardkit.storage.urls import is_object_store, is_url, is_web, join_url, split_url
from shardkit.text import Notices

_FolderContent = dict[str, FileStatus | None]


@dataclass
class _Seen:
    """What servers have said so far, by URL."""

    folders: dict[str, _FolderContent] = field(default_factory=dict)
    singles: dict[str, FileStatus | Literal["folder"] | None] = field(default_factory=dict)


_seen: ContextVar[_Seen | None] = ContextVar("seen", default=None)


@contextmanager
def remembering_listings() -> Iterator[None]:
    """Inside the block, `kind`, `stat` and `open` cost no request for a file that `names` or `walk` has shown."""
    token = _seen.set(_Seen())
    try:
        yield
    finally:
        _seen.reset(token)


class RemoteStore(Store):
    def __init__(self, url: str) -> None:
        self.url = url
        """With any credentials that the user wrote into it: show `locate()` instead."""

    @property
    def endpoint(self) -> Endpoint:
        return endpoint_of(self.url)

    def address(self, name: str = "") -> str:
        return name if is_url(name) else join_url(self.url, name)

    def locate(self, name: str = "") -> str:
        return redact(self.address(name))

    def child(self, name: str) -> "RemoteStore":
        return RemoteStore(self.address(name))

    def entries(self) -> dict[str, int | None]:
        listed = self.endpoint.listing(self.url)
        return {name: status.size if status else None for name, status in listed.items()}

    def size(self, name: str) -> int | None:
        status = endpoint_of(url := self.address(name)).status(url)
        return status.size if isinstance(status, FileStatus) else None

    def kind(self, name: str) -> Literal["file", "folder"] | None:
        found = self._look(name)
        return "file" if isinstance(found, FileStatus) else found

    def stat(self, name: str) -> FileStatus:
        if not isinstance(found := self._look(name), FileStatus):
            cause = "it is a folder" if found else "it does not exist"
            raise StorageError(f"{self.locate(name)}: cannot read it: {cause}. Check the URL.")
        return found

    def names(self, folder: str) -> list[str]:
        seen, url = _seen.get() or _Seen(), self.address(folder).rstrip("/")
        if is_web(url):
            return []
        if url not in seen.folders:
            seen.folders[url] = endpoint_of(url).listing(url)
        return list(seen.folders[url])

    def walk(self, folder: str, tree: Tree, prefix: str = "") -> None:
        """From one deep listing, put in the order of a local walk."""
        url, names = self.address(folder), []
        folders: dict[str, _FolderContent] = {"": {}}
        for name, found in endpoint_of(url).listing(url, deep=True).items():
            if any(map(is_hidden, name.split("/"))):
                continue
            if found:
                names.append(name)
            else:
                folders.setdefault(name, {})
            while name:
                name, _, last = name.rpartition("/")
                folders.setdefault(name, {}).setdefault(last, found)
                found = None
        if seen := _seen.get():
            seen.folders |= {join_url(url, name).rstrip("/"): listing for name, listing in folders.items()}
        names.sort(key=lambda name: "\0".join(f"{natural_key(part)}\0{part}" for part in name.split("/")))
        tree.names += [prefix + name for name in names]
        empty = (name for name, listing in folders.items() if name and not listing)
        tree.empty_folders += [prefix + name for name in sorted(empty, key=natural_key)]

    def read(self, name: str, limit: int | None = None) -> bytes:
        data = endpoint_of(url := self.address(name)).read(url, limit and limit + 1)
        if limit is not None and len(data) > limit:
            raise TooLargeError(max(self.stat(name).size, len(data)))
        return data

    def read_rows(self, name: str, offsets: Iterable[int], length: int, out: memoryview) -> None:
        endpoint, rows = endpoint_of(url := self.address(name)), enumerate(offsets)

        def row_at(offset: int) -> bytearray:  # Not into `out`, which a cancelled request would go on writing to.
            endpoint.read_into(url, offset, memoryview(row := bytearray(length)), None)
            return row

        while replies := {number: endpoint.submit(partial(row_at, at)) for number, at in islice(rows, MOST_AT_ONCE)}:
            try:
                for number, reply in replies.items():
                    out[number * length : (number + 1) * length] = reply.result()
            finally:
                for reply in replies.values():
                    reply.cancel()

    def open(self, name: str) -> IO[bytes]:
        return open_stream(self.address(name), self.stat(name).size)

    def view(self, name: str) -> ByteView:
        size = self.stat(name).size
        return FetchedView(self.reader([name], [size], ReadHints()), size)

    def reader(self, names: Sequence[str], sizes: Sequence[int], hints: ReadHints) -> RangeReader:
        reader = RemoteReader(lambda file: self.address(names[file]), sizes, hints)
        if hints.cache is None:
            return reader
        from shardkit.storage.remote.cache import CachedReader

        return CachedReader(reader, sizes, hints)

    @contextmanager
    def publish(self, name: str) -> Iterator[IO[bytes]]:
        self._refuse_web()
        upload = start_upload(self.address(name))
        try:
            yield cast(IO[bytes], upload)
            upload.commit()
        except BaseException:
            upload.discard()
            raise

    def abort_uploads(self, is_ours: Callable[[str], object]) -> None:
        abort_uploads(self.url, is_ours)

    def delete(self, name: str) -> None:
        self._refuse_web()

        def attempt(limits: Limits) -> None:
            with suppress(FileNotFoundError):
                self.endpoint.backend.call("rm_file", self.address(name), limit=limits.stall)

        self.endpoint.retried(self.address(name), "delete", attempt)

    def remove_if_empty(self) -> None:
        with suppress(Exception):  # Each backend has errors of its own.
            if not is_object_store(self.url) and not self.entries():
                self.endpoint.backend.system.rmdir(self.endpoint.backend.path_of(self.url))

    @contextmanager
    def lock(self, folder: str, read_only_ok: bool, notices: Notices) -> Iterator[Callable[[], None]]:
        try:
            with leased(self, folder, read_only_ok, notices) as confirm:
                yield confirm
        finally:
            self.child(folder).remove_if_empty()

    def spool(self) -> IO[bytes]:
        with storage_errors(tempfile.gettempdir(), "write"):
            return tempfile.TemporaryFile()

    def _refuse_web(self) -> None:
        if is_web(self.url):
            raise UsageError(f"{self.locate()}: HTTP is read-only. Write to a folder or an object store.")

    def _look(self, name: str) -> FileStatus | Literal["folder"] | None:
        seen, url = _seen.get() or _Seen(), self.address(name)
        folder, last = split_url(url)
        if last and (listing := seen.folders.get(folder)) is not None:
            return (listing[last] or "folder") if last in listing else None
        if url not in seen.singles:
            seen.singles[url] = endpoint_of(url).status(url)
        return seen.singles[url]
