"""The arithmetic of shuffles, mixtures and stages."""

from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.loader._mixture import Mixture
from shardmill.loader._shuffle import shuffled, subkeys
from shardmill.loader._stages import Stages

seeded = settings(deadline=None, derandomize=True, max_examples=60)


def shuffle(size, key, places=None):
    places = np.arange(size) if places is None else places
    keys = subkeys(np.full(len(places), key, np.uint64), np.zeros_like(places))
    return shuffled(places, np.full(len(places), size), keys)


@seeded
@given(size=st.integers(1, 50) | st.integers(1, 20_000), key=st.integers(0, 2**64 - 1))
def test_a_shuffle_is_a_permutation(size, key):
    assert np.array_equal(np.sort(shuffle(size, key)), np.arange(size))


@pytest.mark.parametrize("size", [2**24 + 1, 2**32 + 7, 2**53 + 1, 2**60])
def test_a_huge_shuffle_spreads_over_its_range(size):
    found = shuffle(size, 1, size - 1 - np.arange(4000))
    assert len(set(found.tolist())) == 4000
    assert found.min() >= 0 and found.max() < size
    assert np.histogram(found / size, 10, (0, 1))[0].min() > 320


def test_all_orders_are_about_equally_likely():
    keys = subkeys(np.zeros(48_000, np.uint64), np.arange(48_000) // 4)
    orders = shuffled(np.arange(48_000) % 4, np.full(48_000, 4), keys).reshape(-1, 4)
    counts = np.array(list(Counter(map(tuple, orders.tolist())).values()))
    assert len(counts) == 24
    assert ((counts - 500) ** 2 / 500).sum() < 50  # chi-squared, at 0.1%


def test_neither_neighbours_nor_epochs_are_related():
    one, other = shuffle(100_000, 1), shuffle(100_000, 2)
    for pair in ((one, other), (one[1:], one[:-1]), (one, np.arange(100_000))):
        assert abs(np.corrcoef(*pair)[0, 1]) < 0.015


@seeded
@given(
    weights=st.lists(st.integers(0, 9) | st.integers(1, 2**40), min_size=1, max_size=9).filter(any),
    start=st.integers(0, 99) | st.integers(0, 2**61),
)
def test_a_mixture_keeps_its_proportions_everywhere(weights, start):
    mixture, total = Mixture(weights), sum(weights)
    counts = mixture.counts(start).tolist()
    for position, (stream, count) in enumerate(
        zip(*mixture.locate(start + np.arange(200)), strict=True)
    ):
        assert count == counts[stream]
        counts[stream] += 1
        for had, weight in zip(counts, weights, strict=True):
            error = abs(had * total - (start + position + 1) * weight)
            assert 2 * error <= total * (len(weights) - 1).bit_length()
    assert mixture.counts(total).tolist() == weights


@seeded
@given(stages=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 15)), min_size=1, max_size=7))
def test_stages_repeat_nothing_while_an_admitted_sample_waits(stages):
    starts = [0, *accumulate(length for length, _ in stages)][:-1]
    pools = list(accumulate(band for _, band in stages))
    draws = Stages(starts, pools).draw(np.arange(600), np.full(600, 7, np.uint64))
    seen, pool = set(), 0
    for count, place in enumerate(draws.first + shuffled(draws.place, draws.size, draws.key)):
        if count in starts:
            pool = pools[starts.index(count)]
        if len(seen) == pool:
            seen = set()
        assert place < pool and place not in seen
        seen.add(place)
