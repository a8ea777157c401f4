"""The transforms against values that torchvision v2 gave. against_torchvision.py records them."""

import numpy as np
import pytest

from tests.transforms import against_torchvision as peer


@pytest.mark.parametrize("backend", peer.BACKENDS)
def test_given_parameters_give_torchvisions_results(backend):
    sample = peer.sample_of(peer.noise(*peer.RECORDED_SIZE), backend)
    for case, theirs in zip(peer.cases(0, *peer.RECORDED_SIZE), peer.recorded_results(backend), strict=True):
        limits = peer.allowed(case, backend)
        for name, value in peer.differences(case, sample, theirs).items():
            assert value <= limits[name], (case.name, name)


def gap(number, **changes):
    name, arguments = peer.SAMPLED[number]
    with np.load(peer.RECORDED) as arrays:
        return peer.sampling_gap(name, arguments | changes, arrays[f"quantiles {number}"], 1500)


@pytest.mark.parametrize("number", range(len(peer.SAMPLED)), ids=[name for name, _ in peer.SAMPLED])
def test_draws_are_spread_as_torchvisions(number):
    assert gap(number) < peer.largest_gap(1500)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("RandomAffine", {"degrees": 20}), ("RandomErasing", {"p": 0.35}), ("RandAugment", {"magnitude": 13})],
)
def test_other_rules_would_be_noticed(name, changes):
    assert gap([name for name, _ in peer.SAMPLED].index(name), **changes) > peer.largest_gap(1500)
