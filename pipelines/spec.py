"""Profiles a task's inputs, resolves their preprocessing and validates datasets against it."""

import dataclasses
from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
from torch import Tensor

from fastda.errors import UserError
from fastda.pipelines.datasets import values
from fastda.pipelines.datasets.base import SMALL_IMAGE_SIZE, DomainDataset, FileList, hash_array
from fastda.pipelines.datasets.content_sample import ContentSample, are_samples_close, compute_content_sample
from fastda.pipelines.preprocess import Preprocess
from fastda.pipelines.task import Task

InputType = Literal["vectors", "small", "photos"]


class DataProfile(NamedTuple):
    """Summary statistics of a task's inputs. Sizes are medians, so outliers do not affect them."""

    input_type: InputType
    channels: int  # or the feature dimension
    image_size: int = 1  # median of max(height, width), in the domain with the larger images
    source_image_size: int = 1
    aspect: float = 1.0  # width / height if it is consistent across the domains, else 1
    has_small_images: bool = False  # at least one domain is digit-sized
    normalised: bool = False  # the source is a PyTorch Dataset of normalised images
    has_alpha: bool = True  # the fourth channel, if any, appears to be alpha


class Fingerprint(TypedDict):
    """Identifies a dataset's content, which must be unchanged on resume. Unavailable hashes are omitted."""

    size: int
    content: NotRequired[str]
    sample: NotRequired[ContentSample]  # instead of "content", for a PyTorch Dataset
    labels: NotRequired[str]


def compute_fingerprints(task: Task, with_source: bool = True) -> dict[str, Fingerprint]:
    """Return a fingerprint per training dataset, keyed by role. The target's labels are excluded."""
    datasets = {"target": task.target.without_labels()} | ({"source": task.source} if with_source else {})
    datasets |= {f"source {number}": dataset for number, dataset in enumerate(task.further_sources, 2)}
    datasets |= {} if task.labelled_target is None else {"labelled target": task.labelled_target}
    return {role: compute_fingerprint(dataset) for role, dataset in datasets.items()}


def compute_fingerprint(dataset: DomainDataset) -> Fingerprint:
    fingerprint = Fingerprint(size=len(dataset))
    if content := dataset.hash_content():
        fingerprint["content"] = content
    elif sample := compute_content_sample(dataset):
        fingerprint["sample"] = sample
    if dataset.labels is not None:
        fingerprint["labels"] = hash_array(dataset.labels)
    return fingerprint


def check_unchanged(stored: dict[str, Fingerprint], current: dict[str, Fingerprint]) -> None:
    """Raise UserError if the `current` fingerprints differ from the `stored` ones. The source may be absent."""
    if mismatched := (stored.keys() ^ current.keys()) - {"source"}:
        raise UserError(
            f"the data has changed: the {mismatched.pop()} was added or removed; "
            f"the checkpoint has the datasets {sorted(stored)}, and this run has {sorted(current)}"
        )
    for role, new in current.items():
        old = stored[role]
        if old["size"] != new["size"]:
            raise UserError(f"the data has changed: the {role} had {old['size']:,} examples, and has {new['size']:,}")
        for field, description in (("content", "examples, or their order,"), ("labels", "labels")):
            if field in old and field in new and old.get(field) != new.get(field):
                raise UserError(f"the data has changed: the {role}'s {description} differ from the checkpoint's")
        if _have_different_samples(old, new):
            raise UserError(
                f"the data has changed: the {role}'s examples, their order or their transform differ from the "
                "checkpoint's; pass the Dataset that the run started with"
            )


def is_same_dataset(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    """Return whether two fingerprints are equal, comparing their content samples only if both have one."""
    if not (first and second):
        return first == second
    has_same_hashes = all(first.get(key) == second.get(key) for key in ("size", "content", "labels"))
    return has_same_hashes and not _have_different_samples(first, second)


def _have_different_samples(first: Fingerprint, second: Fingerprint) -> bool:
    return "sample" in first and "sample" in second and not are_samples_close(first["sample"], second["sample"])


def profile_task(task: Task) -> DataProfile:
    """Return the profile of `task`. Raise UserError if its datasets differ in input type or feature dimension."""
    source, domains = task.source, (*task.sources, task.target)
    for other in task.list_datasets():
        if other.vector_size != task.source.vector_size:
            raise UserError(
                f"input types differ: {source.name} contains {_describe_samples(source)}, "
                f"and {other.name} {_describe_samples(other)}"
            )
    if task.source.vector_size:
        return DataProfile("vectors", task.source.vector_size)
    image_sizes = [int(np.quantile(dataset.shapes[:, 1:].max(1), 0.5, method="lower")) for dataset in domains]
    aspects = np.array(
        [
            np.quantile(domain.shapes[:, 2] / domain.shapes[:, 1], (0.1, 0.5, 0.9), method="nearest")
            for domain in domains
        ]
    )
    is_aspect_consistent = aspects.max() <= 1.5 * aspects.min() or aspects.min() > 1.5 or aspects.max() < 1 / 1.5
    return DataProfile(
        input_type="small" if max(image_sizes) <= SMALL_IMAGE_SIZE else "photos",
        channels=max(int(dataset.shapes[:, 0].max()) for dataset in domains),
        image_size=max(image_sizes),
        source_image_size=max(image_sizes[:-1]),
        aspect=float(aspects[np.argmax(image_sizes), 1]) if is_aspect_consistent else 1.0,
        has_small_images=min(image_sizes) <= SMALL_IMAGE_SIZE,
        normalised=task.source.normalised,
        has_alpha=all(map(_has_alpha_channel, domains)),
    )


def resolve_preprocess(preprocess: Preprocess, task: Task) -> Preprocess:
    """Return `preprocess` with the value ranges and input properties derived from `task`."""
    if preprocess.vectors:
        return preprocess
    if len(by_type := {dataset.normalised: dataset for dataset in task.list_datasets()}) > 1:
        raise UserError(
            f"the {by_type[True].name} returns float tensors, which are already normalised, but fastda would "
            f"normalise {by_type[False].name} differently; source, target and target_test must all be float, or none"
        )
    fitted = [
        dataset.value_statistics and values.fit_range(dataset.value_statistics)
        for dataset in (task.source, task.target)
    ]
    source, target = values.unify_ranges(*fitted)
    return dataclasses.replace(
        preprocess,
        by_dataset=task.target.normalised,
        value_range=target or source,
        source_range=source,
        grey=bool(task.target.shapes[:, 0].max() == 1),
    )


def conform_task(task: Task, preprocess: Preprocess) -> Task:
    """Apply `conform_dataset` to each dataset of `task`."""

    def conform_member(dataset: DomainDataset) -> DomainDataset:
        if dataset in task.further_sources:  # each source may have a different bit depth
            fitted = dataset.value_statistics and values.fit_range(dataset.value_statistics)
            return conform_dataset(
                dataset,
                dataclasses.replace(preprocess, source_range=values.unify_ranges(fitted, preprocess.source_range)[0]),
                True,
            )
        return conform_dataset(
            dataset, preprocess, is_source=dataset is task.source and dataset.images is not task.target.images
        )

    return task.map_datasets(conform_member)


def conform_dataset(dataset: DomainDataset, preprocess: Preprocess, is_source: bool = False) -> DomainDataset:
    """Return `dataset` with the value range that `preprocess` implies. Raise UserError if they are incompatible."""
    if dataset.vector_size or preprocess.vectors:
        if (dataset.vector_size,) != preprocess.shape:
            expected = preprocess.describe() if preprocess.vectors else "images"
            raise UserError(f"the model expects {expected}, but {dataset.name} contains {_describe_samples(dataset)}")
        return dataset
    if preprocess.by_dataset and not dataset.normalised and not is_source:
        raise UserError(
            f"the run trained on a Dataset of normalised float images, but {dataset.name} is not normalised; "
            "pass float tensors with the same transform"
        )
    bands = preprocess.channels not in (1, 3)
    valid_channels = {preprocess.channels} if bands else {1, preprocess.channels} if dataset.normalised else {1, 3, 4}
    if mismatched := set(np.unique(dataset.shapes[:, 0]).tolist()) - valid_channels:
        raise UserError(
            f"{dataset.name} has images of {mismatched.pop()} channels, "
            f"but the model has channels={preprocess.channels}; "
            "a user-defined module can have any channel count"
        )
    if dataset.normalised and not (preprocess.by_dataset or is_source):
        _check_normalised(dataset, preprocess)
    return dataclasses.replace(
        dataset, value_range=dataset.value_range or _select_value_range(dataset, preprocess, is_source), bands=bands
    )


def _select_value_range(dataset: DomainDataset, preprocess: Preprocess, is_source: bool) -> values.ValueRange | None:
    if dataset.normalised or dataset.value_statistics is None:
        return None
    is_array = isinstance(dataset.images, np.ndarray)
    if preprocess.upper_byte and not is_array and not dataset.value_statistics.is_float:
        return values.UPPER_BYTE
    training_range = preprocess.source_range if is_source else preprocess.value_range
    if isinstance(dataset.images, np.ndarray) and dataset.images.dtype == np.uint8:  # low values may be a dark image
        return training_range if training_range and training_range[1] <= values.MAX_MASK_VALUE else None
    return values.select_inference_range(dataset.name, dataset.value_statistics, training_range)


def _check_normalised(dataset: DomainDataset, preprocess: Preprocess) -> None:
    """Reject float images whose magnitude shows that they are not normalised, such as 0 to 255."""
    first_image = dataset.load_raw(0)
    assert isinstance(first_image, Tensor)
    if (max_magnitude := float(first_image.abs().max())) > 10 / min(preprocess.std):
        raise UserError(
            f"float images must be normalised, but {dataset.name} has the magnitude {max_magnitude:g}; pass integers "
            "such as uint8, which fastda normalises, or normalise them according to model.preprocess"
        )


def _has_alpha_channel(dataset: DomainDataset) -> bool:
    """Return whether the fourth channel is mostly zero or maximal, as alpha is. In a file it is always alpha."""
    if isinstance(dataset.images, FileList) or dataset.shapes[0, 0] != 4:
        return True
    samples = (dataset.load_raw(i) for i in range(0, len(dataset), len(dataset) // 32 + 1))
    alpha = np.concatenate([[]] + [x[..., 3].ravel() for x in samples if isinstance(x, np.ndarray) and x.shape[2] == 4])
    return not alpha.size or bool(np.mean((alpha == 0) | (alpha == alpha.max())) > 0.5)


def _describe_samples(dataset: DomainDataset) -> str:
    return f"vectors of {dataset.vector_size:,} values" if dataset.vector_size else "images"
