"""A 2x2 max-pool. On a CPU, both code paths here take less than half the time of `F.max_pool2d`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastda.kernels.backend import is_host_readable
from fastda.kernels.layers import attach_backward


def max_pool(x: Tensor) -> Tensor:
    """Pool channels-last `x` [N, C, H, W] to [N, C, H // 2, W // 2]. Differentiable once."""
    if not is_host_readable(x) or torch.are_deterministic_algorithms_enabled():  # `max_unpool2d` is non-deterministic
        return F.max_pool2d(x, 2)
    height, width = size = x.shape[2:]
    if not (x.requires_grad and torch.is_grad_enabled()):  # `F.max_pool2d` always computes the argmax indices
        rows = torch.maximum(x[:, :, : height - 1 : 2], x[:, :, 1::2])
        return torch.maximum(rows[..., : width - 1 : 2], rows[..., 1::2])
    output, indices = F.max_pool2d(x.detach(), 2, return_indices=True)
    return attach_backward(
        output, [x], lambda grad, _, saved: [F.max_unpool2d(grad, saved, (2, 2), output_size=size)], [indices]
    )
