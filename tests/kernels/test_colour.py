from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from shardkit.kernels.pixels.colour import CHANGES, JITTERS, STEP, colour
from shardkit.kernels.pixels.images import Images

pytestmark = pytest.mark.usefixtures("level")
sizes = st.tuples(st.integers(0, 3), st.integers(1, 20), st.integers(1, 40))
amounts = st.floats(0, 2) | st.floats(0, 9) | st.floats(0)
steps = st.one_of(
    st.tuples(st.just(number), st.floats(-0.5, 0.5) if change == "hue" else amounts)
    for number, change in enumerate(CHANGES)
)


def noise(sizes, channels, seed=0):
    images = Images.empty(np.array(sizes), channels, np.dtype(np.uint8))
    images.values[:] = np.random.default_rng(seed).integers(0, 256, len(images.values))
    return images


@given(st.tuples(sizes, sizes), st.sampled_from([1, 3]), st.lists(steps, max_size=5), st.booleans(), st.integers(0, 99))
def test_colour_equals_its_twin(sizes, channels, steps, by_frame, seed):
    steps = np.array([steps, steps[::-1]], STEP)
    source, found, expected = (noise(sizes, channels, seed + number) for number in range(3))
    colour(source, steps, found, by_frame)
    with patch("shardkit.kernels.compiled", None):
        colour(source, steps, expected, by_frame)
    np.testing.assert_array_equal(found.values, expected.values)
    colour(source, steps, source, by_frame)
    np.testing.assert_array_equal(source.values, expected.values)


def test_hue_equals_its_twin_for_every_kind_of_colour():
    """A hue depends on the two channels' distances from the highest, and a saturation on the highest and lowest."""
    first, second = np.indices((256, 256), np.uint8)
    kinds = [np.full_like(first, 255), first, second], [first, second, second]
    pixels = np.stack([np.roll(np.stack(kind, -1), turn, -1) for kind in kinds for turn in range(3)])
    steps, found, expected = np.array([[(3, 0.1)]], STEP), Images.of(pixels.copy()), Images.of(pixels)
    colour(found, steps, found, by_frame=True)
    with patch("shardkit.kernels.compiled", None):
        colour(expected, steps, expected, by_frame=True)
    np.testing.assert_array_equal(found.values, expected.values)


def by_pillow(image, change, amount):
    if change != "hue":
        return getattr(ImageEnhance, {"saturation": "Color"}.get(change, change.title()))(image).enhance(amount)
    shifted = [(hue + int(amount * 255)) % 256 for hue in range(256)]
    return image.convert("HSV").point([*shifted, *range(256), *range(256)]).convert("RGB")


@pytest.mark.parametrize("change", [*JITTERS, "sharpness"])
@pytest.mark.parametrize("amount", [0, 0.37, 1.6])
def test_changes_are_pillows(change, amount):
    amount = (amount - 0.8) / 2 if change == "hue" else amount
    images = noise([(1, 200, 300)], 3)
    expected = np.asarray(by_pillow(Image.fromarray(images[0][0]), change, amount), int)
    colour(images, np.array([[(CHANGES.index(change), amount)]], STEP), images, by_frame=True)
    # Pillow's builds for Arm fuse a multiplication with an addition, which moves a rare value by one level.
    assert np.abs(images[0][0] - expected).max() <= 1
    assert (images[0][0] != expected).mean() < 0.02


@pytest.mark.parametrize(
    ("change", "amount", "arguments"),
    [
        ("posterize", 3, [3]),
        ("solarize", 0.7, [178.5]),
        ("solarize", 1, [255]),
        ("autocontrast", 0, []),
        ("equalize", 0, []),
    ],
)
@pytest.mark.parametrize("levels", [1, 3, 97, 256])
def test_tones_are_pillows(change, amount, arguments, levels):
    images = noise([(1, 50, 70)], 3)
    images.values[:] = images.values.astype(int) ** 2 * levels // 256**2 + (256 - levels) // 3
    expected = getattr(ImageOps, change)(Image.fromarray(images[0][0]), *arguments)
    colour(images, np.array([[(CHANGES.index(change), amount)]], STEP), images, by_frame=True)
    np.testing.assert_array_equal(images[0][0], expected)


@pytest.mark.parametrize(
    ("step", "change"),
    [
        *(
            (step, {})
            for step in [(-1, 1), (len(CHANGES), 1), (2**62, 1), (0, -1), (1, np.nan), (3, np.nan), (3, 1e30)]
        ),
        *(((0, 1), {"starts": np.array([start])}) for start in (-1, 1, 2**63 - 1)),
        *(((0, 1), {"sizes": np.array([size])}) for size in [(1, 4, 5), (-1, -4, 4), (2**30, 2**30, 16)]),
        ((0, 1), {"channels": 2}),
        ((0, 1), {"values": np.zeros(47, np.uint8)}),
        ((0, 1), {"values": np.zeros(48, np.uint16)}),
    ],
)
def test_numbers_out_of_range_are_refused(step, change):
    images = replace(noise([(1, 4, 4)], 3), **change)
    with pytest.raises(ValueError, match=r"no such|outside|grey or RGB|of bytes"):
        colour(images, np.array([[step]], STEP), images, by_frame=False)
