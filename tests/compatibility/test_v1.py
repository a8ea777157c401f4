"""Datasets that the first release wrote."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import shardkit
from shardkit.tools.index import rebuild_indexes
from shardkit.tools.verify import verify
from tests.compatibility.make_v1 import CLASSES, COUNT, RECIPES, foreign_sample, sample
from tests.formats.samples import assert_same

V1 = Path(__file__).with_name("v1")
ENCODINGS = {"raw": "raw raw", "jpeg": "jpeg png", "original": "original original"}

pytestmark = pytest.mark.parametrize("container", ["tar", "tfrecord"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_value(container, recipe):
    dataset = shardkit.open(V1 / container / recipe)
    assert (list(dataset.names), dataset.classes) == (["0", "1"], CLASSES if recipe == "raw" else None)
    for row in range(COUNT):
        found, expected = dict(dataset[row]), sample(recipe, row)
        if recipe == "tiles":
            expected["volume"] = ((expected["volume"] / 255 - 0.5) / 0.25).astype(np.float16)
        if recipe == "jpeg":
            np.testing.assert_allclose(found.pop("image"), expected.pop("image").astype(int), atol=3)
        assert_same(found, expected)


@pytest.mark.parametrize("recipe", ENCODINGS)
def test_what_is_known_of_the_images(container, recipe):
    dataset = shardkit.open(V1 / container / recipe)
    image, mask = dataset.fields["image"], dataset.fields["mask"]
    assert (image.role, mask.role, f"{image.encoding} {mask.encoding}") == ("image", "mask", ENCODINGS[recipe])
    assert (image.normalization and image.normalization.mean) == ((0.485, 0.456, 0.406) if recipe == "jpeg" else None)
    pixels = np.concatenate([sample(recipe, row)["image"].reshape(-1, 3) for row in range(COUNT)]) / 255
    np.testing.assert_allclose(dataset.stats("image"), [pixels.mean(0), pixels.std(0)], atol=0.005)


def test_shards_indexed_in_place(container):
    assert_same(dict(shardkit.open(V1 / container / "foreign")[0]), foreign_sample(container))


def test_they_verify_and_their_indexes_can_be_rebuilt(container, tmp_path):
    assert [report.problems for report in verify(V1 / container)] == [[]] * (len(RECIPES) + 1)
    copy = shutil.copytree(V1 / container, tmp_path / "copy", ignore=shutil.ignore_patterns("index*"))
    rebuild_indexes(copy)
    for index in (V1 / container).glob("*/index*"):
        assert (copy / index.relative_to(V1 / container)).read_bytes() == index.read_bytes()
