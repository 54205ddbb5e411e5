"""Parameters of one grouped batch norm call, shared by the kernels and the reference implementation."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch import Tensor

from fastda.kernels.random import Draw

Tail = Literal["none", "pool", "mean"]


class NormPlan(NamedTuple):
    groups: int
    eps: float
    slope: float
    tail: Tail
    draw: Draw | None
    groups_per_row: int  # consecutive groups that use one row of the weight and the bias
    first: int = 0  # index of the first group in the full batch, when x holds a subset of the groups

    def get_output_shape(self, x: Tensor) -> tuple[int, ...]:
        if self.tail == "pool":
            return x.shape[0], x.shape[1], x.shape[2] // 2, x.shape[3] // 2
        return tuple(x.shape[:2] if self.tail == "mean" else x.shape)


class GradientMask(NamedTuple):
    """The gradients that backward must compute."""

    x: bool
    weight: bool
    bias: bool
    residual: bool
