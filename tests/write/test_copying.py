"""A dataset or view as the source keeps its names, roles and constants, and the stored bytes of what is unchanged."""

import shutil
from functools import partial

import numpy as np
import pytest

import shardkit
from shardkit.errors import BadSampleError, DataError, UsageError
from shardkit.formats.codecs import encode_parts
from shardkit.formats.container import Measures
from shardkit.formats.index.index import entries_at
from shardkit.read.permutation import Draw
from shardkit.transforms import RandomFlip
from tests.sources.annotating import annotation, coco, image
from tests.write.folders import contents, convert, interrupted, pixels_of, write_images

STORAGE = [
    {"encode": "jpeg", "quality": 30, "normalize": "auto"},
    {"encode": "png"},
    {"encode": "original"},
    {"tile": 4, "resize": 6},
    {"normalize": "imagenet"},
]


def stored(dataset, name="image"):
    """By position, the checksums of a field's stored bytes and what the index has measured of it."""
    dataset, found = dataset if isinstance(dataset, shardkit.Dataset) else shardkit.open(dataset), {}
    for some in dataset.locator.locate(np.arange(len(dataset)), Draw()):
        entries = entries_at(some.stored.index, [some.stored.fields[name]], some.records)
        for number, entry in zip(some.numbers.tolist(), entries, strict=True):
            measures = [np.asarray(value).tolist() for value in vars(entry.measures.get(name, Measures())).values()]
            found[number] = entry.placements[name].checksums, measures
    return found


def assert_copy(out, view):
    copy = shardkit.open(out)
    assert (copy.names, copy.classes, copy.fields) == (view.names, view.classes, view.fields)
    assert stored(copy) == stored(view)
    np.testing.assert_equal(list(copy), list(view))
    return copy


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", range(6))


@pytest.mark.parametrize("options", STORAGE)
def test_views_are_copied_as_stored(tmp_path, photos, options):
    convert(photos, tmp_path / "a", shards=2, **options)
    whole = shardkit.open(tmp_path / "a")
    views = [whole, whole.select([1, 4, 5]), whole.select([5, 0, 0]), shardkit.concat([whole.select([3]), whole])]
    rows = []
    for number, view in enumerate(views):
        convert(view, tmp_path / str(number), format="tfrecord")
        rows.append(assert_copy(tmp_path / str(number), view).rows.tolist())
    assert rows == [list(range(6)), [1, 4, 5], [0, 1, 2], list(range(7))]


@pytest.mark.parametrize("options", STORAGE)
def test_a_transform_leaves_untouched_fields_as_stored(tmp_path, photos, options):
    convert(photos, tmp_path / "a", **options)
    convert(tmp_path / "a", tmp_path / "b", transform=lambda sample: {**sample, "label": 1 - sample["label"]})
    first, second = shardkit.open(tmp_path / "a"), shardkit.open(tmp_path / "b")
    assert stored(first) == stored(second) and first.fields == second.fields
    assert second.column("label").tolist() == (1 - first.column("label")).tolist()


@pytest.mark.parametrize("encode", ["png", "original"])
def test_an_edit_in_place_is_stored(tmp_path, photos, encode, monkeypatch):
    def blank_dogs(sample):
        sample["image"][:2] *= np.uint8(1 - sample["label"])
        return sample

    monkeypatch.setattr("shardkit.write.planner._probes", lambda *_: iter([np.array([0])]))  # It sees only a cat.
    convert(photos, tmp_path / "a", encode=encode)
    convert(tmp_path / "a", tmp_path / "b", transform=blank_dogs)
    first, second = shardkit.open(tmp_path / "a"), shardkit.open(tmp_path / "b")
    assert second.fields["image"].encoding == encode
    np.testing.assert_equal(list(second), [blank_dogs(sample) for sample in first])
    assert [stored(first)[n] == stored(second)[n] for n in range(6)] == [True] * 3 + [False] * 3


def test_video_frames_and_masks_are_copied(tmp_path):
    frames = np.stack([pixels_of(number) for number in range(5)])
    samples = [{"image": frames[n:], "mask": frames[n:, ..., 0] % 3, "label": n} for n in range(2)]
    convert(samples, tmp_path / "a", encode="jpeg", axes="thwc")
    view = shardkit.open(tmp_path / "a").select([1, 0])
    convert(view, tmp_path / "b", transform=lambda sample: {**sample, "label": 7})
    for name in ("image", "mask"):
        assert stored(tmp_path / "b", name) == stored(view, name)
    convert(clips := view.clips(2), tmp_path / "clips")
    np.testing.assert_equal(list(shardkit.open(tmp_path / "clips")), list(clips))


def test_splits_that_differ_in_storage_each_keep_theirs(tmp_path, photos):
    ways = {"train": {"encode": "jpeg"}, "val": {"tile": 4}, "test": {"encode": "original"}}
    for split, options in ways.items():
        convert(photos, tmp_path / "a" / split, **options)
    convert(tmp_path / "a", tmp_path / "b", shards=2)
    convert(tmp_path / "a", tmp_path / "raw", encode="raw")
    for split in ways:
        assert_copy(tmp_path / "b" / split, shardkit.open(tmp_path / "a" / split))
        field = shardkit.open(tmp_path / "raw" / split).fields["image"]
        assert (field.encoding, field.tile) == ("raw", None)
    convert(joined := shardkit.concat([tmp_path / "a" / split for split in ways]), tmp_path / "joined")
    np.testing.assert_equal(list(shardkit.open(tmp_path / "joined")), list(joined))


def test_a_mix_is_saved_with_its_united_classes(tmp_path, photos):
    convert(photos, tmp_path / "a", encode="jpeg")
    convert(write_images(tmp_path / "more", range(10, 14), ("dog", "eel")), tmp_path / "b", encode="jpeg")
    convert(mixed := shardkit.mix([tmp_path / "a", tmp_path / "b"], [1, 1]), tmp_path / "mixed")
    assert assert_copy(tmp_path / "mixed", mixed).classes == ["cat", "dog", "eel"]


@pytest.mark.parametrize("options", [{"encode": "jpeg"}, {"normalize": "imagenet"}, {"tile": 4}])
def test_patches_and_windows_are_saved_as_they_are_read(tmp_path, options):
    samples = [{"image": pixels_of(n), "points": np.float32([[n, 2]]), "note": str(n), "label": n} for n in range(4)]
    convert(samples, tmp_path / "a", image="image", points="points", **options)
    whole = shardkit.open(tmp_path / "a")
    for name, view in {"patches": whole.patches(5, per_sample=2), "windows": whole.windows(2)}.items():
        convert(view, tmp_path / name)
        copy = shardkit.open(tmp_path / name)
        np.testing.assert_equal(list(copy), list(view))
        for key in ("image", "points"):
            ours, theirs = copy.fields[key], view.fields[key]
            assert (ours.role, ours.axes, ours.normalization) == (theirs.role, theirs.axes, theirs.normalization)


def test_compressed_fields_keep_their_bytes(tmp_path):
    words = np.random.default_rng(0).integers(0, 4, (3, 40, 50), np.uint8)
    objects = {"boxes": np.float32([[1, 1, 5, 5]] * 3), "instances": words % 2}
    sample = {"image": words.transpose(1, 2, 0), "embedding": words.ravel(), **objects}
    convert([sample] * 2, tmp_path / "a", image="image", boxes="boxes", compress="zstd:19")
    with pytest.MonkeyPatch.context() as patch:
        for module in ("pixels", "plain"):
            patch.setattr(f"shardkit.write.recipe.{module}.encode_parts", partial(_only_raw, encode_parts))
        convert(tmp_path / "a", tmp_path / "b", transform=lambda sample: {**sample, "label": 1})
    convert(tmp_path / "a", tmp_path / "quick", compress="zstd:1")
    for name in ("image", "embedding", "instances"):
        assert stored(tmp_path / "b", name) == stored(tmp_path / "a", name)
    assert stored(tmp_path / "quick", "embedding") != stored(tmp_path / "a", "embedding")


def _only_raw(encode, field, *arguments):
    assert field.encoding == "raw", f"{field.name} is encoded again"
    return encode(field, *arguments)


def test_boxes_keep_their_classes_in_every_view(tmp_path):
    for name, classes in {"a": ["car", "dog"], "b": ["dog", "eel"]}.items():
        categories = [{"id": number, "name": title} for number, title in enumerate(classes)]
        notes = [annotation(1, 0), annotation(1, 1, (20, 4, 10, 6)), annotation(3, 1)]
        coco(tmp_path / f"{name}.json", [image(number) for number in (1, 2, 3)], notes, categories, tmp_path / "im")
        convert(tmp_path / f"{name}.json", tmp_path / name, root=tmp_path / "im")
    first = shardkit.open(tmp_path / "a")
    views = [first.select([2, 0]), first.patches(16, per_sample=3), shardkit.mix([first, tmp_path / "b"], [1, 1])]
    for number, view in enumerate(views):
        convert(view, tmp_path / str(number))
        copy = shardkit.open(tmp_path / str(number))
        assert (copy.classes, copy.fields["box_labels"].role) == (view.classes, "per_box")
        np.testing.assert_equal(list(copy), list(view))
    with pytest.raises(DataError, match="7 is no class id"):
        convert(first, tmp_path / "c", attach={"box_labels": {"1.png": [1, 7]}})


def test_a_built_in_transform_moves_the_fields_that_have_roles(tmp_path):
    sample = {"picture": pixels_of(0), "ids": pixels_of(1)[..., 0], "nose": np.float32([[1, 2]])}
    convert([sample], tmp_path / "a", image="picture", mask="ids", points="nose")
    convert(tmp_path / "a", tmp_path / "b", transform=RandomFlip(p=1))
    flipped = {"picture": sample["picture"][:, ::-1], "ids": sample["ids"][:, ::-1], "nose": [[9, 2]]}
    np.testing.assert_equal(dict(shardkit.open(tmp_path / "b")[0]), flipped)


def test_optional_fields_stay_optional(tmp_path):
    convert([{"x": np.ones(n), "y": n or None, "z": "a" * 2000 if n % 2 else None} for n in range(4)], tmp_path / "a")
    convert(view := shardkit.open(tmp_path / "a").select([3, 0]), tmp_path / "b")
    assert shardkit.open(tmp_path / "b").fields == view.fields
    np.testing.assert_equal(list(shardkit.open(tmp_path / "b")), list(view))


def test_a_selection_keeps_a_field_that_none_of_its_samples_has(tmp_path):
    extras = {"mask": pixels_of(0)[..., 0], "points": np.ones((1, 2)), "x": np.ones(2), "label": 1, "note": "a"}
    convert([{"image": pixels_of(0), **extras}, {"image": pixels_of(1)}], tmp_path / "a", points="points", encode="png")
    convert(view := shardkit.open(tmp_path / "a").select([1]), tmp_path / "b")
    np.testing.assert_equal(list(shardkit.concat([tmp_path / "b", view])), [view[0]] * 2)
    assert shardkit.open(tmp_path / "b").fields["mask"].role == "mask"


def test_normalised_pixels_are_not_normalised_again(tmp_path, photos):
    convert(photos, tmp_path / "a", normalize="imagenet")
    with pytest.raises(UsageError, match="already normalised"):
        convert(shardkit.open(tmp_path / "a").select([0]), tmp_path / "b", normalize="imagenet")


def test_a_view_resumes_repairs_and_notices_another_selection(tmp_path, photos):
    convert(photos, tmp_path / "a", encode="jpeg")
    whole, out = shardkit.open(tmp_path / "a"), tmp_path / "b"
    convert(whole.select([4, 1, 2, 0]), tmp_path / "expected", shards=3)
    interrupted(whole.select([4, 1, 2, 0]), out, shards=3)
    assert convert(whole.select([4, 1, 2, 0]), out, shards=3).written == 1
    next(out.glob("shard-00001*")).unlink()
    assert convert(whole.select([4, 1, 2, 0]), out, shards=3).status == "repaired"
    assert contents(out) == contents(tmp_path / "expected")
    with pytest.raises(DataError, match="--overwrite"):
        convert(whole.select([4, 1, 2, 3]), out, shards=3)


def test_a_view_may_replace_its_own_dataset_but_a_path_may_not(tmp_path, photos):
    convert(photos, out := tmp_path / "a", encode="jpeg")
    expected = stored(view := shardkit.open(out).select([0, 3]))
    with pytest.raises(UsageError, match="OUT is the source"):
        convert(out, out, overwrite=True)
    with pytest.raises(DataError, match="--overwrite"):
        convert(view, out)
    convert(view, out, overwrite=True)
    assert stored(out) == expected
    with pytest.raises(DataError, match="the shard is missing"):
        convert(view, tmp_path / "late")


def test_a_damaged_sample_is_named_or_skipped(tmp_path):
    convert(write_images(tmp_path / "photos", range(40)), tmp_path / "a", shards=1)
    shard = next((tmp_path / "a").glob("shard-*"))
    shard.write_bytes(shard.read_bytes().replace(pixels_of(7).tobytes(), pixels_of(8).tobytes()))
    with pytest.raises(BadSampleError, match=r"sample dog/7\.png.*damaged"):
        convert(shardkit.open(tmp_path / "a"), tmp_path / "b")
    [result] = convert(tmp_path / "a", tmp_path / "b", on_error="skip").datasets
    assert (result.samples, [entry["name"] for entry in result.skipped]) == (39, ["dog/7.png"])


@pytest.mark.parametrize("keeps_folder", [False, True])
def test_a_lost_split_gets_a_notice(tmp_path, photos, keeps_folder):
    convert(photos, tmp_path / "a", split="train=0.5,val=0.5")
    assert not convert(tmp_path / "a", tmp_path / "b").notices
    shutil.rmtree(tmp_path / "a" / "val")
    if keeps_folder:
        (tmp_path / "a" / "val").mkdir()
    [notice] = convert(tmp_path / "a", tmp_path / "c").notices
    assert "the split val too, which is missing" in notice


@pytest.mark.parametrize("kind", [list, iter])
def test_the_copy_of_a_normalised_dataset_takes_more_of_the_original_images(tmp_path, kind):
    def write(samples, name, **options):
        shardkit.convert(samples, tmp_path / name, workers=1, progress=False, **options)
        return shardkit.open(tmp_path / name)

    images = np.random.default_rng(0).integers(0, 256, (4, 8, 10, 3), np.uint8)
    samples = [{"image": image} for image in images]
    whole = write(samples, "whole", normalize="imagenet")
    write(whole.select([0, 1]), "copy")
    grown = write(samples if kind is list else iter(samples[2:]), "copy", append=True)
    np.testing.assert_array_equal(grown.column("image"), whole.column("image"), strict=True)
    with pytest.raises(shardkit.DataError, match="its pixels are uint16"):
        write(iter([{"image": images[0].astype(np.uint16)}]), "copy", append=True)


def test_more_samples_reach_the_copy_of_a_resized_dataset_by_way_of_like(tmp_path):
    write_images(tmp_path / "photos", range(2))
    write_images(tmp_path / "more", [3])
    convert(tmp_path / "photos", tmp_path / "first", resize=(4, 4), normalize="auto")
    convert(tmp_path / "first", tmp_path / "copy", format="tfrecord")
    convert(tmp_path / "more", tmp_path / "part", like=tmp_path / "first")
    convert(tmp_path / "part", tmp_path / "copy", append=True)
    expected = shardkit.concat([tmp_path / "first", tmp_path / "part"])
    np.testing.assert_equal(list(map(dict, shardkit.open(tmp_path / "copy"))), list(map(dict, expected)))
