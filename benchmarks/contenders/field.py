"""All the readers of arrays, as contenders on the same samples."""

from collections.abc import Iterable

from benchmarks.contenders import dali, dataloader, ffcv, grain, litdata, ours, streaming, tfdata, webdataset
from benchmarks.contenders.fio import fio
from benchmarks.harness.model import Contender, Setting
from benchmarks.workloads.arrays import Arrays


def disk_limits(arrays: Arrays, setting: Setting) -> list[Contender]:
    """In the order of `ours.array_loaders`."""
    return [fio(f"fio, {title}", ours.array_shards(arrays, setting, name)) for name, title in ours.CONTAINERS.items()]


def native_readers(arrays: Arrays, setting: Setting, batch_size: int, limit: float) -> list[Contender]:
    """WebDataset and tf.data, on the very shards that shardkit reads."""
    return [
        webdataset.over_tar(arrays, ours.array_shards(arrays, setting, "tar"), batch_size, limit),
        tfdata.over_tfrecord(arrays, ours.array_shards(arrays, setting, "tfrecord"), batch_size, limit),
    ]


def peers(
    arrays: Arrays, fewer: Arrays, files: Arrays, setting: Setting, batch_size: int, limit: float
) -> list[Contender]:
    """To save disk, four formats hold `fewer` samples. `files` is what the folder of npy files holds."""
    own_formats = dataloader.over_hdf5, grain.over_arrays, streaming.over_arrays, litdata.over_arrays
    return [
        *ffcv.over_arrays(arrays, setting, batch_size),
        *dali.over_npy(files, setting, batch_size),
        dataloader.over_npy(files, setting, batch_size, limit),
        *(contender(fewer, setting, batch_size, limit) for contender in own_formats),
        *native_readers(arrays, setting, batch_size, limit),
    ]


def names(contenders: Iterable[Contender]) -> list[str]:
    return [contender.name for contender in contenders]
