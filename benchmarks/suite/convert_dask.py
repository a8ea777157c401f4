"""The memory of a Dask worker that converts more than it may hold."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from benchmarks.contenders import ours
from benchmarks.harness.model import Benchmark, Contender, Figures, Setting, Target, Trial, require
from benchmarks.workloads.arrays import Arrays, images_150kb

_NAME = "shardkit on Dask"
_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}


def define(setting: Setting) -> Iterator[Benchmark]:
    arrays = images_150kb(setting)
    source = ours.array_shards(arrays, setting, "tar")
    yield Benchmark(
        "convert-dask",
        "Converting on Dask workers of 1 GB",
        f"{arrays.size / 1e9:.1f} GB of tar shards become two TFRecord shards, on two Dask workers of one thread with "
        "a memory limit of 1 GB each. The memory is the highest of any process, the caller's included.",
        [Contender(_NAME, partial(_trials, arrays, source.path, setting.scratch), source)],
        ["memory_mb", "mb_per_s"],
        [Target(_NAME, "memory_mb", at_most=1000)],
        rounds=3,
    )


def _trials(arrays: Arrays, source: Path, out: Path) -> Iterator[Trial]:
    from distributed import Client, LocalCluster

    def check(result: Any) -> Figures:
        require(client.run(os.getpid) == workers, "a worker was restarted")
        count, samples = ours.read_back(out)
        require(count == result.samples == arrays.count, f"{count} samples were written, not {arrays.count}")
        arrays.check_batch(next(iter(samples))[0][None])
        return {"bytes": arrays.size}

    cluster = LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="1GB", **_LOOPBACK)
    with cluster, Client(cluster) as client:
        workers = client.run(os.getpid)
        yield from repeat(Trial(partial(ours.convert, source, out, format="tfrecord", shards=2, backend="dask"), check))
