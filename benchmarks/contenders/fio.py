"""The disk's own rate on a dataset's shards."""

import json
from collections.abc import Iterator
from functools import cache, partial
from itertools import repeat
from pathlib import Path

from benchmarks.harness.model import COLD, Contender, Data, Figures, Trial
from benchmarks.workloads.commands import run

_CONFIGURATIONS = [
    ("--rw=read", "--bs=1M", "--iodepth=32"),
    ("--rw=read", "--bs=4M", "--iodepth=8"),
    ("--rw=randread", "--bs=1M", "--iodepth=16"),
    ("--rw=randread", "--bs=256k", "--iodepth=64"),
]


def fio(name: str, shards: Data, direct: bool = True) -> Contender:
    return Contender(name, partial(_trials, shards.path, direct), shards, conditions=[COLD])


def _trials(folder: Path, direct: bool) -> Iterator[Trial]:
    if not direct:  # One plain reader, as `cat` is.
        return repeat(Trial(lambda: _read(folder, "--rw=read", "--bs=1M", "--direct=0", "--invalidate=0"), dict))
    # The choice waits for the first trial, when nothing else runs. The times are fio's own, and leave it out.
    return repeat(Trial(lambda: _read(folder, *_fastest(folder)), dict))


@cache
def _fastest(folder: Path) -> tuple[str, ...]:
    def rate(configuration: tuple[str, ...]) -> float:
        figures = _read(folder, *configuration, "--runtime=1")
        return figures["bytes"] / figures["seconds"]

    return max(_CONFIGURATIONS, key=rate)


def _read(folder: Path, *options: str) -> Figures:
    names = (f"--filename={path.name}" for path in sorted(folder.glob("shard-*")))  # One option holds 4,096 characters.
    files = "--directory=" + str(folder).replace(":", r"\:"), *names
    fixed = "--readonly", "--output-format=json", "--name=shards", "--direct=1", "--ioengine=libaio"
    output = run("fio", *fixed, *files, *options)
    (job,) = json.loads(output[output.index("{") :])["jobs"]
    seconds = max(job["read"]["runtime"], 1) / 1000  # It reads nothing of files smaller than a block.
    return {
        "seconds": seconds,
        "cpu_seconds": (job["usr_cpu"] + job["sys_cpu"]) / 100 * seconds,
        "bytes": job["read"]["io_bytes"],
        "file_bytes": job["read"]["io_bytes"],
        "share": 1,
    }
