"""DADA's three losses on its two joint discriminators, from one read of their logits."""

from __future__ import annotations

from torch import Tensor

from fastda.kernels.backend import jit, tl
from fastda.kernels.losses.cross_entropy import (
    compute_cross_entropy,
    compute_cross_entropy_gradient,
    cross_entropy_reference,
    find_target,
    split_target_operands,
)
from fastda.kernels.losses.l1 import compute_l1, compute_l1_gradients
from fastda.kernels.losses.labels import TARGET_SCHEMA, get_joint_columns, prepare_joint_target
from fastda.kernels.losses.loss_op import Reduction, check_logits, check_same_shape, reduce_terms, upcast
from fastda.kernels.losses.row_loss import make_row_loss


def dual_joint_losses(
    a: Tensor,
    b: Tensor,
    labels: Tensor,
    domain: int | Tensor,
    reduction: Reduction = "mean",
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute both discriminators' `joint_cross_entropy` and their `discrepancy` in one kernel.

    Args:
        a: The first discriminator's logits [..., 2K].
        b: The second discriminator's logits, of the same shape.
        labels: Integers [...] in [0, K), or logits [..., K] whose argmax is used.
        domain: 0 (source), 1 (target), or a tensor [...] of those values.
        reduction: "mean", "sum" or "none", over the leading dimensions.
        weight: Column weights [2K], or class weights [K] for both domains.
        ignore_index: The label of rows that the cross-entropies exclude. The discrepancy includes them.
        label_smoothing: The probability mass that is distributed uniformly over all 2K columns, in [0, 1].

    Returns:
        (cross-entropy of `a`, cross-entropy of `b`, discrepancy): scalars, or shape [...] with `reduction="none"`.

    References:
        Du et al., "Dual Adversarial Domain Adaptation", 2020.
    """
    check_logits("a", a, reduction)
    check_same_shape("b", b, "a", a)
    target = prepare_joint_target("a", a, labels, domain, weight, ignore_index, label_smoothing)
    return DUAL_JOINT(a, b, *target, reduction)


def _run_reference(
    a: Tensor, b: Tensor, labels: Tensor, domains: Tensor | None, domain: int, weight: Tensor | None,
    ignore_index: int, smoothing: float, reduction: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    columns = a.shape[-1]
    target = *get_joint_columns(labels, domains, domain, ignore_index, columns // 2), weight, smoothing, reduction
    log_p, log_q = upcast(a).log_softmax(-1), upcast(b).log_softmax(-1)
    difference = reduce_terms((log_p.exp() - log_q.exp()).abs(), reduction, columns)
    return *(cross_entropy_reference(x, *target, normalised=True) for x in (log_p, log_q)), difference


@jit
def _row_forward(inputs: tl.tuple, settings: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The cross-entropies reuse the L1 distance's normalisers. Saves the L1 statistics, then the target's."""
    distance, statistics = compute_l1(inputs[0], inputs[1], COLUMNS, WIDTH)
    target, target_weight, target_statistics = find_target(inputs[2:], settings, COLUMNS, WIDTH)
    loss_a = compute_cross_entropy(inputs[0], statistics[0:2], target, settings, COLUMNS, WIDTH)
    loss_b = compute_cross_entropy(inputs[1], statistics[2:4], target, settings, COLUMNS, WIDTH)
    return (loss_a, loss_b, distance / COLUMNS), (target_weight, target_weight, 1.0), statistics + target_statistics


@jit
def _row_backward(
    inputs: tl.tuple, settings: tl.tuple, saved: tl.tuple, upstream: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    p, q, grad_a, grad_b = compute_l1_gradients(inputs[0], inputs[1], saved, column, COLUMNS)
    scale = upstream[2] / COLUMNS
    return (
        scale * grad_a + compute_cross_entropy_gradient(p, saved[6:], settings, upstream[0], column, COLUMNS),
        scale * grad_b + compute_cross_entropy_gradient(q, saved[6:], settings, upstream[1], column, COLUMNS),
    )


DUAL_JOINT = make_row_loss(
    "dual_joint",
    f"Tensor a, Tensor b, {TARGET_SCHEMA}",
    _run_reference,
    _row_forward,
    _row_backward,
    split_target_operands,
    statistics=8,
    differentiable=2,
    results=3,
    asserts=True,
)
