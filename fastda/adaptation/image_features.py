"""The teacher's two views of an image: a trained network's features, and histograms of gradient orientations.

The histograms (Dalal and Triggs, 2005) have no parameters and ignore colour and polarity, so their errors differ from
those of a network that was trained on the source.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.models.classifier import Classifier

MAX_NETWORK_COLUMNS, MAX_GRID_SIZE = 1024, 4  # of the network's pooled features
MAX_IMAGE_SIZE, CELL_COUNT, ORIENTATION_COUNT = 32, 5, 8  # the first two are per side
GRADIENT_COLUMNS = CELL_COUNT**2 * ORIENTATION_COUNT


class ImageFeatures(nn.Module):
    """Maps images [N, C, H, W] to rows of `network`'s pooled features, the gradient histograms and the logits."""

    def __init__(self, network: Classifier) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        histograms, features = compute_gradient_histograms(images), self.network.features(images)
        pooled = _pool_features(features.clone())  # the head may modify its input in place
        return torch.cat([pooled, histograms, self.network.head(features)], 1)


def compute_gradient_histograms(images: Tensor) -> Tensor:
    """Return L2-normalised histograms [N, GRADIENT_COLUMNS] of the unsigned gradient orientations of `images`."""
    images = F.pad(_resize_maps(images, [min(side, MAX_IMAGE_SIZE) for side in images.shape[2:]]), [1] * 4, "replicate")
    dx, dy = images[..., 1:-1, 2:] - images[..., 1:-1, :-2], images[..., 2:, 1:-1] - images[..., :-2, 1:-1]
    orientations = torch.arange(ORIENTATION_COUNT).to(images)[:, None, None] * (math.pi / ORIENTATION_COUNT)
    bin_weights = (torch.atan2(dy, dx)[:, :, None] - orientations).cos() ** ORIENTATION_COUNT
    votes = (torch.hypot(dx, dy)[:, :, None] * bin_weights).sum(1)
    return F.normalize(_resize_maps(votes, [CELL_COUNT] * 2).flatten(1).sqrt())


def _resize_maps(maps: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(maps, size, mode="bilinear", antialias=True)


def _pool_features(features: Tensor) -> Tensor:
    """Average `features` [N, ...] to at most `MAX_NETWORK_COLUMNS` columns, over positions before channels."""
    if features.dim() == 4:
        grid_size = min(max(math.isqrt(MAX_NETWORK_COLUMNS // features.shape[1]), 1), MAX_GRID_SIZE)
        features = F.adaptive_avg_pool2d(
            features, (min(features.shape[2], grid_size), min(features.shape[3], grid_size))
        )
    features = features.flatten(1)
    return F.adaptive_avg_pool1d(features, min(features.shape[1], MAX_NETWORK_COLUMNS))
