"""`batch_transform`, and MixUp and CutMix in it."""

import json
import pickle
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import shardkit
import shardkit.torch
from shardkit import IOOptions, Loader, LoaderError, UsageError
from shardkit.transforms import CutMix, MixUp, RandomFlip
from tests.loader.record_mixing import CASES, RECORDED, images_of


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Sample i is of class i. Its pixels and its mask all equal i. The last has no `grade`."""
    samples = [
        {
            "image": np.full((12, 10, 3), row, np.uint8),
            "mask": np.full((12, 10), row, np.uint8),
            "marks": np.ones((2, 2), np.float32),
            "label": f"class {row}",
            **({"grade": row % 2} if row < 6 else {}),
        }
        for row in range(7)
    ]
    path = tmp_path_factory.mktemp("plain") / "out"
    shardkit.convert(samples, path, image="image", axes="hwc", points="marks", label="label", workers=1)
    return shardkit.open(path)


def draws(dataset, **options):
    return Loader(dataset, 1, fields=["image"], batch_transform=lambda batch, rng: rng.random(), **options)


def test_draws_depend_on_seed_epoch_step_and_rank_alone(plain):
    loader = draws(plain)
    first, second = list(loader), list(loader)
    ranks = [draw for rank in range(2) for draw in draws(plain, seed=1, rank=rank, world_size=2)]
    assert len({*first, *second, *ranks}) == 7 + 7 + 8
    assert loader.stats.stages["batch_transform"] > 0
    for io in (IOOptions(threads=1), IOOptions(resident=True), IOOptions(processes=1)):
        assert list(draws(plain, io=io)) == first
    stopped = draws(plain)
    assert list(islice(stopped, 3)) == first[:3]
    resumed = pickle.loads(pickle.dumps(loader))
    resumed.load_state_dict(stopped.state_dict())
    assert [*resumed, *resumed] == first[3:] + second


def test_the_numpy_and_the_torch_loader_go_on_from_each_others_states(plain):
    def seen(batch, rng):
        return batch["__index__"].tolist(), batch["marks"].tolist(), rng.random()

    options = {"shuffle": True, "transform": RandomFlip(), "batch_transform": seen, "rank": 1, "world_size": 2}
    arrays, tensors, whole = (kind(plain, 1, **options) for kind in (Loader, shardkit.torch.Loader, Loader))
    found = list(islice(arrays, 1))
    tensors.load_state_dict(arrays.state_dict())
    found += islice(tensors, 2)
    arrays.load_state_dict(tensors.state_dict())
    assert [*found, *arrays] == list(whole)


def test_an_error_names_the_batch_which_is_then_still_to_come(plain):
    failures = [1]

    def fragile(batch, rng):
        if 4 in batch["__index__"] and failures:
            raise KeyError(failures.pop())
        return batch["__index__"].tolist()

    loader = Loader(plain, 2, batch_transform=fragile)
    with pytest.raises(LoaderError, match=r"batch_transform.*KeyError.*position 4"):
        list(loader)
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == [[4, 5], [6]]


@pytest.mark.parametrize(("case", "expected"), list(zip(CASES, json.loads(RECORDED.read_text()), strict=True)))
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_the_same_draws_give_torchvisions_values(case, expected, is_last, make):
    name, shape, labels, share, centre = case
    centres, images = dict(zip(shape[:-3:-1], centre, strict=False)), images_of(shape)
    rng = SimpleNamespace(beta=lambda a, b: share, integers=centres.get)
    batch = {"image": make(np.moveaxis(images, -3, -1) if is_last else images), "label": make(labels)}
    result = {"MixUp": MixUp, "CutMix": CutMix}[name](num_classes=3)(batch, rng)
    assert type(result["image"]) is type(result["label"]) is type(batch["image"])
    mixed, before = (np.asarray(some["image"]) for some in (result, batch))
    np.testing.assert_allclose((np.moveaxis(mixed, -1, -3) if is_last else mixed).ravel(), expected[0], rtol=1e-6)
    np.testing.assert_allclose(np.asarray(result["label"]).ravel(), np.float32(expected[1]), rtol=1e-6, strict=True)
    assert (np.moveaxis(before, -1, -3) if is_last else before).tolist() == images.tolist()


def test_the_share_is_drawn_from_beta_of_alpha():
    batch, rng = {"x": np.eye(2), "label": np.eye(2)}, np.random.default_rng(0)
    shares = [MixUp(alpha=0.2)(batch, rng)["x"][0, 0] for _ in range(1000)]
    assert np.var(shares) == pytest.approx(1 / (4 * (2 * 0.2 + 1)), rel=0.05)


@pytest.mark.parametrize("loader", [Loader, shardkit.torch.Loader])
@pytest.mark.parametrize(("mixer", "fields"), [(MixUp(), []), (CutMix(), ["mask"])])
def test_labels_and_masks_follow_the_pixels_and_fillers_stay_out(plain, loader, mixer, fields):
    options = {"fields": ["image", "label", *fields], "even_batches": True, "rank": 1, "world_size": 2}
    last = loader(plain.select(slice(None, None, -1)), 4, batch_transform=lambda b, rng: mixer({**b}, rng), **options)
    shares = []
    for (batch,) in [last] * 5:
        images, labels = np.asarray(batch["image"]), np.asarray(batch["label"])
        assert batch["__index__"].tolist() == [4, 5, 6, -1]
        np.testing.assert_allclose(labels @ np.arange(7), images.mean(axis=(1, 2, 3)), atol=1e-5)
        share = labels[0, 2]  # The classes are 2, 1 and 0, and the filler repeats the last.
        expected = share * np.eye(7)[[2, 1, 0, 0]] + (1 - share) * np.eye(7)[[0, 2, 1, 0]]
        np.testing.assert_allclose(labels, expected, atol=1e-6)
        for name in fields:
            assert (np.asarray(batch[name]) == images.max(axis=-1 if loader is Loader else 1)).all()
        shares.append(share)
    assert len(set(shares)) > 2


def test_a_filler_or_a_sample_without_a_label_is_nobodys_partner(plain):
    mixer = MixUp(num_classes=2, labels_getter="grade")
    (batch,) = Loader(plain, 7, fields=["image", "grade"], batch_transform=mixer)
    share = batch["grade"][0, 0]
    assert batch["image"][[0, 6], 0, 0, 0] == pytest.approx([5 * (1 - share), 6])
    batch = {"image": images_of((3, 1, 1, 1)), "label": np.arange(3), "__index__": np.array([8, 9, -1])}
    mixed = MixUp(num_classes=3)(batch, np.random.default_rng(0))
    assert (mixed["label"] > 0).tolist() == [[True, True, False], [True, True, False], [False, False, True]]


def test_masks_can_be_the_only_targets_and_clips_keep_all_real_frames(plain):
    (batch,) = Loader(plain, 7, fields=["image", "mask"], batch_transform=CutMix(alpha=100))
    assert (batch["mask"] == batch["image"][..., 0]).all() and set(batch["mask"][0].flat) == {0, 6}
    clips = {"video": images_of((3, 5, 2, 2, 3)), "video_length": np.array([2, 5, 3]), "label": np.eye(3)}
    assert MixUp()(clips, np.random.default_rng(0))["video_length"].tolist() == [3, 5, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_transform": MixUp(), "fields": ["image", "label", "mask"]}, "cannot mix 'mask'"),
        ({"batch_transform": CutMix()}, "cannot mix 'marks'"),
        (
            {
                "batch_transform": CutMix(),
                "transform": lambda s, rng: {**s, "depth": s["image"]},
                "fields": ["image", "label"],
            },
            "cannot mix 'depth'",
        ),
        ({"batch_transform": MixUp(), "fields": ["image"]}, "finds no labels"),
        ({"batch_transform": MixUp(), "fields": ["label"]}, "finds no image"),
        ({"batch_transform": MixUp(num_classes=3), "fields": ["image", "label"]}, "run from 0 to 6"),
        ({"batch_transform": MixUp(labels_getter="grade"), "fields": ["image", "grade"]}, "Give num_classes="),
        ({"transform": MixUp()}, "Pass it as batch_transform="),
        ({"batch_transform": RandomFlip()}, "Pass it as transform="),
        ({"batch_transform": MixUp}, "is the class MixUp"),
        ({"batch_transform": lambda batch, rng: None}, "returned None"),
    ],
)
def test_what_would_go_wrong_is_refused(plain, options, message):
    with pytest.raises(UsageError, match=message):
        list(Loader(plain, 7, **options))


def test_rows_of_class_ids_are_not_blended_as_amounts():
    batch, rng = {"image": np.zeros((2, 4, 4, 3), np.float32), "label": np.array([[0], [2]])}, np.random.default_rng(0)
    with pytest.raises(UsageError, match="cannot blend rows of class ids"):
        MixUp()(batch, rng)
    assert MixUp(num_classes=3)({**batch, "label": batch["label"][:, 0]}, rng)["label"][:, 1].tolist() == [0, 0]
    assert MixUp()({**batch, "label": batch["label"] * 1.0}, rng)["label"].sum() == pytest.approx(2)
