"""Drawing one sample for a contact sheet: its pictures, with masks and coordinates on them, and its caption."""

import colorsys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import cycle
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from shardkit.formats.index.index import column_name
from shardkit.formats.roles import BOXES, PER_BOX, POINTS, Role, likely_classes
from shardkit.formats.schema import Field, role_of
from shardkit.read.fetch import Fetcher
from shardkit.read.locator import Selection, Window
from shardkit.read.objects import leading_boxes, roles_of
from shardkit.read.permutation import Draw
from shardkit.read.read_plan import ReadPlan
from shardkit.read.stored import StoredDataset
from shardkit.storage.ranges import ReadHints

Color = tuple[int, int, int]
NOT_A_NUMBER: Color = (255, 0, 255)
_CLASS_COLORS: tuple[Color, ...] = (
    (255, 64, 64), (40, 200, 80), (50, 120, 255), (255, 210, 0), (0, 220, 220), (255, 130, 0), (160, 90, 255),
    (170, 230, 0),
)  # fmt: skip
_OUTLIER_PERCENT = 0.5
_MOST_MEASURED = 1 << 18
_NEARLY_BLACK = 16  # Grey 8-bit images that stay below this are on a scale of their own, such as 0 and 1.
PANEL = 224
"""The longer side of a picture on the sheet."""
POINT_COLORS: tuple[Color, ...] = ((0, 255, 0), (255, 255, 0), (0, 255, 255))
_STRIP = 6
_MASK_OPACITY = 0.4
_POINT_RADIUS = 3
_MOST_LABEL_VALUES = 8
_NAME_HEIGHT, _LONGEST_NAME, _MOST_COLORS = 13, 24, 1 << 16
# Pillow's own font has few letters beyond ASCII, so one of the system's is tried first.
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "LiberationSans-Regular.ttf")


@cache
def font() -> Any:
    for name in _FONTS:
        with suppress(OSError, ImportError):
            return ImageFont.truetype(name, 12)
    return ImageFont.load_default(13)


def displayed(field: Field, pictures: NDArray[Any]) -> tuple[NDArray[np.uint8], str]:
    """One sample's (N, H, W, C) pictures as RGB, all on one scale, and a note on what was done to show them."""
    channels = pictures.shape[-1]
    shown = 3 if channels >= 3 else 1
    notes = [] if shown == channels else [f"band{'s 0-2' if shown == 3 else ' 0'} of {channels}"]
    values = _source_values(field, pictures[..., :shown])
    finite = np.isfinite(values)
    limits = _natural_limits(field, values)
    if limits is None:
        low, high = _stretched_limits(values, by_band=channels > 3)
        if finite.any():
            notes.append(f"range {_number(np.min(low))} to {_number(np.max(high))}")
    else:
        low, high = map(np.asarray, limits)
    with np.errstate(all="ignore"):
        levels = np.where(high > low, (values - low) / (high - low), np.where(low == 0, 0, 0.5))
    rgb = np.rint(np.nan_to_num(levels).clip(0, 1) * 255).astype(np.uint8).repeat(3 // shown, axis=-1)
    if not finite.all():
        rgb[~finite.all(axis=-1)] = NOT_A_NUMBER
        notes.append("magenta: NaN")
    return rgb, ", ".join(notes)


def color_of(class_id: int) -> Color:
    """The colour of a mask id, which is the same on every sheet."""
    if 1 <= class_id <= len(_CLASS_COLORS):
        return _CLASS_COLORS[class_id - 1]
    red, green, blue = colorsys.hsv_to_rgb(class_id * 0.618034 % 1, 0.6 + 0.2 * (class_id % 3), 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def _source_values(field: Field, stored: NDArray[Any]) -> NDArray[Any]:
    """Stored pixels as floats, with any normalisation undone."""
    values = stored.astype(np.result_type(stored.dtype, np.float32))
    if (how := field.normalization) is None or how.deferred:
        return values
    mean, std = (np.array(constants[: stored.shape[-1]], values.dtype) for constants in (how.mean, how.std))
    return (values * std + mean) * (how.high - how.low) + how.low


def _natural_limits(field: Field, values: NDArray[Any]) -> tuple[float, float] | None:
    """The values to show as black and as white, where a window or an 8-bit source fixes them."""
    how = field.normalization
    if how is not None and how.clip:
        return how.low, how.high
    is_8_bit = field.dtype == "uint8" or (how is not None and how.high == 255)
    if is_8_bit and not (values.shape[-1] == 1 and 0.5 < values.max() < _NEARLY_BLACK + 0.5):
        return 0, 255
    return None


def _stretched_limits(values: NDArray[Any], by_band: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """Limits that leave out the few extreme values. A colour image gets one pair, so that its hues stay."""
    limits = []
    for band in np.moveaxis(values, -1, 0) if by_band else [values]:
        known = band[np.isfinite(band)]
        if not known.size:
            limits.append((0.0, 1.0))
            continue
        some = known if known.size <= _MOST_MEASURED else np.random.default_rng(0).choice(known, _MOST_MEASURED)
        low, high = np.percentile(some.astype(np.float64), (_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT))
        limits.append((low, high) if high > low else (known.min(), known.max()))
    lows, highs = np.array(limits, values.dtype).T
    return lows, highs


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


class BoxClass(NamedTuple):
    id: int
    """Chooses its colour."""
    name: str


@dataclass
class Panel:
    """One picture on the sheet."""

    image: Image.Image
    tag: str
    """A word in its corner that tells it from the sample's other panels."""


@dataclass
class Cell:
    """All that is shown of one sample."""

    position: int
    name: str
    label: str | None
    panels: list[Panel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    mask_ids: set[int] = field(default_factory=set)


def picture_fields(dataset: StoredDataset) -> list[Field]:
    return [field for field in dataset.fields.values() if field.is_grid]


def make_cell(dataset: StoredDataset, position: int) -> Cell:
    (sample,) = dataset.locator.locate(np.array([position]), Draw())
    cell = Cell(position, dataset.locator.name_of(sample.records[0]), _label(sample))
    present = [field for field in picture_fields(dataset) if dataset.index.present(field, sample.records)[0]]
    images, masks = [field for field in present if field.is_image], [field for field in present if field.is_mask]
    coordinates = [field for field in dataset.fields.values() if role_of(field).is_spatial and not field.is_grid]
    for picture in images:
        over = [mask for mask in masks if _size(sample, mask) == _size(sample, picture)]
        masks = [mask for mask in masks if mask not in over]
        _add_panels(cell, sample, picture, over, coordinates, named=len(images) > 1)
        coordinates = []  # They belong to the first image.
    for mask in masks:
        _add_panels(cell, sample, None, [mask], coordinates, named=True)
    if not cell.panels:
        cell.notes.append("this sample has no image")
    return cell


def _add_panels(
    cell: Cell, sample: Selection, image: Field | None, masks: list[Field], coordinates: list[Field], named: bool
) -> None:
    """Add the panels of one image, or of a mask that fits no image. `named` tags them with the field's name."""
    lead = image or masks[0]
    size = _size(sample, lead)
    layers = _layers(sample, size[0], None if lead.is_video else masks) if len(size) == 3 else None
    if image is None:
        pictures, note = np.zeros((len(layers or [0]), *size[-2:], 3), np.uint8), ""
    else:
        pictures, note = displayed(image, _stack(sample, image, layers))
    cell.notes += filter(None, ["" if lead.is_fixed else "x".join(map(str, size)), note])
    ids = [_stack(sample, mask, layers) for mask in masks]
    cell.mask_ids.update(value for stack in ids for value in np.unique(stack).tolist() if value)
    title = lead.name if named else ""
    marks = [(field, values) for field in coordinates if (values := _read(sample, field)) is not None]
    classes = _box_classes(sample) if marks else []
    for number, pixels in enumerate(pictures):
        plain = _fitted(pixels)
        overlays = [(mask.name, stack[number]) for mask, stack in zip(masks, ids, strict=True)]
        if layers is not None:
            tag = f"{title} {'frame' if lead.is_video else 'slice'} {layers[number]}".strip()
            panels = [Panel(_with_masks(plain, [layer for _, layer in overlays]), tag)]
        else:
            panels = [Panel(plain, title)] if image else []
            panels += [Panel(_with_masks(plain, [layer]), name) for name, layer in overlays]
        layer = None if layers is None else layers[number]
        panels[0].image = _marked(panels[0].image, sample, marks, classes, size, layer)
        cell.panels += panels


def _marked(
    image: Image.Image,
    sample: Selection,
    marks: list[tuple[Field, NDArray[Any]]],
    classes: list[BoxClass],
    size: tuple[int, ...],
    layer: int | None,
) -> Image.Image:
    """A panel with instance masks, and over those coordinates, that refer to a picture of `size`."""
    for planes in (values for entry, values in marks if role_of(entry).has_planes):
        ids = [own.id for own in classes] or range(len(planes))
        image = _with_masks(image, (plane * np.int32(own + 1) for plane, own in zip(planes, ids, strict=False)))
    scale = np.array([image.width / size[-1], image.height / size[-2]])
    leading = leading_boxes(roles_of(sample.stored.fields))
    for (entry, values), color in zip([mark for mark in marks if mark[0].is_coordinates], cycle(POINT_COLORS)):
        role = role_of(entry)
        assert role.move is not None
        is_per_layer = layer is not None and values.ndim == 3 and len(values) == size[0] and not role.is_per_box
        scaled = role.move((values[layer] if is_per_layer else values).astype(float), lambda xy: xy * scale)
        if entry.name == leading and classes:
            _draw_named_boxes(image, scaled, classes)
        else:
            DRAWERS.get(role.name, _draw_dots)(image, role, scaled, color)
    return image


def _box_classes(sample: Selection) -> list[BoxClass]:
    """The class of each box, from the per-box field that has or seems to have them. Empty if there is none."""
    stored, named = sample.stored, sample.stored.manifest.class_field
    fields = {name: field for name, field in stored.fields.items() if role_of(field) is PER_BOX and not field.shape[1:]}
    chosen = fields.get(named if named in fields else likely_classes(fields) or "name")
    if chosen is None or (labels := _read(sample, chosen)) is None:
        return []
    names = dict(enumerate(stored.classes or ())) if chosen.name == named else {}
    return [
        BoxClass(label % _MOST_COLORS, names.get(label, str(label)))
        if isinstance(label, int)
        else BoxClass(crc32(ascii(label).encode()) % _MOST_COLORS, str(label))
        for label in (labels if isinstance(labels, list) else labels.tolist())
    ]


def _size(sample: Selection, field: Field) -> tuple[int, ...]:
    return tuple(sample.stored.index.shapes(field, sample.records)[0, : field.spatial_axes].tolist())


def _read(sample: Selection, field: Field) -> Any:
    return next(ReadPlan([sample], {field.name: field}).values(Fetcher(ReadHints()), field.name, 0, 1))


def _layers(sample: Selection, count: int, masks: list[Field] | None) -> list[int]:
    """Which frames of a video (`masks` is None) or slices of a volume to show. The mask's fullest slice is one."""
    shown = min(count, _STRIP)
    if masks is None:
        return np.linspace(0, count - 1, shown).round().astype(int).tolist()
    layers = ((np.arange(shown) + 0.5) * count / shown).astype(int)
    index = sample.stored.index
    if masks and (column := column_name(masks[0], "foreground")) in index.columns:
        foreground, _ = index.ragged(column, sample.records)
        if len(foreground):
            fullest = np.bincount(foreground.astype(np.int64) // np.prod(_size(sample, masks[0])[1:])).argmax()
            layers[np.abs(layers - fullest).argmin()] = fullest
    return layers.tolist()


def _stack(sample: Selection, field: Field, layers: list[int] | None) -> NDArray[Any]:
    """These frames or slices of a field, or its only picture. Of a video or a tiled volume, no others are read."""
    if layers is None:
        return _read(sample, field)[None]
    if not field.in_parts:
        return _read(sample, field)[layers]
    windows = (Window(frozenset([field.name]), np.array([[layer]]), (1,)) for layer in layers)
    return np.concatenate([_read(replace(sample, window=window), field) for window in windows])


def _fitted(pixels: NDArray[np.uint8]) -> Image.Image:
    """The picture at the size of a panel. A small one is enlarged without smoothing, so that its pixels show."""
    height, width = pixels.shape[:2]
    scale = PANEL / max(height, width)
    resample = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.LANCZOS
    return Image.fromarray(pixels).resize((max(1, round(width * scale)), max(1, round(height * scale))), resample)


def _with_masks(image: Image.Image, masks: Iterable[NDArray[Any]]) -> Image.Image:
    """The image with each mask id tinted in its colour and outlined. Id 0 stays clear."""
    pixels = np.array(image)
    for mask in masks:
        sides = zip(pixels.shape[:2], mask.shape, strict=True)
        ids = mask[np.ix_(*(((np.arange(new) + 0.5) * old / new).astype(int) for new, old in sides))]
        found, numbers = np.unique(ids, return_inverse=True)
        colors = np.array([color_of(int(value)) for value in found])[numbers.reshape(ids.shape)]
        around = np.pad(ids, 1, mode="edge")
        neighbours = np.stack([around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]])
        opacity = np.select([ids == 0, (neighbours != ids).any(axis=0)], [0, 1], _MASK_OPACITY)[..., None]
        pixels = np.rint(pixels * (1 - opacity) + colors * opacity).astype(np.uint8)
    return Image.fromarray(pixels)


def _draw_dots(image: Image.Image, role: Role, values: NDArray[Any], color: Color) -> None:
    shown = values[values[..., 2] != 0] if role.is_per_box else values  # A keypoint may be marked as not labelled.
    points, draw = role.pairs(shown), ImageDraw.Draw(image)
    for x, y in points[((points >= 0) & (points <= image.size)).all(axis=1)].astype(int).tolist():
        draw.ellipse((x - _POINT_RADIUS, y - _POINT_RADIUS, x + _POINT_RADIUS, y + _POINT_RADIUS), color, "black")


def _draw_boxes(image: Image.Image, role: Role, boxes: NDArray[Any], color: Color) -> None:
    """Outline the pixels that each box covers."""
    for left, top, right, bottom in np.rint(boxes).tolist():
        ImageDraw.Draw(image).rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), None, color, 2)


def _draw_named_boxes(image: Image.Image, boxes: NDArray[Any], classes: list[BoxClass]) -> None:
    """Boxes in the colours of their classes, each with its name above its corner, or as near as there is room."""
    draw = ImageDraw.Draw(image)
    for box, own in zip(boxes, classes, strict=True):
        _draw_boxes(image, BOXES, box[None], color_of(own.id + 1))
    for (left, top, _, _), own in zip(np.rint(boxes).tolist(), classes, strict=True):
        name = "".join(letter if letter.isprintable() else "?" for letter in own.name[:_LONGEST_NAME])
        width = font().getlength(name) + 3
        left, top = max(0, min(left, image.width - width)), max(0, top - _NAME_HEIGHT)
        color = color_of(own.id + 1)
        draw.rectangle((left, top, left + width, top + _NAME_HEIGHT), color)
        draw.text((left + 2, top - 1), name, "black" if np.dot(color, (0.3, 0.6, 0.1)) > 110 else "white", font())


DRAWERS: dict[str, Callable[[Image.Image, Role, NDArray[Any], Color], None]] = {
    POINTS.name: _draw_dots,
    BOXES.name: _draw_boxes,
}
"""How each role of coordinates is drawn, from values in the panel's pixels. A role that has no entry gets dots."""


def _label(sample: Selection) -> str | None:
    """The caption of the sample's label, with class names where there are any."""
    field, manifest = sample.stored.fields.get("label"), sample.stored.manifest
    classes = manifest.classes or () if manifest.class_field == "label" else ()
    if field is None or field.role or field.kind == "bytes" or (value := _read(sample, field)) is None:
        return None
    if field.kind == "array":
        values = value.reshape(-1).tolist()
        if len(values) == len(classes) and set(values) <= {0, 1}:
            return ", ".join(name for name, is_set in zip(classes, values, strict=True) if is_set) or "none"
        more = " ..." if len(values) > _MOST_LABEL_VALUES else ""
        return " ".join(f"{number:g}" for number in values[:_MOST_LABEL_VALUES]) + more
    if field.kind == "number" and field.numpy_dtype.kind in "iu" and 0 <= value < len(classes):
        return classes[value] if classes[value] == str(value) else f"{classes[value]} ({value})"
    return str(value)
