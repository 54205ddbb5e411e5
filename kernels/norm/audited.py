"""Wraps one call of the norm's kernels, and audits each result against the reference implementation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fastda.kernels import audit
from fastda.kernels.norm import reference
from fastda.kernels.norm.plan import GradientMask, NormPlan


class AuditedNorm:
    """The reference runs in fp32 like the kernels: in bf16, rounding before the pool would change the argmax."""

    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        self._forward, self._backward = forward, backward
        self.residual: Tensor | None = None

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, moments: Tensor | None, plan: NormPlan
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        output, stats, saved = self._forward(x, weight, bias, residual, moments, plan)
        self.residual = residual

        def compute_reference() -> Sequence[Tensor]:
            output, stats, _ = self._compute_reference(x, weight, bias, plan)
            return [output, *stats]

        audit.compare_with_reference("the batch norm", [output, *stats], compute_reference)
        return output, stats, saved

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, stats: Tensor, saved: list[Tensor | None],
        plan: NormPlan, mask: GradientMask,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        gradients = self._backward(grad, x, weight, bias, stats, saved, plan, mask)

        def compute_reference() -> Sequence[Tensor | None]:
            _, stats, saved = self._compute_reference(x, weight, bias, plan)
            return reference.backward(grad.float(), x.float(), weight, bias, stats, saved, plan, mask)

        audit.compare_with_reference("the gradient of the batch norm", gradients, compute_reference, [grad])
        return gradients

    def _compute_reference(
        self, x: Tensor, weight: Tensor, bias: Tensor, plan: NormPlan
    ) -> tuple[Tensor, Tensor, list]:
        start = plan.first * (len(x) // plan.groups)
        residual = None if self.residual is None else self.residual[start : start + len(x)]
        return reference.forward(x.float(), weight, bias, residual, None, plan)
