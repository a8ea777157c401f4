"""RandomApply and the strong augmentations. test_torchvision.py holds their values to torchvision's."""

import pickle
from enum import Enum

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardkit
from shardkit.errors import UsageError
from shardkit.formats.schema import Field, Normalization
from shardkit.kernels.draw import seeded_draws
from shardkit.read.sample import Sample
from shardkit.transforms import (
    CenterCrop,
    ColorJitter,
    Compose,
    GaussianBlur,
    RandAugment,
    RandomAffine,
    RandomApply,
    RandomCrop,
    RandomErasing,
    RandomFlip,
    RandomGrayscale,
    RandomResizedCrop,
    RandomRot90,
    Resize,
    TrivialAugmentWide,
)
from shardkit.transforms.base import as_run, segments
from tests.transforms.test_basic import IDS, PHOTO, described, distance, image_after, rng

MOVING = [
    RandomAffine(40, (0.2, 0.2), (0.8, 1.3), (-9, 9, -9, 9), "bilinear", fill=1, mask_fill=9),
    RandAugment(3, 15, interpolation="bicubic", mask_fill=9),
    TrivialAugmentWide(mask_fill=9),
]
NEW = [
    *MOVING,
    RandomGrayscale(0.5),
    GaussianBlur((3, 23)),
    RandomErasing(0.7),
    RandomErasing(0.7, value="random"),
    RandomApply([ColorJitter(0.4, 0.4, 0.4, 0.1), RandomAffine(30)]),
]
RELEASED = [
    Resize(7),
    CenterCrop((6, 13), fill=1),
    RandomCrop(8, 2, pad_if_needed=True, padding_mode="reflect"),
    RandomResizedCrop(9),
    RandomFlip(axes="hw", pairs=[(0, 1)]),
    RandomRot90(),
    ColorJitter(0.5, 0.5, 0.5),
]
_steps = st.recursive(
    st.sampled_from(NEW + RELEASED),
    lambda inner: st.builds(RandomApply, st.lists(inner, min_size=1, max_size=3), st.sampled_from([0.5, 0, 1])),
    max_leaves=4,
)


def one_by_one(step):
    """The same transform with nothing folded, and with RandomApply as a plain `if`."""
    if isinstance(step, RandomApply):
        return RandomApply(list(map(one_by_one, step.transforms)), step.p)
    return lambda sample, rng: step(sample, rng)


@settings(max_examples=40)
@given(st.lists(_steps, min_size=1, max_size=4), st.sampled_from(["u1", "u2", "f4"]), st.integers(0, 99))
def test_a_sample_comes_out_the_same_alone_and_among_others(steps, dtype, seed):
    assume(dtype != "f4" or "'random'" not in repr(steps))  # Such noise leaves the range that colours need.
    samples = [
        {
            "image": (PHOTO[:9, :width] / (255 if dtype == "f4" else 1)).astype(dtype),
            "mask": IDS[:9, :width],
            "points": np.float64([[1, 2], [8.5, np.nan]]),
            "boxes": np.float64([[1, 2, 6, 7], [0, 0, 1, 1]]),
            "box_labels": np.arange(2),
            "instances": np.stack([IDS[:9, :width] % 2 == 0] * 2),
        }
        for width in (11, 11, 9, 14, 10)
    ]
    draws, apart = seeded_draws(seed, np.arange(5)), Compose(map(one_by_one, steps))
    together = list(as_run(segments(Compose(steps))).apply(samples, draws))
    for slot, (sample, found, next_draw) in enumerate(zip(samples, together, draws.uniform(1), strict=True)):
        stream = rng([seed, slot])
        for name, values in apart(sample, stream).items():
            np.testing.assert_array_equal(found[name], values, strict=True, err_msg=name)
        assert next_draw == stream.random()


def test_loaders_agree_however_they_work(tmp_path):
    samples = [{"image": np.roll(PHOTO, at, 0), "mask": IDS, "points": np.float64([[at, 9]])} for at in range(12)]
    shardkit.convert(
        samples, tmp_path / "out", image="image", points="points", normalize="imagenet", dtype="uint8", workers=1
    )
    steps = [RandomResizedCrop(24), *NEW]

    def epoch(steps, batch_size, state=None, **io):
        loader = shardkit.Loader(
            tmp_path / "out", batch_size, shuffle=True, transform=Compose(steps), io=shardkit.IOOptions(**io)
        )
        if state:
            next(iter(loader))
            state = loader.state_dict()
            loader.load_state_dict(state)
        batches = list(loader)
        return {name: np.concatenate([batch[name] for batch in batches]) for name in samples[0]}

    expected = epoch(steps, 4, threads=1)
    for found in (epoch(steps, 3, threads=3), epoch(list(map(one_by_one, steps)), 4)):
        np.testing.assert_equal(found, expected)
    np.testing.assert_equal(epoch(steps, 4, state=True), {name: values[4:] for name, values in expected.items()})


@pytest.mark.parametrize("transform", NEW, ids=repr)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float16, np.float64])
def test_frames_share_a_draw_and_types_are_kept(transform, dtype):
    video = np.stack([PHOTO[:12, :16], PHOTO[:12, :16] // 2])
    video = (video / 255 if np.dtype(dtype).kind == "f" else video).astype(dtype)
    video.flags.writeable = False
    copy = pickle.loads(pickle.dumps(transform))
    assert as_run(segments(copy))
    for seed in range(6):
        together = copy({"video": video}, rng(seed))["video"]
        assert together.dtype == dtype
        np.testing.assert_array_equal(together, [image_after(transform, frame, seed) for frame in video])


@pytest.mark.parametrize("transform", [MOVING[0], GaussianBlur(5), RandomErasing(1, value=-7)], ids=repr)
def test_volumes_of_any_channels_change_slice_by_slice(transform):
    scan = rng(0).integers(-999, 999, (3, 12, 16, 5), np.int16)
    result = transform(described(scan=(scan, "image", "dhwc")), rng(0))["scan"]
    assert distance(result, scan) > 0
    assert distance(result, [image_after(transform, plane.astype(float)) for plane in scan]) <= 0.501


@pytest.mark.parametrize(
    "transform", [*MOVING[::2], RandAugment(1, 15, mask_fill=9), RandomApply(MOVING[:1])], ids=repr
)
def test_masks_points_boxes_and_instances_follow(transform):
    mask = np.zeros((100, 120), np.uint8)
    mask[44:56, 52:68] = 1
    sample = {"image": mask[..., None] * 200, "mask": mask, "instances": mask[None], "points": np.array([[60, 50]])}
    moved = 0
    for seed in range(30):
        result = transform({**sample, "boxes": np.array([[52, 44, 68, 56]])}, rng(seed))
        if (result["mask"] == 1).sum() < 100 or distance(result["points"], [[60, 50]]) > 30:
            continue
        rows, columns = np.nonzero(result["mask"] == 1)
        assert set(np.unique(result["mask"])) <= {0, 1, 9}
        np.testing.assert_array_equal(result["instances"][0], result["mask"] == 1)
        assert distance(result["points"], [[columns.mean() + 0.5, rows.mean() + 0.5]]) < 0.7
        assert distance(result["boxes"], [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]) < 2
        moved += 9 in result["mask"]
    assert moved >= 4


def test_a_box_that_leaves_the_picture_is_dropped_with_its_label():
    sample = {"image": PHOTO, "boxes": np.array([[0, 0, 4, 4], [28, 18, 32, 22]]), "box_labels": np.array([5, 6])}
    result = RandomAffine(0, scale=(2, 2))(sample, rng(0))
    assert (result["boxes"].tolist(), result["box_labels"].tolist()) == ([[26, 16, 34, 24]], [6])


def test_random_apply_takes_functions_and_leaves_no_mark_otherwise():
    transform = RandomApply([lambda sample, rng: {**sample, "seen": True}, RandomFlip(1)], p=0.3)
    results = [transform({"image": PHOTO}, rng(seed)) for seed in range(200)]
    assert 40 < sum("seen" in result for result in results) < 80
    assert all(np.array_equal(each["image"], PHOTO[:, :: -1 if "seen" in each else 1]) for each in results)


def test_a_crop_that_is_not_applied_need_not_fit():
    assert image_after(RandomApply([RandomCrop(500)], p=0)).shape == PHOTO.shape


def test_rand_augment_keeps_gaps_in_floats():
    image = PHOTO / 255
    image[20, 30] = np.nan
    assert all(np.isnan(image_after(TrivialAugmentWide(), image, seed)).mean() < 0.01 for seed in range(50))


def test_erasing_without_a_normalisation_is_in_stored_units():
    grey, erase = np.full_like(PHOTO, 9), {"p": 1, "scale": (0.5, 0.5), "ratio": (0.7, 0.7)}
    assert set(np.unique(image_after(RandomErasing(**erase, value=(1, 2, 3)), grey)[..., 2])) == {3, 9}
    assert len(np.unique(image_after(RandomErasing(**erase, value="random"), grey))) == 256


@pytest.mark.parametrize("form", [lambda step: step, one_by_one], ids=["compiled", "in a function"])
def test_erasing_gives_the_value_that_it_would_after_normalising(tmp_path, form):
    samples = [{"image": np.full((40, 60, 3), 255, np.uint8)}] * 4
    shardkit.convert(samples, tmp_path / "plain", image="image", workers=1)
    shardkit.convert(samples, tmp_path / "later", image="image", normalize="imagenet", dtype="uint8", workers=1)
    shardkit.convert(samples, tmp_path / "done", image="image", normalize="imagenet", workers=1)

    def erased(name, value, **options):
        transform = form(RandomErasing(1, (0.4, 0.5), (0.6, 0.8), value))
        pixels = next(iter(shardkit.Loader(tmp_path / name, 4, transform=transform, **options)))["image"].reshape(-1, 3)
        return pixels[(pixels != next(iter(shardkit.Loader(tmp_path / name, 1, **options)))["image"][0, 0, 0]).any(1)]

    for name, options in [
        ("later", {}),
        ("done", {}),
        ("plain", {"normalize": "imagenet"}),
        ("later", {"normalize": (0.2, 0.3)}),
    ]:
        assert np.abs(erased(name, 0, **options)).max() < 0.01
        assert np.abs(erased(name, (1, -0.5, 0.25), **options) - (1, -0.5, 0.25)).max() < 0.01
    noise = erased("later", "random")
    assert distance([noise.mean(0), noise.std(0)], [[0] * 3, [1] * 3]) < 0.07
    assert distance(np.corrcoef(noise.T), np.eye(3)) < 0.07
    for options in ({"normalize": False}, {"dtype": "stored"}):
        assert np.unique(erased("later", 7, **options)).tolist() == [7]


def normalised(deferred):
    constants = Normalization(0, 255, deferred=deferred)
    pixels = PHOTO if deferred else PHOTO / 255
    return Sample(
        {"image": pixels}, {"image": Field("image", "array", pixels.dtype.name, role="image", normalization=constants)}
    )


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: RandAugment()(normalised(False), rng(0)), "RandAugment cannot change 'image'.*already normalised"),
        (lambda: RandomApply([RandomGrayscale()], 0)(normalised(False), rng(0)), "RandomGrayscale cannot change"),
        (lambda: RandomErasing(value=128)(normalised(True), rng(0)), "where 0 is the mean colour"),
        (lambda: image_after(RandomErasing(value=0.5)), "a value of that type"),
        (lambda: image_after(RandomErasing(value=(1, 2))), "has 2 values"),
        (lambda: RandomErasing()({"image": PHOTO, "video": PHOTO[None, 1:]}, rng(0)), "differ in size"),
        (lambda: image_after(TrivialAugmentWide(), PHOTO[..., :2]), "grey or RGB"),
        (lambda: image_after(RandAugment(), PHOTO.astype(np.int16)), "unsigned integers"),
        (lambda: image_after(RandomGrayscale(1), PHOTO * 1.0), "floats from 0 to 1"),
        (lambda: image_after(RandomAffine(0, fill=256)), "cannot pad"),
        (lambda: RandomAffine(-1), "degrees cannot"),
        (lambda: RandomAffine(0, translate=(2, 0)), "translate cannot"),
        (lambda: RandomAffine(0, scale=(0, 1)), "scale cannot"),
        (lambda: RandomAffine(0, shear=(1, 2, 3)), "shear cannot"),
        (lambda: RandomAffine(0, center=3), "center cannot"),
        (lambda: RandomAffine(0, interpolation="lanczos"), "Choose from"),
        (lambda: GaussianBlur(4), "kernel_size cannot"),
        (lambda: GaussianBlur(3, 0), "sigma cannot"),
        (lambda: RandomErasing(value="mean"), "value cannot"),
        (lambda: RandomErasing(scale=(0, 2)), "scale cannot"),
        (lambda: RandAugment(magnitude=31), "from 0 to 30"),
        (lambda: TrivialAugmentWide(1), "num_magnitude_bins cannot"),
        (lambda: RandomApply(RandomFlip()), "takes a list"),
        (lambda: RandomApply([]), "takes a list"),
        (lambda: RandomApply([RandomFlip()], 2), "p cannot"),
    ],
)
def test_misuse_is_explained(attempt, message):
    with pytest.raises(UsageError, match=message):
        attempt()


def test_an_interpolation_can_be_a_member_of_an_enum():
    bicubic = Enum("InterpolationMode", {"BICUBIC": "bicubic"}).BICUBIC
    assert RandAugment(interpolation=bicubic) == RandAugment(interpolation="bicubic")
    assert RandomAffine(5, interpolation=bicubic) == RandomAffine(5, interpolation="bicubic")
