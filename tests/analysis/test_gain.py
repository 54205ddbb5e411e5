import collections
import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fastda.analysis.gain import compute_interval
from fastda.labelling.population import compute_sampling_order

COUNTS = st.integers(0, 3) | st.integers(0, 400)


@given(COUNTS, COUNTS, COUNTS, st.integers(1, 40))
@example(100, 0, 0, 30)
@example(20, 13, 0, 30)
@example(99, 1, 0, 10)
@pytest.mark.slow
def test_interval_coverage_is_at_least_nominal(wins, losses, neither, count):
    total = wins + losses + neither
    sample_size, covered = min(count, total), 0
    for sampled_wins in range(sample_size + 1):
        for sampled_losses in range(sample_size + 1 - sampled_wins):
            if (
                combinations := math.comb(wins, sampled_wins)
                * math.comb(losses, sampled_losses)
                * math.comb(neither, sample_size - sampled_wins - sampled_losses)
            ):
                low, high = compute_interval(sampled_wins, sampled_losses, sample_size, total)
                covered += combinations * (low <= wins - losses <= high)
    assert covered / math.comb(total, sample_size) >= 0.945


@given(*[st.integers(0, 15)] * 4, COUNTS)
def test_interval_is_symmetric_and_bounds_skipped_labels(wins, losses, neither, skipped, unsampled):
    sample_size = wins + losses + neither + skipped
    low, high = compute_interval(wins, losses, sample_size, sample_size + unsampled, skipped)
    assert compute_interval(losses, wins, sample_size, sample_size + unsampled, skipped) == (-high, -low)
    assert wins - losses - skipped - unsampled <= low <= high <= wins - losses + skipped + unsampled
    for extra_wins in range(skipped + 1):
        inner = compute_interval(
            wins + extra_wins, losses + (skipped - extra_wins) // 2, sample_size, sample_size + unsampled
        )
        assert low <= inner[0] and inner[1] <= high


def test_interval_matches_normal_approximation_and_is_exact_for_census():
    half_width = 1.96 * math.sqrt((0.8 - 0.2**2) / 5000 * (1 - 5000 / 10_000)) * 10_000
    assert compute_interval(2500, 1500, 5000, 10_000) == pytest.approx((2000 - half_width, 2000 + half_width), abs=4)
    assert compute_interval(7, 2, 12, 12) == (5, 5) and compute_interval(0, 0, 0, 0) == (0, 0)
    assert compute_interval(21, 3, 30, 500)[0] > 0 > compute_interval(15, 11, 30, 500)[0]


def test_sampling_order_is_uniform_and_stable_under_insertion():
    names = [f"cat/{i}.png" for i in range(10)]
    first_counts = collections.Counter(compute_sampling_order(names, seed)[0] for seed in range(3000))
    assert len(first_counts) == 10 and 240 < min(first_counts.values()) < max(first_counts.values()) < 360
    assert [i for i in compute_sampling_order([*names, "new.png"], 0) if i < 10] == compute_sampling_order(names, 0)
