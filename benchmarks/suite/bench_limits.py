"""Whether `shardkit bench` names the right limit where one has been staged."""

import json
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import repeat
from pathlib import Path

from benchmarks.contenders import ours
from benchmarks.harness.model import Benchmark, Contender, Figures, Setting, Target, Trial, require
from benchmarks.workloads.arrays import images_3kb, images_150kb
from benchmarks.workloads.commands import SHARDKIT, run
from benchmarks.workloads.server import serving

_DELAY = 0.2


def define(setting: Setting) -> Iterator[Benchmark]:
    pngs = ours.photo_shards(setting, "png", setting.scaled(1_000, 40), resize=256, crop=224, encode="png")
    cases = [
        (f"150 KB samples, {_DELAY} s a request", ours.array_shards(images_150kb(setting), setting, "tar"), "storage"),
        ("PNG images", pngs, "decoding"),
        ("3 KB samples", ours.array_shards(images_3kb(setting), setting, "tar"), "small samples"),
    ]
    options = ["--seconds", "2"] * setting.smoke
    contenders = [
        Contender(f'{case}: "{limit}"', partial(_trials, data.path, limit, options), needs=[data])
        for case, data, limit in cases
    ]
    yield Benchmark(
        "bench-limits",
        "What `shardkit bench` names as the limit",
        "The command with its defaults on three staged cases. A run that names another limit than the one in quotes "
        "fails, and is not recorded.",
        contenders,
        ["seconds"],
        [Target(contender.name, "seconds", at_most=30) for contender in contenders],
        rounds=1,
    )


def _trials(folder: Path, limit: str, options: list[str]) -> Iterator[Trial]:
    def check(output: str) -> Figures:
        named = json.loads(output)["limit"]
        require(named == limit, f"it named {named!r}")
        return {}

    with serving(folder, _DELAY) if limit == "storage" else nullcontext(folder) as place:
        yield from repeat(Trial(partial(run, SHARDKIT, "bench", place, "--json", *options), check))
