"""Compares the engine's training steps with the implementations in reference_methods.py and reference_additional.py."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastda.training.synthetic import build_synthetic_engine
from tests.methods.reference_additional import AdditionalReferenceTrainer
from tests.methods.reference_methods import ReferenceTrainer
from tests.methods.reference_vada import get_running_statistics
from tests.methods.test_vada_reference import assert_close

CLASSES = 5
SGD = {"optimizer": "sgd", "lr": 0.02, "lr_decay": 10, "weight_decay": 0.01, "steps": 4, "batch_size": 4}
MODELS = {
    "small": {"model": "small", "width": 4, "image_size": 8},
    "resnet": {"model": "test_resnet", "image_size": 32, "bottleneck": 0, "head_width": 7, "lr": 1e-3},
    "bottleneck": {"model": "test_resnet", "image_size": 32, "bottleneck": 6, "head_width": 0, "lr": 1e-3},
}
# All weights are distinct, so that swapping two of them fails the comparison.
JOINT = {"lambda_dsc": 0.9, "lambda_dtc": 0.8, "lambda_dsa": 0.3, "lambda_dta": 0.4, "lambda_te": 0.5}
JOINT |= {"lambda_svat": 0.6, "lambda_tvat": 0.7, "vat_radius": 0.5, "adversary_width": 6}
DADA = JOINT | {"lambda_d": 1.3, "source_phase": 0.25}
PAPER = {"freeze_features": True, "feature_steps": 1, "mean_entropy": False}
AUTHORS_CODE = {"freeze_features": False, "feature_steps": 4, "mean_entropy": True}
BASELINES = [
    ("dann", {"trade_off": 0.7, "adversary_width": 6}),
    ("cdan", {"trade_off": 0.7, "adversary_width": 6}),
    ("cdan", {"trade_off": 0.7, "adversary_width": 6, "largest_product": 8, "entropy_weights": True}),
    ("dan", {"trade_off": 0.7}),
    ("mcc", {"trade_off": 0.7}),
    ("mdd", {"trade_off": 0.7}),
    ("mcd", {"trade_off": 0.7, "feature_steps": 2}),
    ("rca", JOINT),
]
STAGED = {"source_phase": 0.2, "steps": 5}
GENERATIVE = {"trade_off": 0.7, "decoder_width": 2}
ADDITIONAL = {
    "adabn": {},
    "mada": {"trade_off": 0.7, "adversary_width": 6},
    "gta": GENERATIVE | {"target_weight": 0.4, "noise_size": 3},
    "adda": STAGED | {"adaptation_rate": 0.6, "adversary_width": 6},
    "tat": STAGED | {"ascent_steps": 2, "ascent_rate": 3, "trade_off": 0.7, "adversary_width": 6},
    "att": STAGED | {"rounds": 2, "threshold": 0.25, "overlap_weight": 0.3, "batch_size": 12},
    "dsn": STAGED | GENERATIVE | {"reconstruction_weight": 0.4, "difference_weight": 0.9, "adversary_width": 6},
}


def assert_matches_reference(method, options, device, dtype=torch.float64, steps=2, tolerance=1e-5):
    engine = build_synthetic_engine(method, device, dtype, CLASSES, **SGD | options)
    with torch.no_grad():  # perturb the initial weights, since residual branches and heads start near zero
        for optimizer in engine.optimizers:
            optimizer.weights += 0.1 * torch.randn_like(optimizer.weights)
    reference, logged = (AdditionalReferenceTrainer if method in ADDITIONAL else ReferenceTrainer)(engine, CLASSES), []
    for _ in range(steps):
        previous_weights = [p.detach().clone() for p in reference.modules.parameters()]
        expected = reference.step()
        engine.step()
        assert engine.get_losses() == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
        assert_close(
            get_running_statistics(engine.method.network), get_running_statistics(reference.modules[:2]), tolerance
        )
        actual, expected_tensors = (
            [(new.detach() - old) / engine.config.lr for new, old in zip(parameters, previous_weights, strict=True)]
            for parameters in (reference.get_engine_weights(), reference.modules.parameters())
        )
        assert_close(actual, expected_tensors, tolerance)
        logged.append(expected)
    return logged


@pytest.mark.slow
@pytest.mark.parametrize("variant", [PAPER, AUTHORS_CODE], ids=["paper", "released"])
@pytest.mark.parametrize("model", ["small", "resnet"])
def test_dada_matches_reference_in_both_phases(model, variant, device):
    assert_matches_reference("dada", MODELS[model] | DADA | variant, device, steps=3)


@pytest.mark.slow
def test_dada_matches_reference_in_fp32(backend, device):
    assert_matches_reference("dada", MODELS["small"] | DADA | PAPER, device, torch.float32, tolerance=5e-3)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.fixed_dictionaries(
        {name: st.booleans() for name in ("freeze_features", "ssl", "reuse_stem")}
        | {
            "feature_steps": st.integers(1, 3),
            "lambda_svat": st.sampled_from([0.6, 0]),
            "batch_size": st.integers(3, 6),
            "adversary_width": st.integers(1, 9),
            "seed": st.integers(0, 2**32 - 1),
        }
    )
)
def test_dada_matches_reference_for_generated_settings(device, options):
    assert_matches_reference("dada", MODELS["small"] | DADA | {"source_phase": 0} | options, device, steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["small", "bottleneck"])
@pytest.mark.parametrize(("method", "options"), BASELINES)
def test_baseline_method_matches_reference(method, options, model, device):
    assert_matches_reference(method, MODELS[model] | options, device)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["small", "bottleneck"])
@pytest.mark.parametrize("method", ADDITIONAL)
def test_additional_method_matches_reference_in_every_phase(method, model, device):
    """Four steps reach ATT's second round."""
    logged = assert_matches_reference(
        method, MODELS[model] | ADDITIONAL[method], device, steps=4 if "steps" in ADDITIONAL[method] else 2
    )
    if method == "att":
        assert any(0 < terms["labelled_share"] < 1 for terms in logged[1:])
