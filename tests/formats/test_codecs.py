"""What every codec must do. `deflate` exists only here, to show that one entry in the table is enough."""

import zlib

import numpy as np
import pytest
from PIL import Image

import shardkit
from shardkit.errors import BadSampleError, DataError, UsageError
from shardkit.formats.codecs import CODECS, Codec, decode_array, encode_parts, untile
from shardkit.formats.schema import Field, tiled_shape
from shardkit.pixels.normalize import IMAGENET
from shardkit.torch import Loader
from shardkit.transforms import RandomFlip
from shardkit.webdataset import dataset as web_dataset
from tests.cli.running import run
from tests.pictures import mean_error, photo, saved


def inflate_into(field, data, out):
    try:
        out[...] = np.frombuffer(zlib.decompress(data), field.numpy_dtype).reshape(out.shape[::-1]).T
    except zlib.error as error:
        raise ValueError(str(error)) from None


DEFLATE = Codec("deflate", "zz", lambda pixels, quality: zlib.compress(pixels.T.tobytes()), inflate_into)
BUILT_IN = [codec for codec in CODECS.values() if codec.can_write]
WRITABLE = [*BUILT_IN, DEFLATE]
IMAGES = [photo(24, 32, seed) for seed in range(4)]
MASKS = [image[..., 0] // 64 for image in IMAGES]


def each(codecs):
    return pytest.mark.parametrize("codec", codecs, ids=lambda codec: codec.name)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(CODECS, DEFLATE.name, DEFLATE)


def image_field(codec, dtype="uint8", channels=3):
    return Field("image", "array", dtype, (None, None, channels), "image", "hwc", codec.name)


def converted(source, out, **options):
    shardkit.convert(source, out, workers=1, shards=1, shuffle=False, **options)
    return shardkit.open(out)


@pytest.fixture
def source(tmp_path):
    for name, arrays in (("image", IMAGES), ("mask", MASKS)):
        (tmp_path / name).mkdir()
        for number, array in enumerate(arrays):
            (tmp_path / name / f"{number}.png").write_bytes(saved(array, "PNG"))
    return {"image": tmp_path / "image", "mask": tmp_path / "mask"}


def assert_as_stored(codec, found, expected):
    if codec.is_lossless:
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        assert 0 < mean_error(found, expected) < 8


@each([codec for codec in WRITABLE if codec.encode])
def test_it_holds_the_types_and_channels_that_it_claims(codec):
    for dtype in codec.dtypes or ("uint8", "int16", "float16", "float64"):
        for channels in codec.channels or (1, 3, 7):
            pixels = np.dstack(IMAGES)[..., :channels].astype(dtype)
            data = codec.encode(pixels, None)
            assert_as_stored(codec, decode_array(image_field(codec, dtype, channels), data, pixels.shape), pixels)
            assert (bytes(data) == pixels.tobytes()) == codec.is_verbatim


@each(WRITABLE)
def test_other_bytes_and_sizes_are_refused(codec):
    data = bytes(codec.encode(IMAGES[0], None)) if codec.encode else saved(IMAGES[0], "PNG")
    field, out = image_field(codec), np.empty((24, 32, 3), np.uint8)
    codec.decode_into(field, memoryview(data), out)
    assert_as_stored(codec, out, IMAGES[0])
    wrong = [(data[:-90], out), (b"junk", out), (data, out[:20])]
    if not codec.is_verbatim and codec is not DEFLATE:  # Image files state their own shape.
        wrong.append((data, out.reshape(32, 24, 3)))
    for bad, target in wrong:
        with pytest.raises((ValueError, BadSampleError)):
            codec.decode_into(field, bad, target)
    with pytest.raises(ValueError, match=r"impossible|reshape"):
        decode_array(field, data, (2**20, 2**20, 3))


@each(WRITABLE)
@pytest.mark.parametrize("container", ["tar", "tfrecord"])
def test_every_reader_and_tool_reads_it(codec, container, source, tmp_path):
    out = tmp_path / "out"
    dataset = converted(source, out, encode=codec.name, format=container)
    assert dataset.fields["image"].encoding == codec.name
    assert dataset.fields["mask"].encoding == (codec if codec.keeps_file else codec.mask_codec or codec).name
    images = np.stack([sample["image"] for sample in dataset])
    assert_as_stored(codec, images, np.stack(IMAGES))
    np.testing.assert_array_equal([sample["mask"] for sample in dataset], MASKS)
    np.testing.assert_allclose(dataset.stats()[0], images.mean((0, 1, 2)) / 255)

    (batch,) = Loader(dataset, 4, dtype="stored")
    np.testing.assert_array_equal(batch["image"].permute(0, 2, 3, 1), images)
    (batch,) = Loader(dataset, 4, dtype="stored", transform=RandomFlip(p=1))
    np.testing.assert_array_equal(batch["image"].permute(0, 2, 3, 1), images[:, :, ::-1])
    np.testing.assert_array_equal(batch["mask"], np.flip(MASKS, 2))
    for patch in dataset.patches(8, grid=True):
        top, left = patch["patch_start"]
        np.testing.assert_array_equal(patch["image"], images[patch["patch_row"], top : top + 8, left : left + 8])
    if container == "tar":
        np.testing.assert_array_equal([sample["image"] for sample in web_dataset(out)], images)

    assert run("verify", out).status == 0
    info = run("info", out)
    assert info.status == 0 and (f"stored as {codec.name}" in info.out) != codec.is_verbatim
    shown = run("preview", out, "-o", tmp_path / "sheet.png", "--json").json()["datasets"][0]["shown"]
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert len(shown) == 4 and all(np.ptp(sheet.crop(cell["panels"][0]["box"])) > 100 for cell in shown)


@each(WRITABLE)
def test_shards_are_converted_again_without_a_change(codec, source, tmp_path):
    first = converted(source, tmp_path / "first", encode=codec.name)
    second = converted(tmp_path / "first", tmp_path / "second", format="tfrecord")
    plain = converted(tmp_path / "first", tmp_path / "plain", encode="raw")
    assert second.fields == first.fields
    for name in ("image", "mask"):
        for dataset in (second, plain):
            np.testing.assert_array_equal([sample[name] for sample in dataset], [sample[name] for sample in first])


@each(WRITABLE)
def test_normalising_is_left_to_readers_only_if_the_codec_cannot_hold_the_result(codec, source, tmp_path):
    dataset = converted(source, tmp_path / "out", encode=codec.name, normalize="imagenet")
    field = dataset.fields["image"]
    stored = ("float16", False) if codec.name in ("raw", "deflate") else ("uint8", True)
    assert (field.dtype, field.normalization.deferred) == stored
    (batch,) = Loader(dataset, 4)
    expected = (np.stack(IMAGES) / 255 - IMAGENET[0]) / IMAGENET[1]
    assert np.abs(batch["image"].permute(0, 2, 3, 1).numpy() - expected).mean() < (0.001 if codec.is_lossless else 0.15)


@each([codec for codec in WRITABLE if codec.encode])
def test_video_is_stored_by_frame_and_volumes_where_it_holds_them(codec, tmp_path):
    samples = [{"image": np.stack(IMAGES)}]
    video = converted(samples, tmp_path / "video", encode=codec.name, axes="thwc")
    assert_as_stored(codec, video.clips(2, stride=2)[1]["image"], np.stack(IMAGES[2:]))
    if codec.holds_volumes:
        volume = converted(samples, tmp_path / "volume", encode=codec.name, axes="dhwc")
        assert_as_stored(codec, volume[0]["image"], samples[0]["image"])
    else:
        with pytest.raises(UsageError, match="is a volume"):
            converted(samples, tmp_path / "volume", encode=codec.name, axes="dhwc")


def test_a_codec_that_a_reader_lacks_costs_only_its_fields(tmp_path, monkeypatch):
    converted([{"image": IMAGES[0], "score": np.arange(3)}], tmp_path / "out", encode="deflate", image="image")
    monkeypatch.delitem(CODECS, "deflate")
    dataset = shardkit.open(tmp_path / "out")
    (batch,) = Loader(dataset, 1, fields=["score"])
    assert batch["score"].tolist() == [[0, 1, 2]]
    with pytest.raises(DataError, match="'deflate', which this shardkit does not know"):
        dataset[0]


def test_the_command_line_offers_those_that_can_write(source, tmp_path):
    assert "|".join(codec.name for codec in BUILT_IN) in run("convert", "--help").out
    refused = run("convert", source["image"], tmp_path / "out", "--encode", "npy")
    assert refused.status == 2 and ", ".join(codec.name for codec in WRITABLE) in refused.err


@pytest.mark.parametrize(("axes", "shape"), [("hwc", (9, 14, 3)), ("hw", (8, 3)), ("dhwc", (5, 4, 9, 2))])
def test_tiles_are_put_back_together(axes, shape):
    field = Field("field", "array", "int16", shape, "image" if "c" in axes else "mask", axes, tile=4)
    array = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    tiles = decode_array(field, b"".join(encode_parts(field, array)), tiled_shape(field, shape))
    np.testing.assert_array_equal(untile(field, tiles, shape), array, strict=True)
