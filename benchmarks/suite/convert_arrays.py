"""Converting npy and compressed HDF5 with no image option."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice, repeat
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.contenders import ours
from benchmarks.harness.model import CORES, Benchmark, Contender, Data, Figures, Setting, Target, Trial, require
from benchmarks.workloads.arrays import Arrays, images_3kb, images_150kb
from benchmarks.workloads.conversions import copies
from benchmarks.workloads.photos import cropped, labelled, photos

_CHUNK_ROWS = 32
_COMPARED = 16
_RELEASE_ROWS_A_SECOND = 20_300
"""What shardkit 0.1.0 reaches in `convert-npy-3kb` on two cores of an AMD EPYC."""


def define(setting: Setting) -> Iterator[Benchmark]:
    arrays = images_150kb(setting)
    yield Benchmark(
        "convert-npy",
        "Converting npy",
        f"One file of {arrays.count:,} rows of 150 KB to tar, against a copy that is synced to disk.",
        _npy_contenders(arrays, setting),
        ["mb_per_s", "cpu_per_gb", "memory_mb"],
        [Target("shardkit", "mb_per_s", ["cp and sync"], at_least=0.8)],
    )

    arrays = images_3kb(setting)
    yield Benchmark(
        "convert-npy-3kb",
        "Converting small npy rows",
        f"One file of {arrays.count:,} rows of 3 KB to tar, beside a copy that is synced to disk. The goal is 15 times "
        f"the {_RELEASE_ROWS_A_SECOND:,} rows a second of shardkit 0.1.0 on two EPYC cores.",
        _npy_contenders(arrays, setting),
        ["mb_per_s", "samples_per_s", "cpu_per_gb"],
        [Target("shardkit", "samples_per_s", at_least=15 * _RELEASE_ROWS_A_SECOND)],
    )

    count, source = setting.scaled(8_192, 256), photos(setting, setting.scaled(1_000, 20))
    hdf5 = Data(setting.data / f"gzip-hdf5-{count}", partial(_write_hdf5, source.path, count), [source])
    path, once = hdf5.path / "data.h5", "one read by h5py, per worker"
    yield Benchmark(
        "convert-hdf5",
        "Converting compressed HDF5",
        f"{count:,} photographs of 224 px in gzip chunks of {_CHUNK_ROWS} rows, to 8 shards with {CORES} workers. "
        "The other row is the time that h5py takes to read the file on one core, divided by the workers.",
        [
            Contender("shardkit", partial(_conversions, path, _open_hdf5, setting.scratch, shards=8), hdf5),
            Contender(once, partial(_readings, path), hdf5),
        ],
        ["seconds", "cpu_per_gb"],
        [Target("shardkit", "seconds", [once], at_most=1.3)],
    )


def _npy_contenders(arrays: Arrays, setting: Setting) -> list[Contender]:
    npy = Data(arrays.folder(setting, "one-npy"), partial(_write_npy, arrays))
    path = npy.path / "data.npy"
    return [
        Contender("shardkit", partial(_conversions, path, partial(np.load, mmap_mode="r"), setting.scratch), npy),
        Contender("cp and sync", partial(copies, path.parent, setting.scratch), npy),
    ]


def _write_npy(arrays: Arrays, folder: Path) -> None:
    rows = np.lib.format.open_memmap(folder / "data.npy", "w+", arrays.dtype, (arrays.count, *arrays.shape))
    for sample, number in arrays:
        rows[number] = sample
    rows.flush()


def _write_hdf5(source: Path, count: int, folder: Path) -> None:
    import h5py

    rows = np.stack(list(islice(cycle(cropped(path) for path, _ in labelled(source)), count)))
    with h5py.File(folder / "data.h5", "w") as file:
        file.create_dataset("array", data=rows, chunks=(_CHUNK_ROWS, *rows.shape[1:]), compression="gzip")


def _open_hdf5(path: Path) -> Any:
    import h5py

    return h5py.File(path)["array"]


def _conversions(path: Path, open_rows: Callable[[Path], Any], out: Path, **options: Any) -> Iterator[Trial]:
    import shardkit

    def check(_: object) -> Figures:
        rows, dataset = open_rows(path), shardkit.open(out)
        require(len(dataset) == len(rows), f"{len(dataset)} samples were written, not {len(rows)}")
        for row in np.linspace(0, len(rows) - 1, _COMPARED, dtype=int):
            require(np.array_equal(dataset[row]["array"], rows[row]), f"row {row} is wrong")
        return {"samples": len(rows), "bytes": rows.nbytes}

    ours.convert(path, out, dry_run=True, **options)
    return repeat(Trial(partial(ours.convert, path, out, **options), check))


def _readings(path: Path) -> Iterator[Trial]:
    def read() -> Figures:
        began, rows = perf_counter(), _open_hdf5(path)
        size = sum(rows[start : start + _CHUNK_ROWS].nbytes for start in range(0, len(rows), _CHUNK_ROWS))
        return {"bytes": size, "seconds": (perf_counter() - began) / CORES}

    _open_hdf5(path)
    return repeat(Trial(read, dict))
