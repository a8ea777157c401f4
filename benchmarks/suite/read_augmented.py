"""Epochs of photographs under strong augmentation, beside torchvision v2 on the same JPEG bytes."""

import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.contenders import ours
from benchmarks.contenders.dataloader import import_torchvision
from benchmarks.contenders.field import names
from benchmarks.harness.model import CORES, PEERS, Benchmark, Data, Setting, Target, require
from benchmarks.workloads.epochs import Batch, reading
from benchmarks.workloads.photos import MEAN, SIDE, STD, Pictures, labelled

_BATCH, _JITTER, _ERASED = 64, (0.8, 0.8, 0.8, 0.2), 0.25
_PEER_SECONDS = 4


def define(setting: Setting) -> Iterator[Benchmark]:
    yield _benchmark(
        setting,
        "read-randaugment",
        "Crop, flip, RandAugment, erasing",
        f"A random resized crop to {SIDE} px, a flip, `RandAugment()` and `RandomErasing({_ERASED})`.",
        _our_supervised,
        _their_supervised,
    )
    yield _benchmark(
        setting,
        "read-simclr",
        "SimCLR's two views",
        f"A sample is two views from one decoding, each a random resized crop to {SIDE} px, a flip, "
        f"`ColorJitter{_JITTER}` for 80%, grey for 20% and `GaussianBlur(23)` for 50%.",
        _our_views,
        _their_views,
    )


def _benchmark(
    setting: Setting, name: str, title: str, recipe: str, our_recipe: Callable[[], Any], their_recipe: Callable[[], Any]
) -> Benchmark:
    count = setting.scaled(2_000, 2 * _BATCH)
    shards, expected = ours.recipe_shards(setting, count), Pictures(count, "float32")
    files = Data(setting.data / f"jpeg-{ours.RECIPE_SIDE}px-{count}", partial(_unpack, shards.path), [shards])
    traits = {"limit": _PEER_SECONDS, "environment": PEERS, "shuffle": "full"}
    peers = [
        reading(peer, partial(_read_files, files.path, their_recipe, as_tensors), expected, files, **traits)
        for peer, as_tensors in (("torchvision v2 on Pillow images", False), ("torchvision v2 on tensors", True))
    ]
    reader = partial(_read_shards, shards.path, our_recipe)
    return Benchmark(
        name,
        title,
        f"{count:,} photographs as JPEGs with a short side of {ours.RECIPE_SIDE} px; all decode the same bytes. "
        f"{recipe} Normalised float32 batches of {_BATCH}. The DataLoader has a persistent worker a core. Its tensors "
        "are uint8 and channels last until it normalises them, in place.",
        [reading("shardkit", reader, expected, shards, shuffle="full", checks="CRC32C"), *peers],
        ["samples_per_s", "cores"],
        [Target("shardkit", "samples_per_s", names(peers), at_least=3)],
        rounds=3,
    )


def _our_supervised() -> Any:
    from shardkit.transforms import Compose, RandAugment, RandomErasing

    return Compose([ours.imagenet_recipe(), RandAugment(), RandomErasing(_ERASED)])


def _their_supervised() -> list[Any]:
    from torchvision.transforms import v2

    erase = v2.RandomErasing(_ERASED, inplace=True)
    return [v2.Compose([*_their_crop(), v2.RandAugment(), *_their_normalizing(), erase])]


def _our_views() -> Any:
    from shardkit.transforms import ColorJitter, Compose, GaussianBlur, RandomApply, RandomGrayscale, Views

    jitter, blur = RandomApply([ColorJitter(*_JITTER)], 0.8), RandomApply([GaussianBlur(23)], 0.5)
    view = Compose([ours.imagenet_recipe(), jitter, RandomGrayscale(0.2), blur])
    return Views(view1=view, view2=view)


def _their_views() -> list[Any]:
    from torchvision.transforms import v2

    jitter, blur = v2.RandomApply([v2.ColorJitter(*_JITTER)], 0.8), v2.RandomApply([v2.GaussianBlur(23)], 0.5)
    return [v2.Compose([*_their_crop(), jitter, v2.RandomGrayscale(0.2), blur, *_their_normalizing()])] * 2


def _their_crop() -> list[Any]:
    from torchvision.transforms import v2

    return [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]


def _their_normalizing() -> list[Any]:
    import torch
    from torchvision.transforms import v2

    normalize = v2.Normalize(MEAN.tolist(), STD.tolist(), inplace=True)
    return [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), normalize]


def _unpack(shards: Path, folder: Path) -> None:
    for path in shards.glob("*.tar"):
        with tarfile.open(path) as shard:
            for member in (member for member in shard.getmembers() if member.name.endswith(".jpg")):
                label = int(shard.extractfile(member.name.removesuffix("jpg") + "cls").read())
                (folder / str(label)).mkdir(exist_ok=True)
                (folder / str(label) / Path(member.name).name).write_bytes(shard.extractfile(member).read())


def _read_shards(folder: Path, recipe: Callable[[], Any]) -> Iterator[Iterable[Batch]]:
    from shardkit.torch import Loader

    batches = Loader(folder, _BATCH, shuffle=True, transform=recipe(), normalize="imagenet")

    def epoch() -> Iterator[Batch]:
        for batch in batches:
            views = [batch["image"]] if "view1" not in batch else [batch["view1"], batch["view2"]]
            yield _as_pair(views, batch["label"])

    while True:
        yield epoch()


class _Files:
    def __init__(self, folder: Path, views: list[Any], as_tensors: bool) -> None:
        self._rows, self._views, self._as_tensors = labelled(folder), views, as_tensors

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> tuple[list[Any], int]:
        from torchvision.transforms.v2.functional import pil_to_tensor

        path, label = self._rows[number]
        image = pil_to_tensor(Image.open(path)) if self._as_tensors else Image.open(path)
        return [view(image) for view in self._views], label


def _read_files(folder: Path, recipe: Callable[[], list[Any]], as_tensors: bool) -> Iterator[Iterable[Batch]]:
    import_torchvision()
    from torch.utils.data import DataLoader

    files = _Files(folder, recipe(), as_tensors)
    batches = DataLoader(files, _BATCH, shuffle=True, num_workers=CORES, persistent_workers=True)

    def epoch() -> Iterator[Batch]:
        for views, labels in batches:
            yield _as_pair(views, labels)

    while True:
        yield epoch()


def _as_pair(views: list[Any], labels: Any) -> Batch:
    """The harness checks the first view. The others must be like it, and hold other pixels."""
    first, *others = (view.numpy().transpose(0, 2, 3, 1) for view in views)
    for other in others:
        is_alike = (other.shape, other.dtype) == (first.shape, first.dtype)
        require(is_alike and (other[:, 0, 0] != first[:, 0, 0]).any(), "the views are unlike in form, or the same")
    return first, labels
