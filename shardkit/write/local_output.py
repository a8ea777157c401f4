"""What depends on where OUT is: its lock, free space, folders, and its place among the sources."""

import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath, PurePosixPath

from shardkit.errors import StorageError, UsageError, redact, storage_error
from shardkit.formats.manifest import WORK_FOLDER
from shardkit.storage.local import LocalStore
from shardkit.storage.remote import RemoteStore
from shardkit.storage.store import Store
from shardkit.storage.urls import is_object_store, is_url
from shardkit.write.lease import LOCK, leased
from shardkit.write.notices import Notices

_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


def refuse_overlap(out: Store, sources: Iterable[str]) -> None:
    target = _resolved(out.locate())
    for source in sources:
        path = _resolved(source)
        if target.is_relative_to(path):
            relation = "is" if target == path else "lies inside"
            raise UsageError(f"{out.locate()}: OUT {relation} the source {source}. Choose a folder outside the source.")
        if path.is_relative_to(target):
            raise UsageError(f"{out.locate()}: OUT holds the source {source}. Choose a new or empty folder.")


def _resolved(location: str) -> PurePath:
    return PurePosixPath(redact(location)) if is_url(location) else Path(os.path.realpath(location))


def free_space(out: Store) -> int | None:
    """None where it is unknown."""
    if isinstance(out, LocalStore):
        for folder in (Path(out.path), *Path(out.path).parents):
            with suppress(OSError):
                usage = shutil.disk_usage(folder)
                return usage.free if usage.total else None
    return None


def remove_if_empty(store: Store) -> None:
    if isinstance(store, LocalStore):
        with suppress(OSError):
            os.rmdir(store.path)
    elif isinstance(store, RemoteStore) and not is_object_store(store.url):
        with suppress(Exception):  # Each backend has errors of its own.
            if not store.entries():
                store.endpoint.system.rmdir(store.endpoint.path_of(store.url))


@contextmanager
def locked(out: Store, holds_dataset: bool, notices: Notices) -> Iterator[Callable[[], None]]:
    """Keep other conversions out. Gives a function that raises if the lock has been lost, as only a lease can be."""
    if isinstance(out, RemoteStore):
        try:
            with leased(out, holds_dataset, notices) as confirm:
                yield confirm
        finally:
            remove_if_empty(out.child(WORK_FOLDER))
    else:
        with _locked_folder(out, holds_dataset, notices):
            yield lambda: None


@contextmanager
def _locked_folder(out: Store, holds_dataset: bool, notices: Notices) -> Iterator[None]:
    """The system lifts the lock when its process ends, however it ends."""
    work = Path(out.locate(WORK_FOLDER))
    created = [work, *(folder for folder in work.parents if not os.path.lexists(folder))]
    descriptor = None
    try:
        try:
            descriptor = _acquire(work / LOCK, notices)
        except StorageError:
            raise
        except OSError as error:
            if not (holds_dataset and error.errno in _READ_ONLY):  # It may well need nothing written.
                raise storage_error(out.locate(), "write", error) from error
        yield
    finally:
        if descriptor is not None:
            _release(work / LOCK, descriptor)
        for folder in created:
            remove_if_empty(LocalStore(folder))


def _acquire(path: Path, notices: Notices) -> int:
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            raise StorageError(
                f"{path.parents[1]}: another conversion is running here. Wait for it to end, or choose another OUT."
            ) from None
        except OSError:
            notices.add(f"{path.parents[1]}: this file system has no locks. Run only one conversion into it at a time.")
        with suppress(FileNotFoundError):  # The last holder deletes the file, and a lock on that one guards nothing.
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _release(path: Path, descriptor: int) -> None:
    if sys.platform == "win32":  # An open file cannot be deleted there.
        os.close(descriptor)
    with suppress(OSError):
        path.unlink()
    if sys.platform != "win32":
        os.close(descriptor)
