"""Class-prior estimation and resampling under label shift, on synthetic images."""

import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastda
from fastda.adaptation.class_prior import ClassPriorEstimator, TeacherGuidance, shrink_prior
from fastda.engine.distributed import SINGLE_PROCESS
from fastda.errors import Interrupted
from fastda.methods import METHODS
from fastda.methods.mcc import class_confusion
from fastda.pipelines.loaders.resampling import ResamplingPool
from fastda.storage.checkpoint import read_checkpoint
from tests.support.patterns import IMBALANCED_PRIOR, UNIFORM_PRIOR, create_pattern_dataset, create_pattern_model
from tests.support.runs import find_differing_tensors

FINITE, NON_FINITE = torch.tensor(True), torch.tensor(False)


@pytest.fixture
def train_on_patterns(tmp_path_factory):
    def train(method, source=UNIFORM_PRIOR, target=UNIFORM_PRIOR, contrast=0.9, **settings):
        arguments = {
            "source": create_pattern_dataset(source, 1),
            "target": create_pattern_dataset(target, 2, contrast),
            "model": create_pattern_model,
        }
        arguments |= {"image_size": 4, "batch_size": 32, "steps": 100, "lr": 0.01}
        arguments |= {"device": "cpu", "quiet": True}
        return fastda.train(method, **arguments | {"out": tmp_path_factory.mktemp("run")} | settings)

    return train


def get_accuracy(result):
    return result.summary["target_accuracy"]


def read_prior(result):
    return read_checkpoint(result.path)["training"]["counters"].get("class_shares")


@pytest.mark.slow
def test_coda_bn_outperforms_source_only_under_covariate_shift(train_on_patterns):
    summary = train_on_patterns("coda_bn", contrast=0.4).summary
    assert summary["target_accuracy"] > max(summary["baseline_accuracy"] + 20, 90)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "settings"), [("coda_bn", {}), ("dann", {"adversary_width": 16}), ("mcc", {})])
def test_imbalanced_target_loses_accuracy_only_without_protection(method, settings, train_on_patterns):
    adapted = train_on_patterns(method, target=IMBALANCED_PRIOR, fall_back=False, **settings)
    baseline = adapted.summary["baseline_accuracy"]
    assert get_accuracy(adapted) > baseline - 2
    assert read_prior(adapted).tolist() == pytest.approx(IMBALANCED_PRIOR, abs=0.07)
    unprotected = train_on_patterns(method, target=IMBALANCED_PRIOR, estimate_shares=False, baseline=False, **settings)
    assert get_accuracy(unprotected) < baseline - 8 and read_prior(unprotected) is None


@pytest.mark.slow
def test_prior_is_estimated_without_a_teacher(train_on_patterns):
    adapted = train_on_patterns("coda_bn", target=IMBALANCED_PRIOR, baseline=False, steps=200)
    assert not adapted.summary["teacher"] and read_prior(adapted).tolist() == pytest.approx(IMBALANCED_PRIOR, abs=0.07)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "tolerance"), [(UNIFORM_PRIOR, 0.05), (IMBALANCED_PRIOR, 0.1)])
def test_imbalanced_source_is_resampled_to_target_prior(target, tolerance, train_on_patterns):
    adapted = train_on_patterns("dan", source=IMBALANCED_PRIOR, target=target, fall_back=False)
    assert get_accuracy(adapted) > adapted.summary["baseline_accuracy"] - 2
    assert read_prior(adapted).tolist() == pytest.approx(target, abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["resident", "torch"])
def test_resume_is_bitwise_exact_while_resampling(loader, train_on_patterns, tmp_path):
    def interrupt_run(record):
        if record["step"] == 38:
            signal.raise_signal(signal.SIGTERM)

    settings = {"target": IMBALANCED_PRIOR, "loader": loader, "steps": 45, "log_every": 1}
    with pytest.raises(Interrupted):
        train_on_patterns("mcc", out=tmp_path, callback=interrupt_run, **settings)
    resumed = train_on_patterns(None, resume=tmp_path, out=tmp_path, **settings)
    assert read_prior(resumed)[2] > 0.5
    assert find_differing_tensors(train_on_patterns("mcc", **settings).path, resumed.path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [name for name, method_class in METHODS.items() if method_class.uses_source and method_class.uses_target]
)
def test_every_adaptation_method_updates_prior_estimate(method, train_run):
    prior = read_prior(train_run(method=method, steps=4, baseline=False))
    assert float(prior.sum()) == pytest.approx(1) and not torch.allclose(prior, torch.tensor(1 / 3))


def create_estimator(counts, samples_per_step=64, teacher=None):
    source = torch.tensor(counts) / sum(counts)
    return ClassPriorEstimator(
        ResamplingPool.from_labels(source, np.repeat(np.arange(len(counts)), counts)), samples_per_step, teacher
    )


def test_estimator_ignores_non_finite_step():
    estimator, predictions, labels = create_estimator([1, 1]), torch.tensor([[0, 1], [1, 1]]), torch.tensor([0, 1])
    estimator.step(predictions, labels, NON_FINITE, SINGLE_PROCESS)
    assert estimator.get_prior().tolist() == [0.5, 0.5]
    estimator.step(predictions, labels, FINITE, SINGLE_PROCESS)
    assert estimator.get_prior().tolist() == pytest.approx([0.475, 0.525])


def test_estimator_ignores_predictions_at_low_source_accuracy():
    estimator = create_estimator([1, 1])
    estimator.step(torch.tensor([[1, 0], [1, 1]]), torch.tensor([0, 1]), FINITE, SINGLE_PROCESS)
    assert estimator.get_prior().tolist() == [0.5, 0.5]


def test_estimate_starts_from_teacher_and_moves_halfway_to_observations():
    estimator = create_estimator([1, 1], teacher=TeacherGuidance(torch.tensor([0.8, 0.2]), 0.1, None))
    assert estimator.get_prior().tolist() == pytest.approx([0.8, 0.2])
    for _ in range(200):
        estimator.step(torch.tensor([[0, 1], [1, 1]]), torch.tensor([0, 1]), FINITE, SINGLE_PROCESS)
    assert estimator.get_prior().tolist() == pytest.approx([0.4, 0.6], abs=1e-3)


@pytest.mark.parametrize(("tolerance", "expected"), [(0, 0.9), (0.2, 0.8), (0.4, 0.5), (0.5, 0.5)])
def test_prior_is_shrunk_towards_uniform_by_tolerance(tolerance, expected):
    actual = shrink_prior(torch.tensor([0.9, 0.1]), torch.full((2,), 0.5), tolerance)
    assert actual.tolist() == pytest.approx([expected, 1 - expected])


def test_estimator_subtracts_prediction_bias_of_source():
    estimator = create_estimator([1, 1])
    estimator.step(torch.tensor([[1, 1], [1, 1]]), torch.tensor([0, 1]), FINITE, SINGLE_PROCESS)
    assert estimator.get_prior().tolist() == [0.5, 0.5]


def test_estimator_averages_observations_over_ranks():
    class FakeTwoRankContext:
        def all_reduce_mean(self, tensors):
            tensors[0].add_(torch.tensor([1.0, 0.0])).div_(2)

    estimator = create_estimator([1, 1])
    estimator.step(torch.tensor([[0, 1], [1, 1]]), torch.tensor([0, 1]), FINITE, FakeTwoRankContext())
    assert estimator.get_prior().tolist() == [0.5, 0.5]


def test_sampling_noise_with_many_classes_leaves_class_weights_at_one():
    estimator = create_estimator([1] * 20_000, 16)
    for predictions in torch.randint(20_000, (100, 2, 16)):
        estimator.step(predictions, predictions[0], FINITE, SINGLE_PROCESS)
    torch.testing.assert_close(estimator.compute_class_weights(), torch.ones(20_000))


@given(st.lists(st.tuples(st.integers(0, 50), st.floats(-0.1, 1)), min_size=1, max_size=8))
def test_class_weights_give_normalised_sampling_distribution(classes):
    counts, estimates = zip((1, 1.0), *classes, strict=True)
    estimator = create_estimator(counts)
    estimator.running_prior.copy_(torch.tensor(estimates) / sum(estimates))
    probabilities = estimator.compute_class_weights() * estimator.pool.source_prior
    assert (
        float(probabilities.sum()) == pytest.approx(1, abs=1e-5) and (probabilities[torch.tensor(counts) > 0] > 0).all()
    )
    assert estimator.compute_class_weights().isfinite().all()


def test_class_confusion_ignores_class_with_zero_prior():
    logits = torch.tensor([[30.0, 0, 0], [0, 30, 0]])
    assert class_confusion(logits, 1) == pytest.approx(1 / 3, abs=1e-4)
    assert class_confusion(logits, 1, torch.tensor([0.5, 0.5, 0])) == pytest.approx(0, abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("loader", ["resident", "torch"])
@pytest.mark.parametrize("deterministic", [True, False])
def test_resampling_is_captured_in_cuda_graph(loader, deterministic, train_on_patterns):
    settings = {"model": "small", "width": 16, "image_size": 8, "steps": 30, "target": IMBALANCED_PRIOR}
    settings |= {"baseline": True, "device": "cuda", "loader": loader, "deterministic": deterministic}
    graphed = train_on_patterns("coda_bn", **settings)
    if fallbacks := graphed.summary["execution"]["stepped_down"]:  # a dry run disables assert statements
        pytest.fail(f"the engine fell back to a slower mode: {fallbacks}")
    assert read_prior(graphed).tolist() != pytest.approx(UNIFORM_PRIOR, abs=1e-3)
    if deterministic:
        assert (
            find_differing_tensors(
                graphed.path, train_on_patterns("coda_bn", graph=False, streams=False, **settings).path
            )
            == []
        )
