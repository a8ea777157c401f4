"""Image options from files on disk to what `shardkit.open` gives."""

import numpy as np
import pytest
from PIL import Image

import shardkit
from shardkit.errors import BadSampleError
from tests.pictures import mean_error, palette_image, photo, resized_and_cropped, saved, tiff


@pytest.fixture
def pairs(tmp_path):
    """The source, then its images and masks."""
    images = [photo(40 + 3 * number, 60 - number, number) for number in range(4)]
    masks = [np.array([0, 1, 2, 255], np.uint8)[image[..., 0] // 64] for image in images]
    for folder, pictures in (("imgs", images), ("segs", map(palette_image, masks))):
        (tmp_path / folder).mkdir()
        for number, picture in enumerate(pictures):
            (tmp_path / folder / f"{number}.png").write_bytes(saved(picture, "PNG"))
    return {"image": tmp_path / "imgs", "mask": tmp_path / "segs"}, images, masks


def opened(source, out, **options):
    shardkit.convert(source, out, workers=1, **options)
    return shardkit.open(out)


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
@pytest.mark.parametrize("options", [{}, {"tile": 16}, {"encode": "png"}, {"encode": "jpeg", "quality": 98}])
def test_images_masks_and_statistics_come_back(pairs, tmp_path, container, options):
    source, images, masks = pairs
    dataset = opened(source, tmp_path / "out", format=container, resize=32, crop=28, **options)
    for number, (image, mask) in enumerate(zip(images, masks, strict=True)):
        expected = resized_and_cropped(Image.fromarray(image), 32, (28, 28))
        assert mean_error(dataset[number]["image"], expected) < (2 if "quality" in options else 0.5)
        expected = resized_and_cropped(Image.fromarray(mask), 32, (28, 28), Image.NEAREST)
        np.testing.assert_array_equal(dataset[number]["mask"], expected, strict=True)
    pixels = np.stack([dataset[number]["image"] for number in range(4)]) / 255
    np.testing.assert_allclose(dataset.stats(), [pixels.mean((0, 1, 2)), pixels.std((0, 1, 2))])
    assert dataset.column("original_size").tolist() == [list(image.shape[:2]) for image in images]


def test_original_files_are_kept_and_a_cut_one_is_not(pairs, tmp_path):
    source, images, masks = pairs
    cut = source["image"] / "2.png"
    cut.write_bytes(cut.read_bytes()[:-40])
    with pytest.raises(BadSampleError, match=r"2\.png.*cut short"):
        opened(source, tmp_path / "failed", encode="original")
    dataset = opened(source, tmp_path / "out", encode="original", on_error="skip", shards=1)
    assert len(dataset) == 3
    np.testing.assert_array_equal(dataset[2]["image"], images[3])
    np.testing.assert_array_equal(dataset[2]["mask"], masks[3])
    assert (source["image"] / "3.png").read_bytes() in next((tmp_path / "out").glob("*.tar")).read_bytes()


def test_transformed_files_keep_their_roles(pairs, tmp_path):
    source, images, _ = pairs
    dataset = opened(source, tmp_path / "out", transform=lambda s: {name: s[name][::-1] for name in s})
    assert [field.role for field in dataset.fields.values()] == ["image", "mask"]
    np.testing.assert_array_equal(dataset[1]["image"], images[1][::-1])


def test_auto_statistics_of_bands_with_nan(tmp_path):
    bands = np.random.default_rng(0).normal(500, 90, (3, 12, 14, 6)).astype(np.float32)
    bands[0, :4, :, 2] = np.nan
    (tmp_path / "in").mkdir()
    for number, image in enumerate(bands):
        (tmp_path / f"in/{number}.tif").write_bytes(tiff(image, planarconfig="contig", photometric="minisblack"))
    dataset = opened(tmp_path / "in", tmp_path / "out", normalize="auto", dtype="float32")
    mean, std = np.nanmean(bands, (0, 1, 2), np.float64), np.nanstd(bands, (0, 1, 2), np.float64)
    np.testing.assert_allclose(dataset.stats(), [mean, std], rtol=1e-6)
    np.testing.assert_allclose(dataset[0]["image"], (bands[0] - mean) / std, atol=1e-5)
