"""Reading TFRecord frames."""

from collections.abc import Iterator
from typing import NamedTuple

from shardkit.formats.shard_input import ShardInput
from shardkit.formats.tfrecord import masked
from shardkit.storage.checksum import crc32c

_HEADER, _FOOTER = 12, 4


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


def is_frame(head: bytes) -> bool:
    return head[8:_HEADER] == masked(crc32c(head[:8]))


def read_frames(stream: ShardInput) -> Iterator[Frame]:
    """Each record, with both checksums checked. Only a cut exactly between records cannot be seen."""
    while head := stream.read_up_to(_HEADER):
        start = stream.position - len(head)
        what = f"the record at byte {start:,}"
        if len(head) < _HEADER:
            raise stream.damaged(f"it is cut short in {what}")
        if not is_frame(head):
            raise stream.damaged(f"the length of {what} fails its checksum")
        data = stream.read(int.from_bytes(head[:8], "little"), what)
        if stream.read(_FOOTER, what) != masked(crc32c(data)):
            raise stream.damaged(f"{what} fails its checksum")
        yield Frame(start, data)
