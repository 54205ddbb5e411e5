"""The 3x3 convolution as an implicit matrix product, with batch statistics in its epilogue."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fastda.kernels.backend import INTERPRETED, cdiv, jit, launch_kernel, tl
from fastda.kernels.layers import allocate_dense, compute_part_size, count_group_pixels


class ConvTiles(NamedTuple):
    rows: int  # pixels in a tile
    columns: int  # output channels in a tile
    depth: int  # reduction block size, out of a patch's 9 * I values
    warps: int
    stages: int


def has_tensor_memory() -> bool:
    """Whether the current GPU is a data-part_mean Blackwell, which keeps accumulators in tensor memory."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (10, 11)


def list_tilings(inputs: int, outputs: int, dtype: torch.dtype) -> list[ConvTiles]:
    """Return the candidate tilings, the default first. Each costs a compilation, and fits in 99 KB of shared memory."""
    columns = 16 if outputs <= 16 else 64
    if dtype == torch.float32:
        return [ConvTiles(64, columns, 16, 4, 3)]
    if inputs % 16:  # such as RGB: patches are gathered element by element, one register each
        return [ConvTiles(64, columns, 32, 4, 1), ConvTiles(128, columns, 32, 8, 1)]
    if has_tensor_memory():  # a thread reads one accumulator row, and needs two statistics per element
        return [ConvTiles(128, columns, 64, 8, 3), ConvTiles(64, columns, 64, 4, 4)]
    large = ConvTiles(128, 128, 32, 8, 4) if outputs > 64 else ConvTiles(256, columns, 32, 8, 4)
    return [ConvTiles(128, columns, 64, 4, 3), ConvTiles(64, columns, 64, 4, 4), large]


@jit(do_not_specialize=["pixels", "part_size", "H", "W"])
def _conv3x3_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, moments: tl.tensor, pixels: int, part_size: int, H: int, W: int,
    IN: tl.constexpr, OUT: tl.constexpr, FLIP: tl.constexpr, UPCAST: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """out[p, o] = sum over the nine taps t and the channels i of x[p + t, i] * weight[o, t, i], zero past the edges.

    FLIP takes weight[i, 8 - t, o] instead, which gives the gradient to a convolution's input. A program covers one
    part of one group, tile by tile. It reads x [G, pixels, IN] nine times, eight of them from cache, and writes out;
    and, unless they are None, moments [G, parts, 3, OUT] of the rounded output, as `norm_forward` reads them.
    """
    o, part, group = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1), tl.program_id(2)
    x += group.to(tl.int64) * pixels * IN
    out += group.to(tl.int64) * pixels * OUT
    start, stop = part * part_size, tl.minimum(part * part_size + part_size, pixels)
    part_mean, sum_squares = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for row in range(start, stop, ROWS):
        pixel = row + tl.arange(0, ROWS)
        h, w = pixel // W % H, pixel % W
        column_mask = tl.where(w > 0, 1, 0) + 2 + tl.where(w < W - 1, 4, 0)
        taps = column_mask * (
            tl.where(h > 0, 1, 0) + 8 + tl.where(h < H - 1, 64, 0)
        )  # bit t: tap t is within the image
        taps = tl.where(pixel < stop, taps, 0)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(0, 9 * IN, DEPTH):
            k = step + tl.arange(0, DEPTH)
            tap = k // IN
            patch_offset = k + (tap // 3 * (W - 3) - W - 1) * IN  # three adjacent taps are contiguous
            patches = tl.load(
                x + (pixel[:, None] * IN + patch_offset[None, :]), taps[:, None] >> tap[None, :] & 1 != 0, 0.0
            )
            if FLIP:
                offset = ((k % IN * 9 + 8 - tap) * OUT)[:, None] + o[None, :]
            else:
                offset = k[:, None] + o[None, :] * (9 * IN)
            filters = tl.load(weight + offset, (k < 9 * IN)[:, None] & (o < OUT)[None, :], 0.0)
            if UPCAST:
                patches, filters = patches.to(tl.float32), filters.to(tl.float32)
            if patches.dtype == tl.float32:
                total = tl.dot(patches, filters, total, input_precision="tf32x3")  # tensor cores, at fp32's accuracy
            else:
                total = tl.dot(patches, filters, total)
        y, in_bounds = total.to(out.dtype.element_ty), (pixel < stop)[:, None]
        tl.store(out + (pixel[:, None] * OUT + o[None, :]), y, in_bounds & (o < OUT)[None, :])
        if moments is not None:  # the tile's mean and deviations, merged by Chan's rule
            count, previous_count = tl.minimum(stop - row, ROWS).to(tl.float32), (row - start).to(tl.float32)
            mean = tl.sum(y.to(tl.float32), 0) / count  # rows past the end hold zeros
            deviation, delta = tl.where(in_bounds, y.to(tl.float32) - mean[None, :], 0.0), mean - part_mean
            part_mean += delta * (count / (previous_count + count))
            sum_squares += (
                tl.sum(deviation * deviation, 0) + delta * (count * previous_count / (previous_count + count)) * delta
            )
    if moments is not None:
        entry = moments + (group * tl.num_programs(1) + part) * 3 * OUT + o
        tl.store(entry, (stop - start).to(tl.float32), o < OUT)
        tl.store(entry + OUT, part_mean, o < OUT)
        tl.store(entry + 2 * OUT, sum_squares, o < OUT)


def convolve(x: Tensor, weight: Tensor, groups: int, flip: bool, config: ConvTiles) -> tuple[Tensor, Tensor | None]:
    """The convolution and its moments; or, flipped, the gradient to the input given that to the output as x."""
    n, inputs, height, width = x.shape
    outputs = weight.shape[1 if flip else 0]
    out = allocate_dense((n, outputs, height, width), x)
    pixels, blocks = count_group_pixels(x if inputs > outputs else out, groups), cdiv(outputs, config.columns)
    part_size = compute_part_size(pixels, config.rows, blocks * groups)
    parts = cdiv(pixels, part_size)
    moments = None if flip else x.new_empty(groups, parts, 3, outputs, dtype=torch.float32)
    launch_kernel(
        _conv3x3_kernel, (blocks, parts, groups), x, weight, out, moments, pixels, part_size, height, width,
        IN=inputs, OUT=outputs, FLIP=flip, UPCAST=INTERPRETED,  # the interpreter cannot multiply bf16
        ROWS=config.rows, COLUMNS=config.columns, DEPTH=config.depth, num_warps=config.warps, num_stages=config.stages,
        maxnreg=255,  # without an explicit limit, ptxas spills registers to raise occupancy
    )  # fmt: skip
    return out, moments
