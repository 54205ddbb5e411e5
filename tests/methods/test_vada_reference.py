"""Compares the engine's training steps with the implementations in reference_vada.py."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastda.training.synthetic import build_synthetic_engine
from tests.methods.reference_vada import ReferenceTrainer, get_running_statistics
from tests.support.tiers import mark_extended

CLASSES = 5
TINY = {"width": 4, "image_size": 8, "batch_size": 4}
# large enough for every term to exceed the tolerance
LARGE_WEIGHTS = {"lambda_d": 0.3, "lambda_ce": 0.2, "lambda_sv": 0.7}
CODA_WEIGHTS = LARGE_WEIGHTS | {"lambda_p": 0.4, "lambda_div": 0.1}
METHOD_SETTINGS = {
    "source_only": {},
    "vada": LARGE_WEIGHTS,
    "coda": CODA_WEIGHTS,
    "coda_bn": CODA_WEIGHTS,
    "coda_sh": CODA_WEIGHTS,
    "dirt_t": {"hypotheses": 2, "beta": 0.3, "lambda_ce": 0.2, "teacher_every": 2},
}


def assert_close(actual, expected_tensors, tolerance):
    for i, (a, b) in enumerate(zip(actual, expected_tensors, strict=True)):
        assert (a.double() - b).norm() <= tolerance * (b.norm() + 1e-2), f"tensor {i} of shape {list(b.shape)}"


def assert_matches_reference(method, options, device, dtype, steps, tolerance):
    engine = build_synthetic_engine(method, device, dtype, CLASSES, **TINY | options)
    with torch.no_grad():  # perturb the symmetric initial weights, so that swapped hypotheses are detected
        for optimizer in engine.optimizers:
            optimizer.weights += 0.1 * torch.randn_like(optimizer.weights)
            optimizer.ema_weights.copy_(optimizer.weights)
    reference = ReferenceTrainer(engine, CLASSES)
    for _ in range(steps):
        previous_weights = [p.detach().clone() for p in reference.modules.parameters()]
        expected = reference.step()
        engine.step()
        assert engine.get_losses() == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
        grads = [p.grad for p in reference.modules.parameters()]
        assert_close([g for o in engine.optimizers for g in o.grad_views], grads, tolerance)
        assert_close(
            get_running_statistics(engine.method.network), get_running_statistics(reference.networks), tolerance
        )
        # Adam amplifies rounding error to a full step, so compare only weights whose gradient exceeds 1e-4.
        for buffer, expected_tensors in (
            ("weights", reference.modules.parameters()),
            ("ema_weights", reference.average),
        ):
            actual_tensors = [view for o in engine.optimizers for view in o.flat.get_views(getattr(o, buffer))]
            updates = [
                [
                    (new.detach() - old) * (g.abs() > 1e-4)
                    for new, old, g in zip(parameters, previous_weights, grads, strict=True)
                ]
                for parameters in (actual_tensors, expected_tensors)
            ]
            assert_close(*updates, tolerance)
            assert sum(update.abs().sum() for update in updates[1]) > 0.01


@pytest.mark.parametrize("method", METHOD_SETTINGS)
def test_three_steps_match_reference_in_float64(method, device, monkeypatch):
    monkeypatch.setenv("FASTDA_KERNELS", "torch")
    assert_matches_reference(method, METHOD_SETTINGS[method], device, torch.float64, steps=3, tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", mark_extended(METHOD_SETTINGS, ["vada", "coda", "coda_sh"]))  # variants of coda_bn
def test_one_step_matches_reference_in_fp32(method, backend, device):
    assert_matches_reference(method, METHOD_SETTINGS[method], device, torch.float32, steps=1, tolerance=2e-3)


@pytest.mark.slow
@pytest.mark.extended
def test_stacked_triton_convolution_matches_reference_at_odd_sizes(triton_backend, device):
    options = CODA_WEIGHTS | {
        "stack": True,
        "conv": "triton",
        "width": 5,
        "image_size": 11,
        "batch_size": 3,
        "lambda_sv": 0,
    }
    assert_matches_reference("coda_bn", options, device, torch.float32, steps=1, tolerance=2e-3)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.sampled_from(["coda", "coda_bn", "coda_sh"]),
    st.fixed_dictionaries(
        {name: st.booleans() for name in ("stack", "reuse_stem", "share_stem", "instance_norm", "mixup")}
        | {name: st.sampled_from([weight, 0]) for name, weight in CODA_WEIGHTS.items()}
        | {
            "model": st.sampled_from(["small", "large"]),
            "hypotheses": st.sampled_from([2, 3, 1]),
            "nu": st.sampled_from([10, 1e-3]),
            "width": st.integers(3, 9),
            "image_size": st.integers(8, 13),
            "batch_size": st.integers(3, 6),
            "seed": st.integers(0, 2**32 - 1),
        }
    ),
)
def test_coda_matches_reference_for_generated_settings(device, monkeypatch, method, options):
    monkeypatch.setenv("FASTDA_KERNELS", "torch")
    torch.manual_seed(0)
    assert_matches_reference(method, options, device, torch.float64, steps=1, tolerance=1e-5)


def test_dirt_t_with_mixup_matches_reference(device, monkeypatch):
    monkeypatch.setenv("FASTDA_KERNELS", "torch")
    assert_matches_reference(
        "dirt_t", METHOD_SETTINGS["dirt_t"] | {"mixup": True}, device, torch.float64, steps=1, tolerance=1e-5
    )


@pytest.mark.parametrize(("method", "stack"), [("vada", False), ("coda", False), ("coda_bn", True), ("dirt_t", False)])
def test_self_training_term_matches_reference(method, stack, device, monkeypatch):
    monkeypatch.setenv("FASTDA_KERNELS", "torch")
    options = METHOD_SETTINGS[method] | {"lambda_fm": 0.6, "threshold": 0.25, "steps": 10, "stack": stack}
    assert_matches_reference(method, options, device, torch.float64, steps=2, tolerance=1e-5)
