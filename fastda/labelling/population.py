"""The target samples from which an annotation request draws, and their identifiers in an annotation file."""

import functools
import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.datasets.classes import parse_class_id


@dataclass(frozen=True, eq=False)
class Population:
    classes: tuple[str, ...]
    class_ids: tuple[str, ...]  # class ids in the source's manifest, or empty
    images: DomainDataset  # the whole target
    is_trained: np.ndarray  # bool [N]: the sample's label trained a model, so it is excluded
    is_eligible: np.ndarray  # bool [N]: the sample may be drawn
    model_inputs: tuple[DomainDataset, ...] = ()  # the whole target, as each model opens it

    @property
    def held_out_count(self) -> int:
        return int((~self.is_trained).sum())

    @functools.cached_property
    def names(self) -> list[str]:
        """Each image's identifier: its path relative to the target's root, or its index in an array."""
        files = self.images.images
        names = files.iterate_names() if isinstance(files, FileList) else map(str, range(len(self.images)))
        return [os.path.normpath(_normalize_path(name)) for name in names]

    def get_sampling_order(self, seed: int) -> np.ndarray:
        """Return the indices of the eligible samples, in the sampling order for `seed`."""
        indices = np.flatnonzero(self.is_eligible)
        return indices[compute_sampling_order((self.names[index] for index in indices), seed)]

    def find_indices(self, cells: Sequence[str], order: np.ndarray) -> list[int | None]:
        """Return the index of the image that each CSV cell names, or None. `order` is the sampling order.

        The target may have moved, so a cell is an unknown root followed by an image's name. If a cell has several such
        splits, prefer the root that matches the most `cells`, then the current root, then one that matches `order`.
        """
        if not isinstance(files := self.images.images, FileList):
            indices = map(_parse_row_index, cells)
            return [index if index is not None and 0 <= index < len(self.images) else None for index in indices]
        names = list(map(_split_path, files.iterate_names()))
        # A cell has lost its trailing whitespace.
        index_by_name = {(*name[:-1], name[-1].rstrip()): index for index, name in enumerate(names)}
        index_by_name |= {name: index for index, name in enumerate(names)}
        splits = [
            {parts[:i]: index_by_name[parts[i:]] for i in range(len(parts)) if parts[i:] in index_by_name}
            for parts in map(_split_path, cells)
        ]
        sampled_indices, current_root = set(order[: len(cells)].tolist()), _split_path(files.root)
        cell_counts = Counter(root for split in splits for root in split)
        sampled_counts = Counter(root for split in splits for root, i in split.items() if i in sampled_indices)

        def rank_root(root: tuple[str, ...]) -> tuple[int, bool, int]:
            return cell_counts[root], root == current_root, sampled_counts[root]

        return [split[max(split, key=rank_root)] if split else None for split in splits]


def compute_sampling_order(names: Iterable[str], seed: int) -> list[int]:
    """Return a permutation of `names`, sorted by a seeded hash, so that adding a name preserves the others' order."""
    sort_keys = [hashlib.blake2b(f"{seed} {name}".encode(), digest_size=8).digest() for name in names]
    return sorted(range(len(sort_keys)), key=sort_keys.__getitem__)


def _parse_row_index(cell: str) -> int | None:
    """Parse a row index. Spreadsheets write 7 as "7.0", and 1200 as "1.200"."""
    return parse_class_id(re.sub(r"\W", "", cell) if re.fullmatch(r"\d{1,3}(\W\d{3})+", cell) else cell)


def _normalize_path(path: str) -> str:
    """Normalise `path` so that it is unchanged by a round trip through a UTF-8 CSV."""
    text = unicodedata.normalize("NFC", path.encode(errors="replace").decode())
    return re.sub(r"\r\n?", "\n", text).replace("\\", "/")


def _split_path(path: str) -> tuple[str, ...]:
    return tuple(part for part in _normalize_path(path).split("/") if part not in ("", "."))
