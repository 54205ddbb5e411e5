"""Runs a module where CUDA kernels do nothing: each check of a value is evaluated, and its result is ignored.

    python -m bench.gpu.unchecked [--compile] MODULE [ARGUMENT ...]

Everything else still fails as it would on a GPU, the package's own assertions included.
"""

import ast
import contextlib
import dataclasses
import importlib.machinery
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tests.support.torchrun import LAUNCHER_VARIABLE


class AssertsAsExpressions(ast.NodeTransformer):
    """Unlike `python -O`, this keeps the expression, which is often where a test calls the code."""

    def visit_Assert(self, node: ast.Assert) -> ast.Expr:
        return ast.copy_location(ast.Expr(node.test), node)


class AssertIgnoringLoader(importlib.machinery.SourceFileLoader):
    """Imports the tests with their asserts as expressions, and keeps that code out of __pycache__."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith("tests.") else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def get_code(self, name: str) -> Any:
        return compile(AssertsAsExpressions().visit(ast.parse(self.get_data(self.path))), self.path, "exec")


def suppress_errors(check: Callable[..., Any], error: type[Exception]) -> Callable[..., None]:
    def wrapper(*args: Any, **options: Any) -> None:
        with contextlib.suppress(error):
            check(*args, **options)

    return wrapper


def override_result(check: Callable[..., Any], result: Any) -> Callable[..., Any]:
    def wrapper(*args: Any, **options: Any) -> Any:
        check(*args, **options)
        return result

    return wrapper


def compute_in_fp32(product: Callable[..., torch.Tensor]) -> Any:
    """Compute `product` in float32 if its operands are float64."""

    def wrapper(*operands: torch.Tensor) -> torch.Tensor:
        is_float64 = operands[0].dtype == torch.float64
        return product(*(x.float() for x in operands)).double() if is_float64 else product(*operands)

    return wrapper


def disable_value_checks() -> None:
    from fastda.engine.self_test import cache, runner
    from fastda.errors import UserError
    from fastda.kernels.conv import choice
    from fastda.storage import checkpoint
    from fastda.training.trainer import Trainer

    sys.meta_path.insert(0, AssertIgnoringLoader)
    # These derive their tolerances from the values, so they can raise other errors than AssertionError.
    for module, name in [
        (torch.testing, "assert_close"),
        (torch.autograd, "gradgradcheck"),
        (torch.library, "opcheck"),
    ]:
        setattr(module, name, suppress_errors(getattr(module, name), Exception))
    cache.get_marker_path = override_result(cache.get_marker_path, None)  # a dry run must not record or use a pass
    for name in ("find_audit_mismatch", "find_mismatch", "find_step_mismatch"):
        setattr(runner, name, override_result(getattr(runner, name), None))
    runner.SelfTest._is_incremented_on_all_ranks = override_result(runner.SelfTest._is_incremented_on_all_ranks, True)  # type: ignore[method-assign]
    checkpoint.check_trained = suppress_errors(checkpoint.check_trained, UserError)
    choice._matches_library = override_result(choice._matches_library, True)
    Trainer._check_skipped_steps = suppress_errors(Trainer._check_skipped_steps, UserError)  # type: ignore[method-assign]


def stub_unsupported_calls() -> None:
    """Replace what the null driver lacks: DALI, cuSOLVER, parts of cuBLAS and cuDNN, and run-time compilation."""
    from fastda.pipelines.loaders import data_loader
    from fastda.training import api, initialization
    from fastda.training.evaluation import PredictionStatistics

    def add_constant_soft_targets(artifacts: Any, run: Any, *_: Any) -> None:  # the teacher needs cuSOLVER
        rows, class_count = torch.arange(len(run.factory.task.target)), len(run.factory.task.classes)
        labels = torch.zeros(len(rows), 1, dtype=torch.int16)
        artifacts["guess"] = {"rows": rows, "labels": labels, "shares": torch.eye(class_count)[0]}

    setattr(initialization, "add_soft_targets", add_constant_soft_targets)  # noqa: B010
    setattr(api, "add_image_statistics", lambda *_: None)  # noqa: B010

    def concatenate_uniform(parts: Any) -> PredictionStatistics:  # evaluation needs finite values
        statistics = concatenate(parts)
        return PredictionStatistics.from_probabilities(
            torch.ones(*statistics.labels.shape, len(statistics.probability_sum)).softmax(-1)
        )

    concatenate = PredictionStatistics.concatenate
    setattr(PredictionStatistics, "concatenate", concatenate_uniform)  # noqa: B010  # mypy refuses an assignment to a method
    data_loader.has_dali = lambda: False
    torch.baddbmm = compute_in_fp32(torch.baddbmm)
    torch.backends.cuda.enable_cudnn_sdp(False)
    stubs: dict[str, Any] = {
        # These two allocate from an element count that the GPU computes, which could exhaust host memory here.
        "__repr__": lambda x, **options: f"tensor of {tuple(x.shape)}",
        "nonzero": lambda x, **options: torch.nonzero(x.cpu(), **options),
        "dot": lambda x, other: (x * other).sum(),
        "exp2": torch.Tensor.exp,
        "erfinv_": torch.Tensor.tanh_,
    }
    for name, stub in stubs.items():
        setattr(torch.Tensor, name, stub)


def disable_compilation() -> None:
    """A Triton launch checks its arguments' names and enqueues an empty kernel. `torch.compile` only traces."""
    from triton.backends.nvidia.compiler import CUDAOptions
    from triton.runtime.jit import JITFunction

    compiler_options = {field.name for field in dataclasses.fields(CUDAOptions)}

    def run_kernel(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        kernel.signature.bind(*args, **{name: value for name, value in kwargs.items() if name not in compiler_options})
        torch.cuda._sleep(0)

    def trace_function(function: Any, *, backend: Any = None, mode: Any = None, **options: Any) -> Any:
        return original_compile(function, backend="aot_eager", **options)

    original_compile, torch.compile = torch.compile, trace_function  # type: ignore[assignment]
    JITFunction.run = run_kernel


def main(arguments: list[str]) -> None:
    options = ["--compile"] if arguments[0] == "--compile" else []
    os.environ[LAUNCHER_VARIABLE] = " ".join(["bench.gpu.unchecked", *options])
    disable_value_checks()
    stub_unsupported_calls()
    if not options:
        disable_compilation()
    sys.argv = arguments[len(options) :]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(sys.argv[1:])
