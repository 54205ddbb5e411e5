"""Optimiser steps over flat fp32 buffers, fused with the updates of the EMA weights and the low-precision copy.

Each step works in place and takes these keyword arguments:
    count: The number of updates applied so far, as an int64 scalar.
    commit: A bool scalar. If it is false, nothing is written.
    lr: The learning rate, as a scalar tensor.
    scale: The loss scale that divides the gradients, as a scalar tensor, or None.
    decay: The maximum decay of the exponential moving average.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastda.kernels.backend import is_host_readable, uses_triton
from fastda.kernels.optim import kernel as optim_triton

_CHUNK_SIZE = 2**16  # elements per thread, so that one chunk of every buffer fits in the CPU cache


def _iterate_chunks(commit: Tensor, source: Tensor, *buffers: Tensor | None) -> Iterator[Sequence[Any]]:
    """Yield aligned chunks of read-only `source` and writable `buffers`. Writes take effect only if `commit`."""
    if not is_host_readable(commit):
        candidates = [None if buffer is None else buffer.clone() for buffer in buffers]
        yield source, *candidates
        for buffer, candidate in zip(buffers, candidates, strict=True):
            if buffer is not None and candidate is not None:
                torch.where(commit, candidate, buffer, out=buffer)
    elif commit:
        size, unsplit = _CHUNK_SIZE * torch.get_num_threads(), (source, *buffers)
        if len(source) <= 2 * _CHUNK_SIZE:
            yield unsplit
        else:
            yield from zip_longest(*(() if x is None else x.split(size) for x in unsplit))


def _to_float64(scalar: Tensor) -> Any:
    """On a CPU, return a NumPy scalar, whose arithmetic has far less overhead than a tensor's."""
    return np.float64(scalar.item()) if is_host_readable(scalar) else scalar.double()


def _compute_ema_weight(count: Tensor, decay: float, dtype: torch.dtype) -> Tensor:
    return (9 / (count.to(dtype) + 9)).clamp_(min=1 - decay)


def _update_copies(values: Tensor, ema: Tensor | None, low_precision: Tensor | None, ema_weight: Tensor) -> None:
    if ema is not None:
        ema.lerp_(values, ema_weight)
    if low_precision is not None:
        low_precision.copy_(values)


def _adjust_gradient(weights: Tensor, grads: Tensor, scale: Tensor | None, weight_decay: float) -> Tensor:
    grads = grads if scale is None else grads / scale
    return grads.add(weights, alpha=weight_decay) if weight_decay else grads


@torch.no_grad()
def average_step(
    ema: Tensor | None, values: Tensor, low_precision: Tensor | None = None,
    *, count: Tensor, commit: Tensor, decay: float,
) -> None:  # fmt: skip
    """Set ema = d * ema + (1 - d) * values, with d = min(decay, count / (count + 9)), and low_precision = values."""
    if uses_triton(values):
        optim_triton.launch_average(values, ema, low_precision, count, commit, decay)
        return
    ema_weight = _compute_ema_weight(count, decay, values.dtype)
    for w, ema_chunk, low_chunk in _iterate_chunks(commit, values, ema, low_precision):
        _update_copies(w, ema_chunk, low_chunk, ema_weight)


@torch.no_grad()
def adam_step(
    weights: Tensor, grads: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, ema: Tensor | None,
    low_precision: Tensor | None, *, count: Tensor, commit: Tensor, lr: Tensor, scale: Tensor | None,
    betas: tuple[float, float], eps: float, weight_decay: float, decay: float,
) -> None:  # fmt: skip
    """Apply the update of `torch.optim.Adam`, then `average_step`. All buffers are vectors of equal length."""
    if uses_triton(weights):
        state = weights, grads, exp_avg, exp_avg_sq, ema, low_precision, count, commit, lr, scale
        optim_triton.launch_adam(state, betas, eps, weight_decay, decay)
        return
    bias_corrections = [1 - beta ** (_to_float64(count) + 1) for beta in betas]
    sqrt_correction, inverse_step_size = bias_corrections[1] ** 0.5, bias_corrections[0] / _to_float64(lr)
    ema_weight = _compute_ema_weight(count, decay, weights.dtype)
    chunks = _iterate_chunks(commit, grads, weights, exp_avg, exp_avg_sq, ema, low_precision)
    for g, w, m, v, ema_chunk, low_chunk in chunks:
        g = _adjust_gradient(w, g, scale, weight_decay)
        m.lerp_(g, 1 - betas[0])
        v.mul_(betas[1]).addcmul_(g, g, value=1 - betas[1])
        w.addcdiv_(m, v.sqrt().div_(sqrt_correction).add_(eps).mul_(inverse_step_size), value=-1)
        _update_copies(w, ema_chunk, low_chunk, ema_weight)


@torch.no_grad()
def sgd_step(
    weights: Tensor, grads: Tensor, velocity: Tensor, ema: Tensor | None, low_precision: Tensor | None,
    *, count: Tensor, commit: Tensor, lr: Tensor, scale: Tensor | None,
    momentum: float, nesterov: bool, weight_decay: float, decay: float,
) -> None:  # fmt: skip
    """Apply the update of `torch.optim.SGD`, then `average_step`. `velocity` must be zero-initialised."""
    if uses_triton(weights):
        state = weights, grads, velocity, ema, low_precision, count, commit, lr, scale
        optim_triton.launch_sgd(state, momentum, nesterov, weight_decay, decay)
        return
    ema_weight = _compute_ema_weight(count, decay, weights.dtype)
    for g, w, v, ema_chunk, low_chunk in _iterate_chunks(commit, grads, weights, velocity, ema, low_precision):
        g = _adjust_gradient(w, g, scale, weight_decay)
        torch.add(g, v, alpha=momentum, out=v)
        w.addcmul_(g.add(v, alpha=momentum) if nesterov else v, lr, value=-1)
        _update_copies(w, ema_chunk, low_chunk, ema_weight)
