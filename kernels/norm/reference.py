"""Reference implementation of the grouped batch norm: ATen's vectorised channels-last operators, called per group."""

from __future__ import annotations

import torch
from torch import Tensor

from fastda.kernels import noise
from fastda.kernels.layers import allocate_dense, get_accumulation_dtype, make_dense, view_groups
from fastda.kernels.norm.plan import GradientMask, NormPlan

aten = torch.ops.aten


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, moments: Tensor | None, plan: NormPlan
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Return the output, the statistics [3, G, C] (mean, unbiased variance, rstd) and tensors saved for backward."""
    stats = torch.zeros(4, plan.groups, x.shape[1], dtype=get_accumulation_dtype(x.dtype), device=x.device)
    y = allocate_dense(x.shape, x)
    for g, (rows, out) in enumerate(zip(view_groups(x, plan.groups), view_groups(y, plan.groups), strict=True)):
        mean, var, rstd, unused_mean = stats[:, g]
        affine = weight[(plan.first + g) // plan.groups_per_row], bias[(plan.first + g) // plan.groups_per_row]
        aten.native_batch_norm.out(
            rows, *affine, unused_mean, var, True, 1.0, plan.eps, out=out, save_mean=mean, save_invstd=rstd
        )
    indices = factor = None
    if plan.tail == "pool":  # the activation is monotonic, so it can run after the pool on fewer elements
        y, indices = aten.max_pool2d_with_indices(y, [2, 2])
        y = make_dense(y)
    if residual is not None:
        y += residual
    activated = aten.leaky_relu_(y, plan.slope) if plan.slope != 1 else None
    if plan.tail == "mean":
        y = y.mean((2, 3))
    if plan.draw is not None:
        y, factor = noise.compute_reference_forward(y, plan.draw, 1.0)
    return y, stats[:3], [activated, indices, factor]


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stats: Tensor,
    saved: list[Tensor | None],
    plan: NormPlan,
    mask: GradientMask,
) -> tuple[Tensor | None, ...]:
    """Return the gradients of x, weight, bias and the residual."""
    activated, indices, factor = saved
    if factor is not None:
        grad = grad * factor
    if plan.tail == "mean":
        grad = (grad / (x.shape[2] * x.shape[3]))[:, :, None, None].expand(x.shape)
    if activated is not None:
        grad = aten.leaky_relu_backward.grad_input(
            grad, activated, plan.slope, True, grad_input=allocate_dense(grad.shape, grad)
        )
    if indices is not None:
        grad = aten.max_pool2d_with_indices_backward(grad, x, [2, 2], [2, 2], [0, 0], [1, 1], False, indices)
    grad = make_dense(grad)
    affine = mask.weight or mask.bias
    reuse_grad = (activated is not None or indices is not None) and not mask.residual  # a temporary
    dx = None if not mask.x else grad if reuse_grad else allocate_dense(x.shape, x)
    daffine = weight.new_zeros(2, *weight.shape) if affine else None
    for g, (dy, rows) in enumerate(zip(view_groups(grad, plan.groups), view_groups(x, plan.groups), strict=True)):
        row = (plan.first + g) // plan.groups_per_row
        drows, dweight, dbias = aten.native_batch_norm_backward(
            dy, rows, weight[row], None, None, stats[0, g], stats[2, g], True, plan.eps, [mask.x, affine, affine]
        )
        if dx is not None:
            view_groups(dx, plan.groups)[g].copy_(drows)
        if daffine is not None:
            daffine[0, row].add_(dweight)
            daffine[1, row].add_(dbias)
    return dx, *((None, None) if daffine is None else daffine), grad if mask.residual else None
