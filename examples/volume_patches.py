"""CT scans and masks in NIfTI: train on random 3-D patches, then test on a grid of patches that covers each scan.

python examples/volume_patches.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
import torch
from torch import nn

import shardkit
from shardkit.torch import Loader
from shardkit.transforms import Compose, RandomFlip, RandomRot90


def write_scans(work):
    """Scans of differing depth, in Hounsfield units, each with one small nodule."""
    rng = np.random.default_rng(0)
    (work / "ct").mkdir()
    (work / "labels").mkdir()
    for number in range(10):
        shape = (48, 48, rng.integers(32, 49))
        centre = rng.uniform(8, 24, (3, 1, 1, 1))
        nodule = np.linalg.norm(np.indices(shape) - centre, axis=0) < rng.uniform(5, 8)
        scan = rng.normal(np.where(nodule, 0, -700), 150)
        nibabel.save(nibabel.Nifti1Image(scan.astype("int16"), np.eye(4)), work / f"ct/{number}.nii.gz")
        nibabel.save(nibabel.Nifti1Image(nodule.astype("uint8"), np.eye(4)), work / f"labels/{number}.nii.gz")
    return {"image": work / "ct", "mask": work / "labels"}


@torch.no_grad()
def dice(model, patches):
    overlap = total = 0
    for batch in Loader(patches, 16):
        found, truth = model(batch["image"]).argmax(1), batch["mask"]
        overlap += (found * truth).sum()
        total += found.sum() + truth.sum()
    return 2 * overlap / total


def main(work):
    torch.manual_seed(0)
    scans = write_scans(work)
    # With tiles, a patch reads only the part of the scan that it touches.
    shardkit.convert(scans, work / "out", window="-1000:400", normalize="auto", tile=16, split="train=0.8,test=0.2")

    # Nodules are about 1% of a scan, so centre half of the patches on one. Every epoch draws new patches.
    patches = shardkit.open(work / "out/train").patches(16, per_sample=8, foreground=0.5)
    loader = Loader(patches, 4, shuffle=True, transform=Compose([RandomFlip(axes="dhw"), RandomRot90("hw")]))
    model = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 2, 1))
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(4):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["mask"]).backward()
            optimizer.step()

    print(f"test Dice: {dice(model, shardkit.open(work / 'out/test').patches(16, grid=True)):.3f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(Path(work))
