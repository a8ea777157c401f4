"""Random access to shards that are a source, gzip-compressed ones included."""

import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from contextlib import closing
from typing import IO, NamedTuple

import numpy as np

from shardkit.errors import storage_errors
from shardkit.formats.scanning import open_shard
from shardkit.sources.shard_paths import Location
from shardkit.storage.store import Ranges, ReadHints

_RECENT = 2


class ShardFile(NamedTuple):
    location: Location
    size: int
    checksum: int
    compressed: bool
    """If so, the size and checksum are those of the inflated bytes."""

    @property
    def path(self) -> str:
        return self.location.path

    def read(self, offset: int, length: int) -> bytes:
        """These bytes, or none if they are not all in the shard."""
        if offset < 0 or not 0 < length <= self.size - offset:
            return b""
        if self.compressed:
            return INFLATED.read(self, offset, length)
        data = np.empty(length, np.uint8)
        with closing(self.location.store.reader([self.location.name], [self.size], ReadHints())) as reader:
            reader.read(Ranges(*np.array([[0], [offset], [length]])), data, np.zeros(1, np.int64))
        return data.tobytes()


class _Copy:
    """A shard's inflated bytes, at the end of a new temporary file or of an earlier copy's."""

    def __init__(self, after: "_Copy | None") -> None:
        self._after = after  # The file closes with the copy that opened it.
        self.file: IO[bytes] = after.file if after else tempfile.TemporaryFile()  # noqa: SIM115
        if after is None:
            weakref.finalize(self, self.file.close)
        self.start = self.file.seek(0, os.SEEK_END)


class _Inflated:
    """This process's inflated copies of shards, in temporary files that vanish with it.

    Gzip cannot seek. A copy is normally dropped when two others have come after it, but one that has to be made again
    is kept, while there is room. So in any order of reading, a process inflates a shard at most twice.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: OrderedDict[tuple[str, int], _Copy] = OrderedDict()
        self._kept: dict[tuple[str, int], _Copy] = {}
        self._seen: set[tuple[str, int]] = set()

    def read(self, shard: ShardFile, offset: int, length: int) -> bytes:
        place = f"{tempfile.gettempdir()} (TMPDIR, where {shard.path} is inflated)"
        with self._lock, storage_errors(place, "write"):
            key = shard.path, shard.checksum
            copy = self._kept.get(key) or self._recent.get(key) or self._inflate(shard, key)
            copy.file.seek(copy.start + offset)
            return copy.file.read(length)

    def close(self) -> None:
        with self._lock:
            self._recent, self._kept, self._seen = OrderedDict(), {}, set()

    def _inflate(self, shard: ShardFile, key: tuple[str, int]) -> _Copy:
        disk = shutil.disk_usage(tempfile.gettempdir())
        keep = key in self._seen and disk.free - shard.size > min(disk.total // 4, 16 << 30)
        self._seen.add(key)
        while not keep and len(self._recent) >= _RECENT:
            self._recent.popitem(last=False)
        copy = _Copy(next(iter(self._kept.values()), None) if keep else None)
        with open_shard(*shard.location) as (stream, _):
            for block in stream.steps(shard.size, "its samples"):
                copy.file.write(block)
        (self._kept if keep else self._recent)[key] = copy
        return copy


INFLATED = _Inflated()
