"""Tells which groups in a file of named arrays are splits."""

from collections import defaultdict
from collections.abc import Mapping

from shardkit.options import SourceOptions
from shardkit.options.parsers import is_folder_name
from shardkit.sources.arrays.rows import StoredArray, samples_by_row
from shardkit.sources.layout.splits import is_split_name
from shardkit.sources.samples import Listing, Samples
from shardkit.text import some

Arrays = dict[str, StoredArray]


def samples_by_split(
    listing: Listing, path: str, arrays: Mapping[str, StoredArray], prefix: str, options: SourceOptions
) -> dict[str, Samples]:
    """The rows of arrays that are named like `group/name`. The only split is "" where the groups are not splits."""
    splits = {} if any("/" in name for name in options.named_fields() & arrays.keys()) else _splits(arrays)
    if not splits:
        return {"": samples_by_row(listing, path, arrays, prefix, options)}
    notices, listed = listing.notices, {}
    if not any(map(is_split_name, splits)):
        notices.append(f"{path}: each of the groups {some(splits)} becomes a split. --fields GROUP/NAME takes one.")
    inside = {array for split in splits.values() for array in split.values()}
    if outside := [name for name, array in arrays.items() if array not in inside]:
        notices.append(f"{path}: left out, for lying outside the splits {some(splits)}: {some(outside)}.")
    for split, own in splits.items():
        if any(array.shape and array.shape[0] for array in own.values()):
            listed[split] = samples_by_row(listing, f"{path}, group {split}", own, prefix, options)
        else:
            notices.append(f"{path}: the group {split} has no rows, and is left out.")
    return listed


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
