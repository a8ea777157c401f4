"""The samples of one task: loaded, transformed, and skipped where that is allowed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from shardkit.errors import BadSampleError, DataError, ShardkitError, UsageError
from shardkit.sources.protocol import Sample, Source, Video
from shardkit.write.gauge import Gauge
from shardkit.write.pixel_options import PixelOptions
from shardkit.write.read_ahead import ReadAhead
from shardkit.write.threads import in_order, one_by_one
from shardkit.write.transform_io import decoded_for_transform, with_pictures_marked

T = TypeVar("T")
Transform = Callable[[Sample], Any]

CRASHED = "it crashes the process that decodes it"


class VideoMetError(Exception):
    """Tells the job to run this task again in a process of its own."""


class Skip(NamedTuple):
    reason: str


@dataclass
class Feed:
    source: Source
    options: PixelOptions
    transform: Transform | None
    skip: bool
    is_remote: bool = False
    crashers: set[int] = field(default_factory=set)
    """Samples that have crashed a worker, to be skipped unopened."""

    def map(
        self,
        work: Callable[[int, Sample], T],
        gauge: Gauge,
        size_of: Callable[[T], int] = lambda _: 0,
        threaded: bool = True,
    ) -> Generator[T | Skip]:
        """`work(number, sample)` for each sample, in order. Only a `threaded` map works ahead of its consumer."""
        stack, load = ExitStack(), self.source.load
        if self.is_remote and threaded:
            load = stack.enter_context(closing(ReadAhead(self.source, lambda number: number not in self.crashers))).load

        def attempt(number: int) -> T | Skip:
            return self._attempt(load, work, number, gauge)

        def weigh(result: T | Skip) -> int:
            return 0 if isinstance(result, Skip) else size_of(result)

        results = (
            in_order(attempt, len(self.source), gauge, weigh)
            if threaded
            else one_by_one(attempt, len(self.source), gauge)
        )
        with closing(self.source), stack, closing(results):
            for done, result in enumerate(results, 1):
                yield result
                gauge.done = done
        gauge.current = -1

    def _attempt(
        self, load: Callable[[int], Sample], work: Callable[[int, Sample], T], number: int, gauge: Gauge
    ) -> T | Skip:
        gauge.check()
        if number in self.crashers:
            return Skip(CRASHED)
        try:
            return work(number, self._transformed(load(number), number, gauge))
        except BadSampleError as error:
            if self.skip:
                return Skip(str(error).removeprefix(f"{self.source.origin(number)}: "))
            advice = "" if "--on-error" in str(error) else " To leave such samples out, add --on-error skip."
            raise BadSampleError(f"{error}{advice}") from error
        except MemoryError as error:
            raise DataError(
                f"{self.source.origin(number)}: there is not enough memory for this sample. "
                "Use fewer --workers, or leave it out."
            ) from error
        except Exception as error:
            if not isinstance(error, ShardkitError):
                error.add_note(f"The sample was {self.source.origin(number)}.")
            raise

    def _transformed(self, sample: Sample, number: int, gauge: Gauge) -> Sample:
        if gauge.shuns_video and any(isinstance(value, Video) for value in sample.values()):
            raise VideoMetError
        if self.transform is None:
            return sample
        origin = self.source.origin(number)
        decoded = decoded_for_transform(sample, self.options, origin)
        try:
            result = self.transform(decoded)
        except (ShardkitError, MemoryError):
            raise
        except Exception as error:
            raise DataError(f"{origin}: transform= raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Mapping):
            raise UsageError(f"{origin}: transform= returned {type(result).__name__}. It must return a dict of fields.")
        return with_pictures_marked(dict(result), sample, origin)


@dataclass
class Task(ABC, Generic[T]):
    """Work on some samples that is safe to repeat, in any process."""

    feed: Feed

    @abstractmethod
    def run(self, gauge: Gauge) -> T: ...


@dataclass
class Running:
    """A task, as the job that has handed it out sees it."""

    number: int
    task: Task[Any]
    gauge: Gauge = field(default_factory=Gauge)
    deaths: int = 0
