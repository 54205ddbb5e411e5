"""The binary cross-entropy of a domain discriminator."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastda.kernels.backend import cdiv, jit, launch_kernel, tl
from fastda.kernels.losses.loss_op import Gradients, LossOp, check_device, check_float, upcast
from fastda.kernels.losses.tiles import get_tile_rows, make_view
from fastda.kernels.losses.tiling import resolve_strides

_TILE_HEIGHT = 1024


def domain_loss(source_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Compute (mean BCE(source_logits, 1) + mean BCE(target_logits, 0)) / 2. Swap the arguments to swap the labels.

    Args:
        source_logits: The discriminator's logits for source samples, of any shape.
        target_logits: Its logits for target samples, of any shape.

    Returns:
        A scalar.
    """
    check_float("source_logits", source_logits)
    check_float("target_logits", target_logits)
    check_device("target_logits", target_logits, "source_logits", source_logits)
    return DOMAIN_LOSS(source_logits, target_logits)


def _run_reference(source: Tensor, target: Tensor) -> Tensor:
    return -0.5 * (F.logsigmoid(upcast(source)).mean() + F.logsigmoid(-upcast(target)).mean())


@jit
def _load_margins(x: tl.tensor, layout: tl.tuple, TARGET: tl.constexpr, HEIGHT: tl.constexpr) -> tl.tuple:
    """Load this program's logits, one per row, with the sign chosen so that a misclassification is positive."""
    strides, inner, count = layout
    row, row_mask = get_tile_rows(tl.program_id(0), count, HEIGHT)
    return (2 * TARGET - 1) * tl.load(make_view(x, strides, row, inner)[0]).to(tl.float32), row, row_mask, count


@jit
def _domain_forward(out: tl.tensor, logits: tl.tuple, layouts: tl.tuple, HEIGHT: tl.constexpr) -> None:
    """Reads a tile of each domain. Writes its partial loss: the sum of softplus(margin) / (2 count)."""
    partial_loss = 0.0
    for i in tl.static_range(2):
        margin, _, row_mask, count = _load_margins(logits[i], layouts[i], i, HEIGHT)
        exp_term = tl.exp(-tl.abs(margin))
        # series expansion, since 1 + exp_term would lose precision
        log1p = tl.where(exp_term < 3e-3, exp_term * (1 - 0.5 * exp_term), tl.log(1 + exp_term))
        partial_loss += 0.5 * tl.sum(tl.where(row_mask, tl.maximum(margin, 0.0) + log1p, 0.0)) / count
    tl.store(out + tl.program_id(0), partial_loss)


@jit
def _domain_backward(
    upstream: tl.tensor, gradients: tl.tuple, logits: tl.tuple, layouts: tl.tuple, HEIGHT: tl.constexpr
) -> None:
    """Reads a tile of each domain. Writes -+ upstream sigmoid(margin) / (2 count)."""
    for i in tl.static_range(2):
        if gradients[i] is not None:
            margin, row, row_mask, count = _load_margins(logits[i], layouts[i], i, HEIGHT)
            tl.store(gradients[i] + row, (i - 0.5) * tl.load(upstream) / count * tl.sigmoid(margin), mask=row_mask)


def _launch_on_tiles(kernel: Any, tiles: int, outputs: tuple, *logits: Tensor) -> None:
    strided = [resolve_strides(x.shape, (x,)) for x in logits]
    tensors = tuple([entry.tensors[0] for entry in strided])
    layouts = tuple([(entry.strides[0], entry.inner, x.numel()) for entry, x in zip(strided, logits, strict=True)])
    launch_kernel(kernel, (tiles,), *outputs, tensors, layouts, HEIGHT=_TILE_HEIGHT, num_warps=8)


def _count_tiles(source: Tensor, target: Tensor) -> int:
    return cdiv(max(source.numel(), target.numel()), _TILE_HEIGHT)


def _allocate_outputs(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    return source.new_empty((), dtype=torch.float32), source.new_empty(0)


def _forward(results: tuple[Tensor], saved: Tensor, source: Tensor, target: Tensor) -> None:
    tiles = _count_tiles(source, target)
    partial_losses = results[0] if tiles == 1 else results[0].new_empty(tiles)
    _launch_on_tiles(_domain_forward, tiles, (partial_losses,), source, target)
    if tiles > 1:
        torch.sum(partial_losses, 0, out=results[0])


def _backward(gradients: Gradients, upstream: Gradients, saved: Tensor, source: Tensor, target: Tensor) -> None:
    _launch_on_tiles(_domain_backward, _count_tiles(source, target), (upstream[0], gradients), source, target)


DOMAIN_LOSS = LossOp(
    "domain_loss", "Tensor source, Tensor target", 2, 1, _run_reference, _allocate_outputs, _forward, _backward
)
