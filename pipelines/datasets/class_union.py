"""Computes the classes of several sources. The result depends on neither their order nor any other dataset."""

import collections
import logging
from collections.abc import Sequence

import numpy as np

from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.classes import (
    ClassNames,
    are_class_ids,
    find_class_indices,
    format_names,
    get_merge_key,
    has_descriptive_names,
    have_common_class,
    normalize_class_name,
    should_match_by_id,
    sort_class_names,
    use_class_ids,
)

log = logging.getLogger("fastda")


def compute_class_union(sources: Sequence[DomainDataset]) -> tuple[ClassNames, ClassNames | None]:
    """Return the union of the classes of `sources` by name, and the id of each class.

    The ids are None unless the sources agree on one distinct id per class. A source with only ids adds those that no
    other source names.
    """
    if len(sources) == 1:
        return sources[0].classes or (), sources[0].class_ids
    named = list(filter(_has_class_names, sources))
    if not named:
        classes, _ = _merge_by_name([use_class_ids(source) for source in sources])
        return classes, classes if any(source.class_ids for source in sources) else None
    classes, class_ids = _merge_by_name(named)
    members = list(named)
    for source in (source for source in sources if source not in named):
        if class_ids and should_match_by_id(source, classes, class_ids, True):
            members.append(_apply_class_names(use_class_ids(source), classes, class_ids))
        elif have_common_class(source.classes or (), classes):
            members.append(source)
    return _merge_by_name(members)


def warn_about_partial_classes(sources: Sequence[DomainDataset]) -> None:
    """Log the classes that occur in only one of `sources`, which are aligned to their union."""
    labels = [np.unique(np.asarray(source.labels)) for source in sources]
    source_counts = np.bincount(np.concatenate(labels))
    for source, source_labels in zip(sources, labels, strict=True):
        names = [(source.classes or ())[label] for label in source_labels if source_counts[label] == 1]
        if names and len(sources) > 1:
            log.warning("only %s has the classes %s", source.name, format_names(names, 20))


def _has_class_names(source: DomainDataset) -> bool:
    classes = source.classes or ()
    return has_descriptive_names(classes, source.class_ids) if source.class_ids else not are_class_ids(classes)


def _apply_class_names(source: DomainDataset, classes: ClassNames, class_ids: ClassNames) -> DomainDataset:
    """Rename the classes of `source`, which are ids, to `classes`. An id that is not in `class_ids` is its own name."""
    source_ids = source.classes or ()
    indices = find_class_indices(source_ids, class_ids)
    names = tuple(classes[i] if i >= 0 else class_id for i, class_id in zip(indices, source_ids, strict=True))
    return source.with_labels(np.asarray(source.labels), names, source_ids)


def _merge_by_name(sources: Sequence[DomainDataset]) -> tuple[ClassNames, ClassNames | None]:
    """Return the classes in their most frequent spellings, sorted by id or else by name, and their ids."""
    spellings: dict[str | int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    ids_by_key: dict[str | int, set[str]] = collections.defaultdict(set)
    for source in sources:
        names = source.classes or ()
        counts = np.bincount(np.asarray(source.labels), minlength=len(names))
        for label, name in enumerate(names):
            spellings[get_merge_key(name)][name] += int(counts[label])
            ids_by_key[get_merge_key(name)].update(source.class_ids[label : label + 1] if source.class_ids else ())
    name_by_key = {key: max(sorted(counts), key=counts.__getitem__) for key, counts in spellings.items()}
    normalized_ids = [set(map(normalize_class_name, ids)) for ids in ids_by_key.values()]
    if any(len(ids) != 1 for ids in normalized_ids) or len(set().union(*normalized_ids)) < len(name_by_key):
        return sort_class_names(name_by_key.values()), None
    name_by_id = {min(ids_by_key[key]): name for key, name in name_by_key.items()}
    class_ids = sort_class_names(name_by_id)
    return tuple(map(name_by_id.__getitem__, class_ids)), class_ids
