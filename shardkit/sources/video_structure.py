"""Tell whether a video file is as long as its container says.

FFmpeg plays a cut file to its last whole frame without complaint, and a stated duration or frame count is often wrong
in whole files. The sizes of the container's outer blocks are reliable.
"""

from typing import IO

_MATROSKA = b"\x1a\x45\xdf\xa3"
_SEGMENT = 0x18538067
_ASF = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"styp")
_TS_SYNC = b"GGG"
_OGG = b"OggS"
_LONGEST_OGG_PAGE = 65307


def is_whole(file: IO[bytes]) -> bool:
    """False where the file is known to be cut. Containers that state no sizes pass."""
    size = file.seek(0, 2)
    head = _read(file, 0, 512)
    if head.startswith(_MATROSKA):
        return _matroska_is_whole(file, size)
    if head[4:8] in _FIRST_BOXES:
        return _mp4_is_whole(file, size)
    if head.startswith(b"RIFF"):
        return _avi_is_whole(file, size)
    if head.startswith(_ASF):
        header = int.from_bytes(head[16:24], "little")
        return header < size and header + int.from_bytes(_read(file, header + 16, 8), "little") <= size
    if head.startswith(_OGG):
        return _ogg_is_whole(file, size)
    if head[0::188] == _TS_SYNC:
        return size % 188 == 0
    if head[4::192] == _TS_SYNC:
        return size % 192 == 0
    return True


def _read(file: IO[bytes], position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)


def _mp4_is_whole(file: IO[bytes], size: int) -> bool:
    position, kind = 0, b""
    while position + 8 <= size:
        header = _read(file, position, 16)
        length, kind = int.from_bytes(header[:4]), header[4:8]
        if length == 1:
            length = int.from_bytes(header[8:])
        if length < 8:  # 0 means "to the end of the file"
            return True
        position += length
    # Phones append trailers that are not boxes. A fragment's header must be followed by its data.
    return kind != b"moof" and (position <= size or kind not in (b"mdat", b"moov"))


def _avi_is_whole(file: IO[bytes], size: int) -> bool:
    position = 0
    while (header := _read(file, position, 8)).startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length == 0xFFFFFFFF:  # written to a pipe
            return True
        if position + 8 + length > size:
            return False
        position += 8 + length + length % 2
    return True


def _ogg_is_whole(file: IO[bytes], size: int) -> bool:
    """Whether the last page to begin also ends."""
    tail = _read(file, max(size - _LONGEST_OGG_PAGE, 0), _LONGEST_OGG_PAGE)
    _, found, page = tail.rpartition(_OGG + b"\0")
    return bool(found) and len(page) >= 22 and len(page) >= 22 + page[21] + sum(page[22 : 22 + page[21]])


def _matroska_is_whole(file: IO[bytes], size: int) -> bool:
    """Step over the segment's elements, and into those of unknown size, which recorders write."""
    position, end = 0, size
    while position < end:
        header = _read(file, position, 12)
        id_bytes = 9 - header[0].bit_length()
        if id_bytes > 4 or len(header) <= id_bytes:  # also the zeros of an unfinished download
            return False
        length_bytes = 9 - header[id_bytes].bit_length()
        position += id_bytes + length_bytes
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + length_bytes]) & unknown
        if length == unknown:
            continue
        if position + length > size:
            return False
        if int.from_bytes(header[:id_bytes]) == _SEGMENT:
            end = position + length if length else size
        else:
            position += length
    return position <= size
