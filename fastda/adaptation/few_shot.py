"""Refits the teacher's hypotheses to labelled target rows, and reweights them.

Each hypothesis is the prior mean of a Gaussian process regression to the one-hot labels (Rasmussen and Williams, 2006).
The refit needs no source row, and its leave-one-out predictions have a closed form that includes the reweighting.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastda.adaptation.ensemble import LabelledFeatures, Teacher, TeacherOutput
from fastda.adaptation.self_training import LOGIT_SCALE, normalize_logits

MAX_FITTED_ROWS = 1024  # The cost is cubic in them. Any further labelled rows are predicted like unlabelled ones.
# The hyperparameters are averaged over these grids, in proportion to their marginal likelihood.
PRIOR_SCALES = (1 / 3, 2 / 3, 1.0)  # Of a hypothesis's probabilities in the prior mean.
NOISE_VARIANCES = (0.03, 0.3, 3.0)  # Relative to the kernel's variance.
BIAS_VARIANCE = 0.2  # Of a constant per class, which models label shift.
Embedding = Callable[[Tensor], Tensor]  # From rows [N, D] to the space [N, E] in which a kernel measures distance.


class CenteredKernel:
    """The kernel exp(-distance / mean distance), centred and scaled to unit variance on the rows `reference`."""

    def __init__(self, embed: Embedding, reference: Tensor) -> None:
        self.embed, self.reference = embed, embed(reference).double()
        distances = torch.cdist(self.reference, self.reference)
        self.bandwidth = distances.mean().clamp(min=1e-3)
        self.mean = (-distances / self.bandwidth).exp().mean()

    def compute_covariance(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the covariance [N, M] of the rows `first` [N, D] and `second` [M, D], including `BIAS_VARIANCE`."""
        first, second = self.embed(first).double(), self.embed(second).double()
        first_means, second_means = (self._compute_values(rows, self.reference).mean(1) for rows in (first, second))
        centered = self._compute_values(first, second) - first_means[:, None] - second_means + self.mean
        return centered / (1 - self.mean).clamp(min=1e-2) + BIAS_VARIANCE

    def _compute_values(self, first: Tensor, second: Tensor) -> Tensor:
        return (-torch.cdist(first, second) / self.bandwidth).exp()


class Posterior(NamedTuple):
    """The regressions of H hypotheses to n labelled rows of K classes."""

    scores: Tensor  # [H, N, K]: each hypothesis's posterior mean on the other rows
    weights: Tensor  # [H]: its posterior probability
    held_out_scores: Tensor  # [n, K]: the weighted mean on each labelled row, computed without that row's label


def compute_posterior(covariances: Sequence[Tensor], priors: Tensor, log_weights: Tensor, labels: Tensor) -> Posterior:
    """Average the regressions over every hypothesis, kernel, prior scale and noise variance.

    Args:
        covariances: For each kernel, the covariance [n + N, n] of all rows with the labelled rows, which come first.
        priors: Each hypothesis's probabilities [H, n + N, K]. They must not depend on `labels`.
        log_weights: Each hypothesis's log prior probability [H].
        labels: The classes [n] of the labelled rows.
    """
    count, class_count = len(labels), priors.shape[2]
    scales, priors = priors.new_tensor(PRIOR_SCALES), priors - 1 / class_count
    targets = F.one_hot(labels, class_count).double() - 1 / class_count
    residuals = targets - scales[:, None, None] * priors[:, None, :count]  # [H, scales, n, K]
    identity = torch.eye(count).to(targets)
    models = [(covariance, noise) for covariance in covariances for noise in NOISE_VARIANCES]
    inverses, evidences, held_out_evidences = [], [], []
    for covariance, noise in models:
        factor = torch.linalg.cholesky(covariance[:count] + noise * identity)
        inverses.append(inverse := torch.cholesky_inverse(factor))
        coefficients, precisions, log_determinant = (
            inverse @ residuals,
            inverse.diagonal(),
            factor.diagonal().log().sum(),
        )
        # The amplitude is maximised out, and the K outputs of a row count as one observation.
        errors = (coefficients * residuals).sum((2, 3))
        evidences.append(-count / 2 * errors.clamp(min=1e-6).log() - log_determinant)
        errors = errors[..., None] - coefficients.square().sum(3) / precisions
        held_out_evidences.append(
            -(count - 1) / 2 * errors.clamp(min=1e-6).log() - log_determinant - precisions.log() / 2
        )
    evidence = torch.stack(evidences, 1) + log_weights[:, None, None]  # [H, models, scales]
    held_out_evidence = torch.stack(held_out_evidences, 1) + log_weights[:, None, None, None]
    weights = evidence.flatten(1).softmax(1).view_as(evidence)
    held_out_weights = held_out_evidence.flatten(0, 2).softmax(0).view_as(held_out_evidence)
    scores, held_out_scores = (weights.sum(1).to(scales) @ scales)[:, None, None] * priors[:, count:], targets.clone()
    for index, ((covariance, _), inverse) in enumerate(zip(models, inverses, strict=True)):
        coefficients = inverse @ residuals
        scores += covariance[count:].to(scores) @ torch.einsum("hs,hsnk->hnk", weights[:, index], coefficients).to(
            scores
        )
        held_out_scores -= torch.einsum("hsn,hsnk->nk", held_out_weights[:, index] / inverse.diagonal(), coefficients)
    return Posterior(scores, evidence.flatten(1).logsumexp(1).softmax(0).to(scores), held_out_scores.to(scores))


class FewShotTeacher:
    """The hypotheses of `teacher` and their consensus, each refitted to labelled target rows.

    Args:
        teacher: An ensemble that has not seen the labels.
        labelled: The labelled rows, in random order. The first `MAX_FITTED_ROWS` are fitted.
        kernels: Alternative models of the similarity between rows.
        class_count: The number of classes, which may exceed those of `teacher`.
    """

    def __init__(
        self, teacher: Teacher, labelled: LabelledFeatures, kernels: Sequence[CenteredKernel], class_count: int
    ) -> None:
        self.teacher, self.kernels, self.hypotheses = teacher, kernels, teacher.hypotheses
        self.labelled = LabelledFeatures(*(tensor[:MAX_FITTED_ROWS] for tensor in labelled))
        self.class_indices = torch.arange(class_count, device=labelled.labels.device)

    def predict(self, target: Tensor) -> TeacherOutput:
        """Classify `target` [N, D], a random sample of the target. The last hypothesis is the consensus."""
        rows, labels = torch.cat([self.labelled.features, target]), self.labelled.labels
        members = [hypothesis.compute_logits(rows).softmax(1) for hypothesis in self.hypotheses]
        prior_weights = self.teacher.compute_weights()
        average = sum((w * member for w, member in zip(prior_weights, members, strict=True)), rows.new_zeros(()))
        members.append(self.teacher.refine_average(rows, average))
        priors = rows.new_zeros(len(members), len(rows), len(self.class_indices))
        priors[:, :, self.teacher.class_indices] = torch.stack(members)
        covariances = [kernel.compute_covariance(rows, self.labelled.features) for kernel in self.kernels]
        log_weights = rows.new_tensor([*prior_weights, 1.0]).log()
        scores, weights, held_out_scores = compute_posterior(covariances, priors, log_weights, labels)
        scales = 2 ** torch.arange(0, 5, 0.125).to(rows)
        losses = [F.cross_entropy(scale * held_out_scores, labels, reduction="sum") for scale in scales]
        log_prior = -(scales / LOGIT_SCALE).log2().square() / 2  # It decides where the labels are few, or all correct.
        mean = torch.einsum("h,hnk->nk", weights, scores)
        calibrated = (scales[(log_prior - torch.stack(losses)).argmax()] * mean).softmax(1)
        soft_targets = (LOGIT_SCALE * normalize_logits(mean)).softmax(1)
        return TeacherOutput(soft_targets, scores.argmax(2), weights, calibrated, held_out_scores.argmax(1))
