"""Reads and extends the annotation file, a CSV with the columns `number, path, label`."""

import codecs
import csv
import io
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fastda.errors import UserError, create_unknown_name_error
from fastda.pipelines.datasets import columns, manifests
from fastda.pipelines.datasets.classes import are_class_ids, normalize_class_name
from fastda.storage.atomic_write import escape_csv_formula, open_atomic

HEADER = ("number", "path", "label")
NO_CLASS_LABELS = ("none", "other", "unknown")  # unless a class has that name
_DEFAULT_LAYOUT = columns.Layout(1, ",", list(HEADER), len(HEADER), 1, 2)


class Entry(NamedTuple):
    line: int
    path: str
    label: int | None  # class index, -1 for an image of no class, or None if the cell is blank


def read_entries(path: Path, classes: Sequence[str], class_ids: Sequence[str]) -> tuple[list[Entry], columns.Layout]:
    """Parse `path` in any format that a manifest may have. `class_ids` are accepted as aliases of `classes`."""
    by_normalized_name = dict.fromkeys(map(normalize_class_name, NO_CLASS_LABELS), -1)
    for names in (() if are_class_ids(classes) else class_ids, classes):
        by_normalized_name |= {normalize_class_name(name): label for label, name in enumerate(names)}
    by_exact_name = {name: label for label, name in enumerate(classes)}

    def parse_label(cell: str, line: int) -> int | None:
        for text in (cell, cleaned := manifests.clean_label(cell, False, path, line)):
            if text in by_exact_name or normalize_class_name(text) in by_normalized_name:
                return by_exact_name[text] if text in by_exact_name else by_normalized_name[normalize_class_name(text)]
        if cleaned in ("", "?"):
            return None
        hint = "Write none for an image of no class."
        raise UserError(f"{path}, line {line}: {create_unknown_name_error('class', cleaned, classes)} {hint}")

    with manifests.open_manifest(path) as file:
        lines = file.readlines()
    layout = columns.find_layout(path, lines, {"path": "path", "label": "label"}, "needed")
    cells = manifests.iterate_entries(path, itertools.islice(lines, layout.start, None), layout)
    return [Entry(line, image_path, parse_label(cell, line)) for line, image_path, cell in cells], layout


def append_rows(path: Path, layout: columns.Layout | None, images: Iterable[tuple[int, str]]) -> None:
    """Append a row per (number, path) in `images`, preserving existing bytes. If `layout` is None, create the file."""
    existing, layout = path.read_bytes() if layout else b"", layout or _DEFAULT_LAYOUT
    if existing and not os.access(path, os.W_OK):
        raise UserError(f"{path} is read-only, so no images can be added to it")
    line_ending = "\r\n" if b"\r\n" in existing or not existing else "\n"
    text, headings = io.StringIO(), [heading.lower() for heading in layout.header]
    writer = csv.writer(text, delimiter=layout.delimiter or " ", lineterminator=line_ending)
    if not existing:
        writer.writerow(HEADER)
    elif not existing.endswith((b"\n", b"\r")):
        text.write(line_ending)
    for number, image in images:
        cells = [str(number) if heading == "number" else "" for heading in headings]
        cells[layout.path] = escape_csv_formula(image, "./")
        writer.writerow(cells)
    content = existing + text.getvalue().encode(errors="replace")
    if not content.isascii() and not content.startswith(codecs.BOM_UTF8):
        content = codecs.BOM_UTF8 + content  # Excel needs the BOM to detect UTF-8
    with open_atomic(path) as file:
        file.write(content)
