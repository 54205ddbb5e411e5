"""The 3x3 convolution through PyTorch: cuDNN on a GPU, oneDNN on a CPU. All tensors are channels-last."""

import torch
from torch import Tensor

from fastda.kernels.layers import allocate_dense, make_dense

_GEOMETRY = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)  # stride, padding, dilation, transposed, output padding, groups


def forward(x: Tensor, weight: Tensor) -> Tensor:
    return make_dense(torch.convolution(x, weight, None, *_GEOMETRY))


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, needs_input_grad: bool, needs_weight_grad: bool
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and weight; one that is not needed is None."""
    return torch.ops.aten.convolution_backward(
        grad, x, weight, None, *_GEOMETRY, [needs_input_grad, needs_weight_grad, False]
    )[:2]


def compute_input_grad(grad: Tensor, weight: Tensor) -> Tensor:
    x = allocate_dense((len(grad), weight.shape[1], *grad.shape[2:]), grad)  # read for its shape and layout alone
    return make_dense(backward(grad, x, weight, True, False)[0])
