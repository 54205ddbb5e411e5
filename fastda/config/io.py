"""Reading and writing config files."""

import json
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tomli_w

from fastda.errors import UserError

DERIVED_KEY, DERIVED_FROM_KEY = "derived", "derived_from"


def format_toml(values: dict[str, Any]) -> str:
    """Serialise `values` as TOML. Non-Unicode bytes in file names become question marks."""
    return tomli_w.dumps(values).encode(errors="replace").decode()


def format_run_config(values: dict[str, Any], explicit_names: Collection[str]) -> str:
    """Return a run's config.toml: the explicit settings, the resolved defaults, and a record of both.

    The record is a JSON string, because a line appended after a TOML table would become part of that table.
    """
    explicit = {name: value for name, value in values.items() if name in explicit_names}
    derived = {name: value for name, value in values.items() if name not in explicit_names}
    record = {DERIVED_KEY: json.dumps(derived), DERIVED_FROM_KEY: json.dumps(explicit)}
    return (
        f"# Asked for\n{format_toml(explicit)}\n# Derived. With --config, one that you edit counts as asked for, "
        f"and the others are\n# derived again if you change what they came from.\n{format_toml(derived)}\n"
        f"# For fastda to tell what you have edited\n{format_toml(record)}"
    )


def read_toml(path: str | Path) -> dict[str, Any]:
    """Parse the TOML file at `path`, which may start with a byte order mark."""
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
