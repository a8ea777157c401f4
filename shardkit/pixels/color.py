"""Changing an image's channels without changing its type."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError

COLORS = ("rgb", "gray", "keep")
Bands = Literal["plain", "cmyk", "spectral"]
"""What channels mean. "plain" goes by their number: grey, grey and alpha, RGB, RGBA. "spectral" ones are no colour."""
_LUMA = (19595, 38470, 7471)  # Pillow's weights, in 65536ths.


def channels_of(color: str, channels: int) -> int:
    """The number of channels after `recolor`."""
    return {"rgb": 3, "gray": 1}.get(color, channels)


def recolor(pixels: NDArray[Any], color: str, bands: Bands = "plain") -> NDArray[Any]:
    """Channels-last pixels as "rgb" or "gray", with any alpha laid over white; "keep" changes nothing."""
    channels = pixels.shape[-1]
    if channels == channels_of(color, channels):
        return pixels
    if bands == "spectral" or channels > 4:
        raise BadSampleError(f"its {channels} channels are not colours, so it cannot become {color}. Use --color keep.")
    if bands == "cmyk":
        white = _white(pixels.dtype)
        pixels = _product(white - pixels[..., :3], white - pixels[..., 3:])
    elif channels in (2, 4):
        pixels = _over_white(pixels[..., :-1], pixels[..., -1:])
    if pixels.shape[-1] == 1:
        return np.concatenate([pixels] * 3, axis=-1) if color == "rgb" else pixels
    return pixels if color == "rgb" else _gray(pixels)


def _white(dtype: np.dtype[Any]) -> Any:
    return dtype.type(1 if dtype.kind == "f" else np.iinfo(dtype).max)


def _product(values: NDArray[Any], shares: NDArray[Any]) -> NDArray[Any]:
    """`values * shares`, where white stands for 1."""
    if values.dtype.kind == "f":
        return values * shares
    white = int(_white(values.dtype))
    wide = np.uint16 if values.dtype == np.uint8 else np.int64 if values.itemsize <= 2 else np.float64
    return ((values.astype(wide) * shares + white // 2) // white).astype(values.dtype)


def _over_white(colors: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    white = _white(colors.dtype)
    return colors if (alpha == white).all() else white - _product(white - colors, alpha)


def _gray(pixels: NDArray[Any]) -> NDArray[Any]:
    wide: Any = np.uint32 if pixels.dtype.kind == "u" and pixels.itemsize <= 2 else np.float64
    red, green, blue = (pixels[..., at : at + 1].astype(wide) * weight for at, weight in enumerate(_LUMA))
    total = red + green + blue
    return (total / 65536 if pixels.dtype.kind == "f" else (total + 32768) // 65536).astype(pixels.dtype)
