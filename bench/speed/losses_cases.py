"""The losses of the microbenchmark, each with its baselines: a PyTorch expression and Liger-Kernel."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastda import losses

Loss = Callable[[Tensor, Tensor, Tensor], Any]  # (a, b, labels) -> one tensor or several


class Operation(NamedTuple):
    fused: Loss
    plain: Loss
    forward_traffic: int  # number of [rows, columns] matrices that the forward pass must read or write
    backward_traffic: int  # likewise for the backward pass
    gradients: int  # number of inputs, of a and b, that require a gradient


def _softmax(x: Tensor) -> Tensor:
    return x.softmax(-1, dtype=torch.float32)


def _log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(-1, dtype=torch.float32)


def _dual_joint_losses(a: Tensor, b: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    log_p, log_q, column = _log_softmax(a), _log_softmax(b), labels + a.shape[1] // 2
    return F.nll_loss(log_p, column), F.nll_loss(log_q, column), (log_p.exp() - log_q.exp()).abs().mean()


OPERATIONS = {
    "l1_agreement": Operation(
        lambda a, b, y: losses.l1_agreement(a, b),
        lambda a, b, y: (_softmax(a) - _softmax(b)).abs().sum(-1).mean(),
        2,
        4,
        2,
    ),
    "discrepancy": Operation(
        lambda a, b, y: losses.discrepancy(a, b), lambda a, b, y: (_softmax(a) - _softmax(b)).abs().mean(), 2, 4, 2
    ),
    "cross_entropy": Operation(
        lambda a, b, y: losses.cross_entropy(a, y), lambda a, b, y: F.cross_entropy(a.float(), y), 1, 2, 1
    ),
    "joint_cross_entropy": Operation(
        lambda a, b, y: losses.joint_cross_entropy(a, y, 1),
        lambda a, b, y: F.cross_entropy(a.float(), y + a.shape[1] // 2),
        1,
        2,
        1,
    ),
    "dual_joint_losses": Operation(lambda a, b, y: losses.dual_joint_losses(a, b, y, 1), _dual_joint_losses, 2, 4, 2),
    "entropy": Operation(
        lambda a, b, y: losses.entropy(a), lambda a, b, y: -(_softmax(a) * _log_softmax(a)).sum(-1).mean(), 1, 2, 1
    ),
    "vat_divergence": Operation(
        lambda a, b, y: losses.vat_divergence(b, a),
        lambda a, b, y: F.kl_div(_log_softmax(a), _log_softmax(b), reduction="batchmean", log_target=True),
        2,
        3,
        1,
    ),
    "vat_perturb": Operation(
        lambda a, b, y: losses.vat_perturb(a, b, 3.5), lambda a, b, y: a.add(F.normalize(b), alpha=3.5), 3, 4, 2
    ),
    "domain_loss": Operation(
        lambda a, b, y: losses.domain_loss(a, b),
        lambda a, b, y: 0.5 * (F.softplus(-a.float()).mean() + F.softplus(b.float()).mean()),
        2,
        4,
        2,
    ),
    "diversity": Operation(
        lambda a, b, y: losses.diversity(a, b, 1e4),
        lambda a, b, y: (a - b).mean(0, dtype=torch.float32).square().sum().clamp(max=1e4),
        2,
        0,
        2,  # all rows have the same gradient, so only one row must be written
    ),
}


def get_liger_losses() -> dict[str, Loss]:
    """Return Liger-Kernel's implementation of each loss that it provides, or nothing if it is not installed."""
    if importlib.util.find_spec("liger_kernel") is None:
        return {}
    from liger_kernel.transformers.functional import liger_cross_entropy, liger_kl_div

    return {
        "cross_entropy": lambda a, b, y: liger_cross_entropy(a, y),
        "joint_cross_entropy": lambda a, b, y: liger_cross_entropy(a, y + a.shape[1] // 2),
        "vat_divergence": lambda a, b, y: liger_kl_div(_log_softmax(a), _softmax(b), reduction="batchmean"),
    }


class LossCalls:
    """A loss bound to a copy of the inputs, because Liger-Kernel may overwrite them."""

    def __init__(self, loss: Loss, gradients: int, inputs: tuple[Tensor, Tensor, Tensor]) -> None:
        self.loss, self.inputs = loss, [x.clone() for x in inputs]
        self.leaves = [x.requires_grad_() for x in self.inputs[:gradients]]
        self.upstream: list[Tensor] = []

    def forward(self) -> tuple[Tensor, ...]:
        results = self.loss(*self.inputs)
        return results if isinstance(results, tuple) else (results,)

    def forward_backward(self) -> tuple[Tensor, ...]:
        results = self.forward()
        self.upstream = self.upstream or [torch.ones_like(y) for y in results]
        return torch.autograd.grad(results, self.leaves, self.upstream)


def create_random_inputs(
    rows: int, columns: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    a, b = torch.randn(2, rows, columns, dtype=dtype, device=device)
    return a, b, torch.randint(columns // 2, (rows,), device=device)
