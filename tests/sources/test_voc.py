"""Pascal VOC as a source."""

import shutil

import pytest

import shardkit
from tests.sources.annotating import converted, follow, objects, picture, refusal, said, voc_object, voc_page, write

BOX = (2, 4, 12, 10)
HEAD = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def voc(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    pages = {
        "a": [voc_object("person", inner=HEAD + "<difficult>1</difficult>"), voc_object("cat", (1, 1, 40, 20))],
        "b": [voc_object("bird", (0, 2.5, 7.25, 9), "<truncated>1</truncated>")],
        "c": [],
        "spare": [voc_object("cat")],
    }
    for name, found in pages.items():
        write(root / f"Annotations/{name}.xml", voc_page(*found, filename=f"{name}.jpg"))
        picture(root / f"JPEGImages/{name}.jpg")
        picture(root / f"SegmentationClass/{name}.png")
    picture(root / "JPEGImages/t.jpg")
    for name, text in {
        "train": "a\nc\n",
        "val": "b\n",
        "trainval": "a\nb\nc\n",
        "test": "t\n",
        "cat_val": "b -1",
    }.items():
        write(root / f"ImageSets/Main/{name}.txt", text)
    return root


@pytest.mark.parametrize("form", ["folder", "tar", "advice"])
def test_the_devkit_gives_its_splits(voc, tmp_path, out, form):
    if form == "advice":
        follow(said(voc, out), "--annotations voc")
    else:
        source = shutil.make_archive(tmp_path / "voc", "tar", tmp_path, "VOCdevkit") if form == "tar" else voc
        converted(source, out, "train", annotations="voc")
    train, val, test = (shardkit.open(out / split) for split in ("train", "val", "test"))
    assert train.classes == val.classes == ["bird", "cat", "person"]
    assert list(objects(train).values()) == [[("person", *BOX), ("cat", 0, 0, 40, 20)], []]
    assert list(objects(val).values()) == [[("bird", 0, 1.5, 7.25, 9)]]
    assert [train[0]["difficult"].tolist(), train[0]["truncated"].tolist(), val[0]["truncated"]] == [[1, 0], [0, 0], 1]
    assert (len(test), test[0].get("boxes"), (out / "trainval").exists()) == (1, None, False)


def test_files_in_no_split_are_named_with_a_command_that_takes_them(voc, out):
    message = said(voc, out, "--annotations", "voc")
    assert "spare.xml" in message
    follow(message, "Annotations")
    assert list(objects(shardkit.open(out))) == ["a.jpg", "b.jpg", "c.jpg", "spare.jpg"]


def test_a_flat_folder_as_people_save_it(tmp_path, out):
    root, page = tmp_path / "in", voc_page(voc_object(" café "), filename="C:\\photos\\old name.jpg", size=(0, 0))
    saved = {
        "a.XML": page.replace("\n", "\r\n").encode("utf-8-sig"),
        "b.v2.xml": page.encode("utf-16"),
        "c.xml": f'\n<?xml version="1.0" encoding="ISO-8859-1"?>{page}'.encode("latin-1"),
        "renamed.xml": page,
        "project.xml": "<project/>",
    }
    for name, content in saved.items():
        write(root / name, content)
    for name in ("a.JPG", "b.v2.png", "c.jpeg", "old name.jpg", "bare.jpg"):
        picture(root / name)
    message = said(root, out, "--annotations", "voc")
    assert "project.xml" in message and "1 image with no XML file" in message
    wanted = {name: [("café", *BOX)] for name in ("a.JPG", "b.v2.png", "c.jpeg", "old name.jpg")}
    assert objects(shardkit.open(out)) == wanted


@pytest.mark.parametrize(
    ("pages", "images", "root"),
    [("in/{}", "in/{}", None), ("in/{}/annotations", "in/{}/images", None), ("in/labels/{}", "in/images/{}", None),
     ("in/{}", "elsewhere/{}", "elsewhere")],
)  # fmt: skip
def test_folders_give_splits(tmp_path, out, pages, images, root):
    for level, split in enumerate(("train", "valid")):
        write(tmp_path / pages.format(split) / "a.xml", voc_page(voc_object(split)))
        picture(tmp_path / images.format(split) / "a.png", level)
    valid = converted(tmp_path / "in", out, "valid", annotations="voc", root=root and str(tmp_path / root))
    assert (list(objects(valid).values()), valid[0]["image"].max()) == ([[("valid", *BOX)]], 1)


FAULTS = {
    "cannot be read as XML": voc_page(voc_object("cat"))[:-20],
    "bndbox/xmin is '3,5'": voc_page(voc_object("cat", ("3,5", 5, 12, 10))),
    "has no name": voc_page(voc_object("")),
    "difficult is 'very'": voc_page(voc_object("cat", inner="<difficult>very</difficult>")),
    "inverted": voc_page(voc_object("cat", (12, 5, 3, 10))),
    "[12.0, 5.0, 11.0, 10.0] is inverted": voc_page(voc_object("cat", (12, 5, 11, 10))),
    "[3.0, 5.0, 12.0, 4.0] is inverted": voc_page(voc_object("cat", (3, 5, 12, 4))),
    "annotated as 80 wide": voc_page(size=(40, 80)),
}


@pytest.mark.parametrize("cause", [*FAULTS, "found no image"])
def test_a_bad_file_is_named_and_can_be_skipped(voc, out, cause):
    if cause in FAULTS:
        write(voc / "Annotations/c.xml", FAULTS[cause])
    else:
        (voc / "JPEGImages/c.jpg").unlink()
    message = refusal(voc, out, annotations="voc")
    assert cause in message and "Annotations/c.xml" in message
    dataset = converted(voc, out, "train", annotations="voc", on_error="skip", overwrite=True)
    assert list(dataset.names) == ["JPEGImages/a.jpg"]


def test_a_listed_name_without_a_file_is_named(voc, out):
    write(voc / "ImageSets/Main/val.txt", "\ufeffb\r\n\r\nt\r\n")
    assert "val.txt, line 3: there is no Annotations/t.xml" in refusal(voc, out, annotations="voc")


def test_a_rerun_sees_a_changed_file_and_append_keeps_the_ids(voc, out):
    converted(voc, out, "val", annotations="voc")
    write(voc / "ImageSets/Main/val.txt", "b\nspare\n")
    write(voc / "Annotations/spare.xml", voc_page(voc_object("ant")))
    val = converted(voc, out, "val", append=True)
    assert val.classes == ["bird", "cat", "person", "ant"]
    assert objects(val)["JPEGImages/spare.jpg"] == [("ant", *BOX)]
    write(voc / "Annotations/b.xml", voc_page())
    assert "other content" in refusal(voc, out, append=True)


def test_a_copied_file_does_not_take_the_image_of_its_original(tmp_path, out):
    picture(tmp_path / "in/a.jpg")
    for name in "ab":
        write(tmp_path / f"in/{name}.xml", voc_page(voc_object(name), filename="a.jpg"))
    assert "b.xml: a.xml, b.xml all lead to the image" in refusal(tmp_path / "in", out, annotations="voc")
    assert objects(converted(tmp_path / "in", out, annotations="voc", on_error="skip")) == {"a.jpg": [("a", *BOX)]}


def test_a_box_of_one_pixel_is_kept(voc, out):
    write(voc / "Annotations/b.xml", voc_page(voc_object("cat", (12, 5, 12, 5))))
    assert list(objects(converted(voc, out, "val", annotations="voc")).values()) == [[("cat", 11, 4, 12, 5)]]
