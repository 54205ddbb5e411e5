"""The cache directory. Its contents can be deleted at any time."""

import os
from pathlib import Path

from fastda.storage.paths import expand_path


def get_cache_path(name: str) -> Path:
    """Return the path of the cache entry `name`, under $XDG_CACHE_HOME/fastda or ~/.cache/fastda."""
    return expand_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fastda" / name
