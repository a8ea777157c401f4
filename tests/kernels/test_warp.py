from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardkit.kernels.pixels.images import Images
from shardkit.kernels.pixels.warp import AXIS, FILTERED_TYPES, FILTERS, PADDINGS, identity_maps, warp

pytestmark = pytest.mark.usefixtures("level")


def noise(sizes, channels, dtype, seed=0):
    images, rng = Images.empty(np.array(sizes, np.int64), channels, np.dtype(dtype)), np.random.default_rng(seed)
    if images.values.dtype.kind in "fc":
        images.values[:] = rng.normal(0, 100, len(images.values))
    else:
        images.values.view(np.uint8)[:] = rng.integers(0, 256, images.values.nbytes)
    return images


def random_map(rng, filter):
    """A source's size, a map of it, and a target's size. Half are plain enough for the kernel's short cuts."""
    size = rng.integers(0, (4, 50, 50)) + (rng.random(3) < 0.97)
    is_plain, rescales = rng.random(2) < 0.5
    axes, lengths = [], []
    for source_axis in range(3) if is_plain or rng.random() < 0.5 else rng.permutation(3):
        first = rng.integers(size[source_axis] // 3 + 1)
        window = size[source_axis] - first - rng.integers(size[source_axis] // 3 + 1)
        corner, extent, scaled = 0, window, window
        if window and rescales and rng.random() < 0.9 and (source_axis or filter == "nearest"):
            scaled = rng.integers(1, 70 if source_axis else 5)
            if rng.random() < 0.5:
                corner, extent = rng.uniform(0.01, 0.5, 2) * window
        start = rng.integers(scaled // 3 + 1) if is_plain else rng.integers(-scaled - 3, scaled + 3)
        length = scaled - start if is_plain else rng.integers(2 * scaled + 5)
        placing = (start, 1) if rng.random() < 0.5 else (start + length - 1, -1)
        axes.append((source_axis, first, window, corner, extent, scaled, *placing))
        lengths.append(length)
    return size, axes, lengths


@given(st.data(), st.sampled_from(FILTERS), st.sampled_from(PADDINGS), st.integers(1, 5), st.integers(0, 2**32))
def test_warp_equals_its_twin(data, filter, padding, channels, seed):
    types = ["i1", "f2", ">i4", "i8", "c16"] if filter == "nearest" else FILTERED_TYPES
    dtype, rng = data.draw(st.sampled_from(["u1", *types])), np.random.default_rng(seed)
    sizes, maps, lengths = zip(*(random_map(rng, filter) for _ in range(4)), strict=True)
    source, maps, fill = noise(sizes, channels, dtype, seed), np.array(list(maps), AXIS), np.arange(channels) + 7
    found, expected = noise(lengths, channels, dtype, 1), noise(lengths, channels, dtype, 2)
    warp(source, maps, found, filter, padding, fill)
    with patch("shardkit.kernels.compiled", None):
        warp(source, maps, expected, filter, padding, fill)
    np.testing.assert_array_equal(found.values, expected.values)


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("size", [(3, 2), (33, 47), (150, 97)])
def test_filters_are_pillows(filter, size):
    source, target = noise([(1, 61, 400)], 1, np.float32), noise([(1, *size)], 1, np.float32)
    maps = identity_maps(source.sizes)
    maps["scaled"] = target.sizes
    warp(source, maps, target, filter)
    expected = Image.fromarray(source[0][0, ..., 0]).resize(size[::-1], Image.Resampling[filter.upper()])
    np.testing.assert_allclose(target[0][0, ..., 0], expected, atol=1e-3)


WILD = [-(2**63), -(2**31) - 1, -1, 0, 1, 2, 3, 9, 2**24 + 1, 2**31, 2**62, 2**63 - 1]


@pytest.mark.parametrize("filter", ["lanczos", "nearest"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", AXIS.names)
def test_no_number_in_a_map_reaches_outside_the_source(filter, padding, name):
    arena = np.full(3000, 200, np.uint8)
    source = Images.over(arena[1000:1240], np.array([[2, 5, 8]]), 3)
    source.values[:] = 50
    floats = [np.nan, np.inf, -np.inf, 5e-324, 1e300, 4.9999] if AXIS[name].kind == "f" else []
    refused = 0
    for axis in range(3):
        for number in WILD + floats:
            maps, target = identity_maps(source.sizes), noise([(2, 7, 6)], 3, np.uint8)
            maps["scaled"] = target.sizes
            maps[name][0, axis] = number
            try:
                warp(source, maps, target, filter, padding, 50)
            except ValueError:
                refused += 1
            else:
                assert (target.values == 50).all()
    assert refused >= 12


@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.parametrize(
    "change",
    [
        *({"starts": np.array([start])} for start in WILD if start),
        *({"sizes": np.array([size])} for size in [(1, 4, 5), (-1, -4, 4), (2**30, 2**30, 16), (0, 2**62, 4)]),
        {"starts": np.zeros(2, np.int64)},
        {"sizes": np.zeros((0, 3), np.int64)},
        {"channels": 1},
        {"values": np.zeros(48, np.float32)},
        {"values": np.zeros(97, np.uint8)[1:].view(np.uint16)},
    ],
)
def test_images_that_do_not_fit_their_arrays_are_refused(side, change):
    images = {name: noise([(1, 4, 4)], 3, np.uint16) for name in ("source", "target")}
    maps = identity_maps(images["source"].sizes)
    with pytest.raises(ValueError, match=r"outside|needs? |must have"):
        warp(maps=maps, filter="bilinear", **images | {side: replace(images[side], **change)})
