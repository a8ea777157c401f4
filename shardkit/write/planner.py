"""Makes a plan by looking at a few samples: for their fields, their statistics and their size."""

import io
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import IO, Any, NamedTuple, cast

import numpy as np

from shardkit.errors import BadSampleError, DataError, ShardkitError, UsageError
from shardkit.formats.codecs import is_raw_array
from shardkit.formats.container import ShardWriter
from shardkit.formats.containers import CONTAINERS
from shardkit.formats.schema import Field
from shardkit.parallel.executor import TaskState
from shardkit.sources.rasters import remarks_on
from shardkit.sources.samples import Samples, SourceSample, Video
from shardkit.storage.ranges import Int64s
from shardkit.write.plan import DatasetPlan, Plan, codec_versions, count_shards, draw, index_names
from shardkit.write.recipe.infer import infer_recipe
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.request import Request
from shardkit.write.tasks import LEFT_OUT, MapTask, SampleTask, Skip, load_samples, memory_of

_MOST_MEASURED = 2000
_PROBES = 16
_MOST_SEARCHED = 2000  # For a sample that has objects.
_MOST_MEASURED_PER_TASK = 50
_ENOUGH_BYTES = 32 << 20  # Large samples are slow to load, so fewer of them are looked at.
_OPENING_FRAMES = 3


class _Trial(NamedTuple):
    """How one sample would be stored."""

    size: int
    shapes: dict[str, tuple[int, ...]]
    remarks: dict[str, str]
    """What a user should know about how its files are read, each with the file."""


def plan_conversion(request: Request) -> Plan:
    """Plan to write the whole source. Later splits take their types and constants from the first."""
    like = Recipe.from_json(request.like.recipe) if request.like else None
    datasets = []
    for name, split in request.listing.splits.items():
        recipe = recipe_for(request, split, like)
        datasets.append(plan_dataset(request, name, split, recipe))
        like = like or recipe
        _note_lacking_fields(request, recipe)
    return new_plan(request, datasets)


def new_plan(request: Request, datasets: list[DatasetPlan]) -> Plan:
    """A plan of these datasets, under file names that are free in OUT. An append replaces only their indexes."""
    classes = None if request.listing.classes is None else list(request.listing.classes)
    out, touched = request.out, sorted({dataset.split for dataset in datasets} & request.out.datasets.keys())
    replaced = {name: index_names(out.datasets[name]) for name in touched} if request.appending else out.own_files()
    plan = Plan(
        1,
        request.appending,
        codecs=_as_json(codec_versions()),
        classes=classes,
        datasets=datasets,
        replaced=replaced,
        label_columns=list(request.listing.label_columns) or None,
        box_classes=request.listing.box_classes if classes else None,
        **request.inputs(),
    )
    return out.with_free_names(plan)


def recipe_for(request: Request, split: Samples, like: Recipe | None) -> Recipe:
    """Infer a split's recipe from its samples, and measure the constants that it needs."""
    if not len(split):
        return like or infer_recipe(request.options.pixels, [], split.declared)
    fault = None
    for numbers in _probes(split, request.options.source.seed):
        task = _InferTask(split.take(numbers), request.settings, like, len(split.examples))
        [recipe] = request.run([task])
        if not isinstance(recipe, Skip):
            break
        fault = fault if recipe == LEFT_OUT else recipe.reason
    if isinstance(recipe, Skip):
        if like is not None and fault is None:
            return like
        raise nothing_to_write(fault)
    recipe = _with_row_types(request, split, recipe, like)
    request.accept(recipe)
    return measure_recipe(request, split, recipe)


def _with_row_types(request: Request, split: Samples, recipe: Recipe, like: Recipe | None) -> Recipe:
    """The recipe with types for its per-box fields from further samples, if those looked at have no objects."""
    if not recipe.untyped:
        return recipe
    numbers = draw(len(split), _MOST_SEARCHED, request.options.source.seed)
    for start in range(0, len(numbers), _PROBES):
        task = _InferTask(split.take(numbers[start : start + _PROBES]), request.settings, like, _PROBES)
        [later] = request.run([task])
        if isinstance(later, Recipe):
            waiting = set(recipe.untyped) - set(later.untyped)
            typed = {field.name: field for field in later.fields if field.name in waiting}
            fields = tuple(typed.get(field.name, field) for field in recipe.fields)
            recipe = replace(recipe, fields=fields, untyped=tuple(set(recipe.untyped) - typed.keys()))
        if not recipe.untyped:
            break
    return recipe


def measure_recipe(request: Request, split: Samples, recipe: Recipe) -> Recipe:
    """The recipe, with any constants that must be measured on the samples."""
    return recipe.with_statistics(_measure(request, split, recipe)) if recipe.needs_statistics else recipe


def plan_dataset(request: Request, name: str, split: Samples, recipe: Recipe) -> DatasetPlan:
    """Estimate a split's size and choose its number of shards."""
    count, job = len(split), request.options.job
    trials = _try_samples(request, split, recipe) if count else []
    for remark, path in {remark: path for trial in trials[::-1] for remark, path in trial.remarks.items()}.items():
        request.notices.add(f"{path}: {remark}")
    sizes = [trial.size for trial in trials] or [0]
    size = sum(sizes) / len(sizes)
    shards = count_shards(count, size, job)
    if shards > count:
        request.notices.add(
            f"{request.out.folder(name).locate()}: {count:,} samples in {shards:,} shards leave "
            f"{shards - count:,} of them empty."
        )
    if split.chunks is not None and not job.shuffle and shards > 1:
        request.notices.add(
            "With --no-shuffle every shard inflates each of the source's compressed chunks, which is slow."
        )
    shapes = {
        field.name: _common_shape([trial.shapes[field.name] for trial in trials if field.name in trial.shapes])
        for field in recipe.fields
        if any(field.name in trial.shapes for trial in trials)
    }
    least = count * min(sizes)
    if job.transform and least > (request.out.store.free_space() or least) and _leaves_some_out(request, split):
        least = 0
    return DatasetPlan(name, count, shards, _as_json(recipe.to_json()), round(count * size), least, shapes)


def _leaves_some_out(request: Request, split: Samples) -> bool:
    """Whether the transform leaves out any of a few samples. If so, the shards may take far less than all would."""
    probes = split.take(next(_probes(split, request.options.source.seed)))
    [results] = request.run([MapTask(probes, request.settings, lambda *_: None)])
    return LEFT_OUT in results


def _note_lacking_fields(request: Request, recipe: Recipe) -> None:
    names = {field.name for field in recipe.fields}
    if request.like and (lacking := [field.name for field in request.like.fields if field.name not in names]):
        request.notices.add(
            f"The --like dataset has fields that this one lacks: {', '.join(lacking)}. Options that read the source "
            "(--label, --one-hot, --fields, --rows, --frames) are not taken from it."
        )


def _try_samples(request: Request, split: Samples, recipe: Recipe) -> list[_Trial]:
    for numbers in _probes(split, request.options.source.seed):
        task = _TrialTask(split.take(numbers), request.settings, recipe, request.options.job.format)
        [results] = request.run([task])
        if trials := [trial for trial in results if not isinstance(trial, Skip)]:
            return trials
    last = next(result for result in results if isinstance(result, Skip))
    if request.appending or last == LEFT_OUT:
        return []
    raise nothing_to_write(f"{split.origin(int(numbers[0]))}: {last.reason}")


def _probes(split: Samples, seed: int) -> Iterator[Int64s]:
    """Yield sets of samples to try: first a few from all over the source, then, in case all are bad, all in runs."""
    count = len(split)
    spread = range(min(count, _PROBES)) if split.chunks is not None else draw(count, _PROBES, seed).tolist()
    yield np.array(list(dict.fromkeys([*map(int, split.examples), 0, *spread])), np.int64)
    if count > _PROBES:
        for start in range(0, count, _PROBES):
            yield np.arange(start, min(start + _PROBES, count))


def _measure(request: Request, split: Samples, recipe: Recipe, most: int = _MOST_MEASURED) -> list[Any]:
    numbers = draw(len(split), most, request.options.source.seed)
    parts = (split.take(numbers[run]) for run in request.share_out(len(numbers), _MOST_MEASURED_PER_TASK))
    tasks = (
        MapTask(part, request.settings, lambda sample, row, name, at: recipe.measure(sample, at)) for part in parts
    )
    with request.progress("Measuring", len(numbers)):
        results = [moments for some in request.run(tasks) for moments in some]
    measured = [moments for moments in results if not isinstance(moments, Skip)]
    if len(measured) < _MOST_MEASURED // 2 and most < len(split) and LEFT_OUT in results:
        return _measure(request, split, recipe, 4 * most)
    if not measured:
        raise DataError(
            f"--normalize auto: none of the {len(numbers):,} samples drawn can be decoded. Check the source."
        )
    return measured


def _common_shape(shapes: Sequence[tuple[int, ...]]) -> list[int | None]:
    return [int(sizes[0]) if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]


def nothing_to_write(fault: str | None) -> ShardkitError:
    """The error for a source that gives no sample. `fault` is one sample's, or None if all were left out."""
    if fault is None:
        return UsageError(
            "transform= returned None for every sample, which leaves it out, so there is nothing to write. "
            "It must return a dict of fields for those that are to be kept."
        )
    return DataError(f"Every sample would be skipped, so there is nothing to write. For instance, {fault}")


def _as_json(value: Any) -> Any:
    """The value as it comes back from JSON, so that a first run uses just what a resumed one would."""
    return json.loads(json.dumps(value))


@dataclass
class _InferTask(SampleTask[Recipe | Skip]):
    """Infers the recipe. A Skip says that no sample was usable, or that all were left out."""

    like: Recipe | None
    required: int
    """How many of the first samples are looked at however large they are."""

    def __call__(self, state: TaskState) -> Recipe | Skip:
        probes, size, last = [], 0, LEFT_OUT
        with closing(load_samples(self, self._checked, state, threaded=False)) as samples:
            for number, sample in enumerate(samples):
                if isinstance(sample, Skip):
                    last = last if sample == LEFT_OUT else Skip(f"{self.samples.origin(number)}: {sample.reason}")
                    continue
                probes.append((self.samples.origin(number), sample))
                size += sum(map(_size_of, sample.values()))
                if size > _ENOUGH_BYTES and number + 1 >= self.required:
                    break
        return infer_recipe(self.settings.pixels, probes, self.samples.declared, self.like) if probes else last

    def _checked(self, sample: SourceSample, row: int, name: str, origin: str) -> SourceSample:
        """Infer from this sample alone, so that an error is known to be this sample's."""
        sample = _shortened(sample)
        try:
            infer_recipe(self.settings.pixels, [(origin, sample)], self.samples.declared, self.like)
        except BadSampleError:
            raise
        except ShardkitError:
            pass  # It may only lack a field. If the fault is real, it shows again with all the samples.
        return sample


@dataclass
class _TrialTask(SampleTask[list[_Trial | Skip]]):
    """Encodes samples as a shard would, and keeps their sizes and shapes. It stops as soon as the size is known."""

    recipe: Recipe
    container: str

    def __post_init__(self) -> None:
        # Rows are numbered from 0, because their digits add to the sizes and so could change the count of shards.
        self.source_rows, self.samples = self.samples.rows, replace(self.samples, rows=np.arange(len(self.samples)))

    def __call__(self, state: TaskState) -> list[_Trial | Skip]:
        fields = self.recipe.fields
        all_alike = all(map(_has_one_size, fields))
        trials: list[_Trial | Skip] = []
        with closing(load_samples(self, self._try, state, threaded=False)) as results:
            for trial in results:
                trials.append(trial)
                if not isinstance(trial, Skip):
                    size = sum(tried.size for tried in trials if not isinstance(tried, Skip))
                    if all_alike or (size > _ENOUGH_BYTES and not any(field.is_video for field in fields)):
                        break
        return trials

    def _try(self, sample: SourceSample, row: int, name: str, origin: str) -> _Trial:
        sample = _shortened(sample)
        with closing(self.recipe.prepare(sample, row, name, origin, io.BytesIO)) as record:
            entry = discarding_writer(self.container, self.recipe.fields).add(record)
        size = entry.size
        shapes = {name: tuple(payload.shape) for name, payload in record.payloads.items()}
        for key, video in sample.items():
            if isinstance(video, _Opening) and key in shapes and video.expected_frames() > shapes[key][0]:
                offsets, lengths, frames = entry.placements[key].offsets, entry.placements[key].lengths, shapes[key][0]
                framing = offsets[1] - offsets[0] - lengths[0] if len(offsets) > 1 else 0
                size += (video.expected_frames() - frames) * (sum(lengths) // frames + framing)
                shapes[key] = (video.expected_frames(), *shapes[key][1:])
        return _Trial(size, shapes, remarks_on(sample, self.recipe.fields, self.settings.pixels.color))


def _has_one_size(field: Field) -> bool:
    return field.is_fixed and (field.inline or is_raw_array(field))


def discarding_writer(container: str, fields: Sequence[Field]) -> ShardWriter:
    """A writer that measures and checks records as if they followed others in a shard, and keeps none."""
    writer = ShardWriter(cast(IO[bytes], SimpleNamespace(write=len)), CONTAINERS[container], fields)
    writer.write(b"\0")  # A shard's first record is longer than the rest.
    return writer


class _Opening(Video):
    """The first frames of a video, which are enough to infer its field and to estimate its size."""

    def __init__(self, video: Video) -> None:
        self.path = video.path
        self.first = list(itertools.islice(video.frames(), _OPENING_FRAMES))
        self._expected = video.expected_frames() if len(self.first) == _OPENING_FRAMES else len(self.first)

    def frames(self) -> Iterator[Any]:
        return iter(self.first)

    def expected_frames(self) -> int:
        return self._expected


def _shortened(sample: SourceSample) -> SourceSample:
    return {name: _Opening(value) if isinstance(value, Video) else value for name, value in sample.items()}


def _size_of(value: Any) -> int:
    return sum(memory_of(frame) for _, frame in value.first) if isinstance(value, _Opening) else memory_of(value)
