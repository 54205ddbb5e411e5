"""Dispatches operations to their Triton kernels or reference implementations, and launches kernels."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastda.kernels.private import in_dispatch_mode, in_functorch, in_jit_trace

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if TYPE_CHECKING or HAS_TRITON:
    import triton.language as tl
    from triton import jit
else:  # Triton has wheels only for Linux. On other platforms, kernels are defined but never called.
    tl = None

    def jit(function=None, **options):
        return function or jit


if HAS_TRITON and INTERPRETED:
    from fastda.kernels import interpreter

    interpreter.patch_splat()

__all__ = ["Launch", "cdiv", "jit", "launch_kernel", "next_power_of_2", "record_launches", "tl", "uses_triton"]


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]


class KernelError(RuntimeError):
    """Triton failed to compile or launch a kernel. The first line of the message gives the cause."""


_recorded_launches: list[Launch] | None = None
_reference_only = False  # global, not thread-local: the backward pass runs on autograd's threads


def uses_triton(x: Tensor) -> bool:
    """Whether an operation on `x` runs its kernel. Kernels compute in fp32, so float64 uses the reference."""
    is_launchable = (x.is_cuda or INTERPRETED or _recorded_launches is not None) and not _reference_only
    return is_launchable and HAS_TRITON and x.dtype != torch.float64 and os.environ.get("FASTDA_KERNELS") != "torch"


@contextlib.contextmanager
def force_reference(enabled: bool = True) -> Iterator[None]:
    """If `enabled`, dispatch every operation to its PyTorch reference implementation."""
    global _reference_only
    previous, _reference_only = _reference_only, _reference_only or enabled
    try:
        yield
    finally:
        _reference_only = previous


def is_host_readable(x: Tensor) -> bool:
    """Whether Python may branch on the values of `x`: it is a CPU tensor that is neither traced nor vmapped."""
    is_cpu_tensor = x.is_cpu and type(x) is Tensor
    return is_cpu_tensor and not (is_compiling() or in_dispatch_mode() or in_functorch() or in_jit_trace())


def launch_kernel(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument, which is a tensor. An empty `grid` is a no-op."""
    if 0 in grid:
        return
    options["enable_fp_fusion"] = True  # Triton 3.9 warns if this is unset, and 3.10 will default to False
    if _recorded_launches is not None:
        _recorded_launches.append(Launch(kernel, grid, args, options))
        return
    if torch.version.hip:
        options.pop("maxnreg", None)  # an option of NVIDIA's assembler, which Triton rejects on ROCm
    try:
        if args[0].is_cuda and args[0].get_device() != torch.cuda.current_device():
            with torch.cuda.device(args[0].device):  # Triton launches on the current device, not that of its arguments
                kernel[grid](*args, **options)
        else:
            kernel[grid](*args, **options)
    except Exception as error:
        if INTERPRETED:  # the exception comes from the interpreted kernel body
            raise
        suggestion = "Set the environment variable FASTDA_KERNELS=torch to disable Triton."
        raise KernelError(f"Triton cannot run {kernel.__name__}: {_get_root_cause(error)}\n{suggestion}") from error


def _get_root_cause(error: BaseException) -> str:
    """A compilation error starts with a source excerpt; its reason is in `error_message` or a chained exception."""
    while error.__cause__:
        error = error.__cause__
    return str(getattr(error, "error_message", None) or error).strip() or type(error).__name__


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Dispatch to the kernels on any device, and record each launch instead of executing it."""
    global _recorded_launches
    previous, _recorded_launches = _recorded_launches, []
    try:
        yield _recorded_launches
    finally:
        _recorded_launches = previous


def is_recording() -> bool:
    return _recorded_launches is not None


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
