"""Running convert on an OUT that is not empty: resume, repair, overwrite and append."""

import os
import pickle
import shutil

import numpy as np
import pytest

import shardkit
from shardkit import DataError, StorageError, UsageError
from shardkit.storage import open_store
from shardkit.text import Notices
from shardkit.tools.index import index_shards
from shardkit.tools.verify import verify
from shardkit.write.plan import codec_versions
from tests.write.folders import assert_holds, contents, convert, cut_short, interrupted, stamps, write_images


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", range(24))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_resume_keeps_finished_shards_and_gives_the_same_bytes(photos, out, tmp_path):
    options = {"shards": 4, "normalize": "auto", "split": "train=0.5,val=0.5"}
    interrupted(photos, out, **options)
    for path in (out, out / "train"):
        with pytest.raises(DataError, match="has not finished"):
            shardkit.open(path)
    kept = stamps(out / "train")
    assert convert(photos, out, dry_run=True, **options).written == convert(photos, out, **options).written == 18
    assert len(kept) == 2 and kept.items() <= stamps(out / "train").items()
    convert(photos, tmp_path / "clean", **options)
    assert contents(out) == contents(tmp_path / "clean")


def test_resume_rewrites_a_shard_or_piece_that_was_cut_meanwhile(photos, out, tmp_path):
    interrupted(photos, out, shards=4)
    cut_short(out / "shard-00000-of-00004.tar")
    cut_short(next((out / ".shardkit").glob("shard-00001*")))
    convert(photos, out, shards=4)
    convert(photos, tmp_path / "clean", shards=4)
    assert contents(out) == contents(tmp_path / "clean")


def test_a_failed_run_resumes_under_on_error_skip(photos, out, tmp_path):
    cut_short(write_images(photos, range(24, 120)) / "dog" / "111.png")
    options = {"shards": 4, "shuffle": False, "resize": "4x4"}
    with pytest.raises(DataError, match=r"111\.png"):
        convert(photos, out, **options)
    assert convert(photos, out, on_error="skip", **options).written == 30
    convert(photos, tmp_path / "clean", on_error="skip", **options)
    assert contents(out) == contents(tmp_path / "clean")


@pytest.mark.parametrize("start", [interrupted, convert])
def test_changes_are_named_and_nothing_is_touched(photos, out, start):
    start(photos, out, shards=4, resize=6)
    before = contents(out)
    with pytest.raises(DataError, match=r"--resize was 6 and is now 7.*--overwrite"):
        convert(photos, out, shards=4, resize=7)
    with pytest.raises(DataError, match="--crop was not given and is now 4x5"):
        convert(photos, out, shards=4, resize=6, crop=(4, 5))
    os.utime(photos / "cat" / "0.png", (1, 1))
    with pytest.raises(DataError, match=r"modification time \(the last to change was \S*cat.0\.png\).*--overwrite"):
        convert(photos, out, shards=4, resize=6)
    write_images(photos, [24])
    with pytest.raises(DataError, match=r"had 24 samples and now has 25.*--overwrite") as caught:
        convert(photos, out, shards=4, resize=6)
    assert ("cat/24.png is new" in str(caught.value)) == (start is convert)
    assert contents(out) == before
    convert(photos, out, shards=2, overwrite=True)
    assert_holds(out, range(25))
    assert len(contents(out)) == 4


def test_another_codec_version_stops_a_resume(photos, out, monkeypatch):
    interrupted(photos, out, shards=4)
    monkeypatch.setattr("shardkit.write.request.codec_versions", lambda: {"pillow": "99.0"})
    with pytest.raises(DataError, match=r"pillow was [\d.]+ and is now 99\.0"):
        convert(photos, out, shards=4)


@pytest.mark.parametrize("resize", [None, 6])
def test_another_resizer_stops_only_a_resume_that_resizes(photos, out, monkeypatch, resize):
    interrupted(photos, out, shards=4, resize=resize)
    versions = codec_versions() | {"cykooz.resizer": "99.0"}
    monkeypatch.setattr("shardkit.write.request.codec_versions", lambda: versions)
    if resize:
        with pytest.raises(DataError, match=r"cykooz\.resizer was \S+ and is now 99\.0"):
            convert(photos, out, shards=4, resize=resize)
    else:
        assert convert(photos, out, shards=4).written == 12


def test_another_resizer_stops_a_resume_whose_transform_may_resize(photos, out, monkeypatch):
    options = {"shards": 4, "transform": dict, "resume": True}
    interrupted(photos, out, **options)
    monkeypatch.setattr("shardkit.write.request.codec_versions", lambda: codec_versions() | {"warp": "99"})
    with pytest.raises(DataError, match=r"warp was \S+ and is now 99"):
        convert(photos, out, **options)


def test_python_sources_resume_only_when_vouched_for(out, tmp_path):
    source = [{"x": np.full(3, number)} for number in range(12)]
    interrupted(source, out, shards=4)
    with pytest.raises(DataError, match="resume=True"):
        convert(source, out, shards=4)
    assert convert(source, out, shards=4, resume=True).written == 6
    convert(source, tmp_path / "clean", shards=4)
    assert contents(out) == contents(tmp_path / "clean")
    with pytest.raises(DataError, match="--overwrite"):
        convert(source, out, shards=4)


def test_a_finished_dataset_is_left_alone(photos, out):
    convert(photos, out, shards=2)
    before = stamps(out, "*")
    result = convert(photos, out, shards=2, workers=2)
    assert (result.status, result.written, result.samples) == ("unchanged", 0, 24)
    assert stamps(out, "*") == before


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
def test_a_deleted_shard_is_rewritten_alone(photos, out, container):
    cut_short(photos / "cat" / "4.png")
    options = {"shards": 3, "format": container, "on_error": "skip", "resize": 6, "normalize": "auto"}
    convert(photos, out, **options)
    whole = contents(out)
    for lost in sorted(out.glob("shard-*")):
        lost.unlink()
        others = stamps(out, "*")
        assert convert(photos, out, **options).status == "repaired"
        assert contents(out) == whole and others.items() <= stamps(out, "*").items()


def test_a_rewritten_shard_that_differs_is_not_published(out):
    convert([{"x": number} for number in range(4)], out, shards=2)
    (out / "shard-00001-of-00002.tar").unlink()
    before = contents(out)
    with pytest.raises(DataError, match=r"shard-00001-of-00002\.tar: written again, the shard differs"):
        convert([{"x": -number - 1} for number in range(4)], out, shards=2, resume=True)
    assert contents(out) == before


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_deleted_split_is_written_again(photos, out, split):
    convert(photos, out, split="train=0.5,val=0.5", normalize="auto")
    whole = contents(out)
    shutil.rmtree(out / split)
    assert convert(photos, out, split="train=0.5,val=0.5", normalize="auto").written == 12
    assert contents(out) == whole


def test_overwrite_keeps_the_old_dataset_until_the_end_and_the_users_files_for_good(photos, out):
    convert(photos, out, shards=2)
    theirs = {"notes.txt": b"mine", "shard-00007-of-00009.tar": b"mine too", "index-v2.bin": b"and this"}
    for name, data in theirs.items():
        (out / name).write_bytes(data)
    interrupted(photos, out, at="manifest.json", shards=3, resize=4, overwrite=True)
    assert_holds(out, range(24))
    assert convert(photos, out, shards=3, resize=4, overwrite=True).written == 0
    ours = ["index-v3.bin", "manifest.json", *(f"shard-0000{n}-of-00003-v3.tar" for n in range(3))]
    assert sorted(contents(out)) == sorted([*ours, *theirs]) and theirs.items() <= contents(out).items()
    assert shardkit.open(out)[0]["image"].shape == (4, 5, 3)


def test_overwrite_removes_splits_that_are_gone_but_no_dataset_of_another_command(photos, out):
    convert(photos, out, split="train=0.5,val=0.25,test=0.25")
    convert(photos, out / "other")
    (out / "test" / "notes.txt").write_text("mine")
    convert(photos, out, overwrite=True)
    left = ["index-v2.bin", "manifest.json", "other", "shard-00000-of-00001-v2.tar", "test"]
    assert sorted(os.listdir(out)) == left and os.listdir(out / "test") == ["notes.txt"]
    assert_holds(out / "other", range(24))
    with pytest.raises(DataError, match="holds other data"):
        convert(photos, out, split="train=0.5,other=0.5", overwrite=True)
    convert(photos, out, split="train=0.5,val=0.5", overwrite=True)
    assert sorted(os.listdir(out)) == ["other", "test", "train", "val"]


@pytest.mark.parametrize(("start", "damaged"), [(convert, "manifest.json"), (interrupted, ".shardkit/plan.json")])
def test_overwrite_replaces_what_has_a_damaged_manifest_or_plan(photos, out, start, damaged):
    start(photos, out, shards=4)
    cut_short(out / damaged)
    with pytest.raises(DataError, match=r"damaged.*--overwrite"):
        convert(photos, out, shards=4)
    convert(photos, out, shards=4, overwrite=True)
    assert_holds(out, range(24))
    assert len(contents(out)) == 6


def test_a_dataset_is_not_overwritten_from_itself(photos, out):
    convert(photos, out, split="train=0.5,val=0.5")
    before = contents(out)
    for source in (out, out / "train"):
        with pytest.raises(UsageError, match="the source"):
            convert(source, out, overwrite=True)
    assert contents(out) == before


def test_a_second_conversion_is_refused_while_the_first_runs(photos, out):
    with open_store(out).lock(".shardkit", False, Notices()):
        for _ in range(2):
            with pytest.raises(StorageError, match="another conversion is running"):
                convert(photos, out, overwrite=True)
    convert(photos, out)
    assert_holds(out, range(24))


def test_append_adds_new_samples_last_and_disturbs_nothing(photos, out):
    convert(photos, out, shards=2, normalize="auto", dtype="uint8")
    reader, shards = shardkit.open(out), stamps(out)
    names, pickled = list(reader.names), pickle.dumps(reader)
    write_images(photos, [100, 101], classes=("ant", "cat"))
    result = convert(photos, out, append=True)

    assert (result.status, result.written, result.samples) == ("appended", 2, 26)
    grown = shardkit.open(out)
    assert list(grown.names) == [*names, "ant/100.png", "cat/101.png"] and list(grown.rows) == list(range(26))
    assert grown.classes == ["cat", "dog", "ant"] and grown.fields == reader.fields
    assert shards.items() <= stamps(out).items() and len(contents(out)) == 5
    assert_holds(out, [*range(24), 100, 101])
    assert not verify(out)[0].problems
    for old in (reader, pickle.loads(pickled)):
        assert len(old) == 24 and np.array_equal(old[23]["image"], grown[23]["image"])

    whole = contents(out)
    assert convert(photos, out, append=True).status == "unchanged"
    for lost in ("shard-00000-of-00002.tar", "shard-00000-of-00001-v2.tar"):
        (out / lost).unlink()
    assert convert(photos, out, append=True).status == "repaired"
    assert contents(out) == whole


def test_append_refuses_another_recipe(photos, out):
    convert(photos, out, resize=6, append=True)
    write_images(photos, [24])
    with pytest.raises(UsageError, match="--append keeps the stored recipe, but --resize was 6 and is now 7"):
        convert(photos, out, resize=7, append=True)
    assert convert(photos, out, resize=6, append=True).written == 1


def test_append_under_split_never_puts_a_sample_in_two_splits(photos, out):
    convert(photos, out, split="train=0.5,val=0.5")
    before = {split: list(shardkit.open(out / split).names) for split in ("train", "val")}
    write_images(photos, range(24, 33))
    write_images(photos, [50], classes=("emu",))
    convert(photos, out, append=True)
    splits = {split: shardkit.open(out / split) for split in before}
    assert all(list(splits[split].names)[:12] == before[split] for split in before)
    assert len({name for dataset in splits.values() for name in dataset.names}) == sum(map(len, splits.values())) == 34
    assert sorted(row for dataset in splits.values() for row in dataset.rows) == list(range(34))
    assert all(dataset.classes == ["cat", "dog", "emu"] for dataset in splits.values())


def test_append_gives_a_new_class_to_every_split_and_can_add_a_split(tmp_path, out):
    write_images(tmp_path / "photos" / "train", range(4))
    write_images(tmp_path / "photos" / "val", range(4, 6))
    convert(tmp_path / "photos", out)
    write_images(tmp_path / "photos" / "train", [8], classes=("ant",))
    write_images(tmp_path / "photos" / "test", [6, 7])
    convert(tmp_path / "photos", out, append=True)
    for split, numbers in {"train": [0, 1, 2, 3, 8], "val": [4, 5], "test": [6, 7]}.items():
        assert_holds(out / split, numbers)
        assert shardkit.open(out / split).classes == ["cat", "dog", "ant"]


def test_append_takes_a_skipped_sample_once_it_is_mended(photos, out):
    cut_short(photos / "cat" / "4.png")
    convert(photos, out, on_error="skip")
    assert convert(photos, out, append=True).status == "unchanged"
    write_images(photos, [4])
    assert convert(photos, out, append=True).skipped == []
    assert_holds(out, range(24))


def test_append_takes_a_grown_array_but_not_another_with_the_same_row_names(tmp_path, out):
    rows = np.arange(60).reshape(20, 3)
    np.save(tmp_path / "x.npy", rows[:8])
    convert(tmp_path / "x.npy", out)
    np.save(tmp_path / "other.npy", rows[8:])
    with pytest.raises(DataError, match="other content under the name '0'"):
        convert(tmp_path / "other.npy", out, append=True)
    np.save(tmp_path / "x.npy", rows)
    convert(tmp_path / "x.npy", out, append=True)
    dataset = shardkit.open(out)
    np.testing.assert_array_equal([dataset[position]["array"] for position in range(len(dataset))], rows)


def test_an_unfinished_append_gives_way_to_a_larger_one(photos, out):
    convert(photos, out)
    write_images(photos, range(24, 30))
    interrupted(photos, out, append=True, shards=3)
    assert_holds(out, range(24))
    write_images(photos, [30])
    convert(photos, out, append=True)
    assert_holds(out, range(31))
    assert len(contents(out)) == 4


def test_an_interrupted_overwrite_replaces_nothing_unless_asked_again(photos, out, tmp_path):
    convert(photos, out, shards=4)
    more = write_images(tmp_path / "more", range(24, 36))
    interrupted(more, out, shards=4, overwrite=True)
    with pytest.raises(DataError, match=r"unfinished --overwrite.*--append"):
        convert(more, out, shards=4)
    assert_holds(out, range(24))
    assert convert(more, out, shards=4, append=True).status == "appended"
    assert_holds(out, range(36))
    assert all(not report.problems for report in verify(out))


def test_overwrite_spares_shards_that_the_source_only_indexes(photos, out, tmp_path):
    convert(photos, out, shards=2)
    index_shards([str(out / "shard-00000-of-00002.tar")], tmp_path / "half", {}, workers=1)
    with pytest.raises(UsageError, match="OUT holds the source"):
        convert(tmp_path / "half", out, overwrite=True)
    assert_holds(out, range(24))


@pytest.mark.parametrize("options", [{}, {"transform": dict}])
def test_append_refuses_a_second_table_even_if_it_starts_like_the_first(tmp_path, out, options):
    table = tmp_path / "table.csv"
    table.write_text("x,y\n0,a\n1.5,b\n")
    convert(table, out, **options)
    table.write_text("x,y\n0,a\n1.5,c\n2,d\n")
    with pytest.raises(DataError, match="other content under the name '1'"):
        convert(table, out, append=True, **options)
    table.write_text("x,y\n0,a\n1.5,b\n2,d\n")
    convert(table, out, append=True, **options)
    assert list(shardkit.open(out).column("y")) == ["a", "b", "d"]


def test_append_never_turns_stored_numbers_into_class_ids(tmp_path, out):
    table = tmp_path / "table.csv"
    table.write_text("x,label\n1,1\n2,0\n")
    convert(table, out)
    before = contents(out)
    table.write_text("x,label\n1,1\n2,0\n3,cat\n")
    with pytest.raises(DataError, match="its labels are plain numbers, and the source's stand for 0, 1, cat"):
        convert(table, out, append=True)
    assert contents(out) == before


def test_append_says_when_the_new_samples_lack_a_field(photos, out, tmp_path):
    convert(photos, out)
    unlabelled = write_images(tmp_path / "more", [30], classes=("",))
    assert "all earlier ones have: label." in convert(unlabelled, out, append=True).notices[0]


@pytest.mark.parametrize("workers", [1, 2])
def test_lost_shards_come_back_after_an_append_has_changed_the_draw(photos, out, workers):
    convert(photos, out, split="train=0.5,val=0.5", shards=2)
    convert(write_images(photos, range(24, 30)), out, append=True, shards=4)
    whole = contents(out)
    for lost in list(out.glob("*/shard-*")):
        lost.unlink()
    assert convert(photos, out, append=True, workers=workers).status == "repaired"
    assert contents(out) == whole


def test_lost_shards_of_drawn_splits_come_back_even_if_empty(out):
    source = [{"x": number, "note": "odd" if number % 2 else None} for number in range(1, 7)]
    options = {"split": "train=0.5,val=0.5", "shards": 4, "resume": True}
    convert(source, out, **options)
    whole = contents(out)
    for lost in list(out.glob("*/shard-*")):
        lost.unlink()
    result = convert(source, out, **options)
    assert (result.status, result.written, contents(out)) == ("repaired", 6, whole)


def test_a_lost_shard_whose_sample_has_left_the_source_is_an_error(photos, out):
    convert(photos, out)
    (out / "shard-00000-of-00001.tar").unlink()
    (photos / "dog" / "5.png").unlink()
    with pytest.raises(DataError, match=r"the shard is lost, and the source lacks its sample dog/5\.png"):
        convert(photos, out, append=True)


def test_a_split_is_not_written_through_two_outs_while_either_is_unfinished(tmp_path, out):
    photos, more = tmp_path / "photos", write_images(tmp_path / "more", [8, 9])
    write_images(photos / "train", range(4))
    write_images(photos / "val", range(4, 8))
    convert(photos, out)
    for first, second in (((photos, out), (more, out / "val")), ((more, out / "val"), (photos, out))):
        options = {"shards": 2, "overwrite" if first[1] == out else "append": True}
        interrupted(*first, at="shard-00001", **options)
        with pytest.raises(DataError, match="has not finished, and it writes to the same dataset"):
            convert(*second, append=True)
        convert(*first, **options)
    assert_holds(out / "val", range(4, 10))


def test_an_unfinished_append_does_not_pass_its_new_samples_for_a_deleted_split(tmp_path, out):
    photos = tmp_path / "photos"
    write_images(photos / "train", range(4))
    write_images(photos / "val", range(4, 8))
    convert(photos, out)
    write_images(photos / "val", range(8, 12))
    interrupted(photos, out, at="shard-00001", append=True, shards=2)
    shutil.rmtree(out / "val")
    convert(photos, out, append=True, shards=2)
    assert_holds(out / "val", range(4, 12))


@pytest.mark.parametrize("finished_before", [False, True])
def test_a_glob_does_not_take_the_shards_of_an_unfinished_conversion(photos, out, tmp_path, finished_before):
    if finished_before:
        convert(photos, out)
    interrupted(photos, out, shards=4, overwrite=True)
    for take in (convert, lambda pattern, to: index_shards([pattern], to)):
        with pytest.raises(DataError, match="has not finished"):
            take(str(out / "*.tar"), tmp_path / "new")


def test_append_draws_no_sample_of_a_split_that_was_moved_away_into_another(photos, out, tmp_path):
    convert(photos, out, split="train=0.5,test=0.5")
    (out / "test").rename(tmp_path / "held-out")
    with pytest.raises(DataError, match="test: the split is missing"):
        convert(write_images(photos, range(24, 30)), out, append=True)
    with pytest.raises(UsageError, match="the folder that holds the splits"):
        convert(photos, out / "train", append=True)
    assert len(shardkit.open(out / "train")) == 12


def test_splits_that_are_appended_to_one_by_one_agree_on_class_ids(out, tmp_path):
    write_images(tmp_path / "photos" / "train", range(12))
    write_images(tmp_path / "photos" / "val", range(12, 24))
    convert(tmp_path / "photos", out)
    convert(write_images(tmp_path / "a", [30], classes=("emu",)), out / "val", append=True)
    convert(write_images(tmp_path / "b", [32, 33], classes=("ant", "emu")), out / "train", append=True)
    assert shardkit.open(out / "val").column("label")[12:].tolist() == [2]
    assert shardkit.open(out / "train").column("label")[12:].tolist() == [3, 2]
