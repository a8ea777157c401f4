"""Hugging Face's columns of objects."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardkit
from tests.sources.annotating import converted, follow, objects, picture, refusal, said, write

ROWS = [
    [],
    [
        {"id": 7, "bbox": [0.0, 0.0, 4.0, 4.0], "category": 0, "area": 16},
        {"id": 8, "bbox": [12.0, 4.0, 10.0, 6.0], "category": 1, "area": 60},
    ],
]
LABEL = {"_type": "ClassLabel", "names": ["cat", "dog"]}
OPTIONS = {"boxes": "bbox:xywh", "per_box": "category,area", "crop": 20}
DOG = [[], [("dog", 2, 4, 12, 10)]]


def as_lists(records):
    return {key: [record[key] for record in records] for key in ROWS[1][0]}


def parquet(path, cells, feature):
    picture(path.with_suffix(".png"))
    image = {"bytes": path.with_suffix(".png").read_bytes(), "path": None}
    table = pa.table({"id": [1, 2], "image": [image] * 2, "objects": cells})
    described = json.dumps({"info": {"features": {"objects": feature}}})
    pq.write_table(table.replace_schema_metadata({"huggingface": described}), path)
    return path


@pytest.mark.parametrize(
    ("cells", "feature"),
    [
        (list(map(as_lists, ROWS)), {"_type": "Sequence", "feature": {"category": LABEL}}),
        (list(map(as_lists, ROWS)), {"category": {"_type": "List", "feature": LABEL}}),
        (ROWS, [{"category": LABEL}]),
        ([None, ROWS[1]], {"_type": "List", "feature": {"category": LABEL}}),
    ],
)
def test_parquet_gives_a_field_for_each_member_and_the_class_names(tmp_path, cells, feature):
    dataset = converted(parquet(tmp_path / "a.parquet", cells, feature), tmp_path / "out", **OPTIONS)
    assert list(objects(dataset, "category", "bbox").values()) == DOG
    assert [dataset[1][name].tolist() for name in ("area", "objects_id")] == [[60], [8]]


def test_like_brings_the_options_and_the_ids(tmp_path):
    first = parquet(tmp_path / "a.parquet", ROWS, [{"category": LABEL}])
    fields = "image,boxes=bbox,box_labels=category"
    converted(first, tmp_path / "a", boxes="boxes:xywh", fields=fields, crop=20, classes="dog,cat")
    dataset = converted(first, tmp_path / "b", like=tmp_path / "a", fields=fields)
    assert (dataset.classes, list(objects(dataset).values())) == (["dog", "cat"], DOG)


def test_without_the_option_the_column_stays_json_and_a_notice_gives_it(tmp_path):
    message = said(parquet(tmp_path / "a.parquet", ROWS, [{"category": LABEL}]), tmp_path / "out", "--crop", 20)
    dataset = shardkit.open(tmp_path / "out")
    assert (dataset[1]["objects"], dataset.classes) == (ROWS[1], None)
    follow(message, "--boxes")
    assert list(objects(shardkit.open(tmp_path / "out"), "category", "bbox").values()) == DOG


@pytest.mark.parametrize("classes", [None, ["dog", "eel", "cat"]])
def test_a_dataset_that_is_converted_again_keeps_each_box_its_class(tmp_path, classes):
    converted(parquet(tmp_path / "a.parquet", ROWS, [{"category": LABEL}]), tmp_path / "a", **OPTIONS)
    dataset = converted(tmp_path / "a", tmp_path / "b", classes=classes)
    assert (dataset.classes, list(objects(dataset, "category", "bbox").values())) == (classes or ["cat", "dog"], DOG)


@pytest.mark.parametrize("shape", [list, as_lists])
@pytest.mark.parametrize("names", [None, ["cat", "dog"]])
def test_metadata_files_take_names_or_classes(tmp_path, shape, names):
    lines = []
    for number, row in enumerate(ROWS):
        picture(tmp_path / f"in/train/{number}.png")
        row = [{**one, "category": names[one["category"]]} for one in row] if names else row
        lines.append(json.dumps({"file_name": f"{number}.png", "objects": shape(row)}))
    write(tmp_path / "in/train/metadata.jsonl", "\n".join(lines))
    dataset = converted(tmp_path / "in", tmp_path / "out", "train", classes=None if names else "cat,dog", **OPTIONS)
    assert list(objects(dataset, "category", "bbox").values()) == DOG


def test_a_class_without_a_name_is_named(tmp_path):
    path = parquet(tmp_path / "a.parquet", ROWS, [{"category": {**LABEL, "names": ["cat"]}}])
    assert "a.parquet, row 2: not all of [0 1] are names of classes" in refusal(path, tmp_path / "out", **OPTIONS)


@pytest.mark.parametrize(("labels", "as_attribute"), [([1], True), (["dog"], True), (np.array([1]), False)])
def test_the_classes_of_a_python_source_name_its_box_labels(tmp_path, labels, as_attribute):
    class Scenes(list):
        classes = ("cat", "dog") if as_attribute else None

    scenes = Scenes([{"image": np.zeros((20, 20, 3), np.uint8), "boxes": [[2, 4, 12, 10]], "box_labels": labels}])
    dataset = converted(scenes, tmp_path, image="image", boxes="boxes", classes=None if as_attribute else "cat,dog")
    assert list(objects(dataset).values()) == DOG[1:]


def test_a_member_that_is_respelled_still_follows_its_boxes(tmp_path):
    cells = [[{"bbox": record["bbox"], "Label": record["category"]} for record in records] for records in ROWS]
    source = parquet(tmp_path / "a.parquet", cells, [{"Label": LABEL}])
    assert (
        list(objects(converted(source, tmp_path / "out", boxes="bbox:xywh", crop=20), "label", "bbox").values()) == DOG
    )
