"""The evaluator and the label-free metrics."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastda.training import evaluation
from fastda.training.evaluation import compute_label_free_metrics, has_collapsed


@given(st.lists(st.integers(1, 40), min_size=2, max_size=8))
def test_label_free_metrics_are_one_for_one_hot_predictions_under_any_prior(counts):
    one_hot = torch.eye(len(counts)).repeat_interleave(torch.tensor(counts), 0)
    metrics = compute_label_free_metrics(one_hot[None])
    assert (metrics["information"], metrics["nuclear_norm"]) == pytest.approx((1, 1))


def test_has_collapsed_detects_single_class_predictions():
    diverse, collapsed = torch.eye(4).repeat(5, 1), torch.eye(4)[[0] * 20]
    metrics = compute_label_free_metrics(torch.stack([diverse, collapsed]))
    expected = {"information": 1, "nuclear_norm": 1, "class_balance": 1, "largest_class_share": 25, "agreement": 25}
    assert metrics == pytest.approx(expected) and not has_collapsed(metrics)
    assert (
        has_collapsed(compute_label_free_metrics(collapsed[None]))
        and compute_label_free_metrics(collapsed[None])["information"] == 0
    )


@pytest.mark.slow
def test_metrics_are_independent_of_probability_memory_limit(train_run, monkeypatch):
    expected = train_run("one_batch", fall_back=False).summary
    monkeypatch.setattr(evaluation, "MAX_PROBABILITY_COUNT", 30)
    actual = train_run("streamed", fall_back=False).summary
    for name in ("target_accuracy", "agreement", "information", "class_balance"):
        assert actual[name] == pytest.approx(expected[name], abs=1e-5)
