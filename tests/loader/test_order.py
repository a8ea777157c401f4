import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardkit
from shardkit.loader.loader import Loader
from shardkit.loader.order import Cursor, Order, Steps
from tests.datasets import write_numbered

SHUFFLES = st.sampled_from([False, True, "blocks", "stored"])
LAYOUTS = st.tuples(st.integers(1, 6), st.integers(1, 9))
SHARD_COUNTS = st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(sum)
# Claimed sample sizes, so that a few hundred samples make windows of one step, of several, or one window in all.
SAMPLE_BYTES = st.sampled_from([300_000_000, 20_000_000, 3_000_000, 100])


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    def open_with(shard_counts, sample_bytes):
        dataset = shardkit.open(write_numbered(tmp_path_factory.mktemp("order"), shard_counts, width=1))
        dataset.locator.sample_bytes = sample_bytes
        return dataset

    return open_with


def run(order, samples, world_size, batch_size, cursor=None, drop_last=False):
    """The rest of an epoch, as one tuple of the ranks' steps per step."""
    steps = Steps(samples, world_size, batch_size, drop_last)
    ranks = [list(order.steps(cursor or Cursor(), steps, rank)) for rank in range(world_size)]
    assert len({len(own) for own in ranks}) == 1
    return list(zip(*ranks, strict=True))


def delivered(steps):
    return [position for ranks in steps for step in ranks if not step.fillers for position in step.positions.tolist()]


def batches(steps):
    return [[(step.positions.tolist(), step.slots, step.fillers) for step in ranks] for ranks in steps]


def saved(order, ranks):
    states = {json.dumps(order.state(step.after)) for step in ranks}
    assert len(states) == 1
    text = states.pop()
    assert len(text) < 1000
    return order.cursor(json.loads(text))


@settings(max_examples=200)
@given(SHARD_COUNTS, SAMPLE_BYTES, SHUFFLES, LAYOUTS, st.booleans())
def test_equal_steps_and_each_sample_once(opened, shard_counts, sample_bytes, shuffle, layout, drop_last):
    samples, (world_size, batch_size) = sum(shard_counts), layout
    steps = run(Order(opened(shard_counts, sample_bytes), shuffle, 0), samples, *layout, drop_last=drop_last)
    stride, seen = world_size * batch_size, delivered(steps)
    assert len(steps) == len(Steps(samples, *layout, drop_last))
    assert len(steps) == (samples // stride if drop_last else -(-samples // stride))
    assert len(seen) == len(set(seen)) == (samples - samples % stride if drop_last else samples)
    assert set(seen) <= set(range(samples))
    sizes = {len(step.positions) for ranks in steps for step in ranks}
    assert sizes <= ({batch_size} if drop_last else set(range(1, batch_size + 1)))
    fillers = sum(step.fillers for ranks in steps for step in ranks)
    assert fillers == max(0, len(steps) * world_size - samples)


@settings(max_examples=60)
@given(SHARD_COUNTS, SAMPLE_BYTES, SHUFFLES, LAYOUTS)
def test_fillers_end_the_last_batches_and_give_them_one_size(opened, shard_counts, sample_bytes, shuffle, layout):
    dataset, (world_size, batch_size) = opened(shard_counts, sample_bytes), layout
    options = {"shuffle": shuffle, "even_batches": True, "world_size": world_size}
    loaders = [Loader(dataset, batch_size, rank=rank, **options) for rank in range(world_size)]
    steps = list(zip(*loaders, strict=True))
    *whole, last = (np.stack([batch["__index__"] for batch in ranks]) for ranks in steps)
    assert len(steps) == len(loaders[0]) and all(step.shape == layout for step in whole)
    assert sorted(np.concatenate([*whole, last[last >= 0]], axis=None)) == list(range(len(dataset)))
    is_filler = (last < 0).ravel().tolist()
    assert is_filler == sorted(is_filler) and sum(is_filler) < world_size
    for batch in steps[-1]:
        assert ((batch["x"][:, 0] == batch["__index__"]) | (batch["__index__"] == -1)).all()


@settings(max_examples=200)
@given(SHARD_COUNTS, SAMPLE_BYTES, SHUFFLES, st.lists(LAYOUTS, min_size=2, max_size=5), st.data())
def test_resuming_on_any_ranks_gives_the_rest(opened, shard_counts, sample_bytes, shuffle, layouts, data):
    samples, order = sum(shard_counts), Order(opened(shard_counts, sample_bytes), shuffle, 7)
    cursor, seen = Cursor(epoch=3), []
    for layout in layouts:
        steps = run(order, samples, *layout, cursor)
        assert sorted(seen + delivered(steps)) == list(range(samples))
        done = data.draw(st.integers(1, len(steps)))
        seen += delivered(steps[:done])
        cursor = saved(order, steps[done - 1])
        if done == len(steps):
            assert cursor == Cursor(epoch=4)
            break
        assert batches(run(order, samples, *layout, cursor)) == batches(steps[done:])


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_epochs_and_seeds_differ(opened, shuffle):
    dataset = opened([50, 50], 100)
    orders = [
        tuple(delivered(run(Order(dataset, shuffle, seed), 100, 1, 10, Cursor(epoch))))
        for seed in range(3)
        for epoch in range(3)
    ]
    assert len(set(orders)) == 9


@pytest.mark.parametrize("shuffle", ["blocks", "stored"])
def test_each_record_is_announced_once_and_before_it_is_read(opened, shuffle, monkeypatch):
    monkeypatch.setattr("shardkit.loader.order._SLOTS_AT_ONCE", 7 * 16)
    order = Order(opened([3008], 1_000_000), shuffle, 0)
    for own in zip(*run(order, 3008, 2, 16), strict=True):
        announced = []
        for step in own:
            announced += step.upcoming.tolist()
            assert set(step.records.tolist()) <= set(announced)
        assert sorted(announced) == sorted(record for step in own for record in step.records.tolist())


def test_blocks_give_each_rank_long_runs_and_mixed_batches(opened):
    samples = 20_000
    order = Order(opened([samples], 100_000), "blocks", 0)  # Blocks of 40 samples, windows of 40 steps.
    steps = run(order, samples, 4, 64)
    for rank in range(4):
        window = sorted(position for ranks in steps[:40] for position in ranks[rank].positions.tolist())
        runs = 1 + sum(later - earlier > 1 for earlier, later in pairwise(window))
        assert runs <= 66
        assert len(set(steps[0][rank].positions // 40)) > 30
        fetched = [set(ranks[rank].upcoming.tolist()) for ranks in steps]
        assert set(window) <= fetched[0]
        assert sum(map(len, fetched)) == sum(len(ranks[rank].positions) for ranks in steps)


def test_weights_draw_in_proportion_and_resume(opened):
    weights = np.array([0, 1, 3, 0] * 500)
    order = Order(opened([2000], 100), False, 0, weights)
    steps = run(order, 2000, 3, 16)
    counts = np.bincount(np.array(delivered(steps)) % 4, minlength=4)
    assert counts.sum() == 2000
    assert counts[0] == counts[3] == 0
    assert 440 < counts[1] < 560
    assert delivered(run(order, 2000, 2, 5, saved(order, steps[9]))) == delivered(steps[10:])
    with pytest.raises(shardkit.UsageError, match="weights"):
        Order(opened([2000], 100), False, 0, weights[::-1]).cursor(order.state(Cursor()))


@pytest.mark.parametrize("weights", [[1, 2], [1, -1, 1], [0, 0, 0], [1, np.nan, 1], "even"])
def test_impossible_weights_are_refused(opened, weights):
    with pytest.raises(shardkit.UsageError, match="weights"):
        Order(opened([3], 100), True, 0, weights)
