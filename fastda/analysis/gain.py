"""Confidence interval for the difference between two models' counts of correct predictions.

Each disagreement is a win, a loss, or neither if both models are wrong. Images on which they agree contribute zero.
"""

from statistics import NormalDist

import numpy as np

_Z_SCORE = NormalDist().inv_cdf(0.975)


def compute_interval(
    wins: int, losses: int, sample_size: int, population_size: int, skipped: int = 0
) -> tuple[int, int]:
    """Return a 95% interval for wins minus losses over `population_size` disagreements, from a random sample.

    `skipped` of the `sample_size` images have no label. They may not be missing at random, so each counts as a loss for
    the lower bound and as a win for the upper bound.
    """
    lower_bound = _find_accepted_totals(wins, losses + skipped, sample_size, population_size)[0]
    upper_bound = _find_accepted_totals(wins + skipped, losses, sample_size, population_size)[-1]
    return int(lower_bound), int(upper_bound)


def _find_accepted_totals(wins: int, losses: int, sample_size: int, population_size: int) -> np.ndarray:
    """The totals that a score test for paired proportions (Tango, 1998) does not reject.

    Its variance is that of sampling without replacement. The continuity correction is 1, half the step from a loss to
    a win; with 1/2, coverage falls to 90% if one model is almost always wrong.
    """
    difference, unsampled_count = wins - losses, population_size - sample_size
    totals = np.arange(difference - unsampled_count, difference + unsampled_count + 1)
    if not (sample_size and unsampled_count):
        return totals
    mean = totals / population_size
    b = (2 * sample_size - difference) * mean - wins - losses
    # Constrained maximum-likelihood estimate.
    loss_rate = (np.sqrt((b**2 + 8 * sample_size * losses * mean * (1 - mean)).clip(min=0)) - b) / (4 * sample_size)
    variance = sample_size * (2 * loss_rate + mean * (1 - mean)).clip(min=0) * unsampled_count / (population_size - 1)
    return totals[np.abs(difference - sample_size * mean) - 1 <= _Z_SCORE * np.sqrt(variance)]
