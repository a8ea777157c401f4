"""Learns a stream's recipe and shapes from its first samples, and checks the others against them."""

import io
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from shardkit.errors import BadSampleError, DataError, ShardkitError, UsageError
from shardkit.formats.roles import PER_BOX
from shardkit.formats.schema import Field, fits_shape
from shardkit.parallel.executor import TaskState
from shardkit.sources.samples import SourceSample
from shardkit.text import some
from shardkit.write.recipe.assign import geometry_of
from shardkit.write.recipe.infer import infer_recipe
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.recipe.values import Pixels, describe
from shardkit.write.request import Request
from shardkit.write.stream.items import Item, task_of
from shardkit.write.tasks import Skip

_PROBES = 16
_MOST_HELD = 2000  # While a field has had no value, or no object, that shows its type.
_ENOUGH_BYTES = 256 << 20
_MOST_CHANNELS = 4
_MOST_FORMS = 4096
Shape = tuple[int | None, ...]


class Inspector:
    """Holds back the first samples until `settle` has made the `recipe` from them."""

    def __init__(self, request: Request, varying: Collection[str] | None) -> None:
        self.recipe: Recipe | None = None
        self._request, self._varying = request, varying
        self._stored = request.out.datasets[""] if request.appending else None
        self._probes: list[tuple[Item, SourceSample]] = []
        self._held_bytes = 0
        self._valued: dict[str, bool] = {}
        """For each field of the samples held, whether any of them has a value for it."""
        self._shapes: dict[tuple[str, int], Shape] = {}
        """By a field's name and its number of axes, since a grey image may come among colour ones."""
        self._forms: set[Hashable] = set()
        self._last_outline: object = None
        """The types and shapes of the last sample that passed. Most are just like it."""
        self._so_far: Recipe | None = None
        if self._stored:
            self._so_far = Recipe.from_json(self._stored.recipe)
            self._learn_shapes(self._so_far)

    @property
    def has_enough(self) -> bool:
        is_typed = self._stored or (all(self._valued.values()) and not (self._so_far and self._so_far.untyped))
        return len(self._probes) >= (_PROBES if is_typed else _MOST_HELD) or self._held_bytes > _ENOUGH_BYTES

    @property
    def has_any(self) -> bool:
        return bool(self._probes)

    def probe(self, item: Item) -> Skip | None:
        """Hold one of the first samples, unless it is to be skipped."""
        [result] = task_of([item], self._request.settings, self._tried)(TaskState())
        if isinstance(result, Skip):
            return result
        self._probes.append((item, result))
        self._held_bytes += item.size
        self._valued |= {name: value is not None or self._valued.get(name, False) for name, value in result.items()}
        if self._so_far and (count := len(self._probes)) <= _PROBES and (self._varying is not None or count == _PROBES):
            self._learn_shapes(self._so_far)
        return None

    def give_back(self) -> list[Item]:
        """Let go of the samples held, which are to be probed again."""
        probes, self._probes, self._held_bytes = self._probes, [], 0
        return [item for item, _ in probes]

    def settle(self) -> list[tuple[Item, Skip | None]]:
        """Fix the recipe and the shapes, and give back the samples held. One of an odd shape raises or is skipped."""
        recipe = self._inferred([])
        self._request.accept(recipe)
        names = [field.name for field in recipe.fields]
        if unknown := [name for name in self._varying or () if name not in names]:
            raise UsageError(f"varying= names {unknown[0]!r}, which is not a field. Choose from: {some(names, 20)}.")
        self._learn_shapes(recipe)
        probes, self._probes, self.recipe = self._probes, [], recipe
        self._forms.clear()
        return [(item, self._verdict(sample, item)) for item, sample in probes]

    def check(self, item: Item) -> Skip | None:
        """Raise if a later sample does not fit. Only one that needs no transform can be judged before its turn."""
        return None if self._request.settings.transform else self._verdict(item.sample, item)

    def check_shapes(self, sample: SourceSample, origin: str) -> None:
        for name, value in sample.items():
            shape = _shape_of(value)
            wanted = self._shapes.get((name, len(shape)), shape)
            if wanted != shape and not fits_shape(shape, wanted):
                raise BadSampleError(
                    f"{origin}: field {name!r}: it has the shape {shape}, and the samples around it "
                    f"{str(wanted).replace('None', '?')}. If its shape may vary, pass varying=[{name!r}]."
                )

    def _verdict(self, sample: SourceSample, item: Item) -> Skip | None:
        assert self.recipe is not None
        outline = [
            (key, one.dtype, one.shape) if type(one) is np.ndarray else (key, type(one)) for key, one in sample.items()
        ]
        if outline == self._last_outline:
            return None
        try:
            self.check_shapes(sample, item.origin)
            if (form := _form_of(sample)) not in self._forms:
                self._rehearse(self.recipe, sample, item.origin, form)
        except BadSampleError as error:
            if not self._request.settings.skip:
                raise
            return Skip.of(error, item.origin)
        self._last_outline = outline if {np.ndarray, int, float, str}.issuperset(map(type, sample.values())) else None
        return None

    def _tried(self, sample: SourceSample, row: int, name: str, origin: str) -> SourceSample:
        """One of the first samples, once it is seen to fit those before it."""
        self.check_shapes(sample, origin)
        if (form := _form_of(sample)) in self._forms:
            return sample
        try:
            recipe = self._inferred([(origin, sample)])
        except BadSampleError:
            raise
        except ShardkitError:
            if self._so_far is None:
                return sample  # It may only lack a field. If the fault is real, `settle` meets it again.
            recipe = self._so_far
        kinds = {field.name: field.kind for field in recipe.fields}
        for field in self._so_far.fields if self._so_far else ():
            if kinds.get(field.name, field.kind) != field.kind and field.role != PER_BOX.name:
                raise DataError(
                    f"{origin}: field {field.name!r}: it holds {describe(sample[field.name])}, but the field is "
                    f"{field.describe()}. Give it one type in all samples."
                )
        self._rehearse(recipe, sample, origin, form)
        self._so_far = recipe
        return sample

    def _rehearse(self, recipe: Recipe, sample: SourceSample, origin: str, form: Hashable) -> None:
        """Encode the first sample of each form at once, so that a wrong type fails the call that brought it."""
        if recipe.needs_statistics:
            recipe = replace(recipe, fields=tuple(map(_with_any_constants, recipe.fields)), needs_statistics=False)
        recipe.prepare(sample, 0, "", origin, io.BytesIO).close()
        if len(self._forms) == _MOST_FORMS:
            self._forms.clear()
        self._forms.add(form)

    def _inferred(self, more: list[tuple[str, SourceSample]]) -> Recipe:
        if self._stored:
            return Recipe.from_json(self._stored.recipe)
        request, probes = self._request, [(item.origin, sample) for item, sample in self._probes] + more
        like = Recipe.from_json(request.like.recipe) if request.like else None
        if like and not probes:
            return like
        return infer_recipe(request.options.pixels, probes, {}, like)

    def _learn_shapes(self, recipe: Recipe) -> None:
        """Fix the shapes of plain arrays, and of images that come as arrays and are stored at their own size."""
        is_resized = bool(geometry_of(recipe.options).axes)
        stored = {field.name: field for field in self._stored.fields} if self._stored and self._stored.samples else {}
        for field in recipe.fields:
            name, is_still = field.name, field.is_image and not field.is_video
            if name in (self._varying or ()) or field.kind != "array" or (field.role and (is_resized or not is_still)):
                continue
            if name in stored:
                known = _source_shape(stored[name], recipe)
                self._shapes[name, len(known)] = known
                continue
            seen = [shape for _, sample in self._probes if (shape := _shape_of(sample.get(name)))][:_PROBES]
            for axes in {len(shape) for shape in seen}:
                common = _common_shape([shape for shape in seen if len(shape) == axes])
                self._shapes[name, axes] = (None,) * axes if field.is_image and None in common else common
                if None in common and not field.is_image:
                    self._request.notices.add(
                        f"The shape of {name!r} varies among the first samples, so it is taken to be "
                        f"{replace(field, shape=common).describe()}. To say so, pass varying=[{name!r}]."
                    )


def _common_shape(shapes: list[tuple[int, ...]]) -> Shape:
    """What the shapes share. One alone among equal ones is a mistake, and an empty axis is one that varies."""
    (usual, count), *others = Counter(shapes).most_common()
    if len(others) == 1 and others[0][1] == 1 < count and all(usual):
        return usual
    return tuple((len(set(sizes)) == 1 and sizes[0]) or None for sizes in zip(*shapes, strict=True))


def _source_shape(field: Field, recipe: Recipe) -> Shape:
    """The shape in which a stored field's values come. The recipe itself checks an image's channels."""
    if not field.axes:
        return field.shape
    sizes = dict(zip(field.axes.removesuffix("c"), field.shape, strict=False))
    return tuple(map(sizes.get, recipe.source_pixels[field.name].axes))


def _shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array or tensor. Any other value has none, nor has a picture that a transform was given."""
    return tuple(getattr(value, "shape", ()))


def _form_of(sample: SourceSample) -> Hashable:
    """What of a sample decides, but for its content and its sizes, whether a recipe takes it."""
    form: list[Any] = []
    for name, value in sample.items():
        value = value.array if isinstance(value, Pixels) else value
        form += name, type(value), getattr(value, "dtype", None) or getattr(value, "mode", None)
        if isinstance(value, list):
            form += map(type, value[:1])
        elif isinstance(value, np.ndarray):
            form += [size if size <= _MOST_CHANNELS else None for size in value.shape]
    return tuple(form)


def _with_any_constants(field: Field) -> Field:
    """The field with a deviation so wide that no value overflows, for as long as the real one is unknown."""
    return replace(field, normalization=field.normalization and replace(field.normalization, std=(1e30,)))
