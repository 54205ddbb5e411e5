"""Resolves and reads one DATA argument as a source, target or test dataset."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from torch.utils.data import Dataset, StackDataset

from fastda.errors import UserError, create_unknown_name_error
from fastda.pipelines.datasets import arrays, directories, hugging_face, location, manifest_roots, manifests
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.datasets.classes import (
    ClassNames,
    are_class_ids,
    are_unmatched_ids,
    find_class_indices,
    format_names,
    have_common_class,
    merge_spellings,
    normalize_class_name,
    should_match_by_id,
)
from fastda.pipelines.datasets.formats import is_image_file
from fastda.pipelines.datasets.labels import iterate_image_folder_paths
from fastda.pipelines.datasets.location import Location
from fastda.pipelines.datasets.named import DATASET_NAMES, find_dataset_name, read_named_dataset
from fastda.pipelines.tables import detection
from fastda.pipelines.tables.schema import TableSchema

if TYPE_CHECKING:
    from fastda.pipelines.tables.table import Table


class Matrix(Protocol):
    """An array, a sparse matrix or a data frame."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class TableData(NamedTuple):
    table: "Table"
    schema: TableSchema | None  # None if the run's source is not a table, or until `fit_table_schema`


class PositionalData(NamedTuple):
    """Vectors that are not a table, in a run whose source is one. Their columns are matched by position."""

    data: "ResolvedData"
    schema: TableSchema


Data = str | os.PathLike[str] | Dataset[Any] | Matrix | tuple[Matrix, Any]
ResolvedData = str | Location | Dataset[Any] | TableData | PositionalData  # a str is an entry of DATASET_NAMES
_PLACEHOLDER_LABELS = ("unlabeled", "unlabelled", "unknown", "none", "?")
log = logging.getLogger("fastda")


def resolve_data(data: Data, root: Path, schema: TableSchema | None = None) -> ResolvedData:
    """Resolve `data`, and read it if it is a table. `schema` is that of the run's source, if that is a table."""
    resolved = _resolve_path(data, root) if isinstance(data, str | os.PathLike) else _convert_object(data)
    if manifest := get_manifest(resolved):
        is_table = bool(schema) or detection.is_table_file(manifest, _list_roots(manifest, root))
    else:
        is_matrix = bool(schema) and len(getattr(resolved, "shape", ())) == 2
        is_table = is_matrix or detection.is_table_object(resolved)
    if not is_table:
        return PositionalData(resolved, schema) if schema else resolved
    from fastda.pipelines.tables.table import open_table

    return TableData(open_table(resolved), schema)


def fit_table_schema(sources: list[ResolvedData]) -> tuple[list[ResolvedData], TableSchema | None]:
    """Return `sources` with the schema that fits them, and that schema. It is None unless the first is a table."""
    if not isinstance(sources[0], TableData):
        return sources, None
    from fastda.pipelines.tables.preparation import fit_schema

    schema = fit_schema([source.table for source in sources if isinstance(source, TableData)])
    return [
        TableData(source.table, schema) if isinstance(source, TableData) else PositionalData(source, schema)
        for source in sources
    ], schema


def _convert_object(data: Any) -> Any:
    """Return a Hugging Face dataset or a pair (images, labels) as a Dataset or a DataFrame, and other `data` as is."""
    if hugging_face.is_hugging_face_dataset(data):
        return hugging_face.convert_hugging_face_dataset(data)
    if hasattr(data, "iloc") and data.ndim == 1:
        raise UserError("a Series is not a table; pass a DataFrame, such as frame.iloc[[0]] for one row")
    if not detection.is_pair(data) or detection.is_table_object(data):
        return data
    images, labels = data
    if labels is not None and len(labels) != len(images):
        raise UserError(f"the pair (X, y) has {len(images):,} images and {len(labels):,} labels")
    return images if labels is None else StackDataset(images, np.asarray(labels))  # type: ignore[arg-type]


def _list_roots(manifest: Location, root: Path) -> list[Path]:
    path, options = manifest
    return [Path(options["root"])] if "root" in options else manifest_roots.list_candidate_roots(path, root)


def _resolve_path(data: str | os.PathLike[str], root: Path) -> str | Location:
    """A dataset name takes precedence over a directory, unless it is written as ./mnist or as a Path."""
    if isinstance(data, str) and data in DATASET_NAMES:
        return data
    text = os.fspath(data)
    if resolved := location.resolve_location(text, root) or find_dataset_name(text):
        return resolved
    if os.sep in text or "." in text:
        hint = "; an option is written ::NAME=VALUE" if "::" in location.split_options(text)[0] else ""
        raise UserError(
            f"{location.split_options(text)[0]} does not exist in the working directory or under data_root={root}{hint}"
        )
    raise UserError(f"{create_unknown_name_error('dataset', text, DATASET_NAMES)} No such file or directory exists.")


def is_torch_dataset(data: ResolvedData) -> bool:
    if isinstance(data, PositionalData):
        return is_torch_dataset(data.data)
    return not isinstance(data, str | Location | TableData)


def _is_directory(data: ResolvedData) -> bool:
    return isinstance(data, Location) and data.path.is_dir()


def get_manifest(data: ResolvedData) -> Location | None:
    """Return `data` if it is a manifest, which is any file other than an .npz or an image, and otherwise None."""
    if not isinstance(data, Location) or data.path.is_dir():
        return None
    return None if data.path.suffix.lower() == ".npz" or is_image_file(data.path) else data


def select_label_column(data: ResolvedData, heading: str) -> ResolvedData:
    """Select a manifest's label column by the source's `heading`, as an option that `evaluate` can reuse."""
    manifest = get_manifest(data)
    return Location(manifest.path, manifests.add_label_option(*manifest, heading)) if manifest else data


def read_dataset(data: ResolvedData, root: Path, split: str, label_mode: str) -> DomainDataset:
    """Read `data` with the reader for its type. `label_mode` is "ignored", "optional" or "needed"."""
    if isinstance(data, str):
        return read_named_dataset(data, root, split)
    if isinstance(data, TableData | PositionalData):
        return _read_table(data, root, split, label_mode)
    if not isinstance(data, Location):
        return arrays.read_torch_dataset(data, label_mode != "ignored")
    path, options = data
    name = location.join_options(f"./{path}" if os.fspath(path) in DATASET_NAMES else os.fspath(path), options)
    if path.is_dir():
        return directories.read_directory(path, name, int(options.get("level", 0)))
    if get_manifest(data):
        try:
            return manifests.read_manifest(path, name, _list_roots(data, root), label_mode, options)
        except UserError as error:
            layout = detection.find_text_layout(manifests.read_head(path))
            if options.keys() - {"label"} or not layout or len(layout.header) < 3:
                raise
            raise UserError(f"{error}. If it is a table of features, append ::format=table to its path") from None
    if options:
        raise UserError(f"{name}: only a manifest or a directory takes options")
    if path.suffix.lower() == ".npz":
        return arrays.read_npz(path, name, label_mode != "ignored")
    return DomainDataset(name, FileList.pack("", [name]))


def _read_table(data: TableData | PositionalData, root: Path, split: str, label_mode: str) -> DomainDataset:
    from fastda.pipelines.tables.preparation import convert_table
    from fastda.pipelines.tables.table import open_table

    if isinstance(data, TableData):
        return convert_table(data.table, data.schema, label_mode)
    if not (dataset := read_dataset(data.data, root, split, label_mode)).vector_size:
        raise UserError(f"input types differ: the source is a table, and {dataset.name} contains images")
    table = dataclasses.replace(open_table(dataset.array), name=dataset.name)
    return dataclasses.replace(dataset, images=convert_table(table, data.schema, "ignored").images)


def read_source(data: ResolvedData, root: Path, stored_classes: ClassNames) -> DomainDataset:
    source = read_labelled(data, root, "train", "the source")
    assert source.labels is not None and source.classes is not None
    has_index_classes = stored_classes == tuple(map(str, range(len(source.classes)))) and not are_class_ids(
        source.classes
    )
    if has_index_classes and is_torch_dataset(data) and not source.class_ids:
        # A checkpoint may store an ImageFolder's classes as the indices "0", "1", ... instead of their names.
        source = source.with_labels(source.labels, source.classes, stored_classes)
    return source if source.classes == stored_classes else merge_spellings(source)


def check_class_count(data: ResolvedData, source: DomainDataset, run_classes: ClassNames) -> None:
    """Raise if `source` has one class, and either `run_classes` has no other or its subdirectories are those."""
    if len(classes := source.classes or ()) > 1:
        return
    subdirectories = sorted(_build_class_tree(data, source).get(classes[0], set()) - {""})
    if len(run_classes) < 2 or have_common_class(subdirectories, set(run_classes) - set(classes)):
        hint = f". If {format_names(subdirectories)} are the classes, pass their parent directory"
        raise UserError(
            f"source={source.name} has one class, {classes[0]!r}; at least two are required"
            + (hint if subdirectories else "")
        )


def read_test(data: ResolvedData, root: Path, classes: ClassNames, split: str = "test") -> DomainDataset:
    test = read_labelled(data, root, split, "the test set")
    if (find_class_indices(test.classes or (), classes) < 0).any() and (reason := _diagnose_classes(data, test)):
        raise _create_layout_error(data, test, reason)
    return test


def drop_spurious_labels(
    data: ResolvedData, target: DomainDataset, source: DomainDataset, has_torch_source: bool = False
) -> DomainDataset:
    """Return `target`, without its labels if they are non-class directories or one placeholder value."""
    names, classes = target.classes, source.classes or ()
    source_names = classes + (source.class_ids or ())
    reason = None
    if not names or target.labels is None:
        if _is_directory(data) and have_common_class(_build_class_tree(data, target), source_names):
            reason = f"{_find_shallowest_path(target)} is not in a class directory"
    elif len(names) == 1 and len(target) > 1 and _is_placeholder(target, classes):
        reason = f"all its images have the label {(target.class_ids or names)[0]!r}; to evaluate, pass --target-test"
    elif (find_class_indices(names, source_names) < 0).any() and (layout_problem := _diagnose_classes(data, target)):
        reason = f"it {layout_problem}"
    elif not have_common_class(names, source_names) and not should_match_by_id(
        target, classes, source.class_ids, has_torch_source or is_torch_dataset(data)
    ):
        has_names = not target.class_ids or (names != target.class_ids and not are_class_ids(classes))
        if _is_directory(data) or (is_torch_dataset(data) and has_names):
            reason = f"none of its labels ({format_names(names)}) is a source class"
    if reason:
        log.warning("%s is treated as unlabelled: %s", target.name, reason)
    return target.without_labels() if reason else target


def drop_ambiguous_ids(target: DomainDataset, source: DomainDataset) -> DomainDataset:
    """Return `target`, without its labels if they are only ids and `source` has class names but no ids."""
    if source.class_ids or not target.classes or not are_unmatched_ids(target.classes, source.classes or ()):
        return target
    log.warning(
        "%s is treated as unlabelled: its labels are class ids (%s), and the sources define no common numbering; "
        "to evaluate, use class names as labels",
        target.name,
        format_names(target.classes),
    )
    return target.without_labels()


def _is_placeholder(target: DomainDataset, classes: ClassNames) -> bool:
    """Return whether the only class of `target` is a dummy label, such as 0 or "unknown"."""
    name = (target.classes or ("",))[0]
    if have_common_class([name], classes):
        return normalize_class_name(name) == 0
    return (
        normalize_class_name(name) in _PLACEHOLDER_LABELS or normalize_class_name((target.class_ids or (name,))[0]) == 0
    )


def _build_class_tree(data: ResolvedData, dataset: DomainDataset) -> dict[str, set[str]]:
    """Return `directories.build_directory_tree` if the classes come from the default level, and otherwise {}."""
    if isinstance(data, Location):
        uses_default_level = data.path.is_dir() and not data.options and isinstance(dataset.images, FileList)
        return directories.build_directory_tree(dataset.images.iterate_names()) if uses_default_level else {}  # type: ignore[union-attr]
    tree = {} if isinstance(data, str) else directories.build_directory_tree(iterate_image_folder_paths(data))
    return tree if have_common_class(tree, dataset.classes or ()) else {}


def _diagnose_classes(data: ResolvedData, dataset: DomainDataset) -> str | None:
    tree = _build_class_tree(data, dataset)
    return directories.diagnose_class_directories(tree) if len(tree) > 1 else None


def check_class_directories(
    data: ResolvedData, source: DomainDataset, target_data: ResolvedData, target: DomainDataset
) -> None:
    """Raise if the source's directories do not appear to be classes, unless the target's labels confirm them."""
    if reason := _diagnose_classes(data, source):
        has_source_classes = target.classes and (find_class_indices(target.classes, source.classes or ()) >= 0).all()
        if not (has_source_classes and len(target.classes or ()) > 1 and not _diagnose_classes(target_data, target)):
            raise _create_layout_error(data, source, reason)


def _create_layout_error(data: ResolvedData, dataset: DomainDataset, reason: str) -> UserError:
    directory = data.path if isinstance(data, Location) else "DIRECTORY"
    return UserError(
        f"{dataset.name} {reason}; pass the parent of the class directories, or write {directory}::level=2 to take the "
        "classes from the second directory level, or ::level=1 from the first"
    )


def read_labelled(data: ResolvedData, root: Path, split: str, role: str) -> DomainDataset:
    """Read `data`, and raise a UserError that names its `role` if it has no labels."""
    dataset = read_dataset(data, root, split, "needed")
    if dataset.labels is not None:
        return dataset
    if reason := _diagnose_classes(data, dataset):
        raise _create_layout_error(data, dataset, reason)
    if dataset.vector_size:
        raise UserError(f"{role}, {dataset.name}, has no label for its vectors; add labels, or pass the pair (X, y)")
    unlabelled_sample = _find_shallowest_path(dataset) if isinstance(dataset.images, FileList) else "its images"
    raise UserError(
        f"{role}, {dataset.name}, has no label for {unlabelled_sample}; "
        "every image must be in a class directory, or have a label in its manifest, .npz or Dataset"
    )


def _find_shallowest_path(dataset: DomainDataset) -> str:
    return min(map(dataset.get_path, range(len(dataset))), key=lambda path: path.count(os.sep))
