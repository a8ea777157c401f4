"""Recovering index entries from shards that shardkit wrote: the inverse of `tar.py` and `tfrecord.py`."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.formats.codecs import codec_of, decode_value, is_raw_array
from shardkit.formats.container import FIELDS_NOTE, Entry, Measures, Placement, measures_in
from shardkit.formats.containers.tar import (
    Group,
    Member,
    is_class_label,
    is_npy_value,
    member_stem,
    read_groups,
    read_members,
)
from shardkit.formats.containers.tfrecord import Frame, read_frames
from shardkit.formats.example import BYTES, INTEGERS, Feature, numbers_of, parse_example
from shardkit.formats.npy import MAX_HEADER, read_npy, read_npy_header
from shardkit.formats.scan.stream import ShardInput
from shardkit.formats.schema import Field
from shardkit.formats.versions import listed_fields
from shardkit.kernels.gather import crc32c
from shardkit.storage.checksum import Buffer

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, SyntaxError)
"""The exceptions that parsing can raise on content of the wrong structure."""


@contextmanager
def malformed_samples(stream: ShardInput) -> Iterator[None]:
    """Report a sample of the wrong structure as damage to its shard."""
    try:
        yield
    except ShardkitError:
        raise
    except MALFORMED as error:
        cause = f"{type(error).__name__}: {error}"
        raise stream.damaged(f"a sample before byte {stream.position:,} does not fit its fields ({cause})") from error


def read_own_fields(stream: ShardInput, container: str) -> tuple[Field, ...] | None:
    """The fields that a shard's first sample lists, or None if shardkit did not write it."""
    try:
        listed = (_first_tar_notes if container == "tar" else _first_tfrecord_notes)(stream)[FIELDS_NOTE]
    except MALFORMED:
        return None
    with malformed_samples(stream):
        return listed_fields(listed, stream.path)


def read_own_entries(
    stream: ShardInput, container: str, fields: Sequence[Field], whole: bool = True
) -> Iterator[Entry]:
    """The entries that the shard's writer gave. Without `whole`, the stream holds some samples of a shard."""
    with malformed_samples(stream):
        if container == "tar":
            reader = _TarReader(stream, fields)
            yield from map(reader.entry, read_groups(stream, reader.take, whole))
        else:
            yield from (_tfrecord_entry(frame, fields) for frame in read_frames(stream))


def _first_tar_notes(stream: ShardInput) -> Any:
    first = None
    for member in read_members(stream):
        key, _, suffix = member.name.partition(".")
        first = first or key
        if key != first or not key.isdecimal():
            break
        if suffix == "json":
            return json.loads(stream.read(member.size, f"the member {member.name!r}"))["__notes__"]
    return {}


def _first_tfrecord_notes(stream: ShardInput) -> Any:
    for frame in read_frames(stream):
        return json.loads(_only_value(frame.data, parse_example(frame.data)[0]["__notes__"]))
    return {}


class _TarReader:
    """Makes entries from the members that `tar.py` writes."""

    def __init__(self, stream: ShardInput, fields: Sequence[Field]) -> None:
        self._stream, self._fields = stream, fields
        self._by_stem = {member_stem(field): field for field in fields if is_npy_value(field) or not field.inline}

    def take(self, suffix: str, member: Member) -> Any:
        """A small member's value, or where a payload lies."""
        stream, what = self._stream, f"the member {member.name!r}"
        if suffix in ("json", "cls"):
            return json.loads(stream.read(member.size, what))
        field = self._owner(suffix)
        if field.inline:
            return read_npy(stream.read(member.size, what))
        if field.tile and not codec_of(field).is_verbatim:  # The notes, which say where tiles end, come later.
            return member.offset, stream.read(member.size, what)
        if not is_raw_array(field):
            return Placement((), [member.offset], [member.size], [stream.checksum_of(member.size, what)])
        head = stream.read(min(10, member.size), what)
        head += stream.read(min(int.from_bytes(head[8:], "little"), member.size - len(head), MAX_HEADER), what)
        shape = read_npy_header(head, member.size).shape
        lengths = _part_lengths(field, shape, member.size - len(head))
        offsets = [stream.position + number * length for number, length in enumerate(lengths)]
        return Placement(shape, offsets, lengths, [stream.checksum_of(length, what) for length in lengths])

    def entry(self, group: Group[Any]) -> Entry:
        small, label = group.members.pop("json"), group.members.pop("cls", None)
        notes = small.get("__notes__", {})
        values = {field.name: small[field.name] for field in self._fields if field.inline and field.name in small}
        if label is not None:
            [field] = filter(is_class_label, self._fields)
            values[field.name] = label
        placements: dict[str, Placement] = {}
        for suffix, found in group.members.items():
            field = self._owner(suffix)
            if field.inline:
                values[field.name] = found
                continue
            if not isinstance(found, Placement):
                offset, data = found
                found = _placed((), data, _runs(0, len(data), notes[field.name]["tiles"]), offset)
            placement = placements.setdefault(field.name, Placement(found.shape, [], [], []))
            placement.offsets += found.offsets
            placement.lengths += found.lengths
            placement.checksums += found.checksums
        for field in self._fields:
            if shape := notes.get(field.name, {}).get("shape"):  # A video of no frames has only this.
                placements.setdefault(field.name, Placement((), [], [], [])).shape = tuple(shape)
        measures = _measures(self._fields, notes)
        return Entry(int(group.key), small["__name__"], group.start, group.size, values, placements, measures)

    def _owner(self, suffix: str) -> Field:
        stem = suffix[: suffix.rfind(".") + 1]
        return self._by_stem.get(stem) or self._by_stem[suffix[: suffix.index(".") + 1]]  # Frames have a number too.


def _tfrecord_entry(frame: Frame, fields: Sequence[Field]) -> Entry:
    data = frame.data
    features = parse_example(data)[0]
    notes = json.loads(_only_value(data, features["__notes__"])) if "__notes__" in features else {}
    values, placements = {}, {}
    for field in fields:
        if (feature := features.get(field.name)) is None:
            continue
        if field.inline:
            values[field.name] = _inline_value(field, data, feature)
            continue
        runs, shape = feature.runs, list[int]()
        if field.kind == "array":
            shape = numbers_of(data, features[f"{field.name}/shape"]).tolist()
        if field.in_parts and codec_of(field).is_verbatim:
            [(start, end)] = runs
            runs = _runs(start, end, _part_lengths(field, tuple(shape), end - start))
        elif field.tile:
            [(start, end)] = runs
            runs = _runs(start, end, notes[field.name]["tiles"])
        placements[field.name] = _placed(notes[field.name]["shape"] if field.tile else shape, data, runs, frame.offset)
    row, name = int(_only_value(data, features["__key__"])), _only_value(data, features["__name__"])
    measures = _measures(fields, notes)
    return Entry(row, name.decode("utf-8", "surrogatepass"), frame.start, frame.size, values, placements, measures)


def _runs(start: int, end: int, lengths: list[int]) -> list[tuple[int, int]]:
    """Where each part begins and ends, if parts of these lengths fill `start` to `end`."""
    if not all(type(length) is int and length > 0 for length in lengths) or sum(lengths) != end - start:
        raise ValueError("an array does not divide into its frames or tiles")
    return list(pairwise(accumulate(lengths, initial=start)))


def _placed(shape: Sequence[int], data: Buffer, runs: Sequence[tuple[int, int]], offset: int) -> Placement:
    """The placement of parts of `data`, which lies at `offset` in its shard."""
    checksums = [crc32c(memoryview(data)[start:end]) for start, end in runs]
    return Placement(tuple(shape), [offset + start for start, _ in runs], [end - at for at, end in runs], checksums)


def _inline_value(field: Field, data: Buffer, feature: Feature) -> Any:
    if feature.kind == INTEGERS:
        return numbers_of(data, feature).astype(field.numpy_dtype).reshape(())
    if field.kind in ("number", "array"):
        return np.frombuffer(_only_value(data, feature), field.numpy_dtype).reshape([size or 0 for size in field.shape])
    return decode_value(field, _only_value(data, feature))


def _only_value(data: Buffer, feature: Feature) -> bytes:
    if feature.kind != BYTES or len(feature.runs) != 1:
        raise ValueError("a feature is not one string of bytes")
    return bytes(data[slice(*feature.runs[0])])


def _part_lengths(field: Field, stored_shape: tuple[int, ...], size: int) -> list[int]:
    """How a raw array divides into frames or tiles."""
    if not field.in_parts:
        return [size]
    count = math.prod(stored_shape[: field.spatial_axes if field.tile else 1])
    if count > size or (count and size % count):
        raise ValueError("an array does not divide into its frames or tiles")
    return [size // count] * count if count else []


def _measures(fields: Sequence[Field], notes: Any) -> dict[str, Measures]:
    return {field.name: measures_in(notes[field.name]) for field in fields if field.name in notes}
