"""What the first samples show of each field, kept without their pixels."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardkit.errors import BadSampleError, DataError, ShardkitError
from shardkit.formats.codecs import encode_text
from shardkit.sources.protocol import ImageFile, Sample, Video, Volume
from shardkit.write.pixel_options import PixelOptions
from shardkit.write.values import Pixels, array_of, is_pillow_image, json_text, picture_of, plain

PICTORIAL = ("file", "pillow", "volume", "video", "pixels")


@dataclass(frozen=True)
class Sighting:
    """One value of one field."""

    origin: str
    form: str
    """One of PICTORIAL, or a Field's kind."""
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()
    axes: str | None = None
    """Where the value itself tells them."""
    color: str = "keep"
    """The default for --color."""
    size: int = 0
    """Of text and JSON, in bytes."""
    has_files: bool = False
    """Whether there are bytes for --encode original to keep."""
    shape_before: tuple[int, ...] = ()
    """Of the picture that a transform made this array from."""
    failure: BadSampleError | None = None
    """Why nothing but the form is known."""


def located(error: ShardkitError, origin: str, name: str, value: Any) -> ShardkitError:
    """`error`, opening with the sample, and with the file or field within it that is at fault."""
    path = value.path if isinstance(value, ImageFile | Volume | Video) else None
    message = str(error)
    if path is None:
        message = f"field {name!r}: {message}"
    elif not message.startswith(path) and path != origin:
        message = f"{path}: {message}"
    return type(error)(message if message.startswith(f"{origin}:") else f"{origin}: {message}")


def survey(probes: Iterable[tuple[str, Sample]], options: PixelOptions) -> dict[str, list[Sighting]]:
    """Each field's sightings, in order of first appearance. A field that is always None has none."""
    seen: dict[str, list[Sighting]] = {}
    for origin, sample in probes:
        for name, value in sample.items():
            if not isinstance(name, str) or not name:
                raise DataError(f"{origin}: a field cannot be named {name!r}. Field names are non-empty text.")
            sightings = seen.setdefault(name, [])
            # Opening a video is slow, and one tells as much as many.
            if value is None or any(known.form == "video" and not known.failure for known in sightings):
                continue
            try:
                sightings.append(_sight(origin, name, plain(value), options))
            except BadSampleError as error:
                failure = BadSampleError(str(located(error, origin, name, value)))
                sightings.append(Sighting(origin, "video" if isinstance(value, Video) else "file", failure=failure))
            except ShardkitError as error:
                raise located(error, origin, name, value) from error
    return seen


def _sight(origin: str, name: str, value: Any, options: PixelOptions) -> Sighting:
    has_role = name in (*options.image, *options.mask, *options.points)
    if isinstance(value, Video):
        return _sight_video(origin, value, options)
    if isinstance(value, ImageFile) or is_pillow_image(value) or (has_role and isinstance(value, bytes)):
        return _sight_picture(origin, value, options)
    if isinstance(value, Volume):
        return Sighting(origin, "volume", array_of(value).dtype, value.voxels.shape, "dhwc")
    if isinstance(value, Pixels):
        return Sighting(origin, "pixels", value.array.dtype, value.array.shape, shape_before=value.shape_before())
    if has_role and isinstance(value, list):
        with suppress(BadSampleError):
            value = array_of(value)
    return _sight_data(origin, value)


def _sight_data(origin: str, value: Any) -> Sighting:
    if isinstance(value, np.ndarray):
        return Sighting(origin, "array", value.dtype, value.shape)
    if isinstance(value, str):
        return Sighting(origin, "text", size=len(encode_text(value)))
    if isinstance(value, bytes):
        return Sighting(origin, "bytes")
    if isinstance(value, list | dict) or value is None:
        return Sighting(origin, "json", size=len(json_text(value)))
    if type(value) is int:
        return Sighting(origin, "number", np.dtype(np.int64 if value < 2**63 else np.uint64))
    return Sighting(origin, "number", np.asarray(value).dtype)


def _sight_picture(origin: str, value: Any, options: PixelOptions) -> Sighting:
    picture = picture_of(value, options.max_pixels)
    assert picture is not None
    form, shape = "pillow" if is_pillow_image(value) else "file", (*picture.size, picture.channels)
    axes = "dhwc"[-len(shape) :]
    return Sighting(origin, form, picture.dtype, shape, axes, picture.default_color, has_files=form == "file")


def _sight_video(origin: str, video: Video, options: PixelOptions) -> Sighting:
    for _, frame in video.frames():
        if isinstance(frame, ImageFile):
            still = _sight_picture(origin, frame, options)
        else:
            still = Sighting(origin, "array", frame.dtype, frame.shape, color="rgb")
        return replace(still, form="video", shape=(1, *still.shape[-3:]), axes="thwc")
    raise BadSampleError("the video has no frames. Replace or remove it.")
