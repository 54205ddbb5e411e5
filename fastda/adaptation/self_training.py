"""Self-training of a shared-covariance discriminant on the target, with label propagation in each iteration."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastda.adaptation.label_propagation import NeighborGraph
from fastda.adaptation.linear_algebra import (
    COMPONENT_COUNT,
    compute_class_means,
    compute_principal_axes,
    create_generator,
    factorize_covariance,
    select_confident_rows,
    sum_by_class,
    whiten_features,
)

CONFIDENT_FRACTIONS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.9)  # Of each class's rows that refit it, by iteration.
GRAPH_REBUILD_ITERATION = 2  # From this iteration on, neighbours are those of the whitened space.
LOGIT_SCALE = 7.5  # The mean logit of a row's predicted class.
MAX_WEIGHT = 0.75  # Of the discriminant against the initial probabilities, at a homophily of 1.
HOMOPHILY_ROWS = 2048


class SelfTrainer:
    """Refines probabilities under the assumption that each class is a cluster of the target.

    Neighbours may share a topic or a background instead of a class, so edge homophily validates the assumption. The
    discriminant's weight grows with the squared homophily of the source's labels. The result is interpolated towards
    the initial probabilities by the squared ratio of their homophily on the target to the source's.

    Args:
        source: Labelled features [M, D].
        labels: Their classes [M]. Every class from 0 to the maximum occurs.
        target: Unlabelled features [N, D], which with `source` determine the principal subspace.
    """

    def __init__(self, source: Tensor, labels: Tensor, target: Tensor) -> None:
        class_count, pooled = int(labels.max()) + 1, torch.cat([source, target])
        _, self.axes = compute_principal_axes(pooled - pooled.mean(0), max(COMPONENT_COUNT, class_count))
        source = source @ self.axes
        self.means, self.class_prior = compute_class_means(source, labels, class_count), labels.bincount() / len(labels)
        self.covariance = _compute_scatter(source - self.means[labels]) / len(source)
        indices = torch.randperm(len(source), generator=create_generator())[:HOMOPHILY_ROWS]
        self.homophily = NeighborGraph(source[indices]).compute_homophily(labels[indices])
        self.weight = MAX_WEIGHT * self.homophily**2

    def refine(self, target: Tensor, initial: Tensor) -> Tensor:
        """Return refined probabilities [N, K] for `target` [N, D], starting from the probabilities `initial`."""
        target, class_count = target @ self.axes, len(self.means)
        graph, initial_logits = NeighborGraph(target), normalize_logits((initial + 0.01 / class_count).log())
        relative_homophily = min(graph.compute_homophily(initial.argmax(1)) / max(self.homophily, 1e-6), 1.0)
        probabilities = graph.propagate(initial)
        for iteration, fraction in enumerate(CONFIDENT_FRACTIONS):
            is_confident = select_confident_rows(probabilities, fraction)
            means, factor = self._fit_discriminant(
                target[is_confident], probabilities[is_confident].argmax(1), len(target)
            )
            whitened, directions = (whiten_features(rows - means.mean(0), factor) for rows in (target, means))
            if iteration == GRAPH_REBUILD_ITERATION:
                graph = NeighborGraph(whitened)
            logits = initial_logits.lerp(normalize_logits(whitened @ F.normalize(directions).T), self.weight)
            log_prior = (probabilities.mean(0) + 0.1 / class_count).log()
            probabilities = graph.propagate((LOGIT_SCALE * logits + self.weight / 2 * log_prior).softmax(1))
        return initial.lerp(probabilities, relative_homophily**2)

    def _fit_discriminant(self, features: Tensor, labels: Tensor, target_count: int) -> tuple[Tensor, Tensor]:
        """Return class means halfway between the translated source's and the target's, and the covariance's factor."""
        class_count = len(self.means)
        translated = self.means + (features - self.means[labels]).mean(0)
        counts = labels.bincount(minlength=class_count)[:, None]
        means = (translated + (sum_by_class(features, labels, class_count) + 2 * translated) / (counts + 2)) / 2
        covariance = self.covariance + _compute_scatter((self.means - means) * self.class_prior.sqrt()[:, None])
        return means, factorize_covariance(covariance + _compute_scatter(features - means[labels]) / target_count)


def normalize_logits(logits: Tensor) -> Tensor:
    """Centre each row of `logits`, and scale all rows so that the mean of their maxima is 1."""
    logits = logits - logits.mean(1, keepdim=True)
    return logits / logits.amax(1).mean().clamp(min=1e-12)


def _compute_scatter(rows: Tensor) -> Tensor:
    return rows.T @ rows
