"""Files and folders of files as a source: their kind, and a sample for each file, row or folder of frames."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from shardkit.errors import DataError, UsageError
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.archives.store import unpacked_name
from shardkit.sources.arrays.labelled import join_files
from shardkit.sources.columns import Paths, Values
from shardkit.sources.files import suffix
from shardkit.sources.kinds import Files, Kinds, SourceKind, titles
from shardkit.sources.layout.doubts import (
    advice_on_left_out,
    report_file_as_sample,
    report_splits_in_fields,
    report_splits_in_names,
)
from shardkit.sources.layout.guess import FileGroup, check_shared_stems, guess_groups
from shardkit.sources.layout.splits import nested
from shardkit.sources.samples import Listing, Ref, Samples
from shardkit.sources.video.decode import Sampling
from shardkit.sources.video.frames import VIDEO_OPTIONS, FrameFolders
from shardkit.storage.store import Tree
from shardkit.text import counted, left_out, some


def main_kind(tree: Tree, options: SourceOptions, kinds: Kinds) -> SourceKind | None:
    """The kind that most files have. Side files, such as tables, count only where there is nothing else."""
    counts = Counter(map(kinds.of, tree.names))
    present = [kind for kind in kinds.values() if counts[kind]]
    pictures = [kind for kind in present if kind.is_picture and options.frames]
    return max(pictures or present, key=lambda kind: (not kind.list_folder, counts[kind]), default=None)


def keep_kind(tree: Tree, kind: SourceKind | None, kinds: Kinds, notices: list[str]) -> tuple[SourceKind, list[str]]:
    """The files of one kind. The others are counted in a notice."""
    names, others = list[str](), list[str]()
    for name in tree.names:
        (names if kinds.of(name) is kind and kind else others).append(name)
    counts = Counter(suffix(name) or "without extension" for name in others)
    summary = some([f"{count:,} {extension}" for extension, count in counts.most_common()], 8)
    if not (kind and names):
        content = f"It holds only: {summary}." if others else "It is empty."
        usable = titles(kind for kind in kinds.values() if kind.load_file or kind.list_rows)
        raise DataError(f"{tree.root}: found no samples. {content} Give a folder of {usable}.")
    if others:
        advice = advice_on_left_out(tree.root, names, others, kinds) if kind.load_file else ""
        notices.append(f"{tree.root}: left out {counted(len(others), 'other file')}: {summary}.{advice}")
    if broken := [name for name in tree.broken_links if kinds.of(name) is not kind]:
        notices.append(f"{tree.root}: left out broken links: {some(broken)}.")
    if tree.loops:
        notices.append(f"{tree.root}: did not follow links that lead back up: {some(tree.loops)}.")
    return kind, names


def list_file(path: str, kind: SourceKind, options: SourceOptions) -> Listing:
    """One file as a source: its rows if its kind has any, and else one sample."""
    listing = Listing(path, [path], by_row=kind.list_rows is not None)
    if listing.by_row and any("{split}" in old for _, old in options.fields or ()):
        listing.splits = _rows_by_split_in_names(listing, path, kind, options)
    elif listing.by_row:
        listing.splits = _rows(listing, path, "", kind, options)
        if not options.named_fields():
            report_splits_in_fields(listing)
    else:
        root, names = files.relative_to_common_folder([path])
        listing.splits[""] = _whole_files(listing, root, names, kind, options)
    return listing


def list_folder(tree: Tree, kind: SourceKind | None, options: SourceOptions, kinds: Kinds, in_join: bool) -> Listing:
    """A folder, whose splits and classes are told from the names of its sub-folders."""
    listing = Listing(tree.root, [tree.root])
    kind, names = keep_kind(tree, kind, kinds, listing.notices)
    if kind.list_folder:
        listing, notices = kind.list_folder(tree.root, names, options, kinds), listing.notices
        listing.notices += notices
    else:
        listing.by_row = _is_by_row(kind, options)
        frames = frames_by_folder(tree.root, names, listing.notices) if options.frames and kind.is_picture else None
        groups = guess_groups(tree, list(frames or names), listing, options, in_join)
        if not (listing.by_row or frames or kind.is_video or in_join or options.classes):
            for split, group in groups.items():
                check_shared_stems(tree.root, split, group, listing.notices)
        add_groups(listing, tree.root, _named_as_unpacked(tree.root, groups), frames, kind, options)
        if any(group.values for group in groups.values()):
            return listing
    if "" in listing.splits and not (in_join or options.split_by):
        report_splits_in_names(tree.root, names, listing.notices)
    return listing


def _named_as_unpacked(root: str, groups: dict[str, FileGroup]) -> dict[str, FileGroup]:
    """The groups, where archives given side by side name splits and classes without their suffix."""
    for group in groups.values():
        labels = group.values.get("label", [])
        if renames := {old: new for old in filter(None, set(labels)) if (new := unpacked_name(root, old)) != old}:
            group.values["label"] = [label and renames.get(label, label) for label in labels]
    return {unpacked_name(root, split): group for split, group in groups.items()}


def _is_by_row(kind: SourceKind, options: SourceOptions) -> bool:
    return kind.list_rows is not None and (options.rows or not kind.load_file)


def add_groups(
    listing: Listing,
    root: str,
    groups: dict[str, FileGroup],
    frames: dict[str, list[str]] | None,
    kind: SourceKind,
    options: SourceOptions,
) -> None:
    """Add one sample for each file, for each folder of frames, or for each row of each file."""
    listing.by_row = _is_by_row(kind, options)
    for split, group in groups.items():
        if listing.by_row:
            listing.splits |= _stacked_rows(listing, root, split, group, kind, options)
            continue
        if frames:
            listing.options_used |= {"frames", *VIDEO_OPTIONS}
            videos = [(name, frames[name]) for name in group.names]
            column = FrameFolders(root, videos, options.max_sample_bytes, Sampling.of(options))
            samples = Samples(Values(group.names), Paths(root, group.names), {"video": Ref(column)})
        else:
            samples = _whole_files(listing, root, group.names, kind, options)
        _add_path_fields(listing, samples, group.values)
        listing.splits[split] = samples


def _add_path_fields(listing: Listing, samples: Samples, values: dict[str, list[str | None]]) -> None:
    for name, texts in values.items():
        if name not in samples.fields:
            samples.fields[name] = Ref(Values(texts))
        elif name == "label":
            listing.notices.append(f"{listing.where}: its files hold a label of their own, so folders are not classes.")
        else:
            raise UsageError(f"{listing.where}: its files give a field {name} too. Choose another name for {{{name}}}.")


def _whole_files(listing: Listing, root: str, names: list[str], kind: SourceKind, options: SourceOptions) -> Samples:
    listing.options_used.update(kind.options)
    column = Files(root, names, kind, options)
    fields = column.fields(listing.notices)
    open_ended = None if kind.fields else (column, frozenset(fields))
    return Samples(Values(names), Paths(root, names), fields, open_ended=open_ended)


def _rows(listing: Listing, path: str, prefix: str, kind: SourceKind, options: SourceOptions) -> dict[str, Samples]:
    assert kind.list_rows is not None
    listing.options_used.add("rows")
    listing.digest.add_file(path)
    return kind.list_rows(listing, path, prefix, options)


def _rows_by_split_in_names(
    listing: Listing, path: str, kind: SourceKind, options: SourceOptions
) -> dict[str, Samples]:
    """The splits of a file whose arrays are named after them, for `--fields image={split}_images`."""
    splits = {}
    for split in ("train", "training", "val", "valid", "validation", "dev", "test", "testing"):
        names = {old: old.replace("{split}", split) for old in sorted(options.named_fields())}
        own = replace(options, label=None, fields=tuple(names.items()))
        samples = _rows(listing, path, "", kind, own).get("")
        if samples and (found := {old: samples.fields[name] for old, name in names.items() if name in samples.fields}):
            splits[split] = replace(samples, fields=found)
    if not splits:
        raise UsageError(
            f"--fields: {path} has no array named like {some(names)} for train, val or test. Check the names."
        )
    return splits


def _stacked_rows(
    listing: Listing, root: str, split: str, group: FileGroup, kind: SourceKind, options: SourceOptions
) -> dict[str, Samples]:
    """The rows of several files, one file after the other: as the split `split`, or as the splits that they hold."""
    parts: dict[str, list[tuple[str, Samples]]] = defaultdict(list)
    for number, name in enumerate(group.names):
        path = files.join(root, name)
        for inner_split, samples in _rows(listing, path, f"{name}:", kind, options).items():
            if not (parts or listing.splits or inner_split or options.rows) and len(group.names) > 1:
                shapes = [np.shape(ref.alone().first()) for ref in samples.fields.values()]
                report_file_as_sample(listing, path, shapes, len(samples))
            _add_path_fields(
                listing, samples, {key: [texts[number]] * len(samples) for key, texts in group.values.items()}
            )
            parts[nested(split, inner_split)].append((path, samples))
    if "" in parts and len(parts) > 1:
        raise DataError(
            f"{listing.where}: some of its files hold splits as groups and others do not. Convert them apart."
        )
    return {name: join_files(pieces) for name, pieces in parts.items()}


def frames_by_folder(root: str, names: list[str], notices: list[str]) -> dict[str, list[str]]:
    """The frames of each folder that has any."""
    folders = defaultdict(list)
    for name in names:
        folder, _, frame = name.rpartition("/")
        folders[folder].append(frame)
    if list(folders) == [""]:
        return {".": folders[""]}
    if loose := folders.pop("", None):
        notices.append(left_out(root, loose, "image", "beside the folders of frames"))
    return folders
