"""Label propagation (Zhou et al., 2004) over a mutual nearest-neighbour graph."""

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOR_COUNT = 15
ITERATION_COUNT = 10
CHUNK_ROWS = 512  # Rows of the similarity matrix that are in memory at once.


class NeighborGraph:
    """Edges between rows of `features` [N, D] that are among each other's nearest by centred cosine similarity.

    Attributes:
        indices: Each row's nearest neighbours [N, k].
        weights: Edge weights [N, k]. A row's sum is below 1; the remainder is the weight of its initial value.
    """

    def __init__(self, features: Tensor) -> None:
        directions, row_count = F.normalize(features - features.mean(0)), len(features)
        neighbor_count, chunks = min(NEIGHBOR_COUNT, round(0.7 * row_count**0.5), row_count - 1), []
        for start in range(0, row_count, CHUNK_ROWS):
            similarities = directions[start : start + CHUNK_ROWS] @ directions.T
            similarities.diagonal(start).fill_(-2)
            chunks.append(similarities.topk(neighbor_count))
        similarities, self.indices = map(torch.cat, zip(*chunks, strict=True))
        row_indices = torch.arange(row_count, device=features.device)
        is_mutual = (self.indices[self.indices] == row_indices[:, None, None]).any(2)
        weights = similarities.clamp(min=1e-3) ** 3 * is_mutual
        degrees = weights.sum(1, keepdim=True)
        self.weights = weights / (degrees + degrees.mean() / 9).clamp(min=1e-12)

    def compute_homophily(self, labels: Tensor) -> float:
        """Return the weighted fraction of edges within a class, rescaled so that chance is 0 and all edges is 1."""
        is_within_class = labels[self.indices] == labels[:, None]
        observed = (self.weights * is_within_class).sum() / self.weights.sum().clamp(min=1e-12)
        chance = (labels.bincount() / len(labels)).square().sum()
        return float(((observed - chance) / (1 - chance).clamp(min=1e-6)).clamp(0, 1))

    def propagate(self, values: Tensor) -> Tensor:
        """Return `values` [N, K] smoothed over the graph. Each result is a convex combination of the rows."""
        result, restart = values, (1 - self.weights.sum(1, keepdim=True)) * values
        for _ in range(ITERATION_COUNT if self.indices.numel() else 0):
            result = restart + F.embedding_bag(self.indices, result, per_sample_weights=self.weights, mode="sum")
        return result
