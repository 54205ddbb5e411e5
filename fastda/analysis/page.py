"""`report`: writes one self-contained HTML page for one or more runs."""

import functools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style

from fastda.analysis import alignment, plots, sections, templates
from fastda.analysis.findings import analyse_model
from fastda.analysis.run import Note, ReportedRun, read_run
from fastda.config.schema import PYTHON_OBJECT, Config
from fastda.engine.device import choose_device, configure_device
from fastda.errors import UserError
from fastda.inference import load
from fastda.models.foreign import UserModel
from fastda.pipelines.datasets.named import needs_download
from fastda.pipelines.task import Data, Task, exclude_trained_samples, open_task
from fastda.storage.atomic_write import open_atomic
from fastda.storage.paths import expand_path
from fastda.training.request import DATASET_ROLES, StrPath

_LOG_ONLY_NOTE = "Only its log is shown, without features, classes or images"
log = logging.getLogger("fastda")


def report(
    runs: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    images: int | None = None,
    pictures: bool = False,
    paths: bool = False,
    data_root: StrPath | None = None,
    source: Data | None = None,
    target: Data | None = None,
    target_test: Data | None = None,
    download: bool = False,
    device: str = "auto",
    model: UserModel | None = None,
) -> Path:
    """Write the page, as `fastda report` does. A run whose data or model is unavailable shows only its log.

    Args:
        runs: One run directory, or several to show side by side.
        out: The HTML file. It replaces an earlier report, and no other file.
        images: Samples to analyse per domain: by default 3,000, or 800 for photos.
        pictures: Embed the target images with the lowest confidence.
        paths: Show the paths of those images and of the datasets.
        data_root: Directory of the named datasets.
        source, target, target_test: Datasets that override the stored ones.
        download: Download missing named datasets.
        device: "auto", "cpu", "cuda" or "cuda:N".
        model: As for `fastda.load`.

    Returns:
        `out`.
    """
    directories = [expand_path(runs)] if isinstance(runs, str | os.PathLike) else list(map(expand_path, runs))
    out, selected_device = expand_path(out), choose_device(device)
    if not directories:
        raise UserError("runs is empty; pass at least one run directory")
    if images is not None and images < alignment.MIN_SAMPLE_COUNT:
        raise UserError(f"images must be at least {alignment.MIN_SAMPLE_COUNT}, not {images}")
    _check_output_path(out)
    reported_runs = list(map(read_run, directories, _get_display_names(directories, paths)))
    out.parent.mkdir(parents=True, exist_ok=True)
    roles = zip(DATASET_ROLES, (source, target, target_test), strict=True)
    data_overrides: dict[str, Any] = {role: data for role, data in roles if data is not None}

    @functools.lru_cache(1)  # runs often share data
    def open_cached_task(
        datasets: tuple[tuple[str, Any], ...],
        root: str,
        skip_bad: bool,
        classes: tuple[str, ...],
        class_ids: tuple[str, ...],
        schema_json: str,
    ) -> Task:
        return open_task(
            **dict(datasets) | data_overrides,
            data_root=root,
            skip_bad=skip_bad,
            classes=classes,
            class_ids=class_ids,
            table_schema=json.loads(schema_json),
        )

    def add_findings(path: Path, run: ReportedRun) -> Note | None:
        datasets = _get_stored_datasets(run.config, data_overrides)
        root = str(data_root or run.config.get("data_root", Config.data_root))
        is_user_defined = run.config.get("model") == PYTHON_OBJECT
        if missing := _describe_missing_input(
            datasets | data_overrides, root, download, is_user_defined and model is None
        ):
            return Note(f"{_LOG_ONLY_NOTE}: {missing}.")
        try:
            failure = "its model cannot be loaded"
            loaded = load(path, device=selected_device, model=model if is_user_defined else None)
            failure = "its data cannot be opened"
            task = open_cached_task(
                tuple(datasets.items()),
                root,
                loaded.config.skip_bad_images,
                loaded.classes,
                loaded.class_ids,
                json.dumps(loaded.table_schema),
            )
            task = exclude_trained_samples(task, loaded.read_trained_samples(root))
            failure = "its model does not work on the data"
            run.findings = analyse_model(loaded, task, images, functools.partial(log.info, "%s: %s", run.name))
            loaded.cpu()
        except UserError as error:
            return Note(f"{_LOG_ONLY_NOTE}: {failure}.", str(error))
        too_few_samples = Note(f"No neighbours or t-SNE: they need {alignment.MIN_SAMPLE_COUNT} images of each domain.")
        return None if run.findings.alignment else too_few_samples

    with open_atomic(out) as file, configure_device(selected_device):
        for path, run in zip(directories, reported_runs, strict=True):
            run.notes += filter(None, [add_findings(path, run)])
            for note in run.notes:
                log.warning("%s: %s", run.name, " ".join(note).strip())
        file.write(render_report(reported_runs, pictures, paths))
    return out


def render_report(runs: Sequence[ReportedRun], pictures: bool, paths: bool) -> bytes:
    context = {"sections": sections, "plots": plots, "zip": zip, "pictures": pictures, "paths": paths}
    with matplotlib.style.context("default"):
        colours = plots.get_colours(len(runs))
        return templates.render_template("report.html", runs=runs, colours=colours, **context)


def _get_stored_datasets(config: Mapping[str, Any], data_overrides: Mapping[str, Data]) -> dict[str, Any]:
    """Return the dataset arguments of `open_task`. Overriding the source also drops the additional sources."""
    datasets: dict[str, Any] = {role: str(config[role]) if role in config else None for role in DATASET_ROLES}
    if "source" not in data_overrides and isinstance(additional := config.get("further_sources"), list):
        datasets["further_sources"] = tuple(map(str, additional))
    return datasets


def _describe_missing_input(data: Mapping[str, Any], root: str, download: bool, is_model_missing: bool) -> str | None:
    """Return a description, free of paths, of the first unavailable input, or None."""
    role_pairs = [(role, dataset) for role, dataset in data.items() if role != "further_sources"]
    for role, dataset in role_pairs + [("source", dataset) for dataset in data.get("further_sources", ())]:
        if dataset is None and role != "target_test":
            return f"its config names no {role}"
        if isinstance(dataset, str) and dataset == PYTHON_OBJECT:
            return f"its {role} was a Dataset; name it with --{role.replace('_', '-')}, or pass it in Python"
        if not download and needs_download(dataset, root):
            return f"{dataset} is not under the data root; use --data-root, or --download"
    return "its model is your own; pass it again as model=(features, head), in Python" if is_model_missing else None


def _check_output_path(out: Path) -> None:
    is_link_or_device = out.is_symlink() or (out.exists() and not out.is_file())  # such as /dev/stdout
    if out.suffix.lower() not in (".html", ".htm") and not is_link_or_device:
        raise UserError(f"--out {out} must end in .html")
    templates.check_replaceable(out, "fastda", "report")


def _get_display_names(directories: Sequence[Path], paths: bool) -> list[str]:
    """Return each directory's basename. Duplicates are numbered or, with `paths`, shown as relative paths."""
    absolute_paths = [Path(os.path.abspath(path)) for path in directories]
    if len({path.name for path in absolute_paths}) == len(set(absolute_paths)):
        return [path.name for path in absolute_paths]
    if paths:
        return [os.path.relpath(path, os.path.commonpath(absolute_paths)) for path in absolute_paths]
    return [f"{path.name} ({number})" for number, path in enumerate(absolute_paths, 1)]
