"""`refine --labels`: turns an annotation file into the run's labelled target."""

import logging

import numpy as np
import torch

from fastda.config.schema import Config
from fastda.errors import UserError
from fastda.labelling import annotation_file
from fastda.labelling.population import Population
from fastda.labelling.random_sample import check_random_sample, match_entries, select_sample
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.identity import match_samples
from fastda.pipelines.spec import compute_fingerprint, is_same_dataset
from fastda.pipelines.task import Task, open_unlabelled
from fastda.storage.checkpoint import Annotations
from fastda.storage.trained_samples import read_trained_samples
from fastda.training.request import RunRequest

log = logging.getLogger("fastda")


def read_annotations(request: RunRequest) -> Annotations | None:
    """Return the rows of `request.labels_path`, merged with those that trained the stored run on the same target."""
    saved, path = request.checkpoint, request.labels_path
    if not saved or request.resume_checkpoint:
        return saved["annotations"] if saved else None
    if not (path or saved["annotations"]) or "labelled_target" in request.explicit_settings:
        return None
    fingerprint = compute_fingerprint(images := _open_population(request))
    stored = saved["annotations"]
    stored = stored if stored and is_same_dataset(stored["population"], fingerprint) else None
    if not path:
        return stored
    # A model that has trained on a label cannot be cross-fitted on it, so each refinement refits the same initial one.
    if stored:
        initial_weights, initial_rows = stored["initial_weights"], stored["initial_rows"]
    else:
        is_trained = match_samples(images, read_trained_samples(saved, request.get_data_root()))
        initial_weights, initial_rows = saved["predictor"]["weights"], torch.from_numpy(np.flatnonzero(is_trained))
    is_trained = np.isin(np.arange(len(images)), initial_rows.numpy())
    population = Population(tuple(saved["classes"]), tuple(saved["numbers"]), images, is_trained, ~is_trained)
    order = population.get_sampling_order(request.sample_seed)
    entries, _ = annotation_file.read_entries(path, population.classes, population.class_ids)
    labels = match_entries(path, entries, population, order)
    if not any(label is not None and label >= 0 for label in labels.values()):
        raise UserError(f"{path} has no row with a class yet; fill in its column `label`, and save it as CSV")
    for row, label in zip(stored["rows"].tolist(), stored["labels"].tolist(), strict=True) if stored else ():
        labels[row] = label if labels.get(row) is None else labels[row]
    sample = select_sample(order, labels)
    try:
        check_random_sample(path, labels, population, order)
        sample_size = len(sample.indices)
    except UserError:
        log.warning("%s is not the random sample of `fastda sample`, so its labels train but give no accuracy", path)
        sample_size = 0
    rows = [*sample.indices.tolist(), *(row for row in initial_rows.tolist() if labels.get(row) is not None)]
    return Annotations(
        population=fingerprint,
        rows=torch.tensor(rows),
        labels=torch.tensor([labels[row] for row in rows]),
        sample_size=sample_size,
        skipped_count=sample.skipped_count,
        initial_weights=initial_weights,
        initial_rows=initial_rows,
    )


def add_annotated_samples(task: Task, request: RunRequest) -> Task:
    """Return `task` with the rows of `request.annotations` that have a class as its labelled target, in their order."""
    annotations, images = request.annotations, _open_population(request)
    assert annotations
    if (size := annotations["population"]["size"]) != len(images):
        raise UserError(f"the data has changed: the target had {size:,} examples, and has {len(images):,}")
    rows, labels = (annotations[key][annotations["labels"] >= 0].numpy() for key in ("rows", "labels"))
    return task._replace(labelled_target=images.subset(rows).with_labels(labels, task.classes))


def _open_population(request: RunRequest) -> DomainDataset:
    """Open the target as `fastda sample` does. For a named dataset, that is its test split."""
    skip_bad = request.settings.get("skip_bad_images", Config.skip_bad_images)
    assert request.checkpoint
    target, table_schema = request.get_dataset_argument("target"), request.checkpoint["table"]
    return open_unlabelled(target, request.get_data_root(), skip_bad, table_schema)
