"""`Table`: a DataFrame with unique column names, from a file or from any supported object."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from torch import Tensor

from fastda.errors import UserError
from fastda.pipelines.datasets.classes import find_class_indices, format_names
from fastda.pipelines.datasets.location import Location, join_options
from fastda.pipelines.tables import files
from fastda.pipelines.tables.detection import PARQUET_SUFFIXES, is_pair

MAX_DENSE_VALUES = 2**29  # of a sparse matrix: 2 GiB in float32


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    name: str
    frame: pd.DataFrame  # its index has the line numbers of a text file, and otherwise the row indices
    is_named: bool  # False if the columns are named by their index
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)  # as in a DATA string
    labels: pd.Series | None = None  # the labels, if they were passed separately
    delimiter: str = ","

    def format_position(self, row: int, column: object) -> str:
        """Return the position of the cell at the index `row` of `column`, for a message."""
        return f"{self.name}, {self.frame.index.name or 'row'} {self.frame.index[row]}, column {column!r}"

    def find_columns(self, names: list[str]) -> list[str | None]:
        """Return the column that matches each of `names`, or None. Case and word separators may differ."""
        expected = set(names)
        unmatched = [column for column in self.frame.columns if column not in expected]
        matches = zip(names, find_class_indices(names, unmatched), strict=True)
        return [name if name in self.frame else unmatched[index] if index >= 0 else None for name, index in matches]

    def get_option_columns(self, option: str) -> list[str]:
        """Return the columns that `option` names. Only `label` does not take a comma-separated list."""
        value = self.options.get(option, "")
        names = [value] if option == "label" or value in self.frame else value.split(",")
        columns = self.find_columns(names) if value else []
        if None in columns:
            available = format_names(self.frame.columns, 12)
            raise UserError(f"{self.name} has no column {names[columns.index(None)]!r}; it has {available}")
        return [column for column in columns if column is not None]


def open_table(data: Any) -> Table:
    """Read the file at a `Location`, or wrap an object or a pair for which `detection.is_table_object` holds."""
    if isinstance(data, Location):
        name = join_options(str(data.path), data.options)
        if data.path.suffix.lower() in PARQUET_SUFFIXES:
            return _create_table(name, files.read_parquet(data.path).reset_index(drop=True), data.options)
        frame, delimiter = files.read_csv(data.path)
        return dataclasses.replace(_create_table(name, frame, data.options), delimiter=delimiter)
    samples, labels = data if is_pair(data) else (data, None)
    name, options = type(samples).__name__, {}
    if is_pair(data) and (labels is None or isinstance(labels, str)):
        options, labels = {"label": labels or ""}, None
    table = _create_table(name, _convert_to_frame(samples).reset_index(drop=True), options)
    if labels is None:
        return table
    values = labels.numpy(force=True) if isinstance(labels, Tensor) else np.asarray(labels)
    if values.shape not in ((len(table.frame),), (len(table.frame), 1)):
        raise UserError(f"{name} has {len(table.frame):,} rows, and its labels have the shape {list(values.shape)}")
    heading = getattr(labels, "name", None)
    series = pd.Series(values.ravel(), name=heading if isinstance(heading, str) and table.is_named else None)
    return dataclasses.replace(table, labels=series)


def check_dense_size(shape: tuple[int, int]) -> None:
    """Raise UserError if a sparse matrix of `shape` exceeds `MAX_DENSE_VALUES`."""
    if shape[0] * shape[1] > MAX_DENSE_VALUES:
        raise UserError(
            f"a sparse matrix is converted to a dense one, which is limited to {MAX_DENSE_VALUES:,} values (2 GiB), "
            f"and this one has {shape[0]:,} rows by {shape[1]:,} columns; reduce its columns first, for example with "
            "sklearn.decomposition.TruncatedSVD"
        )


def _convert_to_frame(samples: Any) -> pd.DataFrame:
    if sparse.issparse(samples):
        check_dense_size(samples.shape)
        samples = samples.astype(np.float32).toarray()
    if isinstance(samples, Tensor):
        samples = (samples if samples.element_size() > 2 else samples.float()).numpy(force=True)
    if isinstance(samples, pd.DataFrame):
        check_dense_size((len(samples), sum(isinstance(dtype, pd.SparseDtype) for dtype in samples.dtypes)))
        return samples
    return samples.to_pandas() if hasattr(samples, "to_pandas") else pd.DataFrame(np.asarray(samples), copy=False)


def _create_table(name: str, frame: pd.DataFrame, options: Mapping[str, str]) -> Table:
    if not frame.size:
        raise UserError(f"{name} is empty: it has {len(frame):,} rows and {len(frame.columns):,} columns")
    is_named = not frame.columns.equals(pd.RangeIndex(len(frame.columns)))
    headings = [" ".join(str(heading).split()) or f"Unnamed: {index}" for index, heading in enumerate(frame.columns)]
    frame = frame.set_axis(headings, axis="columns")
    if frame.columns.has_duplicates:
        duplicate = frame.columns[frame.columns.duplicated()][0]
        raise UserError(f"{name} has several columns named {duplicate!r}; its header must name each column once")
    for heading in frame.columns[frame.dtypes == np.dtype(object)]:
        if isinstance(frame[heading].iloc[0], np.ndarray | list):
            frame = pd.concat([frame.drop(columns=heading), _expand_vectors(name, frame[heading])], axis="columns")
    return Table(name, frame, is_named, options)


def _expand_vectors(name: str, column: pd.Series) -> pd.DataFrame:
    """Return the columns NAME[0], NAME[1], ... for a `column` of vectors, such as embeddings."""
    try:
        vectors = np.stack(column.tolist()).reshape(len(column), -1)
    except ValueError:
        raise UserError(f"{name}, column {column.name!r}: its lists differ in length; drop the column") from None
    return pd.DataFrame(vectors, column.index, [f"{column.name}[{index}]" for index in range(vectors.shape[1])])
