"""What a benchmark is made of."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
CORES = len(os.sched_getaffinity(0))
PROJECT, PEERS, PILLOW_SIMD = ".venv", ".venv-peers", ".venv-pillow-simd"
COLD, CACHED = "cold", "cached"

Figures = dict[str, float]


class BenchmarkError(Exception):
    """A contender did not run, or delivered something else than it should."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise BenchmarkError(fault)


@dataclass(frozen=True)
class Data:
    """A folder that `make(folder)` fills once, in a process of `environment`."""

    path: Path
    make: Callable[[Path], None]
    needs: Sequence["Data"] = ()
    environment: str = PROJECT


@dataclass(frozen=True)
class Setting:
    data: Path
    photos: Path | None
    smoke: bool
    scans: Path | None = None

    def scaled(self, full: int, smoke: int) -> int:
        return smoke if self.smoke else full

    @property
    def scratch(self) -> Path:
        """Where a trial may write. It does not exist when the trial starts."""
        return self.data / "scratch"

    @property
    def tmpfs(self) -> Path:
        """Where data in memory goes. It is deleted when its benchmark ends."""
        return Path(f"/dev/shm/shardkit-bench-{os.getpid()}")


class Trial(NamedTuple):
    """`run` is timed. `check` is not: it refuses a wrong outcome, and returns `samples`, `bytes` and other figures.

    A `seconds` or `cpu_seconds` among them replaces the harness's own. A `checksum` must be that of all other trials.
    """

    run: Callable[[], Any]
    check: Callable[[Any], Figures]


@dataclass(frozen=True)
class Contender:
    name: str
    trials: Callable[[], Iterator[Trial]]
    """Picklable, and called once, in a process of its own. What it does between trials is not timed."""
    reads: Data | None = None
    """The files that are made cold or cached before each trial."""
    needs: Sequence[Data] = ()
    environment: str = PROJECT
    conditions: Sequence[str] = (COLD, CACHED)
    shuffle: str = ""
    checks: str = ""
    """How it checks the bytes that it reads. Empty if it does not."""

    @property
    def data(self) -> list[Data]:
        return [data for data in (self.reads, *self.needs) if data]


@dataclass(frozen=True)
class Target:
    """A bound on a contender's median or, with `against`, on its ratio to the best of those others."""

    subject: str
    metric: str
    against: Sequence[str] = ()
    at_least: float | None = None
    at_most: float | None = None
    condition: str = CACHED


@dataclass(frozen=True)
class Benchmark:
    name: str
    title: str
    method: str
    contenders: Sequence[Contender]
    metrics: Sequence[str]
    """The table's columns, from `metrics.METRICS`. The first is shown with its spread."""
    targets: Sequence[Target] = ()
    conditions: Sequence[str] = (CACHED,)
    rounds: int = 5
    transient_bytes: int = 0
    """For data too large to keep, the size of one copy: contenders then go one by one, and each copy is deleted."""
    needs_gpu: bool = False

    def narrowed(self, parts: Sequence[str], conditions: Sequence[str], for_targets: bool) -> "Benchmark":
        """With only these conditions, and the contenders whose names contain one of `parts`, in any case.

        `for_targets` also drops each turn that no target is judged by, if there are targets.
        """
        judged = {(name, target.condition) for target in self.targets for name in (target.subject, *target.against)}

        def turns(contender: Contender) -> list[str]:
            asked = [each for each in self.conditions if each in conditions and each in contender.conditions]
            return [each for each in asked if (contender.name, each) in judged] if for_targets and judged else asked

        named = [each for each in self.contenders if any(part.lower() in each.name.lower() for part in parts)]
        contenders = [replace(each, conditions=turns(each)) for each in named if turns(each)]
        kept = [each for each in self.conditions if any(each in contender.conditions for contender in contenders)]
        return replace(self, contenders=contenders, conditions=kept)
