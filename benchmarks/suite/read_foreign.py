"""Other tools' shards, indexed in place."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import inf
from pathlib import Path

import numpy as np

from benchmarks.contenders import tfdata, webdataset
from benchmarks.harness.model import CACHED, COLD, Benchmark, Contender, Data, Setting, Target
from benchmarks.workloads.arrays import Arrays, images_150kb
from benchmarks.workloads.commands import SHARDKIT, run
from benchmarks.workloads.epochs import Batch, reading

_BATCH = 256


def define(setting: Setting) -> Iterator[Benchmark]:
    arrays = images_150kb(setting).part(4)
    tars = Data(arrays.folder(setting, "foreign-tar"), partial(_write, webdataset.write_shard, "tar", arrays))
    records = Data(arrays.folder(setting, "foreign-tfrecord"), partial(_write, tfdata.write_shard, "tfrecord", arrays))
    pairs = [
        (_indexed("shardkit tar", arrays, tars), webdataset.over_tar(arrays, tars, _BATCH, inf)),
        (_indexed("shardkit TFRecord", arrays, records), tfdata.over_tfrecord(arrays, records, _BATCH, inf)),
    ]
    yield Benchmark(
        "read-foreign",
        "Reading indexed foreign shards",
        f"{arrays.count:,} samples of 150 KB written by WebDataset's TarWriter (npy) and by TensorFlow's "
        f"TFRecordWriter (raw bytes), after `shardkit index`; batch {_BATCH}. The Loader gives a feature of raw bytes "
        "as a list, and joining that into one array is part of its time.",
        [contender for pair in pairs for contender in pair],
        ["mb_per_s", "cpu_per_gb"],
        [
            Target(indexed.name, "mb_per_s", [native.name], at_least=2, condition=condition)
            for condition in (COLD, CACHED)
            for indexed, native in pairs
        ],
        [COLD, CACHED],
    )


def _write(write_shard: Callable[..., None], suffix: str, arrays: Arrays, folder: Path) -> None:
    for shard in range(arrays.shards):
        write_shard(folder / f"{shard:05}.{suffix}", map(arrays.__getitem__, range(shard, arrays.count, arrays.shards)))


def _indexed(name: str, arrays: Arrays, shards: Data) -> Contender:
    folder = shards.path.with_name(f"shardkit-index-{shards.path.name}")
    index = Data(folder, partial(run, SHARDKIT, "index", shards.path, "-o"), [shards])
    return reading(name, partial(_read, arrays, folder), arrays, shards, needs=[index], shuffle="full", checks="CRC32C")


def _read(arrays: Arrays, folder: Path) -> Iterator[Iterable[Batch]]:
    from shardkit.torch import Loader

    def as_pair(batch: dict) -> Batch:
        if "npy" in batch:
            return batch["npy"], batch["cls"]
        return np.frombuffer(b"".join(batch["image"]), arrays.dtype).reshape(-1, *arrays.shape), batch["label"]

    loader = Loader(folder, _BATCH, shuffle=True)
    while True:
        yield map(as_pair, loader)
