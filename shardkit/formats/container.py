"""What the two containers share: one shard's writer, and the notes stored with each sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from shardkit.errors import UsageError
from shardkit.formats.record import Entry, Measures, Payload, Placement, Record
from shardkit.formats.schema import Field
from shardkit.storage.checksum import Buffer, crc32c

FIELDS_NOTE = "__fields__"
"""The note, in each shard's first sample, that lists the fields: a shard found without its manifest keeps them."""
RESERVED_NAMES = ("__key__", "__name__", "__notes__", FIELDS_NOTE)


class ShardStream:
    """A shard's bytes on their way out, counted and checksummed."""

    def __init__(self, file: IO[bytes]) -> None:
        self.size = 0
        self.checksum = 0
        self._file = file

    def write(self, data: Buffer) -> None:
        self._file.write(data)
        self.size += len(data)
        self.checksum = crc32c(data, self.checksum)


class Container(NamedTuple):
    """One shard format."""

    suffix: str
    check_fields: Callable[[Sequence[Field]], None]
    """Refuses field names that the format cannot hold."""
    write_record: Callable[[ShardStream, Sequence[Field], Record, dict[str, Any]], dict[str, Placement]]
    """Writes a record and its notes."""
    trailer: bytes


class ShardWriter(ShardStream):
    """Writes records into one shard."""

    def __init__(self, file: IO[bytes], container: Container, fields: Sequence[Field]) -> None:
        super().__init__(file)
        self._container, self._fields = container, fields

    def add(self, record: Record) -> Entry:
        """Write a record. One that the container cannot hold raises before any of its bytes are written."""
        start = self.size
        notes: dict[str, Any] = notes_of(self._fields, record)
        if not start:
            notes[FIELDS_NOTE] = [field.to_json() for field in self._fields]
        placements = self._container.write_record(self, self._fields, record, notes)
        return Entry(record.row, record.name, start, self.size - start, record.values, placements, record.measures)

    def finish(self) -> None:
        self.write(self._container.trailer)


def refuse_reserved_names(fields: Sequence[Field]) -> None:
    for field in fields:
        if field.name in RESERVED_NAMES:
            raise UsageError(f"The field name {field.name!r} is one that shards use. Rename it with --fields NEW=OLD.")


def placed(payload: Payload, offsets: list[int]) -> Placement:
    return Placement(payload.shape, offsets, payload.lengths, payload.checksums)


def notes_of(fields: Sequence[Field], record: Record) -> dict[str, dict[str, Any]]:
    """What a lost index could not recover from the payloads' headers, as JSON by field."""
    notes = {}
    for field in fields:
        note: dict[str, Any] = {}
        payload = record.payloads.get(field.name)
        if payload is not None and field.kind == "array" and (field.encoding != "raw" or field.tile):
            note["shape"] = [int(size) for size in payload.shape]
        if (measures := record.measures.get(field.name)) is not None:
            note |= {key: np.asarray(value).tolist() for key, value in vars(measures).items() if value is not None}
        if note:
            notes[field.name] = note
    return notes


def measures_in(note: Mapping[str, Any]) -> Measures:
    """The inverse of one field's entry in `notes_of`."""
    return Measures(
        original_size=tuple(note["original_size"]) if "original_size" in note else None,
        moments=np.array(note["moments"], np.float64).reshape(-1, 3) if "moments" in note else None,
        foreground=np.array(note["foreground"], np.int64) if "foreground" in note else None,
    )
