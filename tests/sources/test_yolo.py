"""YOLO as a source."""

import shutil

import numpy as np
import pytest

import shardkit
from tests.sources.annotating import converted, follow, objects, picture, refusal, said, write

LINE, BOX = "1 0.25 0.5 0.25 0.3\n", (5, 7, 15, 13)
NAMES = "names: [cat, dog]\n"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "pets"
    for name, text in {"train/a": LINE, "train/empty": "", "train/missing": None, "val/b": "0" + LINE[1:]}.items():
        picture(root / f"images/{name}.jpg")
        if text is not None:
            write(root / f"labels/{name}.txt", text)
    write(root / "data.yaml", "train: images/train\nval: images/val\n" + NAMES)
    return root


def check(out, classes=("cat", "dog")):
    train, val = shardkit.open(out / "train"), shardkit.open(out / "val")
    assert train.classes == val.classes == list(classes)
    assert list(objects(train).values()) == [[(classes[1], *BOX)], [], []]
    assert list(objects(val).values()) == [[(classes[0], *BOX)]]


@pytest.mark.parametrize(
    "splits",
    [
        "train: images/train/\nval: ./images/val\ntest:  # none\n",
        "path: ../pets\ntrain: [images/train]\nval:\n  - images/val\ntest: null\n",
        "path: pets\ntrain: images\\train\nval: images/val\nnc: 2\n",
        "path: /content/datasets/gone\ntrain: images/train\nval: images/val\n",
        "train: ../images/train\nval: ../images/val\ntest: ../images/test\n",
        "train: ROOT/images/train\nval: D:\\work\\pets\\images\\val\n",
        "train: train.txt\nval: lists/val.txt\n",
    ],
)
def test_the_ways_to_name_splits(root, out, splits):
    write(
        root / "train.txt",
        f"./images/train/a.jpg\r\n\r\n{root}/images/train/empty.jpg\r\ndata/images/train/missing.jpg",
    )
    write(root / "lists/val.txt", "C:\\pets\\images\\val\\b.jpg\n")
    converted(write(root / "data.yaml", splits.replace("ROOT", str(root)) + NAMES), out, "train")
    check(out)


@pytest.mark.parametrize(
    ("names", "classes"),
    [("names:\n  1: no\n  0: 007\n", ("007", "no")), ("nc: 2\n", ("0", "1")), ("names: [a, a]", ("a (0)", "a (1)"))],
)
def test_class_names_stay_as_typed(root, out, names, classes):
    text = "train: images/train\nval: images/val\n" + names
    converted(write(root / "data.yaml", text.replace("\n", "\r\n").encode("utf-8-sig")), out, "train")
    check(out, classes)


@pytest.mark.parametrize("form", ["advice", "zip", "yaml in zip", "root", "classes.txt", "classes"])
def test_the_ways_to_give_the_folder(root, tmp_path, out, form):
    archive = shutil.make_archive(tmp_path / "export", "zip", tmp_path, "pets")
    if form in ("root", "classes.txt", "classes"):
        moved = (root / "data.yaml").rename(tmp_path / "elsewhere.yml")
    if form == "classes.txt":
        write(root / "labels/classes.txt", "cat\r\ndog\r\n\r\n")
    if form in ("advice", "classes.txt"):
        follow(said(root, out), "--annotations yolo")
    elif form == "classes":
        assert "--classes" in refusal(root, out, annotations="yolo")
        converted(root, out, "train", annotations="yolo", classes="cat,dog")
    elif form == "root":
        converted(moved, out, "train", root=str(root))
    else:
        converted(archive if form == "zip" else f"{archive}/pets/data.yaml", out, "train", annotations="yolo")
    check(out)


def test_labels_beside_their_images_as_people_save_them(tmp_path, out):
    text = "\r\n1.0\t0.25  5e-1 .25 0.3 \r\n\r\n"
    for name, content in {"a.TXT": text.encode("utf-8-sig"), "b.rf.1.txt": text.encode("utf-16")}.items():
        write(tmp_path / "images" / name, content)
        picture(tmp_path / "images" / f"{name[:-4]}.JPG")
    write(tmp_path / "images/classes.txt", "cat\ndog")
    dataset = converted(tmp_path / "images", out, annotations="yolo")
    assert objects(dataset) == {"a.JPG": [("dog", *BOX)], "b.rf.1.JPG": [("dog", *BOX)]}


def test_missing_and_stray_label_files_are_named(root, out):
    write(root / "labels/train/gone.txt", LINE)
    message = " ".join(said(root / "data.yaml", out).split())
    assert "1 label file with no image" in message and "labels/train/gone.txt" in message
    assert "1 image with no label file will have no objects: images/train/missing.jpg" in message
    shutil.rmtree(root / "labels")
    assert "found no image with a label file" in refusal(root / "data.yaml", out, overwrite=True)


def test_polygons_give_boxes_and_masks(root, out):
    write(root / "labels/val/b.txt", "0 0.125 0.35 0.375 0.35 0.375 0.65 0.125 0.65\n")
    converted(root / "data.yaml", out, "val")
    check(out)
    assert "a.txt: it has a box without a polygon" in refusal(root / "data.yaml", out, instances=True, overwrite=True)
    wanted = np.zeros((1, 20, 40))
    wanted[0, 7:13, 5:15] = 1
    dataset = converted(root / "data.yaml", out, "val", instances=True, overwrite=True, only=["b"])
    np.testing.assert_array_equal(dataset[0]["instances"], wanted)


@pytest.mark.parametrize(("width", "points"), [(3, "0.25 0.5 2 0.3 0.3 0"), (2, "0.25 0.5 -1 -1")])
def test_pose_rows_give_keypoints(root, out, width, points):
    write(root / "labels/train/a.txt", f"{LINE.strip()} {points}\n")
    config = write(root / "data.yaml", f"train: images/train\nkpt_shape: [2, {width}]\n{NAMES}")
    dataset = converted(config, out, "train", resize=10)
    assert dataset[0]["keypoints"].tolist() == [[[5, 5, 2], [0, 0, 0]]]
    assert dataset[1]["keypoints"].shape == (0, 2, 3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 0.5 0.5 0.1 0.1", "not among 0, 1"),
        ("0.5 0.5 0.5 0.1 0.1", "not among 0, 1"),
        ("0 0,5 0,5 0,1 0,1", "not numbers"),
        ("0 0.5 0.5 0.1", "neither"),
        ("0 0.5 0.5 0.1 0.1 0.97", "neither"),
        ("0 10 10 5 5", "outside 0 to 1"),
        ("0 nan 0.5 0.1 0.1", "outside 0 to 1"),
    ],
)
def test_a_bad_line_is_named_and_can_be_skipped(root, out, line, cause):
    write(root / "labels/train/empty.txt", f"{LINE}\n{line}\n")
    message = refusal(root / "data.yaml", out)
    assert cause in message and "labels/train/empty.txt: line 3" in message
    assert len(converted(root / "data.yaml", out, "train", on_error="skip", overwrite=True)) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: [\n", "cannot be read as YAML"),
        ("epochs: 3\n", "not YOLO's data.yaml"),
        (f"train: images/train\nnc: 3\n{NAMES}", "nc is 3"),
        (f"train: images/train\nval: images/other\n{NAMES}", "found no images for val"),
        (f"train: images/train\nkpt_shape: 17\n{NAMES}", "kpt_shape"),
    ],
)
def test_a_bad_yaml_file_is_named(root, out, text, cause):
    message = refusal(write(root / "data.yaml", text), out)
    assert cause in message and "data.yaml" in message


def test_a_rerun_sees_a_changed_or_new_label_file_and_append_adds_images(root, out):
    converted(root / "data.yaml", out, "train")
    picture(root / "images/val/c.jpg", 9)
    write(root / "labels/val/c.txt", LINE)
    assert objects(converted(root / "data.yaml", out, "val", append=True))["images/val/c.jpg"] == [("dog", *BOX)]
    for name in ("missing", "empty"):
        converted(root / "data.yaml", out, "train", overwrite=True)
        write(root / f"labels/train/{name}.txt", LINE)
        assert "--overwrite" in refusal(root / "data.yaml", out)


@pytest.mark.parametrize("has_lists", [True, False])
def test_darknet_and_cvat_folders_give_splits(tmp_path, out, has_lists):
    root = tmp_path / "in"
    write(root / "obj.names", "cat\ndog\n")
    for split in ("train", "valid"):
        name = f"obj/{split[0]}" if has_lists else f"obj_{split}_data/a"
        picture(root / f"{name}.png")
        write(root / f"{name}.txt", LINE)
        if has_lists:
            write(root / f"{split}.txt", f"data/{name}.png\n")
    assert objects(converted(root, out, "valid", annotations="yolo")) == {f"{name}.png": [("dog", *BOX)]}


def test_a_path_of_another_machine_does_not_lead_to_another_split(root, out):
    config = write(root / "data.yaml", f"train: images/train\nval: /content/valid/images\n{NAMES}")
    assert "found no images for val" in refusal(config, out)


@pytest.mark.parametrize(
    ("rest", "shape"),
    [
        ("0.25 0.5 0.25 0.3 0.2 0.4 1 0 0 0", [2, 3]),
        ("0.25 0.5 0.25 0.3 0.2 0.4 0.3 0.6 0 0", [3, 2]),
        ("0.125 0.35 0.375 0.35 0.375 0.65 0.125 0.65", None),
        ("0.6 0.6 0.65 0.62 0.63 0.67 0.58 0.65", None),
        ("0.25 0.5 0.25 0.3", None),
    ],
)
def test_pose_rows_without_kpt_shape_get_a_notice(root, out, rest, shape):
    for name in ("train/a", "val/b"):
        write(root / f"labels/{name}.txt", f"0 {rest}\n")
    message = " ".join(said(root / "data.yaml", out).split())
    assert f"kpt_shape: {shape}" in message if shape else "kpt_shape" not in message


@pytest.mark.parametrize("folder", ["labels/train/night", "images/train/night"])
@pytest.mark.parametrize("has_yaml", [True, False])
def test_label_files_in_a_folder_without_images_are_named(root, out, folder, has_yaml):
    write(root / folder / "gone.txt", LINE)
    write(root / "images/train/notes/README.txt", "Taken in 2020.")
    if not has_yaml:
        (root / "data.yaml").unlink()
    message = " ".join(said(root, out, "--annotations", "yolo", "--classes", "cat,dog").split())
    assert "1 label file with no image" in message and f"{folder}/gone.txt" in message
    check(out)
