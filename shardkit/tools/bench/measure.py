"""Taking all measurements of one dataset within a time limit."""

import math
import tempfile
import timeit
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import numpy as np

from shardkit.errors import DataError
from shardkit.formats.codecs import codec_of
from shardkit.formats.manifest import WORK_FOLDER, datasets_in
from shardkit.kernels.gather import crc32c
from shardkit.loader.building.batches import can_batch
from shardkit.loader.loader import Loader
from shardkit.loader.options import IOOptions, thread_count, wants_direct_io
from shardkit.loader.order import Shuffle
from shardkit.loader.passes import LoaderStats
from shardkit.loader.pipeline import ReadSettings
from shardkit.parallel.system import available_memory, usable_cores
from shardkit.read.dataset import Dataset
from shardkit.read.permutation import Draw
from shardkit.read.read_plan import ReadPlan
from shardkit.read.stored import StoredDataset
from shardkit.sources.shards.paths import is_dataset
from shardkit.storage import open_store
from shardkit.storage.local.store import LocalStore
from shardkit.tools.bench.disk import PageCache, Rate, storage_rate, typical

_SLICES = 14  # The time is shared out among at most this many measurements.
_BATCH_SIZE = 256
_FEWEST_BATCHES = 8  # With fewer, reading and converting hardly overlap.
_LARGEST_BATCH = 64 << 20
_LARGEST_COLD, _LARGEST_CACHED = 16 << 30, 1 << 30
_MOST_SAMPLES = 2_000_000
_MANY_THREADS = 32


def has_torch() -> bool:
    return find_spec("torch") is not None


@dataclass(frozen=True)
class Setup:
    """One way of making a Loader."""

    dataset: Dataset
    batch_size: int
    io: IOOptions
    shuffle: Shuffle = True
    converts: bool = True
    """False stands for dtype="stored"."""

    def with_io(self, **changes: Any) -> "Setup":
        return replace(self, io=replace(self.io, **changes))


class Runner:
    """Times Loaders on one dataset. They share buffers from run to run, as one Loader does from epoch to epoch."""

    def __init__(self) -> None:
        self._deliveries: dict[bool, Any] = {}
        self._epoch = 0

    def rate(self, setup: Setup, seconds: float, cold: PageCache | None = None) -> Rate:
        """An epoch's rate, or that of as much of it as fits in the time."""

        def measure(left: float) -> Rate:
            if cold:
                cold.empty()
            stats = self._run(setup, left)
            # Whole records, headers included, so that the rate compares with the storage's.
            return Rate.of(stats.samples, stats.samples * setup.dataset.locator.sample_bytes, stats.seconds)

        return typical(measure, seconds)

    def stage_seconds(self, setup: Setup, seconds: float) -> dict[str, float]:
        """Each stage's time per sample, when a single thread runs them one after another."""
        stats = self._run(setup.with_io(threads=1), seconds)
        return {stage: spent / stats.samples for stage, spent in stats.stages.items()}

    def _run(self, setup: Setup, seconds: float) -> LoaderStats:
        kind: Any = import_module("shardkit.torch").Loader if has_torch() else Loader
        dtype = None if setup.converts else "stored"
        loader = kind(setup.dataset, setup.batch_size, shuffle=setup.shuffle, dtype=dtype, world_size=1, io=setup.io)
        loader.delivery = self._deliveries.setdefault(setup.converts, loader.delivery)
        self._epoch += 1
        loader.set_epoch(self._epoch)
        deadline = perf_counter() + seconds
        with closing(iter(loader)) as batches:
            for _ in batches:
                if perf_counter() > deadline:
                    break
            return loader.stats


@dataclass(frozen=True)
class TriedSetting:
    """The Loader's rate with one setting changed."""

    setting: str
    is_cold: bool
    rate: Rate


@dataclass
class Measurements:
    """All that is measured of one dataset. `bench --json` prints it."""

    path: str
    samples: int
    sample_bytes: int
    batch_size: int
    cores: int
    is_remote: bool
    fits_in_memory: bool
    container: str
    encodings: list[str]
    sequential: Rate
    random: Rate
    cold: Rate
    cached: Rate
    stage_seconds: dict[str, float]
    """One core's time per sample, on cached data."""
    trials: list[TriedSetting] = field(default_factory=list)
    cold_doubt: str | None = None


def find_dataset(path: str) -> StoredDataset | None:
    """The dataset at a path, or its training split. None if there is something else."""
    store, *_ = datasets_in(open_store(path)).values()
    is_ours = store.size("") is None and (is_dataset(store) or WORK_FOLDER in store.entries())
    return StoredDataset(store) if is_ours else None


def measure_dataset(
    dataset: StoredDataset, batch_size: int | None, seconds: float, announce: Callable[[str], None]
) -> Measurements:
    """Measure the storage, the Loader cold and cached, and its stages. `announce` is told what comes next."""
    if not len(dataset):
        raise DataError(f"{dataset.path}: the dataset has no samples, so there is nothing to measure.")
    share, is_remote = seconds / _SLICES, not isinstance(dataset.shard_store, LocalStore)
    shards, cache = first_shards(dataset)
    announce("storage")
    sequential, random = (storage_rate(dataset, shards, cache, in_order, share) for in_order in (True, False))

    runner = Runner()
    direct = wants_direct_io(IOOptions(), dataset.manifest.size, reads_runs=False)
    spread = _first(dataset, sum(shard.samples for shard in dataset.manifest.shards[:shards]))
    batch_size = batch_size or default_batch_size(dataset, random.samples_per_second * share)
    cold = Setup(spread, batch_size, IOOptions(page_cache=not direct))
    # shuffle="blocks" first fetches a whole window, so it is given only as much data as can arrive in its time.
    arriving = min(sequential.bytes_per_second * share, _LARGEST_CACHED, available_memory() / 4)
    part = _first(dataset, max(batch_size, int(arriving) // dataset.locator.sample_bytes))
    blocks = Setup(part, batch_size, IOOptions(), "blocks")
    announce("the Loader, cold")
    runner.rate(cold, share / 4, cache)  # Not counted: the first batches allocate the buffers.
    cold_rate = runner.rate(cold, 2 * share, cache)
    settings = {'shuffle="blocks"': blocks, _threads(_MANY_THREADS): cold.with_io(threads=_MANY_THREADS)}
    if not is_remote:
        settings[f"io=IOOptions(page_cache={direct})"] = cold.with_io(page_cache=direct)
    trials = [TriedSetting(setting, True, runner.rate(setup, share, cache)) for setting, setup in settings.items()]

    announce("the Loader, cached")
    cores = usable_cores()
    with tempfile.TemporaryDirectory() as folder:
        cached = Setup(part, batch_size, IOOptions(page_cache=True, cache_dir=folder if is_remote else None))
        _warm(cached)
        cached_rate = runner.rate(cached, share)
        counts = sorted({1, cores} - {thread_count(cached.io)})
        settings = {_threads(count): cached.with_io(threads=count) for count in counts}
        settings['dtype="stored"'] = stored = replace(cached, converts=False)
        runner.rate(stored, share / 4)  # Not counted: it allocates buffers of its own.
        trials += [TriedSetting(setting, False, runner.rate(setup, share)) for setting, setup in settings.items()]
        announce("each stage by itself")
        stage_seconds = {**runner.stage_seconds(cached, share), "check": _check_seconds(dataset.locator.sample_bytes)}
    return Measurements(
        path=dataset.path,
        samples=len(dataset),
        sample_bytes=dataset.locator.sample_bytes,
        batch_size=batch_size,
        cores=cores,
        is_remote=is_remote,
        fits_in_memory=not (direct or is_remote),
        container=dataset.manifest.container,
        encodings=sorted({field.encoding for field in dataset.fields.values() if not codec_of(field).is_verbatim}),
        sequential=sequential,
        random=random,
        cold=cold_rate,
        cached=cached_rate,
        stage_seconds=stage_seconds,
        trials=trials,
        cold_doubt=cache.doubt,
    )


def _check_seconds(sample_bytes: int) -> float:
    """The time of one sample's checksum alone. The Loader checks as it copies, so its "read" stage includes this."""
    data = bytes(1 << 18)
    return min(timeit.repeat(lambda: crc32c(data), number=10)) / 10 * sample_bytes / len(data)


def first_shards(dataset: StoredDataset) -> tuple[int, PageCache]:
    """How many shards are measured, and their page cache. Emptying it for terabytes would take the whole time."""
    counts = np.cumsum([shard.samples for shard in dataset.manifest.shards])
    within = (np.cumsum(dataset.shard_sizes) <= _LARGEST_COLD) & (counts <= _MOST_SAMPLES)
    shards = max(int(within.sum()), int(np.argmax(counts > 0)) + 1)
    is_local = isinstance(dataset.shard_store, LocalStore)
    return shards, PageCache([dataset.shard_path(number) for number in range(shards) if is_local])


def default_batch_size(dataset: Dataset, affordable: float = math.inf) -> int:
    """A power of two, lower for large samples or if a run affords few. 1 if samples cannot be batched."""
    if not all(map(can_batch, dataset.fields.values())):
        return 1
    for_enough_batches = int(min(affordable, len(dataset))) // _FEWEST_BATCHES
    limit = max(1, min(_BATCH_SIZE, _LARGEST_BATCH // dataset.locator.sample_bytes, for_enough_batches))
    return 1 << (limit.bit_length() - 1)


def _first(dataset: StoredDataset, count: int) -> Dataset:
    """A view of the first records in storage order."""
    count = min(count, _MOST_SAMPLES)
    return dataset if count >= len(dataset) else dataset.select(dataset.locator.positions_of(np.arange(count)))


def _threads(count: int) -> str:
    return f"io=IOOptions(threads={count})"


def _warm(setup: Setup) -> None:
    """Bring all of the data into the cache, without the time that decoding it would take."""
    locator, fields = setup.dataset.locator, setup.dataset.fields
    with closing(ReadSettings(setup.dataset, fields, None, setup.io, True).fetcher()) as fetcher:
        for records in locator.runs(max(1, _LARGEST_BATCH // locator.sample_bytes)):
            for pieces in ReadPlan(locator.locate_records(records, Draw()), fields).pieces:
                lengths = pieces.ranges.lengths
                fetcher.fetch(pieces, np.empty(lengths.sum(), np.uint8), np.cumsum(lengths) - lengths)
