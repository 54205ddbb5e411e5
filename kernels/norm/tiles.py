"""Tiling shared by the grouped batch norm's forward and backward kernels.

x is [G, pixels, C]. The grid is (blocks of channels, parts of a group, G), and a part is a range of units: pixels, or
2x2 windows under a pool. A first kernel writes partial sums per part; every program of the second reduces them for its
channels, in a fixed order. For a small group, each program computes the sums itself in a single kernel.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fastda.kernels.backend import cdiv, jit, next_power_of_2, tl
from fastda.kernels.layers import compute_part_size, count_group_pixels
from fastda.kernels.random import DRAW_SCALARS

WARPS = 8
# Only C's divisibility changes the code. One compilation then serves every batch size, image size and layer.
UNSPECIALIZED = {
    "do_not_specialize": [
        "pixels",
        "units",
        "part_size",
        "parts",
        "H",
        "W",
        "groups_per_row",
        "first",
        "reduce_affine",
        *DRAW_SCALARS,
    ],
    "do_not_specialize_on_alignment": ["weight", "bias", "mean", "var", "rstd", "dweight", "dbias"],
}
NO_DRAW = None, 0, 0, 0, 1


class Tiling(NamedTuple):
    groups: int
    pixels: int
    units: int
    channels: int
    height: int
    width: int
    rows: int  # a tile's shape is `rows` units by `columns` channels
    columns: int
    dtype: torch.dtype

    @property
    def is_small(self) -> bool:
        return self.pixels * min(self.channels, self.columns) <= 16384

    def split(self, multiple: int) -> tuple[tuple[int, int, int], int]:
        """Return the grid, and the unit count of a part, divisible by `multiple`. No part is empty."""
        blocks = cdiv(self.channels, self.columns)
        part_size = compute_part_size(self.units, multiple, blocks * self.groups)
        return (blocks, cdiv(self.units, part_size), self.groups), part_size

    @property
    def options(self) -> dict[str, int]:
        """At 128 registers two programs fit on an SM, so a whole grid runs at once. Small groups and other dtypes
        can need more; without an explicit `maxnreg`, ptxas spills."""
        registers = 128 if self.dtype == torch.bfloat16 and not self.is_small else 255
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": WARPS, "maxnreg": registers}

    @property
    def high_register_options(self) -> dict[str, int]:
        """The same tile on half the threads, each with twice the registers. Two programs still fit on an SM, and
        with wide loads a thread's two rows use the same channel statistics, which saves registers."""
        halve_warps = self.options["maxnreg"] == 128 and self.channels % 16 == 0
        return self.options | {"num_warps": WARPS // 2, "maxnreg": 255} if halve_warps else self.options


def choose_tiling(x: Tensor, groups: int, pool: bool, per_thread: int) -> Tiling:
    """Give each thread `per_thread` elements if loads can be vectorised, and 4 otherwise."""
    channels, height, width = (*x.shape[1:], 1, 1)[:3]
    pixels = count_group_pixels(x, groups)
    units = len(x) // groups * cdiv(height, 2) * cdiv(width, 2) if pool else pixels
    columns = min(max(next_power_of_2(channels), 8), 32)  # 32 limits the partial sums, and is 64 bytes of bf16
    rows = 32 * WARPS * (per_thread if channels % 16 == 0 else 4) // columns
    return Tiling(groups, pixels, units, channels, height, width, rows, columns, x.dtype)


@jit
def load_tile(
    x: tl.tensor, unit: tl.tensor, stop: int, c: tl.tensor, C: int, H: int, W: int, gain: tl.tensor, POOL: tl.constexpr
) -> tl.tuple:
    """Load the units [rows, 1] below `stop` of one group.

    Returns the (offset, mask, value) of each of a unit's pixels; the pooled value, which is the first
    maximum after scaling by `gain`; its index among those pixels; and the unit's pixel in the output, with its mask.
    A window that overlaps an odd edge has no output, but its pixels count in the statistics and get a gradient.
    """
    in_bounds = (unit < stop) & (c < C)
    if POOL:
        window_columns, window_rows = (W + 1) >> 1, (H + 1) >> 1
        w, h, n = unit % window_columns, unit // window_columns % window_rows, unit // window_columns // window_rows
        top, right, below = (
            ((n * H + 2 * h) * W + 2 * w) * C + c,
            in_bounds & (2 * w + 1 < W),
            in_bounds & (2 * h + 1 < H),
        )
        offsets, masks = (top, top + C, top + W * C, top + W * C + C), (in_bounds, right, below, right & below)
        maximum = tl.load(x + top, in_bounds, 0.0).to(tl.float32)
        corners, argmax = ((top, in_bounds, maximum),), tl.zeros(maximum.shape, tl.int32)
        for i in tl.static_range(1, 4):
            value = tl.load(x + offsets[i], masks[i], 0.0).to(tl.float32)
            corners += ((offsets[i], masks[i], value),)  # type: ignore[assignment]
            larger = (value - maximum) * gain > 0
            maximum, argmax = tl.where(larger, value, maximum), tl.where(larger, i, argmax)
        pixel, in_bounds = (n * (H >> 1) + h) * (W >> 1) + w, masks[3]
    else:
        maximum = tl.load(x + (unit * C + c), in_bounds, 0.0).to(tl.float32)
        corners, argmax, pixel = ((unit * C + c, in_bounds, maximum),), 0, unit
    return corners, maximum, argmax, pixel, in_bounds
