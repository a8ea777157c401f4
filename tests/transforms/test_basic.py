import colorsys
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from shardkit.errors import UsageError
from shardkit.formats.schema import Field, Normalization
from shardkit.kernels.pixels.warp import PADDINGS
from shardkit.read.sample import Sample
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

rng = np.random.default_rng
PHOTO = rng(0).integers(0, 256, (40, 60, 3), np.uint8)
PHOTO.flags.writeable = False
IDS = np.arange(40 * 60, dtype=np.uint16).reshape(40, 60)
GEOMETRIC = [
    Resize(80),
    Resize((25, 90)),
    CenterCrop(31),
    CenterCrop((45, 50)),
    RandomCrop((36, 56), padding=4),
    RandomCrop((44, 58), pad_if_needed=True),
    RandomResizedCrop((48, 64), scale=(0.5, 1)),
    RandomFlip(axes="hw"),
    RandomRot90(),
    Compose([RandomRot90(), RandomResizedCrop(64, scale=(0.6, 1)), RandomFlip()]),
]
ALL = [*GEOMETRIC, ColorJitter(0.4, 0.4, 0.4, 0.1)]


def described(**values):
    """A Sample from name=(value, role, axes)."""
    fields = {name: Field(name, "array", role=role, axes=axes) for name, (_, role, axes) in values.items()}
    return Sample({name: value for name, (value, _, _) in values.items()}, fields)


def image_after(transform, image=PHOTO, seed=0):
    return transform({"image": image}, rng(seed))["image"]


def distance(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).max()


@pytest.mark.parametrize(("size", "expected"), [(25, (25, 37)), ([25], (25, 37)), ((50, 20), (50, 20))])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_resize_equals_pillow(size, expected, interpolation):
    result = Resize(size, interpolation)({"image": PHOTO, "mask": IDS}, rng(0))
    smooth = PHOTO // 2 + 64  # no overshoot to clip between the two passes
    reference = Image.fromarray(smooth).resize(expected[::-1], Image.Resampling[interpolation.upper()])
    assert distance(image_after(Resize(size, interpolation), smooth), reference) <= 1
    nearest = Image.fromarray(IDS.astype(np.int32)).resize(expected[::-1], Image.Resampling.NEAREST)
    assert np.array_equal(result["mask"], nearest)


def test_center_crop_rounds_half_to_even_and_pads_right_and_down():
    assert np.array_equal(image_after(CenterCrop((37, 55))), PHOTO[2:39, 2:57])
    result = CenterCrop((43, 58), fill=(1, 2, 3), mask_fill=255)({"image": PHOTO, "mask": IDS}, rng(0))
    assert np.array_equal(result["image"][1:41], PHOTO[:, 1:59])
    assert (result["image"][[0, 41, 42]] == (1, 2, 3)).all()
    assert np.array_equal(result["mask"], np.pad(IDS[:, 1:59], [(1, 2), (0, 0)], constant_values=255))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_random_crop_gives_every_window_of_the_padded_image(mode):
    padded = np.pad(PHOTO, [(2, 0), (1, 2), (0, 0)], mode)
    windows = {padded[top : top + 40, left : left + 60].tobytes() for top in range(3) for left in range(4)}
    crop = RandomCrop((40, 60), padding=(1, 2, 2, 0), padding_mode=mode)
    assert {image_after(crop, seed=seed).tobytes() for seed in range(150)} == windows


def drawn_box(transform, seed):
    """The (left, top, right, bottom) that was cut, found from where two points went."""
    result = transform({"image": PHOTO, "points": np.array([[0.0, 0], [1, 1]])}, rng(seed))
    origin, unit = result["points"]
    corners = (np.array([[0, 0], result["image"].shape[1::-1]]) - origin) / (unit - origin)
    return result["image"], np.rint(corners).astype(int).ravel().tolist()


def test_random_resized_crop_equals_pillow_and_draws_as_asked():
    boxes = []
    for seed in range(400):
        image, box = drawn_box(RandomResizedCrop((24, 32), scale=(0.1, 0.3), ratio=(0.5, 2)), seed)
        assert distance(image, Image.fromarray(PHOTO).crop(box).resize((32, 24), Image.Resampling.BILINEAR)) <= 1
        boxes.append(box)
    left, top, right, bottom = np.array(boxes).T
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 60, 40)
    quartiles = [0, 25, 50, 75, 100]
    areas, ratios = (right - left) * (bottom - top) / 2400, np.log2((right - left) / (bottom - top))
    assert np.percentile(areas, quartiles) == pytest.approx([0.1, 0.15, 0.2, 0.25, 0.3], abs=0.02)
    assert np.percentile(ratios, quartiles) == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.15)


def test_random_resized_crop_falls_back_on_the_centre():
    assert drawn_box(RandomResizedCrop(8, scale=(1, 1), ratio=(1, 1)), 0)[1] == [10, 0, 50, 40]


@pytest.mark.parametrize("transform", GEOMETRIC, ids=repr)
@pytest.mark.parametrize("seed", range(6))
def test_image_mask_and_points_move_together(transform, seed):
    mask = np.zeros((40, 60), np.uint8)
    mask[14:20, 22:28] = 7
    sample = described(
        photo=(np.stack([mask * 30] * 3, axis=-1), "image", "hwc"),
        outline=(mask, "mask", "hw"),
        spot=(np.array([[25, 17]]), "points", None),
        flat=(np.float32([25, 17, 25, 17]), "points", None),
        mask=(IDS, None, None),
    )
    result = transform(sample, rng(seed))
    assert set(np.unique(result["outline"])) == {0, 7}
    for pixels, tolerance in ((result["photo"][..., 0], 0.1), (result["outline"], 0.6)):
        rows, columns = np.indices(pixels.shape) + 0.5
        centre = [np.average(columns, weights=pixels), np.average(rows, weights=pixels)]
        assert distance(result["spot"], [centre]) < tolerance
    assert distance(result["flat"], np.tile(result["spot"][0], 2)) < 1e-4
    assert result["flat"].dtype == np.float32
    assert result["mask"] is IDS  # the dataset gave it no role


def test_flips_swap_pairs_only_when_they_mirror():
    sample = {"image": PHOTO, "points": np.array([[10.0, 5], [20, 6], [15, 9]])}
    once = RandomFlip(1, pairs=[(0, 1)])(sample, rng(0))
    assert np.array_equal(once["image"], PHOTO[:, ::-1])
    assert once["image"].flags.c_contiguous
    assert once["points"].tolist() == [[40, 6], [50, 5], [45, 9]]
    assert RandomFlip(1, "hw", [(0, 1)])(sample, rng(0))["points"].tolist() == [[50, 35], [40, 34], [45, 31]]
    assert 40 < sum(image_after(RandomFlip(0.2), seed=seed) is not PHOTO for seed in range(300)) < 80


@pytest.mark.parametrize("transform", [RandomFlip(0), *GEOMETRIC])
@pytest.mark.parametrize("count", [0, 2])
def test_integer_points_come_out_as_one_type_whatever_is_drawn(transform, count):
    points = transform({"image": PHOTO, "points": np.ones((count, 2), int)}, rng(0))["points"]
    assert (points.dtype, points.shape) == (np.float32, (count, 2))


def test_arguments_may_be_numpy_values():
    flip = RandomFlip(np.float32(1), pairs=np.array([[0, 1]]))
    assert flip({"image": PHOTO, "points": np.array([1, 2, 3, 4])}, rng(0))["points"].tolist() == [57, 4, 59, 2]
    assert image_after(RandomCrop(np.array([44, 62]), padding=np.array([1, 2]))).shape == (44, 62, 3)
    assert image_after(ColorJitter(np.zeros(2))).max() == 0


@pytest.mark.parametrize("interpolation", ["bicubic", "lanczos"])
def test_colour_jitter_takes_floats_that_resizing_carried_out_of_range(interpolation):
    resized = image_after(Resize(57, interpolation), (PHOTO > 127).astype(float))
    assert resized.max() > 1
    assert distance(image_after(ColorJitter((0.5, 0.5)), resized), resized.clip(0, 1) / 2) < 1e-6


def test_volumes_are_flipped_turned_cropped_and_resized_with_their_masks():
    ids = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
    sample = described(scan=(ids[..., None].astype(np.float32), "image", "dhwc"), organs=(ids, "mask", "dhw"))

    def outcomes(transform):
        results = [transform(sample, rng(seed)) for seed in range(60)]
        assert all(np.array_equal(result["scan"][..., 0], result["organs"]) for result in results)
        return {repr(result["organs"].tolist()) for result in results}

    def listed(*arrays):
        return {repr(array.tolist()) for array in arrays}

    assert outcomes(RandomFlip(axes="dw")) == listed(ids, ids[::-1], ids[..., ::-1], ids[::-1, :, ::-1])
    assert outcomes(RandomRot90("dw")) == listed(*(np.rot90(ids, k, (0, 2)) for k in range(4)))
    assert outcomes(RandomCrop((3, 5, 6))) == listed(ids[:3], ids[1:])
    assert outcomes(CenterCrop(2)) == listed(ids[1:3, 2:4, 2:4])
    assert outcomes(Resize((8, 5, 12), "nearest")) == listed(ids.repeat(2, 0).repeat(2, 2))


@pytest.mark.parametrize("transform", ALL, ids=repr)
def test_the_frames_of_a_video_share_one_draw(transform):
    frames = [{"image": PHOTO // n, "mask": IDS // n, "points": np.float32([[n, 2]])} for n in (1, 2, 3)]
    video = {"video" if name == "image" else name: np.stack([frame[name] for frame in frames]) for name in frames[0]}
    result = transform(video, rng(3))
    for number, frame in enumerate(frames):
        for together, alone in zip(result.values(), transform(frame, rng(3)).values(), strict=True):
            assert np.array_equal(together[number], alone)


@pytest.mark.parametrize("transform", ALL, ids=repr)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float16])
def test_transforms_pickle_run_in_threads_and_leave_their_input_alone(transform, dtype):
    image = (PHOTO / 255 if dtype is np.float16 else PHOTO).astype(dtype)
    sample = described(
        image=(image, "image", "hwc"), points=(np.ones((2, 2)), "points", None), gap=(None, "mask", "hw")
    )
    before = pickle.dumps(dict(sample))
    copy = pickle.loads(pickle.dumps(transform))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: copy(sample, rng(seed)), range(12)))
    assert pickle.dumps(dict(sample)) == before
    for seed, result in enumerate(results):
        assert result.fields is sample.fields
        assert result["image"].dtype == dtype
        assert np.array_equal(result["image"], transform(sample, rng(seed))["image"])


def test_compose_restores_the_fields_after_a_step_that_returns_a_plain_dict():
    sample = described(photo=(PHOTO, "image", "hwc"))
    result = Compose([lambda sample, rng: {**sample, "mask": IDS}, RandomFlip(1)])(sample, rng(0))
    assert result.fields is sample.fields
    assert np.array_equal(result["photo"], PHOTO[:, ::-1])
    assert np.array_equal(result["mask"], IDS[:, ::-1])


@pytest.mark.parametrize(
    ("name", "enhancer"),
    [("brightness", ImageEnhance.Brightness), ("contrast", ImageEnhance.Contrast), ("saturation", ImageEnhance.Color)],
)
def test_colour_factors_equal_pillow_for_every_type(name, enhancer):
    jitter, expected = ColorJitter(**{name: (1.3, 1.3)}), enhancer(Image.fromarray(PHOTO)).enhance(1.3)
    assert np.array_equal(image_after(jitter), expected)
    assert distance(image_after(jitter, PHOTO / 255) * 255, expected) < 1.5
    assert distance(image_after(jitter, PHOTO.astype(np.uint16) * 257) / 257, expected) < 1.5
    grey = enhancer(Image.fromarray(PHOTO[..., 0])).enhance(1.3)
    assert np.array_equal(image_after(jitter, PHOTO[..., :1])[..., 0], grey)


@pytest.mark.parametrize("shift", [-0.2, 0.4])
def test_hue_turns_the_colour_wheel(shift):
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in PHOTO[0] / 255]
    expected = np.array([[colorsys.hsv_to_rgb((h + shift) % 1, s, v) for h, s, v in hsv]])
    assert distance(image_after(ColorJitter(hue=(shift, shift)), PHOTO[:1] / 255), expected) < 1e-9
    assert distance(image_after(ColorJitter(hue=(shift, shift)), PHOTO[:1]), expected * 255) < 12  # two 8-bit hues


def test_one_number_draws_a_factor_on_both_sides_of_one():
    levels = [image_after(ColorJitter(0.5), np.full((1, 1, 3), 100, np.uint8), seed)[0, 0, 0] for seed in range(200)]
    assert 50 <= min(levels) < 55 < 145 < max(levels) <= 150


def test_colour_jitter_refuses_normalised_pixels_but_not_deferred_ones():
    def sample(pixels, deferred):
        field = Field("image", "array", role="image", axes="hwc", normalization=Normalization(deferred=deferred))
        return Sample({"image": pixels}, {"image": field})

    with pytest.raises(UsageError, match=r"already normalised.*--dtype uint8 or --encode jpeg"):
        ColorJitter(0.1)(sample(PHOTO / 255, False), rng(0))
    assert ColorJitter((0, 0))(sample(PHOTO, True), rng(0))["image"].max() == 0


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: RandomFlip()(described(image=(PHOTO, None, None)), rng(0)), "Convert with --image"),
        (lambda: Resize(8)({"image": PHOTO, "mask": IDS[1:]}, rng(0)), "cannot move 'image'"),
        (lambda: Resize(8)({"image": PHOTO, "points": np.ones((2, 3))}, rng(0)), "x, y pairs"),
        (lambda: RandomFlip(1, pairs=[(0, 2)])({"image": PHOTO, "points": np.ones(4)}, rng(0)), "there are 2 points"),
        (lambda: image_after(Resize(8), Image.fromarray(PHOTO)), "NumPy array"),
        (lambda: image_after(RandomCrop(50)), "pad_if_needed"),
        (lambda: image_after(CenterCrop(50, fill=-1)), "cannot pad"),
        (lambda: image_after(Resize((4, 4, 4))), "no volume"),
        (lambda: image_after(RandomFlip(axes="d")), "no volume"),
        (lambda: image_after(ColorJitter(0.1), PHOTO - 1.0), "floats from 0 to 1"),
        (lambda: image_after(ColorJitter(hue=0.1), PHOTO[..., :2]), "grey or RGB"),
        (lambda: image_after(Compose([lambda sample, rng: None])), "must return the sample"),
        (lambda: Compose([RandomFlip]), "Compose takes"),
        (lambda: Resize(0), "size cannot"),
        (lambda: Resize(8, "cubic"), "Choose from"),
        (lambda: RandomResizedCrop(8, scale=(1, 0.5)), "scale cannot"),
        (lambda: RandomCrop(8, padding=(1, 2, 3)), "padding cannot"),
        (lambda: RandomFlip(2), "p cannot"),
        (lambda: RandomFlip(pairs=[(0, 1), (1, 2)]), "pairs cannot"),
        (lambda: RandomRot90("hh"), "axes cannot"),
        (lambda: ColorJitter(hue=0.6), "hue cannot"),
    ],
)
def test_misuse_is_explained(attempt, message):
    with pytest.raises(UsageError, match=message):
        attempt()


_sides = st.tuples(st.integers(1, 12), st.integers(1, 12))
_steps = st.one_of(
    st.builds(Resize, _sides | st.integers(1, 12), st.sampled_from(["bilinear", "lanczos", "nearest"])),
    st.builds(RandomResizedCrop, _sides),
    st.builds(CenterCrop, _sides, fill=st.integers(0, 9), mask_fill=st.integers(0, 9)),
    st.builds(RandomCrop, _sides, st.integers(0, 3), st.just(True), st.just(5), st.sampled_from(PADDINGS)),
    st.sampled_from([RandomFlip(axes="hw", pairs=[(0, 1)]), RandomRot90(), ColorJitter(0.5, 0.5)]),
)


@given(st.lists(_steps, min_size=2, max_size=5), st.sampled_from(["u1", "u4", "f4"]), st.integers(0, 99))
def test_steps_that_are_folded_together_equal_the_same_steps_apart(steps, dtype, seed):
    image = (PHOTO[:9, :11] / (255 if dtype == "f4" else 1)).astype(dtype)
    apart = sample = {"image": image, "mask": IDS[:9, :11], "points": np.float64([[1, 2], [8.5, 3]])}
    stream = rng(seed)
    for step in steps:
        apart = step(apart, stream)
    for name, values in Compose(steps)(sample, rng(seed)).items():
        np.testing.assert_array_equal(values, apart[name], strict=True)
