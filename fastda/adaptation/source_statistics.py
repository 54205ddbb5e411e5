"""A Gaussian model of the source's classes, which a run stores in place of the source.

Every stored value is a function of sums over at least `MIN_GROUP_SIZE` rows, so that no single row can be solved for.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastda.adaptation.ensemble import LabelledFeatures
from fastda.adaptation.linear_algebra import compute_class_means, create_generator
from fastda.pipelines.datasets.moments import MIN_GROUP_SIZE

MAX_SIZE = 2048  # The largest vector size and class count for which the statistics are stored.
_SYNTHETIC_ROWS = 2048


class SourceStatistics(NamedTuple):
    """The field names are checkpoint keys. A class with under `MIN_GROUP_SIZE` rows has a mean and a share of 0."""

    means: Tensor  # [K, D]
    shares: Tensor  # [K], the class prior.
    covariance: Tensor  # [D, D], within the classes.

    @classmethod
    def fit(cls, source: LabelledFeatures, class_count: int) -> Self | None:
        """Return the statistics of `source`, or None if it exceeds `MAX_SIZE` or has under two large enough classes."""
        is_stored = source.labels.bincount(minlength=class_count) >= MIN_GROUP_SIZE
        if max(source.features.shape[1], class_count) > MAX_SIZE or is_stored.sum() < 2:
            return None
        features, labels = (tensor[is_stored[source.labels]] for tensor in source)
        means, group_count = compute_class_means(features, labels, class_count), len(labels) // MIN_GROUP_SIZE
        # In the plain covariance, a column that is nonzero in one row holds that row. Sums of independent residuals
        # have the same covariance, up to a factor.
        groups = torch.randperm(len(labels), generator=create_generator())[: group_count * MIN_GROUP_SIZE]
        sums = (features - means[labels])[groups.view(group_count, -1)].sum(1)
        return cls(means, labels.bincount(minlength=class_count) / len(labels), sums.T @ sums / len(groups))

    def sample_source(self) -> LabelledFeatures:
        """Draw a synthetic source with equally many rows of each stored class."""
        classes = self.shares.nonzero()[:, 0]
        labels = classes.repeat_interleave(max(_SYNTHETIC_ROWS // len(classes), MIN_GROUP_SIZE))
        variances, axes = torch.linalg.eigh(self.covariance.double())
        # The isotropic term covers the directions that a covariance of few groups omits.
        deviations = (variances.clamp(min=0) + variances.mean()).div(2).sqrt()
        noise = torch.randn(len(labels), len(axes), generator=create_generator())
        return LabelledFeatures(self.means[labels] + noise @ (axes * deviations).T.float(), labels)
