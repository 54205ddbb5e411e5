"""Finds the target images for which two models predict different classes."""

import os
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from fastda.analysis.annotation import open_population
from fastda.config.schema import PYTHON_OBJECT
from fastda.engine.device import choose_device, configure_device
from fastda.errors import UserError
from fastda.inference import Model, load, load_without_encoder
from fastda.labelling.population import Population
from fastda.models.foreign import UserModel
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.classes import find_class_indices, format_names
from fastda.pipelines.spec import conform_dataset
from fastda.pipelines.task import Data
from fastda.storage.checkpoint import read_checkpoint
from fastda.storage.paths import expand_path
from fastda.training.request import StrPath


class Disagreements(NamedTuple):
    models: tuple[str, str]  # display names
    population: Population  # only the samples on which the models disagree are eligible
    predicted: np.ndarray  # [2, N], indices into `population.classes`


def find_disagreements(
    run: StrPath,
    other: StrPath | None = None,
    *,
    target: Data | None = None,
    data_root: StrPath | None = None,
    device: str = "auto",
    model: UserModel | None = None,
) -> Disagreements:
    """Predict the target with both runs. Without `other`, compare the adapted and source-only models of `run`."""
    if other is not None and expand_path(run).resolve() == expand_path(other).resolve():
        raise UserError(f"{os.fspath(run)} is passed twice; pass it once to compare it with its source-only model")
    first = load(run, model=_select_user_model(run, model), adapted=other is None)
    if other is None:
        second, _ = load_without_encoder(run, _select_user_model(run, model), baseline=True)
        if first.config.encoder:
            second.network.features.insert(0, first.network.features[0])
    else:
        second = load(other, model=_select_user_model(other, model))
    model_names = os.fspath(run), "its baseline" if other is None else os.fspath(other)
    if other is None and "set_aside" in read_checkpoint(expand_path(run))["predictor"]:  # the run fell back
        model_names = f"the adapted model of {model_names[0]}", model_names[1]
    class_map = find_class_indices(second.classes, first.classes)
    if sorted(class_map) != list(range(len(first.classes))):
        raise UserError(f"different classes: {format_names(first.classes)}, and {format_names(second.classes)}")
    population = open_population((first,) if other is None else (first, second), target, data_root)
    selected_device = choose_device(device)
    with configure_device(selected_device):
        inputs = zip((first, second), (population.images, population.model_inputs[-1]), strict=True)
        predicted = [_predict_labels(loaded.to(selected_device), dataset) for loaded, dataset in inputs]
    predictions = np.stack([predicted[0], class_map[predicted[1]]])
    is_eligible = population.is_eligible & (predictions[0] != predictions[1])
    images = conform_dataset(population.images, first.preprocess)
    return Disagreements(model_names, replace(population, images=images, is_eligible=is_eligible), predictions)


def _select_user_model(run: StrPath, user_model: UserModel | None) -> UserModel | None:
    """Return `user_model` if `run` was trained with user-defined modules, and otherwise None."""
    is_user_defined = user_model is not None and read_checkpoint(expand_path(run))["config"]["model"] == PYTHON_OBJECT
    return user_model if is_user_defined else None


def _predict_labels(model: Model, images: DomainDataset) -> np.ndarray:
    labels = (k for batch in model.iter_cached_outputs(images) for k in batch.probabilities.argmax(1).tolist())
    return np.fromiter(tqdm(labels, total=len(images), unit="image", disable=None, leave=False), np.int64)
