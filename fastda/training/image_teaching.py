"""Runs the teacher of a network on pixels, and stores what a refinement needs to run it without the source."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fastda.adaptation.classifiers import compute_skill
from fastda.adaptation.distillation import BLOCK_ROWS, compute_soft_targets
from fastda.adaptation.ensemble import LabelledFeatures, Teacher
from fastda.adaptation.few_shot import Embedding
from fastda.adaptation.hypotheses import TrainedNetwork
from fastda.adaptation.image_features import GRADIENT_COLUMNS, ImageFeatures
from fastda.adaptation.image_teacher import fit_image_teacher, predict_from_gradients
from fastda.adaptation.linear_algebra import sample_labelled_indices
from fastda.adaptation.source_statistics import SourceStatistics
from fastda.errors import UserError
from fastda.models.standardisation import FeatureStandardiser
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.task import Task
from fastda.storage.checkpoint import InitializationArtifacts, StateDict, copy_to_cpu
from fastda.training.engine_factory import EngineFactory
from fastda.training.evaluation import compute_outputs
from fastda.training.few_shot import refit_teacher
from fastda.training.preparation import PreparedRun

MIN_IMAGE_ROWS = 16_384  # a run on pixels is limited to this many target images, or to as many as it draws


@dataclasses.dataclass
class FeatureRows:
    """The rows of `ImageFeatures` for `dataset`, computed on access. A `standardiser` applies to all but the logits."""

    factory: EngineFactory
    extractor: ImageFeatures
    dataset: DomainDataset
    standardiser: FeatureStandardiser | None = None

    def __post_init__(self) -> None:
        self.raw_sample = compute_outputs(self.factory, self.extractor, self.dataset.sample(BLOCK_ROWS))
        if not self.raw_sample.square().isfinite().all():
            raise UserError(
                "training diverged: the outputs of the model that the teacher reads contain NaN or Inf; "
                f"restart with lr below {self.factory.config.lr:g}"
            )

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: Tensor) -> Tensor:
        if len(self.raw_sample) == len(self):
            return self.standardise_rows(self.raw_sample[indices])
        return self.compute_rows(self.dataset.subset(indices.numpy()))

    def compute_rows(self, dataset: DomainDataset) -> Tensor:
        return self.standardise_rows(compute_outputs(self.factory, self.extractor, dataset))

    def standardise_rows(self, rows: Tensor) -> Tensor:
        if not self.standardiser:
            return rows
        size = len(self.standardiser.scale)
        return torch.cat([self.standardiser(rows[:, :size]), rows[:, size:]], 1)


class SourceFeatures(NamedTuple):
    rows: LabelledFeatures  # standardised, without the logits
    standardiser: FeatureStandardiser
    network_skill: float


def add_image_soft_targets(
    artifacts: InitializationArtifacts, run: PreparedRun, weights: StateDict, quiet: bool
) -> None:
    """Set "guess" and "teacher" in `artifacts`, from the teacher on the network with `weights`."""
    factory, task, class_count = run.factory, run.factory.task, len(run.factory.task.classes)
    saved = run.request.resume_checkpoint  # a different `steps` on resume must not change the soft targets
    step_count = saved["training"]["horizon"] if saved else factory.config.steps
    drawn_count = step_count * factory.config.batch_size * factory.distributed.world_size
    rows = task.target.sample_indices(max(drawn_count, MIN_IMAGE_ROWS))
    images, is_refinement = task.target.without_labels().subset(rows), bool(run.request.parent_checkpoint)
    if is_refinement and task.labelled_target is not None:
        ensemble, target = _create_network_teacher(factory, weights, images)
    else:
        ensemble, target = _create_image_teacher(factory, weights, images, artifacts if is_refinement else None)
    embeddings: list[Embedding] = [lambda x: x[:, -class_count:], lambda x: x[:, : -class_count - GRADIENT_COLUMNS]]
    teacher = refit_teacher(ensemble, run, target, target.compute_rows, embeddings)
    soft_targets, artifacts["teacher"] = compute_soft_targets(teacher, target, class_count, quiet)
    if target.standardiser:
        calibration_rows = target[soft_targets["calibration_rows"]].to(factory.device)
        soft_targets["gradient_labels"] = predict_from_gradients(ensemble, calibration_rows).cpu()
    artifacts["guess"] = soft_targets | {
        key: torch.from_numpy(rows)[soft_targets[key]] for key in ("rows", "calibration_rows")
    }


def count_inferred_images(task: Task, uses_source: bool) -> int:
    """Return about how many images the teacher, the final check and the source statistics pass through a network."""
    target_count = min(len(task.target), MIN_IMAGE_ROWS) + 3 * min(len(task.target), BLOCK_ROWS)
    return target_count + (2 * min(len(task.source), BLOCK_ROWS) if uses_source else 0)


def _create_image_teacher(
    factory: EngineFactory, weights: StateDict, target: DomainDataset, stored: InitializationArtifacts | None
) -> tuple[Teacher, FeatureRows]:
    """Return the teacher on the features of the network with `weights`, and the rows of `target` that it classifies.

    A refinement passes its parent's artifacts as `stored`, from `add_image_statistics`, instead of the source.
    """
    rows = FeatureRows(
        factory, ImageFeatures(factory.load_classifier(stored["source_network"] if stored else weights)), target
    )
    if stored:
        standardiser = FeatureStandardiser(len(stored["source_standardiser"]["scale"]), directions=False)
        standardiser.load_state_dict(stored["source_standardiser"])
        source = SourceFeatures(SourceStatistics(**stored["source_summary"]).sample_source(), standardiser, 1.0)
    else:
        source = _extract_source_features(factory, rows.extractor, rows.raw_sample)
    rows.standardiser = source.standardiser
    source_rows = LabelledFeatures(*(tensor.to(factory.device) for tensor in source.rows))
    sample = rows.standardise_rows(rows.raw_sample).to(factory.device)
    return fit_image_teacher(source_rows, sample, source.network_skill), rows


def _create_network_teacher(
    factory: EngineFactory, weights: StateDict, target: DomainDataset
) -> tuple[Teacher, FeatureRows]:
    """Like `_create_image_teacher`, with the network as the only hypothesis."""
    class_indices = torch.arange(class_count := len(factory.task.classes), device=factory.device)
    teacher = Teacher([TrainedNetwork(lambda rows: rows[:, -class_count:], class_indices, 1.0)], None, class_indices)
    return teacher, FeatureRows(factory, ImageFeatures(factory.load_classifier(weights)), target)


@torch.no_grad()
def add_image_statistics(artifacts: InitializationArtifacts, factory: EngineFactory, weights: StateDict) -> None:
    """Set the three "source_*" entries of `artifacts`, unless a class is too small for `SourceStatistics`."""
    source = _extract_source_features(factory, ImageFeatures(factory.load_classifier(weights)), None)
    statistics = SourceStatistics.fit(source.rows, len(factory.task.classes))
    if statistics and statistics.shares.all():  # hypotheses that lack a class would remove it from the model
        artifacts["source_summary"], artifacts["source_network"] = statistics._asdict(), weights
        artifacts["source_standardiser"] = copy_to_cpu(source.standardiser.state_dict())


def _extract_source_features(
    factory: EngineFactory, extractor: ImageFeatures, target_rows: Tensor | None
) -> SourceFeatures:
    """Extract up to about `BLOCK_ROWS` source rows, and standardise them together with any raw `target_rows`."""
    dataset, class_count = factory.task.source, len(factory.task.classes)
    dataset = dataset.subset(sample_labelled_indices(torch.tensor(dataset.labels), BLOCK_ROWS).numpy())
    rows, labels = compute_outputs(factory, extractor, dataset), torch.tensor(dataset.labels, dtype=torch.int64)
    standardiser = FeatureStandardiser(size := rows.shape[1] - class_count, directions=False)
    domains = rows, rows if target_rows is None else target_rows
    standardiser.fit(*(DomainDataset("features", domain[:, :size].numpy()) for domain in domains))
    features = LabelledFeatures(standardiser(rows[:, :size]), labels)
    return SourceFeatures(features, standardiser, compute_skill(rows[:, size:], labels))
