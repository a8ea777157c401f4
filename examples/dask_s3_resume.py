"""Convert on Dask to S3-compatible storage, stream it back, stop, and resume on another number of ranks.

The bucket must exist. Its endpoint and keys come from AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.

python examples/dask_s3_resume.py convert s3://bucket/blobs
torchrun --nproc-per-node 2 examples/dask_s3_resume.py train s3://bucket/blobs --stop-after 25
torchrun --nproc-per-node 1 examples/dask_s3_resume.py train s3://bucket/blobs
"""

import argparse
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn

import shardkit
from shardkit.torch import Loader

CHECKPOINT = Path("blobs-checkpoint.pt")
CLASSES, FEATURES, EPOCHS = 4, 64, 3


def convert(url):
    from dask.distributed import Client

    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.5, (CLASSES, FEATURES))
    samples = [{"x": rng.normal(centres[n % CLASSES]).astype("float32"), "label": n % CLASSES} for n in range(625)]
    # For a cluster of your own, use Client("tcp://scheduler:8786"). Workers upload the shards, so they need the keys.
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        # `resume` vouches that the samples are those of any earlier run, which is then finished or left alone.
        result = shardkit.convert(samples, url, backend="dask", shards=4, split="train=0.8,test=0.2", resume=True)
    print(f"{result.status}: {result.samples} samples in {url}")


def train(url, stop_after):
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    data = shardkit.open(f"{url}/train")
    loader = Loader(data, 16, shuffle="blocks")  # Few long requests instead of one for each sample.
    model = nn.parallel.DistributedDataParallel(nn.Linear(FEATURES, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    parts = {"loader": loader, "model": model, "optimizer": optimizer}
    earlier_visits = 0
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT)
        earlier_visits = saved["visits"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    visits = torch.zeros(len(data), dtype=torch.int64)  # Only to show that no sample is lost or repeated.
    for batch in islice((batch for _ in range(loader.epoch, EPOCHS) for batch in loader), stop_after):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
        optimizer.step()
        visits[batch["__index__"][batch["__index__"] >= 0]] += 1
    distributed.all_reduce(visits)
    visits += earlier_visits

    if distributed.get_rank() == 0:  # The Loader's state is the same on all ranks.
        torch.save({"visits": visits} | {name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)
        test = Loader(f"{url}/test", 64, shuffle="stored", world_size=1)
        hits = [model.module(batch["x"]).argmax(1) == batch["label"] for batch in test]
        print(f"samples trained on: {visits.sum()}, fewest visits: {visits.min()}, most visits: {visits.max()}")
        print(f"test accuracy: {torch.cat(hits).float().mean():.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["convert", "train"])
    parser.add_argument("url")
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help=f"save {CHECKPOINT} and stop")
    arguments = parser.parse_args()
    if arguments.step == "convert":
        convert(arguments.url)
    else:
        train(arguments.url, arguments.stop_after)
