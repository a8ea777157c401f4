"""Reading over a network's latency, and then from the local cache."""

import shutil
import urllib.request
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import repeat
from pathlib import Path

from benchmarks.contenders import ours, webdataset
from benchmarks.harness.model import CORES, PEERS, Benchmark, Contender, Figures, Setting, Target, Trial, require
from benchmarks.workloads.arrays import images_150kb
from benchmarks.workloads.epochs import Batch, reading
from benchmarks.workloads.server import serving

_DELAY = 0.03
_BATCH = 64
_DOWNLOADS, _RANGE = 32, 8 << 20
_BLOCKS, _PLAIN, _CACHED, _LOCAL = 'shardkit, "blocks"', "Plain parallel downloads", "From the cache", "Local files"


def define(setting: Setting) -> Iterator[Benchmark]:
    arrays = images_150kb(setting)
    shards = ours.array_shards(arrays, setting, "tar")
    served = f"{arrays.count:,} samples of 150 KB in tar shards, from a web server on the same machine"
    for name, title, delay in (
        ("read-remote", "Reading with 30 ms a request", _DELAY),
        ("read-remote-near", "Reading from a server that answers at once", 0),
    ):
        streamed = partial(_webdataset, shards.path, delay, webdataset.shuffle_buffer(arrays))
        loader = partial(_loader, shards.path, delay, None)
        yield Benchmark(
            name,
            title,
            f"{served} that waits {delay * 1000:.0f} ms before each reply. The downloads are {_DOWNLOADS} threads that "
            f"fetch ranges of {_RANGE >> 20} MiB and drop them. WebDataset has {CORES} workers.",
            [
                reading(_BLOCKS, partial(loader, "blocks"), arrays, shards),
                reading("shardkit, full shuffle", partial(loader, True), arrays, shards, limit=2),
                Contender(_PLAIN, partial(_download_trials, shards.path, delay), shards),
                reading("WebDataset", streamed, arrays, shards, limit=4, environment=PEERS),
            ],
            ["file_mb_per_s", "samples_per_s"],
            [
                Target(_BLOCKS, "file_mb_per_s", [_PLAIN], at_least=0.7),
                Target(_BLOCKS, "file_mb_per_s", ["WebDataset"], at_least=4),
            ],
            rounds=3,
        )
    served += f" that waits {_DELAY * 1000:.0f} ms before each reply."
    cached = partial(_loader, shards.path, _DELAY, setting.data / "remote-cache", True)
    yield Benchmark(
        "read-remote-cache",
        "Later epochs from the local cache",
        f"{served} An epoch that is not timed fills the cache. Both readers shuffle fully, from the page cache.",
        [
            reading(_CACHED, cached, arrays, shards),
            ours.loader(_LOCAL, arrays, shards, _BATCH),
        ],
        ["samples_per_s", "mb_per_s"],
        [Target(_CACHED, "samples_per_s", [_LOCAL], at_least=0.9)],
    )


def _loader(folder: Path, delay: float, cache: Path | None, shuffle: bool | str) -> Iterator[Iterable[Batch]]:
    from shardkit.torch import IOOptions, Loader

    with serving(folder, delay) as url:
        batches = Loader(url, _BATCH, shuffle=shuffle, io=IOOptions(cache_dir=cache))
        if cache:
            shutil.rmtree(cache, ignore_errors=True)
            require(sum(len(batch["label"]) for batch in batches), "the first epoch is empty")
        while True:
            yield map(ours.as_pair, batches)


def _webdataset(folder: Path, delay: float, buffer: int) -> Iterator[Iterable[Batch]]:
    with serving(folder, delay) as url:
        yield from webdataset.read([f"{url}/{path.name}" for path in sorted(folder.glob("*.tar"))], _BATCH, buffer)


def _download_trials(folder: Path, delay: float) -> Iterator[Trial]:
    sizes = {path.name: path.stat().st_size for path in folder.glob("*.tar")}
    ranges = [(name, start) for name, size in sizes.items() for start in range(0, size, _RANGE)]

    def download(name: str, start: int) -> int:
        request = urllib.request.Request(f"{url}/{name}", headers={"Range": f"bytes={start}-{start + _RANGE - 1}"})
        with urllib.request.urlopen(request) as reply:
            return len(reply.read())

    def check(received: int) -> Figures:
        require(received == sum(sizes.values()), f"{received:,} bytes came")
        return {"share": 1}

    with serving(folder, delay) as url, ThreadPoolExecutor(_DOWNLOADS) as threads:
        yield from repeat(Trial(lambda: sum(threads.map(download, *zip(*ranges, strict=True))), check))
