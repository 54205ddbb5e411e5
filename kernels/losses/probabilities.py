"""Discrepancy and entropy of rows that are already probabilities, as other libraries define them."""

from __future__ import annotations

from torch import Tensor

from fastda.kernels.backend import jit, tl
from fastda.kernels.losses.l1 import compare_sign
from fastda.kernels.losses.loss_op import reduce_terms, upcast
from fastda.kernels.losses.row_loss import make_row_loss
from fastda.kernels.losses.tiles import fill_rows, get_tile_columns, load, sum_rows


def _l1_reference(p: Tensor, q: Tensor, reduction: str) -> Tensor:
    return reduce_terms((upcast(p) - upcast(q)).abs(), reduction, p.shape[-1])


@jit
def _l1_forward(inputs: tl.tuple, settings: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """mean |p - q|."""
    value = fill_rows(inputs[0], 0.0)
    for start in range(0, COLUMNS, WIDTH):
        column = get_tile_columns(start, WIDTH)
        value += sum_rows(tl.abs(load(inputs[0], column, COLUMNS, 0.0) - load(inputs[1], column, COLUMNS, 0.0)))
    return (value / COLUMNS,), (1.0,), ()


@jit
def _l1_backward(
    inputs: tl.tuple, settings: tl.tuple, saved: tl.tuple, upstream: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    p, q = load(inputs[0], column, COLUMNS, 0.0), load(inputs[1], column, COLUMNS, 0.0)
    grad_p = upstream[0] / COLUMNS * compare_sign(p, q)
    return grad_p, -grad_p


def _entropy_reference(p: Tensor, epsilon: float, reduction: str) -> Tensor:
    p = upcast(p)
    return reduce_terms(p * (p + epsilon).log(), reduction, -1)


@jit
def _entropy_forward(inputs: tl.tuple, settings: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """-sum p log(p + epsilon)."""
    value = fill_rows(inputs[0], 0.0)
    for start in range(0, COLUMNS, WIDTH):
        p = load(inputs[0], get_tile_columns(start, WIDTH), COLUMNS, 0.0)
        value -= sum_rows(p * tl.log(p + settings[0]))
    return (value,), (1.0,), ()


@jit
def _entropy_backward(
    inputs: tl.tuple, settings: tl.tuple, saved: tl.tuple, upstream: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    p = load(inputs[0], column, COLUMNS, 0.0)
    return (-upstream[0] * (tl.log(p + settings[0]) + p / (p + settings[0])),)


PROBABILITY_L1 = make_row_loss(
    "probability_l1",
    "Tensor p, Tensor q",
    _l1_reference,
    _l1_forward,
    _l1_backward,
    lambda p, q: ((p, q), ()),
    statistics=0,
    differentiable=2,
)
PROBABILITY_ENTROPY = make_row_loss(
    "probability_entropy",
    "Tensor p, float epsilon",
    _entropy_reference,
    _entropy_forward,
    _entropy_backward,
    lambda p, epsilon: ((p,), (epsilon,)),
    statistics=0,
)
