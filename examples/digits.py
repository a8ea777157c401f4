"""The whole job on scikit-learn's handwritten digits: image files, `convert`, `bench`, training.

python examples/digits.py
"""

import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from shardkit.torch import Loader


def write_class_folders(root):
    digits = load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / ("test" if number % 5 == 0 else "train") / str(digit)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype("uint8")).save(folder / f"{number}.png")


def run_shardkit(arguments, folder):
    print(f"\n$ shardkit {arguments}", flush=True)
    subprocess.run([sys.executable, "-m", "shardkit", *shlex.split(arguments)], cwd=folder, check=True)


def train(shards):
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    loader = Loader(shards, batch_size=64, shuffle=True)
    for epoch in range(8):
        total = 0.0
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")
    return model


@torch.no_grad()
def accuracy(model, shards):
    hits = [model(batch["image"]).argmax(1) == batch["label"] for batch in Loader(shards, batch_size=256)]
    return torch.cat(hits).float().mean()


def main(work):
    torch.manual_seed(0)
    write_class_folders(work / "digits")
    run_shardkit("convert digits/ out/ --resize 16 --color gray --normalize auto", work)
    run_shardkit("bench out/train --seconds 2", work)
    print("\nTraining from out/train")
    model = train(work / "out/train")
    print(f"test accuracy: {accuracy(model, work / 'out/test'):.3f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(Path(work))
