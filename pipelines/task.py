"""Opens a run's datasets from their DATA arguments and aligns them to one list of classes."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastda.errors import UserError
from fastda.pipelines.datasets import location, manifest_roots, manifests, reading
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.class_union import compute_class_union, warn_about_partial_classes
from fastda.pipelines.datasets.classes import (
    ClassNames,
    align_labels,
    find_class_indices,
    format_names,
    should_match_by_id,
    use_class_ids,
)
from fastda.pipelines.datasets.identity import SampleIdentities, add_identities, exclude_samples, match_samples
from fastda.pipelines.datasets.named import DATASET_NAMES, DATASET_REGISTRY
from fastda.pipelines.datasets.reading import Data, ResolvedData
from fastda.pipelines.datasets.scan import scan_datasets
from fastda.pipelines.tables.schema import TableSchema
from fastda.storage.paths import expand_path

DataRoot = str | os.PathLike[str]
log = logging.getLogger("fastda")


class Task(NamedTuple):
    source: DomainDataset
    target: DomainDataset
    test: DomainDataset | None  # the labelled evaluation dataset, without `trained_samples`
    classes: tuple[str, ...]
    further_sources: tuple[DomainDataset, ...] = ()
    labelled_target: DomainDataset | None = None  # the only target labels used for training
    trained_samples: SampleIdentities | None = None  # the labelled target samples of this run and of its ancestors
    held_out_indices: np.ndarray | None = None  # of a labelled `target` without `trained_samples`; None means all
    table_schema: TableSchema | None = None  # if the source is a table

    @property
    def sources(self) -> tuple[DomainDataset, ...]:
        return self.source, *self.further_sources

    def list_datasets(self) -> list[DomainDataset]:
        datasets = (self.source, self.target, self.test, *self.further_sources, self.labelled_target)
        return [dataset for dataset in datasets if dataset is not None]

    def map_datasets(self, function: Callable[[DomainDataset], DomainDataset]) -> "Task":
        results: dict[Any, Any] = {dataset: function(dataset) for dataset in dict.fromkeys(self.list_datasets())}
        return self._replace(
            source=results[self.source],
            target=results[self.target],
            test=results.get(self.test),
            further_sources=tuple(results[dataset] for dataset in self.further_sources),
            labelled_target=results.get(self.labelled_target),
        )

    def sample_held_out_target(self, count: int) -> DomainDataset:
        """Return up to `count` target samples that did not train with their labels, for model selection."""
        if (indices := self.held_out_indices) is not None and not len(indices):
            raise UserError(
                f"cannot select by target_labels: every sample of target={self.target.name} is in labelled_target"
            )
        return (self.target if indices is None else self.target.subset(indices)).sample(count)


def open_task(
    source: Data,
    target: Data,
    target_test: Data | None,
    data_root: DataRoot,
    skip_bad: bool = False,
    classes: Sequence[str] | None = None,
    further_sources: Sequence[Data] | None = None,
    class_ids: Sequence[str] = (),
    table_schema: TableSchema | None = None,
) -> Task:
    """Open and scan the sources and the target of a run. The sources alone determine its classes.

    Args:
        source: The labelled source domain.
        target: The target domain, whose labels are optional.
        target_test: The evaluation dataset. By default, a named target's test split or else the labelled target.
        data_root: The directory for named datasets, and the fallback for relative paths.
        skip_bad: Drop unreadable files instead of raising UserError.
        classes: The classes of a stored run on this data. They are kept, and the layout checks are skipped.
        further_sources: Additional labelled source domains.
        class_ids: The stored run's id for each of `classes`, if it has any.
        table_schema: The stored run's schema, if its source was a table.
    """
    root, stored_classes = expand_path(data_root), tuple(classes or ())
    source_data = [reading.resolve_data(data, root, table_schema) for data in (source, *(further_sources or ()))]
    if not stored_classes:
        source_data, table_schema = reading.fit_table_schema(source_data)
    target_data = [reading.resolve_data(data, root, table_schema) for data in (target, target_test) if data is not None]
    if target_test is None and isinstance(target_data[0], str) and target_data[0] in DATASET_REGISTRY:
        target_data.append(target_data[0])
    for manifest in filter(None, map(reading.get_manifest, source_data)):
        if (heading := manifests.get_label_heading(*manifest)) and not heading.isdigit():
            target_data = [reading.select_label_column(data, heading) for data in target_data]

    unaligned_sources = [reading.read_source(data, root, stored_classes) for data in source_data]
    sources = _align_sources(unaligned_sources, stored_classes, tuple(class_ids))
    run_classes, run_class_ids = sources[0].classes or (), sources[0].class_ids
    for data, dataset in zip(source_data, unaligned_sources, strict=True):
        reading.check_class_count(data, dataset, run_classes)
    targets = [reading.read_dataset(target_data[0], root, "train", "optional")]
    for data, dataset in zip(source_data, unaligned_sources, strict=True) if not stored_classes else ():
        reading.check_class_directories(data, dataset, target_data[0], targets[0])
    has_torch_source = any(map(reading.is_torch_dataset, source_data))
    targets[0] = reading.drop_spurious_labels(target_data[0], targets[0], sources[0], has_torch_source)
    if len(sources) > 1 and any(dataset.class_ids for dataset in unaligned_sources):
        targets[0] = reading.drop_ambiguous_ids(targets[0], sources[0])
    targets += [reading.read_test(data, root, run_classes) for data in target_data[1:]]
    for index, (data, dataset) in enumerate(zip(target_data, targets, strict=True)):
        if not stored_classes:
            _check_distinct_manifests(source_data, sources, data, dataset)
        prefer_names = has_torch_source or reading.is_torch_dataset(data)
        if should_match_by_id(dataset, run_classes, run_class_ids, prefer_names) and (
            run_classes not in (run_class_ids, dataset.classes)
        ):
            log.warning("the source and %s have their classes matched by number, for evaluation", dataset.name)
        targets[index] = _align_dataset(dataset, run_classes, run_class_ids, prefer_names)

    datasets = scan_datasets([*sources, *targets], skip_bad)
    test = None if datasets[-1].labels is None else datasets[-1]
    task = Task(datasets[0], datasets[len(sources)], test, run_classes, tuple(datasets[1 : len(sources)]))
    task = task._replace(table_schema=table_schema)
    return apply_stored_classes(task, stored_classes) if stored_classes else task


def open_target(
    target: Data,
    target_test: Data | None,
    data_root: DataRoot,
    skip_bad: bool,
    classes: Sequence[str],
    class_ids: Sequence[str],
    table_schema: TableSchema | None = None,
) -> Task:
    """Open a task without its source, for a stored run with `classes` and `class_ids`.

    The task's `source` is a placeholder with the target's samples and no labels. See `open_task` for the other
    arguments.
    """
    root = expand_path(data_root)
    resolved = reading.resolve_data(target, root, table_schema)
    dataset = reading.read_dataset(resolved, root, "train", "optional")
    source = dataclasses.replace(dataset, labels=None, classes=tuple(classes), class_ids=tuple(class_ids) or None)
    dataset = reading.drop_ambiguous_ids(reading.drop_spurious_labels(resolved, dataset, source), source)
    dataset = _align_dataset(dataset, tuple(classes), source.class_ids, reading.is_torch_dataset(resolved))
    (dataset,) = scan_datasets([dataset], skip_bad)
    test = None if dataset.labels is None else dataset
    if target_test is not None or (isinstance(resolved, str) and resolved in DATASET_REGISTRY):
        test_data = target if target_test is None else target_test
        test = open_labelled(test_data, root, classes, skip_bad, class_ids, table_schema=table_schema)
    return Task(
        dataclasses.replace(source, images=dataset.images), dataset, test, tuple(classes), table_schema=table_schema
    )


def add_labelled_target(task: Task, data: Data, data_root: DataRoot, skip_bad: bool, is_stored: bool) -> Task:
    """Return `task` with `data` as its labelled target.

    `is_stored` means that a stored run trained on `data`, possibly with other class names matched by id.
    """
    root = expand_path(data_root)
    resolved = reading.resolve_data(data, root, task.table_schema)
    dataset = reading.read_labelled(resolved, root, "train", "the labelled target")
    prefer_names = not is_stored or reading.is_torch_dataset(resolved)
    dataset = _align_dataset(dataset, task.classes, task.source.class_ids, prefer_names)
    return task._replace(labelled_target=scan_datasets([dataset], skip_bad)[0])


def exclude_trained_samples(task: Task, trained_samples: SampleIdentities | None) -> Task:
    """Exclude the task's labelled target and a stored run's `trained_samples` from evaluation and model selection."""
    if task.labelled_target is not None:
        trained_samples = add_identities(trained_samples, task.labelled_target)
    if trained_samples is None:
        return task
    target, test = task.target, task.test
    indices = None if target.labels is None else np.flatnonzero(~match_samples(target, trained_samples))
    if test is target and indices is not None:
        test = target if len(indices) == len(target) else target.subset(indices)
    elif test is not None:
        test = exclude_samples(test, trained_samples)
    return task._replace(test=test or None, trained_samples=trained_samples, held_out_indices=indices)


def _align_sources(
    sources: list[DomainDataset], stored_classes: ClassNames, stored_ids: ClassNames
) -> list[DomainDataset]:
    """Return `sources` with common classes and class ids: their union, or those of a stored run."""
    if len(sources) == 1:
        return sources
    classes, class_ids = (stored_classes, stored_ids or None) if stored_classes else compute_class_union(sources)
    # A stored run may have matched sources without a common class name by id.
    aligned = [_align_dataset(source, classes, class_ids, prefer_names=not stored_classes) for source in sources]
    if not stored_classes:
        warn_about_partial_classes(aligned)
    elif classes == sources[0].class_ids:  # it stored only the ids, but a target may need the names
        classes = sources[0].classes or ()
    return [dataclasses.replace(source, classes=classes, class_ids=class_ids) for source in aligned]


def _check_distinct_manifests(
    source_data: list[ResolvedData], sources: list[DomainDataset], data: ResolvedData, dataset: DomainDataset
) -> None:
    manifest = reading.get_manifest(data)
    for source_manifest, source in zip(map(reading.get_manifest, source_data), sources, strict=True):
        if manifest and source_manifest and manifest.path != source_manifest.path:
            manifest_roots.check_distinct_files(source, dataset, manifest)


def apply_stored_classes(task: Task, classes: Sequence[str]) -> Task:
    """Return `task` relabelled to a stored run's `classes`.

    They must be a permutation of the task's normalised class names ("123" equals "00123") or of the source's ids.
    """
    classes = tuple(classes)
    if classes == task.classes:
        return task
    label_maps = [find_class_indices(names, classes) for names in (task.classes, task.source.class_ids or ())]
    label_maps = [label_map for label_map in label_maps if sorted(label_map) == list(range(len(classes)))]
    if not label_maps:
        raise UserError(
            f"the classes of {task.source.name} ({format_names(task.classes)}) "
            f"are not those that the run was trained on ({format_names(classes)})"
        )
    label_map = min(label_maps, key=lambda label_map: list(label_map) != sorted(label_map))  # prefer the identity

    def remap_labels(dataset: DomainDataset) -> DomainDataset:
        if dataset.labels is None:
            return dataset
        class_ids = dataset.class_ids and tuple(dataset.class_ids[i] for i in np.argsort(label_map))
        return dataset.with_labels(label_map[dataset.labels], classes, class_ids)

    return task.map_datasets(remap_labels)._replace(classes=classes)


def open_labelled(
    data: Data,
    data_root: DataRoot,
    classes: Sequence[str],
    skip_bad: bool = False,
    class_ids: Sequence[str] | None = None,
    split: str = "test",
    table_schema: TableSchema | None = None,
) -> DomainDataset:
    """Open `data` for evaluation, with labels that index `classes`.

    A dataset name selects its `split`. `class_ids` are the source's class ids, if known.
    """
    root, classes, class_ids = expand_path(data_root), tuple(classes), tuple(class_ids or ())
    resolved = reading.resolve_data(data, root, table_schema)
    dataset = reading.read_test(resolved, root, classes, split)
    return scan_datasets([_align_dataset(dataset, classes, class_ids, reading.is_torch_dataset(resolved))], skip_bad)[0]


def open_unlabelled(
    data: Data, data_root: DataRoot, skip_bad: bool = False, table_schema: TableSchema | None = None
) -> DomainDataset:
    """Open `data`, which may also be a single image file, for prediction. Labels are ignored."""
    root = expand_path(data_root)
    dataset = reading.read_dataset(reading.resolve_data(data, root, table_schema), root, "test", "ignored")
    return scan_datasets([dataset.without_labels()], skip_bad)[0]


def get_absolute_name(dataset: DomainDataset) -> str:
    """Return a DATA string that reopens `dataset` from any working directory."""
    return dataset.name if dataset.name in DATASET_NAMES else location.make_absolute(dataset.name)


def _align_dataset(
    dataset: DomainDataset, classes: ClassNames, class_ids: ClassNames | None, prefer_names: bool
) -> DomainDataset:
    """Return `dataset` with labels that index `classes`. The other arguments are as for `should_match_by_id`."""
    if not (class_ids and should_match_by_id(dataset, classes, class_ids, prefer_names)):
        return align_labels(dataset, classes)
    dataset = align_labels(use_class_ids(dataset), class_ids)
    assert dataset.labels is not None
    return dataset.with_labels(dataset.labels, classes)
