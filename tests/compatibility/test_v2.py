"""Datasets of format version 2: compressed fields, and objects."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardkit
from shardkit.errors import DataError
from shardkit.formats import versions
from shardkit.formats.codecs import untile
from shardkit.formats.schema import fields_from_json
from shardkit.kernels.compress import SHUFFLED
from shardkit.tools.index import index_shards, rebuild_indexes
from shardkit.tools.info import describe
from shardkit.tools.verify import verify
from tests.compatibility.make_v2 import COUNT, RECIPES, sample
from tests.formats.samples import assert_same

V2 = Path(__file__).with_name("v2")
containers = pytest.mark.parametrize("container", ["tar", "tfrecord"])
recipes = pytest.mark.parametrize("recipe", RECIPES)


@containers
@recipes
def test_every_value(container, recipe):
    dataset = shardkit.open(V2 / container / recipe)
    assert len(dataset) == COUNT
    for row in range(COUNT):
        assert_same(dict(dataset[row]), sample(recipe, row))
    shards = b"".join(path.read_bytes() for path in (V2 / container / recipe).glob("shard-*"))
    assert (SHUFFLED in shards) == (recipe not in ("objects", "categories"))


@containers
def test_roles_and_encodings(container):
    objects = shardkit.open(V2 / container / "objects")
    roles = {"image": "image", "boxes": "boxes", "instances": "instances", "joints": "keypoints"}
    roles |= dict.fromkeys(["box_labels", "area", "tags"], "per_box")
    assert {name: field.role for name, field in objects.fields.items()} == roles
    assert (objects.classes, objects.fields["instances"].encoding) == (["dog", "cat"], "zstd")
    assert (
        json.loads((V2 / container / "categories/manifest.json").read_text())["writes"][0]["box_classes"] == "category"
    )
    for recipe in ("whole", "tiles", "frames"):
        assert {field.encoding for field in shardkit.open(V2 / container / recipe).fields.values()} == {"zstd"}


@containers
def test_they_verify_and_their_indexes_can_be_rebuilt(container, tmp_path):
    assert [report.problems for report in verify(V2 / container)] == [[]] * len(RECIPES)
    copy = shutil.copytree(V2 / container, tmp_path / "copy", ignore=shutil.ignore_patterns("index*"))
    rebuild_indexes(copy, workers=1)
    for index in (V2 / container).glob("*/index*"):
        assert (copy / index.relative_to(V2 / container)).read_bytes() == index.read_bytes()


@containers
@recipes
def test_the_code_that_info_prints_reads_them(container, recipe):
    description = describe(V2 / container / recipe)[""]
    assert "import shardkit" not in description.code and "from shardkit" not in description.code
    exec(description.code, names := {})
    read = list(names["dataset"] if container == "tar" else names["dataset"].as_numpy_iterator())
    dataset = shardkit.open(description.path)
    for row, found in zip(dataset.locator.positions_of(np.arange(COUNT)), read, strict=True):
        for name, expected in sample(recipe, row).items():
            field, value = dataset.fields[name], found[name]
            if expected is None or not len(expected):
                assert value is None or not len(json.loads(value) if isinstance(value, bytes) else value)
            elif field.kind == "json":
                assert (value if container == "tar" else json.loads(value)) == expected
            else:
                value = untile(field, value, expected.shape) if field.tile else value
                np.testing.assert_array_equal(value, expected, name, strict=True)


@recipes
def test_the_webdataset_adapter_reads_them(recipe):
    from shardkit.webdataset import dataset

    read = {found["__index__"]: found for found in dataset(V2 / "tar" / recipe)}
    for row in range(COUNT):
        assert_same({key: value for key, value in read[row].items() if key[:2] != "__"}, sample(recipe, row))


@containers
@recipes
def test_the_tensorflow_adapter_reads_them(container, recipe):
    from shardkit.tensorflow import dataset

    arrays = [name for name in sample(recipe, 0) if name != "tags"]
    choices = [arrays, ["joints", "area"]] if recipe == "objects" else [arrays]  # The graph itself parses the second.
    for fields in choices:
        batches = list(dataset(V2 / container / recipe, 1, shuffle="stored", fields=fields).as_numpy_iterator())
        assert sorted(batch["__index__"][0] for batch in batches) == list(range(COUNT))
        for batch in batches:
            assert {key.removesuffix("_length").removesuffix("_present") for key in batch} == {*fields, "__index__"}
            for name, expected in sample(recipe, int(batch["__index__"][0])).items():
                if name in fields and expected is not None:
                    np.testing.assert_array_equal(batch[name][0], expected, name)


@containers
@recipes
def test_a_reader_of_version_1_is_told_to_upgrade(container, recipe, tmp_path, monkeypatch):
    folder = V2 / container / recipe
    assert json.loads((folder / "manifest.json").read_text())["version"] == 2  # The first release looks at this first.
    listed = versions.list_fields(shardkit.open(folder).manifest.fields)
    assert json.dumps(listed[0], separators=(",", ":")).encode() in next(folder.glob("shard-00000*")).read_bytes()
    with pytest.raises(ValueError, match=r"format version 2\. Upgrade shardkit"):
        fields_from_json(listed)  # As the first release reads a shard that has no manifest.
    monkeypatch.setattr(versions, "VERSION", 1)
    shards = [str(shutil.copy(path, tmp_path)) for path in folder.glob("shard-*")]
    for read in (lambda: shardkit.open(folder), lambda: index_shards(shards, tmp_path / "index", workers=1)):
        with pytest.raises(DataError, match=r"has format version 2, .* up to version 1\. Upgrade shardkit\.$"):
            read()
