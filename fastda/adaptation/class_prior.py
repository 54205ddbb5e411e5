"""Estimates the target's class prior during training, and resamples the labelled batch to match it.

Batch statistics and discriminators treat every difference between the domains as covariate shift, and remove it.
Once both domains have the same class prior, covariate shift is the only difference left.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastda.engine.distributed import DistributedContext
from fastda.pipelines.loaders.batches import Batch
from fastda.pipelines.loaders.pseudo_labels import PseudoLabelMixer
from fastda.pipelines.loaders.resampling import ResamplingPool, resample_batch

MAX_UPDATE_RATE = 0.05  # upper bound on the weight of one step in the moving average
MIN_SAMPLES_PER_CLASS = 50  # lower bound on the moving average's effective window, per class
MIN_RELATIVE_WEIGHT = 0.2  # lower bound on a class's sampling probability, relative to the uniform prior
DEFAULT_TOLERANCE = 0.15  # without a teacher; see `shrink_prior`


def shrink_prior(prior: Tensor, uniform_prior: Tensor, tolerance: float) -> Tensor:
    """Shrink `prior` [K] towards `uniform_prior`, entirely if their total variation distance is within `tolerance`.

    Covariate shift alone also skews predictions, and resampling would reinforce that error. The factor has the form of
    the positive-part James-Stein estimator.
    """
    distance = ((prior - uniform_prior).abs().sum() / 2).clamp(min=1e-6)
    return uniform_prior.lerp(prior, (1 - (tolerance / distance).square()).clamp(min=0))


class TeacherGuidance(NamedTuple):
    """What a run on pixels takes from its teacher during training."""

    class_prior: Tensor  # [K]
    error_rate: float  # by the teacher's own probabilities
    mixer: PseudoLabelMixer


class ClassPriorEstimator:
    """A moving average of the target's class prior. No method synchronises with the host, so a graph can capture it.

    Args:
        pool: The source samples that resampling draws from.
        samples_per_step: The batch size per domain, summed over all ranks.
        teacher: Gives the initial estimate, which is otherwise uniform, and the pseudo-labels.
    """

    def __init__(self, pool: ResamplingPool, samples_per_step: int, teacher: TeacherGuidance | None = None) -> None:
        self.pool, self.teacher, class_count = pool, teacher, len(pool.source_prior)
        self.has_samples = pool.source_prior > 0
        self.uniform_prior = self.has_samples / self.has_samples.sum()
        # The only mutable state. It sums to 1, and entries may be negative.
        self.running_prior = (teacher.class_prior if teacher else self.uniform_prior).clone()
        # The error rate bounds the total variation error of the teacher's prior, and errors partly cancel.
        self.tolerance = teacher.error_rate / 2 if teacher else DEFAULT_TOLERANCE
        self.uses_labelled_statistics = bool((self.running_prior - self.uniform_prior).max() > self.tolerance)
        self.update_rate = min(samples_per_step / (MIN_SAMPLES_PER_CLASS * class_count), MAX_UPDATE_RATE)
        self.class_indices = torch.arange(class_count, device=pool.source_prior.device)

    def get_prior(self) -> Tensor:
        """Return the estimate [K], clamped to non-negative values and renormalised."""
        prior = self.running_prior.clamp(min=0)
        return prior / prior.sum()

    def compute_class_weights(self) -> Tensor:
        """Return each class's sampling probability divided by its frequency in the source, as [K]."""
        prior = shrink_prior(self.running_prior, self.uniform_prior, self.tolerance)
        prior = prior.maximum(MIN_RELATIVE_WEIGHT * self.uniform_prior) * self.has_samples
        return (prior / prior.sum() / self.pool.source_prior).where(self.has_samples, 1)

    def resample_batch(self, batch: Batch, rng_state: Tensor, progress: Tensor) -> Batch:
        """Return `batch` with its source rows resampled by `compute_class_weights`, then mixed with pseudo-labels."""
        batch = resample_batch(batch, self.pool, self.compute_class_weights(), rng_state)
        return self.teacher.mixer.mix_batch(batch, rng_state, progress) if self.teacher else batch

    def step(self, predictions: Tensor, labels: Tensor, is_finite: Tensor, distributed: DistributedContext) -> None:
        """Update the estimate with one batch.

        The observation is the labelled rows' class histogram plus the difference between the domains' predicted
        histograms, weighted by the accuracy on those rows. Its fixed point is where both domains get the same
        predictions. A model can confirm its own errors, so the observation is averaged with the teacher's prior.

        Args:
            predictions: Predicted classes [D, B] for D domains, with the target last.
            labels: The labels [B] of the first domain.
            is_finite: A boolean scalar. If it is false, the estimate is not changed.
            distributed: The observation is averaged over its ranks.
        """
        *source, observed = self._compute_histogram(predictions)
        if source:
            accuracy = (predictions[0] == labels).float().mean()
            observed = self._compute_histogram(labels) + accuracy * (observed - source[0])
        if self.teacher:
            observed = (observed + self.teacher.class_prior) / 2
        distributed.all_reduce_mean([observed])
        prior = self.running_prior
        torch.where(is_finite, prior.lerp(observed, self.update_rate), prior, out=prior)

    def _compute_histogram(self, labels: Tensor) -> Tensor:
        """Return the class frequencies [..., K] of `labels` [..., n]. `bincount` would synchronise with the host."""
        return (labels[..., None] == self.class_indices).sum(-2) / labels.shape[-1]
