"""Helpers shared by the network's operations: the channels-last layout and the autograd binding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastda.errors import UserError
from fastda.kernels.backend import cdiv

# Two programs for each of an H100's 132 SMs. More would multiply the partial sums that the next kernel must read.
_MAX_PROGRAMS = 264


def _get_memory_format(dimensions: int) -> torch.memory_format:
    return torch.channels_last if dimensions == 4 else torch.contiguous_format


def make_dense(x: Tensor) -> Tensor:
    """[N, C, H, W] or [N, C] contiguous with the channels innermost; `x` itself if it already is."""
    return x.contiguous(memory_format=_get_memory_format(x.dim()))


def allocate_dense(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A new dense tensor on the device of `like`."""
    return torch.empty(
        shape, dtype=dtype or like.dtype, device=like.device, memory_format=_get_memory_format(len(shape))
    )


def view_groups(x: Tensor, groups: int) -> Tensor:
    """A dense tensor, viewed as [groups, a group's pixels, C]."""
    return x.movedim(1, -1).view(groups, -1, x.shape[1])


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of arithmetic and statistics for activations of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def count_group_pixels(x: Tensor, groups: int) -> int:
    """Return the pixels per group. Kernels address a group by an int64 offset and its elements by int32 offsets."""
    assert len(x) % groups == 0, "len(x) must be divisible by groups"
    if x.numel() // groups >= 2**31 - 2**20:  # the margin is for the masked part of the last tile
        raise UserError(f"features of shape {tuple(x.shape)} are too large: lower batch_size or image_size")
    return x.numel() // (groups * x.shape[1])


def compute_part_size(units: int, multiple: int, other_programs: int) -> int:
    """Return the units per program, divisible by `multiple`, given the size of the other grid axes."""
    return multiple * cdiv(cdiv(units, multiple), max(_MAX_PROGRAMS // other_programs, 1))


class _AttachBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *inputs: Tensor | None) -> Tensor:
        output, ctx.gradients, saved = parts
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients(make_dense(grad), ctx.needs_input_grad[1:], *ctx.saved_tensors)


def attach_backward(
    output: Tensor,
    inputs: Sequence[Tensor | None],
    gradients: Callable[..., Sequence[Tensor | None]],
    saved: Sequence[Tensor | None],
) -> Tensor:
    """Make `output`, computed from `inputs` outside autograd, differentiable to them.

    Backward calls `gradients(grad, mask, *saved)`, where `mask` has a flag per input. Auxiliary outputs such as
    statistics bypass autograd, so it allocates no zero gradients for them. `gradients` must not reference `output`.
    """
    return _AttachBackward.apply((output, gradients, saved), *inputs)
