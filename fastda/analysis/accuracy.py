"""`fastda sample` and `fastda evaluate --labels`: a run's target accuracy from the labels of a random sample."""

import contextlib
import dataclasses

import numpy as np

from fastda.analysis import annotation
from fastda.analysis.annotation import DEFAULT_SAMPLE_COUNT, AnnotationRequest, open_population
from fastda.errors import UserError
from fastda.inference import Model
from fastda.labelling.estimation import AccuracyEstimate, estimate_from_sample
from fastda.labelling.population import Population
from fastda.labelling.random_sample import read_sample
from fastda.pipelines.spec import compute_fingerprint, conform_dataset, is_same_dataset
from fastda.pipelines.task import Data
from fastda.storage.paths import expand_path
from fastda.training.request import StrPath


def sample(
    model: Model,
    *,
    out: StrPath,
    count: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
    target: Data | None = None,
    data_root: StrPath | None = None,
) -> AnnotationRequest:
    """Write a CSV of `count` target samples drawn uniformly at random, and beside it a page to label them in.

    Args:
        model: The result of `fastda.load`. It supplies the classes and the target, and predicts nothing.
        out: The CSV. If it contains labels, they are kept and rows are appended.
        count: Number of samples to label.
        seed: Sampling seed.
        target, data_root: The target, if it has moved or was a Dataset.

    Returns:
        The paths of the two files, and the number of unlabelled rows.
    """
    annotation.check_request(out := expand_path(out), count)
    population = open_population([model], target, data_root)
    images = conform_dataset(population.images, model.preprocess)
    return annotation.write_request(dataclasses.replace(population, images=images), out, count, seed)


def estimate_accuracy(
    model: Model, *, labels: StrPath, seed: int = 0, target: Data | None = None, data_root: StrPath | None = None
) -> AccuracyEstimate:
    """Estimate the accuracy of `model` on its whole target from the labelled CSV of `sample`.

    Args:
        model: The result of `fastda.load`.
        labels: The CSV. Rows that trained the model are cross-fitted if `refine` read them from such a file, and
            otherwise ignored.
        seed, target, data_root: The values that were passed to `sample`.

    Returns:
        The accuracy and its 95% interval.
    """
    if not (path := expand_path(labels)).exists():
        raise UserError(f"{path} does not exist; create it with `fastda sample`, then add labels")
    population = open_population([model], target, data_root)
    images, cross_fit = population.images, model.cross_fit

    def predict_rows(rows: np.ndarray) -> np.ndarray:
        return model.probabilities(conform_dataset(images, model.preprocess).subset(rows)).argmax(1).numpy()

    if cross_fit and is_same_dataset(cross_fit.population, compute_fingerprint(images)):
        is_excluded = np.isin(np.arange(len(images)), cross_fit.excluded_rows)
        with contextlib.suppress(UserError):  # the rows that did not train may still be a random sample
            labelled = read_sample(
                Population(model.classes, model.class_ids, images, is_excluded, ~is_excluded), path, seed
            )
            if estimate := cross_fit.estimate_accuracy(labelled, predict_rows):
                return estimate
    labelled = read_sample(population, path, seed)
    if not labelled.size:
        if population.is_trained.any():
            raise UserError(f"{path} has no labels that did not train this run; add rows with `fastda sample`")
        raise UserError(f"{path} has no labels yet; fill in its column `label`, and save it as CSV")
    is_cross_fitted = np.zeros(len(labelled.indices), bool)
    return estimate_from_sample(labelled, predict_rows(labelled.indices), is_cross_fitted, population.held_out_count)
