"""Helpers of the benchmarks that time whole operations."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from huggingface_hub.constants import HF_HOME


def measure_seconds(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


@contextlib.contextmanager
def use_empty_cache() -> Iterator[None]:
    """Give fastda a temporary cache, also in subprocesses. Downloaded weights stay available."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache, HF_HOME=HF_HOME):
        yield
