"""Reads what --attach names, and puts it into the listing: arrays by position, tables and dicts by sample name."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardkit.errors import DataError, StorageError, UsageError, redact
from shardkit.kernels.gather import crc32c
from shardkit.options import SourceOptions
from shardkit.options.parsers import Attachment
from shardkit.sources import files
from shardkit.sources.arrays.rows import native
from shardkit.sources.attach.fields import Cells, put_cells, put_columns
from shardkit.sources.attach.names import cells_of, places_of
from shardkit.sources.columns import Column, Numbers, Values
from shardkit.sources.kinds import Kinds, SourceKind
from shardkit.sources.python import without_tensor
from shardkit.sources.samples import Listing
from shardkit.sources.select import choose_samples
from shardkit.sources.tables.reading import read_table
from shardkit.sources.tables.types import Table
from shardkit.storage.checksum import bytes_of
from shardkit.storage.urls import local_path
from shardkit.text import counted, some

_HASHED_AT_ONCE = 16 << 20
_SPLIT = "{split}"


def attach(listing: Listing, attachments: Sequence[Attachment], options: SourceOptions, kinds: Kinds) -> None:
    """Add or replace fields. It comes before the other options, so that those can name the new fields."""
    read = files.Fingerprint()
    for attachment in attachments:
        name, values = attachment.field, attachment.values
        if isinstance(values, Mapping) or _has_names_as_index(values):
            found = [_dict_cells(listing, name, values)]
        elif not isinstance(values, str):
            found = []
            _attach_values(listing, name, values)
        else:
            found = _attach_file(listing, name, values, read, options, kinds)
        for cells in found:
            put_cells(listing, cells, _wanted(listing, options, kinds))
    listing.digest.add_text(str(read))
    listing.digest.watch(read)
    if listing.paths:  # A Python source has none, and so no fingerprint.
        listing.paths += read.paths()


def _wanted(listing: Listing, options: SourceOptions, kinds: Kinds) -> Any:
    """Which samples, counted through all splits, are left after --only."""
    chosen = replace(listing, splits=dict(listing.splits))
    if options.only:
        choose_samples(chosen, options.only, kinds)
    rows = {split: samples.rows for split, samples in chosen.splits.items()}
    return np.concatenate([np.isin(samples.rows, rows.get(split, ())) for split, samples in listing.splits.items()])


def _attach_file(
    listing: Listing, name: str, typed: str, read: files.Fingerprint, options: SourceOptions, kinds: Kinds
) -> list[Cells]:
    """Attach a file of arrays, or give the cells of a table. `FILE:PART` names an array, or the column of names."""
    path, colon, part = typed.rpartition(":")
    path, part = (path, part) if colon and kinds.of(path) and not kinds.of(typed) else (typed, "")
    path = local_path(os.path.expanduser(path))
    kind = kinds.of(path)
    if kind is kinds["table"]:
        table = read_table(files.read(_noted(path, read)), redact(path), replace(options, stack=None), kinds)
        listing.notices += table.notices
        return cells_of(listing, table, part, name)
    if kind is None or kind.list_rows is None:
        raise UsageError(
            f"--attach {redact(typed)}: give NAME=FILE with an npy, npz or HDF5 file, or a table of sample names in "
            "CSV, JSON Lines or Parquet."
        )
    if _SPLIT not in path:
        _refuse_splits(listing, redact(path))
    found: dict[str, dict[str, Column]] = {}
    for split in listing.splits:
        own = _noted(path.replace(_SPLIT, split), read)
        arrays, chunks = _arrays_in(own, name, part, kind, options)
        for field, column in arrays.items():
            _check_length(listing, split, redact(own), column)
            found.setdefault(field, {})[split] = column
        if chunks is not None and listing.splits[split].chunks is None:  # Else each row would inflate a chunk.
            listing.splits[split].chunks = chunks
            listing.notices.append(
                f"{redact(own)}: it is read in chunks, so samples are shuffled in runs. To mix them, convert OUT again."
            )
    for field, columns in found.items():
        put_columns(listing, field, columns, redact(path))
    return []


def _noted(path: str, read: files.Fingerprint) -> str:
    if not files.exists(path) or files.is_folder(path):
        raise StorageError(f"{redact(path)}: there is no such file. Check the path given to --attach.")
    read.add_file(path := files.absolute(path))
    return path


def _arrays_in(
    path: str, name: str, member: str, kind: SourceKind, options: SourceOptions
) -> tuple[dict[str, Column], Numbers | None]:
    """The file's arrays by the fields that they are to be, and each row's chunk. The rows stay in the file."""
    assert kind.list_rows is not None
    scratch, where = Listing(path, [path]), redact(path)
    reading = SourceOptions(max_sample_bytes=options.max_sample_bytes, max_fields=options.max_fields)
    if wanted := member or name:
        reading = replace(reading, fields=((wanted, wanted),))
    samples, *others = kind.list_rows(scratch, path, "", reading).values()
    arrays = {key: ref.alone() for key, ref in samples.fields.items()}
    if others:
        raise UsageError(f"{where}: it holds several splits. Give --attach a file with the arrays of one.")
    if not wanted:
        if list(arrays) == ["array"] or scratch.notices:
            raise UsageError(f"{where}: say which field it is, as in --attach embedding={where}")
        return arrays, samples.chunks
    if wanted not in arrays and (member or len(arrays) > 1):
        raise UsageError(
            f"{where}: it has the arrays {some(arrays, 20)}. Choose one, as in "
            f"--attach {name or 'NAME'}={where}:{next(iter(arrays))}"
        )
    return {name or member: arrays[wanted] if wanted in arrays else next(iter(arrays.values()))}, samples.chunks


def _attach_values(listing: Listing, name: str, values: Any) -> None:
    """Attach an array, a tensor or a list. A worker gets only the rows of its shard."""
    where = f"attach={{{name!r}: ...}}"
    _refuse_splits(listing, where)
    if np.ma.is_masked(values):
        raise DataError(f"{where}: a masked array would lose its mask. Give array.filled(value), or a dict by name.")
    if hasattr(values, "iloc") and not values.index.is_monotonic_increasing:
        raise UsageError(
            f"{where}: its index is out of order, so its rows may not be in that of the samples. Give "
            "values.sort_index(), or values.to_numpy() if they are, or make the samples' names its index, as text."
        )
    values = _plain(values) if not isinstance(values, list | tuple | range) else list(map(_plain, values))
    if not isinstance(values, list | np.ndarray):
        raise UsageError(f"{where}: give an array or list with a row for each sample, or a dict by sample name.")
    column, (split,) = Values(values), listing.splits  # type: ignore[arg-type]
    _check_length(listing, split, where, column)
    listing.digest.add_text(str(_checksum(values)))
    put_columns(listing, name, {split: column}, where)


def _has_names_as_index(values: Any) -> bool:
    """Whether it is a pandas Series or DataFrame whose index is text, so that its rows go by name."""
    return hasattr(values, "iloc") and all(isinstance(key, str) for key in values.index)


def _dict_cells(listing: Listing, name: str, values: Any) -> Cells:
    pairs = list(values.items() if isinstance(values, Mapping) else zip(values.index, values.to_numpy(), strict=True))
    names, cells = [str(key) for key, _ in pairs], [_plain(value) for _, value in pairs]
    table = Table(f"attach={{{name!r}: ...}}", {name: cells}, range(1, len(cells) + 1), "entry")
    listing.digest.add_text(str(_checksum([names, cells])))
    return Cells(name, table, name, places_of(listing, table, names))


def _plain(value: Any) -> Any:
    """A tensor or any other kind of array as NumPy's, with no copy where it holds numbers."""
    value = without_tensor(value)
    if not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    return array if array.ndim and array.dtype.kind in "biufc" else native(array)


def _checksum(value: Any, checksum: int = 0) -> int:
    """Of values in memory, by which a rerun sees whether they have changed."""
    if isinstance(value, np.ndarray) and value.ndim:
        checksum = crc32c(repr((value.dtype, value.shape)).encode(), checksum)
        step = max(1, _HASHED_AT_ONCE // max(1, value[:1].nbytes))
        for start in range(0, len(value), step):
            checksum = crc32c(bytes_of(value[start : start + step]), checksum)
    elif isinstance(value, list | tuple | dict):
        for item in [len(value), *(value.items() if isinstance(value, dict) else value)]:
            checksum = _checksum(item, checksum)
    else:
        checksum = crc32c(ascii(value).encode(), checksum)
    return checksum


def _refuse_splits(listing: Listing, where: str) -> None:
    if len(listing.splits) > 1:
        raise UsageError(
            f"{where}: an array is attached by position, and {listing.where} has the splits {some(listing.splits)}. "
            f"Save a file for each and put {_SPLIT} in its name, as in --attach 'embedding=emb-{_SPLIT}.npy'."
        )


def _check_length(listing: Listing, split: str, where: str, column: Column) -> None:
    if len(column) != (count := len(listing.splits[split])):
        owner = f"the split {split} of {listing.where}" if split else listing.where
        raise DataError(
            f"{where}: it has {counted(len(column), 'row')}, and {owner} has {counted(count, 'sample')}. Give one row "
            "for each, in their order, or attach a table with a column of sample names."
        )
