"""NetCDF files and Zarr stores, whose arrays name their dimensions and say how stored numbers become values.

xarray opens them, and applies scale, offset and fill values. Each step along the time dimension is one sample.
"""

import re
import uuid
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, import_extra
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.arrays.groups import samples_by_split
from shardkit.sources.arrays.rows import Rows, StoredArray, fitting_rows, native, reading
from shardkit.sources.columns import Stacked
from shardkit.sources.samples import Listing, Samples, SourceSample
from shardkit.text import counted, some

NETCDF_SUFFIXES = (".nc", ".nc3", ".nc4", ".netcdf")
_TIME_NAME = re.compile(r"(.*_)?(time|date)s?(_counter)?", re.IGNORECASE)
_SAMPLE_NAME = re.compile(r"(sample|example|instance)s?|batch", re.IGNORECASE)
_SPACE_NAME = re.compile(r"[nr]?(lat|lon)(itude|gitude)?|[xyz]|band|(.*_)?p?lev(el)?|depth|height", re.IGNORECASE)
_UNWRITTEN = 9.969209968386869e36  # What NetCDF puts in floats that were never written, with no attribute to say so.
_VERSIONS = "expver"  # ERA5 may spread its final and preliminary steps over this dimension, each NaN in the other.
_WHOLE_FILE = "__file__"


def has_signature(file: IO[bytes]) -> bool:
    """Whether a file is NetCDF-3. NetCDF-4 is HDF5, whose reader hands it over."""
    return file.read(4) in (b"CDF\x01", b"CDF\x02", b"CDF\x05")


def is_packed(array: Any) -> bool:
    """Whether the attributes of an HDF5 or Zarr array say that its numbers are to be scaled."""
    return "scale_factor" in array.attrs or "add_offset" in array.attrs


def _open_groups(path: str) -> dict[str, Any]:
    """Each group as an `xarray.Dataset` whose values are not yet read, by the prefix of its variables' names."""
    xarray = import_extra("xarray", "xarray", f"{path} is NetCDF or Zarr. Reading it")
    how = _engine(path)
    import_extra(how["engine"], "xarray", f"Reading {path}")

    def opened(decode_times: bool) -> dict[str, Any]:
        source = path if how["engine"] == "zarr" or files.is_local(path) else files.open_file(path)
        common = {"decode_times": decode_times, "decode_timedelta": False, "decode_coords": "all", "cache": False}
        if how["engine"] == "scipy":
            return {"": xarray.open_dataset(source, **how, **common)}
        groups = xarray.open_groups(source, **how, **common)
        return {f"{name}/".lstrip("/"): group for name, group in groups.items()}

    with reading(path), warnings.catch_warnings(action="ignore"):
        with suppress(ValueError, OverflowError):  # Units such as "months since" name no exact time, and stay numbers.
            return opened(decode_times=True)
        return opened(decode_times=False)


def _engine(path: str) -> dict[str, Any]:
    if files.is_folder(path):
        return {"engine": "zarr"}
    with files.open_file(path) as file:
        start = file.read(4)
    if start == b"CDF\x05":
        raise DataError(f"{path}: the CDF-5 form of NetCDF is not read. Rewrite it with `nccopy -k nc4`.")
    if start.startswith((b"PK", b"GRIB")):
        raise DataError(f"{path}: it is a zip or GRIB file, not NetCDF. Name a zip .zip, and turn GRIB into NetCDF.")
    # The netCDF4 package would read the missing part of a cut NetCDF-3 file as zeros.
    return {"engine": "scipy"} if start.startswith(b"CDF") else {"engine": "h5netcdf", "phony_dims": "sort"}


def _holds_times(variable: Any) -> bool:
    return variable.dtype.kind == "M" or " since " in str({**variable.attrs, **variable.encoding}.get("units"))


def _sample_dimension(group: Any) -> str:
    """That of the labels, or time, or else the first of the largest variable. A single map or volume is one sample."""
    variables = sorted(group.data_vars.values(), key=lambda variable: -variable.nbytes)
    names = list(dict.fromkeys(name for variable in variables for name in variable.dims))
    if "label" in group.variables and group["label"].ndim == 1:
        return group["label"].dims[0]
    if names and _SAMPLE_NAME.fullmatch(names[0]):
        return names[0]
    for name in names:
        if _TIME_NAME.fullmatch(name) or _holds_times(group[name]) or group[name].attrs.get("axis") == "T":
            return name
    if not names or _SPACE_NAME.fullmatch(names[0]) or group[names[0]].attrs.get("axis") in ("X", "Y", "Z"):
        return _WHOLE_FILE
    # A grid in a projection has no coordinates of its own, but a latitude and longitude for each cell.
    is_grid = any(coordinate.ndim > 1 and names[0] in coordinate.dims for coordinate in variables[0].coords.values())
    return _WHOLE_FILE if is_grid and variables[0].ndim == 2 else names[0]


def _values(variable: Any) -> NDArray[Any]:
    """A variable's values: NaN where it has none, and times as ISO text."""
    values = variable.values
    if values.dtype.kind == "f":
        values = np.where(values == _UNWRITTEN, np.nan, values) if values.itemsize > 2 else values
        if _VERSIONS in variable.dims:
            return np.fmax.reduce(values, variable.dims.index(_VERSIONS))
    elif values.dtype.kind == "M":
        unit: Any = "s" if (np.isnat(values) | (values == values.astype("M8[s]"))).all() else "us"
        return np.asarray(np.datetime_as_string(values, unit), object)
    elif values.dtype.kind in "OT":  # Text, or the dates of a model's calendar.
        return np.vectorize(lambda item: item.isoformat() if hasattr(item, "isoformat") else item, [object])(values)
    return values


class _Variable(StoredArray):
    """A variable with the samples' dimension first, opened by each process that reads it."""

    def __init__(self, path: str, file_token: bytes, key: tuple[str, str], dimension: str, variable: Any) -> None:
        self._path, self._key, self._dimension = path, key, dimension
        merged = _VERSIONS if variable.dtype.kind == "f" else None
        others = [size for name, size in variable.sizes.items() if name not in (dimension, merged)]
        dtype = np.dtype(object) if variable.dtype.kind in "MOT" else variable.dtype
        super().__init__(f"{path}, variable {''.join(key)}", (variable.sizes.get(dimension, 1), *others), dtype)
        self.file_token = file_token
        # A read through xarray takes a fraction of a millisecond whatever its size, so small rows are read in runs.
        least = max(1, (1 << 16) // max(self.row_bytes, 1))
        chunk = variable.encoding.get("preferred_chunks", {}).get(dimension, 1)
        self.chunk_rows = fitting_rows(min(chunk * -(-least // chunk), self.shape[0]), self.row_bytes)
        self.axes: list[str] = []
        """The other dimensions in their order, each marked if its coordinate falls."""
        self.steps: NDArray[Any] | None = None
        """The time or other coordinate of each row. Only the listing needs them, so workers get none."""
        self.is_time = key[1] in (dimension, "time", "valid_time") and _holds_times(variable)
        meanings, ids = str(variable.attrs.get("flag_meanings", "")).split(), variable.attrs.get("flag_values", ())
        if meanings and np.array_equal(ids, range(len(meanings))):
            self.label_names = meanings

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "steps": None}

    def read(self, start: int, stop: int) -> NDArray[Any]:
        groups = self.opened(lambda: _open_groups(self._path))
        variable = groups[self._key[0]].variables[self._key[1]]
        with reading(f"{self.where}, rows {start} to {stop - 1}", BadSampleError):
            if self._dimension == _WHOLE_FILE:
                return _values(variable.compute().set_dims((_WHOLE_FILE, *variable.dims))).copy()
            rows = variable[{self._dimension: slice(start, stop)}].compute()
            return np.require(_values(rows.transpose(self._dimension, ...)), requirements=("C", "W"))


def arrays_in(path: str, notices: list[str]) -> dict[str, StoredArray]:
    """The variables that have a value for each sample, and the coordinates that name the samples, such as time."""
    arrays: dict[str, StoredArray] = {}
    token, constant = uuid.uuid4().bytes, []
    for prefix, group in _open_groups(path).items():
        with group:
            if not group.data_vars:
                continue
            dimension = _sample_dimension(group)
            with reading(path):
                steps = _steps_in(group, dimension)
            for name, variable in group.variables.items():
                if name in group.data_vars:
                    is_field = dimension in (_WHOLE_FILE, *variable.dims)
                    constant += [prefix + name] if variable.ndim and not is_field else []
                elif dimension == _WHOLE_FILE:
                    is_field = not variable.ndim and _holds_times(variable)
                else:
                    is_field = variable.dims == (dimension,)
                if is_field:
                    arrays[prefix + name] = array = _Variable(path, token, (prefix, name), dimension, variable)
                    array.steps = steps
                    array.axes = [
                        _directed(group, axis) for axis in variable.dims if axis not in (dimension, _VERSIONS)
                    ]
    if not arrays:
        raise DataError(f"{path}: it holds no variables but coordinates. Check that it is the right file.")
    if constant:
        notices.append(f"{path}: left out, for being the same in every sample: {some(constant)}.")
    return arrays


def _steps_in(group: Any, dimension: str) -> NDArray[Any] | None:
    """The values of the coordinate that tells the samples apart, if there is one."""
    along = () if dimension == _WHOLE_FILE else (dimension,)
    names = [name for name, each in group.coords.items() if each.dims == along and _holds_times(each)]
    names = [dimension] if dimension in group.coords else names
    return np.ravel(_values(group.variables[names[0]])).astype(object) if names else None


def _directed(group: Any, axis: str) -> str:
    index = group.indexes.get(axis)
    return f"falling {axis}" if index is not None and len(index) > 1 and index.is_monotonic_decreasing else axis


def list_rows(listing: Listing, path: str, prefix: str, options: SourceOptions) -> dict[str, Samples]:
    """One sample for each time step. Groups may be splits."""
    return samples_by_split(listing, path, arrays_in(path, listing.notices), prefix, options)


def join_files(parts: Sequence[tuple[str, Samples]]) -> Samples:
    """The rows of several files, given with their paths, one file after the other.

    Files that hold other variables for the same time steps, as the parts of an ERA5 download do, become one.
    """
    by_steps: dict[object, list[tuple[str, Samples]]] = defaultdict(list)
    is_mixed = len({frozenset(samples.fields) for _, samples in parts}) > 1
    for path, samples in parts:
        earlier = by_steps[(is_mixed and _time_steps(samples)) or path]
        if earlier and _agree(earlier[-1][1], samples):
            earlier[-1][1].fields = samples.fields | earlier[-1][1].fields
        else:
            earlier.append((path, samples))
    (first_path, first), *others = (part for same in by_steps.values() for part in same)
    for path, samples in others:
        if samples.fields.keys() != first.fields.keys():
            raise DataError(
                f"{path}: it holds {some(samples.fields)}, but {files.base_name(first_path)} holds "
                f"{some(first.fields)}. Choose common fields with --fields, or convert them apart."
            )
        for name, ref in samples.fields.items():
            ours, theirs = _axes(ref.column), _axes(first.fields[name].column)
            if ours != theirs and _undirected(ours) == _undirected(theirs):
                raise DataError(
                    f"{path}: its {name} runs along {some(ours)}, but that of {files.base_name(first_path)} along "
                    f"{some(theirs)}. Make them alike with xarray's transpose() or sortby(), or convert them apart."
                )
    return Samples.stack([first, *(samples for _, samples in others)])


def report_unequal_steps(listing: Listing) -> None:
    """Give a notice of fields that are paired by row though their times differ, which a forecast's target may mean."""
    for samples in listing.splits.values():
        known = [(name, steps) for name, ref in samples.fields.items() if (steps := _steps(ref.column)) is not None]
        for (name, ours), (other, theirs) in pairwise(known):
            if len(rows := np.flatnonzero(ours != theirs)):
                listing.notices.append(
                    f"{samples.origin(rows[0])}: fields are paired by row, so {name} at {ours[rows[0]]} goes with "
                    f"{other} at {theirs[rows[0]]} ({counted(len(rows), 'such row')}). If that is wrong, make their "
                    "coordinates alike with xarray's align()."
                )
                break


def report_unequal_axes(listing: Listing) -> None:
    """Give a notice of fields whose maps are mirrored or transposed against each other."""
    for samples in listing.splits.values():
        firsts: dict[frozenset[str], tuple[str, list[str]]] = {}
        for name, ref in samples.fields.items():
            ours = _axes(ref.column)
            other, theirs = firsts.setdefault(frozenset(_undirected(ours)), (name, ours))
            if ours != theirs:
                listing.notices.append(
                    f"{listing.where}: {name} runs along {some(ours)}, but {other} along {some(theirs)}, so their "
                    "cells do not match. If they should, make them alike with xarray's transpose() or sortby()."
                )
                break


def _steps(column: object) -> NDArray[Any] | None:
    if isinstance(column, Stacked):
        parts: list[Any] = list(map(_steps, column.columns))
        if any(part is None for part in parts):
            return None
        return np.concatenate(parts)[np.cumsum([0, *map(len, parts)])[column.which] + column.inner]
    if isinstance(column, Rows) and isinstance(column.array, _Variable) and column.array.steps is not None:
        return column.array.steps[column.rows]
    return None


def _axes(column: object) -> list[str]:
    if isinstance(column, Stacked):
        return _axes(column.columns[0])  # `join_files` has compared the others.
    return column.array.axes if isinstance(column, Rows) and isinstance(column.array, _Variable) else []


def _undirected(axes: list[str]) -> set[str]:
    return {axis.removeprefix("falling ") for axis in axes}


def _time_steps(samples: Samples) -> tuple[Any, ...]:
    for column, *_ in samples.fields.values():
        if isinstance(column, Rows) and isinstance(column.array, _Variable) and column.array.is_time:
            return tuple(column.values())
    return ()


def _agree(first: Samples, second: Samples) -> bool:
    """Whether the fields that both have are only coordinates, or parts of their paths, with equal values."""
    shared = [(ref.column, second.fields[name].column) for name, ref in first.fields.items() if name in second.fields]
    return len(shared) < len(second.fields) and all(
        np.ndim(ours.first()) == 0 and list(ours.values()) == list(theirs.values()) for ours, theirs in shared
    )


def load_file(path: str, options: SourceOptions) -> SourceSample:
    """All of a file's variables as one sample, each whole and under its own name."""
    try:
        groups = _open_groups(path)
    except DataError as error:
        raise BadSampleError(str(error)) from error
    variables = {prefix + name: group.variables[name] for prefix, group in groups.items() for name in group.data_vars}
    files.check_size(path, sum(variable.nbytes for variable in variables.values()), options.max_sample_bytes)
    with reading(path, BadSampleError):
        return {name: native(_values(variable)) for name, variable in variables.items()}


def notices_of(path: str) -> list[str]:
    """What `load_file` leaves out."""
    lost = [prefix + name for prefix, group in _open_groups(path).items() for name in (*group.coords, *group.attrs)]
    advice = "To keep one, save it as a data variable."
    return [f"{path}: coordinates and attributes are left out of every file: {some(lost)}. {advice}"] if lost else []
