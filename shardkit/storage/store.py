"""Store: what datasets and sources need of a folder, whether it is local or behind a URL."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO, Literal, NamedTuple

from shardkit.errors import StorageError
from shardkit.storage.ranges import ByteView, RangeReader, ReadHints
from shardkit.text import Notices

LOCK = "lock"
TEMPORARY_NAME = re.compile(r"\.(?P<final>.+)\.[0-9a-f]{16}\.partial")
"""What `publish` leaves behind if its process is killed."""
HUB_HASH = "//hub="
"""Comes before a version that is a hash from the Hugging Face Hub. No file's name holds it."""


def temporary_name(name: str) -> str:
    """Each attempt has its own, so that a rerun cannot race a writer that outlived its parent."""
    return f".{name}.{secrets.token_hex(8)}.partial"


class FileStatus(NamedTuple):
    """What a store says of a file."""

    size: int
    version: str
    """Changes when the content does."""
    touched: int = 0
    """When a local file was last written, renamed or put back from a copy, in nanoseconds."""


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


class Store(ABC):
    """A folder, local or remote, with range reads and atomic publishing. Picklable. Failures raise StorageError."""

    @abstractmethod
    def locate(self, name: str = "") -> str:
        """The path of a file in the store, or of the store itself, safe to show."""

    def address(self, name: str = "") -> str:
        """The same path with any credentials that the user wrote into it: to open again, never to show or keep."""
        return self.locate(name)

    @abstractmethod
    def child(self, name: str) -> "Store":
        """A sub-directory, which need not exist yet."""

    @abstractmethod
    def entries(self) -> dict[str, int | None]:
        """Each file's size, and None for each sub-directory. Empty if the store does not exist."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """A file's size, or None if there is no such file."""

    @abstractmethod
    def kind(self, name: str) -> Literal["file", "folder"] | None:
        """What is under this name, if anything. A broken link counts as a file, so that `stat` can explain it."""

    @abstractmethod
    def stat(self, name: str) -> FileStatus:
        """The status of a file that must exist."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The names in a folder, or none if it is not one. Cheaper than `entries`."""

    @abstractmethod
    def walk(self, folder: str, tree: Tree, prefix: str = "") -> None:
        """Add all that is visible below a folder to `tree`, with `prefix` before each name. Links are followed."""

    @abstractmethod
    def read(self, name: str, limit: int | None = None) -> bytes:
        """A whole file. One of more than `limit` bytes raises TooLargeError before much of it is read."""

    @abstractmethod
    def read_rows(self, name: str, offsets: Iterable[int], length: int, out: memoryview) -> None:
        """Fill `out` with `length` bytes from each offset in turn."""

    @abstractmethod
    def open(self, name: str) -> IO[bytes]:
        """A seekable stream over a file."""

    @abstractmethod
    def view(self, name: str) -> ByteView:
        """A file for random access."""

    @abstractmethod
    def reader(self, names: Sequence[str], sizes: Sequence[int], hints: ReadHints) -> RangeReader:
        """A reader of these files, which refuses any whose size is not the one given."""

    @abstractmethod
    def publish(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A stream whose bytes appear under `name`, whole and durable, only if the block ends without error."""

    def abort_uploads(self, is_ours: Callable[[str], object]) -> None:  # noqa: B027
        """Drop, by file name, what killed writers left where no listing shows it."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file if it exists."""

    @abstractmethod
    def remove_if_empty(self) -> None:
        """Remove this folder if it holds nothing. Never raises."""

    def free_space(self) -> int | None:
        """The bytes that can still be written, where that is known."""
        return None

    @abstractmethod
    def lock(self, folder: str, read_only_ok: bool, notices: Notices) -> AbstractContextManager[Callable[[], None]]:
        """Keep other conversions out, through the file `folder/LOCK`. Gives a function that raises if the lock is lost.

        With `read_only_ok`, a store that refuses writes is entered without a lock, since nothing may need writing.
        """

    @abstractmethod
    def spool(self) -> IO[bytes]:
        """A temporary local file that vanishes when closed, even if the process is killed."""


class TooLargeError(Exception):
    """A file is above the limit that `Store.read` was given."""

    def __init__(self, size: int) -> None:
        self.size = size


def already_locked(store: Store) -> StorageError:
    return StorageError(
        f"{store.locate()}: another conversion is running here. Wait for it to end, or choose another OUT."
    )
