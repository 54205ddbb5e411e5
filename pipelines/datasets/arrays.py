"""Readers for in-memory data: .npz archives and PyTorch Datasets."""

import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset
from tqdm import tqdm

from fastda.errors import UserError
from fastda.memory import check_memory
from fastda.pipelines.datasets.base import DomainDataset, split_item
from fastda.pipelines.datasets.decode import to_channels_last
from fastda.pipelines.datasets.labels import attach_labels, extract_labels

_MIN_FLOAT32_STEPS = 4  # the number of float32 spacings that the range of an inexact column must span


def read_npz(path: Path, name: str, read_labels: bool = True) -> DomainDataset:
    """Read the array `images` or `features` and, if `read_labels`, the optional arrays `labels` (class ids or names)
    and `classes` (the name of each id).
    """
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:  # rejects pickled arrays
            if len(array_names := [key for key in ("images", "features") if key in archive]) != 1:
                actual_names = ", ".join(archive.files) or "nothing"
                raise UserError(f"it needs either an array 'images' or an array 'features', and has {actual_names}")
            assert archive.zip
            check_memory(
                archive.zip.getinfo(f"{array_names[0]}.npy").file_size,
                f"its {array_names[0]}",
                "use fewer samples, or a directory of image files",
            )
            dataset = DomainDataset(
                name,
                (_validate_images if array_names == ["images"] else _validate_features)(
                    _load_array(archive, array_names[0])
                ),
            )
            if not read_labels or "labels" not in archive:
                return dataset
            class_names = _load_array(archive, "classes") if "classes" in archive else None
            return attach_labels(dataset, _load_array(archive, "labels"), class_names)
    except (OSError, ValueError, KeyError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _load_array(archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    try:
        return archive[key]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
    dtype = "str" if key in ("labels", "classes") else "float"
    raise UserError(
        f"its array {key!r} has dtype object, which is stored as a pickle and could run code when loaded; "
        f"save it as np.asarray({key}).astype({dtype})"
    )


def read_torch_dataset(torch_dataset: Dataset[Any], read_labels: bool = True) -> DomainDataset:
    """Wrap a map-style PyTorch Dataset, and extract its labels if `read_labels`."""
    dataset = DomainDataset(type(torch_dataset).__name__, torch_dataset)
    if (
        isinstance(torch_dataset, IterableDataset)
        or not hasattr(torch_dataset, "__len__")
        or not hasattr(torch_dataset, "__getitem__")
    ):
        raise UserError(f"data must be a name, a path, or a Dataset with __len__ and __getitem__, not {dataset.name}")
    if not len(dataset):
        raise UserError(f"the {dataset.name} is empty")
    first_sample = split_item(torch_dataset[0])[0]
    if isinstance(first_sample, Tensor | np.ndarray) and first_sample.ndim == 1:
        dataset = DomainDataset(dataset.name, _validate_features(_collect_features(torch_dataset, len(first_sample))))
    elif not dataset.normalised and type(torch_dataset) is TensorDataset:  # `normalised` also validates the item type
        dataset = DomainDataset(dataset.name, _validate_images(torch_dataset.tensors[0].numpy(force=True)))
    return extract_labels(dataset, torch_dataset) if read_labels else dataset


def _validate_images(pixels: np.ndarray) -> np.ndarray:
    return _check_finite(to_channels_last(pixels), "image")


def _validate_features(features: np.ndarray) -> np.ndarray:
    if features.ndim != 2 or not features.size or features.dtype.kind not in "biuf":
        raise UserError(f"features must be numbers [N,D], not {features.dtype} {list(features.shape)}")
    _check_finite(features, "vector")
    if not np.can_cast(features.dtype, np.float32):
        check_float32_range(features, lambda row, column: f"row {row}, column {column}")
    return features


def check_float32_range(features: np.ndarray, format_position: Callable[[int, int], str]) -> None:
    """Raise a UserError for a column that overflows float32, or whose variation is lost in rounding to float32.

    NaN values are skipped. `format_position` describes a row index and a column index in the message.
    """
    low, high = np.fmin.reduce(features).astype(np.float64), np.fmax.reduce(features).astype(np.float64)
    magnitudes, float32 = np.maximum(-low, high), np.finfo(np.float32)
    overflows = magnitudes > float32.max
    spans = np.where(overflows, 0, high) - np.where(overflows, 0, low)
    # A relative span below 1e-14 is float64's rounding error in a constant column.
    is_rounded = (spans > 1e-14 * magnitudes) & (spans < _MIN_FLOAT32_STEPS * float32.eps * magnitudes)
    for column in np.flatnonzero(overflows | is_rounded):
        values = features[:, column].astype(np.float64)
        if overflows[column]:
            row, problem = (
                np.nanargmax(abs(values)),
                "exceeds the range of float32; rescale the column or fix the value",
            )
        elif (errors := np.nan_to_num(np.abs(values - values.astype(np.float32)))).any():
            row = errors.argmax()
            problem = (
                f"loses the column's range of {spans[column]:.3g} in float32; subtract a constant in every dataset"
            )
        else:
            continue
        raise UserError(f"the value {float(values[row])!r} in {format_position(int(row), int(column))} {problem}")


def _check_finite(samples: np.ndarray, sample_type: str) -> np.ndarray:
    if samples.dtype.kind == "f" and not np.isfinite([samples.min(), samples.max()]).all():
        index = next(i for i, sample in enumerate(samples) if not np.isfinite(sample).all())
        raise UserError(f"{sample_type} {index} has a value that is NaN or infinite")
    return samples


def _collect_features(torch_dataset: Any, feature_size: int) -> np.ndarray:
    """Copy all items of `torch_dataset` into one array [N, feature_size]: float32, or float64 for wider items."""
    first_item = torch.as_tensor(split_item(torch_dataset[0])[0])
    dtype = torch.float64 if first_item.dtype in (torch.float64, torch.int64, torch.int32) else torch.float32
    if type(torch_dataset) is TensorDataset:
        return torch_dataset.tensors[0].to(dtype).numpy(force=True)
    features = torch.empty(len(torch_dataset), feature_size, dtype=dtype).numpy()
    for i in tqdm(range(len(torch_dataset)), "reading vectors", delay=1, leave=False, disable=None):
        feature = torch.as_tensor(split_item(torch_dataset[i])[0])
        if feature.shape != (feature_size,):
            raise UserError(
                f"item {i} of the Dataset has the shape {list(feature.shape)}, and item 0 has [{feature_size}]"
            )
        features[i] = feature.to(dtype).numpy(force=True)
    return features
