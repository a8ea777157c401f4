"""Tar archives: listing their members, and telling one that holds files from a WebDataset shard."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import groupby, islice
from pathlib import Path
from typing import IO, Any

from shardkit.errors import DataError, ShardkitError, storage_error, storage_errors
from shardkit.formats.containers import tar
from shardkit.formats.scan.stream import ShardInput
from shardkit.sources.archives.members import (
    FILE,
    FOLDER,
    HARD_LINK,
    IN_COPY,
    IN_PLACE,
    LINK,
    ArchiveMember,
    check_inflation,
    damaged,
)
from shardkit.storage.names import is_hidden

_INFLATERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_KINDS = {b"1": HARD_LINK, b"2": LINK, b"5": FOLDER}
_STEP = 1 << 20
_MEMBERS_TRIED = 200
_MOST_BYTES_TRIED = 64 << 20


class _Input(ShardInput):
    """A tar that is read for its headers: a plain one by jumps, and a compressed one whole, into `copy`."""

    def __init__(self, file: IO[bytes], path: str, size: int | None, start: int = 0, copy: IO[bytes] | None = None):
        super().__init__(file, path, size, start)
        self._copy = copy

    def damaged(self, cause: str) -> Any:
        return damaged(self.path, cause)

    def read_up_to(self, count: int) -> bytes:
        try:
            data = self._file.read(count if self.size is None else min(count, self.size - self.position))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, ShardkitError):
                raise
            if isinstance(error, OSError) and error.errno:
                raise storage_error(self.path, "read", error) from error
            raise self.damaged("it is cut short" if isinstance(error, EOFError) else str(error)) from error
        self.position += len(data)
        if self._copy:
            self._copy.write(data)
        return data

    def checksum_of(self, count: int, what: str) -> int:
        """Only passes over the bytes. Small members are read, since from a URL each jump is a request."""
        if self.size is not None and count > _STEP and self.position + count <= self.size:
            self.position = self._file.seek(self.position + count)
            return 0
        for done in range(0, count, _STEP):
            self.read(min(_STEP, count - done), what)
        return 0


def _inflated(file: IO[bytes], path: str) -> IO[bytes] | None:
    """The content of a compressed file, or None for a plain one."""
    with storage_errors(path, "read"):
        head = file.read(tar.BLOCK)
        file.seek(0)
    if tar.TAR.is_start(head):
        return None
    return next((inflater(file) for magic, inflater in _INFLATERS.items() if head.startswith(magic)), None)


def list_tar(file: IO[bytes], path: str, size: int, copy: Path) -> Iterator[tuple[str, ArchiveMember]]:
    """Each member. A compressed tar cannot be read out of order, so it is inflated into the file `copy` on the way."""
    with ExitStack() as stack:
        if content := _inflated(file, path):
            stream = _Input(content, path, None, copy=stack.enter_context(copy.open("wb", _STEP)))
        else:
            stream = _Input(file, path, size)
        tars, others = [], 0
        for name, member in _members(stream, IN_COPY if content else IN_PLACE):
            if content:
                check_inflation(f"{path}/{name}", member.size, size)
            if member.kind == FILE and name.endswith(".tar") and _is_visible(name):
                tars.append((name, member))
            else:
                others += member.kind == FILE and "/._" not in f"/{name}"  # macOS adds one such to each file.
                yield name, member
    with copy.open("rb") if content else file as plain:
        for name, member in tars:
            yield from _as_folder(plain, path, name, member) if len(tars) > others else [(name, member)]


def _members(stream: _Input, method: int) -> Iterator[tuple[str, ArchiveMember]]:
    for member in tar.read_members(stream, folders=True):
        kind = _KINDS.get(member.kind, FILE)
        yield member.name, ArchiveMember(kind, member.size, member.offset, member.size, method, target=member.target)


def _as_folder(file: IO[bytes], path: str, name: str, member: ArchiveMember) -> Iterator[tuple[str, ArchiveMember]]:
    """The members of a tar inside a tar, as in ImageNet's training set, under its stem. A shard stays a file."""
    stream = _Input(file, f"{path}/{name}", member.offset + member.size, file.seek(member.offset))
    inner, folder = list(_members(stream, member.method)), name.removesuffix(".tar")
    if _are_grouped(each for each, entry in inner[:_MEMBERS_TRIED] if entry.kind == FILE):
        yield name, member
        return
    yield folder, ArchiveMember(FOLDER)
    for each, entry in inner:
        above = f"{folder}/".encode(errors="surrogateescape") if entry.kind == HARD_LINK else b""
        yield f"{folder}/{each}", entry._replace(target=above + entry.target)


def first_names(file: IO[bytes], path: str, size: int) -> list[str]:
    """The names of the first visible files, as far as they can be read."""
    names = []
    with suppress(DataError):
        content = _inflated(file, path)
        for member in islice(
            tar.read_members(_Input(content or file, path, None if content else size)), _MEMBERS_TRIED
        ):
            if _is_visible(member.name):
                names.append(re.sub(r"^\.?/+", "", member.name))
            if content and member.end > _MOST_BYTES_TRIED:
                break
    return names


def are_samples(names: list[str], alone: bool) -> bool:
    """Whether members are WebDataset's: several to a key, or if they may be `alone`, of one field and in no folder."""
    fields = {parts[1] for parts in map(tar.split_name, names) if parts}
    return _are_grouped(names) or (alone and len(fields) <= 1 and not any("/" in name for name in names))


def _are_grouped(names: Iterable[str]) -> bool:
    parts = filter(None, map(tar.split_name, filter(_is_visible, names)))
    samples = [[field for _, field in run] for _, run in groupby(parts, lambda part: part[0])]
    # Files such as cat.1.jpg and cat.2.jpg share a key too, but then every field is a number.
    is_numbered = all(field[:1].isdigit() for fields in samples for field in fields)
    is_regular = len(set(map(tuple, samples))) == 1 and len(samples) > 2
    return 2 * sum(len(fields) > 1 for fields in samples) >= len(samples) > 0 and (is_regular or not is_numbered)


def _is_visible(name: str) -> bool:
    return not any(is_hidden(part) for part in name.split("/") if part not in (".", ".."))
