"""Reading Parquet through pyarrow."""

import json
from typing import Any

import numpy as np

from shardkit.errors import DataError, import_extra
from shardkit.sources.files import check_field_count
from shardkit.sources.labels import told_apart
from shardkit.sources.tables.types import Table, check_distinct


def read_parquet(data: bytes, path: str, max_fields: int, max_depth: int) -> Table:
    arrow = import_extra("pyarrow", "parquet", f"Reading {path}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    try:
        file = parquet.ParquetFile(arrow.BufferReader(data), page_checksum_verification=True)
        schema = file.schema_arrow
        check_field_count(path, len(schema), max_fields)
        check_distinct(path, schema.names)
        for column in schema:
            if _depth(column.type) > max_depth:
                raise DataError(
                    f"{path}: column {column.name!r} is nested more than {max_depth} deep. "
                    "Flatten it, or raise the limit with --max-json-depth."
                )
        stored = file.read(use_threads=False)
        columns = {
            name: [cell for chunk in stored[name].chunks for cell in _cells(arrow, chunk)] for name in schema.names
        }
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:  # the bytes are in memory: no I/O can fail
        raise DataError(f"{path} cannot be read as Parquet: {error} Copy or export it again.") from error
    table = Table(path, columns, range(1, stored.num_rows + 1), "row")
    _add_class_names(table, schema)
    return table


def _add_class_names(table: Table, schema: Any) -> None:
    """Note the names of each ClassLabel that Hugging Face's `datasets` describes in the schema."""
    try:
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
        for column in filter(table.columns.__contains__, features.keys()):
            inner = _item_of(features[column])
            if inner is features[column] and (names := _class_names(inner)):
                table.label_names[column] = names
            for member, feature in {"": inner, **(inner if isinstance(inner, dict) else {})}.items():
                if column not in table.label_names and (names := _class_names(_item_of(feature))):
                    table.item_names[column, member] = names
    except (ValueError, AttributeError, TypeError) as error:
        raise DataError(
            f"{table.path}: its Hugging Face metadata cannot be read ({error}). Export it again."
        ) from error


def _item_of(feature: Any) -> Any:
    """The feature of a list's items. Any other feature is returned as it is."""
    if isinstance(feature, list) and feature:
        return feature[0]
    is_list = isinstance(feature, dict) and feature.get("_type") in ("Sequence", "List", "LargeList")
    return feature.get("feature") if is_list else feature


def _class_names(feature: Any) -> list[str]:
    names = feature.get("names") if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else None
    return list(told_apart(dict(enumerate(map(str, names or ())))).values())


def _depth(kind: Any) -> int:
    return max((1 + _depth(kind.field(number).type) for number in range(kind.num_fields)), default=0)


def _cells(arrow: Any, chunk: Any) -> list[Any]:
    """Numbers keep their width as NumPy values; dates, times and decimals become text."""
    types = arrow.types
    if types.is_dictionary(chunk.type):
        chunk = chunk.dictionary_decode()
    if isinstance(chunk, arrow.FixedShapeTensorArray) and not chunk.null_count and len(chunk):
        return list(chunk.to_numpy_ndarray())
    if isinstance(chunk, arrow.ExtensionArray):
        chunk = chunk.storage
    kind = chunk.type
    if kind in (arrow.int64(), arrow.float64()):
        return chunk.to_pylist()
    if types.is_integer(kind) or types.is_floating(kind):
        return _with_gaps(chunk, chunk.drop_null().to_numpy())
    if (arrays := _arrays(arrow, chunk.drop_null())) is not None:
        return _with_gaps(chunk, arrays)
    if types.is_temporal(kind) or types.is_decimal(kind):
        return chunk.cast(arrow.string()).to_pylist()
    if types.is_struct(kind) and {kind.field(number).name for number in range(kind.num_fields)} == {"bytes", "path"}:
        # Hugging Face's Image and Video columns: the file's content, or else where it is.
        content, paths = chunk.flatten()[kind.get_field_index("bytes")], chunk.flatten()[kind.get_field_index("path")]
        return (paths if content.null_count > paths.null_count else content).to_pylist()
    return [_as_json(cell) for cell in chunk.to_pylist()] if kind.num_fields else chunk.to_pylist()


def _with_gaps(chunk: Any, values: Any) -> list[Any]:
    present = iter(values)
    return [next(present) if valid else None for valid in chunk.is_valid().to_pylist()]


def _arrays(arrow: Any, lists: Any) -> list[Any] | None:
    """An array for each cell of a column of lists of numbers, or None if they are anything else or are ragged."""
    types = arrow.types
    values, lengths = lists, []
    while types.is_list(values.type) or types.is_large_list(values.type) or types.is_fixed_size_list(values.type):
        compute = import_extra("pyarrow.compute", "parquet", "Reading Parquet")
        lengths.append(compute.list_value_length(values).to_numpy())
        values = values.flatten()
        if values.null_count:
            return None
    if not lengths or not (types.is_integer(values.type) or types.is_floating(values.type)):
        return None
    inner = [np.unique(level) for level in lengths[1:]]
    if any(len(sizes) > 1 for sizes in inner):
        return None
    rows = values.to_numpy().reshape(int(lengths[0].sum()), *(int(sizes.sum()) for sizes in inner))
    ends = np.cumsum(lengths[0], dtype=np.int64).tolist()
    return [rows[end - length : end] for end, length in zip(ends, lengths[0].tolist(), strict=True)]


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(member) for member in value]
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, str | int | float) else str(value)
