"""Identifies samples across datasets, so that evaluation can exclude those that trained with their labels.

Two samples are identical if their files have the same bytes or, unless both are files, if their values are equal in
float32. Matching is one-to-one: a sample that trained excludes one identical sample, not every duplicate of it.
"""

import collections
import contextlib
import hashlib
from typing import Any, TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from tqdm import tqdm

from fastda.pipelines.datasets import decode
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.datasets.labels import is_dataset_folder
from fastda.pipelines.random_state import seed_global_generators


class SampleIdentities(TypedDict):
    """Identifies N samples. Each tensor is int64 [N]. The keys are stored in checkpoints."""

    file_hashes: Tensor  # 0 for a sample that is not a file
    value_hashes: Tensor
    labels: Tensor


def add_identities(identities: SampleIdentities | None, dataset: DomainDataset) -> SampleIdentities:
    """Return `identities`, extended by the samples of the labelled `dataset` that it does not already contain."""
    dataset = exclude_samples(dataset, identities)
    file_hashes = _hash_files(dataset)
    added = SampleIdentities(
        file_hashes=torch.tensor(np.zeros(len(dataset), np.int64) if file_hashes is None else file_hashes),
        value_hashes=torch.tensor(_hash_values(dataset)),
        labels=torch.tensor(dataset.labels),
    )
    if identities is None:
        return added
    return SampleIdentities(
        file_hashes=torch.cat([identities["file_hashes"], added["file_hashes"]]),
        value_hashes=torch.cat([identities["value_hashes"], added["value_hashes"]]),
        labels=torch.cat([identities["labels"], added["labels"]]),
    )


def match_samples(dataset: DomainDataset, identities: SampleIdentities | None) -> np.ndarray:
    """Return a mask [N] that selects at most one sample of `dataset` per entry of `identities`.

    Among identical samples, those with the entry's label take precedence, then those with lower indices.
    """
    is_matched = np.zeros(len(dataset), bool)
    if identities is None:
        return is_matched
    hashes, expected = _hash_files(dataset) if identities["file_hashes"].all() else None, identities["file_hashes"]
    if hashes is None:
        hashes, expected = _hash_values(dataset), identities["value_hashes"]
    candidates = np.flatnonzero(np.isin(hashes, expected.numpy()))
    hash_counts = collections.Counter(expected.tolist())
    labelled_counts = collections.Counter(zip(expected.tolist(), identities["labels"].tolist(), strict=True))
    if dataset.labels is not None:
        for index in candidates:
            if labelled_counts[key := (int(hashes[index]), int(dataset.labels[index]))]:
                is_matched[index] = True
                labelled_counts[key] -= 1
                hash_counts[key[0]] -= 1
    for index in candidates[~is_matched[candidates]]:
        if hash_counts[sample_hash := int(hashes[index])]:
            is_matched[index] = True
            hash_counts[sample_hash] -= 1
    return is_matched


def exclude_samples(dataset: DomainDataset, identities: SampleIdentities | None) -> DomainDataset:
    """Return `dataset` without the samples that `match_samples` selects."""
    is_matched = match_samples(dataset, identities)
    return dataset.subset(np.flatnonzero(~is_matched)) if is_matched.any() else dataset


def compute_overlap(dataset: DomainDataset, other: DomainDataset) -> float:
    """Return the fraction of the samples of `dataset` that have an identical sample in `other`."""
    hashes, other_hashes = _hash_files(dataset), _hash_files(other)
    if hashes is None or other_hashes is None:
        hashes, other_hashes = _hash_values(dataset), _hash_values(other)
    return float(np.isin(hashes, other_hashes).mean())


def _hash_files(dataset: DomainDataset) -> np.ndarray | None:
    """Return an int64 hash of each sample's file, or None unless all samples are files."""
    if isinstance(dataset.images, FileList):
        return dataset.images.metadata["digest"].astype(np.int64)
    if isinstance(dataset.images, np.ndarray) or (paths := _list_paths(dataset.images)) is None:
        return None
    return np.array([decode.hash_file(path) for path in paths], np.uint64).astype(np.int64)


def _list_paths(torch_dataset: Any) -> list[str] | None:
    """Return the file path of each item if `torch_dataset` consists of ImageFolders, and otherwise None."""
    if isinstance(torch_dataset, Subset):
        paths = _list_paths(torch_dataset.dataset)
        return paths and [paths[index] for index in torch_dataset.indices]
    if isinstance(torch_dataset, ConcatDataset):
        parts = list(map(_list_paths, torch_dataset.datasets))
        return None if None in parts else [path for part in parts for path in part or ()]
    if is_dataset_folder(torch_dataset) and len(torch_dataset.samples) == len(torch_dataset):
        return [sample[0] for sample in torch_dataset.samples]
    return None


def _hash_values(dataset: DomainDataset) -> np.ndarray:
    """Return an int64 hash of each sample's values in float32, with channels last."""
    hashes = np.empty(len(dataset), np.int64)
    for index in tqdm(range(len(dataset)), f"hashing {dataset.name}", delay=1, leave=False, disable=None):
        with seed_global_generators(0) if dataset.is_torch_dataset else contextlib.nullcontext():
            sample = dataset.load_raw(index)
        if isinstance(sample, Tensor):
            sample = sample.permute(1, 2, 0).numpy()
        elif isinstance(sample, Image.Image) and sample.mode not in ("L", "RGB", "RGBA"):
            sample = decode.convert_to_rgb(sample)
        values = np.asarray(sample, np.float32) + np.float32(0)  # the addition turns -0.0 into 0.0
        hashes[index] = int.from_bytes(hashlib.sha256(values.tobytes()).digest()[:8], signed=True)
    return hashes
