"""Grouped batch norm, fused with the activation and with what follows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from fastda.errors import UserError
from fastda.kernels import audit
from fastda.kernels.backend import uses_triton
from fastda.kernels.layers import attach_backward, make_dense
from fastda.kernels.norm import backward as norm_backward
from fastda.kernels.norm import forward as norm_forward
from fastda.kernels.norm import reference
from fastda.kernels.norm.audited import AuditedNorm
from fastda.kernels.norm.plan import GradientMask, NormPlan, Tail
from fastda.kernels.random import Draw


class NormOutput(NamedTuple):
    output: Tensor
    mean: Tensor  # [G, C]
    var: Tensor  # [G, C], unbiased
    input_grad: Callable[[Tensor, range], Tensor]  # (output gradient of some groups, their indices) -> gradient of x


def norm_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    groups: int,
    *,
    eps: float,
    slope: float = 1.0,
    tail: Tail = "none",
    draw: Draw | None = None,
    residual: Tensor | None = None,
    moments: Tensor | None = None,
) -> NormOutput:
    """tail(leaky_relu(batch_norm(x) + residual, slope)), with separate statistics for `groups` equal row ranges.

    x is [N, C, H, W] or [N, C]. weight and bias are [C], or [rows, C] with a row for groups / rows consecutive groups.
    The tail "pool" is a 2x2 max-pool, then `dropout_noise` if there is a `draw`; "mean" averages over H and W.
    `moments` are the partial statistics of x from `conv3x3`.
    """
    shape = weight.shape
    scale, shift = (p.detach().reshape(-1, x.shape[1]).contiguous() for p in (weight, bias))
    plan = NormPlan(groups, float(eps), float(slope), tail, draw, groups // len(scale))
    _validate_arguments(x, plan, len(scale), residual, moments)
    forward, backward = reference.forward, reference.backward
    if uses_triton(x):
        forward, backward = norm_forward.forward, norm_backward.backward
        if audit.records is not None:
            audited = AuditedNorm(forward, backward)
            forward, backward = audited.forward, audited.backward
    data = make_dense(x.detach())
    output, stats, saved = forward(
        data, scale, shift, None if residual is None else make_dense(residual.detach()), moments, plan
    )

    def compute_gradients(grad: Tensor, mask: Sequence[bool], *tensors: Tensor) -> Sequence[Tensor | None]:
        x, scale, shift, stats, *saved = tensors
        dx, *affine, dresidual = backward(grad, x, scale, shift, stats, [*saved], plan, GradientMask(*mask))
        return dx, *(None if d is None else d.view(shape) for d in affine), dresidual

    def compute_input_grad(grad: Tensor, groups: range) -> Tensor:
        assert plan.draw is None, "input_grad requires draw=None"
        size = len(data) // plan.groups
        rows = slice(groups.start * size, groups.stop * size)
        assert groups.stop <= plan.groups and grad.shape == plan.get_output_shape(data[rows])
        dx = backward(
            make_dense(grad.detach()),
            data[rows],
            scale,
            shift,
            stats[:, groups.start : groups.stop],
            [None if k is None else k.detach()[rows] for k in saved],
            plan._replace(groups=len(groups), first=groups.start),
            GradientMask(True, False, False, False),
        )[0]
        assert dx is not None
        return dx

    output = attach_backward(
        output, [x, weight, bias, residual], compute_gradients, [data, scale, shift, stats, *saved]
    )
    return NormOutput(output, stats[0], stats[1], compute_input_grad)


def _validate_arguments(x: Tensor, plan: NormPlan, rows: int, residual: Tensor | None, moments: Tensor | None) -> None:
    """Check the kernels' preconditions. A user's settings can violate the first two."""
    if x.numel() < 2 * plan.groups * x.shape[1]:
        raise UserError(
            f"batch norm got one value per channel, in shape {tuple(x.shape)}: use batch_size of at least 2"
        )
    if plan.tail == "pool" and min(x.shape[2:]) < 2:
        raise UserError(f"cannot pool {x.shape[2]}x{x.shape[3]} features: use a larger image_size")
    assert len(x) % plan.groups == 0 and plan.groups % rows == 0, (
        "len(x) must be divisible by groups, and groups by len(weight)"
    )
    assert plan.slope >= 0, "slope must be non-negative to commute with the max-pool"
    assert plan.draw is None or (plan.tail == "pool" and plan.draw.groups == plan.groups), "draw requires a pool"
    assert residual is None or (plan.tail == "none" and residual.shape == x.shape), "residual must match the output"
    assert moments is None or (len(moments), *moments.shape[2:]) == (plan.groups, 3, x.shape[1]), "moments must match x"
