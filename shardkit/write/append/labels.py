"""Keeps a source's labels in step with those of the dataset that it is appended to, or is converted like."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardkit.errors import UsageError
from shardkit.formats.manifest import Manifest, label_order
from shardkit.options import OPTIONS, SourceOptions
from shardkit.options.parsers import is_range
from shardkit.read.stored import StoredDataset
from shardkit.sources.samples import Listing
from shardkit.text import some


def known_classes(manifests: Iterable[Manifest], classes: Sequence[str] | None) -> Sequence[str] | None:
    """`classes`, or none at all if the datasets' labels are plain integers. None if neither holds."""
    labels = [field for manifest in manifests for field in manifest.fields if field.name == "label"]
    return classes or (
        () if any(field.kind == "number" and field.numpy_dtype.kind in "iu" for field in labels) else None
    )


def order_for_append(
    manifests: Sequence[Manifest], given: Mapping[str, Any]
) -> tuple[tuple[str, ...] | None, Mapping[str, Any]]:
    """The label's columns, and the given options less a --label that only spells those columns out."""
    order, stored = label_order(manifests), manifests[0].writes[0]["options"].get("label") or ()
    spelled = OPTIONS["label"].parse(given["label"]) if "label" in given else ()
    if not order and is_range(stored) and spelled and not is_range(spelled):
        ends = [end.lower() for name in stored for end in name.split("..")]
        order = spelled if [name.lower() for name in spelled if name.lower() in ends] == ends else None
    if order and _folded(spelled) == _folded(order):
        given = {name: value for name, value in given.items() if name != "label"}
    return order, given


def classes_are_folders(dataset: StoredDataset) -> bool:
    """Whether the dataset's labels came from folders that are named with numbers, and not from integers."""
    classes, first = dataset.classes or (), dataset.select(slice(1))
    if not (len(dataset) and "label" in dataset.fields and classes and all(name.isdecimal() for name in classes)):
        return False
    label = first.column("label").tolist()[0]
    return isinstance(label, int) and classes[label] in first.names[0].split("/")[:-1]


def listed_like(like: Manifest, options: SourceOptions, list_with: Callable[[SourceOptions], Listing]) -> Listing:
    """List a source with the columns of its label vector in the order that they have in the --like dataset."""
    listing, order = list_with(options), label_order([like])
    own = listing.label_columns
    if not own or (order and [name.lower() for name in own] == [name.lower() for name in order]):
        return listing
    if order and _folded(own) == _folded(order):
        return list_with(replace(options, label=order))
    if order and not set(_folded(own)).isdisjoint(_folded(order)):
        raise UsageError(
            f"{listing.where}: its label has the columns {some(own, 20)}, and that of the --like dataset has others. "
            f"Give --label {','.join(order)}"
        )
    if order or is_range(like.writes[0]["options"].get("label")):
        listing.notices.append(
            f"{listing.where}: the --like dataset does not name these label columns, so they keep this order: "
            f"{some(own, 20)}. For another order, name them one by one in --label."
        )
    return listing


def _folded(names: Iterable[str]) -> list[str]:
    return sorted(name.lower() for name in names)
