"""Concatenates labelled datasets for training: additional sources and labelled target samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from fastda.pipelines.datasets.base import SMALL_IMAGE_SIZE, DomainDataset
from fastda.pipelines.loaders.batches import preprocess_dataset
from fastda.pipelines.preprocess import Preprocess


def concatenate_datasets(datasets: Sequence[DomainDataset], preprocess: Preprocess) -> DomainDataset:
    """Concatenate `datasets`, which must have the same classes and have passed `spec.conform_dataset`."""
    if len(datasets) == 1:
        return datasets[0]
    if preprocess.vectors:
        return concatenate_arrays(datasets)
    is_deterministic = not (
        preprocess.augment
        or preprocess.crop_fraction
        or any(dataset.is_torch_dataset or dataset.bands for dataset in datasets)
    )
    if is_deterministic and preprocess.size <= SMALL_IMAGE_SIZE:  # preprocess once for the resident loader
        preprocessed = {
            dataset: torch.cat(list(preprocess_dataset(dataset, preprocess, 1024))).numpy() for dataset in set(datasets)
        }
        return _create_merged_dataset(datasets, np.concatenate([preprocessed[dataset] for dataset in datasets]))
    return _create_merged_dataset(datasets, _ConcatenatedImages(datasets))


def concatenate_arrays(datasets: Sequence[DomainDataset]) -> DomainDataset:
    return _create_merged_dataset(datasets, np.concatenate([dataset.array for dataset in datasets]))


def oversample_dataset(dataset: DomainDataset, other_count: int) -> list[DomainDataset]:
    """Repeat `dataset` so that it is about a fifth of its concatenation with `other_count` other samples."""
    return [dataset] * max(other_count // (4 * len(dataset)), 1)


def _create_merged_dataset(datasets: Sequence[DomainDataset], samples: np.ndarray | Dataset[Any]) -> DomainDataset:
    name = " + ".join(dict.fromkeys(dataset.name for dataset in datasets))
    labels = np.concatenate([np.asarray(dataset.labels) for dataset in datasets])
    return DomainDataset(name, samples, labels, datasets[0].classes, datasets[0].class_ids)


class _ConcatenatedImages(Dataset[Any]):
    """A lazy concatenation in which each dataset decodes its images with its own value range."""

    def __init__(self, datasets: Sequence[DomainDataset]) -> None:
        self.datasets, self.starts = datasets, np.cumsum([0, *map(len, datasets)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> Any:
        dataset_index = int(np.searchsorted(self.starts, index, "right")) - 1
        return self.datasets[dataset_index].load_image(index - int(self.starts[dataset_index]))
