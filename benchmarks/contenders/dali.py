"""NVIDIA DALI, on the CPU."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders.dataloader import npy_files
from benchmarks.harness.model import COLD, CORES, PEERS, Contender, Data, Setting
from benchmarks.workloads.arrays import Arrays
from benchmarks.workloads.epochs import Batch, Expected, reading
from benchmarks.workloads.photos import SIDE, labelled, resized


def over_npy(arrays: Arrays, setting: Setting, batch_size: int) -> list[Contender]:
    data = npy_files(arrays, setting)

    def variant(name: str, direct: bool, **traits: Any) -> Contender:
        threads = 4 * CORES if direct else CORES  # Direct reads are made by the pool's threads, which then wait.
        reader = partial(_read, partial(_arrays, data.path, direct), arrays.count, batch_size, threads)
        return reading(name, reader, arrays, data, environment=PEERS, shuffle="full", **traits)

    return [variant("DALI", False), variant("DALI, O_DIRECT", True, conditions=[COLD])]


def imagenet_recipe(expected: Expected, photos: Data, short_side: int, batch_size: int) -> Contender:
    folder = photos.path.with_name(f"jpeg-{short_side}px-{photos.path.name}")
    data = Data(folder, partial(_write_jpegs, photos.path, short_side), [photos])
    reader = partial(_read, partial(_augmented, folder), expected.count, batch_size, CORES)
    return reading("DALI", reader, expected, data, environment=PEERS, shuffle="full")


def _arrays(folder: Path, direct: bool) -> Any:
    from nvidia.dali import fn

    io = {"use_o_direct": direct, "dont_use_mmap": direct, "prefetch_queue_depth": 2}
    return fn.readers.numpy(file_root=str(folder), shuffle_after_epoch=True, **io)


def _augmented(folder: Path) -> Any:
    from nvidia.dali import fn

    jpegs, labels = fn.readers.file(file_root=str(folder), shuffle_after_epoch=True)
    crops = fn.decoders.image_random_crop(jpegs, device="cpu", random_area=[0.08, 1.0])
    return fn.flip(fn.resize(crops, size=[SIDE, SIDE]), horizontal=fn.random.coin_flip()), labels


def _read(graph: Callable[[], Any], samples: int, batch_size: int, threads: int) -> Iterator[Iterable[Batch]]:
    from nvidia.dali import pipeline_def

    def epoch(pipeline: Any) -> Iterator[Batch]:
        for left in range(samples, 0, -batch_size):
            first, *labels = (np.asarray(output.as_tensor())[:left] for output in pipeline.run())
            yield first, labels[0] if labels else None

    # A pipeline runs ahead into the next epoch, so each epoch has a new one.
    for seed in count():
        pipeline = pipeline_def(lambda: graph())(batch_size=batch_size, num_threads=threads, device_id=None, seed=seed)
        pipeline.build()
        yield epoch(pipeline)


def _write_jpegs(source: Path, short_side: int, folder: Path) -> None:
    for path, _ in labelled(source):
        target = folder / Path(path).relative_to(source)
        target.parent.mkdir(exist_ok=True)
        resized(path, short_side).save(target, quality=90)
