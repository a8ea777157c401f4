"""Object detection: convert COCO files, train with flips that move the boxes, and score with pycocotools.

python examples/detection.py

The model is tiny, and is called as torchvision's detectors are, so `fasterrcnn_resnet50_fpn(num_classes=3)` can take
its place.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.nn import functional

import shardkit
from shardkit.torch import Loader
from shardkit.transforms import RandomFlip

SIDE, STORED_SIDE, STRIDE = 64, 32, 4
CATEGORIES = [{"id": 7, "name": "red"}, {"id": 21, "name": "green"}]


def write_coco(folder, count, rng):
    """Noisy pictures with up to two coloured rectangles."""
    folder.mkdir(parents=True)
    images, annotations = [], []
    for number in range(count):
        pixels = rng.integers(0, 60, (SIDE, SIDE, 3), np.uint8)
        for channel in np.flatnonzero(rng.random(2) < 0.7):
            x, y, width, height = *rng.integers(0, SIDE - 24, 2).tolist(), *rng.integers(14, 24, 2).tolist()
            pixels[y : y + height, x : x + width, channel] = 255
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": CATEGORIES[channel]["id"]}
            annotations.append({**ids, "bbox": [x, y, width, height], "area": width * height, "iscrowd": 0})
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg", "width": SIDE, "height": SIDE})
    content = {"images": images, "annotations": annotations, "categories": CATEGORIES}
    (folder / "instances.json").write_text(json.dumps(content))


class Detector(nn.Module):
    """For each class and each cell of a grid: whether an object's centre lies there, and its box."""

    def __init__(self, num_classes):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, STRIDE, STRIDE),
            nn.ReLU(),
            nn.Conv2d(16, 32, 5, padding=2),
            nn.ReLU(),
            nn.Conv2d(32, 5 * num_classes, 1),
        )
        centres = torch.arange(STRIDE / 2, STORED_SIDE, STRIDE)
        self.centres = torch.cartesian_prod(centres, centres).flip(1).repeat(1, 2)

    def forward(self, images, targets=None):
        cells = self.layers(torch.stack(images)).flatten(2).unflatten(1, (-1, 5)).transpose(2, 3)
        logits, boxes = cells[..., 0], self.centres + STRIDE * cells[..., 1:]
        if not self.training:
            scores, best = logits.sigmoid().max(dim=2)
            labels = torch.arange(1, logits.shape[1])
            return [
                {"boxes": boxes[n, labels, best[n, labels]], "labels": labels, "scores": scores[n, labels]}
                for n in range(len(images))
            ]
        image = torch.cat([torch.full_like(target["labels"], n) for n, target in enumerate(targets)])
        label, wanted = (torch.cat([target[key] for target in targets]) for key in ("labels", "boxes"))
        cell = torch.cdist(wanted, self.centres).argmin(dim=1)
        is_centre = torch.zeros_like(logits).index_put((image, label, cell), torch.tensor(1.0))
        return {
            "centres": 50 * functional.binary_cross_entropy_with_logits(logits, is_centre),
            "boxes": functional.l1_loss(boxes[image, label, cell], wanted),
        }


def train(shards):
    loader = Loader(shards, batch_size=16, shuffle=True, transform=RandomFlip(), ragged="list")
    model = Detector(num_classes=1 + len(loader.dataset.classes))  # The label 0 is the background.
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(20):
        for batch in loader:
            images = [image / 255 for image in batch["image"]]
            pairs = zip(batch["boxes"], batch["box_labels"], strict=True)
            losses = model(images, [{"boxes": boxes, "labels": ids + 1} for boxes, ids in pairs])
            optimizer.zero_grad()
            sum(losses.values()).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def average_precision(model, shards, annotations):
    """COCO's AP at an overlap of 0.5, with the boxes in the original pixels and the file's own ids."""
    truth, dataset, results = COCO(annotations), shardkit.open(shards), []
    category_ids, sizes = sorted(truth.getCatIds()), dataset.column("original_size")
    for batch in Loader(dataset, batch_size=16, ragged="list"):
        found = model([image / 255 for image in batch["image"]])
        for one, image_id, position in zip(found, batch["image_id"].tolist(), batch["__index__"].tolist(), strict=True):
            boxes = one["boxes"].numpy() * np.tile(sizes[position][::-1] / STORED_SIDE, 2)
            for (x1, y1, x2, y2), label, score in zip(boxes, one["labels"], one["scores"].tolist(), strict=True):
                ids = {"image_id": image_id, "category_id": category_ids[label - 1]}
                results.append({**ids, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score})
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[1]


def main(work):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    write_coco(work / "shapes/train", 256, rng)
    write_coco(work / "shapes/val", 48, rng)
    shardkit.convert(work / "shapes", work / "out", annotations="coco", resize=STORED_SIDE)
    model = train(work / "out/train")
    print(f"AP50: {average_precision(model, work / 'out/val', work / 'shapes/val/instances.json'):.3f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(Path(work))
