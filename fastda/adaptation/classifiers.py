"""Classifiers that are fitted to the labelled source, with their regularisation and temperature validated on it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastda.adaptation.linear_algebra import (
    compute_balanced_weights,
    compute_principal_axes,
    create_generator,
    rank_within_class,
)

PENALTIES = (1.0, 0.1, 0.01, 1e-3, 1e-4)
LOSS_TOLERANCE = 0.02  # The largest penalty whose validation loss is this close to the minimum is selected.
FOLD_COUNT = 3
LANDMARK_COUNT = 1024
KERNEL_RIDGE = 0.1


class FittedClassifier(NamedTuple):
    compute_logits: Callable[[Tensor], Tensor]  # From features [N, D] to logits [N, K], for a uniform class prior.
    skill: float  # `compute_skill` of held-out predictions on the source.


def compute_skill(logits: Tensor, labels: Tensor) -> float:
    """Return the balanced accuracy of `logits` [N, K], rescaled so that chance is 0 and no error is 1."""
    accuracy = float(compute_balanced_weights(labels)[logits.argmax(1) == labels].sum())
    chance = 1 / max(logits.shape[1], 2)
    return max((accuracy - chance) / (1 - chance), 0.0)


def fit_logit_scale(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the factor for `scores` [N, K] that minimises the balanced, label-smoothed cross-entropy."""
    weights = compute_balanced_weights(labels)
    scales = 2 ** torch.arange(-4, 5, 0.25).to(scores) / (scores - scores.mean(1, keepdim=True)).std(
        correction=0
    ).clamp(min=1e-6)
    losses = [
        weights @ F.cross_entropy(scale * scores, labels, reduction="none", label_smoothing=0.02) for scale in scales
    ]
    return scales[torch.stack(losses).argmin()]


def fit_linear_probe(features: Tensor, labels: Tensor) -> FittedClassifier:
    """Fit class-balanced logistic regression, with the L2 penalty selected by cross-validation.

    The folds and the fit to all rows are one L-BFGS problem, preconditioned along the principal axes.
    """
    row_count, class_count = len(labels), int(labels.max()) + 1
    weights = compute_balanced_weights(labels)
    mean = weights @ features
    design = F.pad(features - mean, (0, 1), value=1.0)  # The last coefficient is the intercept.
    eigenvalues, axes = compute_principal_axes(design * weights.sqrt()[:, None])
    row_indices = torch.arange(row_count, device=labels.device)
    folds = (rank_within_class(labels, -row_indices) + labels) % FOLD_COUNT
    is_training = folds[:, None] != torch.arange(FOLD_COUNT + 1, device=labels.device)
    fold_weights = F.normalize(is_training * weights[:, None], p=1, dim=0)[..., None]
    targets = F.one_hot(labels, class_count)[:, None].to(features)

    def minimize_loss(start: Tensor, penalty: float) -> Tensor:
        step_sizes = (0.1 * eigenvalues + penalty).rsqrt()[:, None]

        def precondition(values: Tensor) -> Tensor:
            return step_sizes[0] * values + axes @ ((step_sizes - step_sizes[0]) * (axes.T @ values))

        def compute_loss() -> Tensor:
            with torch.no_grad():
                coefficients = start + precondition(update)
                log_probabilities = (design @ coefficients).view(row_count, -1, class_count).log_softmax(2)
                errors = (fold_weights * (log_probabilities.exp() - targets)).flatten(1)
                update.grad = precondition(design.T @ errors + penalty * coefficients)
                return penalty / 2 * coefficients.square().sum() - (fold_weights * targets * log_probabilities).sum()

        update = torch.zeros_like(start)
        torch.optim.LBFGS(
            [update], max_iter=20, history_size=5, tolerance_change=1e-5, line_search_fn="strong_wolfe"
        ).step(compute_loss)
        return start + precondition(update)

    coefficients, candidates = design.new_zeros(design.shape[1], (FOLD_COUNT + 1) * class_count), []
    for penalty in PENALTIES:
        coefficients = minimize_loss(coefficients, penalty)
        held_out = (design @ coefficients).view(row_count, -1, class_count)[row_indices, folds]
        loss = float(weights @ F.cross_entropy(held_out, labels, reduction="none"))
        candidates.append((loss, coefficients[:, -class_count:].clone(), compute_skill(held_out, labels)))
    min_loss = min(loss for loss, _, _ in candidates)
    _, selected, skill = next(candidate for candidate in candidates if candidate[0] <= min_loss + LOSS_TOLERANCE)
    bias = selected[-1] - mean @ selected[:-1]
    return FittedClassifier(lambda rows: rows @ selected[:-1] + bias, skill)


def fit_kernel_ridge(features: Tensor, labels: Tensor) -> FittedClassifier:
    """Fit ridge regression to one-hot labels, on Nyström features of the kernel exp(-distance / mean distance).

    The leave-one-out predictions have a closed form, and give the temperature and the skill.
    """
    landmarks = features[torch.randperm(len(features), generator=create_generator())[:LANDMARK_COUNT]]
    bandwidth = torch.cdist(landmarks, landmarks).mean().clamp(min=1e-6)

    def compute_kernel(rows: Tensor) -> Tensor:
        return torch.cdist(rows, landmarks).div_(-bandwidth).exp_()

    # The normal equations square the kernel's condition number, so they are solved in float64.
    kernel, regularizer = compute_kernel(features).double(), compute_kernel(landmarks).double()
    regularizer.diagonal().add_(0.01)
    factor = torch.linalg.cholesky_ex(kernel.T @ kernel + KERNEL_RIDGE * regularizer).L
    one_hot = F.one_hot(labels).double()
    targets = (one_hot / one_hot.mean(0) - 1) / one_hot.shape[1]
    coefficients = torch.cholesky_solve(kernel.T @ targets, factor)
    leverages = torch.linalg.solve_triangular(factor, kernel.T, upper=False).square().sum(0)
    held_out = (targets - (targets - kernel @ coefficients) / (1 - leverages[:, None]).clamp(min=1e-6)).to(features)
    coefficients = coefficients.to(features) * fit_logit_scale(held_out, labels)
    return FittedClassifier(lambda rows: compute_kernel(rows) @ coefficients, compute_skill(held_out, labels))
