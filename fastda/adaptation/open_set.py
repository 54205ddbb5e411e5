"""Open-set rejection: finds feature vectors with a low similarity to every class prototype, and to its name.

The prototypes and the threshold are fitted on the run's target, without its labels. This assumes that at least half
of the target belongs to known classes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastda.adaptation.distillation import BLOCK_ROWS
from fastda.adaptation.ensemble import LabelledFeatures
from fastda.adaptation.label_propagation import CHUNK_ROWS, NeighborGraph
from fastda.adaptation.linear_algebra import factorize_covariance, select_confident_rows, sum_by_class, whiten_features
from fastda.adaptation.source_statistics import MIN_GROUP_SIZE, SourceStatistics

UNKNOWN_LABEL = "unknown"
_REFERENCE_QUANTILE = 0.9  # of the target's similarities
_THRESHOLD = 0.55  # as a fraction of that quantile
_SMOOTHING_RIDGE = 0.5
_MAX_ACCURACY_LOSS = 0.1  # of the nearest class mean on the source, against the source-only model


class NameSimilarity(NamedTuple):
    """A linear function of a feature vector: its similarity to each class's name, minus the mean over the classes."""

    weights: Tensor  # [K, D]
    biases: Tensor  # [K]
    skill: float  # of the hypothesis `ClassNames`


def are_classes_clusters(statistics: SourceStatistics, source: LabelledFeatures, network_accuracy: float) -> bool:
    """Return whether the nearest class mean classifies `source` about as well as a network with `network_accuracy`."""
    labels = _compute_cosines(_create_prototypes(statistics), source.features)[1].argmax(1)
    is_correct = (labels == source.labels)[statistics.shares[source.labels] > 0]
    return float(is_correct.float().mean()) >= network_accuracy - _MAX_ACCURACY_LOSS


def fit_prototypes(statistics: SourceStatistics, target: Tensor, names: Sequence[NameSimilarity]) -> dict[str, Tensor]:
    """Move the source's class means towards the most confident 25% of `target` [N, D], and fit the threshold.

    Returns:
        The prototypes "means" [K, D], which are 0 for a class without statistics; the whitening transform "centre" [D]
        and "root" [D, D]; "name_weights" [K, D] and "name_biases" [K], the sum of `names` by squared skill;
        "smoothing" [D], from `_fit_smoothing`; and "threshold".
    """
    prototypes, (class_count, _) = _create_prototypes(statistics), statistics.means.shape
    whitened, cosines = _compute_cosines(prototypes, target)
    similarity = NeighborGraph(whitened).propagate(cosines)
    is_confident = select_confident_rows(similarity, 0.25)
    labels = similarity[is_confident].argmax(1)
    counts = labels.bincount(minlength=class_count)[:, None]
    target_means = (sum_by_class(target[is_confident], labels, class_count) + 2 * statistics.means) / (counts + 2)
    # With fewer rows, the difference from the source's mean would reveal them.
    prototypes["means"] = statistics.means.lerp(target_means, 0.5 * (counts >= MIN_GROUP_SIZE))
    cosines, labels = _compute_cosines(prototypes, target)[1].max(1)
    prototypes |= {"name_weights": torch.zeros_like(statistics.means), "name_biases": torch.zeros(class_count)}
    for weights, biases, skill in names:
        median = ((target * weights[labels]).sum(1) + biases[labels]).median()
        factor = skill**2 * cosines.median() / median if median > 0 else 0
        prototypes["name_weights"] += factor * weights
        prototypes["name_biases"] += factor * biases
    prototypes["smoothing"] = torch.zeros(target.shape[1])
    prototypes["smoothing"], bias = _fit_smoothing(whitened, _compute_similarity(prototypes, target))
    reference = _compute_similarity(prototypes, target).quantile(_REFERENCE_QUANTILE) + bias
    return prototypes | {"threshold": _THRESHOLD * reference - bias}


def find_unknown_samples(prototypes: Mapping[str, Tensor], features: Tensor, labels: Tensor) -> Tensor:
    """Return a boolean mask [N] of the `features` [N, D] that belong to no class in `prototypes`.

    A row is never rejected if its predicted class in `labels` [N] has no prototype. Its result does not depend on the
    other rows, except with the prototypes of checkpoint format 2, whose threshold is for propagated similarities.
    """
    chunk_count, similarity = -(-len(features) // BLOCK_ROWS), torch.empty(len(features))
    for offset in range(chunk_count):
        rows = slice(offset, None, chunk_count)
        if "smoothing" in prototypes:
            similarity[rows] = _compute_similarity(prototypes, features[rows])
        else:
            whitened, cosines = _compute_cosines(prototypes, features[rows])
            similarity[rows] = NeighborGraph(whitened).propagate(cosines.amax(1, keepdim=True))[:, 0]
    return (similarity < prototypes["threshold"]) & prototypes["means"].any(1)[labels]


def _fit_smoothing(whitened: Tensor, similarity: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights [D] and the bias of the linear function that best turns a row's `similarity` [N] into twice
    the mean of its neighbours'.

    An unknown class is a whole region of low similarity, whereas an atypical row of a known class has typical
    neighbours. A linear function of the `whitened` rows [N, D] expresses this without storing any of them.
    """
    neighbor_count = round(len(whitened) ** 0.5 / 2 + 0.5)
    indices = torch.cat([(rows @ whitened.T).topk(neighbor_count).indices for rows in whitened.split(CHUNK_ROWS)])
    residuals = 2 * similarity[indices].mean(1) - similarity
    gram = whitened.T @ whitened + _SMOOTHING_RIDGE * torch.eye(whitened.shape[1])
    return torch.linalg.solve(gram, whitened.T @ (residuals - residuals.mean())), residuals.mean()


def _compute_similarity(prototypes: Mapping[str, Tensor], features: Tensor) -> Tensor:
    """Return the similarity [N] of each row of `features` [N, D] to its nearest prototype and to that class's name."""
    whitened, cosines = _compute_cosines(prototypes, features)
    cosines, labels = cosines.max(1)
    name_similarity = (features * prototypes["name_weights"][labels]).sum(1) + prototypes["name_biases"][labels]
    return cosines + name_similarity + whitened @ prototypes["smoothing"]


def _create_prototypes(statistics: SourceStatistics) -> dict[str, Tensor]:
    centre = statistics.means[statistics.shares > 0].mean(0)
    return {"centre": centre, "root": factorize_covariance(statistics.covariance), "means": statistics.means}


def _compute_cosines(prototypes: Mapping[str, Tensor], features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the whitened, L2-normalised `features` [N, D], and their cosines [N, K] with the prototypes."""
    whitened, means = (
        F.normalize(whiten_features(rows - prototypes["centre"], prototypes["root"]))
        for rows in (features, prototypes["means"])
    )
    return whitened, (whitened @ means.T).masked_fill(~prototypes["means"].any(1), -1)
