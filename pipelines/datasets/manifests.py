"""Reads manifest files: `path label` lines or CSV. Labels are class ids, class names or absent."""

import contextlib
import csv
import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from fastda.errors import UserError
from fastda.pipelines.datasets import columns, manifest_roots
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.datasets.classes import (
    are_class_ids,
    encode_labels,
    format_names,
    normalize_class_name,
    parse_class_id,
    suggest_missing_label_fix,
)
from fastda.pipelines.datasets.columns import Layout

# Paths and class names may contain spaces, so a path ends at its image extension or else before a number.
_WHITESPACE_RECORD = re.compile(r'"(.+?)"\s*"?(.*?)"?|(.+\.\w+)()|(.+?)(?:\s+(-?\d+(?:\.0+)?))?')
_EXTENSION_RECORD = re.compile(rf"(.+{columns.EXTENSION_PATTERN})(?:\s+(.*))?", re.IGNORECASE)
# Missing-value markers of pandas, R, databases and spreadsheets.
_MISSING_VALUE = re.compile(r"(?i:nan|-?inf|#?n/a|#\S+[!?]|null)|NA|<NA>|\\N")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_HEAD_LINE_COUNT = 200  # lines used to infer the layout
log = logging.getLogger("fastda")


def read_manifest(
    path: Path, name: str, roots: Sequence[Path], label_mode: str = "needed", options: Mapping[str, str] = {}
) -> DomainDataset:
    """Parse the manifest at `path` and resolve its files against `roots`. `label_mode` and `options` are passed to
    `columns.find_layout`.
    """
    dataset = parse_manifest(path, name, label_mode, options, roots)
    assert isinstance(dataset.images, FileList)
    return dataclasses.replace(dataset, images=manifest_roots.resolve_files(path, dataset.images, roots))


def parse_manifest(
    path: Path, name: str, label_mode: str = "needed", options: Mapping[str, str] = {}, roots: Sequence[Path] = ()
) -> DomainDataset:
    """Parse the manifest at `path` without checking that its files exist. `roots` is as for `iterate_entries`."""
    sample_labels: list[str] = []
    cleaned_labels: dict[str, str] = {}
    first_unlabelled: list[tuple[int, str]] = []

    def iterate_paths(entries: Iterator[tuple[int, str, str]], whitespace_delimited: bool) -> Iterator[str]:
        for line, file, label in entries:
            file = file.replace("\\", "/")
            if _is_system_file(file):
                continue
            if label not in cleaned_labels:
                cleaned_labels[label] = clean_label(label, whitespace_delimited, path, line)
            sample_labels.append(cleaned_labels[label])
            if not sample_labels[-1] and not first_unlabelled:
                first_unlabelled.append((line, label))
            yield os.path.expanduser(file) if file.startswith("~/") else file

    with open_manifest(path) as file:
        head = list(itertools.islice(file, _HEAD_LINE_COUNT))
        layout = columns.find_layout(path, head, options, label_mode)
        entries = iterate_entries(path, itertools.chain(head[layout.start :], file), layout, roots)
        files = FileList.pack("", iterate_paths(entries, layout.delimiter is None))
    if not len(files):
        raise UserError(f"{path} lists no images")
    if not any(sample_labels):
        if label_mode == "optional" and layout.label is None and layout.width > 1 and "label" not in options:
            log.warning("%s is treated as unlabelled; to select a label column, pass %s::label=COLUMN", path, path)
        return DomainDataset(name, files)
    if first_unlabelled:
        line, marker = first_unlabelled[0]
        raise UserError(
            f"{path}, line {line}: no label{f' ({marker!r} means none)' if marker else ''}, "
            f"though other lines have one; {suggest_missing_label_fix(marker)}"
        )
    if not are_class_ids(set(sample_labels)):
        return DomainDataset(name, files, *encode_labels(sample_labels))
    canonical_ids = canonicalize_ids(list(cleaned_labels.values()), path)
    indices, class_ids = encode_labels(map(canonical_ids.__getitem__, sample_labels))
    names = _infer_class_names(files, indices, len(class_ids))
    if (
        names
        and are_class_ids(names)
        and list(map(normalize_class_name, names)) != list(map(normalize_class_name, class_ids))
    ):
        log.warning(
            "%s: the directories %s contain the class ids %s", path, format_names(names), format_names(class_ids)
        )
    return DomainDataset(name, files, indices, names or class_ids, class_ids)


def get_label_heading(path: Path, options: Mapping[str, str]) -> str | None:
    """Return the heading of the label column, or None if it has none."""
    layout = columns.find_layout(path, read_head(path), options, "needed")
    return layout.header[layout.label] if layout.label is not None and layout.label < len(layout.header) else None


def add_label_option(path: Path, options: Mapping[str, str], heading: str) -> dict[str, str]:
    """Return `options` with `label=heading` if that column exists and would not be selected by default."""
    head = read_head(path)
    with contextlib.suppress(UserError):  # no column has that heading
        explicit_options = {"label": heading} | dict(options)
        column = columns.find_layout(path, head, explicit_options, "optional").label
        with contextlib.suppress(UserError):  # the label column is ambiguous
            if columns.find_layout(path, head, options, "optional").label == column:
                return dict(options)
        return explicit_options
    return dict(options)


def read_head(path: Path) -> list[str]:
    """Return the first lines of the text file at `path`, from which its layout is inferred."""
    with open_manifest(path) as file:
        return list(itertools.islice(file, _HEAD_LINE_COUNT))


@contextlib.contextmanager
def open_manifest(path: Path) -> Iterator[TextIO]:
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise UserError(f"{path} is a workbook; save its sheet as 'CSV UTF-8'")
    if path.suffix.lower() in (".json", ".jsonl", ".xml", ".parquet", ".zip", ".tar", ".gz", ".npy", ".pt"):
        raise UserError(f"cannot read a {path.suffix} file, {path}; pass a directory, a manifest, a table or an .npz")
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(
            f"{path} is not an image, an .npz or a UTF-8 manifest or table; save it as UTF-8 (in Excel, 'CSV UTF-8')"
        ) from None
    except (OSError, csv.Error) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def iterate_entries(
    path: Path, lines: Iterator[str], layout: Layout, roots: Sequence[Path] = ()
) -> Iterator[tuple[int, str, str]]:
    """Yield (line number, path, label) for each record. A missing label is "".

    A line that starts with "#" and with its path is a record if that file exists under one of `roots`.
    """
    for line_number, row in _iterate_records(path, lines, layout, roots):
        cells = [cell.strip() for cell in row]
        if not any(cells) or cells == layout.header:  # concatenated files repeat the header
            continue
        if layout.label is not None and any(cells[max(layout.width, layout.label + 1) :]):
            raise UserError(
                f"{path}, line {line_number}: more than {max(layout.width, layout.label + 1)} cells; "
                f"quote any cell that contains {layout.delimiter!r}"
            )
        if layout.path >= len(cells) or not cells[layout.path]:
            raise UserError(f"{path}, line {line_number}: no path")
        label = cells[layout.label] if layout.label is not None and layout.label < len(cells) else ""
        yield line_number, cells[layout.path], label


def _iterate_records(
    path: Path, lines: Iterator[str], layout: Layout, roots: Sequence[Path]
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each record. A quoted cell may span lines."""
    numbered_lines = enumerate(lines, layout.start + 1)
    for line_number, line in numbered_lines:
        if "#" in line and _is_comment_line(path, line_number, line, layout, roots):
            continue
        if not layout.delimiter:
            yield line_number, _split_on_whitespace(line.strip())
        elif '"' not in line and layout.delimiter != " ":
            yield line_number, line.split(layout.delimiter)
        else:
            yield line_number, _parse_quoted_record(path, line_number, line, numbered_lines, layout)


def _is_comment_line(path: Path, line_number: int, line: str, layout: Layout, roots: Sequence[Path]) -> bool:
    """Return whether `line` is a comment, as opposed to a record whose first cell starts with "#"."""
    if not columns.has_comment_marker(line := line.lstrip(" " if layout.delimiter == "\t" else None)):
        return False
    if layout.path == 0:
        cells = columns.split_cells(line, layout.delimiter) if layout.delimiter else _split_on_whitespace(line.strip())
        return not any(os.path.isfile(os.path.join(root, cells[0])) for root in roots)
    cells = columns.split_cells(line, layout.delimiter)
    if columns.opens_multiline_cell(line):
        return False
    if len(cells) <= layout.path or columns.split_cells(line.lstrip("# "), layout.delimiter) == layout.header:
        return True
    # Prose has a space after its commas, and a record without a file extension does not.
    is_id_record = len(cells) == layout.width and layout.delimiter != " " and f"{layout.delimiter} " not in line
    if not (columns.has_image_filename(cells[layout.path]) or is_id_record):
        return True
    if layout.label == 0 and line[1].isspace():
        raise UserError(
            f"{path}, line {line_number}: {cells[0]!r} may be a label or the start of a comment; "
            "put a label in double quotes, and delete a commented-out record"
        )
    return False


def _parse_quoted_record(
    path: Path, line_number: int, line: str, remaining_lines: Iterator[tuple[int, str]], layout: Layout
) -> list[str]:
    record_lines, delimiter = [line], layout.delimiter or " "

    def iterate_lines() -> Iterator[str]:
        yield line
        for _, next_line in remaining_lines:  # consumed only while a quote is open
            path_cell = "".join(next_line.split(delimiter)[layout.path : layout.path + 1])
            if columns.has_image_filename(line) and columns.has_image_filename(path_cell) and delimiter in next_line:
                break  # start of the next record
            record_lines.append(next_line)
            yield next_line
        raise csv.Error

    try:
        row = next(csv.reader(iterate_lines(), delimiter=delimiter, skipinitialspace=True))
        if len(record_lines) > 1:  # a quote that opens another cell does not close this one
            next(csv.reader(record_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise UserError(f'{path}, line {line_number}: a quote (") opens a cell and is not closed') from None
    return row


def _is_system_file(file: str) -> bool:
    """Return whether `file` is operating system metadata. Other hidden files count as listed intentionally."""
    name = file.rpartition("/")[2]
    return name.startswith("._") or name in (".DS_Store", "Thumbs.db") or "__MACOSX/" in file


def _split_on_whitespace(line: str) -> list[str]:
    match = (not line.startswith('"') and _EXTENSION_RECORD.fullmatch(line)) or _WHITESPACE_RECORD.fullmatch(line)
    return [cell for cell in match.groups() if cell] if match else []


def clean_label(cell: str, whitespace_delimited: bool, path: Path, line: int) -> str:
    """Strip the formula escaping that a spreadsheet or `predict` adds to `cell`. Return "" for a missing label."""
    label = re.sub(r"""^="(.*)"$|^'(?=[=+@-])""", r"\1", cell)
    if whitespace_delimited:
        label = re.sub(r'^"(.*)"$|^(-?\d+)\s+#.*', r"\1\2", label)
        if re.fullmatch(r"[-\d.]+(\s+[-\d.]+)+", label):
            raise UserError(
                f"{path}, line {line}: {label!r} follows the path, but one label is expected; "
                "remove the other columns, or name them all in a header"
            )
    return "" if is_missing_label(label) else label


def is_missing_label(label: str) -> bool:
    return parse_class_id(label) == -1 or _MISSING_VALUE.fullmatch(label) is not None


def canonicalize_ids(class_ids: list[str], path: Path) -> dict[str, str]:
    """Map equal ids to the first one's spelling. Leading zeros are preserved, and `7.0` becomes `7`."""
    spellings: dict[int | None, str] = {}
    for text in class_ids:
        if re.fullmatch(r"[1-9]\d{0,2}\.000", text) and any(other.isdigit() for other in class_ids):
            raise UserError(
                f"{path}: the label {text} may be {text[:-4]} or {text[:-4]}000; write it without a decimal point"
            )
        spellings.setdefault(parse_class_id(text), text if text.isdigit() else str(parse_class_id(text)))
    return {text: spellings[parse_class_id(text)] for text in class_ids}


def _infer_class_names(files: FileList, labels: np.ndarray, class_count: int) -> tuple[str, ...] | None:
    """Return the parent directory name of each class if ids and directory names correspond one to one."""
    names: dict[int, str] = {}
    for file, label in zip(files.iterate_names(), labels, strict=True):
        directory = file.rpartition("/")[0].rpartition("/")[2]
        if names.setdefault(int(label), directory) != directory or not directory.strip("."):
            return None
    return (
        tuple(names[label] for label in range(class_count))
        if len(set(map(normalize_class_name, names.values()))) == class_count
        else None
    )
