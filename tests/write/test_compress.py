"""`--compress`: the values are those of the same conversion without it, however they are read."""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest

import shardkit
from shardkit.errors import DamagedError, UsageError
from shardkit.formats import codecs
from shardkit.loader.loader import Loader
from shardkit.loader.options import IOOptions
from shardkit.tools.index import index_shards, rebuild_indexes
from shardkit.tools.verify import verify
from shardkit.transforms import Compose, RandomFlip, RandomResizedCrop
from shardkit.write.plan import codec_versions
from tests.pictures import photo
from tests.webserver import WebServer


def ramp(shape, dtype, seed):
    return (np.arange(np.prod(shape, dtype=int)) // 3 + seed).astype(dtype).reshape(shape)


def arrays(n):
    sample = {dtype: ramp((40, 5), dtype, n) for dtype in ("bool", "int8", "uint32", "float16", "complex128")}
    return {**sample, "varying": ramp((n * 50, 2), "int16", n), "rare": ramp((9,), "float32", n) if n != 1 else None}


def scan(n):
    return {"image": ramp((11, 14, 9), "int16", n), "mask": ramp((11, 14, 9), "uint8", n) % 3}


def picture(n):
    return {"image": photo(20, 24, n), "mask": photo(20, 24, n)[..., 0] // 64, "label": n}


def video(n):
    return {"image": ramp((5 + n, 12, 10, 3), "uint16", n), "mask": ramp((5 + n, 12, 10), "uint8", n) % 2}


CASES = {
    "arrays": (arrays, {}),
    "scans": (scan, {"axes": "dhw"}),
    "tiles": (scan, {"axes": "dhw", "tile": 8}),
    "normalised": (picture, {"normalize": "imagenet", "tile": 16}),
    "beside jpeg": (picture, {"encode": "jpeg"}),
    "frames": (video, {"axes": "thwc"}),
}


def convert(source, out, **options):
    result = shardkit.convert(source, out, workers=1, progress=False, **options)
    return shardkit.open(out), result.notices


def converted(case, out, count=4, **more):
    make, options = CASES[case]
    return convert([make(n) for n in range(count)], out, **{"shards": 2, **options, **more})[0]


def assert_same(ours, theirs):
    ours, theirs = list(ours), list(theirs)
    assert len(ours) == len(theirs) > 0
    for one, other in zip(ours, theirs, strict=True):
        assert one.keys() == other.keys()
        for name in one:
            np.testing.assert_array_equal(one[name], other[name], strict=True, err_msg=name)


def encodings(dataset):
    return {name: field.encoding for name, field in dataset.fields.items() if field.kind == "array"}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
@pytest.mark.parametrize("case", CASES)
def test_every_way_of_reading_gives_the_uncompressed_values(tmp_path, case, container):
    raw, out = converted(case, tmp_path / "raw"), tmp_path / "out"
    packed = converted(case, out, compress="zstd", format=container)
    assert set(encodings(packed).values()) == ({"jpeg", "zstd"} if case == "beside jpeg" else {"zstd"})
    versions = [json.loads((folder / "manifest.json").read_text())["version"] for folder in (tmp_path / "raw", out)]
    assert versions == [1, 2]
    views = {"arrays": [], "frames": [lambda ds: ds.clips(3)]}.get(case, [lambda ds: ds.patches(10, per_sample=2)])
    for view in (lambda ds: ds, *views):
        assert_same(view(packed), view(raw))
        assert_same(Loader(view(packed), 3), Loader(view(raw), 3))
        assert_same(Loader(view(packed), 3, io=IOOptions(resident=True)), Loader(view(raw), 3))

    before = files(out)
    (out / packed.manifest.index.name).unlink()
    rebuild_indexes(out, workers=1)
    (out / packed.manifest.shards[1].name).unlink()
    converted(case, out, compress="zstd", format=container, resume=True)
    assert files(out) == before and not verify(out)[0].problems
    assert_same(shardkit.open(index_shards([f"{out}/shard-*"], tmp_path / "index", workers=1).path), raw)


@pytest.mark.parametrize("case", CASES)
def test_a_dataset_as_the_source_stays_compressed_unless_told_otherwise(tmp_path, case):
    raw, packed = converted(case, tmp_path / "raw"), converted(case, tmp_path / "packed", compress="zstd:19")
    kept, _ = convert(tmp_path / "packed", tmp_path / "kept", format="tfrecord")
    undone, _ = convert(tmp_path / "packed", tmp_path / "undone", compress="none")
    later, _ = convert(tmp_path / "raw", tmp_path / "later", compress="zstd")
    assert kept.fields == later.fields == packed.fields and undone.fields == raw.fields
    for dataset in (kept, undone, later):
        assert_same(dataset, raw)


@pytest.mark.parametrize("case", ["arrays", "tiles"])
def test_append_and_like_compress_as_the_dataset_does(tmp_path, case, monkeypatch):
    raw, packed = converted(case, tmp_path / "raw", 5), converted(case, tmp_path / "out", 3, compress="zstd")
    monkeypatch.setattr("shardkit.kernels.compress.DEFAULT_LEVEL", -5)  # Other bytes, as from another version of zstd.
    monkeypatch.setitem(codec_versions(), "zstandard", "99")
    source = [CASES[case][0](n) for n in range(5)]
    for dataset, _ in (
        convert(source, tmp_path / "like", like=tmp_path / "out"),
        convert(source, tmp_path / "out", append=True),
    ):
        assert encodings(dataset) == encodings(packed)
        assert_same(dataset, raw)


def test_a_higher_level_is_smaller(tmp_path):
    words = np.random.default_rng(0).integers(0, 256, (50, 9), np.uint8)
    image = words[np.random.default_rng(1).integers(0, 50, 4000)].reshape(200, 180)
    sizes = []
    for level in (1, 19):
        source = [{"image": image, "other": image}]
        dataset, _ = convert(source, tmp_path / str(level), compress=f"zstd:{level}", image="image")
        sizes.append([dataset.index.numbers(f"{name}:length", np.array([0]))[0] for name in ("image", "other")])
    assert np.greater(*sizes).all()


def test_a_patch_decompresses_only_its_tiles(tmp_path, monkeypatch):
    dataset, sizes = converted("tiles", tmp_path, compress="zstd", tile=4), []

    def counting(parts, targets):
        sizes.append(len(parts.starts))
        codecs.decompress(parts, targets)

    monkeypatch.setitem(codecs.CODECS, "zstd", codecs.Codec(**{**vars(codecs.ZSTD), "decompress": counting}))
    dataset.patches(4)[0]
    assert len(sizes) == 2 and max(sizes) <= 8  # Of 36.


@pytest.mark.parametrize("case", ["arrays", "tiles", "frames"])
@pytest.mark.parametrize("change", [-1, 1000])
def test_a_frame_of_the_wrong_size_with_a_right_checksum_names_its_sample(tmp_path, monkeypatch, case, change):
    def forge(values, level):
        return codecs.compress(np.zeros(abs(values.size + change), values.dtype), level)

    with monkeypatch.context() as patch:
        patch.setitem(codecs.CODECS, "zstd", codecs.Codec(**{**vars(codecs.ZSTD), "encode": forge}))
        converted(case, tmp_path, compress="zstd")
    dataset = shardkit.open(tmp_path)
    for read in (lambda: dataset[2], lambda: list(Loader(dataset.select([2]), 1))):
        with pytest.raises(DamagedError, match=r"shard-.*the sample '2' has a field .* cannot be decoded \(its zstd"):
            read()


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
def test_verify_names_the_sample_of_a_damaged_tile(tmp_path, container):
    dataset = converted("tiles", tmp_path / "whole", compress="zstd", format=container, shards=1, shuffle=False)
    offset = int(dataset.index.read("image:parts")[9, 0])
    shard = shutil.copytree(tmp_path / "whole", tmp_path / "out") / dataset.manifest.shards[0].name
    data = bytearray(shard.read_bytes())
    data[offset + 20] ^= 1
    shard.write_bytes(data)
    [problem] = verify(tmp_path / "out")[0].problems
    assert [hit.name for hit in problem.samples] == ["1"]


def test_a_notice_says_when_nothing_can_be_compressed(tmp_path):
    source = [{"image": photo(20, 24, n), "label": n} for n in range(2)]
    _, notices = convert(source, tmp_path / "jpeg", encode="jpeg", compress="zstd")
    assert any("--compress has no effect" in notice for notice in notices)
    assert json.loads((tmp_path / "jpeg" / "manifest.json").read_text())["version"] == 1
    assert not any("--compress" in notice for notice in convert(source, tmp_path / "raw", compress="zstd")[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"compress": value}, "from 1 to 22") for value in ("zstd:0", "zstd:23", "zstd:", "zstd:high")),
        ({"compress": "gzip"}, "zstd, none"),
        ({"encode": "zstd"}, "Use --compress zstd"),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        converted("arrays", tmp_path, **options)


@pytest.mark.parametrize("case", ["tiles", "frames", "beside jpeg"])
def test_a_sample_keeps_its_values_when_the_next_is_read(tmp_path, case):
    dataset = converted(case, tmp_path, compress="zstd")
    assert_same([dataset[n] for n in range(4)], [deepcopy(dict(dataset[n])) for n in range(4)])


def test_a_compressed_stream_reads_as_a_raw_list_through_transforms_processes_and_the_cache(tmp_path):
    def batches(dataset, **io):
        transform = Compose([RandomResizedCrop(8), RandomFlip()])
        return list(Loader(dataset, 3, shuffle=True, transform=transform, io=IOOptions(**io)))

    expected = batches(converted("normalised", tmp_path / "raw", 20))
    packed, _ = convert(map(picture, range(20)), tmp_path / "out", compress="zstd", **CASES["normalised"][1])
    assert set(encodings(packed).values()) == {"zstd"}
    assert_same(batches(packed), expected)
    assert_same(batches(packed, processes=1), expected)
    with WebServer(tmp_path) as server:
        for is_cached in (False, True):
            server.sent.clear()
            assert_same(batches(f"{server.url}/out", cache_dir=tmp_path / "cache"), expected)
            assert (server.shard_bytes() == 0) == is_cached
