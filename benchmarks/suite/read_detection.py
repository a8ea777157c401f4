"""Epochs of photographs with boxes, augmented as a detector's are."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from benchmarks.contenders.dataloader import import_torchvision
from benchmarks.contenders.field import names
from benchmarks.harness.model import CORES, PEERS, Benchmark, Data, Figures, Setting, Target, require
from benchmarks.workloads.epochs import Batch, reading
from benchmarks.workloads.photos import labelled, photos

_SIDE, _BATCH, _JITTER = 512, 32, (0.4, 0.4, 0.4, 0.1)
_GRID = 64  # Corners lie on a grid of this many cells a side, so that resized boxes are whole numbers.
_MOST_BOXES = 14  # Half of this is COCO's average.


def define(setting: Setting) -> Iterator[Benchmark]:
    count = setting.scaled(1_000, 96)
    source, expected = photos(setting, count), _Detections(count)
    files = Data(setting.data / f"detection-{count}", partial(_annotate, source.path), [source])
    shards = Data(setting.data / f"shardkit-detection-{count}", partial(_convert, files.path), [files])
    peers = [
        reading(name, partial(_read_files, files.path, tensors), expected, files, environment=PEERS, shuffle="full")
        for name, tensors in (("torchvision v2 on Pillow images", False), ("torchvision v2 on tensors", True))
    ]
    ours = reading("shardkit", partial(_read_shards, shards.path), expected, shards, shuffle="full", checks="CRC32C")
    yield Benchmark(
        "read-detection",
        "Detection: resize, flip, jitter, with boxes",
        f"{count:,} photographs with 0 to {_MOST_BOXES} boxes each; a resize to {_SIDE} px square, a flip and "
        f"`ColorJitter{_JITTER}`; uint8 batches of {_BATCH} with padded boxes and labels. All decode the same JPEG "
        "bytes. The DataLoader has a persistent worker a core, holds the annotations in memory, pads them in its "
        "workers, and is spared `SanitizeBoundingBoxes`. Its tensors are uint8 and channels last.",
        [ours, *peers],
        ["samples_per_s", "cores"],
        [Target(ours.name, "samples_per_s", names(peers), at_least=2)],
        rounds=3,
    )


@dataclass(frozen=True)
class _Detections:
    """What an epoch must hold. A sample's `_digest` stands for its label, so all contenders' boxes must agree."""

    count: int
    sample_bytes: int = _SIDE * _SIDE * 3

    def check_batch(self, samples: np.ndarray, labels: np.ndarray | None) -> None:
        wanted = (_SIDE, _SIDE, 3), "uint8"
        require((samples.shape[1:], samples.dtype) == wanted, f"{samples.dtype}{samples.shape} came")

    def probe(self, samples: np.ndarray) -> np.ndarray:
        return samples[:, _SIDE // 2, _SIDE // 2].copy()

    def check_probes(self, probes: np.ndarray, labels: np.ndarray | None) -> Figures:
        require(len(np.unique(probes, axis=0)) > 1, "the pictures are blank")
        return {"checksum": int((labels.astype(np.int64) ** 2).sum())}


def _digest(boxes: Any, labels: Any) -> np.ndarray:
    """A number for each sample from its boxes and their labels, which a flip leaves unchanged."""
    left, top, right, bottom = np.moveaxis(np.rint(np.asarray(boxes)), -1, 0)
    return ((right - left + top + 2 * bottom) * (np.asarray(labels) + 1)).sum(axis=1)


def _is_upright(path: Path) -> bool:
    with Image.open(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def _annotate(source: Path, folder: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    paths = [path for path, _ in labelled(source)]
    upright = cycle(filter(_is_upright, paths))  # Only shardkit would apply an EXIF rotation.
    for number, path in enumerate(islice(upright, len(paths))):
        (folder / (name := f"{number:06}.jpg")).hardlink_to(path)
        with Image.open(path) as image:
            cell = np.tile(image.size, 2) / _GRID
        corners = rng.integers(_GRID // 2, size=(rng.integers(_MOST_BOXES + 1), 2))
        boxes = np.hstack([corners, corners + rng.integers(1, _GRID // 2, corners.shape)]) * cell
        rows.append({"image": name, "boxes": boxes.tolist(), "box_labels": rng.integers(80, size=len(boxes)).tolist()})
    (folder / "rows.json").write_text(json.dumps(rows))


def _convert(files: Path, folder: Path) -> None:
    import shardkit

    shardkit.convert(files / "rows.json", folder, boxes="boxes", encode="original")


def _read_shards(folder: Path) -> Iterator[Iterable[Batch]]:
    from shardkit.torch import Loader
    from shardkit.transforms import ColorJitter, Compose, RandomFlip, Resize

    recipe = Compose([Resize((_SIDE, _SIDE)), RandomFlip(), ColorJitter(*_JITTER)])
    batches = Loader(folder, _BATCH, shuffle=True, transform=recipe)

    def epoch() -> Iterator[Batch]:
        for batch in batches:
            yield batch["image"].permute(0, 2, 3, 1), _digest(batch["boxes"], batch["box_labels"])

    while True:
        yield epoch()


class _Files:
    def __init__(self, folder: Path, as_tensors: bool) -> None:
        import torch
        from torchvision.transforms import v2

        self._as_tensors = as_tensors
        self._rows = [
            (folder / row["image"], torch.tensor(row["boxes"]).reshape(-1, 4), torch.tensor(row["box_labels"]).long())
            for row in json.loads((folder / "rows.json").read_text())
        ]
        self._recipe = v2.Compose([v2.Resize((_SIDE, _SIDE)), v2.RandomHorizontalFlip(), v2.ColorJitter(*_JITTER)])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> tuple[Any, Any, Any]:
        from torchvision import tv_tensors
        from torchvision.transforms.v2.functional import pil_to_tensor

        path, boxes, labels = self._rows[number]
        image = Image.open(path)
        image = image if image.mode == "RGB" else image.convert("RGB")
        boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.size[::-1])
        image, boxes = self._recipe(tv_tensors.Image(pil_to_tensor(image)) if self._as_tensors else image, boxes)
        return image if self._as_tensors else pil_to_tensor(image), boxes, labels


def _collate(samples: list[tuple[Any, Any, Any]]) -> tuple[Any, Any, Any]:
    from torch.nn.utils.rnn import pad_sequence
    from torch.utils.data import default_collate

    images, boxes, labels = map(list, zip(*samples, strict=True))
    return default_collate(images), pad_sequence(boxes, batch_first=True), pad_sequence(labels, batch_first=True)


def _read_files(folder: Path, as_tensors: bool) -> Iterator[Iterable[Batch]]:
    import_torchvision()
    from torch.utils.data import DataLoader

    files = _Files(folder, as_tensors)
    batches = DataLoader(files, _BATCH, True, num_workers=CORES, collate_fn=_collate, persistent_workers=True)

    def epoch() -> Iterator[Batch]:
        for images, boxes, labels in batches:
            yield images.permute(0, 2, 3, 1), _digest(boxes, labels)

    while True:
        yield epoch()
