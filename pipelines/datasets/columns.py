"""Infers a manifest's delimiter, header, path column and label column from its first lines."""

import csv
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fastda.errors import UserError
from fastda.pipelines.datasets.classes import are_class_ids, format_names, parse_class_id
from fastda.pipelines.datasets.formats import SUFFIXES

EXTENSION_PATTERN = "(?:" + "|".join(map(re.escape, SUFFIXES)) + ")"
_DELIMITERS = ",;\t|"
_IMAGE_FILENAME = re.compile(rf"{EXTENSION_PATTERN}(?![\w.])", re.IGNORECASE)
_DELIMITER_AFTER_PATH = re.compile(rf"{EXTENSION_PATTERN}[\"'\s]*?([{_DELIMITERS}])", re.IGNORECASE)
_DELIMITER_BEFORE_PATH = re.compile(rf"[^/\\]*?([{_DELIMITERS}])(?! [^\"])")  # "Smith, Ann/1.jpg" is one path
_FILENAME_CELL = re.compile(rf"[{_DELIMITERS}](?! )[^{_DELIMITERS}]*{EXTENSION_PATTERN}(?![\w.])", re.IGNORECASE)
# Normalised headings, in order of precedence.
_PATH_HEADING = re.compile(r"(image|img|photo|picture)?(file|f)?(path|name|id|code)?s?")
_PATH_HEADINGS = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img", "imagename")
_ID_HEADINGS = ("imageid", "imgid", "fileid", "photoid", "idcode", "id")
LABEL_HEADINGS = ("label", "labels", "class", "classname", "labelname", "category", "classid", "labelid", "target")
_NON_IMAGE_HEADING = re.compile(r"mask|seg|annot|label|target|truth|^gt|gt$|thumb|depth|url|link")
_NON_LABEL_HEADING = re.compile(
    r"(unnamed\d*|index|idx|row|no|width|height|size|date|time|split|fold|domain|notes?|url)?"
)
_FRACTION_OR_DATE = re.compile(r"-?\d*[.,]\d+|\d+[-./]\d+[-./]\d+.*")


class Layout(NamedTuple):
    start: int  # number of lines before the first record
    delimiter: str | None  # None: whitespace separates the path from the label
    header: list[str]  # empty if there is none
    width: int  # maximum number of cells in a record
    path: int
    label: int | None


def has_image_filename(text: str) -> bool:
    return _IMAGE_FILENAME.search(text) is not None


def has_comment_marker(line: str) -> bool:
    """Return whether `line` starts with a "#" that is not the first character of a filename."""
    return line.startswith("#") and (line[1:2].isspace() or not (has_image_filename(line) or line[1:2].isdigit()))


def _is_comment(line: str) -> bool:
    """Return whether to ignore `line` when inferring the layout. A filename in a later cell makes it a record."""
    return has_comment_marker(line) and not (_FILENAME_CELL.search(line) or opens_multiline_cell(line))


def opens_multiline_cell(line: str) -> bool:
    """Return whether a quote directly after a delimiter in `line` is still open at its end."""
    return bool(line.count('"') % 2 and re.search(f'[{_DELIMITERS}]"', line))


def split_cells(line: str, delimiter: str | None) -> list[str]:
    row = next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter or " ", skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def find_layout(path: Path, head: list[str], options: Mapping[str, str], label_mode: str) -> Layout:
    """Infer the layout of a manifest.

    Args:
        path: The manifest, for error messages.
        head: Its first lines.
        options: The explicit `path` and `label` columns, if any.
        label_mode: "ignored", "optional" or "needed".
    """
    head = _join_multiline_records(head)
    records = [
        index
        for index, line in enumerate(head)
        if line.strip(f'{_DELIMITERS}"\r\n ') and not _is_comment(line.lstrip())
    ]
    records = [index for index in records if not re.match(r"sep=.\s*$", head[index])]
    if not records:
        raise UserError(f"{path} lists no images")
    first_record = next((index for index in records if has_image_filename(head[index])), None)
    delimiter = _detect_delimiter(head, records, first_record)
    start, header = _detect_header(head, records, first_record, delimiter, options)
    while header and start < len(head) and not head[start]:  # skip the continuation lines of a multi-line header
        start += 1
    if header and not delimiter:
        is_table = len(header) > 2 and any(
            len(split_cells(line, None)) == len(header) for line in head[start : start + 1]
        )
        delimiter = " " if is_table or normalize_heading(header[0]) in LABEL_HEADINGS else None
    if not delimiter and not header:
        return Layout(start, None, [], 2, 0, None if label_mode == "ignored" or options.get("label") == "" else 1)

    rows = [
        split_cells(head[index], delimiter) if delimiter else [head[index].strip()]
        for index in records
        if index >= start
    ]
    width = len(header) or max((i + 1 for i, cell in enumerate(rows[0]) if cell), default=1)
    rows = [row + [""] * width for row in rows if row != header]
    table = _Table(path, header, [[row[i] for row in rows] for i in range(width)])
    path_column = (
        table.find_column(options["path"]) if "path" in options else table.find_path_column() if delimiter else 0
    )
    if label_mode == "ignored" or options.get("label") == "":
        label_column = None
    elif "label" in options:
        label_column = table.find_column(options["label"])
    elif not delimiter:
        label_column = 1
    else:
        label_column = table.find_label_column(path_column, label_mode == "needed")
    return Layout(start, delimiter, header, width if delimiter else 2, path_column, label_column)


def _join_multiline_records(head: list[str]) -> list[str]:
    """Move each multi-line quoted record to its first line, and leave its continuation lines empty."""
    head = list(head)
    for index, line in enumerate(head):
        if line.count('"') % 2 and re.search(f'(^|[{_DELIMITERS}]) *"', line) and not _is_comment(line):
            end = next(
                (other_index for other_index in range(index + 1, len(head)) if head[other_index].count('"') % 2),
                index,
            )
            head[index : end + 1] = [
                "".join(head[index : end + 1]).replace("\n", " "),
                *[""] * (end - index),
            ]
    return head


def normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _is_path_heading(heading: str) -> bool:
    return heading in _ID_HEADINGS or bool(heading and _PATH_HEADING.fullmatch(heading))


def _detect_delimiter(head: list[str], records: list[int], first_record: int | None) -> str | None:
    """Return the delimiter next to the first image filename or, without filenames, the one in most lines."""
    lines = [head[index] for index in records]
    if first_record is not None and (trailing := _DELIMITER_AFTER_PATH.search(head[first_record])):
        return trailing[1]
    for line in reversed(head[: first_record or 0]):  # search for a header line
        for delimiter in _DELIMITERS:
            headings = list(map(normalize_heading, split_cells(line, delimiter)))
            recognized = len(headings) > 1 and any(
                heading in LABEL_HEADINGS or _is_path_heading(heading) for heading in headings
            )
            if recognized and (
                not _is_comment(line) or len(headings) == len(split_cells(head[first_record or 0], delimiter))
            ):
                return delimiter
    if first_record is None:
        best = max("\t;|,", key=lambda delimiter: sum(delimiter in line for line in lines))
    else:
        best = leading[1] if (leading := _DELIMITER_BEFORE_PATH.match(head[first_record])) else ""
    return best if best and sum(best in line for line in lines) > len(lines) / 2 else None


def _detect_header(
    head: list[str],
    records: list[int],
    first_record: int | None,
    delimiter: str | None,
    options: Mapping[str, str],
) -> tuple[int, list[str]]:
    """Return the index of the first data line and the header cells. A title may precede the header."""
    explicit_headings = {
        normalize_heading(options[name]) for name in ("path", "label") if not options.get(name, "0").isdigit()
    } - {""}
    if first_record is None:  # identify the first record by the digits in its id
        first_record = next(
            (index for index in records[1:] if re.search(r"\d", head[index])),
            records[min(1, len(records) - 1)],
        )
        candidates = [*reversed(range(first_record)), *range(first_record, min(first_record + 5, len(head)))]
    else:
        candidates = list(reversed(range(first_record)))
    for index in candidates:
        row = split_cells(head[index].lstrip("#"), delimiter)
        if _is_header(
            row, split_cells(head[first_record], delimiter), explicit_headings, _is_comment(head[index]), delimiter
        ):
            return index + 1, row

    # Unrecognised headings: accept the only multi-cell row before the records that contains no path.
    leading = {
        index: [cell for cell in split_cells(head[index], delimiter) if cell]
        for index in records
        if index < first_record and delimiter
    }
    multi_cell_lines = [index for index, row in leading.items() if len(row) > 1]
    if len(multi_cell_lines) == 1 and not any(re.search(r"^\d|/", cell) for cell in leading[multi_cell_lines[0]]):
        numbered_ids = all(re.search(r"\d", head[index]) for index in records if index > multi_cell_lines[0])
        if has_image_filename(head[first_record]) or (
            numbered_ids and not re.search(r"\d", leading[multi_cell_lines[0]][0])
        ):
            return multi_cell_lines[0] + 1, split_cells(head[multi_cell_lines[0]], delimiter)
    is_title = (
        leading
        and not multi_cell_lines
        and all(" " in "".join(row) and "/" not in "".join(row) for row in leading.values())
    )
    return first_record if is_title else records[0], []


def _is_header(
    row: list[str], entry: list[str], explicit_headings: set[str], is_commented: bool, delimiter: str | None
) -> bool:
    """Return whether `row` contains recognised headings and is consistent with the record `entry`."""
    headings = list(map(normalize_heading, row))
    path_heading_count = sum(map(_is_path_heading, headings))
    recognized_count = path_heading_count + sum(
        heading in LABEL_HEADINGS or heading in explicit_headings for heading in headings
    )
    if not recognized_count or (is_commented and not (delimiter and len(row) == len(entry))):
        return False
    if not delimiter:
        return bool(path_heading_count) and (recognized_count == len(row) or len(row) == len(entry))
    if not path_heading_count and re.search(r"\d|[/\\]", row[0]):  # a record whose class is named "target"
        return False
    if sum(map(bool, row)) > 1:
        return True
    # A single heading is a title, unless the path column is the only one or follows pandas' unnamed index.
    return bool(path_heading_count) and (not any(entry[1:]) or (not row[0] and len(row) == len(entry)))


class _Table(NamedTuple):
    path: Path
    header: list[str]
    columns: list[list[str]]  # the first cells of each column

    @property
    def headings(self) -> list[str]:
        return list(map(normalize_heading, self.header))

    def find_column(self, name: str) -> int:
        """Return the index of the column whose heading or 1-based number is `name`."""
        if normalize_heading(name) in self.headings:
            return self.header.index(name) if name in self.header else self.headings.index(normalize_heading(name))
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return int(name) - 1
        raise UserError(f"{self.path} has no column {name!r}; it has {self._format_columns(range(len(self.columns)))}")

    def find_path_column(self) -> int:
        image_columns, headings = self._find_image_columns(), self.headings
        if not headings:
            return image_columns[0] if image_columns else 0
        candidates = [i for i in image_columns if not _NON_IMAGE_HEADING.search(headings[i])]
        if len(candidates) > 1:
            longest = max(candidates, key=lambda i: len(self.columns[i][0]))
            if all(self.columns[longest][0].endswith(self.columns[i][0]) for i in candidates):  # path and filename
                return longest
            recognized = [i for i in candidates if _is_path_heading(headings[i])]
            if len(recognized) != 1:
                raise self._create_ambiguity_error("path", "images", candidates)
            candidates = recognized
        recognized = [headings.index(heading) for heading in (*_PATH_HEADINGS, *_ID_HEADINGS) if heading in headings]
        recognized += [i for i, heading in enumerate(headings) if _is_path_heading(heading)]
        return [*candidates, *recognized, *image_columns, *(i for i, heading in enumerate(headings) if heading), 0][0]

    def find_label_column(self, path_column: int, is_required: bool) -> int | None:
        other_columns = [
            i for i in range(len(self.columns)) if i != path_column and i not in self._find_image_columns()
        ]
        if not self.header:
            return self._find_label_column_by_position(path_column, [i for i in other_columns if any(self.columns[i])])
        headings = self.headings
        recognized = [i for heading in LABEL_HEADINGS for i in other_columns if headings[i] == heading]
        recognized = [i for i in recognized if any(self.columns[i])] or recognized
        if recognized:
            best = headings[recognized[0]]
            conflicts = [i for i in recognized if headings[i] == best or best != "label"]
            if not all(self._are_equivalent(recognized[0], i) for i in conflicts):
                raise self._create_ambiguity_error("label", "labels", conflicts)
            return recognized[0]
        if not is_required:
            return None
        other_columns = [
            i
            for i in other_columns
            if not _NON_LABEL_HEADING.fullmatch(headings[i]) and not _is_path_heading(headings[i])
        ]
        if len(other_columns) == 1 and not self._is_measurement(other_columns[0]):
            return other_columns[0]
        if other_columns:
            raise self._create_ambiguity_error("label", "labels", other_columns)
        raise UserError(
            f"{self.path} has no column of labels, only {format_names(self.header, 8)}; select one with ::label=COLUMN"
        )

    def _find_label_column_by_position(self, path_column: int, other_columns: list[int]) -> int | None:
        if len(self._find_image_columns()) > 1:
            raise self._create_ambiguity_error("label", "labels", other_columns or self._find_image_columns())
        trailing = [i for i in other_columns if i > path_column]
        if len(trailing) > 1 and all(
            re.fullmatch(r"[-\d.]+", self.columns[i][0]) for i in trailing[:2]
        ):  # one-hot, or a box
            raise self._create_ambiguity_error("label", "labels", trailing)
        if not trailing and other_columns and (len(other_columns) > 1 or self._is_row_index(other_columns[0])):
            raise self._create_ambiguity_error("label", "labels", other_columns)
        # Default to the next column, which may be empty only in the first line.
        return [*trailing, *other_columns, path_column + 1][0]

    def _find_image_columns(self) -> list[int]:
        return [i for i, column in enumerate(self.columns) if any(map(has_image_filename, column))]

    def _are_equivalent(self, first_column: int, second_column: int) -> bool:
        first_cells, second_cells = self.columns[first_column], self.columns[second_column]
        return len(set(zip(first_cells, second_cells, strict=True))) == len(set(first_cells)) == len(set(second_cells))

    def _is_row_index(self, i: int) -> bool:
        column = self.columns[i]
        return len(set(column)) == len(column) > 2 and are_class_ids(column)

    def _is_measurement(self, i: int) -> bool:
        """Return whether column `i` contains fractions, dates or only unique values."""
        column = self.columns[i]
        is_continuous = any(_FRACTION_OR_DATE.fullmatch(cell) and parse_class_id(cell) is None for cell in column)
        return is_continuous or len(set(column)) == len(column) > 20

    def _format_columns(self, columns: range | list[int]) -> str:
        return format_names(self.header[i] for i in columns) if self.header else ", ".join(str(i + 1) for i in columns)

    def _create_ambiguity_error(self, option: str, description: str, columns: list[int]) -> UserError:
        is_unique = self.header and self.headings.count(self.headings[columns[0]]) == 1
        example = f"{self.path}::{option}={self.header[columns[0]] if is_unique else columns[0] + 1}"
        unlabelled_hint = ", or leave it empty for no labels" if option == "label" else ""
        return UserError(
            f"{self.path}: cannot infer which column contains the {description} ({self._format_columns(columns)}); "
            f"set ::{option}=, as in {example}{unlabelled_hint}"
        )
