"""Remote ranges through a local copy.

The copy fills until its share of the cap is reached, and the rest is read from the server each time. Under a shuffle
any rule that evicted blocks would only fetch more.
"""

import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import StorageError
from shardkit.storage.cache_folder import DATA, CacheEntry
from shardkit.storage.local_reader import LocalReader
from shardkit.storage.remote_reader import RemoteReader
from shardkit.storage.store import Int64s, RangeReader, Ranges, ReadHints

_BLOCK = 1 << 20
_log = logging.getLogger("shardkit")


class CachedReader(RangeReader):
    """Blocks are numbered through the files, and the copy holds the files end to end."""

    def __init__(self, remote: RemoteReader, sizes: Sequence[int], hints: ReadHints) -> None:
        assert hints.cache is not None
        self._remote, self._sizes = remote, np.array(sizes, np.int64)
        self._bases = np.cumsum([0, *sizes])
        self._first_blocks = np.cumsum([0, *(-(-self._sizes // _BLOCK))])
        self._entry = CacheEntry(hints.cache, int(self._bases[-1]), int(self._first_blocks[-1]) + 1)
        self._local = LocalReader(str(self._entry.path), [DATA], [self._entry.size], hints)
        self._lock = threading.RLock()
        self._filling: dict[int, Future[None]] = {}
        self._may_fill, self._closed = True, False

    def read(self, ranges: Ranges, out: NDArray[np.uint8], starts: Int64s) -> None:
        local = self._has_place(ranges)
        for fill in (fills := self._fill(_some(ranges, local))):
            fill.result()
        if not self._may_fill:
            local &= self._are_filled(ranges, local)
        self.waits = self._local.waits or not local.all() or bool(self._filling) or bool(fills)
        if local.any():
            self._local.read(self._in_copy(_some(ranges, local)), out, starts[local])
        if not local.all():
            self._remote.read(_some(ranges, ~local), out, starts[~local])

    def will_need(self, ranges: Ranges) -> None:
        local = self._has_place(ranges)
        if local.any() and not self._fill(_some(ranges, local)):
            self._local.will_need(self._in_copy(_some(ranges, local)))
        self._remote.will_need(_some(ranges, ~local))

    def may_differ_if_read_again(self, ranges: Ranges) -> bool:
        with self._lock:
            for block in self._blocks(ranges) if not self._closed else ():
                self._entry.filled[block] = 0
        return self._remote.may_differ_if_read_again(ranges)

    def close(self) -> None:
        self._remote.close()
        self._local.close()
        with self._lock:
            self._closed, self._may_fill = True, False
            self._entry.close()

    def _has_place(self, ranges: Ranges) -> NDArray[np.bool_]:
        ends = np.minimum(-(-(ranges.offsets + ranges.lengths) // _BLOCK) * _BLOCK, self._sizes[ranges.files])
        return self._bases[ranges.files] + ends <= self._entry.size

    def _in_copy(self, ranges: Ranges) -> Ranges:
        return Ranges(0 * ranges.files, self._bases[ranges.files] + ranges.offsets, ranges.lengths)

    def _blocks(self, ranges: Ranges) -> list[int]:
        firsts = self._first_blocks[ranges.files] + ranges.offsets // _BLOCK
        stops = self._first_blocks[ranges.files] - (-(ranges.offsets + ranges.lengths) // _BLOCK)
        spans = dict.fromkeys(zip(firsts.tolist(), stops.tolist(), strict=True))
        return list(dict.fromkeys(block for first, stop in spans for block in range(first, stop)))

    def _are_filled(self, ranges: Ranges, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
        found = np.zeros_like(among)
        with self._lock:
            for number in np.flatnonzero(among).tolist() if not self._closed else ():
                blocks = self._blocks(Ranges(*(column[number : number + 1] for column in ranges)))
                found[number] = all(self._entry.filled[block] for block in blocks)
        return found

    def _fill(self, ranges: Ranges) -> list[Future[None]]:
        """Start fetching the blocks that the copy lacks, each once however many threads want it."""
        blocks, fills = self._blocks(ranges), []
        with self._lock:
            for block in blocks if self._may_fill else ():
                if self._entry.filled[block]:
                    continue
                if (fill := self._filling.get(block)) is None:
                    file = int(np.searchsorted(self._first_blocks, block, side="right")) - 1
                    offset = (block - int(self._first_blocks[file])) * _BLOCK
                    reply = self._remote.request(file, offset, min(_BLOCK, int(self._sizes[file]) - offset))
                    fill = self._filling[block] = Future()
                    reply.add_done_callback(partial(self._store, block, int(self._bases[file]) + offset))
                fills.append(fill)
        return fills

    def _store(self, block: int, place: int, reply: Future[bytes]) -> None:
        with self._lock:
            fill = self._filling.pop(block)
            try:
                self._write(block, place, reply.result())
            except CancelledError:
                fill.set_exception(StorageError("The reader was closed during a read."))
            except Exception as error:
                fill.set_exception(error)
            else:
                fill.set_result(None)

    def _write(self, block: int, place: int, data: bytes) -> None:
        if not self._may_fill or self._entry.filled[block]:
            return
        try:
            if os.pwrite(self._entry.data.fileno(), data, place) != len(data):
                raise OSError("the disk is full")
            self._entry.filled[block] = 1
        except OSError as error:
            self._may_fill = False
            _log.warning(
                "%s: the cache cannot be written (%s), so the rest comes from the server.", self._entry.path, error
            )


def _some(ranges: Ranges, chosen: NDArray[np.bool_]) -> Ranges:
    return Ranges(*(column[chosen] for column in ranges))
