"""A directory on a mounted file system."""

import errno
import mmap
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Literal

import numpy as np

from shardkit.errors import StorageError, storage_error, storage_errors
from shardkit.kernels.gather import LENGTH, OFFSET, UNREAD, gather
from shardkit.storage.local.reader import LocalReader
from shardkit.storage.names import in_natural_order, is_hidden
from shardkit.storage.ranges import ByteView, FetchedView, Int64s, RangeReader, ReadHints
from shardkit.storage.store import LOCK, FileStatus, Store, TooLargeError, Tree, already_locked, temporary_name
from shardkit.text import Notices

_SMALLEST_MAPPED = 1 << 20  # A mapping holds a descriptor, which a small file is not worth.
_WRITE_BUFFER = 128 << 10
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


class LocalStore(Store):
    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = "" if path is None else os.path.abspath(os.path.expanduser(path))

    def locate(self, name: str = "") -> str:
        return os.path.join(self.path, name) if self.path and name else self.path or name

    def child(self, name: str) -> "LocalStore":
        return LocalStore(self.locate(name))

    def entries(self) -> dict[str, int | None]:
        with storage_errors(self.path, "list"):
            try:
                return {name: self.size(name) for name in os.listdir(self.path)}
            except FileNotFoundError:
                return {}

    def size(self, name: str) -> int | None:
        with storage_errors(self.locate(name), "read"):
            try:
                status = os.stat(self.locate(name))
            except (FileNotFoundError, NotADirectoryError):
                return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def kind(self, name: str) -> Literal["file", "folder"] | None:
        path = self.locate(name)
        return "folder" if os.path.isdir(path) else "file" if os.path.lexists(path) else None

    def stat(self, name: str) -> FileStatus:
        path = self.locate(name)
        try:
            status = os.stat(path)
        except OSError as error:
            if os.path.islink(path):
                raise StorageError(
                    f"{path}: it is a broken link to {os.readlink(path)}. Restore its target, or remove the link."
                ) from error
            raise storage_error(path, "read", error) from error
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"{path}: cannot read it: it is not a regular file. Replace it with one, or remove it.")
        return FileStatus(status.st_size, str(status.st_mtime_ns), status.st_ctime_ns)

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.locate(folder))
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and self.kind(folder) == "folder":
                raise storage_error(self.locate(folder), "list", error) from error
            return []

    def walk(self, folder: str, tree: Tree, prefix: str = "") -> None:
        _walk(self.locate(folder), tree, prefix, (os.path.realpath(self.locate(folder)),))

    def read(self, name: str, limit: int | None = None) -> bytes:
        try:  # Not `storage_errors`, whose cost shows on a million small files.
            with open(self.locate(name), "rb", buffering=0) as file:
                if limit is not None and (size := os.fstat(file.fileno()).st_size) > limit:
                    raise TooLargeError(size)
                return file.readall()
        except OSError as error:
            raise storage_error(self.locate(name), "read", error) from error

    def read_rows(self, name: str, offsets: Iterable[int], length: int, out: memoryview) -> None:
        offsets = list(offsets)
        with storage_errors(self.locate(name), "read"), open(self.locate(name), "rb", buffering=0) as file:
            for number in (
                _gather_rows(file.fileno(), offsets, length, out) if len(offsets) > 1 else range(len(offsets))
            ):
                file.seek(offsets[number])
                rest = out[number * length : (number + 1) * length]
                while rest:
                    if not (count := file.readinto(rest)):
                        raise OSError("it became shorter during the conversion")
                    rest = rest[count:]

    def open(self, name: str) -> IO[bytes]:
        with storage_errors(self.locate(name), "read"):
            return open(self.locate(name), "rb")

    def view(self, name: str) -> ByteView:
        with storage_errors(self.locate(name), "read"), self.open(name) as file:
            if (size := os.fstat(file.fileno()).st_size) < _SMALLEST_MAPPED:
                return ByteView(np.frombuffer(file.read(), np.uint8))
            with suppress(OSError):  # A FUSE mount with direct_io refuses.
                return _MappedView(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return FetchedView(self.reader([name], [size], ReadHints()), size)

    def reader(self, names: Sequence[str], sizes: Sequence[int], hints: ReadHints) -> RangeReader:
        return LocalReader(self.path, names, sizes, hints)

    @contextmanager
    def publish(self, name: str) -> Iterator[IO[bytes]]:
        temporary = self.locate(temporary_name(name))
        try:
            with storage_errors(self.locate(name), "write"):
                os.makedirs(self.path, exist_ok=True)
                with open(temporary, "xb", buffering=_WRITE_BUFFER) as file:
                    yield file
                    file.flush()
                    _sync(file.fileno())
                os.replace(temporary, self.locate(name))
                self._sync_directory()
        finally:
            _unlink_if_possible(temporary)

    def delete(self, name: str) -> None:
        with storage_errors(self.locate(name), "delete"), suppress(FileNotFoundError):
            os.unlink(self.locate(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def free_space(self) -> int | None:
        for folder in (Path(self.path), *Path(self.path).parents):
            with suppress(OSError):
                usage = shutil.disk_usage(folder)
                return usage.free if usage.total else None
        return None

    @contextmanager
    def lock(self, folder: str, read_only_ok: bool, notices: Notices) -> Iterator[Callable[[], None]]:
        """The system lifts this lock when its process ends, however it ends, so it is never lost."""
        from filelock import FileLock, Timeout

        path = Path(self.path, folder, LOCK)
        created = [path.parent, *(above for above in path.parent.parents if not os.path.lexists(above))]
        # The soft fallback is a marker file, which would shut the folder after a kill on another host.
        lock = FileLock(path, blocking=False, fallback_to_soft=False)
        with ExitStack() as cleanup:
            for made in reversed(created):
                cleanup.callback(LocalStore(made).remove_if_empty)
            try:
                cleanup.enter_context(lock)
            except Timeout:
                raise already_locked(self) from None
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    notices.add(
                        f"{self.path}: this file system has no locks. Run only one conversion into it at a time."
                    )
                elif not (read_only_ok and error.errno in _READ_ONLY):
                    raise storage_error(self.path, "write", error) from error
            # Deleted while still held: filelock does not count a lock on a file that has been deleted.
            cleanup.callback(_unlink_if_possible, path)
            yield lambda: None

    def spool(self) -> IO[bytes]:
        # Beside the output, because the system's temporary folder is often small or in memory.
        with storage_errors(self.path, "write"):
            os.makedirs(self.path, exist_ok=True)
            return tempfile.TemporaryFile(dir=self.path)

    def _sync_directory(self) -> None:
        if sys.platform == "win32":
            return
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
                raise
        finally:
            os.close(descriptor)


class _MappedView(ByteView):
    def __init__(self, mapping: mmap.mmap) -> None:
        super().__init__(np.frombuffer(mapping, np.uint8))
        self._mapping = mapping

    def load(self, offsets: Int64s, lengths: Int64s) -> None:
        """Ask for just these pages, all at once. A fault on each in turn would read much around it."""
        with suppress(AttributeError, OSError, ValueError):
            for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
                self._mapping.madvise(
                    mmap.MADV_WILLNEED, offset - offset % mmap.PAGESIZE, length + offset % mmap.PAGESIZE
                )


def _gather_rows(descriptor: int, offsets: list[int], length: int, out: memoryview) -> list[int]:
    """Read many rows in one call. Returns the numbers of those that failed: a plain read will show why."""
    pieces = np.zeros((len(offsets), 4), np.int64)
    pieces[:, OFFSET], pieces[:, LENGTH] = offsets, length
    file, starts = np.array([[0, np.iinfo(np.int64).max, descriptor]]), np.arange(len(offsets)) * length
    outcomes = gather(file, pieces, np.frombuffer(out, np.uint8), starts, False).outcomes
    return np.flatnonzero(np.frombuffer(outcomes, np.uint8) == UNREAD).tolist()


def _walk(path: str, tree: Tree, prefix: str, real_parents: tuple[str, ...]) -> None:
    names, folders = [], set()
    with storage_errors(path, "list"), os.scandir(path) as found:
        for entry in found:
            if is_hidden(entry.name):
                continue
            names.append(entry.name)
            if entry.is_symlink() and not os.path.exists(entry.path):
                tree.broken_links.append(prefix + entry.name)
            elif entry.is_dir():
                folders.add(entry.name)
    if not names and prefix:
        tree.empty_folders.append(prefix[:-1])
    for name in in_natural_order(names):
        if name not in folders:
            tree.names.append(prefix + name)
            continue
        real = os.path.realpath(inner := os.path.join(path, name))
        if any(Path(above).is_relative_to(real) for above in real_parents):
            tree.loops.append(prefix + name)
        else:
            _walk(inner, tree, f"{prefix}{name}/", (*real_parents, real))


def _unlink_if_possible(path: str | Path) -> None:
    with suppress(OSError):
        os.unlink(path)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's cache.
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
