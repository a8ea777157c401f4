"""All that sources ask of the file system. Failures raise StorageError."""

import hashlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO

from shardkit.errors import BadSampleError, StorageError, storage_error, storage_errors
from shardkit.sources.names import is_hidden, natural_key
from shardkit.storage.sizes import format_size


@dataclass
class Tree:
    """The visible content of a folder. Names are relative to `root`, with forward slashes, in natural order."""

    root: str
    names: list[str] = field(default_factory=list)
    empty_folders: list[str] = field(default_factory=list)
    loops: list[str] = field(default_factory=list)
    """Links to a folder that they lie in, which are not followed."""
    broken_links: list[str] = field(default_factory=list)
    """These are in `names` too, so that one that stands for a sample is an error."""


def exists(path: str) -> bool:
    return os.path.lexists(path)


def is_folder(path: str) -> bool:
    return os.path.isdir(path)


def is_same(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def absolute(path: str) -> str:
    """The path as a process with another working directory must give it."""
    # After a link, ".." leads to the parent of its target, which abspath does not know.
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)


def join(folder: str, name: str) -> str:
    return os.path.join(folder, name)


def parent(path: str) -> str:
    return os.path.dirname(path)


def relative_to_common_folder(paths: list[str]) -> tuple[str, list[str]]:
    """The deepest folder that holds all these absolute paths, and their names in it."""
    root = os.path.commonpath([parent(path) for path in paths])
    return root, [os.path.relpath(path, root).replace(os.sep, "/") for path in paths]


def size(path: str) -> int:
    return _status(path).st_size


def open_file(path: str) -> IO[bytes]:
    """A seekable stream. The caller turns the errors of later reads into StorageError."""
    with storage_errors(path, "read"):
        return open(path, "rb")


def read(path: str, limit: int | None = None) -> bytes:
    """A whole file, unless it is larger than `limit`, the value of --max-sample-bytes."""
    try:
        with open(path, "rb", buffering=0) as file:
            if limit is not None:
                check_size(path, os.fstat(file.fileno()).st_size, limit)
            return file.readall()
    except OSError as error:
        raise storage_error(path, "read", error) from error


def read_ranges(path: str, offsets: Iterable[int], length: int, out: memoryview) -> None:
    """Fill `out` with `length` bytes from each offset in turn."""
    try:
        with open(path, "rb", buffering=0) as file:
            for number, offset in enumerate(offsets):
                file.seek(offset)
                rest = out[number * length : (number + 1) * length]
                while rest:
                    if not (count := file.readinto(rest)):
                        raise OSError("it became shorter during the conversion")
                    rest = rest[count:]
    except OSError as error:
        raise storage_error(path, "read", error) from error


def check_size(origin: str, nbytes: int, limit: int) -> None:
    """Refuse a sample above --max-sample-bytes."""
    if nbytes > limit:
        raise BadSampleError(
            f"{origin}: a sample takes {format_size(nbytes)}, above the limit of {format_size(limit)}. "
            "If that is right, raise --max-sample-bytes."
        )


def entries(folder: str) -> list[str]:
    """The names in a folder, or none if it is not one."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return []
    except OSError as error:
        if not is_folder(folder):
            return []
        raise storage_error(folder, "list", error) from error


def walk(root: str, tops: Iterable[str] = ("",)) -> Tree:
    """List `root`, or only the files and folders `tops` in it, following links."""
    tree = Tree(root)
    for top in tops:
        path = join(root, top)
        if is_folder(path):
            _walk(tree, top + "/" if top else "", (os.path.realpath(path),))
        else:
            tree.names.append(top)
    return tree


def _walk(tree: Tree, prefix: str, real_parents: tuple[str, ...]) -> None:
    path = join(tree.root, prefix)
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
    names.sort()  # Settles ties such as 01 and 1.
    names.sort(key=natural_key)
    for name in names:
        if name not in folders:
            tree.names.append(prefix + name)
            continue
        real = os.path.realpath(join(path, name))
        if any(join(above, "").startswith(join(real, "")) for above in real_parents):
            tree.loops.append(prefix + name)
        else:
            _walk(tree, f"{prefix}{name}/", (*real_parents, real))


def _status(path: str) -> os.stat_result:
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
    return status


class Fingerprint:
    """A digest of files' names, sizes and times. It does not depend on where their folder is."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def add(self, root: str, names: Iterable[str]) -> None:
        """Take in these files, each of which must exist."""
        prefix = join(root, "")
        for name in names:
            status = _status(prefix + name)
            self._digest.update(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\n".encode("utf-8", "surrogatepass"))

    def add_file(self, path: str) -> None:
        folder, name = os.path.split(path)
        self.add(folder, [name])

    def add_text(self, text: str) -> None:
        self._digest.update(text.encode(errors="surrogatepass") + b"\n")

    def __str__(self) -> str:
        return self._digest.hexdigest()
