"""Host-side choice of tile shapes and row strides for the loss kernels. `tiles` describes the addressing."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastda.kernels.backend import cdiv, next_power_of_2, tl

TILE_SIZE = 1024  # elements per program when the input needs many programs
MAX_TILE_WIDTH = 8192  # the limit at which two inputs and their exponentials fit in registers
_MAX_SINGLE_TILE_SIZE = 4096


class StridedTensors(NamedTuple):
    tensors: tuple[Tensor | None, ...]
    strides: tuple[tuple, ...]  # for each tensor: (outer / unit, inner / unit, unit, column)
    inner: int


class Tiling(NamedTuple):
    row_tiles: int
    chunks: int  # tiles per row
    options: dict[str, int]


@functools.lru_cache(maxsize=1024)
def factor_alignment(*sizes: int) -> tuple:
    """Return (*(size / unit), unit), where the constexpr `unit` is the largest of 1, 2, 4 and 8 that divides `sizes`.

    Triton vectorises a load only if it can prove the alignment, and it specialises only on multiples of 16, which
    excludes e.g. rows of 1,000 classes.
    """
    unit = math.gcd(8, *sizes)
    return *(size // unit for size in sizes), tl.constexpr(unit)


def resolve_strides(row_shape: Sequence[int], tensors: Sequence[Tensor | None]) -> StridedTensors:
    """Return row strides of tensors [*row_shape, columns], [*row_shape] or []. Copies if over two are needed."""
    folded = _fold_dimensions(row_shape, tuple([() if x is None else x.stride() for x in tensors]))
    if folded is None:
        return resolve_strides(row_shape, [None if x is None else x.contiguous() for x in tensors])
    return StridedTensors(tuple(tensors), *folded)


@functools.lru_cache(maxsize=1024)
def _fold_dimensions(shape: Sequence[int], strides: tuple[tuple[int, ...], ...]) -> tuple[tuple, int] | None:
    padded = [(*s, *[0] * (len(shape) + 1 - len(s))) for s in strides]
    dims: list[tuple[int, list[int]]] = []  # (size, each tensor's stride)
    for dim, size in enumerate(shape):
        steps = [s[dim] for s in padded]
        if dims and dims[-1][1] == [size * step for step in steps]:
            dims[-1] = (dims[-1][0] * size, steps)
        elif size != 1:
            dims.append((size, steps))
    if len(dims) > 2:
        return None
    (_, outer_steps), (inner, inner_steps) = dims + [(1, [0] * len(strides))] * (2 - len(dims))
    steps_by_tensor = zip(outer_steps, inner_steps, padded, strict=True)
    return tuple((*factor_alignment(o, i), s[-1]) for o, i, s in steps_by_tensor), inner


@functools.lru_cache(maxsize=1024)
def choose_tiling(rows: int, columns: int, max_width: int = MAX_TILE_WIDTH, prefer_single_tile: bool = False) -> Tiling:
    """Choose tiles of at most `max_width` columns. `prefer_single_tile` lets one program reduce a small input."""
    width, height = min(next_power_of_2(columns), max_width), next_power_of_2(rows)
    padded_width = max(width, 8)  # per-row scalars and 64-bit addresses also use registers
    if not (prefer_single_tile and height * padded_width <= _MAX_SINGLE_TILE_SIZE):
        height = min(height, max(TILE_SIZE // padded_width, 1))
    row_tiles, chunks = cdiv(rows, height), cdiv(columns, width)
    # A row within one warp needs no barriers and about half the instructions. But small grids are latency-bound, and
    # without vector loads each thread handles parts of many short rows: both cases run faster with more threads.
    is_latency_bound = row_tiles * chunks < 128 or (width < 256 and columns % 8 != 0)
    per_thread = 4 if is_latency_bound else 32 if width >= 256 else 16
    # 16 warps allow 128 registers per thread, too few for multi-row tiles on sm_100
    max_warps = 8 if height > 1 else 16
    warps = min(max(height * padded_width // (32 * per_thread), 1), max_warps)
    return Tiling(row_tiles, chunks, {"HEIGHT": height, "WIDTH": width, "num_warps": warps})
