"""Which fields and samples are kept, and in which split: --fields, --only, --split and --split-by."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DataError, UsageError
from shardkit.options import SourceOptions
from shardkit.options.parsers import RefusalError, is_folder_name, pairs
from shardkit.sources import files
from shardkit.sources.columns import BadValueError, Numbers
from shardkit.sources.files import WINDOWS_1252, base_name, decode_text
from shardkit.sources.kinds import Kinds
from shardkit.sources.labels import as_scalar, is_class, label_columns, make_label, without_unit_axes
from shardkit.sources.layout.splits import purpose
from shardkit.sources.samples import Listing, Samples
from shardkit.storage.names import natural_key
from shardkit.text import Notices, counted, some

_MOST_SPLITS = 1000
_NUMBER_RANGE = re.compile(r"([0-9]{1,6})\.\.([0-9]{1,6})")


def choose_fields(listing: Listing, options: SourceOptions) -> None:
    """Make `label` from the fields that --label or --one-hot names, and apply --fields."""
    sources = label_columns(listing, options)
    own_columns, listing.label_columns = listing.label_columns, sources if options.label and len(sources) > 1 else ()
    known = listing.field_names()
    chosen = options.fields or [(name, name) for name in known if name not in sources]
    listing.require((old for new, old in chosen if not (sources and new == old == "label")), "--fields")
    if sources and "label" in known and "label" not in sources and not options.fields:
        listing.notices.append(f"{listing.where}: its own field label is replaced. --fields NAME=label keeps it.")
    own_names, listing.label_names = listing.label_names, {}
    source = (sources[0] if options.label and len(sources) == 1 else "") if sources else dict(chosen).get("label", "")
    if source in own_names:
        listing.label_names["label"] = own_names[source]
    if source != "label":
        listing.empty_classes = ()
    else:
        listing.label_columns = own_columns

    for split, samples in listing.splits.items():
        fields = {new: samples.fields[old] for new, old in chosen if old in samples.fields}
        if sources:
            fields.pop("label", None)
            if label := make_label(listing, samples, sources, options):
                fields["label"] = label
        elif "label" in fields:
            fields["label"] = without_unit_axes(fields["label"])
        open_ended = None if options.fields else samples.open_ended
        listing.splits[split] = replace(samples, fields=fields, open_ended=open_ended)


def read_name_lists(given: Mapping[str, Any], notices: Notices | None = None) -> dict[str, Any]:
    """The options that the user gave, with a file given to --only or --classes replaced by its lines.

    A range of numbers given to --classes, such as 0..999, is spelled out.
    """
    options, only, classes = dict(given), given.get("only"), given.get("classes")
    if isinstance(classes, os.PathLike) or (isinstance(classes, str) and _names_file(classes)):
        options["classes"] = _lines(os.fsdecode(classes), "--classes", notices)
    elif isinstance(classes, str) and (ends := _NUMBER_RANGE.fullmatch(classes)):
        options["classes"] = [f"{number:0{len(ends[1])}}" for number in range(int(ends[1]), int(ends[2]) + 1)]
    if isinstance(only, str | os.PathLike):
        options["only"] = _lines(os.fsdecode(only), "--only", notices)
    return options


def _names_file(text: str) -> bool:
    """Whether the text is meant as a path, rather than as names with commas between them."""
    return text.lower().endswith(".txt") or files.is_file(text)


def _lines(path: str, option: str, notices: Notices | None) -> list[str]:
    advice = f"{option} takes a text file with one name on each line."
    if not files.is_file(path):
        raise UsageError(f"{path}: there is no such file. {advice}")
    text, encoding = decode_text(files.read(path), path)
    if notices:
        for notice in files.encoding_notices(text, encoding, path):
            notices.add(notice)
    lines = [line.strip() for line in text.replace("\r", "\n").split("\n") if line.strip()]
    if not lines:
        raise UsageError(f"{path}: the file is empty. {advice}")
    return lines


def aliases(name: str, kinds: Kinds) -> tuple[str, ...]:
    """The ways in which a list may give a sample: its name or its file's, with or without extension."""
    name = name.replace("\\", "/").removeprefix("./")
    bare = kinds.bare(name)
    forms = name, bare, base_name(name), base_name(bare)
    if name.isascii():
        return forms
    # A list that `ls` wrote holds each name's own bytes. If any are not UTF-8, all of it is read as Windows-1252.
    return *forms, *(form.encode(errors="surrogateescape").decode(WINDOWS_1252, "replace") for form in forms)


def listed_names(lines: Sequence[str], kinds: Kinds) -> set[str]:
    """The names in an --only list. A line may go on after a file's name, as in `run/a.avi 3`."""
    starts = (line.rsplit(maxsplit=1)[0] for line in lines)
    return {
        aliases(start if kinds.is_sample(start) and not kinds.is_sample(line) else line, kinds)[0]
        for start, line in zip(starts, lines, strict=True)
    }


def choose_samples(listing: Listing, wanted: tuple[str, ...], kinds: Kinds) -> None:
    """Keep the samples that --only lists."""
    entries = listed_names(wanted, kinds)
    exact = {name for samples in listing.splits.values() for name in samples.names.values() if name in entries}
    loose, matched = entries - exact, set(exact)
    for split, samples in list(listing.splits.items()):
        numbers = []
        for number, name in enumerate(samples.names.values()):
            hits = loose.intersection(aliases(name, kinds)) if loose else set()
            if hits or name in exact:
                numbers.append(number)
                matched |= hits
        if numbers:
            listing.splits[split] = samples.take(np.array(numbers, np.int64))
        else:
            del listing.splits[split]
        example = samples.name(0)
    if unknown := sorted(entries - matched):
        raise DataError(
            f"--only lists {counted(len(unknown), 'sample')} that {listing.where} does not have: {some(unknown)}. "
            f"Give names such as {example}, or their stems."
        )


def split_names(listing: Listing, options: SourceOptions) -> tuple[SourceOptions, dict[str, str]]:
    """Take `--split-by FIELD:0=train,1=val` apart: the options with the field alone, and each value's split."""
    field, colon, names = (options.split_by or "").rpartition(":")
    if not (colon and "=" in names) or options.split_by in listing.field_names():
        return options, {}
    try:
        return replace(options, split_by=field), dict(pairs.convert(names))
    except (ValueError, RefusalError):
        raise UsageError(
            f"--split-by cannot be {options.split_by!r}. Name each value once, as in {field}:0=train,1=val."
        ) from None


def split_keys(listing: Listing, options: SourceOptions, renames: Mapping[str, str]) -> dict[str, dict[int, Any]]:
    """For each split, the value of --split-by or --group-by by row. Call it before --fields can drop that field."""
    name = options.split_by or options.group_by
    if not name:
        return {}
    name = name if name in listing.field_names() else dict(options.fields or ()).get(name, name)
    option = "--split-by" if options.split_by else "--group-by"
    listing.require([name], option)
    keys = {}
    for split, samples in listing.splits.items():
        if name in samples.fields:
            column = samples.fields[name].alone()
            _key(column.first(), name, option)  # Refuses images before they are all read.
            values = [_key(value, name, option) for value in column.values()]
            if renames:
                if unnamed := sorted({str(value) for value in values if value is not None} - renames.keys()):
                    raise UsageError(f"--split-by: {name} also has the value {some(unnamed)}. Give it a split too.")
                values = [renames.get(str(value)) for value in values]
            keys[split] = dict(zip(samples.rows.tolist(), values, strict=True))
    return keys


def _key(value: Any, name: str, option: str) -> Any:
    if isinstance(value, BadValueError):
        raise DataError(f"{option} needs every value of {name!r}. {value}")
    value = as_scalar(value)
    if not isinstance(value, str | bytes | int | float | None):
        raise UsageError(f"{option}: the field {name!r} does not hold one text or number for each sample.")
    if isinstance(value, float):
        return int(value) if value.is_integer() else None if np.isnan(value) else value
    return value


def divide(listing: Listing, options: SourceOptions, keys: dict[str, dict[int, Any]]) -> None:
    """Apply --split or --split-by to the source's only split, or to its training split."""
    option = "--split" if options.split else "--split-by"
    training = sorted((name for name in listing.splits if purpose(name) == "train"), key=len)
    target = next(iter(listing.splits if len(listing.splits) == 1 else training), None)
    if target is None or (options.split_by and len(listing.splits) > 1):
        raise UsageError(
            f"{option}: {listing.where} already has the splits {some(listing.splits)}. Convert one of them."
        )
    samples = listing.splits.pop(target)
    values = [keys[target][row] for row in samples.rows.tolist()] if target in keys else None
    if options.split:
        names = [name for name, _ in options.split]
        chosen = _draw(samples, np.array([share for _, share in options.split]), values, options.seed)
    else:
        names, chosen = _by_value(samples, values or [], options.split_by or "")
    if taken := [name for name in names if name.lower() in map(str.lower, listing.splits)]:
        raise UsageError(f"{option}: {listing.where} already has the split {some(taken)}. Choose another name.")
    if empty := [name for number, name in enumerate(names) if not (chosen == number).any()]:
        count = counted(len(samples), "sample") if values is None else counted(len(set(values)), "group")
        raise DataError(
            f"--split: {listing.where} has only {count}, which leaves {some(empty)} empty. Raise its share."
        )
    listing.splits = {name: samples.take(np.flatnonzero(chosen == n)) for n, name in enumerate(names)} | listing.splits


def _by_value(samples: Samples, values: list[Any], field: str) -> tuple[list[str], Numbers]:
    if None in values:
        raise DataError(f"{samples.origin(values.index(None))}: {field} is empty, so it is in no split. Fill it in.")
    texts = [str(value) for value in values]
    spellings: dict[str, str] = {}
    for text in texts:  # Train and train would be one folder on many file systems.
        spellings.setdefault(text.lower(), text)
    names = sorted(spellings.values(), key=natural_key)
    if len(names) > _MOST_SPLITS:
        raise UsageError(
            f"--split-by: {field} has {len(names):,} values. To keep them apart, use --split and --group-by."
        )
    if unusable := [name for name in names if not is_folder_name(name)]:
        origin = samples.origin(texts.index(unusable[0]))
        raise DataError(f"{origin}: {unusable[0]!r} cannot name a split's folder. Use a plain name such as train.")
    numbers = {name.lower(): number for number, name in enumerate(names)}
    return names, np.array([numbers[text.lower()] for text in texts], np.int64)


def _codes(values: Sequence[Any]) -> Numbers:
    codes: dict[Any, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values], np.int64)


def _draw(samples: Samples, shares: NDArray[np.float64], groups: list[Any] | None, seed: int) -> Numbers:
    """Each sample's split, such that each class is divided in the same shares."""
    shares = shares / shares.sum()
    column = samples.fields["label"].alone() if "label" in samples.fields else None
    labels = column.values() if column and is_class(column.first()) else [None] * len(samples)
    classes = _codes([label if is_class(label) else None for label in labels])
    generator = np.random.default_rng(seed)
    if groups is not None:
        codes = _codes([(number,) if group is None else group for number, group in enumerate(groups)])
        return _draw_groups(classes, codes, shares, generator)
    counts = np.floor(shares * len(samples) + 1e-9).astype(np.int64)
    counts[np.argsort(counts - shares * len(samples), kind="stable")[: len(samples) - counts.sum()]] += 1
    # Spread each split evenly along the samples, which are sorted by class and shuffled within it.
    marks = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    chosen = np.empty(len(samples), np.int64)
    order = np.lexsort((generator.random(len(samples)), classes))
    chosen[order] = np.repeat(np.arange(len(counts)), counts)[np.argsort(marks, kind="stable")]
    return chosen


def _draw_groups(classes: Numbers, groups: Numbers, shares: NDArray[np.float64], generator: Any) -> Numbers:
    """Give each group, the largest first, to the split that is furthest from its share of the group's classes."""
    sizes = np.bincount(groups)
    members = np.split(classes[np.argsort(groups, kind="stable")], np.cumsum(sizes)[:-1])
    wanted = np.outer(np.bincount(classes), shares)
    held = np.zeros_like(wanted)
    chosen = np.empty(len(sizes), np.int64)
    # Sizes get random noise, so that the seed matters even where no two groups are of one size.
    for group in np.argsort(-sizes * (1 + generator.random(len(sizes))), kind="stable"):
        present, counts = np.unique(members[group], return_counts=True)
        chosen[group] = (counts @ ((held[present] + counts[:, None] / 2) / wanted[present])).argmin()
        held[present, chosen[group]] += counts
    for split in range(len(shares)):
        spare = np.flatnonzero(np.bincount(chosen)[chosen] > 1)
        if split not in chosen and len(spare):
            chosen[spare[sizes[spare].argmin()]] = split
    return chosen[groups]
