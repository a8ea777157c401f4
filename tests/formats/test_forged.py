"""Manifests and indexes that pass their checksums, and are wrong."""

import json

import numpy as np
import pytest

import shardkit
from shardkit.errors import DamagedError, DataError, ShardkitError
from shardkit.formats.containers.tfrecord import read_frames
from shardkit.tools.index import index_shards
from tests.formats.foreign import example_bytes, stream_of, tfrecord_bytes
from tests.formats.forging import ODD_VALUES, index_parts, signed_tar, slots_of, use_everything, write_signed
from tests.formats.samples import FIELDS, assert_same, values_of, write_dataset

SOME_FIELDS = [field for field in FIELDS if field.name in ("image", "scan", "label", "vector", "id", "pkl")]


@pytest.fixture
def forge(tmp_path):
    """Gives the manifest, the index's pages and its columns to a function that changes them."""
    write_dataset(tmp_path, "tfrecord", 3, 1, SOME_FIELDS)
    manifest, index = (tmp_path / "manifest.json").read_bytes(), (tmp_path / "index.bin").read_bytes()

    def forge(change):
        parts = json.loads(manifest), *index_parts(index)
        change(*parts)
        write_signed(tmp_path, *parts)
        return tmp_path

    return forge


def test_an_unchanged_forgery_reads(forge):
    folder = forge(lambda *_: None)
    assert use_everything(folder) == []
    assert_same(shardkit.open(folder)[1]["scan"], values_of(1)["scan"])


@pytest.mark.parametrize("name", ["../x.tar", "/x.tar", "a/../../x", "..", "", "a\\b", "C:x", "x\n", "memory://x", 7])
def test_no_name_leads_out_of_the_directory(forge, name):
    for holder in (lambda manifest: manifest["shards"][0], lambda manifest: manifest["index"]):
        with pytest.raises(DamagedError, match="manifest is damaged"):
            shardkit.open(forge(lambda manifest, *_, holder=holder: holder(manifest).update(name=name)))


def test_a_newer_version_says_to_upgrade_whatever_else_it_holds(forge):
    with pytest.raises(DataError, match=r"version 3.*Upgrade shardkit\.$"):
        shardkit.open(forge(lambda manifest, *_: manifest.update(version=3, fields="new", shards=None)))


@pytest.mark.parametrize(
    "column", ["pkl:length", "pkl:offset", "image:shape", "scan:shape", "scan:parts", "scan:parts.end", "id:value.end"]
)
@pytest.mark.parametrize("value", [2**40, 2**64 - 1])
def test_no_length_or_shape_is_allocated_unchecked(forge, column, value):
    def change(manifest, pages, columns):
        manifest["fields"][1]["shape"] = [None] * 4
        entry = columns[column]
        count = (1 if entry["constant"] else entry["rows"]) * int(np.prod(entry["shape"]))
        pages[entry["offset"] : entry["offset"] + 8 * count] = value.to_bytes(8, "little") * count

    errors = use_everything(forge(change))
    assert errors and isinstance(errors[0], DamagedError)


@pytest.mark.parametrize(
    ("column", "changes"),
    [
        ("id:value", {"constant": True, "rows": 2**40}),
        ("row", {"constant": True, "rows": 2**40}),
        ("scan:parts", {"shape": []}),
        ("pkl:length", {"dtype": "<f8"}),
    ],
)
def test_columns_must_fit_the_fields(forge, column, changes):
    with pytest.raises(DamagedError, match="does not fit"):
        shardkit.open(forge(lambda _, __, columns: columns[column].update(changes)))


def test_any_odd_value_gives_data_or_a_clear_error(forge):
    rng, outcomes = np.random.default_rng(0), set()

    def change(manifest, pages, columns):
        slots = list(slots_of([manifest] if rng.random() < 0.7 else columns.values()))
        holder, key = slots[rng.integers(len(slots))]
        holder[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]

    for _ in range(150):
        outcomes.add(len(use_everything(forge(change))))
    assert {0, 3} <= outcomes


def test_a_shard_that_lists_impossible_fields_is_refused(tmp_path):
    notes = {"__fields__": [{"name": "x", "kind": "array", "dtype": "O", "shape": [1]}]}
    (tmp_path / "s").write_bytes(tfrecord_bytes([example_bytes({"__notes__": [json.dumps(notes).encode()]})]))
    with pytest.raises(DamagedError, match="impossible type"):
        index_shards([str(tmp_path / "s")], tmp_path / "idx")


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
def test_a_changed_shard_with_right_checksums_gives_samples_or_a_clear_error(tmp_path, container):
    shard = tmp_path / write_dataset(tmp_path, container, 2, 1, SOME_FIELDS).shards[0].name
    (tmp_path / "manifest.json").unlink()
    whole, rng, outcomes = shard.read_bytes(), np.random.default_rng(0), set()
    for _ in range(100):
        pieces = (
            [bytearray(whole)] if container == "tar" else [bytearray(f.data) for f in read_frames(stream_of(whole))]
        )
        piece = pieces[rng.integers(len(pieces))]
        piece[rng.choice(np.flatnonzero(piece))] = rng.choice(list(b'\0\1\2\xff09-.e[{"'))
        shard.write_bytes(signed_tar(pieces[0]) if container == "tar" else tfrecord_bytes(list(map(bytes, pieces))))
        try:
            dataset = shardkit.open(index_shards([str(shard)], tmp_path / "idx").path)
            outcomes.add(len([dataset[position] for position in range(len(dataset))]))
        except ShardkitError:
            outcomes.add("refused")
    assert {2, "refused"} <= outcomes
