"""Takes a sample from the caller: chooses its fields and copies their values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardkit.errors import BadSampleError, DataError, ShardkitError
from shardkit.pixels.picture import decoding
from shardkit.sources import files
from shardkit.sources.python import as_dict, pillow_as_file
from shardkit.text import some
from shardkit.write.recipe.values import is_pillow_image, located, plain
from shardkit.write.request import Request
from shardkit.write.stream.items import Item
from shardkit.write.tasks import memory_of

_IMMUTABLE = {int, float, bool, str, bytes, type(None)}
_FRAMING_BYTES = 1024  # For each field. It also stands for what a value costs in memory.
_LIST_ITEM_BYTES = 32


class Intake:
    """Applies the options that read a source."""

    def __init__(self, request: Request) -> None:
        options = request.options
        self._options, self._appending = options.source, request.appending
        self._wants_files = options.job.transform is not None or options.pixels.encode == "original"

    def take(self, given: Any, item: Item, room: Mapping[str, Any]) -> Item:
        """The empty `item`, filled with the sample given. An array goes into its field's `room`, if it fits."""
        sample, origin, size = item.sample, item.origin, 0
        if given is None:
            raise DataError(f"{origin}: it is None. Give a dict of fields, or an (image, label) pair.")
        for key, value in self._chosen(as_dict(given, origin), origin).items():
            try:
                if is_pillow_image(value):
                    sample[str(key)] = self._picture(value, f"{origin}: field {key!r}")
                    size += value.width * value.height * len(value.getbands())
                else:
                    sample[str(key)], held = _copied(value, self._options.max_json_depth, room.get(key))
                    size += held
            except ShardkitError as error:
                raise located(error, origin, key, None) from error
        if size > self._options.max_sample_bytes:
            files.check_size(origin, size, self._options.max_sample_bytes)
        if len(sample) > self._options.max_fields:
            raise DataError(f"{origin}: it has {len(sample):,} fields. Choose some, or raise max_fields=.")
        return item._replace(size=size + _FRAMING_BYTES * max(1, len(sample)))

    def _chosen(self, sample: Mapping[Any, Any], origin: str) -> Mapping[Any, Any]:
        """The sample under `fields=` and `label=`. One that is appended may come as the dataset stores it."""
        renames, (label, *others) = dict(self._options.fields or ()), self._options.label or [None]
        if not (renames or label):
            return sample
        sources = renames or {key: key for key in sample if key != label}
        if label and not others:
            sources = {**sources, "label": label if label in sample else renames.get(label, label)}
        if not self._appending and (lacking := [old for old in sources.values() if old not in sample]):
            raise DataError(
                f"{origin}: it has no field {lacking[0]!r}, which an option names. It has {some(sample, 20)}. "
                "Give None where a sample has no value."
            )
        return {new: sample[old] if old in sample else sample.get(new) for new, old in sources.items()}

    def _picture(self, image: Any, path: str) -> Any:
        with decoding("image"):
            if self._wants_files or image.mode not in ("RGB", "L"):
                return pillow_as_file(image, path)
            copy = image.copy()
        copy.info = {}  # Its pixels are stored as they are, whatever rotation its file had.
        return copy


def _copied(value: Any, depth: int, room: Any = None) -> tuple[Any, int]:
    """A value that shares nothing mutable with the one given, and roughly its bytes."""
    if type(value) in _IMMUTABLE:
        return value, len(value) if isinstance(value, str | bytes) else 0
    is_plain = type(value) is np.ndarray and value.ndim and value.dtype.isnative and value.dtype.kind in "biufc"
    value = value if is_plain else plain(value)
    if isinstance(value, np.ndarray):
        if room is None or (room.shape, room.dtype) != (value.shape, value.dtype):
            return value.copy(), value.nbytes
        room[...] = value
        return room, value.nbytes
    if not isinstance(value, list | dict):
        return value, memory_of(value)
    if not depth:
        raise BadSampleError("it is nested too deeply. If that is right, raise max_json_depth=.")
    size = _LIST_ITEM_BYTES * len(value)
    if isinstance(value, list) and {int, float}.issuperset(map(type, value)):
        return list(value), size
    pairs = [_copied(each, depth - 1) for each in (value.values() if isinstance(value, dict) else value)]
    copies, size = [copy for copy, _ in pairs], size + sum(held for _, held in pairs)
    return dict(zip(value, copies, strict=True)) if isinstance(value, dict) else copies, size
