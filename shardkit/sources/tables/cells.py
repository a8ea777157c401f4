"""Making a source's columns from a table's cells: the files that they name, or the values that they hold."""

import os
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeGuard

import numpy as np

from shardkit.errors import BadSampleError, StorageError, redact
from shardkit.formats.schema import Field, Kind
from shardkit.options import SourceOptions
from shardkit.pixels.picture import suffix_of
from shardkit.sources import files
from shardkit.sources.columns import Column, Values
from shardkit.sources.files import base_name, stem
from shardkit.sources.kinds import Files, Kinds
from shardkit.sources.samples import ImageFile
from shardkit.storage.urls import is_object_store, is_url, is_web, scheme_of, split_url
from shardkit.text import counted, some

_FILES_COMPARED = 3
_KINDS: dict[type, Kind] = {str: "text", bytes: "bytes"}


class Unfound(str):
    """The error message for a cell that names no file, or several. It is held in place of the path."""

    __slots__ = ()


def is_found(path: str | None) -> TypeGuard[str]:
    return bool(path) and not isinstance(path, Unfound)


@dataclass(eq=False)
class CellFiles(Files):
    """Files named in a table. One that is missing is an error only if its row is still chosen."""

    def check(self, fingerprint: files.Fingerprint) -> None:
        if unfound := [name for name in self.names if isinstance(name, Unfound)]:
            others = f" The same goes for {counted(len(unfound) - 1, 'more row')}." if len(unfound) > 1 else ""
            raise StorageError(f"{unfound[0]}{others} Correct the cell or --root, or choose rows with --only.")
        for name in filter(None, self.names):
            # Asking a web server for each file's size would double the requests.
            if is_web(name) and not files.can_list(files.parent(name)):
                fingerprint.add_text(redact(name))
            else:
                fingerprint.add_file(name)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _Folder:
    """The names in one folder."""

    def __init__(self, names: list[str], kinds: Kinds) -> None:
        self.names, self.kinds = set(names), kinds
        self._alike: dict[str, list[str]] | None = None

    def find(self, name: str, is_file: bool) -> list[str]:
        """The entries that `name` may mean: itself; else with an extension; else in other letter case."""
        if name in self.names and (not is_file or self.kinds.is_sample(name)):
            return [name]
        if self._alike is None:
            self._alike = defaultdict(list)
            for entry in sorted(self.names):
                self._alike[_folded(entry)].append(entry)
                if self.kinds.is_sample(entry):
                    self._alike[_folded(stem(entry))].append(entry)
        alike = self._alike.get(_folded(name), [])
        if not is_file:
            return [entry for entry in alike if _folded(entry) == _folded(name)]
        alike = [entry for entry in alike if self.kinds.is_sample(entry)]
        return [entry for entry in alike if stem(entry) == name] or alike


class CellFinder:
    """Looks cells up under --root and beside their table, listing each folder once."""

    def __init__(self, root: str | None, kinds: Kinds) -> None:
        self._root, self.kinds = root, kinds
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
        return self._search(cell.replace("\\", "/")) if self._root and files.can_list(self._root) else []

    def _at_url(self, url: str, table_folder: str) -> list[str]:
        """The files at a URL of the web, an object store or the table's own scheme. Other backends may run code."""
        if is_web(url):
            return [url]
        if is_object_store(url) or (is_url(url) and scheme_of(url) == scheme_of(table_folder)):
            return self._follow(*split_url(url))
        return []

    def _follow(self, base: str, text: str) -> list[str]:
        if os.path.isabs(text):
            base, text = files.parent(text), os.path.basename(text)
        *folders, name = text.split("/")
        if not files.can_list(base):  # The cell must be exact.
            parts = [part for part in (*folders, name) if part not in ("", ".")]
            return [reduce(files.join, parts, base)] if self.kinds.is_sample(name) else []
        for folder in folders:
            matches = [folder] if folder in ("", ".", "..") else self._folder(base).find(folder, is_file=False)
            if len(matches) != 1:
                return []
            if folder == ".." and not files.is_local(files.join(base, "")):  # The system cannot climb out of there.
                base = files.parent(base)
            elif folder not in ("", "."):
                base = files.join(base, matches[0])
        return [files.join(base, match) for match in self._folder(base).find(name, is_file=True)]

    def _folder(self, path: str) -> _Folder:
        if path not in self._folders:
            self._folders[path] = _Folder(files.entries(path), self.kinds)
        return self._folders[path]

    def _search(self, text: str) -> list[str]:
        """Files in sub-folders of --root, for a cell that gives no folder."""
        assert self._root is not None
        if self._below_root is None:
            self._below_root = defaultdict(list)
            for name in files.walk(self._root).names:
                if "/" in name and self.kinds.is_sample(name):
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


def unlike_arrays(paths: list[str], kinds: Kinds, options: SourceOptions) -> str:
    """Name two of the first files whose arrays differ in kind or number of axes, as x.npy and y.npy may. Else ""."""
    firsts: dict[str, tuple[str, tuple[str, int]]] = {}
    for path in list(dict.fromkeys(paths))[:_FILES_COMPARED]:
        if (kind := kinds.of(path)) and kind.load_file and not kind.fields:
            with suppress(BadSampleError):
                for key, value in kind.load_file(path, options).items():
                    form = np.asarray(value).dtype.kind, np.ndim(value)
                    if firsts.setdefault(key, (path, form))[1] != form:
                        return f"{firsts[key][0]} and {path}"
    return ""


@dataclass(eq=False)
class _EmbeddedImages(Values):
    """Encoded images held in the table itself."""

    max_bytes: int = 0

    def get(self, number: int) -> Any:
        if (image := self.items[number]) is not None:
            files.check_size(image.path, len(image.data), self.max_bytes)
        return image


def _image_bytes(cell: Any) -> bytes | None:
    """The bytes in a cell, or in a struct of `bytes` and `path` as Hugging Face writes it."""
    data = cell.get("bytes") if isinstance(cell, dict) and cell.keys() <= {"bytes", "path"} else cell
    return data if isinstance(data, bytes) else None


def holds_images(cells: list[Any]) -> bool:
    first = [cell for cell in cells if cell is not None][:16]
    return any(suffix_of(data) for data in map(_image_bytes, first) if data)


def image_column(cells: list[Any], origins: Column, max_bytes: int) -> Column:
    images = [
        None if cell is None else ImageFile(origins.get(row), _image_bytes(cell) or b"")
        for row, cell in enumerate(cells)
    ]
    return _EmbeddedImages(images, max_bytes=max_bytes)


def whole_numbers(cells: list[Any]) -> list[Any]:
    """1.0 and 2.0 as integers, if all cells are such: pandas writes a column of ids that way once one is missing."""
    if all(cell is None or (isinstance(cell, float) and cell.is_integer()) for cell in cells):
        return [None if cell is None else int(cell) for cell in cells]
    return cells


def typed_column(cells: list[Any]) -> Column:
    """The cells with their declared field. Lists of numbers become arrays."""
    present = [cell for cell in cells if cell is not None]
    types = set(map(type, present))
    if not types:
        return Values(cells)
    if all(issubclass(kind, bool | int | float | np.number | np.bool_) for kind in types):
        return _numbers(cells, present, types)
    if len(types) == 1 and (kind := _KINDS.get(next(iter(types)))):
        return Values(cells, Field("", kind))
    if types <= {list, np.ndarray} and (arrays := _arrays(cells)):
        return arrays
    return Values([cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells], Field("", "json"))


def _numbers(cells: list[Any], present: list[Any], types: set[type]) -> Column:
    dtype = np.result_type(*types)
    if types == {int} and not -(1 << 63) <= min(present) <= max(present) < 1 << 63:
        if min(present) < 0 or max(present) >= 1 << 64:
            return Values([None if cell is None else str(cell) for cell in cells], Field("", "text"))
        dtype = np.dtype(np.uint64)
    if len(types) > 1 or dtype == np.uint64:
        cells = [None if cell is None else dtype.type(cell) for cell in cells]
    return Values(cells, Field("", "number", dtype.name))


def _arrays(cells: list[Any]) -> Column | None:
    try:
        arrays = [None if cell is None else np.asarray(cell) for cell in cells]
    except ValueError:  # Lists of unequal lists.
        return None
    filled = [array for array in arrays if array is not None and array.size]
    if not filled or any(array.dtype.kind not in "biuf" or array.ndim != filled[0].ndim for array in filled):
        return None
    dtype = np.result_type(*{array.dtype for array in filled})
    inner = filled[0].shape[1:]
    # An empty list, such as that of an image with no boxes, has the other cells' inner axes.
    arrays = [
        None if array is None else array.astype(dtype, copy=False) if array.size else np.empty((0, *inner), dtype)
        for array in arrays
    ]
    sizes = zip(*{array.shape for array in arrays if array is not None}, strict=True)
    shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in sizes)
    return Values(arrays, Field("", "array", dtype.name, shape))
