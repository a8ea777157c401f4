"""An object's mask from COCO's three forms of it: polygons, run lengths, and run lengths packed into text."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardkit.errors import import_extra
from shardkit.sources.columns import BadValueError
from shardkit.sources.objects.annotated import Size

_FARTHEST = 10  # In image sides. The memory for drawing a polygon grows with the length of its edges.


class RunLengths(msgspec.Struct):
    """The lengths of the runs of 0 and of 1 in turn, down each column."""

    size: tuple[int, int]
    counts: str | list[int]


Outline = RunLengths | Sequence[Sequence[float]]


def masks_of(outlines: Sequence[Outline], size: Size) -> NDArray[np.uint8]:
    """(K, H, W) masks of 0 and 1."""
    masks = np.zeros((len(outlines), *size), np.uint8)
    for mask, outline in zip(masks, outlines, strict=True):
        if runs := outline if isinstance(outline, RunLengths) else _drawn(outline, size):
            mask[:] = _decoded(runs, size)
    return masks


def corners_of(outline: Outline, size: Size) -> list[float]:
    """The smallest box around an outline that is not empty."""
    if isinstance(outline, RunLengths):
        pixels = np.argwhere(_decoded(outline, size))[:, ::-1]
        return [*pixels.min(axis=0), *(pixels.max(axis=0) + 1)] if len(pixels) else [0, 0, 0, 0]
    points = np.concatenate([_points(polygon) for polygon in outline])
    return [*points.min(axis=0), *points.max(axis=0)]


def _points(polygon: Sequence[float]) -> NDArray[np.float64]:
    if len(polygon) % 2:
        raise BadValueError(f"a polygon has {len(polygon)} numbers, which are not x, y pairs. Correct it.")
    return np.reshape(polygon, (-1, 2))


def _drawn(polygons: Sequence[Sequence[float]], size: Size) -> RunLengths | None:
    """The union of polygons, as pycocotools draws it."""
    coco = import_extra("pycocotools.mask", "coco", "Drawing polygons for --instances")
    # Fewer than three points enclose nothing, and pycocotools would take two for a box.
    polygons = [polygon for polygon in polygons if len(_points(polygon)) > 2]
    if not polygons:
        return None
    if not all(np.abs(polygon).max() <= _FARTHEST * max(size) for polygon in polygons):
        raise BadValueError(f"a polygon lies far outside the image of {size[1]} by {size[0]} pixels. Correct it.")
    return RunLengths(size, coco.merge(coco.frPyObjects(polygons, *size))["counts"].decode())


def _decoded(runs: RunLengths, size: Size) -> NDArray[Any]:
    """pycocotools does not serve here: where runs are cut short, it leaves the rest of the mask uninitialised."""
    counts = _unpacked(runs.counts) if isinstance(runs.counts, str) else runs.counts
    if runs.size != size or sum(counts) != size[0] * size[1] or min(counts) < 0:
        raise BadValueError(
            f"a run-length mask of size {list(runs.size)} and {sum(counts):,} pixels does not fit the image, whose "
            f"size is {list(size)}. Export it again."
        )
    return np.repeat((np.arange(len(counts)) & 1).astype(np.uint8), counts).reshape(size[::-1]).T


def _unpacked(text: str) -> list[int]:
    """Each character holds 5 bits of a signed number, and a bit that says whether more follow."""
    counts: list[int] = []
    number = shift = 0
    for character in text.encode():
        bits = character - ord("0")
        number |= (bits & 0x1F) << shift
        shift += 5
        if not bits & 0x20:
            number -= 1 << shift if bits & 0x10 else 0
            counts.append(number + counts[-2] if len(counts) > 2 else number)  # Later runs are stored as differences.
            number = shift = 0
    return counts
