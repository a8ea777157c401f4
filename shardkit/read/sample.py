"""One sample, as `ds[i]` and transforms see it."""

from collections.abc import Mapping
from typing import Any

from shardkit.formats.schema import Field


class Sample(dict[str, Any]):
    """A dict of values that also knows its `fields`, so that a transform can tell an image from a mask."""

    def __init__(self, values: Any = (), fields: Mapping[str, Field] | None = None) -> None:
        super().__init__(values)
        self.fields: Mapping[str, Field] = getattr(values, "fields", {}) if fields is None else fields

    def copy(self) -> "Sample":
        return Sample(self)
