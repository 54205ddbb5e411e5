"""Times every command on two directories of labelled photos and on their features, and the Python equivalents.

With --checkout, it instead times three of the commands against the fastda version in that directory, in interleaved
rounds.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from PIL import Image

import fastda
from bench.record import RESULTS, record_results
from bench.speed.timing import measure_seconds, use_empty_cache
from fastda import analysis
from fastda.export import export
from fastda.pipelines.datasets.formats import is_image_file

COMPARED_COMMANDS, ROUND_COUNT = ("train, cold", "train", "predict one"), 3


class Inputs(NamedTuple):
    source: Path
    target: Path
    sample: Path  # a dataset of one sample that is in neither domain
    directory: Path  # receives the outputs


def write_crops(directory: Path, output_directory: Path, count: int) -> int:
    """Write `count` different crops of each image in `directory`, and return the number of files written."""
    paths = sorted(filter(is_image_file, directory.rglob("*.*")))
    for path in paths:
        image, copy = Image.open(path).convert("RGB"), output_directory / path.relative_to(directory)
        copy.parent.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image.crop((index, 0, *image.size)).save(copy.with_name(f"{path.stem}_{index}.jpg"), quality=95)
    return len(paths) * count


def time_command(checkout: Path, *arguments: object) -> float:
    """Return the seconds of `fastda ARGUMENTS`, run from the source tree `checkout`."""
    command, environment = [sys.executable, "-m", "fastda", *map(str, arguments)], {"PYTHONPATH": str(checkout)}
    options = {"cwd": checkout, "env": os.environ | environment, "stdout": subprocess.DEVNULL}
    return measure_seconds(subprocess.run, command, check=True, **options)


def list_commands(inputs: Inputs) -> dict[str, list[object]]:
    """Return each command's arguments, in the order of execution. Only "train, cold" encodes the domains."""
    source, target, sample, directory = inputs
    train, run = ["train", "--source", source, "--target", target, "--out"], directory / "run"
    commands: dict[str, list[object]] = {
        "train": [*train, run],
        "predict": ["predict", run, target, "--out", directory / "target.csv"],
        "predict one": ["predict", run, sample, "--out", directory / "sample.csv"],
        "evaluate": ["evaluate", run],
        "sample": ["sample", run, "--out", directory / "ask.csv"],
        "refine": ["refine", run, "--out", directory / "refined"],
        "compare": ["compare", run, "--out", directory / "compare.csv"],
        "report": ["report", run, "--out", directory / "report.html"],
        "export": ["export", run, "--out", directory / "model.onnx"],
    }
    if source.is_dir():
        encode = ["encode", target, "--out", directory / "encoded.npz"]
        return {"train, cold": [*train, directory / "cold"], **commands, "encode": encode}
    sweep = f"[tasks]\ntask = {{ source = {json.dumps(str(source))}, target = {json.dumps(str(target))} }}\n"
    (directory / "sweep.toml").write_text(f"seeds = [0, 1]\n{sweep}[methods]\ncoda_bn = {{}}\n")
    return commands | {"sweep of two": ["sweep", directory / "sweep.toml", "--out", directory / "sweep"]}


def list_calls(inputs: Inputs) -> dict[str, Callable[[], object]]:
    """Return the Python equivalents of the commands, with the libraries imported and the model loaded."""
    source, target, sample, directory = inputs
    model, partial, out = fastda.load(run := directory / "run"), functools.partial, directory / "python"
    model.predict(data := Image.open(sample) if source.is_dir() else np.load(sample)["features"])
    calls: dict[str, Callable[[], object]] = {
        "train": partial(fastda.train, source=source, target=target, out=out / "run", quiet=True),
        "predict": partial(model.predict, target),
        "predict one": partial(model.predict, data),
        "evaluate": partial(fastda.evaluate, model),
        "sample": partial(analysis.sample, model, out=out / "ask.csv"),
        "refine": partial(fastda.refine, run, out=out / "refined", quiet=True),
        "compare": partial(analysis.ask_labels, run, out=out / "compare.csv"),
        "report": partial(analysis.report, run, out / "report.html"),
        "export": partial(export, model, out / "model.onnx"),
    }
    if source.is_dir():
        return calls | {"encode": partial(fastda.encode, target, quiet=True)}
    estimator: Any = fastda.DomainAdaptationClassifier()
    labelled, unlabelled = np.load(source), np.load(target)["features"]
    return calls | {
        "estimator, fit": partial(estimator.fit, labelled["features"], labelled["labels"], X_target=unlabelled),
        "estimator, predict": partial(estimator.predict, unlabelled),
        "estimator, predict one": partial(estimator.predict, data),
    }


def compare_versions(inputs: Inputs, checkout: Path) -> dict[str, dict[str, list[float]]]:
    """Return the seconds of each round by command, for this source tree ("current") and for `checkout`."""
    seconds: dict[str, dict[str, list[float]]] = {name: {"current": [], "checkout": []} for name in COMPARED_COMMANDS}
    for version, source_tree in [("checkout", checkout), ("current", RESULTS.parents[1])] * ROUND_COUNT:
        with use_empty_cache(), tempfile.TemporaryDirectory() as directory:
            commands = list_commands(inputs._replace(directory=Path(directory)))
            for name in COMPARED_COMMANDS:
                seconds[name][version].append(round(time_command(source_tree, *commands[name]), 1))
        print(seconds, flush=True)
    return seconds


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("target", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("photo", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--crops", "crop_count", default=1, type=click.IntRange(1), help="Multiplies the number of photos.")
@click.option("--checkout", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--out", default=RESULTS / "commands.json", type=click.Path(path_type=Path))
def main(source: Path, target: Path, photo: Path, crop_count: int, checkout: Path | None, out: Path) -> None:
    def record_seconds(section: str, name: str, seconds: float) -> None:
        record_results(out, torch.device("cpu"), {section: {name: round(seconds, 3)}})
        print(section, name, round(seconds, 2), flush=True)

    def time_interfaces(label: str, inputs: Inputs) -> None:
        inputs.directory.mkdir()
        for name, arguments in list_commands(inputs).items():
            record_seconds(f"{label}, command", name, time_command(RESULTS.parents[1], *arguments))
        for name, call in list_calls(inputs).items():
            record_seconds(f"{label}, Python", name, measure_seconds(call))

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        photos = Inputs(root / "source", root / "target", photo, root / "photos")
        vectors = Inputs(root / "source.npz", root / "target.npz", root / "sample.npz", root / "vectors")
        count = write_crops(source, photos.source, crop_count) + write_crops(target, photos.target, crop_count)
        if checkout:
            record_results(out, torch.device("cpu"), {"rounds": compare_versions(photos, checkout)})
            return
        with use_empty_cache():
            time_interfaces(f"{count} photos", photos)
            for images, features in zip(photos[:3], vectors[:3], strict=True):
                fastda.encode(images, out=features, quiet=True)
            time_interfaces(f"{count} vectors", vectors)
    record_seconds("no input", "doctor", time_command(RESULTS.parents[1], "doctor"))


if __name__ == "__main__":
    main()
