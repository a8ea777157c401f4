"""One epoch of DDP training on whole videos, as docs/clips-and-patches.md shows it. Each rank runs this file."""

import os
import socket
import subprocess
import sys
from datetime import timedelta

import torch
from torch import nn

from shardkit.torch import Loader


class VideoModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.head = nn.Linear(4, 3)

    def forward(self, frames):
        features = torch.cat([self.encoder(chunk) for chunk in frames.split(16)])
        return self.head(features.flatten(1).mean(0, keepdim=True))


def train(dataset, folder, rank):
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/rendezvous", timedelta(seconds=120), world_size=2, rank=rank
    )
    model = nn.parallel.DistributedDataParallel(VideoModel())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before, seen = {name: weights.clone() for name, weights in model.module.named_parameters()}, []
    for batch in Loader(dataset, batch_size=1, shuffle=True):
        loss = nn.functional.cross_entropy(model(batch["video"][0]), batch["label"])
        optimizer.zero_grad()
        (loss * (batch["__index__"][0] >= 0)).backward()
        optimizer.step()
        seen.append((int(batch["__index__"]), int(batch["video_length"])))
    torch.save({"before": before, "after": dict(model.module.named_parameters()), "seen": seen}, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def train_on_two_ranks(dataset, folder):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback}
    ranks = [subprocess.Popen([sys.executable, __file__, dataset, folder, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
