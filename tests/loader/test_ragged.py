"""`ragged="list"`: every way of building a batch gives each sample in its own shape."""

import numpy as np
import pytest

import shardkit
from shardkit import UsageError
from shardkit.loader.loader import Loader
from shardkit.loader.options import IOOptions
from shardkit.transforms import Compose, RandomFlip, RandomRot90, Resize

SIZES = [(8, 6), (8, 6), (5, 9), (160, 150), (7, 7), (6, 8), (9, 4)]
RAGGED = ("image", "mask", "tokens", "table", "marks")


def write_ragged(path, **options):
    rng = np.random.default_rng(0)
    samples = [
        {
            "image": rng.integers(0, 256, (*size, 3), np.uint8),
            "mask": rng.integers(0, 4, size, np.uint8),
            "tokens": np.arange(row // 2, dtype=np.int32),
            "marks": rng.uniform(0, 4, (row % 3, 2)).astype(np.float32),
            "fixed": np.full(500, row, np.float32),
            **({"table": rng.random((row, row + 1))} if row % 3 else {}),
        }
        for row, size in enumerate(SIZES)
    ]
    shardkit.convert(samples, path, image="image", points="marks", workers=1, **options)
    return shardkit.open(path)


@pytest.fixture(scope="module", params=["raw", "png"])
def ragged(request, tmp_path_factory):
    return write_ragged(tmp_path_factory.mktemp("ragged") / "out", encode=request.param)


def unchanged(sample, rng):
    return sample


BUILT_IN = Compose([Resize(4), RandomFlip(1)])


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("transform", [None, unchanged, BUILT_IN, Compose([unchanged, BUILT_IN]), Resize((4, 4))])
def test_a_field_that_varies_is_a_list_of_the_samples_in_every_batch(ragged, transform, resident):
    options = {"transform": transform, "normalize": (0.5, 0.25), "io": IOOptions(resident=resident)}
    batches = list(Loader(ragged, 2, ragged="list", world_size=1, **options))
    assert [len(batch["__index__"]) for batch in batches] == [2, 2, 2, 1]
    for batch in batches:
        assert type(batch) is dict and batch.keys() == {*RAGGED, "fixed", "__index__"}
        assert {type(batch[name]) for name in RAGGED} == {list}
        assert batch["fixed"][:, 0].tolist() == batch["__index__"].tolist()
        for at, position in enumerate(batch["__index__"]):
            expected = (transform or unchanged)(ragged[position], np.random.default_rng(0))
            np.testing.assert_allclose(batch["image"][at], (expected["image"] / 255 - 0.5) / 0.25, atol=1e-5)
            np.testing.assert_array_equal(batch["mask"][at], expected["mask"].astype(np.int64), strict=True)
            for name in ("tokens", "table", "marks"):
                np.testing.assert_array_equal(batch[name][at], expected[name], strict=True)


@pytest.mark.parametrize("transform", [RandomRot90(), Compose([unchanged, RandomRot90()])])
def test_a_field_that_only_a_transform_makes_vary_is_a_list_where_it_does(tmp_path, transform):
    shardkit.convert(
        [{"image": np.zeros((4, 6, 3), np.uint8)}] * 24, tmp_path / "out", image="image", axes="hwc", workers=1
    )
    images = [batch["image"] for batch in Loader(tmp_path / "out", 2, ragged="list", transform=transform)]
    assert {(type(pair), pair[0].shape == pair[1].shape) for pair in images} == {(list, False), (np.ndarray, True)}


def test_worker_processes_give_the_same_lists(tmp_path):
    dataset = write_ragged(tmp_path / "out")
    options = {"ragged": "list", "normalize": "imagenet", "transform": RandomFlip(), "shuffle": True}
    threads, processes = (Loader(dataset, 2, io=IOOptions(processes=count), **options) for count in (0, 1))
    np.testing.assert_equal([*processes, *processes], [*threads, *threads])


def test_padding_refuses_different_sizes_and_names_the_way_out(ragged):
    with pytest.raises(UsageError, match='ragged="list"'):
        list(Loader(ragged, 4))
    with pytest.raises(UsageError, match="ragged"):
        Loader(ragged, 4, ragged="lists")


@pytest.mark.parametrize("transform", [None, unchanged, RandomFlip()])
def test_listed_clips_keep_their_lengths_and_their_padding_zero(tmp_path, transform):
    videos = [{"video": np.ones((3 + row, 10 + row, 12, 3), np.uint8)} for row in range(3)]
    shardkit.convert(videos, tmp_path / "out", image="video", axes="thwc", workers=1)
    (batch,) = Loader(
        shardkit.open(tmp_path / "out").clips(4), 9, ragged="list", normalize="imagenet", transform=transform
    )
    assert [clip.shape[:2] for clip in batch["video"]] == [(4, 10), (4, 11), (4, 12), (4, 12)]
    assert [clip.any(axis=(1, 2, 3)).sum() for clip in batch["video"]] == batch["video_length"].tolist() == [3, 4, 4, 1]
