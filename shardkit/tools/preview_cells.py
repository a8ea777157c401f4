"""One sample's place on a contact sheet: its pictures, with masks and points drawn on, and its caption."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from shardkit.formats.index import column_name
from shardkit.formats.schema import Field
from shardkit.read.fetch import Fetcher
from shardkit.read.plan import Plan
from shardkit.read.selection import Selection, Window
from shardkit.read.stored import StoredDataset
from shardkit.storage.store import ReadHints
from shardkit.tools.preview_display import Color, color_of, displayed

PANEL = 224
"""The longer side of a picture on the sheet."""
POINT_COLORS: tuple[Color, ...] = ((0, 255, 0), (255, 255, 0), (0, 255, 255))
_STRIP = 6
_MASK_OPACITY = 0.4
_POINT_RADIUS = 3
_MOST_LABEL_VALUES = 8


@dataclass
class Panel:
    image: Image.Image
    tag: str
    """What tells it from the sample's other panels."""


@dataclass
class Cell:
    position: int
    name: str
    label: str | None
    panels: list[Panel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    mask_ids: set[int] = field(default_factory=set)


def picture_fields(dataset: StoredDataset) -> list[Field]:
    return [field for field in dataset.fields.values() if field.role in ("image", "mask")]


def make_cell(dataset: StoredDataset, position: int) -> Cell:
    (sample,) = dataset._locate(np.array([position]), 0)
    cell = Cell(position, dataset.name_of(sample.records[0]), _label(sample))
    present = [field for field in picture_fields(dataset) if dataset.index.present(field, sample.records)[0]]
    images, masks = ([field for field in present if field.role == role] for role in ("image", "mask"))
    points = [_read(sample, field) for field in dataset.fields.values() if field.role == "points"]
    for picture in images:
        over = [mask for mask in masks if _size(sample, mask) == _size(sample, picture)]
        masks = [mask for mask in masks if mask not in over]
        _add_panels(cell, sample, picture, over, points, named=len(images) > 1)
        points = []  # They are in the first image's coordinates.
    for mask in masks:
        _add_panels(cell, sample, None, [mask], points, named=True)
    if not cell.panels:
        cell.notes.append("this sample has no image")
    return cell


def _add_panels(
    cell: Cell, sample: Selection, image: Field | None, masks: list[Field], points: list[Any], named: bool
) -> None:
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
    for number, pixels in enumerate(pictures):
        plain = _fitted(pixels)
        overlays = [(mask.name, stack[number]) for mask, stack in zip(masks, ids, strict=True)]
        if layers is not None:
            tag = f"{title} {'frame' if lead.is_video else 'slice'} {layers[number]}".strip()
            panels = [Panel(_with_masks(plain, [layer for _, layer in overlays]), tag)]
        else:
            panels = [Panel(plain, title)] if image else []
            panels += [Panel(_with_masks(plain, [layer]), name) for name, layer in overlays]
        for color, xy in enumerate(points):
            if xy is not None:
                per_layer = layers is not None and xy.ndim == 3 and len(xy) == size[0]
                own = xy[layers[number]] if layers is not None and per_layer else xy
                _draw_points(panels[0].image, own, size[-2:], POINT_COLORS[color % len(POINT_COLORS)])
        cell.panels += panels


def _size(sample: Selection, field: Field) -> tuple[int, ...]:
    return tuple(sample.stored.index.shapes(field, sample.records)[0, : field.spatial_axes].tolist())


def _read(sample: Selection, field: Field) -> Any:
    return next(Plan([sample], {field.name: field}).values(Fetcher(ReadHints()), field.name, 0, 1))


def _layers(sample: Selection, count: int, masks: list[Field] | None) -> list[int]:
    """Frames from first to last, or slices spread through a volume. One is the slice with most of the mask."""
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
    """The pictures to show. Of a video or a tiled volume, nothing else is read."""
    if layers is None:
        return _read(sample, field)[None]
    if not field.in_parts:
        return _read(sample, field)[layers]
    windows = (Window(frozenset([field.name]), np.array([[layer]]), (1,)) for layer in layers)
    return np.concatenate([_read(replace(sample, window=window), field) for window in windows])


def _fitted(pixels: NDArray[np.uint8]) -> Image.Image:
    """Small pictures are enlarged without smoothing, so that their pixels can be seen."""
    height, width = pixels.shape[:2]
    scale = PANEL / max(height, width)
    resample = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.LANCZOS
    return Image.fromarray(pixels).resize((max(1, round(width * scale)), max(1, round(height * scale))), resample)


def _with_masks(image: Image.Image, masks: list[NDArray[Any]]) -> Image.Image:
    """Each id tinted in its colour, with a solid outline. Id 0 stays clear."""
    pixels = np.array(image)
    for mask in masks:
        sides = zip(pixels.shape[:2], mask.shape, strict=True)
        ids = mask[np.ix_(*(((np.arange(new) + 0.5) * old / new).astype(int) for new, old in sides))]
        found, numbers = np.unique(ids, return_inverse=True)
        colors = np.array([color_of(int(value)) for value in found])[numbers.reshape(ids.shape)]
        around = np.pad(ids, 1, mode="edge")
        neighbours = np.stack([around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]])
        opacity = (np.where((neighbours != ids).any(axis=0), 1, _MASK_OPACITY) * (ids != 0))[..., None]
        pixels = np.rint(pixels * (1 - opacity) + colors * opacity).astype(np.uint8)
    return Image.fromarray(pixels)


def _draw_points(image: Image.Image, xy: NDArray[Any], size: tuple[int, ...], color: Color) -> None:
    points = xy.reshape(-1, 2) * np.array([image.width / size[1], image.height / size[0]])
    draw = ImageDraw.Draw(image)
    for x, y in points[((points >= 0) & (points <= image.size)).all(axis=1)].astype(int).tolist():
        draw.ellipse((x - _POINT_RADIUS, y - _POINT_RADIUS, x + _POINT_RADIUS, y + _POINT_RADIUS), color, "black")


def _label(sample: Selection) -> str | None:
    field, classes = sample.stored.fields.get("label"), sample.stored.classes or []
    if field is None or field.role or field.kind == "bytes" or (value := _read(sample, field)) is None:
        return None
    if field.kind == "array":
        values = value.reshape(-1).tolist()
        if len(values) == len(classes) and set(values) <= {0, 1}:
            return ", ".join(name for name, is_set in zip(classes, values, strict=True) if is_set) or "none"
        return " ".join(f"{number:g}" for number in values[:_MOST_LABEL_VALUES]) + " ..." * (
            len(values) > _MOST_LABEL_VALUES
        )
    if field.kind == "number" and field.numpy_dtype.kind in "iu" and 0 <= value < len(classes):
        return classes[value] if classes[value] == str(value) else f"{classes[value]} ({value})"
    return str(value)
