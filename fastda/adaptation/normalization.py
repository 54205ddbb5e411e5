"""Column-wise transforms that reduce the covariate shift between the domains."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastda.adaptation.linear_algebra import compute_class_means

ITERATION_COUNT = 5
QUANTILE_COUNT = 256


class MomentMatcher:
    """Gives each target column the mean and variance of the source, reweighted to the target's class prior.

    Standardising each domain separately assumes equal class priors, and removes the signal of a dominant class.
    """

    def __init__(self, source: Tensor, labels: Tensor) -> None:
        class_count = int(labels.max()) + 1
        self.means = compute_class_means(source, labels, class_count)
        self.variances = compute_class_means((source - self.means[labels]).square(), labels, class_count)

    def match_moments(self, target: Tensor, compute_logits: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `target` [N, D] transformed, alternating with an estimate of its prior from `compute_logits`."""
        target_variance, target_mean = torch.var_mean(target, 0, correction=0)
        standardized = (target - target_mean) * (target_variance + 1e-8).rsqrt()

        def transform_target(class_prior: Tensor) -> Tensor:
            mean = class_prior @ self.means
            return mean + standardized * (class_prior @ (self.variances + (self.means - mean).square())).sqrt()

        def estimate_prior(rows: Tensor) -> Tensor:
            return compute_logits(rows).softmax(1).mean(0)

        uniform_prior = torch.full_like(self.means[:, 0], 1 / len(self.means))
        class_prior = (estimate_prior(target) + estimate_prior(transform_target(uniform_prior))) / 2
        for _ in range(ITERATION_COUNT):
            class_prior = estimate_prior(transform_target(class_prior))
        return transform_target(class_prior)


def fit_quantile_transform(reference: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that maps each column to its mid-rank in `reference` [N, D], scaled to unit variance."""
    indices = torch.linspace(0, len(reference) - 1, QUANTILE_COUNT).long()
    quantiles = reference.sort(0).values[indices].T.contiguous()

    def compute_ranks(rows: Tensor) -> Tensor:
        columns = rows.T.contiguous()
        return (torch.searchsorted(quantiles, columns) + torch.searchsorted(quantiles, columns, right=True)).T.to(rows)

    deviation, mean = torch.std_mean(compute_ranks(reference), 0)
    return lambda rows: (compute_ranks(rows) - mean) / deviation.clamp(min=1)
