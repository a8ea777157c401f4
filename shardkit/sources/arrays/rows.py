"""Arrays in files, as samples by row."""

import math
import os
import threading
import uuid
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, ShardkitError, storage_error
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.columns import TEXT_BYTES, BadValueError, Column, Numbered, Numbers, as_block, gathered
from shardkit.sources.samples import Listing, Ref, Samples, row_numbers
from shardkit.text import some

MAX_BLOCK_BYTES = 96 << 20
_SMALL_ARRAY_BYTES = 1 << 18
_MANY_FIELDS = 20
_MOST_OPEN = 64
_opened: OrderedDict[bytes, Any] = OrderedDict()
"""The arrays or files that this process opened last, by token. A file closes once nothing refers to it."""


def native(value: Any) -> Any:
    """A NumPy value as samples hold it: numbers in native byte order, strings as text, arrays of strings as lists."""
    if isinstance(value, np.ndarray):
        if value.ndim == 0:
            return native(value[()])
        if value.dtype.kind in "biufc":
            return np.require(value, value.dtype.newbyteorder("="), ("C", "W"))
        if value.dtype.kind == "m":
            return value.astype(np.int64)
        if value.dtype.kind == "V" and not value.dtype.names:
            return value.tobytes()
        return [_plain(native(item)) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return bytes(value)
    if isinstance(value, str | np.datetime64):
        return str(value)
    if isinstance(value, np.timedelta64):
        return value.astype(np.int64)
    if isinstance(value, np.void):
        return members(value, "") if value.dtype.names else value.tobytes()
    return value


def member_paths(dtype: np.dtype[Any]) -> list[tuple[str, ...]]:
    """The nested names of each plain member of a structured type. A plain type gives one empty tuple."""
    if not dtype.base.names:
        return [()]
    return [(name, *path) for name in dtype.base.names for path in member_paths(dtype.base[name])]


def member_name(prefix: str, path: tuple[str, ...]) -> str:
    return ".".join((prefix, *path) if prefix else path)


def member(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = value[name]
    return native(value)


def members(value: Any, prefix: str) -> dict[str, Any]:
    """One value for each member of a structured array, or the array itself under `prefix`."""
    return {member_name(prefix, path): member(value, path) for path in member_paths(value.dtype)}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


@contextmanager
def reading(where: str, kind: type[DataError] = DataError) -> Iterator[None]:
    """Report whatever the libraries raise, which on a damaged file may be anything."""
    try:
        yield
    except (ShardkitError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise storage_error(where, "read", error) from error
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise kind(f"{where}: cannot read it ({cause}). If it is cut short or damaged, download it again.") from error


class StoredArray(ABC):
    """An array that is read in runs of rows. It holds no open file, so it pickles."""

    suits_threads = False
    """See `Column.suits_threads`."""

    def __init__(self, where: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.where, self.shape, self.dtype = where, shape, dtype
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.chunk_rows = 1
        """How many rows cost about as much to read as one of them."""
        self.token = uuid.uuid4().bytes
        """The array's key in each process's caches. It is random, so that a later listing never gets stale rows."""
        self.group = self.token
        """The token that this array shares with those that are read together with it."""
        self.file_token = self.token
        """The token that it shares with those that are opened together with it."""
        self.label_names: Sequence[str] | None = None
        self.has_faults = False
        """Whether `fault` gives an error for any row."""

    @abstractmethod
    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows, in memory of their own."""

    def read_at(self, rows: Numbers) -> NDArray[Any]:
        """These rows, in this order. Only an array whose `chunk_rows` is 1 is asked."""
        return np.concatenate([self.read(row, row + 1) for row in rows.tolist()])

    def examine(self, fingerprint: files.Fingerprint) -> list[str]:
        """Refuse the array if it cannot be read, and add any other files that it needs. Returns notices."""
        return []

    def fault(self, row: int) -> BadValueError | None:
        """The error to raise for a row that holds no data, or None."""
        return None

    def opened(self, open_it: Callable[[], Any]) -> Any:
        """What `open_it` gives, which this process keeps for later reads."""
        if (handle := _opened.get(self.file_token)) is None:
            handle = _opened[self.file_token] = open_it()
            if len(_opened) > _MOST_OPEN:
                _opened.popitem(last=False)
        return handle

    def close(self) -> None:
        _blocks.forget(self.token)
        _opened.pop(self.file_token, None)


class _Blocks:
    """A cache of the blocks, or runs of rows, that this process read last. It is bounded by array and in all."""

    _ARRAY_BYTES = 4 << 20
    _TOTAL_BYTES = 128 << 20
    _MOST_ARRAYS = 512

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._arrays: OrderedDict[bytes, dict[int, NDArray[Any]]] = OrderedDict()
        self._sizes: dict[bytes, int] = {}
        self._groups: dict[bytes, bytes] = {}
        self._lock = threading.Lock()

    def get(self, array: StoredArray, start: int, stop: int) -> NDArray[Any]:
        if (block := self._arrays.get(array.token, {}).get(start)) is not None:
            return block
        with self._lock:  # Threads that want the same block wait for the first, rather than inflate it again.
            blocks = self._arrays.setdefault(array.token, {})
            if start not in blocks:
                self._arrays.move_to_end(array.token)
                self._make_room(array, stop - start)
                blocks[start] = array.read(start, stop)
            return blocks[start]

    @classmethod
    def can_hold(cls, array: StoredArray) -> bool:
        count = math.ceil(array.shape[0] / array.chunk_rows)
        return count <= cls._most_blocks(array)

    @classmethod
    def _most_blocks(cls, array: StoredArray) -> int:
        size = max(min(array.chunk_rows * array.row_bytes, array.nbytes), 1)
        if 2 * size > cls._TOTAL_BYTES:
            return 1
        return 2 if array.dtype.hasobject else max(2, min(cls._ARRAY_BYTES // size, 256))

    def forget(self, token: bytes) -> None:
        with self._lock:
            self._drop(token)

    def _drop(self, token: bytes) -> int:
        self._arrays.pop(token, None)
        self._groups.pop(token, None)
        return self._sizes.pop(token, 0)

    def _make_room(self, array: StoredArray, rows: int) -> None:
        blocks, size = self._arrays[array.token], max(rows * array.row_bytes, 1)
        while len(blocks) >= self._most_blocks(array):
            del blocks[next(iter(blocks))]
        self._sizes[array.token] = (len(blocks) + 1) * size
        self._groups[array.token] = array.group
        if len(blocks) < 2:
            # Arrays that are read together must stay, whatever their size, or each row would inflate a chunk.
            total = sum(self._sizes.values())
            for token in [token for token in self._arrays if self._groups[token] != array.group]:
                if total <= self._TOTAL_BYTES and len(self._arrays) <= self._MOST_ARRAYS:
                    break
                total -= self._drop(token)


_blocks = _Blocks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blocks.reset)
    os.register_at_fork(after_in_child=_opened.clear)


@dataclass(eq=False)
class Rows(Column):
    """Rows of an array, or of one member of a structured array."""

    array: StoredArray
    path: tuple[str, ...]
    rows: Numbers

    def __post_init__(self) -> None:
        array = self.array
        self.suits_threads = array.suits_threads
        self._is_plain = array.dtype.kind in "biufc" and array.dtype.isnative
        is_small = array.nbytes <= _SMALL_ARRAY_BYTES and not array.dtype.hasobject
        self._block_rows = array.shape[0] if is_small and array.chunk_rows == 1 else array.chunk_rows

    def __len__(self) -> int:
        return len(self.rows)

    def get(self, number: int) -> Any:
        array, row = self.array, self.rows.item(number)
        if fault := array.fault(row):
            raise fault
        if self._block_rows == 1:
            return member(array.read(row, row + 1)[0], self.path)
        start = row - row % self._block_rows
        value = self._cached(start)[row - start]
        if self._is_plain:
            return value.copy() if len(array.shape) > 1 else value
        value = member(value, self.path)
        return value.copy() if isinstance(value, np.ndarray) and value.base is not None else value

    def take(self, numbers: Numbers) -> Column:
        return replace(self, rows=self.rows[numbers])

    def values(self) -> Sequence[Any]:
        whole = self.array.read(0, self.array.shape[0])
        return [self.array.fault(row) or member(whole[row], self.path) for row in self.rows.tolist()]

    def block_bytes(self) -> int | None:
        array = self.array
        if not array.dtype.hasobject:
            return array.row_bytes
        # Of values whose length varies, only HDF5's texts are expected to be small.
        is_text = array.dtype.metadata in ({"vlen": str}, {"vlen": bytes})
        return TEXT_BYTES if is_text and len(array.shape) == 1 else None

    def block(self, numbers: slice) -> NDArray[Any] | None:
        if self.array.has_faults:
            return super().block(numbers)
        values = self._read(self.rows[numbers])
        for name in self.path:
            values = values[name]
        return native(values) if values.dtype.kind in "biufc" else as_block(list(map(native, values)))

    def _read(self, rows: Numbers) -> Any:
        if self._block_rows == 1:
            return self.array.read_at(rows)
        return gathered(rows - rows % self._block_rows, lambda start, at: self._cached(start)[rows[at] - start])

    def _cached(self, start: int) -> NDArray[Any]:
        return _blocks.get(self.array, start, min(start + self._block_rows, self.array.shape[0]))

    def close(self) -> None:
        self.array.close()


def fitting_rows(rows: int, row_bytes: int) -> int:
    """The rows of one chunk, or an equal share of them where they would take too much memory."""
    return max(1, math.ceil(rows / max(1, math.ceil(rows * row_bytes / MAX_BLOCK_BYTES))))


def samples_by_row(
    listing: Listing, where: str, arrays: Mapping[str, StoredArray], prefix: str, options: SourceOptions
) -> Samples:
    """One sample for each row of the arrays that share a length. Its name is `prefix` followed by the row."""
    members = _members(arrays)
    files.check_field_count(where, len(members), options.max_fields)
    named = options.named_fields() & members.keys()
    length = _common_length(where, {name: members[name][0] for name in named} or arrays, strict=bool(named))
    rows = row_numbers(where, length)
    fitting = {name: pair for name, pair in members.items() if pair[0].shape[:1] == (length,)}
    if (others := [name for name in members if name not in fitting]) and not options.fields:
        shapes = some([f"{name} {members[name][0].shape}" for name in others])
        listing.notices.append(f"{where}: left out, for not having {length:,} rows: {shapes}. --fields chooses others.")
    # Keep all for a range of names, and for a name that is not here, so that the error can list them.
    if options.fields and options.named_fields() - {"label"} <= members.keys():
        fitting = {name: pair for name, pair in fitting.items() if name in named}

    if not options.fields and sum(len(array.shape) > 1 for array, _ in fitting.values()) > _MANY_FIELDS:
        listing.notices.append(
            f"{where}: its {len(fitting):,} arrays are taken as fields of {length:,} samples. If each array is a "
            "sample, stack them into one array, or save each as an npy file."
        )
    used = list(dict.fromkeys(array for array, _ in fitting.values()))
    for array in used:
        try:
            files.check_size(array.where, array.row_bytes, options.max_sample_bytes)
            listing.notices += array.examine(listing.digest)
        except BadSampleError as error:  # It is true of every row, so there is nothing to skip to.
            raise DataError(str(error)) from error
        array.group = used[0].token
    fields = {name: Ref(Rows(array, path, rows)) for name, (array, path) in fitting.items()}
    listing.label_names |= {name: array.label_names for name, (array, _) in fitting.items() if array.label_names}
    chunks = chunk_numbers(used, rows, is_whole_source=not prefix)
    return Samples(Numbered(prefix, rows), Numbered(f"{where}, row ", rows), fields, rows, chunks)


def _members(arrays: Mapping[str, StoredArray]) -> dict[str, tuple[StoredArray, tuple[str, ...]]]:
    """Each field's array and member. Members go by their own names unless two arrays would then share one."""
    pairs = [(name, array, path) for name, array in arrays.items() for path in member_paths(array.dtype)]
    short = [member_name("" if path else name, path) for name, _, path in pairs]
    names = short if len(set(short)) == len(short) else [member_name(name, path) for name, _, path in pairs]
    return {name: (array, path) for name, (_, array, path) in zip(names, pairs, strict=True)}


def _common_length(where: str, arrays: Mapping[str, StoredArray], strict: bool) -> int:
    sizes: Counter[int] = Counter()
    for array in arrays.values():
        if array.shape and array.shape[0]:
            sizes[array.shape[0]] += array.nbytes
    shapes = some([f"{name} {array.shape}" for name, array in sorted(arrays.items())], 10) or "no arrays"
    if not sizes:
        raise DataError(f"{where}: it has no rows to convert: it holds {shapes}. Give arrays with a row per sample.")
    if strict and len({array.shape[:1] for array in arrays.values()}) > 1:
        raise DataError(f"{where}: the chosen fields differ in length: {shapes}. Choose fields of one length.")
    return sizes.most_common(1)[0][0]


def chunk_numbers(arrays: Sequence[StoredArray], rows: Numbers, is_whole_source: bool) -> Numbers | None:
    """Number the rows by runs that cover whole chunks of the largest arrays. None if any order reads as fast."""
    total = sum(array.row_bytes for array in arrays)
    heavy = [array for array in arrays if array.chunk_rows > 1 and array.row_bytes * 20 >= total]
    # What stays in memory whole can be shuffled by row, which mixes better.
    if not heavy or (is_whole_source and all(map(_Blocks.can_hold, heavy))):
        return None
    unit = max(heavy, key=lambda array: array.row_bytes).chunk_rows
    return rows // (unit * math.ceil(max(array.chunk_rows for array in heavy) / unit))
