"""The `Recipe`: what is done to every sample, in whichever process stores it."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from dataclasses import field as attribute
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, ShardkitError, StorageError
from shardkit.formats.codecs import codec_of
from shardkit.formats.container import Payload, Record
from shardkit.formats.roles import NO_ROLE, ROLES
from shardkit.formats.schema import Field, role_of
from shardkit.options import PixelOptions
from shardkit.pixels.geometry import ResolvedGeometry
from shardkit.pixels.normalize import combine
from shardkit.sources.samples import SourceSample, Video, Volume
from shardkit.sources.shards.values import StoredValue
from shardkit.write.recipe.assign import SourcePixels, geometry_of
from shardkit.write.recipe.objects.boxes import Size, in_pixels
from shardkit.write.recipe.objects.fields import SampleObjects
from shardkit.write.recipe.pixels import PixelSteps, StoredPixels, show_size
from shardkit.write.recipe.plain import store_coordinates, store_plain
from shardkit.write.recipe.scans import is_grid_affine, moved_affine
from shardkit.write.recipe.storage import check_storage
from shardkit.write.recipe.values import Pixels, forms_in, located, named_in, plain


class _Copied(StoredPixels):
    """Pixels as source shards hold them, where they were checked against their partners."""


@dataclass(frozen=True)
class Recipe:
    """All that decides how the samples of one split become stored values."""

    options: PixelOptions
    fields: tuple[Field, ...]
    """An axis is None unless every sample is sure to have the same length."""
    source_pixels: Mapping[str, SourcePixels]
    """What each image and mask field is like in the source."""
    needs_statistics: bool = False
    """Whether `with_statistics` has yet to give `--normalize auto` its constants."""
    is_stored: bool = attribute(default=False, compare=False)
    """Whether it is a dataset's, and so overrides what source shards say. An earlier split's does not."""
    notices: tuple[str, ...] = attribute(default=(), compare=False)
    """What in the first samples may surprise the user."""
    untyped: tuple[str, ...] = attribute(default=(), compare=False)
    """The per-box fields whose type the first samples do not show, since they have no objects."""

    def to_json(self) -> dict[str, Any]:
        return {
            "options": self.options.to_json(),
            "fields": json.loads(json.dumps([field.to_json() for field in self.fields])),  # Tuples become lists.
            "intakes": {name: asdict(source) for name, source in self.source_pixels.items()},
            "needs_statistics": self.needs_statistics,
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Recipe":
        options = PixelOptions.parse(**entry["options"])
        check_storage(options)
        return cls(
            options,
            tuple(map(Field.from_json, entry["fields"])),
            {name: SourcePixels(**source) for name, source in entry["intakes"].items()},
            entry["needs_statistics"],
            is_stored=True,
        )

    def measure(self, sample: SourceSample, origin: str) -> dict[str, NDArray[np.float64]]:
        """The moments of each image in the sample."""
        found = {}
        for name, steps in self.steps.items():
            if steps.field.is_image and (value := sample.get(name)) is not None:
                try:
                    found[name] = steps.measure(plain(self._in_source_type(name, value)))
                except DataError as error:
                    raise located(error, origin, name, value) from error
        return found

    def with_statistics(self, measured: Sequence[Mapping[str, NDArray[np.float64]]]) -> "Recipe":
        """The recipe with the constants of `--normalize auto`, from what `measure` gave for some samples."""
        fields = tuple(
            _with_constants(field, [found[field.name] for found in measured if field.name in found])
            for field in self.fields
        )
        return replace(self, fields=fields, needs_statistics=False)

    def prepare(self, sample: SourceSample, row: int, name: str, origin: str, spool: Callable[[], IO[bytes]]) -> Record:
        """Turn a sample into its stored bytes. `spool` opens a temporary file, which the record then owns."""
        if self.needs_statistics:
            raise RuntimeError("--normalize auto has no constants until with_statistics() is called")
        for key in sample.keys() - self._ordered.keys():
            if sample[key] is not None and not is_grid_affine(str(key)):  # A dataset may be older than these.
                raise DataError(
                    f"{origin}: it has a field {key!r}, which the first samples lack. Give it a value in the first "
                    f"sample too, or choose the fields with --fields {shlex.quote(','.join(self._ordered))}."
                )
        record, pictures = Record(row, name), dict[str, StoredPixels]()
        for field in self._ordered.values():
            value = None if field.name in self._objects else sample.get(field.name)
            try:
                if is_grid_affine(field.name) and isinstance(value, np.ndarray) and value.shape == (4, 4):
                    value = self._stored_grid(field.name, value, sample, pictures)
                if value is not None and field.name in self._relative:
                    value = in_pixels(field.name, value, self.options, self._image_size(pictures))
                if isinstance(value, StoredValue):
                    self._store_again(field, self._in_source_type(field.name, value), record, pictures, spool)
                elif value is not None and (simple := plain(value)) is not None:
                    self._store(field, simple, record, pictures, spool)
            except BaseException as error:
                record.close()
                if isinstance(error, ShardkitError) and not isinstance(error, StorageError):
                    raise located(error, origin, field.name, value) from error
                raise
        try:
            self._store_objects(sample, origin, record, pictures)
        except BaseException:
            record.close()
            raise
        return record

    def _store_objects(
        self, sample: SourceSample, origin: str, record: Record, pictures: Mapping[str, StoredPixels]
    ) -> None:
        if not (given := [field for name, field in self._objects.items() if sample.get(name) is not None]):
            return
        try:
            layout = self._shared_layout(given[0], pictures)
        except BadSampleError as error:
            raise located(error, origin, given[0].name, None) from error
        objects = SampleObjects(self.options, self._image_size(pictures), layout)
        objects.store(self._objects, sample, origin, record)

    def _image_size(self, pictures: Mapping[str, StoredPixels]) -> Size | None:
        """The height and width that the sample's images have in the source, if they have one."""
        sizes = {picture.layout.source[-2:] for picture in pictures.values()}
        return sizes.pop() if len(sizes) == 1 else None

    @cached_property
    def _objects(self) -> dict[str, Field]:
        """The boxes and then their rows, which are stored together."""
        return {name: field for name, field in self._ordered.items() if role_of(field).is_of_objects}

    @cached_property
    def _relative(self) -> set[str]:
        return {name for name, form in forms_in(self.options).items() if form.is_relative}

    def copies(self, field: Field, stored: Field) -> bool:
        """Whether the options leave a field just as source shards store it."""
        if field.name in self.steps:
            return self.steps[field.name].copies(stored)
        if field.role and (geometry_of(self.options).axes or field.name in dict(named_in(self.options))):
            return False
        if codec_of(field).decompress and self.options.level:
            return False
        return replace(stored, name=field.name, shape=field.shape, optional=field.optional) == field

    @cached_property
    def _ordered(self) -> dict[str, Field]:
        """The fields in the order of their roles, since masks and coordinates follow the geometry of an image."""
        roles = (*ROLES.values(), NO_ROLE)
        return {field.name: field for role in roles for field in self.fields if role_of(field) is role}

    @cached_property
    def steps(self) -> dict[str, PixelSteps]:
        """What stores each image and mask field."""
        return {
            name: PixelSteps(self._ordered[name], pixels, self.options) for name, pixels in self.source_pixels.items()
        }

    def _store(
        self,
        field: Field,
        value: Any,
        record: Record,
        pictures: dict[str, StoredPixels],
        spool: Callable[[], IO[bytes]],
    ) -> None:
        if field.role is None:
            store_plain(field, value, record, self.options.level)
        elif field.is_coordinates:
            store_coordinates(field, value, self._shared_layout(field, pictures), record)
        elif field.name not in self.steps:
            raise DataError("the first samples lack it, so how to store it is unknown. Leave it out with --fields.")
        else:
            stored = self.steps[field.name].store(value, spool)
            record.payloads[field.name], record.measures[field.name] = stored.payload, stored.measures
            if isinstance(value, Volume) and value.original_size:
                stored.measures.original_size = value.original_size
            if field.is_mask and pictures:
                self._check_alignment(field, stored, pictures)
            pictures[field.name] = stored
            times = self._ordered.get(times_name(field.name)) if isinstance(value, Video) else None
            if times is not None and times.kind == "array":  # If the source has such a field, it replaces these.
                store_plain(times, np.array(stored.times, times.dtype), record)

    def _store_again(
        self,
        field: Field,
        value: StoredValue,
        record: Record,
        pictures: dict[str, StoredPixels],
        spool: Callable[[], IO[bytes]],
    ) -> None:
        """Store a value that comes from other shards, by copying its bytes where possible."""
        if field.name in self.steps and (payload := self.steps[field.name].copy(value, spool)) is not None:
            record.payloads[field.name], record.measures[field.name] = payload, value.measures
            size = value.shape[field.is_video : field.spatial_axes]
            stored = _Copied(payload, value.measures, geometry_of(self.options).layout(size), [])
            if field.is_mask and not all(isinstance(other, _Copied) for other in pictures.values()):
                self._check_alignment(field, stored, pictures)
            pictures[field.name] = stored
            return
        if not field.role and self.copies(field, value.field):
            record.payloads[field.name] = Payload(value.parts(), value.shape, codec_of(field).suffix)
            return
        self._store(field, value.unpacked(), record, pictures, spool)
        if field.name in record.measures and value.measures.original_size:
            record.measures[field.name].original_size = value.measures.original_size

    def _in_source_type(self, name: str, value: Any) -> Any:
        """Have normalised pixels turn back to whole numbers, where the dataset to be matched was made from such."""
        is_whole = name in self.source_pixels and np.dtype(self.source_pixels[name].dtype).kind in "iu"
        if is_whole and isinstance(value, StoredValue):
            return replace(value, whole_type=self.source_pixels[name].dtype)
        return value

    def _stored_grid(
        self, name: str, affine: NDArray[Any], sample: SourceSample, pictures: Mapping[str, StoredPixels]
    ) -> Any:
        """A `grid_affine` after the geometry of its scan. None if a transform gave the scan another size."""
        scans = [key for key, picture in pictures.items() if len(picture.layout.source) == 3]
        owners = [key for key in scans if name == f"{key}_grid_affine"]
        if not (owners := owners or [key for key in scans if f"{key}_grid_affine" not in sample]):
            return affine
        value, layout = sample[owners[0]], pictures[owners[0]].layout
        if isinstance(value, Pixels) and value.shape_before()[:3] != layout.source:
            return None
        return moved_affine(affine, layout).astype(affine.dtype)

    def _shared_layout(self, field: Field, pictures: Mapping[str, StoredPixels]) -> ResolvedGeometry | None:
        """The geometry that the sample's images had, for a field of coordinates to follow."""
        if not geometry_of(self.options).axes:
            return None
        layouts = {stored.layout for stored in pictures.values()}
        if len(layouts) != 1:
            why = "its images differ in size" if layouts else "the sample has no image"
            raise BadSampleError(f"the {field.role} cannot follow the resize, crop or pad, because {why}.")
        return layouts.pop()

    def _check_alignment(self, mask: Field, stored: StoredPixels, pictures: Mapping[str, StoredPixels]) -> None:
        def size(field: Field, picture: StoredPixels) -> tuple[int, ...]:
            frames = picture.payload.shape[:1] if field.is_video and mask.is_video else ()
            return (*frames, *picture.layout.source)

        own = size(mask, stored)
        sizes = {name: size(self._ordered[name], picture) for name, picture in pictures.items()}
        if own not in sizes.values():
            name, other = next(iter(sizes.items()))
            turned = " One may have been saved without its EXIF rotation." if own == other[::-1] else ""
            raise BadSampleError(
                f"the mask is {show_size(own)}, but {name!r} is {show_size(other)}.{turned} Correct or remove the pair."
            )


def times_name(video: str) -> str:
    """The field that holds the time of each of a video's frames."""
    return f"{video}_times"


def _with_constants(field: Field, found: Sequence[NDArray[np.float64]]) -> Field:
    """The field with the mean and deviation that these moments give."""
    if (how := field.normalization) is None:
        return field
    mean, std = combine(found) if found else (np.array([np.nan]),) * 2
    if not (np.isfinite(mean).all() and np.isfinite(std).all()):
        raise DataError(
            f"--normalize auto found no values to measure in a channel of {field.name!r}: the samples lack it, or "
            "hold only NaN. Give the constants as --normalize MEANS:STDS."
        )
    span = how.high - how.low
    # A constant channel is only centred. Its deviation may come out as rounding noise rather than 0.
    std = np.where(std > 1e-12 * np.abs(mean), std / span, 1.0)
    constants = replace(how, mean=tuple(((mean - how.low) / span).tolist()), std=tuple(std.tolist()))
    return replace(field, normalization=constants)
