"""Unsupervised domain adaptation on fused Triton kernels and a CUDA-graph step loop."""

import importlib
from typing import TYPE_CHECKING, Any

from fastda.version import __version__ as __version__

if TYPE_CHECKING:
    from fastda.encoders.api import encode
    from fastda.estimator import DomainAdaptationClassifier
    from fastda.inference import Model, evaluate, load
    from fastda.training.api import Result, refine, train

__all__ = ["DomainAdaptationClassifier", "Model", "Result", "encode", "evaluate", "load", "refine", "train"]
_MODULES = {
    "estimator": ("DomainAdaptationClassifier",),
    "encoders.api": ("encode",),
    "inference": ("Model", "evaluate", "load"),
    "training.api": ("Result", "refine", "train"),
}


def __getattr__(name: str) -> Any:
    """Import the public API lazily, so that `--help` and `fastda.losses` do not import the training code."""
    if name not in __all__:
        raise AttributeError(f"module 'fastda' has no attribute {name!r}")
    module = next(module for module, names in _MODULES.items() if name in names)
    return getattr(importlib.import_module(f"fastda.{module}"), name)
