"""Reading the values of stored samples for a conversion, which copies or decodes them."""

import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, storage_errors
from shardkit.formats.codecs import codec_of, decode_array, decode_parts, decode_value
from shardkit.formats.container import Measures
from shardkit.formats.scan.shards import open_shard
from shardkit.formats.schema import Field
from shardkit.kernels.gather import crc32c
from shardkit.pixels.resize import rounded
from shardkit.sources.samples import ImageFile, Video
from shardkit.sources.shards.paths import Location
from shardkit.storage.ranges import Ranges, ReadHints

_RECENT = 2
_READ_AT_ONCE = 4 << 20


class ShardFile(NamedTuple):
    """A source shard, read by byte range."""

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
        folder = f"{tempfile.gettempdir()} (TMPDIR, where {shard.path} is inflated)"
        with self._lock, storage_errors(folder, "write"):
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


@dataclass(frozen=True)
class StoredValue:
    """One field of one sample, not yet read. Images, masks and compressed arrays load as this, to be copied."""

    field: Field
    shard: ShardFile
    shape: tuple[int, ...]
    extents: list[list[int]]
    """Each part's offset, length and checksum."""
    measures: Measures
    whole_type: str | None = None
    """The integer type to which normalised pixels are rounded when they are turned back."""

    def parts(self) -> Iterator[bytes]:
        """Each part's checked bytes. Frames and tiles lie one after another, so one read takes many."""
        start, span = 0, b""
        for offset, length, checksum in self.extents:
            if not start <= offset <= start + len(span) - length:
                ahead = min(_READ_AT_ONCE, sum(self.extents[-1][:2]) - offset, self.shard.size - offset)
                start, span = offset, self.shard.read(offset, max(length, ahead))
            data = span[offset - start : offset - start + length]
            if len(data) != length or crc32c(data) != checksum:
                raise BadSampleError(f"the stored {self.field.name!r} is damaged. Restore its shard from a copy.")
            yield data

    def unpacked(self) -> Any:
        """The value as other sources give it. Normalised pixels are turned back, so that no step meets them twice."""
        field, keeps_file = self.field, codec_of(self.field).keeps_file
        if field.is_video and (field.is_image or keeps_file):
            return _StoredVideo(self)
        if field.is_video:
            return np.stack([self.decoded(part, self.shape[1:]) for part in self.parts()])
        if field.tile:
            return self.decoded(list(self.parts()), self.shape)
        data = b"".join(self.parts())
        return ImageFile(self.shard.path, data) if keeps_file else self.decoded(data, self.shape)

    def decoded(self, data: bytes | list[bytes], shape: tuple[int, ...]) -> Any:
        """A value or a frame from its bytes, or an array from those of its tiles."""
        field = self.field
        try:
            if isinstance(data, list):
                array = decode_parts(field, data, shape)
            elif field.kind == "array":
                array = decode_array(field, data, shape)
            else:
                return data if field.kind == "bytes" else decode_value(field, data)
        except (ValueError, RecursionError, DataError) as error:
            raise BadSampleError(f"the stored {field.name!r} cannot be decoded ({error}). Leave it out.") from error
        return before_normalization(field, array, self.whole_type)


def before_normalization(field: Field, array: NDArray[Any], whole_type: str | None = None) -> NDArray[Any]:
    """Pixels of `field` in the units that they had in their source, as floats or rounded to `whole_type`."""
    if not field.is_normalized or (how := field.normalization) is None:
        return array
    values = (array * np.array(how.std) + np.array(how.mean)) * (how.high - how.low) + how.low
    return rounded(values, np.dtype(whole_type)) if whole_type else values.astype(np.result_type(array, np.float32))


class _StoredVideo(Video):
    def __init__(self, value: StoredValue) -> None:
        self.path, self._value = value.shard.path, value

    def frames(self) -> Iterator[tuple[float, Any]]:
        value, is_file = self._value, codec_of(self._value.field).keeps_file
        for number, part in enumerate(value.parts()):  # The true times are a field of their own.
            yield float(number), ImageFile(self.path, part) if is_file else value.decoded(part, value.shape[1:])

    def expected_frames(self) -> int:
        return self._value.shape[0]
