import nibabel
import numpy as np
import pytest

from shardkit.errors import BadSampleError
from tests.sources.making import listed, samples

AFFINE = np.array([[0, 2, 0, 5], [-1, 0, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1.0]])


def save(path, array, scaling=None):
    image = nibabel.Nifti1Image(array, AFFINE)
    if scaling:
        image.header.set_slope_inter(*scaling)
    path.parent.mkdir(exist_ok=True)
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 2), (4, 3, 2, 5), (4, 3, 2, 1, 3)])
@pytest.mark.parametrize(("scaling", "dtype"), [(None, "i2"), ((1, -1024), "f4"), ((0.37, 1.1), "f8")])
def test_values_scaling_and_affine(tmp_path, shape, scaling, dtype):
    path = save(tmp_path / "a.nii.gz", np.arange(np.prod(shape), dtype="i2").reshape(shape), scaling)
    (sample,) = samples(listed(path))
    voxels = sample["image"].voxels
    assert (voxels.dtype, voxels.ndim, voxels.shape[:2]) == (dtype, 4, (4, 3))
    np.testing.assert_array_equal(voxels.squeeze(), nibabel.load(path).get_fdata().squeeze())
    np.testing.assert_array_equal(sample["affine"], AFFINE)


def test_colour_is_channels(tmp_path):
    pixels = np.arange(72, dtype="u1").reshape(4, 3, 2, 3)
    path = save(tmp_path / "a.nii", pixels.view([(color, "u1") for color in "RGB"])[..., 0])
    np.testing.assert_array_equal(samples(listed(path))[0]["image"].voxels, pixels)


def test_joined_scans_each_keep_their_affine(tmp_path):
    save(tmp_path / "i/a.b.nii.gz", np.ones((2, 2, 2), "f4"))
    save(tmp_path / "m/a.b_seg.nii", np.ones((2, 2, 2), "u1"))
    (sample,) = samples(listed({"image": tmp_path / "i", "mask": tmp_path / "m"}))
    assert list(sample) == ["image", "affine", "mask", "mask_affine"]
    assert sample["mask"].voxels.dtype == "u1"


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_cut_and_oversized_scans(tmp_path, name):
    path = save(tmp_path / name, np.random.default_rng(0).random((5, 5, 5)))
    with pytest.raises(BadSampleError, match="--max-sample-bytes"):
        samples(listed(path, max_sample_bytes=999))
    whole = path.read_bytes()
    for size in (0, 3, 100, 600, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(BadSampleError, match=r"a\.nii"):
            samples(listed(path))
