"""Which files a user means by a list of shards: paths, folders, globs and brace lists."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from shardkit.errors import DataError, UsageError, storage_errors
from shardkit.formats.manifest import MANIFEST, WORK_FOLDER, read_manifest
from shardkit.sources.names import is_hidden, natural_key
from shardkit.storage.store import Store, open_store

_SHARD_NAME = re.compile(
    r".*\.(?:tar|tgz|tfrecords?|tfrec|record)(?:-[^./]*\d[^./]*)?(?:\.gz)?", re.IGNORECASE | re.DOTALL
)
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?[]")


def is_shard_name(name: str) -> bool:
    return bool(_SHARD_NAME.fullmatch(name))


def is_pattern(path: str) -> bool:
    return bool(_BRACES.search(path) or _WILDCARD.search(path)) and not _exists(path)


def is_dataset(folder: Store) -> bool:
    """Whether the folder's manifest is shardkit's, whole or not. Other tools use the same file name."""
    if folder.size(MANIFEST) is None:
        return False
    with storage_errors(folder.locate(MANIFEST), "read"), folder.open(MANIFEST) as file:
        head = file.read(128)
    return head.startswith(b'{"checksum": "') or b'"format": "shardkit"' in head


def split_path(path: str) -> tuple[Store, str]:
    """The store that holds a file, and the file's name."""
    folder, name = os.path.split(path)
    return open_store(folder or "."), name


def find_shards(patterns: Sequence[str]) -> list[str]:
    """The shards' full paths, in the order given. A path that exists is never taken for a pattern."""
    paths = []
    for pattern in patterns:
        for expanded in [pattern] if _exists(pattern) else _expand_braces(pattern):
            if not (found := list(_matches(expanded))):
                raise DataError(f"{expanded}: no tar or TFRecord shard is there. Check the path.")
            paths += found
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise UsageError(f"{repeated[0]}: the shard is given twice, which would repeat its samples. Give it once.")
    return paths


def _exists(path: str) -> bool:
    store, name = split_path(path)
    return store.size(name) is not None or bool(open_store(path).entries())


def _expand_braces(pattern: str) -> Iterator[str]:
    """`{008..010}` keeps its zeros, `{a,b}` lists alternatives and `::` joins lists, as in WebDataset."""
    if "::" in pattern and "://" not in pattern:
        for part in pattern.split("::"):
            yield from _expand_braces(part)
    elif match := _BRACES.search(pattern):
        for choice in match[3].split(",") if match[3] else _count(match[1], match[2]):
            yield from _expand_braces(pattern[: match.start()] + choice + pattern[match.end() :])
    else:
        yield pattern


def _count(first: str, last: str) -> Iterator[str]:
    width = max((len(end) for end in (first, last) if end.startswith("0") and end != "0"), default=0)
    step = 1 if int(first) <= int(last) else -1
    return (str(number).zfill(width) for number in range(int(first), int(last) + step, step))


def _matches(pattern: str) -> Iterator[str]:
    store, name = split_path(pattern)
    if store.size(name) is not None:
        yield store.locate(name)
        return
    for path in _glob(pattern) if is_pattern(pattern) else [pattern]:
        store, name = split_path(path)
        if store.size(name) is not None:
            yield store.locate(name)
        else:
            yield from _shards_in(open_store(path))


def _shards_in(folder: Store) -> list[str]:
    entries = folder.entries()
    if is_dataset(folder) and not (manifest := read_manifest(folder)).foreign:
        return [folder.locate(shard.name) for shard in manifest.shards]
    if WORK_FOLDER in entries:
        raise DataError(f"{folder.locate()}: the conversion has not finished. Run its command again to resume it.")
    names = [name for name, size in entries.items() if size is not None and is_shard_name(name) and not is_hidden(name)]
    return [folder.locate(name) for name in _in_order(names)]


def _glob(pattern: str) -> list[str]:
    folder, name = os.path.split(pattern.rstrip("/" + os.sep))
    found = []
    for parent in _glob(folder) if is_pattern(folder) else [folder]:
        for store in _folders_under(parent) if name == "**" else [open_store(parent or ".")]:
            if name == "**":
                found.append(store.locate())
            elif store.size("") is None:
                names = [
                    entry for entry in store.entries() if fnmatch.fnmatchcase(entry, name) and not is_hidden(entry)
                ]
                found += map(store.locate, _in_order(names))
    return found


def _folders_under(path: str) -> Iterator[Store]:
    store = open_store(path or ".")
    if store.size("") is None:
        yield store
        for name in _in_order([name for name, size in store.entries().items() if size is None and not is_hidden(name)]):
            yield from _folders_under(store.locate(name))


def _in_order(names: list[str]) -> list[str]:
    return sorted(sorted(names), key=natural_key)
