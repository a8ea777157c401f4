"""What all shard formats share: a sample on its way in (`Record`) and once stored (`Entry`), and a shard's writer."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.block import Block
from shardkit.formats.codecs import codec_of
from shardkit.formats.schema import Field
from shardkit.formats.versions import list_fields
from shardkit.kernels.gather import crc32c
from shardkit.kernels.pack import Piece
from shardkit.storage.checksum import Buffer

FIELDS_NOTE = "__fields__"
"""The note, in each shard's first sample, that lists the fields: a shard found without its manifest keeps them."""
RESERVED_NAMES = ("__key__", "__name__", "__notes__", FIELDS_NOTE)


class Payload:
    """The stored bytes of one field of one sample: one part, or one per frame or tile."""

    def __init__(
        self, parts: Iterable[Buffer], shape: tuple[int, ...] = (), suffix: str = "", spool: IO[bytes] | None = None
    ) -> None:
        """`shape` is the decoded shape, and `suffix` the file extension of encoded parts ("jpg").

        With `spool`, an empty temporary file, the parts go there as they arrive instead of staying in memory.
        """
        self.shape = shape
        self.suffix = suffix
        self.lengths: list[int] = []
        self.checksums: list[int] = []
        self._held: list[Buffer] = []
        self._spool = spool
        for part in parts:
            self.add(part)

    def add(self, part: Buffer) -> None:
        """Append a part: bytes, or a flat view of bytes."""
        self.lengths.append(len(part))
        self.checksums.append(crc32c(part))
        if self._spool is None:
            self._held.append(part)
        else:
            self._spool.write(part)

    @property
    def size(self) -> int:
        return sum(self.lengths)

    def parts(self) -> Iterator[Buffer]:
        if self._spool is None:
            yield from self._held
            return
        self._spool.seek(0)
        for length in self.lengths:
            yield self._spool.read(length)

    def written_at(self, offsets: list[int]) -> "Placement":
        return Placement(self.shape, offsets, self.lengths, self.checksums)

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()


@dataclass
class Measures:
    """What the index keeps about an image or mask, beyond where it lies."""

    original_size: tuple[int, ...] | None = None
    """(H, W), or (D, H, W), before any geometry."""
    moments: NDArray[np.float64] | None = None
    """Images: (C, 3) of count, mean and summed squared deviation of the source values, NaN left out."""
    foreground: NDArray[np.int64] | None = None
    """Masks: flat positions of a uniform draw from the non-zero elements, on which patches can be centred."""

    @classmethod
    def from_index(cls, aspect: str, original_size: Sequence[int], rows: NDArray[Any]) -> "Measures":
        """From a sample's rows of the index, where zeros and no rows mean unknown. `aspect` is its role's measure."""
        return cls(tuple(original_size) if any(original_size) else None, **{aspect: rows if len(rows) else None})


@dataclass
class Record:
    """One sample, ready to be written. A field found in neither `values` nor `payloads` is absent."""

    row: int
    name: str
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Inline fields: numbers, short text and JSON, label vectors."""
    payloads: dict[str, Payload] = dataclasses.field(default_factory=dict)
    measures: dict[str, Measures] = dataclasses.field(default_factory=dict)

    def close(self) -> None:
        for payload in self.payloads.values():
            payload.close()


@dataclass
class Placement:
    """Where a payload's parts lie in a shard."""

    shape: tuple[int, ...]
    offsets: list[int]
    lengths: list[int]
    checksums: list[int]


@dataclass
class Entry:
    """What the index holds of one sample."""

    row: int
    name: str
    start: int
    size: int
    """`start` and `size` span the whole sample in its shard, framing included."""
    values: dict[str, Any]
    placements: dict[str, Placement]
    measures: dict[str, Measures]


class Entries(NamedTuple):
    """What the index holds of a block's samples. Each array has a number for each sample."""

    block: Block
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]
    offsets: dict[str, NDArray[np.int64]]
    checksums: dict[str, NDArray[np.uint32]]
    """`offsets` and `checksums` are those of each payload."""


class ShardStream:
    """Writes a shard's bytes to a file, counting and checksumming them."""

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
    frame_block: Callable[[Sequence[Field], Block], list[Piece]]
    """The pieces of the bytes that `write_record` gives for each sample. Payloads keep the fields' order."""
    trailer: bytes
    is_start: Callable[[bytes], bool]
    """Whether a file that begins with these 512 bytes is in this format."""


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
            notes[FIELDS_NOTE] = list_fields(self._fields)
        placements = self._container.write_record(self, self._fields, record, notes)
        return Entry(record.row, record.name, start, self.size - start, record.values, placements, record.measures)

    def add_block(self, block: Block) -> Entries:
        """Write many samples, as `add` would write each. None may be the shard's first, which lists the fields."""
        assert self.size
        packed, start = block.packed, self.size
        self.write(packed.data.data)
        names = [field.name for field in self._fields if field.name in block.payloads]
        offsets, checksums = zip(names, start + packed.offsets, strict=True), zip(names, packed.checksums, strict=True)
        sizes = np.diff(packed.starts, append=len(packed.data))
        return Entries(block, start + packed.starts, sizes, dict(offsets), dict(checksums))

    def finish(self) -> None:
        self.write(self._container.trailer)


def refuse_reserved_names(fields: Sequence[Field]) -> None:
    for field in fields:
        if field.name in RESERVED_NAMES:
            raise UsageError(f"The field name {field.name!r} is one that shards use. Rename it with --fields NEW=OLD.")


def notes_of(fields: Sequence[Field], record: Record) -> dict[str, dict[str, Any]]:
    """By field, the JSON that a shard stores with a sample so that a lost index can be rebuilt."""
    notes = {}
    for field in fields:
        note: dict[str, Any] = {}
        payload = record.payloads.get(field.name)
        if payload is not None and field.kind == "array" and (field.tile or not codec_of(field).is_verbatim):
            note["shape"] = [int(size) for size in payload.shape]
            if field.tile and not codec_of(field).is_verbatim:
                note["tiles"] = payload.lengths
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
