"""Reading through a transform whose steps are all built in, so that no Python runs for each sample."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.schema import role_of
from shardkit.kernels.images import Images
from shardkit.loader.order import Step
from shardkit.loader.transforming import Transformer
from shardkit.read.fetch import Fetcher
from shardkit.read.read_plan import ReadPlan
from shardkit.transforms.base import as_run
from shardkit.transforms.coordinates import moved_dtype
from shardkit.transforms.layers import FieldShapes, Layer
from shardkit.transforms.plan import DEPTH, TransformPlan
from shardkit.transforms.strong.erasing import normalized_later


def compiled_plan(stored: ReadPlan, steps: Sequence[Step], transformer: Transformer) -> ReadPlan | None:
    """A plan that reads the transformed samples, or None if these must go through the transform one by one."""
    if (run := as_run(transformer.transform)) is None:
        return None
    moving = {name: field for name, field in stored.fields.items() if role_of(field).is_spatial}
    if not any(field.is_image for field in moving.values()):
        return None
    for name, field in moving.items():
        if field.inline or (field.optional and not stored.present[name].all()):
            return None
        if not field.is_coordinates and len(field.shape) > (4 if field.is_image else 3):
            return None
        if field.is_image and field.shape[-1] is None and np.ptp(stored.shapes(name)[:, -1]):
            return None
    forms = {name: FieldShapes(field.numpy_dtype, stored.shapes(name)) for name, field in moving.items()}
    try:
        with normalized_later(transformer.pending):
            plan = run.plan(forms, stored.fields, transformer.draws(steps))
    except UsageError:
        return None  # One by one, the error comes in its own batch's turn, after the good batches.
    if plan.is_volume and np.ptp(plan.sizes[:, DEPTH]) and any(moving[name].shape[0] for name in plan.layers):
        return None  # If only the transform made depths unequal, just the batches that mix them get `FIELD_length`.
    return _CompiledPlan(stored, plan)


class _CompiledPlan(ReadPlan):
    """The same samples with the shapes, types and values that they have after the transform."""

    def __init__(self, stored: ReadPlan, plan: TransformPlan) -> None:
        vars(self).update(vars(stored))
        self._stored, self._plan = stored, plan
        fields, shapes, staged = dict(stored.fields), dict(stored._sizes.shapes), stored.staged_bytes().copy()
        self._decoded = {}
        for name, layer in plan.layers.items():
            shapes[name] = own = layer.shapes(plan.final_sizes(layer))
            is_fixed = (own == own[0]).all(axis=0)
            is_fixed[0] &= fields[name].shape[0] is not None or not (layer.is_volume or layer.has_frames)
            shape = tuple(size if fixed else None for size, fixed in zip(own[0].tolist(), is_fixed, strict=True))
            fields[name] = replace(fields[name], shape=shape)
            self._decoded[name] = layer.sizes.prod(axis=1) * (layer.channels * layer.dtype.itemsize)
            staged += self._decoded[name]
        for name in plan.coordinates:
            fields[name] = replace(fields[name], dtype=moved_dtype(fields[name].numpy_dtype).name)
        self.fields, self._sizes = fields, stored._sizes._replace(shapes=shapes, staged=staged)

    def read_into(self, fetcher: Fetcher, name: str, first: int, out: NDArray[Any]) -> None:
        first += self._first
        if name in self._plan.layers:
            for rows in self._plan.parts(first, first + len(out)):
                self._read_layer(fetcher, self._plan.layers[name], rows, out[rows.start - first : rows.stop - first])
        elif name in self._plan.coordinates:
            self._read_coordinates(fetcher, name, slice(first, first + len(out)), out)
        else:
            self._stored.read_into(fetcher, name, first, out)

    def _read_layer(self, fetcher: Fetcher, layer: Layer, rows: slice, out: NDArray[Any]) -> None:
        memory = fetcher.scratch("untransformed", int(self._decoded[layer.name][rows].sum())).view(layer.dtype)
        source = Images.over(memory, layer.sizes[rows], layer.channels)
        self._stored.read_packed(fetcher, layer.name, rows.start, memory, source.starts)
        fetcher.clock.enter("transform")
        sizes = self._plan.final_sizes(layer)[rows]
        if layer.is_volume or layer.has_frames:
            out[sizes[:, 0] < out.shape[1]] = 0
        target = Images(out.reshape(-1), np.arange(len(out)) * out[0].size, sizes, layer.channels)
        self._plan.run(layer, source, rows, target)

    def _read_coordinates(self, fetcher: Fetcher, name: str, rows: slice, out: NDArray[Any]) -> None:
        field = self._stored.fields[name]
        if field.is_fixed or role_of(field).is_of_objects:  # Clipping keeps the zeros that pad these.
            values = np.empty(out.shape, field.numpy_dtype)
            self._stored.read_into(fetcher, name, rows.start, values)
            out[...] = self._plan.coordinates.move(name, values, rows)
            return
        out[...] = 0
        each = list(self._stored.values(fetcher, name, rows.start, rows.stop))
        for row, moved in zip(out, self._plan.coordinates.move_each(name, each, rows.start), strict=True):
            row[: len(moved)] = moved
