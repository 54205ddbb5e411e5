"""Normalises class names and aligns the labels of one dataset with the classes of another.

A dataset's `classes` are its class names, and its `class_ids` are its numeric labels as written. They differ when the
ids have names, from a manifest's directories or an .npz's `classes`. A directory tree has only names.
"""

import collections
import dataclasses
import difflib
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from fastda.errors import UserError
from fastda.pipelines.datasets.base import DomainDataset

ClassNames = tuple[str, ...]
_NUMBER_PATTERN = re.compile(r"[+-]?\d{1,15}(\.\d+|,\d\d?)?([eE]\+\d\d)?")  # does not match "1,000"
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
log = logging.getLogger("fastda")


def parse_class_id(label: str) -> int | None:
    """Parse an integer written as "7", "07", "7.0" or "7.00e+00". Return None for any other `label`."""
    value = float(label.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(label) else None
    return int(value) if value is not None and value.is_integer() else None


def are_class_ids(names: Iterable[str]) -> bool:
    """Return whether every name parses as an integer."""
    return all(parse_class_id(name) is not None for name in names)


def are_unmatched_ids(names: ClassNames, classes: ClassNames) -> bool:
    """Return whether `names` are class ids, while `classes` are names that include none of them."""
    return are_class_ids(names) and not are_class_ids(classes) and not have_common_class(names, classes)


def sort_class_names(names: Collection[str]) -> ClassNames:
    """Sort `names` numerically if all are class ids, and otherwise lexicographically."""
    return tuple(sorted(names, key=lambda name: parse_class_id(name) or 0) if are_class_ids(names) else sorted(names))


def encode_labels(names: Iterable[str]) -> tuple[np.ndarray, ClassNames]:
    """Return int64 labels [N] and the sorted classes for one class name per sample. Ids sort numerically."""
    first_indices: dict[str, int] = {}
    raw_labels = np.fromiter((first_indices.setdefault(name, len(first_indices)) for name in names), np.int64)
    classes = sort_class_names(first_indices)
    return np.argsort([first_indices[name] for name in classes]).astype(np.int64)[raw_labels], classes


def normalize_class_name(name: str) -> str | int:
    """Return a comparison key that ignores case, leading zeros, extra whitespace, word separators (`_`, `-`),
    Unicode composition and full-width forms.
    """
    name = _normalize_whitespace(name).translate(_FULL_WIDTH_TO_ASCII)
    class_id = parse_class_id(name)
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", name.casefold()) if class_id is None else class_id


def get_merge_key(name: str) -> str | int:
    """Return the key under which spellings of a source class merge. A single letter keeps its case."""
    name = _normalize_whitespace(name)
    return name if len(name) == 1 and name.isalpha() else normalize_class_name(name)


def _normalize_whitespace(name: str) -> str:
    return " ".join(re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", name)).split())


def have_common_class(names: Iterable[str], classes: Iterable[str]) -> bool:
    return not set(map(normalize_class_name, names)).isdisjoint(map(normalize_class_name, classes))


def merge_spellings(dataset: DomainDataset) -> DomainDataset:
    """Merge classes with equal normalised names under the most frequent spelling. Single letters keep their case."""
    if dataset.labels is None or dataset.classes is None:
        return dataset
    names, groups = dataset.classes, collections.defaultdict(list)
    for label, name in enumerate(names):
        groups[get_merge_key(name)].append(label)
    counts, label_map, representatives = (
        np.bincount(dataset.labels, minlength=len(names)),
        np.zeros(len(names), np.int64),
        [],
    )
    for merged_label, labels in enumerate(groups.values()):
        label_map[labels] = merged_label
        representatives.append(max(labels, key=lambda label: counts[label]))
        if len(labels) > 1:
            log.warning("%s: %s are one class", dataset.name, format_names(names[label] for label in labels))
    class_ids = dataset.class_ids
    if class_ids and len(set(map(normalize_class_name, class_ids))) > len(
        representatives
    ):  # a merged class has several ids
        class_ids = None
    classes = tuple(_normalize_whitespace(names[label]) or names[label] for label in representatives)
    return dataset.with_labels(
        label_map[dataset.labels], classes, class_ids and tuple(class_ids[label] for label in representatives)
    )


def use_class_ids(dataset: DomainDataset) -> DomainDataset:
    """Return `dataset` with its class ids, if it has any, as class names."""
    return dataclasses.replace(dataset, classes=dataset.class_ids or dataset.classes)


def should_match_by_id(
    dataset: DomainDataset, classes: ClassNames, class_ids: ClassNames | None, prefer_names: bool
) -> bool:
    """Return whether to match `dataset` by id to a source with `classes` and `class_ids`.

    With `prefer_names`, used for training sets and PyTorch Datasets, two datasets that both have class names are never
    matched by id.
    """
    if not class_ids or not dataset.classes:
        return False
    if dataset.class_ids and not (
        has_descriptive_names(classes, class_ids) and has_descriptive_names(dataset.classes, dataset.class_ids)
    ):
        return True
    if have_common_class(dataset.classes, classes):
        return False
    return are_class_ids(dataset.classes) or bool(dataset.class_ids and not prefer_names)


def has_descriptive_names(classes: ClassNames, class_ids: ClassNames) -> bool:
    """Return whether any name differs from its id. torchvision's "7 - seven" counts as the id 7."""
    return any(
        normalize_class_name(name.partition(" - ")[0]) != normalize_class_name(class_id)
        for name, class_id in zip(classes, class_ids, strict=True)
    )


def find_class_indices(names: Iterable[str], classes: Sequence[str]) -> np.ndarray:
    """Return the index of each name in `classes`, or -1 if it is absent. Exact matches take precedence."""
    exact_indices = {name: i for i, name in enumerate(classes)}
    normalized_indices = {normalize_class_name(name): i for i, name in enumerate(classes)}
    return np.array(
        [exact_indices.get(name, normalized_indices.get(normalize_class_name(name), -1)) for name in names], np.int64
    )


def align_labels(dataset: DomainDataset, classes: ClassNames) -> DomainDataset:
    """Return `dataset` with labels that index `classes`. A class id is never used as an index into class names."""
    if dataset.labels is None or dataset.classes is None:
        return dataset
    names = dataset.classes
    if dataset.class_ids and are_class_ids(classes) and not have_common_class(names, classes):
        names = dataset.class_ids
    label_map = find_class_indices(names, classes)
    unknown_classes = [names[i] for i in np.unique(dataset.labels) if label_map[i] < 0]
    if not unknown_classes:
        return dataset.with_labels(label_map[dataset.labels], classes)
    if are_unmatched_ids(names, classes):
        raise UserError(
            f"{dataset.name} has class ids ({format_names(names)}), but the source has class names "
            f"({format_names(classes)}); "
            "the mapping is ambiguous, so use class names as labels (a Dataset's class_to_idx), or no labels"
        )
    close_matches = difflib.get_close_matches(unknown_classes[0], classes, n=1)
    hint = f"did you mean {close_matches[0]!r}?" if close_matches else f"the source has {format_names(classes)}"
    raise UserError(f"{dataset.name} has classes that the source lacks: {format_names(unknown_classes, 20)}; {hint}")


def suggest_missing_label_fix(marker: str) -> str:
    """Return the suggested fix for a partly labelled dataset, in which `marker` stands for a missing label."""
    fix = "label all samples or none, and pass a target's labelled samples separately as --labelled-target"
    if (parse_class_id(marker) or 0) < 0:
        return f"if {marker} is a class, number the classes from 0 (-1 and +1 become 0 and 1); otherwise {fix}"
    return fix


def format_names(names: Iterable[str], limit: int = 4) -> str:
    """Quote and join the first `limit` names for a message, followed by the count of the remainder."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit:,} more" if len(quoted) > limit else "")
