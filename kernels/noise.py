"""Dropout with p = 0.5, optionally followed by Gaussian noise."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastda.kernels.backend import cdiv, jit, launch_kernel, next_power_of_2, tl, uses_triton
from fastda.kernels.layers import allocate_dense, attach_backward, count_group_pixels, make_dense, view_groups
from fastda.kernels.random import (
    DRAW_SCALARS,
    Draw,
    bits_to_normal,
    compute_normal_quantile,
    generate_int16,
    generate_stream_int16,
    generate_stream_words,
    generate_words,
    open_stream,
)

_WORDS_PER_PROGRAM = 64  # of `_dropout_kernel`


def _generate_bits(draw: Draw, shape: Sequence[int]) -> Tensor:
    return generate_int16(draw, math.prod(shape) // (draw.groups * shape[1]), shape[1])


def masks(draw: Draw, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the keep mask and the standard normal noise that `dropout_noise` applies to an input of `shape`."""
    bits = _generate_bits(draw, shape).reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return (bits & 1).bool(), bits_to_normal(bits)


def compute_reference_forward(x: Tensor, draw: Draw, sigma: float) -> tuple[Tensor, Tensor]:
    """Return the output and each element's factor (0 or 2). On a CPU, saving it is cheaper than regenerating it."""
    bits = _generate_bits(draw, x.shape)
    factor, output = allocate_dense(x.shape, x), allocate_dense(x.shape, x)
    view_groups(factor, draw.groups).copy_((bits & 1).mul_(2))
    torch.mul(x, factor, out=output)
    if sigma:
        view_groups(output, draw.groups).add_(bits_to_normal(bits, x.dtype), alpha=sigma)
    return output, factor


@jit
def apply_dropout_noise(x: tl.tensor, bits: tl.tensor, sigma: float, NOISE: tl.constexpr) -> tl.tensor:
    """Bit 0 is the keep mask and the other bits select the noise. Without noise, this also computes the backward."""
    x *= (bits & 1).to(tl.float32) * 2
    if NOISE:
        x += sigma * compute_normal_quantile(bits)
    return x


@jit(do_not_specialize=[*DRAW_SCALARS, "pixels"])
def _dropout_noise_kernel(
    x: tl.tensor, out: tl.tensor, pixels: int, C: int, sigma: float,
    state: tl.tensor, stream_id: int, hypothesis: int, domain: int, domains: int,
    NOISE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out = x * keep * 2 + sigma * normal. Reads x [G, pixels, C] and writes out, once each."""
    pixel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    c, group = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(2)
    offset, mask = group.to(tl.int64) * pixels * C + (pixel * C + c), (pixel < pixels) & (c < C)
    stream = open_stream(state, stream_id, hypothesis, domain, domains, group)
    bits = generate_stream_int16(stream, pixel, tl.program_id(1), C, COLUMNS)
    tl.store(out + offset, apply_dropout_noise(tl.load(x + offset, mask).to(tl.float32), bits, sigma, NOISE), mask)


def _launch_dropout_noise(x: Tensor, draw: Draw, sigma: float) -> Tensor:
    out, pixels, channels = allocate_dense(x.shape, x), count_group_pixels(x, draw.groups), x.shape[1]
    columns = min(max(next_power_of_2(channels), 8), 64)
    rows = 2048 // columns
    grid = cdiv(pixels, rows), cdiv(channels, columns), draw.groups
    arguments = x, out, pixels, channels, float(sigma), *draw.get_kernel_args()
    launch_kernel(_dropout_noise_kernel, grid, *arguments, NOISE=sigma != 0, ROWS=rows, COLUMNS=columns, num_warps=8)
    return out


def dropout_noise(x: Tensor, draw: Draw, sigma: float = 1.0) -> Tensor:
    """Return `x * keep * 2 + sigma * normal`.

    Args:
        x: [N, C, H, W] or [N, C], in `draw.groups` equal groups of rows.
        draw: The random streams. `draw.state` must not change before the backward pass.
        sigma: The standard deviation of the noise.
    """
    dense = make_dense(x.detach())
    if uses_triton(x):
        output = _launch_dropout_noise(dense, draw, sigma)
        return attach_backward(output, [x], lambda grad, _: [_launch_dropout_noise(grad, draw, 0)], [])
    output, factor = compute_reference_forward(dense, draw, sigma)
    return attach_backward(output, [x], lambda grad, _, factor: [grad * factor], [factor])


@jit(do_not_specialize=DRAW_SCALARS)
def _dropout_kernel(
    x: tl.tensor, out: tl.tensor, n: int, count: int,
    state: tl.tensor, stream_id: int, hypothesis: int, domain: int, domains: int, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """out = x * keep * 2, for forward and backward. Reads x [G, n] and writes out, once each."""
    block, group = tl.program_id(0), tl.program_id(1)
    stream = open_stream(state, stream_id, hypothesis, domain, domains, group)
    word = generate_stream_words(stream, block * (WORDS // 4) + tl.arange(0, WORDS // 4)[None, :])
    bit, word_index = tl.arange(0, 32)[:, None], block * WORDS + tl.arange(0, WORDS)[None, :]
    i = bit * count + word_index
    offset, mask = group.to(tl.int64) * n + i, (word_index < count) & (i < n)
    tl.store(out + offset, apply_dropout_noise(tl.load(x + offset, mask).to(tl.float32), word >> bit, 0.0, False), mask)


def dropout(x: Tensor, draw: Draw) -> Tensor:
    """Return `x * keep * 2` for `x` [N, C], from one bit per element. `draw.state` must not change before backward.

    If a group uses `count` words, bit b of word w is the keep mask of its element b * count + w.
    """
    n = count_group_pixels(x, draw.groups) * x.shape[1]
    count = cdiv(n, 32)
    if not uses_triton(x):
        bit = torch.arange(32, dtype=torch.int32, device=x.device).view(-1, 1)
        shifted = generate_words(draw, cdiv(count, 4))[:, None, :count] >> bit
        factor = shifted.bitwise_left_shift_(30).bitwise_and_(1 << 30).view(torch.float32)  # 1 << 30 is fp32 2.0
        return x * factor.flatten(1)[:, :n].reshape(x.shape).to(x.dtype)

    def launch_dropout(values: Tensor) -> Tensor:
        out, grid = allocate_dense(values.shape, values), (cdiv(count, _WORDS_PER_PROGRAM), draw.groups)
        arguments = values, out, n, count, *draw.get_kernel_args()
        launch_kernel(_dropout_kernel, grid, *arguments, WORDS=_WORDS_PER_PROGRAM, num_warps=8)
        return out

    return attach_backward(launch_dropout(make_dense(x.detach())), [x], lambda grad, _: [launch_dropout(grad)], [])
