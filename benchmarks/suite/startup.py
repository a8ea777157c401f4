"""The time before any work: the help text, and planning a very large folder."""

from collections.abc import Iterator
from functools import partial
from itertools import repeat
from pathlib import Path

from PIL import Image

from benchmarks.contenders import ours
from benchmarks.harness.model import Benchmark, Contender, Data, Figures, Setting, Target, Trial, require
from benchmarks.workloads.commands import SHARDKIT, run

_FILES_A_CLASS = 1000


def define(setting: Setting) -> Iterator[Benchmark]:
    yield Benchmark(
        "start-help",
        "Starting the command",
        "The whole run of `shardkit --help`, with Python's own start.",
        [Contender("shardkit --help", _help_trials)],
        ["seconds"],
        [Target("shardkit --help", "seconds", at_most=0.3)],
    )

    count = setting.scaled(1_000_000, 3_000)
    files = Data(setting.data / f"files-{count}", partial(_write_files, count))
    yield Benchmark(
        "start-million-files",
        "Planning a million files",
        f"A dry run of converting {count:,} small JPEGs in class folders of {_FILES_A_CLASS:,}. The files of a class "
        "are hard links to one.",
        [Contender("shardkit", partial(_planning_trials, files.path, count, setting.scratch), needs=[files])],
        ["seconds", "memory_mb"],
        [Target("shardkit", "seconds", at_most=30), Target("shardkit", "memory_mb", at_most=500)],
    )


def _help_trials() -> Iterator[Trial]:
    def check(output: str) -> Figures:
        require("convert" in output, "the help names no command")
        return {}

    run(SHARDKIT, "--help")
    return repeat(Trial(partial(run, SHARDKIT, "--help"), check))


def _write_files(count: int, folder: Path) -> None:
    for label in range(count // _FILES_A_CLASS):
        name = f"n{label:08}"
        first, *others = (folder / name / f"{name}_{number}.jpg" for number in range(_FILES_A_CLASS))
        first.parent.mkdir()
        Image.new("RGB", (32, 32), (label % 256, 0, 0)).save(first)
        for path in others:
            path.hardlink_to(first)


def _planning_trials(folder: Path, count: int, out: Path) -> Iterator[Trial]:
    def check(samples: int) -> Figures:
        require(samples == count, f"{samples} samples were planned, not {count}")
        return {}

    return repeat(Trial(lambda: ours.convert(folder, out, dry_run=True).samples, check))
