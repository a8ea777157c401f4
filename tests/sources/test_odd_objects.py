"""Objects as people's own scripts and datasets give them."""

import numpy as np
import pytest

import shardkit
from tests.objects import COUNTS, assert_matches_its_image, samples
from tests.sources.annotating import (
    annotation,
    coco,
    converted,
    image,
    objects,
    picture,
    refusal,
    said,
    voc_object,
    voc_page,
    write,
)

DOG = [("dog", 2, 4, 12, 10)]


def as_hugging_face(sample):
    return {"image": sample["image"], "objects": {name: sample[name] for name in ("boxes", "box_labels")}}


def as_torchvision(sample):
    return sample["image"], {
        "boxes": np.reshape(sample["boxes"], (-1, 4)),
        "box_labels": np.int64(sample["box_labels"]),
    }


def as_records(sample):
    return sample["image"], [{"boxes": box, "box_labels": label} for label, box in enumerate(sample["boxes"])]


@pytest.mark.parametrize("form", [as_hugging_face, as_torchvision, as_records])
def test_boxes_nested_in_a_python_sample_get_a_notice_whose_option_moves_them(form, tmp_path):
    source = list(map(form, samples()))
    result = shardkit.convert(source, tmp_path / "kept", workers=1, progress=False)
    assert any("--boxes boxes" in notice for notice in result.notices)
    dataset = converted(source, tmp_path / "out", boxes="boxes", crop=12)
    assert list(dataset.fields) == ["image", "boxes", "box_labels"]
    assert 0 < sum(map(assert_matches_its_image, dataset)) < sum(COUNTS)


def test_corners_in_four_columns_get_a_notice_whose_options_move_them(tmp_path):
    picture(tmp_path / "in" / "a.png")
    table = write(tmp_path / "in" / "a.csv", "image,xmin,ymin,xmax,ymax\na.png,2,4,12,10\n")
    assert "--stack box=xmin..ymax --boxes box" in " ".join(said(table, tmp_path / "kept", "--resize", 10).split())
    dataset = converted(table, tmp_path / "out", resize=10, stack="box=xmin..ymax", boxes="box")
    assert dataset[0]["box"].tolist() == [[1, 2, 6, 5]]


def test_coco_with_nan_and_an_empty_dict_for_a_segmentation(tmp_path):
    outlined = annotation(1, segmentation=[[2, 4, 12, 4, 12, 10, 2, 10]])
    found = [annotation(1, area=float("nan"), segmentation={}), outlined]
    source = coco(tmp_path / "in" / "a.json", [image(1, latitude=float("nan"))], found, folder=tmp_path / "in")
    sample = converted(source, tmp_path / "out", instances=True)[0]
    assert (sample["area"].tolist(), sample["instances"].sum(axis=(1, 2)).tolist()) == ([60, 60], [0, 60])


def test_shares_in_a_format_of_pixels_are_refused(tmp_path):
    folder, shares = tmp_path / "in", (0.1, 0.1, 0.5, 0.5)
    source = coco(folder / "a.json", [image(1)], [annotation(1, bbox=shares)], folder=folder)
    assert "a.json, image 1: all its boxes lie within the first pixel" in refusal(source, tmp_path / "out")
    write(folder / "1.xml", voc_page(voc_object("dog", shares)))
    assert "1.xml: all its boxes lie within the first pixel" in refusal(folder, tmp_path / "out", annotations="voc")


def test_voc_objects_inside_another_element(tmp_path):
    picture(tmp_path / "in" / "a.png")
    write(tmp_path / "in" / "a.xml", voc_page(f"<objects>{voc_object('dog')}</objects>"))
    assert objects(converted(tmp_path / "in", tmp_path / "out", annotations="voc")) == {"a.png": DOG}


def test_yolo_labels_are_named_where_none_of_a_split_has_an_image(tmp_path):
    for split, stem in (("train", "a"), ("val", "other")):
        picture(tmp_path / "in" / "images" / split / "a.png")
        write(tmp_path / "in" / "labels" / split / f"{stem}.txt", "0 0.5 0.5 0.2 0.2")
    source = write(tmp_path / "in" / "data.yaml", "train: images/train\nval: images/val\nnames: [dog]")
    assert "other.txt" in said(source, tmp_path / "out")
