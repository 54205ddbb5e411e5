"""Fits a `TableSchema` to the source's tables, and converts tables to feature vectors with it.

No stored value identifies a row: a category needs `MIN_GROUP_SIZE` rows, and fill values are rounded means.
"""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fastda.errors import UserError
from fastda.memory import check_memory
from fastda.pipelines.datasets.arrays import check_float32_range
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.classes import format_names
from fastda.pipelines.datasets.moments import MAX_FIT_SAMPLES, MIN_GROUP_SIZE, compute_robust_moments, round_mean
from fastda.pipelines.tables import cells, labels
from fastda.pipelines.tables.detection import is_date_heading, is_id_heading
from fastda.pipelines.tables.schema import TableSchema
from fastda.pipelines.tables.table import Table

MAX_CATEGORIES = 100  # per column; the most frequent ones
_ID_REASON, _EXCLUDED_REASON, _EMPTY_REASON = "an id", "excluded", f"under {MIN_GROUP_SIZE} values"
log = logging.getLogger("fastda")


def fit_schema(tables: Sequence[Table]) -> TableSchema:
    """Return the schema of the source `tables`. The first one determines the columns and their types."""
    first = tables[0]
    if (source_labels := labels.find_labels(first, None)) is None:
        raise _create_missing_label_error(first)
    label = None if source_labels.name is None else str(source_labels.name)
    columns = [column for column in first.frame.columns if column != label]
    ignored = dict.fromkeys(first.get_option_columns("ignore"), _EXCLUDED_REASON)
    for column in labels.list_label_columns(first):
        if column != label and labels.are_equivalent(source_labels, first.frame[column]):
            ignored[column] = "a copy of the labels"
    types, dtypes = dict.fromkeys(first.get_option_columns("categorical"), "category"), first.frame.dtypes.to_dict()
    for column in columns:
        if column in types or column in ignored:
            continue
        if first.is_named and is_id_heading(column):
            ignored[column] = _ID_REASON
        elif is_date_heading(column):  # a spreadsheet may save dates as numbers
            ignored[column] = "dates"
        elif cells.has_numeric_dtype(dtypes[column]):
            types[column] = "number"
        elif (column_type := cells.infer_column_type(first.frame[column])) == "date":
            ignored[column] = "dates"
        else:
            types[column] = column_type
    used = [column for column in columns if column in types and column not in ignored]
    schema = TableSchema(
        columns=columns,
        is_named=first.is_named,
        label=label,
        numbers={column: 0.0 for column in used if types[column] == "number"},
        indicators=[],
        categories={column: [] for column in used if types[column] == "category"},
        ignored=ignored,
    )
    matches = [(table, _match_columns(table, schema)) for table in tables]
    _fit_numbers(schema, matches)
    _fit_categories(schema, matches)
    reasons = {name: reason for name, reason in ignored.items() if reason not in (_ID_REASON, _EXCLUDED_REASON)}
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name in reasons if reasons[name] == reason and not is_id_heading(name)]
        log.warning("%s: ignoring %s (%s)", first.name, format_names(names, 8), reason)
    if not (schema["numbers"] or schema["categories"]):
        raise UserError(
            f"{first.name} has no usable feature column among {format_names(columns, 8)}; "
            "if it lists images, append ::format=images to its path"
        )
    return schema


def _fit_numbers(schema: TableSchema, matches: list[tuple[Table, dict[str, str]]]) -> None:
    """Set the fill values and the indicators of `schema`, and ignore numeric columns that are ids or empty."""
    names = list(schema["numbers"])
    parts = [_read_finite_numbers(table, [columns[name] for name in names]) for table, columns in matches]
    for index, name in enumerate(names):
        column = np.concatenate([part[:, index] for part in parts])
        values = column[~np.isnan(column)]
        is_empty = len(values) < min(MIN_GROUP_SIZE, len(column))
        if is_empty or (schema["is_named"] and _are_serial_numbers(parts[0][:, index])):
            schema["ignored"][name] = _EMPTY_REASON if is_empty else "serial numbers"
            del schema["numbers"][name]
            continue
        sample = values[:: len(values) // MAX_FIT_SAMPLES + 1, None]
        schema["numbers"][name] = float(round_mean(*compute_robust_moments(sample)))
        if len(column) - len(values) >= MIN_GROUP_SIZE:
            schema["indicators"].append(name)


def _are_serial_numbers(values: np.ndarray) -> bool:
    """Return whether `values` are distinct integers in a range where random ones would collide at least 10 times."""
    if (values % 1 != 0).any() or 20 * np.ptp(values) >= len(values) ** 2:
        return False
    return len(np.unique(values)) == len(values) > 1


def _fit_categories(schema: TableSchema, matches: list[tuple[Table, dict[str, str]]]) -> None:
    for name in list(schema["categories"]):
        values = pd.concat([cells.read_categories(table.frame[columns[name]]) for table, columns in matches])
        counts = values.value_counts().sort_index().nlargest(MAX_CATEGORIES)
        schema["categories"][name] = sorted(counts.index[counts >= MIN_GROUP_SIZE])
        if not any(schema["categories"][name]):
            schema["ignored"][name] = f"text in which no value occurs {MIN_GROUP_SIZE} times"
            del schema["categories"][name]
        elif 2 * (coverage := values.isin(schema["categories"][name]).mean()) < 1:  # such as numbers with a unit
            message = "%s: the column %r is text, and its frequent values, such as %r, cover only %.0f%% of the rows"
            log.warning(message, matches[0][0].name, name, schema["categories"][name][-1], 100 * coverage)


def convert_table(table: Table, schema: TableSchema | None, label_mode: str) -> DomainDataset:
    """Return the feature vectors of `table` and, unless `label_mode` is "ignored", any labels.

    `schema` is None for a run whose source was not a table. The columns must then be numbers, and are taken in order.
    """
    table_labels = None if schema and label_mode == "ignored" else labels.find_labels(table, schema)
    if table_labels is None and label_mode == "needed":
        raise _create_missing_label_error(table)
    label_column = None if table_labels is None else table_labels.name
    if schema:
        features = _compute_features(table, schema)
    else:
        excluded = {label_column, *table.get_option_columns("ignore")}
        columns = [name for name in table.frame.columns if name not in excluded and not is_id_heading(name)]
        features = _read_finite_numbers(table, columns)
        for row, column in np.argwhere(np.isnan(features))[:1].tolist():
            position = table.format_position(row, columns[column])
            raise UserError(f"{position}: a value is missing, which requires a run whose source is a table")
    dataset = DomainDataset(table.name, features.astype(np.float32, copy=False))
    if table_labels is None or label_mode == "ignored":
        return dataset
    if schema and label_column in _match_columns(table, schema).values():
        raise UserError(f"{table.name}: {label_column!r} cannot contain the labels, because it is a feature column")
    return labels.attach_table_labels(dataset, table, table_labels)


def _compute_features(table: Table, schema: TableSchema) -> np.ndarray:
    columns, names = _match_columns(table, schema), list(schema["numbers"])
    size = len(names) + len(schema["indicators"]) + sum(map(len, schema["categories"].values()))
    check_memory(4 * len(table.frame) * size, f"the vectors of {table.name}", "use fewer rows or columns")
    numbers = _read_finite_numbers(table, [columns[name] for name in names])
    is_missing = np.isnan(numbers)
    np.copyto(numbers, np.array(list(schema["numbers"].values()), numbers.dtype), where=is_missing)
    blocks = [numbers, is_missing[:, pd.Index(names).get_indexer(schema["indicators"])]]
    for name, categories in schema["categories"].items():
        values = cells.read_categories(table.frame[columns[name]])
        blocks.append(pd.Index(categories).get_indexer(values)[:, None] == np.arange(len(categories)))
        if not blocks[-1].any():
            message = "%s: no value of the column %r, such as %r, is a category of the source (%s)"
            log.warning(message, table.name, name, values[0], format_names(categories))
    return np.concatenate(blocks, axis=1, dtype=np.float32)


def _read_finite_numbers(table: Table, columns: list[str]) -> np.ndarray:
    """Like `cells.read_numbers`, but raise UserError for a value that float32 cannot represent."""
    numbers = cells.read_numbers(table, columns)
    for row, column in np.argwhere(np.isinf(numbers))[:1].tolist():
        raise UserError(f"{table.format_position(row, columns[column])}: the value is infinite")
    if numbers.dtype != np.float32:
        check_float32_range(numbers, lambda row, column: table.format_position(row, columns[column]))
    return numbers


def _match_columns(table: Table, schema: TableSchema) -> dict[str, str]:
    """Map each feature column of `schema` to a column of `table`: by name, or by position if either has no names."""
    used = [name for name in schema["columns"] if name not in schema["ignored"]]
    if table.is_named and schema["is_named"]:
        matches = dict(zip(used, table.find_columns(used), strict=True))
        if missing := [name for name, column in matches.items() if column is None]:
            available = format_names(table.frame.columns, 8)
            raise UserError(f"{table.name} lacks the source's columns {format_names(missing, 8)}; it has {available}")
        return {name: column for name, column in matches.items() if column is not None}
    columns = list(table.frame.columns)
    if table.is_named:
        excluded = {*labels.list_label_columns(table), *table.get_option_columns("label")}
        columns = [name for name in columns if name not in excluded and not is_id_heading(name)]
    for names in (schema["columns"], used):
        if len(names) == len(columns):
            return {name: column for name, column in zip(names, columns, strict=True) if name not in schema["ignored"]}
    raise UserError(
        f"{table.name} has {len(columns):,} feature columns, and the source has {len(used):,}; "
        "they are matched by position, because one of the two has no column names"
    )


def _create_missing_label_error(table: Table) -> UserError:
    if not table.is_named:
        return UserError(f"the {table.name} has no labels; pass the pair (X, y)")
    columns = format_names(table.frame.columns, 12)
    return UserError(
        f"{table.name} has no label column among {columns}; its first row must name the columns. Name one 'label', "
        f"or {labels.SELECTION_HINT}. If the file lists images, append ::format=images"
    )
