"""Transforms in the Loader: compiled for many samples at once, they give what they give one sample at a time."""

import tracemalloc

import numpy as np
import pytest

import shardkit
from shardkit import UsageError
from shardkit.kernels.pixels import warp
from shardkit.loader.loader import Loader
from shardkit.loader.options import IOOptions
from shardkit.transforms import (
    CenterCrop,
    ColorJitter,
    Compose,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    RandomRot90,
    Resize,
)

COUNT = 14


def _photo(rng, row):
    size = rng.integers(9, 30, 2)
    points = rng.integers(0, 9, (2 + row % 3, 2))
    return {"image": rng.integers(0, 256, (*size, 3), "u1"), "mask": rng.integers(0, 9, size, "u1"), "points": points}


def _tile(rng, row):
    return {"image": rng.integers(0, 256, (12, 12, 1), "u1"), "points": rng.random(4, "f4") * 12, "text": f"n{row}"}


def _scan(rng, row):
    image = rng.random((5 + row % 4, 11, 13, 2), "f4")
    image[0, 0, 0] = np.nan if row % 5 == 0 else 0
    return {"image": image, "mask": rng.integers(0, 9, image.shape[:3], "u1")}


def _video(rng, row):
    return {"image": rng.integers(1, 256, (2 + row % 3, 10, 14, 3), "u1")}


def _partly_masked(rng, row):
    return {**_photo(rng, row), **({"mask": None} if row == 5 else {})}


SOURCES = {
    "photos": (_photo, {"points": "points"}),
    "jpegs": (_photo, {"points": "points", "encode": "jpeg", "normalize": "imagenet"}),
    "tiles": (_tile, {"points": "points", "tile": 5}),
    "scans": (_scan, {"axes": "dhwc"}),
    "videos": (_video, {"axes": "thwc"}),
    "partly_masked": (_partly_masked, {"points": "points"}),
}
VIEWS = {"clips": ("videos", lambda ds: ds.clips(3)), "patches": ("photos", lambda ds: ds.patches(12))}
RECIPES = {
    "padded": [RandomCrop(8, padding=3, fill=7, mask_fill=9), RandomFlip(pairs=[(0, 1)])],
    "resized": [RandomResizedCrop(8), RandomFlip(axes="hw"), ColorJitter(0.3), RandomRot90()],
    "chained": [RandomRot90(), Resize(7, "bicubic"), CenterCrop((9, 6)), RandomCrop((7, 7), 2, padding_mode="reflect")],
}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    made = {}
    for name, (make, options) in SOURCES.items():
        rng, out = np.random.default_rng(0), tmp_path_factory.mktemp(name) / "out"
        samples = [{**make(rng, row), "label": row % 3} for row in range(COUNT)]
        shardkit.convert(samples, out, image="image", workers=1, **options)
        made[name] = shardkit.open(out)
    return made | {name: view(made[source]) for name, (source, view) in VIEWS.items()}


def batches(dataset, transform, size=2):
    return list(Loader(dataset, size, shuffle=True, seed=4, transform=transform))


def step_by_step(steps):
    def transform(sample, rng):
        for step in steps:
            sample = step(sample, rng)
        return sample

    return transform


def assert_same(found, expected):
    assert [list(batch) for batch in found] == [list(batch) for batch in expected]
    for batch, other in zip(found, expected, strict=True):
        for name, values in batch.items():
            if name == "points":  # Step by step, they are rounded to float32 more often.
                np.testing.assert_allclose(values, other[name], atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(values, other[name], strict=True, err_msg=name)


def noting_a_draw(sample, rng):
    return Compose([lambda sample, rng: {**sample, "draw": rng.integers(1000)}])(sample, rng)


@pytest.mark.parametrize("name", [*SOURCES, *VIEWS])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("own_step_at", [None, 0, 1, 9])
def test_a_compose_equals_its_steps_one_by_one(datasets, name, recipe, own_step_at):
    steps = list(RECIPES[recipe])
    if own_step_at is not None:
        steps.insert(own_step_at, noting_a_draw)
    assert_same(batches(datasets[name], Compose(steps)), batches(datasets[name], step_by_step(steps)))


@pytest.mark.parametrize("name", ["jpegs", "scans"])
def test_the_twins_give_the_same_batches(datasets, name, monkeypatch):
    transform = Compose([*RECIPES["resized"], noting_a_draw, Resize((4, 5, 6) if name == "scans" else 5)])
    expected = batches(datasets[name], transform)
    monkeypatch.setattr("shardkit.kernels.compiled", None)
    assert_same(batches(datasets[name], transform), expected)


@pytest.mark.parametrize("own_steps", [[], [noting_a_draw]])
def test_a_run_of_geometry_is_one_kernel_call_for_a_task(datasets, monkeypatch, own_steps):
    counts = []
    monkeypatch.setattr("shardkit.pixels.resize.warp", lambda *given: counts.append(len(given[0])) or warp.warp(*given))
    batches(datasets["tiles"], Compose([*own_steps, RandomResizedCrop(8), Compose([RandomFlip(), RandomRot90()])]), 99)
    assert counts == [COUNT]


def _enlarged(sample, rng):
    return {**sample, "image": np.full((1024, 1024, 4), sample["image"][0, 0, 0])}


@pytest.mark.parametrize(
    "steps",
    [
        [_enlarged, RandomCrop(8)],
        [Resize(2048, "nearest"), lambda sample, rng: sample, RandomCrop(8)],
        [Resize(2048, "nearest"), Resize(8, "nearest")],
    ],
)
def test_samples_that_are_large_on_the_way_are_not_all_held_at_once(tmp_path, steps):
    samples = [{"image": np.full((4, 4, 1), level, "u1"), "points": np.full(2, level, "f4")} for level in range(40)]
    shardkit.convert(samples, tmp_path / "out", image="image", axes="hwc", points="points", workers=1)
    whole = Compose(steps)
    (expected,) = Loader(tmp_path / "out", 40, transform=lambda sample, rng: whole(sample, rng))
    tracemalloc.start()
    try:
        (batch,) = Loader(tmp_path / "out", 40, transform=whole, io=IOOptions(threads=1))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 << 20  # All forty take 160 MiB.
    assert batch["image"][:, 0, 0, 0].tolist() == list(range(40))
    np.testing.assert_array_equal(batch["points"], expected["points"])


def test_windows_of_volumes_are_refused_by_name(tmp_path):
    shardkit.convert(
        [{"image": np.ones((3, 5, 5, 1), "u1")}] * 4, tmp_path / "out", image="image", axes="dhwc", workers=1
    )
    with pytest.raises(UsageError, match=r"RandomFlip needs 'image'.*\(2, 3, 5, 5, 1\)"):
        list(Loader(shardkit.open(tmp_path / "out").windows(2), 2, transform=RandomFlip()))


def test_a_turned_volume_alone_in_its_batch_gets_no_length(tmp_path):
    samples = [{"image": np.ones((3, 5, 5, 1), "u1")}] * 16
    shardkit.convert(samples, tmp_path / "out", image="image", axes="dhwc", workers=1)
    found = list(Loader(tmp_path / "out", 1, transform=RandomRot90("dh")))
    assert {batch["image"].shape[1] for batch in found} == {3, 5}
    assert {tuple(batch) for batch in found} == {("image", "__index__")}


def test_a_subclass_with_its_own_call_is_called(datasets):
    class Noting(RandomFlip):
        def __call__(self, sample, rng):
            return {**super().__call__(sample, rng), "noted": 1}

    assert all("noted" in batch for batch in batches(datasets["tiles"], Compose([Noting()])))


def test_a_function_may_fill_one_array_again_and_again(datasets):
    buffer = np.empty((12, 12, 1), np.uint8)

    def halved(sample, rng):
        return {**sample, "image": np.floor_divide(sample["image"], 2, out=buffer)}

    (batch,), (plain,) = (batches(datasets["tiles"], each, 99) for each in (Compose([halved, RandomFlip(0)]), None))
    np.testing.assert_array_equal(batch["image"], plain["image"] // 2)


def test_a_sample_that_a_step_refuses_fails_in_its_own_turn(tmp_path):
    samples = [{"image": np.zeros((3 if row == 21 else 6, 6, 1), np.uint8)} for row in range(24)]
    shardkit.convert(samples, tmp_path / "out", image="image", workers=1)
    delivered = []
    with pytest.raises(UsageError, match=r"cannot cut \(5, 5\) from a sample of size \(3, 6\)"):
        delivered.extend(Loader(tmp_path / "out", 1, transform=RandomCrop(5)))
    assert len(delivered) == 21


def test_windows_of_pictures_are_transformed_as_clips_and_those_of_videos_are_refused(datasets, tmp_path):
    windows, steps = datasets["tiles"].windows(2), RECIPES["resized"]
    assert_same(batches(windows, Compose(steps)), batches(windows, step_by_step(steps)))
    videos = [{"image": np.ones((2, 4, 4, 3), np.uint8)}] * 3
    shardkit.convert(videos, tmp_path / "out", image="image", axes="thwc", workers=1)
    with pytest.raises(UsageError, match="channels last"):
        batches(shardkit.open(tmp_path / "out").windows(2), RandomFlip())


def frames(chosen):
    return lambda sample, rng: {**sample, **{name: sample[name][chosen] for name in ("video", "mask")}}


def brighter(sample, rng):
    return {**sample, "video": sample["video"] + np.uint8(5)}


@pytest.mark.parametrize(
    ("steps", "levels", "ids"),
    [
        ([frames([3, 1, 2, 4, 5, 6, 7, 7])], [0, 20, 30], [0, 2, 3]),
        ([brighter], [15, 25, 35], [1, 2, 3]),
        ([brighter, frames(slice(None, None, -1))], [35, 25, 15], [3, 2, 1]),
        ([brighter, frames(slice(None, None, 2))], [15, 35], [1, 3]),
        ([frames([7, 2, 6, 1])], [30, 20], [3, 2]),
        ([frames([1, 1, 2, 2])], [20, 20, 30, 30], [2, 2, 3, 3]),
        ([CenterCrop(3, fill=9), frames([5, 2, 1]), CenterCrop(1)], [30, 20], [3, 2]),
    ],
)
def test_a_short_clip_keeps_its_real_frames_first(tmp_path, steps, levels, ids):
    video, mask = np.uint8([10, 20, 30]).reshape(3, 1, 1, 1), np.uint8([1, 2, 3]).reshape(3, 1, 1)
    options = {"image": "video", "axes": "thwc", "normalize": "0.5:0.5", "dtype": "uint8", "color": "keep"}
    shardkit.convert([{"video": video, "mask": mask}], tmp_path / "out", workers=1, **options)
    (batch,) = Loader(shardkit.open(tmp_path / "out").clips(8), 1, transform=Compose(steps))
    length, found = len(levels), batch["video"].ravel()
    assert batch["video_length"].tolist() == batch["mask_length"].tolist() == [length]
    np.testing.assert_allclose(found[:length], np.array(levels) / 127.5 - 1, atol=1e-6)
    assert not found[length:].any()
    assert batch["mask"].ravel()[:length].tolist() == ids
