"""Runs the stages of `make gpu-check` on a CUDA driver whose kernels do nothing, so with no GPU.

DRIVER is a program that runs the command after it on such a driver. Each test and benchmark must run to
completion. No value is checked, and the printed timings are meaningless.
"""

import sys
import tempfile
from pathlib import Path

import click

from bench.gpu.check import build_stages, select_stages, stage_option
from bench.gpu.stages import PYTHON, ROOT, run_stages

QUICK_TESTS = "test_graph_with_streams_matches_eager and coda_bn or test_two_gpus_stay_synchronised"
NEED_VALUES = [  # uninitialised values abort these tests: a batch count of 0, or an index out of range
    "tests/losses/test_vat_loss.py::test_vat_loss_preserves_module_state",
    "tests/kernels/test_random.py::test_sample_is_uniform_and_independent_within_each_domain",
    "tests/pipelines/test_data_loader.py::test_float_images_are_unchanged_in_mixed_dtype_batch",
    "tests/pipelines/test_resampling.py::test_class_frequencies_follow_weights",
    "tests/losses/test_values.py::test_diversity_is_clamped_with_zero_gradient_above_cap",
    "tests/engine/test_gpu.py::test_teacher_and_distillation_on_gpu_match_cpu_accuracy",
]
NEED_FLOAT64 = [  # batched products in float64, which such a driver lacks
    "tests/methods/test_method_reference.py::test_additional_method_matches_reference_in_every_phase",
    "tests/methods/test_vada_reference.py::test_self_training_term_matches_reference",
]
STAGE_TIMEOUT = 3600  # seconds for each stage


@click.command(help=__doc__)
@click.argument("driver", type=click.Path(exists=True, dir_okay=False, executable=True, resolve_path=True))
@stage_option
@click.option("-k", "keywords", default="", help="Only these tests, as pytest's -k.")
@click.option("--quick", is_flag=True, help="Only the main method's step, on one rank and two, and its benchmark.")
@click.option("--compile", "compile_kernels", is_flag=True, help="Let Triton and Inductor compile, which is slow.")
@click.option("--log", default=ROOT / "runs/gpu-dry-run.log", type=click.Path(path_type=Path))
def main(driver: str, names: tuple[str, ...], keywords: str, quick: bool, compile_kernels: bool, log: Path) -> None:
    # --capture=no keeps the driver's diagnostics in the log for passing tests too.
    tests, step = ["--assert=plain", "--capture=no", "-k", QUICK_TESTS if quick else keywords], ["--turns=2"]
    tests += [f"--deselect={test}" for test in NEED_VALUES + NEED_FLOAT64]
    if quick:
        names, step = ("step", "gpu tests"), [*step, "--variant=graph"]
    python = [driver, *PYTHON, "bench.gpu.unchecked", *["--compile"] * compile_kernels]
    with tempfile.TemporaryDirectory() as directory:  # the timings are meaningless, so they are discarded
        stages = build_stages(Path(directory), ["--demo"], tests, step, ["--steps=2", "--batch-size=2"])
        stages = [stage._replace(timeout=STAGE_TIMEOUT) for stage in select_stages(names, stages)]
        passed = run_stages(stages, log, python)
    print("This was a dry run: no value was checked, and no time was measured.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
