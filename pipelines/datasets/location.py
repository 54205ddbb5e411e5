"""Parses a DATA path with trailing options, such as `train.csv::root=train_images::label=breed`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fastda.errors import UserError, create_unknown_name_error

TABLE_OPTIONS = ("ignore", "categorical", "decimal")
_OPTION_CHOICES = {"format": ("table", "images"), "decimal": (".", ",")}
_OPTION_PATTERN = re.compile(r"::(\w+)=")


class Location(NamedTuple):
    path: Path
    options: dict[str, str]


def split_options(text: str) -> tuple[str, dict[str, str]]:
    """Split `text` into a path and its options. An existing path is never split."""
    if os.path.exists(os.path.expanduser(text)):
        return text, {}
    path, *option_parts = _OPTION_PATTERN.split(text)
    options = dict(zip(option_parts[::2], option_parts[1::2], strict=True))
    if 2 * len(options) < len(option_parts):
        raise UserError(f"{text} repeats an option; each may occur once")
    return path, options


def join_options(path: str, options: Mapping[str, str]) -> str:
    return path + "".join(f"::{name}={value}" for name, value in options.items())


def make_absolute(text: str) -> str:
    """Make the path and the `root` option in `text` absolute. Paths that do not exist are left relative."""

    def resolve_path(path: str) -> str:
        path = os.path.expanduser(path)
        return os.path.abspath(path) if os.path.exists(path) else path

    path, options = split_options(text)
    return join_options(
        resolve_path(path), {name: resolve_path(value) if name == "root" else value for name, value in options.items()}
    )


def resolve_location(text: str, data_root: Path) -> Location | None:
    """Resolve `text` against the working directory, then `data_root`, and validate its options. None if not found."""
    path_text, options = split_options(text)
    path = _find_existing_path(path_text, Path(), data_root)
    if path is None:
        return None
    valid_options = ("level",) if path.is_dir() else ("root", "path", "label", "format", *TABLE_OPTIONS)
    for name in options:
        if name not in valid_options:
            raise UserError(f"{path_text}: {create_unknown_name_error('option', name, valid_options)}")
        if options[name] not in (choices := _OPTION_CHOICES.get(name, (options[name],))):
            raise UserError(f"{text}: {name} must be {' or '.join(map(repr, choices))}, not {options[name]!r}")
    if options.get("level", "1") not in tuple("123456789"):
        raise UserError(f"{text}: level must be an integer from 1 to 9, not {options['level']!r}")
    if "root" in options:
        root = _find_existing_path(options["root"], Path(), path.parent, data_root)
        if root is None or not root.is_dir():
            raise UserError(f"{text}: no directory {options['root']!r} in ., {path.parent} or {data_root}")
        options["root"] = os.path.abspath(root)
    return Location(path, options)


def _find_existing_path(text: str, *base_directories: Path) -> Path | None:
    candidates = (base / os.path.expanduser(text) for base in base_directories)
    return next((candidate for candidate in candidates if text and os.path.exists(candidate)), None)
