"""The teacher: averages diverse hypotheses, and refines their consensus by self-training."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastda.adaptation.calibration import calibrate_probabilities
from fastda.adaptation.classifiers import compute_skill
from fastda.adaptation.hypotheses import VIEW_HYPOTHESES, ClassNames, FeatureView, Hypothesis, TrainedNetwork
from fastda.adaptation.self_training import SelfTrainer


class LabelledFeatures(NamedTuple):
    features: Tensor  # [M, D]
    labels: Tensor  # [M]


class TeacherOutput(NamedTuple):
    """A teacher's results for N rows. Classes are indices into its `class_indices` [K]."""

    probabilities: Tensor  # [N, K], the soft targets.
    predictions: Tensor  # [H, N], each hypothesis's class.
    weights: Tensor  # [H]
    calibrated_probabilities: Tensor  # [N, K], which estimate the accuracy of a prediction.
    held_out_predictions: Tensor | None = None  # For each labelled row that was fitted, the class without its label.


class Teacher(NamedTuple):
    """An ensemble of hypotheses over the classes `class_indices` [K]."""

    hypotheses: Sequence[Hypothesis]
    self_trainer: SelfTrainer | None
    class_indices: Tensor

    def compute_weights(self) -> list[float]:
        """Return each hypothesis's weight, proportional to the square of its skill. They sum to 1."""
        weights = [hypothesis.vote_count * hypothesis.skill**2 + 1e-6 for hypothesis in self.hypotheses]
        return [weight / sum(weights) for weight in weights]

    def predict(self, target: Tensor) -> TeacherOutput:
        """Classify `target` [N, D], a random sample of the target. The cost is quadratic in N."""
        (average, log_average), predictions = target.new_zeros(2, len(target), len(self.class_indices)), []
        for hypothesis, weight in zip(self.hypotheses, weights := self.compute_weights(), strict=True):
            probabilities = hypothesis.compute_logits(target).softmax(1)
            average += weight * probabilities
            log_average += weight * probabilities.clamp(min=1e-12).log()
            predictions.append(probabilities.argmax(1))
        refined = self.refine_average(target, average)
        # The arithmetic mean of probabilities is underconfident, so the confidence uses the geometric one.
        calibrated = calibrate_probabilities((log_average.softmax(1) + refined) / 2)
        return TeacherOutput(refined, torch.stack(predictions), target.new_tensor(weights), calibrated)

    def refine_average(self, target: Tensor, average: Tensor) -> Tensor:
        """Return the consensus [N, K] on `target`, given the weighted `average` of the hypotheses' probabilities."""
        return self.self_trainer.refine(target, average) if self.self_trainer else average


def fit_teacher(
    source: LabelledFeatures,
    target: Tensor,
    column_ranges: Mapping[str, range],
    class_embeddings: Mapping[str, Tensor],
    network: Callable[[Tensor], Tensor] | None = None,
    network_skill: float | None = None,
) -> Teacher:
    """Fit every hypothesis to `source`. All tensors are on one device, which runs the teacher.

    Args:
        source: Standardised features with their classes. A class without rows is never predicted.
        target: A random sample [N, D] of the standardised target.
        column_ranges: The columns of each view, by its name.
        class_embeddings: For each view with a text encoder, the embeddings of all class names. See `ClassNames`.
        network: A trained classifier to include as a hypothesis.
        network_skill: The skill of `network`. The default is its skill on `source`.
    """
    class_indices, labels = source.labels.unique(return_inverse=True)
    hypotheses: list[Hypothesis] = []
    for name, column_range in column_ranges.items():
        columns = slice(column_range.start, column_range.stop)
        view = FeatureView(name, columns, source.features[:, columns], labels, target[:, columns])
        hypotheses += [hypothesis_class(view) for hypothesis_class in VIEW_HYPOTHESES]
        if name in class_embeddings:
            hypotheses.append(ClassNames(view, class_embeddings[name][class_indices]))
    if network is not None:
        if network_skill is None:
            network_skill = compute_skill(network(source.features)[:, class_indices], labels)
        hypotheses.append(TrainedNetwork(network, class_indices, network_skill))
    return Teacher(hypotheses, SelfTrainer(source.features, labels, target), class_indices)
