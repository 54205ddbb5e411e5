"""Measures the target accuracy of fastda and of its controls on real domain shifts.

Each result is appended to a CSV file, and cases that it already has are skipped. A JSON file of the same name has
the hardware, versions and commit of each variant. `make docs` tabulates the results, and shifts_plot draws them. The
variants `skada_*` need `pip install skada`.
"""

import functools
import importlib.metadata
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE
from typing import Any
from unittest import mock

import click
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.preprocessing import StandardScaler

import fastda
from bench.accuracy.domains import MIXES, PAIRS, Case, Domain, iterate_cases, load_domain, reuse_encoders
from bench.accuracy.shifts_results import RESULTS_PATH, read_results
from bench.record import describe_environment
from fastda import encoders
from fastda.adaptation.distillation import compute_soft_targets
from fastda.adaptation.ensemble import Teacher
from fastda.engine.device import choose_device
from fastda.training import teaching

COLUMNS = (*Case._fields, "variant", "seed", "accuracy")
RUN_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "distillation_only": {"method": "vada", "lambda_ce": 0},
    "coda": {"method": "coda"},
    "dada": {"method": "dada"},
}
SKADA_METHODS = {
    "skada_coral": "CORAL",
    "skada_subspace": "SubspaceAlignment",
    "skada_linear_ot": "LinearOTMapping",
    "skada_ot": "OTMapping",
    "skada_ot_labels": "OTLabelProp",
    "skada_discriminator_weights": "DiscriminatorReweight",
    "skada_neighbour_weights": "NearestNeighborReweight",
    "skada_target_shift_weights": "MMDTarSReweight",
}
SKADA_OPTIONS: dict[str, dict[str, Any]] = {
    "skada_subspace": {"random_state": 0},
    "skada_ot": {"max_iter": 10**7},  # with the default limits, the solver stops before the optimum
    "skada_ot_labels": {"n_iter_max": 10**7},
    "skada_neighbour_weights": {"laplace_smoothing": True},  # or whole classes get the weight 0
}
VARIANTS = (*RUN_SETTINGS, "logistic", *SKADA_METHODS, "reference")
# Trains once for each line of JSON settings, and acknowledges it with a line.
REFERENCE_PROGRAM = """
import contextlib, json, sys, fastda
for line in sys.stdin:
    with contextlib.redirect_stdout(sys.stderr):
        fastda.train(**json.loads(line), quiet=True)
    print(flush=True)
"""
Accuracies = dict[str, float]  # in percent, by variant


def measure_run(
    variant: str, source: Domain, target: Domain, encoder: str, seed: int, ablate: bool, directory: Path | None = None
) -> Accuracies:
    """Train as a user would, in `directory` or a temporary one.

    The default run also gives `source_only` and, with `ablate`, the teacher's ablations.
    """
    settings: dict[str, Any] = RUN_SETTINGS[variant] | ({} if source.image_paths is None else {"encoder": encoder})
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(teaching, "compute_soft_targets", wraps=compute_soft_targets) as spy,
        reuse_encoders(),
    ):
        (directory := directory or Path(name)).mkdir(parents=True, exist_ok=True)
        paths: dict[str, Any] = {"source": source.save_samples(directory / "source"), "out": directory / "run"}
        paths["target"] = target.save_samples(directory / "target")
        result = fastda.train(**paths, seed=seed, quiet=True, **settings)
        accuracies = {variant: result.summary["target_accuracy"]}
        if variant == "default":
            accuracies["source_only"] = result.summary["baseline_accuracy"]
            classes = torch.load(result.path / "checkpoint.pt", weights_only=True)["classes"]
            labels = torch.tensor([classes.index(name) for name in target.classes])[target.labels]
            accuracies |= measure_ablations(spy.call_args.args[0], spy.call_args.args[1], labels) if ablate else {}
    return accuracies


@torch.no_grad()
def measure_ablations(teacher: Teacher, features: torch.Tensor, labels: torch.Tensor) -> Accuracies:
    """Return the accuracy of `teacher`, and of it without self-training or without each class of hypothesis."""
    features, teachers = features.to(teacher.class_indices.device), {"teacher": teacher}
    teachers["without_self_training"] = teacher._replace(self_trainer=None)
    for hypothesis in teacher.hypotheses:
        hypothesis.compute_logits = functools.cache(hypothesis.compute_logits)  # type: ignore[method-assign]
        remaining = [other for other in teacher.hypotheses if other.name != hypothesis.name]
        teachers[f"without_{hypothesis.name}"] = teacher._replace(hypotheses=remaining)
    predictions = {name: teacher.class_indices[item.predict(features)[0].argmax(1)] for name, item in teachers.items()}
    return {name: 100 * float((predicted.cpu() == labels).double().mean()) for name, predicted in predictions.items()}


@functools.cache
def fit_logistic_regression(*domain_key: Any) -> tuple[StandardScaler, LogisticRegressionCV]:
    """Fit to the standardised domain `load_domain(*domain_key)`, with the penalty selected by cross-validation."""
    source = load_domain(*domain_key)
    scaler = StandardScaler().fit(source.features)
    classifier = LogisticRegressionCV(cv=3, class_weight="balanced", scoring="neg_log_loss", tol=1e-3, max_iter=300)
    return scaler, classifier.fit(scaler.transform(source.features), source.labels)


def measure_control(variant: str, case: Case, data_root: Path, encoder: str) -> Accuracies:
    """Return the accuracy of logistic regression, or of a skada method around it with the same penalty."""
    source, target = case.load_domains(data_root, encoder)
    scaler, classifier = fit_logistic_regression(data_root, case.family, case.source, encoder)
    source_features, target_features = scaler.transform(source.features), scaler.transform(target.features)
    if variant in SKADA_METHODS:
        import skada

        base = LogisticRegression(
            alpha=float(np.ravel(classifier.alpha_)[0]), class_weight="balanced", tol=1e-3, max_iter=300
        )
        base = base.set_fit_request(sample_weight=True) if variant.endswith("_weights") else base
        labels = np.r_[source.labels, np.full(len(target.labels), -1)]
        options = SKADA_OPTIONS.get(variant, {})
        options = (
            options | {"n_components": min(100, *target_features.shape)} if variant == "skada_subspace" else options
        )
        if variant == "skada_target_shift_weights":
            options = {"gamma": 1 / source_features.shape[1]}
        estimator = getattr(skada, SKADA_METHODS[variant])(base, **options)
        estimator.fit(np.r_[source_features, target_features], labels, sample_domain=np.where(labels < 0, -2, 1))
        predicted = estimator.predict(target_features, sample_domain=np.full(len(target.labels), -2))
        return {variant: 100 * float(np.mean(predicted == target.labels))}
    inputs = {variant: target_features, f"{variant}_per_domain": StandardScaler().fit_transform(target.features)}
    return {name: 100 * float(np.mean(classifier.predict(rows) == target.labels)) for name, rows in inputs.items()}


@functools.cache
def start_reference_process(checkout: Path) -> subprocess.Popen[str]:
    """Start `REFERENCE_PROGRAM` on the fastda version in `checkout`. It exits when this process does."""
    command = [sys.executable, "-c", REFERENCE_PROGRAM]
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute())}
    return subprocess.Popen(command, cwd=checkout, env=environment, stdin=PIPE, stdout=PIPE, text=True, bufsize=1)


def measure_reference(checkout: Path, source: Domain, target: Domain, seed: int) -> Accuracies:
    """Return the accuracy of the default run of the fastda version in the directory `checkout`."""
    process = start_reference_process(checkout)
    assert process.stdin and process.stdout
    with tempfile.TemporaryDirectory() as name:
        settings = {"source": source.save_features(Path(name, "source.npz")), "out": Path(name, "run"), "seed": seed}
        settings["target"] = target.save_features(Path(name, "target.npz"))
        print(json.dumps(settings, default=str), file=process.stdin)
        if not process.stdout.readline():
            raise click.ClickException(f"the run of checkout={checkout} ended with exit status {process.wait()}")
        summary = json.loads(Path(name, "run", "summary.json").read_text())
    return {"reference": summary["target_accuracy"], "reference_source_only": summary["baseline_accuracy"]}


def record_environment(path: Path, variant: str, environment: dict[str, Any]) -> None:
    """Add `environment` to those that the JSON file `path` lists for `variant`."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    if environment not in stored.setdefault(variant, []):
        stored[variant].append(environment)
        path.write_text(json.dumps(stored, indent=1) + "\n")


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=click.Path(path_type=Path))
@click.option("--variant", "variants", multiple=True, default=["default", "logistic"], type=click.Choice(VARIANTS))
@click.option("--split", "splits", multiple=True, default=list(PAIRS), type=click.Choice(list(PAIRS)))
@click.option("--family", "families", multiple=True, help="Default: all.")
@click.option("--mix", "mixes", multiple=True, default=MIXES, type=click.Choice(MIXES))
@click.option("--seed", "seeds", multiple=True, default=[0], type=click.IntRange(0))
@click.option("--ablate", is_flag=True, help="Also score the default run's teacher without each of its parts.")
@click.option("--encoder", default=encoders.DEFAULT_ENCODER, help="Pass another --out with it.")
@click.option("--checkout", type=click.Path(exists=True, path_type=Path), help="The version for --variant reference.")
@click.option(
    "--runs", type=click.Path(path_type=Path), help="Keeps seed 0's default runs for bench.accuracy.labelling."
)
@click.option("--out", default=RESULTS_PATH, type=click.Path(path_type=Path))
def main(
    data_root: Path, ablate: bool, encoder: str, checkout: Path | None, runs: Path | None, out: Path, **selection: Any
) -> None:
    if "reference" in selection["variants"] and not checkout:
        raise click.UsageError("--variant reference requires --checkout")
    if not out.exists():
        out.write_text(",".join(COLUMNS) + "\n")
    environment = describe_environment(choose_device("auto"))
    libraries = ["scikit-learn", *(["skada"] if SKADA_METHODS.keys() & set(selection["variants"]) else [])]
    environment["versions"] |= {name: importlib.metadata.version(name) for name in libraries}
    for case, variant, seed in itertools.product(iterate_cases(), selection["variants"], selection["seeds"]):
        is_selected = case.split in selection["splits"] and case.mix in selection["mixes"]
        if not is_selected or case.family not in (selection["families"] or [case.family]):
            continue
        if (case, variant, seed) in read_results(out):
            continue
        case_encoder = encoders.DINOV2_ENCODER if variant == "reference" else encoder
        source, target = case.load_domains(data_root, case_encoder)
        if variant in RUN_SETTINGS:
            directory = case.get_directory(runs) if runs and (variant, seed) == ("default", 0) else None
            accuracies = measure_run(variant, source, target, encoder, seed, ablate, directory)
        elif checkout and variant == "reference":
            accuracies = measure_reference(checkout, source, target, seed)
        else:
            accuracies = measure_control(variant, case, data_root, case_encoder)
        record_environment(out.with_suffix(".json"), variant, environment)
        with out.open("a") as file:
            file.writelines(f"{','.join(case)},{name},{seed},{value:.2f}\n" for name, value in accuracies.items())
        print(*case, seed, {name: round(value, 1) for name, value in accuracies.items()}, flush=True)


if __name__ == "__main__":
    main()
