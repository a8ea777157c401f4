"""A contact sheet of stored samples, so that a user sees what the model will see."""

import io
import os
from typing import Any

import numpy as np

from shardkit.errors import DataError, UsageError, redact, whole_number
from shardkit.formats.manifest import MANIFEST, read_manifest, splits_in
from shardkit.read.stored import StoredDataset
from shardkit.storage.store import open_store
from shardkit.storage.urls import split_location
from shardkit.tools.preview_cells import make_cell, picture_fields
from shardkit.tools.preview_sheet import Section, draw_sheet

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_LONGEST_JPEG_SIDE = 65500
_MOST_SAMPLES = 500
_PANELS = 24
_STRIPS = 6


def preview(path: str | os.PathLike[str], out: str | os.PathLike[str], samples: int | None = None) -> dict[str, Any]:
    """Draw `samples` samples of a dataset, or of each of its splits, into `out`. Returns what is where, as JSON."""
    folder, name = split_location(os.fspath(out))
    kind = _FORMATS.get(os.path.splitext(name)[1].lower())
    if kind is None:
        raise UsageError(f"{os.fspath(out)}: the sheet's name must end in .png or .jpg, as in -o sheet.png.")
    if samples is not None and whole_number("--samples", samples) > _MOST_SAMPLES:
        raise UsageError(f"--samples cannot be above {_MOST_SAMPLES}: the sheet would be too large to open.")
    store = open_store(path)
    splits = splits_in(store) if store.size(MANIFEST) is None and store.size("") is None else []
    stores = [store.child(split) for split in sorted(splits, key=lambda split: split != "train")] or [store]
    datasets = [StoredDataset(one, read_manifest(one)) for one in stores]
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
            f"If {arrays[0]!r} holds pixels, convert with --image {arrays[0]}." if arrays else "Try `shardkit info`."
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
    undone = ", normalisation undone" * any(field.is_normalized for field in pictures)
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
