"""Builds a `LossOp` from two per-row Triton functions, adding addressing, row reduction and saved statistics.

    values(inputs, settings, COLUMNS, WIDTH) -> (values, weights, statistics)

takes a view of each input and returns tuples of [R, 1] columns: each result's value, its weight in a mean, and the
statistics to save for the backward pass.

    gradients(inputs, settings, saved, upstream, column, COLUMNS) -> a tile for each differentiable input

takes those statistics and each result's incoming gradient [R, 1], already divided by its total weight.

`saved` is fp32: each result's divisor, then each row's statistics. There are no atomics, so results are deterministic.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastda.kernels.backend import jit, launch_kernel, tl
from fastda.kernels.losses.loss_op import Gradients, LossOp
from fastda.kernels.losses.tiles import get_tile_columns, get_tile_rows, make_view, make_views, store
from fastda.kernels.losses.tiling import TILE_SIZE, choose_tiling, resolve_strides


@jit
def _store_result(out: tl.tensor, divisor: tl.tensor, value: tl.tensor, weight: tl.tensor, MEAN: tl.constexpr) -> None:
    if MEAN:
        tl.store(out, value / weight)
        tl.store(divisor, weight)
    else:
        tl.store(out, value)
        tl.store(divisor, 1.0)


@jit(do_not_specialize=["rows"])
def _rows_forward(
    saved: tl.tensor,
    results: tl.tuple,
    partials: tl.tensor,
    inputs: tl.tuple,
    strides: tl.tuple,
    settings: tl.tuple,
    rows: tl.tensor,
    inner: tl.tensor,
    VALUES: tl.constexpr,
    REDUCTION: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Reads a tile of rows. Writes their statistics, and their values, their reduction or a partial sum."""
    tile = tl.program_id(0)
    row, row_mask = get_tile_rows(tile, rows, HEIGHT)
    values, weights, statistics = VALUES(make_views(inputs, strides, row, inner), settings, COLUMNS, WIDTH)
    for i in tl.static_range(len(statistics)):
        tl.store(saved + len(results) + row * len(statistics) + i, statistics[i], mask=row_mask)
    for i in tl.static_range(len(results)):
        if REDUCTION == "none":
            tl.store(results[i] + row, values[i], mask=row_mask)
            tl.store(saved + i, 1.0, mask=tile == 0)
        else:
            value, weight = tl.sum(tl.where(row_mask, values[i], 0.0)), tl.sum(tl.where(row_mask, weights[i], 0.0))
            if partials is None:
                _store_result(results[i], saved + i, value, weight, REDUCTION == "mean")
            else:
                tl.store(partials + 2 * i * tl.num_programs(0) + tile, value)
                tl.store(partials + (2 * i + 1) * tl.num_programs(0) + tile, weight)


@jit
def _rows_reduce(
    saved: tl.tensor, results: tl.tuple, partials: tl.tensor, tiles: tl.tensor, MEAN: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """One program. Reads partials [results, (value, weight), tiles]; writes each result and its divisor."""
    for i in tl.static_range(len(results)):
        value, weight = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
        for start in range(0, tiles, WIDTH):
            tile = start + tl.arange(0, WIDTH)
            value += tl.load(partials + 2 * i * tiles + tile, mask=tile < tiles, other=0.0)
            weight += tl.load(partials + (2 * i + 1) * tiles + tile, mask=tile < tiles, other=0.0)
        _store_result(results[i], saved + i, tl.sum(value), tl.sum(weight), MEAN)


@jit(do_not_specialize=["rows"])
def _rows_backward(
    saved: tl.tensor,
    gradients: tl.tuple,
    inputs: tl.tuple,
    upstream: tl.tuple,
    strides: tl.tuple,
    settings: tl.tuple,
    rows: tl.tensor,
    inner: tl.tensor,
    GRADIENTS: tl.constexpr,
    STATISTICS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Reads one tile of each input, its rows' statistics and incoming gradients. Writes that tile of each gradient."""
    chunks: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    row, row_mask = get_tile_rows(tl.program_id(0) // chunks, rows, HEIGHT)
    column = get_tile_columns(tl.program_id(0) % chunks * WIDTH, WIDTH)
    results: tl.constexpr = len(strides) - len(inputs)  # Triton 3.6 cannot take the length of a tuple that holds None
    statistics: tl.tuple = ()
    for i in tl.static_range(STATISTICS):
        statistics += (tl.load(saved + results + row * STATISTICS + i),)
    scales: tl.tuple = ()
    for i in tl.static_range(results):
        if upstream[i] is None:
            scales += (tl.zeros(row.shape, tl.float32),)
        else:
            scales += (tl.load(make_view(upstream[i], strides[len(inputs) + i], row, inner)[0]) / tl.load(saved + i),)
    tiles = GRADIENTS(make_views(inputs, strides, row, inner), settings, statistics, scales, column, COLUMNS)
    for i in tl.static_range(len(tiles)):
        if gradients[i] is not None:
            store(gradients[i], tiles[i], row, row_mask, column, COLUMNS)


def make_row_loss(
    name: str,
    schema: str,
    reference: Callable[..., Any],
    values: Any,
    gradients: Any,
    operands: Callable[..., tuple[tuple[Tensor, ...], tuple]],
    *,
    statistics: int,
    differentiable: int = 1,
    results: int = 1,
    asserts: bool = False,
) -> LossOp:
    """Return the op with arguments (`schema`..., reduction). `operands` splits the former into (inputs, settings)."""
    # Triton compiles assertions only in debug mode, which would also check every integer operation for overflow.
    checks = {"debug": True, "sanitize_overflow": False} if asserts else {}

    def allocate(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
        shape = x.shape[:-1] if args[-1] == "none" else ()
        saved = x.new_empty(results + x.numel() // x.shape[-1] * statistics, dtype=torch.float32)
        return *[saved.new_empty(shape) for _ in range(results)], saved

    def forward(outputs: tuple[Tensor, ...], saved: Tensor, *args: Any) -> None:
        shape, reduction = args[0].shape, args[-1]
        rows, columns = shape[:-1].numel(), shape[-1]
        inputs, settings = operands(*args[:-1])
        strided, strides, inner = resolve_strides(shape[:-1], inputs)
        tiles, _, tile = choose_tiling(rows, columns, prefer_single_tile=reduction != "none")
        partials = saved.new_empty(results, 2, tiles) if tiles > 1 and reduction != "none" else None
        arguments = (saved, outputs, partials, strided, strides, settings, rows, inner)
        launch_kernel(
            _rows_forward, (tiles,), *arguments, VALUES=values, REDUCTION=reduction, COLUMNS=columns, **tile, **checks
        )
        if partials is not None:
            launch_kernel(
                _rows_reduce, (1,), saved, outputs, partials, tiles, MEAN=reduction == "mean", WIDTH=8192, num_warps=16
            )

    def backward(outputs: Gradients, upstream: Gradients, saved: Tensor, *args: Any) -> None:
        shape = args[0].shape
        rows, columns = shape[:-1].numel(), shape[-1]
        inputs, settings = operands(*args[:-1])
        strided, strides, inner = resolve_strides(shape[:-1], (*inputs, *upstream))
        tiles, chunks, tile = choose_tiling(rows, columns, max_width=TILE_SIZE)
        arguments = (saved, outputs, strided[:-results], strided[-results:], strides, settings, rows, inner)
        constants = {"GRADIENTS": gradients, "STATISTICS": statistics, "COLUMNS": columns, **tile}
        launch_kernel(_rows_backward, (tiles * chunks,), *arguments, **constants)

    return LossOp(name, f"{schema}, str reduction", differentiable, results, reference, allocate, forward, backward)
