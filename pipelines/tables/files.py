"""Reads a CSV or Parquet file into a DataFrame."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from fastda.errors import UserError, get_first_line
from fastda.pipelines.datasets import manifests
from fastda.pipelines.tables.detection import TextLayout, find_text_layout

_CHUNK_SIZE = 2**20  # cells that exist as Python strings at one time
_TOTAL = r"(?i)(?:grand )?(?:totals?|sum|average):?"


def read_parquet(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UserError(f"cannot read {path}: {get_first_line(error)}") from None


def read_csv(path: Path) -> tuple[pd.DataFrame, str]:
    """Return the cells as text, indexed by line number, and the delimiter.

    The csv module parses the file, because pandas pads a short row silently and reports no line numbers.
    """
    head = manifests.read_head(path)
    if not (layout := find_text_layout(head)):
        heading = next((index for index, line in enumerate(head) if line.strip()), None)
        if heading is None:
            raise UserError(f"{path} is empty")
        layout = TextLayout(",", heading + 1, [head[heading].strip().strip('"')])
    line_numbers: list[int] = []
    with manifests.open_manifest(path) as file:
        cells = itertools.chain.from_iterable(_iterate_rows(path, file, layout, line_numbers))
        chunks = [pa.array(chunk, pa.large_string()) for chunk in itertools.batched(cells, _CHUNK_SIZE)]
    if not line_numbers:
        raise UserError(f"{path} has no rows below its header")
    values, width = pa.concat_arrays(chunks), len(layout.header)
    columns = {index: pd.array(values.take(np.arange(index, len(values), width)), "str") for index in range(width)}
    frame = pd.DataFrame(columns, index=pd.Index(line_numbers, name="line"))
    if list(np.flatnonzero(frame[0].str.fullmatch(_TOTAL))) == [len(frame) - 1]:
        raise UserError(f"{path}, line {line_numbers[-1]}: {frame.iat[-1, 0]!r} starts a row of totals; delete it")
    header = [layout.header[0].removeprefix("#").strip(), *layout.header[1:]]  # np.savetxt comments its header out
    return frame.set_axis(header, axis="columns"), layout.delimiter


def _iterate_rows(path: Path, lines: Iterable[str], layout: TextLayout, line_numbers: list[int]) -> Iterator[list[str]]:
    """Yield each record with one cell per heading, and append the number of its first line to `line_numbers`."""
    records = itertools.islice(lines, layout.header_line, None)
    reader = csv.reader(records, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    width, next_line = len(layout.header), layout.header_line + 1
    required_width = max((index + 1 for index, heading in enumerate(layout.header) if heading), default=width)
    try:
        for row in reader:
            line, next_line = next_line, layout.header_line + reader.line_num + 1
            cells = [cell.strip() for cell in row]
            is_comment = bool(cells) and re.match(r"#(\s|$)", cells[0]) and len(cells) != width
            is_blank = not any(cell.strip("-") for cell in cells)  # or a rule of dashes
            if is_blank or is_comment or [cells[0].lstrip("\ufeff"), *cells[1:]] == layout.header:
                continue  # concatenated files repeat the header
            if len(cells) < required_width or any(cells[width:]):
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cells, but the header in line {layout.header_line} has "
                    f"{width}; give each row one cell per heading, and quote cells that contain {layout.delimiter!r}"
                )
            line_numbers.append(line)
            yield cells[:width] + [""] * (width - len(cells))
    except csv.Error as error:
        raise UserError(f'{path}, line {next_line}: a quote (") is not closed, or is misplaced ({error})') from None
