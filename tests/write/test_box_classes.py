"""The classes of boxes keep their names through every way of joining and amending datasets, whatever their field."""

import numpy as np
import pytest

import shardkit
from shardkit.errors import UsageError
from shardkit.tools.drawing import make_cell
from shardkit.transforms import RandomCrop
from tests.objects import COUNTS, ROLES, assert_matches_its_image, converted, samples
from tests.sources.annotating import annotation, coco, image

NAMES = ["red", "green", "blue"]
RIGHT = [NAMES[:count] for count in COUNTS]


def labelled(field, as_names=False):
    for sample in samples():
        labels = [NAMES[label] for label in sample["box_labels"]] if as_names else sample["box_labels"]
        yield {"image": sample["image"], "boxes": sample["boxes"], field: labels}


def dataset_of(out, field, classes):
    return converted(out, list(labelled(field, as_names=True)), boxes="boxes", per_box=field, classes=classes)


def names_in(dataset, field):
    return [[dataset.classes[label] for label in sample[field]] for sample in dataset]


@pytest.mark.parametrize("field", ["box_labels", "category", "label"])
def test_a_mix_and_its_copy_keep_each_box_its_class(field, tmp_path):
    parts = [dataset_of(tmp_path / "a", field, NAMES), dataset_of(tmp_path / "b", field, NAMES[::-1])]
    mixed = shardkit.mix(parts, [0, 1], samples=len(COUNTS))
    for dataset in (mixed, converted(tmp_path / "copy", mixed, classes=["green", "blue", "red"])):
        assert sorted(names_in(dataset, field)) == sorted(RIGHT)


def test_a_mix_leaves_box_labels_alone_where_the_classes_are_the_images(tmp_path):
    parts = [
        converted(tmp_path / name, [{**sample, "label": name} for sample in samples()], **ROLES) for name in ("a", "b")
    ]
    assert sum(map(assert_matches_its_image, shardkit.mix(parts, [1, 1]))) == 2 * sum(COUNTS)
    with pytest.raises(UsageError, match="no names for its labels in 'box_labels'"):
        shardkit.mix([parts[0], dataset_of(tmp_path / "c", "box_labels", NAMES)], [1, 1])


def test_preview_names_the_classes_of_any_field(tmp_path):
    one, other = (dataset_of(tmp_path / field, field, NAMES) for field in ("box_labels", "category"))
    assert make_cell(one, 2).panels[0].image.tobytes() == make_cell(other, 2).panels[0].image.tobytes()


@pytest.mark.parametrize("as_names", [False, True])
def test_a_stream_numbers_the_classes_of_its_boxes(as_names, tmp_path):
    dataset_of(tmp_path / "out", "category", NAMES[::-1])
    dataset = converted(tmp_path / "out", labelled("category", as_names), append=True, classes=NAMES)
    assert names_in(dataset, "category") == 2 * RIGHT
    options = {"boxes": "boxes", "per_box": "category", "classes": NAMES}
    assert names_in(converted(tmp_path / "new", labelled("category", as_names), **options), "category") == RIGHT


def test_a_stream_learns_the_type_of_transformed_rows_after_samples_without_objects(tmp_path):
    dataset = converted(tmp_path / "out", iter(samples()), transform=RandomCrop(20), **ROLES)
    assert sum(map(assert_matches_its_image, dataset)) and dataset.fields["area"].kind == "array"


def test_an_attached_label_does_not_take_the_classes_of_the_boxes(tmp_path):
    dataset = dataset_of(tmp_path / "a", "box_labels", NAMES)
    assert converted(tmp_path / "b", dataset, attach={"label": ["day", "night"] * 4}).classes == ["day", "night"]


def test_a_form_for_boxes_that_replace_others_is_refused_with_a_way_out(tmp_path):
    dataset = dataset_of(tmp_path / "a", "box_labels", NAMES)
    sized = [np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]) for boxes in (one["boxes"] for one in dataset)]
    with pytest.raises(UsageError, match="--fields boxes=NEW"):
        converted(tmp_path / "b", dataset, attach={"boxes": sized}, boxes="boxes:xywh")
    fields = "boxes=new,image,box_labels"
    amended = converted(tmp_path / "b", dataset, attach={"new": sized}, boxes="boxes:xywh", fields=fields)
    assert sum(map(assert_matches_its_image, amended)) == sum(COUNTS)


def test_a_dataset_with_instance_masks_converts_like_itself(tmp_path):
    outlined = annotation(1, segmentation=[[2, 4, 12, 4, 12, 10, 2, 10]])
    source = coco(tmp_path / "in" / "a.json", [image(1)], [outlined], folder=tmp_path / "in")
    first = converted(tmp_path / "a", source, instances=True)
    assert converted(tmp_path / "b", first, like=tmp_path / "a")[0]["instances"].sum() == 60
