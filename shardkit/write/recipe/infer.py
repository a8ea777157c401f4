"""Infers a `Recipe` from the options and the first samples."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from shardkit.errors import DataError, UsageError
from shardkit.formats.roles import NO_ROLE
from shardkit.formats.schema import Field, role_of
from shardkit.options import PixelOptions
from shardkit.sources.samples import SourceSample
from shardkit.write.recipe.assign import (
    SourcePixels,
    assign_roles,
    geometry_of,
    infer_source_pixels,
    refuse_mask_options,
)
from shardkit.write.recipe.kept import (
    carried_field,
    pixels_to_match,
    refuse_second_normalization,
    with_own_storage,
    without_carried,
)
from shardkit.write.recipe.objects.fields import (
    Probes,
    check_roles,
    infer_object_field,
    nested_notices,
    object_notices,
    untyped_fields,
)
from shardkit.write.recipe.plain import infer_coordinates, infer_plain
from shardkit.write.recipe.recipe import Recipe, times_name
from shardkit.write.recipe.scans import is_grid_affine, unaligned_notices
from shardkit.write.recipe.storage import compressed, compression_notices, infer_image, infer_mask
from shardkit.write.recipe.values import ValueInfo, forms_in, named_in, survey, without_named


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
        if name in seen and seen[name].form == "video" and times_name(name) not in names and name not in stored:
            fields.append(Field(times_name(name), "array", "float64", (None,)))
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
