"""Runs the teacher and fits the stored statistics of a run."""

import torch
from torch import Tensor, nn

from fastda.adaptation.distillation import BLOCK_ROWS, compute_soft_targets
from fastda.adaptation.ensemble import LabelledFeatures, Teacher, fit_teacher
from fastda.adaptation.hypotheses import ClassNames, FeatureView, TrainedNetwork
from fastda.adaptation.linear_algebra import sample_labelled_indices
from fastda.adaptation.open_set import NameSimilarity, are_classes_clusters, fit_prototypes
from fastda.adaptation.source_statistics import SourceStatistics
from fastda.pipelines.datasets.base import DomainDataset
from fastda.storage.checkpoint import InitializationArtifacts, StateDict
from fastda.training.few_shot import refit_teacher
from fastda.training.image_teaching import add_image_soft_targets
from fastda.training.preparation import PreparedRun

MAX_LABELLED_ROWS = 10_000  # that the closed-form hypotheses are fitted to


@torch.no_grad()
def add_source_statistics(artifacts: InitializationArtifacts, run: PreparedRun, network: nn.Module | None) -> None:
    """Set "source_summary" and "known_classes" in `artifacts`. `network` is the source-only model, if there is one."""
    task = run.factory.task
    if run.request.parent_checkpoint:
        statistics = SourceStatistics(**artifacts["source_summary"]) if artifacts["known_classes"] else None
        source = statistics.sample_source() if statistics and artifacts["class_embeddings"] else None
    elif statistics := SourceStatistics.fit(source := sample_labelled_rows(task.source), len(task.classes)):
        artifacts["source_summary"] = statistics._asdict()
        accuracy = float((network(source.features).argmax(1) == source.labels).float().mean()) if network else 1.0
        statistics = statistics if are_classes_clusters(statistics, source, accuracy) else None
    if statistics:
        target = torch.from_numpy(task.target.sample(BLOCK_ROWS).array)
        names = _create_name_similarities(artifacts, run, source) if source else []
        artifacts["known_classes"] = fit_prototypes(statistics, target, names)


def _create_name_similarities(
    artifacts: InitializationArtifacts, run: PreparedRun, source: LabelledFeatures
) -> list[NameSimilarity]:
    """Return one `NameSimilarity` per encoder with a text tower, with its skill on `source`."""
    assert run.standardiser
    if run.standardiser.directions:  # that scaling is not linear
        return []
    class_indices, labels = source.labels.unique(return_inverse=True)
    similarities, offsets = [], run.standardiser.centre * run.standardiser.scale
    for name, embeddings in _get_class_embeddings(artifacts, run).items():
        columns = slice((column_range := get_column_ranges(run)[name]).start, column_range.stop)
        view = FeatureView(name, columns, source.features[:, columns], labels, source.features[:0, columns])
        weights = torch.zeros(len(embeddings), len(offsets))
        weights[:, columns] = embeddings - embeddings.mean(0)
        similarities.append(
            NameSimilarity(weights, weights @ offsets, ClassNames(view, embeddings[class_indices]).skill)
        )
    return similarities


def _get_class_embeddings(artifacts: InitializationArtifacts, run: PreparedRun) -> dict[str, Tensor]:
    """Return the class names' embeddings by the name of their encoder, as functions of the standardised columns."""
    assert run.standardiser
    inverse_scale = torch.where(run.standardiser.scale > 0, 1 / run.standardiser.scale, 0)
    return {
        name: artifacts["class_embeddings"][str(index)] * inverse_scale[columns]
        for index, (name, columns) in enumerate(get_column_ranges(run).items())
        if str(index) in artifacts["class_embeddings"]
    }


@torch.no_grad()
def add_soft_targets(artifacts: InitializationArtifacts, run: PreparedRun, weights: StateDict, quiet: bool) -> None:
    """Set "guess" and "teacher" in `artifacts`, from a teacher that includes the trained network with `weights`."""
    if not run.factory.config.vector_size:
        add_image_soft_targets(artifacts, run, weights, quiet)
        return
    task, network = run.factory.task, run.factory.load_classifier(weights)
    target, embeddings = torch.from_numpy(task.target.array), [nn.Identity(), network.features]
    ensemble = create_teacher(artifacts, run, network)
    teacher = refit_teacher(ensemble, run, target, lambda dataset: torch.from_numpy(dataset.array), embeddings)
    artifacts["guess"], artifacts["teacher"] = compute_soft_targets(teacher, target, len(task.classes), quiet)


@torch.no_grad()
def create_teacher(artifacts: InitializationArtifacts, run: PreparedRun, network: nn.Module) -> Teacher:
    """Fit the teacher on the run's device. A refinement fits it to a source drawn from the stored statistics."""
    task, device, is_refinement = run.factory.task, run.factory.device, bool(run.request.parent_checkpoint)
    network = network.to(device)
    if not is_refinement:
        source = sample_labelled_rows(task.source)
    elif artifacts["source_summary"] and artifacts["source_summary"]["shares"].all():
        source = SourceStatistics(**artifacts["source_summary"]).sample_source()
    else:  # hypotheses that lack a class would remove it from the model
        class_indices = torch.arange(len(task.classes), device=device)
        return Teacher([TrainedNetwork(network, class_indices, 1.0)], None, class_indices)
    return fit_teacher(
        LabelledFeatures(*(tensor.to(device) for tensor in source)),
        torch.from_numpy(task.target.sample(BLOCK_ROWS).array).to(device),
        get_column_ranges(run),
        {name: embeddings.to(device) for name, embeddings in _get_class_embeddings(artifacts, run).items()},
        network,
        network_skill=1.0 if is_refinement else None,  # synthetic rows do not validate a nonlinear model
    )


def get_column_ranges(run: PreparedRun) -> dict[str, range]:
    """Return the columns of each encoder by its name, or all columns under "" unless there are several encoders."""
    if not run.encoder or len(run.encoder.members) == 1:
        return {"": range(run.factory.config.vector_size or 0)}
    names = [member.name for member in run.encoder.get_members()]
    names = [f"{name} ({index + 1})" if names.count(name) > 1 else name for index, name in enumerate(names)]
    return dict(zip(names, run.encoder.column_ranges, strict=True))


def sample_labelled_rows(dataset: DomainDataset) -> LabelledFeatures:
    """Return about `MAX_LABELLED_ROWS` random rows of `dataset` at most, omitting rows of the largest classes first."""
    labels = torch.tensor(dataset.labels, dtype=torch.int64)
    indices = sample_labelled_indices(labels, MAX_LABELLED_ROWS)
    return LabelledFeatures(torch.from_numpy(dataset.array)[indices], labels[indices])
