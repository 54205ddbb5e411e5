"""Measures networks on pixels under label shift, and appends each run to a CSV file. Recorded runs are skipped.

The domains are written as .npz files, so the runs use the defaults for user data.
"""

import contextlib
import csv
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import numpy as np
from PIL import Image

import fastda
from bench.accuracy.domains import MIXES, Domain, reuse_encoders
from bench.record import RESULTS, record_results
from fastda.encoders import DEFAULT_ENCODER
from fastda.engine.device import choose_device
from fastda.methods import METHODS
from fastda.pipelines.datasets.named import read_named_dataset
from fastda.pipelines.task import open_task
from fastda.training import api, initialization

RESULTS_PATH = RESULTS / "label_shift_pixels.csv"
DIGIT_PAIRS = ("usps>mnist", "mnist>mnist_m")
SCENE_PAIRS = ("traffic_signs/china>traffic_signs/germany", "aerial_scenes/rsscn7_fine>aerial_scenes/eurosat")
MAIN_METHODS = ("adabn", "coda_bn", "dada", "dann", "mcd", "fixmatch")
SOURCE_COUNT, TARGET_COUNT, TEST_COUNT, SCENE_SIZE = 2000, 1500, 1000, 32
FAST_SETTINGS = {"model": "fast", "width": 16, "image_size": 16, "batch_size": 32, "steps": 150}
SETUPS: dict[str, dict[str, Any]] = {
    "fast": FAST_SETTINGS,
    "fast_32": {"model": "fast", "width": 8, "batch_size": 32, "steps": 150},
    "small": {"model": "small", "width": 16, "image_size": 16, "batch_size": 32, "steps": 300},
    "default_length": {"model": "small", "width": 8, "image_size": 16, "batch_size": 32, "steps": 2000},
    "resnet18": {"model": "resnet18.a1_in1k", "image_size": 32, "batch_size": 16, "steps": 100},
    "default": {},
    "few_fast": FAST_SETTINGS,
    "few_encoders": {"encoder": DEFAULT_ENCODER},
}
FEW_COUNT = 500  # images per domain in the "few_*" setups, which are scored on the target
UNPROTECTED_SETTINGS = {"estimate_shares": False, "baseline": False}
ADVERSARY_WIDTH = 64  # Muon's update of a discriminator with 1,024 units would take most of the time


class Case(NamedTuple):
    setup: str
    pair: str
    mix: str
    method: str
    variant: str = "default"  # or "unprotected", or "refined": `source_only` refined without the source


def iterate_cases() -> Iterator[Case]:
    """Yield the cases, the most informative first."""
    others = [name for name, method in METHODS.items() if method.uses_source and method.uses_target]
    yield from (
        Case("fast", pair, mix, name) for pair in DIGIT_PAIRS[::-1] for mix in MIXES[::-1] for name in MAIN_METHODS
    )
    yield from (Case("default", pair, mix, "coda_bn") for pair in SCENE_PAIRS for mix in MIXES)
    yield Case("resnet18", SCENE_PAIRS[0], "half", "dann")
    yield Case("default_length", DIGIT_PAIRS[0], "half", "dann")
    yield Case("small", DIGIT_PAIRS[0], "full", "source_only", "refined")
    yield from (Case("fast_32", pair, mix, name) for pair in SCENE_PAIRS for mix in MIXES for name in MAIN_METHODS)
    yield from (Case("fast", pair, "full", name, "unprotected") for pair in DIGIT_PAIRS for name in MAIN_METHODS[1:])
    yield from (Case("fast", DIGIT_PAIRS[0], "half", name) for name in others if name not in MAIN_METHODS)
    yield from (Case("default_length", DIGIT_PAIRS[0], mix, "dann") for mix in ("dominant", "full"))
    yield from (Case("small", pair, mix, "coda_bn") for pair in DIGIT_PAIRS for mix in MIXES)
    yield from (Case(setup, pair, "full", "coda_bn") for pair in DIGIT_PAIRS for setup in ("few_fast", "few_encoders"))


@functools.cache
def load_images(data_root: Path, name: str, split: str) -> Domain:
    """Return up to 10,000 images of a named digit dataset, or those of shifts/NAME at `SCENE_SIZE` pixels."""
    path = data_root / "shifts" / name
    is_scene = "/" in name
    dataset = open_task(path, path, None, data_root).source if is_scene else read_named_dataset(name, data_root, split)
    dataset = dataset.sample(10_000)
    images: list[Any] = [dataset.load_image(index) for index in range(len(dataset))]
    if is_scene:
        images = [image.resize((SCENE_SIZE, SCENE_SIZE), Image.Resampling.BICUBIC) for image in images]
    return Domain(np.stack(images), np.asarray(dataset.labels), dataset.classes or ())


def write_task(directory: Path, data_root: Path, case: Case, seed: int) -> dict[str, Any]:
    """Write the datasets of `case`. Digits have a test set with the target's classes; scenes are too few for one."""
    source, target = case.pair.split(">")
    roles = {"source": (source, "train", "full", SOURCE_COUNT), "target": (target, "train", case.mix, TARGET_COUNT)}
    if case.setup.startswith("few_"):
        roles = {role: (name, split, mix, FEW_COUNT) for role, (name, split, mix, _) in roles.items()}
    elif case.pair in DIGIT_PAIRS:
        roles["target_test"] = (target, "test", case.mix, TEST_COUNT)
    for role, (name, split, mix, count) in roles.items():
        domain = load_images(data_root, name, split).apply_label_shift(mix, seed + (case.pair == DIGIT_PAIRS[1]))
        domain = domain.select_rows(np.random.default_rng(seed).permutation(len(domain.labels))[:count])
        np.savez(directory / role, images=domain.features, labels=domain.labels, classes=np.array(domain.classes))
    return {role: directory / f"{role}.npz" for role in roles}


@contextlib.contextmanager
def reuse_artifacts(case: Case, seed: int, cache: dict[Any, Any]) -> Iterator[None]:
    """Share source-only models and teachers between runs that would compute equal ones. No prediction changes."""
    train_baseline, add_soft_targets = api.train_baseline, initialization.add_soft_targets
    key = case.setup, case.pair, seed, case.method if case.setup == "resnet18" else None  # its recipe varies by method

    def get_baseline(*arguments: Any) -> Any:
        return cache[key] if key in cache else cache.setdefault(key, train_baseline(*arguments))

    def get_soft_targets(artifacts: Any, *arguments: Any) -> None:
        if (key, case.mix) not in cache:
            add_soft_targets(artifacts, *arguments)
            cache[key, case.mix] = {name: artifacts[name] for name in ("guess", "teacher")}
        artifacts.update(cache[key, case.mix])

    with (
        mock.patch.object(api, "train_baseline", get_baseline),
        mock.patch.object(initialization, "add_soft_targets", get_soft_targets),
        mock.patch.object(api, "add_image_statistics"),
        reuse_encoders(),
    ):
        yield


def measure_case(case: Case, data_root: Path, seed: int, cache: dict[Any, Any]) -> list[str]:
    """Return the accuracies of the source-only model, of the run's predictor and of its adapted model."""
    settings: dict[str, Any] = SETUPS[case.setup] | {
        "seed": seed,
        "quiet": True,
        "eval_every": 10**9,
        "checkpoint_every": 10**9,
    }
    if hasattr(METHODS[case.method].Settings, "adversary_width") and case.setup != "resnet18":
        settings["adversary_width"] = ADVERSARY_WIDTH
    if case.variant == "unprotected":
        settings |= UNPROTECTED_SETTINGS
    with tempfile.TemporaryDirectory() as name:
        task = write_task(Path(name), data_root, case, seed)
        with reuse_artifacts(case, seed, cache) if case.variant != "refined" else contextlib.nullcontext():
            run = fastda.train(case.method, out=Path(name, "run"), **task, **settings)
        if case.variant == "refined":
            task.pop("source").unlink()
            run = fastda.refine(run, out=Path(name, "refined"), quiet=True, **task)
    baseline, accuracy = run.summary["baseline_accuracy"], run.summary["target_accuracy"]
    return [
        "" if x is None else f"{x:.2f}" for x in (baseline, accuracy, run.summary.get("adapted_accuracy", accuracy))
    ]


def read_results(path: Path = RESULTS_PATH) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=click.Path(path_type=Path))
@click.option("--setup", "setups", multiple=True, default=list(SETUPS), type=click.Choice(list(SETUPS)))
@click.option("--seed", default=60, type=click.IntRange(0), help="Seeds the runs and the class draws.")
@click.option("--out", default=RESULTS_PATH, type=click.Path(path_type=Path))
def main(data_root: Path, setups: tuple[str, ...], seed: int, out: Path) -> None:
    if not out.exists():
        out.write_text(",".join([*Case._fields, "seed", "source_only", "accuracy", "adapted"]) + "\n")
    recorded, cache = {tuple(row.values())[:-3] for row in read_results(out)}, dict[Any, Any]()
    record_results(out.with_suffix(".json"), choose_device("auto"), {})
    for case in iterate_cases():
        if case.setup in setups and (*case, str(seed)) not in recorded:
            line = ",".join([*case, str(seed), *measure_case(case, data_root, seed, cache)])
            with out.open("a") as file:
                print(line, file=file)
            print(line, flush=True)


if __name__ == "__main__":
    main()
