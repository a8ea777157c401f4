"""Datasets and shards, ours or others', as the source of a conversion."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from shardkit.errors import DataError, StorageError, redact, storage_errors
from shardkit.formats.codecs import codec_of
from shardkit.formats.containers import container_of
from shardkit.formats.index.index import NAME, Index
from shardkit.formats.manifest import WORK_FOLDER, Manifest, ShardInfo, read_manifest
from shardkit.formats.roles import INSTANCES
from shardkit.formats.schema import Field
from shardkit.options import SourceOptions
from shardkit.pixels.picture import suffix_of
from shardkit.read.dataset import Dataset
from shardkit.read.stored import StoredDataset
from shardkit.sources import files
from shardkit.sources.archives.store import first_files, is_in_archive
from shardkit.sources.archives.tar import are_samples
from shardkit.sources.columns import BadValueError, Column, Numbers, Values
from shardkit.sources.kinds import Kinds
from shardkit.sources.layout.caller import caller
from shardkit.sources.layout.splits import is_split_name
from shardkit.sources.samples import Listing, Ref, Samples
from shardkit.sources.shards.column import FieldInShard, StoredColumn
from shardkit.sources.shards.dataset import Origins, samples_of
from shardkit.sources.shards.paths import Location, find_shards, is_dataset, is_pattern, is_shard_name, shards_of
from shardkit.sources.shards.scan import scan_shards
from shardkit.sources.shards.values import ShardFile
from shardkit.storage import open_store, store_for
from shardkit.storage.names import is_hidden
from shardkit.storage.store import Store, Tree
from shardkit.storage.urls import is_url
from shardkit.text import some

_NUMBERED_TAR = re.compile(r"(?<![0-9])(?:0[0-9]{3,}|[0-9]{6})\.(?:tar|tgz|tar\.gz)$")
_DOWNLOAD_FOLDER = "_tmp"  # img2dataset keeps lists of URLs there until it has finished.
_LARGEST_SHUFFLED_GZIP = 1 << 30  # Beyond this, inflating every shard in every writer costs too much.


def are_shards(paths: Sequence[str], kinds: Kinds) -> bool:
    """Whether each path is a shard, a pattern of shards, a dataset, or a folder of shards or of such splits."""
    if any(map(is_in_archive, paths)):
        return False
    return all(_is_shards(path, kinds) for path in paths) and not (len(paths) == 1 and _holds_files(paths[0], kinds))


def refuse_packed_shards(tree: Tree, kinds: Kinds) -> None:
    """Refuse an archive that holds shards and only side files, whose tables would be taken for the samples."""
    has_samples = (kind and not kind.list_folder for kind in map(kinds.of, tree.names))
    if not is_in_archive(files.join(tree.root, "any")) or any(has_samples):
        return
    if shards := [name for name in tree.names if is_shard_name(name)]:
        raise DataError(
            f"{tree.root}: shards such as {shards[0]} are not read from inside an archive. Unpack it, and give the "
            "folder. For an archive of files in it, add its name to the path."
        )


def _first_of_lone_tar(path: str) -> list[str]:
    """The first files in a tar, unless its name says that it is one of a set."""
    return [] if _NUMBERED_TAR.search(redact(path)) or is_pattern(path) else first_files(path)


def _holds_files(path: str, kinds: Kinds) -> bool:
    """Whether this is a tar of a folder, with files that can be converted, rather than a shard."""
    names = _first_of_lone_tar(path)
    found = [kinds.of(name) for name in names if not name.endswith(".json")]
    if not any(found) and not any(name.endswith(".tar") for name in names):
        return False
    # As fields of a shard, tables, scans, videos and tars would stay bytes.
    is_decoded = all(kind and (kind.is_picture or ".npy" in kind.suffixes) for kind in found)
    return not are_samples(names, alone=is_decoded)


def list_shards(paths: Sequence[str], options: SourceOptions, kinds: Kinds) -> Listing:
    found = Listing(redact(" ".join(paths[:3])) + (" ..." if len(paths) > 3 else ""), [])
    splits = _splits_of(paths[0], kinds) if len(paths) == 1 else []
    manifests = {}
    for split, group in ({name: [files.join(paths[0], name)] for name in splits} or {"": list(paths)}).items():
        store = open_store(group[0])
        if len(group) == 1 and is_dataset(store):
            manifests[split] = read_manifest(store)
            samples = _dataset_samples(StoredDataset(store, manifests[split]), found, options)
        else:
            samples = _scanned_samples(group, found, options)
        if len(samples):
            found.splits[split] = samples
    if splits:
        _note_lost_splits(found, manifests, splits)
    fields, names = found.field_names(), _first_of_lone_tar(paths[0])
    if any(map(kinds.is_sample, names)) and (len(fields) == 1 or (len(paths) == 1 and "/" in names[0])):
        found.notices.append(
            f"{found.where}: it is read as a shard, with fields {some(fields)}. To read it as a folder of files, "
            f"give {paths[0]}/ with the slash{', and the others likewise' if paths[1:] else ''}."
        )
    elif len(fields) == 1 and len(paths) == 1 and len(found.paths) > 1 and _is_tar_of_class(found.paths[0], kinds):
        tars = files.join(files.parent(found.paths[0]), "{label}.tar/**")
        found.notices.append(
            f"{found.where}: its tars are read as shards, with no labels. If each is a class, run "
            f"{caller().command(tars)}."
        )
    return found


def _is_tar_of_class(path: str, kinds: Kinds) -> bool:
    """Whether a tar may hold the files of one class. Those of ImageNet look numbered, but name their files alike."""
    names = first_files(path) if path.endswith(".tar") else []
    start = files.stem(files.base_name(path)) + "_" if _NUMBERED_TAR.search(path) else ""
    return bool(names) and all(kinds.is_sample(name) and name.startswith(start) for name in names)


def _is_shards(path: str, kinds: Kinds) -> bool:
    if not path:
        return False
    if is_pattern(path):
        try:
            return is_shard_name(path) or _is_shard(find_shards([path])[0], kinds)
        except DataError:
            return False
    if (location := Location.of(path)).size is not None:
        return _is_shard(location, kinds)
    return _holds_shards(path, kinds) or bool(_splits_of(path, kinds))


def _is_shard(file: Location, kinds: Kinds) -> bool:
    if is_shard_name(file.name) or kinds.of(file.name):
        return is_shard_name(file.name)
    with storage_errors(file.path, "read"), file.store.open(file.name) as stream:
        head = stream.read(512)
    return any(head) and container_of(head) is not None


def _holds_shards(folder: str, kinds: Kinds) -> bool:
    """Whether a folder is a dataset, or holds shards and no other samples: an archive may lie among images."""
    store, names = open_store(folder), _names_in(folder)
    if is_dataset(store) or WORK_FOLDER in names:
        return is_dataset(store) or any(map(is_shard_name, names))
    names = [name for name in names if name != _DOWNLOAD_FOLDER]
    only_side_files = all(is_hidden(name) or _is_side_file(store, name, kinds) for name in names)
    return only_side_files and any(is_shard_name(name) and not is_hidden(name) for name in names)


def _splits_of(path: str, kinds: Kinds) -> list[str]:
    """The sub-folders, if all of them are datasets, or shards under the usual names of splits."""
    store, names, splits = open_store(path), _names_in(path), []
    for name in names:
        if is_hidden(name) or _is_side_file(store, name, kinds):
            continue
        try:
            folder = files.join(path, name)
            if is_dataset(store.child(name)) or (is_split_name(name) and _holds_shards(folder, kinds)):
                splits.append(name)
            elif not any(is_dataset(store.child(other)) for other in filter(is_split_name, names)) or _names_in(folder):
                return []  # An empty folder beside a dataset is only a split that has been lost.
        except StorageError:
            return []
    return [] if splits and is_dataset(store) else sorted(splits)


def _is_side_file(store: Store, name: str, kinds: Kinds) -> bool:
    """Whether this is a file that holds no samples of its own beside shards, such as a README or a table."""
    if (kind := kinds.of(name)) and not kind.list_folder:
        return False
    if is_url(path := store.address(name)):  # Known from the listing, with no request of its own.
        return store_for(path).kind(path) != "folder"
    try:
        return store.size(name) is not None
    except StorageError:  # A link in a circle, for one. The folder's own listing reports it.
        return False


def _names_in(folder: str) -> list[str]:
    """A folder's names, without the sizes that would cost a call each in a folder of a million images."""
    path = open_store(folder).address()
    return store_for(path).names(path)  # Not `files.entries`, which would look into a shard.


def list_opened(dataset: Dataset, options: SourceOptions) -> Listing:
    """What `shardkit.open` gives, or a view of it."""
    paths = list(dict.fromkeys(stored.path for stored in dataset.locator.shard_sets))
    found = Listing(some(paths, 3) if isinstance(dataset, StoredDataset) else f"the view of {some(paths, 3)}", [])
    if not len(dataset):
        raise DataError(f"The source, {found.where}, is empty. Give at least one sample.")
    found.splits[""], found.is_opened = _dataset_samples(dataset, found, options), True
    if not isinstance(dataset, StoredDataset):
        found.digest.add_text(dataset.locator.identity)
        optional = {name: field for name, field in dataset.fields.items() if field.optional}
        found.splits[""].declared = {**found.splits[""].declared, **optional}  # Kept even if no chosen sample has them.
    for column in found.splits[""].columns():
        if isinstance(column, StoredColumn) and column.source_axes:
            column.source_axes = column.field.axes  # Those of the arrays that the program gets from it.
    return found


def _dataset_samples(dataset: Dataset, found: Listing, options: SourceOptions) -> Samples:
    samples, sets = samples_of(dataset, options.max_sample_bytes), dataset.locator.shard_sets
    for stored in sets:
        _note(
            found,
            None if dataset.classes is None else tuple(dataset.classes),
            stored.manifest.fields,
            stored.manifest.shards,
            dataset.locator.class_field,
        )
        found.paths.append(stored.store.address())
        if stored.manifest.foreign:  # They can lie anywhere, also in OUT.
            found.paths += [folder.address(name) for folder, name in shards_of(stored.store, stored.manifest)]
    if any(stored.manifest.foreign for stored in sets):
        _mark_pictures(samples, [name for name, ref in samples.fields.items() if _starts_with_picture(ref.column)])
    _mark_source_axes(samples, sets[0].manifest.recipe)
    if "label" in dataset.fields and not dataset.classes:
        found.label_columns = dataset.locator.label_names or ()
    if INSTANCES.name in {field.role for field in dataset.fields.values()}:
        found.options_used.add("instances")  # --like and --append bring it along.
    return samples


def _note_lost_splits(found: Listing, manifests: Mapping[str, Manifest], splits: Sequence[str]) -> None:
    """Give a notice of splits that were written together with these, and are gone."""
    writes = [write for split, manifest in manifests.items() if manifest.split == split for write in manifest.writes]
    written = {name for write in writes for name in write.get("source", {}).get("samples", ()) if name}
    if lost := sorted(written - set(splits)):
        found.notices.append(
            f"{found.where}: it was written with the split {some(lost)} too, which is missing, and so will be missing "
            "from OUT. To have it, restore it first."
        )


def _scanned_samples(patterns: Sequence[str], found: Listing, options: SourceOptions) -> Samples:
    locations = find_shards(patterns)
    with tempfile.TemporaryFile() as spool:
        scan = scan_shards(locations, {}, spool)
        indexes, rows = [scan.piece(number) for number in range(len(locations))], scan.rows()
        found.notices += scan.notices()
    infos = [shard.info for shard in scan.shards]
    shards = [
        ShardFile(location, shard.info.size, shard.info.checksum, shard.compressed)
        for location, shard in zip(locations, scan.shards, strict=True)
    ]
    _note(found, scan.classes(), scan.schema.fields, infos)
    found.paths += [store.address(name) for store, name in locations]
    counts = [info.samples for info in infos]
    samples = _stored_samples(indexes, scan.schema.fields, shards, counts, options)
    _mark_pictures(samples, scan.survey.pictures())
    _mark_source_axes(samples, {})
    if sum(shard.size for shard in shards if shard.compressed) > _LARGEST_SHUFFLED_GZIP:
        samples = replace(samples, chunks=np.repeat(np.arange(len(counts)), counts))
        found.notices.append(f"{found.where}: large gzip shards are shuffled whole. Convert OUT again to mix samples.")
    if rows is None and scan.schema.own:
        rows = _rows_by_folder(locations, indexes)
    return samples if rows is None else _in_row_order(samples, rows)


def _rows_by_folder(locations: Sequence[Location], indexes: Sequence[Index]) -> Numbers:
    """New rows for the shards of several datasets: each dataset in its own order, one after another."""
    numbers: dict[str, int] = {}
    folders = [numbers.setdefault(store.locate(), len(numbers)) for store, _ in locations]
    rows = [index.read("row") for index in indexes]
    return np.argsort(np.lexsort((np.concatenate(rows), np.repeat(folders, [len(some) for some in rows]))))


def _note(
    found: Listing,
    classes: Sequence[str] | None,
    fields: Sequence[Field],
    shards: Sequence[ShardInfo],
    label: str = "label",
) -> None:
    """Add one split's fingerprint, notices and classes to the listing. `label` is the field that has their ids."""
    found.digest.add_text(repr((classes, fields, [(shard.size, shard.checksum) for shard in shards])))
    if classes:
        earlier = found.label_names.setdefault(label, classes)
        shorter, longer = sorted((earlier, classes), key=len)
        if tuple(longer[: len(shorter)]) != tuple(shorter):
            raise DataError(f"{found.where}: its splits have different classes. Convert them one at a time.")
        found.label_names[label] = longer
    for field in fields:
        if field.kind == "bytes" and codec_of(field).decode_list:
            found.notices.append(
                f"The field {field.name!r} holds lists of bytes, and is kept as their protobuf message."
            )


def _stored_samples(
    indexes: Sequence[Index],
    fields: Sequence[Field],
    shards: Sequence[ShardFile],
    counts: Sequence[int],
    options: SourceOptions,
) -> Samples:
    """The samples in storage order."""
    shard_numbers, columns = np.repeat(np.arange(len(shards)), counts), dict[str, Column]()
    for field in fields:
        if field.inline:
            columns[field.name] = Values(_inline_values(indexes, field), replace(field, optional=False))
        else:
            parts = [(index, np.arange(index.columns["row"].rows), field) for index in indexes]
            own = [FieldInShard(shard, field) for shard in shards]
            columns[field.name] = StoredColumn.read(field, parts, own, shard_numbers, options.max_sample_bytes)
    names = _inline_values(indexes, NAME)
    origins = Origins(names, [shard.path for shard in shards], shard_numbers)
    return Samples(Values(names), origins, {name: Ref(column) for name, column in columns.items()})


def _inline_values(indexes: Sequence[Index], field: Field) -> list[Any]:
    values: list[Any] = []
    for index in indexes:
        records = np.arange(len(index.read("row")))
        own = field if field is NAME else replace(field, optional=True)
        present = index.present(own, records).tolist()
        values += [value if has else None for value, has in zip(index.values(own, records), present, strict=True)]
    return values


def _in_row_order(samples: Samples, rows: Numbers) -> Samples:
    """The samples sorted by their source rows, which they keep so that --only lists still select the same ones."""
    return replace(samples, rows=np.asarray(rows, np.int64)).take(np.argsort(rows, kind="stable"))


def _starts_with_picture(column: Column) -> bool:
    if not isinstance(column, StoredColumn) or column.field.kind != "bytes" or not codec_of(column.field).is_verbatim:
        return False
    for number in np.flatnonzero(column.has_value)[:3].tolist():
        with suppress(BadValueError):
            if suffix_of(column.get(number)):
                return True
    return False


def _mark_pictures(samples: Samples, names: Sequence[str]) -> None:
    for name in names:
        column = samples.fields[name].column
        assert isinstance(column, StoredColumn)
        column.is_picture = True


def _mark_source_axes(samples: Samples, recipe: Mapping[str, Any]) -> None:
    """Note the axes that the recipe gave to arrays. Scans, and pictures that were given colours, state their own."""
    for name, (column, _, _) in samples.fields.items():
        if isinstance(column, StoredColumn) and "affine" not in samples.fields:
            source = recipe.get("intakes", {}).get(name, {})
            if source.get("color", "keep") == "keep" or recipe.get("options", {}).get("axes"):
                column.source_axes = (
                    None if codec_of(column.field).keeps_file else source.get("axes", column.field.axes)
                )
