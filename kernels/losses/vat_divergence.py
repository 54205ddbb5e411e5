"""VAT's KL divergence between a clean and a perturbed prediction."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fastda.kernels import audit
from fastda.kernels.backend import is_host_readable, jit, launch_kernel, tl, uses_triton
from fastda.kernels.losses.loss_op import (
    Reduction,
    check_logits,
    check_same_shape,
    empty_contiguous,
    reduce_terms,
    upcast,
)
from fastda.kernels.losses.row_loss import make_row_loss
from fastda.kernels.losses.softmax import compute_normaliser, log_softmax, softmax
from fastda.kernels.losses.tiles import fill_rows, get_tile_columns, get_tile_rows, make_views, store, sum_rows
from fastda.kernels.losses.tiling import choose_tiling, resolve_strides


def vat_divergence(clean: Tensor, perturbed: Tensor, reduction: Reduction = "mean") -> Tensor:
    """Compute KL(softmax(clean) || softmax(perturbed)) per row.

    Args:
        clean: Logits [..., K]. They receive no gradient.
        perturbed: Logits of the same shape.
        reduction: "mean", "sum" or "none", over the leading dimensions.

    Returns:
        A scalar, or shape [...] with `reduction="none"`.

    References:
        Miyato et al., "Virtual Adversarial Training", TPAMI 2018.
    """
    check_logits("clean", clean, reduction)
    check_same_shape("perturbed", perturbed, "clean", clean)
    return VAT_DIVERGENCE(perturbed, clean.detach(), reduction)


def vat_divergence_gradient(clean: Tensor, perturbed: Tensor) -> Tensor:
    """Return the KL's gradient softmax(perturbed) - softmax(clean), detached and in the dtype of `perturbed`."""
    check_logits("clean", clean, "none")
    check_same_shape("perturbed", perturbed, "clean", clean)
    if not (uses_triton(perturbed) and uses_triton(clean) and clean.numel()) or torch.compiler.is_compiling():
        return _gradient_reference(clean, perturbed)
    out, row_shape, columns = empty_contiguous(perturbed), clean.shape[:-1], clean.shape[-1]
    tiles, _, tile = choose_tiling(row_shape.numel(), columns)
    strided = resolve_strides(row_shape, (perturbed, clean))
    launch_kernel(_softmax_difference, (tiles,), out, *strided, row_shape.numel(), COLUMNS=columns, **tile)
    if audit.records is not None:
        audit.compare_with_reference("vat_divergence_gradient", [out], lambda: [_gradient_reference(clean, perturbed)])
    return out


def _gradient_reference(clean: Tensor, perturbed: Tensor) -> Tensor:
    return (upcast(perturbed.detach()).softmax(-1) - upcast(clean.detach()).softmax(-1)).to(perturbed.dtype)


def _run_reference(perturbed: Tensor, clean: Tensor, reduction: str) -> Tensor:
    log_p = upcast(clean).log_softmax(-1)
    terms = torch.kl_div(upcast(perturbed).log_softmax(-1), log_p, 0, log_target=True)  # 0 is no reduction
    if is_host_readable(terms):
        value = reduce_terms(terms, reduction)
        # a finite value implies that no class is masked
        if math.isfinite((value.sum() if reduction == "none" else value).item()):
            return value
    return reduce_terms(terms.masked_fill(log_p.exp() == 0, 0), reduction)  # 0 log 0 is 0


@jit
def _row_forward(inputs: tl.tuple, settings: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """sum p (log p - log q) over the classes with p > 0. Saves both normalisers."""
    perturbed, clean = inputs
    norm_q, norm_p = compute_normaliser(perturbed, COLUMNS, WIDTH), compute_normaliser(clean, COLUMNS, WIDTH)
    value = fill_rows(clean, 0.0)
    for start in range(0, COLUMNS, WIDTH):
        column = get_tile_columns(start, WIDTH)
        p = softmax(clean, norm_p, column, COLUMNS)
        log_ratio = log_softmax(clean, norm_p, column, COLUMNS) - log_softmax(perturbed, norm_q, column, COLUMNS)
        value += sum_rows(tl.where(p == 0, 0.0, p * log_ratio))
    return (value,), (1.0,), (norm_q[0], norm_q[1], norm_p[0], norm_p[1])


@jit
def _row_backward(
    inputs: tl.tuple, settings: tl.tuple, saved: tl.tuple, upstream: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    """d/dperturbed = q - p."""
    q, p = softmax(inputs[0], saved[0:2], column, COLUMNS), softmax(inputs[1], saved[2:4], column, COLUMNS)
    return (upstream[0] * (q - p),)


@jit(do_not_specialize=["rows"])
def _softmax_difference(
    out: tl.tensor,
    tensors: tl.tuple,
    strides: tl.tuple,
    inner: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Reads a tile of rows of both logits. Writes softmax of the first - softmax of the second."""
    row, row_mask = get_tile_rows(tl.program_id(0), rows, HEIGHT)
    first, second = make_views(tensors, strides, row, inner)
    norm_q, norm_p = compute_normaliser(first, COLUMNS, WIDTH), compute_normaliser(second, COLUMNS, WIDTH)
    for start in range(0, COLUMNS, WIDTH):
        column = get_tile_columns(start, WIDTH)
        difference = softmax(first, norm_q, column, COLUMNS) - softmax(second, norm_p, column, COLUMNS)
        store(out, difference, row, row_mask, column, COLUMNS)


VAT_DIVERGENCE = make_row_loss(
    "vat_divergence",
    "Tensor perturbed, Tensor clean",
    _run_reference,
    _row_forward,
    _row_backward,
    lambda *x: (x, ()),
    statistics=4,
)
