"""Folders of frames on two ranks under accelerate: train on chunks of 16, test on whole videos, padded.

torchrun --nproc-per-node 2 examples/frame_folders_accelerate.py
"""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import broadcast_object_list, set_seed
from PIL import Image
from torch import nn

import shardkit
from shardkit.torch import Loader

EPOCHS = 8


def write_frames(root):
    """Videos of 20 to 40 frames, in which stripes drift left or right. No single frame tells which."""
    rng = np.random.default_rng(0)
    for split, count in {"train": 12, "test": 7}.items():
        for direction, speed in {"left": 1, "right": -1}.items():
            for number in range(count):
                folder = root / split / direction / f"{direction}-{number}"
                folder.mkdir(parents=True)
                phase = rng.uniform(0, 8)
                for frame in range(rng.integers(20, 41)):
                    stripes = np.sin((np.arange(16) + phase + speed * frame) * np.pi / 4)
                    pixels = rng.normal(128 + 70 * stripes, 10, (16, 16))
                    Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(folder / f"{frame}.jpg")


class MotionClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv3d(3, 8, 3, padding=1), nn.Linear(8, 2)

    def forward(self, video, length):
        """`video` is (B, T, C, H, W). Frames from `length` on are padding, and are left out of the mean."""
        features = self.convolution(video.transpose(1, 2)).relu().mean((3, 4))
        is_real = torch.arange(video.shape[1], device=video.device) < length[:, None]
        return self.head((features * is_real[:, None]).sum(2) / length[:, None])


def main(accelerator, work):
    set_seed(0)
    if accelerator.is_main_process:
        write_frames(work / "frames")
        shardkit.convert(work / "frames", work / "out", frames=True, resize=8, normalize="auto")
    accelerator.wait_for_everyone()

    # A Loader splits itself over the ranks, so it needs no `prepare`.
    chunks = Loader(shardkit.open(work / "out/train").clips(16), 4, shuffle=True, device=accelerator.device)
    model = MotionClassifier()
    optimizer = torch.optim.Adam(model.parameters(), 3e-2)
    steps = EPOCHS * math.ceil(len(chunks) / accelerator.gradient_accumulation_steps)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for _ in range(EPOCHS):
        for batch in chunks:
            with accelerator.accumulate(model):
                scores = model(batch["video"], batch["video_length"])
                accelerator.backward(nn.functional.cross_entropy(scores, batch["label"]))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    accelerator.print(f"planned steps: {steps}\nscheduler steps: {scheduler.scheduler.last_epoch}")

    hits = []
    with torch.no_grad():
        for batch in Loader(work / "out/test", 4, even_batches=True, device=accelerator.device):
            is_right = model(batch["video"], batch["video_length"]).argmax(1) == batch["label"]
            hits += accelerator.gather_for_metrics(is_right).tolist()
    accelerator.print(f"ranks: {accelerator.num_processes}\ntest videos: {len(hits)}")
    accelerator.print(f"test accuracy: {np.mean(hits):.3f}")


if __name__ == "__main__":
    # The scheduler then moves once for each optimiser step, and not once for each rank.
    config = DataLoaderConfiguration(split_batches=True)
    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2, dataloader_config=config
    )
    with TemporaryDirectory() as work:
        main(accelerator, Path(broadcast_object_list([work])[0]))  # All ranks use the first one's folder.
    accelerator.end_training()
