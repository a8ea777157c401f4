"""JPEG files, through libjpeg-turbo."""

import io
import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import simplejpeg
from numpy.typing import NDArray

from shardkit.errors import BadSampleError
from shardkit.pixels.color import recolor
from shardkit.pixels.picture import Picture, cut_short, decoding, exif_orientation, flips, upright, upright_size
from shardkit.pixels.resize import Box

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN, _EXIF, _END = 0xDA, 0xE1, b"\xff\xd9"
_LOST_PIXELS = re.compile("premature end|bad huffman|bad arithmetic|instead of RST|inconsistent progression", re.I)
_SPARE_RESOLUTION = 2  # Decoding at twice the target keeps the mean error well under half a grey level.


class Jpeg(Picture):
    """A JPEG, or the first picture of an MPO."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        frame, exif, self._scan_start = _read_segments(data)
        with decoding("JPEG"):
            bits, height, width, self.channels = struct.unpack_from(">BHHB", frame)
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
        if self._data.rfind(_END, self._scan_start) < 0:
            raise cut_short("JPEG")
        height, width = self._stored_size
        least = {"min_height": math.ceil(height / factor), "min_width": math.ceil(width / factor)} if factor > 1 else {}
        colorspace = "CMYK" if self.channels == 4 else "GRAY" if self.channels == 1 and color != "rgb" else "RGB"
        with decoding("JPEG"):
            try:
                pixels = simplejpeg.decode_jpeg(self._data, colorspace, **least)
            except ValueError as error:
                if _LOST_PIXELS.search(str(error)):
                    raise
                pixels = self._decode_unusual(colorspace)
            else:
                pixels = ~pixels if self.channels == 4 else pixels  # Adobe stores ink inverted.
        return upright(recolor(pixels, color, self.bands), self._orientation)

    def _decode_unusual(self, colorspace: str) -> NDArray[Any]:
        """Pillow takes rare chroma layouts and harmless slips, such as stray bytes between segments."""
        from PIL.JpegImagePlugin import JpegImageFile

        from shardkit.pixels.pillow import array_of, load_strictly

        image = JpegImageFile(io.BytesIO(self._data))
        load_strictly(image)
        return array_of(image.convert("RGB") if colorspace == "RGB" else image)


def _read_segments(data: bytes) -> tuple[bytes, bytes, int]:
    """The frame header, the EXIF block, and where the first scan starts."""
    frame, exif, at = b"", b"", 2
    while found := _MARKER.search(data, at):
        at = found.end()
        marker, end = data[at - 1], at + int.from_bytes(data[at : at + 2], "big")
        if marker == _SCAN:
            return frame, exif, at
        if marker in _FRAME_MARKERS:
            frame = data[at + 2 : end]
        elif marker == _EXIF and not exif and data.startswith(b"Exif\0\0", at + 2):
            exif = data[at + 2 : end]
        at = end
    raise cut_short("JPEG")
