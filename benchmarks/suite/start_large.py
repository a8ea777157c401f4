"""From the path of a very large dataset to its first shuffled batch."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.harness.model import CACHED, COLD, Benchmark, Contender, Data, Figures, Setting, Target, Trial
from benchmarks.workloads import numbers

_BATCH = 256
_METHOD = (
    f"The time from `Loader(path, {_BATCH}, shuffle=True)` to its first batch, with torch already imported. Private "
    "memory is what the process then holds beyond what it held after its imports, apart from mapped files."
)


def define(setting: Setting) -> Iterator[Benchmark]:
    real, synthetic = setting.scaled(10_000_000, 20_000), setting.scaled(100_000_000, 40_000)
    yield _benchmark(
        "start-10-million",
        "Opening 10 million samples",
        f"{real:,} samples of 16 bytes and a label, in TFRecord shards.",
        Data(setting.data / f"numbers-{real}", partial(numbers.write_real, real)),
        copies=1,
        limits={"seconds": 1, "private_mb": 200},
    )
    copies = synthetic // numbers.repeated_samples(synthetic)
    yield _benchmark(
        "start-100-million",
        "Opening an index of 100 million",
        f"A whole index of {synthetic:,} such samples, whose {copies:,} shards are hard links to one.",
        Data(setting.data / f"numbers-synthetic-{synthetic}", partial(numbers.write_synthetic, synthetic)),
        copies=copies,
        limits={"seconds": 3, "private_mb": 500},
    )


def _benchmark(name: str, title: str, what: str, data: Data, copies: int, limits: dict[str, float]) -> Benchmark:
    targets = [Target("shardkit", metric, at_most=most, condition=COLD) for metric, most in limits.items()]
    contender = Contender("shardkit", partial(_trials, data.path, copies), data)
    return Benchmark(name, title, f"{what} {_METHOD}", [contender], list(limits), targets, (COLD, CACHED), rounds=3)


def _trials(folder: Path, copies: int) -> Iterator[Trial]:
    from shardkit.torch import Loader

    before = _private_bytes()

    def first_batch(seed: int) -> tuple[Any, Any]:
        batches = iter(Loader(folder, _BATCH, shuffle=True, seed=seed))
        return next(batches), batches

    def check(outcome: tuple[Any, Any]) -> Figures:
        held = _private_bytes() - before
        numbers.check_batch(outcome[0], copies)
        return {"private_bytes": held}

    return (Trial(partial(first_batch, seed), check) for seed in count())


def _private_bytes() -> int:
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_text())))
