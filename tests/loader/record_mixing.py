"""Records what torchvision's MixUp and CutMix give for given draws, in mixing.json.

Run it with the Python of the benchmarks' peers: `.venv-peers/bin/python tests/loader/record_mixing.py`.
"""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np

RECORDED = Path(__file__).with_name("mixing.json")
IDS, HOT = [2, 0, 1], [[1, 0, 1], [0, 0, 1], [1, 1, 0]]
# The transform, the images' shape with channels first, the labels, the draw from Beta, and the box's centre as x, y.
CASES = [
    ("MixUp", (3, 3, 2, 2), IDS, 0.25, ()),
    ("MixUp", (3, 2, 1, 2, 2), HOT, 0.625, ()),
    ("CutMix", (3, 1, 5, 7), IDS, 0.3, (3, 2)),
    ("CutMix", (3, 3, 4, 5), HOT, 0.05, (4, 0)),
    ("CutMix", (3, 2, 1, 4, 6), IDS, 0.5, (1, 3)),
    ("CutMix", (3, 1, 4, 4), IDS, 0.9, (2, 2)),
]


def images_of(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def record():
    import torch

    for name in ("nms", "qnms"):  # Without them torchvision does not import beside a CPU-only torch.
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    for name, shape, labels, share, centre in CASES:
        transform, images = getattr(v2, name)(num_classes=3), torch.tensor(images_of(shape))
        with (
            patch.object(transform._dist, "sample", return_value=share),
            patch("torch.randint", side_effect=[torch.tensor([at]) for at in centre]),
        ):
            results = transform(tv_tensors.Video(images) if len(shape) == 5 else images, torch.tensor(labels))
        yield json.dumps([result.flatten().tolist() for result in results], separators=(",", ":"))


if __name__ == "__main__":
    RECORDED.write_text("[\n" + ",\n".join(record()) + "\n]\n")
