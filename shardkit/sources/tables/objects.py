"""A column of objects, as Hugging Face has it: a struct of lists, or a list of structs, with a row for each box."""

from collections.abc import Iterator

from shardkit.options import PixelOptions, SourceOptions
from shardkit.sources.layout.caller import caller
from shardkit.sources.objects.nested import boxes_among, member, members_of, source_names, titles_of
from shardkit.sources.tables.types import Table, check_distinct

_CELLS_TRIED = 100


def unnest_objects(table: Table, options: SourceOptions, pixels: PixelOptions) -> None:
    """Replace the column that holds the field of --boxes with a column for each of its members."""
    if not pixels.boxes:
        table.notices += _advice(table, options)
        return
    boxes = source_names(pixels.boxes, options)
    spatial = source_names((*pixels.boxes, *pixels.keypoints, *pixels.points, *pixels.instance_masks), options)
    for column, cells in list(table.columns.items()):
        if names := table.item_names.get((column, "")):
            table.label_names[column] = names
        members = members_of(cells)
        if not any(name in members and name not in table.columns for name in boxes):
            continue
        del table.columns[column]
        titles = titles_of(column, members, table.columns)
        check_distinct(table.path, [*table.columns, *titles.values()])
        for key, title in titles.items():
            table.columns[title] = values = [member(cell, key) for cell in cells]
            if title not in spatial and all(isinstance(value, list | None) for value in values):
                table.per_box.add(title)
            if names := table.item_names.get((column, key)):
                table.label_names[title] = names


def _advice(table: Table, options: SourceOptions) -> Iterator[str]:
    """A notice for each column of objects that is kept as JSON."""
    for column, cells in table.columns.items():
        is_kept = not options.fields or column in options.named_fields()
        if is_kept and (name := boxes_among(cells[:_CELLS_TRIED])):
            command = caller().command(adding=["--boxes", f"{name}:xywh"])
            yield (
                f"{table.path}: the column {column} is kept as JSON, so its {name} will not follow a resize, crop or "
                f"flip. For x, y, width and height in pixels, run {command}. The other forms are :xyxy, :cxcywh and "
                ":relative."
            )
