"""One sample on its way into a shard, and where it landed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.storage.checksum import Buffer, crc32c


class Payload:
    """The stored bytes of one field of one sample: one part, or one per frame or tile."""

    def __init__(
        self, parts: Iterable[Buffer], shape: tuple[int, ...] = (), suffix: str = "", spool: IO[bytes] | None = None
    ) -> None:
        """`shape` is the decoded shape, and `suffix` the file extension of encoded parts ("jpg").

        With `spool`, an empty temporary file, the parts go there as they arrive instead of staying in memory.
        """
        self.shape = shape
        self.suffix = suffix
        self.lengths: list[int] = []
        self.checksums: list[int] = []
        self._held: list[Buffer] = []
        self._spool = spool
        for part in parts:
            self.add(part)

    def add(self, part: Buffer) -> None:
        """Append a part: bytes, or a flat view of bytes."""
        self.lengths.append(len(part))
        self.checksums.append(crc32c(part))
        if self._spool is None:
            self._held.append(part)
        else:
            self._spool.write(part)

    @property
    def size(self) -> int:
        return sum(self.lengths)

    def parts(self) -> Iterator[Buffer]:
        if self._spool is None:
            yield from self._held
            return
        self._spool.seek(0)
        for length in self.lengths:
            yield self._spool.read(length)

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()


@dataclass
class Measures:
    """What the index keeps about an image or mask, beyond where it lies."""

    original_size: tuple[int, ...] | None = None
    """(H, W), or (D, H, W), before any geometry."""
    moments: NDArray[np.float64] | None = None
    """Images: (C, 3) of count, mean and summed squared deviation of the source values, NaN left out."""
    foreground: NDArray[np.int64] | None = None
    """Masks: flat positions of a uniform draw from the non-zero elements, on which patches can be centred."""


@dataclass
class Record:
    """One sample, ready to be written. A field found in neither `values` nor `payloads` is absent."""

    row: int
    name: str
    values: dict[str, Any] = field(default_factory=dict)
    """Inline fields: numbers, short text and JSON, label vectors."""
    payloads: dict[str, Payload] = field(default_factory=dict)
    measures: dict[str, Measures] = field(default_factory=dict)

    def close(self) -> None:
        for payload in self.payloads.values():
            payload.close()


@dataclass
class Placement:
    """Where a payload's parts lie in a shard."""

    shape: tuple[int, ...]
    offsets: list[int]
    lengths: list[int]
    checksums: list[int]


@dataclass
class Entry:
    """What the index holds of one sample."""

    row: int
    name: str
    start: int
    size: int
    """`start` and `size` span the whole sample in its shard, framing included."""
    values: dict[str, Any]
    placements: dict[str, Placement]
    measures: dict[str, Measures]
