"""Runs a sweep: validates its data, executes the unfinished runs and writes the result table."""

import collections
import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from fastda.config.fields import Role, get_setting_names
from fastda.config.schema import Config
from fastda.engine.device import choose_device
from fastda.errors import UserError
from fastda.pipelines.datasets.identity import compute_overlap
from fastda.pipelines.datasets.named import needs_download
from fastda.pipelines.datasets.reading import TableData, resolve_data
from fastda.pipelines.task import Task, open_unlabelled
from fastda.storage.atomic_write import check_writable, open_atomic
from fastda.storage.lock import DirectoryLock
from fastda.storage.paths import expand_path
from fastda.sweep import cluster, estimate, legacy
from fastda.sweep.estimate import Workload
from fastda.sweep.runs import Run, RunIndex
from fastda.sweep.spec import Cell, Sweep, Values, get_dataset_names
from fastda.sweep.table import Table, format_assignments, format_rows
from fastda.training.preparation import prepare_run, resolve_settings
from fastda.training.request import create_training_request

MARKER_FILE = ".fastda-sweep"
log = logging.getLogger("fastda")


def run_sweep(
    sweep: Sweep, output_directory: Path, address: str | None = None, jobs: int | None = None, cpus: int | None = None
) -> tuple[Table, list[Run]]:
    """Execute the unfinished runs of `sweep` and write the table, even if interrupted.

    Args:
        sweep: The parsed sweep file.
        output_directory: A new directory, or that of an earlier sweep.
        address: The Ray cluster's head node, or None to start a local one.
        jobs: Maximum number of concurrent runs.
        cpus: Cores per run.

    Returns:
        The table and the failed runs.
    """
    output_directory = Path(os.path.abspath(expand_path(output_directory)))
    device = _get_device(sweep)
    _check_output_directory(output_directory)
    check_writable(output_directory)
    cluster.check_cluster(address)
    runs = RunIndex(sweep, output_directory)
    validate_runs(runs)
    with _lock_directory(output_directory) as lock, contextlib.ExitStack() as stack:
        stack.callback(_write_tables, runs, lock)
        resources = None
        for is_refinement in (False, True):  # the first stage's metrics select the runs to refine
            lock.check_held()
            stage = [run for run in runs.list_runs() if bool(run.parent) == is_refinement]
            for run in stage:
                legacy.claim_directory(run.path, run.name)
            pending = [run for run in stage if run.state != "finished"]
            if not pending:
                continue
            if not resources:
                stack.enter_context(cluster.connect_ray(address))
                resources = cluster.compute_resources(cluster.get_node_resources(), device, sweep.options.per_gpu, cpus)
            _execute_stage(pending, resources, jobs)
    return Table(runs), [run for run in runs.list_runs() if run.state == "failed"]


def describe_dry_run(sweep: Sweep, output_directory: Path, cpus: int | None = None) -> Iterator[str]:
    """Yield the run list, the missing data and a time estimate, without downloading or writing anything."""
    device = _get_device(sweep)
    _check_output_directory(output_directory)
    runs, missing_data = RunIndex(sweep, output_directory, download=False), find_missing_data(sweep)
    rows: dict[Cell, list[list[str]]] = {}
    pending: list[Workload] = []
    for cell in sweep.cells_by_task:
        has_data = not any(missing_data.keys() & get_dataset_names(values) for values in _get_initial_settings(cell))
        with _prefix_errors(cell):
            candidates = runs.get_candidates(cell) if has_data else [[] for _ in cell.points]
            workloads = [Workload.from_cell(runs, cell, point) if has_data else None for point in cell.points]
        rows[cell] = []
        for point, point_runs, workload in zip(cell.points, candidates, workloads, strict=True):
            steps = workload.config.steps if workload else (cell.settings | point).get("steps")
            steps_text = f"{steps:,}" if steps else "?"
            state_by_seed = {run.settings["seed"]: run.state for run in point_runs}
            for seed in sweep.seeds:
                state = state_by_seed.get(seed, "new" if has_data else "without data")
                rows[cell].append([cell.row, cell.task, str(seed), state, steps_text, format_assignments(point)])
                pending += [workload] if workload and state != "finished" else []
    table_rows = [row for cell in sweep.cells for row in rows[cell]]
    states = collections.Counter(row[3] for row in table_rows)
    counts = ", ".join(f"{count:,} {state}" for state, count in states.items())
    reasons = [f"  {name}: {reason}" for name, reason in missing_data.items()]
    data = "\n".join(["Missing data:", *reasons]) if missing_data else "All data is in place."
    table = format_rows([["method", "task", "seed", "state", "steps", "grid point"], *table_rows])
    yield f"{table}\n\n{len(table_rows):,} runs in {output_directory}: {counts}.\n{data}"
    if pending:
        subject = "unfinished runs" + " that have their data" * bool(missing_data)
        yield f"The {subject} have {sum(workload.config.steps for workload in pending):,} steps in all."
        yield estimate.format_estimate(pending, choose_device(device), cpus or 1)


def find_missing_data(sweep: Sweep) -> dict[str, str]:
    """Map the name of each unavailable dataset to its download directory or its error message."""
    required = {
        (data, values["data_root"], values.get("skip_bad_images", False))
        for cell in sweep.cells
        for values in _get_initial_settings(cell)
        for data in get_dataset_names(values)
    }
    missing = {}
    for data, root, skip_bad in sorted(required):
        if needs_download(data, root):
            missing[data] = f"will be downloaded to {root}"
            continue
        try:
            if not isinstance(resolve_data(data, expand_path(root)), TableData):  # converting one needs its source
                open_unlabelled(data, root, skip_bad)
        except UserError as error:
            missing[data] = str(error)
    return missing


def validate_runs(runs: RunIndex) -> None:
    """Open each task and build each model once, so that downloads and errors happen before any run starts."""
    sweep, built_models, checked_digests = runs.sweep, set(), set()
    selects_by_labels = sweep.has_grid and sweep.options.choose == "target_labels"
    for cell in sweep.cells_by_task:
        with _prefix_errors(cell):
            for point, point_runs in zip(cell.points, runs.get_candidates(cell), strict=True):
                values = cell.settings | point
                opened_data = runs.open_data(cell.refines.settings if cell.refines else values)
                if (
                    selects_by_labels or values.get("select") == "target_labels"
                ) and opened_data.digest not in checked_digests:
                    _check_validation_labels(opened_data.task)
                    checked_digests.add(opened_data.digest)
                if cell.refines or all(run.is_trained for run in point_runs):
                    continue
                request = create_training_request(values, None, None)
                config, method_settings = resolve_settings(request, opened_data.task)
                model_settings = [getattr(config, name) for name in get_setting_names(Config, Role.MODEL)]
                if (model := (opened_data.digest, *model_settings)) not in built_models:
                    # Four samples suffice. Work proportional to the dataset size is left to the workers.
                    subset = opened_data.task.map_datasets(lambda images: images.subset(range(min(len(images), 4))))
                    prepared = prepare_run(request, subset, config, method_settings, torch.device("cpu"))
                    request.method.check(prepared.factory.architecture)
                    prepared.factory.architecture.build()
                    built_models.add(model)


def _get_initial_settings(cell: Cell) -> list[Values]:
    """Return the settings at each grid point of `cell`, or of the cell that it refines."""
    return [(cell.refines or cell).settings | point for point in (cell.refines or cell).points]


@contextlib.contextmanager
def _prefix_errors(cell: Cell) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{cell.row} on {cell.task}: {error}") from None


def _check_validation_labels(task: Task) -> None:
    target, test = task.target, task.test
    if target.labels is None:
        raise UserError(f"selection by target_labels requires labels, but target={target.name} has none")
    if test is not None and compute_overlap(test, target) > 0.5:
        raise UserError(
            f"target={target.name} overlaps the evaluation set, so target_labels would choose by test labels; "
            "choose a label-free metric, or give the task a separate target_test"
        )


def _execute_stage(runs: list[Run], resources: dict[str, float], jobs: int | None) -> None:
    gpus, cpus = resources.get("GPU"), resources["CPU"]
    allocation = f"{cpus} core{'s' * (cpus > 1)}" if gpus is None else f"{gpus:.2g} of a GPU"
    action = "refine" if runs[0].parent else "train"
    log.info("%s run%s to %s, each on %s", f"{len(runs):,}", "s" * (len(runs) > 1), action, allocation)
    for run in runs:
        run.error_path.unlink(missing_ok=True)
    count = 0

    def record_result(run: Run, error: str | None) -> None:
        nonlocal count
        count += 1
        if error:
            run.error_path.parent.mkdir(exist_ok=True)
            run.error_path.write_text(error, "utf-8", "backslashreplace")
        status = f"failed: {read_failure_reason(run)}" if error else "finished"
        log.info("[%d/%d] %s %s", count, len(runs), run.name, status)

    cluster.execute_runs(runs, resources, jobs, record_result)


def read_failure_reason(run: Run) -> str:
    return run.error_path.read_text("utf-8").partition("\n")[0]


def _get_device(sweep: Sweep) -> str:
    devices = {(cell.settings | point).get("device", "auto").lower() for cell in sweep.cells for point in cell.points}
    if len(devices) > 1 or not devices <= {"auto", "cpu", "cuda"}:
        raise UserError(f"a sweep needs one device of auto, cpu and cuda (see CUDA_VISIBLE_DEVICES), not {devices}")
    return devices.pop()


def _check_output_directory(output_directory: Path) -> None:
    if output_directory.exists() and not (
        output_directory.is_dir() and ((output_directory / MARKER_FILE).exists() or not os.listdir(output_directory))
    ):
        raise UserError(f"{output_directory} exists and is not a sweep directory; choose another --out")


def _lock_directory(output_directory: Path) -> "contextlib.closing[DirectoryLock]":
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / MARKER_FILE).touch()
    return contextlib.closing(DirectoryLock(output_directory, f"another sweep is running in {output_directory}"))


def _write_tables(runs: RunIndex, lock: DirectoryLock) -> None:
    lock.check_held()
    table = Table(runs)
    for name, text in (("table.md", table.format_markdown()), ("table.csv", table.format_csv())):
        with open_atomic(runs.output_directory / name) as file:
            file.write(text.encode())
