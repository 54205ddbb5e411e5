"""Matches an annotation file to the samples of a population, and to its random sampling order."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastda.errors import UserError
from fastda.labelling import annotation_file
from fastda.labelling.population import Population

Labels = dict[int, int | None]  # by the sample's index in the target; see `annotation_file.Entry`


class LabelledSample(NamedTuple):
    """The prefix of a sampling order that ends at its last labelled sample."""

    indices: np.ndarray  # of the labelled samples
    labels: np.ndarray  # their classes, or -1 for no class
    skipped_count: int  # unlabelled samples in the prefix

    @property
    def size(self) -> int:
        return len(self.indices) + self.skipped_count


def read_sample(population: Population, path: Path, seed: int) -> LabelledSample:
    """Read the CSV that was requested for `population` and `seed`, and that the user has labelled."""
    order = population.get_sampling_order(seed)
    entries, _ = annotation_file.read_entries(path, population.classes, population.class_ids)
    check_random_sample(path, labels := match_entries(path, entries, population, order), population, order)
    return select_sample(order, labels)


def select_sample(order: np.ndarray, labels: Labels) -> LabelledSample:
    positions = np.flatnonzero(np.isin(order, [index for index, label in labels.items() if label is not None]))
    indices = order[positions]
    skipped_count = int(max(positions + 1, default=0)) - len(positions)
    return LabelledSample(indices, np.array([labels[index] for index in indices.tolist()], np.int64), skipped_count)


def match_entries(
    path: Path, entries: Sequence[annotation_file.Entry], population: Population, order: np.ndarray
) -> Labels:
    """Return the labels of `entries`, the rows of the file `path`. `order` is the sampling order."""
    labels: Labels = {}
    indices = population.find_indices([entry.path for entry in entries], order)
    for (line, cell, label), index in zip(entries, indices, strict=True):
        if index is None:
            raise UserError(f"{path}, line {line}: {cell!r} is not an image of the target, {population.images.name}")
        if (previous := labels.get(index)) is not None and label not in (None, previous):
            raise UserError(f"{path}, line {line}: {cell!r} has a conflicting label on an earlier line")
        labels[index] = previous if label is None else label
    return labels


def check_random_sample(path: Path, labels: Labels, population: Population, order: np.ndarray) -> None:
    """Raise UserError unless the held-out samples in `labels` approximately match a prefix of `order`."""
    # Tolerate a few mismatches: another device may break near-ties differently, and users delete rows.
    held_out_count = int((~population.is_trained[list(labels)]).sum())
    positions = np.flatnonzero(np.isin(order, list(labels))) + 1
    if (agreed_count := held_out_count - len(positions)) > held_out_count / 10:
        raise UserError(f"{path} was not made for these runs: they agree on {agreed_count:,} of {len(labels):,} rows")
    if len(positions) and positions[-1] > 1.5 * len(positions) + 1:
        raise UserError(
            f"{path} is not this command's random sample: it was made for other runs, by another command or with "
            "another --seed, or many of its rows have been deleted"
        )
