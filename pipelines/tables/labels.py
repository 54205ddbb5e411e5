"""Finds and reads the label column of a table."""

from pathlib import Path

import numpy as np
import pandas as pd

from fastda.errors import UserError
from fastda.pipelines.datasets import manifests
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.classes import are_class_ids, encode_labels, format_names, suggest_missing_label_fix
from fastda.pipelines.datasets.columns import LABEL_HEADINGS, normalize_heading
from fastda.pipelines.tables.cells import convert_to_text
from fastda.pipelines.tables.schema import TableSchema
from fastda.pipelines.tables.table import Table

SELECTION_HINT = "append ::label=COLUMN to its path, or pass (table, 'COLUMN') or (X, y) in Python"


def find_labels(table: Table, schema: TableSchema | None) -> pd.Series | None:
    """Return the labels of `table`, named after their column, or None. `schema` is the source's, once it is known."""
    if table.labels is not None:
        return table.labels
    if "label" in table.options:
        return next((table.frame[column] for column in table.get_option_columns("label")), None)
    if schema and schema["label"] is not None and (column := table.find_columns([schema["label"]])[0]):
        return table.frame[column]
    features = set(table.find_columns([*schema["numbers"], *schema["categories"]])) if schema else set()
    if not (candidates := [column for column in list_label_columns(table) if column not in features]):
        return None
    labels = table.frame[candidates[0]]
    if normalize_heading(candidates[0]) != "label" and not all(
        are_equivalent(labels, table.frame[column]) for column in candidates[1:]
    ):
        raise UserError(f"{table.name}: any of {format_names(candidates)} may contain the labels; {SELECTION_HINT}")
    return labels


def list_label_columns(table: Table) -> list[str]:
    """Return the columns with a conventional label heading, in order of precedence."""
    headings = {column: normalize_heading(column) for column in table.frame.columns}
    candidates = [column for column, heading in headings.items() if heading in LABEL_HEADINGS]
    return sorted(candidates, key=lambda column: LABEL_HEADINGS.index(headings[column]))


def are_equivalent(first: pd.Series, second: pd.Series) -> bool:
    """Return whether the values of two columns correspond one to one."""
    return np.array_equal(convert_to_text(first).factorize()[0], convert_to_text(second).factorize()[0])


def attach_table_labels(dataset: DomainDataset, table: Table, labels: pd.Series) -> DomainDataset:
    """Return `dataset` with `labels`, which follow the rules of a manifest's. All or none may be missing."""
    codes, cells = convert_to_text(labels).factorize()
    names = [manifests.clean_label(cell, False, Path(table.name), 0) for cell in cells]
    if not any(names):
        return dataset

    def describe_first(code: int) -> str:
        return table.format_position(int((codes == code).argmax()), labels.name or "labels")

    if "" in names:
        marker = cells[code := names.index("")]
        raise UserError(
            f"{describe_first(code)}: no label{f' ({marker!r} means none)' if marker else ''}, "
            f"though other rows have one; {suggest_missing_label_fix(marker)}"
        )
    for code, name in enumerate(names):
        if name.endswith(".") and name[:-1] in names:
            raise UserError(f"{describe_first(code)}: {name!r} and {name[:-1]!r} both occur; use one spelling")
    if are_class_ids(names):
        names = list(map(manifests.canonicalize_ids(names, Path(table.name)).__getitem__, names))
    elif pd.to_numeric(pd.Series(names).str.replace(",", "."), errors="coerce").notna().all():
        code = next(code for code, name in enumerate(names) if not are_class_ids([name]))
        raise UserError(f"{describe_first(code)}: labels must be integers or names, not {names[code]}")
    indices, classes = encode_labels(names)
    return dataset.with_labels(indices[codes], classes, classes if are_class_ids(classes) else None)
