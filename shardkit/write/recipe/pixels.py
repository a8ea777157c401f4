"""Turns one image, mask, volume or video into its stored bytes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError
from shardkit.formats.codecs import PNG, Codec, codec_of, decode_array, encode_parts
from shardkit.formats.container import Measures, Payload
from shardkit.formats.schema import Field, Normalization
from shardkit.options import PixelOptions, option_names
from shardkit.pixels.color import foreground_of, recolor, remap
from shardkit.pixels.decode import check_size
from shardkit.pixels.geometry import Geometry, ResolvedGeometry
from shardkit.pixels.normalize import cast, measure, measure_each, merge, normalize
from shardkit.pixels.picture import Picture, ids_of, image_suffix
from shardkit.sources.samples import ImageFile, Video, Volume
from shardkit.sources.shards.values import StoredValue
from shardkit.storage.checksum import Buffer
from shardkit.write.recipe.assign import SourcePixels, geometry_of, pixel_dtype, stored_axes
from shardkit.write.recipe.kept import fits_carried_range
from shardkit.write.recipe.values import array_of, describe, picture_of

_FOREGROUND_FEW, _FOREGROUND_MANY = 32, 1024  # Positions kept of a mask: more where patches are likely.
_FRAMES_MERGED = 256  # The moments of this many frames are merged into one, to bound memory.


class StoredPixels(NamedTuple):
    """One image, mask or video as it will be stored."""

    payload: Payload
    measures: Measures
    layout: ResolvedGeometry
    times: list[float]
    """The time of each frame of a video."""


@dataclass(frozen=True)
class PixelSteps:
    """Decodes, resizes, measures, normalises and encodes the values of one image or mask field."""

    field: Field
    source: SourcePixels
    options: PixelOptions

    @property
    def _codec(self) -> Codec:
        return codec_of(self.field)

    @cached_property
    def _geometry(self) -> Geometry:
        return geometry_of(self.options)

    @cached_property
    def _is_rewritten(self) -> bool:
        """Whether an option changes this field's stored bytes, even in a source that stores it the same way."""
        if self._codec.decompress and self.options.level:
            return True
        return bool(self.options.given(option_names(lambda option: self.field.role in option.rewrites)))

    def store(self, value: Any, spool: Callable[[], IO[bytes]]) -> StoredPixels:
        """`spool` opens the temporary file that holds a video's frames."""
        if self.field.is_video:
            file = spool()
            try:
                return self._store_video(value, Payload((), spool=file))
            except BaseException:
                file.close()
                raise
        pixels, layout = self._laid_out(value)
        parts, suffix, found = self._encoded(value, pixels)
        measures = Measures(layout.source, found)
        if self.field.is_mask:
            many = self.field.tile or pixels.ndim == 3
            measures.foreground = foreground_of(pixels, _FOREGROUND_MANY if many else _FOREGROUND_FEW)
        return StoredPixels(Payload(parts, pixels.shape, suffix), measures, layout, [])

    @property
    def takes_blocks(self) -> bool:
        """Whether the field holds images that are stored raw and whole, at the size and in the colours they come in."""
        field, keeps_colors = self.field, self.source.color == "keep"
        is_whole = not (field.is_video or field.tile or self._geometry.axes)
        return field.is_image and self._codec.is_verbatim and is_whole and keeps_colors

    def store_block(self, images: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """The stored pixels and the moments of many images, as `store` gives them for each. See `takes_blocks`."""
        pixels = self._arranged(images, "t" + self.source.axes)
        pixels = np.ascontiguousarray(pixels, pixel_dtype(pixels.dtype))
        self._check_type(pixels.dtype)
        self._check_channels(pixels)
        if self.field.is_normalized:
            return self._normalized(pixels), measure_each(pixels, self._window)
        pixels = self._cast(pixels)
        return pixels, measure_each(pixels, self._window)

    def copies(self, stored: Field) -> bool:
        """Whether values that source shards hold as `stored` need no change."""
        has_channels = not stored.is_image or stored.shape[-1] in (None, self.field.shape[-1])
        return has_channels and not self._is_rewritten and _storage(self.field) == _storage(stored)

    def copy(self, value: StoredValue, spool: Callable[[], IO[bytes]]) -> Payload | None:
        """The bytes of a value in source shards, or None unless they and their statistics can be stored unchanged."""
        field, codec, measures = self.field, self._codec, value.measures
        if not self.copies(value.field):
            return None
        if field.is_image and (measures.moments is None or field.shape[-1] != value.shape[-1]):
            return None
        if field.is_mask and measures.foreground is None and codec.keeps_file:
            return None  # `shardkit index` does not measure the masks in other programs' shards.
        payload = Payload((), value.shape, codec.suffix, spool() if field.is_video else None)
        try:
            for part in value.parts():
                payload.add(part)
                if codec.keeps_file:
                    payload.suffix = payload.suffix or image_suffix(part) or ""
        except BaseException:
            payload.close()
            raise
        return payload

    def measure(self, value: Any) -> NDArray[np.float64]:
        """An image's moments, as `store` would record them."""
        frames = (frame for _, frame in self._frames(value)) if self.field.is_video else [value]
        parts = []
        for frame in frames:
            pixels, _ = self._laid_out(frame)
            found = self._moments(pixels) if self._codec.is_lossless else self._encoded(frame, pixels)[2]
            assert found is not None
            parts.append(found)
        return merge(parts)

    def _store_video(self, value: Any, payload: Payload) -> StoredPixels:
        times: list[float] = []
        found: list[NDArray[np.float64]] = []
        first: ResolvedGeometry | None = None
        for time, frame in self._frames(value):
            try:
                pixels, layout = self._laid_out(frame)
            except BadSampleError as error:
                if not isinstance(frame, ImageFile):
                    raise
                raise BadSampleError(f"{frame.path}: {error}") from error
            first = first or layout
            if layout.size != first.size:
                raise BadSampleError(
                    f"frame {len(times)} comes out as {show_size(layout.size)}, and the first as "
                    f"{show_size(first.size)}. Give all frames one size with --resize HxW, --crop or --pad."
                )
            (part,), suffix, frame_moments = self._encoded(frame, pixels)
            payload.add(part)
            times.append(time)
            payload.shape, payload.suffix = (len(times), *pixels.shape), payload.suffix or suffix
            if frame_moments is not None:
                if len(found) == _FRAMES_MERGED:
                    found = [merge(found)]
                found.append(frame_moments)
        assert first is not None
        return StoredPixels(payload, Measures(first.source, merge(found) if found else None), first, times)

    def _frames(self, value: Any) -> Iterator[tuple[float, Any]]:
        """Each frame as an ImageFile or an (H, W, C) array; at least one."""
        if isinstance(value, Video):
            frames = value.frames()
        else:
            picture = picture_of(value, self.options.max_pixels)
            array = self._arranged(array_of(value) if picture is None else self._stack(picture), self.source.axes)
            frames = ((float(number), frame) for number, frame in enumerate(array))
        empty = True
        for frame in frames:
            empty = False
            yield frame
        if empty:
            raise BadSampleError("the video has no frames. Replace or remove it.")

    def _laid_out(self, value: Any) -> tuple[NDArray[Any], ResolvedGeometry]:
        """One image, frame or volume after its geometry: in the stored type, or the source's if it is normalised."""
        if self.field.is_mask:
            ids = self._ids(value)
            layout = self._layout(ids.shape)
            return layout.mask(ids, self.options.mask_fill or 0), layout
        picture, extent = picture_of(value, self.options.max_pixels), None
        if picture is not None and self._is_as_decoded(picture):
            self._check_type(picture.dtype)
            layout = self._layout(picture.size)
            if self.options.full_decode or layout.interpolation == "nearest":
                pixels = picture.pixels(self.source.color)
            else:
                pixels, extent = picture.reduced(self.source.color, layout.resized)
            pixels = picture.masked(pixels)
        else:
            pixels = self._channels_last(value, picture)
            pixels = pixels.astype(pixel_dtype(pixels.dtype), copy=False)
            self._check_type(pixels.dtype)
            pixels = recolor(pixels, self.source.color)
            layout = self._layout(pixels.shape[:-1])
        self._check_channels(pixels)
        if self.field.is_normalized:
            return layout.image(pixels, self.options.fill or (0,), extent), layout
        if pixels.dtype.kind == "f" and self.field.numpy_dtype.kind != "f":
            # Whole numbers held as floats stop being whole when they are resized.
            self._cast(pixels)
            return self._cast(self._clamped(layout.image(pixels, self.options.fill or (0,)))), layout
        return self._cast(layout.image(pixels, self.options.fill or (0,), extent)), layout

    def _clamped(self, pixels: NDArray[Any]) -> NDArray[Any]:
        limits = np.iinfo(self.field.numpy_dtype)
        return np.clip(np.rint(pixels, dtype=np.result_type(pixels, np.float32)), limits.min, limits.max)

    def _ids(self, value: Any) -> NDArray[Any]:
        picture = picture_of(value, self.options.max_pixels)
        if picture is not None and self._is_as_decoded(picture):
            ids = picture.ids()
        else:
            ids = ids_of(np.asarray(self._channels_last(value, picture)))
        try:
            return remap(ids, self.options.mask_map, self.field.numpy_dtype)
        except OverflowError as error:
            raise BadSampleError(
                f"{error}, the type of the first masks' ids. Masks hold whole numbers; change odd ones with "
                "--mask-map, or name the field in --image."
            ) from None

    def _is_as_decoded(self, picture: Picture) -> bool:
        """Whether a file's own axes are the field's, rather than pages that --axes gives another meaning."""
        if len(picture.size) == 3 and not self.field.is_video and self.source.axes != "dhwc":
            if self.options.axes and len(self.source.axes) > 2:
                return False
        elif len(picture.size) == (2 if self.field.is_video else self.field.spatial_axes):
            return True
        raise BadSampleError(
            f"it has the size {show_size(picture.size)}, but the first samples have the axes {self.field.axes}. "
            "Convert single pictures and stacks of pages separately."
        )

    def _stack(self, picture: Picture) -> NDArray[Any]:
        """All pages of a file as one array, with as many axes as the source is said to have."""
        pages = picture.ids()[..., None] if self.field.is_mask else picture.masked(picture.read())
        return pages[..., 0] if len(self.source.axes) == 3 and pages.shape[-1] == 1 else pages

    def _channels_last(self, value: Any, picture: Picture | None) -> NDArray[Any]:
        if self.field.is_video:
            return self._arranged(array_of(value), "hwc")
        axes = "dhwc" if isinstance(value, Volume) and self.field.spatial_axes == 3 else self.source.axes
        return self._arranged(array_of(value) if picture is None else self._stack(picture), axes)

    def _arranged(self, array: NDArray[Any], axes: str) -> NDArray[Any]:
        """`array` with its axes in the stored order, and a channel axis."""
        if array.ndim == len(axes) - 1 and axes.endswith("c") and array.shape[-1] > 4:
            axes = axes[:-1]  # A grey image among colour ones.
        if array.ndim != len(axes) or array.size == 0:
            raise BadSampleError(
                f"it holds {describe(array)}, but the first samples have the axes {axes}. Give all the same axes."
            )
        if "c" not in axes:
            array, axes = array[..., None], axes + "c"
        return array.transpose([axes.index(axis) for axis in stored_axes(axes)])

    def _check_type(self, dtype: np.dtype[Any]) -> None:
        if dtype != self.source.dtype and not fits_carried_range(self.field, dtype, self.options):
            raise BadSampleError(
                f"its pixels are {dtype}, and the first images' are {self.source.dtype}, so their values may not be "
                "on one scale. Convert them separately, or bring them to one type with transform=."
            )

    def _check_channels(self, pixels: NDArray[Any]) -> None:
        if pixels.shape[-1] != self.field.shape[-1]:
            raise BadSampleError(
                f"it has {pixels.shape[-1]} channels, and the first images have {self.field.shape[-1]}. "
                "Use --color rgb or gray, or convert them separately."
            )

    def _layout(self, size: tuple[int, ...]) -> ResolvedGeometry:
        layout = self._geometry.layout(size)
        if math.prod(layout.size) > math.prod(size):
            check_size(layout.size, 1, self.options.max_pixels)
        return layout

    def _cast(self, pixels: NDArray[Any]) -> NDArray[Any]:
        try:
            return cast(pixels, self.field.numpy_dtype)
        except OverflowError as error:
            raise DataError(f"{error}. Choose a wider --dtype, or scale to float16 with --window.") from None

    def _encoded(self, value: Any, pixels: NDArray[Any]) -> tuple[list[Buffer], str, NDArray[np.float64] | None]:
        """The stored parts, their file extension, and an image's moments."""
        field, codec = self.field, self._codec
        found = self._moments(pixels) if field.is_image and codec.is_lossless else None
        if codec.keeps_file and self.options.encode != codec.name and not isinstance(value, ImageFile | bytes):
            # The field keeps a dataset's files, and a transform has changed this one.
            field, codec = replace(field, encoding=PNG.name), PNG
        if codec.encode is None:
            if not isinstance(value, ImageFile | bytes):
                raise BadSampleError(f"it is no image file, so --encode {codec.name} has no bytes to keep.")
            file = value.data if isinstance(value, ImageFile) else value
            return [file], image_suffix(file) or "", found
        if field.is_normalized:
            pixels = self._normalized(pixels)
        gaps, pixels = getattr(pixels, "mask", None), np.ascontiguousarray(pixels)
        parts = encode_parts(field, pixels, self.options.level if codec.decompress else self.options.quality)
        if not codec.is_lossless:  # The statistics describe what a reader will get.
            decoded = decode_array(field, parts[0], pixels.shape)
            found = self._moments(decoded if gaps is None else np.ma.MaskedArray(decoded, gaps))
        return parts, codec.suffix, found

    @property
    def _window(self) -> tuple[float, float] | None:
        how = self.field.normalization
        return (how.low, how.high) if how and how.clip else None

    def _moments(self, pixels: NDArray[Any]) -> NDArray[np.float64]:
        return measure(pixels, self._window)

    def _normalized(self, pixels: NDArray[Any]) -> NDArray[Any]:
        how = self.field.normalization
        assert how is not None
        try:
            return normalize(pixels, how.low, how.high, how.clip, how.mean, how.std, self.field.numpy_dtype)
        except OverflowError as error:
            raise DataError(f"its {error}. Check the constants, or use --dtype float32.") from None


def _storage(field: Field) -> tuple[Any, ...]:
    """All in a field that decides its stored bytes and statistics."""
    how = field.normalization or Normalization(deferred=True)
    effect = how if not how.deferred else (how.low, how.high) if how.clip else None
    return field.role, field.dtype, field.axes, field.encoding, field.color, field.tile, effect


def show_size(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))
