"""What every kind of source gives the converter."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.formats.schema import Field

Sample = dict[str, Any]
"""Field name to value: an array, a number, text, JSON (list or dict), bytes, None (absent), or a class below."""


@dataclass(frozen=True)
class ImageFile:
    """An image still encoded, so that the converter can keep its bytes, decode it reduced, or read it as a mask."""

    path: str
    data: bytes


@dataclass(frozen=True)
class Volume:
    """A scan whose axes are known from its file: (D, H, W, C)."""

    path: str
    voxels: NDArray[Any]


class Video(ABC):
    """Frames that arrive one at a time, already sampled and upright, and are never held whole."""

    path: str

    @abstractmethod
    def frames(self) -> Iterator[tuple[float, NDArray[np.uint8] | ImageFile]]:
        """Each frame's time in seconds from the first, and its (H, W, 3) pixels or its file."""

    @abstractmethod
    def expected_frames(self) -> int:
        """A cheap guess at the number of frames, for size estimates only."""


class Source(ABC):
    """Samples by number. Picklable; files open on first use, in the process that loads. `load` is thread-safe."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, number: int) -> str:
        """The sample's name in the dataset."""

    @abstractmethod
    def origin(self, number: int) -> str:
        """Where a user finds the sample, for messages: a path, or a path and a row."""

    @abstractmethod
    def load(self, number: int) -> Sample:
        """Read one sample. Undecodable content raises BadSampleError, failed I/O StorageError."""

    @abstractmethod
    def take(self, numbers: NDArray[np.int64]) -> "Source":
        """These samples, in this order, under the same names, as a source that pickles without the others."""

    def close(self) -> None:  # noqa: B027
        """Close any open files. A later `load` opens them again."""


@dataclass(frozen=True)
class Split:
    """The samples of one dataset to be written, in source order."""

    source: Source
    rows: NDArray[np.int64]
    """Each sample's source row, increasing."""
    chunks: NDArray[np.int64] | None = None
    """For compressed-chunk sources, each sample's chunk number: samples that share one are cheap to load together."""
    declared: Mapping[str, Field] = field(default_factory=dict)
    """Fields whose kind and type are known for all samples, such as a table's columns. Others are inferred."""
    examples: Sequence[int] = ()
    """Samples that between them show each field that the first samples may lack."""


@dataclass(frozen=True)
class Listing:
    """All that is known of a conversion's input before any sample is decoded."""

    splits: dict[str, Split]
    """By folder name under OUT, the training split first. The only key is "" where there are no splits."""
    classes: Sequence[str] | None
    """Class names by id. `load` gives `label` as ids already."""
    fingerprint: str | None
    """Changes when any source file's name, size or time does. None for Python sources."""
    paths: Sequence[str]
    """The files and folders that are read, which OUT must stay out of."""
    notices: list[str] = field(default_factory=list)
    changed_last: str = ""
    """The path of the local file that was written, renamed or touched most recently."""
