import pickle

import numpy as np
import pytest

import shardkit
from shardkit import IOOptions, Loader, UsageError
from shardkit.formats import codecs
from shardkit.loader.building.transforming import TransformedJob
from shardkit.transforms import (
    CenterCrop,
    ColorJitter,
    Compose,
    GaussianBlur,
    RandomApply,
    RandomErasing,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    Views,
)

STRONG = Compose(
    [RandomResizedCrop(12), RandomFlip(), RandomApply([ColorJitter(0.4, 0.4)]), GaussianBlur(3), RandomErasing()]
)


def converted(path, samples, **options):
    shardkit.convert(samples, path, workers=1, **options)
    return shardkit.open(path)


def photo(number):
    return np.random.default_rng(number).integers(0, 256, (20 + number, 31, 3), np.uint8)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    samples = [{"image": photo(i), "label": i, "note": f"n{i}"} for i in range(10)]
    return converted(tmp_path_factory.mktemp("photos") / "out", samples, encode="jpeg", normalize="imagenet")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    samples = [{"image": photo(i), "mask": photo(i)[..., 0], "spots": np.ones((i, 2), np.int32)} for i in range(1, 7)]
    return converted(tmp_path_factory.mktemp("scenes") / "out", samples, image="image", points="spots")


def unchanged(sample, rng):
    return sample


def assert_same(first, second):
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("name", ["photos", "scenes"])
@pytest.mark.parametrize("before", [[], [RandomFlip(), Resize((18, 18))]])
def test_views_are_the_same_compiled_in_tasks_and_one_by_one(request, monkeypatch, name, before):
    dataset = request.getfixturevalue(name)
    transform = Compose([*before, Views(a=STRONG, b=STRONG, small=CenterCrop(5))])

    def batches(transform, **io):
        return list(Loader(dataset, 4, shuffle=True, transform=transform, io=IOOptions(**io)))

    expected = batches(lambda sample, rng: transform(sample, rng))
    assert_same(batches(Compose([unchanged, transform])), expected)
    assert not np.array_equal(expected[0]["a"], expected[0]["b"])
    assert expected[0]["small"].shape == (4, 5, 5, 3)
    monkeypatch.delattr(TransformedJob, "_transform")
    assert_same(batches(pickle.loads(pickle.dumps(transform)), threads=1), expected)
    monkeypatch.setattr("shardkit.transforms.plan.BYTES_AT_ONCE", 6000)
    assert_same(batches(transform, threads=3, resident=True), expected)


def test_each_view_is_a_normalised_image_and_the_rest_is_shared(photos):
    batch = next(iter(Loader(photos, 4, transform=Views(view1=STRONG, view2=Resize((8, 8))))))
    assert set(batch) == {"view1", "view2", "label", "note", "__index__"}
    assert batch["view1"].dtype == np.float32
    np.testing.assert_equal(batch["view1"], next(iter(Loader(photos, 4, transform=STRONG)))["image"])
    np.testing.assert_equal(batch["view2"], next(iter(Loader(photos, 4, transform=Resize((8, 8)))))["image"])


@pytest.mark.parametrize("view", [STRONG, Compose([unchanged, STRONG])])
def test_each_picture_is_decoded_once(photos, monkeypatch, view):
    decoded, decode = [], codecs.simplejpeg.decode_jpeg
    monkeypatch.setattr(codecs.simplejpeg, "decode_jpeg", lambda *a, **k: decoded.append(1) or decode(*a, **k))
    assert len(list(Loader(photos, 5, transform=Views(a=view, b=view, c=view)))) == 2
    assert len(decoded) == 10


def test_each_view_has_its_own_mask_and_points(scenes):
    views = Views(plain=Compose([]), mirrored=RandomFlip(p=1))
    batch = next(iter(Loader(scenes, 3, transform=views, ragged="list")))
    assert "mask" not in batch
    for at in range(3):
        np.testing.assert_equal(batch["plain"][at], photo(at + 1))
        np.testing.assert_equal(batch["mirrored_mask"][at], photo(at + 1)[:, ::-1, 0])
        assert batch["plain_spots"][at].tolist() == [[1, 1]] * (at + 1)
        assert batch["mirrored_spots"][at].tolist() == [[30, 1]] * (at + 1)
    assert isinstance(next(iter(Loader(scenes, 1, transform=views, ragged="list")))["plain_spots"], list)


def test_each_view_keeps_its_own_objects(tmp_path):
    sample = {"image": photo(0), "boxes": np.float32([[0, 0, 4, 4], [12, 8, 18, 12]]), "box_labels": np.array([5, 6])}
    dataset = converted(tmp_path, [sample] * 2, image="image", boxes="boxes")
    views = Views(whole=Compose([]), middle=CenterCrop((10, 11)))
    batch = next(iter(Loader(dataset, 2, transform=views)))
    assert batch["whole_box_labels"].tolist() == [[5, 6]] * 2
    assert batch["middle_box_labels"].tolist() == [[6]] * 2
    assert batch["middle_boxes"].tolist() == [[[2, 3, 8, 7]]] * 2
    unboxed = next(iter(Loader(dataset, 2, transform=views, fields=["image", "box_labels"])))
    assert unboxed["middle_box_labels"].tolist() == [[6]] * 2
    assert "middle_boxes" not in unboxed


def test_a_function_that_writes_into_its_sample_harms_no_other_view(scenes):
    def blacken(sample, rng):
        sample["image"][...] = 0
        return {**sample, "dark": True}

    views = Views(a=blacken, b=Compose([]))
    for transform in (views, lambda sample, rng: views(sample, rng)):
        batch = next(iter(Loader(scenes, 1, transform=transform)))
        assert not batch["a"].any()
        assert batch["a_dark"].tolist() == [True]
        np.testing.assert_equal(batch["b"][0], photo(1))


def test_a_short_clip_has_its_length_in_each_view(tmp_path):
    frames = np.arange(1, 4, dtype=np.uint8)[:, None, None, None] * np.ones((3, 4, 4, 3), np.uint8)
    clips = converted(tmp_path, [{"video": frames}], image="video", axes="thwc").clips(5)
    views = Views(forward=RandomFlip(), backward=lambda sample, rng: {**sample, "video": sample["video"][::-1]})
    batch = next(iter(Loader(clips, 1, transform=views, normalize=(0.5, 1))))
    assert batch["forward_length"].tolist() == batch["backward_length"].tolist() == [3]
    assert batch["backward"][0, :, 0, 0, 0] == pytest.approx([3 / 255 - 0.5, 2 / 255 - 0.5, 1 / 255 - 0.5, 0, 0])


def test_a_transform_sees_the_name_and_row_of_its_sample(photos):
    def named(sample, rng):
        return {**sample, "seen": sample.name, "row": sample.row}

    view = photos.select([7, 2, 5])
    transform = Compose([lambda sample, rng: dict(sample), Views(a=Resize((4, 4))), named])
    batch = next(iter(Loader(view, 3, transform=transform)))
    assert (batch["seen"], batch["row"].tolist()) == (view.names, [7, 2, 5])
    copy = pickle.loads(pickle.dumps(view[0]))
    assert (copy.name, copy.row) == (view.names[0], 7)
    assert b"ShardSet" not in pickle.dumps(view[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Views(), "a name and a transform"),
        (lambda: Views(a=RandomFlip), "takes transforms"),
        (lambda: Compose([Views(a=STRONG), unchanged, RandomFlip()]), "RandomFlip cannot follow Views"),
        (lambda: Views(label=STRONG), "would replace the field 'label'"),
        (lambda: Compose([lambda sample, rng: {"label": 1}, Views(a=STRONG)]), "found no image"),
        (lambda: lambda sample, rng: None, r"use select\(\)"),
    ],
)
def test_what_cannot_work_is_refused(photos, make, message):
    with pytest.raises(UsageError, match=message):
        list(Loader(photos, 2, transform=make()))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_field_that_a_view_changes_only_sometimes_is_right_in_every_sample(tmp_path, in_place):
    samples = [{"image": photo(0), "steering": np.array([n + 1.0]), "same": np.array([n])} for n in range(4)]

    def mirror_odd_rows(sample, rng):
        if sample.row % 2 and in_place:
            sample["steering"] *= -1
        elif sample.row % 2:
            sample["steering"] = -sample["steering"]
        return sample

    transform = Views(a=mirror_odd_rows, b=unchanged)
    (batch,) = Loader(converted(tmp_path / "out", samples, image="image"), 4, transform=transform)
    assert batch.keys() == {"a", "b", "steering", "a_steering", "same", "__index__"}
    assert (batch["steering"][:, 0].tolist(), batch["a_steering"][:, 0].tolist()) == ([1, 2, 3, 4], [1, -2, 3, -4])


@pytest.fixture(scope="module")
def drives(tmp_path_factory):
    samples = [{"image": photo(0), "steering": n + 1.0} for n in range(4)]
    return converted(tmp_path_factory.mktemp("drives") / "out", samples, image="image")


def steer(rows, factor):
    return lambda sample, rng: {**sample, "steering": sample["steering"] * factor} if sample.row in rows else sample


@pytest.mark.parametrize(
    "wrap",
    [
        lambda views: views,
        lambda views: lambda sample, rng: views(sample, rng),
        lambda views: lambda sample, rng: {**views(sample, rng)},
        lambda views: RandomApply([views], p=1),
    ],
)
def test_a_field_changed_only_sometimes_is_right_wherever_views_are_called(drives, wrap):
    inner = Compose([steer({0, 1}, 10), Views(x=steer({1, 2}, -1))])
    views = Views(a=steer({1, 3}, -1), a_b=steer({0}, 2), nested=inner)
    (batch,) = Loader(drives, 4, transform=wrap(views))
    assert {key: value.tolist() for key, value in batch.items() if "steering" in key} == {
        "steering": [1, 2, 3, 4],
        "a_steering": [1, -2, 3, -4],
        "a_b_steering": [2, 2, 3, 4],
        "nested_steering": [10, 20, 3, 4],
        "nested_x_steering": [10, -20, -3, 4],
    }


def test_dropping_the_shared_value_of_a_field_changed_only_sometimes_is_refused(drives):
    def drop(sample, rng):
        return {key: value for key, value in sample.items() if key != "steering"}

    with pytest.raises(UsageError, match="changes 'steering' in only some samples"):
        list(Loader(drives, 4, transform=Compose([Views(a=steer({1}, -1)), drop])))


def test_views_can_be_made_at_conversion(photos, tmp_path):
    made = converted(tmp_path, photos, transform=Views(small=CenterCrop(9), mirrored=RandomFlip(p=1)))
    assert made[3]["small"].shape == (9, 9, 3)
    np.testing.assert_equal(made[3]["mirrored"], photos[3]["image"][:, ::-1])
