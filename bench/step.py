"""Times a training step against plain PyTorch baselines, and with each optimisation disabled.

The variants are interleaved within one run. Results are written after each group of baselines.
"""

import functools
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import click
import torch

from bench.baselines.coda import Split
from bench.record import RESULTS, record_results
from bench.speed.variants import (
    ABLATIONS,
    BASELINES,
    COMPILE_MODES,
    GPU_ABLATIONS,
    METHODS,
    Case,
    Step,
    build_baseline_step,
    build_fastda_step,
)
from fastda.engine.device import choose_device, configure_device
from fastda.training.stopwatch import Stopwatch

StepBuilders = dict[str, Callable[[], Step]]
Results = dict[str, dict[str, Any]]
REPETITION_MS = 200


def measure_step_ms(step: Callable[[], Any], step_count: int, device: torch.device) -> float:
    stopwatch = Stopwatch(device)
    stopwatch.start(0)
    for _ in range(step_count):
        step()
    stopwatch.stop(step_count)
    return stopwatch.ms_per_step or 0.0


class InterleavedTimer:
    """Times several variants of a step in interleaved repetitions."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: dict[str, Step] = {}
        self.step_counts: dict[str, int] = {}  # steps in each repetition
        self.results: Results = {}

    def add_variant(self, name: str, build: Callable[[], Step]) -> None:
        device, on_gpu = self.device, self.device.type == "cuda"
        gc.collect()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        allocated_bytes, start_time = torch.cuda.memory_allocated(device) if on_gpu else 0, time.perf_counter()
        step = self.steps[name] = build()
        measure_step_ms(lambda: None, 1, device)  # synchronises the device
        self.results[name] = {"first_step_s": round(time.perf_counter() - start_time, 2), "peak_mb": None}
        self.step_counts[name] = max(round(REPETITION_MS / measure_step_ms(step, 3 if on_gpu else 1, device)), 1)
        if on_gpu:
            self.results[name]["peak_mb"] = round((torch.cuda.max_memory_allocated(device) - allocated_bytes) / 1e6)

    def measure(self, repetitions: int) -> Results:
        times: dict[str, list[float]] = {name: [] for name in self.steps}
        for _, (name, step) in itertools.product(range(repetitions), self.steps.items()):
            times[name].append(measure_step_ms(step, self.step_counts[name], self.device))
        for name, values in times.items():
            low, median, high = statistics.quantiles(values, n=4, method="inclusive")
            self.results[name] |= {"ms": round(median, 4), "quartiles_ms": [round(low, 4), round(high, 4)]}
        return self.results


def group_baselines(
    case: Case, device: torch.device, variants: Sequence[str], modes: Sequence[str]
) -> list[StepBuilders]:
    """Group the baselines, the uncompiled ones first. A name is the variant, then its options after commas."""
    build = functools.partial(functools.partial, build_baseline_step, case, device)
    selected = [variant for variant in case.get_baselines(device) if variant in variants]
    groups: list[StepBuilders] = [
        {variant: build(variant) for variant in selected if not variant.startswith("compile")}
    ]
    for mode in modes:
        groups.append({f"compile, {mode}": build("compile", mode)} if "compile" in selected else {})
        for split in get_args(Split) if "compile_streams" in selected else ():
            groups[-1][f"compile_streams, {mode}, by {split}"] = build("compile_streams", mode, split)
    return [builders for builders in groups if builders]


def get_minimum_ms(results: Results) -> dict[str, float]:
    """Return the minimum time of each variant over its options."""
    ms: dict[str, float] = {}
    for name, result in results.items():
        variant = name.partition(",")[0]
        ms[variant] = min(result["ms"], ms.get(variant, math.inf))
    return ms


def get_headline(ms: dict[str, float], required: str) -> dict[str, Any] | None:
    """Return the speedup over the fastest baseline, or None until the baseline `required` has been timed."""
    if required not in ms:
        return None
    fastest = min(ms.keys() - {"fastda"}, key=ms.__getitem__)
    return {"rival": fastest, "speedup": round(ms[fastest] / ms["fastda"], 2)}


def build_sections(case: Case, device: torch.device, results: Results) -> dict[str, dict[str, Any]]:
    """`step_ms` and `headline` cover only the papers' sizes; `cases` covers all."""
    sections: dict[str, dict[str, Any]] = {"cases": {str(case): results}}
    if case == Case.from_paper(case.method):
        ms = get_minimum_ms(results)
        sections |= {
            "step_ms": {case.method: ms},
            "headline": {case.method: get_headline(ms, case.get_baselines(device)[-1])},
        }
    return sections


def print_results(case: Case, results: Results) -> None:
    print(f"\n{case!s:<72}{'ms':>10}{'quartiles':>20}{'/ fastda':>10}{'peak MB':>9}{'first step s':>14}")
    for name, r in results.items():
        quartiles_text, ratio = "{:.2f} to {:.2f}".format(*r["quartiles_ms"]), r["ms"] / results["fastda"]["ms"]
        row = f"{r['ms']:>10.2f}{quartiles_text:>20}{ratio:>10.2f}{r['peak_mb'] or '-':>9}{r['first_step_s']:>14.1f}"
        print(f"  {name:<70}{row}", flush=True)


def compare_baselines(
    case: Case, device: torch.device, groups: list[StepBuilders], repetitions: int, output_path: Path
) -> None:
    """Results are written after each group, so a timeout during a later compilation does not lose them."""
    timer = InterleavedTimer(device)
    timer.add_variant("fastda", functools.partial(build_fastda_step, case, device))
    for builders in groups or [{}]:
        for name, build in builders.items():
            timer.add_variant(name, build)
        print_results(case, timer.measure(repetitions))
        record_results(output_path, device, build_sections(case, device, timer.results))
    if headline := get_headline(get_minimum_ms(timer.results), case.get_baselines(device)[-1]):
        print(f"fastda is {headline['speedup']:.2f} times as fast as the best plain variant, {headline['rival']}")


def compare_ablations(case: Case, device: torch.device, repetitions: int, output_path: Path) -> None:
    timer = InterleavedTimer(device)
    ablation_settings: dict[str, dict[str, Any]] = {
        "fastda": {},
        **ABLATIONS,
        **(GPU_ABLATIONS if device.type == "cuda" else {}),
    }
    for name, settings in ablation_settings.items():
        timer.add_variant(name, functools.partial(build_fastda_step, case, device, **settings))
    print_results(case, timer.measure(repetitions))
    record_results(output_path, device, {"ablations": {str(case): timer.results}})


@click.command(help=__doc__)
@click.option("--method", "methods", multiple=True, default=["coda_bn"], type=click.Choice(METHODS))
@click.option("--model", "models", multiple=True, help="Default: the paper's.")
@click.option("--batch-size", "batch_sizes", multiple=True, type=click.IntRange(2), help="Default: the paper's.")
@click.option("--image-size", type=click.IntRange(8), help="Default: the paper's.")
@click.option("--all", "all_cases", is_flag=True, help="VADA and each Co-DA, on both networks, at 16 to 512 images.")
@click.option("--variant", "variants", multiple=True, default=BASELINES, type=click.Choice(BASELINES))
@click.option(
    "--compile-mode", "modes", multiple=True, type=click.Choice(COMPILE_MODES), help="The fastest is reported."
)
@click.option("--rivals/--no-rivals", "with_baselines", default=True, help="Time the plain PyTorch baselines.")
@click.option("--ablations", is_flag=True, help="Also time fastda with each optimisation disabled.")
@click.option("--turns", "repetitions", default=9, type=click.IntRange(2))
@click.option("--device", "device_name", default="auto")
@click.option(
    "--out", "output_path", type=click.Path(path_type=Path), help="Default: bench/results/gpu.json or cpu.json."
)
def main(
    methods: tuple[str, ...],
    models: tuple[str, ...],
    batch_sizes: tuple[int, ...],
    image_size: int | None,
    all_cases: bool,
    variants: tuple[str, ...],
    modes: tuple[str, ...],
    with_baselines: bool,
    ablations: bool,
    repetitions: int,
    device_name: str,
    output_path: Path | None,
) -> None:
    device = choose_device(device_name)
    on_gpu = device.type == "cuda"
    output_path = output_path or RESULTS / ("gpu.json" if on_gpu else "cpu.json")
    modes = modes or (COMPILE_MODES if on_gpu else COMPILE_MODES[:1])
    if all_cases:
        methods, models, batch_sizes = METHODS[:4], ("small", "large"), (16, 64, 512)
    torch._dynamo.config.recompile_limit = 64
    for paper in map(Case.from_paper, methods):
        for model, batch in itertools.product(models or [paper.model], batch_sizes or [paper.batch]):
            case = Case(paper.method, model, batch, image_size or paper.size)
            torch.compiler.reset()
            with configure_device(device):
                if with_baselines:
                    compare_baselines(
                        case, device, group_baselines(case, device, variants, modes), repetitions, output_path
                    )
                if ablations:
                    compare_ablations(case, device, repetitions, output_path)


if __name__ == "__main__":
    main()
