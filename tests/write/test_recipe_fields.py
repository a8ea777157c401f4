"""Which fields a recipe infers, and how it holds later samples to them."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from shardkit.errors import BadSampleError, DataError, UsageError
from shardkit.formats.schema import Field
from shardkit.sources.samples import ImageFile, Volume
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.recipe.transform import decoded_for_transform, with_pictures_marked
from tests.pictures import photo, tiff
from tests.write.recipes import converted, field_of, file_of, recipe_for, record_of, stored


def roles(recipe):
    return {field.name: field.role for field in recipe.fields if field.role}


@pytest.mark.parametrize("dtype", ["f2", ">f4", ">i2", "?", "c8", "u8"])
def test_arrays_keep_values_type_and_axes(dtype):
    array = np.asfortranarray(np.arange(360).reshape(3, 10, 12).astype(dtype))
    sample = {"image": array, "mask": array[0]}
    assert roles(recipe_for(sample)) == {}
    for name, found in converted(sample).items():
        np.testing.assert_array_equal(found, sample[name].astype(array.dtype.newbyteorder("<")), strict=True)


def test_small_values_are_inline():
    sample = {"n": 3, "x": np.float32(0.5), "ok": True, "id": "007", "tags": ("a", np.int8(1)), "label": np.ones(3)}
    large = {"story": "é" * 600, "boxes": [1] * 600, "blob": b"\0", "vector": np.ones(3)}
    recipe = recipe_for(sample | large)
    assert [(field.describe(), field.inline) for field in recipe.fields] == [
        *((kind, True) for kind in ("int64", "float32", "bool", "text", "json", "float64 (3)")),
        *((kind, False) for kind in ("text", "json", "bytes", "float64 (?)")),
    ]
    record = record_of(recipe, sample | large)
    assert (record.values.keys(), record.payloads.keys()) == (sample.keys(), large.keys())
    assert record.values["tags"] == ["a", 1]
    assert stored(recipe, large)["story"].decode() == large["story"]


def test_labels_of_varying_length_are_not_inline():
    assert not recipe_for({"label": np.ones(2)}, {"label": np.ones(3)}).fields[0].inline


def test_absent_values_and_lossless_numbers_are_taken():
    recipe = recipe_for({"x": 1, "n": 1, "never": None}, {"x": 0.5}, declared={"note": Field("note", "text")})
    assert [field.describe() for field in recipe.fields] == ["float64", "int64", "text"]
    assert stored(recipe, {"x": 2, "n": None, "never": None}) == {"x": 2.0}
    assert stored(recipe, {"n": 2.0, "note": "a"}) == {"n": 2, "note": "a"}
    assert np.isnan(stored(recipe, {"x": float("nan")})["x"])


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (1, 1.5),
        (1, float("nan")),
        (1, 2**63),
        (1, "1"),
        (True, 2),
        (0.5, 2**53 + 1),
        (np.uint8(1), np.int64(256)),
        (np.float32(1), 0.1),
        ("a", 1),
        (b"a", "a"),
        ([1], {"a": b"x"}),
        (np.ones(2), np.ones(2, "f4")),
        (np.ones(2), np.ones((2, 1))),
        (np.ones(2), np.ones(3)),
        (1, object()),
    ],
)
def test_a_later_value_of_another_kind_is_an_error(first, later):
    with pytest.raises(DataError, match=r"^origin: field 'label': "):
        record_of(recipe_for({"label": first}), {"label": later})


def test_unknown_and_reserved_names_are_refused():
    with pytest.raises(DataError, match="origin: it has a field 'b'"):
        record_of(recipe_for({"a": 1}), {"a": 1, "b": 2})
    with pytest.raises(UsageError, match="'__key__' is reserved"):
        recipe_for({"__key__": "a"})


def test_tensors_and_pillow_images_are_taken():
    torch = pytest.importorskip("torch", reason="the Pillow-SIMD environment has no torch")
    pixels = photo(12, 16)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    found = converted({"image": Image.fromarray(pixels), "label": torch.tensor(3), "z": torch.ones(2).bfloat16()})
    assert (found["image"] == pixels).all() and found["label"] == 3 and found["z"].tolist() == [1, 1]
    np.testing.assert_array_equal(converted({"image": tensor}, crop=(12, 16))["image"], pixels)


def test_roles_are_found_where_there_is_no_doubt():
    image, file = photo(12, 16), file_of(photo(12, 16))
    sample = {"x": image, "masks": image[..., 0], "boxes": np.ones((9, 4)), "y": 1}
    assert roles(recipe_for(sample, resize=8)) == {"x": "image", "masks": "mask"}
    assert roles(recipe_for({"a": file, "mask": image[..., 0], "b": image})) == {"a": "image", "mask": "mask"}
    assert roles(recipe_for({"a": file, "b": file}, image="a,b")) == {"a": "image", "b": "image"}
    assert roles(recipe_for({"a": file.data, "b": file}, image="a", mask="b")) == {"a": "image", "b": "mask"}
    declared = {"x": Field("x", "array", "uint8", (12, 16, 3), "image", "hwc")}
    assert roles(recipe_for({"x": image}, declared=declared)) == {"x": "image"}


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        ({"a": file_of(photo(9, 9)), "b": file_of(photo(9, 9))}, {}, "--image a --mask b"),
        ({"a": np.ones((9, 9)), "b": np.ones((9, 9))}, {"resize": 4}, "--image a --mask b"),
        ({"a": np.ones((12, 9, 9))}, {"resize": 4}, "--axes"),
        ({"a": np.ones((9, 9))}, {"axes": "chw"}, "names 3 axes"),
        ({"a": np.ones(9)}, {"normalize": "auto"}, "no field is one"),
        ({"a": np.ones((9, 9))}, {"mask": "m"}, "not a field"),
        ({"a": "x.png"}, {"image": "a"}, "holds text"),
        ({"a": np.ones((9, 9))}, {"mask_map": "2=1"}, "is for masks"),
        ({"a": np.ones((9, 9))}, {"resize": "4x4x4"}, "is for volumes"),
        ({"a": np.ones((9, 9))}, {"encode": "jpeg"}, "holds uint8"),
        ({"a": photo(9, 9)}, {"encode": "original"}, "bytes of image files"),
        ({"a": photo(9, 9)}, {"pad": 9, "fill": 300}, "no uint8 value"),
        ({"a": photo(9, 9)}, {"normalize": "124:58"}, "0..1"),
        ({"a": np.ones((9, 9))}, {"normalize": "imagenet"}, "--color rgb"),
    ],
)
def test_doubts_and_misfits_name_the_flag(sample, options, message):
    with pytest.raises(UsageError, match=message):
        recipe_for(sample, **options)


def test_a_bad_first_sample_waits_for_its_turn():
    bad, good = {"image": ImageFile("bad.jpg", b"")}, {"image": file_of(photo(9, 9))}
    with pytest.raises(BadSampleError, match=r"^origin: bad\.jpg: it is empty"):
        record_of(recipe_for(bad, good), bad)
    with pytest.raises(BadSampleError, match=r"^first: bad\.jpg: it is empty"):
        recipe_for(bad)


def test_another_split_shares_constants_and_types():
    options = {"normalize": "auto", "mask": "seg"}
    train = recipe_for({"image": file_of(photo(9, 9)), "seg": np.ones((9, 9), "u2"), "age": 0.5}, **options)
    other = {"image": file_of(photo(9, 9, seed=1)), "age": 3}
    assert recipe_for(other | {"seg": np.ones((9, 9), "u1")}, like=train, **options).fields == (
        *(field_of(train, name) for name in ("image", "age", "seg")),
    )
    assert [field.name for field in recipe_for(other, like=train, **options).fields] == ["image", "age"]


def test_copies_of_a_recipe_give_the_same_bytes_in_any_thread():
    samples = [{"image": file_of(photo(60 + n, 90, n), "JPEG"), "mask": np.eye(60 + n, 90)} for n in range(12)]
    recipe = recipe_for(*samples, resize=32, crop=24, normalize="auto")

    def outcome(recipe, sample):
        record = record_of(recipe, sample)
        parts = [bytes(part) for payload in record.payloads.values() for part in payload.parts()]
        return parts, record.measures["image"].moments.tolist(), record.measures["mask"].foreground.tolist()

    expected = [outcome(recipe, sample) for sample in samples]
    assert json.loads(json.dumps(recipe.to_json())) == recipe.to_json()
    for copy in (pickle.loads(pickle.dumps(recipe)), Recipe.from_json(recipe.to_json())):
        assert copy == recipe
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(outcome, [copy] * 12, samples)) == expected


def test_a_transform_gets_arrays_and_its_result_keeps_the_roles():
    pixels, source = photo(12, 16), np.zeros(3)
    loaded = {"image": file_of(pixels), "mask": file_of(pixels), "extra": source}
    sample = decoded_for_transform(loaded, recipe_for({"a": 1}).options, "origin")
    sample["extra"] += 1
    sample["image"][0] = 0
    sample["mask"] = sample["mask"][..., 0] > 100
    result = with_pictures_marked(sample, loaded, "origin")
    assert roles(recipe_for(result)) == {"image": "image", "mask": "mask"}
    found = converted(result)
    assert (found["image"][1:] == pixels[1:]).all() and not found["image"][0].any() and not source.any()
    np.testing.assert_array_equal(found["mask"], pixels[..., 0] > 100)


@pytest.mark.parametrize(
    ("layout", "change", "shape"),
    [
        ("bands", lambda x: x[1:], (8, 10, 7)),
        ("bands", lambda x: x.transpose(2, 0, 1), (9, 10, 7)),
        ("pages", lambda x: x[..., 0], (9, 10, 7, 1)),
        ("volume", lambda x: x[4], (10, 7, 1)),
    ],
)
def test_axes_after_a_transform_are_told_from_those_before(layout, change, shape):
    values = np.zeros((9, 10, 7), np.float32)
    pictures = {
        "bands": ImageFile("x.tif", tiff(values, planarconfig="contig", photometric="minisblack")),
        "pages": ImageFile("x.tif", tiff(values)),
        "volume": Volume("x.nii", values[..., None]),
    }
    loaded = {"x": pictures[layout]}
    decoded = decoded_for_transform(loaded, recipe_for({"a": 1}).options, "origin")
    assert converted(with_pictures_marked({"x": change(decoded["x"])}, loaded, "origin"))["x"].shape == shape


def test_a_declared_mask_that_no_first_sample_shows_is_not_guessed_at():
    recipe = recipe_for(
        {"a": 1}, declared={"seg": Field("seg", "array", "uint8", (None, None), "mask", "hw", optional=True)}
    )
    with pytest.raises(DataError, match="'seg': the first samples lack it"):
        record_of(recipe, {"a": 1, "seg": np.ones((9, 9), np.uint8)})
