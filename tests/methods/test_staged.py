"""Methods with two phases or auxiliary modules: resuming, unusual input shapes, and unsupported models."""

import numpy as np
import pytest
import torch
from torch import nn

import fastda
from fastda.errors import UserError
from fastda.methods import METHODS
from fastda.methods.staged import TwoPhaseMethod
from fastda.storage.checkpoint import read_checkpoint
from fastda.training.synthetic import build_synthetic_engine
from tests.engine.test_graph_capture import TINY
from tests.support.runs import find_differing_tensors
from tests.support.tracing import assert_capturable

METHOD_NAMES = ("adda", "mada", "tat", "att", "dsn", "gta")
STAGED = [name for name in METHOD_NAMES if issubclass(METHODS[name], TwoPhaseMethod)]


@pytest.fixture
def train_run(tmp_path):
    def run_training(method, name="run", shape=(8, 8, 3), **settings):
        rng, data = np.random.default_rng(0), {}
        for role in ("source", "target"):
            inputs = {"images": rng.integers(256, size=(12, *shape), dtype=np.uint8)}
            data[role] = tmp_path / f"{role}.npz"
            np.savez(
                data[role], **inputs if shape[1:] else {"features": rng.normal(size=(12, *shape))}, labels=[0, 1, 2] * 4
            )
        defaults = {"width": 4, "batch_size": 4, "steps": 2, "baseline": False, "device": "cpu", "quiet": True}
        return fastda.train(method, out=tmp_path / name, **data | defaults | settings)

    return run_training


@pytest.mark.slow
@pytest.mark.parametrize("method", METHOD_NAMES)
def test_resume_around_phase_change_is_bitwise_identical(method, train_run, tmp_path):
    def make_interrupt_settings(step):
        def interrupt_run(record):
            if record["step"] > step:  # a step is logged before its checkpoint is saved
                raise InterruptedError

        return {"callback": interrupt_run}

    settings = {"steps": 8, "log_every": 1, "checkpoint_every": 1, "image_size": 8}
    settings |= {"source_phase": 3 / 8} if method in STAGED else {}
    settings |= {"rounds": 1, "threshold": 0.3} if method == "att" else {}  # ATT's snapshot must be restored on resume
    uninterrupted, resumed_directory = train_run(method, "uninterrupted", **settings), tmp_path / "resumed"
    with pytest.raises(InterruptedError):
        train_run(method, "resumed", **settings | make_interrupt_settings(2))
    for step in (3, 4):
        with pytest.raises(InterruptedError):
            fastda.train(resume=resumed_directory, quiet=True, **make_interrupt_settings(step))
        assert read_checkpoint(resumed_directory)["training"]["step"] == step
    fastda.train(resume=resumed_directory, quiet=True)
    assert find_differing_tensors(uninterrupted.path, resumed_directory) == []


def test_tat_predictor_uses_final_feature_weights_instead_of_ema(train_run):
    checkpoint = read_checkpoint(train_run("tat", steps=6, source_phase=0.5).path)
    training_weights, predictor_weights = checkpoint["training"]["weights"], checkpoint["predictor"]["weights"]
    assert predictor_weights["features.1.weight"].equal(training_weights["network.members.0.features.1.weight"])
    assert not predictor_weights["head.0.weight"].equal(training_weights["network.members.0.head.0.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("method", STAGED)
def test_both_phases_support_graph_capture(method, triton_backend):
    assert_capturable(build_synthetic_engine(method, dtype=torch.bfloat16, source_phase=0.25, **TINY))


@pytest.mark.parametrize("method", ["dsn", "gta"])
@pytest.mark.parametrize("shape", [(9, 14, 3), (5,)])
def test_generative_modules_accept_any_shape_and_are_excluded_from_predictor(method, shape, train_run):
    runs = [train_run(name, name, shape) for name in (method, "source_only")]
    actual_weights, source_only_weights = (
        read_checkpoint(run_training.path)["predictor"]["weights"] for run_training in runs
    )
    assert actual_weights.keys() == source_only_weights.keys() and runs[0].summary["skipped_steps"] == 0


def test_adabn_matches_dann_with_zero_trade_off():
    adabn, dann = build_synthetic_engine("adabn", **TINY), build_synthetic_engine("dann", trade_off=0, **TINY)
    for engine in (adabn, dann) * 3:
        engine.step()
    torch.testing.assert_close(adabn.method.network.state_dict(), dann.method.network.state_dict())


def test_tat_on_vectors_perturbs_inputs_and_trains_all_layers(train_run):
    checkpoint = read_checkpoint(train_run("tat", shape=(5,), width=7).path)["training"]
    assert checkpoint["weights"]["discriminator.0.weight"].shape[1] == 5
    assert checkpoint["counters"]["F.0"] == 2 and "G.0" not in checkpoint["counters"]


@pytest.mark.parametrize("method", ["mada", "dsn", "gta", "att"])
def test_model_without_adaptable_parameters_is_rejected_before_training(method, train_run, tmp_path, monkeypatch):
    monkeypatch.setattr("fastda.engine.step.Engine.step", lambda _: pytest.fail("Engine.step was called"))
    layer = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    model = (layer, nn.Identity()) if method == "att" else (layer.requires_grad_(False), nn.Linear(3, 3))
    with pytest.raises(UserError, match=f"^method={method} .* no trainable"):
        train_run(method, model=model, width=None, image_size=8, baseline=True)
    assert not (tmp_path / "run").exists()
