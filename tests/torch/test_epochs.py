"""Ranks, epochs, resuming and weights, as a training loop meets them."""

import copy
import json
import pickle
import warnings
from itertools import islice

import numpy as np
import pytest
import torch

import shardkit
from shardkit import UsageError
from shardkit.torch import IOOptions, Loader
from tests.datasets import write_numbered
from tests.torch.helpers import assert_numbered, assert_same, converted, positions

SHUFFLES = [False, True, "blocks", "stored"]


def with_draw(sample, rng):
    return {**sample, "draw": rng.random()}


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize(
    ("shards", "world_size", "batch_size"), [([16], 2, 2), ([10, 10, 3], 2, 4), ([10], 4, 2), ([9], 4, 2), ([10], 4, 8)]
)
def test_equal_steps_and_each_sample_once(tmp_path, shards, world_size, batch_size, shuffle):
    write_numbered(tmp_path, shards)
    seen = []
    for rank in range(world_size):
        loader = Loader(tmp_path, batch_size, shuffle=shuffle, rank=rank, world_size=world_size)
        batches = list(loader)
        assert len(batches) == len(loader) == -(-sum(shards) // (world_size * batch_size))
        for batch in batches:
            assert 0 < len(batch["x"]) <= batch_size
            assert_numbered(batch)
        seen += positions(batches)
    assert sorted(seen) == list(range(sum(shards)))


def test_fillers_are_marked(tmp_path):
    write_numbered(tmp_path, [5])
    ranks = [positions(Loader(tmp_path, 1, rank=rank, world_size=3)) for rank in range(3)]
    assert ranks == [[0, 3], [1, 4], [2, -1]]


@pytest.mark.parametrize("samples", [200, 207])
def test_drop_last_gives_only_full_batches(tmp_path, samples):
    loader = Loader(write_numbered(tmp_path, [samples]), 8, shuffle=True, drop_last=True, io=IOOptions(threads=8))
    assert [len(batch["x"]) for batch in loader] == [8] * 25 == [8] * len(loader)


def test_drop_last_that_leaves_nothing_is_an_error(hundred):
    with pytest.raises(UsageError, match="100 samples do not fill one step of 1 x 128"):
        list(Loader(hundred, 128, drop_last=True))


def test_ranks_come_from_the_arguments_else_the_environment_and_are_logged_once(hundred, monkeypatch, caplog):
    loader = Loader(hundred, 25)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert positions(loader) == positions(loader) == [*range(25, 50), *range(75, 100)]
    assert caplog.text.count("rank 1 of 2, from RANK and WORLD_SIZE") == 1
    assert positions(Loader(hundred, 25, world_size=1)) == list(range(100))
    assert positions(Loader(hundred, 25, rank=0, world_size=4)) == list(range(25))


def test_scheduler_variables_alone_split_nothing(hundred, monkeypatch):
    for name in ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK"):
        monkeypatch.setenv(name, "1")
    for name in ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        monkeypatch.setenv(name, "2")
    assert positions(Loader(hundred, 25)) == list(range(100))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "1"}, "RANK=1, but not both"),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE=2, but not both"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "Rank 2 does not exist"),
        ({"RANK": "a", "WORLD_SIZE": "2"}, "RANK is 'a'"),
    ],
)
def test_wrong_rank_variables(hundred, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    loader = Loader(hundred, 4)
    with pytest.raises(UsageError, match=message):
        list(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 1}, "give both"),
        ({"world_size": 2}, "give both"),
        ({"rank": 2, "world_size": 2}, "does not exist"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"shuffle": "yes"}, "shuffle"),
        ({"fields": ["y"]}, "Its fields are: x, label"),
        ({"weights": [1, 2]}, "one weight for each of 100"),
        ({"weights": [0] * 100}, "not all zero"),
        ({"weights": "even"}, "balanced"),
        ({"weights": "balanced", "shuffle": "blocks"}, "cannot go with"),
        ({"dtype": torch.int32}, "floating-point"),
        ({"transform": dict}, r"Call it: dict\("),
        ({"normalize": (0.5, 0.2)}, "needs an image field"),
        ({"transform": [with_draw]}, "Compose"),
        ({"io": {"threads": 2}}, "IOOptions"),
    ],
)
def test_wrong_arguments_are_refused_at_once(hundred, options, message):
    with pytest.raises(UsageError, match=message):
        Loader(hundred, **{"batch_size": 4, **options})


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_epochs_advance_by_themselves_and_set_epoch_overrides(hundred, shuffle):
    loader = Loader(hundred, 30, shuffle=shuffle)
    orders = [positions(islice(loader, len(loader))) for _ in range(3)]  # As trainers do, never asking for more.
    assert len(set(map(tuple, orders))) == loader.epoch == 3
    loader.sampler.set_epoch(1)
    assert positions(loader) == orders[1]
    assert positions(Loader(hundred, 30, shuffle=shuffle, seed=1)) not in orders


def test_an_abandoned_pass_starts_again_and_repeating_that_warns_once(hundred):
    loader = Loader(hundred, 4, shuffle=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        firsts = [next(iter(loader)) for _ in range(2)]
        assert not caught
        firsts += [next(iter(loader)) for _ in range(4)]
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(firsts, firsts[:1] * 6)


def test_one_look_at_each_epoch_earns_no_warning(hundred):
    loader = Loader(hundred, 25, shuffle=True)
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            assert_same([next(iter(loader))], list(loader)[:1])


@pytest.mark.parametrize("options", [*({"shuffle": shuffle} for shuffle in SHUFFLES), {"weights": "balanced"}])
@pytest.mark.parametrize("stops", [(3, 0), (7, 0), (2, 2), (5, 4)])
def test_resuming_in_mid_epoch_at_the_boundary_and_twice(hundred, options, stops):
    def three_epochs(loader):
        while loader.epoch < 3:
            yield from loader

    def make():
        return Loader(hundred, 16, transform=with_draw, **options)

    loader, batches = make(), []
    for steps in stops:
        batches += islice(three_epochs(loader), steps)
        state = json.dumps(loader.state_dict())
        assert len(state) < 1000
        loader = make()
        loader.load_state_dict(json.loads(state))
        iter(loader)
        loader.set_epoch(loader.epoch)
    assert_same([*batches, *three_epochs(loader)], three_epochs(make()))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_resuming_with_another_world_and_batch_size(hundred, shuffle):
    before = [Loader(hundred, 7, shuffle=shuffle, rank=rank, world_size=2) for rank in range(2)]
    seen = [position for loader in before for position in positions(islice(loader, 3))]
    assert before[0].state_dict() == before[1].state_dict()
    after = [Loader(hundred, 4, shuffle=shuffle, rank=rank, world_size=3) for rank in range(3)]
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    rest = [list(loader) for loader in after]
    assert [len(batches) for batches in rest] == [5, 5, 5]
    assert sorted(seen + [position for batches in rest for position in positions(batches)]) == list(range(100))


def test_a_state_of_another_sequence_is_refused_showing_both(hundred, tmp_path):
    state = Loader(hundred, 4, shuffle=True, seed=7).state_dict()
    other = Loader(write_numbered(tmp_path, [100], width=2), 4, shuffle=True, seed=7)
    refusals = [
        (Loader(hundred, 4, shuffle=True, seed=8), "seed 7 in the state, 8 here"),
        (Loader(hundred, 4, seed=7), "shuffle True in the state, False here"),
        (Loader(hundred, 4, seed=7, weights="balanced"), "shuffle True in the state, 'weights"),
        (Loader(hundred.select(slice(50)), 4, shuffle=True, seed=7), "samples 100 in the state, 50 here"),
        (other, f"dataset '{state['dataset']}' in the state, '{other.state_dict()['dataset']}' here"),
    ]
    for loader, message in refusals:
        with pytest.raises(UsageError, match=message):
            loader.load_state_dict(state)
    for wrong in ({}, None, {**state, "position": 100}, {**state, "epoch": -1}):
        with pytest.raises(UsageError, match=r"Pass what state_dict\(\) returned"):
            Loader(hundred, 4, shuffle=True, seed=7).load_state_dict(wrong)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_has_the_same_settings_and_place(varied, duplicate):
    loader = Loader(varied, 4, shuffle=True, transform=lambda sample, rng: {**sample, "draw": rng.random()})
    list(loader)
    running = iter(loader)
    first = next(running)
    twin = duplicate(loader)
    assert twin.state_dict() == loader.state_dict()
    assert_same(twin, [first, *running])


def test_draws_differ_by_sample_epoch_and_seed_but_not_by_batch_size_or_rank(hundred):
    def draws(*loaders):
        pairs = (zip(b["__index__"].tolist(), b["draw"].tolist(), strict=True) for loader in loaders for b in loader)
        return dict(pair for batch in pairs for pair in batch)

    loader = Loader(hundred, 8, transform=with_draw)
    first, second, reseeded = draws(loader), draws(loader), draws(Loader(hundred, 8, seed=1, transform=with_draw))
    assert len({*first.values(), *second.values(), *reseeded.values()}) == 300
    assert draws(*(Loader(hundred, 3, transform=with_draw, rank=rank, world_size=2) for rank in range(2))) == first


def test_balanced_weights_even_out_990_against_10(tmp_path):
    write_numbered(tmp_path, [1000], labels=[0] * 990 + [1] * 10)
    loaders = [Loader(tmp_path, 64, weights="balanced", rank=rank, world_size=2) for rank in range(2)]
    ranks = [[batch["label"] for batch in loader] for loader in loaders]
    labels = torch.cat(ranks[0] + ranks[1])
    assert len(ranks[0]) == len(ranks[1]) == 8 and len(labels) == 1000
    assert 440 < labels.sum() < 560


def test_a_weight_per_sample(hundred):
    weights = torch.zeros(100)
    weights[[3, 98]] = torch.tensor([1.0, 4.0])
    drawn = positions(Loader(hundred, 32, weights=weights))
    assert set(drawn) == {3, 98} and 68 < drawn.count(98) < 92


def test_batches_of_a_class_sorted_dataset_mix_classes(tmp_path):
    write_numbered(tmp_path, [500] * 4, labels=np.arange(2000) // 20)
    distinct = [len(batch["label"].unique()) for batch in Loader(tmp_path, 100, shuffle=True, fields=["label"])]
    assert 61 < np.mean(distinct) < 68  # Independent draws without replacement give 64.3.


def test_periodic_labels_do_not_give_one_class_shards(tmp_path):
    dataset = converted(tmp_path / "out", [{"label": row % 8} for row in range(256)], shards=8)
    assert all(len(batch["label"].unique()) > 5 for batch in Loader(dataset, 32, shuffle="stored"))


def test_positions_count_in_the_view_that_was_given(hundred):
    view = shardkit.concat([hundred.select([90, 5]), hundred.select([7])])
    (batch,) = Loader(view, 4)
    assert (batch["__index__"].tolist(), batch["x"][:, 0].tolist()) == ([0, 1, 2], [90, 5, 7])
