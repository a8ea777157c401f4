import numpy as np
import pytest

from shardkit.errors import DataError, UsageError
from tests.sources.making import contents, listed, names, samples, touch, values


def joined(root, **options):
    return listed([f"image={root / 'i'}", f"mask={root / 'm'}"], **options)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.jpg", "{}.png"),
        ("{}.jpg", "{}_mask.png"),
        ("ISIC_{}.jpg", "ISIC_{}_segmentation.png"),
        ("{}_leftImg8bit.png", "{}_gtFine_labelIds.png"),
        ("case_{}_0000.png", "case_{}.png"),
        ("volume-{}.png", "segmentation-{}.png"),
    ],
)
def test_partners_are_paired(tmp_path, image, mask):
    ids = ["1", "1_2", "2", "10"]
    touch(tmp_path, *(f"i/{image.format(n)}" for n in ids), *(f"m/{mask.format(n)}" for n in ids))
    listing = joined(tmp_path)
    pairs = set(zip(contents(listing), contents(listing, "mask"), strict=True))
    assert pairs == {(f"i/{image.format(n)}", f"m/{mask.format(n)}") for n in ids}


def test_splits_and_classes_inside(tmp_path):
    stems = ["train/cat/1", "train/dog/1", "val/dog/1"]
    touch(tmp_path, *(f"i/{stem}.jpg" for stem in stems), *(f"m/{stem}.png" for stem in stems))
    listing = listed({"image": tmp_path / "i", "mask": tmp_path / "m"})
    assert contents(listing, "mask", "train") == ["m/train/cat/1.png", "m/train/dog/1.png"]
    assert (names(listing, "val"), values(listing, "label", "val")) == (["val/dog/1.jpg"], [1])


def test_flat_masks_for_class_folders(tmp_path):
    touch(tmp_path, "i/cat/b.jpg", "i/dog/a.jpg", "m/a.png", "m/b.png")
    assert contents(joined(tmp_path), "mask") == ["m/b.png", "m/a.png"]


def test_one_folder_for_both(tmp_path):
    touch(tmp_path, "a.jpg", "a_mask.png", "b.jpg", "b_mask.png")
    listing = listed({"image": tmp_path, "mask": tmp_path})
    assert (contents(listing), contents(listing, "mask")) == (["a.jpg", "b.jpg"], ["a_mask.png", "b_mask.png"])
    assert "image=" in listed(tmp_path).notices[0]


def test_files_without_partners(tmp_path):
    touch(tmp_path, "i/a_1.jpg", "i/a_2.jpg", "m/a_2.png", "m/a_3.png")
    with pytest.raises(DataError, match=r"1 file with no partner in mask=.*a_1\.jpg"):
        joined(tmp_path)
    chosen = joined(tmp_path, only=["a_2"])
    assert (contents(chosen, "mask"), chosen.splits[""].rows.tolist()) == (["m/a_2.png"], [1])
    with pytest.raises(DataError, match=r"no partner in image=.*a_3\.png"):
        joined(touch(tmp_path, "m/a_1.png"))
    with pytest.raises(DataError, match="same partner"):
        joined(touch(tmp_path, "i/a_3.jpg", "m/a_1.tif"))


def test_arrays_are_joined_by_row(tmp_path):
    for name, array in {"x": np.arange(6).reshape(3, 2), "y": np.array(["b", "a", "b"]), "z": np.arange(4)}.items():
        np.save(tmp_path / name, array)
    listing = listed({"x": tmp_path / "x.npy", "label": tmp_path / "y.npy"})
    assert [(sample["x"].tolist(), sample["label"]) for sample in samples(listing)] == [
        ([0, 1], 1),
        ([2, 3], 0),
        ([4, 5], 1),
    ]
    with pytest.raises(DataError, match=r"x\.npy has 3, .*z\.npy has 4"):
        listed({"x": tmp_path / "x.npy", "z": tmp_path / "z.npy"})
    with pytest.raises(UsageError, match="cannot be joined"):
        listed({"x": tmp_path / "x.npy", "image": touch(tmp_path / "i", "a.jpg")})
    with pytest.raises(UsageError, match="given twice"):
        listed([f"x={tmp_path / 'x.npy'}", f"x={tmp_path / 'y.npy'}"])
    with pytest.raises(UsageError, match="has no name"):
        listed([f"x={tmp_path / 'x.npy'}", str(tmp_path / "y.npy")])
