"""The user's files by path or URL: what their names say, and reading them through their store."""

import hashlib
import json
import os
import re
import sys
from array import array
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import compress
from typing import IO

from shardkit.errors import BadSampleError, DataError, StorageError, UsageError, redact
from shardkit.sources.archives.store import is_in_archive
from shardkit.sources.archives.store import store_for as store_for
from shardkit.storage.remote.store import remembering_listings
from shardkit.storage.store import HUB_HASH, TooLargeError, Tree
from shardkit.storage.urls import is_url, is_web, join_url, origin_of, split_location, split_url
from shardkit.text import format_size

WINDOWS_1252 = "cp1252"
_MOST_ASKED_SINGLY = 8


def base_name(name: str) -> str:
    return name.rpartition("/")[2]


def suffix(name: str) -> str:
    """The extension in lower case, with its dot, or "". That of scan.nii.gz is ".nii.gz"."""
    dot = name.rfind(".")
    if dot <= name.rfind("/") + 1:
        return ""
    last = name[dot:].lower()
    return suffix(name[:dot]) + last if last == ".gz" else last


def stem(name: str) -> str:
    """The name, with its folders, less its extension."""
    return name[: len(name) - len(suffix(name))]


def exists(path: str) -> bool:
    return store_for(path).kind(path) is not None


def is_file(path: str) -> bool:
    return store_for(path).kind(path) == "file"


def is_folder(path: str) -> bool:
    return store_for(path).kind(path) == "folder"


def is_local(path: str) -> bool:
    """Whether the system itself can open this path: it is no URL, and leads into no archive."""
    return not is_url(path) and not is_in_archive(path)


def can_list(folder: str) -> bool:
    """False on the web, which has no folders except in archives."""
    return not is_web(folder) or is_in_archive(join(folder, "any"))


def is_same(first: str, second: str) -> bool:
    if is_url(first) or is_url(second):
        return absolute(first) == absolute(second)
    return os.path.realpath(first) == os.path.realpath(second)


def absolute(path: str) -> str:
    """The absolute form of a path, which also holds in a worker with another working directory."""
    if is_url(path):
        return path if is_web(path) else path.rstrip("/")
    # After a link, ".." leads to the parent of its target, which abspath does not know.
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)


def join(folder: str, name: str) -> str:
    if "://" in folder and is_url(folder):
        return parent(folder) if name == ".." else join_url(folder, name)
    return os.path.join(folder, name)


def parent(path: str) -> str:
    return split_location(path)[0]


def relative_to_common_folder(paths: list[str]) -> tuple[str, list[str]]:
    """The deepest folder that holds all these absolute paths, and their names in it."""
    if any(map(is_url, paths)):
        return _relative_to_common_url(paths)
    root = os.path.commonpath([parent(path) for path in paths])
    return root, [os.path.relpath(path, root).replace(os.sep, "/") for path in paths]


def _relative_to_common_url(urls: list[str]) -> tuple[str, list[str]]:
    pairs = [split_location(url) for url in urls]
    while len({folder for folder, _ in pairs}) > 1:
        deepest = max((folder for folder, _ in pairs), key=lambda folder: len(redact(folder)))
        above, last = split_url(deepest) if is_url(deepest) else ("", "")
        if not last or not all(is_url(url) and origin_of(url) == origin_of(urls[0]) for url in urls):
            raise UsageError(f"{urls[0]} and the other sources have no folder in common. List the files in a table.")
        pairs = [(above, f"{last}/{name}") if folder == deepest else (folder, name) for folder, name in pairs]
    return pairs[0][0], [name for _, name in pairs]


def size(path: str) -> int:
    """A file's size. Anything but a regular file raises StorageError."""
    return store_for(path).stat(path).size


def open_file(path: str) -> IO[bytes]:
    """A seekable stream. The caller turns the errors of later reads into StorageError."""
    return store_for(path).open(path)


def read(path: str, limit: int | None = None) -> bytes:
    """A whole file, unless it is larger than `limit`, the value of --max-sample-bytes."""
    try:
        return store_for(path).read(path, limit)
    except TooLargeError as error:
        raise _too_large(path, error.size, limit or 0) from None


def decode_text(data: bytes, path: str) -> tuple[str, str]:
    """The text, without its byte order mark, and the name of its encoding.

    The first bytes decide between UTF-8, UTF-16 and UTF-32. Data that is not valid in that one is Windows-1252.
    `chunk_size=0` stops the library from judging the words, which makes it misread some short UTF-8 tables.
    """
    from charset_normalizer import from_bytes  # Slow to import, and most conversions read no text.

    encodings = [json.detect_encoding(data).removesuffix("-sig"), WINDOWS_1252]
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False).best()
    if match is None:
        raise DataError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, or is cut or damaged. "
            "Save it as UTF-8 ('CSV UTF-8' in Excel)."
        )
    text = str(match)
    if (zero := text.find("\0")) >= 0:
        raise DataError(
            f"{path}, line {line_at(text, zero)}: there is a zero byte, so the file is cut or damaged, is not text, "
            "or is UTF-16 without a byte order mark. Copy it again, or save it as UTF-8."
        )
    return text, match.encoding


def encoding_notices(text: str, encoding: str, path: str) -> list[str]:
    """A notice if `decode_text` read letters as Windows-1252, which a file in any other old encoding passes for."""
    if encoding != WINDOWS_1252 or not (letter := re.search(r"[^\0-\x7f]", text)):
        return []
    nearby = text[max(0, letter.start() - 15) : letter.start() + 15]
    return [
        f"{path}, line {line_at(text, letter.start())}: the file is not UTF-8, so it was read as Windows-1252: "
        f"{nearby!r}. If those letters are wrong, save it as UTF-8."
    ]


def line_at(text: str, position: int) -> int:
    """The number, from 1, of the line that holds a character."""
    return (text.count("\n", 0, position) or text.count("\r", 0, position)) + 1


def check_size(origin: str, nbytes: int, limit: int) -> None:
    """Refuse a sample above --max-sample-bytes."""
    if nbytes > limit:
        raise _too_large(origin, nbytes, limit)


def check_field_count(where: str, count: int, limit: int) -> None:
    """Refuse a source above --max-fields."""
    if count > limit:
        raise DataError(
            f"{where}: it has {count:,} fields or more, above the limit of {limit:,}. "
            "Leave some out, or raise --max-fields."
        )


def _too_large(origin: str, nbytes: int, limit: int) -> BadSampleError:
    return BadSampleError(
        f"{origin}: a sample takes {format_size(nbytes)}, above the limit of {format_size(limit)}. "
        "If that is right, raise --max-sample-bytes."
    )


def entries(folder: str) -> list[str]:
    """The names in a folder, or none if it is not one."""
    return store_for(folder).names(folder)


def walk(root: str, tops: Iterable[str] = ("",)) -> Tree:
    """List `root`, or only the files and folders `tops` in it, following links."""
    tree = Tree(root)
    for top in tops:
        if is_folder(path := join(root, top)):
            store_for(path).walk(path, tree, f"{top}/" if top else "")
        else:
            tree.names.append(top)
    return tree


def _stamps_of(path: str) -> Iterator[int]:
    """Hashes of a file's size and time. A server may word the time one way for one file, and another in a listing."""
    yield hash(store_for(path).stat(path)[:2])
    for is_listed in (False, True) if is_url(path) else ():
        with remembering_listings():
            if is_listed:
                entries(parent(path))
            status = store_for(path).stat(path)
        yield hash(status[:2])


def without_hub_hashes(text: str) -> str:
    """A fingerprint, or a line that goes into one, as the first release made it."""
    return re.sub(f"{HUB_HASH}[0-9a-f]+", "", text)


class Fingerprint:
    """A digest of files' names, sizes and times. It does not depend on where their folder is."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._hub_digest = ""
        """Of the Hub's hashes. They are kept apart, because the first release's fingerprints lack them."""
        self.latest = (0, "")
        """The time and path of the local file that changed last. It is no part of the digest."""
        self.count = 0
        """How many files and texts it has taken in, for a display of progress."""
        # What was taken in, in order: a file's folder, name and a hash of its size and time; or None, a text and 0.
        self._roots: list[str | None] = []
        self._names: list[str] = []
        self._stamps = array("q")
        self._watched: list[Fingerprint] = []

    def add(self, root: str, names: Iterable[str]) -> None:
        """Take in these files, each of which must exist."""
        root = sys.intern(root)
        prefix = None if is_url(root) else join(root, "")  # `join` would show in the time for a million local files.
        for name in names:
            path = join(root, name) if prefix is None else prefix + name
            size, version, touched = store_for(path).stat(path)
            self._take(f"{name}\0{size}\0{version}", root, name, hash((size, version)))
            if touched > self.latest[0]:
                self.latest = touched, path

    def add_file(self, path: str) -> None:
        folder, name = split_location(path)
        self.add(folder, [name])

    def add_text(self, text: str) -> None:
        self._take(text, None, text, 0)

    def watch(self, other: "Fingerprint") -> None:
        """Let `latest` and `changed_file` cover the files of another fingerprint too. The digest stays as it is."""
        self._watched.append(other)
        self.latest = max(self.latest, other.latest)

    def _take(self, line: str, root: str | None, name: str, stamp: int) -> None:
        if HUB_HASH in line:
            self._hub_digest = HUB_HASH + hashlib.sha256(ascii((self._hub_digest, line)).encode()).hexdigest()
            line = without_hub_hashes(line)
        self._digest.update(line.encode(errors="surrogatepass") + b"\n")
        self.count += 1
        self._roots.append(root)
        self._names.append(name)
        self._stamps.append(stamp)

    def paths(self) -> Iterator[str]:
        return (join(root, name) for root, name in zip(self._roots, self._names, strict=True) if root is not None)

    def changed_file(self) -> str | None:
        """A file that is gone or whose size or time has changed since it was taken in, if there is one."""
        with self._listed():
            stamps = compress(self._stamps, (root is not None for root in self._roots))
            for path, stamp in zip(self.paths(), stamps, strict=True):
                try:
                    if stamp not in _stamps_of(path):
                        return path
                except StorageError:
                    if exists(path):
                        raise
                    return path
        return next(filter(None, (other.changed_file() for other in self._watched)), None)

    def without(self, paths: Container[str]) -> str:
        """The digest that the source would have without these files."""
        rest = Fingerprint()
        with self._listed():
            for root, name in zip(self._roots, self._names, strict=True):
                if root is None:
                    rest.add_text(name)
                elif join(root, name) not in paths:
                    rest.add(root, [name])
        return str(rest)

    @contextmanager
    def _listed(self) -> Iterator[None]:
        """Inside the block, remote files that share a folder are known from one listing of it."""
        with remembering_listings():
            is_remote = any(is_url(root) for root in set(self._roots) if root)
            for folder, count in Counter(map(parent, self.paths()) if is_remote else ()).items():
                if count > _MOST_ASKED_SINGLY and is_url(folder):
                    with suppress(StorageError):  # The credentials may allow reading but no listing.
                        entries(folder)
            yield

    def __str__(self) -> str:
        return self._digest.hexdigest() + self._hub_digest
