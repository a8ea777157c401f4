"""The fields of a dataset, from what its first samples show."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardkit.errors import DataError, UsageError
from shardkit.formats.schema import Field, Role
from shardkit.write.carrying import carried_field, refuse_second_normalization
from shardkit.write.pixel_fields import Intake, id_dtype, infer_image, infer_mask, pixel_dtype
from shardkit.write.pixel_options import PixelOptions
from shardkit.write.plain_fields import infer_plain, infer_points
from shardkit.write.roles import assign_roles, check_mask_options, image_axes, mask_axes
from shardkit.write.sightings import Sighting


def times_name(video: str) -> str:
    return f"{video}_times"


def infer_fields(
    options: PixelOptions,
    sightings: Mapping[str, Sequence[Sighting]],
    declared: Mapping[str, Field],
    earlier: Mapping[str, Field],
    earlier_intakes: Mapping[str, Intake],
) -> tuple[tuple[Field, ...], dict[str, Intake]]:
    """The fields in the source's order, and the intake of each image and mask.

    `earlier` are the fields of a dataset that this one must be like.
    """
    names = [name for name in {**sightings, **declared} if sightings.get(name) or name in declared]
    _check_names(names)
    refuse_second_normalization(declared, options)
    usable = {name: _usable(sightings.get(name, ()), declared.get(name)) for name in names}
    seen = {name: found[0] for name, found in usable.items() if found}
    known: dict[str, Role] = {name: field.role for name, field in {**earlier, **declared}.items() if field.role}
    # A test split may well lack the masks or points that the options name.
    roles = assign_roles(_without(options, earlier.keys() - seen.keys()), seen, known)
    if not earlier:
        check_mask_options(options, roles)
    intakes = _intakes(options, roles, usable, earlier_intakes)
    fields = []
    stored = {name for name, field in declared.items() if field.is_video}  # These bring their times, or have none.
    for name in names:
        role, before = roles.get(name), earlier.get(name)
        if role == "image":
            image = infer_image(name, seen[name], intakes[name], options)
            fields.append(carried_field(image, declared.get(name), before, options))
        elif role == "mask":
            fields.append(infer_mask(name, usable[name], intakes[name], options))
        elif before is not None and before.role == role and (role is None or not options.geometry.axes):
            fields.append(before)
        elif role == "points":
            fields.append(infer_points(name, usable[name], moved=options.geometry.axes > 0))
        else:
            fields.append(infer_plain(name, usable[name], declared.get(name)))
        if name in seen and seen[name].form == "video" and times_name(name) not in names and name not in stored:
            fields.append(Field(times_name(name), "array", "float64", (None,)))
    return tuple(fields), intakes


def _check_names(names: Sequence[str]) -> None:
    if not names:
        raise DataError("The first samples have no fields with a value. Check the source, --fields and transform=.")
    for name in names:
        if re.fullmatch("__.*__", name, re.S):
            raise UsageError(
                f"The field name {name!r} is reserved, as are all with two underscores at each end. "
                "Rename it with --fields NEW=OLD."
            )


def _usable(sightings: Sequence[Sighting], declared: Field | None) -> list[Sighting]:
    """The sightings that could be read. Bad samples among the first are reported when their turn comes."""
    usable = [sighting for sighting in sightings if sighting.failure is None]
    if not usable and sightings and sightings[0].failure:
        raise sightings[0].failure
    if declared is not None and declared.axes is not None:
        return [_with_axes(sighting, declared.axes) for sighting in usable]
    return usable


def _with_axes(sighting: Sighting, axes: str) -> Sighting:
    return replace(sighting, axes=axes) if sighting.form == "array" and len(sighting.shape) == len(axes) else sighting


def _without(options: PixelOptions, absent: set[str]) -> PixelOptions:
    image, mask, points = (
        tuple(name for name in names if name not in absent) for names in (options.image, options.mask, options.points)
    )
    return replace(options, image=image, mask=mask, points=points)


def _intakes(
    options: PixelOptions,
    roles: Mapping[str, Role],
    usable: Mapping[str, Sequence[Sighting]],
    earlier: Mapping[str, Intake],
) -> dict[str, Intake]:
    images, masks = ([name for name in usable if roles.get(name) == role] for role in ("image", "mask"))
    intakes = {}
    for name in images:
        first, before = usable[name][0], earlier.get(name)
        if before and first.axes is None and options.axes is None and len(before.axes) == len(first.shape):
            axes = before.axes
        else:
            axes = image_axes(name, first, usable[masks[0]][0] if masks else None, options)
        color = options.color or (before or first).color
        intakes[name] = Intake(axes, before.dtype if before else pixel_dtype(first.dtype).name, color)
    for name in masks:
        axes = mask_axes(name, usable[name][0], intakes[images[0]].axes if images else None, options)
        intakes[name] = Intake(axes, earlier[name].dtype if name in earlier else id_dtype(usable[name]).name)
    return intakes
