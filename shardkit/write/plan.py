"""The plan: all that decides a conversion's bytes. It is saved before any shard, so that a rerun makes the same."""

import json
import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any

import numpy as np

from shardkit.errors import DamagedError
from shardkit.formats.containers import CONTAINERS
from shardkit.formats.manifest import WORK_FOLDER, Manifest
from shardkit.kernels.gather import crc32c
from shardkit.kernels.pixels.warp import ROUNDING_VERSION
from shardkit.options import MAX_SHARDS, JobOptions
from shardkit.read.permutation import derive_key, permute
from shardkit.storage.ranges import Int64s
from shardkit.storage.store import Store

PLAN = "plan.json"
OWN_NAME = re.compile(r"shard-\d{5,}(-of-\d{5})?(-v\d+)?\.(tar|tfrecord)|index(-v\d+)?\.bin")
DEFAULT_SHARD_SIZE = 256_000_000
MOST_SAMPLES_BY_DEFAULT = 250_000  # A writer holds its shard's index, which for tiny samples outweighs the data.
_DEALING, _DRAWING = 101, 102  # Keep these permutations apart from each other and from an epoch's.
_LABEL_KEYS = ("label_columns", "box_classes")
_CODEC_PACKAGES = ("numpy", "pillow", "pillow-simd", "simplejpeg", "tifffile", "pillow-heif", "av", "zstandard")


@dataclass(frozen=True)
class DatasetPlan:
    """What is to be written for one split."""

    split: str
    samples: int
    shards: int
    recipe: dict[str, Any]
    size: int
    """The expected bytes of all its shards."""
    least_size: int
    """Their bytes if every sample were as small as the smallest one seen."""
    shapes: dict[str, list[int | None]]
    """The shapes of the arrays in the samples that were looked at. None is an axis that varies."""
    numbers: list[int] | None = None
    rows: list[int] | None = None
    """In an append: which of the source's samples are new, and the rows that they get."""


@dataclass(frozen=True)
class Plan:
    """One write to OUT: a first conversion, an overwrite or an append."""

    generation: int
    """1 for the first write to OUT. Later ones put it in their file names."""
    append: bool
    source: dict[str, Any]
    """The source's `fingerprint`, and its number of `samples` by split."""
    options: dict[str, Any]
    codecs: dict[str, Any]
    classes: list[str] | None
    datasets: list[DatasetPlan]
    replaced: dict[str, list[str]] = field(default_factory=dict)
    """By folder, the files of earlier writes that go once this one is committed."""
    label_columns: list[str] | None = None
    """The columns that a `label` vector is made of, in its order."""
    box_classes: str | None = None
    """The per-box field whose ids `classes` names."""

    def to_json(self) -> dict[str, Any]:
        """The names of the attributes, and those of `DatasetPlan`, are the keys of a saved plan, so they must stay."""
        always = {key: value for key, value in vars(self).items() if key not in _LABEL_KEYS}
        return always | {"datasets": list(map(vars, self.datasets))} | self._label_entry()

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Plan":
        plan: Plan = _from_keys(cls, dict.fromkeys(_LABEL_KEYS) | entry)
        return replace(plan, datasets=[_from_keys(DatasetPlan, dataset) for dataset in entry["datasets"]])

    @property
    def splits(self) -> list[str]:
        return [dataset.split for dataset in self.datasets]

    @property
    def index_name(self) -> str:
        return _index_name(self.generation)

    @property
    def is_stream(self) -> bool:
        """Whether the samples come one by one, so that the number of shards is not known when they are named."""
        return "stream" in self.source

    def shard_name(self, number: int, count: int = 0) -> str:
        total = "" if self.is_stream else f"-of-{count:05d}"
        return f"shard-{number:05d}{total}{_mark(self.generation)}.{CONTAINERS[self.options['format']].suffix}"

    def shard_names(self, dataset: DatasetPlan) -> list[str]:
        return [self.shard_name(number, dataset.shards) for number in range(dataset.shards)]

    def files_among(self, names: Collection[str], dataset: DatasetPlan) -> list[str]:
        """Those of these names that the plan gives to the dataset's files."""
        own = {*self.shard_names(dataset), self.index_name}
        if self.is_stream:
            own |= {self.shard_name(int(match[1])) for name in names if (match := re.match(r"shard-(\d+)", name))}
        return [name for name in names if name in own]

    def entry(self, dataset: DatasetPlan, left_out: int = 0) -> dict[str, Any]:
        """The entry for this write in the `writes` of the dataset's manifest."""
        written = {"split": dataset.split, "samples": dataset.samples, "shards": dataset.shards}
        written |= {"left_out": left_out} if left_out else {}
        inputs = {"source": self.source, "options": self.options, "codecs": self.codecs}
        kind = {"append": True} if self.append else {}
        return {"generation": self.generation, **written, **inputs, **kind, **self._label_entry()}

    def _label_entry(self) -> dict[str, Any]:
        return {key: value for key in _LABEL_KEYS if (value := getattr(self, key))}

    def is_committed_in(self, manifest: Manifest | None) -> bool:
        return manifest is not None and generation_of(manifest) == self.generation


def _from_keys(kind: Any, entry: dict[str, Any]) -> Any:
    """A dataclass from its keys in `entry`, which may have others from a later release."""
    return kind(*(entry[each.name] for each in fields(kind)))


@cache
def codec_versions() -> dict[str, str]:
    """The installed versions of the libraries on which stored bytes depend."""
    from importlib.metadata import PackageNotFoundError, version

    versions = {"warp": ROUNDING_VERSION}
    for package in _CODEC_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def generation_of(manifest: Manifest) -> int:
    return manifest.writes[-1]["generation"] if manifest.writes else 1


def index_names(manifest: Manifest) -> list[str]:
    """The dataset's index, and the one before it, which an append by the first release may have left."""
    return [*(_index_name(write["generation"]) for write in manifest.writes[-2:-1]), manifest.index.name]


def _index_name(generation: int) -> str:
    return f"index{_mark(generation)}.bin"


def _mark(generation: int) -> str:
    return f"-v{generation:d}" if generation > 1 else ""


def save_plan(out: Store, plan: Plan) -> None:
    body = json.dumps(plan.to_json())
    with out.child(WORK_FOLDER).publish(PLAN) as file:
        file.write(f'{{"checksum": {crc32c(body.encode())}, "plan": {body}}}\n'.encode())


def load_plan(out: Store) -> Plan | None:
    work = out.child(WORK_FOLDER)
    if work.size(PLAN) is None:
        return None
    data = work.read(PLAN)
    try:
        document = json.loads(data)
        saved = document["plan"]
        if crc32c(json.dumps(saved).encode()) != document["checksum"]:
            raise ValueError("it fails its checksum")
        plan = Plan.from_json(saved)
        names = [*plan.replaced, *plan.splits]
        names += [name for files in plan.replaced.values() for name in files]
        if any(name.startswith(".") or "/" in name or "\\" in name for name in names):
            raise ValueError("it names a file outside the output folder")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamagedError(
            f"{work.locate(PLAN)}: the plan of an unfinished conversion is damaged: {error}. "
            "Add --overwrite to start again."
        ) from error
    return plan


def count_shards(samples: int, sample_size: float, options: JobOptions) -> int:
    if options.shards:
        return options.shards
    count = math.ceil(samples * sample_size / (options.shard_size or DEFAULT_SHARD_SIZE))
    if options.shard_size is None:
        count = max(count, math.ceil(samples / MOST_SAMPLES_BY_DEFAULT))
    return max(1, min(count, samples, MAX_SHARDS))


def deal(count: int, shards: int, seed: int | None, chunks: Int64s | None) -> list[Int64s]:
    """The numbers of each shard's samples, in the order they are stored. A `seed` of None means no shuffle."""
    order = np.arange(count)
    if seed is not None:
        key = derive_key(seed, _DEALING, 0, 0)
        if chunks is not None:
            distinct, chunk_of_sample = np.unique(chunks, return_inverse=True)
            ranks = permute(np.arange(len(distinct)), len(distinct), key)
            return np.array_split(np.argsort(ranks[chunk_of_sample], kind="stable"), shards)
        order = permute(order, count, key)
    return [order[shard::shards] for shard in range(shards)]


def draw(count: int, most: int, seed: int) -> Int64s:
    """A seeded choice of up to `most` samples, in source order."""
    return np.sort(permute(np.arange(min(count, most)), count, derive_key(seed, _DRAWING, 0, 0)))
