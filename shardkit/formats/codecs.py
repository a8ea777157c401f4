"""The table of codecs. A codec says how a field's values become stored bytes, and how they are read back."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from shardkit.formats.example import BYTES, EMPTY, Feature, numbers_of, parse_feature, parse_feature_list
from shardkit.formats.npy import read_npy
from shardkit.formats.schema import Field, tiled_shape
from shardkit.kernels.compress import Spans, compress, decompress
from shardkit.pixels.decode import open_picture
from shardkit.pixels.jpeg import encode_jpeg
from shardkit.pixels.normalize import cast
from shardkit.storage.checksum import Buffer, bytes_of

LARGEST_EXPANSION = 100_000
"""No codec packs more decoded bytes than this into one stored byte, so a larger claim is damage."""


@dataclass(frozen=True)
class Codec:
    """One way to store values. It works on one *part* at a time: an array, a video's frame or a tile."""

    name: str
    """As the manifest stores it, and as `--encode` or `--compress` takes it."""
    suffix: str = ""
    """The extension of its tar members, where that is always the same."""
    encode: Callable[[NDArray[Any], int | None], Buffer] | None = None
    """From values and `--quality`, or the level of `--compress`, to bytes."""
    decode_into: Callable[[Field, Buffer, NDArray[Any]], None] | None = None
    """Decodes into a contiguous array of the field's type and shape. Raises ValueError if the bytes do not fit it."""
    decompress: Callable[[Spans, Spans], None] | None = None
    """Turns many parts into their arrays' own bytes. Such a codec can stand in for `raw`."""
    decode_list: Callable[[Field, Buffer], list[Any]] | None = None
    """Reads a JSON or bytes field whose stored form is a list."""
    dtypes: tuple[str, ...] = ()
    channels: tuple[int, ...] = ()
    """The types and channel counts that it holds. Empty for any."""
    holds_volumes: bool = True
    is_lossless: bool = True
    """False for a codec that takes `--quality`."""
    is_verbatim: bool = False
    """Whether the stored bytes are the array's own, so that they can be read straight into a batch."""
    keeps_file: bool = False
    """Whether the stored bytes are the source's image file, unchanged."""
    mask_codec: "Codec | None" = None
    """The codec for masks when images use this one. None if this one stores masks too."""
    format_version: int = 1
    """The first version of the format that has it."""

    @property
    def can_write(self) -> bool:
        """Whether `--encode` offers it. The others compress, or describe shards that other programs wrote."""
        return (self.encode is not None or self.keeps_file) and not self.decompress

    @property
    def holds_raw(self) -> bool:
        """Whether it stores an array's own bytes, compressed or not. It then holds any array, and tiles."""
        return self.is_verbatim or self.decompress is not None

    @property
    def holds_normalized(self) -> bool:
        """Whether it can store normalised pixels. If not, the constants are recorded for readers to apply."""
        return self.is_lossless and not self.keeps_file and self.holds("float16")

    def holds(self, dtype: str | None) -> bool:
        return not self.dtypes or dtype in self.dtypes


def _decode_raw(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    out[...] = np.frombuffer(data, field.numpy_dtype).reshape(out.shape)


def _decode_zstd(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    decompress(_end_to_end(data, [len(data)]), _end_to_end(out.reshape(-1).view(np.uint8), [out.nbytes]))


def _end_to_end(data: Buffer | NDArray[np.uint8], lengths: Sequence[int]) -> Spans:
    sizes = np.array(lengths, np.int64)
    return Spans(np.frombuffer(data, np.uint8), np.cumsum(sizes) - sizes, sizes)


def _decode_jpeg(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    colorspace = "RGB" if out.shape[-1] == 3 else "GRAY"
    decoded = simplejpeg.decode_jpeg(data, colorspace=colorspace, buffer=out.reshape(-1))
    if decoded.shape != out.shape:
        raise ValueError(f"the JPEG has the shape {decoded.shape}, not {out.shape}")


def _encode_png(pixels: NDArray[Any], quality: int | None) -> bytes:
    from shardkit.pixels.pillow import encode_png  # Loading Pillow is slow, and most datasets never need it.

    return encode_png(pixels)


def _decode_file(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    picture = open_picture(bytes(data), max_pixels=None)
    if picture.size != (out.shape if field.is_mask else out.shape[:-1]):
        raise ValueError(f"the image has the size {picture.size}, which does not fit the shape {out.shape}")
    decoded = picture.ids() if field.is_mask else picture.pixels(field.color or "keep")
    if decoded.shape != out.shape:
        raise ValueError(f"the image has the shape {decoded.shape}, not {out.shape}")
    try:
        out[...] = cast(decoded, out.dtype)
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _decode_npy(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    _fill(out, read_npy(data))


def _decode_feature(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    _fill(out, numbers_of(data, parse_feature(data, (0, len(data)))))


def _decode_feature_list(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    steps = [numbers_of(data, step) for step in parse_feature_list(data, (0, len(data))).steps]
    _fill(out, np.stack(steps) if steps else np.empty((0, 0)))


def _fill(out: NDArray[Any], values: NDArray[Any]) -> None:
    if values.shape != out.shape:
        raise ValueError(f"the array has the shape {values.shape}, not {out.shape}")
    out[...] = values


def _list_of_feature(field: Field, data: Buffer) -> list[Any]:
    return _values(field, data, parse_feature(data, (0, len(data))))


def _lists_of_steps(field: Field, data: Buffer) -> list[Any]:
    return [_values(field, data, step) for step in parse_feature_list(data, (0, len(data))).steps]


def _values(field: Field, data: Buffer, feature: Feature) -> list[Any]:
    if feature.kind not in (BYTES, EMPTY):
        return numbers_of(data, feature).tolist()
    values = [bytes(data[start:end]) for start, end in feature.runs]
    return [value.decode() for value in values] if field.kind == "json" else values


RAW = Codec("raw", encode=lambda pixels, _: bytes_of(pixels), decode_into=_decode_raw, is_verbatim=True)
PNG = Codec(
    "png",
    "png",
    _encode_png,
    _decode_file,
    dtypes=("uint8", "uint16"),
    channels=(1, 2, 3, 4),
    holds_volumes=False,
)
JPEG = Codec(
    "jpeg",
    "jpg",
    encode_jpeg,
    _decode_jpeg,
    dtypes=("uint8",),
    channels=(1, 3),
    holds_volumes=False,
    is_lossless=False,
    mask_codec=PNG,
)
ORIGINAL = Codec("original", decode_into=_decode_file, keeps_file=True, mask_codec=PNG)
ZSTD = Codec("zstd", "zst", compress, _decode_zstd, decompress, format_version=2)

NPY = "npy"
"""A whole npy file: big-endian, in Fortran order, or of a narrower type than the field's."""
FEATURE = "feature"
"""A `tf.train.Feature` message."""
FEATURE_LIST = "feature_list"
"""A `tf.train.FeatureList` message."""
MESSAGE = "message"
"""A protobuf message that is handed over as it is."""
RECORD = "record"
"""A whole TFRecord record that is handed over as it is."""
_FOREIGN = (
    Codec(NPY, decode_into=_decode_npy),
    Codec(FEATURE, decode_into=_decode_feature, decode_list=_list_of_feature),
    Codec(FEATURE_LIST, decode_into=_decode_feature_list, decode_list=_lists_of_steps),
    Codec(MESSAGE),
    Codec(RECORD),
)

CODECS = {codec.name: codec for codec in (RAW, JPEG, PNG, ORIGINAL, ZSTD, *_FOREIGN)}


def codec_of(field: Field) -> Codec:
    """The field's entry in `CODECS`. An unknown name gives one that decodes nothing, so the other fields still read."""
    return CODECS.get(field.encoding) or Codec(field.encoding)


def is_raw_array(field: Field) -> bool:
    """Whether it is an array whose stored bytes are its own."""
    return field.kind == "array" and codec_of(field).is_verbatim


def decode_array(field: Field, data: Buffer, shape: Sequence[int]) -> NDArray[Any]:
    """Decode an array of this shape, or raise ValueError. Raw bytes are not copied: the array is a view of them."""
    codec = codec_of(field)
    if codec.is_verbatim:
        return np.frombuffer(data, field.numpy_dtype).reshape(shape)
    if codec.decode_into is None:
        raise ValueError(f"this shardkit does not know the encoding {codec.name!r}")
    array = _room_for(field, shape, len(data))
    codec.decode_into(field, data, array)
    return array


def encode_parts(field: Field, array: NDArray[Any], setting: int | None = None) -> list[Buffer]:
    """The stored bytes of an array or of one frame, or of each of its tiles. `setting` is a quality or a level."""
    encode = codec_of(field).encode
    assert encode is not None
    return [encode(block, setting) for block in (split_tiles(field, array) if field.tile else [array])]


def decode_parts(field: Field, parts: Sequence[Buffer], shape: Sequence[int]) -> NDArray[Any]:
    """The whole array of this shape from all its parts, be they frames, tiles or only one. Raises ValueError."""
    if not field.in_parts:
        [data] = parts
        return decode_array(field, data, shape)
    codec, stored_shape = codec_of(field), tiled_shape(field, tuple(shape)) if field.tile else tuple(shape)
    axes = field.spatial_axes if field.tile else 1
    if len(parts) != math.prod(stored_shape[:axes]):
        raise ValueError(f"its {len(parts)} parts do not fit the shape {tuple(shape)}")
    lengths = [len(part) for part in parts]
    blocks = _room_for(field, (len(parts), *stored_shape[axes:]), sum(lengths))
    if codec.decompress:
        targets = _end_to_end(blocks.reshape(-1).view(np.uint8), [blocks[:1].nbytes] * len(parts))
        codec.decompress(_end_to_end(b"".join(parts), lengths), targets)
    else:
        for part, block in zip(parts, blocks, strict=True):
            block[...] = decode_array(field, part, block.shape)
    return untile(field, blocks.reshape(stored_shape), shape) if field.tile else blocks


def _room_for(field: Field, shape: Sequence[int], stored_size: int) -> NDArray[Any]:
    if math.prod(shape) > (stored_size + 1000) * LARGEST_EXPANSION:
        raise ValueError("its shape is impossible")
    return np.empty(shape, field.numpy_dtype)


def encode_text(text: str) -> bytes:
    """UTF-8. The lone surrogates that stand for a file name's undecodable bytes are kept."""
    return text.encode("utf-8", "surrogatepass")


def encode_json(value: Any) -> bytes:
    """Compact JSON, as shards and indexes hold it."""
    return json.dumps(value, separators=(",", ":")).encode()


def encode_value(field: Field, value: Any) -> bytes:
    """The bytes of a text, JSON or bytes field."""
    if field.kind == "text":
        return encode_text(value)
    return encode_json(value) if field.kind == "json" else bytes(value)


def decode_value(field: Field, data: Buffer) -> Any:
    """The inverse of `encode_value`."""
    if decode_list := codec_of(field).decode_list:
        return decode_list(field, data)
    if field.kind == "text":
        return str(data, "utf-8", "surrogatepass")
    return json.loads(bytes(data)) if field.kind == "json" else bytes(data)


def split_tiles(field: Field, array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The tiles of an array in C order, those at the edges filled up with zeros."""
    assert field.tile is not None
    count, shape = field.spatial_axes, tiled_shape(field, array.shape)
    for corner in np.ndindex(shape[:count]):
        block = array[tuple(slice(at * field.tile, (at + 1) * field.tile) for at in corner)]
        if block.shape != shape[count:]:
            block = np.pad(block, [(0, full - size) for full, size in zip(shape[count:], block.shape, strict=True)])
        yield block


def untile(field: Field, tiles: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """The inverse of `split_tiles`: the contiguous array of `shape`, from tiles in an array of `tiled_shape`."""
    count = field.spatial_axes
    order = [axis for first in range(count) for axis in (first, count + first)]
    sizes = [tiles.shape[axis] * tiles.shape[count + axis] for axis in range(count)]
    whole = tiles.transpose(*order, *range(2 * count, tiles.ndim)).reshape(*sizes, *shape[count:])
    return np.ascontiguousarray(whole[tuple(map(slice, shape))])
