"""Each fused loss paired with an independent reference implementation, which is evaluated in float64."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from fastda import losses
from fastda.compat import tllib

ROOT = Path(__file__).parents[2]


class Case(NamedTuple):
    """`fused` and `reference` take logits a and b [..., columns]. `fused` also takes a reduction."""

    fused: Callable
    reference: Callable
    differentiable_inputs: str = "ab"  # the inputs that receive a gradient
    joint: bool = False  # needs an even number of columns
    by_row: bool = True


def create_labels(x, classes):
    return (torch.arange(x.shape[:-1].numel(), device=x.device) * 7 % classes).view(x.shape[:-1])


def create_joint_labels(x):
    """Labels and domains."""
    return create_labels(x, x.shape[-1] // 2), create_labels(x, 3) % 2


def _select_nll(x, column):
    return -x.log_softmax(-1).gather(-1, column[..., None])[..., 0]


def _joint_nll(x):
    labels, domains = create_joint_labels(x)
    return _select_nll(x, labels + domains * (x.shape[-1] // 2))


def _softmax_differences(a, b):
    return (a.softmax(-1) - b.softmax(-1)).abs()


def _kl(a, b):
    return (b.softmax(-1) * (b.log_softmax(-1) - a.log_softmax(-1))).sum(-1)


def _normalise(x):
    flat = x.reshape(len(x), x.shape[1:].numel())
    return (flat / flat.norm(dim=1, keepdim=True)).view(x.shape)


def _bce(x, label):
    return F.binary_cross_entropy_with_logits(x, torch.full_like(x, label))


ROW_CASES = {
    "l1_agreement": Case(losses.l1_agreement, lambda a, b: _softmax_differences(a, b).sum(-1)),
    "discrepancy": Case(losses.discrepancy, lambda a, b: _softmax_differences(a, b).mean(-1)),
    "entropy": Case(
        lambda a, b, r: losses.entropy(a, r), lambda a, b: -(a.softmax(-1) * a.log_softmax(-1)).sum(-1), "a"
    ),
    "vat_divergence": Case(lambda a, b, r: losses.vat_divergence(b, a, r), lambda a, b: _kl(a, b.detach()), "a"),
    "cross_entropy": Case(
        lambda a, b, r: losses.cross_entropy(a, create_labels(a, a.shape[-1]), r),
        lambda a, b: _select_nll(a, create_labels(a, a.shape[-1])),
        "a",
    ),
    "joint_cross_entropy": Case(
        lambda a, b, r: losses.joint_cross_entropy(a, *create_joint_labels(a), r),
        lambda a, b: _joint_nll(a),
        "a",
        joint=True,
    ),
    "dual_joint_losses": Case(
        lambda a, b, r: losses.dual_joint_losses(a, b, *create_joint_labels(a), r),
        lambda a, b: (_joint_nll(a), _joint_nll(b), _softmax_differences(a, b).mean(-1)),
        joint=True,
    ),
}
CASES = ROW_CASES | {
    "vat_perturb": Case(
        lambda a, b, r: losses.vat_perturb(a, b, 2.5), lambda a, b: a + 2.5 * _normalise(b), by_row=False
    ),
    "domain_loss": Case(
        lambda a, b, r: losses.domain_loss(a, b), lambda a, b: (_bce(a, 1) + _bce(b, 0)) / 2, by_row=False
    ),
    "diversity": Case(
        lambda a, b, r: losses.diversity(a, b, 1e30),
        lambda a, b: (a - b).transpose(0, 1).flatten(1).mean(1).square().sum(),
        by_row=False,
    ),
    "classifier_discrepancy": Case(
        lambda a, b, r: tllib.classifier_discrepancy(a, b), lambda a, b: (a - b).abs().mean(), by_row=False
    ),
}


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def create_input_pair(*shape, device, dtype=torch.float32, scale=2.0):
    return tuple((scale * torch.randn(shape, device=device)).to(dtype).requires_grad_() for _ in "ab")


def assert_close(actual, expected, scale=1.0):
    """Assert equality up to the rounding of `actual`'s dtype, doubled because the interpreter truncates to bf16."""
    rtol = max(2e-5, 1.1 * torch.finfo(actual.dtype).eps)
    atol = max(2e-6 * scale, 1e-7 if actual.dtype == torch.float16 else 0)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=rtol, atol=atol, equal_nan=True)


def assert_matches_reference(case, a, b, reduction="mean", upstream=torch.randn_like, reference=None):
    """Assert that values and gradients match the reference implementation in float64."""
    a64, b64 = (x.detach().double().requires_grad_() for x in (a, b))
    results, expected = as_tuple(case.fused(a, b, reduction)), as_tuple((reference or case.reference)(a64, b64))
    if case.by_row and reduction != "none":
        expected = tuple(getattr(rows, reduction)() for rows in expected)
    for result, expected_value in zip(results, expected, strict=True):
        assert_close(result, expected_value, scale=max(1, a.shape[:-1].numel()) if reduction == "sum" else 1)
    output_grads = [upstream(result) for result in results]
    gradients = torch.autograd.grad(results, (a, b), output_grads, allow_unused=True)
    expected_gradients = torch.autograd.grad(
        expected, (a64, b64), [g.double() for g in output_grads], allow_unused=True
    )
    for name, gradient, expected_value in zip("ab", gradients, expected_gradients, strict=True):
        assert (gradient is not None) == (name in case.differentiable_inputs)
        if gradient is not None:
            per_row = 1 / max(1, a.shape[:-1].numel()) if case.by_row and reduction == "mean" else 1
            # For a one-element direction the gradient is 0, by cancellation of two terms of size radius g / |d|.
            is_cancelling = case is CASES["vat_perturb"] and name == "b" and b.shape[1:].numel() == 1
            size = output_grads[0] / b64.detach() if is_cancelling else expected_value
            assert_close(gradient, expected_value, scale=per_row * (case.by_row or _get_max_abs(size)))
    return results


def _get_max_abs(x):
    return max(x.abs().max().item(), 1e-3) if x.numel() else 1
