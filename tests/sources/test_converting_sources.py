"""Sources from end to end."""

import h5py
import nibabel
import numpy as np
import pytest

import shardkit
from tests.sources.making import save_image

CLASSES = ["MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"]


def shard_bytes(folder):
    return [path.read_bytes() for path in sorted(folder.glob("*.tar"))]


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_five_folds_come_from_one_conversion(tmp_path):
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 256, (70, 8, 8, 3), dtype=np.uint8)
    labels = np.concatenate([np.arange(35) % 7, generator.integers(0, 3, 35)])
    names = [f"ISIC_{number:07d}" for number in range(70)]
    for name, image in zip(names, pixels, strict=True):
        save_image(tmp_path / "images" / f"{name}.png", image)
    cut = tmp_path / "images" / f"{names[40]}.png"
    cut.write_bytes(cut.read_bytes()[:100])
    folds = {}
    for fold in range(5):
        for part, is_held_out in (("train", False), ("val", True)):
            folds[tmp_path / f"{part}{fold}.csv"] = [n for n in range(70) if (n % 5 == fold) == is_held_out]
    for path, members in folds.items():
        rows = [f"{n},{names[n]},{','.join(map(str, np.eye(7)[labels[n]]))}" for n in members]
        path.write_text("\n".join([f"id,image,{','.join(CLASSES)}", *rows]))

    options = {"root": tmp_path / "images", "one_hot": "MEL..VASC", "on_error": "skip", "workers": 1}
    shardkit.convert(list(folds), tmp_path / "out", **options)
    dataset = shardkit.open(tmp_path / "out")
    assert (len(dataset), list(dataset.classes)) == (69, CLASSES)
    for members in folds.values():
        fold, kept = dataset.select(names=[names[n] for n in members]), [n for n in members if n != 40]
        loaded = [fold[position] for position in range(len(fold))]
        assert [(sample["id"], sample["label"]) for sample in loaded] == [(n, labels[n]) for n in kept]
        np.testing.assert_array_equal([sample["image"] for sample in loaded], pixels[kept])
        scaled = pixels[kept].reshape(-1, 3) / 255
        np.testing.assert_allclose(fold.stats(), (scaled.mean(0), scaled.std(0)), rtol=1e-5)
        np.testing.assert_allclose(fold.class_weights(), len(kept) / (7 * np.bincount(labels[kept])), rtol=1e-6)


def test_a_compressed_file_open_in_the_parent_converts_alike_with_four_writers(tmp_path):
    array = np.random.default_rng(0).integers(0, 9, (50, 3, 16, 16))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=array, chunks=(12, 3, 16, 16), compression="gzip")
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["x"][0].any()
        for workers in (1, 4):
            shardkit.convert(tmp_path / "a.h5", tmp_path / f"out{workers}", shards=4, workers=workers)
    assert shard_bytes(tmp_path / "out4") == shard_bytes(tmp_path / "out1") != []
    dataset = shardkit.open(tmp_path / "out4")
    np.testing.assert_array_equal([dataset[row]["x"] for row in range(50)], array)


def test_output_is_linear_in_rows(tmp_path):
    sizes = []
    for rows in (200, 2000):
        np.save(tmp_path / f"{rows}.npy", np.zeros((rows, 30), np.float32))
        shardkit.convert(tmp_path / f"{rows}.npy", tmp_path / f"out{rows}", workers=1)
        sizes.append(sum(map(len, shard_bytes(tmp_path / f"out{rows}"))) / rows)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.05)


def test_dotted_names_are_separate_samples_in_webdataset(tmp_path):
    import webdataset

    names = ["Track 2.0.png", "a.b.png", "a.c.png"]
    for number, name in enumerate(names):
        save_image(tmp_path / "source" / name, np.full((2, 2, 3), number, np.uint8))
    shardkit.convert(tmp_path / "source", tmp_path / "out", workers=1)
    assert list(shardkit.open(tmp_path / "out").names) == names
    shards = [str(path) for path in (tmp_path / "out").glob("*.tar")]
    assert sorted(sample["npy"].max() for sample in webdataset.WebDataset(shards, shardshuffle=False).decode()) == [
        0,
        1,
        2,
    ]


def test_scans_with_masks(tmp_path):
    voxels = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    for name, array in {"image": voxels, "mask": (voxels % 3).astype(np.uint8)}.items():
        (tmp_path / name).mkdir()
        nibabel.save(nibabel.Nifti1Image(array, np.diag([1, 2, 3, 1])), tmp_path / name / "a.nii.gz")
    shardkit.convert({name: tmp_path / name for name in ("image", "mask")}, tmp_path / "out", workers=1)
    sample = shardkit.open(tmp_path / "out")[0]
    np.testing.assert_array_equal(sample["image"], voxels[..., None])
    np.testing.assert_array_equal(sample["mask"], voxels % 3)
    np.testing.assert_array_equal(sample["affine"], np.diag([1, 2, 3, 1]))


def test_a_python_list_with_text_labels(tmp_path):
    items = [(np.full((4, 4, 3), number, np.uint8), ["dog", "cat"][number % 2]) for number in range(10)]
    shardkit.convert(items, tmp_path / "out", split="train=0.8,val=0.2", workers=1)
    val = shardkit.open(tmp_path / "out" / "val")
    assert (list(val.classes), sorted(val.column("label"))) == (["cat", "dog"], [0, 1])
    assert [val[n]["image"].max() for n in range(2)] == list(val.rows)
