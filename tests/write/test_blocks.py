"""Arrays move in blocks, and the files are those that writing each row gives."""

import json
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import shardkit
from shardkit import kernels
from shardkit.errors import DataError
from shardkit.formats.container import ShardWriter
from shardkit.parallel.executor import Death, InlineExecutor, TaskState
from shardkit.parallel.processes import ProcessExecutor
from shardkit.text import Notices
from shardkit.write import blocks, shard
from shardkit.write.tasks import judge_death

ROWS = 23
TYPES = ["bool", "uint8", "int8", ">i2", "uint16", "int64", "uint64", "float16", "float32", ">f8"]
TEXTS = ["", "cat", 'a "b", c\\', "nul\0in", "ü😀", "x" * 130, "y" * 250]


def random_array(dtype, *shape):
    """Any bits at all, so with NaNs of every kind and numbers of every length."""
    random, dtype = np.random.default_rng(len(shape)), np.dtype(dtype)
    values = random.integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    values[::3] &= random.choice(np.array([0, 0, 1, 255], np.uint8), values[::3].shape)
    values[1::7] = 255
    return values.view(dtype)[..., 0] if dtype.kind != "b" else values[..., 0] > 127


def save(kind, folder, arrays):
    if kind in ("structured", "two files"):
        table = np.empty(ROWS, [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()])
        for name, array in arrays.items():
            table[name] = array
        np.save(folder / "a.npy", table[:9] if kind == "two files" else table)
        if kind == "structured":
            return folder / "a.npy", {}
        np.save(folder / "b.npy", table[9:])
        return folder, {"rows": True}
    if kind in ("hdf5", "chunked"):
        with h5py.File(folder / "a.h5", "w") as file:
            for name, array in arrays.items():
                chunks = {"chunks": (4, *array.shape[1:]), "compression": "gzip"} if kind == "chunked" else {}
                texts = array.dtype.kind == "U" and [text.replace("\0", "") for text in array.tolist()]
                file.create_dataset(name, data=texts or array, **chunks if array.size else {})
        return folder / "a.h5", {}
    arrays = {name: np.asfortranarray(array) if kind == "fortran" else array for name, array in arrays.items()}
    (np.savez_compressed if kind == "deflated" else np.savez)(folder / "a.npz", **arrays)
    return folder / "a.npz", {}


def converted(source, out, path, **options):
    """The files that a conversion writes by "rows", "blocks" or "twins", and how many samples went in blocks."""
    counts, add_block = [], ShardWriter.add_block
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardWriter, "add_block", lambda self, block: counts.append(len(block)) or add_block(self, block))
        patch.setattr("shardkit.sources.arrays.rows._SMALL_ARRAY_BYTES", 100)
        patch.setattr(
            shard, "samples_per_block", lambda *given: path != "rows" and blocks.samples_per_block(*given) and 5
        )
        if path == "twins":
            patch.setattr(kernels, "compiled", None)
        shardkit.convert(source, out / path, workers=1, progress=False, **options)
    files = {file.name: file.read_bytes() for file in (out / path).iterdir() if file.is_file()}
    manifest = json.loads(files.pop("manifest.json"))
    return (files, manifest["fields"], manifest["statistics"], manifest["skipped"]), sum(counts)


def check_paths_agree(kind, arrays, in_blocks=None, **options):
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out:
        source, needed = save(kind, Path(source), arrays)
        expected, none = converted(source, Path(out), "rows", **needed, **options)
        in_blocks = ROWS - options.get("shards", 1) if in_blocks is None else in_blocks
        assert none == 0
        for path in ("blocks", "twins"):
            assert converted(source, Path(out), path, **needed, **options) == (expected, in_blocks)


KINDS = st.sampled_from(["npz", "deflated", "fortran", "structured", "two files", "hdf5", "chunked"])
LAYOUTS = st.fixed_dictionaries(
    {"format": st.sampled_from(["tar", "tfrecord"]), "shards": st.integers(1, 2), "shuffle": st.booleans()}
)
SHAPES = st.sampled_from([(), (), (1,), (3,), (0,), (5, 25), (384,), (2, 3, 7)])
FIELDS = st.dictionaries(
    st.sampled_from(["label", "x", "Odd name.é", "weight"]),
    st.builds(lambda dtype, shape: random_array(dtype, ROWS, *shape), st.sampled_from(TYPES), SHAPES),
    max_size=3,
)


@settings(max_examples=25)
@given(KINDS, LAYOUTS, FIELDS, st.booleans())
def test_blocks_and_rows_write_the_same_files(kind, layout, arrays, has_text):
    texts = {"text": np.resize(TEXTS, ROWS)} if has_text else {}
    check_paths_agree(kind, {"data": random_array("uint8", ROWS, 9), **arrays, **texts}, **layout)


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        ("uint8", (6, 5, 3), {}),
        ("uint8", (6, 5), {"normalize": "auto"}),
        ("uint8", (3, 6, 5), {"axes": "chw", "normalize": "imagenet"}),
        ("uint8", (6, 5, 3), {"dtype": "float32"}),
        ("bool", (6, 5), {}),
        (">i2", (7, 6, 5), {"axes": "dhw", "window": (-100, 900)}),
        ("float16", (20, 30, 7), {"axes": "hwc"}),
    ],
)
def test_images_are_measured_and_normalised_as_single_ones_are(container, dtype, shape, options):
    arrays = {"scan": random_array(dtype, ROWS, *shape), "kind": np.resize(["cat", "dog"], ROWS)}
    check_paths_agree("npz", arrays, image="scan", label="kind", format=container, **options)


def test_a_label_in_a_column_of_its_own_is_unwrapped():
    check_paths_agree("npz", {"x": random_array("uint8", ROWS, 9), "y": np.arange(ROWS)[:, None]}, label="y")


@pytest.mark.parametrize(
    "options", [{"resize": 4}, {"tile": 2}, {"encode": "png"}, {"color": "gray"}, {"transform": dict}]
)
def test_what_changes_a_picture_goes_by_rows(options):
    check_paths_agree("npz", {"scan": random_array("uint8", ROWS, 6, 5, 3)}, in_blocks=0, image="scan", **options)


def test_scans_with_an_affine_go_by_rows():
    arrays = {"scan": random_array("uint8", ROWS, 7, 6, 5), "grid_affine": np.tile(np.eye(4), (ROWS, 1, 1))}
    check_paths_agree("npz", arrays, in_blocks=0, image="scan", axes="dhw")


def test_files_of_other_shapes_hand_over_to_rows(tmp_path):
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/a.npy", random_array("int8", 13, 4))
    np.save(tmp_path / "in/b.npy", random_array("int8", 9, 5))
    expected, _ = converted(tmp_path / "in", tmp_path, "rows", rows=True, shuffle=False)
    assert converted(tmp_path / "in", tmp_path, "blocks", rows=True, shuffle=False) == (expected, 10)


@pytest.mark.parametrize("fault", ["unwritten", "damaged"])
def test_a_bad_row_is_named_or_skipped(tmp_path, fault):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = file.create_dataset("x", (200, 50), "uint8", chunks=(2, 50), compression="gzip")
        rows[:32], rows[34:] = 1, 2
        if fault == "damaged":
            rows.id.write_direct_chunk((32, 0), b"not deflated")
    shardkit.convert(tmp_path / "a.h5", tmp_path / "plan", dry_run=True)  # Planning does not meet these rows.
    with pytest.raises(DataError, match=r"a\.h5, (row 32|dataset x, rows 32 to 33).*--on-error skip"):
        converted(tmp_path / "a.h5", tmp_path, "blocks", shuffle=False)
    expected, _ = converted(tmp_path / "a.h5", tmp_path, "rows", shuffle=False, on_error="skip")
    assert [entry["row"] for entry in expected[-1]] == [32, 33]
    assert converted(tmp_path / "a.h5", tmp_path, "blocks", shuffle=False, on_error="skip") == (expected, 30)


def test_a_value_that_does_not_fit_is_named_by_its_row(tmp_path):
    images = np.ones((200, 6, 5), np.uint16)
    images[33, 2, 2] = 300
    np.save(tmp_path / "a.npy", images)
    shardkit.convert(tmp_path / "a.npy", tmp_path / "plan", image="array", dtype="uint8", dry_run=True)
    with pytest.raises(DataError, match=r"a\.npy, row 33: .*300 does not fit uint8"):
        converted(tmp_path / "a.npy", tmp_path, "blocks", image="array", dtype="uint8")


def test_progress_counts_rows_and_a_task_that_died_goes_by_rows(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", random_array("uint8", ROWS, 9))
    run, seen = shard.ShardTask.__call__, []

    def run_twice(task, state):
        run(task, state)
        judge_death(Notices(), task, Death(1, 0, "SIGSEGV", crashed=True))
        run(task, again := TaskState())
        seen.extend([state.done, again.done])

    monkeypatch.setattr(shard.ShardTask, "__call__", run_twice)
    assert converted(tmp_path / "a.npy", tmp_path, "blocks")[1] == ROWS - 1
    assert seen == [ROWS, ROWS]


@pytest.mark.parametrize(
    ("kind", "options", "uses_processes"),
    [("npz", {}, False), ("npz", {"backend": "loky"}, True), ("npz", {"transform": dict}, True), ("hdf5", {}, True)],
)
def test_a_short_conversion_of_numpy_blocks_starts_no_process(tmp_path, monkeypatch, kind, options, uses_processes):
    source, _ = save(kind, tmp_path, {"x": random_array("uint8", ROWS, 9)})
    started = []

    def run_here(executor, queue, on_death):
        started.append(executor)
        return InlineExecutor._run(executor, queue, on_death)

    monkeypatch.setattr(ProcessExecutor, "_run_in_workers", run_here)
    assert shardkit.convert(source, tmp_path / "out", shards=3, workers=2, **options).samples == ROWS
    assert bool(started) == uses_processes


@pytest.mark.parametrize("way", ["user block", "link", "raw file", "virtual", "compact", "one chunk a row", "12 bits"])
def test_hdf5_rows_are_read_however_they_are_stored(tmp_path, way):
    rows = np.arange(ROWS * 9, dtype="<i2").reshape(ROWS, 9) - 100
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["x"] = rows
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        if way == "link":
            file["x"] = h5py.ExternalLink("other.h5", "x")
        elif way == "virtual":
            layout = h5py.VirtualLayout(rows.shape, rows.dtype)
            layout[:] = h5py.VirtualSource("other.h5", "x", rows.shape)
            file.create_virtual_dataset("x", layout)
        else:
            narrow, compact = h5py.h5t.STD_I16LE.copy(), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            narrow.set_precision(12)
            compact.set_layout(h5py.h5d.COMPACT)
            settings = {
                "raw file": {"external": str(tmp_path / "x.raw")},
                "compact": {"dcpl": compact},
                "one chunk a row": {"chunks": (1, 9)},
                "12 bits": {"dtype": h5py.Datatype(narrow)},
            }
            file.create_dataset("x", data=rows, **settings.get(way, {}))
    assert converted(tmp_path / "a.h5", tmp_path, "blocks")[1] == ROWS - 1
    assert np.array_equal([sample["x"] for sample in shardkit.open(tmp_path / "blocks")], rows)


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
@pytest.mark.parametrize("encode", ["raw", "jpeg", "original"])
def test_stored_samples_are_copied_in_blocks(tmp_path, container, encode):
    def sample(number):
        image = random_array("uint8", 8 + number % 3, 9, 3)
        return {
            "image": Image.fromarray(image if number % 4 else image[..., 0]).convert("RGB" if number % 4 else "CMYK"),
            "mask": np.eye(*image.shape[:2], dtype=np.uint8) * (number % 2),
            "points": np.ones((number % 3, 2), np.float32),
            "label": number,
            "story": "é" * (2000 + number),
            "blob": bytes(number),
            "meta": {"tags": ["a", number]},
        }

    source = tmp_path / "source"
    shardkit.convert(list(map(sample, range(ROWS))), source, encode=encode, points="points", shards=3, workers=1)
    expected, none = converted(source, tmp_path, "rows", format=container, shards=2)
    assert none == 0
    for path in ("blocks", "twins"):
        assert converted(source, tmp_path, path, format=container, shards=2) == (expected, ROWS - 2)
    np.testing.assert_equal(list(shardkit.open(tmp_path / "blocks")), list(shardkit.open(source)))
