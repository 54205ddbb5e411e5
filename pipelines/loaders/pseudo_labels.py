"""Replaces labelled rows of a batch with target images and their teacher's labels, on the device."""

import torch
from torch import Tensor

from fastda.kernels.random import Draw, sample, uniform
from fastda.pipelines.loaders.batches import BATCH_STREAM_ID, Batch

PSEUDO_LABEL_STREAM_ID = 255


class PseudoLabelMixer:
    """Copies a batch's own target rows, so it needs no further image and works with every data loader.

    A row is eligible while its margin exceeds the completed fraction of the run. The labels that the teacher is
    unsure of therefore expire early, and a method can overrule them.

    Args:
        labels: The teacher's class [N] for each target sample of the data loader.
        margins: The difference [N] between the teacher's two largest probabilities.
        weight: The ratio of pseudo-labelled rows to source rows while all rows are eligible.
        source_size: The number of source samples of the data loader.
    """

    def __init__(self, labels: Tensor, margins: Tensor, weight: float, source_size: int) -> None:
        self.labels, self.margins, self.fraction = labels, margins, weight / (1 + weight)
        self.sizes, self.unused_labels = (source_size, len(labels)), labels.new_zeros(source_size)

    def mix_batch(self, batch: Batch, state: Tensor, progress: Tensor) -> Batch:
        """Return `batch`, which a data loader drew for the RNG `state`, with some labelled rows replaced."""
        index, size = batch.images.index, len(batch.labels)
        assert index is not None
        # Sampling is stateless, so this repeats the draw of a streaming loader, whose `index` refers to its buffer.
        rows = sample(Draw(state, BATCH_STREAM_ID), self.sizes, size, self.unused_labels)[0][size:] - self.sizes[0]
        is_selected = uniform(Draw(state, PSEUDO_LABEL_STREAM_ID), size)[0] < self.fraction
        is_selected &= self.margins[rows] > progress
        index = torch.cat([index[size:].where(is_selected, index[:size]), index[size:]])
        labels = self.labels[rows].where(is_selected, batch.labels)
        return batch._replace(images=batch.images._replace(index=index), labels=labels)
