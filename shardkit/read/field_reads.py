"""From one field of some stored samples to byte ranges, and from their bytes to arrays."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DataError
from shardkit.formats.codecs import LARGEST_EXPANSION, codec_of, decode_value
from shardkit.formats.index.index import column_name, expand_runs
from shardkit.formats.schema import Field, role_of
from shardkit.kernels.assemble import BlockGrids, assemble
from shardkit.kernels.compress import BadPartError, Spans
from shardkit.kernels.gather import CHECKSUM, FILE, LENGTH, OFFSET
from shardkit.read.fetch import Fetcher, Pieces
from shardkit.read.locator import Selection, shifted_dtype
from shardkit.read.objects import with_row_shapes
from shardkit.storage.ranges import Int64s

_ALIGNMENT = 16
_STAGED_AT_ONCE = 1 << 20  # More would leave the processor's cache before it is used, and need fresh memory.


class FieldReads:
    """Reads one field of the samples of a selection.

    A sample's array is a grid of *blocks* (one, or its frames, or its tiles), and a window needs only some of them.
    Samples are numbered as in the selection. Sample `s` has the pieces `bounds[s]` to `bounds[s + 1]`.
    """

    def __init__(self, selection: Selection, field: Field) -> None:
        self.field, self.numbers = field, selection.numbers
        self._stored, self._index = selection.stored, selection.stored.index
        self._codec, self._is_video = codec_of(field), field.is_video
        records = selection.records
        self.present = self._index.present(field, records)
        self._full = self._index.shapes(field, records) if field.kind == "array" else np.empty((len(records), 0), int)
        self.shapes = self._extents = self._full = with_row_shapes(field, self._full, self.present)
        """Each sample's shape as delivered, and the part of that shape that holds data and not padding."""
        self._corners = self._origins = np.zeros(self._full.shape, np.int64)
        window = selection.window if selection.window and field.name in selection.window.fields else None
        if window:
            cut = slice(1, 3) if role_of(field).has_planes else slice(len(window.size))
            self._corners[:, cut] = window.corners
            self.shapes = self._full.copy()
            self.shapes[:, cut] = window.size
            self._extents = np.clip(self._full - self._corners, 0, self.shapes)
        self._shifts = None
        if field.is_coordinates and selection.window and len(selection.window.size) > 1:
            self._shifts = selection.window.corners[:, :-3:-1]  # A patch's (x, y) pairs count from its corner.
            self._patch_size = np.array(selection.window.size[:-3:-1])
        self._blocks = self._block_shapes()
        if window:  # Where the first block that each sample reads begins, counted from its window's corner.
            self._origins = -(self._corners % np.maximum(self._blocks, 1) if field.in_parts else self._corners)
        self._plan_pieces(records)
        cut_in_time = window is not None and field.is_video and len(window.size) == 1
        self._is_cut_raw = self._codec.holds_raw and self._shifts is None
        """Whether fetched blocks need only be copied, which the kernel does."""
        self._is_direct = self._is_cut_raw and not field.tile and (window is None or cut_in_time)
        """Whether the fetched bytes are the array's own, and so can go straight into a batch."""
        self.is_verbatim = self._is_direct and self._codec.is_verbatim
        """Whether the stored bytes are, too, so that reading needs no temporary buffer."""
        is_plain = not (field.in_parts or field.optional or window or self._shifts is not None)
        self._is_one_picture = is_plain and field.kind == "array" and not self._codec.holds_raw
        """Whether each sample is one piece that decodes to its whole array, which needs no arithmetic on blocks."""
        self._only_extent = field.shape if field.is_fixed and not field.optional and window is None else None
        """The extent of every sample, if the field alone fixes it."""

    @cached_property
    def stored_bytes(self) -> Int64s:
        """How many bytes each sample reads."""
        if not self._codec.decompress:
            return self._fetched_bytes
        return np.diff(np.concatenate([[0], np.cumsum(self.pieces.ranges.lengths)])[self.bounds])

    @cached_property
    def staged_bytes(self) -> Int64s:
        """How much temporary memory each sample needs, unless it `is_verbatim`."""
        copies = 0 if not self._codec.decompress else 1 if self._is_direct else 2
        return self.stored_bytes + copies * self._fetched_bytes

    @cached_property
    def _fetched_bytes(self) -> Int64s:
        """How many bytes each sample reads, counted after decompression."""
        ends = self._read_before[self.bounds]
        return ends[1:] - ends[:-1]

    def read_into(self, fetcher: Fetcher, first: int, stop: int, out: NDArray[Any], rows: Int64s) -> None:
        """Put the samples `first` to `stop` in these rows of a contiguous batch, padding with zeros."""
        if stop <= first:
            return
        if out.shape[1:] != self._only_extent:
            out[rows[~self.present[first:stop] | (self._extents[first:stop] != out.shape[1:]).any(axis=1)]] = 0
        if self.is_verbatim or (self._is_cut_raw and fetcher.waits()):  # Slow storage is asked for all at once.
            self._copy_into(fetcher, first, stop, out, rows)
            return
        if self._is_cut_raw:
            before = self._read_before[self.bounds[first:stop]]
            breaks = np.flatnonzero(np.diff((before - before[0]) // _STAGED_AT_ONCE)) + 1
            for low, high in pairwise([0, *breaks.tolist(), stop - first]):
                self._copy_into(fetcher, first + low, first + high, out, rows[low:high])
            return
        data, starts = self._fetch_packed(fetcher, first, stop, reuse=True)
        fetcher.clock.enter("decode")
        if self._is_one_picture and (self.shapes[first:stop] == out.shape[1:]).all():
            self._decode_each(fetcher, first, data, starts, [out[row] for row in rows.tolist()])
            return
        for sample, row in enumerate(rows.tolist(), first):
            self._assemble(sample, data, starts[self.bounds[sample] - self.bounds[first] :], out[row, ...])

    def read_packed(self, fetcher: Fetcher, first: int, stop: int, out: NDArray[Any], starts: Int64s) -> None:
        """Put the samples `first` to `stop`, each in its own shape, at `starts` in a flat array. None may be absent."""
        if stop <= first:
            return
        shapes = self.shapes[first:stop]
        if self._is_direct and (shapes == self._extents[first:stop]).all():
            bases = self._starts(first, stop, starts * out.itemsize)
            self._fetch(fetcher, first, stop, out.view(np.uint8), bases)
            return
        spans = zip(starts.tolist(), shapes.tolist(), strict=True)
        targets = [out[start : start + math.prod(shape)].reshape(shape) for start, shape in spans]
        if not self._is_one_picture:
            for target, value in zip(targets, self.values(fetcher, first, stop), strict=True):
                target[...] = value
            return
        self._decode_each(fetcher, first, *self._fetch_packed(fetcher, first, stop, reuse=True), targets)

    def values(self, fetcher: Fetcher, first: int, stop: int) -> Iterator[Any]:
        """The samples `first` to `stop`, each in its own shape: read at once, decoded one by one."""
        is_used_up = stop == first + 1 and not self._is_direct  # Before the first yield, and no view of it is left.
        data, starts = self._fetch_packed(fetcher, first, stop, reuse=is_used_up)
        if self._is_one_picture:
            columns = starts, self.pieces.ranges.lengths[first:stop], self.shapes[first:stop]
            for piece, (start, length, shape) in enumerate(zip(*(c.tolist() for c in columns), strict=True), first):
                fetcher.clock.enter("decode")
                picture = np.empty(shape, self.field.numpy_dtype)
                self._decode(piece, data[start : start + length], picture)
                yield picture
            return
        for sample in range(first, stop):
            fetcher.clock.enter("decode")
            yield self._value(sample, data, starts[self.bounds[sample] - self.bounds[first] :])

    def _copy_into(self, fetcher: Fetcher, first: int, stop: int, out: NDArray[Any], rows: Int64s) -> None:
        """`read_into` for raw blocks, compressed or not."""
        if self._is_direct:
            starts = self._starts(first, stop, rows * out[:1].nbytes)
            self._fetch(fetcher, first, stop, out.reshape(-1).view(np.uint8), starts)
            return
        data, starts = self._fetch_packed(fetcher, first, stop, reuse=True)
        fetcher.clock.enter("decode")
        assemble(data, starts, self._windows(first, stop, rows), out)

    def _value(self, sample: int, data: NDArray[np.uint8], starts: Int64s) -> Any:
        if not self.present[sample]:
            return None
        first, stop = self.bounds[sample : sample + 2].tolist()
        start = int(starts[0]) if stop > first else 0
        own = data[start : start + self._read_before[stop] - self._read_before[first]]
        if self.field.kind != "array":
            try:
                return decode_value(self.field, own.data)
            except (ValueError, RecursionError) as error:
                raise self._undecodable(first, error) from error
        shape = self.shapes[sample].tolist()
        is_whole = shape == self._extents[sample].tolist()
        if self._is_direct and is_whole:
            return own.view(self.field.numpy_dtype).reshape(shape)
        dtype = self.field.numpy_dtype if self._shifts is None else shifted_dtype(self.field)
        out = (np.empty if is_whole else np.zeros)(shape, dtype)
        if self._is_cut_raw:
            assemble(data, starts, self._windows(sample, sample + 1, np.zeros(1, np.int64)), out[None])
        else:
            self._assemble(sample, data, starts, out)
        return out

    def _windows(self, first: int, stop: int, rows: Int64s) -> BlockGrids:
        boxes = (column[first:stop] for column in (self._origins, self._blocks, self._extents))
        return BlockGrids(rows, self.bounds[first:stop] - self.bounds[first], *boxes)

    def _block_shapes(self) -> Int64s:
        if not self.field.in_parts:
            return self._full
        blocks = self._full.copy()
        if self.field.tile:
            blocks[:, : self.field.spatial_axes] = self.field.tile
        else:
            blocks[:, 0] = 1
        return blocks

    def _plan_pieces(self, records: Int64s) -> None:
        index, field = self._index, self.field
        if field.in_parts:
            owners, parts = self._plan_parts(records)
            offsets, lengths, checksums = index.numbers(column_name(field, "parts"), parts).reshape(-1, 3).T
        else:
            owners = np.flatnonzero(self.present)
            aspects = ("offset", "length", "crc")
            offsets, lengths, checksums = (index.numbers(column_name(field, name), records[owners]) for name in aspects)
        self.bounds = np.arange(len(records) + 1)
        if field.in_parts or field.optional:
            self.bounds = np.searchsorted(owners, self.bounds)
        table = np.empty((len(owners), 4), np.int64)
        table[:, FILE], table[:, OFFSET] = self._stored.shards_of(records)[owners], offsets
        table[:, LENGTH], table[:, CHECKSUM] = lengths, checksums
        self.pieces = Pieces(self._stored, table, records[owners])
        self._check_pieces(owners)
        if self._codec.decompress:
            lengths = self._blocks.prod(axis=1)[owners] * field.numpy_dtype.itemsize
        self._lengths, self._read_before = lengths, np.concatenate([[0], np.cumsum(lengths)])
        """The size of each piece once it is fetched, which includes decompressing it, and their running sum."""

    def _plan_parts(self, records: Int64s) -> tuple[Int64s, Int64s]:
        """The sample that owns each needed frame or tile, and its row in the index."""
        firsts, stored_counts = self._index.runs(column_name(self.field, "parts"), records)
        blocks = np.maximum(self._blocks, 1)
        grid = -(-self._full // blocks)
        if (grid.prod(axis=1, dtype=np.float64) != stored_counts).any():
            raise self._index.damaged(f"the parts of {self.field.name!r} do not fit its shape")
        low = self._corners // blocks
        spans = np.where(self._extents > 0, -(-(self._corners + self._extents) // blocks) - low, 0)
        counts = spans.prod(axis=1)
        owners = np.repeat(np.arange(len(records)), counts)
        rest = expand_runs(np.zeros_like(counts), counts)
        parts, stride = firsts[owners], np.ones_like(owners)
        for axis in reversed(range(grid.shape[1])):
            rest, within = np.divmod(rest, spans[owners, axis])
            parts += (low[owners, axis] + within) * stride
            stride *= grid[owners, axis]
        return owners, parts

    def _check_pieces(self, owners: Int64s) -> None:
        """Refuse lengths and shapes that the shard cannot hold, before any memory is allocated for them."""
        files, offsets, lengths = self.pieces.ranges
        wrong = (offsets < 0) | (lengths < 0) | (lengths > self._stored.shard_sizes[files] - offsets)
        if self.field.kind == "array":
            sizes = self._blocks[:1] if self.field.is_fixed and not self.field.optional else self._blocks
            decoded = sizes.prod(axis=1, dtype=np.float64) * self.field.numpy_dtype.itemsize
            decoded = decoded[owners] if len(decoded) > 1 else decoded
            wrong |= decoded != lengths if self._codec.is_verbatim else decoded / LARGEST_EXPANSION > lengths + 1e3
        if wrong.any() or (self.field.optional and self._full[~self.present].any()):
            raise self._index.damaged(f"it places {self.field.name!r} where it cannot be")

    def _fetch(self, fetcher: Fetcher, first: int, stop: int, out: NDArray[np.uint8], starts: Int64s) -> None:
        """Put each piece of some samples at its start in `out`, decompressed if it was compressed."""
        chosen = slice(self.bounds[first], self.bounds[stop])
        pieces = self.pieces.part(chosen)
        if not self._codec.decompress:
            fetcher.fetch(pieces, out, starts)
            return
        lengths = pieces.ranges.lengths
        parts = Spans(fetcher.scratch("compressed", int(lengths.sum())), np.cumsum(lengths) - lengths, lengths)
        fetcher.fetch(pieces, parts.data, parts.starts)
        fetcher.clock.enter("decode")
        try:
            self._codec.decompress(parts, Spans(out, starts, self._lengths[chosen]))
        except BadPartError as error:
            raise self._undecodable(chosen.start + error.number, error) from error

    def _starts(self, first: int, stop: int, bases: Int64s) -> Int64s:
        """Where each piece goes if every sample's pieces lie end to end from its base."""
        if not (self.field.in_parts or self.field.optional):
            return bases
        bounds = self.bounds[first : stop + 1]
        shifts = bases - self._read_before[bounds[:-1]]
        return np.repeat(shifts, bounds[1:] - bounds[:-1]) + self._read_before[bounds[0] : bounds[-1]]

    def _fetch_packed(self, fetcher: Fetcher, first: int, stop: int, reuse: bool) -> tuple[NDArray[np.uint8], Int64s]:
        """Read some samples into one buffer, and say where each piece starts in it."""
        sizes = self._fetched_bytes[first:stop] + -self._fetched_bytes[first:stop] % _ALIGNMENT
        total = int(sizes.sum())
        data = fetcher.scratch("stored", total) if reuse else np.empty(total, np.uint8)
        starts = self._starts(first, stop, np.cumsum(sizes) - sizes)
        self._fetch(fetcher, first, stop, data, starts)
        return data, starts

    def _assemble(self, sample: int, data: NDArray[np.uint8], starts: Int64s, out: NDArray[Any]) -> None:
        """Decode a sample's blocks, and copy what the window holds of each."""
        first, stop = self.bounds[sample : sample + 2].tolist()
        block, extent = self._blocks[sample].tolist(), self._extents[sample].tolist()
        if stop <= first:
            return
        origin = self._origins[sample].tolist()
        cuts = [_cuts(*axis) for axis in zip(origin, block, extent, strict=True)]
        boxes = product(*(inside for inside, _ in cuts)), product(*(part for _, part in cuts))
        ranges = starts[: stop - first].tolist(), self._lengths[first:stop].tolist()
        for piece, (inside, part, start, length) in enumerate(zip(*boxes, *ranges, strict=True), first):
            target, stored = out[inside] if inside else out, data[start : start + length]
            if self._codec.holds_raw:
                whole = stored.view(self.field.numpy_dtype).reshape(block)
            elif target.size == math.prod(block) and target.flags.c_contiguous:
                self._decode(piece, stored, target)
                continue
            else:
                whole = np.empty(block, out.dtype)
                self._decode(piece, stored, whole)
            target[...] = whole[part]
        if self._shifts is not None:
            corner = self._shifts[sample].astype(target.dtype)
            target[...] = role_of(self.field).moved(target, lambda pairs: pairs - corner, self._patch_size)

    def _decode_each(
        self, fetcher: Fetcher, first: int, data: NDArray[np.uint8], starts: Int64s, targets: list[NDArray[Any]]
    ) -> None:
        """Decode samples of one piece each."""
        clock, ends = fetcher.clock, starts + self.stored_bytes[first : first + len(targets)]
        for piece, (target, start, end) in enumerate(zip(targets, starts.tolist(), ends.tolist(), strict=True), first):
            clock.enter("decode")  # Each one counts as progress, so that a slow decoder does not seem stalled.
            self._decode(piece, data[start:end], target)

    def _decode(self, piece: int, stored: NDArray[np.uint8], out: NDArray[Any]) -> None:
        decode = self._codec.decode_into
        if decode is None:
            raise DataError(
                f"{self._stored.path}: the field {self.field.name!r} has the encoding {self.field.encoding!r}, "
                "which this shardkit does not know. Upgrade shardkit."
            )
        try:
            decode(self.field, stored.data, out[0] if self._is_video else out)
        except (ValueError, DataError) as error:
            raise self._undecodable(piece, error) from error

    def _undecodable(self, piece: int, error: Exception) -> DataError:
        return self.pieces.damaged(piece, f"has a field {self.field.name!r} that cannot be decoded ({error})")


def _cuts(origin: int, size: int, extent: int) -> tuple[list[slice], list[slice]]:
    """Along one axis, for each block from `origin` on: where it goes in the window, and which part of it."""
    starts = range(origin, extent, size) if size and extent else [origin]
    inside = [slice(max(at, 0), min(at + size, extent)) for at in starts]
    return inside, [slice(cut.start - at, cut.stop - at) for cut, at in zip(inside, starts, strict=True)]
