import io
import json
import subprocess
import sys
import tarfile
import threading
import tracemalloc

import h5py
import joblib
import numpy as np
import pytest
import threadpoolctl
from PIL import Image

import shardkit
from shardkit import DataError, UsageError
from shardkit.formats.manifest import read_manifest
from shardkit.sources.samples import Video
from shardkit.storage import open_store
from shardkit.tools.verify import verify
from tests.write.folders import assert_holds, contents, convert, cut_short, pixels_of, workers_of, write_images


def keys_by_shard(out):
    shards = []
    for path in sorted(out.glob("*.tar")):
        with tarfile.open(path) as tar:
            shards.append([int(name.split(".")[0]) for name in tar.getnames() if name.endswith(".json")])
    return shards


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("photos"), range(40))


def test_600_images_and_masks_make_six_shards_of_100_with_their_ids(tmp_path):
    ids = {number: {0, 1 + number % 200, 255} for number in range(600)}
    for folder in ("imgs", "masks"):
        (tmp_path / folder).mkdir()
    for number in range(600):
        mask = np.repeat(np.array(sorted(ids[number]), np.uint8), 4)[None].repeat(12, axis=0)
        Image.fromarray(pixels_of(number, (12, 12))).save(tmp_path / "imgs" / f"{number}.jpg")
        Image.fromarray(mask).save(tmp_path / "masks" / f"{number}.png")
    source = {"image": tmp_path / "imgs", "mask": tmp_path / "masks"}
    result = convert(source, tmp_path / "out", shards=6, resize=17, normalize="imagenet")

    assert (result.status, result.samples, result.paths) == ("written", 600, [str(tmp_path / "out")])
    names = [f"shard-0000{number}-of-00006.tar" for number in range(6)]
    assert sorted(contents(tmp_path / "out")) == ["index.bin", "manifest.json", *names]
    assert result.size == sum((tmp_path / "out" / name).stat().st_size for name in names)
    assert [len(keys) for keys in keys_by_shard(tmp_path / "out")] == [100] * 6
    found = {}
    for name in names:
        with tarfile.open(tmp_path / "out" / name) as tar:
            for member in (member for member in tar if member.name.endswith(".mask.npy")):
                mask = np.load(io.BytesIO(tar.extractfile(member).read()))
                found[int(member.name.split(".")[0])] = set(np.unique(mask).tolist())
    assert found == ids


@pytest.mark.parametrize(("container", "shards"), [("tar", 5), ("tfrecord", 1)])
def test_bytes_do_not_depend_on_workers_or_backend(tmp_path, container, shards):
    source = write_images(tmp_path / "photos", range(210), size=(20, 24))
    options = {"format": container, "shards": shards, "resize": 16, "normalize": "auto"}
    convert(source, tmp_path / "one", **options)
    for workers, backend in ((2, None), (5, None if shards > 1 else "threading"), (3, "threading")):
        out = tmp_path / f"{workers}"
        convert(source, out, workers=workers, backend=backend, **options)
        assert contents(out) == contents(tmp_path / "one")
        assert not workers_of()


def test_samples_are_shuffled_by_seed_or_dealt_in_turn(photos, tmp_path):
    for name, options in {"a": {}, "b": {"seed": 1}, "c": {"shuffle": False}, "d": {"no_shuffle": True}}.items():
        convert(photos, tmp_path / name, shards=3, **options)
        assert_holds(tmp_path / name, range(40))
    a, b, c, d = (keys_by_shard(tmp_path / name) for name in "abcd")
    assert c == d == [list(range(shard, 40, 3)) for shard in range(3)]
    assert a != b and a != c
    assert [len(keys) for keys in a] == [14, 13, 13]


def test_labels_that_repeat_with_the_shard_count_are_still_mixed(tmp_path):
    convert([{"label": number % 8} for number in range(400)], tmp_path / "out", shards=8)
    assert all(len({key % 8 for key in keys}) > 5 for keys in keys_by_shard(tmp_path / "out"))


def test_compressed_chunks_stay_together(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=np.arange(1204 * 50).reshape(1204, 50), chunks=(4, 50), compression="gzip")
    convert(tmp_path / "x.h5", tmp_path / "out", shards=4)
    shards = keys_by_shard(tmp_path / "out")
    assert [len(keys) for keys in shards] == [301] * 4
    order = [key for keys in shards for key in keys]
    assert order != sorted(order) == list(range(1204))
    assert sum(len({key // 4 for key in keys}) for keys in shards) <= 301 + 3


def test_shard_count_follows_the_estimated_size(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((200, 10_000), np.uint8))
    result = convert(tmp_path / "x.npy", tmp_path / "out", shard_size="500kB")
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.tar")]
    assert len(sizes) == result.datasets[0].shards == 5
    assert max(sizes) <= 500_000


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
def test_more_shards_than_samples_leaves_empty_ones_with_a_notice(tmp_path, container):
    result = convert(write_images(tmp_path / "photos", range(3)), tmp_path / "out", shards=5, format=container)
    assert any("2 of them empty" in notice for notice in result.notices)
    assert len(list((tmp_path / "out").glob("shard-*"))) == 5
    assert_holds(tmp_path / "out", range(3))


def test_splits_share_the_training_constants_and_classes(tmp_path):
    write_images(tmp_path / "photos" / "train", range(12), classes=("a", "b", "c"))
    write_images(tmp_path / "photos" / "val", range(100, 104), classes=("c",))
    result = convert(tmp_path / "photos", tmp_path / "out", normalize="auto", dtype="uint8")
    assert [dataset.split for dataset in result.datasets] == ["train", "val"]
    train = np.stack([pixels_of(number) for number in range(12)]) / 255
    for split, numbers in (("train", range(12)), ("val", range(100, 104))):
        dataset = shardkit.open(tmp_path / "out" / split)
        assert dataset.classes == ["a", "b", "c"]
        np.testing.assert_allclose(dataset.fields["image"].normalization.mean, train.mean((0, 1, 2)), rtol=1e-6)
        np.testing.assert_allclose(dataset.fields["image"].normalization.std, train.std((0, 1, 2)), rtol=1e-5)
        own = np.stack([pixels_of(number) for number in numbers]) / 255
        statistics = read_manifest(open_store(tmp_path / "out" / split)).statistics["image"]
        np.testing.assert_allclose(statistics["mean"], own.mean((0, 1, 2)), rtol=1e-6)
        np.testing.assert_allclose(statistics["std"], own.std((0, 1, 2)), rtol=1e-5)


def test_like_reuses_recipe_constants_and_class_ids(photos, tmp_path):
    convert(photos, tmp_path / "train", resize="6x6", normalize="auto", format="tfrecord")
    extra = write_images(tmp_path / "extra", range(100, 103), classes=("dog",))
    convert(extra, tmp_path / "test", like=tmp_path / "train")
    train, test = shardkit.open(tmp_path / "train"), shardkit.open(tmp_path / "test")
    assert test.fields == train.fields
    assert test.classes == ["cat", "dog"] and list(test.column("label")) == [1, 1, 1]
    assert list((tmp_path / "test").glob("*.tfrecord"))
    unlabelled = convert(extra / "dog", tmp_path / "unlabelled", like=tmp_path / "train")
    assert any("this one lacks: label" in notice for notice in unlabelled.notices)
    with pytest.raises(UsageError, match="--normalize was auto and is now imagenet"):
        convert(extra, tmp_path / "other", like=tmp_path / "train", normalize="imagenet")


def test_dry_run_writes_nothing_and_foresees_the_result(photos, tmp_path):
    options = {"split": "train=0.75,val=0.25", "shards": 2, "resize": 32, "normalize": "auto"}
    planned = convert(photos, tmp_path / "deep" / "out", dry_run=True, **options)
    assert planned.status == "planned" and contents(tmp_path) == {}
    for foreseen, real in zip(
        planned.datasets, convert(photos, tmp_path / "deep" / "out", **options).datasets, strict=True
    ):
        assert (foreseen.path, foreseen.samples, foreseen.fields) == (real.path, real.samples, real.fields)
        assert foreseen.size == pytest.approx(real.size, rel=0.06)


@pytest.mark.parametrize("damage", [cut_short, lambda path: path.write_bytes(b"\x89PNG\r\n\x1a\n")])
def test_a_bad_first_sample_fails_by_name_or_is_skipped_and_listed(tmp_path, damage):
    source = write_images(tmp_path / "photos", range(10))
    damage(source / "cat" / "0.png")
    with pytest.raises(DataError, match=r"0\.png.*--on-error skip"):
        convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    result = convert(source, tmp_path / "out", on_error="skip", normalize="auto", dtype="uint8")
    assert [(entry["row"], entry["name"]) for entry in result.skipped] == [(0, "cat/0.png")]
    assert result.skipped == json.loads((tmp_path / "out" / "manifest.json").read_text())["skipped"]
    assert any("1 skipped" in notice for notice in result.notices)
    assert_holds(tmp_path / "out", range(1, 10))


def test_one_good_sample_among_many_bad_is_found_and_none_is_an_error(tmp_path):
    source = write_images(tmp_path / "photos", range(60))
    for path in source.rglob("*.png"):
        cut_short(path)
    with pytest.raises(DataError, match=r"Every sample would be skipped.*\.png"):
        convert(source, tmp_path / "out", on_error="skip")
    write_images(source, [57])
    assert len(convert(source, tmp_path / "out", on_error="skip").skipped) == 59
    assert_holds(tmp_path / "out", [57])


def test_a_lambda_transform_runs_in_workers_before_the_image_options(photos, tmp_path):
    convert(photos, tmp_path / "out", workers=2, shards=2, crop=4, transform=lambda s: {**s, "image": 255 - s["image"]})
    np.testing.assert_array_equal(shardkit.open(tmp_path / "out")[0]["image"], 255 - pixels_of(0)[2:6, 3:7])
    assert not workers_of()
    assert not verify(tmp_path / "out")[0].problems


def test_a_failing_transform_names_the_sample_and_is_never_skipped(photos, tmp_path):
    with pytest.raises(DataError, match=r"0\.png: transform= raised KeyError"):
        convert(photos, tmp_path / "out", transform=lambda sample: sample["absent"], on_error="skip")
    with pytest.raises(UsageError, match="returned None for every sample"):
        convert(photos, tmp_path / "out", transform=lambda sample: None)


def test_a_transform_that_cannot_be_pickled_is_explained(photos, tmp_path):
    lock = threading.Lock()
    with pytest.raises(UsageError, match=r"cannot be sent to a worker.*workers=1"):
        convert(photos, tmp_path / "out", workers=2, transform=lambda sample: lock and sample)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resise": 8}, "Did you mean 'resize'"),
        ({"shards": 0}, "--shards cannot be 0"),
        ({"shards": 2, "shard_size": "1MB"}, "cannot be used together"),
        ({"append": True, "overwrite": True}, "cannot be used together"),
        ({"workers": 1.5}, "--workers cannot be 1.5"),
        ({"backend": "spark!"}, "Choose from: .*loky"),
        ({"overwrite": "no"}, "overwrite= cannot be 'no'"),
        ({"transform": "flip"}, "Give a function"),
    ],
)
def test_wrong_options_are_refused(photos, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        convert(photos, tmp_path / "out", **options)
    assert contents(tmp_path) == {}


def test_native_thread_pools_are_capped_and_restored(tmp_path):
    def note_threads(sample):
        return {"threads": max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}

    with threadpoolctl.threadpool_limits(2):
        before = threadpoolctl.threadpool_info()
        for workers in (1, 2):
            convert([{"x": 0}] * 2, tmp_path / f"{workers}", workers=workers, transform=note_threads)
            assert list(shardkit.open(tmp_path / f"{workers}").column("threads")) == [1, 1]
        assert threadpoolctl.threadpool_info() == before


def test_an_enclosing_joblib_backend_gets_the_tasks(photos, tmp_path):
    class Elsewhere(joblib.parallel.ThreadingBackend):
        uses_threads = False
        submitted = 0

        def submit(self, func, callback=None):
            self.submitted += 1
            return super().submit(func, callback)

    backend = Elsewhere(nesting_level=0)
    with joblib.parallel_config(backend, n_jobs=2):
        shardkit.convert(photos, tmp_path / "there", shards=4)
    convert(photos, tmp_path / "here", shards=4)
    assert backend.submitted >= 4
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_tiny_samples_have_no_pax_headers_and_take_the_predicted_size(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((20_000, 30), np.float32)[:1000])
    predicted = convert(tmp_path / "x.npy", tmp_path / "out", dry_run=True).size
    size = convert(tmp_path / "x.npy", tmp_path / "out").size
    assert predicted == 1000 * 4 * 512 and 0 < size - predicted <= 3 * 512
    with tarfile.open(tmp_path / "out" / "shard-00000-of-00001.tar") as tar:
        assert all(member.type == tarfile.REGTYPE and not member.pax_headers for member in tar)


def test_views_of_one_large_array_are_stored_without_it(tmp_path):
    base = np.random.default_rng(0).random((20_000, 30), np.float32)
    sizes = [
        convert([{"x": row} for row in base[:count]], tmp_path / f"{count}", format="tfrecord").size
        for count in (200, 800)
    ]
    assert sizes[1] == pytest.approx(4 * sizes[0], rel=0.02) and sizes[1] < 800 * 300


class Blocks:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return {"x": np.full(1 << 20, number, np.uint8)}


def test_a_shard_is_never_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("shardkit.parallel.threads.MAX_WAITING_BYTES", 4 << 20)
    tracemalloc.start()
    try:
        result = convert(Blocks(96), tmp_path / "out", shards=1, workers=3, backend="threading")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < result.size / 3
    (tmp_path / "out" / "shard-00000-of-00001.tar").unlink()


@pytest.mark.parametrize("encode", ["raw", "jpeg"])
def test_the_size_of_a_video_is_foreseen_from_its_first_frames(tmp_path, encode):
    class Still(Video):
        path = "still.mp4"

        def expected_frames(self):
            return 200

        def frames(self):
            return ((float(frame), pixels_of(0)) for frame in range(200))

    options = {"encode": encode, "backend": "sequential"}
    planned = convert([{"video": Still()}], tmp_path / "out", dry_run=True, **options)
    assert planned.datasets[0].fields[0].shape == (200, 8, 10, 3)
    assert planned.size == pytest.approx(convert([{"video": Still()}], tmp_path / "out", **options).size, rel=0.1)


def test_a_thread_pool_that_is_imported_between_conversions_is_capped(tmp_path):
    script = """
import sys, shardkit, threadpoolctl
def note_threads(sample):
    return {"threads": max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}
for name in ("first", "second"):  # By the second, a conversion has nothing left to import.
    shardkit.convert([{"x": 0}], f"{sys.argv[1]}/{name}", workers=1)
import scipy.linalg
threadpoolctl.threadpool_limits(2)
shardkit.convert([{"x": 0}], f"{sys.argv[1]}/out", workers=1, transform=note_threads)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert list(shardkit.open(tmp_path / "out").column("threads")) == [1]
