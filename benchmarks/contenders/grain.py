"""Grain over ArrayRecord."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.harness.model import CORES, PEERS, Contender, Data, Setting
from benchmarks.workloads.arrays import Arrays
from benchmarks.workloads.epochs import Batch, reading

_LABEL_BYTES = 8


def over_arrays(arrays: Arrays, setting: Setting, batch_size: int, limit: float) -> Contender:
    data = Data(arrays.folder(setting, "grain"), partial(_write, arrays), environment=PEERS)
    reader = partial(_read, arrays, data.path, batch_size)
    return reading("Grain", reader, arrays, data, limit, environment=PEERS, shuffle="full", checks="HighwayHash")


def _write(arrays: Arrays, folder: Path) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    for shard in range(arrays.shards):
        with closing(
            ArrayRecordWriter(str(folder / f"{shard:05}.array_record"), "group_size:1,uncompressed")
        ) as writer:
            for number in range(shard, arrays.count, arrays.shards):
                writer.write(number.to_bytes(_LABEL_BYTES, "little") + arrays[number][0].tobytes())


def _read(arrays: Arrays, folder: Path, batch_size: int) -> Iterator[Iterable[Batch]]:
    import grain

    def parse(record: bytes) -> tuple[np.ndarray, int]:
        sample = np.frombuffer(record, arrays.dtype, offset=_LABEL_BYTES).reshape(arrays.shape)
        return sample, int.from_bytes(record[:_LABEL_BYTES], "little")

    source = grain.sources.ArrayRecordDataSource([str(path) for path in sorted(folder.iterdir())])
    options = grain.ReadOptions(num_threads=4 * CORES, prefetch_buffer_size=4 * CORES)
    for seed in count():
        yield grain.MapDataset.source(source).shuffle(seed).map(parse).batch(batch_size).to_iter_dataset(options)
