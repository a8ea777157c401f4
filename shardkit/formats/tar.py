"""Writing samples as WebDataset tar members."""

import io
import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.formats.container import Container, ShardStream, placed, refuse_reserved_names
from shardkit.formats.record import Payload, Placement, Record
from shardkit.formats.schema import Field, tiled_shape
from shardkit.storage.checksum import Buffer, bytes_of

BLOCK = 512
_LONGEST_ESCAPED_NAME = 72  # Leaves room for key and suffixes in the 100 bytes that every reader sees.
_SUFFIXES = {"text": "txt", "json": "json", "bytes": "bin"}
_ZEROS = bytes(BLOCK)
# Mode, owner and time are fixed, so that the same samples give the same bytes.
_MODE_AND_OWNER = b"0000644\0" + b"0000000\0" * 2
_TIME = b"00000000000\0"
_TYPE_AND_MAGIC = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")
_FIXED_SUM = sum(_MODE_AND_OWNER + _TIME + b" " * 8 + _TYPE_AND_MAGIC)


@lru_cache(maxsize=4096)
def escape(name: str) -> str:
    """A field name that survives WebDataset, which lower-cases, splits at dots and does not decode after a `_`."""
    return re.sub(
        r"^_|[^a-z0-9_-]",
        lambda match: "".join(f"%{byte:02x}" for byte in match[0].encode(errors="surrogatepass")),
        name,
    )


def member_stem(field: Field) -> str:
    """What stands between the key and the last suffix of a field's members, with its dot."""
    if field.tile:
        return f"{escape(field.name)}.tiles."
    return "" if field.name == "image" and field.kind == "array" and not field.is_video else f"{escape(field.name)}."


def is_class_label(field: Field) -> bool:
    return field.name == "label" and field.kind == "number" and field.numpy_dtype.kind in "iu"


def is_npy_value(field: Field) -> bool:
    """Whether an inline field is one that JSON cannot hold: a vector, a complex number or a long double."""
    return field.kind == "array" or (field.kind == "number" and field.numpy_dtype.char in "gFDG")


def _check_fields(fields: Sequence[Field]) -> None:
    refuse_reserved_names(fields)
    for field in fields:
        has_member = is_npy_value(field) or not field.inline
        if has_member and len(escape(field.name)) > _LONGEST_ESCAPED_NAME:
            raise UsageError(
                f"The field name {field.name!r} is too long for a tar member. "
                "Rename it with --fields NEW=OLD, or use --format tfrecord."
            )


def _write_record(
    stream: ShardStream, fields: Sequence[Field], record: Record, notes: dict[str, Any]
) -> dict[str, Placement]:
    placements = {}
    small: dict[str, Any] = {"__name__": record.name}
    for field in fields:
        if (payload := record.payloads.get(field.name)) is not None:
            offsets = _write_payload(stream, f"{record.row}.{member_stem(field)}", field, payload)
            placements[field.name] = placed(payload, offsets)
        elif field.name in record.values:
            value = record.values[field.name]
            if is_class_label(field):
                _write_member(stream, f"{record.row}.cls", b"%d" % value)
            elif is_npy_value(field):
                array = np.asarray(value, field.numpy_dtype)
                content = _npy_header(field.numpy_dtype.str, array.shape) + bytes_of(array)
                _write_member(stream, f"{record.row}.{member_stem(field)}npy", content)
            else:
                small[field.name] = value.item() if isinstance(value, np.generic) else value
    if notes:
        small["__notes__"] = notes
    _write_member(stream, f"{record.row}.json", json.dumps(small, separators=(",", ":")).encode())
    return placements


def _write_payload(stream: ShardStream, prefix: str, field: Field, payload: Payload) -> list[int]:
    if field.kind != "array":
        return _write_parts(stream, prefix + _SUFFIXES[field.kind], b"", payload.parts(), payload.size)
    if field.encoding == "raw":
        header = _npy_header(field.numpy_dtype.str, tiled_shape(field, payload.shape) if field.tile else payload.shape)
        return _write_parts(stream, prefix + "npy", header, payload.parts(), payload.size)
    if not field.is_video:
        return _write_parts(stream, prefix + payload.suffix, b"", payload.parts(), payload.size)
    return [
        _write_member(stream, f"{prefix}{number:05d}.{payload.suffix}", frame)
        for number, frame in enumerate(payload.parts())
    ]


def _write_member(stream: ShardStream, name: str, content: Buffer) -> int:
    return _write_parts(stream, name, b"", (content,), len(content))[0]


def _write_parts(stream: ShardStream, name: str, lead: bytes, parts: Iterable[Buffer], size: int) -> list[int]:
    """Write one member holding `lead` and then the parts, and return the parts' offsets."""
    size += len(lead)
    stream.write(member_header(name, size) + lead)
    offsets = []
    for part in parts:
        offsets.append(stream.size)
        stream.write(part)
    stream.write(_ZEROS[: -size % BLOCK])
    return offsets


def member_header(name: str, size: int) -> bytes:
    """A ustar header. `tarfile` builds the same ten times slower, which shows on small samples."""
    encoded = name.encode("ascii")
    # Eleven octal digits end at 8 GiB; GNU tar, bsdtar and tarfile all read the binary form beyond.
    length = b"%011o\0" % size if size < 8**11 else b"\x80" + size.to_bytes(11, "big")
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(encoded) + sum(length))
    return b"".join((encoded.ljust(100, b"\0"), _MODE_AND_OWNER, length, _TIME, checksum, _TYPE_AND_MAGIC))


@lru_cache(maxsize=256)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    layout = {"descr": dtype, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(header, layout)
    return header.getvalue()


TAR = Container("tar", _check_fields, _write_record, trailer=bytes(2 * BLOCK))
