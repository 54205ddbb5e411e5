"""Builds the tables and plots of the report's sections."""

import collections
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastda.analysis import plots, thumbnails
from fastda.analysis.findings import Alignment, Findings
from fastda.analysis.plots import Curve
from fastda.analysis.run import ReportedRun
from fastda.pipelines.datasets import location
from fastda.pipelines.datasets.base import FileList
from fastda.training.verdict import format_percentage

MAX_TABLE_CLASSES = 31  # above this class count, the confusion matrix is a heat map
MAX_HEAT_MAP_SIZE = 400  # rows and columns
LOW_CONFIDENCE_COUNT = 18  # lowest-confidence images shown
OVERVIEW_ITEM_COUNT = 5  # prediction changes and largest classes listed
CONFUSED_PAIR_COUNT = 10  # class pairs listed beside a heat map
LOGGED_METRICS = {  # log key: (title, format, help text)
    "target_accuracy": ("Target accuracy", "{:.2f}%", "Of the model that predicts."),
    "agreement": ("Agreement", "{:.2f}%", "How often the hypotheses give a target image the same class."),
    "information": ("Information", "{:.3f}", "Near 1 when predictions are confident, right or not."),
    "nuclear_norm": ("Nuclear norm", "{:.3f}", "Of the matrix of probabilities; it reads like information."),
    "class_balance": ("Class balance", "{:.3f}", "1 when classes are predicted equally often, 0 when only one is."),
}


class Row(NamedTuple):
    title: str
    cells: list[str]  # one per run
    help: str = ""


class Panel(NamedTuple):
    title: str
    picture: str
    help: str = ""


def build_overview(runs: Sequence[ReportedRun], paths: bool) -> list[Row]:
    """Return the rows of the overview table, omitting those for which no run has a value."""
    rows = []

    def add_row(title: str, template: str, value: Callable[[ReportedRun], Any], help: str = "") -> None:
        values = [value(run) for run in runs]
        if any(v is not None for v in values):
            rows.append(Row(title, ["n/a" if v is None else template.format(v) for v in values], help))

    def from_log(name: str) -> Callable[[ReportedRun], Any]:
        return lambda run: run.metrics.get(name)

    def from_findings(value: Callable[[Findings], Any]) -> Callable[[ReportedRun], Any]:
        return lambda run: run.findings and value(run.findings)

    def get_source_accuracy(run: ReportedRun) -> float | None:
        analysed = from_findings(lambda findings: findings.source.accuracy)
        return run.metrics.get("source_accuracy", analysed(run))

    def format_changes(run: ReportedRun) -> str | None:
        return "\n".join(f"{old} → {new} ({count:,})" for old, new, count in run.changes[:OVERVIEW_ITEM_COUNT]) or None

    def format_class_prior(run: ReportedRun) -> str | None:
        largest = list(run.class_shares.items())[:OVERVIEW_ITEM_COUNT]
        return (
            "\n".join(
                f"{name} {format_percentage(percent, run.class_share_ranges.get(name))}" for name, percent in largest
            )
            or None
        )

    add_row("Predictions changed", "{:.1f}%", from_log("changed_share"), "Relative to the source-only model.")
    add_row("Most often", "{}", format_changes, "From which class to which, and how many images.")
    source_help = "On a sample of the training images. The target's batch statistics can lower it."
    add_row("Source accuracy", "{:.2f}%", get_source_accuracy, source_help)
    add_row("Source-only accuracy", "{:.2f}%", from_log("baseline_accuracy"), "On the target, without adaptation.")
    title, template, help = LOGGED_METRICS["target_accuracy"]
    add_row(title, template, from_log("target_accuracy"), help)
    add_row("Largest classes", "{}", format_class_prior, "Estimated percentages of the target, with their ranges.")
    scored_help = "The target images behind the scores above: a sample, if the target has more."
    add_row("Images scored", "{:,}", from_log("images_scored"), scored_help)
    identifying_rows = [row for row in build_setting_rows(runs, paths) if row.title in ("method", "source", "target")]
    rows += [row._replace(title=row.title.title()) for row in identifying_rows]
    add_row("Steps", "{:,}", from_log("steps"))
    add_row("Time a step", "{:,.2f} ms", from_log("ms_per_step"))
    sizes = from_findings(lambda findings: f"source: {findings.source.extent}\ntarget: {findings.target.extent}")
    add_row("Images analysed", "{}", sizes, "For all that follows.")
    if any(run.metrics.get("target_accuracy") is None for run in runs):  # labels may have been added after training
        accuracy = from_findings(lambda findings: findings.target.accuracy if findings.is_labelled else None)
        add_row("Analysed accuracy", "{:.2f}%", accuracy, "On the target images analysed here.")
    confidence = from_findings(lambda findings: 100 * findings.target.probabilities[:, 0].mean())
    add_row("Target confidence", "{:.1f}%", confidence, "The mean probability of the predicted class.")
    distance = from_findings(lambda findings: findings.alignment and findings.alignment.a_distance)
    add_row("A-distance", "{:.2f}", distance, "0 when a linear classifier cannot tell the domains apart, 2 at most.")
    return rows


def plot_metrics(runs: Sequence[ReportedRun], colours: Sequence[str]) -> list[Panel]:
    panels = []
    for name, (title, template, help) in LOGGED_METRICS.items():
        curves = _build_curves(runs, colours, name)
        extra_keys = [key for key in _get_metric_names(runs) if key.startswith(f"{name}_") and key != f"{name}_1"]
        curves += [curve._replace(dashed=True) for key in extra_keys for curve in _build_curves(runs, colours, key)]
        if curves:
            help += " Dashed: the other hypotheses." * bool(extra_keys)
            panels.append(Panel(title + " (%)" * template.endswith("%"), plots.plot_lines(curves), help))
    return panels


def plot_losses(runs: Sequence[ReportedRun], colours: Sequence[str]) -> list[Panel]:
    names = sorted(name for name in _get_metric_names(runs) if name.startswith("loss/"))
    curves = {name.removeprefix("loss/"): _build_curves(runs, colours, name) for name in names}
    return [Panel(name, plots.plot_lines(item)) for name, item in curves.items() if item]


def build_knn_groups(runs: Sequence[ReportedRun], colours: Sequence[str]) -> list[dict[str, Any]]:
    """One table and plot for the runs with target labels, and one for those without."""
    groups = []
    for is_labelled in (True, False):
        rows = [
            (run.name, colour, run.findings.alignment.knn)
            for run, colour in zip(runs, colours, strict=True)
            if run.findings and run.findings.alignment and run.findings.is_labelled == is_labelled
        ]
        if rows:
            k_values = sorted({k for *_, scores in rows for k in scores})
            curves = [Curve(list(scores), list(scores.values()), colour) for _, colour, scores in rows]
            picture = plots.plot_lines(curves, "k", k_values)
            groups.append({"is_labelled": is_labelled, "k_values": k_values, "rows": rows, "picture": picture})
    return groups


def plot_embeddings(alignment: Alignment, classes: int) -> list[str]:
    """Return three t-SNE plots: both domains coloured by domain, then each domain coloured by class."""
    combined, palette = np.concatenate([points for points, _ in alignment.maps]), plots.get_colours(classes)
    by_domain = np.repeat(plots.DOMAIN_COLOURS, [len(points) for points, _ in alignment.maps]).tolist()
    by_class = [plots.plot_scatter(points, [palette[k] for k in labels], combined) for points, labels in alignment.maps]
    return [plots.plot_scatter(combined, by_domain, combined), *by_class]


def compute_confusion(findings: Findings) -> dict[str, Any]:
    """Count the pairs (label, prediction), or without labels (prediction, second most probable class).

    Above MAX_HEAT_MAP_SIZE classes, adjacent classes are binned.
    """
    target, names = findings.target, findings.model.classes
    rows, columns = target.classes, target.top_classes[:, 0 if findings.is_labelled else 1]
    count, size = len(names), min(len(names), MAX_HEAT_MAP_SIZE)
    counts = np.bincount(rows * size // count * size + columns * size // count, minlength=size**2).reshape(size, size)
    fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
    predicted = np.bincount(target.predicted, minlength=count) / len(target.predicted)
    section = {"counts": counts, "fractions": fractions, "predicted": predicted, "source": findings.source_prior}
    if count <= MAX_TABLE_CLASSES:
        return section
    pair_counts = collections.Counter((names[a], names[b]) for a, b in zip(rows, columns, strict=True) if a != b)
    return section | {
        "picture": plots.plot_heat_map(fractions),
        "pairs": [(*pair, frequency) for pair, frequency in pair_counts.most_common(CONFUSED_PAIR_COUNT)],
        "most_predicted": np.argsort(-predicted, kind="stable")[:CONFUSED_PAIR_COUNT],
    }


def list_lowest_confidence(findings: Findings, pictures: bool, paths: bool) -> list[dict[str, Any]]:
    target, names, preprocess = findings.target, findings.model.classes, findings.model.preprocess
    has_files, show_pictures = isinstance(target.images.images, FileList), pictures and not preprocess.vectors
    return [
        {
            "picture": thumbnails.encode_thumbnail(target.images.load_image(i), preprocess) if show_pictures else None,
            "location": (target.images.get_path(i) if paths else None) if has_files else f"row {target.indices[i]}",
            "top_classes": [(names[k], p) for k, p in zip(target.top_classes[i], target.probabilities[i], strict=True)],
            "label": names[target.classes[i]] if findings.is_labelled else None,
        }
        for i in np.argsort(target.probabilities[:, 0], kind="stable")[:LOW_CONFIDENCE_COUNT].tolist()
    ]


def build_setting_rows(runs: Sequence[ReportedRun], paths: bool) -> list[Row]:
    names = dict.fromkeys(name for run in runs for name in run.config if paths or name != "data_root")
    return [Row(name, [_format_setting(run.config.get(name, ""), paths) for run in runs]) for name in names]


def _format_setting(value: Any, paths: bool) -> str:
    """Format a setting's `value`. Without `paths`, each path is reduced to its basename."""

    def shorten_path(path: str) -> str:
        return f"…/{os.path.basename(path.rstrip(os.sep))}" if os.sep in path else path

    if isinstance(value, list):
        return ", ".join(_format_setting(item, paths) for item in value)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if paths:
        return text
    path, options = location.split_options(text)
    return location.join_options(shorten_path(path), {name: shorten_path(item) for name, item in options.items()})


def select_differing_rows(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if len(set(row.cells) - {""}) > 1]


def _get_metric_names(runs: Sequence[ReportedRun]) -> list[str]:
    return sorted({name for run in runs for record in run.records for name in record})


def _build_curves(runs: Sequence[ReportedRun], colours: Sequence[str], name: str) -> list[Curve]:
    curves = [Curve(*run.get_series(name), colour) for run, colour in zip(runs, colours, strict=True)]
    return [curve for curve in curves if curve.x]
