"""The tables that a run prints before and after its progress bar."""

import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from fastda.adaptation.distillation import HypothesisReport
from fastda.engine.device import describe_device
from fastda.engine.precision import choose_dtype
from fastda.engine.step import Engine
from fastda.pipelines.tables.schema import describe_schema
from fastda.training.evaluation import VALIDATION_SIZE
from fastda.training.preparation import PreparedRun
from fastda.training.summary import RunSummary
from fastda.training.verdict import format_percentage

EXAMPLE_COMMAND = "fastda train --method coda_bn --amp --source mnist --target svhn"
SELECTION_DESCRIPTIONS = {
    "last": "the last",
    "information": "the best information maximisation (no labels)",
    "nuclear_norm": "the best nuclear norm (no labels)",
    "target_labels": f"the best accuracy on up to {VALIDATION_SIZE:,} target training images (TARGET LABELS WERE USED)",
}


def format_table(rows: Sequence[tuple[str, str]]) -> str:
    """Format (label, value) rows as two indented, aligned columns."""
    return textwrap.indent(tabulate(rows, tablefmt="plain", disable_numparse=True), "  ")


def print_run_header(run: PreparedRun, engine: Engine, path: Path) -> None:
    """Print the method, datasets, model and device of `run`, whose run directory is `path`."""
    config, task, hypothesis_count = engine.config, run.factory.task, len(engine.method.network.members)
    if config.target == "digits_photo":
        print(f"This is a demonstration on two small embedded digit datasets. For real data:\n  {EXAMPLE_COMMAND}\n")
    world_size = engine.distributed.world_size
    execution = [describe_device(engine.device), choose_dtype(config.amp, engine.device)[1]]
    execution += ["one CUDA graph a step"] * engine.uses_graph + [f"{world_size} ranks"] * (world_size > 1)
    resume_note = f", resumed at {engine.step_count:,}" if engine.step_count else ""
    unit = "vectors" if run.preprocess.vectors else "images"
    input_format = run.preprocess.describe() + ", cropped and mirrored at random" * config.augment
    rows = [("method", f"{config.method}, {hypothesis_count} hypothes{'es' if hypothesis_count > 1 else 'is'}")]
    if engine.method.uses_source:
        rows.append(("source", f"{task.source.name}: {len(task.source):,} {unit}, {len(task.classes)} classes"))
    rows.append(("target", f"{task.target.name}: {len(task.target):,} {unit}"))
    if (labelled := task.labelled_target) is not None:
        rows.append(("labelled target", f"{labelled.name}: {len(labelled):,} {unit}, LABELS USED FOR TRAINING"))
    if run.encoder:
        rows.append(("encoder", f"{config.encoder}, frozen, on {input_format}"))
        input_format = run.factory.architecture.preprocess.describe()
    if task.table_schema:
        rows.append(("table", describe_schema(task.table_schema)))
    if run.standardiser:
        rows.append(("scaling", run.standardiser.describe()))
    rows += [
        ("model", f"{config.model}{f', width {config.width}' if config.width else ''}, on {input_format}"),
        ("steps", f"{config.steps:,} of {config.batch_size} {unit} per domain{resume_note}"),
        ("device", ", ".join(execution)),
        ("data loader", engine.loader.description),
        ("run", str(path)),
    ]
    print(format_table(rows), flush=True)


def print_run_summary(summary: RunSummary, path: Path) -> None:
    """Print the verdict and the metrics of `summary`, the results of the run directory `path`."""
    rows, count, changed, fell_back = [], summary["images_scored"], summary["changed_share"], summary["fell_back"]
    if changed is not None and not fell_back:
        rows.append(("adaptation changed", f"{changed:.1f}% of {count:,} predictions"))
    if changes := summary["changes"][:3]:
        rows.append(("top changes", ", ".join(f"{old} to {new} ({frequency:,})" for old, new, frequency in changes)))
    if summary["source_accuracy"] is not None:
        rows.append(("source accuracy", f"{summary['source_accuracy']:.2f}%, on training samples"))
    if summary["target_accuracy"] is None:
        rows.append(("target accuracy", "unknown: the target has no labels"))
    else:
        comparison = "" if changed is None else f"; without adaptation {summary['baseline_accuracy']:.2f}%"
        comparison = f"; the adapted model's is {summary['adapted_accuracy']:.2f}%" if fell_back else comparison
        rows.append(("target accuracy", f"{summary['target_accuracy']:.2f}% of {count:,} images{comparison}"))
    if summary["labelled_target"]:
        rows.append(("target labels", f"{summary['labelled_target']:,} used for training"))
    if accuracies := [f"{value:.2f}%" for name, value in summary.items() if name.startswith("target_accuracy_")]:
        rows.append(("each hypothesis", ", ".join(accuracies)))
    if summary["teacher"]:
        rows.append(("teacher", _format_teacher(summary["teacher"])))
    selection = f"step {summary['selected_step']:,}: {SELECTION_DESCRIPTIONS[summary['selected_by']]}"
    step_time = f", {summary['ms_per_step']:,.2f} ms a step" if summary["ms_per_step"] else ""
    rows += [
        ("class prior", _format_class_prior(summary["class_shares"], summary["class_share_ranges"])),
        ("model", "the source-only model" if fell_back else selection),
        ("time", f"{summary['seconds']:,.0f} s{step_time}"),
    ]
    if summary["skipped_steps"]:
        rows.append(("skipped", f"{summary['skipped_steps']:,} steps with NaN or Inf"))
    quoted_path, verdict = shlex.quote(str(path)), summary["verdict"]
    next_steps = "\n".join(step.replace("RUN", quoted_path) for step in verdict["next_step"].split("; "))
    verdict_rows = [("expected accuracy", verdict["accuracy"]), ("verdict", verdict["trust"])]
    verdict_rows += [("warning", textwrap.fill(message, 96)) for message in summary["signs_of_failure"]]
    for table in ([*verdict_rows, ("next", next_steps)], [*rows, ("run", str(path))]):
        print(f"\n{format_table(table)}")


def _format_teacher(reports: list[HypothesisReport]) -> str:
    """Tabulate each hypothesis's weight and its agreement with the ensemble on the target."""
    rows = [
        (report["name"], f"weight {report['weight']:.0f}%", f"agrees on {report['agreement']:.0f}%", report["encoder"])
        for report in reports
    ]
    return tabulate(rows, tablefmt="plain")


def _format_class_prior(percentages: dict[str, float], ranges: dict[str, list[float]]) -> str:
    """List the four most frequent classes, and count those below a tenth of the uniform frequency."""
    text = ", ".join(
        f"{name} {format_percentage(percent, ranges.get(name))}" for name, percent in list(percentages.items())[:4]
    )
    count, rare_count = len(percentages), sum(percent < 10 / len(percentages) for percent in percentages.values())
    return text + ", ..." * (count > 4) + f"; {rare_count} of {count} are rare or missing" * bool(rare_count)
