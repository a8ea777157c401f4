"""MosaicML Streaming."""

from collections.abc import Iterable, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path

from benchmarks.contenders.dataloader import import_torchvision
from benchmarks.harness.model import CORES, PEERS, Contender, Data, Setting
from benchmarks.workloads.arrays import Arrays
from benchmarks.workloads.epochs import Batch, reading


def over_arrays(arrays: Arrays, setting: Setting, batch_size: int, limit: float) -> Contender:
    data = Data(arrays.folder(setting, "mds"), partial(_write, arrays), environment=PEERS)
    reader, shuffle = partial(_read, data.path, batch_size), "shards, mixed in windows"
    return reading("MosaicML Streaming", reader, arrays, data, limit, environment=PEERS, shuffle=shuffle)


def _write(arrays: Arrays, folder: Path) -> None:
    import_torchvision()
    from streaming import MDSWriter

    columns = {"sample": f"ndarray:{arrays.dtype}:{','.join(map(str, arrays.shape))}", "label": "int"}
    with MDSWriter(out=str(folder), columns=columns) as writer:
        for sample, label in arrays:
            writer.write({"sample": sample, "label": label})


def _read(folder: Path, batch_size: int) -> Iterator[Iterable[Batch]]:
    import_torchvision()
    from streaming import StreamingDataset
    from streaming.base.util import clean_stale_shared_memory
    from torch.utils.data import DataLoader

    clean_stale_shared_memory()
    dataset = StreamingDataset(local=str(folder), shuffle=True, batch_size=batch_size)
    loader = DataLoader(dataset, batch_size, num_workers=CORES, persistent_workers=True)
    while True:
        yield _pairs(loader)


def _pairs(loader: Iterable[dict]) -> Iterator[Batch]:
    yield from map(itemgetter("sample", "label"), loader)
