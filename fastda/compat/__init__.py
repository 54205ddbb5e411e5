"""The fused losses under other libraries' signatures and conventions. Those libraries need not be installed."""

from torch import Tensor

from fastda.errors import UserError
from fastda.kernels.losses.loss_op import check_float


def move_classes_last(name: str, x: Tensor) -> Tensor:
    """Return a view [N, ..., K] of `x` [N, K, ...], the layout of predictions in both libraries."""
    check_float(name, x)
    if x.dim() < 2 or x.shape[1] == 0:
        raise UserError(f"{name} must have shape [batch, classes, ...], not {list(x.shape)}")
    return x if x.dim() == 2 else x.movedim(1, -1)
