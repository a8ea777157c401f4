"""The manifest: the file that lists a dataset's fields, shards and index. A write is committed by replacing it."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shardkit.errors import DamagedError, DataError, StorageError
from shardkit.formats.containers import CONTAINERS
from shardkit.formats.roles import PER_BOX, likely_classes
from shardkit.formats.schema import Field, fields_from_json
from shardkit.formats.versions import check_version, version_of
from shardkit.kernels.gather import crc32c
from shardkit.options.parsers import is_range
from shardkit.storage import open_store
from shardkit.storage.store import Store
from shardkit.storage.urls import is_url, split_url

MANIFEST = "manifest.json"
WORK_FOLDER = ".shardkit"
"""Where an unfinished conversion keeps its plan and its shards' indexes."""
COMMIT = "commit.json"
"""In the work folder of a folder of splits: the manifests that replace theirs together. Readers obey it."""

_FIRST_LINE = b'{"checksum": "%08x",\n'
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


@dataclass(frozen=True)
class ShardInfo:
    name: str
    size: int
    checksum: int
    samples: int


@dataclass(frozen=True)
class IndexInfo:
    name: str
    size: int
    checksum: int


@dataclass(frozen=True)
class Manifest:
    container: str
    fields: tuple[Field, ...]
    shards: tuple[ShardInfo, ...]
    index: IndexInfo
    classes: tuple[str, ...] | None = None
    foreign: bool = False
    """Whether others wrote the shards. Only then may their names lead out of the dataset's directory."""
    recipe: dict[str, Any] = field(default_factory=dict)
    """The options and constants that made the samples."""
    statistics: dict[str, Any] = field(default_factory=dict)
    """By image field: the `mean` and `std` of all samples."""
    skipped: list[dict[str, Any]] = field(default_factory=list)
    """The `row`, `name` and `reason` of each source sample that was left out."""
    writes: list[dict[str, Any]] = field(default_factory=list)
    """The plan of the conversion and of each append."""
    truncated: list[dict[str, Any]] = field(default_factory=list)
    """For each cut image that --allow-truncated took, the `row` and `name` of its sample."""
    file_starts: list[int] = field(default_factory=list)
    """Where samples are named by their numbers alone, those with which another source file begins."""

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    @property
    def split(self) -> str:
        """The split that it was written as, or "" for a dataset of its own."""
        split = self.writes[0].get("split") if self.writes else ""
        return split if isinstance(split, str) else ""

    @property
    def class_field(self) -> str:
        """The field whose ids `classes` names: `label`, or else one with a row for each box."""
        recorded = next((write["box_classes"] for write in self.writes if "box_classes" in write), None)
        if not recorded and any(entry.name == "label" for entry in self.fields):
            return "label"
        return recorded or likely_classes(entry.name for entry in self.fields if entry.role == PER_BOX.name) or "label"

    @property
    def id(self) -> str:
        """A hash of the content: equal for copies, different once any shard differs."""
        content = [(shard.size, shard.checksum) for shard in self.shards]
        return hashlib.sha256(json.dumps([content, self.index.checksum]).encode()).hexdigest()[:16]

    def to_bytes(self) -> bytes:
        """The file's content. The keys are part of the format, so they are not derived from the attributes."""
        document = {
            "format": "shardkit",
            "version": version_of(self.fields),
            "id": self.id,
            "samples": self.samples,
            "container": self.container,
            "fields": [entry.to_json() for entry in self.fields],
            "shards": [{**_file_entry(shard), "samples": shard.samples} for shard in self.shards],
            "index": _file_entry(self.index),
            "classes": self.classes,
            "foreign": self.foreign,
            "recipe": self.recipe,
            "statistics": self.statistics,
            "skipped": self.skipped,
            "writes": self.writes,
            **({"truncated": self.truncated} if self.truncated else {}),
            **({"file_starts": self.file_starts} if self.file_starts else {}),
        }
        body = json.dumps(document, indent=1).encode().removeprefix(b"{\n") + b"\n"
        return _FIRST_LINE % crc32c(body) + body


def write_manifest(store: Store, manifest: Manifest) -> None:
    with store.publish(MANIFEST) as file:
        file.write(manifest.to_bytes())


def read_manifest(store: Store) -> Manifest:
    """The store's manifest, or an error that says what is there instead."""
    own = None if store.size(MANIFEST) is None else parse_manifest(store.read(MANIFEST), store.locate(MANIFEST))
    for above, name in folders_above(store) if own is None or own.split else ():
        with suppress(StorageError):  # The credentials may allow no access above the dataset.
            if name not in (pending := read_commit(above)):
                continue
            if (committed := pending[name]) is None:
                raise DamagedError(
                    f"{store.locate()}: this split is left from the conversion that {above.locate()} held before an "
                    "interrupted --overwrite. Run that command again to remove it."
                )
            return committed
    if own is None:
        raise DataError(f"{store.locate()}: {_why_no_dataset(store)}")
    return own


def commit_manifests(store: Store, manifests: Mapping[str, Manifest | None]) -> None:
    """Replace manifests in one step. A key is a sub-folder, or "" for the folder itself. None removes a manifest."""
    if len(manifests) > 1:
        texts = {split: manifest and manifest.to_bytes().decode() for split, manifest in manifests.items()}
        with store.child(WORK_FOLDER).publish(COMMIT) as file:
            file.write(json.dumps({"manifests": texts}).encode())
    finish_commit(store, manifests)


def finish_commit(store: Store, manifests: Mapping[str, Manifest | None]) -> None:
    """Put the manifests of a commit in their places. Safe to repeat."""
    for split, manifest in manifests.items():
        folder = store.child(split) if split else store
        if manifest is None:
            folder.delete(MANIFEST)
        else:
            write_manifest(folder, manifest)
    if len(manifests) > 1:
        store.child(WORK_FOLDER).delete(COMMIT)


def read_commit(store: Store) -> dict[str, Manifest | None]:
    """The manifests of a commit to this folder whose writer has not yet put them all in place. Usually none."""
    work = store.child(WORK_FOLDER)
    if work.size(COMMIT) is None:
        return {}
    try:
        texts = json.loads(work.read(COMMIT))["manifests"]
        if any(name.startswith(".") or "/" in name or "\\" in name for name in texts):
            raise ValueError("it names a folder that is no split")
        return {
            split: None if text is None else parse_manifest(text.encode(), work.locate(COMMIT))
            for split, text in texts.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, DamagedError) as error:
        raise DamagedError(
            f"{work.locate(COMMIT)}: the commit of an unfinished conversion is damaged. "
            "Delete this file, and run that conversion again."
        ) from error


def parse_manifest(data: bytes, path: str) -> Manifest:
    try:
        document = json.loads(data)
        if not isinstance(document, dict) or document.get("format") != "shardkit":
            raise ValueError("it does not name shardkit's format")
        first_line, _, body = data.partition(b"\n")
        is_whole = first_line + b"\n" == _FIRST_LINE % crc32c(body)
        doubt = "" if is_whole else ", or restore the manifest if it is damaged"
        check_version(document["version"], path, "dataset", doubt)
        if not is_whole:
            raise ValueError("it fails its checksum")
        return _from_document(document)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, SyntaxError) as error:
        raise DamagedError(
            f"{path}: the manifest is damaged or was edited: {error}. Restore it from a copy, or convert again."
        ) from error


def store_of_shards(store: Store, manifest: Manifest) -> Store:
    """Where a dataset's shards are read. An index of others' shards may be local while they have URLs."""
    name = manifest.shards[0].name if manifest.shards else ""
    return open_store(split_url(name)[0]) if is_url(name) else store


def splits_in(store: Store) -> list[str]:
    """The sub-directories that are datasets."""
    folders = [name for name, size in store.entries().items() if size is None]
    pending = read_commit(store) if WORK_FOLDER in folders else {}
    return sorted(name for name in folders if pending.get(name, store.child(name).size(MANIFEST)) is not None)


def training_first(splits: Iterable[str]) -> list[str]:
    return sorted(splits, key=lambda name: "train" not in name.lower())


def datasets_in(store: Store) -> dict[str, Store]:
    """The splits in a folder by name, the training split first. Anything else is given as it is, under ""."""
    splits = splits_in(store) if store.size(MANIFEST) is None and store.size("") is None else []
    ordered = sorted(training_first(splits), key=lambda name: name != "train")
    return {split: store.child(split) for split in ordered} or {"": store}


def label_order(manifests: Iterable[Manifest]) -> tuple[str, ...] | None:
    """The columns of the datasets' label vector, if they are known. The first release kept a range only as A..D."""
    writes = [write for manifest in manifests for write in manifest.writes]
    typed = (writes[0]["options"].get("label") or ()) if writes else ()
    named = () if len(typed) < 2 or is_range(typed) else typed
    return tuple(next((write["label_columns"] for write in writes if "label_columns" in write), named)) or None


def folders_above(store: Store) -> list[tuple[Store, str]]:
    """The folder that holds this one, and this one's name in it. A link has two: its own and its target's."""
    here = store.address()
    places = [split_url(here)] if is_url(here) else [os.path.split(os.path.realpath(here)), os.path.split(here)]
    return [(open_store(above), name) for above, name in dict.fromkeys(places) if name]


def _file_entry(file: ShardInfo | IndexInfo) -> dict[str, Any]:
    return {"name": file.name, "size": file.size, "checksum": file.checksum}


def _from_document(document: Mapping[str, Any]) -> Manifest:
    """The manifest in parsed JSON. Raises ValueError, TypeError or KeyError for what readers could not rely on."""
    index = document["index"]
    manifest = Manifest(
        container=document["container"],
        fields=fields_from_json(document["fields"]),
        shards=tuple(ShardInfo(s["name"], s["size"], s["checksum"], s["samples"]) for s in document["shards"]),
        index=IndexInfo(index["name"], index["size"], index["checksum"]),
        classes=None if document["classes"] is None else tuple(document["classes"]),
        foreign=document["foreign"] is True,
        recipe=document["recipe"],
        statistics=document["statistics"],
        skipped=document["skipped"],
        writes=document["writes"],
        truncated=[{"row": entry["row"], "name": entry["name"]} for entry in document.get("truncated", ())],
        file_starts=list(document.get("file_starts", ())),
    )
    counts = [manifest.size, manifest.index.size, manifest.index.checksum, *manifest.file_starts]
    counts += [number for shard in manifest.shards for number in (shard.size, shard.checksum, shard.samples)]
    if not all(type(count) is int and 0 <= count < 2**60 for count in counts):
        raise ValueError("it holds an impossible size")
    if any(shard.samples > shard.size for shard in manifest.shards):
        raise ValueError("a shard has more samples than bytes")
    texts = [*(manifest.classes or ()), *(shard.name for shard in manifest.shards)]
    if manifest.container not in CONTAINERS or not all(isinstance(text, str) for text in texts):
        raise ValueError("its container, a class or a shard has an impossible name")
    if not all(shard.name and b"\0" not in os.fsencode(shard.name) for shard in manifest.shards):
        raise ValueError("a shard's name is not a path")
    lists = isinstance(manifest.skipped, list) and isinstance(manifest.writes, list)
    parts = (manifest.recipe, manifest.statistics, *manifest.skipped, *manifest.writes)
    if not lists or not all(isinstance(part, dict) for part in parts):
        raise ValueError("its record of the conversion has the wrong form")
    if not all(type(skip["row"]) is int and isinstance(skip["name"], str) for skip in manifest.skipped):
        raise ValueError("its list of skipped samples has the wrong form")
    for name in [manifest.index.name, *(shard.name for shard in manifest.shards if not manifest.foreign)]:
        if not _PLAIN_NAME.fullmatch(name):
            raise ValueError(f"it names the file {name!r}, which is not in the dataset's directory")
    return manifest


def _why_no_dataset(store: Store) -> str:
    if store.size("") is not None:
        return "this is a file. Give the dataset's directory, or make one with `shardkit convert`."
    entries = store.entries()
    if splits := splits_in(store):
        return f"this holds one dataset per split. Open one of them: {', '.join(map(store.locate, splits))}."
    if WORK_FOLDER in entries:
        return "the conversion has not finished. Run the same `shardkit convert` command again to resume it."
    suffixes = tuple(f".{container.suffix}{plural}" for container in CONTAINERS.values() for plural in ("", "s"))
    if any(name.endswith(suffixes) for name in entries):
        return f"there are shards but no {MANIFEST}. Index them with `shardkit index SHARDS... -o DIR`."
    if not entries:
        return "there is no dataset here: the directory is missing or empty. Check the path."
    return f"this is not a dataset: it has no {MANIFEST}. Make one with `shardkit convert`."
