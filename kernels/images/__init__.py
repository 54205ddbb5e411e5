"""Gathers a batch from a pool of images, converts it to floats, and optionally applies instance norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastda.kernels.backend import uses_triton
from fastda.kernels.images import kernel as images_triton
from fastda.kernels.layers import allocate_dense, attach_backward, get_accumulation_dtype, make_dense


class Images(NamedTuple):
    """The lazy batch `pool[index]`. A uint8 value v represents (v / 255 - mean) / std; floats are unchanged."""

    pool: Tensor  # [N, H, W, C], or float vectors [N, D]
    index: Tensor | None = None  # type: ignore[assignment]  # shadows tuple.index
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def get_scale_and_offset(self) -> tuple[list[float], list[float]]:
        """Return the per-channel coefficients of the conversion `scale * v + offset`."""
        if self.pool.dtype != torch.uint8:
            return [1.0] * 3, [0.0] * 3
        return [1 / (255 * s) for s in self.std], [-m / s for m, s in zip(self.mean, self.std, strict=True)]


class InstanceNormResult(NamedTuple):
    images: Tensor  # the result of `load`, detached
    output: Tensor
    input_grad: Callable[[Tensor, slice], Tensor]  # (output gradient of the rows, rows) -> their input gradient


def load(images: Images) -> Tensor:
    """Gather and convert `images` to fp32 [n, C, H, W], channels-last, or [n, D]."""
    pool, index = images.pool, images.index
    if has_kernels(pool) and not pool.requires_grad:
        return images_triton.load(pool, index, *images.get_scale_and_offset())
    batch = (pool if index is None else pool.index_select(0, index)).to(get_accumulation_dtype(pool.dtype))
    if pool.dtype == torch.uint8:
        for channel, scale, offset in zip(batch.unbind(3), *images.get_scale_and_offset(), strict=True):
            channel.mul_(scale).add_(offset)
    return batch.movedim(-1, 1)


def has_kernels(pool: Tensor) -> bool:
    """Whether the Triton kernels apply to `pool`. They require three channels."""
    return pool.shape[3:] == (3,) and uses_triton(pool)


def _reference_forward(
    images: Images, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    x = load(images)
    n, channels, height, width = x.shape
    planes = x.contiguous().to(weight.dtype)  # a CPU cannot vectorise over three channels
    output, mean, rstd = torch.native_group_norm(planes, weight, bias, n, channels, height * width, channels, eps)
    return x, allocate_dense(x.shape, x, dtype).copy_(output), mean, rstd


def _reference_backward(
    grad: Tensor, needs_grad: Sequence[bool], x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor
) -> Sequence[Tensor | None]:
    n, channels, height, width = x.shape
    grad, planes = grad.contiguous().to(weight.dtype), x.contiguous().to(weight.dtype)
    backward = torch.ops.aten.native_group_norm_backward
    mask = list(needs_grad)
    dx, dweight, dbias = backward(grad, planes, mean, rstd, weight, n, channels, height * width, channels, mask)
    return make_dense(dx) if needs_grad[0] else None, dweight, dbias


def instance_norm(images: Images, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype) -> InstanceNormResult:
    """Normalise each channel of each image, then apply an affine transform.

    Args:
        images: The batch.
        weight: The scale [C].
        bias: The shift [C].
        eps: Added to the variance.
        dtype: The dtype of the output [n, C, H, W], which is channels-last.
    """
    pool, index = images.pool, images.index
    if pool.requires_grad and index is not None:  # autograd scatters the gradient
        return instance_norm(Images(pool[index]), weight, bias, eps, dtype)
    affine = weight.detach().contiguous(), bias.detach().contiguous()
    if has_kernels(pool) and uses_triton(weight):
        conversion = images.get_scale_and_offset()
        x, output, mean, rstd = images_triton.forward(pool.detach(), index, *conversion, *affine, eps, dtype)
        backward = images_triton.backward
    else:
        x, output, mean, rstd = _reference_forward(images._replace(pool=pool.detach()), *affine, eps, dtype)
        backward = _reference_backward
    scale = affine[0]

    def compute_gradients(grad: Tensor, needs_grad: Sequence[bool], *saved: Tensor) -> Sequence[Tensor | None]:
        dx, dweight, dbias = backward(grad, needs_grad, *saved)
        return None if dx is None else dx.permute(0, 2, 3, 1), dweight, dbias

    def input_grad(grad: Tensor, rows: slice) -> Tensor:
        assert grad.shape == x[rows].shape and rows.step in (None, 1)
        dx = backward(make_dense(grad.detach()), (True, False, False), x[rows], scale, mean[rows], rstd[rows])[0]
        assert dx is not None
        return dx

    output = attach_backward(output, [pool, weight, bias], compute_gradients, [x, scale, mean, rstd])
    return InstanceNormResult(x, output, input_grad)
