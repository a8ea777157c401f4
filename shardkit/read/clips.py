"""Windows of frames."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError, whole_number
from shardkit.formats.schema import Field
from shardkit.read.dataset import Dataset
from shardkit.read.permutation import below, derive_key
from shardkit.read.selection import ClipLengths, Selection
from shardkit.read.windows import Windows
from shardkit.storage.store import Int64s


class Clips(Windows):
    def __init__(self, parent: Dataset, length: int, stride: int | None, random: bool, drop_last: bool) -> None:
        videos = [f for role in ("image", "mask") for f in parent.fields.values() if f.is_video and f.role == role]
        if not videos:
            raise UsageError("clips() needs a video field. Convert videos, or folders of frames with --frames.")
        times = [parent.fields[name] for video in videos if (name := f"{video.name}_times") in parent.fields]
        times = [field for field in times if field.shape]
        length = whole_number("The clip length", length)
        self._stride, self._random = None if stride is None else whole_number("stride", stride), bool(random)
        super().__init__(parent, videos + times, (length,), self._stride, self._random, bool(drop_last))
        self._stride = self._stride or (1 if random else length)

        frames = self._sizes[:, 0]
        whole = np.maximum((frames - length) // self._stride + 1, 0)
        covered = np.where(whole > 0, (whole - 1) * self._stride + length, 0)
        counts = whole if drop_last else whole + (frames > np.maximum(covered, whole * self._stride))
        self._lengths = [f"{video.name}_length" for video in videos]
        added = [Field(f"{self._lead.name}_{aspect}", "number", "int64", inline=True) for aspect in ("row", "start")]
        added += [ClipLengths(name, "number", "int64", inline=True) for name in self._lengths]
        self._count(np.minimum(counts, 1) if random else counts, added)

    def _place(
        self, selection: Selection, sizes: Int64s, numbers: Int64s, positions: Int64s, draw: int
    ) -> tuple[Int64s, dict[str, NDArray[Any]]]:
        assert self._stride is not None
        frames, (length,), name = sizes[:, 0], self._size, self._lead.name
        if self._random:
            numbers = below(np.maximum(frames - length, 0) // self._stride + 1, positions, derive_key(draw))
        starts = numbers * self._stride
        return starts[:, None], {
            f"{name}_row": selection.stored.index.numbers("row", selection.records),
            f"{name}_start": starts,
            **{key: np.minimum(frames - starts, length) for key in self._lengths},
        }
