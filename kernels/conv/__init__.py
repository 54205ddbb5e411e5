"""The 3x3 convolution: the faster of the Triton kernel, which also computes batch statistics, and the library."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastda.errors import create_unknown_name_error
from fastda.kernels import backend
from fastda.kernels.conv import library as conv_library
from fastda.kernels.conv.choice import Autotuner, Layer, describe_device
from fastda.kernels.conv.kernel import ConvTiles, convolve
from fastda.kernels.layers import attach_backward, make_dense

MODES = ("auto", "triton", "cudnn")
_mode = "auto"  # shared by all threads


class ConvOutput(NamedTuple):
    output: Tensor
    moments: Tensor | None  # [G, parts, 3, O], for `norm_act`; None where the library ran


@contextlib.contextmanager
def select_mode(mode: str) -> Iterator[None]:
    """Select the convolution backend: the faster one per layer ("auto"), "triton" or "cudnn"."""
    global _mode
    if mode not in MODES:
        raise create_unknown_name_error("convolution", mode, MODES)
    previous, _mode = _mode, mode
    try:
        yield
    finally:
        _mode = previous


@functools.cache
def _get_autotuner(device: torch.device) -> Autotuner | None:
    """Triton uses the tensor cores from Ampere on."""
    return Autotuner(device, describe_device(device)) if torch.cuda.get_device_capability(device) >= (8, 0) else None


def _select_tiling(x: Tensor, weight: Tensor, groups: int, flip: bool) -> ConvTiles | None:
    """Select the tiling for the convolution of x or, with `flip`, its input gradient. None means the library."""
    # Backward fuses no statistics, so the kernel is only tried where cuDNN has to pad the channels: the RGB layer.
    if _mode == "cudnn" or not backend.uses_triton(weight) or (flip and weight.shape[1] % 8 == 0):
        return None
    shape = len(x), weight.shape[0 if flip else 1], *x.shape[2:]
    layer = Layer(shape, tuple(weight.shape), groups, flip, x.dtype)
    if _mode == "triton":
        return layer.list_tilings()[0]
    if not x.is_cuda or backend.INTERPRETED or (autotuner := _get_autotuner(x.device)) is None:
        return None
    if torch.are_deterministic_algorithms_enabled():  # timing noise could change the selection, and the rounding
        return None
    with torch.cuda.device(x.device):
        is_executing = type(x) is Tensor and not backend.is_recording()  # nothing runs in a trace
        return autotuner.select_tiling(
            layer, allow_timing=is_executing and not torch.cuda.is_current_stream_capturing()
        )


def conv3x3(x: Tensor, weight: Tensor, groups: int) -> ConvOutput:
    """Same padding, stride 1, no bias. weight is [O, I, 3, 3]; `groups` are the batch's, for the statistics."""
    assert weight.shape[1:] == (x.shape[1], 3, 3) and weight.dtype == x.dtype
    x, weight = make_dense(x), make_dense(weight)
    data, filters = x.detach(), weight.detach()
    forward = _select_tiling(data, filters, groups, flip=False)
    backward = _select_tiling(data, filters, 1, flip=True) if x.requires_grad and torch.is_grad_enabled() else None
    if forward is None and backward is None:
        return ConvOutput(conv_library.forward(x, weight), None)

    def compute_gradients(grad: Tensor, mask: Sequence[bool], x: Tensor, weight: Tensor) -> Sequence[Tensor | None]:
        if backward is None:
            return conv_library.backward(grad, x, weight, mask[0], mask[1])
        dweight = conv_library.backward(grad, x, weight, False, True)[1] if mask[1] else None
        return convolve(grad, weight, 1, True, backward)[0], dweight

    if forward is None:
        output, moments = conv_library.forward(data, filters), None
    else:
        output, moments = convolve(data, filters, groups, False, forward)
    return ConvOutput(attach_backward(output, [x, weight], compute_gradients, [data, filters]), moments)


def compute_input_grad(grad: Tensor, weight: Tensor) -> Tensor:
    """The gradient to the input of `conv3x3`, outside autograd."""
    assert weight.shape[0] == grad.shape[1] and weight.shape[2:] == (3, 3) and weight.dtype == grad.dtype
    grad, weight = make_dense(grad.detach()), make_dense(weight.detach())
    config = _select_tiling(grad, weight, 1, flip=True)
    return (
        conv_library.compute_input_grad(grad, weight) if config is None else convolve(grad, weight, 1, True, config)[0]
    )
