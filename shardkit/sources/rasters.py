"""What is done to a loaded sample's image files before they are decoded: aligning partners, completing cut files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeGuard

from numpy.typing import NDArray

from shardkit.errors import BadSampleError
from shardkit.formats.schema import Field
from shardkit.pixels.decode import open_picture
from shardkit.pixels.picture import suffix_of
from shardkit.sources.samples import ImageFile, SourceSample, Video
from shardkit.sources.shards.values import StoredValue


def with_geotiffs_aligned(sample: SourceSample, is_mask: Callable[[str], bool]) -> SourceSample:
    """The sample with its GeoTIFFs on the grid of the first that is an image."""
    tiffs = [name for name, value in sample.items() if _is_tiff(value)]
    if len(tiffs) < 2:
        return sample
    from shardkit.pixels.grids import grid_of, on_grid  # Loading tifffile is slow.

    grids = [(name, grid) for name in sorted(tiffs, key=is_mask) if (grid := grid_of(sample[name].data))]
    aligned = dict(sample)
    for name, grid in grids[1:]:
        file = sample[name]
        try:
            aligned[name] = replace(file, data=on_grid(file.data, grid, grids[0][1], is_mask(name)))
        except BadSampleError as error:
            raise BadSampleError(f"{file.path}: {error}") from error
    return aligned


def with_cut_images_completed(
    sample: SourceSample, is_mask: Callable[[str], bool], max_pixels: int
) -> tuple[SourceSample, int]:
    """The sample with whole files for its cut images, and their number. A cut mask would give made-up ids."""
    from shardkit.pixels.truncated import completed

    cut: list[ImageFile] = []

    def whole(value: Any) -> Any:
        """A replacement for the value, or None."""
        if isinstance(value, StoredValue):
            with suppress(BadSampleError):  # It is damaged rather than cut, and the caller has the error that says so.
                return None if value.field.is_mask else whole(value.unpacked())
        if isinstance(value, ImageFile) and (data := completed(value.data, max_pixels)):
            cut.append(value)
            return replace(value, data=data)
        if isinstance(value, Video):
            files = takewhile(lambda frame: isinstance(frame, ImageFile), (frame for _, frame in value.frames()))
            frames = {at: new for at, file in enumerate(files) if (new := whole(file))}
            return _WithFrames(value, frames) if frames else None
        return None

    replaced = {name: new for name, value in sample.items() if not is_mask(name) and (new := whole(value))}
    return sample | replaced, len(cut)


def with_no_data_masked(changed: NDArray[Any], before: Any) -> NDArray[Any]:
    """What a transform made of an image, masked where it still holds the no-data value of its GeoTIFF."""
    if not _is_tiff(before):
        return changed
    from shardkit.pixels.tiff import Tiff

    return Tiff(before.data).masked_by_value(changed)


def remarks_on(sample: SourceSample, fields: Iterable[Field], color: str | None) -> dict[str, str]:
    """What a user should know about how the sample's TIFF files are read, each with a file of which it is true."""
    remarks: dict[str, str] = {}
    for field in fields:
        if field.is_image and _is_tiff(file := sample.get(field.name)):
            found = open_picture(file.data, None).remarks(color, field.numpy_dtype.kind != "f")
            remarks |= dict.fromkeys(found, file.path)
    return remarks


def _is_tiff(value: Any) -> TypeGuard[ImageFile]:
    return isinstance(value, ImageFile) and suffix_of(value.data) == "tiff"


class _WithFrames(Video):
    """A video of image files, some of them replaced."""

    def __init__(self, video: Video, replacements: dict[int, ImageFile]) -> None:
        self.path, self._video, self._replacements = video.path, video, replacements

    def frames(self) -> Iterator[Any]:
        return ((time, self._replacements.get(at, frame)) for at, (time, frame) in enumerate(self._video.frames()))

    def expected_frames(self) -> int:
        return self._video.expected_frames()
