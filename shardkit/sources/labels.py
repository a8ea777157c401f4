"""The field `label`: --label, --one-hot, --classes, and the ids of class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from shardkit.errors import DataError, UsageError
from shardkit.formats.schema import Field
from shardkit.options import SourceOptions
from shardkit.options.parsers import is_range
from shardkit.sources.columns import BadValueError, Column, Mapped, Values, span_of
from shardkit.sources.layout.doubts import report_classes
from shardkit.sources.samples import Listing, Ref, Samples
from shardkit.text import counted, some

_CLASS_ID = Field("label", "number", "int64")
_LABELS_TRIED = 16


@dataclass(frozen=True)
class _ClassIds:
    """Turns a label of the source into its id."""

    where: str
    ids: Mapping[Any, int]

    def __call__(self, label: Any) -> Any:
        label = as_scalar(label)
        if label is None or isinstance(label, BadValueError):
            return label
        if not isinstance(label, str | int | float) or (label not in self.ids and label != -1):
            kind = "ids, since integer labels keep their values" if isinstance(label, int) else "names"
            raise DataError(
                f"{self.where}: the label {label!r} is not among the class {kind}: {some(self.ids)}. "
                "Correct it, or list every class with --classes."
            )
        return self.ids.get(label, -1)


def as_scalar(value: Any) -> Any:
    """A NumPy value of one item as a Python value. Any other is returned as it is."""
    return value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value


def label_columns(listing: Listing, options: SourceOptions) -> list[str]:
    """The fields that --label or --one-hot names, with ranges such as MEL..VASC spelled out."""
    option, known = "--label" if options.label else "--one-hot", listing.field_names()
    renames, names = dict(options.fields or ()), []
    for name in options.label or options.one_hot or ():
        if is_range([name]):
            names += [known[position] for position in span_of(name, known, option, listing.where, "field")]
        else:
            names.append(name if name in known else renames.get(name, name))
    listing.require(names, option)
    if len(set(names)) < len(names):
        raise UsageError(f"{option} names a column twice: {some(names, 20)}. Give each once.")
    return names


def make_label(listing: Listing, samples: Samples, names: list[str], options: SourceOptions) -> Ref | None:
    """The label that --label or --one-hot asks for, or None for a split that lacks those fields."""
    if not all(name in samples.fields for name in names):
        return None
    if options.label and len(names) == 1:
        ref = samples.fields[names[0]]
        first = ref.alone().first()
        if isinstance(first, bool | np.bool_):
            return Ref(Values([int(v) if is_class(v) else v for v in ref.alone().values()], _CLASS_ID))
        return without_unit_axes(ref)
    option = "--label" if options.label else "--one-hot"
    table = np.column_stack([_numbers(listing, name, samples.fields[name], option) for name in names])
    if options.label:
        if (gaps := np.isnan(table).any(axis=1)).any():
            count, origin = counted(int(gaps.sum()), "sample"), samples.origin(int(gaps.argmax()))
            listing.notices.append(f"{count} will have NaN for an empty cell in the label, such as {origin}.")
        with np.errstate(over="ignore"):
            is_exact = np.array_equal(table.astype(np.float32), table, equal_nan=True)
        table = table.astype(np.float32) if is_exact else table
        return Ref(Values(list(table), Field("label", "array", table.dtype.name, table.shape[1:])))
    titles = names if table.shape[1] == len(names) else [str(number) for number in range(table.shape[1])]
    if len(titles) < 2:
        raise UsageError("--one-hot needs a column for each class, such as A,B,C or A..C. For one column, use --label.")
    is_set = np.nan_to_num(table) != 0
    labels: list[Any] = is_set.argmax(axis=1).tolist()
    for row in np.flatnonzero((is_set.sum(axis=1) != 1) | ((table == 1).sum(axis=1) != 1)):
        cells = some([f"{titles[column]}={table[row, column]:g}" for column in np.flatnonzero(is_set[row])]) or "none"
        labels[row] = BadValueError(
            f"exactly one of the --one-hot columns must be 1, but it has {cells} set. Correct the row, leave it out "
            "with --on-error skip, or keep the columns as a vector with --label."
        )
    if titles is names:
        listing.label_names["label"] = names
    return Ref(Values(labels, _CLASS_ID))


def without_unit_axes(label: Ref) -> Ref:
    """A label of shape (1,) as a single value. Lists of which only some have one item stay lists."""
    column = label.alone()
    if not _is_wrapped(first := column.first()) or (column.is_costly and isinstance(first, list)):
        return label
    tried = column.take(np.arange(min(len(column), _LABELS_TRIED))) if column.is_costly else column
    if any(isinstance(value, np.ndarray | list) and not _is_wrapped(value) for value in tried.values()):
        return label
    return label._replace(convert=_unwrap) if column.is_costly else Ref(Mapped(column, _unwrap))


def _is_wrapped(value: Any) -> bool:
    if isinstance(value, list):  # An array of text.
        return len(value) == 1 and isinstance(value[0], str)
    return isinstance(value, np.ndarray) and value.size == 1


def take_word(listing: Listing, options: SourceOptions) -> SourceOptions:
    """Apply `--label FIELD:N`, which cuts a field of text down to its Nth word. Gives the options without the `:N`."""
    match = re.fullmatch(r"(.+):([1-9]\d*)", ",".join(options.label or ()))
    if not match or match[0] in listing.field_names():
        return options
    name, number = match[1], int(match[2])
    listing.require([name], "--label")
    for samples in listing.splits.values():
        if name in samples.fields:
            if not isinstance((column := samples.fields[name].alone()).first(), str):
                raise UsageError(f"--label {match[0]}: the field {name!r} does not hold text. Leave out :{number}.")
            samples.fields[name] = Ref(Values([_word(text, number) for text in column.values()]))
    return replace(options, label=(name,))


def _word(text: Any, number: int) -> Any:
    return next(iter(text.split()[number - 1 :]), None) if isinstance(text, str) else text


def _unwrap(value: Any) -> Any:
    if not _is_wrapped(value):
        return value
    return value[0] if isinstance(value, list) else value.reshape(())[()]


def _numbers(listing: Listing, name: str, ref: Ref, option: str) -> Any:
    refusal = UsageError(f"{option}: the field {name!r} of {listing.where} does not hold numbers. Name ones that do.")
    if isinstance(ref.alone().first(), str):
        raise refusal
    try:
        values = ref.alone().values()
        if bad := [value for value in values if isinstance(value, BadValueError)]:
            raise DataError(f"{option} needs every value of {name!r}. {bad[0]}")
        numbers = np.array([np.nan if value is None else value for value in values], np.float64)
    except (TypeError, ValueError):
        raise refusal from None
    return numbers.reshape(len(numbers), -1)


def is_class(label: Any) -> bool:
    return isinstance(label, str | int | np.integer | np.bool_)


def assign_ids(
    listing: Listing, options: SourceOptions, known: Sequence[str] | None, may_add: bool
) -> list[str] | None:
    """Turn the labels into ids, and return the class names. Those `known` from another dataset keep their ids.

    A `known` of () says that the other dataset's labels are plain integers.
    """
    columns = {
        split: samples.fields["label"].alone() for split, samples in listing.splits.items() if "label" in samples.fields
    }
    first = next((value for value in (column.first() for column in columns.values()) if value is not None), None)
    own = listing.label_names.get("label")
    _report_missing(listing, options, columns, first)
    if not is_class(first) and not (options.classes and isinstance(first, float | np.floating)):
        names = options.classes or own or ()
        fits = isinstance(first, np.ndarray) and first.shape == (len(names),)
        if options.classes and not fits:
            raise UsageError(f"--classes: {listing.where} gives no class labels. Name their field with --label.")
        return list(names if fits else known or ()) or None

    is_text = isinstance(first, str)
    if not is_text and not own and known and (named := _named_by_number(listing, columns, known, options.classes)):
        classes = final_classes(listing, list(named.values()), options.classes, known, may_add)
        ids = {name: number for number, name in enumerate(classes)}
        _replace_labels(listing, columns, {number: ids[name] for number, name in named.items()})
        return classes
    if not is_text and not own:
        if not (own := options.classes or known):
            return None
        _report_number_names(listing, own)
    elif not is_text:
        own = own_or_renamed(own, options.classes)
    is_lazy = bool(own or options.classes) and any(column.is_costly for column in columns.values())
    if is_text and is_lazy:
        own = options.classes or own
    elif is_text:
        columns = {split: Values(column.values()) for split, column in columns.items()}
        is_confirmed = own or options.classes or known is not None
        own = _text_classes(listing, columns, own)
        if not is_confirmed and listing.paths:
            report_classes(listing, own, options)
    classes = final_classes(listing, own or (), options.classes, known, may_add)
    ids = {name: number for number, name in enumerate(classes)}
    plain = _plain_labels(classes, may_add) if known == () and (is_text or not options.classes) else None
    ids = plain or ids
    if is_text:
        _replace_labels(listing, columns, ids)
    else:
        _replace_labels(listing, columns, {number: ids[name] for number, name in enumerate(own or ()) if name in ids})
    return None if plain else classes


def own_or_renamed(own: Sequence[str] | None, given: Sequence[str] | None) -> Sequence[str] | None:
    """The names of a source's ids: its `own`, unless --classes gives other names altogether."""
    if not (own and given and set(given).isdisjoint(own)):
        return own
    if len(given) != len(own):
        raise UsageError(f"--classes gives {len(given)} names for the classes {some(own)}.")
    return given


def _numbers_named(classes: Sequence[str]) -> dict[int, str]:
    """The classes whose names are whole numbers, by that number."""
    return {int(name): name for name in classes if re.fullmatch("-?[0-9]{1,18}", name)}


def _plain_labels(classes: Sequence[str], is_append: bool) -> dict[str, int] | None:
    """The integer that each class's name spells. None if one spells none, or if a new dataset can keep the names."""
    numbers = _numbers_named(classes)
    if len(numbers) < len(classes) or (not is_append and list(numbers) == list(range(len(classes)))):
        return None
    return {name: number for number, name in numbers.items()}


def _named_by_number(
    listing: Listing, columns: Mapping[str, Column], known: Sequence[str], given: Sequence[str] | None
) -> dict[int, str] | None:
    """The class name of each integer label, where those are the `known` classes' names. None where they are ids."""
    names, ids = _numbers_named(known), set(range(len(known)))
    if not names or (list(names) == sorted(ids) and any(column.is_costly for column in columns.values())):
        return None
    values = (as_scalar(value) for column in columns.values() for value in column.values())
    labels = {int(value) for value in values if isinstance(value, int)} - ({-1} - names.keys())
    if labels <= names.keys() and not (given and labels <= ids):
        return {label: names[label] for label in labels}
    if given or len(names) < len(known) or (labels <= ids and labels.isdisjoint(names)):
        return None
    if labels <= ids:
        raise DataError(
            f"{listing.where}: its labels ({some(sorted(labels))}) may be the ids of the classes {some(known)}, or "
            f"their names and a new one. If they are ids, add --classes {','.join(known)}"
        )
    return {label: names.get(label, str(label)) for label in sorted(labels)}


def _report_missing(listing: Listing, options: SourceOptions, columns: Mapping[str, Column], first: Any) -> None:
    if first is None and not any(column.is_costly for column in columns.values()):
        if options.label:
            raise DataError(
                f"{listing.where}: no sample has a value for --label {options.label[0]}. Name another field."
            )
        if columns:
            listing.notices.append(f"{listing.where}: its field label is empty, so no sample will have a label.")
    for split, samples in listing.splits.items():
        present = samples.fields["label"].column.present() if split in columns else None
        if present is not None and present.any():
            count, origin = counted(int((~present).sum()), "sample"), samples.origin(int(present.argmin()))
            listing.notices.append(f"{count} will have no label, such as {origin}.")
    if first is not None and (unlabelled := [split for split in listing.splits if split not in columns]):
        listing.notices.append(f"{listing.where}: the split {some(unlabelled)} has no labels.")


def _report_number_names(listing: Listing, names: Sequence[str]) -> None:
    """Give a notice of class names such as 1,2,3. They look like the labels, but name the labels 0, 1 and 2."""
    ids = {str(number) for number in range(len(names))}
    for number, name in enumerate(names):
        if name in ids and name != str(number):
            listing.notices.append(
                f"{listing.where}: integer labels keep their values, so the class named {name!r} is the label "
                f"{number}, not {name}. To map labels by name, save them as text."
            )
            return


def _text_classes(listing: Listing, columns: Mapping[str, Column], own: Sequence[str] | None) -> list[str]:
    """The classes of text labels: the source's `own` names first, and then the others in sorted order."""
    present: dict[str, set[str]] = {}
    for split, column in columns.items():
        if odd := [value for value in column.values() if not isinstance(value, str | BadValueError | None)]:
            raise DataError(f"{listing.where}: some labels are text and others not ({odd[0]!r}). Make them all alike.")
        present[split] = {value for value in set(column.values()) if isinstance(value, str)}
    used = {name for names in present.values() for name in names}
    spellings = Counter(map(plain_spelling, used))
    if alike := sorted(name for name in used if spellings[plain_spelling(name)] > 1):
        listing.notices.append(
            f"{listing.where}: these near-equal names are separate classes: {some([*map(ascii, alike)])}."
        )
    for split, names in present.items():
        if names and (missing := sorted(used - names)):
            listing.notices.append(f"{listing.where}: the split {split} has no samples of the class {some(missing)}.")
    return [*own, *sorted(used - set(own))] if own else sorted({*used, *listing.empty_classes})


def told_apart(names: Mapping[int, str]) -> dict[int, str]:
    """Class names by id. A name that two classes share, as ImageNet's cranes do, is followed by its id."""
    uses = Counter(names.values())
    return {number: name if uses[name] == 1 else f"{name} ({number})" for number, name in names.items()}


def plain_spelling(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(" .")


def final_classes(
    listing: Listing, own: Sequence[str], given: Sequence[str] | None, known: Sequence[str] | None, may_add: bool
) -> list[str]:
    """The class names by id: those `known` from another dataset, in the order `given` by --classes, or as `own`."""
    empty, listed = set(listing.empty_classes), set(given or ())
    needed = [name for name in own if name not in empty]
    if given and (unlisted := [name for name in needed if name not in listed]):
        raise DataError(
            f"{listing.where}: it has the class {some(unlisted)}, which --classes does not list ({some(given)}). "
            "List every class."
        )
    if not known:
        return list(given or own)
    old = set(known)
    new = [name for name in given or needed if name not in old]
    if new and not may_add:
        raise DataError(
            f"{listing.where}: it has the class {some(new)}, which the other dataset lacks (it has {some(known)}). "
            "Rename it, or convert both with --classes listing them all."
        )
    return [*known, *new]


def _replace_labels(listing: Listing, columns: Mapping[str, Column], ids: Mapping[Any, int]) -> None:
    to_id = _ClassIds(listing.where, ids)
    for split, column in columns.items():
        samples = listing.splits[split]
        if column.is_costly:
            label = samples.fields["label"]._replace(convert=to_id)
        else:
            values = column.values()
            convert = cache(to_id.__call__) if set(map(type, values)) <= {int, str} else to_id  # Few of them differ.
            label = Ref(Values(list(map(convert, values)), _CLASS_ID))
        samples.fields["label"] = label
