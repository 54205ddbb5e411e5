"""The softmax core of the row losses, for rows of any width.

A row's *normaliser* is (its largest logit, the sum of exp(logit - largest)). The two are stored separately, since their
log-sum-exp would round to 1e-3 for logits near 1e4. Where a row fits in one tile, the compiler merges the loads and
exponentials of successive passes over it.
"""

from __future__ import annotations

from fastda.kernels.backend import jit, tl
from fastda.kernels.losses.tiles import fill_rows, get_tile_columns, load, sum_rows


@jit
def load_logits(x: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return load(x, column, COLUMNS, float("-inf"))


@jit
def compute_normaliser(x: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Compute the online softmax normaliser in one pass. A NaN logit, which `tl.max` skips, propagates to the sum."""
    row_max = fill_rows(x, -3.4028234663852886e38)  # finite, so that a chunk of masked logits adds 0 and not NaN
    total = fill_rows(x, 0.0)
    for start in range(0, COLUMNS, WIDTH):
        logits = load_logits(x, get_tile_columns(start, WIDTH), COLUMNS)
        previous = row_max
        row_max = tl.maximum(row_max, tl.max(logits, axis=1, keep_dims=True))
        total = total * tl.exp(previous - row_max) + sum_rows(tl.exp(logits - row_max))
    return row_max, total


@jit
def softmax(x: tl.tuple, norm: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Probabilities at `column`; 0 past the row's end."""
    return tl.exp(load_logits(x, column, COLUMNS) - norm[0]) * (1.0 / norm[1])


@jit
def log_softmax(x: tl.tuple, norm: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Log-probabilities at `column`; -inf past the row's end."""
    return (load_logits(x, column, COLUMNS) - norm[0]) - tl.log(norm[1])
