"""Which TensorFlow worker this is, its share of the samples, and their order."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.loader.options import checked_ranks, even_share
from shardkit.loader.order import Cursor, Shuffle, Step, Steps
from shardkit.read.locator import Locator
from shardkit.read.permutation import Draw, derive_key, permute

_log = logging.getLogger("shardkit")
_CHIEFS = ("chief", "master")


@dataclass(frozen=True)
class Share:
    """One worker's samples, the same in every epoch.

    tf.data does not tell workers which epoch the others are in. With fixed shares, an extra pass on one worker
    cannot make them overlap.
    """

    samples: int
    rank: int
    world_size: int
    batch_size: int
    drop_last: bool

    @property
    def span(self) -> range:
        """This worker's part of a fixed sequence of all samples."""
        return even_share(range(self.samples), self.rank, self.world_size)

    @property
    def steps(self) -> int:
        return len(Steps(self.samples, self.world_size, self.batch_size, self.drop_last))

    @property
    def is_regular(self) -> bool:
        """Whether every batch of every worker is full."""
        return self.drop_last or self.samples % (self.world_size * self.batch_size) == 0 or self.batch_size == 1

    @property
    def sizes(self) -> list[int]:
        """The samples in each step. Only the last can be 0: that step repeats a sample, marked as a filler."""
        whole, tail = divmod(len(self.span), self.batch_size)
        sizes = [self.batch_size] * whole + [tail]
        if whole < self.steps and not tail and whole and self.batch_size > 1:
            # Other workers have one sample more, and so one more step.
            sizes[-2:] = self.batch_size - self.batch_size // 2, self.batch_size // 2
        return sizes[: self.steps]

    def epoch_steps(self, dataset: Locator, shuffle: Shuffle, seed: int, epoch: int) -> Iterator[Step]:
        """This worker's order for one epoch, as the steps that the Loader's threads read."""
        own, draw, first = self.span, Draw(seed, epoch), 0
        if dataset.is_shuffled:  # Another order would repeat some of a mix's samples before others have come.
            shuffle = False
        for size in self.sizes:
            slots = np.arange(first, first + size)
            if not size:
                positions = np.zeros(1, np.int64)
            elif shuffle == "stored":
                positions = dataset.positions_of(own.start + slots)
            elif shuffle:
                # The outer permutation never changes. It spreads a source sorted by class over the workers.
                positions = permute(own.start + permute(slots, len(own), derive_key(seed, epoch)), len(dataset), 0)
            else:
                positions = own.start + slots
            yield Step(range(first, first + size), positions, not size, draw, None, epoch, Cursor(epoch, first + size))
            first += size


def resolve_worker(rank: int | None, world_size: int | None, input_context: Any) -> tuple[int, int]:
    """Rank and world size: from the arguments or the InputContext, else from TF_CONFIG."""
    if rank is not None or world_size is not None:
        if input_context is not None:
            raise UsageError("Give either input_context=, or rank= and world_size=, not both.")
        return checked_ranks(rank, world_size)
    if input_context is not None:
        if not hasattr(input_context, "input_pipeline_id"):
            raise UsageError(f"input_context must be a tf.distribute.InputContext, not {input_context!r}.")
        return checked_ranks(input_context.input_pipeline_id, input_context.num_input_pipelines)
    text = os.environ.get("TF_CONFIG") or "{}"
    try:
        rank, world_size = _from_config(json.loads(text))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(
            f"TF_CONFIG does not say which worker this is ({error!r}). Correct it, or pass rank= and world_size=."
        ) from error
    if world_size > 1:
        _log.warning("shardkit: reading as worker %d of %d, from TF_CONFIG.", rank, world_size)
    return rank, world_size


def _from_config(config: Any) -> tuple[int, int]:
    cluster = config.get("cluster")
    if not cluster:
        return 0, 1
    kind, index = config["task"]["type"], int(config["task"].get("index", 0))
    if kind in ("evaluator", "ps"):
        return 0, 1
    if kind not in (*_CHIEFS, "worker") or not 0 <= index < len(cluster.get(kind, ())):
        raise ValueError(f"the cluster has no {kind} {index}")
    chiefs = sum(len(cluster.get(name, ())) for name in _CHIEFS)
    return chiefs + index if kind == "worker" else index, chiefs + len(cluster.get("worker", ()))
