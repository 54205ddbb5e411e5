"""Expands `~` in path arguments. Python, config files and some shells pass it unexpanded."""

import os
import re
from pathlib import Path


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with a leading `~` or `~user` expanded. Expanding the result again does not change it."""
    expanded = Path(os.path.expanduser(path))
    # Path drops the "./" of "./~", which names a directory called "~".
    return expanded.absolute() if os.fspath(expanded).startswith("~") else expanded


def expand_joined_paths(text: str) -> str:
    """Expand `~` in each of the paths that `text` joins with "+"."""
    return re.sub(r"(?:^|(?<=\+))~[^+/\\]*(?=[/\\])", lambda match: os.path.expanduser(match[0]), text)
