"""The implementations of one training step that the benchmarks compare."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch

from bench.baselines.coda import BaselineOptions, PlainCoda, ResidentData, Split
from bench.baselines.dada import CLASSES, PlainDada
from bench.baselines.fixmatch import PlainFixMatch
from fastda.engine.device import configure_device
from fastda.engine.graph import capture_step
from fastda.engine.precision import choose_dtype
from fastda.engine.step import Engine
from fastda.training.synthetic import build_synthetic_engine

Step = Callable[[], None]
METHODS = ("vada", "coda", "coda_bn", "coda_sh", "dada", "fixmatch")
BASELINES = ("eager", "amp", "graph", "compile", "compile_streams")
COMPILE_MODES = ("default", "max-autotune-no-cudagraphs")  # the whole step is captured around the compiled parts
ABLATIONS: dict[str, dict[str, Any]] = {
    "no reuse of the stem": {"reuse_stem": False},
    "no sharing of the stem": {"share_stem": False},
    "stacked": {"stack": True},
}
GPU_ABLATIONS: dict[str, dict[str, Any]] = {
    "no graph": {"graph": False},
    "no streams": {"streams": False},
    "cuDNN for every convolution": {"conv": "cudnn"},
    "our kernel for every convolution": {"conv": "triton"},
    "no fused kernels": {"kernels": "torch"},
    "deterministic": {"deterministic": True},
}


class Case(NamedTuple):
    method: str
    model: str = "small"
    batch: int = 64
    size: int = 32

    @classmethod
    def from_paper(cls, method: str) -> "Case":
        cases = {"dada": cls(method, "resnet50.tv_in1k", 16, 224), "fixmatch": cls(method, "fast", 48)}
        return cases.get(method, cls(method))

    def get_baselines(self, device: torch.device) -> tuple[str, ...]:
        """Return the applicable baselines, the most optimised last. Only VADA and Co-DA have concurrent passes."""
        if device.type != "cuda":
            return "eager", "amp", "compile"
        return BASELINES[:-1] if self.method in ("dada", "fixmatch") else BASELINES

    def __str__(self) -> str:
        return f"{self.method} {self.model} batch {self.batch} at {self.size} px"


def build_engine(case: Case, device: torch.device, dtype: torch.dtype, **settings: Any) -> Engine:
    sizes: dict[str, Any] = {"model": case.model, "batch_size": case.batch, "image_size": case.size}
    if case.method == "dada":  # the paper's steps 2 and 3
        sizes |= {"classes": CLASSES, "source_phase": 0, "freeze_features": True, "feature_steps": 1}
    if case.method == "fixmatch":  # the digit recipe
        sizes["source"] = "mnist"
    return build_synthetic_engine(case.method, device, dtype, **sizes | settings)


def build_baseline(case: Case, device: torch.device, options: BaselineOptions) -> Step:
    if case.method == "fixmatch":
        engine = build_engine(case, torch.device("cpu"), torch.float32)
        data = ResidentData(case.size, 10, 0, device, BaselineOptions())
        return PlainFixMatch(data.source, data.labels, data.target, engine.config, engine.method.settings, options).step
    sizes = case.model, case.batch, case.size, device, options
    return PlainDada(*sizes).step if case.method == "dada" else PlainCoda(case.method, *sizes).step


def build_fastda_step(case: Case, device: torch.device, kernels: str | None = None, **settings: Any) -> Step:
    """Return the engine's step after its first call, which compiles, runs the self-test and captures the graph."""
    engine = build_engine(case, device, choose_dtype(True, device)[0], **settings)
    environment = {"FASTDA_KERNELS": kernels} if kernels else {}
    with configure_device(device, engine.config.deterministic), mock.patch.dict(os.environ, environment):
        engine.step()
    if fallbacks := engine.get_execution_report()["stepped_down"]:
        raise RuntimeError(f"the engine fell back to a slower execution mode than requested: {fallbacks}")
    return engine.step


def build_baseline_step(
    case: Case, device: torch.device, variant: str, mode: str = "default", split: Split = "hypothesis"
) -> Step:
    """Return a baseline's step after its first call. Without native bf16 every variant runs in fp32."""
    compiled, streamed = variant.startswith("compile"), variant == "compile_streams"
    options = BaselineOptions(
        choose_dtype(True, device)[0], True, mode if compiled else None, split if streamed else None
    )
    step = build_baseline(case, device, BaselineOptions() if variant == "eager" else options)
    if device.type == "cuda" and (compiled or variant == "graph"):
        step = Captured(capture_step(step, []), step)
    step()
    return step


@dataclass
class Captured:
    replay: Step
    original: Step  # keeps the graph's input tensors alive

    def __call__(self) -> None:
        self.replay()
