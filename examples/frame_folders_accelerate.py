"""Folders of frames on two ranks under accelerate: train on chunks of 16, test on whole videos, padded.

torchrun --nproc-per-node 2 examples/frame_folders_accelerate.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object, set_seed
from PIL import Image
from torch import nn

import shardkit
from shardkit.torch import Loader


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

    model = MotionClassifier()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 2e-2))
    # A Loader splits itself over the ranks, so it needs no `prepare`.
    chunks = Loader(shardkit.open(work / "out/train").clips(16), 4, shuffle=True, device=accelerator.device)
    for _ in range(5):
        for batch in chunks:
            scores = model(batch["video"], batch["video_length"])
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(scores, batch["label"]))
            optimizer.step()

    hits = []
    with torch.no_grad():
        for batch in Loader(work / "out/test", 4, device=accelerator.device):
            is_right = model(batch["video"], batch["video_length"]).argmax(1) == batch["label"]
            hits += is_right[batch["__index__"] >= 0].tolist()
    hits = gather_object(hits)
    accelerator.print(f"ranks: {accelerator.num_processes}\ntest videos: {len(hits)}")
    accelerator.print(f"test accuracy: {np.mean(hits):.3f}")


if __name__ == "__main__":
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    with TemporaryDirectory() as work:
        main(accelerator, Path(broadcast_object_list([work])[0]))  # All ranks use the first one's folder.
    accelerator.end_training()
