"""Class-weighted resampling of a batch's source images, on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastda.kernels.random import Draw, uniform
from fastda.pipelines.loaders.batches import BATCH_STREAM_ID, Batch

_FIXED_POINT_SCALE = 2**16  # integer sums do not depend on the reduction order


class ResamplingPool(NamedTuple):
    """Source images in a loader's buffer that can replace those of a batch, in M single-class groups."""

    source_prior: Tensor  # [K]: class prior of the whole source, across all ranks
    labels: Tensor  # [M]: each group's class
    sizes: Tensor  # [M]
    starts: Tensor  # [M]: each group's offset in `indices`
    indices: Tensor  # indices into the loader's image buffer

    @classmethod
    def from_labels(cls, source_prior: Tensor, labels: np.ndarray) -> "ResamplingPool":
        """Create one group per class for a buffer whose first images have `labels`."""
        sizes = np.bincount(labels, minlength=len(source_prior))
        arrays = np.arange(len(sizes)), sizes, sizes.cumsum() - sizes, labels.argsort(kind="stable")
        return cls(source_prior, *(torch.tensor(array, device=source_prior.device) for array in arrays))

    @classmethod
    def empty(cls, source_prior: Tensor, offset: int, count: int) -> "ResamplingPool":
        """Create `count` empty single-image groups at the buffer indices from `offset`."""
        starts = torch.arange(count, device=source_prior.device)
        return cls(source_prior, torch.zeros_like(starts), torch.zeros_like(starts), starts, starts + offset)


def resample_batch(batch: Batch, pool: ResamplingPool, weights: Tensor, state: Tensor) -> Batch:
    """Resample the source images of `batch` so that class frequencies are multiplied by `weights` [K].

    Images of classes with a weight below 1 are randomly replaced by images from `pool` of classes with a weight above
    1. `state` is the int64 [seed, step, rank] RNG state.
    """
    index, batch_size = batch.images.index, len(batch.labels)
    assert index is not None
    keep_uniforms, group_uniforms, member_uniforms = uniform(Draw(state, BATCH_STREAM_ID + 1), 3 * batch_size).view(
        3, batch_size
    )
    cumulative_weights = ((weights - 1).clamp_(min=0).mul_(_FIXED_POINT_SCALE).long()[pool.labels] * pool.sizes).cumsum(
        0
    )
    group = torch.searchsorted(
        cumulative_weights[:-1], (group_uniforms.double() * cumulative_weights[-1]).long(), right=True
    )
    member = pool.starts[group] + (member_uniforms * pool.sizes[group]).long()
    is_kept = (keep_uniforms < weights[batch.labels]) | (cumulative_weights[-1] == 0)
    indices = torch.where(is_kept, index[:batch_size], pool.indices[member.clamp_(max=len(pool.indices) - 1)])
    labels = torch.where(is_kept, batch.labels, pool.labels[group])
    return Batch(
        batch.images._replace(index=torch.cat([indices, index[batch_size:]])), labels, weights * pool.source_prior
    )
