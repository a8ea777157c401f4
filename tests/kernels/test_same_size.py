"""The affine, blur and erase kernels, which keep each image's size."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shardkit.kernels import _compiled
from shardkit.kernels.pixels.affine import IDENTITY, TAPS, affine
from shardkit.kernels.pixels.blur import blur
from shardkit.kernels.pixels.erase import erase
from shardkit.kernels.pixels.images import Images, paired

pytestmark = pytest.mark.usefixtures("level")
sizes = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(0, 20) | st.just(131)), min_size=2, max_size=2
)
images = st.tuples(sizes, st.sampled_from([3, 1, 2, 5]), st.sampled_from(["u1", "u2", "f4", "f2", "i2", "f8"]))
few = settings(max_examples=40)


def noise(sizes, channels, dtype, seed=0):
    images = Images.empty(np.array(sizes), channels, np.dtype(dtype))
    images.values[:] = np.random.default_rng(seed).integers(0, 2**16 if dtype == "u2" else 256, len(images.values))
    return images


def check_against_twin(kernel, form, rows, in_place):
    source, found, expected = (noise(*form, seed) for seed in range(3))
    kernel(source, rows, found)
    with patch("shardkit.kernels.compiled", None):
        kernel(source, rows, expected)
    np.testing.assert_array_equal(found.values, expected.values)
    if in_place:
        kernel(source, rows, source)
        np.testing.assert_array_equal(source.values, expected.values)


@few
@given(images, st.sampled_from(list(TAPS)), st.integers(0, 99), st.sampled_from([0, 0.5, 1e300, np.inf, np.nan]))
def test_affine_equals_its_twin(form, filter, seed, shift):
    matrices = IDENTITY + np.random.default_rng(seed).normal(0, (0.4, 0.4, 2), (2, 2, 3)) * [[[1]], [[0]]]
    matrices[1, seed % 2, seed % 3] += shift
    check_against_twin(partial(affine, filter=filter, fill=range(form[1])), form, matrices, in_place=False)


@pytest.mark.parametrize("filter", TAPS)
def test_affine_is_pillows(filter):
    source, target = noise([(1, 40, 150)], 3, "u1"), noise([(1, 40, 150)], 3, "u1")
    matrix = [0.875, 0.3125, -4.03125, -0.125, 1.0625, 5.015625]  # Exact in Pillow's fixed point.
    affine(source, np.reshape(matrix, (1, 2, 3)), target, filter, (1, 2, 3))
    expected = Image.fromarray(source[0][0]).transform(
        (150, 40), Image.Transform.AFFINE, matrix, Image.Resampling[filter.upper()], fillcolor=(1, 2, 3)
    )
    assert np.abs(target[0][0] - np.asarray(expected, int)).max() <= (filter != "nearest")  # Pillow rounds down.


@few
@given(images, st.lists(st.integers(1, 12), min_size=4, max_size=4))
def test_blur_equals_its_twin(form, counts):
    weights = np.reshape([(np.arange(12) < count) / (np.arange(12) + 2.5) for count in counts], (2, 2, 12))
    check_against_twin(blur, form, weights, in_place=True)


@few
@given(images, st.sampled_from([1, 7]), st.integers(0, 2**32 - 1))
def test_erase_equals_its_twin(form, colours, seed):
    rng = np.random.default_rng(seed)
    first, last = np.sort(rng.integers(np.array(form[0])[:, 1:] + 1, size=(2, 2, 2)), axis=0)
    patches = np.column_stack([first, last - first, [seed, 0]])
    check_against_twin(partial(erase, palette=rng.integers(0, 99, (colours, form[1]))), form, patches, in_place=True)


SOUND = {
    "affine": (IDENTITY, np.zeros(3, np.uint8), 1, 2),
    "blur": (np.full((2, 2), 0.3, np.float32), 3, 1),
    "erase": (np.array([1, 1, 3, 3, 0]), np.zeros(3, np.uint8), 3, 1),
}


@pytest.mark.parametrize("kernel", SOUND)
@pytest.mark.parametrize(
    "change",
    [
        *({"starts": np.array([start])} for start in (-1, 1, 2**63 - 1)),
        *({"sizes": np.array([size])} for size in [(1, 4, 5), (-1, -4, 4), (2**30, 2**30, 16)]),
        {"values": np.zeros(47, np.uint8)},
    ],
)
def test_images_outside_their_arrays_are_refused(kernel, change):
    sound = noise([(1, 4, 4)], 3, "u1")
    wrong = replace(sound, **change)
    for source, target in ((wrong, sound), (sound, wrong)):
        with pytest.raises(ValueError, match="outside"):
            getattr(_compiled, kernel)(
                source.values, source.starts, target.values, target.starts, wrong.sizes, *SOUND[kernel]
            )


@pytest.mark.parametrize(
    ("kernel", "at", "wrong"),
    [
        *(("affine", *case) for case in [(0, np.eye(2)), (1, b""), (2, 0), (2, 3), (3, 3)]),
        *(
            ("blur", *case)
            for case in [(0, b""), (0, np.float32([np.nan, 1])), (0, np.float32([2, 1])), (1, 0), (2, -1)]
        ),
        *(("erase", 0, np.array([*patch, 0])) for patch in [(-1, 0, 1, 1), (0, 2, 1, 3), (2, 0, 2**63 - 1, 1), ()]),
        *(("erase", *case) for case in [(1, b"ab"), (2, 0), (3, 0)]),
    ],
)
def test_parameters_out_of_range_are_refused(kernel, at, wrong):
    arguments = paired(noise([(1, 4, 4)], 3, "u1"), noise([(1, 4, 4)], 3, "u1"), [0])
    getattr(_compiled, kernel)(*arguments, *SOUND[kernel])
    with pytest.raises(ValueError, match=r"no such|needs? |outside|weights"):
        getattr(_compiled, kernel)(*arguments, *SOUND[kernel][:at], wrong, *SOUND[kernel][at + 1 :])
