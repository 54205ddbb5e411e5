"""Recognises tables: in-memory objects by their type, and text files by their first lines."""

import collections
import contextlib
import csv
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastda.errors import UserError
from fastda.pipelines.datasets import columns, manifest_roots, manifests
from fastda.pipelines.datasets.location import TABLE_OPTIONS, Location

PARQUET_SUFFIXES = (".parquet", ".pq")
_DELIMITERS = "\t;|,"  # by precedence: a comma may also be a decimal separator
_ID_WORDS = {"id", "uid", "uuid", "guid"}
_DATE_WORDS = {"date", "datetime", "timestamp"}
_INDEX_HEADING = re.compile(r"(unnamed\d*|index|idx|row(number|num|no|names?)?|indexlevel\d+)?")
_IMAGE_HEADING = re.compile(r"(image|img|photo|picture|file)(file)?(path|name|id)?s?|paths?|fname")


class TextLayout(NamedTuple):
    delimiter: str
    header_line: int  # 1-based number of the header's last line
    header: list[str]


def is_pair(data: Any) -> bool:
    """Return whether `data` is (samples, labels), where labels may also be a column name or None."""
    if not (isinstance(data, tuple) and len(data) == 2 and len(getattr(data[0], "shape", ())) >= 2):
        return False
    shape, label_shape = data[0].shape, getattr(data[1], "shape", ())
    return len(label_shape) < 2 or (len(label_shape) == 2 and label_shape[:1] == shape[:1] and label_shape != shape)


def is_table_object(data: Any) -> bool:
    """Return whether `data` is a data frame of pandas, Polars or Arrow, a sparse matrix, or a pair with a matrix."""
    if is_pair(data):
        return len(data[0].shape) == 2
    return np.size(getattr(data, "shape", ())) == 2 and any(hasattr(data, n) for n in ("iloc", "to_pandas", "tocsr"))


def is_id_heading(heading: str) -> bool:
    """Return whether `heading` names an identifier, as "id", "patient_id", "PassengerId" and "Unnamed: 0" do."""
    words = _split_words(heading)
    return bool(_INDEX_HEADING.fullmatch("".join(words)) or _ID_WORDS & {words[0], words[-1]})


def is_date_heading(heading: str) -> bool:
    """Return whether `heading` names a date, as "OrderDate" and "date_of_birth" do, but not "sales_to_date"."""
    words = _split_words(heading)
    return bool(_DATE_WORDS & {*words[:1], *words[-1:]}) and words[-2:] != ["to", "date"]


def _split_words(heading: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower())


def is_table_file(location: Location, roots: Sequence[Path]) -> bool:
    """Return whether the file at `location` is a table, as opposed to a manifest of images under one of `roots`."""
    path, options = location
    if "format" in options:
        return options["format"] == "table"
    if path.suffix.lower() in PARQUET_SUFFIXES or options.keys() & set(TABLE_OPTIONS):
        return True
    head = manifests.read_head(path)
    if options.keys() & {"root", "path"} or any(map(columns.has_image_filename, head)):
        return False
    if not (layout := find_text_layout(head)):
        return False
    headings = [columns.normalize_heading(heading) for heading in layout.header if not is_id_heading(heading)]
    if any(map(_IMAGE_HEADING.fullmatch, headings)) or not set(headings) - set(columns.LABEL_HEADINGS):
        return False
    if len(layout.header) == 2 and len(headings) == 1:  # an id and its label, under any heading
        return False
    return not _lists_existing_files(path, head, roots)


def _lists_existing_files(path: Path, head: list[str], roots: Sequence[Path]) -> bool:
    """Return whether the lines `head`, read as a manifest of ids without extensions, name an image file."""
    add_extension, names = manifest_roots.create_extension_resolver(path), []
    with contextlib.suppress(UserError, csv.Error):  # not a valid manifest
        layout = columns.find_layout(path, head, {}, "ignored")
        names = [name for _, name, _ in manifests.iterate_entries(path, iter(head[layout.start :]), layout)]
    return any(os.path.isfile(root / add_extension(root, name)) for root, name in itertools.product(roots, names))


def find_text_layout(head: list[str]) -> TextLayout | None:
    """Return the delimiter that splits the most of the lines `head` evenly, and the header. None if there is none."""
    candidates = []
    for delimiter in _DELIMITERS:
        reader, rows = csv.reader(head, delimiter=delimiter, skipinitialspace=True), {}
        with contextlib.suppress(csv.Error):
            for row in reader:
                if len(row) > 1 and any(cells := [cell.strip() for cell in row]):
                    rows[reader.line_num] = cells
        for width, row_count in collections.Counter(map(len, rows.values())).most_common(1):
            # Titles and comments above the header fill few cells. A header may lack a trailing delimiter.
            full_rows = {line: row for line, row in rows.items() if len(row) >= width - 1} or rows
            filled_count = max(sum(map(bool, row)) for row in full_rows.values())
            line = next(line for line, row in full_rows.items() if 2 * sum(map(bool, row)) > filled_count)
            candidates.append((row_count, TextLayout(delimiter, line, rows[line])))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
