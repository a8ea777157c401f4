"""Converting photographs to normalised 224 px float16."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contenders import ffcv, litdata, script
from benchmarks.contenders.converters import converter, few_photos, shardkit, usual_script
from benchmarks.harness.model import PEERS, PILLOW_SIMD, Benchmark, Contender, Setting, Target
from benchmarks.workloads.photos import large_photos, photos


def define(setting: Setting) -> Iterator[Benchmark]:
    yield _against_the_field(setting)
    yield _large_photos(setting)
    yield _two_workers(setting)


def _against_the_field(setting: Setting) -> Benchmark:
    count = setting.scaled(10_000, 200)
    whole, fifth, tenth = (photos(setting, count // divisor) for divisor in (1, 5, 10))
    few = few_photos(setting)
    return Benchmark(
        "convert-photos",
        "Converting photographs",
        "ImageNet-sized JPEGs with `--resize 256 --crop 224 --normalize imagenet`, on all cores. The usual script is "
        "joblib, Pillow, NumPy and WebDataset's TarWriter; LitData's and FFCV's writers call the same function for "
        "each picture. Some contenders get fewer photographs, to save time. The error is against that function. Memory "
        "counts as flat if ten times the samples take at most a tenth more.",
        [
            shardkit("shardkit", whole, setting),
            shardkit("shardkit, a tenth", tenth, setting),
            shardkit("shardkit on Pillow-SIMD", fifth, setting, PILLOW_SIMD),
            usual_script(whole, setting),
            usual_script(fifth, setting, PILLOW_SIMD),
            converter("LitData", litdata.convert, litdata.read_back, fifth, setting, PEERS),
            converter("FFCV", ffcv.convert, ffcv.read_back, fifth, setting, PEERS),
            Contender("Pillow, decoding alone", partial(script.decoding_trials, fifth.path, few.path), fifth, [few]),
        ],
        ["samples_per_s", "samples", "seconds", "cpu_per_gb", "memory_mb", "error"],
        [
            Target("shardkit", "samples_per_s", ["usual script"], at_least=2),
            Target("shardkit", "samples_per_s", ["usual script on Pillow-SIMD"], at_least=1.5),
            Target("shardkit", "samples_per_s", ["Pillow, decoding alone"], at_least=0.65),
            Target("shardkit", "samples_per_s", ["LitData", "FFCV"], at_least=1),
            Target("shardkit", "seconds", ["shardkit, a tenth"], at_most=11),
            Target("shardkit", "memory_mb", ["shardkit, a tenth"], at_most=1.1),
            Target("shardkit", "memory_mb", at_most=300),
            Target("shardkit, a tenth", "memory_mb", at_most=300),
        ],
    )


def _large_photos(setting: Setting) -> Benchmark:
    count = setting.scaled(96, 4)
    source = large_photos(setting, count)
    return Benchmark(
        "convert-12-megapixels",
        "Converting 12-megapixel photographs",
        f"{count} JPEGs of 4000x3000 to normalised 224 px. Each is a mosaic of ImageNet-sized photographs at their own "
        "size, so it has more fine detail than most cameras' pictures.",
        [
            shardkit("shardkit", source, setting),
            shardkit("shardkit --full-decode", source, setting, full_decode=True),
            usual_script(source, setting),
        ],
        ["samples_per_s", "memory_mb", "error"],
        [Target("shardkit", "samples_per_s", ["usual script"], at_least=2.5), Target("shardkit", "error", at_most=0.5)],
    )


def _two_workers(setting: Setting) -> Benchmark:
    count = setting.scaled(4_000, 40)
    source = photos(setting, count)
    two = [
        shardkit("2 workers", source, setting, workers=2),
        *(shardkit(f"2 workers, --shards {shards}", source, setting, workers=2, shards=shards) for shards in (1, 3)),
    ]
    return Benchmark(
        "convert-workers",
        "Two workers against one",
        f"{count:,} photographs to normalised 224 px. One worker writes the default number of shards.",
        [shardkit("1 worker", source, setting, workers=1), *two],
        ["samples_per_s", "cores"],
        [Target(contender.name, "samples_per_s", ["1 worker"], at_least=1.8) for contender in two],
    )
