import gc

import pytest

from shardkit import IOOptions, Loader
from shardkit.loader.building.batches import BatchJob
from tests.datasets import write_numbered


@pytest.mark.parametrize("transform", [None, lambda sample, rng: sample])
def test_a_pass_that_stops_early_leaves_no_job_for_the_collector(tmp_path, transform):
    write_numbered(tmp_path / "out", [600])
    loader = Loader(tmp_path / "out", 2, transform=transform, io=IOOptions(memory="1MB"))
    gc.collect()
    gc.disable()
    try:
        before = jobs()
        for epoch in range(5):
            loader.set_epoch(epoch)
            next(iter(loader))
        assert jobs() <= before
    finally:
        gc.enable()


def jobs():
    return sum(BatchJob in type(found).__mro__ for found in gc.get_objects())
