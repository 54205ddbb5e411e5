"""Compares the default encoders' features in this CPU's fastest precision with those in fp32.

It records their distance, and the accuracy of the teacher alone on the whole image targets of bench.accuracy.shifts.
"""

import functools
from collections import defaultdict
from pathlib import Path
from unittest import mock

import click
import numpy as np
import torch

from bench.accuracy.domains import Domain, iterate_cases, load_domain
from bench.record import RESULTS, record_results
from fastda import encoders
from fastda.adaptation.ensemble import LabelledFeatures, fit_teacher
from fastda.encoders import encoding
from fastda.models.standardisation import FeatureStandardiser
from fastda.pipelines.datasets.base import DomainDataset

IMAGE_FAMILIES = ("office31", "pacs", "aerial_scenes", "plant_leaves", "traffic_signs")
COLUMN_RANGES = {"DINOv2-S": range(384), "CLIP": range(384, 896)}


@functools.cache
def encode_domain(data_root: Path, family: str, name: str, precision: str) -> Domain:
    with mock.patch.object(encoding, "get_precision", return_value=precision):
        return load_domain.__wrapped__(data_root, family, name, encoders.DEFAULT_ENCODER)


@torch.no_grad()
def measure_teacher_accuracy(source: Domain, target: Domain) -> float:
    """Return the accuracy in percent of the teacher without its network and class names."""
    standardiser = FeatureStandardiser(source.features.shape[1], False)
    standardiser.fit(DomainDataset("source", source.features, source.labels), DomainDataset("target", target.features))
    source_rows, target_rows = (standardiser(torch.from_numpy(domain.features)) for domain in (source, target))
    teacher = fit_teacher(LabelledFeatures(source_rows, torch.tensor(source.labels)), target_rows, COLUMN_RANGES, {})
    predicted = teacher.class_indices[teacher.predict(target_rows).probabilities.argmax(1)]
    return 100 * float(np.mean(predicted.numpy() == target.labels))


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--family", "families", multiple=True, default=IMAGE_FAMILIES, type=click.Choice(IMAGE_FAMILIES))
@click.option("--out", default=RESULTS / "precision.json", type=click.Path(path_type=Path))
def main(data_root: Path, families: tuple[str, ...], out: Path) -> None:
    precisions = ("fp32", encoders.get_precision("cpu"))
    for family in families:
        accuracies, differences = defaultdict(list), {}
        for case in (case for case in iterate_cases() if case.family == family and case.mix == "full"):
            for precision in precisions:
                source, target = (encode_domain(data_root, family, name, precision) for name in case[2:4])
                accuracies[precision].append(round(measure_teacher_accuracy(source, target), 2))
            for name in (case.source, case.target):
                reference, reduced = (encode_domain(data_root, family, name, precision) for precision in precisions)
                differences[name] = reduced.features - reference.features
        difference = np.concatenate(list(differences.values()))
        distances = [np.linalg.norm(difference[:, columns], axis=1) for columns in COLUMN_RANGES.values()]
        result = {"accuracy": accuracies, "median_distance": np.median(distances, 1).tolist()}
        result["largest_distance"] = np.max(distances, 1).tolist()
        record_results(out, torch.device("cpu"), {family: result})
        print(family, result, flush=True)


if __name__ == "__main__":
    main()
