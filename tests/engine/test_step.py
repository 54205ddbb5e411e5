import math
import sys
import types

import pytest
import torch

from fastda.engine.optimizers import check_optimizer
from fastda.engine.precision import choose_dtype
from fastda.errors import UserError
from fastda.methods import Term
from fastda.methods.source_only import SourceOnly
from fastda.models import layers
from fastda.models.passes import BOTH
from fastda.storage.checkpoint import copy_to_cpu
from fastda.training.synthetic import build_synthetic_engine
from tests.support.tensors import slow_with_triton

TINY = {"width": 4, "image_size": 8, "batch_size": 4}


def copy_state(engine):
    """Return a copy of all state tensors except the scalar counters."""
    return [tensor.clone() for tensor in engine.get_state_tensors() if tensor.dim()]


def are_equal(before, after):
    return all(torch.equal(a, b) for a, b in zip(before, after, strict=True))


class NonFiniteMethod(SourceOnly):
    """Has a NaN loss if `fault` is "loss", and a finite loss with a non-finite gradient if it is "gradient"."""

    fault = None

    def step(self, batch, run):
        for update in super().step(batch, run):
            (term,) = update["all"]
            extra = {"loss": term.value * math.nan, "gradient": (term.value - term.value.detach()).sqrt()}
            yield {"all": [term, Term("extra", extra.get(self.fault, term.value))]}


@pytest.mark.parametrize("fault", ["loss", "gradient"])
@slow_with_triton
def test_non_finite_step_leaves_state_unchanged(fault, backend, device):
    engine = build_synthetic_engine(NonFiniteMethod, device, graph=False, **TINY)
    engine.step()
    before, engine.method.fault = copy_state(engine), fault
    engine.step()
    assert are_equal(before, copy_state(engine))
    assert (int(engine.last_applied_step), int(engine.rng_state[1])) == (1, 2)
    engine.method.fault = None
    engine.step()
    assert not are_equal(before, copy_state(engine))
    assert (int(engine.last_applied_step), int(engine.applied_step_count)) == (3, 2)


def test_fp16_loss_scale_halves_on_overflow(device):
    reference, engine = (
        build_synthetic_engine("vada", device, dtype, **TINY) for dtype in (torch.float32, torch.float16)
    )
    engine.loss_scale.value.fill_(2.0**40)
    before = copy_state(engine)
    engine.step()
    assert are_equal(before, copy_state(engine)) and engine.loss_scale.value == 2.0**39

    engine.loss_scale.value.fill_(256)
    reference.rng_state[1] = 1  # the same batch and noise
    engine.step()
    reference.step()
    actual, expected = (e.optimizers[0].state["exp_avg"] for e in (engine, reference))
    assert torch.cosine_similarity(actual, expected, dim=0) > 0.9
    assert float(actual.norm() / expected.norm()) == pytest.approx(1, abs=0.2)


def test_bf16_keeps_losses_statistics_and_weights_in_fp32(device):
    reference, engine = (
        build_synthetic_engine("coda_bn", device, dtype, **TINY) for dtype in (torch.float32, torch.bfloat16)
    )
    reference.step()
    engine.step()
    assert engine.get_losses()["classification"] == pytest.approx(reference.get_losses()["classification"], rel=0.05)
    assert {t.dtype for t in [*engine.method.state_dict().values(), engine.logged_terms[0].values]} == {torch.float32}
    assert all(torch.equal(o.low_precision_weights, o.weights.bfloat16()) for o in engine.optimizers)


def test_amp_stays_in_fp32_without_native_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False, "avx512_f": True})
    dtype, description = choose_dtype(True, torch.device("cpu"))
    assert dtype == torch.float32 and "no native bf16" in description


def test_random_streams_are_unique(monkeypatch):
    engine, streams = build_synthetic_engine("coda_sh", mixup=True, **TINY), []
    original = layers.Pass.get_random_stream

    def record_stream(self, layer):
        stream = original(self, layer)
        streams.extend(
            (int(stream.state[1]), stream.stream_id, h, d) for h in stream.hypotheses for d in stream.domains
        )
        return stream

    monkeypatch.setattr(layers.Pass, "get_random_stream", record_stream)
    engine.step()
    engine.step()
    steps, hypotheses, stream_ids = 2, 2, 4 * 2 + 1  # two noise layers in four passes, and mixup's weights
    assert len(streams) == len(set(streams)) == steps * hypotheses * len(BOTH) * stream_ids


def test_lr_decays_and_is_constant_after_schedule_ends():
    engine = build_synthetic_engine("source_only", optimizer="sgd", momentum=0, lr=0.1, lr_decay=10, steps=4, **TINY)
    (optimizer,) = engine.optimizers
    for step in range(7):
        before = optimizer.weights.clone()
        engine.step()
        lr = (before - optimizer.weights).norm() / optimizer.grads.norm()
        assert lr == pytest.approx(0.1 * (1 + 10 * min(step / 4, 1)) ** -0.75, rel=1e-3)


def test_use_ema_weights_restores_training_state():
    engine = build_synthetic_engine("coda_bn", **TINY)
    for _ in range(3):
        engine.step()
    weights_before = copy_to_cpu(engine.method.state_dict())
    with engine.use_ema_weights():
        assert not engine.method.network.members[0].training
        assert not are_equal(weights_before.values(), engine.method.state_dict().values())
    assert are_equal(weights_before.values(), engine.method.state_dict().values())
    assert all(module.training for module in engine.method.modules())


def test_missing_apex_error_gives_build_command():
    with pytest.raises(UserError, match="APEX_CUDA_EXT=1"):
        check_optimizer("apex", torch.device("cpu"))


class FakeFusedAdam(torch.optim.Optimizer):
    """Stores lr, step and moments in the same fields as apex's capturable FusedAdam, and never skips a step."""

    def __init__(self, params, adam_w_mode, capturable, **defaults):
        assert capturable and not adam_w_mode
        super().__init__(params, defaults)

    def step(self):
        (group,) = self.param_groups
        (weights,), (beta1, beta2) = group["params"], group["betas"]
        group["step"] += 1
        first = self.state[weights]["exp_avg"].lerp_(weights.grad, 1 - beta1) / (1 - beta1 ** int(group["step"]))
        second = self.state[weights]["exp_avg_sq"].lerp_(weights.grad**2, 1 - beta2) / (1 - beta2 ** int(group["step"]))
        weights -= group["lr"] * first / (second.sqrt() + group["eps"])


def test_apex_adapter_matches_adam_including_skipped_steps(monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedAdam=FakeFusedAdam))
    options = TINY | {"dtype": torch.float64, "lr_decay": 10, "steps": 3}
    engines = [build_synthetic_engine(NonFiniteMethod, optimizer=name, **options) for name in ("adam", "apex")]
    for fault in (None, "gradient", None):
        for engine in engines:
            engine.method.fault = fault
            engine.step()
        torch.testing.assert_close(engines[0].get_state_tensors(), engines[1].get_state_tensors(), rtol=1e-5, atol=1e-7)
