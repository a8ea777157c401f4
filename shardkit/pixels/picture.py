"""An image file whose header has been read: what each file type's reader provides."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, ShardkitError
from shardkit.pixels.color import Bands, recolor
from shardkit.pixels.resize import Box

_ORIENTATION_TAG = 274


class Picture(ABC):
    """Errors are BadSampleErrors without a file name, which only the caller knows."""

    size: tuple[int, ...]
    """Upright (H, W), or (D, H, W) for a stack of pages."""
    channels: int
    dtype: np.dtype[Any] = np.dtype(np.uint8)
    bands: Bands = "plain"

    @abstractmethod
    def read(self) -> NDArray[Any]:
        """All of its channels, upright and channels-last. A palette is looked up."""

    @property
    def default_color(self) -> str:
        return "rgb" if self.dtype == np.uint8 and len(self.size) == 2 and self.bands != "spectral" else "keep"

    def pixels(self, color: str) -> NDArray[Any]:
        return recolor(self.read(), color, self.bands)

    def reduced(self, color: str, target: Sequence[int]) -> tuple[NDArray[Any], Box | None]:
        """Pixels good enough to be resized to `target` and, if they are fewer than `size`, the box that they fill."""
        return self.pixels(color), None

    def ids(self) -> NDArray[Any]:
        """Its values as a mask: palette indices or grey levels, with no channel axis."""
        return ids_of(self.read())


def ids_of(pixels: NDArray[Any]) -> NDArray[Any]:
    """A mask without its channel axis. Grey saved as RGB or with a constant alpha counts as grey."""
    channels = pixels.shape[-1]
    if channels in (2, 4) and (pixels[..., -1] == pixels[..., -1].max()).all() and pixels[..., -1].any():
        pixels = pixels[..., :-1]
    if pixels.shape[-1] != 1 and (pixels.shape[-1] != 3 or (pixels[..., 1:] != pixels[..., :1]).any()):
        raise BadSampleError(
            f"a mask holds one id a pixel, but this one has {channels} channels that differ. "
            "Save it as a palette or grey image, turn it into ids with transform=, or name it in --image."
        )
    return pixels[..., 0]


def cut_short(kind: str) -> BadSampleError:
    return BadSampleError(f"the {kind} file is cut short. Copy or download it again.")


@contextmanager
def decoding(kind: str) -> Iterator[None]:
    """Report whatever a decoder raises, which on damaged bytes may be anything, as a bad sample."""
    try:
        yield
    except (ShardkitError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise BadSampleError(f"cannot decode the {kind} data ({cause}). Replace or remove the file.") from error


def find_tag(block: bytes, wanted: int) -> tuple[str, int, int, bytes] | None:
    """The byte order, type, count and 4 value bytes of a tag in the first directory of a TIFF-style block."""
    order = "<" if block.startswith(b"II") else ">"
    with suppress(struct.error):
        (start,) = struct.unpack_from(order + "I", block, 4)
        for number in range(struct.unpack_from(order + "H", block, start)[0]):
            tag, kind, count, value = struct.unpack_from(order + "HHI4s", block, start + 2 + 12 * number)
            if tag == wanted:
                return order, kind, count, value
    return None


def exif_orientation(exif: bytes) -> int:
    """The orientation, 1 to 8, in an EXIF block. Like viewers, takes a missing or damaged one as 1."""
    if (found := find_tag(exif.removeprefix(b"Exif\0\0"), _ORIENTATION_TAG)) is None:
        return 1
    order, kind, _, value = found
    (orientation,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), value)
    return orientation if 1 <= orientation <= 8 else 1


def upright_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    return (width, height) if orientation > 4 else (height, width)


def flips(orientation: int) -> tuple[bool, bool]:
    """Whether rows and columns are reversed, after any swap of the two."""
    return orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)


def upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn (..., H, W, C) pixels as an EXIF orientation asks."""
    if orientation == 1:
        return pixels
    # Moving whole pixels is several times faster than moving their channels one by one.
    whole = np.ascontiguousarray(pixels).view(f"V{pixels.shape[-1] * pixels.itemsize}")
    whole = whole.swapaxes(-3, -2) if orientation > 4 else whole
    rows, columns = (-1 if flipped else 1 for flipped in flips(orientation))
    return whole[..., ::rows, ::columns, :].copy().view(pixels.dtype)
