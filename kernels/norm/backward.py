"""The grouped batch norm's backward kernels. The tiling is described in `tiles`.

With n = (x - mean) * rstd, and dz the gradient to n * weight + bias:
dbias = sum(dz), dweight = sum(dz * n), dx = weight * rstd * (dz - mean(dz) - n * mean(dz * n)).
"""

from __future__ import annotations

import torch
from torch import Tensor

from fastda.kernels.backend import jit, launch_kernel, tl
from fastda.kernels.layers import allocate_dense
from fastda.kernels.noise import apply_dropout_noise
from fastda.kernels.norm.plan import GradientMask, NormPlan
from fastda.kernels.norm.tiles import NO_DRAW, UNSPECIALIZED, choose_tiling, load_tile
from fastda.kernels.random import generate_stream_int16, open_stream


@jit
def _load_group(
    x: tl.tensor, grad: tl.tensor, mean: tl.tensor, rstd: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    group: tl.tensor, pixels: int, c: tl.tensor, C: int, H: int, W: int, POOL: tl.constexpr, MEAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return a group's offset, its x and gradient pointers, and its channels' mean, rstd, weight and bias."""
    outputs = pixels // (H * W) * (H >> 1) * (W >> 1) if POOL else pixels // (H * W) if MEAN else pixels
    base, grad = group.to(tl.int64) * pixels * C, grad + group.to(tl.int64) * outputs * C
    group_mean, inverse_std = tl.load(mean + group * C + c, c < C, 0.0), tl.load(rstd + group * C + c, c < C, 0.0)
    return base, x + base, grad, group_mean, inverse_std, scale, shift


@jit
def _backpropagate_tile(
    group_data: tl.tuple, out: tl.tensor, stream: tl.tuple, unit: tl.tensor, stop: int, c: tl.tensor,
    C: int, H: int, W: int, slope: float, POOL: tl.constexpr, MEAN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Backpropagate a tile's gradient through the tail and activation. Returns dz and three results of `load_tile`."""
    base, x, grad, group_mean, inverse_std, scale, shift = group_data
    gain = scale * inverse_std
    corners, value, argmax, pixel, in_bounds = load_tile(x, unit, stop, c, C, H, W, gain, POOL)
    if MEAN:
        dz = tl.load(grad + (pixel // (H * W) * C + c), in_bounds, 0.0).to(tl.float32) * (1.0 / (H * W))
    else:
        dz = tl.load(grad + (pixel * C + c), in_bounds, 0.0).to(tl.float32)
    if stream is not None:
        dz = apply_dropout_noise(dz, generate_stream_int16(stream, pixel, tl.program_id(0), C, c.shape[1]), 0.0, False)
    if out is None:
        z = (value - group_mean) * gain + shift
    else:
        z = tl.load(out + base + (pixel * C + c), in_bounds, 0.0).to(tl.float32)
    return tl.where(z > 0, dz, dz * slope), corners, value, argmax


@jit
def _compute_sums(
    group_data: tl.tuple, out: tl.tensor, stream: tl.tuple, start: int, stop: int, c: tl.tensor,
    C: int, H: int, W: int, slope: float, POOL: tl.constexpr, MEAN: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """sum(dz) and sum(dz * n) over the units start..stop."""
    total, product = tl.zeros([ROWS, c.shape[1]], tl.float32), tl.zeros([ROWS, c.shape[1]], tl.float32)
    for row in range(start, stop, ROWS):
        unit = row + tl.arange(0, ROWS)[:, None]
        dz, _, value, _ = _backpropagate_tile(group_data, out, stream, unit, stop, c, C, H, W, slope, POOL, MEAN)
        total += dz
        product += dz * (value - group_data[3])
    return tl.sum(total, 0, keep_dims=True), tl.sum(product, 0, keep_dims=True) * group_data[4]


@jit
def _reduce_parts(sums: tl.tensor, parts: int, c: tl.tensor, C: int) -> tl.tuple:
    total, product = tl.zeros([64, c.shape[1]], tl.float32), tl.zeros([64, c.shape[1]], tl.float32)
    for row in range(0, parts, 64):
        part = row + tl.arange(0, 64)[:, None]
        entry, in_bounds = sums + (part * 2 * C + c), (part < parts) & (c < C)
        total += tl.load(entry, in_bounds, 0.0)
        product += tl.load(entry + C, in_bounds, 0.0)
    return tl.sum(total, 0, keep_dims=True), tl.sum(product, 0, keep_dims=True)


@jit(**UNSPECIALIZED)
def _norm_sums_kernel(
    grad: tl.tensor, x: tl.tensor, out: tl.tensor, weight: tl.tensor, bias: tl.tensor, mean: tl.tensor, rstd: tl.tensor,
    sums: tl.tensor, pixels: int, units: int, part_size: int, groups_per_row: int, first: int,
    C: int, H: int, W: int, slope: float, state: tl.tensor, stream_id: int, hypothesis: int, domain: int, domains: int,
    POOL: tl.constexpr, MEAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Reads grad, x and, after a residual, out. Writes sums [G, parts, 2, C]: each part's sum(dz) and sum(dz * n)."""
    c, part, group = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(1), tl.program_id(2)
    affine = (first + group) // groups_per_row * C + c
    scale, shift = tl.load(weight + affine, c < C, 0.0), tl.load(bias + affine, c < C, 0.0)
    group_data = _load_group(x, grad, mean, rstd, scale, shift, group, pixels, c, C, H, W, POOL, MEAN)
    stream = None if state is None else open_stream(state, stream_id, hypothesis, domain, domains, group)
    stop = tl.minimum(part * part_size + part_size, units)
    total, product = _compute_sums(group_data, out, stream, part * part_size, stop, c, C, H, W, slope, POOL, MEAN, ROWS)
    entry = sums + (group * tl.num_programs(1) + part) * 2 * C + c
    tl.store(entry, total, c < C)
    tl.store(entry + C, product, c < C)


@jit(**UNSPECIALIZED)
def _norm_backward_kernel(
    grad: tl.tensor, x: tl.tensor, out: tl.tensor, weight: tl.tensor, bias: tl.tensor, mean: tl.tensor, rstd: tl.tensor,
    sums: tl.tensor, pixels: int, units: int, part_size: int, groups_per_row: int, first: int,
    C: int, H: int, W: int, slope: float, state: tl.tensor, stream_id: int, hypothesis: int, domain: int, domains: int,
    dx: tl.tensor, dresidual: tl.tensor, dweight: tl.tensor, dbias: tl.tensor, reduce_affine: int,
    POOL: tl.constexpr, MEAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Reads the sums (or, if they are None, computes them), and the inputs of `_norm_sums_kernel`.

    Writes dx and dresidual = dz. If `reduce_affine` is 1, the first part of the last group that uses a row of the
    weight also reduces the sums of the other groups that use it, and writes that row of dweight and dbias.
    """
    c, part, group = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(1), tl.program_id(2)
    affine, parts = (first + group) // groups_per_row * C + c, tl.num_programs(1)
    scale, shift = tl.load(weight + affine, c < C, 0.0), tl.load(bias + affine, c < C, 0.0)
    writes_affine = (reduce_affine == 1) & (part == 0) & (group % groups_per_row == groups_per_row - 1)
    total, product = tl.zeros([1, COLUMNS], tl.float32), tl.zeros([1, COLUMNS], tl.float32)
    bias_grad, weight_grad = total, product
    for relative_index in range(tl.where(writes_affine, 1 - groups_per_row, 0), 1):  # ends with this program's group
        other = group + relative_index
        if sums is None:
            other_data = _load_group(x, grad, mean, rstd, scale, shift, other, pixels, c, C, H, W, POOL, MEAN)
            noise = None if state is None else open_stream(state, stream_id, hypothesis, domain, domains, other)
            total, product = _compute_sums(other_data, out, noise, 0, units, c, C, H, W, slope, POOL, MEAN, ROWS)
        else:
            total, product = _reduce_parts(sums + other * parts * 2 * C, parts, c, C)
        bias_grad += total
        weight_grad += product
    tl.store(dbias + affine, bias_grad, (c < C) & writes_affine)
    tl.store(dweight + affine, weight_grad, (c < C) & writes_affine)

    group_data = _load_group(x, grad, mean, rstd, scale, shift, group, pixels, c, C, H, W, POOL, MEAN)
    stream = None if state is None else open_stream(state, stream_id, hypothesis, domain, domains, group)
    base, group_mean, inverse_std, stop = (
        group_data[0],
        group_data[3],
        group_data[4],
        tl.minimum(part * part_size + part_size, units),
    )
    gain, mean_grad, projection = scale * inverse_std, total / pixels, product * inverse_std / pixels
    for row in range(part * part_size, stop, ROWS):
        unit = row + tl.arange(0, ROWS)[:, None]
        dz, corners, _, argmax = _backpropagate_tile(group_data, out, stream, unit, stop, c, C, H, W, slope, POOL, MEAN)
        for i in tl.static_range(4 if POOL else 1):
            offset, in_bounds, value = corners[i]
            corner_grad = tl.where(argmax == i, dz, 0.0) if POOL else dz
            tl.store(
                dx + base + offset, gain * (corner_grad - mean_grad - (value - group_mean) * projection), in_bounds
            )
            if dresidual is not None:
                tl.store(dresidual + base + offset, dz, in_bounds)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, stats: Tensor, saved: list[Tensor | None], plan: NormPlan,
    mask: GradientMask,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """See `reference.backward`."""
    pool, mean = plan.tail == "pool", plan.tail == "mean"
    tiles = choose_tiling(x, plan.groups, pool, per_thread=8 if pool else 16)
    grid, part_size = tiles.split(tiles.rows)
    sums = None if tiles.is_small else x.new_empty(plan.groups, grid[1], 2, tiles.channels, dtype=torch.float32)
    arguments = (
        grad, x, saved[0], weight, bias, stats[0], stats[2], sums, tiles.pixels, tiles.units, part_size,
        plan.groups_per_row, plan.first, tiles.channels, tiles.height, tiles.width, plan.slope,
        *(NO_DRAW if plan.draw is None else plan.draw.get_kernel_args()),
    )  # fmt: skip
    if sums is not None:
        launch_kernel(_norm_sums_kernel, grid, *arguments, POOL=pool, MEAN=mean, **tiles.options)
    dx, dresidual = (
        allocate_dense(x.shape, x),
        allocate_dense(x.shape, x) if mask.residual and plan.slope != 1 else None,
    )
    dweight, dbias, reduce_affine = torch.empty_like(weight), torch.empty_like(bias), mask.weight or mask.bias
    results = dx, dresidual, dweight, dbias
    options = tiles.high_register_options if pool else tiles.options  # a pool keeps four values live
    launch_kernel(
        _norm_backward_kernel, grid, *arguments, *results, int(reduce_affine), POOL=pool, MEAN=mean, **options
    )
    if mask.residual and dresidual is None:
        dresidual = grad
    return dx, dweight if reduce_affine else None, dbias if reduce_affine else None, dresidual
