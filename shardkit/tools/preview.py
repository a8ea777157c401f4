"""A contact sheet of stored samples, so that a user sees what the model will see."""

import io
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from shardkit.errors import DataError, UsageError, redact, whole_number
from shardkit.formats.manifest import datasets_in
from shardkit.read.stored import StoredDataset
from shardkit.storage import open_store
from shardkit.storage.urls import split_location
from shardkit.tools.drawing import PANEL, Cell, Color, color_of, font, make_cell, picture_fields

PanelBox = tuple[int, int, int, int]
COLUMNS = 6
_MARGIN, _GAP, _PANEL_GAP, _LINE = 16, 12, 3, 17
_NARROWEST = 3 * PANEL
_LONGEST_TEXT = 300
_PAPER, _INK, _LABEL_INK, _FAINT_INK = (32, 33, 36), (235, 235, 235), (255, 214, 110), (160, 163, 168)
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_LONGEST_JPEG_SIDE = 65500
_MOST_SAMPLES = 500
_PANELS = 24
_STRIPS = 6


@dataclass
class Section:
    """One dataset's part of the sheet."""

    title: str
    cells: list[Cell]
    boxes: list[list[PanelBox]] = field(default_factory=list)
    """Left, top, right and bottom of each cell's panels, once they are laid out."""


def draw_sheet(sections: Sequence[Section]) -> Image.Image:
    """Lay the sections out one below another, filling in their `boxes`, and draw them."""
    tops, bottom = [], _MARGIN
    for section in sections:
        tops.append(bottom)
        legend = _LINE if any(cell.mask_ids for cell in section.cells) else 0
        bottom = _lay_out(section, bottom + _LINE + legend + _GAP)
    right = max(max(boxes[-1][2], boxes[0][0] + PANEL) for section in sections for boxes in section.boxes)
    sheet = Image.new("RGB", (max(right, _NARROWEST) + _MARGIN, bottom), _PAPER)
    draw = ImageDraw.Draw(sheet)
    for section, top in zip(sections, tops, strict=True):
        _write(draw, section.title, _MARGIN, top, sheet.width - 2 * _MARGIN, _INK)
        _draw_legend(draw, sorted(set().union(*(cell.mask_ids for cell in section.cells))), top + _LINE, sheet.width)
        for cell, boxes in zip(section.cells, section.boxes, strict=True):
            _draw_cell(sheet, draw, cell, boxes)
    return sheet


def _lay_out(section: Section, top: int) -> int:
    """Arrange the cells in rows from `top`, with the pictures of a row on one baseline. Returns where they end."""
    across = max(1, *(len(cell.panels) for cell in section.cells))
    per_row, width = max(1, COLUMNS // across), across * (PANEL + _PANEL_GAP) - _PANEL_GAP + _GAP
    for first in range(0, len(section.cells), per_row):
        row = section.cells[first : first + per_row]
        base = top + max((panel.image.height for cell in row for panel in cell.panels), default=0)
        for column, cell in enumerate(row):
            left, boxes = _MARGIN + column * width, []
            for panel in cell.panels:
                boxes.append((left, base - panel.image.height, left + panel.image.width, base))
                left += panel.image.width + _PANEL_GAP
            section.boxes.append(boxes or [(left, base, left, base)])
        top = base + _LINE * max(len(_caption(cell)) for cell in row) + _GAP + _PANEL_GAP
    return top


def _caption(cell: Cell) -> list[tuple[str, Color]]:
    lines = [(cell.name, _INK), (cell.label, _LABEL_INK), (", ".join(dict.fromkeys(cell.notes)), _FAINT_INK)]
    return [(text, ink) for text, ink in lines if text]


def _draw_cell(sheet: Image.Image, draw: ImageDraw.ImageDraw, cell: Cell, boxes: list[PanelBox]) -> None:
    for panel, (left, top, right, _) in zip(cell.panels, boxes, strict=False):
        sheet.paste(panel.image, (left, top))
        if panel.tag and panel.image.height > 2 * _LINE:
            tag = _shortened(panel.tag, right - left - 6)
            draw.rectangle((left, top, left + font().getlength(tag) + 5, top + _LINE - 1), _PAPER)
            draw.text((left + 3, top), tag, _INK, font())
    left, _, _, base = boxes[0]
    for number, (text, ink) in enumerate(_caption(cell)):
        _write(draw, text, left, base + _PANEL_GAP + number * _LINE, max(PANEL, boxes[-1][2] - left), ink)


def _draw_legend(draw: ImageDraw.ImageDraw, ids: list[int], top: int, width: int) -> None:
    if not ids:
        return
    left = _MARGIN + _write(draw, "mask ids:", _MARGIN, top, width, _FAINT_INK) + _GAP
    for number, class_id in enumerate(ids):
        if left > width - PANEL:
            _write(draw, f"and {len(ids) - number:,} more", left, top, PANEL, _FAINT_INK)
            return
        draw.rectangle((left, top + 3, left + 10, top + 13), color_of(class_id))
        left += _write(draw, str(class_id), left + 14, top, PANEL, _INK) + 14 + _GAP


def _write(draw: ImageDraw.ImageDraw, text: str, left: int, top: int, width: int, ink: Color) -> int:
    """Write one line within `width`, and return how much of that it took."""
    text = _shortened(text, width)
    draw.text((left, top), text, ink, font())
    return round(font().getlength(text))


def _shortened(text: str, width: int) -> str:
    """The text cut to `width` pixels. Its middle is left out, because names differ at their ends."""
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    kept, shown = min(len(text), _LONGEST_TEXT), text
    while kept > 1 and (len(shown) > _LONGEST_TEXT or font().getlength(shown) > width):
        kept -= 1
        shown = f"{text[: kept // 2]}...{text[kept // 2 - kept :]}"
    return shown


def preview(path: str | os.PathLike[str], out: str | os.PathLike[str], samples: int | None = None) -> dict[str, Any]:
    """Draw `samples` samples of a dataset, or of each of its splits, into `out`. Returns the sheet's layout as JSON."""
    folder, name = split_location(os.fspath(out))
    kind = _FORMATS.get(os.path.splitext(name)[1].lower())
    if kind is None:
        raise UsageError(f"{os.fspath(out)}: the sheet's name must end in .png or .jpg, as in -o sheet.png.")
    if samples is not None and whole_number("--samples", samples) > _MOST_SAMPLES:
        raise UsageError(f"--samples cannot be above {_MOST_SAMPLES}: the sheet would be too large to open.")
    datasets = [StoredDataset(store) for store in datasets_in(open_store(path)).values()]
    sections = [_section(dataset, samples, len(datasets)) for dataset in datasets]
    sheet = draw_sheet(sections)
    if kind == "JPEG" and max(sheet.size) > _LONGEST_JPEG_SIDE:
        raise UsageError("The sheet is too large for a JPEG file. Write a .png, or lower --samples.")
    sheet.save(encoded := io.BytesIO(), kind, quality=95, compress_level=3)
    with open_store(folder or ".").publish(name) as file:
        file.write(encoded.getbuffer())
    described = [_described(*pair) for pair in zip(datasets, sections, strict=True)]
    return {"file": redact(os.fspath(out)), "width": sheet.width, "height": sheet.height, "datasets": described}


def _section(dataset: StoredDataset, samples: int | None, splits: int) -> Section:
    pictures = picture_fields(dataset)
    if not pictures:
        held = ", ".join(f"{name}: {field.describe()}" for name, field in dataset.fields.items())
        arrays = [name for name, field in dataset.fields.items() if len(field.shape) >= 2 and not field.role]
        advice = (
            f"If {arrays[0]!r} holds pixels, convert with --image {shlex.quote(arrays[0])}."
            if arrays
            else "Try `shardkit info`."
        )
        raise DataError(f"{dataset.path}: there is nothing to draw: no field is an image or a mask ({held}). {advice}")
    if not len(dataset):
        raise DataError(f"{dataset.path}: there is nothing to draw: the dataset has no samples.")
    if samples is None:
        samples = _STRIPS if any(field.spatial_axes == 3 for field in pictures) else _PANELS // min(len(pictures), 4)
        samples //= min(splits, 2)
    # Source order is often class by class, so even steps through it show many classes.
    positions = np.linspace(0, len(dataset) - 1, min(samples, len(dataset))).round().astype(int).tolist()
    kinds = ", ".join(f"{field.name}: {field.describe()}" for field in pictures)
    undone = ", normalisation undone" if any(field.is_normalized for field in pictures) else ""
    title = f"{dataset.path}    {len(positions)} shown of {len(dataset):,}    {kinds}{undone}"
    return Section(title, [make_cell(dataset, position) for position in positions])


def _described(dataset: StoredDataset, section: Section) -> dict[str, Any]:
    shown = [
        {
            "position": cell.position,
            "name": cell.name,
            "label": cell.label,
            "notes": cell.notes,
            "panels": [{"tag": panel.tag, "box": list(box)} for panel, box in zip(cell.panels, boxes, strict=False)],
        }
        for cell, boxes in zip(section.cells, section.boxes, strict=True)
    ]
    return {"path": dataset.path, "samples": len(dataset), "shown": shown}
