"""Images and landmarks in HDF5: a grid search in four threads, with flip and colour jitter.

python examples/landmarks_grid_search.py
"""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import torch
from torch import nn

import shardkit
from shardkit.torch import Loader
from shardkit.transforms import ColorJitter, Compose, RandomFlip

SIDE = 16


def write_faces(path):
    """Faces of three dots: left eye, right eye and mouth."""
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:32, :32] + 0.5
    with h5py.File(path, "w") as file:
        for split, count in {"train": 192, "val": 48}.items():
            coords = rng.uniform(9, 23, (count, 1, 2)) + np.array([(-5, -4), (5, -4), (0, 5)])
            distances = np.hypot(x - coords[..., 0, None, None], y - coords[..., 1, None, None]).min(axis=1)
            file[f"{split}/image"] = (np.exp(-(distances[..., None] ** 2) / 12) * (200, 160, 120)).astype("uint8")
            file[f"{split}/coords"] = coords.astype("float32")


def fit(model, shards, learning_rate, jitter):
    """Train `model`, and return its mean error on the validation split, in pixels."""
    # A flip moves the points with the image, and `pairs` keeps the left eye first.
    augment = Compose([RandomFlip(pairs=[(0, 1)]), ColorJitter(brightness=jitter, saturation=jitter)])
    loader = Loader(shards / "train", 16, shuffle=True, transform=augment)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)

    def locate(images):
        return (model(images).view(-1, 3, 2) + 0.5) * SIDE

    for _ in range(5):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(locate(batch["image"]), batch["coords"]).backward()
            optimizer.step()

    with torch.no_grad():
        errors = [locate(batch["image"]) - batch["coords"] for batch in Loader(shards / "val", 64)]
    return torch.cat(errors).norm(dim=-1).mean().item()


def main(work):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    write_faces(work / "faces.h5")
    # The groups become out/train and out/val. With uint8, the Loader normalises after the colour jitter.
    shardkit.convert(work / "faces.h5", work / "out", resize=SIDE, points="coords", normalize="auto", dtype="uint8")

    model = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 4 * 4, 6))
    grid = list(product([1e-4, 3e-3], [0.1, 0.4]))
    with ThreadPoolExecutor(4) as pool:  # Each thread has Loaders of its own, on the same files.
        errors = list(pool.map(lambda point: fit(deepcopy(model), work / "out", *point), grid))
    for (learning_rate, jitter), error in zip(grid, errors, strict=True):
        print(f"learning rate {learning_rate}, jitter {jitter}: {error:.2f}")
    print(f"best error in pixels: {min(errors):.2f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(Path(work))
