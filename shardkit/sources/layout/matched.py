"""Patterns as a source: the matching files, with the splits, classes and fields that their paths spell out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shardkit.errors import DataError, UsageError
from shardkit.options import SourceOptions
from shardkit.options.parsers import is_folder_name
from shardkit.sources import files
from shardkit.sources.columns import Values, pick
from shardkit.sources.kinds import Kinds, SourceKind
from shardkit.sources.layout.caller import caller
from shardkit.sources.layout.doubts import report_splits_in_names
from shardkit.sources.layout.folders import add_groups, frames_by_folder, keep_kind, main_kind
from shardkit.sources.layout.guess import FileGroup
from shardkit.sources.layout.patterns import Matches, Pattern
from shardkit.sources.layout.sidecars import without_sidecars
from shardkit.sources.layout.splits import beside_split_word, have_several_purposes, nested
from shardkit.sources.samples import Listing, Ref
from shardkit.sources.shards.paths import is_shard_name
from shardkit.storage.store import Tree
from shardkit.text import counted, left_out, some

_MOST_FOLDERS_NAMED = 64


@dataclass
class Matched(Listing):
    """A listing of the files that patterns match."""

    values: dict[str, dict[str, list[str | None]]] = field(default_factory=dict)
    """For each split and each {name} but {split}, its text in each sample's path."""
    root: str = ""
    missed: list[str] = field(default_factory=list)
    """In a join, the names of like files beside the matches. They may be another side's."""


def pattern_names(listing: Listing) -> list[str]:
    """The {names} that a listing's paths give, but for {split}."""
    return [name for values in listing.values.values() for name in values] if isinstance(listing, Matched) else []


def list_patterns(texts: Sequence[str], options: SourceOptions, kinds: Kinds, in_join: bool) -> Listing:
    patterns = [Pattern.parse(text) for text in texts]
    found = Matches.under(patterns, kinds.of)
    with caller().progress("Listing", None, lambda: len(found.names)):
        found.add_all(patterns)
    listing = Matched(
        some([str(pattern) for pattern in patterns], 3), _paths_read(found), notices=found.notices, root=found.root
    )
    tree = Tree(found.root, without_sidecars(found.names, options))
    kind = main_kind(tree, options, kinds)
    if (not kind or kind.list_folder) and (shards := [name for name in tree.names if is_shard_name(name)]):
        kind, names = kinds["shards"], shards
    elif not kind and (claimant := _claimant(tree, kinds)):
        kind, names = claimant, tree.names
    else:
        kind, names = keep_kind(tree, kind, kinds, listing.notices)
    _report_left_out(listing, found, kind, options, kinds, in_join)
    if "split" not in found.values and not in_join:
        _report_united_splits(listing, patterns, found)

    frames = frames_by_folder(found.root, names, listing.notices) if options.frames and kind.is_picture else None
    groups = _groups(listing, found, names, frames)
    if kind.list_paths:
        return _list_whole(listing, found.root, groups, kind, options, kinds)
    listing.values = {split: dict(group.values) for split, group in groups.items()}
    if "id" not in options.named_fields():  # It would repeat the sample's name.
        for group in groups.values():
            group.values.pop("id", None)
    add_groups(listing, found.root, groups, frames, kind, options)
    return listing


def _claimant(tree: Tree, kinds: Kinds) -> SourceKind | None:
    """The kind that takes these files when they are given by name, as tables take train.txt."""
    paths = [files.join(tree.root, name) for name in tree.names]
    claimants = (kind for kind in kinds.values() if paths and kind.claims_paths and kind.claims_paths(paths, kinds))
    return next(claimants, None)


def _paths_read(found: Matches) -> list[str]:
    """The first entries of the root that hold matches. Not the root itself, since OUT may lie beside them."""
    tops = dict.fromkeys(name.partition("/")[0] for name in found.names[:: 1 + len(found.names) // 100_000])
    return [files.join(found.root, top) for top in list(tops)[:_MOST_FOLDERS_NAMED]]


def _report_left_out(
    listing: Matched, found: Matches, kind: SourceKind, options: SourceOptions, kinds: Kinds, in_join: bool
) -> None:
    if found.barren:
        used = {name[:at] for name in found.names for at in set(map(len, found.barren)) if name[at : at + 1] == "/"}
        used |= {name for name in found.barren if files.join(found.root, name) == files.absolute(caller().out)}
        if barren := [name for name in dict.fromkeys(found.barren) if name not in used]:
            listing.notices.append(f"{listing.where}: left out folders in which nothing matches: {some(barren)}.")
    if in_join and not caller().sources[0].startswith(f"{caller().side}="):
        return  # A sample that lacks its partner is an error.
    missed = [name for name in without_sidecars(found.missed, options) if kinds.of(name) is kind]
    if in_join:
        listing.missed = missed
    elif missed and (rest := sorted(set(missed).difference(found.names))):
        listing.notices.append(left_out(listing.where, rest, "file", "not matching"))


def _report_united_splits(listing: Listing, patterns: list[Pattern], found: Matches) -> None:
    """Give a notice where a wildcard unites the folders train and test."""
    parts, folders = patterns[0].parts, {name.rpartition("/")[0] for name in found.names}
    if not found.values and folders == {""}:
        report_splits_in_names(found.root, found.names, listing.notices)
    starts = [pattern.root[len(found.root) :].strip("/") for pattern in patterns]
    if have_several_purposes(starts) and not any("/" in start or beside_split_word(start) for start in starts):
        _report_united(listing, starts, [Pattern(found.root, ["{split}", *pattern.parts]) for pattern in patterns])
    for depth, part in enumerate(parts[:-1] if len(patterns) == 1 else ()):
        names = sorted({name for folder in folders for name in folder.split("/")[depth : depth + 1]} - {""})
        if part in ("*", "**") and have_several_purposes(name for name in names if not beside_split_word(name)):
            apart = Pattern(found.root, [*parts[:depth], "{split}", *parts[depth + (part == "*") :]])
            _report_united(listing, names, [apart])
        if part == "**":
            break


def _report_united(listing: Listing, folders: list[str], apart: list[Pattern]) -> None:
    listing.notices.append(
        f"{listing.where}: the folders {some(dict.fromkeys(folders))} are united. To keep them apart as splits, run "
        f"{caller().command(*dict.fromkeys(map(str, apart)))}."
    )


def _groups(
    listing: Listing, found: Matches, names: list[str], frames: dict[str, list[str]] | None
) -> dict[str, FileGroup]:
    """The samples of each split. A folder of frames has the values of its first frame."""
    values = found.values
    if frames or len(names) < len(found.names):
        paths = [f"{folder}/{inside[0]}".removeprefix("./") for folder, inside in frames.items()] if frames else names
        numbers = {name: number for number, name in enumerate(found.names)}
        kept = np.array([numbers[path] for path in paths])
        names, values = list(frames or names), {name: pick(column, kept) for name, column in values.items()}
    members: dict[str | None, list[int]] = defaultdict(list)
    for number, split in enumerate(values.pop("split", ())):
        members[split].append(number)
    groups = {}
    for split, rows in members.items():
        if split is None or not is_folder_name(split):
            raise UsageError(f"{listing.where}: {names[rows[0]]} has no name for its split. Check each {{split}}.")
        chosen = np.array(rows)
        columns = {name: pick(column, chosen) for name, column in values.items()}
        groups[split] = FileGroup(
            "", pick(names, chosen), {name: texts for name, texts in columns.items() if any(texts)}
        )
    return groups or {"": FileGroup("", names, values)}


def _list_whole(
    listing: Listing, root: str, groups: dict[str, FileGroup], kind: SourceKind, options: SourceOptions, kinds: Kinds
) -> Listing:
    """Tables or shards, of which those of one split are listed together."""
    assert kind.list_paths is not None
    whole = Listing(listing.where, [], notices=listing.notices)
    for split, group in groups.items():
        if names := [f"{{{name}}}" for name in group.values if name != "id"]:
            raise UsageError(
                f"{listing.where}: {kind.title} take only {{split}} from their paths. Use * for {names[0]}."
            )
        part = kind.list_paths([files.join(root, name) for name in group.names], options, kinds)
        whole.splits |= {nested(split, inner): samples for inner, samples in part.splits.items()}
        whole.by_row = part.by_row
        absorb(whole, split, part)
        for name, classes in part.label_names.items():
            if list(whole.label_names.setdefault(name, classes)) != list(classes):
                raise DataError(f"{listing.where}: its splits have different classes. Convert them one at a time.")
    return whole


def absorb(whole: Listing, name: str, part: Listing) -> None:
    """Take over what a listing has read and has to say."""
    whole.digest.add_text(f"{name}={part.fingerprint}")
    whole.digest.watch(part.digest)
    whole.paths += part.paths
    whole.notices += part.notices
    whole.options_used |= part.options_used


def add_table(listing: Listing, table: Listing) -> Listing:
    """Give each matched file the row whose cells equal those of its {names} that are also the table's columns."""
    if "" not in table.splits:
        raise UsageError(f"{table.where}: tables that describe files are united. Use * in place of {{split}}.")
    rows = table.splits[""]
    keys = [name for name in rows.fields if name in pattern_names(listing)]
    if not isinstance(listing, Matched) or listing.by_row or not keys:
        raise UsageError(
            f"{listing.where}: to look its files up in {table.where}, put a column's name in the pattern, as in "
            f"{{{next(iter(rows.fields))}}}. The columns are: {some(rows.fields, 20)}."
        )
    numbers: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, cells in enumerate(zip(*(rows.fields[name].alone().values() for name in keys), strict=True)):
        numbers[tuple(map(str, cells))].append(number)
    in_paths = {
        split: list(
            zip(*(map(str, listing.values[split].get(name, [None] * len(samples))) for name in keys), strict=True)
        )
        for split, samples in listing.splits.items()
    }
    # The number 84 in a table is 000084 in a file's name, unless a file is named 84.
    by_number: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for cells in sorted(set(numbers).difference(*in_paths.values())):
        by_number[_without_zeros(cells)] += numbers[cells]
    cells_by_name = {name: ref.alone() for name, ref in rows.fields.items() if name not in keys}
    if taken := [name for name in cells_by_name if name in listing.field_names()]:
        raise UsageError(f"{table.where}: the files give a field {taken[0]} too. Rename the column.")
    used: set[int] = set()
    for split, samples in listing.splits.items():
        found = [numbers.get(cells) or by_number.get(_without_zeros(cells), []) for cells in in_paths[split]]
        if repeated := next((several for several in found if len(several) > 1), None):
            raise DataError(
                f"{rows.origin(repeated[0])} and {rows.origin(repeated[1])} describe the same file. Remove one, or "
                "put another column's name in the pattern to tell them apart."
            )
        if lacking := [samples.origin(at) for at, several in enumerate(found) if not several]:
            listing.notices.append(
                f"{table.where}: it has no row for {counted(len(lacking), 'file')}: {some(lacking, 3)}."
            )
        used.update(several[0] for several in found if several)
        for name, column in cells_by_name.items() if len(lacking) < len(found) else ():
            all_cells = column.values()
            chosen = [all_cells[several[0]] if several else None for several in found]
            samples.fields[name] = Ref(Values(chosen, column.declared()))
    if not used:
        raise DataError(f"{table.where}: no row has the {some(keys)} of a file of {listing.where}. Check both.")
    if spare := [rows.origin(number) for number in range(len(rows)) if number not in used]:
        listing.notices.append(f"Left out {counted(len(spare), 'row')} without a file: {some(spare, 3)}.")
    absorb(listing, "table", replace(table, notices=[text for text in table.notices if "give --root" not in text]))
    listing.label_names |= table.label_names
    return listing


def _without_zeros(cells: Sequence[str]) -> tuple[str, ...]:
    return tuple(text.lstrip("0") if text.isdecimal() else text for text in cells)
