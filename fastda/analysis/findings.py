"""Computes a model's features, predictions and alignment metrics on a sample of each domain."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fastda.analysis import alignment
from fastda.errors import UserError
from fastda.inference import Model
from fastda.pipelines.concatenation import concatenate_datasets
from fastda.pipelines.datasets.base import SMALL_IMAGE_SIZE, DomainDataset
from fastda.pipelines.spec import conform_task
from fastda.pipelines.task import Task

DEFAULT_SAMPLE_COUNTS = {"small": 3000, "photos": 800}  # per domain
TSNE_SIZE = 750  # per domain


@dataclass
class Domain:
    images: DomainDataset
    total: int  # size of the full dataset
    indices: np.ndarray  # [N]: indices into the full dataset
    features: np.ndarray  # [N, D]
    top_classes: np.ndarray  # [N, 2]: the two most probable classes
    probabilities: np.ndarray  # [N, 2]: probabilities of `top_classes`

    @property
    def is_sample(self) -> bool:
        return len(self.images) < self.total

    @property
    def extent(self) -> str:
        return f"{len(self.images):,} of {self.total:,}" if self.is_sample else f"all {self.total:,}"

    @property
    def accuracy(self) -> float:
        return 100 * float(np.mean(self.predicted == self.classes))

    @property
    def predicted(self) -> np.ndarray:
        return self.top_classes[:, 0]

    @property
    def classes(self) -> np.ndarray:
        """The true labels if available, otherwise the predicted ones."""
        return self.predicted if self.images.labels is None else self.images.labels


@dataclass
class Alignment:
    knn: dict[int, float]  # by k: agreement of the k-NN prediction with the target's `classes`, in percent
    a_distance: float
    maps: list[tuple[np.ndarray, np.ndarray]]  # for source and target: t-SNE points [n, 2] and classes [n]


@dataclass
class Findings:
    model: Model
    source: Domain
    target: Domain
    source_prior: np.ndarray  # [K]: class frequencies of the full source
    alignment: Alignment | None

    @property
    def is_labelled(self) -> bool:
        return self.target.images.labels is not None


def analyse_model(model: Model, task: Task, count: int | None, report_progress: Callable[[str], None]) -> Findings:
    """Analyse `count` samples each of the sources and of the target's test split, or of the target if it has none."""
    task = conform_task(task, model.preprocess)
    task = task._replace(source=concatenate_datasets(task.sources, model.preprocess), further_sources=())
    count = count or DEFAULT_SAMPLE_COUNTS["small" if model.preprocess.size <= SMALL_IMAGE_SIZE else "photos"]
    report_progress("features")
    datasets = task.source, task.test or task.target.without_labels()
    source, target = (_embed_sample(model, dataset, count) for dataset in datasets)
    source_prior = np.bincount(np.asarray(task.source.labels), minlength=len(model.classes)) / len(task.source)
    findings = Findings(model, source, target, source_prior, None)
    if min(len(source.images), len(target.images)) < alignment.MIN_SAMPLE_COUNT:
        return findings
    report_progress("neighbours and t-SNE")
    votes = alignment.predict_knn(source.features, source.classes, target.features)
    knn = {k: 100 * float(np.mean(labels == target.classes)) for k, labels in votes.items()}
    source_rows, target_rows = (alignment.sample_indices(len(domain.images), TSNE_SIZE) for domain in (source, target))
    points = alignment.compute_tsne(source.features[source_rows], target.features[target_rows])
    maps = [(points[0], source.classes[source_rows]), (points[1], target.classes[target_rows])]
    distance = alignment.compute_a_distance(source.features, target.features)
    source.features = target.features = np.empty(0)  # release memory: a report may hold many runs
    return dataclasses.replace(findings, alignment=Alignment(knn, distance, maps))


def _embed_sample(model: Model, dataset: DomainDataset, count: int) -> Domain:
    indices = np.sort(alignment.sample_indices(len(dataset), count))
    images, batches = dataset.subset(indices), []
    for _, features, probabilities in model.iter_cached_outputs(images):
        if not features.isfinite().all():
            raise UserError(f"the model's features of {images.name} contain NaN or Inf")
        top_class = probabilities.argmax(1, keepdim=True)  # `topk` may break ties differently from `predict`
        top_classes = torch.cat([top_class, probabilities.scatter(1, top_class, -1).argmax(1, keepdim=True)], 1)
        batches.append((features, top_classes, probabilities.gather(1, top_classes)))
    return Domain(images, len(dataset), indices, *(torch.cat(parts).numpy() for parts in zip(*batches, strict=True)))
