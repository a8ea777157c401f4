import json
import pickle
import time
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

import shardkit
from shardkit.torch import IOOptions, Loader
from tests.read.video_training import train_on_two_ranks
from tests.read.windows import converted, count_reads, rows_of, window_of

LENGTHS = (1, 4, 9, 3, 20, 8, 13)
SHUFFLES = (False, True, "blocks", "stored")
DEFERRED = {"normalize": "0.5:0.25", "dtype": "uint8"}


def videos(lengths=LENGTHS, side=8, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"video": rng.integers(1, 256, (length, side, side, 3), np.uint8), "label": row % 3}
        for row, length in enumerate(lengths)
    ]


def stored(path, samples, **options):
    return converted(path, samples, image="video", axes="thwc", **options)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("plain"), videos())


def starts_of(frames, length, stride, drop_last):
    """Step on until a window reaches the end."""
    for start in range(0, frames, stride):
        if start + length <= frames or not drop_last:
            yield start
        if start + length >= frames:
            return


def assert_cut_from(clip, wholes):
    """`wholes` maps source rows to whole samples."""
    whole, start, length = wholes[int(clip["video_row"])], int(clip["video_start"]), len(clip["video"])
    np.testing.assert_array_equal(clip["video"], window_of(whole["video"], [start], [length]), strict=True)
    assert clip["video_length"] == len(whole["video"][start : start + length])
    assert clip["label"] == whole["label"]


def places(clips):
    return [(int(clip["video_row"]), int(clip["video_start"])) for clip in clips]


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
@pytest.mark.parametrize("encode", ["raw", "jpeg", "png"])
def test_clips_equal_slices(tmp_path, container, encode):
    dataset = stored(tmp_path, videos(), format=container, encode=encode)
    wholes = list(dataset) if encode == "jpeg" else videos()
    clips = dataset.clips(4, stride=3)
    expected = [(row, start) for row, frames in enumerate(LENGTHS) for start in starts_of(frames, 4, 3, False)]
    for found in ([clips[at] for at in range(len(clips))], rows_of(Loader(clips, 5))):
        assert places(found) == expected
        for clip in found:
            assert_cut_from(clip, wholes)


@pytest.mark.parametrize("drop_last", [False, True])
def test_every_length_and_stride(plain, drop_last):
    for length in (1, 2, 4, 8, 20, 21):
        for stride in (None, 1, 3, 4, 9, 50):
            clips = plain.clips(length, stride, drop_last=drop_last)
            expected = [
                (row, start)
                for row, frames in enumerate(LENGTHS)
                for start in starts_of(frames, length, stride or length, drop_last)
            ]
            assert list(zip(clips.column("video_row"), clips.column("video_start"), strict=True)) == expected


def test_select_and_concat_above_and_below(plain, tmp_path):
    other = stored(tmp_path, videos(seed=1), format="tfrecord", encode="png")
    below = shardkit.concat([plain.select([4, 0]), other.select([2])]).clips(6)
    above = shardkit.concat([plain.clips(6).select(rows=[4, 0]), other.clips(6).select(rows=[2])])
    wholes = {**dict(enumerate(videos())), 2: videos(seed=1)[2]}
    expected = [(4, 0), (4, 6), (4, 12), (4, 18), (0, 0), (2, 0), (2, 6)]
    for view in (below, above, pickle.loads(pickle.dumps(below))):
        assert places(view) == expected
        assert places(view.select([6, 3, 3])) == [(2, 6), (4, 18), (4, 18)]
        for clip in [*view, *rows_of(Loader(view, 4, shuffle=True))]:
            assert_cut_from(clip, wholes)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("random", [False, True])
def test_ranks_share_the_same_clips_under_every_shuffle(plain, shuffle, random):
    clips, wholes = plain.clips(3, random=random), videos()
    loaders = [Loader(clips, 2, shuffle=shuffle, rank=rank, world_size=3) for rank in range(3)]
    found = [clip for loader in loaders for clip in rows_of(loader)]
    assert sorted(places(found)) == places(clips)
    for clip in found:
        assert_cut_from(clip, wholes)


def test_random_clips_differ_each_epoch_and_reach_every_start(plain):
    loader, wholes = Loader(plain.clips(6, random=True), 7), videos()
    epochs = [rows_of(loader) for _ in range(40)]
    assert places(epochs[0]) != places(epochs[1])
    for clip in epochs[1]:
        assert_cut_from(clip, wholes)
    starts = np.array([places(epoch) for epoch in epochs])[..., 1]
    assert [set(starts[:, row]) for row in (0, 1, 2, 5)] == [{0}, {0}, {0, 1, 2, 3}, {0, 1, 2}]
    assert places(rows_of(Loader(plain.clips(6, random=True), 7, seed=1))) != places(epochs[0])


def test_random_clips_take_a_stride_and_drop_short_videos(plain):
    loader = Loader(plain.clips(8, stride=4, random=True, drop_last=True), 4)
    found = {place for _ in range(30) for place in places(rows_of(loader))}
    assert found == {(2, 0), (4, 0), (4, 4), (4, 8), (4, 12), (5, 0), (6, 0), (6, 4)}


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_random_clips_are_the_same_after_resuming(plain, shuffle):
    unbroken, broken, resumed = (Loader(plain.clips(2, random=True), 2, shuffle=shuffle, seed=5) for _ in range(3))
    expected = [places(rows_of(unbroken)) for _ in range(3)]
    broken.set_epoch(1)
    begun = places(rows_of(islice(broken, 2)))
    resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
    assert [begun + places(rows_of(resumed)), places(rows_of(resumed))] == expected[1:]
    with pytest.raises(shardkit.UsageError, match="another sequence"):
        Loader(plain.clips(3, random=True), 2, shuffle=shuffle, seed=5).load_state_dict(broken.state_dict())


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
@pytest.mark.parametrize("encode", ["raw", "jpeg"])
def test_a_clip_reads_only_its_own_frames(tmp_path, monkeypatch, container, encode):
    frame = videos([1], side=32)[0]["video"]
    dataset = stored(tmp_path, [{"video": frame.repeat(100, axis=0)}], format=container, encode=encode, shards=1)
    reads = count_reads(monkeypatch)
    dataset[0]
    per_frame = reads.pop() / 100
    dataset.clips(16)[3]
    list(Loader(dataset.clips(16, random=True), 1))
    dataset.clips(16)[6]
    assert reads == [16 * per_frame, 16 * per_frame, 4 * per_frame]


def test_times_and_masks_are_cut_with_the_frames(tmp_path):
    (tmp_path / "frames/a").mkdir(parents=True)
    for number in range(11):
        Image.new("RGB", (8, 8), (number,) * 3).save(tmp_path / f"frames/a/{number}.png")
    clip = converted(tmp_path / "timed", tmp_path / "frames", frames=True, shards=1).clips(4)[2]
    assert clip["video_times"].tolist() == clip["video"][:, 0, 0, 0].tolist() == [8, 9, 10, 0]

    samples = [{"mask": sample["video"][..., 0] % 3, **sample} for sample in videos()]
    for clip in rows_of(Loader(stored(tmp_path / "masked", samples).clips(4), 3)):
        assert_cut_from(clip, samples)
        np.testing.assert_array_equal(clip["mask"], clip["video"][..., 0] % 3)
        assert clip["mask_length"] == clip["video_length"]


@pytest.mark.parametrize("options", [{}, DEFERRED, {"normalize": "0.5:0.25"}, {**DEFERRED, "encode": "png"}])
@pytest.mark.parametrize("transform", [None, lambda sample, rng: sample])
def test_padding_is_zero_and_has_its_length_beside_it(tmp_path, options, transform):
    dataset = stored(tmp_path, videos(), **options)
    wholes = [(sample["video"] / 255 - 0.5) / 0.25 if options else sample["video"] for sample in videos()]
    for view, size in ((dataset, 20), (dataset.clips(32), 32)):
        (batch,) = Loader(view, 7, fields=["video"], transform=transform)
        assert batch["video_length"].tolist() == list(LENGTHS)
        for found, whole in zip(batch["video"].movedim(2, -1).numpy(), wholes, strict=True):
            np.testing.assert_allclose(found, window_of(whole, [0], [size]), atol=2e-3)
            assert not found[len(whole) :].any()


@pytest.mark.parametrize("times", [2.5, "noon"])
def test_one_value_named_video_times_is_not_cut(tmp_path, times):
    clips = stored(tmp_path, [{**sample, "video_times": times} for sample in videos([6, 6])]).clips(4)
    assert clips.fields["video_times"].shape == ()
    assert list(next(iter(Loader(clips, 4)))["video_times"]) == [times] * 4


def test_a_column_named_video_length_does_not_erase_frames(tmp_path):
    samples = [{**sample, "video_length": 2} for sample in videos([6, 6])]
    dataset = stored(tmp_path, samples, **DEFERRED)
    for found, sample in zip(rows_of(Loader(dataset, 2)), samples, strict=True):
        np.testing.assert_allclose(found["video"], (sample["video"] / 255 - 0.5) / 0.25, atol=1e-5)
    with pytest.raises(shardkit.UsageError, match="adds a field 'video_length'"):
        dataset.clips(2)


@pytest.mark.parametrize(("budget", "held"), [(0.1, 2), (3.5, 3)])
def test_prefetch_is_bounded_in_bytes(tmp_path, monkeypatch, budget, held):
    size = 20 * 32 * 32 * 3
    dataset, reads = stored(tmp_path, videos([20] * 12, side=32)), count_reads(monkeypatch)
    loader = Loader(dataset, 1, fields=["video"], io=IOOptions(memory=int(budget * size), threads=8))
    for done, _ in enumerate(loader):
        while sum(reads) < min(done + held, 12) * size:
            time.sleep(0.001)
        time.sleep(0.02)  # A chance to overshoot.
        assert sum(reads) == min(done + held, 12) * size


def test_wrong_requests_are_refused(plain, tmp_path):
    for make, message in [
        (lambda: plain.clips(0), "clip length"),
        (lambda: plain.clips(4, stride=0), "stride"),
        (lambda: plain.clips(4).clips(2), "cut again"),
        (lambda: plain.clips(4).stats(), "before clips"),
        (lambda: plain.patches(4), "use clips"),
        (lambda: Loader(plain.clips(99, drop_last=True), 1), "no samples"),
        (lambda: converted(tmp_path, [{"x": 1}, {"x": 2}]).clips(2), "needs a video"),
    ]:
        with pytest.raises(shardkit.UsageError, match=message):
            make()


def test_two_ranks_finish_an_epoch_of_very_unequal_videos(tmp_path):
    lengths = (3, 1000, 17, 16, 250, 33, 64)
    stored(tmp_path / "videos", videos(lengths), **DEFERRED)
    first, second = train_on_two_ranks(tmp_path / "videos", tmp_path)
    assert len(first["seen"]) == len(second["seen"]) == 4
    assert sorted(seen for seen in first["seen"] + second["seen"] if seen[0] >= 0) == list(enumerate(lengths))
    for name, weights in first["after"].items():
        assert torch.equal(weights, second["after"][name])
        assert weights.isfinite().all()
    assert not torch.equal(first["after"]["head.weight"], first["before"]["head.weight"])
