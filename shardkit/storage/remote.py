"""A directory in an object store, on a web server, or behind any other fsspec URL."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, cast

import numpy as np

from shardkit.errors import StorageError, UsageError, redact, storage_errors
from shardkit.storage.buffers import allocate
from shardkit.storage.endpoint import Endpoint, endpoint_of
from shardkit.storage.remote_reader import RemoteReader
from shardkit.storage.remote_stream import open_stream
from shardkit.storage.store import ByteView, Int64s, RangeReader, Ranges, ReadHints, Store
from shardkit.storage.uploads import Upload, abort_uploads
from shardkit.storage.urls import is_url, is_web, join_url
from shardkit.storage.web import Status

_VIEW_UNIT = 16384
_LARGEST_FETCHED_WHOLE = 16 << 20  # One request for a small index beats a round trip for each column of each batch.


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
        listed = self.endpoint.run(self.endpoint.listing(self.url))
        return {name: status.size if status else None for name, status in listed.items()}

    def size(self, name: str) -> int | None:
        status = self.endpoint.run(self.endpoint.status(self.address(name)))
        return status.size if isinstance(status, Status) else None

    def open(self, name: str) -> IO[bytes]:
        return open_stream(self.endpoint, self.address(name), self._known_size(name))

    def view(self, name: str) -> ByteView:
        size = self._known_size(name)
        return _RemoteView(self.reader([name], [size], ReadHints()), size)

    def reader(self, names: Sequence[str], sizes: Sequence[int], hints: ReadHints) -> RangeReader:
        reader = RemoteReader(self.endpoint, lambda file: self.address(names[file]), sizes, hints)
        if hints.cache is None:
            return reader
        from shardkit.storage.cache import CachedReader

        return CachedReader(reader, sizes, hints)

    @contextmanager
    def publish(self, name: str) -> Iterator[IO[bytes]]:
        self._refuse_web()
        upload = Upload(self.endpoint, self.address(name))
        try:
            yield cast(IO[bytes], upload)
            upload.commit()
        except BaseException:
            upload.discard()
            raise

    def abort_uploads(self, is_ours: Callable[[str], object]) -> None:
        abort_uploads(self.endpoint, self.url, is_ours)

    def delete(self, name: str) -> None:
        self._refuse_web()

        async def attempt() -> None:
            with suppress(FileNotFoundError):
                await self.endpoint.call("rm_file", self.address(name))

        self.endpoint.run(self.endpoint.retried(self.address(name), "delete", attempt))

    def spool(self) -> IO[bytes]:
        with storage_errors(tempfile.gettempdir(), "write"):
            return tempfile.TemporaryFile()

    def _refuse_web(self) -> None:
        if is_web(self.url):
            raise UsageError(f"{self.locate()}: HTTP is read-only. Write to a folder or an object store.")

    def _known_size(self, name: str) -> int:
        size = self.size(name)
        if size is None:
            raise StorageError(f"{self.locate(name)}: cannot read it: it does not exist. Check the URL.")
        return size


class _RemoteView(ByteView):
    """Memory is spent only on the parts that are loaded."""

    def __init__(self, reader: RangeReader, size: int) -> None:
        super().__init__(np.frombuffer(allocate(size + 1, huge_pages=False), np.uint8)[:size])
        self._reader = reader
        self._loaded = np.zeros(-(-size // _VIEW_UNIT), bool)

    def load(self, offsets: Int64s, lengths: Int64s) -> None:
        wanted = np.full(len(self._loaded), len(self.array) <= _LARGEST_FETCHED_WHOLE)
        for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
            wanted[offset // _VIEW_UNIT : -(-(offset + length) // _VIEW_UNIT)] = True
        units = np.flatnonzero(wanted & ~self._loaded)
        if not len(units):
            return
        starts = units * _VIEW_UNIT
        sizes = np.minimum(_VIEW_UNIT, len(self.array) - starts)
        fetched = np.empty((len(units), _VIEW_UNIT), np.uint8)
        self._reader.read(Ranges(0 * units, starts, sizes), fetched.reshape(-1), np.arange(len(units)) * _VIEW_UNIT)
        for unit, start, size, data in zip(units.tolist(), starts.tolist(), sizes.tolist(), fetched, strict=True):
            if not self._loaded[unit]:  # What another thread has loaded may have been checked already.
                self.array.data[start : start + size] = data.data[:size]
                self._loaded[unit] = True
