"""Calibrates a finished run's model for the target, and estimates its accuracy and the target's class prior there."""

import functools
from typing import Literal, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from fastda.adaptation import calibration
from fastda.adaptation.distillation import BLOCK_ROWS
from fastda.labelling.cross_fitting import CrossFit
from fastda.labelling.estimation import compute_interval
from fastda.labelling.random_sample import LabelledSample
from fastda.storage.checkpoint import Calibration, Checkpoint
from fastda.training.engine_factory import EngineFactory
from fastda.training.evaluation import MAX_PROBABILITY_COUNT, compute_outputs


class ExpectedAccuracy(TypedDict):
    """An estimate of the accuracy on the target that reads no evaluation label. The numbers are percentages."""

    accuracy: float
    low: float
    high: float
    basis: Literal["ensemble", "labels"]  # a heuristic range, or a cross-fitted 95% interval from a random sample


class Assessment(NamedTuple):
    calibration: Calibration
    expected_accuracy: ExpectedAccuracy
    prior_bounds: Tensor  # [2, K]: the lowest and the highest plausible frequency of each class in the target


def assess_model(factory: EngineFactory, checkpoint: Checkpoint) -> Assessment | None:
    """Assess the predictor of `checkpoint`. Return None if it has neither a teacher nor a source-only model."""
    artifacts, task, class_count = checkpoint["groundwork"], factory.task, len(factory.task.classes)
    soft_targets, max_row_count = artifacts["guess"], min(BLOCK_ROWS, max(MAX_PROBABILITY_COUNT // class_count, 256))
    if has_teacher := "calibration_rows" in soft_targets:
        samples = task.target.without_labels().subset(soft_targets["calibration_rows"][:max_row_count].numpy())
    elif artifacts["baseline"]:
        samples = task.target.without_labels().sample(max_row_count)
    else:
        return None
    logits = compute_outputs(factory, factory.load_classifier(checkpoint["predictor"]["weights"]), samples)
    predicted, gap = logits.argmax(1), 0.0
    if has_teacher:
        accuracy, gap = calibration.estimate_from_teacher(predicted, soft_targets["calibration_labels"][:max_row_count])
        (low, high), prior_bounds = calibration.compute_accuracy_range(accuracy), soft_targets["prior_bounds"]
    else:
        baseline_logits = compute_outputs(factory, factory.load_classifier(artifacts["baseline"]), samples)
        accuracy = calibration.estimate_from_baseline(predicted, baseline_logits)
        low, high = calibration.compute_accuracy_range(accuracy)
        changed_fraction = float((predicted != baseline_logits.argmax(1)).double().mean())
        high = min(high + changed_fraction / 2, 1.0)  # the estimate counts a change as half an error; it may be none
        prior_bounds = calibration.compute_prior_bounds(
            torch.stack([predicted, baseline_logits.argmax(1)]), class_count
        )
    scale = calibration.fit_confidence_scale(logits, accuracy)
    assessment = Assessment(
        Calibration(logit_scale=scale, distillation_gap=gap),
        ExpectedAccuracy(accuracy=100 * accuracy, low=100 * low, high=100 * high, basis="ensemble"),
        prior_bounds,
    )
    return _apply_random_sample(assessment, checkpoint)


def _apply_random_sample(assessment: Assessment, checkpoint: Checkpoint) -> Assessment:
    """Replace the estimates of `assessment` with 95% intervals if the labels of a random sample trained the run."""
    predictor = checkpoint["predictor"] | {"calibration": assessment.calibration}
    annotations, cross_fit = checkpoint["annotations"], CrossFit.from_checkpoint(checkpoint | {"predictor": predictor})
    if not (annotations and cross_fit):
        return assessment
    rows, labels = (annotations[key][: annotations["sample_size"]].numpy() for key in ("rows", "labels"))
    sample = LabelledSample(rows, labels, annotations["skipped_count"])
    if not (estimate := cross_fit.estimate_accuracy(sample)):
        return assessment
    size = annotations["population"]["size"] - len(annotations["initial_rows"])
    get_interval = functools.cache(lambda count: compute_interval(count, sample.size, size, sample.skipped_count))
    counts = np.bincount(labels[labels >= 0], minlength=len(checkpoint["classes"])).tolist()
    return assessment._replace(
        expected_accuracy=ExpectedAccuracy(
            accuracy=estimate.accuracy, low=estimate.low, high=estimate.high, basis="labels"
        ),
        prior_bounds=torch.tensor(list(map(get_interval, counts))).T / size,
    )
