"""Finding the padding of a short clip again, after a user's function may have moved or dropped its frames."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.read.sample import Sample


class ShortClips:
    """What the padded clips among `names` look like before a function gets their sample."""

    def __init__(self, sample: Mapping[str, Any], names: Sequence[str]) -> None:
        self._fields = getattr(sample, "fields", {})
        self._before: dict[str, tuple[int, int, NDArray[Any]]] = {}
        for name in names:
            length = sample.get(f"{name}_length")
            if _frames(sample.get(name)) and length is not None and length < len(clip := np.asarray(sample[name])):
                self._before[name] = int(length), len(clip), clip[length:].copy()

    def realigned(self, result: Mapping[str, Any]) -> Mapping[str, Any]:
        """The result with its real frames first, and counted by `FIELD_length`. A length that it set is trusted."""
        fields = getattr(result, "fields", self._fields)
        # An image tells best which frames are real: a mask may be zero throughout.
        lead = next((name for name in self._before if self._fields[name].is_image), None)
        if lead is None or not _frames(result.get(lead)):
            return result
        (length, count, padding), clip = self._before[lead], np.asarray(result[lead])
        if result.get(f"{lead}_length", length) != length:
            return result
        is_padding = np.array([not frame.any() or any(np.array_equal(frame, p) for p in padding) for frame in clip])
        if len(clip) == count and (is_padding[length:].all() or not is_padding.any()):
            return result
        order, sample = np.argsort(is_padding, kind="stable"), Sample(result, fields)
        for name in [*self._before, f"{lead}_times"]:
            if _frames(sample.get(name)) == len(clip):
                sample[name] = sample[name][order]
                if f"{name}_length" in sample:
                    sample[f"{name}_length"] = np.int64(len(clip) - is_padding.sum())
        return sample


def _frames(value: Any) -> int:
    """The length of an array's or a tensor's first axis, and 0 for anything else."""
    return len(value) if getattr(value, "ndim", 0) else 0
