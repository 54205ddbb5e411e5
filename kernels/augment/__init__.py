"""Random augmentation of a batch in one device operation: gather, warp, photometric distortion, normalise."""

from __future__ import annotations

import torch
from torch import Tensor

from fastda.kernels.augment import kernel, reference
from fastda.kernels.augment.reference import standardise_images
from fastda.kernels.augment.strength import Strength
from fastda.kernels.images import Images, has_kernels
from fastda.kernels.random import Draw

__all__ = ["Strength", "augment", "standardise_images"]


@torch.no_grad()
def augment(images: Images, draw: Draw, strength: Strength, normalise: bool, dtype: torch.dtype) -> Tensor:
    """Gather and augment a batch.

    Args:
        images: The batch, in `draw.groups` equal groups of rows. Each group uses a separate random stream.
        draw: Stream `draw.stream_id` gives the per-image parameters, the next the shading, and the third the noise.
        strength: The maximum magnitude of each transform.
        normalise: Whether to apply `standardise_images`. Otherwise the value range is that of `images.load`.
        dtype: The dtype of the result.

    Returns:
        The images [n, C, H, W], channels-last.
    """
    implementation = kernel if has_kernels(images.pool) else reference
    return implementation.augment(images, draw, strength, normalise, dtype)
