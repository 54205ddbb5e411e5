"""The calibrated confidence, the expected accuracy and the verdict of a run."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastda
from fastda.adaptation.calibration import (
    calibrate_probabilities,
    compute_prior_bounds,
    estimate_from_baseline,
    fit_confidence_scale,
)
from fastda.export import ExportedClassifier
from tests.support.clusters import CLASS_COUNT, create_clusters


@settings(max_examples=20, deadline=None)
@given(st.floats(0.3, 0.95), st.floats(3, 100))
def test_scale_gives_the_requested_mean_confidence(mean_confidence, magnitude):
    logits = magnitude * torch.randn(50, 5, generator=torch.Generator().manual_seed(0))
    scaled = fit_confidence_scale(logits, mean_confidence) * logits
    assert scaled.softmax(1).amax(1).mean() == pytest.approx(mean_confidence, abs=1e-3)


@pytest.mark.parametrize(("confidence", "expected"), [(0.5, 0.378), (0.9, 0.953), (1.0, 0.99)])
def test_calibration_spreads_the_mean_confidence_and_keeps_the_classes(confidence, expected):
    probabilities = torch.eye(4) * confidence + (1 - torch.eye(4)) * (1 - confidence) / 3
    confidences, labels = calibrate_probabilities(probabilities).max(1)
    assert confidences.mean() == pytest.approx(expected, abs=1e-3) and labels.tolist() == [0, 1, 2, 3]


def test_disagreement_with_the_baseline_lowers_the_estimate():
    baseline_logits = torch.tensor([[0.9, 0.1], [0.2, 0.8]]).log()
    assert estimate_from_baseline(torch.tensor([0, 1]), baseline_logits) == pytest.approx(0.85)
    assert estimate_from_baseline(torch.tensor([1, 0]), baseline_logits) == pytest.approx(0.5)


@given(st.integers(1, 4), st.integers(1, 20), st.integers(0, 100))
def test_prior_bounds_are_the_intersection_and_union_of_the_predictions(member_count, row_count, seed):
    predictions = torch.randint(3, (member_count, row_count), generator=torch.Generator().manual_seed(seed))
    one_hot = torch.eye(4)[predictions]
    torch.testing.assert_close(compute_prior_bounds(predictions, 4), torch.stack(one_hot.aminmax(dim=0)).mean(1))


@pytest.mark.slow
@pytest.mark.parametrize("signal", [1.0, 0.1])
def test_confidence_and_verdict_follow_the_accuracy(signal, train_on_clusters):
    target = create_clusters([30] * CLASS_COUNT, 2)
    noise = np.random.default_rng(3).normal(size=target["features"].shape)
    features = (signal * target["features"] + (1 - signal) * noise).astype("f4")
    result = train_on_clusters({"features": features}, steps=80)
    model, summary, is_poor = fastda.load(result), result.summary, signal < 1
    confidence, predicted = (probabilities := model.probabilities(features)).max(1)
    assert (np.mean(predicted.numpy() == target["labels"]) < 0.5) == is_poor == bool(summary["signs_of_failure"])
    assert summary["verdict"]["trust"].startswith("do not trust" if is_poor else "unconfirmed")
    expected = summary["expected_accuracy"]
    assert expected["low"] < expected["accuracy"] < expected["high"] and expected["basis"] == "ensemble"
    assert 100 * confidence.mean() == pytest.approx(min(expected["accuracy"], 99), abs=0.1)
    assert all(low <= summary["class_shares"][k] <= high for k, (low, high) in summary["class_share_ranges"].items())
    assert model.logit_scale.scale != 1 == fastda.load(result, baseline=True).logit_scale.scale
    for actual in (ExportedClassifier(model)(torch.tensor(features)), model(torch.tensor(features)).softmax(1)):
        torch.testing.assert_close(actual, probabilities)


def test_run_without_an_ensemble_has_no_estimate(train_on_clusters):
    summary = train_on_clusters(create_clusters([5] * CLASS_COUNT, 2), "source_only", steps=2).summary
    assert summary["expected_accuracy"] is None and "not calibrated" in summary["verdict"]["accuracy"]
