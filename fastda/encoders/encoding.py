"""Encodes a dataset to features, computing only those that are not cached."""

import dataclasses
import hashlib
import time

import numpy as np
import torch
from tqdm import tqdm

from fastda.encoders.feature_cache import FeatureCache
from fastda.encoders.member import Member
from fastda.encoders.model import Encoder
from fastda.encoders.runner import get_precision, get_runner, resolve_precision
from fastda.errors import UserError
from fastda.kernels import backend
from fastda.memory import check_memory
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.datasets.scan import scan_datasets
from fastda.pipelines.loaders.data_loader import has_dali, load_evaluation_batches
from fastda.pipelines.preprocess import Preprocess

_CACHE_VERSION = 3  # increment when the same image, weights and settings produce different features
_DALI_VERSION = 2  # like _CACHE_VERSION, but invalidates only the features of images that DALI loaded
_FLUSH_INTERVAL = 2.0  # seconds; bounds the work lost if the process is killed


def encode_dataset(
    encoder: Encoder,
    dataset: DomainDataset,
    device: torch.device | str,
    loader: str = "auto",
    quiet: bool = False,
    precision: str | None = None,
) -> np.ndarray:
    """Return float32 features [N, encoder.size] in the order of `dataset`.

    The encoder runs on `device` in `precision`, by default its fastest. `loader` selects the image decoder, and `quiet`
    hides the progress bar.
    """
    device, precision = torch.device(device), precision or get_precision(device)
    check_memory(4 * len(dataset) * encoder.size, f"the vectors of {dataset.name}", "use fewer images")
    if isinstance(dataset.images, FileList) and not dataset.images.metadata["width"].all():
        (dataset,) = scan_datasets([dataset], skip_bad=False)
    dataset = fix_value_range(dataset)
    features, cache = np.empty((len(dataset), encoder.size), np.float32), FeatureCache()
    member_features = [features[:, columns.start : columns.stop] for columns in encoder.column_ranges]
    encodings = [_describe_encoding(m, encoder.preprocess, device, loader, precision) for m in encoder.get_members()]
    keys = [_compute_cache_keys(dataset, encoding, encoder.preprocess.min_decoded_size) for encoding in encodings]
    is_missing = np.ones((len(dataset), len(keys)), bool)  # by image and member
    for member_index, member_keys in enumerate(keys):
        if member_keys:
            is_missing[:, member_index] = ~cache.read(member_keys, member_features[member_index])
    if not is_missing.any():
        return features

    def write_cache(indices: list[int], member_indices: list[int]) -> None:
        for member_index in member_indices:
            if member_keys := keys[member_index]:
                cache.write([member_keys[index] for index in indices], member_features[member_index][indices])

    def encode_images(indices: np.ndarray, member_indices: list[int]) -> None:
        runner = get_runner(encoder, device, precision).select_members(member_indices)
        uncached = dataset if len(indices) == len(dataset) else dataset.subset(indices)
        columns = np.concatenate([encoder.column_ranges[member_index] for member_index in member_indices])
        batches = load_evaluation_batches(uncached, encoder.preprocess, runner.batch_size, device, loader)
        encoded_count, flushed_count, flush_time = 0, 0, time.monotonic()
        try:
            for batch in runner.each(batches):
                batch_indices, values = indices[encoded_count : encoded_count + len(batch)], batch.numpy(force=True)
                _check_finite(values, batch_indices, encoder, dataset)
                features[np.ix_(batch_indices, columns)] = values
                encoded_count += len(batch)
                progress_bar.update(len(batch))
                if time.monotonic() - flush_time > _FLUSH_INTERVAL:
                    write_cache(indices[flushed_count:encoded_count].tolist(), member_indices)
                    flushed_count, flush_time = encoded_count, time.monotonic()
        finally:
            write_cache(indices[flushed_count:encoded_count].tolist(), member_indices)

    progress_bar = tqdm(
        desc=f"encoding {dataset.name}",
        total=len(dataset),
        initial=int((~is_missing.any(1)).sum()),
        unit=" images",
        leave=False,
        disable=quiet or None,
    )
    with progress_bar, backend.force_reference():
        for mask in np.unique(is_missing[is_missing.any(1)], axis=0):  # each image is decoded once
            encode_images(np.flatnonzero((is_missing == mask).all(1)), np.flatnonzero(mask).tolist())
    return features


def fix_value_range(dataset: DomainDataset) -> DomainDataset:
    """Return `dataset` with an explicit value range, so that its subsets use the range of the whole."""
    if dataset.is_torch_dataset:
        return dataset
    return dataclasses.replace(dataset, value_range=dataset.value_range or dataset.default_range)


def _check_finite(features: np.ndarray, indices: np.ndarray, encoder: Encoder, dataset: DomainDataset) -> None:
    for index in indices[~np.isfinite(features).all(1)]:
        raise UserError(
            f"{encoder.name} gives NaN or infinite values for image {dataset.get_path(index)} of {dataset.name}"
        )


def _describe_encoding(
    member: Member, preprocess: Preprocess, device: torch.device, loader: str, precision: str
) -> str:
    """Serialise every input other than the image that affects the features of `member`."""
    uses_dali = loader == "dali" or (loader == "auto" and device.type == "cuda" and has_dali())
    preprocessing = (
        preprocess.shape,
        member.mean,
        member.std,
        preprocess.crop_fraction,
        preprocess.crop_mode,
        preprocess.interpolation,
        uses_dali and _DALI_VERSION,
    )
    precision = resolve_precision(member, precision)
    return repr((_CACHE_VERSION, member.name, member.digest, device.type, precision, preprocessing))


def _compute_cache_keys(dataset: DomainDataset, encoding: str, min_decoded_size: int | None) -> list[bytes]:
    """Return one cache key per image, or none for a PyTorch Dataset, whose items may be random."""

    def compute_key(*attributes: object, content: bytes = b"") -> bytes:
        return hashlib.sha256(f"{encoding} {attributes}".encode() + content).digest()[:16]

    storage, value_range = dataset.images, dataset.value_range and tuple(map(float, dataset.value_range))
    if isinstance(storage, FileList):
        keys = []
        for digest, high_depth, *size in storage.metadata[["digest", "high_depth", "width", "height"]].tolist():
            may_be_reduced = min_decoded_size and min(size) >= 2 * min_decoded_size
            reduction = [min_decoded_size] if may_be_reduced else []
            keys.append(compute_key(digest, value_range if high_depth else None, *reduction))
        return keys
    if isinstance(storage, np.ndarray):
        return [
            compute_key(storage.dtype.str, storage.shape[1:], value_range, content=image.tobytes()) for image in storage
        ]
    return []
