"""Gives the rate of the papers' steps on a CPU as a fraction of its measured rate for one large matrix product.

A step's operations are those of its convolutions and matrix products. With --checkout, the steps of the fastda version
in that directory are timed too.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from bench.record import RESULTS, record_results
from bench.speed.timing import measure_seconds
from bench.speed.variants import METHODS, Case, build_engine
from fastda.engine.precision import choose_dtype
from fastda.kernels.linear import compute_linear

CPU = torch.device("cpu")
MATRIX_SIZE = 2048
COUNTED_BATCH_SIZE = 2  # the number of operations is proportional to it


class FlopCounter(TorchDispatchMode):
    """PyTorch's `FlopCounterMode` without its module hooks, which do not support `autograd.grad`."""

    flop_count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        if count_flops := flop_registry.get(function.overloadpacket):
            self.flop_count += count_flops(*args, **(kwargs or {}), out_val=output)
        return output


def measure_matrix_rate(dtype: torch.dtype) -> float:
    """Return the highest GFLOP/s of several square products."""
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=dtype)
    return 2 * MATRIX_SIZE**3 / min(measure_seconds(compute_linear, matrix, matrix) for _ in range(8)) / 1e9


def count_step_gflop(case: Case, dtype: torch.dtype) -> float:
    engine = build_engine(case._replace(batch=COUNTED_BATCH_SIZE), CPU, dtype)
    with FlopCounter() as counter:
        engine.step()
    return counter.flop_count / 1e9 * case.batch / COUNTED_BATCH_SIZE


def measure_step_ms(checkout: Path, case: Case, repetitions: int) -> float:
    """Return the median step time that bench.step reports in the source tree `checkout`."""
    with tempfile.TemporaryDirectory() as directory:
        options = [f"--method={case.method}", f"--turns={repetitions}", "--variant=graph"]
        # "graph" selects no baseline on a CPU.
        command = [sys.executable, "-m", "bench.step", *options, "--device=cpu", f"--out={directory}/step.json"]
        subprocess.run(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True)
        return json.loads(Path(directory, "step.json").read_text())["cases"][str(case)]["fastda"]["ms"]


@click.command(help=__doc__)
@click.option("--method", "methods", multiple=True, default=["coda_bn", "dada"], type=click.Choice(METHODS[:-1]))
@click.option("--turns", "repetitions", default=3, type=click.IntRange(2))
@click.option("--checkout", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--out", default=RESULTS / "matrix_rate.json", type=click.Path(path_type=Path))
def main(methods: tuple[str, ...], repetitions: int, checkout: Path | None, out: Path) -> None:
    dtype = choose_dtype(True, CPU)[0]
    for case in map(Case.from_paper, methods):
        result = {"gflop": count_step_gflop(case, dtype), "matrix_gflops": measure_matrix_rate(dtype)}
        result["ms"] = measure_step_ms(RESULTS.parents[1], case, repetitions)
        if checkout:
            result["checkout_ms"] = measure_step_ms(checkout, case, repetitions)
        record_results(out, CPU, {"steps": {str(case): result}})
        print(case, result)


if __name__ == "__main__":
    main()
