"""The Loader in a training loop: its cores, resuming, and waiting."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import ours
from benchmarks.harness.model import Benchmark, Contender, Data, Figures, Setting, Target, Trial, require
from benchmarks.workloads.arrays import images_150kb

_BATCH = 256


def define(setting: Setting) -> Iterator[Benchmark]:
    normalized = ours.photo_shards(setting, "normalized", setting.scaled(10_000, 300), **ours.TO_NORMALIZED)
    yield Benchmark(
        "loader-threads",
        "One thread, one core",
        "An epoch of normalised images as float32, which torch would convert on all cores if it were left to. The "
        "bound leaves room for the consumer's own thread.",
        [
            Contender("threads=1", partial(_thread_trials, normalized.path, 1), normalized),
            Contender("default threads", partial(_thread_trials, normalized.path, None), normalized),
        ],
        ["cores", "samples_per_s"],
        [Target("threads=1", "cores", at_most=1.1)],
    )

    count = setting.scaled(1_000_000, 3_000)
    rows = Data(setting.data / f"rows-{count}", partial(_write_rows, count))
    convert = partial(ours.convert, rows.path / "rows.npy", format="tfrecord")
    shards = Data(setting.data / f"shardkit-rows-{count}", convert, [rows])
    yield Benchmark(
        "loader-resume",
        "Resuming at the last step",
        f"From making the Loader and loading a state to the last batch of a shuffled epoch of {count:,} samples.",
        [Contender("shardkit", partial(_resume_trials, shards.path), shards)],
        ["seconds"],
        [Target("shardkit", "seconds", at_most=1)],
    )

    jpegs = ours.jpeg_shards(setting, setting.scaled(10_000, 300))
    cases = {"150 KB samples": ours.array_shards(images_150kb(setting), setting, "tar"), "stored JPEGs": jpegs}
    yield Benchmark(
        "loader-waiting",
        "Waiting for data",
        "An epoch whose consumer sleeps for twice the time that a batch takes to read, as it would for a GPU. The "
        "wait for the first batch counts.",
        [Contender(name, partial(_waiting_trials, data.path), data) for name, data in cases.items()],
        ["waited", "seconds"],
        [Target(name, "waited", at_most=2) for name in cases],
    )


def _loader(folder: Path, **io: Any) -> Any:
    from shardkit.torch import IOOptions, Loader

    return Loader(folder, _BATCH, shuffle=True, io=IOOptions(**io))


def _count(loader: Any) -> int:
    return sum(len(batch["__index__"]) for batch in loader)


def _thread_trials(folder: Path, threads: int | None) -> Iterator[Trial]:
    def check(samples: int) -> Figures:
        require(samples == len(loader.dataset), f"{samples} samples came")
        return {"samples": samples}

    loader = _loader(folder, threads=threads)
    return repeat(Trial(partial(_count, loader), check))


def _write_rows(count: int, folder: Path) -> None:
    np.save(folder / "rows.npy", np.arange(count * 16, dtype=np.int32).reshape(count, 16))


def _resume_trials(folder: Path) -> Iterator[Trial]:
    unbroken = _loader(folder)
    batches = iter(unbroken)
    for _ in range(len(unbroken) - 1):
        next(batches)
    state, last = unbroken.state_dict(), next(batches)

    def resume() -> list[dict[str, Any]]:
        loader = _loader(folder)
        loader.load_state_dict(state)
        return list(loader)

    def check(rest: list[dict[str, Any]]) -> Figures:
        require(len(rest) == 1 and rest[0]["array"].equal(last["array"]), "it is not the unbroken epoch's last batch")
        return {}

    return repeat(Trial(resume, check))


def _waiting_trials(folder: Path) -> Iterator[Trial]:
    def train(step_seconds: float) -> Figures:
        waited, asked = 0.0, time.perf_counter()
        for _ in loader:
            waited += time.perf_counter() - asked
            time.sleep(step_seconds)
            asked = time.perf_counter()
        return {"waited": waited}

    loader = _loader(folder)
    _count(loader)
    while True:
        yield Trial(partial(train, 2 * train(0)["waited"] / len(loader)), dict)
