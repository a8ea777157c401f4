"""Channel statistics of any set of samples, from the index alone."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.index import column_name
from shardkit.formats.schema import Field, Normalization
from shardkit.pixels.moments import combine
from shardkit.read.selection import Selection


def image_field(fields: Mapping[str, Field], name: str | None, any_of_several: bool = False) -> Field:
    """The image field called `name`, or the obvious one."""
    images = {key: field for key, field in fields.items() if field.role == "image"}
    if not images:
        raise UsageError("The dataset has no image field. To treat an array as one, convert it with --image FIELD.")
    if name is None and (len(images) == 1 or any_of_several or "image" in images):
        return images.get("image") or next(iter(images.values()))
    if name is None or name not in images:
        raise UsageError(f"Name one of the dataset's image fields: {', '.join(images)}.")
    return images[name]


def scaling_of(field: Field) -> Normalization:
    """The field's constants, or the scaling that its type implies: unsigned integers go to 0..1."""
    if field.normalization is not None:
        return field.normalization
    return Normalization(high=float(np.iinfo(field.numpy_dtype).max) if field.numpy_dtype.kind == "u" else 1.0)


def channel_stats(field: Field, selections: Iterable[Selection]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    channels = field.shape[-1]
    if channels is None:
        raise UsageError(f"The images of {field.name!r} differ in channels. Convert them with --color rgb or gray.")
    totals = []
    for selection in selections:
        if selection.window is not None:
            raise UsageError("Statistics are kept per whole sample. Call stats() before clips() or patches().")
        index = selection.stored.index
        moments, counts = index.ragged(column_name(field, "moments"), selection.records)
        if (counts != channels * index.present(field, selection.records)).any():
            raise UsageError(f"{selection.stored.path}: the index has no statistics. `shardkit convert` records them.")
        if len(moments):
            moments = moments.reshape(-1, channels, 3)
            count, (mean, std) = moments[..., 0].sum(axis=0), combine(moments)
            totals.append(np.where(count[:, None] > 0, np.stack([count, mean, std**2 * count], axis=1), 0))
    if not totals:
        raise UsageError("There are no images to take statistics of.")
    mean, std = combine(np.stack(totals))
    scaling = scaling_of(field)
    return (mean - scaling.low) / (scaling.high - scaling.low), std / (scaling.high - scaling.low)
