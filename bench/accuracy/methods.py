"""Measures every method's target accuracy and CPU time from USPS to MNIST, on a narrow `small`.

With --method, the other rows of the results are kept.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import torch

import fastda
from bench.record import RESULTS, describe_environment, record_results
from fastda.methods import METHODS

NAMES = [name for name, method_class in METHODS.items() if method_class.uses_source]
TASK_SETTINGS = {"source": "usps", "target": "mnist", "image_size": 16, "steps": 600, "amp": True, "device": "cpu"}
OVERHEAD_SETTINGS = {"baseline": False, "eval_every": 10**9, "checkpoint_every": 10**9}  # evaluate and save once
MODEL_SETTINGS = {"model": "small", "width": 16, "batch_size": 32, "lr": 3e-3}
RECIPE_MODEL_METHODS = ("fixmatch",)  # these keep the model and the optimiser of their recipe


def measure_run(method: str, seed: int, data_root: Path) -> tuple[float, float]:
    """Return the target accuracy and the CPU seconds of one run."""
    settings: dict[str, Any] = TASK_SETTINGS | OVERHEAD_SETTINGS
    settings |= {} if method in RECIPE_MODEL_METHODS else MODEL_SETTINGS
    with tempfile.TemporaryDirectory() as directory:
        start = time.process_time()
        summary = fastda.train(method, seed=seed, out=directory, data_root=data_root, quiet=True, **settings).summary
        return round(summary["target_accuracy"], 2), round(time.process_time() - start, 2)


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=click.Path(path_type=Path))
@click.option("--method", "methods", multiple=True, default=NAMES, type=click.Choice(NAMES), help="Default: all.")
@click.option("--seed", "seeds", multiple=True, default=[0, 1, 2], type=click.IntRange(0), help="May be repeated.")
@click.option("--out", default=RESULTS / "methods_digits.json", type=click.Path(path_type=Path))
def main(data_root: Path, methods: tuple[str, ...], seeds: tuple[int, ...], out: Path) -> None:
    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    environment, stored = describe_environment(cpu), json.loads(out.read_text()) if out.exists() else {}
    is_same_machine = stored.get("cpu") == environment["cpu"]
    results = {name: rows for name, rows in stored.items() if name.startswith("seeds") and is_same_machine}
    rows = results.setdefault(f"seeds {list(seeds)}", {})
    for method in methods:
        accuracies, seconds = zip(*(measure_run(method, seed, data_root) for seed in seeds), strict=True)
        rows[method] = {
            "accuracy": {"USPS to MNIST": list(accuracies)},
            "seconds": statistics.median(seconds),
            "commit": environment["commit"],
        }
        record_results(out, cpu, results)
        print(method, rows[method], flush=True)


if __name__ == "__main__":
    main()
