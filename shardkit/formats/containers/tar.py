"""The tar container: writing samples as WebDataset members, and reading the members of any archive.

`tarfile` is not used to read, because it ends silently at a cut between members and at a damaged later header.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, TypeVar
from zlib import adler32

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DataError, UsageError
from shardkit.formats.block import Block, Payloads, encoded_texts, for_each_shape, joined, json_object, json_texts
from shardkit.formats.codecs import encode_json, is_raw_array
from shardkit.formats.container import Container, Payload, Placement, Record, ShardStream, refuse_reserved_names
from shardkit.formats.scan.stream import ShardInput
from shardkit.formats.schema import Field, tiled_shape
from shardkit.kernels.pack import Piece, Slices, length_of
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
T = TypeVar("T")
_MAX_EXTENSION = 1 << 20
_MAX_NAME = 4096  # The longest path on Linux. Splitting a name takes quadratic time at worst.
_FILES = b"0\x007"
_WITHOUT_CONTENT = b"123456"  # Links, devices, folders and pipes: whatever their size says, no data follows.
_EXTENSIONS = b"xXgLK"
_OCTAL = re.compile(rb" *([0-7]*) *(?:\0.*)?", re.DOTALL)
_PAX_LENGTH = re.compile(rb"([0-9]{1,8}) ")
_METADATA = re.compile(r"__[^/]*__($|/)")
_KEY_AND_FIELD = re.compile(r"((?:.*/|)[^.]+)[.]([^/]*)")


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
            placements[field.name] = payload.written_at(offsets)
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
    _write_member(stream, f"{record.row}.json", encode_json(small))
    return placements


def _write_payload(stream: ShardStream, prefix: str, field: Field, payload: Payload) -> list[int]:
    if is_raw_array(field):
        header = _npy_header(field.numpy_dtype.str, tiled_shape(field, payload.shape) if field.tile else payload.shape)
        return _write_parts(stream, prefix + "npy", header, payload.parts(), payload.size)
    if not field.is_video:
        suffix = _SUFFIXES.get(field.kind, payload.suffix)
        return _write_parts(stream, prefix + suffix, b"", payload.parts(), payload.size)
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


def _frame_block(fields: Sequence[Field], block: Block) -> list[Piece]:
    members: list[tuple[list[str], list[Piece]]] = []  # The ending of its name, for all samples or for each; contents.
    small: dict[str, list[Piece]] = {"__name__": [json_texts(block.names)]}
    for field in fields:
        if not field.inline:
            members.append(_payload_members(field, block.payloads[field.name]))
            continue
        values = block.values[field.name]
        if is_class_label(field):
            members.append(([".cls"], [json_texts(values)]))
        elif field.kind == "array":
            header = _npy_header(field.numpy_dtype.str, values.shape[1:])
            members.append(([f".{member_stem(field)}npy"], [header, Slices.of_rows(values)]))
        else:
            small[field.name] = [encoded_texts(values) if field.kind == "json" else json_texts(values)]
    if notes := block.notes(fields):
        small["__notes__"] = notes
    members.append(([".json"], json_object(**small)))

    keys, pieces = json_texts(block.rows), list[Piece]()
    key_sums = _sums(keys)
    for endings, contents in members:
        names, size = joined([ending.encode("ascii") for ending in endings]), length_of(contents)
        length = _octal(np.broadcast_to(size, len(block)), 11)
        checksum = _octal(_FIXED_SUM + _sums(names) + key_sums + length.sum(axis=1, dtype=np.int64), 6)
        pieces += [keys, names, Slices(_ZEROS, 0, 100 - keys.lengths - names.lengths), _MODE_AND_OWNER]
        pieces += [Slices.of_rows(length), b"\0" + _TIME, Slices.of_rows(checksum), b"\0 " + _TYPE_AND_MAGIC]
        pieces += [*contents, Slices(_ZEROS, 0, -size % BLOCK)]
    return pieces


def _payload_members(field: Field, payloads: Payloads) -> tuple[list[str], list[Piece]]:
    stem = f".{member_stem(field)}"
    if not is_raw_array(field):
        return [stem + _SUFFIXES.get(field.kind, suffix) for suffix in payloads.suffixes], [payloads.contents]
    header = for_each_shape(payloads.shapes, partial(_npy_header, field.numpy_dtype.str))
    return [stem + "npy"], [header, payloads.contents]


def _sums(slices: Slices) -> NDArray[np.int64]:
    """The sum of the bytes in each slice."""
    running = np.concatenate([[0], np.cumsum(np.frombuffer(slices.data, np.uint8), dtype=np.int64)])
    return np.asarray(running[slices.starts + slices.lengths] - running[slices.starts])


def _octal(numbers: NDArray[np.int64], digits: int) -> NDArray[np.uint8]:
    return (numbers[:, None] >> 3 * np.arange(digits)[::-1] & 7 | ord("0")).astype(np.uint8)


@lru_cache(maxsize=256)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    layout = {"descr": dtype, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(header, layout)
    return header.getvalue()


class Member(NamedTuple):
    """A file or link. `start` to `end` spans its headers, content and padding."""

    name: str
    start: int
    offset: int
    size: int
    kind: bytes
    """The header's type flag."""
    target: bytes
    """Where a link leads."""

    @property
    def is_link(self) -> bool:
        return self.kind in b"12"

    @property
    def end(self) -> int:
        return self.offset + self.size + -self.size % BLOCK


def _is_start(head: bytes) -> bool:
    return _is_header(head) or head == _ZEROS


def _is_header(block: bytes) -> bool:
    if len(block) != BLOCK or (stated := _number(block[148:156])) is None:
        return False
    # Adler-32's low half is one more than the sum of up to 256 bytes, and ten times faster than `sum`.
    total = (adler32(block[:256]) & 0xFFFF) + (adler32(block[256:]) & 0xFFFF) - 2 - sum(block[148:156]) + 8 * 32
    return stated == total or stated == total - 256 * sum(byte > 127 for byte in block[:148] + block[156:])


def read_members(stream: ShardInput, whole: bool = True, folders: bool = False) -> Iterator[Member]:
    """Each file and link, and if asked each folder, with `stream` at its content, which the caller may read.

    A `whole` archive must have its end mark, without which a cut between members would pass unseen.
    """
    start, ended = stream.position, not whole
    extended: dict[bytes, bytes] = {}
    shared: dict[bytes, bytes] = {}
    while block := stream.read_up_to(BLOCK):
        if block == _ZEROS and not extended:
            start, ended = stream.position, True  # Read on: archives can be joined end to end.
            continue
        if len(block) < BLOCK and ended and whole and not any(block):
            break
        ended = not whole
        name, size = _name_and_size(stream, block)
        kind = block[156]
        if kind in _EXTENSIONS:
            (shared if kind == ord("g") else extended).update(_read_extension(stream, kind, size))
            continue
        target = (extended.get(b"linkpath") or block[157:257].partition(b"\0")[0]) if kind in b"12" else b""
        if extended or shared or kind == ord("S"):
            name, size = _apply(stream, shared | extended, kind, name, size)
            extended = {}
        is_folder = kind == ord("5") or (kind == 0 and name.endswith(b"/"))
        size = 0 if is_folder or kind in _WITHOUT_CONTENT else size
        flag = b"5" if is_folder else block[156:157]
        member = Member(name.decode("utf-8", "surrogateescape"), start, stream.position, size, flag, target)
        if folders if is_folder else member.is_link or kind in _FILES:
            yield member
        if (start := member.end) > stream.position:
            stream.checksum_of(start - stream.position, f"the member {member.name!r}")
    if not ended or extended:
        raise stream.damaged(f"it is cut short: it stops at byte {stream.position:,} with no end-of-archive mark")


def split_name(name: str) -> tuple[str, str] | None:
    """A member's sample key and field, or None for a member that WebDataset passes over."""
    if name.startswith("__") and (_METADATA.match(name) or ("/" not in name and name.endswith("__"))):
        return None
    match = _KEY_AND_FIELD.fullmatch(name)
    return (match[1], match[2].lower()) if match else None


def _name_and_size(stream: ShardInput, block: bytes) -> tuple[bytes, int]:
    if len(block) < BLOCK:
        raise stream.damaged(f"it is cut short in the header at byte {stream.position - len(block):,}")
    if not _is_header(block) or (size := _number(block[124:136])) is None:
        raise stream.damaged(f"the header at byte {stream.position - BLOCK:,} is not valid")
    name = block[:100].partition(b"\0")[0]
    if block[345] and block[257:263] == b"ustar\0":  # GNU headers keep times where ustar has the prefix.
        name = block[345:500].partition(b"\0")[0] + b"/" + name
    return name, size


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    match = _OCTAL.fullmatch(field)
    return int(match[1] or b"0", 8) if match else None


def _read_extension(stream: ShardInput, kind: int, size: int) -> dict[bytes, bytes]:
    """What a pax header or a GNU long name says of the next member."""
    what = f"the extended header at byte {stream.position - BLOCK:,}"
    if size > _MAX_EXTENSION:
        raise stream.damaged(f"{what} claims {size:,} bytes")
    data = stream.read(size + -size % BLOCK, what)[:size]
    if kind in b"LK":
        return {b"path" if kind == ord("L") else b"linkpath": data.partition(b"\0")[0]}
    entries, at = {}, 0
    while at < size and data[at]:
        match = _PAX_LENGTH.match(data, at)
        end = at + int(match[1]) if match else 0
        if not match or not match.end() < end <= size or data[end - 1] != ord("\n"):
            raise stream.damaged(f"{what} is not valid")
        key, _, value = data[match.end() : end - 1].partition(b"=")
        entries[key], at = value, end
    return entries


def _apply(stream: ShardInput, entries: dict[bytes, bytes], kind: int, name: bytes, size: int) -> tuple[bytes, int]:
    """A member's name and size, after its extended headers' `entries` have overridden them."""
    name = entries.get(b"GNU.sparse.name") or entries.get(b"path") or name
    if kind == ord("S") or any(key.startswith(b"GNU.sparse.") for key in entries):
        raise DataError(
            f"{stream.path}: the member {name.decode(errors='replace')!r} is sparse, so its bytes are not in one "
            "piece. Pack the shard again without --sparse."
        )
    if len(name) > _MAX_NAME:
        raise stream.damaged(f"the member at byte {stream.position - BLOCK:,} has a name of {len(name):,} bytes")
    if stated := entries.get(b"size"):
        if not stated.isdigit() or len(stated) > 20:
            raise stream.damaged(f"the size of the member at byte {stream.position - BLOCK:,} is not a number")
        size = int(stated)
    return name, size


class Group(NamedTuple, Generic[T]):
    """The adjacent members that share a key: one sample."""

    key: str
    start: int
    size: int
    members: dict[str, T]


def read_groups(stream: ShardInput, take: Callable[[str, Member], T], whole: bool = True) -> Iterator[Group[T]]:
    """Each sample, holding what `take(field, member)` read of each member."""
    key, start, end = "", 0, 0
    members: dict[str, T] = {}
    for member in read_members(stream, whole):
        if (parts := split_name(member.name)) is None:
            continue
        if member.is_link:
            raise DataError(
                f"{stream.path}: the member {member.name!r} is a link, which holds no data. "
                "Pack the shard again with `tar --dereference --hard-dereference`."
            )
        if members and parts[0] != key:
            yield Group(key, start, end - start, members)
            members = {}
        if not members:
            key, start = parts[0], member.start
        if parts[1] in members:
            raise DataError(f"{stream.path}: the sample {key!r} has two members {parts[1]!r}. Pack it with one.")
        members[parts[1]], end = take(parts[1], member), member.end
    if members:
        yield Group(key, start, end - start, members)


TAR = Container("tar", _check_fields, _write_record, _frame_block, trailer=bytes(2 * BLOCK), is_start=_is_start)
