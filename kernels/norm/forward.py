"""The grouped batch norm's forward kernels. The tiling is described in `tiles`."""

from __future__ import annotations

import torch
from torch import Tensor

from fastda.kernels.backend import jit, launch_kernel, tl
from fastda.kernels.layers import allocate_dense
from fastda.kernels.noise import apply_dropout_noise
from fastda.kernels.norm.plan import NormPlan
from fastda.kernels.norm.tiles import NO_DRAW, UNSPECIALIZED, choose_tiling, load_tile
from fastda.kernels.random import generate_stream_int16, open_stream


@jit
def _compute_moments(x: tl.tensor, start: int, stop: int, c: tl.tensor, C: int, ROWS: tl.constexpr) -> tl.tuple:
    """The mean of pixels start..stop and their summed squared deviations, shifted by the first pixel for stability."""
    pivot = tl.load(x + (start * C + c), c < C, 0.0).to(tl.float32)
    total, squares = tl.zeros([ROWS, c.shape[1]], tl.float32), tl.zeros([ROWS, c.shape[1]], tl.float32)
    for row in range(start, stop, ROWS):
        pixel = row + tl.arange(0, ROWS)[:, None]
        in_bounds = (pixel < stop) & (c < C)
        d = tl.where(in_bounds, tl.load(x + (pixel * C + c), in_bounds).to(tl.float32) - pivot, 0.0)
        total += d
        squares += d * d
    first = tl.sum(total, 0, keep_dims=True)
    return pivot + first / (stop - start), tl.sum(squares, 0, keep_dims=True) - first * first / (stop - start)


@jit
def _merge_moments(moments: tl.tensor, parts: int, pixels: int, c: tl.tensor, C: int) -> tl.tuple:
    """Merge a group's partial moments [parts, 3, C], shifted by the first part's mean for stability."""
    pivot = tl.load(moments + C + c, c < C, 0.0)
    total, squares = tl.zeros([64, c.shape[1]], tl.float32), tl.zeros([64, c.shape[1]], tl.float32)
    for row in range(0, parts, 64):
        part = row + tl.arange(0, 64)[:, None]
        entry, in_bounds = moments + part * 3 * C, (part < parts) & (c < C)
        count, d = tl.load(entry, part < parts, 0.0), tl.load(entry + C + c, in_bounds, 0.0) - pivot
        total += count * d
        squares += tl.load(entry + 2 * C + c, in_bounds, 0.0) + count * d * d
    first = tl.sum(total, 0, keep_dims=True)
    return pivot + first / pixels, tl.sum(squares, 0, keep_dims=True) - first * first / pixels


@jit(**UNSPECIALIZED)
def _moments_kernel(
    x: tl.tensor, moments: tl.tensor, pixels: int, part_size: int, C: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Reads x once. Writes moments [G, parts, 3, C]: each part's count, mean and summed squared deviations."""
    c, part, group = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(1), tl.program_id(2)
    start, stop = part * part_size, tl.minimum(part * part_size + part_size, pixels)
    group_mean, sum_squares = _compute_moments(x + group.to(tl.int64) * pixels * C, start, stop, c, C, ROWS)
    entry = moments + (group * tl.num_programs(1) + part) * 3 * C + c
    tl.store(entry, (stop - start).to(tl.float32), c < C)
    tl.store(entry + C, group_mean, c < C)
    tl.store(entry + 2 * C, sum_squares, c < C)


@jit(**UNSPECIALIZED)
def _norm_act_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, moments: tl.tensor, out: tl.tensor,
    mean: tl.tensor, var: tl.tensor, rstd: tl.tensor,
    pixels: int, units: int, part_size: int, parts: int, groups_per_row: int, C: int, H: int, W: int,
    eps: float, slope: float, state: tl.tensor, stream_id: int, hypothesis: int, domain: int, domains: int,
    POOL: tl.constexpr, MEAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out = tail(leaky_relu((x - mean) * rstd * weight + bias + residual)), with dropout and noise given a state.

    Reads the moments (or, if they are None, computes them), x and the residual once. Writes out, and from
    each group's first part mean, var and rstd [G, C].
    """
    c, part, group = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(1), tl.program_id(2)
    base = group.to(tl.int64) * pixels * C
    scale, shift = (
        tl.load(weight + group // groups_per_row * C + c, c < C),
        tl.load(bias + group // groups_per_row * C + c, c < C),
    )
    if moments is None:
        group_mean, sum_squares = _compute_moments(x + base, 0, pixels, c, C, ROWS)
    else:
        group_mean, sum_squares = _merge_moments(moments + group * parts * 3 * C, parts, pixels, c, C)
    sum_squares = tl.where(sum_squares < 0, 0.0, sum_squares)  # not tl.maximum, which would not propagate NaN
    inverse_std = tl.rsqrt(sum_squares / pixels + eps)
    writes_stats = (c < C) & (part == 0)
    tl.store(mean + group * C + c, group_mean, writes_stats)
    tl.store(var + group * C + c, sum_squares / (pixels - 1), writes_stats)
    tl.store(rstd + group * C + c, inverse_std, writes_stats)

    gain = scale * inverse_std
    start, stop, rows = part * part_size, tl.minimum(part * part_size + part_size, units), tl.arange(0, ROWS)[:, None]
    if MEAN:
        for image in range(start, stop, H * W):
            total = tl.zeros([ROWS, COLUMNS], tl.float32)
            for row in range(image, image + H * W, ROWS):
                _, value, _, _, in_bounds = load_tile(x + base, row + rows, image + H * W, c, C, H, W, gain, False)
                z = (value - group_mean) * gain + shift
                total += tl.where(in_bounds, tl.where(z > 0, z, z * slope), 0.0)
            target = out + (group.to(tl.int64) * pixels + image) // (H * W) * C + c
            tl.store(target, tl.sum(total, 0, keep_dims=True) / (H * W), c < C)
    else:
        outputs = pixels // (H * W) * (H >> 1) * (W >> 1) if POOL else pixels
        target = out + group.to(tl.int64) * outputs * C
        if state is not None:
            stream = open_stream(state, stream_id, hypothesis, domain, domains, group)
        for row in range(start, stop, ROWS):
            _, value, _, pixel, in_bounds = load_tile(x + base, row + rows, stop, c, C, H, W, gain, POOL)
            z = (value - group_mean) * gain + shift
            if residual is not None:
                z += tl.load(residual + base + (pixel * C + c), in_bounds).to(tl.float32)
            z = tl.where(z > 0, z, z * slope)
            if state is not None:
                z = apply_dropout_noise(
                    z, generate_stream_int16(stream, pixel, tl.program_id(0), C, COLUMNS), 1.0, True
                )
            tl.store(target + (pixel * C + c), z, in_bounds)


def compute_partial_moments(x: Tensor, groups: int) -> Tensor | None:
    """The partial statistics of a dense x, or None if its groups are small enough for a single kernel."""
    tiles = choose_tiling(x, groups, pool=False, per_thread=32)
    if tiles.is_small:
        return None
    grid, part_size = tiles.split(tiles.rows)
    moments = x.new_empty(groups, grid[1], 3, tiles.channels, dtype=torch.float32)
    launch_kernel(_moments_kernel, grid, x, moments, tiles.pixels, part_size, tiles.channels, **tiles.options)
    return moments


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, moments: Tensor | None, plan: NormPlan
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """See `reference.forward`. The output is saved only for the activation's sign after a residual."""
    moments = compute_partial_moments(x, plan.groups) if moments is None else moments.contiguous()
    pool, mean = plan.tail == "pool", plan.tail == "mean"
    tiles = choose_tiling(x, plan.groups, pool, per_thread=8 if pool or mean else 32 if residual is None else 16)
    area = tiles.height * tiles.width
    grid, part_size = tiles.split(area * max(tiles.rows // area, 1) if mean else tiles.rows)
    out, stats = (
        allocate_dense(plan.get_output_shape(x), x),
        x.new_empty(3, plan.groups, tiles.channels, dtype=torch.float32),
    )
    launch_kernel(
        _norm_act_kernel, grid, x, weight, bias, residual, moments, out, *stats,
        tiles.pixels, tiles.units, part_size, 0 if moments is None else moments.shape[1], plan.groups_per_row,
        tiles.channels, tiles.height, tiles.width, plan.eps, plan.slope,
        *(NO_DRAW if plan.draw is None else plan.draw.get_kernel_args()), POOL=pool, MEAN=mean, **tiles.options,
    )  # fmt: skip
    return out, stats, [out if residual is not None and plan.slope != 1 else None]
