"""Finding the files that a table's cells name."""

import os
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

from shardkit.errors import StorageError, redact
from shardkit.sources import files
from shardkit.sources.kinds import ONE_SAMPLE_KINDS, kind_of
from shardkit.sources.names import base_name, counted, some, stem
from shardkit.sources.sample_files import Files
from shardkit.storage.urls import is_object_store, is_url, is_web, scheme_of, split_url


class Unfound(str):
    """Stands for a cell's file where none, or several, were found. It is the message that says so."""

    __slots__ = ()


@dataclass(eq=False)
class CellFiles(Files):
    """Files named in a table. One that is missing is an error only if its row is still chosen."""

    def check(self, fingerprint: files.Fingerprint) -> None:
        if unfound := [name for name in self.names if isinstance(name, Unfound)]:
            others = f" The same goes for {counted(len(unfound) - 1, 'more row')}." if len(unfound) > 1 else ""
            raise StorageError(f"{unfound[0]}{others} Correct the cell or --root, or choose rows with --only.")
        for name in filter(None, self.names):
            if is_web(name):  # Asking for each one's size would double the requests.
                fingerprint.add_text(redact(name))
            else:
                fingerprint.add_file(name)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _Folder:
    def __init__(self, names: list[str]) -> None:
        self.names = set(names)
        self._alike: dict[str, list[str]] | None = None

    def find(self, name: str, is_file: bool) -> list[str]:
        """The entries that `name` may mean: itself; else with an extension; else in other letter case."""
        if name in self.names and (not is_file or kind_of(name) in ONE_SAMPLE_KINDS):
            return [name]
        if self._alike is None:
            self._alike = defaultdict(list)
            for entry in sorted(self.names):
                self._alike[_folded(entry)].append(entry)
                if kind_of(entry) in ONE_SAMPLE_KINDS:
                    self._alike[_folded(stem(entry))].append(entry)
        alike = self._alike.get(_folded(name), [])
        if not is_file:
            return [entry for entry in alike if _folded(entry) == _folded(name)]
        alike = [entry for entry in alike if kind_of(entry) in ONE_SAMPLE_KINDS]
        return [entry for entry in alike if stem(entry) == name] or alike


class Finder:
    """Looks cells up under --root and beside their table, listing each folder once."""

    def __init__(self, root: str | None) -> None:
        self._root = root
        self._folders: dict[str, _Folder] = {}
        self._below_root: dict[str, list[str]] | None = None

    def find(self, cell: str, table_folder: str) -> list[str]:
        """The paths that a cell may mean."""
        cell = cell.strip()
        if not cell or len(cell) > 4096 or "\0" in cell:
            return []
        if "://" in cell:
            return self._at_url(cell, table_folder)
        for base in filter(None, (self._root, table_folder)):
            for text in dict.fromkeys((cell, cell.replace("\\", "/"))):
                if paths := self._follow(base, text):
                    return paths
        return self._search(cell.replace("\\", "/")) if self._root and not is_web(self._root) else []

    def _at_url(self, url: str, table_folder: str) -> list[str]:
        """A table cannot choose just any of fsspec's backends, some of which run code."""
        if is_web(url):
            return [url]
        if is_object_store(url) or (is_url(url) and scheme_of(url) == scheme_of(table_folder)):
            return self._follow(*split_url(url))
        return []

    def _follow(self, base: str, text: str) -> list[str]:
        if os.path.isabs(text):
            base, text = files.parent(text), os.path.basename(text)
        *folders, name = text.split("/")
        if is_web(base):  # It cannot be listed, so the cell must be exact.
            parts = [part for part in (*folders, name) if part not in ("", ".")]
            return [reduce(files.join, parts, base)] if kind_of(name) in ONE_SAMPLE_KINDS else []
        for folder in folders:
            matches = [folder] if folder in ("", ".", "..") else self._folder(base).find(folder, is_file=False)
            if len(matches) != 1:
                return []
            base = base if folder in ("", ".") else files.join(base, matches[0])
        return [files.join(base, match) for match in self._folder(base).find(name, is_file=True)]

    def _folder(self, path: str) -> _Folder:
        if path not in self._folders:
            self._folders[path] = _Folder(files.entries(path))
        return self._folders[path]

    def _search(self, text: str) -> list[str]:
        """Files in sub-folders of --root, for a cell that gives no folder."""
        assert self._root is not None
        if self._below_root is None:
            self._below_root = defaultdict(list)
            for name in files.walk(self._root).names:
                if "/" in name and kind_of(name) in ONE_SAMPLE_KINDS:
                    for key in (base_name(name), stem(base_name(name))):
                        self._below_root[_folded(key)].append(name)
        return [files.join(self._root, name) for name in self._below_root.get(_folded(text), [])]

    def resolve(self, cell: str, table_folder: str, origin: str) -> str:
        """The one path that a cell means, or an Unfound."""
        paths = self.find(cell, table_folder)
        if len(paths) == 1:
            return paths[0]
        if paths:
            return Unfound(f"{origin}: {cell!r} could mean any of {some(paths)}.")
        return Unfound(f"{origin}: found no file {cell!r} in {self._root or table_folder}.")
