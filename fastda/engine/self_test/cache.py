"""Remembers passed self-tests as empty marker files, in one directory per environment and one file per step."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from fastda.config.schema import PYTHON_OBJECT
from fastda.engine.mode import EAGER_REFERENCE
from fastda.engine.step import Engine
from fastda.kernels.backend import HAS_TRITON
from fastda.storage.cache import get_cache_path

PACKAGE_DIRECTORY = Path(__file__).parents[2]
VERSIONED_PACKAGES = {"fastda", "timm", "torch"}  # those whose modules cannot change without changing the cache key
# Settings that select neither kernels nor shapes. Any other setting, including a new one, is part of the key.
IGNORED_SETTINGS = {
    *("source", "further_sources", "target", "target_test", "labelled_target", "data_root", "weights", "device"),
    *("seed", "steps", "minutes", "select", "log_every", "eval_every", "eval_images", "checkpoint_every"),
}


def get_marker_path(engine: Engine) -> Path | None:
    """Return the file that marks a pass of `engine.mode` in the current phase, or None if it must not be cached."""
    if _runs_unversioned_code(engine) or not (environment := describe_environment(engine.device)):
        return None
    return get_cache_path("self_test") / _hash_description(environment) / _hash_description(_describe_step(engine))


def record_result(marker: Path, passed: bool, invalidate_environment: bool) -> None:
    """Create `marker` after a pass. After a failure remove it, or its directory if `invalidate_environment`."""
    with contextlib.suppress(OSError):  # an unwritable cache only means that the self-test runs again
        if passed:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        elif invalidate_environment:
            shutil.rmtree(marker.parent)
        else:
            marker.unlink()


def describe_environment(device: torch.device) -> dict[str, Any] | None:
    """Identify the GPU and the software that runs on it. Return None unless it is an NVIDIA GPU with a known driver."""
    if device.type != "cuda" or torch.version.hip or not (driver_version := _query_driver_version()):
        return None
    properties = torch.cuda.get_device_properties(device)
    return {
        "gpu": (properties.name, str(properties.uuid), properties.multi_processor_count),
        "driver": driver_version,
        "torch": (torch.__version__, torch.version.git_version, torch.version.cuda),
        "cudnn": torch.backends.cudnn.version(),
        "triton": HAS_TRITON and importlib.metadata.version("triton"),
        "timm": importlib.metadata.version("timm"),
        "fastda": hash_source_tree(PACKAGE_DIRECTORY),
    }


def _query_driver_version() -> str | None:
    """Query NVML for the driver's release. The CUDA API reports only the CUDA version that the driver supports."""
    version = ctypes.create_string_buffer(80)  # NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE
    with contextlib.suppress(OSError, AttributeError):  # the library or one of its symbols is missing
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            nvml.nvmlShutdown()
    return version.value.decode() or None


@functools.cache
def hash_source_tree(root: Path) -> str:
    """Hash the Python files under `root`. Follows symbolic links, which is how a checkout includes `kernels`."""
    paths = sorted(Path(parent, name) for parent, _, names in os.walk(root, followlinks=True) for name in names)
    return _hash_description([(str(p.relative_to(root)), p.read_bytes()) for p in paths if p.suffix == ".py"])


def _runs_unversioned_code(engine: Engine) -> bool:
    """Whether the step involves a user-defined method or module, or apex, which is built from source."""
    packages = {type(module).__module__.partition(".")[0] for module in engine.method.modules()}
    config = engine.config
    return config.model == PYTHON_OBJECT or config.optimizer == "apex" or not packages <= VERSIONED_PACKAGES


def _describe_step(engine: Engine) -> dict[str, Any]:
    """Collect everything that selects the step's kernels or tensor shapes."""
    method = engine.method
    settings = dataclasses.asdict(engine.config) | dataclasses.asdict(method.settings)
    with engine.select_kernels(EAGER_REFERENCE):  # the kernels are not validated yet
        images = engine.loader.draw(engine.rng_state).images
    tensors = [*method.named_parameters(), *method.named_buffers()]
    return {
        "settings": {name: value for name, value in settings.items() if name not in IGNORED_SETTINGS},
        "execution": (engine.mode, engine.dtype, engine.phase, engine.distributed.world_size),
        "tensors": [(name, tensor.shape, tensor.dtype, tensor.requires_grad) for name, tensor in tensors],
        "input": (images.pool.shape[1:], images.pool.dtype, images.index is None, engine.prior_estimator is None),
        "components": [_describe_branches(component) for component in (engine.loader, *method.modules())],
        "cudnn": (torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark),
        "tf32": (torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision),  # type: ignore[attr-defined]
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def _describe_branches(component: object) -> tuple[str, dict[str, bool]]:
    """Return the class of `component` and its flags and optional attributes, which can depend on the data."""
    flags = {name: value if isinstance(value, bool) else value is not None for name, value in vars(component).items()}
    return type(component).__qualname__, flags


def _hash_description(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:32]
