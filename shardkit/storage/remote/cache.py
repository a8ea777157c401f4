"""Remote ranges through a local copy.

The copy fills until its share of the cap is reached, and the rest is read from the server each time. Under a shuffle
any rule that evicted blocks would only fetch more. Readers hold shared `flock`s, which lock libraries do not offer.
"""

import logging
import mmap
import os
import re
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import StorageError, UsageError, storage_errors
from shardkit.kernels.gather import CHECKSUM
from shardkit.parallel.background import result_of
from shardkit.storage.local.reader import LocalReader
from shardkit.storage.ranges import CacheSettings, Int64s, RangeReader, Ranges, ReadHints
from shardkit.storage.remote.reader import Bytes, RemoteReader

DATA = "data"
_FILLED = "filled"
_ENTRY_NAME = re.compile(r"shardkit-[0-9a-f]{16}")
_BLOCK = 1 << 20
_log = logging.getLogger("shardkit")


try:
    import fcntl
except ModuleNotFoundError:
    raise UsageError("The local cache needs file locks that this system lacks. Leave out cache_dir.") from None


class _Flags:
    """The file of one byte for each block, on a mount that refuses to map it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __getitem__(self, block: int) -> bool:
        return os.pread(self._descriptor, 1, block) == b"\1"

    def __setitem__(self, block: int, value: int) -> None:
        os.pwrite(self._descriptor, bytes([value]), block)


class CacheEntry:
    """One dataset's folder, held against eviction until `close`."""

    def __init__(self, settings: CacheSettings, wanted: int, blocks: int) -> None:
        root = Path(settings.folder).expanduser()
        self.path = root / f"shardkit-{settings.key}"
        with storage_errors(self.path, "write"), ExitStack() as files, _locked(root):
            self.path.mkdir(exist_ok=True)
            flags, self.data = (files.enter_context(_open(self.path / name)) for name in (_FILLED, DATA))
            if _try_lock(flags):  # Nobody else reads it, so its share may change.
                self._resize(flags, self.data, _make_room(root, self.path, settings.size, wanted), blocks)
            fcntl.flock(flags, fcntl.LOCK_SH)
            os.utime(self.path)
            self.size = os.fstat(self.data.fileno()).st_size
            """How many of the dataset's first bytes this folder may hold."""
            self.filled: mmap.mmap | _Flags = _Flags(flags.fileno())
            with suppress(OSError):
                self.filled = files.enter_context(mmap.mmap(flags.fileno(), blocks))
            self.close = files.pop_all().close

    @staticmethod
    def _resize(flags: IO[bytes], data: IO[bytes], size: int, blocks: int) -> None:
        if size < os.fstat(data.fileno()).st_size or os.fstat(flags.fileno()).st_size != blocks:
            flags.truncate(0)
            data.truncate(0)
            flags.write(bytes(blocks))  # Not left sparse: on a full disk, a write to a mapped hole is a SIGBUS.
        data.truncate(size)


def _open(path: Path) -> IO[bytes]:
    return open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    root.mkdir(parents=True, exist_ok=True)
    with _open(root / "shardkit.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A child forked meanwhile would keep it past the close.


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _make_room(root: Path, own: Path, cap: int | None, wanted: int) -> int:
    """Evict unused datasets, the longest unused first, and return how many of the wanted bytes now fit."""
    entries = {path: _status(path / DATA) for path in root.iterdir() if _ENTRY_NAME.fullmatch(path.name)}
    if cap is None:
        cap = (shutil.disk_usage(root).free + sum(used for _, used in entries.values())) // 2
    others = {path: size for path, (size, _) in entries.items() if path != own}
    for path in sorted(others, key=os.path.getmtime):
        if sum(others.values()) + wanted <= cap:
            break
        with _open(path / _FILLED) as flags:
            if _try_lock(flags):
                flags.truncate(0)  # First, so that after a kill no deleted block counts as filled.
                shutil.rmtree(path)
                del others[path]
    return max(0, min(wanted, cap - sum(others.values())))


def _status(path: Path) -> tuple[int, int]:
    """The bytes that a file may come to take, and those that it takes now."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_blocks * 512
    return 0, 0


class CachedReader(RangeReader):
    """Reads remote ranges through a local copy, which holds the files end to end and is filled block by block."""

    checks_for_free = True

    def __init__(self, remote: RemoteReader, sizes: Sequence[int], hints: ReadHints) -> None:
        assert hints.cache is not None
        self._remote, self._sizes = remote, np.array(sizes, np.int64)
        self._bases = np.cumsum([0, *sizes])
        self._first_blocks = np.cumsum([0, *(-(-self._sizes // _BLOCK))])
        self._entry = CacheEntry(hints.cache, int(self._bases[-1]), int(self._first_blocks[-1]) + 1)
        self._local = LocalReader(str(self._entry.path), [DATA], [self._entry.size], hints)
        self._lock = threading.RLock()
        self._filling: dict[int, Future[None]] = {}
        self._may_fill, self._closed = True, False

    def read(self, ranges: Ranges, out: NDArray[np.uint8], starts: Int64s) -> None:
        local = self._in_copy_once_filled(ranges)
        if local.any():
            self._local.read(self._in_copy(_some(ranges, local)), out, starts[local])
        if not local.all():
            self._remote.read(_some(ranges, ~local), out, starts[~local])

    def read_checked(self, pieces: Int64s, out: NDArray[np.uint8], starts: Int64s) -> list[int]:
        local, wrong = self._in_copy_once_filled(Ranges.of(pieces)), []
        if len(held := np.flatnonzero(local)):
            copied = np.column_stack([*self._in_copy(Ranges.of(pieces[held])), pieces[held, CHECKSUM]])
            wrong += held[self._local.read_checked(copied, out, starts[held])].tolist()
        if len(rest := np.flatnonzero(~local)):
            wrong += rest[self._remote.read_checked(pieces[rest], out, starts[rest])].tolist()
        return sorted(wrong)

    def will_need(self, ranges: Ranges) -> None:
        local = self._fits_in_copy(ranges)
        if local.any() and not self._fill(_some(ranges, local)):
            self._local.will_need(self._in_copy(_some(ranges, local)))
        self._remote.will_need(_some(ranges, ~local))

    def may_differ_if_read_again(self, ranges: Ranges) -> bool:
        with self._lock:
            for block in self._blocks(ranges) if not self._closed else ():
                self._entry.filled[block] = 0
        return self._remote.may_differ_if_read_again(ranges)

    def close(self) -> None:
        self._remote.close()
        self._local.close()
        with self._lock:
            self._closed, self._may_fill = True, False
            self._entry.close()

    def _in_copy_once_filled(self, ranges: Ranges) -> NDArray[np.bool_]:
        """Fetch the blocks that these ranges need, and say which ranges the copy then holds."""
        local = self._fits_in_copy(ranges)
        for fill in (fills := self._fill(_some(ranges, local))):
            result_of(fill)
        if not self._may_fill:
            local &= self._are_filled(ranges, local)
        self.waits = self._local.waits or not local.all() or bool(self._filling) or bool(fills)
        return local

    def _fits_in_copy(self, ranges: Ranges) -> NDArray[np.bool_]:
        ends = np.minimum(-(-(ranges.offsets + ranges.lengths) // _BLOCK) * _BLOCK, self._sizes[ranges.files])
        return self._bases[ranges.files] + ends <= self._entry.size

    def _in_copy(self, ranges: Ranges) -> Ranges:
        return Ranges(np.zeros_like(ranges.files), self._bases[ranges.files] + ranges.offsets, ranges.lengths)

    def _blocks(self, ranges: Ranges) -> list[int]:
        firsts = self._first_blocks[ranges.files] + ranges.offsets // _BLOCK
        stops = self._first_blocks[ranges.files] - (-(ranges.offsets + ranges.lengths) // _BLOCK)
        spans = dict.fromkeys(zip(firsts.tolist(), stops.tolist(), strict=True))
        return list(dict.fromkeys(block for first, stop in spans for block in range(first, stop)))

    def _are_filled(self, ranges: Ranges, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
        found = np.zeros_like(among)
        with self._lock:
            for number in np.flatnonzero(among).tolist() if not self._closed else ():
                blocks = self._blocks(Ranges(*(column[number : number + 1] for column in ranges)))
                found[number] = all(self._entry.filled[block] for block in blocks)
        return found

    def _fill(self, ranges: Ranges) -> list[Future[None]]:
        """Start fetching the blocks that the copy lacks, each once however many threads want it."""
        blocks, fills = self._blocks(ranges), []
        with self._lock:
            for block in blocks if self._may_fill else ():
                if self._entry.filled[block]:
                    continue
                if (fill := self._filling.get(block)) is None:
                    file = int(np.searchsorted(self._first_blocks, block, side="right")) - 1
                    offset = (block - int(self._first_blocks[file])) * _BLOCK
                    reply = self._remote.request(file, offset, min(_BLOCK, int(self._sizes[file]) - offset))
                    fill = self._filling[block] = Future()
                    reply.add_done_callback(partial(self._store, block, int(self._bases[file]) + offset))
                fills.append(fill)
        return fills

    def _store(self, block: int, offset: int, reply: Future[Bytes]) -> None:
        with self._lock:
            fill = self._filling.pop(block)
            try:
                self._write(block, offset, reply.result().data)
            except CancelledError:
                fill.set_exception(StorageError("The reader was closed during a read."))
            except Exception as error:
                fill.set_exception(error)
            else:
                fill.set_result(None)

    def _write(self, block: int, offset: int, data: memoryview) -> None:
        if not self._may_fill or self._entry.filled[block]:
            return
        try:
            if os.pwrite(self._entry.data.fileno(), data, offset) != len(data):
                raise OSError("the disk is full")
            self._entry.filled[block] = 1
        except OSError as error:
            self._may_fill = False
            _log.warning(
                "%s: the cache cannot be written (%s), so the rest comes from the server.", self._entry.path, error
            )


def _some(ranges: Ranges, chosen: NDArray[np.bool_]) -> Ranges:
    return Ranges(*(column[chosen] for column in ranges))
