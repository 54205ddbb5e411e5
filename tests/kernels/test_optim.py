from functools import partial

import pytest
import torch

from fastda.kernels import optim
from fastda.kernels.optim import adam_step, average_step, sgd_step
from tests.support.tensors import assert_near

OPTIMIZER_CASES = [
    (torch.optim.Adam, {"betas": (0.5, 0.999), "eps": 1e-8, "weight_decay": 0}),
    (torch.optim.Adam, {"betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 5e-2}),
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": False, "weight_decay": 0}),
]


def bind_step(optimizer_class, settings, weights, grads):
    """Return the step function with its buffers bound, and the optimiser state."""
    state = [torch.zeros_like(weights) for _ in range(2 if optimizer_class is torch.optim.Adam else 1)]
    return partial(
        adam_step if optimizer_class is torch.optim.Adam else sgd_step, weights, grads, *state, **settings
    ), state


@pytest.mark.parametrize(("optimizer_class", "settings"), OPTIMIZER_CASES)
@pytest.mark.parametrize(("n", "scale", "decay"), [(1, None, 0.0), (70_001, 1024.0, 0.25)])
def test_step_matches_torch_optim(backend, device, optimizer_class, settings, n, scale, decay):
    scalar = partial(torch.tensor, device=device)
    weights, grads = torch.randn(n, device=device) / 10, torch.empty(n, device=device)
    ema, low_precision = torch.randn_like(weights), torch.empty_like(weights, dtype=torch.float16)
    step, _ = bind_step(optimizer_class, settings, weights, grads)
    expected, expected_ema = weights.double(), ema.double()
    optimiser = optimizer_class([expected], lr=0.1, **settings)
    for count in range(5):
        expected.grad = torch.randn_like(weights).double()
        grads.copy_(expected.grad * (scale or 1))
        optimiser.step()
        d = min(decay, count / (count + 9))
        expected_ema = d * expected_ema + (1 - d) * expected
        extras = (ema, low_precision) if scale else (None, None)
        step(
            *extras,
            count=scalar(count),
            commit=scalar(True),
            lr=scalar(0.1),
            scale=scale and scalar(scale),
            decay=decay,
        )
        torch.testing.assert_close(weights.double(), expected, rtol=0, atol=3e-6)
        if scale:
            assert_near(ema, expected_ema)
            assert torch.equal(low_precision, weights.half())


@pytest.mark.parametrize("count", [0, 248, 251, 10**6, 2**33])
def test_adam_bias_correction_is_accurate_at_any_step(backend, device, count):
    scalar = partial(torch.tensor, device=device)
    weights = torch.zeros(1, device=device)
    step, _ = bind_step(*OPTIMIZER_CASES[0], weights, weights + 1)
    step(None, None, count=scalar(count), commit=scalar(True), lr=scalar(1.0), scale=None, decay=0)
    expected = -0.5 / (1 - 0.5 ** (count + 1)) / (0.001 / (1 - 0.999 ** (count + 1))) ** 0.5
    assert weights.item() == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize(("optimizer_class", "settings"), OPTIMIZER_CASES[1:3])
@pytest.mark.parametrize("commit", [False, True])
def test_nan_is_written_only_on_commit(backend, device, optimizer_class, settings, commit):
    scalar = partial(torch.tensor, device=device)
    weights, ema, standalone_ema = torch.randn(3, 33, device=device)
    grads, low_precision = torch.full_like(weights, torch.nan), weights.half()
    step, state = bind_step(optimizer_class, settings, weights, grads)
    buffers = [weights, ema, standalone_ema, low_precision, *state]
    before = [buffer.clone() for buffer in buffers]
    shared = {"count": scalar(3), "commit": scalar(commit), "decay": 0.9}
    step(ema, low_precision, lr=scalar(0.1), scale=scalar(2.0), **shared)
    average_step(standalone_ema, grads, low_precision, **shared)
    assert all(buffer.isnan().all() for buffer in buffers) if commit else all(map(torch.equal, buffers, before))


@pytest.mark.parametrize(("count", "decay", "d"), [(0, 0.998, 0), (1, 0.998, 0.1), (10**5, 0.998, 0.998), (7, 0, 0)])
def test_ema_decay_warms_up(backend, device, count, decay, d):
    scalar = partial(torch.tensor, device=device)
    ema, values = torch.randn(2, 37, device=device)
    expected, low_precision = (
        d * ema.double() + (1 - d) * values.double(),
        torch.empty_like(values, dtype=torch.bfloat16),
    )
    average_step(ema, values, low_precision, count=scalar(count), commit=scalar(True), decay=decay)
    torch.testing.assert_close(ema, expected.float(), rtol=0, atol=5e-7 if d else 0)
    assert_near(low_precision, values, torch.bfloat16)


@pytest.mark.parametrize(("optimizer_class", "settings"), OPTIMIZER_CASES[1:3])
@pytest.mark.parametrize("commit", [False, True])
def test_branch_free_step_matches_chunked_step(optimizer_class, settings, commit, monkeypatch):
    """Compares the reference implementation's GPU path, which cannot read `commit`, with its chunked CPU path."""
    monkeypatch.setattr(optim, "_CHUNK_SIZE", 64)
    start, results = torch.randn(3, 1000), []
    for readable in (True, False):
        monkeypatch.setattr(optim, "is_host_readable", lambda x, answer=readable: answer)
        weights, grads, ema = start.clone()
        step, state = bind_step(optimizer_class, settings, weights, grads)
        scalars = {"count": torch.tensor(3), "commit": torch.tensor(commit), "lr": torch.tensor(0.1)}
        step(ema, low_precision := weights.half(), scale=None, decay=0.9, **scalars)
        assert torch.equal(weights, start[0]) != commit
        results.append([weights, grads, ema, low_precision, *state])
    torch.testing.assert_close(*results)
