"""`vat_loss` on a user-defined module."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastda import losses


def build_network(device, *middle):
    layers = nn.Conv2d(3, 8, 3), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(8 * 6 * 6, 5)
    return nn.Sequential(*layers).to(device)


def kl(clean, perturbed):
    return F.kl_div(perturbed.log_softmax(1), clean.detach().softmax(1), reduction="batchmean")


def normalise(x):
    return x / x.flatten(1).norm(dim=1).view(-1, 1, 1, 1)


@pytest.mark.parametrize("iterations", [0, 1, 2])
def test_vat_loss_matches_reference(backend, device, iterations):
    model, x = build_network(device, nn.BatchNorm2d(8)), torch.randn(6, 3, 8, 8, device=device)
    torch.manual_seed(1)
    actual = losses.VATLoss(1.5, xi=0.3, iterations=iterations)(model, x)
    torch.manual_seed(1)
    clean, direction = model(x), torch.randn_like(x)
    for _ in range(iterations):
        offset = (0.3 * normalise(direction)).requires_grad_()
        (direction,) = torch.autograd.grad(kl(clean, model(x + offset)), offset)
    expected = kl(clean, model(x + 1.5 * normalise(direction)))
    weights = list(model.parameters())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(y, weights) for y in (actual, expected)), rtol=1e-3, atol=1e-5)


def test_vat_loss_preserves_module_state(backend, device):
    norms = nn.BatchNorm2d(8, momentum=None), nn.InstanceNorm2d(8, track_running_stats=True), nn.BatchNorm2d(8).eval()
    model = build_network(device, *norms, nn.utils.parametrizations.spectral_norm(nn.Conv2d(8, 8, 1)), nn.Dropout())
    x = torch.randn(6, 3, 8, 8, device=device)
    logits = model(x)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    state, buffers = copy.deepcopy(model.state_dict()), list(model.buffers())
    modes = [module.training for module in model.modules()]

    loss = losses.vat_loss(model, x, logits) + losses.vat_loss(model, x)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(buffer is original for buffer, original in zip(model.buffers(), buffers, strict=True))
    assert [module.training for module in model.modules()] == modes
    assert model[0].weight.grad.eq(1).all() and model[-1].weight.grad is None and not x.requires_grad
    (loss + logits.sum()).backward()  # through graphs from before and during the call
    assert model[-1].weight.grad.isfinite().all()


def test_buffers_are_restored_when_model_raises(device):
    model = build_network(device, nn.BatchNorm2d(8))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        losses.vat_loss(model, torch.randn(2, 3, 9, 9, device=device))
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1, 255])
def test_default_xi_is_accurate_in_low_precision(device, dtype, scale):
    """Without noise layers, a step below the rounding error would yield a zero or random direction."""
    model, x = build_network(device), scale * torch.rand(32, 3, 8, 8, device=device)
    model[0].weight.data /= scale

    def loss(model, x, **options):
        return losses.vat_loss(model, x, radius=scale, generator=torch.Generator(device).manual_seed(0), **options)

    exact = loss(copy.deepcopy(model).double(), x.double(), xi=1e-6 * scale)
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        actual, random = loss(model, x), loss(model, x, iterations=0)
    assert actual.item() == pytest.approx(exact.item(), rel=0.15) and actual > 10 * random
    actual.backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_vat_loss_accepts_function_and_zero_input_under_no_grad(device):
    weight, x = torch.randn(4, 3, device=device), torch.zeros(2, 4, device=device)
    with torch.no_grad():
        rows = losses.vat_loss(lambda x: x @ weight, x, radius=1, reduction="none")
    assert rows.shape == (2,) and (rows > 0).all() and not rows.requires_grad
