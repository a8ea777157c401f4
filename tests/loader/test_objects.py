"""Boxes and their rows follow transforms and patches, on every path that a sample can take."""

import numpy as np
import pytest

import shardkit
from shardkit import Loader
from shardkit.errors import UsageError
from shardkit.loader.options import IOOptions
from shardkit.read.read_plan import ReadPlan
from shardkit.transforms import (
    CenterCrop,
    ColorJitter,
    Compose,
    RandomAffine,
    RandomApply,
    RandomCrop,
    RandomFlip,
    RandomRot90,
    Resize,
)
from tests.objects import COUNTS, PER_BOX, assert_matches_its_image, converted, rows_of, sample_with, samples

RECIPES = {
    "crop": [RandomCrop(12, padding=4, mask_fill=255), RandomFlip(axes="hw")],
    "cut, then padded again": [CenterCrop(8), CenterCrop((24, 32))],
    "shifted": [RandomApply([RandomAffine(0, translate=(0.5, 0.5)), RandomCrop((24, 32), padding=16)], 0.8)],
    "resize and turn": [Resize((48, 64), "nearest"), RandomCrop(20), RandomRot90(), ColorJitter(0.1)],
}
OBJECTS = sum(COUNTS)
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("objects") / "out")


def unchanged(sample, rng):
    return sample


def delivered(dataset, batch_size=2, **options):
    return [row for batch in Loader(dataset, batch_size, **options) for row in rows_of(batch)]


def assert_right_with_some_dropped(rows, most=OBJECTS):
    assert 0 < sum(map(assert_matches_its_image, rows)) < most


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("ragged", ["pad", "list"])
def test_compiled_and_one_by_one_give_the_same_right_objects(dataset, recipe, ragged, monkeypatch):
    singly = delivered(dataset, transform=Compose([unchanged, *RECIPES[recipe]]), ragged=ragged)
    monkeypatch.delattr(ReadPlan, "samples")  # Only the path with Python for each sample needs it.
    compiled = delivered(dataset, transform=Compose(RECIPES[recipe]), ragged=ragged)
    assert_right_with_some_dropped(compiled)
    np.testing.assert_equal(compiled, singly)
    assert {row["boxes"].dtype.name for row in compiled + singly} == {"float32"}


@pytest.mark.parametrize("name", ["boxes", *PER_BOX])
@pytest.mark.parametrize("ragged", ["pad", "list"])
def test_a_field_drops_its_rows_without_the_others(dataset, name, ragged):
    for steps in (RECIPES["crop"], [unchanged, *RECIPES["crop"]]):
        rows = delivered(dataset, transform=Compose(steps), fields=["image", name], ragged=ragged)
        assert_right_with_some_dropped(rows)
        assert set(rows[0]) == {"image", name, "__index__"}
    patches = dataset.patches(12)
    assert_right_with_some_dropped(delivered(patches, fields=["image", name], ragged=ragged))
    np.testing.assert_equal(list(patches.column(name)), [patch[name] for patch in patches])


@pytest.mark.parametrize(
    "options", [{"io": IOOptions(resident=True)}, {"io": IOOptions(processes=1)}], ids=["resident", "processes"]
)
def test_other_ways_of_reading_agree(dataset, options):
    arguments = {"transform": Compose(RECIPES["crop"]), "fields": ["image", "box_labels", "instances"]}
    np.testing.assert_equal(delivered(dataset, **arguments, **options), delivered(dataset, **arguments))


@pytest.mark.parametrize("size", [12, (8, 40)])
def test_patches_keep_the_objects_that_they_show(dataset, size):
    patches = dataset.patches(size, grid=True)
    most = OBJECTS * len(patches) // len(dataset)
    assert_right_with_some_dropped(patches, most)
    for steps in (None, RECIPES["cut, then padded again"], [unchanged, RandomFlip()]):
        assert_right_with_some_dropped(delivered(patches, 5, transform=steps and Compose(steps)), most)


def test_direct_calls_take_stored_samples_and_plain_dicts(dataset):
    transform = Compose(RECIPES["cut, then padded again"])
    assert_right_with_some_dropped([transform(sample, RNG) for sample in dataset])
    sample = {"image": np.zeros((10, 20, 3), np.uint8), "boxes": [[0, 0, 5, 9], [4, 2, 30, 6]], "labels": [7, 8]}
    result = CenterCrop(10)(sample, RNG)
    assert (result["boxes"].tolist(), result["labels"]) == ([[0, 2, 10, 6]], [8])
    assert sample["labels"] == [7, 8]


def test_rounding_leaves_no_sliver_of_a_box_that_ends_where_a_crop_begins():
    sample = {"image": np.zeros((30, 30, 1), np.uint8), "boxes": np.float32([[0, 0, 30 / 7, 30]])}
    assert Compose([Resize(70), CenterCrop(50)])(sample, RNG)["boxes"].shape == (0, 4)


def test_a_mirror_swaps_keypoints_with_their_visibility():
    sample = {"image": np.zeros((10, 20, 3), np.uint8), "keypoints": np.float32([[[2, 3, 1], [0, 0, 0], [5, 6, 2]]])}
    assert RandomFlip(1, pairs=[(0, 1)])(sample, RNG)["keypoints"].tolist() == [[[0, 0, 0], [18, 3, 1], [15, 6, 2]]]


def test_a_function_that_loses_rows_or_inverts_boxes_is_refused(dataset):
    def lose_a_label(sample, rng):
        return {**sample, "box_labels": sample["box_labels"][1:]}

    with pytest.raises(UsageError, match="The sample '2' has 3 boxes in 'boxes', but 2 rows in 'box_labels'"):
        delivered(dataset, transform=Compose([lose_a_label, RandomFlip()]))
    with pytest.raises(UsageError, match=r"\[9, 1, 3, 4\] in 'boxes', which is inverted"):
        RandomFlip()({"image": np.zeros((10, 20, 3), np.uint8), "boxes": np.array([[9, 1, 3, 4]])}, RNG)


def test_equal_counts_still_get_lengths_and_absent_rows_stay_absent(tmp_path):
    source = [sample_with(3, seed) for seed in range(6)]
    del source[3]["instances"]
    dataset = converted(tmp_path / "out", source, boxes="boxes", fields="image,boxes,box_labels,instances")
    for options in ({"dataset": dataset, "transform": CenterCrop(8)}, {"dataset": dataset.patches(8)}):
        rows = delivered(**options)
        assert not rows[3]["instances_present"] and not len(rows[3].pop("instances"))
        assert_right_with_some_dropped(rows, 18)


def test_a_sample_without_objects_has_masks_of_its_own_size(tmp_path):
    source = [sample_with(2, 0), {"image": np.zeros((9, 9, 3), np.uint8), "boxes": [], "instances": []}]
    dataset = converted(tmp_path / "out", source, boxes="boxes", fields="image,boxes,instances")
    assert dataset[1]["instances"].shape == (0, 9, 9)
    assert list(map(assert_matches_its_image, delivered(dataset, transform=CenterCrop(40)))) == [2, 0]


def test_undeclared_boxes_stay_put_with_a_warning(tmp_path):
    source = [{"image": sample["image"], "bbox": np.reshape(sample["boxes"], (-1, 4)) * 1.0} for sample in samples()]
    dataset = converted(tmp_path / "out", source, image="image")
    with pytest.warns(UserWarning, match="'bbox' looks like boxes.* the transforms.* --boxes bbox "):
        rows = delivered(dataset, transform=RandomFlip(1))
    np.testing.assert_equal([row["bbox"] for row in rows], [sample["bbox"] for sample in source])
    with pytest.warns(UserWarning, match="'bbox' looks like boxes.* the patches"):
        dataset.patches(8)
    shardkit.convert(tmp_path / "out", tmp_path / "declared", boxes="bbox", workers=1)
    for row in delivered(tmp_path / "declared", transform=RandomFlip(1)):
        assert_matches_its_image({"image": row["image"], "boxes": row["bbox"]})


def test_rows_that_a_last_function_parts_from_their_boxes_get_a_warning(dataset):
    def first_only(sample, rng):
        return {**sample, "boxes": sample["boxes"][:1], "box_labels": sample["box_labels"][:1]}

    with pytest.warns(UserWarning, match="'area' does not have one row for each box"):
        delivered(dataset, transform=first_only)
    assert len(delivered(dataset, transform=first_only, fields=["image", "boxes", "box_labels"])) == len(dataset)


def test_the_advice_on_images_of_several_sizes_gives_lists(tmp_path):
    source = [{"image": np.full((7, width, 3), width, np.uint8)} for width in (5, 6)]
    result = shardkit.convert(source, tmp_path / "out", image="image", workers=1, progress=False)
    assert any('ragged="list"' in notice for notice in result.notices)
    [batch] = shardkit.Loader(tmp_path / "out", 2, ragged="list")
    assert [image.tolist() for image in batch["image"]] == [sample["image"].tolist() for sample in source]


def test_a_sample_that_lacks_its_image_is_named(tmp_path):
    dataset = converted(tmp_path / "out", [sample_with(1, 0), {**sample_with(0, 1), "image": None}], boxes="boxes")
    with pytest.raises(UsageError, match="'image', which the sample '1' lacks"):
        RandomFlip()(dataset[1], RNG)
