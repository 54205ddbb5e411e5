"""Estimates a model's accuracy from an ensemble, and scales its logits so that its mean confidence equals that."""

import math

import torch
from torch import Tensor, nn

MAX_EXPECTED_ACCURACY = 0.99
RANGE_HALF_WIDTH = 0.2  # Around an accuracy that was estimated without labels.
# A teacher's accuracy is about linear in its mean confidence, both as log-odds. Fitted to the suite's design pairs.
LOG_ODDS_SLOPE, LOG_ODDS_INTERCEPT = 1.6, -0.5
_LOG2_SCALE_RANGE = (-10.0, 3.0)


class LogitScale(nn.Module):
    """Multiplies logits by `scale`, an inverse temperature. It does not change the order of the classes."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self.scale


def fit_confidence_scale(logits: Tensor, mean_confidence: float) -> float:
    """Return the scale of `logits` [N, K] at which the largest probability has the mean `mean_confidence`."""
    low, high = _LOG2_SCALE_RANGE
    for _ in range(20):  # The confidence is monotone in the scale.
        middle = (low + high) / 2
        is_too_low = (2**middle * logits).softmax(1).amax(1).mean() < min(mean_confidence, MAX_EXPECTED_ACCURACY)
        low, high = (middle, high) if is_too_low else (low, middle)
    return math.exp2(high)


def calibrate_probabilities(probabilities: Tensor) -> Tensor:
    """Return a label-free teacher's `probabilities` [N, K] at the temperature where confidence estimates accuracy."""
    log_odds = probabilities.amax(1).mean().cpu().double().clamp(max=1).logit()
    accuracy = (LOG_ODDS_SLOPE * log_odds + LOG_ODDS_INTERCEPT).sigmoid()
    logits = probabilities.clamp(min=1e-12).log()
    return (fit_confidence_scale(logits, float(accuracy)) * logits).softmax(1)


def estimate_from_teacher(predicted: Tensor, teacher_labels: Tensor) -> tuple[float, float]:
    """Return the expected accuracy of `predicted` [N], and by how much the teacher's own predictions exceed it.

    `teacher_labels` [N, S] are the teacher's calibrated probabilities, from `quantize_probabilities`.
    """
    accuracy, teacher_accuracy = (
        float((teacher_labels == labels[:, None]).double().mean())
        for labels in (predicted, teacher_labels.mode(1).values)
    )
    return accuracy, teacher_accuracy - accuracy


def estimate_from_baseline(predicted: Tensor, baseline_logits: Tensor) -> float:
    """Return the expected accuracy of an adapted model's `predicted` [N], in an ensemble with the source-only model.

    Entropy minimisation saturates the adapted model's probabilities, so `baseline_logits` supply its confidence.
    """
    probabilities = baseline_logits.softmax(1)
    return float((probabilities.amax(1) + probabilities[torch.arange(len(predicted)), predicted]).mean() / 2)


def compute_accuracy_range(accuracy: float) -> tuple[float, float]:
    """Return a plausible range around `accuracy`, a fraction that was estimated without labels."""
    return max(accuracy - RANGE_HALF_WIDTH, 0.0), min(accuracy + RANGE_HALF_WIDTH, 1.0)


def compute_prior_bounds(predictions: Tensor, class_count: int) -> Tensor:
    """Return [2, K]: the fractions of rows that all, and that any, of `predictions` [H, N] give each class."""
    ordered = predictions.sort(0).values
    is_first_occurrence = ordered.diff(dim=0, prepend=ordered[:1] - 1) > 0
    selections = ordered[0, ordered[0] == ordered[-1]], ordered[is_first_occurrence]
    return torch.stack([labels.bincount(minlength=class_count) for labels in selections]) / predictions.shape[1]
