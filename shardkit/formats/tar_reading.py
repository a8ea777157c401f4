"""Reading tar members, and WebDataset's rules for grouping them."""

import re
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar
from zlib import adler32

from shardkit.errors import DataError
from shardkit.formats.shard_input import ShardInput

T = TypeVar("T")

BLOCK = 512
_ZEROS = bytes(BLOCK)
_MAX_EXTENSION = 1 << 20
_MAX_NAME = 4096  # The longest path on Linux. Splitting a name takes quadratic time at worst.
_FILES = b"0\x007"
_WITHOUT_CONTENT = b"123456"  # Links, devices, folders and pipes: whatever their size says, no data follows.
_EXTENSIONS = b"xXgLK"
_OCTAL = re.compile(rb" *([0-7]*) *(?:\0.*)?", re.DOTALL)
_PAX_LENGTH = re.compile(rb"([0-9]{1,8}) ")
_METADATA = re.compile(r"__[^/]*__($|/)")
_KEY_AND_FIELD = re.compile(r"((?:.*/|)[^.]+)[.]([^/]*)")


class Member(NamedTuple):
    """A file or link. `start` to `end` spans its headers, content and padding."""

    name: str
    start: int
    offset: int
    size: int
    is_link: bool

    @property
    def end(self) -> int:
        return self.offset + self.size + -self.size % BLOCK


def is_header(block: bytes) -> bool:
    if len(block) != BLOCK or (stated := _number(block[148:156])) is None:
        return False
    # Adler-32's low half is one more than the sum of up to 256 bytes, and ten times faster than `sum`.
    total = (adler32(block[:256]) & 0xFFFF) + (adler32(block[256:]) & 0xFFFF) - 2 - sum(block[148:156]) + 8 * 32
    return stated == total or stated == total - 256 * sum(byte > 127 for byte in block[:148] + block[156:])


def read_members(stream: ShardInput, whole: bool = True) -> Iterator[Member]:
    """Each file and link, with `stream` at its content, of which the caller may read any amount.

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
        if extended or shared or kind == ord("S"):
            name, size = _apply(stream, shared | extended, kind, name, size)
            extended = {}
        is_folder = kind == 0 and name.endswith(b"/")
        size = 0 if is_folder or kind in _WITHOUT_CONTENT else size
        member = Member(name.decode("utf-8", "surrogateescape"), start, stream.position, size, kind in b"12")
        if member.is_link or (kind in _FILES and not is_folder):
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
    if not is_header(block) or (size := _number(block[124:136])) is None:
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
