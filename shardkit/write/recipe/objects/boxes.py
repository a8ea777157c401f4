"""Brings a source's boxes from the form that `--boxes` names to corners in pixels, and checks them."""

from ast import literal_eval
from collections.abc import Iterator, Sequence
from contextlib import suppress
from shlex import quote
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, ShardkitError
from shardkit.formats.roles import BOXES
from shardkit.options import PixelOptions
from shardkit.options.parsers import BOX_FORMS, FieldForm
from shardkit.write.recipe.values import array_of, forms_in, plain

Size = tuple[int, ...]
"""An image's height and width."""
Floats = NDArray[np.float64]
_OVERHANG_PIXELS, _OVERHANG_SHARE = 2, 0.1  # A box may reach outside its image by the larger of these.
_LARGEST_RELATIVE = 3  # Points may lie outside the image, but not by twice its size.


class InPixels(np.ndarray[Any, Any]):
    """Coordinates that have left their source's form already, because a transform was to see them."""


def parsed(value: Any) -> Any:
    """A plain value. Text that spells a list, as a CSV cell does, is that list."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return plain(literal_eval(value))
    return plain(value)


def numbers_of(value: Any) -> Floats:
    return array_of(parsed(value)).astype(np.float64)


def rows_of(value: Any) -> Floats:
    """Boxes as (K, 4), from that or from flat numbers."""
    boxes = numbers_of(value)
    if boxes.size and not (boxes.shape[1:] == (4,) or (boxes.ndim == 1 and len(boxes) % 4 == 0)):
        raise BadSampleError(
            f"boxes are {BOXES.holds}, of shape (K, 4) or flat, but these are {boxes.shape}. "
            "Keep other columns in a field of their own, and name it in --per-box."
        )
    return boxes.reshape(-1, 4)


def _form_of(name: str, value: Any, options: PixelOptions) -> FieldForm | None:
    """The form of a value, if an option has declared it."""
    return None if isinstance(value, InPixels) else forms_in(options).get(name)


def in_pixels(name: str, value: Any, options: PixelOptions, size: Size | None, width: int = 2) -> Floats:
    """Points of `width` numbers each, with their x and y scaled if they are relative."""
    points, form = numbers_of(value), _form_of(name, value, options)
    if form is None or not form.is_relative or not points.size or points.shape[-1] % width:
        return points
    rows = points.reshape(-1, width)
    if (largest := np.nan_to_num(rows[:, :2]).max()) > _LARGEST_RELATIVE:
        raise BadSampleError(f"it holds {largest:g}, which is no share of an image's side. Leave out :relative.")
    return (rows * [*_known(size)[::-1], 1][:width]).reshape(points.shape)


def _known(size: Size | None) -> Size:
    if size is None:
        raise BadSampleError("relative coordinates need the image's size, but the sample has no image, or several.")
    return size


def corners_of(boxes: Floats, form: FieldForm | None, size: Size | None) -> Floats:
    if form is None or not len(boxes):
        return boxes
    first, second = boxes[:, :2], boxes[:, 2:]
    if form.order != "xyxy":
        first = first - second / 2 if form.order == "cxcywh" else first
        second = first + second
    return np.hstack([first, second]) * (np.tile(_known(size)[::-1], 2) if form.is_relative else 1)


def checked_boxes(name: str, value: Any, options: PixelOptions, size: Size | None) -> Floats:
    """A value as x1, y1, x2, y2 in pixels. Raises for a box that cannot be meant, and suggests the forms that fit."""
    boxes, form = rows_of(value), _form_of(name, value, options)
    if (fault := _fault(boxes, form, size)) is None:
        return corners_of(boxes, form, size)
    advice = "Correct it."
    if form is not None and (fitting := _fitting_forms(name, boxes, size)):
        advice = f"If the boxes have another form, give {fitting}."
    elif size is not None and _fault(boxes, form, size[::-1]) is None:
        advice = "Boxes refer to the upright image, and these may have been drawn without its EXIF rotation."
    raise BadSampleError(f"{fault}. {advice}")


def _fault(boxes: Floats, form: FieldForm | None, size: Size | None) -> str | None:
    """What is wrong with some boxes if they are read in this form."""
    if (wrong := ~np.isfinite(boxes).all(axis=1)).any():
        return f"{_first(boxes, wrong)} is not finite"
    corners = corners_of(boxes, form, size)
    if (wrong := _is_inverted(corners)).any():
        return f"{_first(boxes, wrong)} is inverted: read as {form.order if form else 'xyxy'}, it ends before it begins"
    if size is None:
        return None
    height, width = size
    limits = np.array([width, height] * 2)
    overhang = np.maximum(-corners, corners - limits)
    if (wrong := (overhang > np.maximum(_OVERHANG_PIXELS, _OVERHANG_SHARE * limits)).any(axis=1)).any():
        return f"{_first(boxes, wrong)} lies far outside its image, which is {width} wide and {height} high"
    if form is not None and not form.is_relative and (boxes % 1).any() and boxes.max() <= 1 + _OVERHANG_SHARE:
        return f"{_first(boxes, boxes.any(axis=1))} lies within the first pixel of its image, as do any others"
    return None


def _is_inverted(corners: Floats) -> NDArray[np.bool_]:
    return np.logical_or(corners[:, 2] < corners[:, 0], corners[:, 3] < corners[:, 1])


def _first(boxes: Floats, wrong: NDArray[np.bool_] | np.bool_) -> str:
    at = int(wrong.argmax())
    return f"box {at}, [{', '.join(f'{number:g}' for number in boxes[at])}],"


def _fitting_forms(name: str, boxes: Floats, size: Size | None) -> str:
    """The options under which these boxes would be right."""
    is_relative = size is not None and bool(boxes.max() <= 1 + _OVERHANG_SHARE)
    forms = [FieldForm(name, order, is_relative) for order in BOX_FORMS]
    return " or ".join(f"--boxes {quote(str(form))}" for form in forms if _fault(boxes, form, size) is None)


def form_notice(name: str, values: Sequence[Any], options: PixelOptions) -> Iterator[str]:
    """Speak up if several of the first samples have inverted boxes: skipping them would leave the others misread."""
    form, count = forms_in(options).get(name), 0
    for value in values if form and form.order == "xyxy" else ():
        with suppress(ShardkitError):
            count += value is not None and bool(_is_inverted(rows_of(value)).any())
    if form and count > max(1, len(values) // 5):
        others = " or ".join(f"--boxes {quote(str(form._replace(order=order)))}" for order in BOX_FORMS[1:])
        yield (
            f"{name!r} has inverted boxes in {count} of the first {len(values)} samples. If it holds widths and "
            f"heights, all its boxes are misread: give {others}."
        )
