"""Building one shard's index, and joining such indexes into a dataset's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardkit.formats.block import encoded_texts
from shardkit.formats.codecs import encode_text, encode_value
from shardkit.formats.container import Entries, Entry, Measures, Placement
from shardkit.formats.index.index import END, NAME, POSITION_OF_RECORD, RECORD_AT_POSITION, Index, column_name
from shardkit.formats.index.pages import ALIGNMENT, IndexColumn, write_column_file
from shardkit.formats.schema import Field, role_of
from shardkit.storage.checksum import Buffer, bytes_of

_ENTRIES_HELD = 512  # Entries become columns this many at a time, so that a large shard costs only its columns.
_ROWS_COPIED = 1 << 18
_NOWHERE = Placement((), [], [], [])
_UNMEASURED = Measures()
_MEASURE_ROWS = {"moments": ("<f8", (3,)), "foreground": ("<u8", ())}  # The type and shape of a row in the index.


class IndexBuilder:
    """Collects the entries of one shard."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._entries: list[Entry] = []
        self._blocks: dict[str, list[NDArray[Any]]] = {}

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)
        if len(self._entries) == _ENTRIES_HELD:
            self._flush()

    def add_block(self, entries: Entries) -> None:
        """Add many samples, as `add` would add each."""
        if self._entries or not self._blocks:
            self._flush()
        block, count = entries.block, len(entries.block)
        columns: dict[str, Any] = {"row": block.rows, "start": entries.starts, "size": entries.sizes}
        texts = {column_name(NAME, "value"): block.names}
        for field in self._fields:
            name, column = field.name, partial(column_name, field)
            columns[column("present")] = np.ones(count, np.uint8)
            if field.inline:
                (texts if field.kind in ("text", "json") else columns)[column("value")] = block.values[name]
                continue
            payloads = block.payloads[name]
            if field.kind == "array":
                columns[column("shape")] = payloads.shapes
            columns[column("length")] = np.broadcast_to(payloads.contents.lengths, count)
            columns[column("offset")], columns[column("crc")] = entries.offsets[name], entries.checksums[name]
            if aspect := role_of(field).measure:
                runs, is_regular = payloads.measured, isinstance(payloads.measured, np.ndarray)
                columns[column("original_size")] = payloads.original_sizes
                columns[column(aspect)] = np.reshape(runs, (-1, 3)) if is_regular else np.concatenate(runs)
                columns[column(aspect) + END] = np.full(count, len(runs[0])) if is_regular else list(map(len, runs))
        for name, values in texts.items():
            encoded = encoded_texts(values)
            columns[name], columns[name + END] = np.frombuffer(encoded.data, np.uint8), encoded.lengths
        for name, values in columns.items():
            earlier = self._blocks[name][0]
            self._put(name, values, earlier.dtype.str, earlier.shape[1:])

    def write(self, file: IO[bytes], meta: Mapping[str, Any]) -> None:
        """Write the shard's index, with `meta` as JSON for its reader."""
        self._flush()
        arrays = {name: np.concatenate(blocks) for name, blocks in self._blocks.items()}
        arrays = {
            name: np.cumsum(array, dtype="<u8") if name.endswith(END) else array for name, array in arrays.items()
        }
        columns = _lay_out({name: self._describe(name, array) for name, array in arrays.items()})
        blocks: list[Buffer] = []
        for name, column in columns.items():
            blocks += [bytes_of(arrays[name][:1] if column.constant else arrays[name]), bytes(-column.size % ALIGNMENT)]
        write_column_file(file, blocks, columns, meta)

    def check(self, index: Index, count: int) -> None:
        """Refuse an index of `count` samples whose columns are not laid out as this builder's would be."""
        self._flush()
        for name, (block, *_) in self._blocks.items():
            if (column := index.columns.get(name)) is None:
                continue  # Reported when it is needed.
            is_ragged = name + END in self._blocks
            has_its_rows = not column.constant if is_ragged else column.rows == count
            if not has_its_rows or (column.dtype, column.shape) != (block.dtype.str, block.shape[1:]):
                raise index.damaged(f"its column {name!r} does not fit the manifest's fields")

    def _describe(self, name: str, array: NDArray[Any]) -> IndexColumn:
        # Readers bound a ragged column by its size on disk, so only per-sample columns are stored as constants.
        foldable = len(array) > 0 and not name.endswith(END) and name + END not in self._blocks
        constant = foldable and array.tobytes() == array[:1].tobytes() * len(array)
        return IndexColumn(array.dtype.str, len(array), array.shape[1:], constant, 0)

    def _flush(self) -> None:
        entries, self._entries = self._entries, []
        self._put("row", [entry.row for entry in entries], "<i8")
        self._put("start", [entry.start for entry in entries], "<u8")
        self._put("size", [entry.size for entry in entries], "<u8")
        self._put_bytes(column_name(NAME, "value"), [encode_text(entry.name) for entry in entries])
        for field in self._fields:
            present = [field.name in entry.values or field.name in entry.placements for entry in entries]
            self._put(column_name(field, "present"), present, "u1")
            if field.inline:
                self._put_values(field, entries)
            else:
                self._put_placements(field, [entry.placements.get(field.name, _NOWHERE) for entry in entries])
            if aspect := role_of(field).measure:
                self._put_measures(field, aspect, [entry.measures.get(field.name, _UNMEASURED) for entry in entries])

    def _put_values(self, field: Field, entries: list[Entry]) -> None:
        name = column_name(field, "value")
        if field.kind in ("number", "array"):
            shape = tuple(size or 0 for size in field.shape)
            absent = np.broadcast_to(np.array(np.nan if field.numpy_dtype.kind in "fc" else 0, field.dtype), shape)
            self._put(name, [entry.values.get(field.name, absent) for entry in entries], field.numpy_dtype.str, shape)
        else:
            values = [entry.values for entry in entries]
            self._put_bytes(name, [encode_value(field, v[field.name]) if field.name in v else b"" for v in values])

    def _put_placements(self, field: Field, placements: list[Placement]) -> None:
        if field.kind == "array":
            axes = len(field.shape)
            self._put(column_name(field, "shape"), [p.shape or (0,) * axes for p in placements], "<u8", (axes,))
        if field.in_parts:
            parts = [list(zip(p.offsets, p.lengths, p.checksums, strict=True)) for p in placements]
            self._put_ragged(column_name(field, "parts"), parts, "<u8", (3,))
        else:
            self._put(column_name(field, "offset"), [sum(p.offsets[:1]) for p in placements], "<u8")
            self._put(column_name(field, "length"), [sum(p.lengths[:1]) for p in placements], "<u8")
            self._put(column_name(field, "crc"), [sum(p.checksums[:1]) for p in placements], "<u4")

    def _put_measures(self, field: Field, aspect: str, measures: list[Measures]) -> None:
        axes = field.spatial_axes - 1 if field.is_video else field.spatial_axes
        sizes = [measure.original_size or (0,) * axes for measure in measures]
        self._put(column_name(field, "original_size"), sizes, "<u4", (axes,))
        runs = [getattr(measure, aspect) for measure in measures]
        self._put_ragged(
            column_name(field, aspect), [() if run is None else run for run in runs], *_MEASURE_ROWS[aspect]
        )

    def _put(self, name: str, values: Sequence[Any] | NDArray[Any], dtype: str, shape: tuple[int, ...] = ()) -> None:
        block = np.array(values, dtype).reshape(len(values), *shape)
        if block.dtype.kind == "f":  # JSON keeps no NaN's sign, and an index rebuilt from it must be the same.
            block[np.isnan(block)] = np.nan
        self._blocks.setdefault(name, []).append(block)

    def _put_bytes(self, name: str, values: list[bytes]) -> None:
        self._put(name, np.frombuffer(b"".join(values), np.uint8), "u1")
        self._put(name + END, [len(value) for value in values], "<u8")

    def _put_ragged(self, name: str, runs: Sequence[ArrayLike], dtype: str, shape: tuple[int, ...]) -> None:
        arrays = [np.asarray(run, dtype).reshape(-1, *shape) for run in runs]
        self._put(name, np.concatenate(arrays) if arrays else [], dtype, shape)
        self._put(name + END, [len(array) for array in arrays], "<u8")


def join_indexes(file: IO[bytes], pieces: Sequence[Callable[[], Index]], spool: IO[bytes]) -> tuple[int, int]:
    """Write a dataset's index from those of its shards, or of an earlier state of it and then of new shards.

    Each piece is opened twice, one at a time. Positions follow the source rows. Returns the size and checksum.
    """
    joined = _join_layouts(pieces)
    count = joined["row"].rows
    order = IndexColumn("<u4" if count < 2**32 else "<u8", count, (), False, 0)
    columns = _lay_out({**joined, RECORD_AT_POSITION: order, POSITION_OF_RECORD: order})
    written = dict.fromkeys(joined, 0)
    rows = np.empty(count, np.int64)
    for open_piece in pieces:
        piece, before = open_piece(), dict(written)
        for name in joined:
            base = before[name.removesuffix(END)] if name.endswith(END) else 0
            _copy_column(spool, piece, name, columns[name], before[name], base)
            written[name] += piece.columns[name].rows
        rows[before["row"] : written["row"]] = piece.read("row")
    records = np.argsort(rows, kind="stable").astype(order.dtype)
    del rows
    positions = np.empty_like(records)
    positions[records] = np.arange(count, dtype=order.dtype)
    for name, array in ((RECORD_AT_POSITION, records), (POSITION_OF_RECORD, positions)):
        spool.seek(columns[name].offset)
        spool.write(bytes_of(array))
    return write_column_file(file, _blocks_of(spool), columns, {})


def _join_layouts(pieces: Sequence[Callable[[], Index]]) -> dict[str, IndexColumn]:
    """The pieces' columns end to end. One stays constant only if it is the same constant in every piece."""
    joined: dict[str, IndexColumn] = {}
    constants: dict[str, set[bytes | None]] = {}
    for open_piece in pieces:
        piece = open_piece()
        for name, column in piece.columns.items():
            if name in (RECORD_AT_POSITION, POSITION_OF_RECORD):
                continue
            joined[name] = replace(column, rows=column.rows + (joined[name].rows if name in joined else 0))
            seen = constants.setdefault(name, set())
            if column.rows:
                seen.add(piece.read(name, 0, 1).tobytes() if column.constant else None)
    return {
        name: replace(column, constant=len(constants[name]) == 1 and None not in constants[name])
        for name, column in joined.items()
    }


def _copy_column(spool: IO[bytes], piece: Index, name: str, target: IndexColumn, first_row: int, base: int) -> None:
    rows = piece.columns[name].rows
    if target.constant:
        rows, first_row = min(rows, 1), 0
    spool.seek(target.offset + first_row * target.row_size)
    for start in range(0, rows, _ROWS_COPIED):
        block = piece.read(name, start, min(rows, start + _ROWS_COPIED))
        spool.write(bytes_of(block + np.uint64(base) if base else block))


def _lay_out(columns: Mapping[str, IndexColumn]) -> dict[str, IndexColumn]:
    laid_out, offset = {}, 0
    for name, column in columns.items():
        laid_out[name] = replace(column, offset=offset)
        offset += column.size + -column.size % ALIGNMENT
    return laid_out


def _blocks_of(spool: IO[bytes]) -> Iterator[bytes]:
    spool.seek(0)
    while block := spool.read(4 << 20):
        yield block
