"""Resharding a dataset and attaching fields to it, which copy its samples as they are stored."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import ours
from benchmarks.harness.model import Benchmark, Contender, Data, Figures, Setting, Target, Trial, require
from benchmarks.workloads.arrays import images_150kb
from benchmarks.workloads.conversions import copies
from benchmarks.workloads.photos import photos

_COMPARED = 16
_FIXES = 100
_EMBEDDING = 512
_SHARDS = 12


def define(setting: Setting) -> Iterator[Benchmark]:
    count, few = setting.scaled(60_000, 300), photos(setting, setting.scaled(1_000, 20))
    jpegs = Data(setting.data / f"shardkit-repeated-jpeg-{count}", partial(_write_jpegs, few.path, count), [few])
    yield _benchmark("amend-jpeg", f"{count:,} JPEGs of 256 px", jpegs, setting)
    arrays = images_150kb(setting)
    yield _benchmark(
        "amend-150kb", f"{arrays.count:,} images of 150 KB", ours.array_shards(arrays, setting, "tar"), setting
    )


def _benchmark(name: str, what: str, source: Data, setting: Setting) -> Benchmark:
    extras = Data(source.path.with_name(f"{source.path.name}-extras"), partial(_write_extras, source.path), [source])
    ways = {
        "reshard": {},
        "reshard to TFRecord": {"format": "tfrecord"},
        "attach": {"attach": [f"embedding={extras.path / 'embedding.npy'}", extras.path / "fixes.csv"]},
    }
    contenders = [
        Contender(way, partial(_conversions, source.path, setting.scratch, **options), source, [extras])
        for way, options in ways.items()
    ]
    return Benchmark(
        name,
        f"Amending {what}",
        f"A tar dataset to {_SHARDS} shuffled shards, against a copy of its shards that is synced to disk. `attach` "
        f"adds {_EMBEDDING} floats to each sample and replaces {_FIXES} labels. Rates count the shards written.",
        [*contenders, Contender("cp and sync", partial(copies, source.path, setting.scratch), source)],
        ["mb_per_s", "cpu_per_gb", "memory_mb"],
        [Target(way, "mb_per_s", ["cp and sync"], at_least=0.7) for way in ways],
    )


def _write_jpegs(source: Path, count: int, folder: Path) -> None:
    """Each photograph is encoded once, and stored many times, under names that differ."""
    import shardkit

    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        ours.convert(source, once := Path(scratch) / "once", resize=256, encode="jpeg")
        dataset = shardkit.open(once)
        repeated = dataset.select(np.arange(count) % len(dataset))
        repeated.names = [f"{number}/{name}" for number, name in enumerate(repeated.names)]
        ours.convert(repeated, folder, shards=8)


def _write_extras(source: Path, folder: Path) -> None:
    import shardkit

    names = shardkit.open(source).names
    np.save(folder / "embedding.npy", np.random.default_rng(0).random((len(names), _EMBEDDING), np.float32))
    (folder / "fixes.csv").write_text("name,label\n" + "".join(f"{name},0\n" for name in names[:_FIXES]))


def _conversions(source: Path, out: Path, **options: Any) -> Iterator[Trial]:
    import shardkit

    def check(result: Any) -> Figures:
        before, after = shardkit.open(source), shardkit.open(out)
        require(before.names == after.names, "the names differ")
        for position in np.linspace(0, len(before) - 1, _COMPARED, dtype=int):
            require(np.array_equal(before[position]["image"], after[position]["image"]), f"sample {position} is wrong")
        if "attach" in options:
            embedding = np.load(options["attach"][0].partition("=")[2], mmap_mode="r")
            require(np.array_equal(after[-1]["embedding"], embedding[-1]), "the last embedding is wrong")
            require(not after.column("label")[:_FIXES].any(), "the labels were not replaced")
        return {"samples": len(after), "bytes": result.datasets[0].size}

    ours.convert(source, out, dry_run=True, shards=_SHARDS, **options)
    return repeat(Trial(partial(ours.convert, source, out, shards=_SHARDS, **options), check))
