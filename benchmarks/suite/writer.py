"""Writing samples as a program makes them: `shardkit.Writer` beside TFRecordWriter and WebDataset's ShardWriter."""

import os
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import BytesIO
from itertools import cycle, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.harness.model import PEERS, PROJECT, Benchmark, Contender, Figures, Setting, Target, Trial, require
from benchmarks.workloads.photos import cropped, labelled, photos, resized

_PICTURES = 64
_SHARD_BYTES = 256_000_000
_QUALITY, _SHORT_SIDE = 90, 256
_WRONG_PICTURE = 8.0  # Of 255, on average. JPEG itself costs about 3.
_COMPARED = 8

Pairs = Iterable[tuple[np.ndarray, int]]


class Tool(NamedTuple):
    write: Callable[[Pairs, Path, bool], None]
    """The flag says whether to resize the pictures and store them as JPEG."""
    read: Callable[[Path, bool], Iterator[tuple[Callable[[], np.ndarray], int]]]
    """For each sample, a function that decodes it, and its label."""
    environment: str


def define(setting: Setting) -> Iterator[Benchmark]:
    count = setting.scaled(10_000, 100)
    what = f"{count:,} arrays of 150 KB with a label, added one by one and stored raw."
    yield _benchmark("writer-arrays", "Writing arrays from a program", what, setting, count, False)
    count = setting.scaled(2_000, 40)
    what = (
        f"{count:,} decoded ImageNet-sized photographs, added one by one, resized to {_SHORT_SIDE} px and stored as "
        f"JPEG of quality {_QUALITY}. The peers' loops do that with Pillow."
    )
    yield _benchmark("writer-photos", "Writing photographs from a program", what, setting, count, True)


def _benchmark(name: str, title: str, what: str, setting: Setting, count: int, encodes: bool) -> Benchmark:
    source = photos(setting, _PICTURES)

    def contender(name: str, tool: Tool, count: int = count, syncs: bool = False) -> Contender:
        trials = partial(_trials, tool, source.path, setting.scratch, count, encodes, syncs)
        return Contender(name, trials, source, environment=tool.environment)

    tar, tfrecord = (Tool(partial(_write, container), _read, PROJECT) for container in ("tar", "tfrecord"))
    peers = {
        "TFRecordWriter": Tool(_write_tfrecords, _read_tfrecords, PEERS),
        "ShardWriter": Tool(_write_tars, _read_tars, PEERS),
    }
    contenders = [
        contender("shardkit, TFRecord", tfrecord),
        contender("shardkit, tar", tar),
        contender("shardkit, tar, a tenth", tar, count // 10),
        *(contender(peer, tool) for peer, tool in peers.items()),
        *(contender(f"{peer} and sync", tool, syncs=True) for peer, tool in peers.items() if not encodes),
    ]
    targets = [
        Target(ours, "samples_per_s", [peer + ending], at_least=1.5)
        for ours, peer in (("shardkit, TFRecord", "TFRecordWriter"), ("shardkit, tar", "ShardWriter"))
        for ending in ([""] if encodes else ["", " and sync"])
    ]
    return Benchmark(
        name,
        title,
        f"{what} All write shards of 256 MB. shardkit also checksums, indexes and syncs them. Memory counts as flat if "
        "ten times the samples take at most a tenth more.",
        contenders,
        ["samples_per_s", "mb_per_s", "cpu_per_gb", "memory_mb"],
        [*targets, Target("shardkit, tar", "memory_mb", ["shardkit, tar, a tenth"], at_most=1.1)],
        rounds=3,
    )


def _trials(tool: Tool, source: Path, out: Path, count: int, encodes: bool, syncs: bool) -> Iterator[Trial]:
    paths = [path for path, _ in labelled(source)]
    pictures = [np.asarray(Image.open(path).convert("RGB")) if encodes else cropped(path) for path in paths]

    def write(out: Path, count: int) -> None:
        out.mkdir()
        tool.write(zip(cycle(pictures), range(count), strict=False), out, encodes)
        for path in out.iterdir() if syncs else ():
            with open(path, "rb") as file:
                os.fsync(file.fileno())

    def check(_: None) -> Figures:
        labels = []
        for decode, label in tool.read(out, encodes):
            labels.append(label)
            if label % (count // _COMPARED or 1) == 0:
                at = label % len(paths)
                expected = np.asarray(resized(paths[at], _SHORT_SIDE)) if encodes else pictures[at]
                found = decode().ravel()
                require(found.size == expected.size, f"sample {label} has the wrong size")
                error = np.abs(found.astype(int) - expected.ravel()).mean()
                require(error <= (_WRONG_PICTURE if encodes else 0), f"sample {label} is wrong")
        require(labels == list(range(count)), "the labels are not those that were added")
        return {"samples": count, "bytes": sum(picture.nbytes for picture in islice(cycle(pictures), count))}

    with tempfile.TemporaryDirectory(dir=out.parent) as folder:  # Pays for the imports.
        write(Path(folder) / "out", 20)
    return repeat(Trial(partial(write, out, count), check))


def _write(container: str, samples: Pairs, out: Path, encodes: bool) -> None:
    import shardkit

    options: dict[str, Any] = {"resize": _SHORT_SIDE, "encode": "jpeg", "quality": _QUALITY} if encodes else {}
    with shardkit.Writer(out, format=container, **options) as writer:
        for pixels, label in samples:
            writer.add({"image": pixels, "label": label})


def _read(out: Path, encodes: bool) -> Iterator[tuple[Callable[[], np.ndarray], int]]:
    import shardkit

    dataset = shardkit.open(out)
    for position, label in enumerate(dataset.column("label").tolist()):
        yield partial(lambda at: dataset[at]["image"], position), label


def _jpeg(pixels: np.ndarray) -> bytes:
    image, file = Image.fromarray(pixels), BytesIO()
    size = tuple(int(_SHORT_SIDE * side / min(image.size)) for side in image.size)
    image.resize(size, Image.Resampling.BILINEAR).save(file, "JPEG", quality=_QUALITY)
    return file.getvalue()


def _from_jpeg(data: bytes) -> np.ndarray:
    return np.asarray(Image.open(BytesIO(data)))


def _write_tfrecords(samples: Pairs, out: Path, encodes: bool) -> None:
    import tensorflow as tf

    writer, size = None, _SHARD_BYTES
    for pixels, label in samples:
        if size >= _SHARD_BYTES:
            if writer:
                writer.close()
            writer, size = tf.io.TFRecordWriter(str(out / f"{label:07}.tfrecord")), 0
        example = tf.train.Example()
        example.features.feature["image"].bytes_list.value.append(_jpeg(pixels) if encodes else pixels.tobytes())
        example.features.feature["label"].int64_list.value.append(label)
        writer.write(record := example.SerializeToString())
        size += len(record)
    writer.close()


def _read_tfrecords(out: Path, encodes: bool) -> Iterator[tuple[Callable[[], np.ndarray], int]]:
    import tensorflow as tf

    decode = _from_jpeg if encodes else partial(np.frombuffer, dtype=np.uint8)
    for record in tf.data.TFRecordDataset(sorted(map(str, out.iterdir()))).as_numpy_iterator():
        features = tf.train.Example.FromString(record).features.feature
        yield partial(decode, features["image"].bytes_list.value[0]), features["label"].int64_list.value[0]


def _write_tars(samples: Pairs, out: Path, encodes: bool) -> None:
    import webdataset

    with webdataset.ShardWriter(str(out / "%05d.tar"), maxsize=_SHARD_BYTES, verbose=0) as writer:
        for pixels, label in samples:
            image = {"jpg": _jpeg(pixels)} if encodes else {"npy": pixels}
            writer.write({"__key__": f"{label:07}", "cls": label, **image})


def _read_tars(out: Path, encodes: bool) -> Iterator[tuple[Callable[[], np.ndarray], int]]:
    def decode(shard: tarfile.TarFile, member: tarfile.TarInfo) -> np.ndarray:
        data = shard.extractfile(member).read()
        return _from_jpeg(data) if encodes else np.load(BytesIO(data))

    for path in sorted(out.iterdir()):
        with tarfile.open(path) as shard:
            members = shard.getmembers()
            for label, image in zip(members[::2], members[1::2], strict=True):
                yield partial(decode, shard, image), int(shard.extractfile(label).read())
