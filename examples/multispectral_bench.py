"""Float16 multispectral npy files: `shardkit bench` before and after converting, then a land-cover classifier.

python examples/multispectral_bench.py
"""

import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from shardkit.torch import Loader

BANDS = 12
COVERS = ["crops", "forest", "town", "water"]


def write_tiles(root):
    """One (bands, height, width) file for each tile. Each land cover has its own spectrum."""
    rng = np.random.default_rng(0)
    for cover in COVERS:
        spectrum = rng.uniform(-1, 1, (BANDS, 1, 1))
        (root / cover).mkdir(parents=True)
        for number in range(100):
            np.save(root / cover / f"{cover}-{number}.npy", rng.normal(spectrum, 1, (BANDS, 32, 32)).astype("float16"))


def run_shardkit(arguments, folder):
    print(f"\n$ shardkit {arguments}", flush=True)
    subprocess.run([sys.executable, "-m", "shardkit", *shlex.split(arguments)], cwd=folder, check=True)


def main(work):
    torch.manual_seed(0)
    write_tiles(work / "tiles")
    run_shardkit("bench tiles/ --seconds 1", work)
    run_shardkit("convert tiles/ out/ --split train=0.8,test=0.2", work)
    run_shardkit("bench out/train --seconds 1", work)

    # With no image option, the arrays keep their values and axes. They are float16 on disk and float32 in the batch.
    loader = Loader(work / "out/train", 32, shuffle=True, dtype=torch.float32)
    model = nn.Sequential(nn.Conv2d(BANDS, len(COVERS), 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["array"]), batch["label"]).backward()
            optimizer.step()

    test = Loader(work / "out/test", 64, dtype=torch.float32)
    hits = [model(batch["array"]).argmax(1) == batch["label"] for batch in test]
    print(f"\ntest accuracy: {torch.cat(hits).float().mean():.3f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(Path(work))
