"""Estimates a model's accuracy on a population from the labels of a random sample, with a 95% interval."""

import bisect
import dataclasses
from collections.abc import Callable

import numpy as np
import scipy  # imports a submodule on first use; `stats` takes half a second

from fastda.labelling.random_sample import LabelledSample

_TAIL_PROBABILITY = 0.025


@dataclasses.dataclass(frozen=True)
class AccuracyEstimate:
    """A model's accuracy on the whole target: `accuracy`, `low` and `high` are percentages."""

    accuracy: float
    low: float
    high: float
    images: int  # samples of the target, without those whose labels trained the model
    labelled: int
    correct: int
    skipped: int  # blank rows before the last label
    cross_fitted: int  # labelled samples that trained the model, and were scored by a teacher fitted without them


def estimate_from_sample(
    sample: LabelledSample,
    predicted: np.ndarray,
    is_cross_fitted: np.ndarray,
    population_size: int,
    distillation_gap: float = 0.0,
) -> AccuracyEstimate:
    """Estimate the accuracy on the samples of a population whose labels did not train the model.

    Args:
        sample: The labelled random sample, of n rows.
        predicted: A prediction [n] for each row that does not depend on that row's label.
        is_cross_fitted: bool [n]: the label trained the model, so `predicted` is that of its teacher.
        population_size: The number of samples that `sample` was drawn from.
        distillation_gap: The expected difference between the accuracies of that teacher and of the model, as a
            fraction. It widens the interval, in proportion to the cross-fitted rows.
    """
    is_correct = predicted == sample.labels
    correct_count, total = int(is_correct.sum()), population_size - int(is_cross_fitted.sum())
    bounds = compute_interval(correct_count, sample.size, population_size, sample.skipped_count)
    unlabelled_count = population_size - len(predicted)
    known_count, margin = int(is_correct[~is_cross_fitted].sum()), distillation_gap * float(is_cross_fitted.mean())
    unlabelled_correct = np.array([correct_count / len(predicted) * unlabelled_count, *bounds])
    unlabelled_correct += [0, -correct_count, -correct_count] + np.array([-1, -1, 1]) * margin * unlabelled_count
    accuracy, low, high = (100 * (known_count + unlabelled_correct.clip(0, unlabelled_count)) / total).tolist()
    return AccuracyEstimate(
        accuracy=min(max(accuracy, low), high),
        low=low,
        high=high,
        images=total,
        labelled=len(predicted),
        correct=correct_count,
        skipped=sample.skipped_count,
        cross_fitted=int(is_cross_fitted.sum()),
    )


def compute_interval(correct_count: int, sample_size: int, population_size: int, skipped: int = 0) -> tuple[int, int]:
    """Return an exact 95% interval for the number of correct predictions in the population.

    It inverts two one-sided hypergeometric tests. `skipped` of the `sample_size` samples have no label, and count as
    wrong for the lower bound and as correct for the upper bound.
    """

    def find_first_total(predicate: Callable[[int], bool]) -> int:
        return bisect.bisect_left(range(population_size + 1), True, key=predicate)

    def compute_cdf(count: int, total: int) -> float:
        return float(scipy.stats.hypergeom.cdf(count, population_size, total, sample_size))

    low = find_first_total(lambda total: 1 - compute_cdf(correct_count - 1, total) > _TAIL_PROBABILITY)
    high = find_first_total(lambda total: compute_cdf(correct_count + skipped, total) <= _TAIL_PROBABILITY) - 1
    return low, high
