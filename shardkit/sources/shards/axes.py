"""Gives `--axes` the meaning for a dataset that it has for the arrays from which the dataset was made."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.codecs import RAW
from shardkit.sources.columns import Mapped
from shardkit.sources.samples import Listing, Ref, Video
from shardkit.sources.shards.column import StoredColumn
from shardkit.sources.shards.values import StoredValue


def reread_axes(listing: Listing, axes: str | None) -> None:
    """Have stored images and masks load as the arrays that they came from, if `axes` names those arrays' otherwise."""
    for samples in listing.splits.values() if axes else ():
        stored = {name: ref.column for name, ref in samples.fields.items() if isinstance(ref.column, StoredColumn)}
        grids = {name: column for name, column in stored.items() if column.field.is_grid and column.source_axes}
        deciding = [column for column in stored.values() if column.field.is_image] or list(grids.values())
        if not (changed := [column for column in deciding if column.source_axes not in (None, axes)]):
            continue
        if axes == changed[0].field.axes:
            raise UsageError(
                f"{listing.where}: --axes names the axes of the arrays that {changed[0].field.name!r} came from, which "
                f"were taken as {changed[0].source_axes}. It is stored as {axes} already, so leave out --axes."
            )
        for name, column in grids.items():
            assert column.source_axes and axes
            has_channels = len(axes) >= len(column.source_axes) and column.field.is_image
            samples.fields[name] = Ref(Mapped(column, partial(_as_in_source, column.source_axes, has_channels)))
            bare = replace(samples.declared[name], axes=None, encoding=RAW.name, tile=None)
            samples.declared = {**samples.declared, name: bare}


def _as_in_source(axes: str, has_channels: bool, value: StoredValue | None) -> NDArray[Any] | None:
    """A stored image or mask with its axes in the source's order. Pages of a file have a channel axis only if asked."""
    if value is None:
        return None
    array, stored = value.unpacked(), (value.field.axes or "").removesuffix("c")
    array = np.stack([np.asarray(frame) for _, frame in array.frames()]) if isinstance(array, Video) else array
    array = array.reshape(*array.shape[: len(stored)], -1)
    if "c" in axes and (has_channels or array.shape[-1] > 1):
        return array.transpose([(stored + "c").index(axis) for axis in axes])
    return array[..., 0].transpose([stored.index(axis) for axis in axes.replace("c", "")])
