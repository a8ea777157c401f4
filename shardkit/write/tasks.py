"""What every task of a conversion does: load its samples, transform them, and skip or name those that fail."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator, Iterable, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from shardkit.errors import BadSampleError, DataError, ShardkitError, StorageError, UsageError, printable
from shardkit.formats.manifest import WORK_FOLDER
from shardkit.options import PixelOptions, SampleFunction
from shardkit.parallel.background import Background
from shardkit.parallel.dask import WorkerHooks
from shardkit.parallel.executor import Death, TaskState
from shardkit.parallel.threads import in_order
from shardkit.read.sample import Origin, Sample
from shardkit.sources import files
from shardkit.sources.archives import store as archives
from shardkit.sources.rasters import with_cut_images_completed, with_geotiffs_aligned
from shardkit.sources.samples import ImageFile, Samples, SourceSample, Volume
from shardkit.sources.shards.values import INFLATED
from shardkit.storage.ranges import Int64s
from shardkit.storage.store import LOCK, Store
from shardkit.text import Notices
from shardkit.transforms.base import Branching, BuiltIn, Compose
from shardkit.write.plan import codec_versions
from shardkit.write.recipe.assign import is_mask
from shardkit.write.recipe.kept import left_alone, snapshot
from shardkit.write.recipe.objects.for_transform import bring_to_pixels, mark_in_pixels
from shardkit.write.recipe.scans import on_one_grid
from shardkit.write.recipe.transform import decoded_for_transform, fields_by_role, with_pictures_marked
from shardkit.write.recipe.values import Pixels

T = TypeVar("T")
Work = Callable[[SourceSample, int, str, str], T]
"""What is done with a loaded sample, given its row, its name and its origin."""
_MOST_SAMPLES_AHEAD = 16
_MOST_BYTES_AHEAD = 64 << 20
_MOST_PATHS_CHECKED = 16
_CRASHED = "it crashes the process that decodes it"


class Skip(NamedTuple):
    """Stands for the result of a sample that is not stored."""

    reason: str

    @classmethod
    def of(cls, error: Exception, origin: str) -> "Skip":
        return cls(str(error).removeprefix(printable(f"{origin}: ")))


LEFT_OUT = Skip("transform= leaves it out")
"""The user's choice, and no fault of the sample. Such samples are only counted, since they may be most of a source."""


class LoadSettings(NamedTuple):
    """How the samples of a task are loaded."""

    pixels: PixelOptions
    transform: SampleFunction | None
    skip: bool
    """Whether a sample that cannot be decoded is left out, instead of failing the task."""
    is_remote: bool
    allow_truncated: bool = False
    seed: int = 0


@dataclass
class SampleTask(ABC, Generic[T]):
    """Work on some samples that is safe to repeat, in any process."""

    samples: Samples
    settings: LoadSettings
    crashers: set[int] = field(default_factory=set, kw_only=True)
    """Samples that have crashed a worker, to be skipped unopened."""
    has_died: bool = field(default=False, kw_only=True)
    """Whether a worker died at this task. Its samples then go one by one, so that the one at fault can be named."""
    cut_images: dict[int, int] = field(default_factory=dict, kw_only=True)
    """For each sample loaded so far that had cut images, how many were completed."""
    source_rows: Int64s | None = field(default=None, kw_only=True)
    """The rows that a transform sees, where `samples` has been given others."""

    @abstractmethod
    def __call__(self, state: TaskState) -> T: ...

    def entry(self, number: int) -> dict[str, Any]:
        """A sample as a manifest lists it."""
        return {"row": int(self.samples.rows[number]), "name": self.samples.name(number)}

    def truncated(self) -> list[dict[str, Any]]:
        """The entry of a sample for each of its cut images."""
        return [self.entry(number) for number, count in sorted(self.cut_images.items()) for _ in range(count)]


@dataclass
class MapTask(SampleTask[list[T | Skip]]):
    """Gives the result of `work` for each sample."""

    work: Work[T]

    def __call__(self, state: TaskState) -> list[T | Skip]:
        return list(load_samples(self, self.work, state))


def load_samples(
    task: SampleTask[Any],
    work: Work[T],
    state: TaskState,
    size_of: Callable[[T], int] = lambda _: 0,
    threaded: bool = True,
    first: int = 0,
) -> Generator[T | Skip]:
    """Yield `work(sample, row, name, origin)` for each sample from `first` on. It works ahead only if `threaded`."""
    samples, settings = task.samples, task.settings
    loader = _ReadAhead(samples, task.crashers) if settings.is_remote and threaded else samples

    def process(number: int) -> T | Skip:
        state.check()
        if number in task.crashers:
            return Skip(_CRASHED)
        origin = samples.origin(number)
        try:
            return _worked_on(loader.load(number), task, number, origin, work)
        except BadSampleError as error:
            if settings.skip:
                return Skip.of(error, origin)
            advice = "" if "--on-error" in str(error) else " To leave such samples out, add --on-error skip."
            raise BadSampleError(f"{error}{advice}") from error
        except MemoryError as error:
            raise DataError(
                f"{origin}: there is not enough memory for this sample. Use fewer --workers, or leave it out."
            ) from error
        except Exception as error:
            if not isinstance(error, ShardkitError):
                error.add_note(printable(f"The sample was {origin}."))
            raise

    def weigh(result: T | Skip) -> int:
        return 0 if isinstance(result, Skip) else size_of(result)

    with closing(loader), closing(in_order(process, len(samples), state, weigh, threaded, first)) as results:
        for done, result in enumerate(results, first + 1):
            yield result
            state.done = done
    state.current = -1


def _worked_on(sample: SourceSample, task: SampleTask[Any], number: int, origin: str, work: Work[T]) -> T | Skip:
    """Align, transform and work on a sample. Only one that fails is searched for cut images, and tried again."""
    samples, settings = task.samples, task.settings
    masks = partial(is_mask, options=settings.pixels)

    def attempt(sample: SourceSample) -> T | Skip:
        sample = on_one_grid(with_geotiffs_aligned(sample, masks), settings.pixels, origin)
        if settings.transform is not None:
            row = int((samples.rows if task.source_rows is None else task.source_rows)[number])
            if (changed := _transformed(sample, task, samples.name(number), row, origin)) is None:
                return LEFT_OUT
            sample = changed
        return work(sample, int(samples.rows[number]), samples.name(number), origin)

    try:
        return attempt(sample)
    except BadSampleError as error:
        if settings.skip and not settings.allow_truncated:
            raise
        whole, count = with_cut_images_completed(sample, masks, settings.pixels.max_pixels)
        if not count:
            raise
        if not settings.allow_truncated:
            raise BadSampleError(f"{error} To take what decodes of it, add --allow-truncated.") from error
    result = attempt(whole)
    if result is not LEFT_OUT:
        task.cut_images[number] = count
    return result


def judge_death(notices: Notices, task: SampleTask[Any], death: Death) -> None:
    """Return if a task whose worker died is to run again. After a second death, name or skip the sample at fault."""
    task.has_died = True
    origin = task.samples.origin(death.item) if death.item >= 0 else None
    if death.cause is None:  # Dask does not tell a crash from a lack of memory, so nothing is skipped.
        if death.times > 1:
            where, when = (f"{origin}: ", "at this sample") if origin else ("", "with no sample in hand")
            raise ShardkitError(
                f"{where}Dask workers keep dying {when}. If memory ran out, give them more, or fewer threads; "
                "otherwise replace the sample. Finished shards are kept."
            ) from None
        notices.add("Dask workers died at one task. Its samples are being tried again.")
    elif death.times == 1:
        notices.add(f"A worker process died ({death.cause}). Its samples are being tried again.")
    elif origin is None:
        raise ShardkitError(
            f"A worker process died twice ({death.cause}), with no sample in hand. If memory ran out, use fewer "
            "--workers. Finished shards are kept."
        ) from None
    elif not death.crashed:
        raise ShardkitError(
            f"{origin}: a worker process was killed a second time ({death.cause}), at this sample. "
            "If memory ran out, use fewer --workers or leave the sample out. Finished shards are kept."
        ) from None
    elif task.settings.skip and death.item not in task.crashers:
        task.crashers.add(death.item)
    else:
        raise BadSampleError(f"{origin}: {_CRASHED} ({death.cause}). Replace it, or add --on-error skip.") from None


def worker_hooks(sources: Iterable[str], out: Store) -> WorkerHooks:
    """Hooks that refuse a cluster's worker whose shards would go astray or differ, and free its cache at the end."""
    paths = list(dict.fromkeys(sources))
    spread = paths[:: len(paths) // _MOST_PATHS_CHECKED + 1]
    check = partial(_check_worker, spread, out if _shows_lock(out) else None, codec_versions())
    return WorkerHooks(check, _release_worker)


def _check_worker(sources: list[str], out: Store | None, codecs: dict[str, Any], worker: str) -> None:
    """Raise unless this worker sees the same source and OUT as the caller, and has the same image libraries."""
    try:
        unseen = [path for path in sources if not files.exists(path)]
        if out is not None and not _shows_lock(out):
            unseen.append(out.locate())
    except ShardkitError as error:
        raise StorageError(f"On {worker}: {error}") from None
    if unseen:
        raise StorageError(
            f"{unseen[0]}: {worker} cannot see it. Use a file system that every worker mounts at the same path, "
            "or an object store."
        )
    versions = codec_versions()
    for name, version in codecs.items():
        if versions.get(name) not in (None, version):
            raise ShardkitError(
                f"{name} is {version} here but {versions[name]} on {worker}, so the shards "
                "would depend on where they were written. Install the same versions everywhere."
            )


def _release_worker() -> None:
    INFLATED.close()
    archives.close()


def _shows_lock(out: Store) -> bool:
    """Whether OUT's lock is visible here. A run that holds none, such as a dry run, writes nothing."""
    return out.child(WORK_FOLDER).size(LOCK) is not None


class _ReadAhead:
    """Downloads samples before they are needed. Any thread may ask, once for each and in roughly increasing order."""

    def __init__(self, samples: Samples, unwanted: Container[int]) -> None:
        self._samples, self._unwanted = samples, unwanted
        self._threads = Background(_MOST_SAMPLES_AHEAD)
        self._lock = threading.Lock()
        self._started: dict[int, Future[SourceSample]] = {}
        self._next = self._largest = 0

    def load(self, number: int) -> SourceSample:
        with self._lock:
            ahead = min(_MOST_SAMPLES_AHEAD, _MOST_BYTES_AHEAD // self._largest) if self._largest else 0
            stop = max(self._next, min(number + 1 + ahead, len(self._samples)))
            for later in range(self._next, stop):
                if later not in self._unwanted:
                    self._started[later] = self._threads.submit(self._samples.load, later)
            self._next = stop
            started = self._started.pop(number)
        sample = started.result()
        self._largest = max(self._largest, 1, sum(map(memory_of, sample.values())))
        return sample

    def close(self) -> None:
        self._threads.shutdown()
        self._samples.close()


def memory_of(value: object) -> int:
    """Roughly how many bytes a loaded value holds."""
    match value:
        case ImageFile(data=held) | Volume(voxels=held) | Pixels(array=held):
            return memory_of(held)
        case np.ndarray():
            return value.nbytes
    return len(value) if isinstance(value, bytes | str) else 0


def _transformed(sample: SourceSample, task: SampleTask[Any], name: str, row: int, origin: str) -> SourceSample | None:
    settings, transform = task.settings, task.settings.transform
    assert transform is not None
    values = decoded_for_transform(sample, settings.pixels, origin)
    stated = {key: field for key, field in task.samples.declared.items() if field.role and key in values}
    decoded = Sample(values, fields_by_role(values, settings.pixels) | stated, Origin(name, row, is_converting=True))
    before = snapshot(sample, values, settings.pixels)
    checked_in = origin if isinstance(transform, Compose | BuiltIn | Branching) else None
    in_pixels = bring_to_pixels(decoded, sample, settings.pixels, task.samples.declared, checked_in)
    try:
        if isinstance(transform, Compose | BuiltIn | Branching):
            result = transform(decoded, np.random.default_rng([settings.seed, row]))
        else:
            result = transform(decoded)
    except (ShardkitError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"{origin}: transform= raised {type(error).__name__}: {error}") from error
    if result is None:
        return None
    if not isinstance(result, Mapping):
        raise UsageError(
            f"{origin}: transform= returned {type(result).__name__}. It must return a dict of fields, or None to "
            "leave the sample out."
        )
    stored = {key: sample[key] for key in left_alone(result, before)}
    return mark_in_pixels(with_pictures_marked(dict(result), sample, origin) | stored, in_pixels)
