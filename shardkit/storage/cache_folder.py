"""The local cache's directory: one folder per dataset, within a size cap, shared by the processes of a host.

A dataset's folder is named by its content, so a replaced dataset never meets old blocks. `data` is a sparse copy of
the start of its shards, and `filled` has a byte for each block, set only after the block is written. All locks are
`flock`s, which die with their process.
"""

import mmap
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from shardkit.errors import UsageError, storage_errors
from shardkit.storage.store import CacheSettings

try:
    import fcntl
except ModuleNotFoundError:
    raise UsageError("The local cache needs file locks that this system lacks. Leave out cache_dir.") from None

DATA = "data"
_FILLED = "filled"
_ENTRY_NAME = re.compile(r"shardkit-[0-9a-f]{16}")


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
            """How many of the dataset's first bytes have a place here."""
            self.filled = files.enter_context(mmap.mmap(flags.fileno(), blocks))
            self.close = files.pop_all().close

    @staticmethod
    def _resize(flags: IO[bytes], data: IO[bytes], size: int, blocks: int) -> None:
        if size < os.fstat(data.fileno()).st_size or os.fstat(flags.fileno()).st_size != blocks:
            flags.truncate(0)
            data.truncate(0)
            flags.write(bytes(blocks))  # Not left sparse: on a full disk, writing to a hole through a mapping kills.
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
                flags.truncate(0)  # First, so that a kill half-way leaves no flag without its block.
                shutil.rmtree(path)
                del others[path]
    return max(0, min(wanted, cap - sum(others.values())))


def _status(path: Path) -> tuple[int, int]:
    """The bytes that a file may come to take, and those that it takes now."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_blocks * 512
    return 0, 0
