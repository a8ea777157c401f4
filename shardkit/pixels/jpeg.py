"""JPEG files, through libjpeg-turbo."""

import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from shardkit.errors import BadSampleError
from shardkit.pixels.color import recolor
from shardkit.pixels.picture import (
    Picture,
    cut_short,
    decoding,
    exif_orientation,
    find_tag,
    flips,
    upright,
    upright_size,
)
from shardkit.pixels.resize import Box

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN, _APP1, _APP2 = 0xDA, 0xE1, 0xE2
_START, _END = b"\xff\xd8", b"\xff\xd9"
_FILLER = bytes(range(1, 255, 3))
_PICTURE_LIST = 0xB002
_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST|inconsistent progression", re.I)
# Reduced decoding keeps this many times the target. With less, detailed photographs are off by half a grey level.
_SPARE_RESOLUTION = 3
# Small photographs are sharp to the pixel: reduced for a 32 or 64 px target, one in five was off by more than that.
_LEAST_REDUCED_SIDE = 600


class Jpeg(Picture):
    """A JPEG, or the first picture of an MPO."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._segments = _read_segments(data)
        frames = [start + 4 for marker, start, end in self._segments if marker in _FRAME_MARKERS and end > start + 10]
        if not frames:
            raise BadSampleError("the JPEG file is damaged: it does not state its size. Copy or download it again.")
        bits, height, width, self.channels = struct.unpack_from(">BHHB", data, frames[0])
        _, exif = self._segment(_APP1, b"Exif\0\0")
        if bits != 8:
            raise BadSampleError(f"it is a {bits}-bit JPEG, and only 8-bit ones are read. Save it as PNG or TIFF.")
        self._stored_size = height, width
        self._orientation = exif_orientation(exif) if exif else 1
        self.size = upright_size(height, width, self._orientation)
        self.bands = "cmyk" if self.channels == 4 else "plain"

    def read(self) -> NDArray[Any]:
        return self._decode("keep", 1)

    def pixels(self, color: str) -> NDArray[Any]:
        return self._decode(color, 1)

    def reduced(self, color: str, target: Sequence[int]) -> tuple[NDArray[Any], Box | None]:
        spare = min(self.size[0] / target[0], self.size[1] / target[1]) / _SPARE_RESOLUTION
        spare = min(spare, min(self.size) / _LEAST_REDUCED_SIDE)
        factor = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1
        pixels = self._decode(color, factor)
        if pixels.shape[:2] == self.size:
            return pixels, None
        if pixels.shape[:2] != tuple(math.ceil(length / factor) for length in self.size):
            return self._decode(color, 1), None  # A few pixels across, several factors give the size asked for.
        # The last row and column are only partly covered, and a flip brings them to the front.
        extent = [length / factor for length in self.size]
        corner = [-length % 1 * flipped for length, flipped in zip(extent, flips(self._orientation), strict=True)]
        return pixels, (*corner, *extent)

    def _decode(self, color: str, factor: int) -> NDArray[Any]:
        if self._data.rfind(_END, self._segments[-1][1]) < 0 or self._lacks_part_of_a_later_picture():
            raise cut_short("JPEG")
        height, width = self._stored_size
        least = {"min_height": math.ceil(height / factor), "min_width": math.ceil(width / factor)} if factor > 1 else {}
        colorspace = "CMYK" if self.channels == 4 else "GRAY" if self.channels == 1 and color != "rgb" else "RGB"
        with decoding("JPEG"):
            pixels = _decode_strictly(self._data, colorspace, least)
            if pixels is None:
                # The decoder reports only its first complaint, so a slip in the header could hide damage after it.
                pixels = _decode_strictly(self._tidied(), colorspace, least)
            if pixels is None:
                pixels = self._decode_unusual(colorspace)
        return upright(recolor(pixels, color, self.bands), self._orientation)

    def _decode_unusual(self, colorspace: str) -> NDArray[Any]:
        """Pillow takes rare chroma layouts and harmless slips, such as stray bytes before the end marker."""
        from shardkit.pixels.pillow import array_of, load_strictly, open_as

        def decode(data: bytes) -> NDArray[Any]:
            image = open_as("Jpeg", data)
            load_strictly(image)
            return array_of(image.convert("RGB") if colorspace == "RGB" else image)

        # Pillow fills in a scan that ends early without a word. Only such a scan makes use of bytes added after it.
        pixels, end = decode(self._data), self._data.find(_END, self._segments[-1][2])
        if not np.array_equal(pixels, decode(self._data[:end] + _FILLER + self._data[end:])):
            raise cut_short("JPEG")
        return pixels

    def _segment(self, marker: int, label: bytes) -> tuple[int, bytes]:
        """Where the content of a labelled segment starts, and that content. Empty if there is none."""
        for found, start, end in self._segments:
            if found == marker and self._data.startswith(label, start + 4):
                return start + 4 + len(label), self._data[start + 4 + len(label) : end]
        return 0, b""

    def _tidied(self) -> bytes:
        """The file with no stray bytes between its segments, and no colour profile, which nothing here applies."""
        *header, (_, scan, _) = self._segments
        kept = [self._data[start:end] for marker, start, end in header if marker != _APP2]
        return b"".join([_START, *kept, self._data[scan:]])

    def _lacks_part_of_a_later_picture(self) -> bool:
        """Editors often drop an MPO's other pictures and keep its list of them, so only one that has begun counts."""
        base, index = self._segment(_APP2, b"MPF\0")
        if not index or (found := find_tag(index, _PICTURE_LIST)) is None:
            return False
        order, _, length, place = found
        entries = index[struct.unpack(order + "I", place)[0] :][:length]
        return any(
            offset and self._data.startswith(_START, base + offset) and base + offset + size > len(self._data)
            for size, offset in struct.iter_unpack(order + "4xII4x", entries[: len(entries) // 16 * 16])
        )


def _decode_strictly(data: bytes, colorspace: str, least: dict[str, int]) -> NDArray[Any] | None:
    """None where the decoder objects to something other than lost pixels."""
    try:
        pixels = simplejpeg.decode_jpeg(data, colorspace, **least)
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise
        return None
    return ~pixels if colorspace == "CMYK" else pixels  # Adobe stores ink inverted.


def _read_segments(data: bytes) -> list[tuple[int, int, int]]:
    """The marker, start and end of each segment, up to that of the first scan."""
    segments, end = [], len(_START)
    while found := _MARKER.search(data, end):
        start = found.start()
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        segments.append((data[start + 1], start, end))
        if data[start + 1] == _SCAN:
            return segments
    raise cut_short("JPEG")
