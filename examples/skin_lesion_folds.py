"""A table with one-hot labels, converted once: five folds, each with its own statistics and class weights.

python examples/skin_lesion_folds.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold
from torch import nn

import shardkit
from shardkit.torch import Loader


def write_lesions(work):
    """Spots on skin, coloured by diagnosis. As in the ISIC tables, most are NV and cells lack the extension."""
    rng = np.random.default_rng(0)
    colours = [(70, 50, 50), (150, 100, 60), (190, 60, 90)]
    y, x = np.mgrid[:30, :40]
    (work / "images").mkdir()
    lines = ["image,MEL,NV,VASC"]
    for number, label in enumerate(rng.permutation([0] * 40 + [1] * 140 + [2] * 20)):
        spot = np.hypot(y - rng.uniform(12, 18), x - rng.uniform(16, 24)) < rng.uniform(6, 10)
        pixels = np.where(spot[..., None], colours[label], (220, 180, 160)) + rng.normal(0, 10, (30, 40, 3))
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(work / f"images/ISIC_{number:07}.jpg")
        lines.append(f"ISIC_{number:07}," + ",".join(map(str, np.eye(3)[label])))
    (work / "labels.csv").write_text("\n".join(lines))


def score_fold(train, val):
    constants = train.stats()  # Of this fold's training samples alone, and read from the index.
    criterion = nn.CrossEntropyLoss(weight=torch.tensor(train.class_weights(), dtype=torch.float32))
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, 3)
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    loader = Loader(train, 32, shuffle=True, normalize=constants)
    for _ in range(6):
        for batch in loader:
            optimizer.zero_grad()
            criterion(model(batch["image"]), batch["label"]).backward()
            optimizer.step()

    with torch.no_grad():
        predicted = [model(batch["image"]).argmax(1) for batch in Loader(val, 64, normalize=constants)]
    return balanced_accuracy_score(val.column("label"), torch.cat(predicted))


def main(work):
    torch.manual_seed(0)
    write_lesions(work)
    # No `normalize`: pixels are stored, so that each fold can bring its own constants.
    shardkit.convert(work / "labels.csv", work / "out", root=work / "images", one_hot="MEL..VASC", resize=24, crop=24)

    lesions, scores = shardkit.open(work / "out"), []
    for train_at, val_at in StratifiedKFold(5).split(lesions.rows, lesions.column("label")):
        scores.append(score_fold(lesions.select(train_at), lesions.select(val_at)))
        print(f"fold {len(scores)}: {scores[-1]:.3f}")
    print(f"balanced accuracy: {np.mean(scores):.3f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(Path(work))
