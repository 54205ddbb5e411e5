"""From a `RunRequest` to a `PreparedRun`: open the datasets, resolve the settings, then build the model's inputs."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fastda import encoders
from fastda.config import recipes
from fastda.config.schema import PYTHON_OBJECT, Config
from fastda.encoders import run_encoder
from fastda.engine.distributed import SINGLE_PROCESS, DistributedContext
from fastda.models.architecture import build_architecture
from fastda.models.standardisation import FeatureStandardiser
from fastda.pipelines import spec
from fastda.pipelines.concatenation import concatenate_datasets
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.named import DATASET_NAMES
from fastda.pipelines.preprocess import Preprocess
from fastda.pipelines.task import (
    Task,
    add_labelled_target,
    exclude_trained_samples,
    get_absolute_name,
    open_target,
    open_task,
)
from fastda.storage.checkpoint import copy_tensors
from fastda.storage.trained_samples import read_trained_samples
from fastda.training.annotations import add_annotated_samples
from fastda.training.engine_factory import EngineFactory
from fastda.training.request import RunRequest


class PreparedRun(NamedTuple):
    """A run that is ready to train. Its stored model applies `encoder`, `standardiser`, then the trained network."""

    request: RunRequest
    factory: EngineFactory  # its task is already encoded and standardised, and has one concatenated source
    method_settings: Any  # an instance of `request.method.Settings`
    fingerprints: dict[str, spec.Fingerprint]  # of each training dataset, by role
    preprocess: Preprocess  # the input format of the stored model
    encoder: encoders.Encoder | None = None
    standardiser: FeatureStandardiser | None = None


def open_datasets(request: RunRequest) -> Task:
    """Open the datasets of `request`. A refinement does not open the source."""
    target, test, labelled = map(request.get_dataset_argument, ("target", "target_test", "labelled_target"))
    root, skip_bad = request.get_data_root(), request.settings.get("skip_bad_images", Config.skip_bad_images)
    if (saved := request.checkpoint) and not request.method.uses_source:
        task = open_target(target, test, root, skip_bad, saved["classes"], saved["numbers"], saved["table"])
    else:
        source, additional_sources = map(request.get_dataset_argument, ("source", "further_sources"))
        classes, class_ids, schema = (saved["classes"], saved["numbers"], saved["table"]) if saved else (None, [], None)
        task = open_task(source, target, test, root, skip_bad, classes, additional_sources, class_ids, schema)
    if labelled is not None:
        is_stored = bool(request.resume_checkpoint) or "labelled_target" not in request.explicit_settings
        task = add_labelled_target(task, labelled, root, skip_bad, is_stored)
    elif request.annotations:
        task = add_annotated_samples(task, request)
    if parent := request.parent_checkpoint:
        return exclude_trained_samples(task, read_trained_samples(parent, root))
    return exclude_trained_samples(task, saved["trained_samples"] if saved else None)


def resolve_settings(request: RunRequest, task: Task) -> tuple[Config, Any]:
    """Resolve every setting of a run. Training and sweeps both call this, so that they agree on a run's settings.

    Args:
        request: Its settings override the recipes. A resumed run uses no recipe.
        task: The datasets of `request`, from `open_datasets`.

    Returns:
        The `Config`, in which dataset paths are absolute, and an instance of `request.method.Settings`.
    """
    values = request.settings | {"data_root": request.get_data_root()}
    datasets = {"target": task.target, "target_test": task.test, "labelled_target": task.labelled_target}
    if request.method.uses_source:
        datasets["source"] = task.source
        if task.further_sources:
            values["further_sources"] = tuple(map(_make_absolute, values["further_sources"], task.further_sources))
    values |= {role: _make_absolute(values[role], data) for role, data in datasets.items() if role in values and data}
    if request.resume_checkpoint:
        return recipes.split_settings(values, request.method)
    return recipes.apply_recipes(values, request.method, task, request.objects.get("model"))


def prepare_run(
    request: RunRequest,
    task: Task,
    config: Config,
    method_settings: Any,
    device: torch.device,
    distributed: DistributedContext = SINGLE_PROCESS,
    quiet: bool = True,
) -> PreparedRun:
    """Build the architecture, and convert the datasets to its input format.

    Args:
        request: The run's validated arguments.
        task: The result of `open_datasets`.
        config, method_settings: The result of `resolve_settings`.
        device: The device that encodes and trains.
        distributed: The processes that train.
        quiet: Hide the encoder's progress bar.
    """
    saved, fingerprints = request.checkpoint, spec.compute_fingerprints(task, request.method.uses_source)
    if request.resume_checkpoint:
        spec.check_unchanged(request.resume_checkpoint["data"], fingerprints)
    encoder, standardiser = _load_encoder(request, config), None
    if encoder:
        config = dataclasses.replace(config, vector_size=encoder.size)
    architecture = build_architecture(config, len(task.classes), request.objects.get("model"), pretrained=not saved)
    architecture = dataclasses.replace(architecture, column_ranges=encoder.column_ranges if encoder else ())
    request.method.check(architecture)
    if saved:
        preprocess = dataclasses.replace(Preprocess(**saved["preprocess"]), augment=config.augment)
    else:
        preprocess = spec.resolve_preprocess((encoder or architecture).preprocess, task)
    task = spec.conform_task(task, preprocess)
    if encoder:
        task = _map_samples(task, lambda data: encoders.encode_dataset(encoder, data, device, config.loader, quiet))
    if not config.vector_size:
        architecture = dataclasses.replace(architecture, preprocess=preprocess)
    source = concatenate_datasets(task.sources, architecture.preprocess)
    task = task._replace(source=source, further_sources=())
    if config.vector_size:
        standardiser = FeatureStandardiser(config.vector_size, config.directions)
        if saved:
            copy_tensors(standardiser.state_dict(), saved["front"])
        else:
            standardiser.fit(task.source, task.target)
        in_place = bool(encoder) or request.objects.keys() <= {"model", "method"}  # never modify a caller's Dataset
        task = _map_samples(task, lambda dataset: standardiser.transform(dataset.array, in_place=in_place))
    factory = EngineFactory(task, architecture, device, distributed)
    return PreparedRun(request, factory, method_settings, fingerprints, preprocess, encoder, standardiser)


def _make_absolute(argument: str, dataset: DomainDataset) -> str:
    """Return a form of `argument` that opens `dataset` from any working directory."""
    return argument if argument == PYTHON_OBJECT or argument in DATASET_NAMES else get_absolute_name(dataset)


def _load_encoder(request: RunRequest, config: Config) -> encoders.Encoder | None:
    if not config.encoder:
        return None
    if request.checkpoint and request.checkpoint_directory:
        return run_encoder.restore_run_encoder(request.checkpoint_directory, request.checkpoint)
    return encoders.open_encoder(config.encoder, config.spatial_size, config.weights)


def _map_samples(task: Task, transform: Callable[[DomainDataset], np.ndarray]) -> Task:
    """Replace each dataset's samples with `transform(dataset)`, calling it once for datasets that share samples."""
    cache: dict[int, np.ndarray] = {}

    def transform_dataset(dataset: DomainDataset) -> DomainDataset:
        if (key := id(dataset.images)) not in cache:
            cache[key] = transform(dataset)
        return dataclasses.replace(dataset, images=cache[key], value_range=None)

    return task.map_datasets(transform_dataset)
