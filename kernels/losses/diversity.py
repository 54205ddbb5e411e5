"""Co-DA's diversity term: the capped squared distance between two batches' mean features."""

from __future__ import annotations

import torch
from torch import Tensor

from fastda.errors import UserError
from fastda.kernels.backend import cdiv, jit, launch_kernel, next_power_of_2, tl
from fastda.kernels.losses.loss_op import Gradients, LossOp, check_float, check_same_shape, upcast
from fastda.kernels.losses.tiles import get_tile_columns, get_tile_rows, load, make_views
from fastda.kernels.losses.tiling import MAX_TILE_WIDTH, choose_tiling, resolve_strides

_MAX_PROGRAMS = 512  # saturates a GPU, while one program can still reduce the partial sums


def diversity(a: Tensor, b: Tensor, cap: float) -> Tensor:
    """Compute min(`cap`, squared L2 norm of the mean of `a - b` over the batch and spatial dimensions).

    Args:
        a: Features [B, C, ...].
        b: Features of the same shape.
        cap: The non-negative upper bound, above which the gradient is 0.

    Returns:
        A scalar.

    References:
        Kumar et al., "Co-regularized Alignment for Unsupervised Domain Adaptation", NeurIPS 2018.
    """
    return diversity_and_distance(a, b, cap)[0]


def diversity_and_distance(a: Tensor, b: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """Return `diversity(a, b, cap)` and the detached, uncapped distance."""
    check_float("a", a)
    check_same_shape("b", b, "a", a)
    if a.dim() < 2:
        raise UserError(f"a must have shape [batch, channels, ...], not {list(a.shape)}")
    if not cap >= 0:
        raise UserError(f"cap must be at least 0, not {cap}")
    if a.dim() > 2:
        a, b = a.movedim(1, -1), b.movedim(1, -1)
    capped, distance = DIVERSITY(a, b, float(cap))
    return capped, distance.detach()


def _run_reference(a: Tensor, b: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    mean = (upcast(a) - upcast(b)).sum(tuple(range(a.dim() - 1))) / a.shape[:-1].numel()
    distance = mean.dot(mean)
    return distance.clamp(max=cap), distance


@jit(do_not_specialize=["rows"])
def _diversity_sums(
    sums: tl.tensor,
    tensors: tl.tuple,
    strides: tl.tuple,
    inner: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Reads every `groups`-th tile of a channel block. Writes their sum of a - b to sums [groups, C]."""
    group, groups = tl.program_id(1), tl.num_programs(1)
    column = get_tile_columns(tl.program_id(0) * WIDTH, WIDTH)
    total = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for first in range(0, tl.cdiv(rows, HEIGHT), groups):
        row, row_mask = get_tile_rows(first + group, rows, HEIGHT)
        a, b = make_views(tensors, strides, row, inner)
        total += tl.where(row_mask, load(a, column, COLUMNS, 0.0) - load(b, column, COLUMNS, 0.0), 0.0)
    tl.store(sums + group * COLUMNS + column, tl.sum(total, axis=0, keep_dims=True), mask=column < COLUMNS)


@jit(do_not_specialize=["groups", "rows"])
def _diversity_finish(
    saved: tl.tensor,
    results: tl.tuple,
    sums: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    cap: tl.tensor,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program. Reads sums. Writes min(cap, |m|^2) and |m|^2, and saves the mean m [C], then the gradient scale."""
    group = tl.arange(0, HEIGHT)[:, None]
    distance = 0.0
    for start in range(0, COLUMNS, WIDTH):
        column = get_tile_columns(start, WIDTH)
        tile = tl.load(sums + group * COLUMNS + column, mask=(group < groups) & (column < COLUMNS), other=0.0)
        mean = tl.sum(tile, axis=0, keep_dims=True) / rows
        tl.store(saved + column, mean, mask=column < COLUMNS)
        distance += tl.sum(mean * mean)
    tl.store(results[0], tl.where(distance > cap, cap, distance))
    tl.store(results[1], distance)
    tl.store(saved + COLUMNS, tl.where(distance > cap, 0.0, 2.0 / rows))


@jit
def _diversity_backward(
    saved: tl.tensor, gradients: tl.tuple, upstream: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Writes the gradient row [C] common to all rows: +- upstream 2 m / rows, or 0 above `cap`."""
    column = get_tile_columns(tl.program_id(0) * WIDTH, WIDTH)
    gradient = tl.load(upstream) * tl.load(saved + columns) * tl.load(saved + column, mask=column < columns)
    for i in tl.static_range(2):
        if gradients[i] is not None:
            tl.store(gradients[i] + column, (1 - 2 * i) * gradient, mask=column < columns)


def _allocate_outputs(a: Tensor, b: Tensor, cap: float) -> tuple[Tensor, Tensor, Tensor]:
    saved = a.new_empty(a.shape[-1] + 1, dtype=torch.float32)
    return saved.new_empty(()), saved.new_empty(()), saved


def _forward(results: tuple[Tensor, Tensor], saved: Tensor, a: Tensor, b: Tensor, cap: float) -> None:
    rows, columns = a.shape[:-1].numel(), a.shape[-1]
    tiles, column_tiles, tile = choose_tiling(rows, columns, max_width=128)
    groups = min(tiles, cdiv(_MAX_PROGRAMS, column_tiles))
    sums = saved.new_empty(groups, columns)
    strided = resolve_strides(a.shape[:-1], (a, b))
    launch_kernel(_diversity_sums, (column_tiles, groups), sums, *strided, rows, COLUMNS=columns, **tile)
    height = next_power_of_2(groups)
    width = min(next_power_of_2(columns), MAX_TILE_WIDTH // height)
    shape = {"COLUMNS": columns, "HEIGHT": height, "WIDTH": width}
    # Several threads hold each mean and store the same sum of squares. With FMA fusion, each would leave a different
    # square unrounded, and the last bit would depend on which thread stores last.
    options = {"num_warps": 16, "enable_fp_fusion": False}
    launch_kernel(_diversity_finish, (1,), saved, results, sums, groups, rows, cap, **shape, **options)


def _backward(gradients: Gradients, upstream: Gradients, saved: Tensor, a: Tensor, b: Tensor, cap: float) -> None:
    columns = a.shape[-1]
    launch_kernel(_diversity_backward, (cdiv(columns, 512),), saved, gradients, upstream[0], columns, WIDTH=512)


def _allocate_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[-1]).expand(x.shape)


DIVERSITY = LossOp(
    "diversity",
    "Tensor a, Tensor b, float cap",
    2,
    2,
    _run_reference,
    _allocate_outputs,
    _forward,
    _backward,
    _allocate_row,
)
