"""A linear layer that uses oneDNN for fp32 with AVX-512. PyTorch uses MKL, which is slow on such AMD CPUs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastda.kernels import private
from fastda.kernels.backend import is_host_readable
from fastda.kernels.layers import attach_backward

_prefers_onednn = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_onednn_linear = private.onednn_linear if _prefers_onednn else None


def _can_use_onednn(x: Tensor) -> bool:
    return _onednn_linear is not None and x.dtype == torch.float32 and x.dim() == 2 and is_host_readable(x)


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, for tensors that do not require gradients."""
    if _onednn_linear and _can_use_onednn(x):
        return _onednn_linear.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def _compute_gradients(grad: Tensor, needs_grad: Sequence[bool], x: Tensor, weight: Tensor) -> Sequence[Tensor | None]:
    return (
        compute_linear(grad, weight.T) if needs_grad[0] else None,
        compute_linear(grad.T, x.T) if needs_grad[1] else None,
        grad.sum(0) if needs_grad[2] else None,
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Equivalent to `F.linear` for `x` [N, D], `weight` [K, D] and `bias` [K]. Differentiable once."""
    if not _can_use_onednn(x):
        return F.linear(x, weight, bias)
    detached = x.detach(), weight.detach()
    return attach_backward(compute_linear(*detached, bias.detach()), [x, weight, bias], _compute_gradients, detached)
