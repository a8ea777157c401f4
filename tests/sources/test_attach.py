"""--attach adds or replaces fields: arrays by position, tables and dicts by sample name."""

import json
import pickle

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardkit
from shardkit.errors import DataError, ShardkitError, UsageError
from shardkit.options import SourceOptions
from shardkit.sources.listing import list_source
from shardkit.storage import open_store
from shardkit.write.recipe.recipe import Recipe
from tests.cli.running import run
from tests.write.folders import contents, convert, interrupted, pixels_of, write_images
from tests.write.test_copying import stored

NAMES = ["cat/0.png", "cat/2.png", "dog/1.png", "dog/3.png"]
EMBEDDING = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    convert(write_images(tmp_path / "photos", range(4)), "a", encode="jpeg", shards=2)


def attached(attach, source="a", **options):
    result = convert(source, "out", attach=attach, overwrite=True, **options)
    return shardkit.open("out"), result.notices


def table(text, name="t.csv"):
    with open(name, "w", encoding="utf-8") as file:
        file.write(text)
    return name


def refused(attach, message, source="a"):
    with pytest.raises(ShardkitError, match=message) as caught:
        convert(source, "refused", attach=attach)
    assert not open_store("refused").entries()
    return str(caught.value)


def labels(dataset):
    return [dataset.classes[label] for label in dataset.column("label")]


def test_the_command_adds_an_array_and_fixes_labels():
    np.save("emb,1.npy", EMBEDDING)
    table("name,label\ndog/1.png,cat\n")
    run("convert", "a", "out", "--attach", "embedding=emb,1.npy", "--attach", "t.csv", "--workers", "1")
    new = shardkit.open("out")
    assert (new.names, labels(new), stored(new)) == (NAMES, ["cat", "cat", "cat", "dog"], stored("a"))
    np.testing.assert_array_equal(new.column("embedding"), EMBEDDING, strict=True)


def test_arrays_come_from_any_file_or_from_memory():
    np.savez("two.npz", other=np.arange(4), e=EMBEDDING)
    np.savez("one.npz", EMBEDDING)
    with h5py.File("e.h5", "w") as file:
        file["group/x"], file["unrelated"] = EMBEDDING, np.zeros(99)
    for attach in ("e=two.npz", "two.npz", "e=one.npz", "e=e.h5:group/x", {"e": EMBEDDING}, {"e": list(EMBEDDING)}):
        np.testing.assert_array_equal(attached(attach)[0].column("e"), EMBEDDING, strict=True)
    advice = refused("x=two.npz", "Choose one").rpartition("--attach ")[2]
    assert attached(advice)[0].column("x").tolist() == [0, 1, 2, 3]
    assert attached({"word": np.array(["007", "b", "", "d"])})[0].column("word").tolist() == ["007", "b", "", "d"]


def test_a_series_goes_by_name_if_its_index_is_text():
    assert attached({"x": pd.Series(range(4), NAMES[::-1])})[0].column("x").tolist() == [3, 2, 1, 0]
    assert attached({"x": pd.Series(range(4))})[0].column("x").tolist() == [0, 1, 2, 3]
    frame = pd.DataFrame(EMBEDDING[::-1], NAMES[::-1])
    np.testing.assert_array_equal(attached({"x": frame})[0].column("x"), EMBEDDING, strict=True)
    unsorted = pd.Series([3, 2, 1, 0], [3, 2, 1, 0])
    refused({"x": unsorted}, "sort_index")
    assert attached({"x": unsorted.sort_index()})[0].column("x").tolist() == [0, 1, 2, 3]


def test_a_compressed_array_is_read_by_chunk(monkeypatch):
    monkeypatch.setattr("shardkit.sources.arrays.rows._Blocks.can_hold", lambda array: False)
    with h5py.File("e.h5", "w") as file:
        file.create_dataset("e", data=EMBEDDING, chunks=(2, 3), compression="gzip")
    new, [notice] = attached("e=e.h5", shards=2)
    assert "shuffled in runs" in notice
    np.testing.assert_array_equal(new.column("e"), EMBEDDING)


def test_a_wrong_length_is_refused():
    np.save("short.npy", EMBEDDING[:3])
    refused("e=short.npy", r"short\.npy: it has 3 rows, and .* has 4 samples")
    refused({"e": range(5)}, "it has 5 rows")
    refused("short.npy", "say which field it is")
    refused("e=missing.npy", "no such file")


def test_positions_are_those_of_the_view():
    view = shardkit.open("a").select([3, 0])
    new, _ = attached({"e": EMBEDDING[:2], "label": {"cat/0.png": "dog"}}, view)
    assert (new.names, labels(new), new[0]["e"].tolist()) == (["dog/3.png", "cat/0.png"], ["dog", "dog"], [0, 1, 2])
    refused({"label": {"dog/3.png": 0}}, "several samples named 'dog/3.png'", shardkit.concat([view, view]))


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_names_and_texts_stay_as_typed(tmp_path, name):
    convert([{"code": "x", "weight": np.float32(1), "v": np.ones(2, np.int16)}] * 8, "rows")
    view = shardkit.open("rows")
    rows = [{"name": "7", "code": "007", "weight": 0.1, "v": [3, 4]}]
    if name == "t.parquet":
        pq.write_table(pa.Table.from_pylist(rows), name)
    else:
        table(json.dumps(rows[0]) if name == "t.jsonl" else 'name,code,weight,v\n7,007,0.1,"[3, 4]"\n', name)
    new, _ = attached(name, "rows")
    assert new.fields == view.fields
    np.testing.assert_equal(list(new), [*list(view)[:7], {"code": "007", "weight": np.float32(0.1), "v": [3, 4]}])
    refused(table("name,code\n007,y\n"), "no sample named '007'", "rows")
    refused(table("weight,v\n1,2\n"), "none of its columns", "rows")
    assert attached(table("which,weight\n1,2\n") + ":which", "rows")[0][1]["weight"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,label\ncat/9.png,dog\n", r"line 2: .* has no sample named 'cat/9\.png'"),
        ("name,label\ncat/0.png,dog\ncat/0.png,dog\n", r"line 3: the name 'cat/0\.png' is repeated: line 2"),
        ("name,label\n,dog\ncat/0.png,dog\n", "line 2: the sample's name is empty"),
        ("name,score\ncat/0.png,1\n", "'score' needs a row for every sample, and 3 have none"),
        ("name,label\ncat/0.png,2\n", "2 is no class id"),
        ("name,label\ncat/0.png,0.5\n", r"0\.5 is no class id"),
        ("name,label\ncat/0.png,Dog\n", "Write it as 'dog'"),
        ("name,label\ncat/0.png,dog\ncat/2.png,1\n", "ids alone, or names alone"),
        ("name,image\ncat/0.png,other.png\n", "does not fit the field 'image'"),
        ("cat/0.png,dog\ncat/2.png,dog\n", "no header"),
    ],
)
def test_a_faulty_table_is_refused(text, message):
    refused(table(text), message)


def test_a_field_of_ids_does_not_pass_for_row_names():
    convert([{"id": number + 1, "x": 0} for number in range(3)], "shifted")
    convert([{"id": number, "x": 0} for number in range(3)], "equal")
    refused(table("id,x\n1,5\n"), "none of its columns", "shifted")
    assert attached("t.csv", "equal")[0].column("x").tolist() == [0, 5, 0]


def test_accents_match_whether_composed_or_not(tmp_path):
    convert(write_images(tmp_path / "accents", range(2), ("cafe\u0301", "th\u00e9")), "b")
    new, _ = attached(table("name,label\ncaf\u00e9/0.png,the\u0301\nthe\u0301/1.png,caf\u00e9\n"), "b")
    assert (len(new.classes), new.column("label").tolist()) == (2, [1, 0])


def test_values_must_fit_the_field_unless_they_replace_all_of_it():
    convert([{"count": np.uint8(1), "v": np.ones(2)}] * 2, "rows")
    for cell in ("1.5", "300", "many"):
        refused(table(f"name,count\n0,{cell}\n"), "line 2: .* does not fit the field 'count', which is uint8", "rows")
    refused(table("name,count\n0,1\n1,many\n"), "line 3: 'many' does not fit", "rows")
    refused({"v": {"0": np.ones(3)}}, "does not fit the field 'v'", "rows")
    assert attached(table("name,count\n0,1.5\n1,300\n"), "rows")[0].column("count").tolist() == [1.5, 300]


def test_an_empty_cell_keeps_a_value_or_gives_none():
    text = ",file,Label,score\n0,cat/0.png,1.0,\n1,cat/2.png,,2\n2,dog/1.png,,3\n3,dog/3.png,0.0,4\n"
    new, [notice] = attached(table(text))
    assert (list(new.fields), labels(new)) == (["image", "label", "score"], ["dog", "cat", "dog", "cat"])
    assert [sample["score"] for sample in new] == [None, 2, 3, 4] and "line 3: label is empty" in notice


def test_labels_by_id_or_name_keep_the_ids_of_classes():
    assert labels(attached({"label": np.array([[1], [1], [0], [1]])})[0]) == ["dog", "dog", "cat", "dog"]
    new, [notice] = attached(table("name,label\ncat/2.png,ant\n"))
    assert (new.classes, new.column("label").tolist()) == (["cat", "dog", "ant"], [0, 2, 1, 1]) and "gain ant" in notice
    assert attached({"label": ["wild", "tame", "wild", "wild"]})[0].classes == ["tame", "wild"]
    refused({"label": np.arange(4)}, "under another name and give that to --label")
    new, _ = attached({"cluster": np.arange(4)}, label="cluster")
    assert (new.classes, new.column("label").tolist()) == (None, [0, 1, 2, 3])


def test_a_number_that_may_be_an_id_or_a_name_is_refused(tmp_path):
    convert(write_images(tmp_path / "numbered", range(2), ("1", "2")), "b")
    refused(table("name,label\n2/1.png,1\n"), "Title the column label:name or label:id", "b")
    assert labels(attached(table("name,label:name\n2/1.png,1\n"), "b")[0]) == ["1", "1"]
    assert labels(attached(table("name,label:id\n1/0.png,1\n"), "b")[0]) == ["2", "2"]
    assert labels(attached(table("name,label\n1/0.png,2\n"), "b")[0]) == ["2", "2"]


def test_a_replaced_image_keeps_its_role_and_encoding():
    new, _ = attached({"image": {"cat/2.png": pixels_of(9)}})
    assert new.fields == shardkit.open("a").fields
    assert [stored(new)[number] == stored("a")[number] for number in range(4)] == [True, False, True, True]
    assert attached({"image": np.zeros((4, 3, 8, 10), np.uint8)})[0].fields == new.fields
    new, _ = attached({"mask": np.ones((4, 8, 10), np.uint8)})
    assert (new.fields["mask"].role, stored(new)) == ("mask", stored("a"))
    refused({"mask": np.ones((4, 5, 5), np.uint8)}, "the mask is 5x5, but 'image' is 8x10")
    convert("photos", "normalised", normalize="imagenet")
    refused({"image": shardkit.open("normalised").column("image")}, "stored normalised", "normalised")


def test_a_folder_of_splits():
    for split, numbers in {"train": [0, 1, 2], "val": [2, 3]}.items():
        convert(shardkit.open("a").select(numbers), f"splits/{split}")
        np.save(f"emb-{split}.npy", EMBEDDING[numbers])
    refused("e=emb-train.npy", r"put \{split\} in its name", "splits")
    refused(table("name,label\ndog/1.png,cat\n"), r"as in train/dog/1\.png", "splits")
    convert("splits", "out", attach=["e=emb-{split}.npy", table("name,label\ntrain/dog/1.png,cat\ndog/3.png,eel\n")])
    train, val = shardkit.open("out/train"), shardkit.open("out/val")
    assert (labels(train), labels(val), train.classes) == (["cat"] * 3, ["dog", "eel"], ["cat", "dog", "eel"])
    np.testing.assert_array_equal(val.column("e"), EMBEDDING[2:])


def test_other_sources_and_options_see_the_attached_fields():
    assert labels(attached(table("name,label\ncat/0.png,eel\n"), "photos")[0]) == ["eel", "cat", "dog", "dog"]
    new, _ = attached(table("name,score\ndog/1.png,5\n"), only=["dog/1.png"])
    assert new.column("score").tolist() == [5]
    convert("a", "folds", attach={"fold": ["train", "val", "val", "train"]}, split_by="fold")
    assert shardkit.open("folds/val").names == NAMES[1:3]


def test_a_rerun_resumes_and_sees_other_values(tmp_path):
    np.save("e.npy", EMBEDDING)
    for out, attach in {"file": "e=e.npy", "memory": {"e": EMBEDDING.copy()}}.items():
        convert("a", f"whole-{out}", attach=attach, shards=3)
        interrupted("a", out, attach=attach, shards=3)
        assert convert("a", out, attach=attach, shards=3).written == 1
        assert contents(tmp_path / out) == contents(tmp_path / f"whole-{out}")
    np.save("e.npy", EMBEDDING.astype(np.float64))
    for out, attach in {"file": "e=e.npy", "memory": {"e": EMBEDDING + 1}}.items():
        with pytest.raises(DataError, match="--overwrite"):
            convert("a", out, attach=attach, shards=3)
    with pytest.raises(UsageError, match="OUT is the source"):
        convert("a", "a", attach="e=e.npy", overwrite=True)


def test_a_file_that_changes_meanwhile_publishes_nothing():
    def touch(sample):
        np.save("e.npy", np.zeros((4, 4), np.float32))
        return sample

    np.save("e.npy", EMBEDDING)
    with pytest.raises(DataError, match=r"e\.npy: the source changed"):
        convert("a", "out", attach="e=e.npy", transform=touch)


def test_a_worker_gets_only_its_own_rows():
    large = np.zeros((4, 100_000), np.uint8)
    np.save("large.npy", large)
    for source in ("a", "photos"):
        for attach, most in (("e=large.npy", 10_000), ({"e": large}, 110_000)):
            samples = list_source(source, SourceOptions.parse(attach=attach)).splits[""]
            assert len(pickle.dumps(samples.take(np.array([1])))) < most


def test_samples_with_a_replaced_label_still_move_in_blocks(tmp_path, monkeypatch):
    shardkit.convert([{"x": np.full(4, row), "label": row} for row in range(60)], tmp_path / "old", workers=1)
    (fixes := tmp_path / "fixes.csv").write_text("name,label\n7,0\n")
    singly, prepare = [], Recipe.prepare
    monkeypatch.setattr(Recipe, "prepare", lambda *given, **named: singly.append(1) or prepare(*given, **named))
    shardkit.convert(tmp_path / "old", tmp_path / "plain", shards=1, workers=1)
    plain = len(singly)
    shardkit.convert(tmp_path / "old", tmp_path / "new", attach=fixes, shards=1, workers=1)
    assert shardkit.open(tmp_path / "new").column("label").tolist() == [0 if row == 7 else row for row in range(60)]
    assert len(singly) - plain < plain + 30
