"""The self-test before each phase's first step, with injected faults."""

import json
import math
import re
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fastda
from fastda.cli.doctor import doctor
from fastda.engine import optimizers, step
from fastda.engine.distributed import join_process_group
from fastda.engine.graph import CaptureError
from fastda.engine.self_test import runner
from fastda.engine.self_test.comparison import find_mismatch, sample_tensors
from fastda.engine.self_test.engine import force_self_test
from fastda.errors import UserError
from fastda.kernels import audit, backend, conv
from fastda.kernels.losses.entropy import ENTROPY
from fastda.kernels.norm import backward as norm_backward
from fastda.kernels.norm import norm_act
from fastda.kernels.norm import reference as norm_reference
from fastda.methods import Term
from fastda.methods.source_only import SourceOnly
from fastda.models.passes import Pass
from fastda.training.synthetic import build_synthetic_engine
from tests.engine.fakes import (
    TINY,
    FakeStreamMapper,
    are_kernels_enabled,
    build_fake_gpu_engine,
    get_fallbacks,
    patch_result,
)
from tests.support.runs import find_differing_tensors
from tests.support.torchrun import run_torchrun

KERNELS, GRAPH = ["the Triton kernels"], ["the CUDA graph"]


@pytest.fixture(autouse=True)
def _limit_perturbations(monkeypatch):
    monkeypatch.setattr(runner, "MAX_PERTURBATIONS", 3)


def inject_gradient_fault(monkeypatch, condition=are_kernels_enabled):
    patch_result(
        monkeypatch, norm_reference, "backward", lambda r: (r[0], None if r[1] is None else -r[1], *r[2:]), condition
    )


def inject_statistic_fault(monkeypatch):
    scales = torch.tensor([1, 1.1, 1]).view(3, 1, 1)  # scales the variance, which affects only the running statistics
    patch_result(monkeypatch, norm_reference, "forward", lambda r: (r[0], r[1] * scales, r[2]))


def inject_optimizer_fault(monkeypatch):
    adam = optimizers.adam_step
    monkeypatch.setattr(
        optimizers, "adam_step", lambda *a, lr, **k: adam(*a, lr=lr * (1 + 0.05 * are_kernels_enabled()), **k)
    )


def inject_compiler_error(monkeypatch):
    def raise_error(result):
        raise backend.KernelError("Triton cannot run _norm: Failed to find C compiler.\nMore lines")

    patch_result(monkeypatch, norm_reference, "forward", raise_error)


@pytest.mark.parametrize(
    ("inject_fault", "reason"),
    [
        (inject_gradient_fault, "gradient|momentum|update"),
        (inject_statistic_fault, "running_var"),
        (inject_optimizer_fault, "optimiser"),
        (inject_compiler_error, "C compiler$"),
    ],
)
@pytest.mark.slow
def test_kernel_fault_disables_kernels_and_keeps_graph(monkeypatch, caplog, inject_fault, reason):
    engine = build_fake_gpu_engine(monkeypatch, "source_only")
    reference = build_synthetic_engine("source_only", dtype=torch.bfloat16, **TINY)
    inject_fault(monkeypatch)
    for _ in range(2):
        engine.step()
        with backend.force_reference():
            reference.step()
    assert get_fallbacks(engine)[0] == KERNELS and re.search(reason, get_fallbacks(engine)[1])
    report = json.loads(json.dumps(engine.get_execution_report()))
    assert (report["graph"], report["streams"], report["kernels"]) == (True, True, "torch")
    assert len(caplog.messages) == 1 and "\n" not in caplog.messages[0]
    torch.testing.assert_close(engine.get_state_tensors(), reference.get_state_tensors(), rtol=0, atol=0)


def test_convolution_fault_disables_only_convolution(monkeypatch):
    engine = build_fake_gpu_engine(monkeypatch, "source_only")
    patch_result(monkeypatch, conv.conv_library, "forward", lambda y: y.roll(1, 3), lambda: conv._mode != "cudnn")
    engine.step()
    assert get_fallbacks(engine)[0] == ["the Triton convolution"]


@pytest.mark.slow
def test_stream_race_disables_only_streams(monkeypatch):
    engine = build_fake_gpu_engine(monkeypatch, "coda")
    patch_result(monkeypatch, FakeStreamMapper, "map", lambda results: [results[0]] * len(results), lambda: True)
    engine.step()
    assert get_fallbacks(engine)[0] == ["streams"] and engine.uses_graph


@pytest.mark.parametrize("stale", ["noise", "batch"])
@pytest.mark.slow
def test_stale_rng_state_is_detected_on_second_replay(monkeypatch, stale):
    engine = build_fake_gpu_engine(monkeypatch, "source_only")

    def fake_capture(run, state):
        stale_state, draw, batch = (
            engine.rng_state.clone(),
            Pass.get_random_stream,
            engine.loader.draw(engine.rng_state),
        )

        def replay():
            with monkeypatch.context() as patch:
                if stale == "noise":
                    patch.setattr(Pass, "get_random_stream", lambda *args: draw(*args)._replace(state=stale_state))
                else:
                    patch.setattr(engine.loader, "draw", lambda state: batch)
                run()

        return replay

    monkeypatch.setattr(step, "capture_step", fake_capture)
    engine.step()
    assert get_fallbacks(engine)[0] == GRAPH and "trial step 2" in get_fallbacks(engine)[1]


def test_capture_error_falls_back_to_eager(monkeypatch):
    def fake_capture(run, state):
        run()
        raise CaptureError("the step cannot be captured")

    engine = build_fake_gpu_engine(monkeypatch, "source_only")
    monkeypatch.setattr(step, "capture_step", fake_capture)
    engine.step()
    assert get_fallbacks(engine) == (GRAPH, "the step cannot be captured") and int(engine.applied_step_count) == 1


@pytest.mark.slow
def test_self_test_runs_in_each_phase(monkeypatch):
    engine = build_fake_gpu_engine(monkeypatch, "dada", steps=10, feature_steps=1)
    inject_gradient_fault(monkeypatch, lambda: are_kernels_enabled() and engine.phase == 1)
    engine.step()
    assert engine.needs_self_test and not get_fallbacks(engine)[0]
    engine.step()
    assert [(c["step"], c["without"]) for c in engine.get_execution_report()["stepped_down"]] == [(1, KERNELS)]


@pytest.mark.slow
def test_fp16_self_test_lowers_loss_scale_temporarily(monkeypatch):
    engine = build_fake_gpu_engine(monkeypatch, "source_only", torch.float16, width=4)
    engine.loss_scale.value.fill_(2.0**24)
    inject_gradient_fault(monkeypatch)
    engine.step()
    assert get_fallbacks(engine)[0] == KERNELS and engine.loss_scale.value == 2.0**23


class NanFirstStep(SourceOnly):
    def step(self, batch, run):
        for update in super().step(batch, run):
            yield {"all": [Term(t.name, torch.where(run.progress == 0, math.nan, t.value)) for t in update["all"]]}


def test_non_finite_step_defers_self_test(monkeypatch):
    engine = build_fake_gpu_engine(monkeypatch, NanFirstStep)
    engine.step()
    assert engine.needs_self_test and engine.get_execution_report()["checked_against"] is None
    engine.step()
    assert not engine.needs_self_test and engine.uses_graph and int(engine.applied_step_count) == 1


def test_graph_is_tested_when_reference_runs_out_of_memory(monkeypatch, caplog):
    def raise_error(result):
        raise torch.OutOfMemoryError

    engine = build_fake_gpu_engine(monkeypatch, "source_only")
    patch_result(monkeypatch, norm_reference, "forward", raise_error, lambda: not are_kernels_enabled())
    engine.step()
    assert (
        engine.get_execution_report()["checked_against"] == "the same kernels, run eagerly"
        and "unchecked" in caplog.text
    )
    assert engine.uses_graph


def test_no_op_reference_step_raises_user_error(monkeypatch):
    engine = build_fake_gpu_engine(monkeypatch, "source_only")
    monkeypatch.setattr(engine, "compute_step", lambda: None)
    with pytest.raises(UserError, match="even in eager PyTorch"):
        engine.step()


@pytest.mark.slow
def test_self_test_does_not_change_training_result(train_run):
    """Covers a streaming loader, third-party dropout, two phases and several updates per step."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.Dropout()), nn.Linear(8, 3)
    settings = {"method": "dada", "model": model, "width": None, "loader": "torch", "source_phase": 0.5, "steps": 4}
    with force_self_test() as engines:
        checked = train_run("checked", **settings)
    assert engines[-1].get_execution_report()["checked_against"] == "the PyTorch forms"
    assert find_differing_tensors(checked.path, train_run("plain", **settings).path) == []


@pytest.mark.parametrize("method", [*fastda.methods.METHODS, "coda_bn on user images"])
@pytest.mark.slow
def test_rounding_error_passes_self_test(monkeypatch, method):
    """The fake norm kernel computes in fp32 and rounds once, as the real kernel does."""
    forward = norm_reference.forward

    def forward_rounding_once(x, weight, bias, residual, moments, plan):
        if not are_kernels_enabled():
            return forward(x, weight, bias, residual, moments, plan)
        y, stats, saved = forward(x.float(), weight, bias, residual, moments, plan)
        return y.to(x.dtype), stats, [k.to(x.dtype) if k is not None and k.is_floating_point() else k for k in saved]

    monkeypatch.setattr(norm_reference, "forward", forward_rounding_once)
    settings = {
        "dada": {"source_phase": 0, "feature_steps": 2},
        "coda_bn on user images": {"optimizer": "muon", "baseline": True},
    }
    engine = build_fake_gpu_engine(monkeypatch, method.split()[0], **settings.get(method, {}))
    engine.mode = engine.mode._replace(graph=False)
    engine.step()
    assert get_fallbacks(engine) == ([], "") and engine.get_execution_report()["kernels"] == "triton"


@given(count=st.integers(64, 20_000), noise=st.floats(1e-4, 0.05), size=st.sampled_from([1e-6, 1, 1e6]))
def test_find_mismatch_accepts_noise_and_rejects_scaling(count, noise, size):
    torch.manual_seed(count)
    exact = torch.randn(count) * size
    reference, actual, *perturbed = (
        {"gradient": sample_tensors({"w": exact + noise * size * torch.randn(count)})} for _ in range(4)
    )
    assert find_mismatch(actual, reference, perturbed) is None
    for factor in (0.7, 1.3, math.nan):
        assert "gradient of w" in find_mismatch(
            {"gradient": {"w": actual["gradient"]["w"] * factor}}, reference, perturbed
        )


@pytest.mark.parametrize("tail", ["none", "pool", "mean"])
@pytest.mark.slow
def test_audit_detects_small_gradient_error(triton_backend, device, monkeypatch, tail):
    x = torch.randn(4, 8, 4, 4, device=device).round().half().requires_grad_()  # rounding creates ties in the pool
    weight, bias = torch.randn(2, 2, 8, device=device).requires_grad_()

    def measure_error():
        with audit.enable_audit() as records:
            result = norm_act(x, weight, bias, 2, eps=1e-3, slope=0.1, tail=tail)
            grad = torch.randn_like(result.output)
            result.input_grad(grad[2:], range(1, 2))
            result.output.backward(grad)
        return audit.get_largest_error(records)[0]

    assert measure_error() < audit.TOLERANCE / 10
    patch_result(monkeypatch, norm_backward, "backward", lambda r: (1.05 * r[0], *r[1:]))
    assert measure_error() > audit.TOLERANCE


class LowWeightEntropy(SourceOnly):
    """Trains bare logits, with an entropy term whose weight is too small to affect the step's gradient."""

    def __init__(self, settings, architecture):
        super().__init__(settings, architecture)
        self.logits = nn.Parameter(torch.randn(4, 5))

    def groups(self):
        return {"all": [self.logits]}

    def step(self, batch, run):
        yield {"all": [Term("size", self.logits.square().sum()), Term("entropy", ENTROPY(self.logits, "mean"), 1e-4)]}


@pytest.mark.slow
def test_audit_detects_fault_in_low_weight_loss(triton_backend, device, monkeypatch):
    def run_self_test():
        with force_self_test():
            engine = build_synthetic_engine(LowWeightEntropy, device, **TINY)
        engine.step()
        return get_fallbacks(engine)

    assert run_self_test() == ([], "")
    backward = ENTROPY.backward
    monkeypatch.setattr(ENTROPY, "backward", lambda gradients, *rest: (backward(gradients, *rest), gradients[0].neg_()))
    disabled, reason = run_self_test()
    assert disabled == KERNELS and "the gradient of entropy" in reason


@pytest.mark.parametrize("settings", [{"lr": 1e-30}, {"optimizer": "sgd", "lr": 1e-6, "weight_decay": 1e-3}])
@pytest.mark.slow
def test_optimizer_kernels_pass_at_tiny_learning_rates(triton_backend, device, settings):
    with force_self_test():
        engine = build_synthetic_engine(LowWeightEntropy, device, torch.float16, **TINY | settings)
    engine.step()
    assert get_fallbacks(engine) == ([], "") and engine.get_execution_report()["kernels"] == "triton"


@pytest.mark.slow
def test_doctor_fails_when_self_test_falls_back(monkeypatch):
    monkeypatch.setattr(backend, "uses_triton", lambda x: are_kernels_enabled())
    monkeypatch.setattr(runner, "INITIAL_PERTURBATIONS", 1)
    inject_compiler_error(monkeypatch)
    result = CliRunner().invoke(doctor, ["--device", "cpu"])
    assert isinstance(result.exception, UserError) and "without the Triton kernels" in str(result.exception)


def run_rank(output_directory):
    with join_process_group(torch.device("cpu")) as context, pytest.MonkeyPatch.context() as patch:
        engine = build_fake_gpu_engine(patch, "source_only", distributed=context)
        if context.rank == 1:
            inject_compiler_error(patch)
        engine.step()
        (output_directory / f"{context.rank}.json").write_text(
            json.dumps([engine.get_execution_report(), engine.optimizers[0].weights.tolist()])
        )


@pytest.mark.slow
def test_all_ranks_fall_back_together(tmp_path):
    run_torchrun(__name__, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and first[0]["kernels"] == "torch"


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
