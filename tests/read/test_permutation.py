import math
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from shardkit.read.permutation import below, derive_key, permute, uniform


@pytest.mark.parametrize("count", [1, 2, 3, 1000, 65536, 65537, 100_003, 1_000_000])
def test_every_position_comes_once(count):
    assert np.array_equal(np.sort(permute(np.arange(count), count, derive_key(count))), np.arange(count))


@pytest.mark.parametrize("count", [500, 70_001])
def test_any_part_can_be_computed_alone(count):
    places = np.array([count - 1, 7, 7, 0, 123])
    assert np.array_equal(permute(places, count, 5), permute(np.arange(count), count, 5)[places])


@pytest.mark.parametrize("count", [3, 4, 5])
def test_all_orders_of_a_few_samples_are_equally_likely(count):
    orders = Counter(tuple(permute(np.arange(count), count, derive_key(0, epoch))) for epoch in range(6000))
    assert len(orders) == math.factorial(count)
    assert chisquare(list(orders.values())).pvalue > 0.001


@pytest.mark.parametrize("count", [20, 1000, 65537, 10**9 + 7])
def test_the_first_two_samples_are_uniform_and_independent(count):
    pairs = np.array([permute(np.arange(2), count, derive_key(1, epoch)) for epoch in range(2000)])
    assert chisquare(np.bincount(pairs[:, 0] * 10 // count, minlength=10)).pvalue > 0.001
    gaps = (pairs[:, 1] - pairs[:, 0]) % count - 1
    assert chisquare(np.bincount(gaps * 19 // (count - 1), minlength=19)).pvalue > 0.001


def test_a_large_shuffle_keeps_no_trace_of_place_or_neighbour():
    count = 400_000
    order = permute(np.arange(count), count, derive_key(2))
    for other in (np.arange(count), np.roll(order, 1), np.roll(order, 633)):
        cells = np.bincount(order * 20 // count * 20 + other * 20 // count)
        assert chisquare(cells, ddof=38).pvalue > 0.001


def test_draws_are_uniform_and_in_range():
    places = np.arange(70_000)
    assert 0 <= uniform(places, 3).min() < uniform(places, 3).max() < 1
    counts = np.bincount(below(np.full(len(places), 7), places, 3))
    assert len(counts) == 7
    assert chisquare(counts).pvalue > 0.001


def test_the_order_is_that_of_saved_states():
    assert derive_key(0, 0) == 10093354209877388555
    assert permute(np.arange(8), 8, derive_key(0, 0)).tolist() == [4, 2, 0, 1, 3, 5, 7, 6]
    assert permute(np.arange(4), 10**9, derive_key(0, 0)).tolist() == [548553587, 821762000, 647422941, 948227662]
