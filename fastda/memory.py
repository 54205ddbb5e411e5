"""Rejects work that exceeds the available memory, before the OOM killer would terminate the process."""

import contextlib
from pathlib import Path

import psutil

from fastda.errors import UserError

_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_host_memory() -> int:
    """Return the memory limit of this process in bytes: RAM plus swap, or the cgroup limit if that is lower."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for path in _CGROUP_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()))
    return int(min(limits))


def check_memory(required_bytes: int, description: str, hint: str, available_bytes: int | None = None) -> None:
    """Raise UserError, with `description` and `hint`, if `required_bytes` exceeds `available_bytes` or host memory."""
    if required_bytes > (available_bytes := available_bytes or get_host_memory()):
        required, available = required_bytes / 1e9, available_bytes / 1e9
        raise UserError(f"{description} would take about {required:,.1f} GB of memory, of {available:,.1f} GB; {hint}")
