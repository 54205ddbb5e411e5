"""Class statistics and low-rank decompositions that the hypotheses share. All are deterministic on every device."""

import torch
import torch.nn.functional as F
from torch import Tensor

COMPONENT_COUNT = 256
SHRINKAGE = 1.5  # Added to a covariance's diagonal, as a multiple of the diagonal's mean.


def create_generator() -> torch.Generator:
    """Return a CPU generator with a fixed seed, so that the teacher depends on the data only."""
    return torch.Generator().manual_seed(0)


def compute_balanced_weights(labels: Tensor) -> Tensor:
    """Return row weights [N] that sum to 1 and give every class in `labels` the same total."""
    return F.normalize(1 / labels.bincount()[labels], p=1, dim=0)


def sum_by_class(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the sum [K, D] of each class's rows of `features` [N, D]."""
    return F.one_hot(labels, class_count).T.to(features.dtype) @ features


def compute_class_means(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the mean [K, D] of each class's rows, or zero for a class without rows."""
    return sum_by_class(features, labels, class_count) / labels.bincount(minlength=class_count).clamp(min=1)[:, None]


def rank_within_class(labels: Tensor, priorities: Tensor) -> Tensor:
    """Return each row's rank [N] within its class, where rank 0 has the largest of `priorities` [N]."""
    order = priorities.argsort(descending=True, stable=True)
    order = order[labels[order].argsort(stable=True)]
    counts = labels.bincount()
    return order.argsort() - (counts.cumsum(0) - counts)[labels]


def sample_labelled_indices(labels: Tensor, count: int) -> Tensor:
    """Return about `count` random indices into `labels` at most, omitting rows of the largest classes first."""
    ranks = rank_within_class(labels, torch.rand(len(labels), generator=create_generator()))
    return (ranks <= ranks.kthvalue(min(count, len(labels))).values).nonzero()[:, 0]


def select_confident_rows(scores: Tensor, fraction: float) -> Tensor:
    """Return a mask [N] of the top `fraction` of each predicted class's rows, by their largest of `scores` [N, K]."""
    confidences, labels = scores.max(1)
    return rank_within_class(labels, confidences) < fraction * labels.bincount()[labels]


def compute_principal_axes(rows: Tensor, count: int = COMPONENT_COUNT) -> tuple[Tensor, Tensor]:
    """Return the largest `count` eigenvalues [C] of `rows.T @ rows`, ascending, and their eigenvectors [D, C].

    Uses the randomised range finder of Halko et al. (2011), whose cost is linear in both dimensions of `rows`.
    """
    basis = torch.randn(rows.shape[1], min(count, rows.shape[1]), generator=create_generator()).to(rows)
    for _ in range(2):
        basis = torch.linalg.qr(rows.T @ (rows @ basis) + 1e-6 * basis).Q
    projected = (rows @ basis).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(projected.T @ projected)
    return eigenvalues.clamp(min=0).to(rows), basis @ eigenvectors.to(rows)


def factorize_covariance(covariance: Tensor) -> Tensor:
    """Return the lower Cholesky factor of `covariance` [D, D] after shrinkage towards a multiple of the identity."""
    shrunk = covariance.clone()
    shrunk.diagonal().add_(SHRINKAGE * covariance.diagonal().mean() + 1e-6)
    return torch.linalg.cholesky(shrunk)


def whiten_features(features: Tensor, cholesky_factor: Tensor) -> Tensor:
    """Return `features` [N, D] in coordinates where the covariance with `cholesky_factor` is the identity."""
    return torch.linalg.solve_triangular(cholesky_factor, features.T, upper=False).T
