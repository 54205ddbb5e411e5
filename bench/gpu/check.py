"""Runs the GPU tests and benchmarks within ten minutes and without a network, in order of importance."""

import importlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import torch

from bench.gpu.stages import Stage, run_stages
from bench.speed.losses_cases import OPERATIONS
from bench.speed.variants import COMPILE_MODES
from fastda.pipelines.workers import count_cores

# The ignored directories have no GPU test, and import packages that a GPU machine may lack.
PYTEST = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--ignore=tests/analysis", "--ignore=tests/sweep"]
WORKER_BYTES = 5e9  # GPU memory of the largest test, including the CUDA context


def build_stages(
    output_directory: Path,
    job_options: Sequence[object] = (),
    test_options: Sequence[str] = (),
    step_options: Sequence[str] = (),
    loader_options: Sequence[str] = (),
) -> list[Stage]:
    """Return every stage but the compilation. The `*_options` are appended to the respective commands."""
    results = ["--out", output_directory / "gpu.json"]
    loader = ["--json", output_directory / "data_loader.json", "--rounds=1", "--steps=60", *loader_options]
    return [
        Stage("main job", 35, [["bench.gpu.main_job", *results, *job_options]]),
        Stage("step", 90, [["bench.step", *results, "--turns=5", *step_options]]),
        Stage("timeline", 15, [["bench.speed.profile_step", "--timeline", output_directory / "timeline.csv"]]),
        Stage("gpu tests", 80, [[*PYTEST, "-m", "gpu", *test_options]]),
        Stage("kernel tests", 90, [[*PYTEST, "-m", "any_device and not gpu", *test_options]]),
        Stage("losses", 45, [["bench.losses", "--quick", "--out", output_directory]]),
        Stage("ablations", 35, [["bench.step", *results, "--no-rivals", "--ablations", "--turns=3", *step_options]]),
        Stage("data loader", 25, [["bench.speed.data_loader", *loader]]),
    ]


def build_compile_stage(temporary_directory: Path) -> Stage:
    """Return a stage that fills Triton's and Inductor's caches by running the benchmarks in parallel processes.

    These processes share the GPU, so their results, convolution choices and Inductor launch configurations are
    discarded.
    """
    step = ["bench.step", "--variant=compile", "--turns=2", "--out", temporary_directory / "step.json"]
    commands = [[*step, f"--compile-mode={mode}"] for mode in COMPILE_MODES]
    commands += [
        ["bench.losses", "--quick", "--only", name, "--out", temporary_directory / name] for name in OPERATIONS
    ]
    environment = {"XDG_CACHE_HOME": str(temporary_directory), "TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE": "0"}
    return Stage("compile", 160, commands, environment)


def build_gpu_stages(output_directory: Path, temporary_directory: Path, data_root: Path) -> list[Stage]:
    """Compilation dominates the tests' time, so several pytest workers share the GPU."""
    worker_count = min(count_cores(), int(torch.cuda.get_device_properties(0).total_memory / WORKER_BYTES))
    stages = build_stages(output_directory, ["--data-root", data_root], [f"-n{worker_count}"])
    return [build_compile_stage(temporary_directory), *stages]


def build_cpu_stages(output_directory: Path) -> list[Stage]:
    step_options = ["--batch-size=2", "--image-size=8", "--turns=2", "--variant=eager", "--variant=amp"]
    test_options = ["-k", "float64 or noise"]
    return build_stages(output_directory, ["--demo"], test_options, step_options, ["--steps=2", "--batch-size=2"])


def select_stages(names: Sequence[str], stages: Sequence[Stage]) -> list[Stage]:
    """Return the stages in `names` (all, if it is empty), with timeouts scaled to the same total."""
    selected = [stage for stage in stages if stage.name in names or not names]
    total = sum(stage.timeout for stage in stages)
    return [stage._replace(timeout=total * stage.timeout / sum(s.timeout for s in selected)) for stage in selected]


STAGE_NAMES = click.Choice([stage.name for stage in (build_compile_stage(Path()), *build_stages(Path()))])
ABSOLUTE_PATH = click.Path(path_type=Path, resolve_path=True)
stage_option = click.option("--stage", "names", multiple=True, type=STAGE_NAMES, help="Only this stage. Repeatable.")


@click.command(help=__doc__)
@click.option("--out", "output_directory", default="runs/gpu-check", type=ABSOLUTE_PATH, show_default=True)
@click.option("--data-root", default="data", type=ABSOLUTE_PATH, show_default=True, help="Contains MNIST and SVHN.")
@stage_option
@click.option("--rehearse", is_flag=True, help="Run the stages on a CPU, at tiny sizes.")
def main(output_directory: Path, data_root: Path, names: tuple[str, ...], rehearse: bool) -> None:
    if not (rehearse or torch.cuda.is_available()):
        raise click.ClickException("PyTorch detects no GPU; `make gpu-check ARGS=--rehearse` runs the stages on a CPU")
    try:
        for name in ("fastda.training.api", "hypothesis", "pytest", "xdist"):
            importlib.import_module(name)
    except ModuleNotFoundError as error:
        advice = "install it or, without a network, add it to PYTHONPATH"
        raise click.ClickException(f"{sys.executable} lacks the package {error.name}; {advice}") from error
    with tempfile.TemporaryDirectory() as temporary_directory:
        if rehearse:
            stages = build_cpu_stages(output_directory)
        else:
            stages = build_gpu_stages(output_directory, Path(temporary_directory), data_root)
        sys.exit(not run_stages(select_stages(names, stages), output_directory / "check.log"))


if __name__ == "__main__":
    main()
