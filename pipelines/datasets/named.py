"""Looks up and reads the built-in named datasets."""

import dataclasses
import pickle
import zlib
from pathlib import Path

from fastda.errors import UserError
from fastda.pipelines.datasets import download, photo_datasets, small_datasets  # noqa: F401 (registers the readers)
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.registry import DATASET_REGISTRY, RegistryEntry
from fastda.storage.paths import expand_path

DATASET_NAMES = tuple(name for entry in DATASET_REGISTRY.values() for name in entry.names)


def find_dataset_name(data: object) -> str | None:
    """Return the entry of DATASET_NAMES that `data` normalises to (`MNIST-M` gives `mnist_m`), or None."""
    name = data.lower().replace("-", "_").replace(" ", "_") if isinstance(data, str) else None
    return name if name in DATASET_NAMES else None


def get_registry_entry(data: object) -> RegistryEntry | None:
    """Return the registry entry if `data` is a dataset name, and otherwise None."""
    name = find_dataset_name(data)
    return DATASET_REGISTRY[name.partition(":")[0]] if name else None


def needs_download(data: object, root: str | Path) -> bool:
    """Return whether opening `data` under the data root `root` would start a download."""
    entry = get_registry_entry(data)
    return bool(entry and download.find_missing_files(expand_path(root), entry.downloads))


def read_named_dataset(name: str, root: Path, split: str) -> DomainDataset:
    """Read the dataset `name`, downloading it to `root` if necessary. `split` applies if `name` has no suffix."""
    family, _, subset = name.partition(":")
    download.ensure_downloaded(root, DATASET_REGISTRY[family].downloads)
    try:
        return dataclasses.replace(DATASET_REGISTRY[family].read(root, subset or split), name=name)
    except UserError:
        raise
    except (OSError, EOFError, ValueError, LookupError, AttributeError, zlib.error, pickle.UnpicklingError) as error:
        raise UserError(
            f"the files of {name} under data_root={root} are corrupt or incomplete ({error}); replace them"
        ) from None
