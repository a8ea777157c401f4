"""Boxes and their rows at conversion: forms, sources, geometry, faults and advice."""

import json
import re

import h5py
import numpy as np
import pytest
from PIL import Image

import shardkit
from shardkit.errors import BadSampleError, UsageError
from shardkit.formats.manifest import MANIFEST
from shardkit.tools.drawing import PANEL, color_of
from shardkit.transforms import CenterCrop, Compose, RandomFlip
from tests.cli.running import run
from tests.objects import COUNTS, ROLES, assert_matches_its_image, converted, sample_with, samples

IMAGE = np.zeros((40, 80, 3), np.uint8)
CORNERS = [[40, 10, 60, 20]]
FORMS = {
    "bbox": [40, 10, 60, 20],
    "bbox:xywh": [40, 10, 20, 10],
    "bbox:cxcywh": [50, 15, 20, 10],
    "bbox:relative": [0.5, 0.25, 0.75, 0.5],
    "bbox:xywh:relative": [0.5, 0.25, 0.25, 0.25],
    "bbox:cxcywh:relative": [0.625, 0.375, 0.25, 0.25],
}


def with_boxes(*boxes, **others):
    return [{"image": IMAGE, "bbox": each, **others} for each in boxes]


def version(out):
    return json.loads((out / MANIFEST).read_text())["version"]


@pytest.mark.parametrize(
    ("options", "drops"),
    [
        ({}, False),
        ({"crop": 8, "format": "tfrecord"}, True),
        ({"resize": 48, "crop": (16, 80), "interpolation": "nearest", "encode": "png"}, True),
        ({"pad": 16, "interpolation": "nearest", "tile": 8}, False),
        ({"transform": Compose([CenterCrop(8), RandomFlip()])}, True),
        ({"transform": lambda sample: CenterCrop(8)(sample, np.random.default_rng(0))}, True),
    ],
)
def test_objects_follow_a_conversion_and_a_second_one(options, drops, tmp_path):
    count = sum(map(assert_matches_its_image, converted(tmp_path / "out", **options)))
    assert 0 < count < sum(COUNTS) if drops else count == sum(COUNTS)
    for name, again in {"cropped": {"crop": 64}, "flipped": {"transform": RandomFlip(1)}}.items():
        assert sum(map(assert_matches_its_image, converted(tmp_path / name, tmp_path / "out", **again))) == count
    assert run("verify", tmp_path / "out").status == 0 and version(tmp_path / "out") == 2


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_corners_once(form, tmp_path):
    source, seen = with_boxes([FORMS[form]]), []

    def watch(sample):
        seen.append(sample["bbox"].tolist())
        return sample

    first = converted(tmp_path / "out", source, boxes=form)
    others = [converted(tmp_path / "watched", source, boxes=form, transform=watch)]
    others += [converted(tmp_path / f"like{n}", each, like=first.path) for n, each in enumerate([source, first.path])]
    others += [converted(tmp_path / "out", source * 2, append=True)]
    assert [dataset[-1]["bbox"].tolist() for dataset in (first, *others)] + seen[:1] == [CORNERS] * 6


def test_relative_points_become_pixels(tmp_path):
    source = [{"image": IMAGE, "spots": [[0.5, 0.25]]}]
    assert converted(tmp_path / "a", source, points="spots:relative")[0]["spots"].tolist() == [[40, 10]]
    assert converted(tmp_path / "b", source, points="spots:relative", resize=20)[0]["spots"].tolist() == [[20, 5]]
    with pytest.raises(BadSampleError, match="Leave out :relative"):
        converted(tmp_path / "c", tmp_path / "a", points="spots:relative")


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "npz", "h5", "sidecars"])
def test_any_source_can_have_boxes(kind, tmp_path):
    folder, boxes, category = tmp_path / "in", [[], [[40, 10, 20, 10], [0, 0, 4, 4]]], [[], [7, 8]]
    folder.mkdir()
    rows = [{"image": f"{n}.png", "bbox": boxes[n], "category": category[n]} for n in range(2)]
    arrays = {"image": np.stack([IMAGE] * 2), "bbox": [[[0] * 4] * 2, boxes[1]], "category": [[0, 0], category[1]]}
    source, options = folder / f"rows.{kind}", {}
    for row in rows:
        Image.fromarray(IMAGE).save(folder / row["image"])
    if kind == "csv":
        source.write_text("image,bbox,category\n" + "".join('{},"{}","{}"\n'.format(*row.values()) for row in rows))
    elif kind == "jsonl":
        source.write_text("\n".join(map(json.dumps, rows)))
    elif kind == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), source)
    elif kind == "npz":
        np.savez(source, **arrays)
    elif kind == "h5":
        with h5py.File(source, "w") as file:
            file.update(arrays)
    else:
        for n in range(2):
            (folder / f"{n}.json").write_text(json.dumps(boxes[n]))
            (folder / f"{n}.ids.json").write_text(json.dumps(category[n]))
        source, options = folder, {"sidecar": "bbox=.json,category=.ids.json"}
    empty, full = converted(tmp_path / "out", source, boxes="bbox:xywh", per_box="category", crop=40, **options)
    assert (empty["bbox"].shape, empty["category"].shape) == ((0, 4), (0,))
    assert (full["bbox"].tolist(), full["category"].tolist()) == ([[20, 10, 40, 20]], [7])


@pytest.mark.parametrize("options", [{"encode": "original"}, {"resize": 200}], ids=["original", "reduced"])
def test_boxes_refer_to_the_upright_image(options, tmp_path):
    upright = np.zeros((2000, 1280, 3), np.uint8)
    upright[1600:1920, 320:640, 0] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.jpg", exif=exif, subsampling=0)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"image": "a.jpg", "bbox": [[0.25, 0.8, 0.5, 0.96]]}))
    (sample,) = converted(tmp_path / "out", tmp_path / "rows.jsonl", boxes="bbox:relative", **options)
    spots = np.argwhere(sample["image"][..., 0] > 127)[:, ::-1]
    np.testing.assert_allclose(sample["bbox"], [[*spots.min(axis=0), *spots.max(axis=0) + 1]], atol=0.51)


def test_types_come_from_samples_that_have_objects(tmp_path):
    source = [sample_with(0, 0)] * 40 + [sample_with(2, 1)] + [sample_with(0, 0)] * 60
    dataset = converted(tmp_path / "out", source, **ROLES)
    described = [dataset.fields[name].describe() for name in ("box_labels", "area", "tags", "joints")]
    assert described == ["int64 (?)", "float64 (?)", "json", "float32 (?, 2, 3)"]
    assert [assert_matches_its_image(dataset[at]) for at in (0, 40)] == [0, 2]


def test_instance_masks_are_stored_compactly(tmp_path):
    masks = np.zeros((20, 480, 640), bool)
    masks[:, 100:300, 200:400] = True
    source = [{"image": np.zeros((480, 640, 3), np.uint8), "masks": masks}]
    dataset = converted(tmp_path / "out", source, instance_masks="masks", encode="png")
    np.testing.assert_array_equal(dataset[0]["masks"], masks)
    assert dataset.locator.manifest.size < masks.size / 100


def test_slight_overhang_is_clipped_and_empty_boxes_go(tmp_path):
    source = with_boxes([[-1, -0.5, 81.2, 41], [5, 5, 5, 9]], box_labels=[1, 2])
    (sample,) = converted(tmp_path / "out", source, boxes="bbox")
    assert (sample["bbox"].tolist(), sample["box_labels"].tolist()) == ([[0, 0, 80, 40]], [1])


@pytest.mark.parametrize(
    ("boxes", "fault"),
    [
        ([[60, 10, 40, 20]], r"box 0, \[60, 10, 40, 20\], is inverted"),
        ([[0, 0, np.nan, 9]], "is not finite"),
        ([[0, 0, 500, 9]], "far outside its image, which is 80 wide and 40 high"),
        ([[0, 0, 9], [0, 0, 9, 9]], "not a regular grid"),
        (CORNERS * 2, "'box_labels': it has 1 rows, but 'bbox' has 2 boxes"),
        (None, "'box_labels': it has 1 rows, but 'bbox' has 0 boxes"),
    ],
)
def test_a_faulty_sample_is_named_and_can_be_skipped(boxes, fault, tmp_path):
    source = with_boxes(boxes, CORNERS, box_labels=[1])
    with pytest.raises(BadSampleError, match=f"(?s) 0.*{fault}.*--on-error skip"):
        converted(tmp_path / "out", source, boxes="bbox")
    assert converted(tmp_path / "skipped", source, boxes="bbox", on_error="skip").rows.tolist() == [1]


@pytest.mark.parametrize("form", list(FORMS)[1:])
def test_the_advice_on_a_wrong_form_includes_the_right_one(form, tmp_path):
    with pytest.raises(BadSampleError, match="another form") as caught:
        converted(tmp_path / "out", with_boxes([FORMS[form]]), boxes="bbox")
    assert form in re.findall(r"--boxes ([\w:]+)", str(caught.value))
    assert converted(tmp_path / "out", with_boxes([FORMS[form]]), boxes=form)[0]["bbox"].tolist() == CORNERS


def test_a_function_may_correct_boxes_that_built_in_transforms_refuse(tmp_path):
    source = with_boxes([[40, 10, 500, 10]], box_labels=[1])
    with pytest.raises(BadSampleError, match="far outside"):
        converted(tmp_path / "out", source, boxes="bbox:xywh", transform=RandomFlip(1))
    clipping = {"boxes": "bbox:xywh", "transform": lambda sample: {**sample, "bbox": sample["bbox"].clip(0, 60)}}
    assert converted(tmp_path / "clipped", source, **clipping)[0]["bbox"].tolist() == CORNERS
    source = with_boxes([[0, 0, 5, 5], *CORNERS], box_labels=[1, 2])
    assert converted(tmp_path / "cut", source, boxes="bbox", transform=CenterCrop(20))[0]["box_labels"].tolist() == [2]


def test_skipping_many_inverted_boxes_gets_a_notice(tmp_path):
    source = with_boxes([[1, 1, 20, 10]], *[[FORMS["bbox:xywh"]]] * 3)
    result = shardkit.convert(source, tmp_path / "out", boxes="bbox", on_error="skip", workers=1)
    assert any("inverted boxes in 3 of the first 4" in text and "bbox:xywh" in text for text in result.notices)


def test_a_field_that_is_only_named_boxes_is_kept_with_a_notice(tmp_path):
    source = [{"image": IMAGE, "boxes": CORNERS, "pose": np.eye(4), "box_labels": [3]}]
    (notice,) = shardkit.convert(source, tmp_path / "out", resize=20, workers=1).notices
    assert "'boxes' looks like boxes" in notice and "Add --boxes boxes " in notice
    assert shardkit.open(tmp_path / "out")[0]["boxes"] == CORNERS and version(tmp_path / "out") == 1
    assert not shardkit.convert(source, tmp_path / "unmoved", image="image", workers=1).notices
    assert converted(tmp_path / "moved", source, resize=20, boxes="boxes")[0]["boxes"].tolist() == [[20, 5, 30, 10]]


def test_rows_that_are_not_declared_get_a_notice(tmp_path):
    options = {**ROLES, "per_box": "tags"}
    (notice,) = shardkit.convert(samples(), tmp_path / "out", workers=1, **options).notices
    assert "--per-box area" in notice


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_box": "bbox"}, "no field holds boxes"),
        ({"boxes": "bbox:xyhw"}, "The forms are :xyxy"),
        ({"points": "bbox:xywh"}, "FIELD:relative"),
        ({"boxes": "bbox,other", "per_box": "ids"}, "the field named 'boxes'"),
    ],
)
def test_options_that_cannot_be_meant_are_refused(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        converted(tmp_path / "out", with_boxes(CORNERS, other=CORNERS, ids=[1]), **options)


def test_preview_draws_boxes_and_masks_in_the_colour_of_their_class(tmp_path):
    masks = np.zeros((1, 40, 80), np.uint8)
    masks[0, 10:20, 40:50] = 1
    converted(tmp_path / "out", with_boxes(CORNERS, box_labels=[2], instances=masks), boxes="bbox")
    shown = run("preview", tmp_path / "out", "-o", tmp_path / "sheet.png", "--json").json()["datasets"][0]["shown"]
    with Image.open(tmp_path / "sheet.png") as sheet:
        panel = sheet.crop(shown[0]["panels"][0]["box"])
    spots = [(59.9, 15), (45, 15), (55, 15), (40.1, 7)]
    edge, masked, bare, name = (panel.getpixel((x * PANEL / 80, y * PANEL / 80)) for x, y in spots)
    assert edge == color_of(3) and masked == tuple(round(0.4 * level) for level in edge) and bare == (0, 0, 0)
    assert name == edge
