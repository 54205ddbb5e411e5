"""Renders autoescaped HTML templates, and guards against overwriting files that fastda did not generate."""

import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from fastda.errors import UserError
from fastda.version import __version__


def render_template(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["breakable"] = _insert_word_breaks
    page = environment.from_string(Path(__file__).with_name(template).read_text(encoding="utf-8"))
    return page.render(version=__version__, **values).encode(errors="replace")  # file names may contain invalid Unicode


def _insert_word_breaks(text: str) -> Markup:
    """Escape `text` and insert <wbr> after each path separator."""
    return Markup("<wbr>").join(re.split(r"(?<=[^…][/\\])(?=.)", text))


def check_replaceable(output_path: Path, generator: str, page_type: str) -> None:
    """Raise unless `output_path` is absent, empty or has a <meta name="generator"> that starts with `generator`."""
    if output_path.is_dir():
        raise UserError(f"{output_path} is a directory; choose another --out")
    if output_path.is_file() and output_path.stat().st_size:
        with output_path.open("rb") as file:
            if f'<meta name="generator" content="{generator}'.encode() not in file.read(400):
                raise UserError(f"{output_path} exists and is not a fastda {page_type}; choose another --out")
