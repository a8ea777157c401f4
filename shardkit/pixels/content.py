"""What an image file's bytes say of its type, and of whether it is whole."""

import re
import struct
from collections.abc import Callable

_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n\x1a\n",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "avif": rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,6}?avi[fs])",
    "heic": rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)",
    "jp2": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
    "ppm": rb"P[1-6]\s+[#\d]",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), sign) for name, sign in _SIGNATURES.items()), re.S)

_UNSIGNED = {
    "dib": rb"[\x28\x6c\x7c]\0\0\0.{8}\x01\0",
    "tga": rb".[\0\x01][\x01\x02\x03\x09\x0a\x0b].{13}[\x01\x08\x10\x18\x20]",
}


def suffix_of(data: bytes | bytearray | memoryview) -> str | None:
    """The usual file extension ("jpg") of an image, from its first 64 bytes. None if it is of no type read here."""
    found = _SIGNATURE.match(data)
    return found.lastgroup if found else None


def image_suffix(data: bytes) -> str | None:
    """`suffix_of` for bytes that are known to be an image, which allows for the types that have no signature."""
    return suffix_of(data) or next((name for name, header in _UNSIGNED.items() if re.match(header, data, re.S)), None)


def is_cut(suffix: str, data: bytes) -> bool:
    """Whether a file ends early. For the types whose decoders stop, content, after the first picture."""
    try:
        return suffix in _ENDS and _ENDS[suffix](data) > len(data)
    except (IndexError, struct.error):
        return True


def _end_of_riff(data: bytes) -> int:
    return 8 + int.from_bytes(data[4:8], "little")


def _end_of_boxes(data: bytes) -> int:
    at = 0
    while at + 8 <= len(data) and data[at + 4 : at + 8].isalpha():
        (size,) = struct.unpack_from(">I", data, at)
        if size == 1:
            (size,) = struct.unpack_from(">Q", data, at + 8)
        if size < 8:
            break
        at += size
    return at


def _end_of_gif(data: bytes) -> int:
    def palette_size(flags: int) -> int:
        return 3 << (flags & 7) + 1 if flags & 0x80 else 0

    at = 13 + palette_size(data[10])
    while data[at] in b"!,":
        at += 2 if data[at] == ord("!") else 11 + palette_size(data[at + 9])
        while data[at]:
            at += data[at] + 1
        at += 1
    return at + 1


_ENDS: dict[str, Callable[[bytes], int]] = {
    "webp": _end_of_riff,
    "avif": _end_of_boxes,
    "heic": _end_of_boxes,
    "gif": _end_of_gif,
}
