"""Measures the confidence and warnings of a default run, and its refinement with 30 random target labels.

Each case goes through `train`, `sample` and `refine --labels`. Results are appended to a CSV file,
and those that it already has are skipped. bench.accuracy.labelling_tables tabulates the file.
"""

import csv
import functools
import itertools
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from scipy.stats import hypergeom
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import fastda
from bench.accuracy.domains import PAIRS, Case, Domain, iterate_cases, reuse_encoders
from bench.record import RESULTS
from fastda import encoders
from fastda.analysis import sample
from fastda.labelling.estimation import compute_interval
from fastda.pipelines.task import open_labelled

RESULTS_PATH = RESULTS / "labelling.csv"
LABEL_COUNT, LABELS_PER_CLASS = 30, 3
PIXEL_PAIRS = (("usps", "mnist"), ("mnist", "mnist_m"), ("svhn", "mnist"))
PIXEL_CASES = [Case("pixels", "digits", source, target, "full") for source, target in PIXEL_PAIRS]
PIXEL_SETTINGS = {"width": 16, "image_size": 16, "batch_size": 32, "steps": 500, "average_decay": 0.95}
METRICS = ("accuracy", "confidence", "auroc", "warned", "expected", "low", "high", "shares_covered")
CONTROLS = ("baseline_auroc", "interval_coverage", "logistic", "logistic_weighted")
COLUMNS = (*Case._fields, "stage", "seed", *METRICS, *CONTROLS)
Row = dict[str, float]  # in percent


def load_digits(name: str, data_root: Path) -> Domain:
    dataset = open_labelled(name, data_root, classes := tuple("0123456789")).sample(1500)
    images = np.stack([np.asarray(dataset.load_image(index)) for index in range(len(dataset))])
    return Domain(images, np.asarray(dataset.labels), classes)


def save_domain(domain: Domain, path_stem: Path) -> Path:
    if domain.features.ndim == 2:
        return domain.save_samples(path_stem)
    np.savez(path := path_stem.with_suffix(".npz"), images=domain.features, labels=domain.labels)
    return path


def measure_confidence(model: fastda.Model, target: Domain, is_scored: np.ndarray) -> Row:
    """Return the accuracy, the mean confidence and its AUROC for errors on the rows `is_scored` of the run's target."""
    outputs = model.iter_cached_outputs(model.open_dataset(model.config.target))
    confidences, predicted = (x.numpy()[is_scored] for x in torch.cat([item.probabilities for item in outputs]).max(1))
    is_correct = np.array(model.classes)[predicted] == np.array(target.classes)[target.labels[is_scored]]
    auroc = roc_auc_score(is_correct, confidences.round(6)) if 0 < is_correct.mean() < 1 else np.nan
    return {"accuracy": 100 * is_correct.mean(), "confidence": 100 * confidences.mean(), "auroc": 100 * auroc}


def measure_run(result: fastda.Result, target: Domain, labelled_rows: list[int]) -> Row:
    summary, is_scored = result.summary, ~np.isin(np.arange(len(target.labels)), labelled_rows)
    expected, ranges = summary["expected_accuracy"], summary["class_share_ranges"]
    assert expected
    shares = 100 * np.bincount(target.labels, minlength=len(target.classes)) / len(target.labels)
    is_covered = [ranges[k][0] - 1e-3 <= x <= ranges[k][1] + 1e-3 for k, x in zip(target.classes, shares, strict=True)]
    row = measure_confidence(fastda.load(result), target, is_scored)
    row |= {"expected": expected["accuracy"], "low": expected["low"], "high": expected["high"]}
    return row | {"shares_covered": 100 * float(np.mean(is_covered))}


def measure_unlabelled(parent: fastda.Result, target: Domain) -> Row:
    """Also return the probability, over all possible samples, that the interval of `evaluate --labels` is correct."""
    row, size = measure_run(parent, target, []), len(target.labels)
    total, counts = round(row["accuracy"] * size / 100), range(LABEL_COUNT + 1)
    bounds = np.array([compute_interval(count, LABEL_COUNT, size) for count in counts])
    coverage = hypergeom.pmf(counts, size, total, LABEL_COUNT) @ ((bounds[:, 0] <= total) & (total <= bounds[:, 1]))
    baseline = measure_confidence(fastda.load(parent, baseline=True), target, np.ones(size, bool))
    row["warned"] = 100 * bool(parent.summary["signs_of_failure"])
    return row | {"interval_coverage": 100 * coverage, "baseline_auroc": baseline["auroc"]}


def evaluate_logistic_regression(source: Domain, target: Domain, rows: list[int]) -> Row:
    """Append the target's `rows` to the source: with equal weights, and with the total weight of the source."""
    if source.features.ndim != 2:
        return {}
    features, labels = np.r_[source.features, target.features[rows]], np.r_[source.labels, target.labels[rows]]
    scaler, other = StandardScaler().fit(features), target.select_rows(np.delete(np.arange(len(target.labels)), rows))
    accuracies = {}
    for name, weight in (("logistic", 1), ("logistic_weighted", len(source.labels) / len(rows))):
        weights = np.r_[np.ones(len(source.labels)), np.full(len(rows), weight)]
        classifier = LogisticRegression(tol=1e-3, max_iter=300).fit(scaler.transform(features), labels, weights)
        accuracies[name] = 100 * classifier.score(scaler.transform(other.features), other.labels)
    return accuracies


def measure_refinement(parent: fastda.Result, source: Domain, target: Domain, seed: int, directory: Path) -> Row:
    path = sample(fastda.load(parent), out=directory / "ask.csv", count=LABEL_COUNT, seed=seed).csv
    cells = [row["path"] for row in csv.DictReader(path.read_text().splitlines())]
    rows = list(map(int if target.image_paths is None else target.image_paths.tolist().index, cells))
    lines = (f"{cell},{target.classes[target.labels[row]]}\n" for cell, row in zip(cells, rows, strict=True))
    path.write_text("path,label\n" + "".join(lines))
    result = fastda.refine(parent, labels=path, sample_seed=seed, out=directory / "run", quiet=True)
    return measure_run(result, target, rows) | evaluate_logistic_regression(source, target, rows)


def measure_labelled_target(
    settings: dict[str, Any], source: Domain, target: Domain, seed: int, directory: Path
) -> Row:
    order = np.random.default_rng(seed).permutation(len(target.labels))
    rows = [int(i) for k in range(len(target.classes)) for i in order[target.labels[order] == k][:LABELS_PER_CLASS]]
    labelled = save_domain(target.select_rows(np.array(rows)), directory / "few")
    result = fastda.train(**settings, labelled_target=labelled, out=directory / "run", quiet=True)
    return measure_run(result, target, rows) | evaluate_logistic_regression(source, target, rows)


def train_parent(settings: dict[str, Any], path: Path) -> fastda.Result:
    if (path / "checkpoint.pt").exists():
        return fastda.train(resume=path, source=settings["source"], target=settings["target"], quiet=True)
    shutil.rmtree(path, ignore_errors=True)
    return fastda.train(**settings, out=path, quiet=True)


def read_results(path: Path) -> dict[tuple[Case, str, int], Row]:
    """Return the rows of the CSV file `path` by case, stage and seed."""
    return {
        (Case(*(row[name] for name in Case._fields)), row["stage"], int(row["seed"])): {
            name: float(row[name]) for name in (*METRICS, *CONTROLS) if row[name] not in ("", "nan")
        }
        for row in csv.DictReader(path.read_text().splitlines())
    }


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=click.Path(path_type=Path))
@click.option("--runs", required=True, type=click.Path(path_type=Path), help="Keeps the runs that are refined.")
@click.option("--split", "splits", multiple=True, default=["core"], type=click.Choice([*PAIRS, "pixels"]))
@click.option("--family", "families", multiple=True, help="Default: all.")
@click.option(
    "--stage",
    "stages",
    multiple=True,
    default=["train", "refine"],
    type=click.Choice(["train", "refine", "labelled_target"]),
)
@click.option("--mix", "mixes", multiple=True, help="Default: all.")
@click.option("--seed", "seeds", multiple=True, default=[0], type=click.IntRange(0), help="Of the labelled sample.")
@click.option("--out", default=RESULTS_PATH, type=click.Path(path_type=Path))
@reuse_encoders()
def main(data_root: Path, runs: Path, out: Path, **selection: Any) -> None:
    if not out.exists():
        out.write_text(",".join(COLUMNS) + "\n")
    cases = [case for case in (*iterate_cases(), *PIXEL_CASES) if case.split in selection["splits"]]
    for case, stage, seed in itertools.product(cases, selection["stages"], selection["seeds"]):
        is_selected = case.family in (selection["families"] or [case.family]) and case.mix in (
            selection["mixes"] or [case.mix]
        )
        if not is_selected or (case, stage, seed) in read_results(out) or (stage == "train" and seed):
            continue
        if case in PIXEL_CASES:
            source, target = (load_digits(name, data_root) for name in (case.source, case.target))
            settings: dict[str, Any] = dict(PIXEL_SETTINGS)
        else:
            source, target = case.load_domains(data_root, encoders.DEFAULT_ENCODER)
            settings = {} if source.image_paths is None else {"encoder": encoders.DEFAULT_ENCODER}
        (case_directory := case.get_directory(runs)).mkdir(parents=True, exist_ok=True)
        settings |= {
            "source": save_domain(source, case_directory / "source"),
            "target": save_domain(target, case_directory / "target"),
        }
        get_parent = functools.partial(train_parent, settings, case_directory / "run")
        sample_seed = 1000 * seed + zlib.crc32("-".join(case).encode()) % 1000  # cases do not share a draw
        with tempfile.TemporaryDirectory() as name:
            if stage == "train":
                row = measure_unlabelled(get_parent(), target)
            elif stage == "refine":
                row = measure_refinement(get_parent(), source, target, sample_seed, Path(name))
            else:
                row = measure_labelled_target(settings, source, target, sample_seed, Path(name))
        cells = [*case, stage, str(seed), *(f"{row[key]:.2f}" if key in row else "" for key in (*METRICS, *CONTROLS))]
        with out.open("a") as file:
            file.write(",".join(cells) + "\n")
        print(*cells, flush=True)


if __name__ == "__main__":
    main()
