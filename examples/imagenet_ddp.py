"""The ImageNet recipe: stored JPEGs, random resized crop and flip, DDP, and validation that counts each image once.

It takes any folder with train/CLASS/ and val/CLASS/. The model is a small stand-in: put your own in `make_model`.

shardkit convert imagenet/ out/ --resize 320 --encode jpeg --normalize imagenet
torchrun --nproc-per-node 2 examples/imagenet_ddp.py out/
"""

import argparse
import os

import torch
from torch import distributed, nn

import shardkit
from shardkit.torch import Loader
from shardkit.transforms import CenterCrop, Compose, RandomFlip, RandomResizedCrop, Resize


def make_model(classes):
    layers = []
    for before, after in [(3, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


@torch.no_grad()
def validate(model, loader, device):
    """The number of right answers and of images, over all ranks."""
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for batch in loader:
        is_real = batch["__index__"] >= 0  # A rank with no image left for the last step gets a filler.
        is_right = model(batch["image"]).argmax(1) == batch["label"]
        counts += torch.stack([(is_right & is_real).sum(), is_real.sum()])
    distributed.all_reduce(counts)
    return counts.tolist()


def main(shards, size, batch_size, epochs):
    torch.manual_seed(0)
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

    # No samplers and no set_epoch: each Loader finds its rank, and reshuffles after each pass.
    images = shardkit.open(f"{shards}/train")
    augment = Compose([RandomResizedCrop(size), RandomFlip()])
    train = Loader(images, batch_size, shuffle=True, drop_last=True, transform=augment, device=device)
    centre = Compose([Resize(size * 256 // 224), CenterCrop(size)])
    val = Loader(f"{shards}/val", batch_size, shuffle="stored", transform=centre, device=device)

    model = nn.parallel.DistributedDataParallel(make_model(len(images.classes)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(train))
    for epoch in range(epochs):
        model.train()
        for batch in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
            schedule.step()
        right, seen = validate(model, val, device)
        if distributed.get_rank() == 0:
            print(f"epoch {epoch}, validation images: {seen}, top-1 accuracy: {right / seen:.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", help="the folder or URL that holds train and val")
    parser.add_argument("--size", type=int, default=224, help="the side of a crop")
    parser.add_argument("--batch-size", type=int, default=128, help="for each rank")
    parser.add_argument("--epochs", type=int, default=90)
    main(**vars(parser.parse_args()))
