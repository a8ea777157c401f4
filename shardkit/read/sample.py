"""`Sample`, as a dataset gives it and a transform gets it, and where it comes from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardkit.formats.schema import Field
from shardkit.read.locator import ShardSet


class Origin(NamedTuple):
    """A sample's name and row in the source."""

    name: str
    row: int
    is_converting: bool = False
    """Whether the sample is yet to be written, so that a transform may leave it out."""


@dataclass(frozen=True)
class StoredOrigin:
    """An `Origin` that is looked up in the index only when it is asked for."""

    stored: ShardSet
    record: int
    is_converting = False

    @property
    def name(self) -> str:
        return self.stored.name_of(self.record)

    @property
    def row(self) -> int:
        return int(self.stored.index.numbers("row", np.array([self.record]))[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.name, self.row)


class Sample(dict[str, Any]):
    """A dict of values that also knows its `fields`, so that a transform can tell an image from a mask."""

    def __init__(
        self, values: Any = (), fields: Mapping[str, Field] | None = None, origin: Origin | StoredOrigin | None = None
    ) -> None:
        super().__init__(values)
        self.fields: Mapping[str, Field] = getattr(values, "fields", {}) if fields is None else fields
        self.origin: Origin | StoredOrigin | None = origin or getattr(values, "origin", None)

    @property
    def name(self) -> str | None:
        """Its name in the source, as in `Dataset.names`. None if no dataset or source gave it."""
        return self.origin.name if self.origin else None

    @property
    def row(self) -> int | None:
        """Its row in the source, as in `Dataset.rows`."""
        return self.origin.row if self.origin else None

    def copy(self) -> "Sample":
        return Sample(self)

    def replaced_by(self, values: Mapping[str, Any]) -> "Sample":
        """What a transform returned for this sample, with the fields and the origin that a plain dict has lost."""
        return Sample(values, getattr(values, "fields", self.fields), self.origin)
