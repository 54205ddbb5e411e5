"""The L1 distance between two softmaxes: Co-DA's agreement, and the discrepancy of DADA and MCD."""

from __future__ import annotations

from torch import Tensor

from fastda.kernels.backend import jit, tl
from fastda.kernels.losses.loss_op import Reduction, check_logits, check_same_shape, reduce_terms, upcast
from fastda.kernels.losses.row_loss import make_row_loss
from fastda.kernels.losses.softmax import compute_normaliser, softmax
from fastda.kernels.losses.tiles import fill_rows, get_tile_columns, sum_rows


def l1_agreement(a: Tensor, b: Tensor, reduction: Reduction = "mean") -> Tensor:
    """Compute the sum over classes of |softmax(a) - softmax(b)| per row. Both inputs receive a gradient.

    Args:
        a: Logits [..., K].
        b: Logits of the same shape.
        reduction: "mean", "sum" or "none", over the leading dimensions.

    Returns:
        A scalar, or shape [...] with `reduction="none"`.

    References:
        Kumar et al., "Co-regularized Alignment for Unsupervised Domain Adaptation", NeurIPS 2018.
    """
    check_logits("a", a, reduction)
    check_same_shape("b", b, "a", a)
    return L1(a, b, False, reduction)


def discrepancy(a: Tensor, b: Tensor, reduction: Reduction = "mean") -> Tensor:
    """Compute the mean over classes of |softmax(a) - softmax(b)| per row. Both inputs receive a gradient.

    Args:
        a: Logits [..., K].
        b: Logits of the same shape.
        reduction: "mean", "sum" or "none", over the leading dimensions.

    Returns:
        A scalar, or shape [...] with `reduction="none"`.

    References:
        Saito et al., "Maximum Classifier Discrepancy for Unsupervised Domain Adaptation", CVPR 2018.
    """
    check_logits("a", a, reduction)
    check_same_shape("b", b, "a", a)
    return L1(a, b, True, reduction)


def _run_reference(a: Tensor, b: Tensor, per_class: bool, reduction: str) -> Tensor:
    differences = (upcast(a).softmax(-1) - upcast(b).softmax(-1)).abs()
    return reduce_terms(differences, reduction, a.shape[-1] if per_class else 1)


@jit
def compare_sign(p: tl.tensor, q: tl.tensor) -> tl.tensor:
    """sign(p - q), by comparison: the compiler may fuse p's last multiply into a subtraction, and break a tie."""
    return tl.where(p > q, 1.0, tl.where(p < q, -1.0, 0.0))


@jit
def compute_l1(a: tl.tuple, b: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """sum |p - q|, and statistics: a's normaliser, b's, sum s p and sum s q, where s = sign(p - q)."""
    norm_a, norm_b = compute_normaliser(a, COLUMNS, WIDTH), compute_normaliser(b, COLUMNS, WIDTH)
    value, signed_p, signed_q = fill_rows(a, 0.0), fill_rows(a, 0.0), fill_rows(a, 0.0)
    for start in range(0, COLUMNS, WIDTH):
        column = get_tile_columns(start, WIDTH)
        p, q = softmax(a, norm_a, column, COLUMNS), softmax(b, norm_b, column, COLUMNS)
        sign = compare_sign(p, q)
        value += sum_rows(sign * (p - q))
        signed_p += sum_rows(sign * p)
        signed_q += sum_rows(sign * q)
    return value, (norm_a[0], norm_a[1], norm_b[0], norm_b[1], signed_p, signed_q)


@jit
def compute_l1_gradients(
    a: tl.tuple, b: tl.tuple, statistics: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    """p, q, d/da = p (s - sum s p) and d/db = q (sum s q - s)."""
    p, q = softmax(a, statistics[0:2], column, COLUMNS), softmax(b, statistics[2:4], column, COLUMNS)
    sign = compare_sign(p, q)
    return p, q, p * (sign - statistics[4]), q * (statistics[5] - sign)


@jit
def _row_forward(inputs: tl.tuple, settings: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    value, statistics = compute_l1(inputs[0], inputs[1], COLUMNS, WIDTH)
    return (value * settings[0],), (1.0,), statistics


@jit
def _row_backward(
    inputs: tl.tuple, settings: tl.tuple, saved: tl.tuple, upstream: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    _, _, grad_a, grad_b = compute_l1_gradients(inputs[0], inputs[1], saved, column, COLUMNS)
    scale = upstream[0] * settings[0]
    return scale * grad_a, scale * grad_b


def _split_operands(a: Tensor, b: Tensor, per_class: bool) -> tuple:
    return (a, b), (1 / a.shape[-1] if per_class else 1.0,)


L1 = make_row_loss(
    "l1",
    "Tensor a, Tensor b, bool per_class",
    _run_reference,
    _row_forward,
    _row_backward,
    _split_operands,
    statistics=6,
    differentiable=2,
)
