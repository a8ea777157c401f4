"""Coverage-guided fuzzing of the parsers, the manifest and the index. Not collected by pytest.

    pip install atheris
    python -m tests.fuzz.fuzz_formats TARGET -max_total_time=120

TARGET is tar, tfrecord, manifest or index, which go through files (point TMPDIR at a memory file system), or members or
example, which call one parser alone and are much faster. Checksums are put right after each mutation, so that the
fuzzer gets past them. Anything but a ShardkitError, or the Example parser's ValueError, is a finding.
"""

import json
import struct
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["shardkit"]):
    import shardkit.read.stored
    from shardkit.errors import ShardkitError
    from shardkit.formats.containers.tar import read_groups
    from shardkit.formats.containers.tfrecord import read_frames
    from shardkit.formats.example import BYTES, EMPTY, numbers_of, parse_example
    from shardkit.tools.index import index_shards
    from tests.formats.foreign import example_bytes, npy_bytes, stream_of, tar_bytes, tfrecord_bytes
    from tests.formats.forging import ODD_VALUES, index_parts, signed_tar, slots_of, use_everything, write_signed
    from tests.formats.samples import png, values_of, write_dataset

SEPARATOR = b"<next>"


def read_shard(folder, data, roles):
    (folder / "shard").write_bytes(data)
    with suppress(ShardkitError):
        index_shards([str(folder / "shard")], folder / "idx", roles, workers=1)
        dataset = shardkit.open(folder / "idx")
        for position in range(len(dataset)):
            dataset[position]


def tar_target(folder, whole):
    image = png(values_of(0)["image"])
    members = [("a.cls", b"1"), ("a.json", b"{}"), ("é" * 60 + ".npy", npy_bytes(np.eye(2).T)), ("b.png", image)]
    seeds = [tar_bytes(members, format)[:5632] for format in (1, 2)]
    seeds.append(next(whole("tar").glob("*.tar")).read_bytes())

    def target(data):
        data = signed_tar(data)
        read_shard(folder, data, {"png": "image"} if data[100] % 2 else {})

    return target, seeds


def tfrecord_target(folder, whole):
    features = {"a": [1, -1], "b": [0.5], "c": [b"x", b"\xff"], "d": [b"text"], "e": None}
    messages = [example_bytes(features, {"s": [[1], [2]], "t": [[b"a"]]}, packed) for packed in (True, False)]
    own = next(whole("tfrecord").glob("*.tfrecord")).read_bytes()
    seeds = [SEPARATOR.join(messages), SEPARATOR.join(frame.data for frame in read_frames(stream_of(own)))]

    def target(data):
        with suppress(ShardkitError):
            list(read_frames(stream_of(data)))
        read_shard(folder, tfrecord_bytes(data.split(SEPARATOR)), {})

    return target, seeds


def members_target(folder, whole):
    def target(data):
        stream = stream_of(signed_tar(data))
        with suppress(ShardkitError):
            list(read_groups(stream, lambda name, member: stream.read(member.size, name)))

    return target, [tar_bytes([("é" * 60 + ".cls", b"1"), ("b.txt", b"")], format)[:2560] for format in (1, 2)]


def example_target(folder, whole):
    def target(data):
        with suppress(ValueError):
            for feature in parse_example(data)[0].values():
                if feature.kind not in (BYTES, EMPTY):
                    numbers_of(data, feature)

    return target, tfrecord_target(folder, whole)[1][0].split(SEPARATOR)


def dataset_target(folder, whole, of_index):
    """The input is a list of edits: to the manifest's JSON, or to the index's directory and pages."""
    dataset = whole("tfrecord")
    manifest, index = (dataset / "manifest.json").read_bytes(), (dataset / "index.bin").read_bytes()

    def target(data):
        document, (pages, columns) = json.loads(manifest), index_parts(index)
        for place, choice in struct.iter_unpack("<HB", data[: min(len(data) // 3, 4) * 3]):
            if of_index and choice % 2:
                pages[place % len(pages)] = choice if choice % 4 == 1 else 0
            else:
                holder, key = (slots := list(slots_of(columns.values() if of_index else [document])))[
                    place % len(slots)
                ]
                holder[key] = json.loads(json.dumps(ODD_VALUES[choice // 2 % len(ODD_VALUES)]))
        write_signed(dataset, document, pages, columns)
        use_everything(dataset)

    return target, [bytes(3)]


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)

        def whole(container):
            write_dataset(folder / container, container, 3, 1)
            return folder / container

        name = sys.argv[1]
        if name in ("manifest", "index"):
            target, seeds = dataset_target(folder, whole, name == "index")
        else:
            makers = {
                "tar": tar_target,
                "tfrecord": tfrecord_target,
                "members": members_target,
                "example": example_target,
            }
            target, seeds = makers[name](folder, whole)
        (corpus := folder / "corpus").mkdir()
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], *sys.argv[2:], str(corpus), "-timeout=30", "-rss_limit_mb=1500"], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
