"""Other tools read our shards, and we read theirs as they do."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import shardkit
from shardkit.errors import DataError
from shardkit.tools.index import index_shards
from tests.forking import ForkingPython
from tests.formats.samples import name_of, values_of, write_dataset

READERS = {"own_by_webdataset": "tar", "own_by_gnu_tar": "tar", "own_by_tensorflow": "tfrecord"}
RECIPES = {
    "normalised": {"resize": 12, "crop": 8, "normalize": "imagenet"},
    "jpeg": {"encode": "jpeg"},
    "png": {"encode": "png", "color": "gray"},
    "original": {"encode": "original"},
    "tiles": {"tile": 5},
}
PHOTOS = ["a/Track 2.0.png", "a/a.b.png", "b/a.c.png", "b/É.x.y.jpg"]


@pytest.fixture(scope="module")
def read_outside():
    """Reads in a process that has no shardkit."""

    def read(jobs, folder):
        script, output = Path(__file__).with_name("outside_reader.py"), folder / "read.pickle"
        python.output_of(script, json.dumps(jobs), output, cwd=folder)
        return pickle.loads(output.read_bytes())

    with ForkingPython(["tensorflow", "webdataset"]) as python:
        yield read


def convert(source, out, **options):
    shardkit.convert(source, out, workers=1, progress=False, **options)
    return shardkit.open(out)


@pytest.fixture(scope="module")
def own(read_outside, tmp_path_factory):
    """Our datasets, and what the other tools read in each shard."""
    folder = tmp_path_factory.mktemp("own")
    for number, name in enumerate(PHOTOS):
        (folder / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        small = Image.fromarray(np.random.default_rng(number).integers(0, 256, (2, 3, 3), np.uint8))
        small.resize((24, 16), Image.BILINEAR).save(folder / "photos" / name)
    for container in ("tar", "tfrecord"):
        write_dataset(folder / container / "kinds", container, 4, 2)
        convert(folder / container / "kinds", folder / container / "reconverted", format=container)
        for name, options in RECIPES.items():
            convert(folder / "photos", folder / container / name, format=container, shards=2, **options)
    jobs = [(reader, str(path)) for reader in READERS for path in folder.glob(f"*/*/*.{READERS[reader]}")]
    return folder, read_outside(jobs, folder)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", ["kinds", "reconverted", *RECIPES])
def test_other_tools_read_every_sample(own, reader, name):
    folder, results = own
    folder = folder / READERS[reader] / name
    if name in RECIPES:
        dataset = shardkit.open(folder)
        expected = {name: dataset[list(dataset.names).index(name)] for name in PHOTOS}
    else:
        expected = {name_of(row): values_of(row) for row in range(4)}
    samples = [sample for path in folder.glob("shard-*") for sample in results[reader, str(path)]]
    assert sorted(sample["__name__"] for sample in samples) == sorted(expected)
    for sample in samples:
        wanted = {key: value for key, value in expected[sample["__name__"]].items() if value is not None}
        assert sample.keys() == {"__name__", *wanted}
        for key, value in wanted.items():
            if isinstance(value, np.ndarray):
                found = np.asarray(sample[key])
                found = found[..., None] if found.ndim < value.ndim else found  # Pillow drops a grey channel.
                np.testing.assert_array_equal(found, value, strict=True, err_msg=key)
            else:
                np.testing.assert_equal(sample[key], value.item() if isinstance(value, np.generic) else value, key)


def as_lists(value):
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return (
        list(map(as_lists, value)) if isinstance(value, list) else value.encode() if isinstance(value, str) else value
    )


def opened(path, out):
    """Indexed in place or, if it is compressed, converted."""
    if path.read_bytes()[:2] != b"\x1f\x8b":
        return shardkit.open(index_shards([str(path)], out).path)
    with pytest.raises(DataError, match="shardkit convert"):
        index_shards([str(path)], out)
    return convert(path, out)


def test_real_shards_give_the_samples_that_their_own_tools_give(real_files, read_outside, tmp_path):
    jobs = [("any_by_webdataset", str(path)) for path in (real_files / "tar").iterdir()]
    jobs += [("any_by_tensorflow", str(path)) for path in (real_files / "tfrecord").iterdir()]
    for (reader, path), expected in read_outside(jobs, tmp_path).items():
        dataset = opened(Path(path), tmp_path / Path(path).name)
        assert len(dataset) == len(expected) > 0, path
        if reader == "any_by_webdataset":
            assert list(dataset.names) == [key for key, _ in expected]
        for position, (record, fields) in enumerate(expected):
            sample = dict(dataset[position])
            if "bed" in path or "elwc" in path:
                assert sample == {"record": record}
                continue
            assert sample.keys() == fields.keys(), path
            for name, value in fields.items():
                if dataset.fields[name].role == "image":
                    np.testing.assert_array_equal(sample[name], Image.open(io.BytesIO(value)).convert("RGB"))
                elif name == "cls":
                    assert sample[name] == int(value)
                elif reader == "any_by_webdataset" or isinstance(sample[name], list | np.ndarray):
                    assert as_lists(sample[name]) == value, (path, name)
                else:
                    assert [as_lists(sample[name])] == value, (path, name)
