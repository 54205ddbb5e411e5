"""Finds run directories that earlier releases named differently.

Format 1 hashed only the explicit settings, and stored only the path, sizes and classes of the data. A matching
directory is claimed: a file in it records the run's format 2 name, which identifies it from then on.

Format 2 names, up to release 0.4.0, omit `baseline`, so its stored value must be compared separately.
"""

import contextlib
import re
from pathlib import Path

from fastda.config.fields import Role, get_setting_names
from fastda.config.io import read_toml
from fastda.config.schema import Config
from fastda.errors import UserError
from fastda.methods import Method
from fastda.pipelines.spec import check_unchanged
from fastda.storage.atomic_write import open_atomic
from fastda.storage.checkpoint import read_checkpoint
from fastda.storage.run_directory import CONFIG_FILE, SUMMARY_FILE
from fastda.sweep.identity import OpenedData, get_identity_settings, hash_json, trains_baseline
from fastda.sweep.spec import DATASET_SETTINGS, Values

CLAIM_FILE = "claimed-by.txt"
_FORMAT_1_NAME = re.compile(r".*-[0-9a-f]{10}")  # later formats end in 12 digits


class LegacyDirectories:
    def __init__(self, runs_directory: Path) -> None:
        self.runs_directory = runs_directory
        self.claimed: dict[str, Path] = {}
        self.unclaimed: dict[Path, Values] = {}
        for path in sorted(path for path in runs_directory.glob("*") if _FORMAT_1_NAME.fullmatch(path.name)):
            if (path / CLAIM_FILE).is_file():
                self.claimed[(path / CLAIM_FILE).read_text("utf-8", "replace").strip()] = path
            else:
                with contextlib.suppress(UserError):
                    self.unclaimed[path] = read_toml(path / CONFIG_FILE)

    def find_directory(
        self, name: str, values: Values, method: type[Method], opened_data: OpenedData, required_name: str | None
    ) -> Path | None:
        """Return the directory that holds the run with the resolved `values`, or None.

        `name` is the run's format 2 name. `required_name`, if given, is the only format 1 name that may match.
        """
        if (path := self.runs_directory / name).exists():
            return path if _has_same_baseline(path, values, method) else None
        values = values | {"baseline": False}  # ignored: format 1 predates `lambda_b` and `fall_back`, which use it
        if name in self.claimed:
            return self.claimed[name]
        expected = get_identity_settings(values, method)
        matches = [
            path
            for path, stored in self.unclaimed.items()
            if required_name in (None, path.name) and stored.get("seed") == values["seed"]
            if all(stored.get(role) == values.get(role) for role in DATASET_SETTINGS)
            if get_identity_settings(stored, method) == expected and _has_same_data(path, opened_data)
        ]
        return max(matches, key=lambda path: (path / SUMMARY_FILE).exists(), default=None)


def claim_directory(path: Path, name: str) -> None:
    if path.name != name and not (path / CLAIM_FILE).exists():
        with open_atomic(path / CLAIM_FILE) as file:
            file.write(f"{name}\n".encode())


def get_refinement_name(parent: Path, explicit: Values) -> str:
    """Return the format 1 directory name of a refinement, the only record of its parent run."""
    excluded_settings = {*get_setting_names(Config, Role.EXECUTION, Role.DATA), "baseline"} - {"eval_every"}
    values = {name: value for name, value in explicit.items() if name not in excluded_settings}
    return f"{parent.name[:-11]}-dirt_t-{hash_json([values, parent.name])[:10]}"


def _has_same_baseline(path: Path, values: Values, method: type[Method]) -> bool:
    if not trains_baseline(method):
        return True
    try:
        return bool(read_toml(path / CONFIG_FILE).get("baseline", False) == values["baseline"])
    except UserError:
        return False


def _has_same_data(path: Path, opened_data: OpenedData) -> bool:
    task = opened_data.task
    try:
        checkpoint = read_checkpoint(path)
        check_unchanged(checkpoint["data"], opened_data.fingerprints)
    except UserError:
        return False
    # Format 1 did not rescale high-bit-depth or dark images.
    is_decoded_identically = not (task.source.value_statistics or task.target.value_statistics)
    return is_decoded_identically and tuple(checkpoint["classes"]) in (task.classes, task.source.class_ids)
