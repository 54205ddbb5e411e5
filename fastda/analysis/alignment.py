"""Metrics of the alignment between two domains' features [N, D]."""

import warnings

import numpy as np
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

PCA_COMPONENT_COUNT = 50
NEIGHBOUR_COUNTS = (1, 3, 5, 10, 20, 50)
MIN_SAMPLE_COUNT = 8  # per domain, for any of these metrics


def predict_knn(source: np.ndarray, labels: np.ndarray, target: np.ndarray) -> dict[int, np.ndarray]:
    """Classify `target` [M, D] by k-NN among `source` [N, D] with `labels` [N], as in Co-DA's Figure 3.

    Distances use the source's principal components. Ties go to the lowest class index, as in scikit-learn.

    Returns:
        The predicted labels [M] for each k.
    """
    pca, neighbour_counts = _fit_pca(source), [k for k in NEIGHBOUR_COUNTS if k <= len(source)]
    index = NearestNeighbors(n_neighbors=neighbour_counts[-1]).fit(pca.transform(source))
    neighbour_labels = labels[index.kneighbors(pca.transform(target), return_distance=False)]  # [N, k], nearest first
    return {k: np.array([np.bincount(row[:k]).argmax() for row in neighbour_labels]) for k in neighbour_counts}


def compute_a_distance(source: np.ndarray, target: np.ndarray) -> float:
    """Return the proxy A-distance 2 (1 - 2 e) of `source` [N, D] and `target` [M, D], as in DADA's Table 4.

    e is the held-out error of a linear domain classifier on balanced samples. 0 means indistinguishable domains, and 2
    means linearly separable ones.
    """
    half_count = min(len(source), len(target)) // 2
    pairs = np.stack([domain[sample_indices(len(domain), 2 * half_count)] for domain in (source, target)], 1)
    train, test = pairs.reshape(2, 2 * half_count, -1)  # rows alternate between the domains
    domains, scaler = np.tile([0, 1], half_count), StandardScaler().fit(train)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        classifier = LogisticRegression(max_iter=200).fit(scaler.transform(train), domains)
    error = 1 - classifier.score(scaler.transform(test), domains)
    return max(2 * (1 - 2 * float(error)), 0.0)


def compute_tsne(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return joint t-SNE embeddings [N, 2] and [M, 2]. PCA is fitted on both domains to preserve the domain gap."""
    combined = np.concatenate([source, target])
    embedding = TSNE(perplexity=min(30, len(combined) / 4), init="random", random_state=0)
    points = embedding.fit_transform(_fit_pca(combined).transform(combined))
    return points[: len(source)], points[len(source) :]


def sample_indices(size: int, count: int) -> np.ndarray:
    """Return a deterministic random sample of `count` indices below `size`. Datasets are often sorted by class."""
    return np.random.default_rng(0).permutation(size)[:count]


def _fit_pca(features: np.ndarray) -> PCA:
    with np.errstate(invalid="ignore"):  # constant features have zero variance
        return PCA(min(PCA_COMPONENT_COUNT, *features.shape), svd_solver="randomized", random_state=0).fit(features)
