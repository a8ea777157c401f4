"""Between values and their stored bytes."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from shardkit.formats.foreign_codecs import ARRAY_DECODERS, LIST_DECODERS
from shardkit.formats.schema import Field, tiled_shape
from shardkit.pixels.decode import open_picture
from shardkit.pixels.normalize import cast
from shardkit.storage.checksum import Buffer, bytes_of


def encode_text(text: str) -> bytes:
    """UTF-8. The lone surrogates that stand for a file name's undecodable bytes are kept."""
    return text.encode("utf-8", "surrogatepass")


def encode_value(field: Field, value: Any) -> bytes:
    """The bytes of a text, JSON or bytes field."""
    if field.kind == "text":
        return encode_text(value)
    return json.dumps(value, separators=(",", ":")).encode() if field.kind == "json" else bytes(value)


def decode_value(field: Field, data: Buffer) -> Any:
    """The inverse of `encode_value`."""
    if field.encoding in LIST_DECODERS:
        return LIST_DECODERS[field.encoding](field, data)
    if field.kind == "text":
        return str(data, "utf-8", "surrogatepass")
    return json.loads(bytes(data)) if field.kind == "json" else bytes(data)


def split_tiles(field: Field, array: NDArray[Any]) -> Iterator[memoryview]:
    """The tiles of an array in C order, those at the edges filled up with zeros."""
    assert field.tile is not None
    count, shape = field.spatial_axes, tiled_shape(field, array.shape)
    for corner in np.ndindex(shape[:count]):
        block = array[tuple(slice(at * field.tile, (at + 1) * field.tile) for at in corner)]
        if block.shape != shape[count:]:
            block = np.pad(block, [(0, full - size) for full, size in zip(shape[count:], block.shape, strict=True)])
        yield bytes_of(block)


def _decode_jpeg(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    colorspace = "RGB" if out.shape[-1] == 3 else "GRAY"
    decoded = simplejpeg.decode_jpeg(data, colorspace=colorspace, buffer=out.reshape(-1))
    if decoded.shape != out.shape:
        raise ValueError(f"the JPEG has the shape {decoded.shape}, not {out.shape}")


def _decode_file(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    picture = open_picture(bytes(data), max_pixels=None)
    if picture.size != out.shape[: out.ndim - (field.role != "mask")]:
        raise ValueError(f"the image has the size {picture.size}, which does not fit the shape {out.shape}")
    decoded = picture.ids() if field.role == "mask" else picture.pixels(field.color or "keep")
    if decoded.shape != out.shape:
        raise ValueError(f"the image has the shape {decoded.shape}, not {out.shape}")
    try:
        out[...] = cast(decoded, out.dtype)
    except OverflowError as error:
        raise ValueError(str(error)) from None


DECODERS: dict[str, Callable[[Field, Buffer, NDArray[Any]], None]] = {
    "jpeg": _decode_jpeg,
    "png": _decode_file,
    "original": _decode_file,
    **ARRAY_DECODERS,
}
"""By encoding: fills a contiguous array of the field's type and the recorded shape from one image or frame."""
