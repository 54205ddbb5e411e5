"""Measures the accuracy of the `fixmatch` digit recipe against the time since the process started.

Each run is a new process, so imports and data loading are included. With --plain, the same recipe runs in plain
PyTorch (bf16 and channels-last). `python -m bench.accuracy.time_to_accuracy_plot` draws the results.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import psutil

Curve = list[tuple[float, float]]  # seconds, percent


def _get_process_seconds() -> float:
    return round(time.time() - psutil.Process().create_time(), 1)


def train_with_fastda(settings: dict[str, Any]) -> dict[str, Any]:
    import fastda

    curve: Curve = []

    def record_accuracy(record: dict[str, Any]) -> None:
        if "target_accuracy" in record:
            curve.append((_get_process_seconds(), record["target_accuracy"]))

    with tempfile.TemporaryDirectory() as directory:
        summary = fastda.train(**settings, out=Path(directory) / "run", callback=record_accuracy, quiet=True).summary
    result = {name: summary[name] for name in ("target_accuracy", "images_scored", "steps", "signs_of_failure")}
    return result | {"seconds": _get_process_seconds(), "curve": curve}


def train_baseline(settings: dict[str, Any]) -> dict[str, Any]:
    """Use fastda only to load the data and resolve the settings."""
    import torch

    from bench.baselines.coda import BaselineOptions
    from bench.baselines.fixmatch import PlainFixMatch
    from fastda.engine.device import choose_device, configure_device
    from fastda.engine.precision import choose_dtype
    from fastda.pipelines.loaders.batches import preprocess_dataset
    from fastda.training.preparation import open_datasets, prepare_run, resolve_settings
    from fastda.training.request import create_training_request

    device, request = choose_device("auto"), create_training_request(settings, None, None)
    config, method_settings = resolve_settings(request, task := open_datasets(request))
    run, curve = prepare_run(request, task, config, method_settings, device), []
    datasets = [images for images in run.factory.task[:3] if images is not None]
    source, target, test = (torch.cat([*preprocess_dataset(x, run.preprocess, 1024)]).to(device) for x in datasets)
    labels, _, test_labels = (torch.tensor(images.labels, device=device) for images in datasets)
    torch.manual_seed(config.seed)
    baseline = PlainFixMatch(
        source, labels, target, config, method_settings, BaselineOptions(choose_dtype(True, device)[0], True)
    )
    with configure_device(device):
        for step in range(1, config.steps + 1):
            baseline.step()
            if step == config.steps or step % (config.eval_every or step) == 0:
                rows = slice(None, None, 1 if step == config.steps else len(test) // (config.eval_images or len(test)))
                accuracy = 100 * float((baseline.predict(test[rows]) == test_labels[rows]).double().mean())
                curve.append((_get_process_seconds(), round(accuracy, 2)))
    result = {"target_accuracy": curve[-1][1], "images_scored": len(test), "steps": config.steps}
    return result | {"seconds": _get_process_seconds(), "curve": curve}


@click.command(help=__doc__)
@click.option("--data-root", default="data")
@click.option("--source", default="mnist")
@click.option("--target", default="svhn")
@click.option("--seed", "seeds", multiple=True, default=[0, 1, 2], help="May be repeated.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="A setting, such as minutes=20.")
@click.option("--plain", is_flag=True)
@click.option("--out", default=Path(__file__).parents[1] / "results" / "time_to_accuracy.json", type=Path)
def main(
    data_root: str, source: str, target: str, seeds: tuple[int, ...], overrides: tuple[str, ...], plain: bool, out: Path
) -> None:
    settings: dict[str, Any] = {"method": "fixmatch", "amp": True, "source": source, "target": target}
    settings |= {"data_root": data_root} | dict(override.split("=", 1) for override in overrides)
    name = ", ".join([f"{source} to {target}", *overrides, *["plain PyTorch"] * plain])
    for seed in seeds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(train_baseline if plain else train_with_fastda, settings | {"seed": seed}).result()
        print(f"{name}, seed {seed}: {result['target_accuracy']:.2f}% in {result['seconds']:.0f} s", flush=True)
        _record_run(out, {name: {f"seed {seed}": result}})


def _record_run(out: Path, results: dict[str, dict[str, Any]]) -> None:
    from bench.record import record_results  # deferred, so that the timed processes do not import it
    from fastda.engine.device import choose_device

    record_results(out, choose_device("auto"), results)


if __name__ == "__main__":
    main()
