"""VAT's perturbation: adds a direction, normalised to a fixed L2 norm, to each sample."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fastda.errors import UserError
from fastda.kernels.backend import is_host_readable, jit, launch_kernel, tl
from fastda.kernels.losses.loss_op import Gradients, LossOp, check_float, check_same_shape, empty_contiguous, upcast
from fastda.kernels.losses.tiles import fill_rows, get_tile_columns, get_tile_rows, load, make_views, store, sum_rows
from fastda.kernels.losses.tiling import MAX_TILE_WIDTH, choose_tiling, factor_alignment, resolve_strides


def vat_perturb(x: Tensor, direction: Tensor, radius: float) -> Tensor:
    """Compute `x + radius * direction / norm(direction)` per sample, without overflow or underflow in the L2 norm.

    Args:
        x: Inputs [N, ...].
        direction: A tensor of the same shape. A sample whose direction is zero is returned unchanged.
        radius: The L2 norm of the perturbation.

    Returns:
        A tensor with the shape and dtype of `x`, channels-last if `x` is.
    """
    check_float("x", x)
    check_same_shape("direction", direction, "x", x)
    if x.dim() == 0:
        raise UserError("x needs a batch dimension, but is a scalar")
    if x.dim() == 2:
        return VAT_PERTURB(x, direction, float(radius))
    if channels_last := x.dim() > 2 and x.stride(1) == 1:  # the norm is order-invariant, so flatten in memory order
        x, direction = x.movedim(1, -1), direction.movedim(1, -1)
    flat_shape = (x.shape[0], math.prod(x.shape[1:]))
    perturbed = VAT_PERTURB(x.reshape(flat_shape), direction.reshape(flat_shape), float(radius)).view(x.shape)
    return perturbed.movedim(-1, 1) if channels_last else perturbed


def _run_reference(x: Tensor, direction: Tensor, radius: float) -> Tensor:
    direction = upcast(direction)
    norm = torch.linalg.vector_norm(direction, dim=1, keepdim=True)
    if direction.numel() and not _is_in_safe_range(norm):
        detached = direction.detach()
        row_max = torch.maximum(detached.amax(1, keepdim=True), -detached.amin(1, keepdim=True))
        direction = direction / row_max.masked_fill_(row_max == 0, math.inf)  # a zero row stays 0, with no gradient
        norm = torch.linalg.vector_norm(direction, dim=1, keepdim=True).clamp_min(0.5)  # at least 1, unless it is 0
    return torch.addcdiv(x, direction, norm, value=radius).to(x.dtype)


def _is_in_safe_range(norms: Tensor) -> bool:
    """Return whether `norms` can be read on the host and their squares neither overflow nor underflow."""
    if not is_host_readable(norms):
        return False
    low, high = norms.detach().aminmax()
    return low.item() > 1e-12 and high.item() < 1e12


@jit(do_not_specialize=["rows"])
def _perturb_forward(
    saved: tl.tensor,
    out: tl.tensor,
    tensors: tl.tuple,
    strides: tl.tuple,
    inner: tl.tensor,
    rows: tl.tensor,
    factors: tl.tuple,
    radius: tl.tensor,
    CHUNKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Reads x and d. Writes x + radius u, with the unit vector u = (d * scale) * inverse, and saves both factors.

    `scale` is about 1 / max |d|, so that the squares stay in range, and `inverse` is 1 / |d * scale|, or 0.
    """
    size = factors[0] * factors[1]
    row, row_mask = get_tile_rows(tl.program_id(0), rows, HEIGHT)
    x, direction = make_views(tensors, strides, row, inner)
    row_max, total = fill_rows(x, 1e-30), fill_rows(x, 0.0)
    for chunk in range(CHUNKS):
        d = load(direction, get_tile_columns(chunk * WIDTH, WIDTH), size, 0.0)
        previous = row_max
        row_max = tl.minimum(tl.maximum(row_max, tl.max(tl.abs(d), axis=1, keep_dims=True)), 1e30)
        d, ratio = d * (1.0 / row_max), previous / row_max
        total = total * ratio * ratio + sum_rows(d * d)
    scale, inverse = 1.0 / row_max, tl.where(total == 0, 0.0, 1.0 / tl.sqrt(total))
    for chunk in range(CHUNKS):
        column = get_tile_columns(chunk * WIDTH, WIDTH)
        unit = load(direction, column, size, 0.0) * scale * inverse
        store(out, load(x, column, size, 0.0) + radius * unit, row, row_mask, column, size)
    tl.store(saved + 2 * row, scale, mask=row_mask)
    tl.store(saved + 2 * row + 1, inverse, mask=row_mask)


@jit(do_not_specialize=["rows"])
def _perturb_backward(
    saved: tl.tensor,
    gradients: tl.tuple,
    tensors: tl.tuple,
    strides: tl.tuple,
    inner: tl.tensor,
    rows: tl.tensor,
    factors: tl.tuple,
    radius: tl.tensor,
    CHUNKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Reads the incoming gradient g and d. Writes g for x, and radius (g - u (u . g)) / |d| for d."""
    size = factors[0] * factors[1]
    row, row_mask = get_tile_rows(tl.program_id(0), rows, HEIGHT)
    upstream, direction = make_views(tensors, strides, row, inner)
    scale, inverse, projection = tl.load(saved + 2 * row), tl.load(saved + 2 * row + 1), fill_rows(upstream, 0.0)
    if gradients[1] is not None:
        for chunk in range(CHUNKS):
            column = get_tile_columns(chunk * WIDTH, WIDTH)
            unit = load(direction, column, size, 0.0) * scale * inverse
            projection += sum_rows(unit * load(upstream, column, size, 0.0))
    for chunk in range(CHUNKS):
        column = get_tile_columns(chunk * WIDTH, WIDTH)
        g = load(upstream, column, size, 0.0)
        if gradients[1] is not None:
            orthogonal = g - load(direction, column, size, 0.0) * scale * inverse * projection
            store(gradients[1], orthogonal * (radius * inverse) * scale, row, row_mask, column, size)
        if gradients[0] is not None:
            store(gradients[0], g, row, row_mask, column, size)


def _allocate_outputs(x: Tensor, direction: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    return empty_contiguous(x), x.new_empty(x.shape[0], 2, dtype=torch.float32)


def _launch_rows(kernel: Any, saved: Tensor, out: Any, first: Tensor | None, direction: Tensor, radius: float) -> None:
    rows, size = direction.shape
    tiles, chunks, tile = choose_tiling(rows, size, max_width=MAX_TILE_WIDTH if size % 8 == 0 else MAX_TILE_WIDTH // 2)
    strided = resolve_strides((rows,), (first, direction))
    launch_kernel(kernel, (tiles,), saved, out, *strided, rows, factor_alignment(size), radius, CHUNKS=chunks, **tile)


def _forward(results: tuple[Tensor], saved: Tensor, x: Tensor, direction: Tensor, radius: float) -> None:
    _launch_rows(_perturb_forward, saved, results[0], x, direction, radius)


def _backward(
    gradients: Gradients, upstream: Gradients, saved: Tensor, x: Tensor, direction: Tensor, radius: float
) -> None:
    _launch_rows(_perturb_backward, saved, gradients, upstream[0], direction, radius)


VAT_PERTURB = LossOp(
    "vat_perturb",
    "Tensor x, Tensor direction, float radius",
    2,
    1,
    _run_reference,
    _allocate_outputs,
    _forward,
    _backward,
)
