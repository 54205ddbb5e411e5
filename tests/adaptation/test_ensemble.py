"""The teacher, its hypotheses and its soft targets."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from fastda.adaptation import classifiers, distillation
from fastda.adaptation.distillation import LABELS_PER_ROW, compute_soft_targets, quantize_probabilities
from fastda.adaptation.ensemble import LabelledFeatures, fit_teacher
from fastda.adaptation.normalization import MomentMatcher
from tests.support.clusters import CLASS_COUNT, CLASS_MEANS, FEATURE_SIZE, create_cluster_tensors

SOURCE = LabelledFeatures(*create_cluster_tensors([20] * CLASS_COUNT, 1))
SINGLE_VIEW = {"": range(FEATURE_SIZE)}


def compute_accuracy(scores, labels):
    return float((scores.argmax(1) == labels).float().mean())


def get_weights(teacher):
    return {(h.name, h.view_name): w for h, w in zip(teacher.hypotheses, teacher.compute_weights(), strict=True)}


def test_linear_probe_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(classifiers, "PENALTIES", (0.1,))
    features, labels = create_cluster_tensors([30, 10, 20], 1)
    features = features[:, :8] - (1 / (3 * labels.bincount()[labels])) @ features[:, :8]
    reference = LogisticRegression(alpha=0.1 * 60, class_weight="balanced", tol=1e-8, fit_intercept=False)
    design = np.c_[features, np.ones(60)]
    expected = torch.tensor(reference.fit(design, labels).predict_proba(design)).float()
    actual = classifiers.fit_linear_probe(features, labels).compute_logits(features).softmax(1)
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("fit_classifier", [classifiers.fit_linear_probe, classifiers.fit_kernel_ridge])
def test_skill_is_measured_on_held_out_rows(fit_classifier):
    assert fit_classifier(*SOURCE).skill > 0.95
    assert fit_classifier(SOURCE.features, torch.arange(len(SOURCE.labels)) % 2).skill < 0.2


def test_moment_matching_inverts_gain_and_offset_under_label_shift():
    target, _ = create_cluster_tensors([10, 300, *[10] * 6], 2)
    probe = classifiers.fit_linear_probe(*SOURCE)
    matched = MomentMatcher(*SOURCE).match_moments(1.5 * target + 0.3, probe.compute_logits)
    separately_standardized = (target - target.mean(0)) / target.std(0) * SOURCE.features.std(0) + SOURCE.features.mean(
        0
    )
    assert (matched - target).square().mean() < 0.2 * (separately_standardized - target).square().mean()


def test_teacher_ignores_uninformative_view():
    torch.manual_seed(0)
    target, labels = create_cluster_tensors([20] * CLASS_COUNT, 2, gap=0.5)
    source_features, target = (torch.cat([x, torch.randn(len(x), 16)], 1) for x in (SOURCE.features, target))
    views = {"signal": range(FEATURE_SIZE), "noise": range(FEATURE_SIZE, FEATURE_SIZE + 16)}
    teacher = fit_teacher(SOURCE._replace(features=source_features), target, views, {})
    assert sum(weight for (_, view), weight in get_weights(teacher).items() if view == "noise") < 0.02
    assert compute_accuracy(teacher.predict(target)[0], labels) > 0.98


def test_class_names_are_weighted_by_their_skill_on_the_source():
    target, _ = create_cluster_tensors([5] * CLASS_COUNT, 2)
    embeddings = torch.tensor(CLASS_MEANS[:CLASS_COUNT]).float()
    meaningful, meaningless = (
        get_weights(fit_teacher(SOURCE, target, SINGLE_VIEW, {"": names}))["class_names", ""]
        for names in (embeddings, embeddings.roll(1, 0))
    )
    assert meaningful > 0.4 and meaningless < 0.01


@pytest.mark.slow
@settings(max_examples=30, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=12), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_teacher_returns_probabilities_for_degenerate_inputs(labels, target_count, size, is_constant):
    torch.manual_seed(0)
    source, target = (torch.randn(count, size) * (not is_constant) for count in (len(labels), target_count))
    teacher = fit_teacher(LabelledFeatures(source, torch.tensor(labels)), target, {"": range(size)}, {})
    torch.testing.assert_close(teacher.predict(target)[0].sum(1), torch.ones(target_count))
    assert set(compute_soft_targets(teacher, target, 5)[0]["labels"].flatten().tolist()) <= set(labels)


@given(st.integers(1, 40), st.integers(0, 99))
def test_quantized_labels_approximate_probabilities(class_count, seed):
    torch.manual_seed(seed)
    probabilities = (3 * torch.randn(5, class_count)).softmax(1)
    frequencies = torch.eye(class_count)[quantize_probabilities(probabilities)].mean(1)
    assert (frequencies - probabilities).abs().max() <= 1 / LABELS_PER_ROW + 1e-6


def test_soft_targets_cover_every_row_of_a_sorted_target_in_blocks(monkeypatch):
    monkeypatch.setattr(distillation, "BLOCK_ROWS", 150)
    target, labels = create_cluster_tensors([50] * CLASS_COUNT, 2, gap=1.0)
    soft_targets, reports = compute_soft_targets(fit_teacher(SOURCE, target, SINGLE_VIEW, {}), target, CLASS_COUNT)
    assert soft_targets["rows"].tolist() == list(range(400))
    assert (soft_targets["labels"].mode(1).values == labels).float().mean() > 0.97
    agreement = {report["name"]: report["agreement"] for report in reports}
    assert agreement["quantile_kernel"] < 90 < agreement["matched_linear_probe"]
    assert sum(report["weight"] for report in reports) == pytest.approx(100)
