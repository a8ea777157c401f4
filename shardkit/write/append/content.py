"""The content of samples in a form that can be compared, whether they are in a source or in a dataset."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import storage_errors
from shardkit.formats.codecs import codec_of, decode_array, encode_value
from shardkit.formats.container import Entry, Payload, Record
from shardkit.formats.index.index import entries_at
from shardkit.formats.schema import Field, tiled_shape
from shardkit.parallel.executor import TaskState
from shardkit.read.stored import StoredDataset
from shardkit.sources.samples import Samples, SourceSample
from shardkit.storage.ranges import Int64s
from shardkit.write.planner import discarding_writer
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.request import Request
from shardkit.write.tasks import MapTask, SampleTask, Skip, load_samples

TONE_SIZE = 6
_AT_ONCE = 4096
_MOST_LEVELS_APART = 3  # Of 255: how far two versions of a decoder or resizer may differ in one pixel.


class Content(NamedTuple):
    """What a sample holds once it is stored."""

    fields: dict[str, str]
    """Each field's value if the index holds that, or else the shape, length and checksum of its stored bytes."""
    moments: NDArray[np.float64] | None
    """Those of its first image."""

    def differences(self, other: "Content") -> list[str]:
        return [name for name in self.fields | other.fields if self.fields.get(name) != other.fields.get(name)]

    def tone(self) -> NDArray[np.float64]:
        """A few means and deviations, which are close for pictures that are nearly equal."""
        if self.moments is None:
            return np.zeros(TONE_SIZE)
        count, mean, squares = self.moments.T
        return np.nan_to_num(np.resize(np.column_stack([mean, np.sqrt(squares / np.maximum(count, 1))]), TONE_SIZE))


def source_contents(request: Request, samples: Samples, recipe: Recipe, are_new: bool) -> Iterator[Content | Skip]:
    """Each sample's content under a recipe, or why it has none. New samples must also fit the container."""
    settings, container = request.settings._replace(skip=True), request.options.job.format if are_new else None

    def describe(sample: SourceSample, row: int, name: str, origin: str) -> Content:
        with closing(recipe.prepare(sample, row, name, origin, tempfile.TemporaryFile)) as record:
            if container:
                discarding_writer(container, recipe.fields).add(record)
            return _content_of(record, recipe.fields)

    tasks = (MapTask(samples.take(run), settings, describe) for run in request.share_out(len(samples), _AT_ONCE))
    return (content for contents in request.run(tasks) for content in contents)


def stored_contents(dataset: StoredDataset, records: Int64s) -> Iterator[Content]:
    """The content of these records, from the index alone."""
    fields = dataset.manifest.fields
    for start in range(0, len(records), _AT_ONCE):
        for entry in entries_at(dataset.index, fields, records[start : start + _AT_ONCE]):
            yield _content_of(entry, fields)


def differing_fields(
    request: Request, samples: Samples, dataset: StoredDataset, records: Int64s, allow_rounding: bool
) -> Iterator[list[str] | Skip]:
    """For each sample, the fields in which it differs from its record. The shards are read, and no checksum trusted."""
    settings = request.settings._replace(skip=True)
    tasks = (
        _CompareTask(samples.take(run), settings, dataset, records[run], allow_rounding)
        for run in request.share_out(len(samples), _AT_ONCE)
    )
    return (names for found in request.run(tasks) for names in found)


def _content_of(sample: Entry | Record, fields: Sequence[Field]) -> Content:
    described, stored = {}, sample.placements if isinstance(sample, Entry) else sample.payloads
    for field in fields:
        if field.name in stored:
            parts = stored[field.name]
            shape = list(map(int, parts.shape)) if field.kind == "array" else None
            described[field.name] = repr((shape, parts.lengths, parts.checksums))
        elif field.name in sample.values:
            value = sample.values[field.name]
            exact = np.array(value, field.dtype).tolist() if field.dtype else encode_value(field, value)
            described[field.name] = repr(exact)
    images = (sample.measures[field.name] for field in fields if field.is_image and field.name in sample.measures)
    return Content(described, next((measures.moments for measures in images), None))


@dataclass
class _CompareTask(SampleTask[list[list[str] | Skip]]):
    """Encodes samples as a shard would, and compares each with the record that its row picks from `records`."""

    dataset: StoredDataset
    records: Int64s
    allow_rounding: bool

    def __post_init__(self) -> None:
        self.source_rows, self.samples = self.samples.rows, replace(self.samples, rows=np.arange(len(self.samples)))

    def __call__(self, state: TaskState) -> list[list[str] | Skip]:
        dataset, recipe = self.dataset, Recipe.from_json(self.dataset.manifest.recipe)
        entries = entries_at(dataset.index, dataset.manifest.fields, self.records)
        shards = [dataset.manifest.shards[number].name for number in dataset.locator.shards_of(self.records)]

        def compare(sample: SourceSample, row: int, name: str, origin: str) -> list[str]:
            entry = entries[row]
            with closing(recipe.prepare(sample, row, name, origin, tempfile.TemporaryFile)) as record:
                differing = _content_of(record, recipe.fields).differences(_content_of(entry, recipe.fields))
                read = [field for field in recipe.fields if field.name in record.payloads.keys() & entry.placements]
                same = {f.name: self._is_same(f, record.payloads[f.name], entry, shards[row]) for f in read}
            return [field.name for field in recipe.fields if not same.get(field.name, field.name not in differing)]

        return list(load_samples(self, compare, state))

    def _is_same(self, field: Field, payload: Payload, entry: Entry, shard: str) -> bool:
        store, placement = self.dataset.store, entry.placements[field.name]
        if field.kind == "array" and tuple(payload.shape) != placement.shape:
            return False
        with storage_errors(store.locate(shard), "read"), store.open(shard) as file:
            for part, offset, length in zip(payload.parts(), placement.offsets, placement.lengths, strict=True):
                file.seek(offset)
                ours, theirs = bytes(part), file.read(length)
                if ours != theirs and not _decode_alike(field, ours, theirs, placement.shape, self.allow_rounding):
                    return False
        return True


def _decode_alike(field: Field, ours: bytes, theirs: bytes, shape: tuple[int, ...], allow_rounding: bool) -> bool:
    """Whether two parts of an array hold the same values. Each level and version of a compressor writes other bytes."""
    codec = codec_of(field)
    may_differ = allow_rounding and field.is_grid and not codec.keeps_file
    if not (codec.decompress or may_differ):
        return False
    part = tiled_shape(field, shape)[field.spatial_axes :] if field.tile else shape[1:] if field.is_video else shape
    try:
        new, stored = decode_array(field, ours, part), decode_array(field, theirs, part)
    except ValueError:  # The shard is damaged.
        return False
    return new.tobytes() == stored.tobytes() or (may_differ and _look_alike(field, new, stored))


def _look_alike(field: Field, new: NDArray[Any], stored: NDArray[Any]) -> bool:
    """Whether two images, frames or tiles differ only as the work of two versions of a library may."""
    new, stored = (np.nan_to_num(pixels.astype(np.float64)) for pixels in (new, stored))
    apart = np.abs(new - stored)
    if field.is_mask:
        return not apart.any()
    level = max(float(np.ptp(stored)) / 255, 1.0 if field.numpy_dtype.kind in "iu" else 0.0)
    if field.is_normalized and field.normalization:
        level = max(level, 1 / 255 / min(field.normalization.std))
    if codec_of(field).is_lossless:
        return bool(apart.max() <= _MOST_LEVELS_APART * level)
    # A lossy codec turns a small change into a larger one, the more so the busier the picture.
    return bool(apart.mean() <= _MOST_LEVELS_APART * level + stored.std() / 20)
