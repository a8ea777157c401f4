"""Files over HTTP, which is spoken here because fsspec does not check that a server honoured a range."""

import gzip
import io
import re
import tempfile
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import IO, NamedTuple

from shardkit.errors import StorageError, storage_errors
from shardkit.storage.remote.connections import Client
from shardkit.storage.remote.replies import Reply
from shardkit.storage.store import FileStatus
from shardkit.storage.urls import origin_of
from shardkit.text import Notices

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
_PIECE = 1 << 20
_MOST_COPIES = 128


class Link(NamedTuple):
    """How to ask for a file over HTTP."""

    url: str
    headers: Mapping[str, str]
    is_verbatim: bool = False
    """Whether the bytes that are sent are the file, whatever Content-Encoding says."""


class Web:
    """Reads files over HTTP, in one attempt. A request times out after `stall` seconds without a byte."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._copies: dict[tuple[str, str], IO[bytes]] = {}
        """Files that the server compresses, decoded, by URL and version."""
        self._copying, self._notices = threading.RLock(), Notices()

    def read_into(self, link: Link, offset: int, out: memoryview, stall: float) -> tuple[int, int | None]:
        """Fill `out` from an offset. Returns how many bytes came, and the file's size if that is known."""
        with self._get(link, stall, f"bytes={offset}-{offset + len(out) - 1}") as reply:
            if not _encoding(link, reply) and reply.status != 416:
                size = _size_in(reply, offset, len(out))
                if size is None or (reply.status == 200 and (offset or size > len(out))):
                    raise _ignores_ranges(link.url)
                return reply.readinto(out), size
        if reply.status == 416:  # Past the end, though perhaps only of the compressed bytes.
            with self._get(link, stall, "bytes=0-0") as reply:
                if not _encoding(link, reply):
                    return 0, _size_in(reply, 0, 1)
        with self._copying:
            copy = self._copy(link, _version(reply), stall)
            copy.seek(offset)
            data = copy.read(len(out))
            out[: len(data)] = data
            return len(data), copy.seek(0, io.SEEK_END)

    def read(self, link: Link, most: int | None, stall: float) -> bytes:
        """A whole file, or at least its first `most` bytes. The server need not honour ranges."""
        data = bytearray()
        with self._get(link, stall, None) as reply:
            for piece in _decoded(link, reply):
                data += piece
                if most is not None and len(data) >= most:
                    break
        return bytes(data)

    def status(self, link: Link, stall: float) -> FileStatus:
        """Asked by GET, not HEAD, because a signed URL is valid for one method only."""
        with self._get(link, stall, "bytes=0-0") as reply:
            if reply.fields.get("content-type", "").lower().startswith("text/html") and reply.status != 416:
                raise FileNotFoundError  # A folder's index, or a page for any address.
            version = _version(reply)
            if not _encoding(link, reply):
                if (size := _size_in(reply, 0, 1)) is None:
                    raise _ignores_ranges(link.url)
                reply.read(1)  # So that the connection can be used again.
                return FileStatus(size, version)
        with self._copying:
            self._copies.pop((link.url, ""), None)  # Without a version, it may have changed.
            return FileStatus(self._copy(link, version, stall).seek(0, io.SEEK_END), version)

    def _get(self, link: Link, stall: float, span: str | None) -> AbstractContextManager[Reply]:
        headers = {"User-Agent": "shardkit", "Accept": "*/*", **link.headers, "Accept-Encoding": "identity"}
        return self._client.get(link.url, {**headers, "Range": span} if span else headers, stall)

    def _copy(self, link: Link, version: str, stall: float) -> IO[bytes]:
        """A local copy of a file that the server compresses, since a range of the compressed bytes is of no use."""
        if (link.url, version) not in self._copies:
            self._notices.add(
                f"{origin_of(link.url)}: the server compresses files, so each is downloaded whole, into "
                f"{tempfile.gettempdir()}. Serve them without Content-Encoding to have them read in parts."
            )
            with storage_errors(tempfile.gettempdir(), "write"):
                copy = tempfile.TemporaryFile()  # noqa: SIM115
            with self._get(link, stall, None) as reply:
                for piece in _decoded(link, reply):
                    with storage_errors(tempfile.gettempdir(), "write"):
                        copy.write(piece)
            if len(self._copies) >= _MOST_COPIES:
                self._copies.pop(next(iter(self._copies))).close()
            self._copies[link.url, version] = copy
        return self._copies[link.url, version]


def _size_in(reply: Reply, offset: int, length: int) -> int | None:
    """The whole file's size, from the reply to a request for a range."""
    if reply.status == 200:
        return reply.length
    span = _CONTENT_RANGE.fullmatch(reply.fields.get("content-range", ""))
    if reply.status == 416:
        return int(span[2]) if span else 0
    if not span or span[1] != str(offset) or (reply.length or 0) > length:
        raise OSError("the server sent another range than was asked for")
    return int(span[2])


def _version(reply: Reply) -> str:
    return reply.fields.get("etag") or reply.fields.get("last-modified", "")


def _encoding(link: Link, reply: Reply) -> str:
    """What the server has applied, although it was asked not to. Some say gzip of any file whose name ends so."""
    name = reply.fields.get("content-encoding", "").strip().lower().removeprefix("x-")
    is_own = name == "gzip" and link.url.partition("?")[0].lower().endswith((".gz", ".tgz"))
    # Uploaders also leave words here that name no compression, such as aws-chunked or utf-8.
    return "" if link.is_verbatim or is_own or not re.search("gzip|deflate|br|zstd|compress", name) else name


def _decoded(link: Link, reply: Reply) -> Iterator[bytes]:
    """A whole file's bytes, in pieces of bounded size."""
    if reply.status != 200:
        raise OSError("the server sent a part of the file when asked for all")
    if (encoding := _encoding(link, reply)) not in ("", "gzip", "deflate"):
        raise StorageError(
            f"{link.url}: the server applies Content-Encoding: {encoding}, which shardkit cannot undo. "
            "Serve the file as it is or with gzip, or download it."
        )
    body = gzip.GzipFile(fileobj=reply) if encoding == "gzip" else reply
    inflater = zlib.decompressobj() if encoding == "deflate" else None
    while piece := body.read1(_PIECE):
        while inflater and piece:
            yield inflater.decompress(piece, _PIECE)
            piece = inflater.unconsumed_tail
        yield piece
    if inflater:
        yield inflater.flush()
    if reply.length or (inflater and not inflater.eof):
        raise OSError("the reply was cut short")
    reply.read()  # Marks its end, so that the connection can be used again.


def _ignores_ranges(url: str) -> StorageError:
    return StorageError(
        f"{url}: the server ignores Range requests, so the file cannot be read in parts. "
        "Serve it with one that honours them, such as nginx or an object store, or download it."
    )
