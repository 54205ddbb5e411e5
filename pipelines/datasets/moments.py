"""Column statistics that a run may store, because no single row can be solved for from them."""

import numpy as np
import torch
from torch import Tensor

MIN_GROUP_SIZE = 5  # the fewest rows that a stored statistic may describe
MAX_FIT_SAMPLES = 20_000  # per domain


def compute_robust_moments(values: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return each column's standard deviation and mean, with outliers clipped so that they do not flatten the rest."""
    columns = np.sort(values.astype(np.float32).T, axis=1).astype(np.float64)
    tail_count = -(-len(values) // 100) if len(values) > 3 else 0
    low, high = columns[:, [tail_count]], columns[:, [-1 - tail_count]]
    margin = np.where(high > low, high - low, np.inf)
    return torch.std_mean(torch.from_numpy(columns.clip(low - margin, high + margin)), 1, correction=0)


def round_mean(std: Tensor, mean: Tensor) -> Tensor:
    """Round `mean` to about `std` / 8. The exact mean, minus the stored class means, reveals a class's only row."""
    resolution = (std.log2().floor() - 3).exp2()
    return torch.where(std > 0, (mean / resolution).round() * resolution, mean)
