"""Reading through a transform whose steps are all built in, so that no Python runs for each sample."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.formats.schema import Field, role_of
from shardkit.kernels.draw import Draws
from shardkit.kernels.pixels.images import Images
from shardkit.loader.building.transforming import Transformer
from shardkit.loader.order import Step
from shardkit.read.fetch import Fetcher
from shardkit.read.read_plan import Reader, ReadPlan
from shardkit.transforms.base import telling
from shardkit.transforms.coordinates import moved_dtype
from shardkit.transforms.layers import FieldShapes, Layer
from shardkit.transforms.plan import DEPTH, TransformPlan
from shardkit.transforms.strong.erasing import PENDING
from shardkit.transforms.views import Program, as_program

_ALIGNMENT = 64
_Entry = TypeVar("_Entry")
Outputs = dict[str, tuple[list[TransformPlan], str]]
"""For each field that a transform makes, the plans that it goes through and the stored field that it is made of."""


def compiled_plan(stored: ReadPlan, steps: Sequence[Step], transformer: Transformer) -> ReadPlan | None:
    """A plan that reads the transformed samples, or None if these must go through the transform one by one."""
    if (program := as_program(transformer.transform)) is None:
        return None
    moving = {name: field for name, field in stored.fields.items() if role_of(field).is_spatial}
    if not any(field.is_image for field in moving.values()):
        return None
    if not all(_can_compile(stored, field) for field in moving.values()):
        return None
    forms = {name: FieldShapes(field.numpy_dtype, stored.shapes(name)) for name, field in moving.items()}
    try:
        with telling(PENDING, transformer.pending):
            outputs = _outputs(program, forms, stored.fields, transformer.draws(steps))
    except UsageError:
        return None  # One by one, the error comes in its own batch's turn, after the good batches.
    for plan in {plans[-1] for plans, _ in outputs.values()}:
        if plan.is_volume and np.ptp(plan.sizes[:, DEPTH]) and any(moving[name].shape[0] for name in plan.layers):
            return None  # If only the transform made depths unequal, just batches that mix them get `FIELD_length`.
    return _CompiledPlan(stored, outputs) if outputs else None


def _can_compile(stored: ReadPlan, field: Field) -> bool:
    if field.inline or (field.optional and not stored.present[field.name].all()):
        return False
    if not field.is_coordinates and len(field.shape) > (4 if field.is_image else 3):
        return False
    return not (field.is_image and field.shape[-1] is None and np.ptp(stored.shapes(field.name)[:, -1]))


def _outputs(program: Program, forms: Mapping[str, FieldShapes], fields: Mapping[str, Field], draws: Draws) -> Outputs:
    """Draw and plan. There are no outputs if the views have objects or clip lengths, which each must keep apart."""
    first = program.first.plan(forms, fields, draws)
    if program.views is None:
        return {name: ([first], name) for name in (*first.layers, *first.coordinates)}
    renamed = program.views.renamed(fields)
    if any(name not in forms or role_of(fields[name]).is_of_objects for _, name in renamed.values()):
        return {}
    after = {name: FieldShapes(own.dtype, own.shapes(first.final_sizes(own))) for name, own in first.layers.items()}
    plans = {view: run.plan({**forms, **after}, fields, draws) for view, run in program.runs.items()}
    return {key: ([first, plans[view]], name) for key, (view, name) in renamed.items()}


class _CompiledPlan(ReadPlan):
    """The same samples with the shapes, types and values that they have after the transform."""

    def __init__(self, stored: ReadPlan, outputs: Outputs) -> None:
        vars(self).update(vars(stored))
        self._stored, self._outputs = stored, outputs
        plans = next(iter(outputs.values()))[0]
        self._layers, self._shared = plans[0].layers, plans[0] if len(plans) > 1 else None
        self._plans = {plan for plans, _ in outputs.values() for plan in plans}
        self._decoded = {
            name: layer.sizes.prod(axis=1) * (layer.channels * layer.dtype.itemsize)
            for name, layer in self._layers.items()
        }
        used = {name for _, name in outputs.values()}
        names = {name: name for name in stored.fields if name in outputs or name not in used}
        names |= {key: name for key, (_, name) in outputs.items()}
        self.reads, self.present = _renamed(stored.reads, names), _renamed(stored.present, names)
        shapes = _renamed(stored._sizes.shapes, names)
        fields = {key: stored.fields[name] for key, name in names.items()}
        for key, (plans, name) in outputs.items():
            if layer := plans[-1].layers.get(name):
                shapes[key] = layer.shapes(plans[-1].final_sizes(layer))
                fields[key] = replace(fields[key], name=key, shape=_common_shape(fields[key], layer, shapes[key]))
            else:
                dtype = fields[key].numpy_dtype
                is_moved = any(name in plan.coordinates for plan in plans)
                fields[key] = replace(fields[key], name=key, dtype=(moved_dtype(dtype) if is_moved else dtype).name)
        staged = stored.staged_bytes() + sum(self._decoded.values())
        self.fields, self._sizes = fields, stored._sizes._replace(shapes=shapes, staged=staged)

    def readers(self, fetcher: Fetcher, first: int, stop: int) -> Iterator[tuple[int, int, Reader]]:
        """Each run is read and decoded once, however many views are made of it."""
        first, stop = first + self._first, stop + self._first
        length = min(plan.samples_at_once(first, stop) for plan in self._plans)
        for low in range(first, stop, length):
            rows = slice(low, min(low + length, stop))
            read = partial(self._fill, fetcher, self._sources(fetcher, rows), low)
            yield rows.start - self._first, rows.stop - self._first, read

    def _sources(self, fetcher: Fetcher, rows: slice) -> dict[str, Images]:
        """The pixels of some samples, after any steps that their views share."""
        sizes = {name: int(decoded[rows].sum()) for name, decoded in self._decoded.items()}
        free = fetcher.scratch("untransformed", sum(sizes.values()) + _ALIGNMENT * len(sizes))
        sources = {}
        for name, layer in self._layers.items():
            memory, free = free[: sizes[name]].view(layer.dtype), free[sizes[name] + -sizes[name] % _ALIGNMENT :]
            sources[name] = source = Images.over(memory, layer.sizes[rows], layer.channels)
            self._stored.read_packed(fetcher, name, rows.start, memory, source.starts)
            if self._shared and self._shared.stages_of(layer):
                fetcher.clock.enter("transform")
                sources[name] = Images.empty(self._shared.final_sizes(layer)[rows], layer.channels, layer.dtype)
                self._shared.run(layer, source, rows, sources[name])
        return sources

    def _fill(
        self, fetcher: Fetcher, sources: dict[str, Images], low: int, key: str, first: int, out: NDArray[Any]
    ) -> None:
        """Fill a batch's rows. The `sources` begin with the sample `low`."""
        rows = slice(first + self._first, first + self._first + len(out))
        if key not in self._outputs:
            self._stored.read_into(fetcher, key, rows.start, out)
            return
        plans, name = self._outputs[key]
        if name not in sources:
            self._read_coordinates(fetcher, name, [plan for plan in plans if name in plan.coordinates], rows, out)
            return
        fetcher.clock.enter("transform")
        layer, held, own = plans[-1].layers[name], sources[name], slice(rows.start - low, rows.stop - low)
        sizes = plans[-1].final_sizes(layer)[rows]
        if layer.is_volume or layer.has_frames:
            out[sizes[:, 0] < out.shape[1]] = 0
        target = Images(out.reshape(-1), np.arange(len(out)) * out[0].size, sizes, layer.channels)
        plans[-1].run(layer, Images(held.values, held.starts[own], held.sizes[own], held.channels), rows, target)

    def _read_coordinates(
        self, fetcher: Fetcher, name: str, plans: list[TransformPlan], rows: slice, out: NDArray[Any]
    ) -> None:
        field = self._stored.fields[name]
        if field.is_fixed or role_of(field).is_of_objects:  # Clipping keeps the zeros that pad these.
            values = np.empty(out.shape, field.numpy_dtype)
            self._stored.read_into(fetcher, name, rows.start, values)
            for plan in plans:
                values = plan.coordinates.move(name, values, rows)
            out[...] = values
            return
        out[...] = 0
        each = list(self._stored.values(fetcher, name, rows.start, rows.stop))
        for plan in plans:
            each = plan.coordinates.move_each(name, each, rows.start)
        for row, moved in zip(out, each, strict=True):
            row[: len(moved)] = moved


def _renamed(table: Mapping[str, _Entry], names: Mapping[str, str]) -> dict[str, _Entry]:
    return {key: table[name] for key, name in names.items() if name in table}


def _common_shape(stored: Field, layer: Layer, shapes: NDArray[np.int64]) -> tuple[int | None, ...]:
    """A transformed field's shape, with None where samples differ, and for a length that varies in the shards."""
    is_fixed = (shapes == shapes[0]).all(axis=0)
    is_fixed[0] &= stored.shape[0] is not None or not (layer.is_volume or layer.has_frames)
    return tuple(size if fixed else None for size, fixed in zip(shapes[0].tolist(), is_fixed, strict=True))
