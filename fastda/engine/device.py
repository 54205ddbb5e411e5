"""Device selection and configuration."""

import contextlib
import ctypes
import logging
import os
import platform
import re
import warnings
from collections.abc import Iterator

import torch
from torch.utils import deterministic as determinism

from fastda.engine.distributed import get_local_rank
from fastda.errors import UserError, create_unknown_name_error


def choose_device(name: str) -> torch.device:
    """Resolve the `device` setting. "auto" selects a GPU that this PyTorch build supports, or else the CPU."""
    name, gpu_count = name.lower(), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpu_count):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        raise create_unknown_name_error("device", name, ["auto", "cpu", "cuda", "cuda:0"])
    index = int(match[1] or get_local_rank())
    if index >= gpu_count:
        raise UserError(f"device={name}: cuda:{index} does not exist; the number of visible GPUs is {gpu_count}")
    if not (mismatch := _find_architecture_mismatch(index)):
        return torch.device("cuda", index)
    if name != "auto" or "LOCAL_RANK" in os.environ:  # all ranks must use the same device type
        raise UserError(mismatch)
    logging.getLogger("fastda").warning("Falling back to the CPU: %s.", mismatch)
    return torch.device("cpu")


def _find_architecture_mismatch(index: int) -> str | None:
    """Return an error message if this PyTorch build has no kernels for GPU `index`, else None."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns about the same condition
        major, minor = torch.cuda.get_device_capability(index)
    capability, targets = 10 * major + minor, re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    # A cubin (sm) runs on later GPUs of the same major version, PTX (compute) on all later GPUs. ROCm lists neither.
    compatible = (int(sm) <= capability and (prefix == "compute" or int(sm) // 10 == major) for prefix, sm in targets)
    if not targets or any(compatible):
        return None
    too_old = capability < min(int(sm) for _, sm in targets)
    build = "its build for CUDA 12.6 (cu126)" if too_old else "a build for a newer CUDA"
    name = torch.cuda.get_device_name(index)
    return f"PyTorch {torch.__version__} has no kernels for {name} (sm_{capability}); install {build}"


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"


@contextlib.contextmanager
def configure_device(device: torch.device, deterministic: bool = False, tune_allocator: bool = True) -> Iterator[None]:
    """Make `device` current, set the backend flags, and convert out-of-memory errors to `UserError`.

    The caller's RNG state and PyTorch flags are restored on exit. The effect of `tune_allocator` cannot be undone.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        if device.type == "cpu" and tune_allocator:
            _tune_malloc()
        if device.type != "cpu":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = not deterministic
            if deterministic and not torch.are_deterministic_algorithms_enabled():
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                torch.use_deterministic_algorithms(True)
                stack.callback(torch.use_deterministic_algorithms, False)
                stack.callback(setattr, determinism, "fill_uninitialized_memory", True)
                setattr(determinism, "fill_uninitialized_memory", False)  # noqa: B010  # saves a launch per buffer
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            # PyTorch's CPU allocator raises a plain RuntimeError.
            on_host = isinstance(error, MemoryError) or re.search(r"DefaultCPUAllocator|std::bad_alloc", str(error))
            if not (on_host or isinstance(error, torch.OutOfMemoryError)):
                raise
            raise UserError(
                f"out of memory on {'the host' if on_host else device}; lower --batch-size or --image-size, or "
                "use --amp. Existing checkpoints are intact."
            ) from error


def _tune_malloc() -> None:
    """Raise glibc's mmap and trim thresholds, so that activations reuse heap memory instead of page-faulting."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 2**30)
        libc.mallopt(trim_threshold, 2**31 - 1)
