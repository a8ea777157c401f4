"""PNG files of any bit depth."""

import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError
from shardkit.pixels.picture import cut_short, decoding, exif_orientation, ids_of, upright
from shardkit.pixels.pillow import PillowPicture, array_of, load_strictly, open_as

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
"""By number of channels."""


class Png(PillowPicture):
    def __init__(self, data: bytes) -> None:
        orientation = _check_chunks(data)
        super().__init__(open_as("Png", data), orientation)
        self._data = data
        self._bits, self._color_type = data[24:26]
        if self._bits == 16:
            self.dtype = np.dtype(np.uint16)
            self.channels = next(count for count, kind in COLOR_TYPES.items() if kind == self._color_type)

    def read(self) -> NDArray[Any]:
        if self._bits < 16 or self.channels == 1:
            return super().read()
        # Pillow keeps one byte of each 16-bit colour value, but can be told which.
        with decoding("PNG"):
            if self.channels == 2:
                pixels = self._unpacked("RGBA").view(">u2").astype(np.uint16)
            else:
                mode = self._image.mode
                pixels = self._unpacked(f"{mode};16B").astype(np.uint16) << 8 | self._unpacked(f"{mode};16L")
        return upright(pixels, self._orientation)

    def ids(self) -> NDArray[Any]:
        if self._bits == 16:
            return ids_of(self.read())
        if self._color_type == COLOR_TYPES[1] and self._bits in (2, 4):
            return super().ids() // (255 // (2**self._bits - 1))  # Pillow stretches these to 0..255.
        return super().ids()

    def _unpacked(self, raw_mode: str) -> NDArray[Any]:
        image = open_as("Png", self._data)
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
        load_strictly(image)
        return array_of(image)


def _check_chunks(data: bytes) -> int:
    """Check that the file is whole and its pixels' checksums hold, as Pillow does not. Returns the orientation."""
    view, at, orientation = memoryview(data), len(SIGNATURE), 1
    while at + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        if kind == b"IEND":
            return orientation
        if end + 4 > len(data):
            break
        if kind == b"eXIf":
            orientation = exif_orientation(data[at + 8 : end])
        elif kind == b"IDAT" and zlib.crc32(view[at + 4 : end]) != int.from_bytes(view[end : end + 4], "big"):
            raise BadSampleError("the PNG file is damaged: a checksum is wrong. Copy or download it again.")
        at = end + 4
    raise cut_short("PNG")
