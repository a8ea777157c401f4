"""Versions of the format: which one some fields need, and how a shard says so without its manifest."""

from collections.abc import Iterable, Sequence
from typing import Any

from shardkit.errors import DataError
from shardkit.formats.codecs import codec_of
from shardkit.formats.schema import Field, fields_from_json, role_of

VERSION = 2
"""The newest version that is read."""


def version_of(fields: Iterable[Field]) -> int:
    """The oldest version that has every field's role and codec, so that as many releases as possible can read them."""
    return max((max(role_of(field).format_version, codec_of(field).format_version) for field in fields), default=1)


def check_version(version: int, path: str, what: str, other_advice: str = "") -> None:
    if version > VERSION:
        raise DataError(
            f"{path}: the {what} has format version {version}, and this shardkit reads up to version {VERSION}. "
            f"Upgrade shardkit{other_advice}."
        )


def list_fields(fields: Sequence[Field]) -> list[dict[str, Any]]:
    """The list of fields in a shard's first sample. After version 1, it begins with an entry that gives the version.

    The first release looks for no version in a shard. It refuses that entry as a field, and quotes its name.
    """
    entries = [field.to_json() for field in fields]
    if (version := version_of(fields)) == 1:
        return entries
    name = f"This shard is not damaged: it has format version {version}. Upgrade shardkit to read it"
    return [{"name": name, "kind": "version", "shape": [version]}, *entries]


def listed_fields(entries: Sequence[dict[str, Any]], path: str) -> tuple[Field, ...]:
    """The inverse of `list_fields`. Raises ValueError, TypeError or LookupError if the entries are no such list."""
    if entries and entries[0]["kind"] == "version":
        check_version(entries[0]["shape"][0], path, "shard")
        entries = entries[1:]
    return fields_from_json(entries)
