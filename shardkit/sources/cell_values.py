"""A table's column as a field of one type."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.formats.schema import Field, Kind
from shardkit.pixels.content import suffix_of
from shardkit.sources import files
from shardkit.sources.columns import Column, Values
from shardkit.sources.protocol import ImageFile

_KINDS: dict[type, Kind] = {str: "text", bytes: "bytes"}


@dataclass(eq=False)
class _Images(Values):
    """Encoded images held in the table itself."""

    max_bytes: int = 0

    def get(self, number: int) -> Any:
        if (image := self.items[number]) is not None:
            files.check_size(image.path, len(image.data), self.max_bytes)
        return image


def image_bytes(cell: Any) -> bytes | None:
    """The bytes in a cell, or in a struct of `bytes` and `path` as Hugging Face writes it."""
    data = cell.get("bytes") if isinstance(cell, dict) and cell.keys() <= {"bytes", "path"} else cell
    return data if isinstance(data, bytes) else None


def holds_images(cells: list[Any]) -> bool:
    first = [cell for cell in cells if cell is not None][:16]
    return any(suffix_of(data) for data in map(image_bytes, first) if data)


def image_column(cells: list[Any], origins: Column, max_bytes: int) -> Column:
    images = [
        None if cell is None else ImageFile(origins.get(row), image_bytes(cell) or b"")
        for row, cell in enumerate(cells)
    ]
    return _Images(images, max_bytes=max_bytes)


def whole_numbers(cells: list[Any]) -> list[Any]:
    """1.0 and 2.0 as integers, if all cells are such: pandas writes a column of ids that way once one is missing."""
    if all(cell is None or (isinstance(cell, float) and cell.is_integer()) for cell in cells):
        return [None if cell is None else int(cell) for cell in cells]
    return cells


def typed_column(cells: list[Any]) -> Column:
    """The cells with their declared field. Lists of numbers become arrays."""
    present = [cell for cell in cells if cell is not None]
    types = set(map(type, present))
    if not types:
        return Values(cells)
    if all(issubclass(kind, bool | int | float | np.number | np.bool_) for kind in types):
        return _numbers(cells, present, types)
    if len(types) == 1 and (kind := _KINDS.get(next(iter(types)))):
        return Values(cells, Field("", kind))
    if types <= {list, np.ndarray} and (arrays := _arrays(cells)):
        return arrays
    return Values([cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells], Field("", "json"))


def _numbers(cells: list[Any], present: list[Any], types: set[type]) -> Column:
    dtype = np.result_type(*types)
    if types == {int} and not -(1 << 63) <= min(present) <= max(present) < 1 << 63:
        if min(present) < 0 or max(present) >= 1 << 64:
            return Values([None if cell is None else str(cell) for cell in cells], Field("", "text"))
        dtype = np.dtype(np.uint64)
    if len(types) > 1 or dtype == np.uint64:
        cells = [None if cell is None else dtype.type(cell) for cell in cells]
    return Values(cells, Field("", "number", dtype.name))


def _arrays(cells: list[Any]) -> Column | None:
    try:
        arrays = [None if cell is None else np.asarray(cell) for cell in cells]
    except ValueError:  # Lists of unequal lists.
        return None
    filled = [array for array in arrays if array is not None and array.size]
    if not filled or any(array.dtype.kind not in "biuf" or array.ndim != filled[0].ndim for array in filled):
        return None
    dtype = np.result_type(*{array.dtype for array in filled})
    inner = filled[0].shape[1:]
    # An empty list, such as that of an image with no boxes, has the other cells' inner axes.
    arrays = [
        None if array is None else array.astype(dtype, copy=False) if array.size else np.empty((0, *inner), dtype)
        for array in arrays
    ]
    sizes = zip(*{array.shape for array in arrays if array is not None}, strict=True)
    shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in sizes)
    return Values(arrays, Field("", "array", dtype.name, shape))
