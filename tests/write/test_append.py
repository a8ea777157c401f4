"""What --append takes for the same sample, for a new one and for a changed one; and labels under it and --like."""

import random
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import shardkit
from shardkit import DataError, UsageError
from shardkit.formats.manifest import read_manifest, write_manifest
from shardkit.storage import open_store
from shardkit.write.recipe.pixels import PixelSteps
from shardkit.write.recipe.recipe import Recipe
from tests.compatibility import conversions
from tests.write.folders import assert_holds, contents, convert, cut_short, pixels_of, write_images


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", range(6))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)
    return path


def move(old, new):
    new.parent.mkdir(parents=True, exist_ok=True)
    old.rename(new)


def table(path, *lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def refused(source, out, match, error=DataError, **options):
    """The message with which an append is refused, leaving OUT as it was."""
    before = contents(out)
    with pytest.raises(error, match=match) as caught:
        convert(source, out, append=True, **options)
    assert contents(out) == before
    return str(caught.value)


def as_released(out, **codecs):
    """Take out of a manifest the keys that the first release does not write, and name other library versions."""
    manifest = read_manifest(open_store(out))
    writes = [{key: write[key] for key in write if key not in ("append", "label_columns")} for write in manifest.writes]
    write_manifest(open_store(out), replace(manifest, writes=[w | {"codecs": w["codecs"] | codecs} for w in writes]))


def test_an_edited_file_is_named_and_each_way_out_works(photos, out, tmp_path):
    convert(photos, out)
    save(photos / "cat" / "2.png", pixels_of(99))
    write_images(photos, [6])
    message = refused(photos, out, r"cat.2\.png: .* under the name 'cat/2\.png' \(the two differ in image\)")
    assert all(advice in message for advice in ("--overwrite", "--only", "--like", "shardkit.concat"))

    convert(photos, tmp_path / "second", like=out)
    assert len(shardkit.concat([out, tmp_path / "second"])) == 13
    convert(photos, out, append=True, only=["cat/6.png"])
    assert_holds(out, range(7))
    convert(photos, out, overwrite=True)
    assert np.array_equal(shardkit.open(out).select(names="cat/2.png")[0]["image"], pixels_of(99))


@pytest.mark.parametrize("row", [0, 137, 299])
def test_one_changed_or_inserted_row_is_found_wherever_it_is(out, tmp_path, row):
    lines = [f"id{number},{number}" for number in range(300)]
    path = table(tmp_path / "t.csv", "key,v", *lines)
    convert(path, out)
    for rest in (lines[row:], lines[row + 1 :]):
        table(path, "key,v", *lines[:row], "new,-1", *rest, "last,0")
        refused(path, out, f"under the name '{row}' .the two differ in key, v")


def test_a_second_array_that_differs_in_one_row_is_not_the_first(out, tmp_path):
    np.save("a.npy", np.zeros(300, int))
    np.save("b.npy", np.arange(400) // 299)
    convert("a.npy", out)
    refused("b.npy", out, "under the name '299'")
    convert("b.npy", "second", like=out)
    assert shardkit.concat([out, "second"]).column("array").tolist() == [0] * 599 + [1] * 101


def test_arrays_named_by_file_are_added_once_however_they_are_given(out, tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    first, second = np.arange(20) // 19, np.arange(30) // 10
    np.save(folder / "a.npy", first)
    convert(folder, out, rows=True)
    np.save(folder / "b.npy", second)
    assert convert(folder, out, append=True).written == 30
    np.save(folder / "renamed.npy", [*first, 7])
    (folder / "a.npy").unlink()
    assert convert(folder, out, append=True).written == 1
    assert convert(folder / "b.npy", out, append=True).status == "unchanged"
    assert shardkit.open(out).column("array").tolist() == [*first, *second, 7]


@pytest.mark.parametrize("rows", [[9, 0, 1, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0], [1, 2, 3, 4, 5], [0, 1, 9, 3, 4, 5]])
@pytest.mark.parametrize("renamed", [False, True])
def test_rows_that_changed_places_are_known_under_another_name(out, tmp_path, rows, renamed):
    data, folder = np.arange(30.0).reshape(10, 3), tmp_path / "arrays"
    folder.mkdir()
    np.save(folder / "a.npy", data[:6])
    convert(folder if renamed else folder / "a.npy", out, rows=True)
    (folder / "a.npy").unlink()
    np.save(folder / ("c.npy" if renamed else "a.npy"), data[rows])
    np.save(folder / "b.npy", data[6:9])
    if rows[2] == 9:
        refused(folder, out, "row 2: the dataset has other content")
        return
    convert(folder, out, append=True)
    assert sorted(sample["array"][0] // 3 for sample in shardkit.open(out)) == sorted({*range(9), *rows})
    assert convert(folder, out, append=True).status == "unchanged"


def test_one_splits_array_is_known_when_it_is_given_alone(out, tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    np.save(folder / "train.npy", np.arange(5))
    np.save(folder / "val.npy", np.arange(5, 8))
    convert(folder, out, rows=True)
    np.save(folder / "train.npy", [0, 1, 2, -3, 4, 9])
    refused(folder / "train.npy", out / "train", r"under the name 'train\.npy:3'")
    np.save(folder / "train.npy", [0, 1, 2, 3, 4, 9])
    convert(folder / "train.npy", out / "train", append=True)
    assert convert(folder, out, append=True).status == "unchanged"
    assert shardkit.open(out / "train").column("array").tolist() == [0, 1, 2, 3, 4, 9]


def test_a_changed_label_is_refused_and_a_second_row_for_a_file_is_added(photos, out):
    path = table(photos / "t.csv", "image,label", "cat/0.png,a", "cat/2.png,b")
    convert(path, out)
    refused(table(path, "image,label", "cat/0.png,a", "cat/2.png,a"), out, r"'cat/2\.png' .the two differ in label")
    convert(table(path, "image,label", "cat/2.png,a", "cat/0.png,a", "cat/2.png,b"), out, append=True)
    dataset = shardkit.open(out)
    assert (dataset.names, dataset.column("label").tolist()) == (["cat/0.png", "cat/2.png", "cat/2.png"], [0, 1, 0])


@pytest.mark.parametrize("to", ["cat/renamed.png", "cat/deeper/2.png"])
def test_a_moved_file_is_not_added_again_unless_it_is_asked_for(photos, out, to):
    convert(photos, out)
    move(photos / "cat" / "2.png", photos / to)
    result = convert(write_images(photos, [6]), out, append=True)
    assert any(f"{to} is cat/2.png. To add a file all the same, list it in --only" in text for text in result.notices)
    assert_holds(out, range(7))
    convert(photos, out, append=True, only=[to])
    assert shardkit.open(out).names[7:] == [to]


def test_files_that_were_all_renamed_are_known(photos, out):
    convert(photos, out)
    for path in list(photos.glob("*/*.png")):
        move(path, path.with_name(f"photo-{path.name}"))
    convert(write_images(photos, [6]), out, append=True)
    assert_holds(out, range(7))


def test_a_file_that_was_appended_alone_and_then_renamed_is_known(photos, out):
    convert(photos, out)
    convert(write_images(photos, [6]), out, append=True)
    move(photos / "cat" / "6.png", photos / "cat" / "other.png")
    assert convert(photos, out, append=True).status == "unchanged"


def test_a_file_moved_to_another_class_is_refused(photos, out):
    convert(photos, out)
    move(photos / "cat" / "2.png", photos / "dog" / "two.png")
    refused(photos, out, r"dog.two\.png: .* 'cat/2\.png' \(the two differ in label\)")


def test_equal_images_can_be_two_samples(photos, out, tmp_path):
    blank = np.zeros((8, 10, 3))
    for name in ("a", "b"):
        save(photos / "cat" / f"{name}.png", blank)
    convert(photos, out)
    shutil.copy(photos / "cat" / "0.png", photos / "cat" / "copy.png")
    assert convert(photos, out, append=True).written == 1

    more = write_images(tmp_path / "more", [7])
    save(more / "dog" / "a.png", blank)
    save(more / "cat" / "again.png", pixels_of(2))
    result = convert(more, out, append=True)
    assert result.written == 3 and any("cat/again.png equals cat/2.png" in text for text in result.notices)
    save(more / "cat" / "c.png", blank)
    assert convert(more, out, append=True).written == 1


def test_a_checksum_alone_does_not_make_a_new_file_a_renamed_one(out, tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    old = np.arange(400).astype(np.uint8)
    new = old.copy()
    new[:5] ^= np.array([0xF1, 0x76, 0xEC, 0x05, 0x01], np.uint8)  # CRC32C's polynomial, which it cannot see.
    np.save(folder / "kept.npy", old[::-1])
    np.save(folder / "old.npy", old)
    convert(folder, out)
    (folder / "old.npy").unlink()
    np.save(folder / "new.npy", new)
    assert convert(folder, out, append=True).written == 1
    checksums = shardkit.open(out).index.read("array:crc")
    assert len(set(checksums.tolist())) == 2


@pytest.fixture
def split_photos(tmp_path, out):
    write_images(tmp_path / "s" / "train", range(6))
    write_images(tmp_path / "s" / "val", range(6, 10))
    convert(tmp_path / "s", out)
    return tmp_path / "s"


def test_one_split_takes_just_its_new_file_by_either_way(split_photos, out):
    train = write_images(split_photos / "train", [10])
    refused(train, out, "To add to one split, give its folder as OUT")
    refused(split_photos, out / "train", "Give one split's folder as SOURCE")
    convert(train, out / "train", append=True)
    assert convert(write_images(train, [11]).parent, out, append=True).written == 1
    assert convert(train, out / "train", append=True).status == "unchanged"
    assert_holds(out / "train", [*range(6), 10, 11])
    save(train / "cat" / "0.png", pixels_of(99))
    refused(train, out / "train", r"'train/cat/0\.png' .the two differ in image")


def test_a_split_given_alone_whose_files_all_differ_is_added_with_a_warning(split_photos, out):
    for path in (split_photos / "val").glob("*/*"):
        save(path, pixels_of(int(path.stem) + 50))
    [warning] = convert(split_photos / "val", out / "val", append=True).notices
    assert re.match(r"4 samples will be added beside .* cat/6\.png and val/cat/6\.png\. .* --overwrite", warning)
    assert [split.samples for split in convert(split_photos, out, overwrite=True).datasets] == [6, 4]


def test_a_file_moved_to_another_split_is_refused(split_photos, out):
    old, new = split_photos / "val" / "cat" / "6.png", split_photos / "train" / "cat" / "6.png"
    move(old, new)
    for source, target in ((split_photos, out), (split_photos / "train", out / "train")):
        refused(source, target, rf"the split val holds this sample.*into {re.escape(str(out))} again with --overwrite")
    move(new, old)
    assert convert(split_photos, out, append=True).status == "unchanged"
    move(old, new)
    convert(split_photos, out, overwrite=True)
    assert_holds(out / "train", range(7))


def test_a_row_that_its_column_puts_in_another_split_is_refused(photos, out):
    path = table(photos / "t.csv", "image,part", "cat/0.png,train", "cat/2.png,val", "cat/4.png,val")
    convert(path, out, split_by="part", fields="image")
    refused(table(path, "image,part", "cat/0.png,train", "cat/2.png,train", "cat/4.png,val"), out, "split val holds")


def test_a_source_that_has_only_grown_is_not_decoded_again(photos, out, monkeypatch):
    cut_short(photos / "cat" / "4.png")
    convert(photos, out, on_error="skip", split="train=0.5,val=0.5")
    prepare, prepared = Recipe.prepare, set()

    def noting(recipe, sample, row, name, *rest, **more):
        prepared.add(name)
        return prepare(recipe, sample, row, name, *rest, **more)

    monkeypatch.setattr(Recipe, "prepare", noting)
    for number in (6, 8):
        convert(write_images(photos, [number]), out, append=True)
    assert prepared - {"cat/4.png"} == {"cat/6.png", "cat/8.png"}


def test_a_copy_of_the_source_is_the_source(photos, out, tmp_path):
    convert(photos, out, resize=6, encode="jpeg")
    copy = shutil.copytree(photos, tmp_path / "copy", copy_function=shutil.copy)
    assert convert(write_images(copy, [6]), out, append=True).written == 1


def test_a_stored_file_that_was_spoilt_is_refused_or_passed_over(photos, out):
    convert(photos, out)
    cut_short(write_images(photos, [6]) / "cat" / "2.png")
    refused(photos, out, r"'cat/2\.png'")
    assert "can no longer be read" in convert(photos, out, append=True, on_error="skip").notices[0]
    assert_holds(out, range(7))


def test_a_random_transform_hides_only_its_own_field(photos, out):
    generator = random.Random(0)

    def transform(sample):
        return sample | {"image": sample["image"][:, :: generator.choice([1, -1])]}

    lines = ["image,label", "cat/0.png,a", "cat/2.png,b", "cat/4.png,b"]
    path = table(photos / "t.csv", *lines[:3])
    convert(path, out, transform=transform)
    result = convert(table(path, *lines), out, append=True, transform=transform)
    assert result.written == 1 and "another image each time" in result.notices[0]
    refused(table(path, *lines[:3], "cat/4.png,a"), out, "differ in label", transform=transform)


@pytest.mark.parametrize("options", [{}, {"encode": "jpeg"}, {"normalize": "imagenet"}, {"tile": 4}])
def test_samples_are_known_when_another_resizer_rounds_them_differently(photos, out, monkeypatch, options):
    store = PixelSteps.store

    def rounded_up(steps, value, spool):
        pixels = np.asarray(Image.open(value.path))
        return store(steps, replace(value, data=save(out.parent / "x.png", pixels | 1).read_bytes()), spool)

    with monkeypatch.context() as patch:
        patch.setattr(PixelSteps, "store", rounded_up)
        convert(photos, out, resize=6, **options)
    move(photos / "cat" / "2.png", photos / "cat" / "renamed.png")
    refused(photos, out, "differ in image")
    as_released(out, **{"cykooz.resizer": "1.0"})
    assert convert(write_images(photos, [6]), out, append=True).written == 1
    save(photos / "cat" / "0.png", pixels_of(0)[::-1])
    refused(photos, out, r"'cat/0\.png' .the two differ in image\)")


@pytest.mark.parametrize("container", conversions.CONTAINERS)
def test_the_samples_of_a_released_dataset_are_known(container, out, tmp_path):
    shutil.copytree(conversions.FROZEN / container / "finished", out)
    source = conversions.write_source(tmp_path / "source", conversions.NAMES + conversions.LATER_NAMES)
    move(source["image"] / "cat/0.ppm", source["image"] / "cat/9.ppm")
    move(source["mask"] / "cat/0.pgm", source["mask"] / "cat/9.pgm")
    assert convert(source, out, append=True).written == 2
    shutil.copy(source["mask"] / "dog/3.pgm", source["mask"] / "dog/4.pgm")
    refused(source, out, r"'dog/4\.ppm' .the two differ in mask\)")


def test_each_source_mends_its_own_lost_shards(photos, out, tmp_path):
    convert(photos, out)
    convert(more := write_images(tmp_path / "more", [6, 7]), out, append=True)
    whole = contents(out)
    for shard in list(out.glob("shard-*")):
        shard.unlink()
    with pytest.raises(DataError, match=r"-v2\.tar: the shard is lost.*Run the command that wrote it"):
        convert(photos, out)
    convert(more, out, append=True)
    assert contents(out) == whole


def labels_of(out):
    return shardkit.open(out).column("label").tolist()


@pytest.fixture
def vectors(photos, out):
    """A dataset with a label of four columns, and a second table that has them in another order."""
    convert(table(photos / "a.csv", "image,A,B,C,D", "cat/0.png,1,2,3,4"), out, label="A..D")
    return table(photos / "b.csv", "image,A,C,B,D", "cat/2.png,1,3,2,4")


@pytest.mark.parametrize("label", [None, "A..D", "D,C,B,A"])
def test_label_columns_are_matched_by_name(vectors, out, label):
    convert(vectors, "like", like=out, label=label or "A,C,B,D")
    convert(vectors, out, append=True, label=label)
    assert labels_of(out) + labels_of("like") == [[1, 2, 3, 4]] * 3


def test_like_refuses_other_label_columns_and_names_the_right_ones(vectors, out):
    table(vectors, "image,B,A,C,D", "cat/2.png,2,1,3,4")
    with pytest.raises(UsageError, match="Give --label") as caught:
        convert(vectors, "like", like=out, label="A..D")
    convert(vectors, "like", like=out, label=str(caught.value).split()[-1])
    assert labels_of("like") == [[1, 2, 3, 4]]


def test_a_released_range_of_label_columns_is_spelled_out_once(vectors, photos, out):
    as_released(out)
    assert "name them one by one in --label" in convert(vectors, "like", like=out, label="A..D").notices[-1]
    convert(vectors, "like", like=out, label="A,B,C,D", overwrite=True)
    grown = shutil.copytree(out, out.with_name("grown"))
    convert(table(photos / "a.csv", "image,A,B,C,D", "cat/0.png,1,2,3,4", "dog/1.png,1,2,3,4"), grown, append=True)
    refused(vectors, out, "does not record the order.*add --label A,C,B,D", UsageError)
    convert(vectors, out, append=True, label="A,B,C,D")
    convert(table(vectors, "image,D,C,B,A", "cat/4.png,4,3,2,1"), out, append=True)
    assert labels_of(out) + labels_of(grown) + labels_of("like") == [[1, 2, 3, 4]] * 6


def numbered_table(photos, labels):
    return table(photos / "t.csv", "image,label", *map("{},{}".format, ["cat/0.png", "cat/2.png", "cat/4.png"], labels))


@pytest.mark.parametrize("classes", [None, "2,10,1"])
@pytest.mark.parametrize("labels", [[1, 2, 10], [1, 2]])
def test_integer_labels_find_the_classes_that_they_name(photos, out, tmp_path, labels, classes):
    convert(write_images(tmp_path / "folders", range(10, 13), classes=("1", "2", "10")), out, classes=classes)
    convert(numbered_table(photos, labels), "like", like=out)
    convert(numbered_table(photos, labels), out, append=True)
    names = shardkit.open(out).classes
    assert [int(names[label]) for label in labels_of(out)[3:] + labels_of("like")] == labels * 2


def test_an_integer_label_can_name_a_new_class_or_be_vouched_for_as_an_id(photos, out, tmp_path):
    convert(write_images(tmp_path / "folders", range(12, 15), classes=("1", "2", "3")), out)
    other = shutil.copytree(out, tmp_path / "other")
    convert(numbered_table(photos, [3, 7]), other, append=True)
    assert (shardkit.open(other).classes, labels_of(other)[3:]) == (["1", "2", "3", "7"], [2, 3])
    message = refused(numbered_table(photos, [0, 1, 2]), out, "If they are ids, add --classes")
    convert(numbered_table(photos, [0, 1, 2]), out, append=True, classes=message.split()[-1])
    assert labels_of(out) == [0, 1, 2] * 2


def test_folders_named_with_numbers_give_those_numbers_where_labels_are_plain(photos, out, tmp_path):
    convert(numbered_table(photos, [1, 2, 10]), out)
    folders = write_images(tmp_path / "folders", [10, 11], classes=("10", "2"))
    notices = convert(folders, "like", like=out).notices + convert(folders, out, append=True).notices
    assert not any("ids follow" in text for text in notices)
    for dataset in (shardkit.open(out).select([3, 4]), shardkit.open("like")):
        assert dataset.classes is None
        assert dataset.column("label").tolist() == [int(name.split("/")[0]) for name in dataset.names]


def test_a_split_that_the_source_lacks_learns_of_a_new_class(tmp_path):
    for split, numbers in (("train", [0]), ("test", [1])):
        write_images(tmp_path / "a" / split, numbers, classes=["cat"])
    convert(tmp_path / "a", tmp_path / "out")
    write_images(tmp_path / "b/train", [2], classes=["dog"])
    convert(tmp_path / "b", tmp_path / "out", append=True)
    assert_holds(tmp_path / "out/train", [0, 2])
    assert list(shardkit.open(tmp_path / "out/test").classes) == ["cat", "dog"]
