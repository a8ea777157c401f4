"""COCO's JSON as a source, checked against pycocotools."""

import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import shardkit
from shardkit.transforms import RandomFlip
from tests.sources.annotating import (
    CATEGORIES,
    HEIGHT,
    WIDTH,
    annotation,
    coco,
    converted,
    follow,
    image,
    objects,
    picture,
    refusal,
    said,
    write,
)
from tests.sources.making import listed
from tests.webserver import WebServer

DOG = ("dog", 2, 4, 12, 10)
# pycocotools' decoder asks NumPy for an array in an outdated way.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def simple(tmp_path):
    """Writes a file of two images, of which the first has a dog and the second any further annotations."""
    return lambda *more: coco(
        tmp_path / "in/a.json", [image(1), image(2)], [annotation(1), *more], folder=tmp_path / "in"
    )


def run_lengths(mask):
    flat = np.r_[0, mask.ravel("F")]
    edges = np.flatnonzero(np.diff(flat))
    return {"size": list(mask.shape), "counts": np.diff(np.r_[0, edges, mask.size]).tolist()}


@pytest.fixture
def truth(tmp_path):
    """Random images of several sizes, with polygons in one or two parts, both kinds of RLE, and crowds."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for number in range(8):
        height, width = rng.integers(40, 90, 2).tolist()
        images.append(image(200 - 7 * number, height=height, width=width))
        for form in range(number % 6):
            parts = [(rng.random((5, 2)) * [width, height]).round(2).ravel().tolist() for _ in range(1 + form % 2)]
            runs = coco_mask.merge(coco_mask.frPyObjects(parts, height, width))
            forms = [parts, parts, {**runs, "counts": runs["counts"].decode()}, run_lengths(coco_mask.decode(runs))]
            facts = {"area": float(coco_mask.area(runs)), "iscrowd": int(form == 3), "segmentation": forms[form % 4]}
            box = np.add(coco_mask.toBbox(runs), [0.25, 0.5, -0.5, -0.75]).tolist()
            annotations.append(annotation(images[-1]["id"], CATEGORIES[form % 3]["id"], box, **facts))
    return coco(tmp_path / "instances.json", images, annotations, folder=tmp_path / "pictures")


def average_precision(truth, results, kind):
    ground = COCO(truth)
    evaluation = COCOeval(ground, ground.loadRes(results), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def predictions(dataset, truth):
    """The dataset's own objects as a detector's results, mapped back as the manual says."""
    category_ids = sorted(COCO(truth).getCatIds())
    for sample, original in zip(dataset, dataset.column("original_size"), strict=True):
        scale = np.tile((original / sample["image"].shape[:2])[::-1], 2)
        for row, (x1, y1, x2, y2) in enumerate((sample["boxes"] * scale).tolist()):
            ids = {"image_id": int(sample["image_id"]), "category_id": category_ids[sample["box_labels"][row]]}
            yield sample, row, {**ids, "score": 1.0, "bbox": [x1, y1, x2 - x1, y2 - y1]}


@pytest.mark.parametrize("options", [{}, {"resize": 33, "encode": "jpeg"}, {"resize": "50x120", "format": "tfrecord"}])
def test_boxes_that_go_through_conversion_and_back_score_an_ap_of_one(truth, tmp_path, out, options):
    dataset = converted(truth, out, root=str(tmp_path / "pictures"), **options)
    results = [result for *_, result in predictions(dataset, truth)]
    wanted = [one["bbox"] for one in json.loads(truth.read_text())["annotations"]]
    np.testing.assert_allclose([result["bbox"] for result in results], wanted, atol=1e-3)
    assert average_precision(truth, results, "bbox") == pytest.approx(1)


def test_masks_equal_those_of_pycocotools_and_score_an_ap_of_one(truth, tmp_path, out):
    dataset, ground = converted(truth, out, root=str(tmp_path / "pictures"), instances=True), COCO(truth)
    results = []
    for sample, row, result in predictions(dataset, truth):
        own = ground.imgToAnns[result["image_id"]][row]
        np.testing.assert_array_equal(sample["instances"][row], ground.annToMask(own))
        assert [sample[name][row] for name in ("iscrowd", "area", "category_id")] == [
            own[name] for name in ("iscrowd", "area", "category_id")
        ]
        del result["bbox"]
        results.append({**result, "segmentation": coco_mask.encode(np.asfortranarray(sample["instances"][row]))})
    assert len(results) == len(ground.anns)
    assert average_precision(truth, results, "segm") == pytest.approx(1)
    assert dataset.classes == ["car", "dog", "brush"]
    assert (dataset[0]["boxes"].shape, dataset[0]["instances"].shape) == ((0, 4), (0, *dataset[0]["image"].shape[:2]))


def test_keypoints_follow_geometry_swap_sides_and_go_with_their_box(tmp_path, out):
    inside = annotation(1, bbox=[12, 2, 10, 10], keypoints=[14, 4, 2, 20, 6, 1, 0, 0, 0])
    cut_off = annotation(1, bbox=[0, 0, 5, 5], keypoints=[1, 1, 2, 2, 2, 2, 3, 3, 2])
    path = coco(
        tmp_path / "in/a.json", [image(1)], [cut_off, inside, annotation(1, 3, [15, 5, 5, 5])], folder=tmp_path / "in"
    )
    assert converted(path, out, crop=20)[0]["keypoints"].tolist() == [
        [[4, 4, 2], [10, 6, 1], [0, 0, 0]],
        [[0, 0, 0]] * 3,
    ]
    (batch,) = shardkit.Loader(out, 1, transform=RandomFlip(1, pairs=[(0, 1)]), ragged="list")
    assert batch["keypoints"][0].tolist() == [[[10, 6, 1], [16, 4, 2], [0, 0, 0]], [[0, 0, 0]] * 3]


def test_a_missing_box_is_that_of_the_outline(simple, out):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[4:10, 2:12] = 1
    outlines = [run_lengths(mask), [[2, 4, 12, 4, 12, 10, 2, 10]], [2, 4, 12, 4, 12, 10, 2, 10]]
    path = simple(*(annotation(2, bbox=[], segmentation=outline) for outline in outlines))
    assert "1 annotation without a segmentation" in said(path, out, "--instances")
    dataset = shardkit.open(out)
    assert objects(dataset)["2.png"] == [DOG] * 3
    np.testing.assert_array_equal(dataset[1]["instances"], [mask] * 3)


@pytest.mark.parametrize(
    ("file", "folder", "name"),
    [
        ("annotations/instances_val2017.json", "val2017", "1.png"),
        ("annotations/instances_default.json", "images/default", "1.png"),
        ("annotations/instances_default.json", "images", "1.PNG"),
        ("labels.json", "data", "1.png"),
        ("result.json", "images", "images\\1.png"),
        ("result.json", "images", "C:\\Users\\me\\export\\1.png"),
    ],
)
def test_images_are_found_where_exports_keep_them(tmp_path, out, file, folder, name):
    picture(tmp_path / "in" / folder / "1.png")
    path = coco(tmp_path / "in" / file, [image(1, name)], [annotation(1)])
    assert list(objects(converted(path, out)).values()) == [[DOG]]


@pytest.mark.parametrize("root", ["coco", "coco/train2017"])
def test_lvis_names_its_images_by_url(tmp_path, out, root):
    picture(tmp_path / "coco/train2017/1.png")
    images = [{"id": 1, "coco_url": "http://127.0.0.1:9/train2017/1.png", "height": HEIGHT, "width": WIDTH}]
    path = coco(tmp_path / "lvis/lvis_v1_val.json", images, [annotation(1)])
    assert objects(converted(path, out, root=str(tmp_path / root))) == {"train2017/1.png": [DOG]}


@pytest.fixture
def roboflow(tmp_path):
    """Two splits with equal file names and image ids, whose files number the classes differently."""
    for split, categories in {
        "train": CATEGORIES,
        "valid": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
    }.items():
        folder = tmp_path / "in" / split
        coco(folder / "_annotations.coco.json", [image(1)], [annotation(1, categories[1]["id"])], categories)
        picture(folder / "1.png", len(split) + len(categories))
    return tmp_path / "in"


@pytest.mark.parametrize("form", ["advice", "zip", "url", "files", "pattern"])
def test_splits_share_their_classes(roboflow, tmp_path, out, form):
    archive = shutil.make_archive(tmp_path / "export", "zip", roboflow)
    if form == "advice":
        follow(said(roboflow, out), "--annotations coco")
    elif form == "url":
        with WebServer(tmp_path) as server:
            converted(f"{server.url}/export.zip", out, "train", annotations="coco")
    else:
        files = {"files": sorted(roboflow.glob("*/*.json")), "pattern": f"{roboflow}/{{split}}/*.json"}
        converted(files.get(form, archive), out, "train", annotations="coco" if form == "zip" else None)
    train, valid = shardkit.open(out / "train"), shardkit.open(out / "valid")
    assert train.classes == valid.classes == ["car", "dog", "brush", "cat"]
    assert (objects(train), objects(valid)) == ({"1.png": [("car", *DOG[1:])]}, {"1.png": [DOG]})
    assert (train[0]["image"].max(), valid[0]["image"].max(), valid[0]["category_id"].tolist()) == (8, 7, [1])


def test_like_classes_and_fields_keep_each_box_its_class(simple, tmp_path, out):
    path = simple(annotation(2, 3))
    first = converted(path, out, classes="dog,brush,car,cat", fields="image,b=boxes,labels=box_labels", resize=10)
    assert [sample["labels"].tolist() for sample in first] == [[0], [2]]
    assert first[0]["b"].tolist() == [[1, 2, 6, 5]]
    second = converted(path, tmp_path / "second", like=out, fields="image,b=boxes,labels=box_labels")
    assert (second.classes, objects(second, "labels", "b")) == (first.classes, objects(first, "labels", "b"))


def test_image_info_gives_images_and_ids(simple, tmp_path, out):
    converted(simple(), out, instances=False)
    info = write(tmp_path / "in/info.json", json.dumps({"images": [image(2)], "categories": CATEGORIES}))
    dataset = converted(info, tmp_path / "test", like=out)
    assert (dataset[0]["image_id"], dataset[0].get("boxes"), dataset.classes) == (2, None, ["car", "dog", "brush"])


def test_a_rerun_sees_a_changed_file_and_append_adds_images_and_classes(simple, tmp_path, out):
    converted(simple(), out)
    assert "--overwrite" in refusal(simple(annotation(2)), out)
    assert "other content" in refusal(simple(annotation(2)), out, append=True)
    categories = [*CATEGORIES, {"id": 1, "name": "ant"}]
    images, annotations = [image(1), image(2), image(3)], [annotation(1), annotation(3, 1)]
    grown = converted(coco(tmp_path / "in/a.json", images, annotations, categories, tmp_path / "in"), out, append=True)
    assert grown.classes == ["car", "dog", "brush", "ant"]
    assert objects(grown) == {"1.png": [DOG], "2.png": [], "3.png": [("ant", *DOG[1:])]}


def test_split_and_only_choose_images_with_their_objects(simple, tmp_path, out):
    path = simple(annotation(2, 3))
    shardkit.convert(path, out, split="a=0.5,b=0.5", workers=1)
    halves = [objects(shardkit.open(out / split)) for split in "ab"]
    assert halves[0] | halves[1] == {"1.png": [DOG], "2.png": [("car", *DOG[1:])]}
    (tmp_path / "in/2.png").unlink()
    assert objects(converted(path, tmp_path / "one", only=["1"])) == {"1.png": [DOG]}


FAULTS = {
    "category_id 5": annotation(2, 5),
    "inverted": annotation(2, bbox=[10, 10, -5, 5]),
    "far outside": annotation(2, bbox=[10, 10, 500, 5]),
    "not [x, y, width, height]": annotation(2, bbox=[1, 2, 3]),
    "is not as COCO has it": annotation(2, bbox="wide"),
    "x, y pairs": annotation(2, segmentation=[[1, 2, 3, 4, 5, 6, 7]]),
    "polygon lies far outside": annotation(2, segmentation=[[1, 2, 3, 4, 5, 1e12]]),
    "does not fit": annotation(2, segmentation={"size": [HEIGHT, WIDTH], "counts": "52"}),
    "size [40, 20]": annotation(2, segmentation={"size": [WIDTH, HEIGHT], "counts": [HEIGHT * WIDTH]}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_annotation_is_named_and_can_be_skipped(simple, out, cause):
    path = simple(FAULTS[cause], annotation(1, segmentation=[[2, 4, 12, 4, 12, 10]]))
    message = refusal(path, out, instances=True)
    assert cause in message and f"{path}, image 2" in message
    assert objects(converted(path, out, instances=True, on_error="skip", overwrite=True)) == {"1.png": [DOG, DOG]}


def test_an_annotation_without_an_image_is_named_and_can_be_skipped(simple, tmp_path, out):
    path = simple(annotation(77))
    assert f"{path}: it has 1 annotation whose image_id is not among its images: 77" in refusal(path, out)
    (tmp_path / "in/2.png").unlink()
    assert "77" in said(path, out, "--on-error", "skip")
    assert objects(shardkit.open(out)) == {"1.png": [DOG]}
    path = coco(path, [image(1), image(2)], [annotation(1)])
    assert f"{path}, image 2: found no image '2.png'" in refusal(path, tmp_path / "other")


def test_a_size_that_differs_from_the_image_is_named(simple, tmp_path, out):
    path = simple()
    picture(tmp_path / "in/2.png", size=(10, 20))
    assert "image 2: it is annotated as 40 wide and 20 high, but the image is 20 wide and 10" in refusal(path, out)
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "in/2.png", exif=exif)
    assert "EXIF" in refusal(path, out, overwrite=True)


def test_files_that_cannot_be_read_are_refused(simple, tmp_path, out):
    path = simple()
    assert "has a segmentation" in refusal(path, out, instances=True)
    assert "Give one file for each split" in refusal([path, shutil.copy(path, tmp_path / "in/b.json")], out)
    assert "two images have the id 1" in refusal(coco(path, [image(1), image(1)], [annotation(1)]), out)
    assert "hold caption" in refusal(coco(path, [image(1)], [{"image_id": 1, "caption": "A dog."}]), out)
    write(path, simple().read_text()[:-30])
    assert f"{path}, line 1: this is not valid JSON" in refusal(path, out)
    assert "truncated" in refusal(path, out, annotations="coco")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_other_encodings_and_numbers_as_text_give_the_same(simple, out, encoding):
    content = {
        "images": [image("1", width="40", height=20.0)],
        "annotations": [annotation(1, "18", ["2", "4", "10", "6"], iscrowd=0.0, area=None, segmentation=None)],
        "categories": [{"id": 18.0, "name": "é"}],
    }
    text = json.dumps(content, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert objects(converted(write(simple(), text.encode(encoding)), out)) == {"1.png": [("é", *DOG[1:])]}


def test_a_table_with_a_list_of_images_stays_a_table(simple, tmp_path, out):
    path = write(simple(), json.dumps({"images": [image(1)], "annotations": []}))
    assert list(converted(path, out).fields) == ["id", "file_name", "height", "width"]


def test_a_worker_receives_only_its_own_annotations(simple):
    samples = listed(simple(*[annotation(2, segmentation=[[1.5] * 1000])] * 50)).splits[""]
    assert len(pickle.loads(pickle.dumps(samples.take([1]))).load(0)["boxes"]) == 50
    assert len(pickle.dumps(samples.take([0]))) < 10_000 < 200_000 < len(pickle.dumps(samples.take([1])))


def test_a_missing_image_is_not_taken_from_another_split(tmp_path, out):
    for name in ("train/1.png", "val/2.png"):
        picture(tmp_path / "images" / name)
    path = coco(tmp_path / "instances_train.json", [image(1), image(2)], [annotation(1)])
    assert "found no image '2.png'" in refusal(path, out, root=str(tmp_path / "images"))


def test_a_file_and_its_images_come_from_the_web(simple, tmp_path, out):
    simple()
    with WebServer(tmp_path) as server:
        assert objects(converted(f"{server.url}/in/a.json", out)) == {"1.png": [DOG], "2.png": []}


def test_side_files_that_cannot_be_read_do_not_stop_a_plain_folder(tmp_path, out):
    picture(tmp_path / "in/a.png")
    for name in ("a.json", "a.xml", "a.txt"):
        (tmp_path / "in" / name).symlink_to("gone")
    assert list(converted(tmp_path / "in", out).names) == ["a.png"]


def test_a_dataset_that_is_converted_like_another_takes_its_ids(simple, tmp_path, out):
    path = simple(annotation(2, 3))
    first = converted(path, tmp_path / "first")
    converted(path, tmp_path / "other", classes="brush,car,dog")
    dataset = converted(tmp_path / "first", out, like=tmp_path / "other")
    assert (dataset.classes, objects(dataset)) == (["brush", "car", "dog"], objects(first))
