"""The `Recipe`: what is done to every sample. It is inferred from the first samples, and then applied anywhere."""

import json
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from dataclasses import field as attribute
from functools import cache, cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, ShardkitError, StorageError, UsageError
from shardkit.formats.codecs import codec_of
from shardkit.formats.container import Payload, Record
from shardkit.formats.roles import NO_ROLE, ROLES
from shardkit.formats.schema import Field, role_of
from shardkit.kernels.pixels.warp import ROUNDING_VERSION
from shardkit.options import PixelOptions
from shardkit.pixels.geometry import ResolvedGeometry
from shardkit.pixels.normalize import combine
from shardkit.sources.samples import SourceSample, Video, Volume
from shardkit.sources.shards.values import StoredValue
from shardkit.write.recipe.assign import (
    SourcePixels,
    assign_roles,
    geometry_of,
    infer_source_pixels,
    refuse_mask_options,
)
from shardkit.write.recipe.kept import with_own_storage
from shardkit.write.recipe.objects.boxes import Size, in_pixels
from shardkit.write.recipe.objects.fields import (
    Probes,
    SampleObjects,
    check_roles,
    infer_object_field,
    nested_notices,
    object_notices,
    untyped_fields,
)
from shardkit.write.recipe.pixels import PixelSteps, StoredPixels, show_size
from shardkit.write.recipe.plain import infer_coordinates, infer_plain, store_coordinates, store_plain
from shardkit.write.recipe.scans import is_grid_affine, moved_affine, unaligned_notices
from shardkit.write.recipe.storage import (
    carried_field,
    check_storage,
    compressed,
    compression_notices,
    infer_image,
    infer_mask,
    pixels_to_match,
    refuse_second_normalization,
    without_carried,
)
from shardkit.write.recipe.values import Pixels, ValueInfo, forms_in, located, named_in, plain, survey, without_named

_CODEC_PACKAGES = ("numpy", "pillow", "pillow-simd", "simplejpeg", "tifffile", "pillow-heif", "av", "zstandard")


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
            times = self._ordered.get(_times_name(field.name)) if isinstance(value, Video) else None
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


def infer_recipe(
    options: PixelOptions,
    probes: Iterable[tuple[str, SourceSample]],
    declared: Mapping[str, Field],
    like: Recipe | None = None,
) -> Recipe:
    """Decide the fields from some (origin, sample) pairs and from those that the source `declared`.

    With `like`, fields of the same name take its roles, stored types and measured constants.
    """
    earlier = {field.name: field for field in like.fields} if like else {}
    probes = list(probes)
    # A split that comes from shards keeps its own types and constants, whatever those of the first split are.
    own = {name for name, field in declared.items() if field.is_grid and not (like and like.is_stored)}
    matched = {name: field for name, field in earlier.items() if name not in own}
    # Objects whose role the source states are in pixels already, whatever form `--like` or `--append` has brought.
    options = without_named(options, [name for name, field in declared.items() if role_of(field).is_of_objects])
    infos = survey(probes, options)
    earlier_pixels = {
        name: pixels_to_match(matched[name], pixels, infos.get(name, ()), options)
        for name, pixels in (like.source_pixels.items() if like else ())
        if name in matched
    }
    fields, source_pixels = _infer_fields(options, probes, infos, declared, matched, earlier_pixels, earlier.keys())
    waiting = options.normalize == "auto"
    if waiting and like is not None and not like.needs_statistics and like.options.normalize == "auto":
        images = [field.name for field in fields if field.is_image]
        if missing := [name for name in images if name not in earlier or earlier[name].normalization is None]:
            raise DataError(f"The image field {missing[0]!r} is not in the dataset whose statistics are to be shared.")
        fields = tuple(_with_constants_of(field, earlier) for field in fields)
        waiting = False
    untyped = tuple(name for name in untyped_fields(fields, probes) if name not in earlier)
    notices = (*unaligned_notices(probes), *object_notices(options, fields, probes, geometry_of(options).axes > 0))
    notices += tuple(compression_notices(fields, options))
    notices += tuple(nested_notices((field for field in fields if field.name not in declared), probes))
    return Recipe(options, fields, source_pixels, waiting, notices=notices, untyped=untyped)


def _times_name(video: str) -> str:
    return f"{video}_times"


def _infer_fields(
    options: PixelOptions,
    probes: Probes,
    infos: Mapping[str, Sequence[ValueInfo]],
    declared: Mapping[str, Field],
    earlier: Mapping[str, Field],
    earlier_pixels: Mapping[str, SourcePixels],
    earlier_names: Collection[str],
) -> tuple[tuple[Field, ...], dict[str, SourcePixels]]:
    """The fields in the source's order, and what each image and mask is like in the source.

    `earlier_names` are the fields of a dataset that this one must be like, and `earlier` those that it must match.
    """
    lacking = [field for name, field in declared.items() if infos and name not in infos]
    dropped = [field for field in lacking if field.is_grid and not field.optional]  # By a transform.
    declared = {name: field for name, field in declared.items() if field not in dropped}
    names = [name for name in {**infos, **declared} if infos.get(name) or name in declared]
    if earlier_names and "grid_affine" not in earlier_names:
        names = [name for name in names if not is_grid_affine(name) or name in earlier_names]
    _check_names(names)
    usable = {name: _usable(infos.get(name, ()), declared.get(name)) for name in names}
    seen = {name: found[0] for name, found in usable.items() if found}
    known = {name: role_of(field) for name, field in {**earlier, **declared}.items() if field.role}
    known |= {name: role for name, role in named_in(options) if role.is_of_objects and name in names}
    asked = without_carried(options, dropped, [field for field in declared.values() if field.is_grid])
    # A test split may well lack the masks or points that the options name.
    roles = assign_roles(without_named(asked, {*earlier_names} - seen.keys()), seen, known)
    if not earlier_names:
        refuse_mask_options(options, roles)
        check_roles(roles, options)
    source_pixels = infer_source_pixels(options, roles, usable, earlier_pixels)
    fields = []
    stored = {name for name, field in declared.items() if field.is_video}  # These bring their times, or have none.
    for name in names:
        role, before = roles.get(name, NO_ROLE), earlier.get(name)
        is_relative = name in forms_in(options) and forms_in(options)[name].is_relative
        moved = role.move is not None and (geometry_of(options).axes > 0 or is_relative)
        if role.has_channels:
            if name in declared:
                refuse_second_normalization(declared[name], before, source_pixels[name], options)
            image = infer_image(name, role, seen[name], source_pixels[name], options)
            fields.append(carried_field(image, declared.get(name), before, options))
        elif role.is_grid:
            fields.append(infer_mask(name, role, usable[name], source_pixels[name], options))
        elif before is not None and role_of(before) is role and not moved:
            fields.append(before)
        elif role.is_of_objects:
            fields.append(infer_object_field(name, role, probes, declared.get(name)))
        elif role.move is not None:
            fields.append(infer_coordinates(name, role, usable[name], moved))
        else:
            fields.append(infer_plain(name, usable[name], declared.get(name)))
        if role.is_grid and before is None:
            fields[-1] = with_own_storage(fields[-1], declared.get(name), usable[name], source_pixels[name], options)
        if name in seen and seen[name].form == "video" and _times_name(name) not in names and name not in stored:
            fields.append(Field(_times_name(name), "array", "float64", (None,)))
    return tuple(compressed(field, options) for field in fields), source_pixels


def _check_names(names: Sequence[str]) -> None:
    if not names:
        raise DataError("The first samples have no fields with a value. Check the source, --fields and transform=.")
    for name in names:
        if re.fullmatch("__.*__", name, re.S):
            raise UsageError(
                f"The field name {name!r} is reserved, as are all with two underscores at each end. "
                "Rename it with --fields NEW=OLD."
            )


def _usable(infos: Sequence[ValueInfo], declared: Field | None) -> list[ValueInfo]:
    """The values that could be read. Bad samples among the first are reported when their turn comes."""
    usable = [info for info in infos if info.failure is None]
    if not usable and infos and infos[0].failure:
        raise infos[0].failure
    if declared is not None and declared.axes is not None:
        return [_with_axes(info, declared.axes) for info in usable]
    return usable


def _with_axes(info: ValueInfo, axes: str) -> ValueInfo:
    is_described = info.form == "volume" or (info.form == "array" and len(info.shape) == len(axes))
    return replace(info, axes=axes, shape=info.shape[: len(axes)]) if is_described else info


@cache
def codec_versions() -> dict[str, str]:
    """The installed versions of the libraries on which stored bytes depend."""
    from importlib.metadata import PackageNotFoundError, version

    versions = {"warp": ROUNDING_VERSION}
    for package in _CODEC_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def _with_constants_of(field: Field, earlier: Mapping[str, Field]) -> Field:
    """The field with the mean and deviation of its namesake in an earlier dataset."""
    if field.normalization is None:
        return field
    theirs = earlier[field.name].normalization
    assert theirs is not None
    if len(theirs.mean) != field.shape[-1]:
        raise DataError(
            f"{field.name!r} has {field.shape[-1]} channels, but the statistics that it is to share are for "
            f"{len(theirs.mean)}. Give both the same --color."
        )
    return replace(field, normalization=replace(field.normalization, mean=theirs.mean, std=theirs.std))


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
