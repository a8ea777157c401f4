"""A column of objects, as Hugging Face has it: a struct of lists, or a list of structs, with a row for each box."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from shardkit.options import PixelOptions, SourceOptions
from shardkit.options.parsers import FieldForm
from shardkit.sources.layout.caller import caller
from shardkit.sources.tables.types import Table, check_distinct

_BOXES = re.compile("(b|bounding_?)?box(es|s)?", re.I)
_CELLS_TRIED = 100


def unnest_objects(table: Table, options: SourceOptions, pixels: PixelOptions) -> None:
    """Replace the column that holds the field of --boxes with a column for each of its members."""
    if not pixels.boxes:
        table.notices += _advice(table, options)
        return
    boxes = _source_names(pixels.boxes, options)
    spatial = _source_names((*pixels.boxes, *pixels.keypoints, *pixels.points, *pixels.instance_masks), options)
    for column, cells in list(table.columns.items()):
        if names := table.item_names.get((column, "")):
            table.label_names[column] = names
        members = _members(cells)
        if not any(name in members and name not in table.columns for name in boxes):
            continue
        del table.columns[column]
        titles = {member: f"{column}_{member}" if member in table.columns else member for member in members}
        check_distinct(table.path, [*table.columns, *titles.values()])
        for member, title in titles.items():
            table.columns[title] = values = [_member(cell, member) for cell in cells]
            if title not in spatial and all(isinstance(value, list | None) for value in values):
                table.per_box.add(title)
            if names := table.item_names.get((column, member)):
                table.label_names[title] = names


def _advice(table: Table, options: SourceOptions) -> Iterator[str]:
    """A notice for each column of objects that is kept as JSON."""
    for column, cells in table.columns.items():
        is_kept = not options.fields or column in options.named_fields()
        if is_kept and (name := next(filter(_BOXES.fullmatch, _members(cells[:_CELLS_TRIED])), None)):
            command = caller().command(adding=["--boxes", f"{name}:xywh"])
            yield (
                f"{table.path}: the column {column} is kept as JSON, so its {name} will not follow a resize, crop or "
                f"flip. For x, y, width and height in pixels, run {command}. The other forms are :xyxy, :cxcywh and "
                ":relative."
            )


def _source_names(texts: Sequence[str], options: SourceOptions) -> list[str]:
    """The names that fields, given as in `bbox:xywh`, have before --fields renames them."""
    names = (FieldForm.parse(text).name for text in texts)
    return [dict(options.fields or ()).get(name, name) for name in names]


def _members(cells: list[Any]) -> list[str]:
    records = (record for cell in cells if isinstance(cell, list | dict) for record in _records(cell))
    return list(dict.fromkeys(key for record in records if isinstance(record, dict) for key in record))


def _records(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _member(cell: Any, name: str) -> Any:
    """A member's value for each box. A cell that is empty holds no box."""
    if isinstance(cell, list):
        return [record.get(name) if isinstance(record, dict) else None for record in cell]
    return [] if cell is None or cell.get(name) is None else cell[name]
