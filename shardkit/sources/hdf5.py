"""Finding the arrays and splits of an HDF5 file, MATLAB 7.3 included."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from shardkit.errors import DataError
from shardkit.sources.arrays import StoredArray
from shardkit.sources.hdf5_datasets import Hdf5Array, hdf5_errors, matlab_class, open_hdf5, refuse_remote_links
from shardkit.sources.names import is_split_name, natural_key, some
from shardkit.sources.options import SourceOptions, is_folder_name

Arrays = dict[str, StoredArray]


def arrays_in(path: str, options: SourceOptions, notices: list[str]) -> dict[str, Arrays]:
    """The arrays of each split by name. The only split is "" where the file's groups are not splits."""
    arrays: Arrays = {}
    unusable: list[str] = []
    with open_hdf5(path) as file, hdf5_errors(path):
        refuse_remote_links(path, file)
        is_matlab = False
        for name, dataset in _datasets(file, "", (), unusable):
            if reason := _why_unusable(dataset):
                unusable.append(f"{name} ({reason})")
            else:
                arrays[name] = Hdf5Array(path, name, dataset)
                is_matlab = is_matlab or bool(matlab_class(dataset))
    if not arrays:
        content = f" It holds only {some(unusable)}." if unusable else ""
        raise DataError(f"{path}: it has no datasets of numbers or text.{content} Save the data as plain arrays.")
    if unusable:
        notices.append(f"{path}: left out: {some(unusable)}.")
    if is_matlab:
        notices.append(f"{path}: MATLAB stores axes in reverse, so samples lie along the last axis that MATLAB shows.")

    splits = {} if any("/" in name for name in options.named_fields() & arrays.keys()) else _splits(arrays)
    if not splits:
        return {"": arrays}
    if not any(map(is_split_name, splits)):
        notices.append(f"{path}: each of the groups {some(splits)} becomes a split. --fields GROUP/NAME takes one.")
    inside = {array for split in splits.values() for array in split.values()}
    if outside := [name for name, array in arrays.items() if array not in inside]:
        notices.append(f"{path}: left out, for lying outside the splits {some(splits)}: {some(outside)}.")
    return splits


def _datasets(group: Any, prefix: str, parents: tuple[Any, ...], unusable: list[str]) -> Iterator[tuple[str, Any]]:
    import h5py

    for key in sorted((key for key in group if isinstance(key, str)), key=natural_key):
        if key in ("#refs#", "#subsystem#"):
            continue
        try:
            item = group[key]
        except (KeyError, RuntimeError):
            link = group.get(key, getlink=True)
            if isinstance(link, h5py.HardLink):
                raise
            unusable.append(f"{prefix}{key} (a broken link to {getattr(link, 'filename', link.path)})")
            continue
        if isinstance(item, h5py.Dataset):
            yield prefix + key, item
        elif "MATLAB_sparse" in item.attrs:
            unusable.append(f"{prefix}{key} (a sparse matrix)")
        elif isinstance(item, h5py.Group) and item not in (*parents, group):
            yield from _datasets(item, f"{prefix}{key}/", (*parents, group), unusable)
    unusable += [f"{prefix}{key!r} (its name is not UTF-8)" for key in group if not isinstance(key, str)]


def _why_unusable(dataset: Any) -> str | None:
    import h5py

    try:
        dtype = dataset.dtype
    except (TypeError, ValueError):
        return "a type that NumPy lacks"
    if dataset.shape is None or "MATLAB_empty" in dataset.attrs:
        return "empty"
    if "MATLAB_object_decode" in dataset.attrs:
        return "a MATLAB object"
    if any(h5py.check_ref_dtype(part.base) for part in [dtype[name] for name in dtype.names or ()] or [dtype]):
        return "a MATLAB cell array, which is stored as references" if matlab_class(dataset) else "references"
    return None


def _splits(arrays: Mapping[str, StoredArray]) -> dict[str, Arrays]:
    """Sibling groups that are named as splits or hold the same datasets, if most of the data is in them."""
    total = sum(array.nbytes for array in arrays.values())
    prefix = ""
    while True:
        groups: dict[str, Arrays] = defaultdict(dict)
        for name, array in arrays.items():
            group, slash, rest = name.removeprefix(prefix).partition("/")
            if slash and name.startswith(prefix) and is_folder_name(group):
                groups[group][rest] = array
        named = {frozenset(content) for group, content in groups.items() if is_split_name(group)}
        alike = defaultdict(list)
        for group, content in groups.items():
            is_named = is_split_name(group) or frozenset(content) in named
            alike[None if is_named else frozenset(content)].append(group)
        for key, names in alike.items():
            size = sum(array.nbytes for name in names for array in groups[name].values())
            if (key is None or len(names) > 1) and 2 * size >= total:
                return {name: groups[name] for name in names}
        if len(groups) != 1:
            return {}
        prefix += f"{next(iter(groups))}/"
