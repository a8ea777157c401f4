import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import pytest

from shardkit.errors import BadSampleError, DataError, UsageError
from shardkit.sources.arrays.hdf5 import Hdf5Array
from tests.sources.making import listed, names, notices, samples, values


def write(path, datasets, **options):
    with h5py.File(path, "w") as file:
        for name, data in datasets.items():
            file.create_dataset(name, data=data, **options)
    return path


@pytest.mark.parametrize(
    "options", [{}, {"chunks": (4, 2, 2)}, {"compression": "gzip"}, {"compression": "lzf"}, hdf5plugin.Zstd()]
)
@pytest.mark.parametrize("dtype", ["f2", ">i4"])
def test_values_are_kept(tmp_path, options, dtype):
    array = np.arange(120).reshape(10, 4, 3).astype(dtype)
    loaded = np.stack(values(listed(write(tmp_path / "a.h5", {"x": array}, **options)), "x"))
    assert loaded.dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(loaded, array)


def test_a_new_process_loads_the_filter_plugins(tmp_path):
    path = write(tmp_path / "a.h5", {"x": np.full((4, 1000), 7)}, **hdf5plugin.Zstd())
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).load(3)['x'].sum())"
    pickled = pickle.dumps(listed(path).splits[""])
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled).strip() == b"7000"


def test_an_unknown_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4,), "u1", compression=40000, allow_unknown_filter=True)
    with pytest.raises(DataError, match="filter 40000"):
        listed(tmp_path / "a.h5")


@pytest.mark.parametrize("prefix", ["", "data/"])
def test_groups_that_hold_the_same_datasets_are_splits(tmp_path, prefix):
    datasets = {"b/x": np.ones((3, 9)), "b/y": [1, 2, 3], "a/x": np.ones((2, 9)), "a/y": [4, 5], "names": [0]}
    listing = listed(write(tmp_path / "a.h5", {prefix + name: data for name, data in datasets.items()}))
    assert (values(listing, "y", "a"), values(listing, "y", "b")) == ([4, 5], [1, 2, 3])
    assert "names" in notices(listing)
    assert values(listed(tmp_path / "a.h5", fields=f"y={prefix}a/y"), "y") == [4, 5]


def test_a_test_group_may_lack_labels(tmp_path):
    path = write(tmp_path / "a.h5", {"test/x": [1], "train/x": [2, 3], "train/y": [9, 4], "train/z": [0]})
    listing = listed(path, label="y")
    assert list(listing.splits) == ["train", "test"]
    assert samples(listing, "train") == [{"x": 2, "label": 9}, {"x": 3, "label": 4}]
    assert (samples(listing, "test"), listing.classes) == ([{"x": 1}], None)
    with pytest.raises(UsageError, match=r"no field 'w'. Choose from: x, y"):
        listed(path, fields="x,w")


def test_strings_compounds_enums_and_ragged_rows(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"] = ["é", "007"]
        file["fixed"] = np.array([[b"a", b"b"], [b"c", b"d"]])
        file["table"] = np.array([(1, 2.5), (3, 4.5)], [("n", ">i2"), ("x", "f4")])
        file.create_dataset("kind", data=[1, 0], dtype=h5py.enum_dtype({"dog": 0, "cat": 1}, "u1"))
        ragged = file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        ragged[0], ragged[1] = [1], [2, 3]
    listing = listed(tmp_path / "a.h5", label="kind")
    second = samples(listing)[1]
    assert second.pop("ragged").tolist() == [2, 3]
    assert second == {"text": "007", "fixed": ["c", "d"], "n": 3, "x": 4.5, "label": 0}
    assert listing.classes == ["dog", "cat"]


def test_matlab_text_logicals_and_empties(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        arrays = {"char": np.array([[104, 105], [233, 33]], "u2"), "logical": np.array([[1], [0]], "u1")}
        for kind, data in {**arrays, "double": np.zeros(2, "u8")}.items():
            file.create_dataset(kind, data=data).attrs["MATLAB_class"] = np.bytes_(kind)
        file["double"].attrs["MATLAB_empty"] = 1
        file["#refs#/a"] = [0, 0]
    listing = listed(tmp_path / "a.mat")
    assert list(samples(listing)[0]) == ["char", "logical"]
    assert values(listing, "char") == ["hi", "é!"]
    assert values(listing, "logical")[0].dtype == bool
    (tmp_path / "old.mat").write_bytes(b"MATLAB 5.0 MAT-file".ljust(200))
    with pytest.raises(DataError, match=r"-v7\.3"):
        listed(tmp_path / "old.mat")


def test_rows_that_were_never_written_are_bad_samples(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (6, 4), "u1", chunks=(2, 4))[:4] = 1
        file.create_dataset("label", (6,), "u1")
        file.create_dataset("sparse", (6, 4), "u1", chunks=(2, 4), fillvalue=9)[0] = 1
    source = listed(tmp_path / "a.h5", fields="x").splits[""]
    assert source.load(3)["x"].all()
    with pytest.raises(BadSampleError, match="row 4: this row of x was never written"):
        source.load(4)
    with pytest.raises(BadSampleError, match="label was never written"):
        samples(listed(tmp_path / "a.h5", fields="label"))
    assert "2 chunks never written will read as 9" in notices(listed(tmp_path / "a.h5", fields="sparse"))


def test_virtual_datasets_need_their_sources(tmp_path):
    layout = h5py.VirtualLayout((4,), "i8")
    for number in range(2):
        write(tmp_path / f"part{number}.h5", {"x": [number + 1] * 2})
        layout[2 * number : 2 * number + 2] = h5py.VirtualSource(f"part{number}.h5", "x", (2,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
        file["gone"] = h5py.ExternalLink("gone.h5", "x")
        file["circle"] = file
    listing = listed(tmp_path / "a.h5")
    assert samples(listing) == [{"x": 1}, {"x": 1}, {"x": 2}, {"x": 2}]
    assert "gone (a broken link to gone.h5)" in notices(listing)
    write(tmp_path / "part1.h5", {"x": [3, 3], "more": [1]})
    assert listed(tmp_path / "a.h5").fingerprint != listing.fingerprint
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(DataError, match=r"part1\.h5 is missing"):
        listed(tmp_path / "a.h5")


def test_cut_files_and_damaged_chunks(tmp_path):
    path = write(tmp_path / "a.h5", {"x": np.arange(4000).reshape(4, -1)}, chunks=(2, 1000), compression="gzip")
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset
    data = path.read_bytes()
    path.write_bytes(data[: offset + 20] + bytes(20) + data[offset + 40 :])
    source = listed(path).splits[""]
    assert source.load(1)["x"][0] == 1000
    with pytest.raises(BadSampleError, match="rows 2 to 3"):
        source.load(2)
    source.close()
    path.write_bytes(data[:-10])
    with pytest.raises(DataError, match="cut short"):
        listed(path)


def test_each_chunk_is_inflated_once_whatever_the_order_within_it(tmp_path, monkeypatch):
    array = np.arange(60, dtype="u1")[:, None, None, None] + np.zeros((3, 224, 224), "u1")
    split = listed(write(tmp_path / "a.h5", {"x": array}, chunks=(12, 3, 224, 224), compression="gzip")).splits[""]
    assert split.chunks.tolist() == [row // 12 for row in range(60)]
    reads, read = [], Hdf5Array.read
    monkeypatch.setattr(Hdf5Array, "read", lambda self, *rows: reads.append(rows) or read(self, *rows))
    order = np.lexsort((np.random.default_rng(0).random(60), -split.chunks))
    with ThreadPoolExecutor(4) as pool:
        # A chunk at a time: a thread that a busy machine holds back for two chunks finds its own gone from the cache.
        for rows in order.reshape(5, 12):
            assert [sample["x"].max() for sample in pool.map(split.load, rows)] == rows.tolist()
    assert sorted(reads) == [(start, start + 12) for start in range(0, 60, 12)]
    split.close()
    write(tmp_path / "a.h5", {"x": [1]})  # HDF5 refuses this while the file is open.


def test_folders_of_files(tmp_path):
    write(tmp_path / "10.h5", {"x": [3, 4, 5]}, chunks=(2,), compression="gzip")
    write(tmp_path / "2.h5", {"x": [1, 2]}, chunks=(2,), compression="gzip")
    listing = listed(tmp_path)
    assert (values(listing, "x"), names(listing)[2]) == ([1, 2, 3, 4, 5], "10.h5:0")
    assert listing.splits[""].chunks.tolist() == [0, 0, 1, 1, 2]
    write(tmp_path / "3.h5", {"y": [1]})
    with pytest.raises(DataError, match=r"3\.h5: it holds y, but 2\.h5 holds x"):
        listed(tmp_path)


def test_files_named_as_splits(tmp_path):
    write(tmp_path / "train.h5", {"x": [1, 2]})
    write(tmp_path / "test.h5", {"x": [3]})
    assert [values(listed(tmp_path), "x", split) for split in ("train", "test")] == [[1, 2], [3]]


@pytest.mark.parametrize("form", ["rows", "files", "pattern", "table"])
def test_attributes_and_all_else_that_is_left_out_get_a_notice(tmp_path, form):
    (folder := tmp_path / "scans").mkdir()
    for number in range(3):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["x"], file["gone"], file.attrs["patient"] = np.ones((2, 3)), h5py.SoftLink("/none"), number
            file["x"].attrs.update(scale_factor=2, TITLE="")
            file.create_group("meta").attrs["TR"] = 5
    (tmp_path / "all.csv").write_text("scan,age\nscans/0.h5,3\nscans/1.h5,4\n")
    source = {"pattern": folder / "*.h5", "table": tmp_path / "all.csv"}.get(form, folder)
    told = "\n".join(listed(source, rows=form == "rows", per_file=form != "rows").notices)
    assert told.count("attributes are not converted: TR, patient, scale_factor.") == 1
    assert "gone (a broken link" in told and "of x are not applied" in told
