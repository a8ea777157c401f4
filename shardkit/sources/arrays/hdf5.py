"""HDF5 files, MATLAB 7.3 included: finding their arrays, and reading their rows."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import import_module
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, ShardkitError, StorageError, import_extra, storage_error
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.arrays import labelled
from shardkit.sources.arrays.groups import samples_by_split
from shardkit.sources.arrays.rows import StoredArray, fitting_rows, members, reading
from shardkit.sources.columns import BadValueError, Numbers
from shardkit.sources.samples import Listing, Samples, SourceSample
from shardkit.storage.names import natural_key
from shardkit.text import counted, some

# What HDF5's scales and images, MATLAB and PyTables note for themselves.
_BOOKKEEPING = re.compile(
    r"(DIMENSION|REFERENCE|IMAGE|PAL|MATLAB|PYTABLES|FIELD)_.*|CLASS|NAME|PALETTE|TITLE|VERSION|FLAVOR|NROWS|EXTDIM"
)


def has_signature(file: IO[bytes]) -> bool:
    # The signature follows any user block, whose size is 512 times a power of two.
    for offset in (0, *(512 << power for power in range(12))):
        file.seek(offset)
        if file.read(8) == b"\x89HDF\r\n\x1a\n":
            return True
    return False


def _open_hdf5(path: str) -> Any:
    import h5py

    with files.open_file(path) as file:
        start = file.read(16)
    try:
        # Whole chunks are cached by `rows`, so HDF5's own cache would only add a copy.
        return h5py.File(path if files.is_local(path) else files.open_file(path), "r", rdcc_nbytes=0)
    except ShardkitError:
        raise
    except OSError as error:
        if isinstance(error, BlockingIOError):
            raise StorageError(f"{path}: another program has it open for writing. Close it there first.") from error
        if error.errno:
            raise storage_error(path, "read", error) from error
        if start.startswith(b"MATLAB 5"):
            raise DataError(f"{path}: this MATLAB format is not HDF5. Save it again with the option -v7.3.") from error
        cause = "it is cut short" if "truncated file" in str(error) else error
        raise DataError(f"{path}: cannot read it as HDF5: {cause}. Restore the file from a copy.") from error


def _refuse_remote_links(path: str, file: Any) -> None:
    """Refuse a remote file whose data lies in other files. HDF5 would look for that data in this file's stream."""
    import h5py

    def leads_out(name: str, link: Any) -> str | None:
        found = file.get(name) if isinstance(link, h5py.HardLink) else None
        is_spread = isinstance(found, h5py.Dataset) and (found.is_virtual or found.external)
        return name if is_spread or isinstance(link, h5py.ExternalLink) else None

    if not files.is_local(path) and (name := file.visititems_links(leads_out)):
        raise DataError(
            f"{path}: {name} lies in other files, which HDF5 cannot follow from a URL or an archive. "
            "Download them all, unpacked."
        )


def _matlab_class(dataset: Any) -> str:
    name = dataset.attrs.get("MATLAB_class", "")
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def _plain_offset(path: str, dataset: Any) -> int | None:
    """Where a dataset's values begin, if they lie in this very file in one run, just as NumPy holds them."""
    import h5py

    if dataset.chunks or dataset.external or dataset.is_virtual or dataset.file.filename != path:
        return None
    if dataset.dtype.hasobject or dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True):
        return None
    return dataset.id.get_offset() if dataset.id.get_storage_size() == dataset.nbytes > 0 else None


class Hdf5Array(StoredArray):
    """A dataset, opened by each process that reads it."""

    def __init__(self, path: str, name: str, dataset: Any) -> None:
        import h5py

        super().__init__(f"{path}, dataset {name}", dataset.shape, dataset.dtype)
        self._path, self._name, self._matlab_class = path, name, _matlab_class(dataset)
        if self._matlab_class == "char":
            self.dtype = np.dtype(object)
        self._offset = None if self._matlab_class else _plain_offset(path, dataset)
        self._needs_plugin = False
        self._unwritten: NDArray[np.bool_] | None = None
        self._stored_rows = dataset.chunks[0] if dataset.chunks else max(self.shape[:1] or (1,))
        """The rows of a chunk, or all rows. `_unwritten` has a flag for each such run."""
        is_filtered = dataset.id.get_create_plist().get_nfilters() > 0
        # A row that is spread over many plain chunks is slow to read alone, too.
        if dataset.chunks and (is_filtered or dataset.chunks[1:] != self.shape[1:]):
            self.chunk_rows = fitting_rows(min(dataset.chunks[0], self.shape[0]), self.row_bytes)
        names = h5py.check_enum_dtype(dataset.dtype)
        if names and sorted(names.values()) == list(range(len(names))):
            self.label_names = sorted(names, key=names.get)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        dataset = self.opened(self._open)
        try:
            rows = dataset[start:stop]
        except Exception:
            with reading(f"{self.where}, rows {start} to {stop - 1}", BadSampleError):
                raise
        return self._as_matlab_means(rows)

    def whole(self) -> NDArray[Any]:
        """All of the dataset, which may be a scalar."""
        if self._unwritten is not None:
            raise DataError(f"{self.where}: part of it was never written, and would read as zeros. Write it again.")
        with reading(self.where):
            return self._as_matlab_means(self.opened(self._open)[...])

    def _as_matlab_means(self, rows: NDArray[Any]) -> NDArray[Any]:
        if self._matlab_class == "logical":
            return rows.astype(bool)
        if self._matlab_class == "char":
            texts = [row.astype("<u2").tobytes().decode("utf-16-le", "replace") for row in rows]
            return np.array(texts, object)
        return rows

    def read_at(self, rows: Numbers) -> NDArray[Any]:
        # HDF5's own selection of scattered rows is slower than reading each alone.
        if self._offset is None:
            return super().read_at(rows)
        data, offsets = np.empty(len(rows) * self.row_bytes, np.uint8), self._offset + rows * self.row_bytes
        files.store_for(self._path).read_rows(self._path, offsets.tolist(), self.row_bytes, data.data)
        return np.ndarray((len(rows), *self.shape[1:]), self.dtype, data)

    def fault(self, row: int) -> BadValueError | None:
        if self._unwritten is None or not self._unwritten[row // self._stored_rows]:
            return None
        return BadValueError(
            f"this row of {self._name} was never written, and would read as zeros. "
            "Write the file again, or leave such rows out with --on-error skip."
        )

    def examine(self, fingerprint: files.Fingerprint) -> list[str]:
        with _open_hdf5(self._path) as file, reading(self.where):
            dataset = file[self._name]
            self._check_filters(dataset)
            if dataset.file.filename != file.filename:
                fingerprint.add_file(dataset.file.filename)
            if dataset.is_virtual:
                return self._check_virtual(dataset, fingerprint)
            for name, offset, size in dataset.external or ():
                if files.size(name) < offset + min(size, self.nbytes):
                    raise DataError(f"{self.where}: its data file {name} is cut short. Restore it from a copy.")
                fingerprint.add_file(name)
            return self._find_unwritten(dataset)

    def _open(self) -> Any:
        if self._needs_plugin:
            import_extra("hdf5plugin", "codecs", f"The compression of {self.where}")
        with reading(self.where):
            return _open_hdf5(self._path)[self._name]

    def _check_filters(self, dataset: Any) -> None:
        import h5py

        properties = dataset.id.get_create_plist()
        for code, *_ in map(properties.get_filter, range(properties.get_nfilters())):
            if code >= h5py.h5z.FILTER_RESERVED and code != h5py.h5z.FILTER_LZF:
                if not h5py.h5z.filter_avail(code):
                    import_extra("hdf5plugin", "codecs", f"The compression of {self.where}")
                with suppress(ImportError):  # The filter may come from HDF5_PLUGIN_PATH instead.
                    self._needs_plugin = bool(import_module("hdf5plugin"))
            if not h5py.h5z.filter_avail(code):
                raise DataError(
                    f"{self.where}: it is compressed with HDF5 filter {code}, which is not installed. "
                    "Set HDF5_PLUGIN_PATH to the folder of its plugin."
                )

    def _check_virtual(self, dataset: Any, fingerprint: files.Fingerprint) -> list[str]:
        mapped, notices, holder = 0, [], dataset.file.filename
        for space, file_name, name, _ in dataset.virtual_sources():
            candidates = [holder] if file_name == "." else [files.join(files.parent(holder), file_name)]
            candidates.append(files.join(files.parent(holder), os.path.basename(file_name)))
            path = next(filter(files.exists, candidates), None)
            if path:
                with _open_hdf5(path) as file:
                    if name in file:
                        source = Hdf5Array(path, name, file[name])
                        if (path, file[name].name) != (holder, dataset.name):
                            notices += source.examine(fingerprint)
                        if source._unwritten is not None:
                            notices.append(f"{source.where}: some rows were never written, and read as zeros.")
                        self._needs_plugin |= source._needs_plugin
                        fingerprint.add_file(path)
                        mapped += space.get_select_npoints()
                        continue
            raise DataError(
                f"{self.where}: it is virtual, and its source {name} in {file_name} is missing, so it would read as "
                "zeros. Put that file beside this one."
            )
        if mapped < dataset.size:
            notices.append(f"{self.where}: part of it is mapped to no source, and reads as {dataset.fillvalue}.")
        return notices

    def _find_unwritten(self, dataset: Any) -> list[str]:
        """Mark as bad the rows of which no chunk was written. Returns a notice for other unwritten chunks."""
        import h5py

        if dataset.chunks:
            grid = [math.ceil(size / chunk) for size, chunk in zip(self.shape, dataset.chunks, strict=True)]
            missing = math.prod(grid) - dataset.id.get_num_chunks()
        else:
            grid, missing = [1], 1 if self.nbytes and not dataset.id.get_storage_size() else 0
        if missing <= 0:
            return []
        unwritten = np.ones(grid[0], bool)
        if dataset.chunks:
            dataset.id.chunk_iter(lambda chunk: unwritten.put(chunk.chunk_offset[0] // self._stored_rows, False))
        # With a fill value that the writer chose, unwritten chunks are taken to be intended.
        has_fill = dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
        if not has_fill and unwritten.any():
            self._unwritten, self.has_faults = unwritten, True
            missing -= int(unwritten.sum()) * math.prod(grid[1:])
        if not missing:
            return []
        return [f"{self.where}: {counted(missing, 'chunk')} never written will read as {dataset.fillvalue}."]


def list_rows(listing: Listing, path: str, prefix: str, options: SourceOptions) -> dict[str, Samples]:
    """One sample for each row of the file's datasets. Groups may be splits."""
    if (arrays := _arrays_in(path, listing.notices)) is None:
        return labelled.list_rows(listing, path, prefix, options)
    listing.notices += _attributes_left_out(path, listing.where)  # One notice for all files that are alike.
    return samples_by_split(listing, path, arrays, prefix, options)


def load_file(path: str, options: SourceOptions) -> SourceSample:
    """All of a file's datasets as one sample, each whole and under its own name."""
    loaded: SourceSample = {}
    try:
        if (arrays := _arrays_in(path, [])) is None:
            return labelled.load_file(path, options)
        files.check_size(path, sum(array.nbytes for array in arrays.values()), options.max_sample_bytes)
        for name, array in arrays.items():
            with closing(array):
                array.examine(files.Fingerprint())
                loaded |= members(array.whole(), name)
    except DataError as error:
        raise BadSampleError(str(error)) from error
    return loaded


def notices_of(path: str) -> list[str]:
    """What `load_file` leaves out, or reads in a way that may surprise."""
    notices: list[str] = []
    if (arrays := _arrays_in(path, notices)) is None:
        return labelled.notices_of(path)
    notices += [text for array in arrays.values() for text in array.examine(files.Fingerprint())]
    return notices + _attributes_left_out(path, path)


def _attributes_left_out(path: str, where: str) -> list[str]:
    names: set[str] = set()
    # No value depends on them, so attributes that cannot be listed are no reason to refuse the file.
    with _open_hdf5(path) as file, suppress(KeyError, OSError, RuntimeError, ValueError):
        names.update(map(str, file.attrs))
        file.visititems(lambda _, item: names.update(map(str, item.attrs)))
    lost = sorted(name for name in names if not _BOOKKEEPING.fullmatch(name))
    advice = "To keep one, save it as a dataset, or give it in a table with --attach."
    return [f"{where}: HDF5 attributes are not converted: {some(lost)}. {advice}"] if lost else []


def _arrays_in(path: str, notices: list[str]) -> dict[str, Hdf5Array] | None:
    """The file's arrays by name. None for a NetCDF-4 file, whose stored numbers are not its values."""
    unusable: list[str] = []
    with _open_hdf5(path) as file, reading(path):
        _refuse_remote_links(path, file)
        datasets = dict(_datasets(file, "", (), unusable))
        if "_NCProperties" in file.attrs or any(map(_is_netcdf_variable, datasets.values())):
            return None
        reasons = {name: _why_unusable(dataset) for name, dataset in datasets.items()}
        unusable += [f"{name} ({reason})" for name, reason in reasons.items() if reason]
        arrays = {name: Hdf5Array(path, name, datasets[name]) for name in datasets if not reasons[name]}
        packed = [name for name in arrays if labelled.is_packed(datasets[name])]
        is_matlab = any(_matlab_class(datasets[name]) for name in arrays)
    if not arrays:
        content = f" It holds only {some(unusable)}." if unusable else ""
        raise DataError(f"{path}: it has no datasets of numbers or text.{content} Save the data as plain arrays.")
    if unusable:
        notices.append(f"{path}: left out: {some(unusable)}.")
    if packed:
        notices.append(
            f"{path}: the scale_factor and add_offset of {some(packed)} are not applied. To apply them, and any "
            "_FillValue, give the file the suffix .nc."
        )
    if is_matlab:
        notices.append(f"{path}: MATLAB stores axes in reverse, so rows lie along the last axis that MATLAB shows.")
    return arrays


def _is_netcdf_variable(dataset: Any) -> bool:
    """Whether a dataset shows its file to be NetCDF-4. Only files written since 2016 say so themselves."""
    attributes = dataset.attrs
    has_gaps = "_FillValue" in attributes or "missing_value" in attributes
    return "_Netcdf4Dimid" in attributes or (
        "DIMENSION_LIST" in attributes and (has_gaps or labelled.is_packed(dataset))
    )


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
    if "PAL_VERSION" in dataset.attrs:
        return "a palette"
    if dataset.is_scale and not _labels_rows(dataset):
        return "the coordinates of an axis"
    if any(h5py.check_ref_dtype(part.base) for part in [dtype[name] for name in dtype.names or ()] or [dtype]):
        return "a MATLAB cell array, which is stored as references" if _matlab_class(dataset) else "references"
    return None


def _labels_rows(scale: Any) -> bool:
    """Whether a dimension scale has a value for each sample: it is attached to a first axis, or to none."""
    axes = [axis for _, axis in scale.attrs.get("REFERENCE_LIST", ())]
    return not axes or 0 in axes
