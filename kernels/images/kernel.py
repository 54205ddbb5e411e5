"""The kernels that gather, convert and normalise images.

An image is read as a flat vector of `size` = H * W * 3 values, so that loads are vectorised despite the three channels.
A block advances by the largest multiple of 48 that fits in it, which preserves the alignment and each lane's channel.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fastda.kernels.backend import cdiv, jit, launch_kernel, tl
from fastda.kernels.layers import allocate_dense

_SCALAR_POINTERS = ["index", "weight", "bias", "mean", "rstd"]  # loaded as scalars, so their alignment is irrelevant


@jit
def _select_channel(channel: tl.tensor, per_channel: tl.tuple) -> tl.tensor:
    return tl.where(channel == 0, per_channel[0], tl.where(channel == 1, per_channel[1], per_channel[2]))


@jit
def _load_channel(channel: tl.tensor, per_channel: tl.tensor) -> tl.tensor:
    values = tl.load(per_channel), tl.load(per_channel + 1), tl.load(per_channel + 2)
    return _select_channel(channel, values).to(tl.float32)


@jit
def _sum_by_channel(channel: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Return, for each lane, the sum over all lanes with the same channel."""
    red = tl.sum(tl.where(channel == 0, values, 0.0))
    green = tl.sum(tl.where(channel == 1, values, 0.0))
    blue = tl.sum(tl.where(channel == 2, values, 0.0))
    return _select_channel(channel, (red, green, blue))


@jit
def _locate_image(pool: tl.tensor, index: tl.tensor, image: tl.tensor, size: int) -> tl.tensor:
    if index is not None:
        image = tl.load(index + image).to(tl.int64)
    return pool + image * size


@jit(do_not_specialize_on_alignment=_SCALAR_POINTERS)
def _load_kernel(
    pool: tl.tensor, index: tl.tensor, images: tl.tensor, size: int,
    a0: float, a1: float, a2: float, b0: float, b1: float, b2: float, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """images = a * pool[index] + b, by channel. Reads and writes each value once."""
    image, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(_locate_image(pool, index, image, size) + i, i < size).to(tl.float32)
    converted = values * _select_channel(i % 3, (a0, a1, a2)) + _select_channel(i % 3, (b0, b1, b2))
    tl.store(images + image * size + i, converted, i < size)


@jit(do_not_specialize_on_alignment=_SCALAR_POINTERS)
def _instance_norm_kernel(
    pool: tl.tensor, index: tl.tensor, images: tl.tensor, out: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    mean: tl.tensor, rstd: tl.tensor, size: int, eps: float,
    a0: float, a1: float, a2: float, b0: float, b1: float, b2: float, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """x = a * pool[index] + b; out = (x - mean) * rstd * weight + bias, over each channel of each image.

    One program per image. Reads it twice; writes out, mean and rstd [n, 3], and x unless `images` is None.
    """
    image, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source, channel, is_active = _locate_image(pool, index, image, size), lane % 3, lane < BLOCK // 48 * 48
    origin = _load_channel(channel, source)  # shifting by the first pixel keeps the sums precise
    total, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK // 48 * 48):
        mask = is_active & (start + lane < size)
        d = tl.where(mask, tl.load(source + start + lane, mask).to(tl.float32) - origin, 0.0)
        total += d
        squares += d * d
    offset = _sum_by_channel(channel, total) * (3.0 / size)
    variance = _sum_by_channel(channel, squares) * (3.0 / size) - offset * offset
    a, b = _select_channel(channel, (a0, a1, a2)), _select_channel(channel, (b0, b1, b2))
    centre, inverse_std = origin + offset, tl.rsqrt(tl.where(variance < 0, 0.0, variance) * a * a + eps)
    tl.store(mean + image * 3 + lane, a * centre + b, lane < 3)
    tl.store(rstd + image * 3 + lane, inverse_std, lane < 3)
    gain, shift = a * inverse_std * _load_channel(channel, weight), _load_channel(channel, bias)
    for start in range(0, size, BLOCK // 48 * 48):
        mask = is_active & (start + lane < size)
        values = tl.load(source + start + lane, mask).to(tl.float32)
        tl.store(out + image * size + start + lane, (values - centre) * gain + shift, mask)
        if images is not None:
            tl.store(images + image * size + start + lane, a * values + b, mask)


@jit(do_not_specialize_on_alignment=_SCALAR_POINTERS)
def _instance_norm_backward_kernel(
    grad: tl.tensor, images: tl.tensor, weight: tl.tensor, mean: tl.tensor, rstd: tl.tensor, dx: tl.tensor,
    sums: tl.tensor, size: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """dx = weight * rstd * (g - mean(g) - z * mean(g * z)), where z is the normalised image.

    One program per image. Reads g and the image; writes dx, and sums [n, 2, 3] of g * z and g, unless they are None.
    """
    image, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offsets, channel, is_active = image * size + lane, lane % 3, lane < BLOCK // 48 * 48
    centre, inverse_std = _load_channel(channel, mean + image * 3), _load_channel(channel, rstd + image * 3)
    total, product = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK // 48 * 48):
        mask = is_active & (start + lane < size)
        g = tl.load(grad + offsets + start, mask, 0.0).to(tl.float32)
        total += g
        product += g * (tl.load(images + offsets + start, mask, 0.0) - centre)
    total, product = _sum_by_channel(channel, total), _sum_by_channel(channel, product) * inverse_std
    if sums is not None:
        tl.store(sums + image * 6 + lane, product, lane < 3)
        tl.store(sums + image * 6 + 3 + lane, total, lane < 3)
    if dx is not None:
        gain = _load_channel(channel, weight) * inverse_std
        mean_grad, slope = total * (3.0 / size), product * inverse_std * (3.0 / size)
        for start in range(0, size, BLOCK // 48 * 48):
            mask = is_active & (start + lane < size)
            g = tl.load(grad + offsets + start, mask).to(tl.float32)
            centred = tl.load(images + offsets + start, mask) - centre
            tl.store(dx + offsets + start, gain * (g - mean_grad - centred * slope), mask)


def _allocate_batch(pool: Tensor, index: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the fp32 batch, and the buffer that a kernel must fill: the batch, or None if it is a view of `pool`."""
    if index is None and pool.dtype == torch.float32:
        return pool.permute(0, 3, 1, 2), None
    images = allocate_dense((len(pool if index is None else index), 3, *pool.shape[1:3]), pool, torch.float32)
    return images, images


def _count_values(images: Tensor) -> int:
    return 3 * images.shape[2] * images.shape[3]


def _get_launch_options(images: Tensor) -> dict[str, int]:
    """16 uint8 values per thread are one 128-bit load. Unaligned sizes use scalar loads, with one register each."""
    return {"BLOCK": 4096 if _count_values(images) % 16 == 0 else 1024, "num_warps": 8, "maxnreg": 255}


def load(pool: Tensor, index: Tensor | None, a: Sequence[float], b: Sequence[float]) -> Tensor:
    pool, index = pool.contiguous(), None if index is None else index.contiguous()
    images, destination = _allocate_batch(pool, index)
    if destination is not None:
        size, options = _count_values(images), _get_launch_options(images)
        grid = len(images), cdiv(size, options["BLOCK"])
        launch_kernel(_load_kernel, grid, pool, index, images, size, *a, *b, **options)
    return images


def forward(
    pool: Tensor, index: Tensor | None, a: Sequence[float], b: Sequence[float], weight: Tensor, bias: Tensor,
    eps: float, dtype: torch.dtype,
) -> tuple[Tensor, ...]:  # fmt: skip
    pool, index = pool.contiguous(), None if index is None else index.contiguous()
    images, destination = _allocate_batch(pool, index)
    out, mean, rstd = allocate_dense(images.shape, images, dtype), *images.new_empty(2, len(images), 3)
    arguments = pool, index, destination, out, weight, bias, mean, rstd, _count_values(images), float(eps), *a, *b
    launch_kernel(_instance_norm_kernel, (len(images),), *arguments, **_get_launch_options(images))
    return images, out, mean, rstd


def backward(
    grad: Tensor, needs_grad: Sequence[bool], x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor
) -> Sequence[Tensor | None]:
    dx = allocate_dense(x.shape, x) if needs_grad[0] else None
    sums = x.new_empty(len(x), 2, 3) if needs_grad[1] or needs_grad[2] else None
    arguments = grad, x, weight, mean, rstd, dx, sums, _count_values(x)
    launch_kernel(_instance_norm_backward_kernel, (len(x),), *arguments, **_get_launch_options(x))
    return dx, *((None, None) if sums is None else sums.sum(0))
