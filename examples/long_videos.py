"""Long videos from a JSON list: keep two frames a second, then learn from short clips to tell the future from the past.

python examples/long_videos.py
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import torch
from torch import nn

import shardkit
from shardkit.torch import Loader

RATE = 10


def write_video(path, seconds, rng):
    """Stripes that drift down."""
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", RATE, width=32, height=32)
        for time in rng.uniform(0, 4) + np.arange(seconds * RATE) / RATE:
            stripes = 128 + 90 * np.sin((np.arange(32) - 4 * time) * np.pi / 8)
            pixels = np.tile(stripes[:, None, None], (1, 32, 3)).astype("uint8")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def reverse_half(sample, rng):
    """The list has no labels, so make some: is the clip played backwards?"""
    backwards = int(rng.integers(2))
    return {**sample, "video": sample["video"][::-1] if backwards else sample["video"], "backwards": backwards}


def main(work):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    names = [f"camera-{number}.mp4" for number in range(5)]
    for name in names:
        write_video(work / name, rng.integers(90, 150), rng)
    (work / "videos.json").write_text(json.dumps(names))

    # Frames go to the shard one at a time, so a video need not fit in memory.
    shardkit.convert(work / "videos.json", work / "out", fps=2, resize=16, encode="jpeg", normalize="imagenet")
    videos = shardkit.open(work / "out")
    train = videos.select(names=names[:-1]).clips(4, drop_last=True)  # A clip reads only its own frames.
    test = videos.select(names=names[-1:]).clips(4, drop_last=True)

    model = nn.Sequential(nn.Conv3d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    loader = Loader(train, 16, shuffle=True, transform=reverse_half)
    for _ in range(3):
        for batch in loader:
            scores = model(batch["video"].transpose(1, 2))  # Conv3d takes (B, C, T, H, W).
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, batch["backwards"]).backward()
            optimizer.step()

    loader = Loader(test, 64, transform=reverse_half)
    hits = [model(batch["video"].transpose(1, 2)).argmax(1) == batch["backwards"] for batch in loader]
    print(f"test accuracy: {torch.cat(hits).float().mean():.3f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(Path(work))
