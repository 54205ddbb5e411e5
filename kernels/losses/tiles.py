"""Reads a tensor of shape [..., columns] as tiles of rows, in place, whatever its strides.

The leading dimensions fold into two, so row r starts at (r // inner) * outer_stride + (r % inner) * inner_stride.
That covers slices, transposes and expanded tensors. In a kernel, a *view* is the pair (pointers to the starts of a
tile's rows [R, 1], the column stride).
"""

from __future__ import annotations

from fastda.kernels.backend import jit, tl


@jit
def get_tile_rows(tile: tl.tensor, rows: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """Return int64 row indices [R, 1] and their validity mask. Indices are clamped, so loads need no row mask."""
    row = tile.to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    return tl.minimum(row, rows - 1), row < rows


@jit
def get_tile_columns(start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, WIDTH)[None, :]


@jit
def make_view(x: tl.tensor, strides: tl.tuple, row: tl.tensor, inner: tl.tensor) -> tl.tuple:
    return x + (row // inner * strides[0] + row % inner * strides[1]) * strides[2], strides[3]


@jit
def make_views(tensors: tl.tuple, strides: tl.tuple, row: tl.tensor, inner: tl.tensor) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(tensors)):
        result += (make_view(tensors[i], strides[i], row, inner),)
    return result


@jit
def load(x: tl.tuple, column: tl.tensor, columns: tl.tensor, padding: tl.constexpr) -> tl.tensor:
    """Load a view's values at `column` as fp32, with `padding` where `column >= columns`."""
    return tl.load(x[0] + column.to(tl.int64) * x[1], mask=column < columns, other=padding).to(tl.float32)


@jit
def store(
    out: tl.tensor, values: tl.tensor, row: tl.tensor, row_mask: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> None:
    """Write a tile of a contiguous [rows, columns] tensor, rounding to its dtype."""
    tl.store(out + row * columns + column, values, mask=row_mask & (column < columns))


@jit
def fill_rows(x: tl.tuple, value: tl.constexpr) -> tl.tensor:
    """Return a [R, 1] tensor filled with `value`, to initialise a per-row sum or maximum."""
    return tl.full(x[0].shape, value, tl.float32)


@jit
def sum_rows(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, axis=1, keep_dims=True)
