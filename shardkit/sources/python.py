"""Python sequences and map-style datasets as a source."""

import io
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np

from shardkit.errors import BadSampleError, DataError, ShardkitError, UsageError, storage_error
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.arrays.rows import native
from shardkit.sources.columns import Column, Numbered, Numbers, pick
from shardkit.sources.layout.caller import caller
from shardkit.sources.objects.nested import member, members_of, source_names, titles_of
from shardkit.sources.samples import ImageFile, Listing, Ref, Samples, SourceSample, Video, is_too_deep, row_numbers

_ITEMS_TRIED, _ITEMS_SEARCHED = 16, 200
_calling = threading.RLock()
"""Held during each call of a dataset. Written for DataLoader's processes, datasets are seldom thread-safe."""


def list_python(dataset: Any, options: SourceOptions) -> Listing:
    where = f"the {type(dataset).__name__}"
    if isinstance(dataset, Mapping) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        content = " of arrays" if isinstance(dataset, Mapping) else ""
        raise UsageError(
            f"A source cannot be a {type(dataset).__name__}{content}. Give paths, "
            "a list or dataset that has len() and gives one sample for each index, or an iterable of samples."
        )
    if not len(dataset):
        raise DataError(f"The source, {where}, is empty. Give at least one sample.")
    rows = row_numbers(where, len(dataset))
    column = _Items(dataset, rows, rows, options.max_sample_bytes, options.max_json_depth)
    column.nested = column.holder_of(source_names(caller().pixels.boxes, options))
    values = column.first_values(options.named_fields())
    column.holds_video = any(isinstance(value, Video) for value in values.values())
    fields = {key: Ref(column, key) for key in values}
    samples = Samples(Numbered("", rows), Numbered("item ", rows), fields, open_ended=(column, frozenset(values)))
    listing = Listing(where, [], {"": samples}, by_row=True)
    if classes := own_classes(dataset):
        listing.label_names["label"] = classes
    return listing


def own_classes(dataset: Any) -> list[str] | None:
    """The class names that a dataset states, as torchvision's do."""
    classes: Any = getattr(dataset, "classes", None)
    is_list = isinstance(classes, list | tuple | np.ndarray) and len(set(map(str, classes))) == len(classes) > 0
    return list(map(str, classes)) if is_list else None


def is_stream(source: Any) -> bool:
    """Whether a source can only be gone through. An IterableDataset inherits a `__getitem__` that gives no sample."""
    is_indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    is_named_so = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)
    return isinstance(source, Iterable) and (is_named_so or not is_indexed)


@dataclass(eq=False)
class _Items(Column):
    """The items of the user's dataset, each as a dict."""

    dataset: Any
    indices: Numbers
    """Each item's index in `dataset`. It differs from its row once `take` has cut a list down."""
    rows: Numbers
    max_bytes: int
    max_depth: int
    holds_video: bool = False
    nested: tuple[str, list[str]] | None = None
    """The field whose members become fields of their own, since the boxes are among them, and those members."""
    is_costly = True

    def __len__(self) -> int:
        return len(self.rows)

    def __getstate__(self) -> dict[str, Any]:
        try:
            return {**vars(self), "dataset": cloudpickle.dumps(self.dataset)}
        except Exception as error:
            raise UsageError(
                f"The source cannot be sent to worker processes: {error}. "
                "Open files inside its __getitem__, or pass workers=1."
            ) from error

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, dataset=cloudpickle.loads(state["dataset"]))

    def get(self, number: int) -> SourceSample:
        origin = f"item {self.rows[number]}"
        try:
            with _calling:
                item = self.dataset[int(self.indices[number])]
                values = self._unnested(as_dict(item, origin))
                sample = {str(key): _value(value, origin) for key, value in values.items()}
        except ShardkitError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise storage_error(error.filename or origin, "read", error) from error
            # Decoders raise these for bad data. Anything else is a fault in the code, which must not be skipped.
            kind = BadSampleError if isinstance(error, OSError | ValueError | EOFError) else DataError
            raise kind(f"{origin}: the source raised {type(error).__name__}: {error}") from error
        files.check_size(origin, sum(getattr(value, "nbytes", 0) for value in sample.values()), self.max_bytes)
        if is_too_deep(sample.values(), self.max_depth):
            raise BadSampleError(
                f"{origin}: it is nested over {self.max_depth} levels deep. If that is right, raise --max-json-depth."
            )
        return sample

    def _unnested(self, item: Mapping[Any, Any]) -> Mapping[Any, Any]:
        if self.nested is None:
            return item
        (holder, members), others = self.nested, dict(item)
        value = others.pop(holder, None)
        titles = titles_of(holder, [*members, *members_of([value])], others)
        return others | {title: member(value, name) for name, title in titles.items()}

    def holder_of(self, boxes: Sequence[str]) -> tuple[str, list[str]] | None:
        """What `nested` must be for these fields of boxes. A list shows its members only if it has an object."""
        for number in range(min(len(self), _ITEMS_SEARCHED) if boxes else 0):
            with suppress(BadSampleError):
                if not (item := self.get(number)).keys().isdisjoint(boxes):
                    return None
                for name, value in item.items():
                    if not set(boxes).isdisjoint(members := members_of([value])):
                        return name, members
        return None

    def take(self, numbers: Numbers) -> Column:
        dataset, indices = self.dataset, self.indices[numbers]
        if type(dataset) in (list, tuple):
            dataset, indices = pick(dataset, indices), np.arange(len(indices))
        elif type(dataset) is np.ndarray:
            dataset, indices = [dataset[index] for index in indices], np.arange(len(indices))
        return replace(self, dataset=dataset, indices=indices, rows=self.rows[numbers])

    def first_values(self, named: set[str]) -> SourceSample:
        """The fields of the first item that can be read, and of the next few while some of `named` are missing."""
        values: SourceSample = {}
        failure = None
        for number in range(min(len(self), _ITEMS_TRIED)):
            try:
                values |= self.get(number)
            except BadSampleError as error:
                failure = failure or error
            if values and named <= values.keys():
                break
        if not values:
            raise DataError(str(failure or "The source's items have no fields. Give dicts or (image, label) pairs."))
        return values


def as_dict(item: Any, origin: str) -> Mapping[Any, Any]:
    """A sample in any of the forms in which Python datasets give one."""
    if isinstance(item, Mapping):
        return item
    if hasattr(item, "_asdict"):
        return item._asdict()
    if isinstance(item, tuple | list):
        if len(item) not in (1, 2):
            raise DataError(f"{origin}: it has {len(item)} values. Give (image, label), or a dict that names them.")
        return dict(zip(("image", "label"), item, strict=False))
    return {"image" if _is_pillow(item) else "array": item}


def _is_pillow(value: Any) -> bool:
    return hasattr(value, "getbands")


def pillow_as_file(image: Any, path: str) -> ImageFile:
    """A Pillow image as a file. An array would lose its palette, its colour model and that it is an image."""
    buffer = io.BytesIO()
    if image.mode in ("1", "L", "P", "RGB", "RGBA", "LA", "I;16"):
        image.save(buffer, "PNG", compress_level=0, exif=b"")
    else:
        (image if image.mode in ("I", "F", "I;16B") else image.convert("RGB")).save(buffer, "TIFF")
    return ImageFile(path, buffer.getvalue())


def without_tensor(value: Any) -> Any:
    """A torch tensor as a NumPy array, which may share its memory. Any other value is returned as it is."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()


def _value(value: Any, origin: str) -> Any:
    if _is_pillow(value):
        return pillow_as_file(value, origin)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    value = without_tensor(value)
    if hasattr(value, "__array__") and not isinstance(value, np.generic | Sequence):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        return native(value.copy())  # The dataset may fill the same buffer again.
    return str(value) if isinstance(value, np.str_) else value
