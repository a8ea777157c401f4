"""The table of source kinds, and `list_source`, which turns what the user gave as SOURCE into a `Listing`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardkit.errors import DataError, StorageError, UsageError
from shardkit.formats.manifest import training_first
from shardkit.options import OPTIONS, SourceOptions
from shardkit.sources import files
from shardkit.sources.arrays import hdf5, labelled, nifti, npy, zarr
from shardkit.sources.attach.attaching import attach
from shardkit.sources.files import suffix
from shardkit.sources.join import join
from shardkit.sources.kinds import Kinds, SourceKind, load_image, titles
from shardkit.sources.labels import assign_ids, take_word
from shardkit.sources.layout.caller import Caller, caller, listing_for
from shardkit.sources.layout.doubts import report_splits_in_names
from shardkit.sources.layout.folders import list_file, list_folder, main_kind
from shardkit.sources.layout.matched import add_table, list_patterns
from shardkit.sources.layout.patterns import is_pattern, names_in
from shardkit.sources.layout.sidecars import add_sidecars, without_sidecars
from shardkit.sources.objects.fields import ObjectFields
from shardkit.sources.objects.listing import advising_on_annotations, list_annotated
from shardkit.sources.python import list_python
from shardkit.sources.samples import Listing
from shardkit.sources.select import choose_fields, choose_samples, divide, split_keys, split_names
from shardkit.sources.shards.dataset import is_opened_dataset
from shardkit.sources.shards.listing import are_shards, list_opened, list_shards, refuse_packed_shards
from shardkit.sources.shards.paths import expand_braces
from shardkit.sources.tables.listing import list_metadata_folder, list_table_folder, list_tables
from shardkit.sources.tables.reading import TABLE_SUFFIXES, are_lists
from shardkit.sources.video import frames as video
from shardkit.storage.names import natural_key
from shardkit.storage.remote.store import remembering_listings
from shardkit.storage.urls import is_url, is_web, local_path
from shardkit.text import some

_IMAGE_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .gif .bmp .dib .tga .avif .heic .heif .jp2 .j2k .j2c .jpf .jpx "
    ".tif .tiff .btf .ppm .pgm .pbm .pnm"
)
KINDS = Kinds(
    video=SourceKind(
        "videos",
        set(video.VIDEO_SUFFIXES),
        load_file=video.load_file,
        fields=("video",),
        options=video.VIDEO_OPTIONS,
        is_video=True,
    ),
    nifti=SourceKind("NIfTI files", {".nii", ".nii.gz"}, load_file=nifti.load_file, fields=("image", "affine")),
    image=SourceKind("images", set(_IMAGE_SUFFIXES.split()), load_file=load_image, fields=("image",), is_picture=True),
    npy=SourceKind("npy files", {".npy"}, npy.has_signature, load_file=npy.load_file, list_rows=npy.list_rows),
    npz=SourceKind("npz files", {".npz"}, load_file=npy.load_file, list_rows=npy.list_rows),
    hdf5=SourceKind(
        "HDF5 files", {".h5", ".hdf5", ".hdf", ".he5", ".mat"}, hdf5.has_signature, list_rows=hdf5.list_rows
    ),
    netcdf=SourceKind("NetCDF files", labelled.NETCDF_SUFFIXES, labelled.has_signature, list_rows=labelled.list_rows),
    zarr=SourceKind("Zarr stores", claims_paths=zarr.are_stores, list_paths=zarr.list_stores),
    table=SourceKind(
        "tables (CSV, TSV, JSON, JSON Lines, Parquet)",
        TABLE_SUFFIXES,
        list_paths=list_tables,
        claims_paths=are_lists,
        list_folder=list_table_folder,
    ),
    shards=SourceKind("shards", claims_paths=are_shards, list_paths=list_shards),
)
_ARCHIVES = (".7z", ".rar", ".bz2", ".xz", ".zst")
_MOST_NOTICES = 20


def list_source(
    source: Any,
    options: SourceOptions,
    known_classes: Sequence[str] | None = None,
    new_classes: bool = False,
    who: Caller | None = None,
) -> Listing:
    """List a path or pattern, `NAME=PATH`, a list of those, a dict of paths, or a Python sequence or dataset.

    Classes get the ids that they have in `known_classes`. Others are an error, or with `new_classes` come after those.
    """
    named = _named_paths(source)
    attachments, options = options.attach, replace(options, attach=None)  # Columns take the options to each worker.
    typed = [f"{name}={path}" if name else path for name, path in named] or ["SOURCE"]
    confirmed = {*(options.classes or ()), *(known_classes or ())}
    with remembering_listings(), listing_for(replace(who or Caller(), sources=typed, classes=confirmed)):
        list_object = list_opened if is_opened_dataset(source) else list_python
        listing = _find(named, options) if named else list_object(source, options)
        try:
            if attachments and listing.splits:
                attach(listing, attachments, options, KINDS)
            _apply_options(listing, options, known_classes, new_classes)
        finally:
            for samples in listing.splits.values():
                samples.close()
    return listing


def _apply_options(listing: Listing, options: SourceOptions, known: Sequence[str] | None, new_classes: bool) -> None:
    """Apply the options that work on every kind, and make the listing ready for writing."""
    if options.sidecar:
        add_sidecars(listing, options, KINDS)
    for name, option in OPTIONS.items():
        if option.applies_to and getattr(options, name) and name not in listing.options_used:
            raise UsageError(
                f"{option.flag} is for {option.applies_to}, and does nothing for {listing.where}. Leave it out."
            )
    if not listing.splits:
        raise DataError(f"{listing.where}: found no samples in it. Check that it is the right source.")
    options, renames = split_names(listing, take_word(listing, options))
    options = options.spelled_as(listing.field_names())
    keys = split_keys(listing, options, renames)
    objects = ObjectFields(listing, options)
    choose_fields(listing, options)
    labelled.report_unequal_steps(listing)
    labelled.report_unequal_axes(listing)
    objects.check_forms()
    listing.box_classes = objects.class_field()
    if listing.box_classes:
        listing.classes = objects.assign_ids(listing.box_classes, known, new_classes)
    else:
        listing.classes = assign_ids(listing, options, known, new_classes)
    if options.only:
        choose_samples(listing, options.only, KINDS)
    for samples in listing.splits.values():
        files.check_field_count(listing.where, len(samples.fields), options.max_fields)
    _check_files(listing)
    if options.split or options.split_by:
        divide(listing, options, keys)
    listing.splits = {
        name: objects.declared_in(listing.splits[name].finished()) for name in training_first(listing.splits)
    }
    listing.notices = notices = list(dict.fromkeys(listing.notices))
    if len(notices) > _MOST_NOTICES:
        notices[_MOST_NOTICES:] = [f"{len(notices) - _MOST_NOTICES:,} more notices are not shown."]


def _check_files(listing: Listing) -> None:
    columns = [column for samples in listing.splits.values() for column in samples.columns()]
    with caller().progress("Checking", None, lambda: listing.digest.count):
        for column in columns:
            column.check(listing.digest)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _named_paths(source: Any) -> list[tuple[str, str]]:
    """Each path with its NAME, or with "". Empty for a Python source."""
    if isinstance(source, Mapping) and all(map(_is_path, source.values())):
        return [(str(name), os.fsdecode(path)) for name, path in source.items()]
    if _is_path(source):
        return [_name_and_path(source)]
    if isinstance(source, list | tuple) and all(map(_is_path, source)):
        return [_name_and_path(item) for item in source]
    return []


def _find(named: list[tuple[str, str]], options: SourceOptions) -> Listing:
    kinds = _whole_files_of(KINDS) if options.per_file else KINDS
    if not any(name for name, _ in named):
        return _find_paths([path for _, path in named], options, kinds)
    if plain := [path for name, path in named if not name]:
        raise UsageError(f"{plain[0]} has no name, but other sources do. Give each as NAME=PATH.")
    sides = []
    for name, path in named:
        with listing_for(replace(caller(), side=name)):
            sides.append((name, _find_paths([path], options, kinds, in_join=True)))
    return join(sides, options, kinds)


def _whole_files_of(kinds: Kinds) -> Kinds:
    """The kinds under --per-file: a file of arrays is one sample, and has no rows."""
    loaders = {"npy": npy.load_file, "npz": npy.load_file, "hdf5": hdf5.load_file, "netcdf": labelled.load_file}
    tellers = {"hdf5": hdf5.notices_of, "netcdf": labelled.notices_of}
    whole = {
        name: replace(kinds[name], load_file=load, notices_of=tellers.get(name), list_rows=None, options=("per_file",))
        for name, load in loaders.items()
    }
    return Kinds(kinds | whole)


def _name_and_path(item: Any) -> tuple[str, str]:
    text = os.fsdecode(item)
    name, equals, path = text.partition("=")
    if not isinstance(item, str) or not (name and equals) or "/" in name or os.sep in name or files.exists(text):
        return "", text
    return name, os.path.expanduser(path)  # Not every shell expands ~ after an = sign.


def _find_paths(given: list[str], options: SourceOptions, kinds: Kinds, in_join: bool = False) -> Listing:
    given = list(map(local_path, given))
    expanded = [path for one in given for path in _expanded(one)]
    if not in_join and (annotated := list_annotated(expanded, options, kinds)):
        return annotated
    # A claimant would list a million files only to find that they are not its own.
    if not any((names_in(path) or kinds.is_sample(path)) and is_pattern(path) for path in given):
        for claimant in kinds.values():
            if claimant.claims_paths and claimant.list_paths and claimant.claims_paths(given, kinds):
                return _claimed(claimant.list_paths(given, options, kinds), given, options)
    given = expanded
    if patterns := [path for path in given if is_pattern(path)]:
        return _find_patterns(given, patterns, options, kinds, in_join)
    paths = list(dict.fromkeys(map(files.absolute, map(_existing, given))))
    kind, *others = {None if files.is_folder(path) else _kind_of_file(path, kinds) for path in paths}
    if others:
        raise UsageError(f"{some(given)}: these sources are of different kinds. To join them, give each as NAME=PATH.")
    if kind and kind.list_paths:
        return kind.list_paths(paths, options, kinds)
    if kind and len(paths) == 1:
        return list_file(paths[0], kind, options)

    root, tops = (paths[0], [""]) if len(paths) == 1 else files.relative_to_common_folder(paths)
    tree = files.walk(root, sorted(tops, key=natural_key))
    refuse_packed_shards(tree, kinds)
    tree.names = without_sidecars(tree.names, options)
    with advising_on_annotations(tree, options, is_whole=len(paths) == 1 and not in_join) as advice:
        listing = None if in_join else list_metadata_folder(tree, options, KINDS)
        listing = listing or list_folder(tree, kind or main_kind(tree, options, kinds), options, kinds, in_join)
    listing.notices[:0] = advice
    listing.paths = [*paths, *filter(is_url, listing.paths)]
    return listing


def _claimed(listing: Listing, given: list[str], options: SourceOptions) -> Listing:
    """The listing, with a notice if it unites files of one folder or glob that are named after different splits."""
    is_one_place = len({files.parent(path) for path in listing.paths}) == 1 or (len(given) == 1 and "*" in given[0])
    if "" in listing.splits and is_one_place and not (listing.by_row or options.split_by):
        root, names = files.relative_to_common_folder(listing.paths)
        report_splits_in_names(root, names, listing.notices)
    return listing


def _find_patterns(
    given: list[str], patterns: list[str], options: SourceOptions, kinds: Kinds, in_join: bool
) -> Listing:
    """The files that patterns match. Tables beside patterns of other files describe those."""
    tables = [path for path in given if kinds.of(path) is kinds["table"]]
    if not tables or set(patterns) <= set(tables):
        return list_patterns(given, options, kinds, in_join)
    listing = list_patterns([path for path in given if path not in tables], options, kinds, in_join)
    keys = {name for path in patterns if path not in tables for name in names_in(path)} - {"split"}
    with listing_for(replace(caller(), keys=keys)):
        table = _find_paths(tables, SourceOptions(max_fields=options.max_fields), kinds, in_join)
    return add_table(listing, table)


def _expanded(path: str) -> list[str]:
    """The paths that a brace list stands for."""
    return expand_braces(path) if is_web(path) or ("{" in path and not files.exists(path)) else [path]


def _existing(path: str) -> str:
    if not files.exists(path):
        advice = "HTTP has no folders: give files, a brace list or a table." if is_web(path) else "Check the path."
        raise StorageError(f"{path or repr(path)}: there is no such file or folder. {advice}")
    return path


def _kind_of_file(path: str, kinds: Kinds) -> SourceKind:
    files.size(path)  # Refuses a broken link, and a pipe, which would block when opened.
    if kind := kinds.of(path):
        return kind
    with files.open_file(path) as file:
        for kind in kinds.values():
            file.seek(0)
            if kind.has_signature and kind.has_signature(file):
                return kind
    if suffix(path) in _ARCHIVES:
        raise DataError(f"{path}: this archive is not a source. Unpack it, and give the folder or file that it holds.")
    raise DataError(f"{path}: this kind of file is not a source. Give a folder, or {titles(kinds.values())}.")
