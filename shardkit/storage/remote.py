"""A directory in an object store, on a web server, or behind any other fsspec URL."""

import io
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

import numpy as np

from shardkit.errors import StorageError, UsageError, storage_errors
from shardkit.storage.buffers import allocate
from shardkit.storage.endpoint import Endpoint, remote_errors
from shardkit.storage.remote_reader import RemoteReader
from shardkit.storage.store import ByteView, Int64s, RangeReader, Ranges, ReadHints, Store, temporary_name
from shardkit.storage.urls import is_url, is_web, join_url, redact

_STREAM_BUFFER = 4 << 20
_UPLOAD_PART = 32 << 20  # S3 takes 10,000 parts, so a shard may have 320 GiB.
_VIEW_UNIT = 16384
_LARGEST_FETCHED_WHOLE = 16 << 20  # One request for a small index beats a round trip for each column of each batch.


class RemoteStore(Store):
    def __init__(self, url: str, endpoint: Endpoint | None = None) -> None:
        self.url = url
        """With any credentials that the user wrote into it: show `locate()` instead."""
        self.endpoint = endpoint or Endpoint(url)

    def url_of(self, name: str) -> str:
        return name if is_url(name) else join_url(self.url, name)

    def locate(self, name: str = "") -> str:
        return redact(self.url_of(name))

    def child(self, name: str) -> "RemoteStore":
        return RemoteStore(self.url_of(name), self.endpoint)

    def entries(self) -> dict[str, int | None]:
        if is_web(self.url):
            return {}  # The web has no listings.
        own = self.endpoint.system._strip_protocol(self.url).rstrip("/")

        async def attempt() -> list[dict[str, Any]]:
            with suppress(FileNotFoundError):
                return await self.endpoint.call("ls", self.url, detail=True)
            return []

        listed = self.endpoint.run(self.endpoint.retried(self.url, "list", attempt))
        return {
            path.rpartition("/")[2]: entry["size"] if entry["type"] == "file" else None
            for entry in listed
            if (path := entry["name"].rstrip("/")) != own
        }

    def size(self, name: str) -> int | None:
        return self.endpoint.run(self.endpoint.size(self.url_of(name)))

    def open(self, name: str) -> IO[bytes]:
        size = self._known_size(name)
        return io.BufferedReader(_Stream(self.reader([name], [size], ReadHints()), size), min(size + 1, _STREAM_BUFFER))

    def view(self, name: str) -> ByteView:
        size = self._known_size(name)
        return _RemoteView(self.reader([name], [size], ReadHints()), size)

    def reader(self, names: Sequence[str], sizes: Sequence[int], hints: ReadHints) -> RangeReader:
        reader = RemoteReader(self.endpoint, lambda file: self.url_of(names[file]), sizes, hints)
        if hints.cache is None:
            return reader
        from shardkit.storage.cache import CachedReader

        return CachedReader(reader, sizes, hints)

    @contextmanager
    def publish(self, name: str) -> Iterator[IO[bytes]]:
        url, system = self.url_of(name), self._writable()
        # An object appears only when its upload is committed. Backends with real folders need a rename.
        is_object_store = system.async_impl
        path = system._strip_protocol(url if is_object_store else self.url_of(temporary_name(name)))
        with remote_errors(url, "write"):
            if not is_object_store:
                system.makedirs(system._strip_protocol(self.url), exist_ok=True)
            file = system.open(path, "wb", block_size=_UPLOAD_PART, autocommit=not is_object_store)
        try:
            yield cast(IO[bytes], _Upload(file, url))
            with remote_errors(url, "write"):
                file.close()
                file.commit() if is_object_store else system.mv(path, system._strip_protocol(url))
        except BaseException:
            with suppress(Exception):
                if is_object_store:
                    file.discard()
                    file.closed = True  # Or the collector would send what is left in its buffer.
                else:
                    file.close()
                    system.rm_file(path)
            raise

    def delete(self, name: str) -> None:
        self._writable()

        async def attempt() -> None:
            with suppress(FileNotFoundError):
                await self.endpoint.call("rm_file", self.url_of(name))

        self.endpoint.run(self.endpoint.retried(self.url_of(name), "delete", attempt))

    def spool(self) -> IO[bytes]:
        with storage_errors(tempfile.gettempdir(), "write"):
            return tempfile.TemporaryFile()

    def _writable(self) -> Any:
        if is_web(self.url):
            raise UsageError(f"{self.locate()}: HTTP is read-only. Write to a folder or an object store.")
        return self.endpoint.system

    def _known_size(self, name: str) -> int:
        size = self.size(name)
        if size is None:
            raise StorageError(f"{self.locate(name)}: cannot read it: it does not exist. Check the URL.")
        return size


class _Upload(io.RawIOBase):
    def __init__(self, file: Any, url: str) -> None:
        self._file, self._url = file, url

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with remote_errors(self._url, "write"):
            return self._file.write(data)


class _Stream(io.RawIOBase):
    def __init__(self, reader: RangeReader, size: int) -> None:
        self._reader, self._size, self._position = reader, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readall(self) -> bytes:
        data = bytearray(max(0, self._size - self._position))
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(0, self._size - self._position)]
        if len(out):
            self._reader.read(Ranges(*np.array([[0], [self._position], [len(out)]])), out, np.zeros(1, np.int64))
        self._position += len(out)
        return len(out)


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
