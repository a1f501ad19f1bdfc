import math
from itertools import combinations, product
from statistics import fmean

import numpy as np
import pytest

from galley.run.estimates import (
    mean_difference,
    pass_at_k,
    rate,
    rate_difference,
    reported_ks,
    sampled_metrics,
)


@pytest.mark.parametrize("size", range(1, 8))
def test_pass_at_k_equals_a_count_over_all_subsets(size):
    for verdicts, k in product(product([False, True], repeat=size), range(1, size + 1)):
        counted = fmean(any(subset) for subset in combinations(verdicts, k))
        assert pass_at_k(verdicts, k) == pytest.approx(counted, abs=1e-15)


def test_pass_at_k_is_unbiased():
    chance, size, k = 0.3, 6, 4
    expected = sum(
        chance ** sum(each) * (1 - chance) ** (size - sum(each)) * pass_at_k(each, k)
        for each in product([False, True], repeat=size)
    )
    assert expected == pytest.approx(1 - (1 - chance) ** k, abs=1e-14)
    assert pass_at_k([True] + [False] * 4095, 2048) == 0.5


def test_an_answer_without_a_verdict_is_left_out():
    prompts = [[True, None, False, False], [None] * 4, [False, False, None, None]]
    found = sampled_metrics(prompts, [2, 4])
    assert [found[name] for name in ("accuracy", "pass@2", "pass@4")] == pytest.approx(
        [1 / 6, 1 / 3, 1 / 2]
    )
    assert sampled_metrics([[None]], []) == {}


def test_k_goes_up_in_powers_of_two_to_the_smallest_group():
    assert [reported_ks(sizes) for sizes in ([], [1], [3], [32], [32, 6])] == [
        [],
        [],
        [2, 3],
        [2, 4, 8, 16, 32],
        [2, 4, 6],
    ]


@pytest.mark.parametrize(("correct", "prompts"), [(0, 30), (7, 30), (30, 30), (81, 263)])
def test_with_one_answer_the_interval_is_agresti_and_coulls(correct, prompts):
    z = 1.959963984540054
    centre = (correct + z**2 / 2) / (prompts + z**2)
    margin = z * math.sqrt(centre * (1 - centre) / (prompts + z**2))
    expected = correct / prompts, max(centre - margin, 0), min(centre + margin, 1)
    assert rate([1] * correct + [0] * (prompts - correct)) == pytest.approx(expected)


def test_with_one_answer_a_difference_has_bonett_and_prices_interval():
    gained, lost, prompts = 12, 2, 50
    up, down = (gained + 1) / (prompts + 2), (lost + 1) / (prompts + 2)
    margin = 1.959964 * math.sqrt((up + down - (up - down) ** 2) / (prompts + 2))
    found = rate_difference([1] * gained + [-1] * lost + [0] * (prompts - gained - lost))
    assert found == pytest.approx((0.2, up - down - margin, up - down + margin))


def test_a_difference_of_rewards_has_the_normal_interval():
    assert mean_difference([1, 2, 3, 6]) == pytest.approx((3, 0.88300, 5.11700), abs=1e-5)
    assert mean_difference([2]) == (2, -math.inf, math.inf)


@pytest.mark.parametrize(("prompts", "samples"), [(30, 32), (200, 4)])
@pytest.mark.parametrize("shape", [(0.05, 1.0), (0.3, 0.5), (4, 4)])
def test_the_intervals_cover_the_truth_and_narrow_with_more_prompts(shape, prompts, samples):
    # A prompt's chance is drawn from a beta distribution: mostly hopeless, mixed, or alike.
    random, truth = np.random.default_rng(0), shape[0] / sum(shape)
    chances = random.beta(*shape, size=(400, prompts))
    first, second = (random.binomial(samples, p) / samples for p in (chances, 0.8 * chances))
    rates = [rate(values) for values in first.tolist()]
    changes = [rate_difference(values) for values in (second - first).tolist()]
    assert fmean(each.low <= truth <= each.high for each in rates) >= 0.93
    assert fmean(each.low <= -0.2 * truth <= each.high for each in changes) >= 0.93
    assert all(each.low <= each.mean <= each.high for each in rates + changes)
    assert fmean(each.high - each.low for each in rates) < 1.96 / math.sqrt(prompts)
