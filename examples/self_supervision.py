"""SimCLR on scikit-learn's handwritten digits: two views of each image from one read, and no labels in training.

python examples/self_supervision.py
"""

from tempfile import TemporaryDirectory

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import shardkit
from shardkit.torch import Loader
from shardkit.transforms import ColorJitter, Compose, GaussianBlur, RandomAffine, RandomApply, RandomErasing, Views

VIEW = Compose(
    [
        RandomAffine(15, translate=(0.15, 0.15), scale=(0.8, 1.1), interpolation="bilinear"),
        RandomApply([ColorJitter(brightness=0.4, contrast=0.4)], p=0.8),
        RandomApply([GaussianBlur(3)], p=0.5),
        RandomErasing(0.25, scale=(0.02, 0.1)),
    ]
)


def contrastive_loss(first, second, temperature=0.3):
    """Each view must pick out the other view of its image among all in the batch."""
    both = nn.functional.normalize(torch.cat([first, second]))
    similarity = (both @ both.T / temperature).fill_diagonal_(-torch.inf)
    return nn.functional.cross_entropy(similarity, torch.arange(len(both)).roll(len(first)))


@torch.no_grad()
def neighbour_accuracy(encoder, dataset):
    """How often a distorted digit lies nearest to another distorted digit of its class."""
    (batch,) = Loader(dataset, len(dataset), transform=VIEW, seed=1)
    features = nn.functional.normalize(encoder(batch["image"]))
    nearest = (features @ features.T).fill_diagonal_(-1).argmax(1)
    return (batch["label"][nearest] == batch["label"]).float().mean()


def main(out):
    torch.manual_seed(0)
    digits = load_digits()
    pictures = [Image.fromarray((pixels * 255 / 16).astype("uint8")) for pixels in digits.images]
    samples = list(zip(pictures, digits.target, strict=True))
    shardkit.convert(samples, out, resize=16, color="gray", normalize="auto", dtype="uint8", workers=1)
    dataset = shardkit.open(out)

    encoder = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 128), nn.ReLU(), nn.Linear(128, 32)),
    )
    print(f"neighbour accuracy before: {neighbour_accuracy(encoder, dataset):.3f}")
    optimizer = torch.optim.Adam(encoder.parameters(), 3e-3)
    loader = Loader(dataset, 128, shuffle=True, drop_last=True, fields=["image"], transform=Views(a=VIEW, b=VIEW))
    for _ in range(12):
        for batch in loader:
            loss = contrastive_loss(encoder(batch["a"]), encoder(batch["b"]))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"neighbour accuracy after: {neighbour_accuracy(encoder, dataset):.3f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(work)
