"""`MixUp` and `CutMix`, which mix the samples of a finished batch of NumPy arrays or torch tensors."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from shardkit.errors import UsageError, whole_number
from shardkit.formats.schema import Field

Values = dict[str, Any]
Partners = list[int] | None
"""The row with which each is mixed. None is the row before it, for all."""


class BatchFacts(NamedTuple):
    """What a Loader knows of the batch that its `batch_transform` is working on."""

    fields: Mapping[str, Field]
    classes: int
    has_fillers: bool


_BY_NAME = {name: Field(name, "array", role="image") for name in ("image", "video", "pixel_values")}
_UNKNOWN = BatchFacts({}, 0, True)
CURRENT_BATCH = ContextVar("batch", default=_UNKNOWN)
"""Kept beside the batch, which stays a plain dict, as JAX needs, and may be rebuilt by the user's function."""


class _Mixing(ABC):
    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        labels_getter: str | Callable[[Values], Any] = "default",
    ) -> None:
        if not (isinstance(alpha, int | float | np.number) and 0 < alpha < math.inf):
            raise UsageError(f"alpha cannot be {alpha!r}. Give a number above 0.")
        if not (isinstance(labels_getter, str) or callable(labels_getter)):
            raise UsageError(f"labels_getter must be a key of the batch or a function of it, not {labels_getter!r}.")
        self.alpha, self.labels_getter = float(alpha), labels_getter
        self.num_classes = None if num_classes is None else whole_number("num_classes", num_classes)

    def __call__(self, batch: Mapping[str, Any], rng: np.random.Generator) -> Values:
        if getattr(batch, "origin", None):
            raise self._error("mixes the samples of a batch. Pass it as batch_transform=")
        facts, result = CURRENT_BATCH.get(), dict(batch)
        fields = {**_BY_NAME, **facts.fields}
        label = self._label_key(result, fields)
        inputs = self._inputs({name: value for name, value in batch.items() if name != label}, fields)
        partners = _partners(result, [*inputs, label], facts.has_fillers)
        mixed, share = self._mix(inputs, fields, partners, rng)
        result |= mixed
        for key in (f"{name}_length" for name in inputs):
            if key in batch:  # A mixed clip has real frames for as long as either has.
                own, other = batch[key], _of_partners(batch[key], partners)
                result[key] = own + (other - own).clip(0)
        if label is not None:
            classes = self.num_classes or (facts.classes if label == "label" else 0)
            result[label] = _blended(self._as_shares(batch[label], classes), partners, share)
        return result

    @abstractmethod
    def _takes(self, field: Field) -> bool:
        """Whether a field with a role can be mixed."""

    @abstractmethod
    def _mix(
        self, inputs: Values, fields: Mapping[str, Field], partners: Partners, rng: np.random.Generator
    ) -> tuple[Values, float]:
        """The mixed inputs, and the share that each sample has kept of itself."""

    def _error(self, text: str) -> UsageError:
        return UsageError(f"{type(self).__name__} {text}.")

    def _label_key(self, batch: Values, fields: Mapping[str, Field]) -> str | None:
        """Where the labels are. None if masks or the like take their place."""
        if callable(self.labels_getter):
            labels = self.labels_getter(batch)
            keys = [key for key, value in batch.items() if value is labels]
        else:
            wanted = ("label", "labels") if self.labels_getter == "default" else (self.labels_getter,)
            keys = [key for key in wanted if key in batch]
        has_targets = any(field.role and not field.is_image for key, field in fields.items() if key in batch)
        if not keys and has_targets and self.labels_getter == "default":
            return None
        if not keys:
            raise self._error(f"finds no labels among {', '.join(batch)}. Give their key as labels_getter=")
        if getattr(batch[keys[0]], "ndim", 0) not in (1, 2) or f"{keys[0]}_length" in batch:
            raise self._error(f"needs a class id, or a value for each class, in every row of {keys[0]!r}")
        return keys[0]

    def _inputs(self, batch: Values, fields: Mapping[str, Field]) -> Values:
        """The values to mix. Whatever else may describe the pixels would become wrong, and is refused."""
        inputs = {name: value for name, value in batch.items() if name in fields and self._takes(fields[name])}
        if not any(fields[name].is_image for name in inputs):
            plain = (name for name in batch if name not in fields or not fields[name].role)
            inputs = {name: batch[name] for name in plain if _is_float(batch[name]) and batch[name].ndim > 1}
        for name, value in batch.items():
            axes = getattr(value[0], "ndim", 0) + 1 if isinstance(value, list) else getattr(value, "ndim", 0)
            has_role = name in fields and fields[name].role
            if name in inputs and isinstance(value, list):
                raise self._error(f"needs {name!r} in one size. Resize it in a transform, and leave out ragged=")
            if name not in inputs and (has_role or axes > 2 or (axes == 2 and "box" in name)):
                raise self._error(
                    f"cannot mix {name!r}, which would then not fit its image. "
                    "Leave it out with fields=, or take it out of the batch first"
                )
        if not inputs:
            raise self._error("finds no image and no array of floats. Convert with --image FIELD, or pass dtype=")
        return inputs

    def _as_shares(self, labels: Any, classes: int) -> Any:
        """Class ids as one-hot rows. Other labels stay as they are."""
        if labels.ndim == 2 and self.num_classes not in (None, labels.shape[1]):
            raise self._error(f"has num_classes={self.num_classes}, but the labels have {labels.shape[1]} columns")
        if _is_float(labels):
            return labels
        is_here = str(getattr(labels, "device", "cpu")) == "cpu"  # Looking at values on a GPU would wait for it.
        if labels.ndim == 2:
            if labels.max() > 1 if is_here else classes > 2 and labels.shape[1] != classes:
                raise self._error(
                    "cannot blend rows of class ids, such as those of windows(). Keep one id for each sample in a "
                    "transform, or make the labels floats if they are amounts"
                )
            return labels
        if not classes:
            raise self._error("cannot tell the number of classes from the dataset. Give num_classes=")
        if is_here and not 0 <= labels.min() <= labels.max() < classes:  # On a GPU, `one_hot` checks them.
            span = f"{int(labels.min())} to {int(labels.max())}"
            raise self._error(f"has {classes} classes, but the labels run from {span}. Correct them or num_classes=")
        if _is_tensor(labels):
            return sys.modules["torch"].nn.functional.one_hot(labels.long(), classes)
        return labels[:, None] == np.arange(classes)


class MixUp(_Mixing):
    """Blend each image and label with those before it in the batch, by one share drawn from Beta(alpha, alpha)."""

    def _takes(self, field: Field) -> bool:
        return field.is_image

    def _mix(
        self, inputs: Values, fields: Mapping[str, Field], partners: Partners, rng: np.random.Generator
    ) -> tuple[Values, float]:
        share = float(rng.beta(self.alpha, self.alpha))
        return {name: _blended(value, partners, share) for name, value in inputs.items()}, share


class CutMix(_Mixing):
    """Paste one random rectangle into each image and mask from those before it, and blend the labels by its area."""

    def _takes(self, field: Field) -> bool:
        return field.is_image or field.role == "mask"

    def _mix(
        self, inputs: Values, fields: Mapping[str, Field], partners: Partners, rng: np.random.Generator
    ) -> tuple[Values, float]:
        if not all(name in fields and fields[name].is_grid for name in inputs):
            raise self._error("finds no image. Convert with --image FIELD")
        axes = {name: _height_axis(value, fields[name]) for name, value in inputs.items()}
        sizes = {name: tuple(inputs[name].shape[axis : axis + 2]) for name, axis in axes.items()}
        if len(set(sizes.values())) > 1:
            raise self._error(f"needs images and masks of one size, not {sizes}")
        height, width = next(iter(sizes.values()))
        half = 0.5 * math.sqrt(1 - rng.beta(self.alpha, self.alpha))
        columns, rows = (_around(int(rng.integers(side)), int(half * side), side) for side in (width, height))
        mixed = {}
        for name, value in inputs.items():
            box = (*[slice(None)] * axes[name], rows, columns)
            mixed[name] = value.clone() if _is_tensor(value) else np.array(value)
            mixed[name][box] = _of_partners(value[box], partners)
        return mixed, 1 - (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width)


def _around(centre: int, reach: int, side: int) -> slice:
    return slice(max(centre - reach, 0), min(centre + reach, side))


def _height_axis(value: Any, field: Field) -> int:
    """Tensors have their channels first and arrays last, unless the shape fits only the other layout."""
    if not field.is_image:
        return value.ndim - 2
    counts = field.shape[-1:] if field.shape[-1:] not in ((), (None,)) else (1, 3)
    fits_first, fits_last = value.shape[1 if field.axes == "dhwc" else -3] in counts, value.shape[-1] in counts
    is_first = _is_tensor(value) if fits_first == fits_last else fits_first
    return value.ndim - (2 if is_first else 3)


def _partners(batch: Values, names: list[str | None], has_fillers: bool) -> Partners:
    """Fillers, and samples that lack one of these values, are their own partners and nobody else's."""
    marks = [batch[key].tolist() for name in names if (key := f"{name}_present") in batch]
    if has_fillers and "__index__" in batch:
        marks.append((batch["__index__"] >= 0).tolist())
    if not marks:
        return None
    partners, whole = np.arange(len(marks[0])), np.flatnonzero(np.all(marks, axis=0))
    partners[whole] = np.roll(whole, 1)
    return partners.tolist()


def _of_partners(value: Any, partners: Partners) -> Any:
    if partners is not None:
        return value[partners]
    return value.roll(1, 0) if _is_tensor(value) else np.roll(value, 1, 0)


def _blended(value: Any, partners: Partners, share: float) -> Any:
    if not _is_float(value):
        value = value.float() if _is_tensor(value) else value.astype(np.float32)
    result = _of_partners(value, partners)
    result *= 1 - share
    result += value * share
    return result


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "permute")


def _is_float(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", ""))
