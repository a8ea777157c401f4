"""The TFRecord container: writing samples as frames that hold a `tf.train.Example`, and reading frames.

The message is laid out by hand: a protobuf library would copy each payload twice and hide where it landed.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DataError, UsageError
from shardkit.formats.block import Block, encoded_texts, for_each_shape, json_texts
from shardkit.formats.codecs import codec_of, encode_json, encode_text, encode_value
from shardkit.formats.container import Container, Payload, Placement, Record, ShardStream, refuse_reserved_names
from shardkit.formats.scan.stream import ShardInput
from shardkit.formats.schema import Field, tiled_shape
from shardkit.kernels.gather import crc32c
from shardkit.kernels.pack import Piece, Seal, Slices, length_of, masked
from shardkit.storage.checksum import Buffer, bytes_of
from shardkit.text import format_size

MAX_MESSAGE = 2**31 - 1
_FIELD_1, _FIELD_2, _FIELD_3 = b"\x0a", b"\x12", b"\x1a"  # Tags of length-delimited protobuf fields.
_COMPANIONS = ("shape", "dtype", "full_shape")
_HEADER, _FOOTER = 12, 4


def _check_fields(fields: Sequence[Field]) -> None:
    refuse_reserved_names(fields)
    names = {field.name for field in fields}
    for name in names:
        owner, _, last = name.rpartition("/")
        if owner in names and last in _COMPANIONS:
            raise UsageError(
                f"The field name {name!r} is the feature that describes {owner!r}. Rename it with --fields NEW=OLD."
            )


def _write_record(
    stream: ShardStream, fields: Sequence[Field], record: Record, notes: dict[str, Any]
) -> dict[str, Placement]:
    small = [_bytes_feature("__key__", b"%d" % record.row), _bytes_feature("__name__", encode_text(record.name))]
    large = []
    for field in fields:
        if (payload := record.payloads.get(field.name)) is not None:
            # Raw frames and tiles form one value; each encoded frame is a value of its own.
            lengths = payload.lengths if field.is_video and not codec_of(field).is_verbatim else [payload.size]
            leads = [_FIELD_1 + _varint(length) for length in lengths]
            opening = _open_feature(field.name, _FIELD_1, payload.size + sum(map(len, leads)))
            large.append((field.name, opening, leads, payload))
            if field.kind == "array":
                small.append(_layout_features(field, payload.shape))
        elif field.name in record.values:
            small.append(_value_features(field, record.values[field.name]))
    if notes:
        small.append(_bytes_feature("__notes__", encode_json(notes)))
    tail = b"".join(small)
    size = len(tail) + sum(len(opening) + sum(map(len, leads)) + payload.size for _, opening, leads, payload in large)

    frame = _FrameWriter(stream, size, record.name)
    placements = {name: frame.write_payload(opening, leads, payload) for name, opening, leads, payload in large}
    frame.write(tail)
    frame.finish()
    return placements


class _FrameWriter:
    """Writes one record, checksumming its message on the way."""

    def __init__(self, stream: ShardStream, features_size: int, name: str) -> None:
        opening = _FIELD_1 + _varint(features_size)
        size = len(opening) + features_size
        if size > MAX_MESSAGE:
            raise DataError(
                f"{name}: the sample takes {format_size(size)}, and a TFRecord message must stay under 2 GiB. "
                "Use --format tar, or store it smaller with --encode jpeg."
            )
        length = struct.pack("<Q", size)
        stream.write(length + masked(crc32c(length)) + opening)
        self._stream, self._checksum = stream, crc32c(opening)

    def write(self, data: Buffer) -> None:
        self._stream.write(data)
        self._checksum = crc32c(data, self._checksum)

    def write_payload(self, opening: bytes, leads: list[bytes], payload: Payload) -> Placement:
        self.write(b"".join([opening, *leads[:1]]))
        offsets = []
        for number, part in enumerate(payload.parts()):
            if 0 < number < len(leads):
                self.write(leads[number])
            offsets.append(self._stream.size)
            self.write(part)
        return payload.written_at(offsets)

    def finish(self) -> None:
        self._stream.write(masked(self._checksum))


def _value_features(field: Field, value: Any) -> bytes:
    if field.kind in ("text", "json"):
        return _bytes_feature(field.name, encode_value(field, value))
    if field.kind == "number" and field.numpy_dtype.kind in "biu":
        return _int64_feature(field.name, [int(value)])
    array = np.asarray(value, field.numpy_dtype)  # Not a float_list, which holds only 32 bits.
    return _bytes_feature(field.name, bytes(bytes_of(array))) + _layout_features(field, array.shape)


@lru_cache(maxsize=256)
def _layout_features(field: Field, shape: tuple[int, ...]) -> bytes:
    features = _bytes_feature(f"{field.name}/dtype", field.numpy_dtype.name.encode())
    if field.tile:
        features += _int64_feature(f"{field.name}/full_shape", shape)
        shape = tiled_shape(field, shape)
    return features + _int64_feature(f"{field.name}/shape", shape)


def _bytes_feature(name: str, value: bytes) -> bytes:
    content = _FIELD_1 + _varint(len(value)) + value
    return _open_feature(name, _FIELD_1, len(content)) + content


def _int64_feature(name: str, values: Iterable[int]) -> bytes:
    packed = b"".join(_varint(int(value) % 2**64) for value in values)
    content = _FIELD_1 + _varint(len(packed)) + packed if packed else b""
    return _open_feature(name, _FIELD_3, len(content)) + content


@lru_cache(maxsize=4096)
def _open_feature(name: str, list_tag: bytes, list_size: int) -> bytes:
    """A map entry up to the content of its list. The key comes first, as older parsers demand."""
    key = encode_text(name)
    feature = list_tag + _varint(list_size)
    entry = _FIELD_1 + _varint(len(key)) + key + _FIELD_2 + _varint(len(feature) + list_size) + feature
    return _FIELD_1 + _varint(len(entry) + list_size) + entry


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _frame_block(fields: Sequence[Field], block: Block) -> list[Piece]:
    small = _features("__key__", _FIELD_1, json_texts(block.rows))
    small += _features("__name__", _FIELD_1, encoded_texts(block.names))
    large = []
    for field in fields:
        if not field.inline:
            payloads = block.payloads[field.name]
            large += _features(field.name, _FIELD_1, payloads.contents)
            if field.kind == "array":
                small.append(for_each_shape(payloads.shapes, partial(_layout_features, field)))
            continue
        values = block.values[field.name]
        if field.kind in ("text", "json"):
            small += _features(field.name, _FIELD_1, encoded_texts(values))
        elif field.kind == "number" and field.numpy_dtype.kind in "biu":
            small += _features(field.name, _FIELD_3, _varints(values))
        else:
            small += _features(field.name, _FIELD_1, Slices.of_rows(values))
            small.append(_layout_features(field, values.shape[1:]))
    if notes := block.notes(fields):
        small += _features("__notes__", _FIELD_1, *notes)
    message = _delimited(_FIELD_1, *large, *small)
    length = Slices.of_rows(np.broadcast_to(length_of(message), len(block)))
    return [length, Seal(1), *message, Seal(len(message))]


def _features(name: str, list_tag: bytes, *value: Piece) -> list[Piece]:
    """For each sample of a block, a map entry whose list holds one value."""
    feature = _delimited(list_tag, *_delimited(_FIELD_1, *value))
    return _delimited(_FIELD_1, *_delimited(_FIELD_1, encode_text(name)), *_delimited(_FIELD_2, *feature))


def _delimited(tag: bytes, *content: Piece) -> list[Piece]:
    size = length_of(content)
    return [tag + _varint(size), *content] if isinstance(size, int) else [tag, _varints(size), *content]


def _varints(values: NDArray[Any]) -> Slices:
    unsigned = values.astype(np.uint64)
    rests = unsigned >> 7 * np.arange(len(_varint(int(unsigned.max()))), dtype=np.uint64)[:, None]
    digits = (rests & 0x7F | (rests > 0x7F) * np.uint64(0x80)).astype(np.uint8)
    return Slices.of_rows(digits.T)._replace(lengths=1 + (rests > 0x7F).sum(axis=0))


class Frame(NamedTuple):
    start: int
    data: bytes

    @property
    def offset(self) -> int:
        """Where `data` lies in the shard."""
        return self.start + _HEADER

    @property
    def size(self) -> int:
        return _HEADER + len(self.data) + _FOOTER


def _is_start(head: bytes) -> bool:
    """Whether a record begins here: its length has the right checksum. An empty file is a shard of no records."""
    return not head or head[8:_HEADER] == masked(crc32c(head[:8]))


def read_frames(stream: ShardInput) -> Iterator[Frame]:
    """Each record, with both checksums checked. Only a cut exactly between records cannot be seen."""
    while head := stream.read_up_to(_HEADER):
        start = stream.position - len(head)
        what = f"the record at byte {start:,}"
        if len(head) < _HEADER:
            raise stream.damaged(f"it is cut short in {what}")
        if not _is_start(head):
            raise stream.damaged(f"the length of {what} fails its checksum")
        data = stream.read(int.from_bytes(head[:8], "little"), what)
        if stream.read(_FOOTER, what) != masked(crc32c(data)):
            raise stream.damaged(f"{what} fails its checksum")
        yield Frame(start, data)


TFRECORD = Container("tfrecord", _check_fields, _write_record, _frame_block, trailer=b"", is_start=_is_start)
