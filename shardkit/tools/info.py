"""What a dataset holds, from its manifest."""

import json
import os
from dataclasses import dataclass
from typing import Any

from shardkit.formats.manifest import MANIFEST, Manifest, read_manifest, splits_in
from shardkit.sources.names import training_first
from shardkit.storage.store import Store, open_store
from shardkit.tools.reading_code import reading_code
from shardkit.write.options import Options


@dataclass(frozen=True)
class Description:
    path: str
    manifest: Manifest
    options: dict[str, Any]
    """Those of the conversion that were not left at their defaults."""
    code: str | None
    """Python that reads the shards without shardkit. None for shards that others wrote."""

    def to_json(self) -> dict[str, Any]:
        stored = json.loads(self.manifest.to_bytes())
        del stored["checksum"], stored["format"]
        return {"path": self.path, **stored, "size": self.manifest.size, "options": self.options, "code": self.code}


def describe(path: str | os.PathLike[str]) -> dict[str, Description]:
    """By split, the training split first. The only key is "" where `path` is itself a dataset."""
    store = open_store(path)
    if store.size(MANIFEST) is None and store.size("") is None and (splits := splits_in(store)):
        return {split: _describe(store.child(split)) for split in training_first(splits)}
    return {"": _describe(store)}


def _describe(store: Store) -> Description:
    manifest = read_manifest(store)
    used = manifest.writes[0].get("options", {}) if manifest.writes else {}
    defaults = Options.parse({}).to_json()
    options = {name: value for name, value in used.items() if name in defaults and value != defaults[name]}
    return Description(store.locate(), manifest, options, None if manifest.foreign else reading_code(store, manifest))
