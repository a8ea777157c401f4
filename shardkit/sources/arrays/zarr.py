"""Zarr stores, which are folders. Those that name their dimensions are read as NetCDF is, and others as HDF5 is."""

from collections import defaultdict
from typing import Any

from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, import_extra
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.archives.store import is_in_archive
from shardkit.sources.arrays import labelled
from shardkit.sources.arrays.groups import samples_by_split
from shardkit.sources.arrays.rows import StoredArray, fitting_rows, reading
from shardkit.sources.kinds import Kinds
from shardkit.sources.layout.splits import nested, split_in_file_name
from shardkit.sources.samples import Listing, Samples
from shardkit.sources.shards.paths import is_shard_name
from shardkit.storage.names import natural_key
from shardkit.storage.urls import is_web
from shardkit.text import some

_METADATA = ("zarr.json", ".zgroup", ".zarray", ".zmetadata")


def are_stores(paths: list[str], kinds: Kinds) -> bool:
    """Whether each path is a store, or a folder that holds mostly stores."""
    return all(map(_stores_at, paths))


def _stores_at(path: str) -> list[str]:
    if is_web(path) or is_shard_name(path) or not files.is_folder(path):
        return []
    if any(files.exists(files.join(path, name)) for name in _METADATA):
        return [path]
    names = files.entries(path)
    stores = sorted((name for name in names if name.lower().endswith(".zarr")), key=natural_key)
    return [files.join(path, name) for name in stores] if 2 * len(stores) >= len(names) else []


def list_stores(given: list[str], options: SourceOptions, kinds: Kinds) -> Listing:
    """The rows of the stores, one store after the other. Stores or groups that are named as splits are splits."""
    paths = list(dict.fromkeys(store for path in given for store in _stores_at(files.absolute(path))))
    if packed := [path for path in paths if is_in_archive(files.join(path, "."))]:
        raise DataError(f"{packed[0]}: a Zarr store is not read from an archive. Unpack it, and give its folder.")
    root, names = files.relative_to_common_folder(paths)
    listing = Listing(paths[0] if len(paths) == 1 else root, paths, by_row=True, options_used={"rows"})
    are_splits = len(names) > 1 and all(map(split_in_file_name, names))
    parts: dict[str, list[tuple[str, Samples]]] = defaultdict(list)
    for path, name in zip(paths, names, strict=True):
        listing.digest.add(root, [f"{name}/{chunk}" for chunk in files.walk(path).names])
        prefix, outer = f"{name}:" if len(paths) > 1 else "", split_in_file_name(name) if are_splits else ""
        for split, samples in samples_by_split(listing, path, _arrays_in(path, listing), prefix, options).items():
            parts[nested(outer or "", split)].append((path, samples))
    listing.splits = {split: labelled.join_files(pieces) for split, pieces in parts.items()}
    return listing


def _arrays_in(path: str, listing: Listing) -> dict[str, StoredArray]:
    zarr = import_extra("zarr", "xarray", f"{path} is a Zarr store. Reading it")
    with reading(path):
        top = zarr.open(path, mode="r")
        members = [("", top)] if isinstance(top, zarr.Array) else sorted(top.members(max_depth=None))
    arrays = {name: array for name, array in members if isinstance(array, zarr.Array)}
    for name, array in arrays.items():  # Format 2 keeps these in hidden files, which a walk passes over.
        listing.digest.add_text(f"{name} {array.shape} {sorted(array.attrs.items())}")
    if "" not in arrays and any(map(_names_dimensions, arrays.values())):
        return labelled.arrays_in(path, listing.notices)
    if packed := [name or "array" for name, array in arrays.items() if labelled.is_packed(array)]:
        raise DataError(
            f"{path}: {some(packed)} has a scale_factor or add_offset, which are applied only in a group that names "
            "its dimensions. Give the whole store, as xarray wrote it."
        )
    return {name or "array": _PlainArray(path, name, array) for name, array in arrays.items()}


def _names_dimensions(array: Any) -> bool:
    return "_ARRAY_DIMENSIONS" in array.attrs or bool(getattr(array.metadata, "dimension_names", None))


class _PlainArray(StoredArray):
    """An array with no names for its dimensions, opened by each process that reads it."""

    def __init__(self, path: str, name: str, array: Any) -> None:
        super().__init__(f"{path}, array {name}" if name else path, array.shape, array.dtype)
        self._path, self._name = path, name
        if array.shape:
            self.chunk_rows = fitting_rows(min(array.chunks[0], array.shape[0]), self.row_bytes)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        import zarr

        with reading(f"{self.where}, rows {start} to {stop - 1}", BadSampleError):
            return self.opened(lambda: zarr.open_array(self._path, path=self._name, mode="r"))[start:stop]
