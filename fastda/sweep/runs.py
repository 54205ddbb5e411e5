"""Names and executes a sweep's runs. The run directories, named by run identity, are the sweep's only state."""

import contextlib
import json
import re
import statistics
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import fastda
from fastda import methods
from fastda.config.fields import Role, get_setting_names
from fastda.config.io import read_toml
from fastda.config.schema import Config, flatten_settings
from fastda.errors import UserError
from fastda.pipelines.datasets import location
from fastda.pipelines.datasets.base import DomainDataset
from fastda.storage.atomic_write import open_atomic
from fastda.storage.checkpoint import CHECKPOINT_FILE
from fastda.storage.run_directory import CONFIG_FILE, SUMMARY_FILE
from fastda.sweep import identity, legacy
from fastda.sweep.identity import OpenedData
from fastda.sweep.metrics import compute_selection_metrics
from fastda.sweep.spec import DATASET_SETTINGS, Cell, Sweep, Values, get_dataset_names
from fastda.training.evaluation import VALIDATION_SIZE
from fastda.training.preparation import resolve_settings
from fastda.training.request import RunRequest, create_refinement_request, create_training_request

VALIDATION_FILE = "validation.json"  # in a run directory: the metrics that select a grid point
_DIGEST_LENGTH = 12  # hexadecimal digits at the end of a run name


@dataclass(frozen=True, eq=False)
class Run:
    output_directory: Path  # of the sweep
    name: str
    path: Path  # its basename is `name`, except for format 1
    settings: Values  # explicit settings only
    data_digest: str
    parent: "Run | None"  # the run that it refines
    selection_metric: str | None  # None if the sweep has no grid

    @property
    def error_path(self) -> Path:
        """Exists if the latest attempt failed. Its first line is the reason."""
        return self.output_directory / "errors" / f"{self.name}.txt"

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the run's JSON file `name`, or {} if it is missing or corrupt. `execute_run` then rewrites it."""
        with contextlib.suppress(FileNotFoundError, TypeError, ValueError):
            return dict(json.loads((self.path / name).read_bytes()))
        return {}

    @property
    def is_trained(self) -> bool:
        summary = self.read_json(SUMMARY_FILE)
        return all(isinstance(summary.get(key, ""), float | int | None) for key in ("target_accuracy", "nuclear_norm"))

    @property
    def validation(self) -> dict[str, float]:
        """The stored validation metrics. Format 1's label-free ones favoured uniform predictions and are dropped."""
        metrics = {k: v for k, v in self.read_json(VALIDATION_FILE).items() if isinstance(v, float | int)}
        return metrics if metrics.pop("format", 1) == 2 else {k: v for k, v in metrics.items() if k == "target_labels"}

    @property
    def state(self) -> str:
        if self.is_trained and (not self.selection_metric or self.selection_metric in self.validation):
            return "finished"
        return "failed" if self.error_path.exists() else "started" if (self.path / CHECKPOINT_FILE).exists() else "new"


@dataclass(frozen=True)
class Selection:
    point: Values
    runs: list[Run]  # the finished runs, one per seed


class RunIndex:
    """Maps cells to runs, which requires opening their data. Without `download`, missing data is a UserError."""

    def __init__(self, sweep: Sweep, output_directory: Path, download: bool = True) -> None:
        self.sweep, self.output_directory, self.download = sweep, output_directory, download
        self._legacy = legacy.LegacyDirectories(output_directory / "runs")
        self._runs: dict[tuple[str, Run | None], Run] = {}
        self._data_cache: dict[str, OpenedData] = {}  # at most one entry, to bound memory

    def open_data(self, values: Values) -> OpenedData:
        if (key := identity.hash_json(identity.get_data_settings(values))) not in self._data_cache:
            self._data_cache.clear()
            self._data_cache[key] = identity.open_data(values, self.download)
        return self._data_cache[key]

    def get_candidates(self, cell: Cell) -> list[list[Run]]:
        """Return one run per seed for each grid point. A refinement starts from its parent cell's selected runs."""
        seeds_and_parents: list[tuple[int, Run | None]] = [(seed, None) for seed in self.sweep.seeds]
        if cell.refines:
            seeds_and_parents = [(run.settings["seed"], run) for run in self.select_point(cell.refines).runs]
        return [
            [self.get_run(cell.settings | point | {"seed": seed}, parent) for seed, parent in seeds_and_parents]
            for point in cell.points
        ]

    def select_point(self, cell: Cell) -> Selection:
        """Return the point with the highest mean validation metric, among those with the most finished seeds."""
        finished = [[run for run in runs if run.state == "finished"] for runs in self.get_candidates(cell)]

        def get_rank(selection: Selection) -> tuple[int, float]:
            metrics = [run.validation[run.selection_metric] for run in selection.runs if run.selection_metric]
            return len(selection.runs), statistics.fmean(metrics or [0])

        return max(map(Selection, cell.points, finished), key=get_rank)

    def list_runs(self) -> list[Run]:
        """Return all runs, deduplicated across cells."""
        all_runs = [run for cell in self.sweep.cells_by_task for runs in self.get_candidates(cell) for run in runs]
        self._data_cache.clear()
        return list({run.name: run for run in all_runs}.values())

    def get_run(self, explicit: Values, parent: Run | None = None) -> Run:
        if (key := (identity.hash_json(explicit), parent)) not in self._runs:
            self._runs[key] = self._create_run(explicit, parent)
        return self._runs[key]

    def _create_run(self, explicit: Values, parent: Run | None) -> Run:
        data = self.open_data(parent.settings if parent else explicit)
        request = _request_refinement(parent, explicit) if parent else create_training_request(explicit, None, None)
        values = flatten_settings(*resolve_settings(request, data.task))
        prefix = f"{parent.name[: -_DIGEST_LENGTH - 1]}-dirt_t" if parent else _format_name_prefix(values)

        def format_name(settings: Values, data_digest: str = data.digest) -> str:
            digest = identity.hash_json([settings, data_digest, parent and parent.name])
            return f"{prefix}-{digest[:_DIGEST_LENGTH]}"

        settings = identity.hash_file_settings(identity.get_identity_settings(values, request.method))
        legacy_names = [
            format_name(_omit_keys(settings, ["baseline"]), digest) for digest in (data.digest, data.id_digest)
        ]
        if identity.trains_baseline(request.method):
            settings["baseline"] = values["baseline"]  # even if false: `legacy_name` may hold a run with either value
        name = format_name(settings)
        path = self.output_directory / "runs" / name
        for legacy_name in () if path.exists() else legacy_names:
            format_1_name = legacy.get_refinement_name(parent.path, explicit) if parent else None
            if legacy_path := self._legacy.find_directory(legacy_name, values, request.method, data, format_1_name):
                name, path = legacy_name, legacy_path  # the names of stored refinements hash `legacy_name`
                break
        metric = self.sweep.options.choose if self.sweep.has_grid else None
        return Run(self.output_directory, name, path, explicit | data.settings, data.digest, parent, metric)


def execute_run(run: Run) -> None:
    """Start or resume `run` if it is not trained, then store its validation metric if the sweep has a grid."""
    validation = _load_validation_set(run)
    if run.is_trained:
        pass
    elif (run.path / CHECKPOINT_FILE).exists():
        (run.path / SUMMARY_FILE).unlink(missing_ok=True)  # corrupt, if it exists
        changeable = get_setting_names(Config, Role.DATA, Role.EXECUTION)
        fastda.train(resume=run.path, quiet=True, **{k: v for k, v in run.settings.items() if k in changeable})
    elif run.parent:
        stored = read_toml(run.parent.path / CONFIG_FILE)
        # `refine` treats an explicit target as a new domain.
        has_moved = get_dataset_names(stored) != get_dataset_names(run.settings)
        settings = run.settings if has_moved else _omit_keys(run.settings, DATASET_SETTINGS)
        fastda.refine(run.parent.path, out=run.path, quiet=True, **settings)
    else:
        fastda.train(out=run.path, quiet=True, **run.settings)
    if run.selection_metric:
        metrics = {"format": 2} | run.validation | {run.selection_metric: _compute_validation_metric(run, validation)}
        with open_atomic(run.path / VALIDATION_FILE) as file:
            file.write(json.dumps(metrics).encode())


def _omit_keys(values: Values, names: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def _request_refinement(parent: Run, explicit: Values) -> RunRequest:
    try:
        return create_refinement_request(parent.path, explicit, None)
    except UserError:  # missing or corrupt checkpoint: fail this run at execution, not the whole sweep
        return RunRequest(methods.DirtT, explicit | {"method": "dirt_t"})


def _format_name_prefix(values: Values) -> str:
    source, target = (Path(location.split_options(values[role])[0]).stem for role in ("source", "target"))
    name_parts = [values["method"], source, target, f"seed{values['seed']}"]
    return "-".join(re.sub(r"\W+", "_", part)[:30] for part in name_parts)


def _load_validation_set(run: Run) -> DomainDataset:
    """Return a sample of the target's training split. Raises if the data no longer matches `run.data_digest`."""
    data = identity.open_data((run.parent or run).settings)
    if data.digest != run.data_digest:
        raise UserError(f"the data of {run.name} has changed since the sweep began")
    if run.selection_metric == "target_labels":
        return data.task.sample_held_out_target(VALIDATION_SIZE)
    return data.task.target.sample(VALIDATION_SIZE)


def _compute_validation_metric(run: Run, dataset: DomainDataset) -> float:
    """Compute `run.selection_metric` on `dataset`. Only "target_labels" reads its labels."""
    model = fastda.load(run.path, device=run.settings.get("device", "auto"))
    model.logit_scale.scale = 1.0  # the metrics are defined on the trained network's probabilities
    if run.selection_metric != "target_labels":
        return compute_selection_metrics(model, dataset.without_labels())[str(run.selection_metric)]
    return 100 * float(np.mean(model.probabilities(dataset.without_labels()).argmax(-1).numpy() == dataset.labels))
