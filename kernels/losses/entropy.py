"""The entropy of a softmax."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from fastda.kernels.backend import is_host_readable, jit, tl
from fastda.kernels.losses.loss_op import Reduction, check_logits, reduce_terms, upcast
from fastda.kernels.losses.row_loss import make_row_loss
from fastda.kernels.losses.softmax import compute_normaliser, log_softmax, softmax
from fastda.kernels.losses.tiles import fill_rows, get_tile_columns, sum_rows


def entropy(logits: Tensor, reduction: Reduction = "mean") -> Tensor:
    """Compute -sum p log p per row, where p = softmax(`logits`).

    Args:
        logits: Shape [..., K]. A class masked with -inf contributes 0.
        reduction: "mean", "sum" or "none", over the leading dimensions.

    Returns:
        A scalar, or shape [...] with `reduction="none"`.
    """
    check_logits("logits", logits, reduction)
    return ENTROPY(logits, reduction)


def _run_reference(logits: Tensor, reduction: str) -> Tensor:
    logits = upcast(logits)
    log_p = logits.log_softmax(-1)
    if not (is_host_readable(log_p) and log_p.numel() and log_p.detach().amin().item() > -1e3):
        log_p = F.threshold(log_p, -1e3, -1e3)  # p underflows to 0 below -1e3, and 0 * -inf would be NaN
    return reduce_terms(logits.softmax(-1) * log_p, reduction, -1)


@jit
def _row_forward(inputs: tl.tuple, settings: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """H = -sum p log p. Saves the normaliser and H."""
    x = inputs[0]
    norm = compute_normaliser(x, COLUMNS, WIDTH)
    value = fill_rows(x, 0.0)
    for start in range(0, COLUMNS, WIDTH):
        column = get_tile_columns(start, WIDTH)
        value -= sum_rows(softmax(x, norm, column, COLUMNS) * tl.maximum(log_softmax(x, norm, column, COLUMNS), -1e3))
    return (value,), (1.0,), (norm[0], norm[1], value)


@jit
def _row_backward(
    inputs: tl.tuple, settings: tl.tuple, saved: tl.tuple, upstream: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    """dH/dx = -p (log p + H)."""
    x, norm = inputs[0], saved[:2]
    log_p = tl.maximum(log_softmax(x, norm, column, COLUMNS), -1e3)
    return (-upstream[0] * (softmax(x, norm, column, COLUMNS) * (log_p + saved[2])),)


ENTROPY = make_row_loss(
    "entropy", "Tensor logits", _run_reference, _row_forward, _row_backward, lambda x: ((x,), ()), statistics=3
)
