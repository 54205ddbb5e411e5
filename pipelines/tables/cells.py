"""Interprets the cells of a table as numbers, categories or dates."""

import numpy as np
import pandas as pd

from fastda.errors import UserError
from fastda.pipelines.datasets.classes import get_merge_key
from fastda.pipelines.tables.table import Table

_MISSING = r"(?i)|nan|#?n/?a|<na>|null|none|\\N|[-?.\x{2013}\x{2014}]|#[\w/]+[!?]"
_BOOLEAN = r"(?i)true|false"
_EXPONENT = r"(?:[eE][+-]?\d+)?"
# By decimal separator. The other separator, a space or an apostrophe may group thousands.
_NUMBER = {
    decimal: rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+){_EXPONENT}"
    for decimal, group in (".,", ",.")
}
# A number in any notation, also with symbols around it, such as "12%", "$1,200" and "<5".
_NUMBER_LIKE = rf"[^\pL\d]*\d[\d.,' ]*{_EXPONENT}[^\pL\d]*|[+-]?(?i:inf(?:inity)?)"
_DATE = r"(?:\d{4}[-./]\d\d?[-./]\d\d?|\d\d?[-./]\d\d?[-./]\d\d(?:\d\d)?)(?:[T ].*)?|\d\d?:\d\d(?::[\d.]+)?"


def has_numeric_dtype(dtype: object) -> bool:
    return pd.api.types.is_numeric_dtype(dtype) and not pd.api.types.is_complex_dtype(dtype)


def convert_to_text(column: pd.Series) -> pd.Series:
    """Return `column` as stripped text, with "" for a null."""
    return column.astype("str").fillna("").str.strip()


def _normalize_text(column: pd.Series) -> pd.Series:
    """Like `convert_to_text`, but with ASCII spaces and signs, and with "" for every missing-value marker."""
    text = convert_to_text(column).str.replace("[\u00a0\u202f]", " ", regex=True).str.replace("\u2212", "-")
    return text.mask(text.str.fullmatch(_MISSING), "")


def infer_column_type(column: pd.Series) -> str:
    """Return "number", "date" or "category". Text has the type of most of its cells."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    if has_numeric_dtype(column.dtype):
        return "number"
    text = _normalize_text(column)
    text = text[text != ""]
    if column.dtype.kind in "mM" or 2 * text.str.fullmatch(_DATE).sum() > len(text):
        return "date"
    return "number" if 2 * text.str.fullmatch(f"{_NUMBER_LIKE}|(?:{_BOOLEAN})").sum() >= len(text) else "category"


def read_categories(column: pd.Series) -> pd.Series:
    """Return the normalised value of each cell: "Red" equals "red", "1.0" equals "1", and a missing value is ""."""
    codes, values = _normalize_text(column).factorize()
    return pd.Series(np.array([str(get_merge_key(value)) for value in values], object)[codes])


def read_numbers(table: Table, columns: list[str]) -> np.ndarray:
    """Return the `columns` of `table` as a new float array [N, len(columns)], with NaN for missing values."""
    frame = table.frame[columns]
    is_text = np.array([not has_numeric_dtype(dtype) for dtype in frame.dtypes], bool)
    if not is_text.any():
        dtype = np.float32 if (frame.dtypes == np.float32).all() else np.float64
        return np.array(frame.to_numpy(dtype, na_value=np.nan), order="C")
    values = np.empty(frame.shape)
    values[:, ~is_text] = frame.loc[:, ~is_text].to_numpy(np.float64, na_value=np.nan)
    values[:, is_text] = _parse_numbers(table, list(frame.columns[is_text]))
    return values


def _parse_numbers(table: Table, columns: list[str]) -> np.ndarray:
    """Parse text `columns`, which have one decimal separator in common."""
    cells = _normalize_text(pd.concat([convert_to_text(table.frame[name]) for name in columns], ignore_index=True))
    if (is_boolean := cells.str.fullmatch(_BOOLEAN)).any():
        cells = cells.mask(is_boolean, (cells.str.len() == len("true")).astype(int).astype("str"))

    def describe_first(mask: pd.Series) -> str:
        column, row = divmod(int(mask.argmax()), len(table.frame))
        return f"{table.format_position(row, columns[column])}: {cells[mask.argmax()]!r}"

    is_valid = {decimal: cells.str.fullmatch(pattern) | (cells == "") for decimal, pattern in _NUMBER.items()}
    if not (decimal := table.options.get("decimal")):
        decimal = max(is_valid, key=lambda separator: is_valid[separator].sum())
        # Between comma delimiters, a point is a decimal point unless other cells contradict that.
        separators = "," if table.delimiter == "," else "[.,]"
        if is_valid["."].all() and is_valid[","].all() and (is_ambiguous := cells.str.contains(separators)).any():
            raise UserError(
                f"{describe_first(is_ambiguous)} may have a decimal or a thousands separator; "
                "append ::decimal=. or ::decimal=, to the path, or convert the DataFrame's column to numbers"
            )
    if not is_valid[decimal].all():
        raise UserError(
            f"{describe_first(~is_valid[decimal])} is not a finite number with the decimal separator {decimal!r}; "
            "write a plain number, or nothing for a missing value. If the source's column has categories, append "
            "::categorical=COLUMN to its path, or give it the dtype 'category'"
        )
    digits = cells.str.replace("[,' ]" if decimal == "." else "[.' ]", "", regex=True).str.replace(",", ".")
    values = digits.mask(digits == "").astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)
    return values.reshape(len(columns), -1).T
