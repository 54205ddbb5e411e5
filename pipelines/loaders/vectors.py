"""The data loader for feature vectors."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fastda.kernels.images import Images
from fastda.kernels.random import Draw, normal, sample
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.loaders.batches import BATCH_STREAM_ID, Batch

TARGET_LABEL_STREAM_ID, NOISE_STREAM_ID = 255, 249
TARGET_FRACTION = 0.5  # of a batch's labelled rows
MIN_TRUE_LABEL_FRACTION = 0.2  # of those, if there are both true labels and soft targets


class FeatureLoader:
    """Keeps each domain's features on the device, without a copy on a CPU.

    Target rows with a soft target or a true label replace up to `TARGET_FRACTION` of the first domain's rows.

    Args:
        domains: The domain with labels and optionally another. The last is the target.
        batch_size: The number of rows per domain.
        device: The device of the batches.
        labelled_target: Target samples with true labels.
        soft_targets: Target indices "rows" [M], and for each the "labels" [M, S] from which one is drawn uniformly; and
            the target's class prior "shares" [K].
        balance_classes: Sample the first domain's classes uniformly.
        noise: The length of Gaussian noise on the last half of the first domain's rows in a batch, as a multiple of
            that domain's median nearest-neighbour distance. It regularises directions without data.
    """

    def __init__(
        self,
        domains: tuple[DomainDataset, ...],
        batch_size: int,
        device: torch.device,
        labelled_target: DomainDataset | None = None,
        soft_targets: Mapping[str, Tensor] | None = None,
        balance_classes: bool = False,
        noise: float = 0.0,
    ) -> None:
        self.batch_size = batch_size
        self.pools = [torch.as_tensor(domain.array, dtype=torch.float32, device=device) for domain in domains]
        labels = np.asarray(domains[0].labels)
        indices = _balance_indices(labels) if balance_classes else np.arange(len(labels))
        self.rows, self.labels = torch.tensor(indices, device=device), torch.tensor(labels[indices], device=device)
        true_total, soft_total = len(labelled_target or ()), len(soft_targets["rows"]) if soft_targets else 0
        target_count = min(int(batch_size * TARGET_FRACTION), true_total + soft_total)
        true_fraction = max(true_total / (true_total + soft_total), MIN_TRUE_LABEL_FRACTION) if true_total else 0
        self.true_count = int(np.ceil(target_count * true_fraction))
        self.soft_count, self.target_prior = target_count - self.true_count, None
        if labelled_target:
            self.true_features = torch.as_tensor(labelled_target.array, dtype=torch.float32, device=device)
            self.true_labels = torch.tensor(labelled_target.labels, device=device)
        if soft_targets:
            self.soft_rows, self.soft_labels = (soft_targets[key].to(device) for key in ("rows", "labels"))
            self.target_prior = soft_targets["shares"].to(device) if len(domains) > 1 else None
        self.noise_std = noise and noise * _estimate_row_spacing(domains[0])
        self.description = f"resident on {device}, {sum(pool.nbytes for pool in self.pools) / 1e6:,.0f} MB of vectors"

    def advance(self) -> None:
        pass

    def draw(self, state: Tensor) -> Batch:
        size, sizes = self.batch_size, (len(self.rows), *map(len, self.pools[1:]))
        index, labels = sample(Draw(state, BATCH_STREAM_ID), sizes, size, self.labels)
        features = self.pools[0].new_empty(len(index), self.pools[0].shape[1])
        torch.index_select(self.pools[0], 0, self.rows.index_select(0, index[:size]), out=features[:size])
        if len(self.pools) > 1:
            torch.index_select(self.pools[1], 0, index[size:] - sizes[0], out=features[size:])
        if self.noise_std:
            noisy = features[size // 2 : size]
            noisy.add_(normal(Draw(state, NOISE_STREAM_ID), noisy.numel()).view_as(noisy), alpha=self.noise_std)
        draw = Draw(state, TARGET_LABEL_STREAM_ID)
        if count := self.soft_count:
            index, labels[:count] = sample(draw, (self.soft_labels.numel(),), count, self.soft_labels.flatten())
            rows = self.soft_rows.index_select(0, index // self.soft_labels.shape[1])
            torch.index_select(self.pools[-1], 0, rows, out=features[:count])
        if self.true_count:
            slots = slice(count, count + self.true_count)
            index, labels[slots] = sample(draw, (len(self.true_labels),), self.true_count, self.true_labels)
            torch.index_select(self.true_features, 0, index, out=features[slots])
        return Batch(Images(features), labels, self.target_prior)

    def close(self) -> None:
        pass


def _estimate_row_spacing(dataset: DomainDataset) -> float:
    """Return the median distance from a row to its nearest neighbour, as a root mean square per column."""
    rows = torch.as_tensor(dataset.sample(2048).array, dtype=torch.float32)
    distances = torch.cdist(rows[:: -(-len(rows) // 256)], rows).kthvalue(min(2, len(rows)), 1).values
    return float(distances.median()) / rows.shape[1] ** 0.5


def _balance_indices(labels: np.ndarray) -> np.ndarray:
    """Return sample indices, repeated so that all classes are about equally frequent."""
    counts = np.bincount(labels)
    samples_per_class = max(min(counts.max(), 4 * len(labels) // np.count_nonzero(counts)) * 4, 1)
    return np.repeat(np.arange(len(labels)), np.rint(samples_per_class / counts[labels]).clip(min=1).astype(np.int64))
