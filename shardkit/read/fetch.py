"""Reading byte ranges of shards, and checking them against their checksums."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamagedError
from shardkit.read.locator import ShardSet
from shardkit.storage.buffers import Scratch
from shardkit.storage.ranges import Int64s, RangeReader, Ranges, ReadHints

IDLE = "idle"
_LARGEST_SCRATCH = 8 << 20  # Anything larger is freed after use, or each thread would keep its largest sample.
_TRIES = 3  # For bytes that came over a network or from the cache.
_STAGING = {"compressed": Scratch(), "stored": Scratch()}
"""Shared by all fetchers, since `ds[i]` makes one each time. No user's code runs while these buffers are in use."""


class StageTimer:
    """Adds up one thread's time by stage. Other threads read it, for statistics and to explain a stall."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.stage = IDLE
        self.subject: object = None
        """What is being worked on; its `str` is asked for only after a timeout."""
        self.since = perf_counter()

    def enter(self, stage: str, subject: object = None) -> None:
        now = perf_counter()
        self.seconds[self.stage] += now - self.since
        self.stage, self.subject, self.since = stage, subject, now


class Pieces(NamedTuple):
    """Checksummed ranges of one stored dataset: whole fields, frames or tiles."""

    stored: ShardSet
    table: Int64s
    """Each piece's shard, offset, length and checksum, as `kernels.gather` takes them."""
    records: Int64s

    @property
    def ranges(self) -> Ranges:
        return Ranges.of(self.table)

    def part(self, chosen: slice | list[int]) -> "Pieces":
        return Pieces(self.stored, self.table[chosen], self.records[chosen])

    def damaged(self, number: int, cause: str) -> DamagedError:
        return DamagedError(
            f"{self.stored.shard_path(self.ranges.files[number])}: the sample "
            f"{self.stored.name_of(self.records[number])!r} {cause}. Run `shardkit verify` on the dataset; then "
            "restore the shard from a copy, or delete it and run the conversion again."
        )

    def __str__(self) -> str:
        paths = [self.stored.shard_path(file) for file in np.unique(self.ranges.files)]
        return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more shards" if len(paths) > 3 else "")


class Fetcher:
    """The open readers of one pass over the data, shared by its threads."""

    def __init__(self, hints: ReadHints, checksums: bool = True) -> None:
        self.hints, self._checksums = hints, checksums
        self._readers: dict[int, RangeReader] = {}
        self._scratch = {**_STAGING, "untransformed": Scratch(), "decoded": Scratch()}
        self._local = threading.local()
        self._opening = threading.Lock()
        self._closed = False

    @property
    def clock(self) -> StageTimer:
        """The calling thread's clock."""
        if not hasattr(self._local, "clock"):
            self._local.clock = StageTimer()
        return self._local.clock

    def waits(self) -> bool:
        """Whether reading waits for storage at present, rather than copying from memory."""
        return any(reader.waits for reader in list(self._readers.values()))

    def scratch(self, purpose: str, size: int) -> NDArray[np.uint8]:
        """A temporary buffer, valid until the calling thread next asks for one with the same purpose."""
        return self._scratch[purpose].get(size) if size <= _LARGEST_SCRATCH else np.empty(size, np.uint8)

    def fetch(self, pieces: Pieces, out: NDArray[np.uint8], starts: Int64s) -> None:
        """Read each piece to its start in `out`, and check it there."""
        if not len(starts):
            return
        clock, reader = self.clock, self._reader(pieces.stored)
        for tries_left in reversed(range(_TRIES)):
            clock.enter("read", pieces)
            if not (self._checksums or reader.checks_for_free):
                reader.read(pieces.ranges, out, starts)
                return
            if not (wrong := reader.read_checked(pieces.table, out, starts)) or not self._checksums:
                return
            pieces, starts = pieces.part(wrong), starts[wrong]
            if not (reader.may_differ_if_read_again(pieces.ranges) and tries_left):
                raise pieces.damaged(0, "is damaged: it fails its checksum")

    def will_need(self, pieces: Sequence[Pieces]) -> None:
        """Start fetching these pieces, as long runs where several fields lie side by side."""
        for stored in {id(some.stored): some.stored for some in pieces}.values():
            own = [some for some in pieces if some.stored is stored]
            ranges = Ranges(*map(np.concatenate, zip(*(some.ranges for some in own), strict=True)))
            if len(ranges.files):
                self.clock.enter("read", own[0])
                self._reader(stored).will_need(ranges)

    def close(self) -> None:
        self._closed = True
        for reader in list(self._readers.values()):
            reader.close()

    def _reader(self, stored: ShardSet) -> RangeReader:
        reader = self._readers.get(id(stored))
        if reader is None:
            with self._opening:
                reader = self._readers.get(id(stored)) or stored.reader(self.hints)
                self._readers[id(stored)] = reader
            if self._closed:
                reader.close()
        return reader
