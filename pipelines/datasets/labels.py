"""Extracts and validates the labels of an .npz archive or a PyTorch Dataset."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from tqdm import tqdm

from fastda.errors import UserError
from fastda.pipelines.datasets.base import DomainDataset, split_item
from fastda.pipelines.datasets.classes import are_class_ids, encode_labels, suggest_missing_label_fix
from fastda.pipelines.datasets.directories import is_ignored
from fastda.pipelines.datasets.hugging_face import HuggingFaceImages

# The attribute in which each torchvision class stores its labels. Reading it avoids loading every image.
_LABEL_ATTRIBUTES = {"MNIST": "targets", "CIFAR10": "targets", "USPS": "targets", "SVHN": "labels", "STL10": "labels"}


def extract_labels(dataset: DomainDataset, torch_dataset: Any) -> DomainDataset:
    """Return `dataset` with the labels of `torch_dataset`, which it wraps, or unchanged if the items have none."""
    if split_item(torch_dataset[0])[1] is None:
        return dataset
    leaves = list(_iterate_leaf_datasets(torch_dataset))
    names = [_get_class_names(leaf) for leaf in leaves]
    if all(leaf_names == names[0] for leaf_names in names):
        dataset = attach_labels(dataset, _read_labels(torch_dataset), names[0])
    elif None in names:
        raise UserError(f"only some Datasets in the {dataset.name} have class names; set class_to_idx on each")
    else:  # each leaf dataset has a separate label space
        dataset = attach_labels(dataset, _read_labels(torch_dataset, by_name=True), None)
    if dataset.labels is None or dataset.classes is None or not any(map(is_dataset_folder, leaves)) or None in names:
        return dataset
    # As for a directory tree: drop the ids, which are only sort indices, and hidden directories.
    is_visible = np.array([not is_ignored(name) for name in dataset.classes])
    classes = tuple(name for name in dataset.classes if not is_ignored(name))
    visible_indices = np.flatnonzero(is_visible[dataset.labels])
    if not len(visible_indices):
        raise UserError(f"the {dataset.name} contains only hidden directories")
    dataset = dataset.with_labels((np.cumsum(is_visible) - 1)[dataset.labels], classes)
    return dataset if len(visible_indices) == len(dataset) else dataset.subset(visible_indices)


def iterate_image_folder_paths(torch_dataset: Any) -> Iterator[str]:
    """Yield the root-relative paths of each ImageFolder in `torch_dataset`."""
    for leaf in _iterate_leaf_datasets(torch_dataset):
        if is_dataset_folder(leaf):
            root = os.path.join(leaf.root, "")
            paths = (os.fspath(sample[0]) for sample in leaf.samples)
            yield from (path.removeprefix(root) for path in paths if path.startswith(root))


def _iterate_leaf_datasets(torch_dataset: Any) -> Iterator[Any]:
    if isinstance(torch_dataset, Subset | ConcatDataset):
        for leaf in [torch_dataset.dataset] if isinstance(torch_dataset, Subset) else torch_dataset.datasets:
            yield from _iterate_leaf_datasets(leaf)
    else:
        yield torch_dataset


def is_dataset_folder(torch_dataset: Any) -> bool:
    return any(base.__name__ == "DatasetFolder" for base in type(torch_dataset).__mro__) and hasattr(
        torch_dataset, "samples"
    )


def _get_class_names(torch_dataset: Any) -> dict[int, str] | None:
    """Return the class name for each class id, or None if the names are unknown."""
    index, classes = getattr(torch_dataset, "class_to_idx", None), getattr(torch_dataset, "classes", None)
    if isinstance(index, Mapping) and index:
        names = {int(class_id): str(name) for name, class_id in reversed(list(index.items()))}  # first synonym wins
    elif isinstance(classes, Sequence | np.ndarray) and len(classes):
        names = dict(enumerate(map(str, classes)))
    else:
        return None
    if not (transform := getattr(torch_dataset, "target_transform", None)):
        return names
    try:
        remapped = {int(transform(class_id)): name for class_id, name in names.items()}
    except (LookupError, TypeError, ValueError, RuntimeError):  # the transform does not map every id to an id
        return None
    # A DatasetFolder's names follow the remapped ids. Other datasets are remapped to different classes.
    return remapped if remapped == names or (is_dataset_folder(torch_dataset) and len(remapped) == len(names)) else None


def _read_labels(torch_dataset: Any, by_name: bool = False) -> np.ndarray:
    """Return the label of each item, or its class name if `by_name`."""
    if type(torch_dataset) is ConcatDataset or (by_name and isinstance(torch_dataset, ConcatDataset)):
        return np.concatenate([_read_labels(leaf, by_name) for leaf in torch_dataset.datasets])
    if isinstance(torch_dataset, Subset) and (
        by_name or (type(torch_dataset) is Subset and _has_stored_labels(torch_dataset.dataset))
    ):
        return _read_labels(torch_dataset.dataset, by_name)[np.asarray(torch_dataset.indices)]
    if by_name:
        names, class_ids = _get_class_names(torch_dataset) or {}, _read_labels(torch_dataset).ravel().tolist()
        _check_class_names(type(torch_dataset).__name__, class_ids, names)
        return np.array([names[class_id] for class_id in class_ids])
    if isinstance(torch_dataset, HuggingFaceImages):
        return torch_dataset.read_labels()
    if type(torch_dataset) is TensorDataset:
        return torch_dataset.tensors[1].numpy(force=True)
    if (base_name := _get_torchvision_base(torch_dataset)) in _LABEL_ATTRIBUTES:
        return torch.as_tensor(getattr(torch_dataset, _LABEL_ATTRIBUTES[base_name])).numpy(force=True)[
            : len(torch_dataset)
        ]
    if base_name == "DatasetFolder":
        labels = map(
            torch_dataset.target_transform or (lambda label: label), (label for _, label in torch_dataset.samples)
        )
    else:
        indices = tqdm(range(len(torch_dataset)), "reading labels", delay=1, leave=False, disable=None)
        labels = (split_item(torch_dataset[i])[1] for i in indices)  # type: ignore[assignment]
    return np.array([label.tolist() if hasattr(label, "tolist") else label for label in labels])


def _get_torchvision_base(torch_dataset: Any) -> str:
    """Return the torchvision class that defines `__getitem__` if it exposes its labels directly, and otherwise ""."""
    method = type(torch_dataset).__getitem__
    if not getattr(method, "__module__", "").startswith("torchvision.datasets."):
        return ""
    class_name = method.__qualname__.partition(".")[0]
    return (
        class_name
        if class_name == "DatasetFolder" or (class_name in _LABEL_ATTRIBUTES and not torch_dataset.target_transform)
        else ""
    )


def _has_stored_labels(torch_dataset: Any) -> bool:
    return all(
        type(leaf) is TensorDataset or _get_torchvision_base(leaf) for leaf in _iterate_leaf_datasets(torch_dataset)
    )


def _check_class_names(name: str, class_ids: Sequence[int], names: Mapping[int, str]) -> None:
    if unnamed_ids := set(class_ids) - names.keys():
        raise UserError(f"{name} has the label {max(unnamed_ids)}, but only {len(names)} class names")


def _find_missing_labels(name: str, labels: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the negative, NaN and empty `labels`. Raise UserError if one is neither an id nor a name."""
    if labels.dtype.kind == "U":
        return np.isin(np.char.strip(labels), ("", "-1", "nan"))
    if labels.dtype.kind not in "biuf":
        raise UserError(f"the labels of {name} must be integers or names, not {labels.dtype} values")
    if (is_fractional := np.isinf(labels) | (np.nan_to_num(labels) % 1 != 0)).any():
        row = int(is_fractional.argmax())
        raise UserError(f"the labels of {name} must be integers or names, but row {row} has {labels[row]}")
    return np.isnan(labels) | (labels < 0)


def attach_labels(
    dataset: DomainDataset, labels: np.ndarray, names: Mapping[int, str] | Sequence[Any] | np.ndarray | None
) -> DomainDataset:
    """Return `dataset` with `labels` [N], which are class names or ids. `names` optionally maps ids to names."""
    name = dataset.name
    if labels.shape not in ((len(dataset),), (len(dataset), 1)):
        is_matrix = labels.ndim == 2 and len(labels) == len(dataset)
        raise UserError(
            f"{name} has {len(dataset):,} samples and labels of shape {list(labels.shape)}; expected one per sample"
            + (", so convert one-hot labels with labels.argmax(1)" if is_matrix else "")
        )
    labels = labels.ravel()
    if labels.dtype.kind == "O":  # a Dataset's labels, of which some are None
        labels = np.array([-1 if label is None else label for label in labels.tolist()])
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8")
    is_missing = _find_missing_labels(name, labels)
    if is_missing.all():
        return dataset
    if is_missing.any():
        row = int(is_missing.argmax())
        raise UserError(
            f"{name} has the label {labels[row].item()!r} in row {row}, which means no label, but "
            f"{np.sum(~is_missing):,} other rows have one; {suggest_missing_label_fix(str(labels[row]))}"
        )
    if labels.dtype.kind == "U":
        indices, classes = encode_labels(labels.tolist())
        return dataset.with_labels(indices, classes, classes if are_class_ids(classes) else None)
    used_ids = np.unique(labels.astype(np.int64)).tolist()
    if names is None:
        names = {class_id: str(class_id) for class_id in used_ids}
    elif not isinstance(names, Mapping):
        names = dict(enumerate(np.asarray(names).astype(str).ravel().tolist()))
    _check_class_names(name, used_ids, names)
    class_ids = sorted(names)
    indices = np.searchsorted(class_ids, labels.astype(np.int64)).astype(np.int64)
    return dataset.with_labels(indices, tuple(names[class_id] for class_id in class_ids), tuple(map(str, class_ids)))
