"""The registry of named datasets. To add a dataset, decorate its reader with `@register_dataset`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.download import Remote

Reader = Callable[[Path, str], DomainDataset]  # takes the data root, and a split or a domain
SPLITS = ("train", "test")


@dataclass(frozen=True)
class RegistryEntry:
    name: str
    read: Reader
    downloads: tuple[Remote, ...]  # downloaded before `read` is called
    domains: tuple[str, ...]  # empty if the dataset is divided into SPLITS
    digits: bool  # if true, crops and flips can change the label

    @property
    def names(self) -> tuple[str, ...]:
        """The DATA strings that select this dataset, its domains or its splits."""
        qualified_names = tuple(f"{self.name}:{subset}" for subset in self.domains or SPLITS)
        return qualified_names if self.domains else (self.name, *qualified_names)


DATASET_REGISTRY: dict[str, RegistryEntry] = {}


def register_dataset(
    name: str, *downloads: Remote, domains: tuple[str, ...] = (), digits: bool = False
) -> Callable[[Reader], Reader]:
    """Return a decorator that registers a reader under `name`. The arguments are `RegistryEntry`'s fields."""

    def register(read: Reader) -> Reader:
        DATASET_REGISTRY[name] = RegistryEntry(name, read, downloads, domains, digits)
        return read

    return register
