"""The optimisers' kernels. Each reads and writes every buffer once, 128 bits at a time if its length divides by 16."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from fastda.kernels.backend import INTERPRETED, cdiv, jit, launch_kernel, tl

_BLOCK = 65536 if INTERPRETED else 1024  # the interpreter's overhead is per program, not per element
_SCALARS = ["count", "commit", "lr", "scale"]  # often unaligned views of a larger tensor


@jit
def _update_copies(
    values: tl.tensor, i: tl.tensor, mask: tl.tensor, ema: tl.tensor, low_precision: tl.tensor,
    count: tl.tensor, decay: float,
) -> None:  # fmt: skip
    """ema = values + d * (ema - values), d = min(decay, count / (count + 9)); low_precision = values."""
    if ema is not None:
        update_count = tl.load(count).to(tl.float32)
        d = tl.minimum(update_count / (update_count + 9), decay)
        tl.store(ema + i, values + d * (tl.load(ema + i, mask) - values), mask)
    if low_precision is not None:
        tl.store(low_precision + i, values, mask)


@jit
def _adjust_gradient(grad: tl.tensor, weight: tl.tensor, scale: tl.tensor, weight_decay: float) -> tl.tensor:
    if scale is not None:
        grad /= tl.load(scale)
    return grad + weight_decay * weight


@jit
def _neg_expm1(t: tl.tensor) -> tl.tensor:
    """For t < 0. Near zero the subtraction would lose four of fp32's seven digits, so a Taylor series is used."""
    series = -t * (1 + t / 2 * (1 + t / 3 * (1 + t / 4 * (1 + t / 5 * (1 + t / 6)))))
    return tl.where(t > -0.25, series, 1 - tl.exp(t))


@jit(do_not_specialize_on_alignment=_SCALARS)
def _average_kernel(
    values: tl.tensor, ema: tl.tensor, low_precision: tl.tensor, count: tl.tensor, commit: tl.tensor, decay: float,
    n: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Reads values, updates the EMA and writes the low-precision copy."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = (i < n) & (tl.load(commit) != 0)
    _update_copies(tl.load(values + i, mask), i, mask, ema, low_precision, count, decay)


@jit(do_not_specialize_on_alignment=_SCALARS)
def _adam_kernel(
    weights: tl.tensor, grads: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, ema: tl.tensor,
    low_precision: tl.tensor, count: tl.tensor, commit: tl.tensor, lr: tl.tensor, scale: tl.tensor,
    rate1: float, rate2: float, log_beta1: float, log_beta2: float, eps: float, weight_decay: float, decay: float,
    n: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """m += rate1 (g - m); v += rate2 (g^2 - v); w -= lr m' / (sqrt(v') + eps), where ' divides by 1 - beta^steps."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = (i < n) & (tl.load(commit) != 0)
    w, m, v = tl.load(weights + i, mask), tl.load(exp_avg + i, mask), tl.load(exp_avg_sq + i, mask)
    g = _adjust_gradient(tl.load(grads + i, mask), w, scale, weight_decay)
    steps = (tl.load(count) + 1).to(tl.float32)
    m += rate1 * (g - m)
    v += rate2 * (g * g - v)
    step_size = tl.load(lr) / _neg_expm1(steps * log_beta1)
    w -= step_size * m / (tl.sqrt(v / _neg_expm1(steps * log_beta2)) + eps)
    tl.store(exp_avg + i, m, mask)
    tl.store(exp_avg_sq + i, v, mask)
    tl.store(weights + i, w, mask)
    _update_copies(w, i, mask, ema, low_precision, count, decay)


@jit(do_not_specialize_on_alignment=_SCALARS)
def _sgd_kernel(
    weights: tl.tensor, grads: tl.tensor, velocity: tl.tensor, ema: tl.tensor, low_precision: tl.tensor,
    count: tl.tensor, commit: tl.tensor, lr: tl.tensor, scale: tl.tensor,
    momentum: float, weight_decay: float, decay: float, n: tl.int64, NESTEROV: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """v = momentum v + g; w -= lr v, or lr (g + momentum v) with Nesterov's rule."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = (i < n) & (tl.load(commit) != 0)
    w = tl.load(weights + i, mask)
    g = _adjust_gradient(tl.load(grads + i, mask), w, scale, weight_decay)
    v = momentum * tl.load(velocity + i, mask) + g
    w -= tl.load(lr) * (g + momentum * v if NESTEROV else v)
    tl.store(velocity + i, v, mask)
    tl.store(weights + i, w, mask)
    _update_copies(w, i, mask, ema, low_precision, count, decay)


def _launch_elementwise(kernel: Any, tensors: tuple[Any, ...], *scalars: float, **constants: bool) -> None:
    n = tensors[0].numel()
    launch_kernel(kernel, (cdiv(n, _BLOCK),), *tensors, *map(float, scalars), n, **constants, BLOCK=_BLOCK)


def launch_average(
    values: Tensor, ema: Tensor | None, low_precision: Tensor | None, count: Tensor, commit: Tensor, decay: float
) -> None:
    _launch_elementwise(_average_kernel, (values, ema, low_precision, count, commit), decay)


def launch_adam(
    state: tuple[Tensor | None, ...], betas: tuple[float, float], eps: float, weight_decay: float, decay: float
) -> None:
    """Computes 1 - beta and log(beta) on the host in float64, because fp32 loses precision near beta = 1."""
    logs = (math.log(max(beta, 1e-30)) for beta in betas)
    _launch_elementwise(_adam_kernel, state, 1 - betas[0], 1 - betas[1], *logs, eps, weight_decay, decay)


def launch_sgd(
    state: tuple[Tensor | None, ...], momentum: float, nesterov: bool, weight_decay: float, decay: float
) -> None:
    _launch_elementwise(_sgd_kernel, state, momentum, weight_decay, decay, NESTEROV=nesterov)
