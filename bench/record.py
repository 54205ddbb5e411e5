"""Stores results as JSON, with the hardware, versions and commit of the measurement."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

from fastda.kernels.backend import HAS_TRITON
from fastda.storage.atomic_write import open_atomic

RESULTS = Path(__file__).with_name("results")
FIGURES = Path(__file__).parents[1] / "docs" / "figures"


def describe_environment(device: torch.device) -> dict[str, Any]:
    git = subprocess.run("git rev-parse --short HEAD", shell=True, cwd=RESULTS.parent, capture_output=True, text=True)
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    versions["triton"] = importlib.metadata.version("triton") if HAS_TRITON else "none"
    if device.type == "cuda":
        hardware: dict[str, Any] = {"gpu": torch.cuda.get_device_name(device)}
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    else:
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor()
        hardware = {"cpu": re.sub(r"\s+", " ", name), "threads": torch.get_num_threads()}
    return hardware | {"versions": versions, "commit": git.stdout.strip() or os.environ.get("FASTDA_COMMIT")}


def record_results(path: Path, device: torch.device, results: dict[str, dict[str, Any]]) -> None:
    """Add `results`, by section and name, to those in `path` that come from the same hardware, versions and commit."""
    environment = describe_environment(device)
    stored = json.loads(path.read_text()) if path.exists() else {}
    merged = stored if all(stored.get(key) == value for key, value in environment.items()) else environment
    for section, entries in results.items():
        merged.setdefault(section, {}).update(entries)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:
        file.write(json.dumps(merged, indent=1).encode() + b"\n")
