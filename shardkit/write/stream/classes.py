"""The classes of a stream, and the ids that its labels get."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from shardkit.errors import BadSampleError, DataError, UsageError
from shardkit.formats.roles import CLASS_WORD, PER_BOX
from shardkit.text import some
from shardkit.write.append.labels import known_classes
from shardkit.write.recipe.values import located
from shardkit.write.request import Request
from shardkit.write.stream.items import Item


class Classes:
    """Turns each sample's label into an id. In samples without a label, the classes are those of the boxes."""

    def __init__(self, request: Request, given: Sequence[str] | None, varying: Collection[str]) -> None:
        """`given` are the classes that the caller lists."""
        out, like, pixels = request.out, request.like, request.options.pixels
        other = out.datasets[""] if request.appending else like
        known = known_classes([other], out.known_classes() if request.appending else other.classes) if other else None
        self._given, self._are_plain = given or (), known == ()
        self._may_grow = not (given or like)
        self.ids = {name: number for number, name in enumerate(dict.fromkeys([*(known or ()), *self._given]))}
        if (new := list(self.ids)[len(known or ()) :]) and known is not None and (like or self._are_plain):
            raise UsageError(f"classes= lists {some(new)}, which the other dataset lacks. Leave the option out.")
        self.are_settled = bool(self.ids) or self._are_plain
        """Whether the ids stand. If not, text labels are numbered as they come, until `sort` is called."""
        self._is_text: bool | None = None
        self._may_be_vector = "label" in varying
        fields = {field.name: field.role for field in other.fields} if other else {}
        per_box = [name for name, role in fields.items() if role == PER_BOX.name]
        per_box += ["box_labels", *pixels.per_box] if pixels.boxes else []
        named = [other.class_field] if other and other.classes else list(filter(CLASS_WORD.search, per_box))
        self._box_fields = [name for name in named if name in per_box] if self.ids else []
        """The fields that may hold the class of each box."""

    def number(self, item: Item) -> None:
        """Replace the item's label, or the labels of its boxes, with ids."""
        sample = item.sample
        if "label" in sample and "label" not in self._box_fields:
            self._box_fields = []
        name = next((name for name in self._box_fields if name in sample), "label")
        if (label := sample.get(name)) is None:
            return
        try:
            if name in self._box_fields:
                each = label if isinstance(label, list) else np.ravel(label).tolist()
                sample[name] = np.array(list(map(self._id_of, each)), np.int64)
            elif isinstance(label, np.ndarray) and label.size == 1 and not self._may_be_vector:
                sample[name] = self._id_of(label.reshape(())[()])
            else:
                sample[name] = self._id_of(label)
        except DataError as error:
            raise located(error, item.origin, name, None) from None

    def _id_of(self, label: Any) -> Any:
        if isinstance(label, bytes) and self._given:  # As TensorFlow gives text.
            label = label.decode(errors="surrogateescape")
        is_text = isinstance(label, str)
        if (is_text and self._are_plain) or (not self.are_settled and self._is_text not in (None, is_text)):
            raise DataError(f"it holds {label!r}, but some labels are text and others not. Make them all alike.")
        self._is_text = is_text
        if is_text and (self._may_grow or label in self.ids):
            return self.ids.setdefault(str(label), len(self.ids))
        names = self._given or self.ids
        if not self.ids or (isinstance(label, np.ndarray) and label.shape == (len(self.ids),)):
            return label
        is_number = isinstance(label, int | float | np.integer | np.floating | np.bool_)
        if is_number and -1 <= label < len(names) and label == int(label):
            return self.ids[self._given[int(label)]] if self._given and label >= 0 else int(label)
        raise (BadSampleError if self._box_fields else DataError)(  # As with any source, a bad box may be skipped.
            f"{label!r} is neither the name nor the id of a class ({some(names)}). Correct it, or list every class "
            "in classes=."
        )

    def sort(self) -> list[int]:
        """Number the classes in the order of their names, as for any source. Returns the new id for each old one."""
        before, self.ids = self.ids, {name: number for number, name in enumerate(sorted(self.ids))}
        return [self.ids[name] for name in before]
