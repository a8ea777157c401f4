"""HTTP requests. fsspec's own would take a whole file for a range without noticing."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from shardkit.errors import StorageError

_BUFFER = 4 << 20  # With aiohttp's default, reading pauses and resumes for every packet.
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")


class Status(NamedTuple):
    """What a server says of a file."""

    size: int
    version: str
    """Changes when the content does."""


async def get_range(system: Any, url: str, offset: int, length: int, stall: float) -> tuple[bytes, int | None]:
    """A range and the file's size."""
    async with _get(system, url, stall, f"bytes={offset}-{offset + length - 1}") as reply:
        if reply.status == 200:
            if offset == 0 and reply.content_length is not None and reply.content_length <= length:
                return await reply.read(), reply.content_length
            raise _ignores_ranges(url)
        span = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        if reply.status == 416:
            return b"", int(span[2]) if span else (None if offset else 0)
        if not span or span[1] != str(offset) or (reply.content_length or 0) > length:
            raise OSError("the server sent another range than was asked for")
        return await reply.read(), int(span[2])


async def get_start(system: Any, url: str, most: int | None, stall: float) -> bytes:
    """A whole file, or at least its first `most` bytes. The server need not honour ranges."""
    data = bytearray()
    async with _get(system, url, stall, None) as reply:
        if reply.status != 200:
            raise OSError("the server sent a part of the file when asked for all")
        while (most is None or len(data) < most) and (piece := await reply.content.readany()):
            data += piece
    return bytes(data)


async def get_status(system: Any, url: str, stall: float) -> Status:
    """By GET, because a signed URL is valid for one method only."""
    async with _get(system, url, stall, "bytes=0-0") as reply:
        version = reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
        if reply.content_type == "text/html" and reply.status != 416:  # A folder's index, or a page for any address.
            raise FileNotFoundError
        if reply.status == 200:
            if reply.content_length is None:
                raise _ignores_ranges(url)
            return Status(reply.content_length, version)
        span = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        if reply.status == 206 and not (span and span[1] == "0" and reply.content_length in (1, None)):
            raise OSError("the server sent another range than was asked for")
        await reply.read()  # So that the connection can be used again.
        return Status(int(span[2]) if span else 0, version)


@asynccontextmanager
async def _get(system: Any, url: str, stall: float, span: str | None) -> AsyncIterator[Any]:
    import aiohttp

    options = {key: value for key, value in system.kwargs.items() if key not in ("headers", "timeout")}
    headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity", **({"Range": span} if span else {})}
    options.setdefault("read_bufsize", _BUFFER)
    timeout = aiohttp.ClientTimeout(sock_connect=stall, sock_read=stall)
    session = await system.set_session()
    async with session.get(system.encode_url(url), headers=headers, timeout=timeout, **options) as reply:
        answer = f"the server answered {reply.status} {reply.reason}"
        if reply.status in (404, 410):
            raise FileNotFoundError
        if reply.status in (401, 403):
            raise PermissionError(answer)
        if reply.status not in (200, 206, 416):
            raise OSError(answer)
        transport: Any = reply.connection and reply.connection.transport
        if hasattr(transport, "max_size"):  # asyncio takes 256 KB from the socket for each turn of its loop.
            transport.max_size = _BUFFER
        yield reply


def _ignores_ranges(url: str) -> StorageError:
    return StorageError(
        f"{url}: the server ignores Range requests, so the file cannot be read in parts. "
        "Serve it with one that honours them, such as nginx or an object store, or download it."
    )
