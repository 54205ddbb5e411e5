"""`encode`: the feature vectors of a frozen encoder, as an array or an .npz file."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from fastda import encoders
from fastda.config.fields import validate_setting
from fastda.config.schema import Config
from fastda.engine.device import choose_device, configure_device
from fastda.errors import UserError
from fastda.pipelines import spec
from fastda.pipelines.datasets import reading
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.datasets.scan import scan_datasets
from fastda.pipelines.task import Data, Task
from fastda.storage.atomic_write import check_replaceable, check_writable, open_editable
from fastda.storage.paths import expand_joined_paths, expand_path


def encode(
    data: Data,
    encoder: str = encoders.DEFAULT_ENCODER,
    *,
    out: str | os.PathLike[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    image_size: int = encoders.DEFAULT_IMAGE_SIZE,
    data_root: str | os.PathLike[str] = Config.data_root,
    device: str = "auto",
    loader: str = "auto",
    skip_bad_images: bool = False,
    quiet: bool = False,
) -> np.ndarray:
    """Encode images with frozen networks, as `fastda encode` does. Training shares the cache of these vectors.

    Args:
        data: The images: a name (its training split), a path, a Dataset or an array.
        encoder: timm or open_clip networks, joined by "+".
        out: An .npz file to write, which is valid DATA. It has `features`, and `paths` and `labels` if `data` has them.
        weights: A local file of weights for each network, joined by "+".
        image_size: The side of the square that images are resized and cropped to.
        data_root, device, loader, skip_bad_images: The settings of those names.
        quiet: Hide the progress bar.

    Returns:
        The networks' concatenated L2-normalised features, as float32 [N, D] in the order of `data`.
    """
    if path := expand_path(out) if out else None:
        _check_output_path(path)
    size, root = validate_setting(Config, "image_size", image_size), expand_path(data_root)
    loader, selected_device = validate_setting(Config, "loader", loader), choose_device(device)
    dataset = reading.read_dataset(reading.resolve_data(data, root), root, "train", "optional" if path else "ignored")
    if dataset.vector_size:
        raise UserError(f"{dataset.name} already contains feature vectors; an encoder takes images")
    (dataset,) = scan_datasets([dataset], skip_bad_images)
    with configure_device(selected_device, tune_allocator=False):
        network = encoders.open_encoder(encoder, (size, size), expand_joined_paths(str(weights)) if weights else None)
        preprocess = spec.resolve_preprocess(network.preprocess, Task(dataset, dataset, None, ()))
        features = encoders.encode_dataset(
            network, spec.conform_dataset(dataset, preprocess), selected_device, loader, quiet
        )
    if path:
        with open_editable(path) as file:
            np.savez(file, features=features, **_collect_annotations(dataset))
    return features


def _check_output_path(path: Path) -> None:
    if path.suffix.lower() != ".npz":
        raise UserError(f"out={path} must end in .npz")
    check_replaceable(path)
    check_writable(path.parent)


def _collect_annotations(dataset: DomainDataset) -> dict[str, Any]:
    """Return the arrays `paths` and `labels` (class names) of `dataset`, each only if it has them."""
    arrays = {}
    if isinstance(dataset.images, FileList):
        arrays["paths"] = np.array([dataset.get_path(index) for index in range(len(dataset))])
    if dataset.labels is not None:
        arrays["labels"] = np.array(dataset.classes)[dataset.labels]
    return arrays
