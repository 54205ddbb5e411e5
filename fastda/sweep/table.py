"""Formats a sweep's results as plain text, Markdown and CSV."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from fastda.storage.atomic_write import escape_csv_formula
from fastda.storage.run_directory import SUMMARY_FILE
from fastda.sweep.runs import RunIndex, Selection
from fastda.sweep.spec import Cell, Values
from fastda.training.evaluation import VALIDATION_SIZE

_VALIDATION_SET = f"up to {VALIDATION_SIZE:,} target training images"
CSV_HEADER = ("method", "task", "measure", "mean", "std", "seeds", "complete", "paper", "chosen", "chosen_by", "runs")
METRIC_DESCRIPTIONS = {
    "silhouette": f"the silhouette of the predicted classes on {_VALIDATION_SET} (no labels)",
    "nuclear_norm": f"the nuclear norm on {_VALIDATION_SET} (no labels)",
    "information": f"information maximisation on {_VALIDATION_SET} (no labels)",
    "target_labels": f"accuracy on {_VALIDATION_SET} (TARGET LABELS WERE USED)",
}


@dataclass(frozen=True)
class CellResult:
    cell: Cell
    selection: Selection
    metric: str  # target_accuracy, or nuclear_norm for an unlabelled target
    values: list[float]  # by seed
    is_complete: bool  # whether all contributing runs are finished
    used_labels: bool  # to select a checkpoint

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def standard_deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    def __str__(self) -> str:
        digits, is_labelled = (1, True) if self.metric == "target_accuracy" else (3, False)
        formatted = " ± ".join(f"{x:.{digits}f}" for x in (self.mean, self.standard_deviation) if x is not None)
        markers = "†" * (not is_labelled) + "*" * (not self.is_complete)
        return (formatted + markers if formatted else "no result") + _format_paper_result(self.cell.paper)


class Table:
    def __init__(self, runs: RunIndex) -> None:
        self.sweep = runs.sweep
        results = {cell: _summarize_cell(runs, cell) for cell in self.sweep.cells_by_task}
        self.results = [results[cell] for cell in self.sweep.cells]

    def build_grid(self) -> list[list[str]]:
        """Return one row per method and one column per task, plus the mean of each row that has every accuracy."""
        tasks, rows = list(dict.fromkeys(result.cell.task for result in self.results)), []
        for name in dict.fromkeys(result.cell.row for result in self.results):
            row = {result.cell.task: result for result in self.results if result.cell.row == name}
            means = [cell.mean for cell in row.values() if cell.mean is not None and cell.metric == "target_accuracy"]
            paper_results = [result.cell.paper for result in row.values() if result.cell.paper is not None]
            mean = f"{statistics.fmean(means):.1f}" if len(means) == len(tasks) else "-"
            mean += "*" * (mean != "-" and not all(result.is_complete for result in row.values()))
            mean += _format_paper_result(statistics.fmean(paper_results) if len(paper_results) == len(tasks) else None)
            rows.append([name, *(str(row.get(task, "-")) for task in tasks), mean])
        return [row if len(tasks) > 1 else row[:-1] for row in [["", *tasks, "mean"], *rows]]

    def format_notes(self) -> list[str]:
        sweep, results, criterion = self.sweep, self.results, METRIC_DESCRIPTIONS[self.sweep.options.choose]
        seed_count = len(sweep.seeds)
        aggregation = f"mean ± standard deviation over {seed_count} seeds" if seed_count > 1 else "one seed"
        has_paper = any(result.cell.paper is not None for result in results)
        notes = [f"Target accuracy in percent: {aggregation}." + " In brackets, the paper's figure." * has_paper]
        if any(result.metric != "target_accuracy" for result in results):
            notes.append("† The target has no labels: the nuclear norm of its predictions, where 1 is best.")
        if any(result.values and not result.is_complete for result in results):
            notes.append("* Some of its runs failed or are unfinished, and are left out.")
        if sweep.overrides:
            overrides = format_assignments(sweep.overrides)
            notes.append(f"Changed from the file: {overrides}." + " Not the paper's setup." * has_paper)
        notes.append(f"Settings were chosen by {criterion}." if sweep.has_grid else "No grid.")
        if any(result.used_labels for result in results):
            notes.append(f"Some checkpoints were chosen by {METRIC_DESCRIPTIONS['target_labels']}.")
        return notes + [sweep.options.note] * bool(sweep.options.note)

    def build_selection_rows(self) -> list[list[str]]:
        selected = [result for result in self.results if len(result.cell.points) > 1 and result.values]
        rows = [[result.cell.row, result.cell.task, format_assignments(result.selection.point)] for result in selected]
        return rows and [["method", "task", "chosen"], *rows]

    def format_text(self) -> str:
        grid, selections = format_rows(self.build_grid()), format_rows(self.build_selection_rows())
        return "\n\n".join(filter(None, [self.sweep.options.title, grid, "\n".join(self.format_notes()), selections]))

    def format_markdown(self) -> str:
        title = f"# {_escape_markdown(self.sweep.options.title)}"
        notes = "\n".join(f"- {_escape_markdown(note)}" for note in self.format_notes())
        grid, selections = map(_format_markdown_table, (self.build_grid(), self.build_selection_rows()))
        return "\n\n".join(filter(None, [title, grid, notes, selections])) + "\n"

    def format_csv(self) -> str:
        file = io.StringIO()
        rows = csv.writer(file)
        rows.writerow(CSV_HEADER)
        for result in self.results:
            formatted = [None if x is None else round(x, 4) for x in (result.mean, result.standard_deviation)]
            metric = self.sweep.options.choose if len(result.cell.points) > 1 and result.values else ""
            run_names = " ".join(run.path.name for run in result.selection.runs)
            selection = [metric and format_assignments(result.selection.point), metric, run_names]
            names = [escape_csv_formula(result.cell.row), escape_csv_formula(result.cell.task), result.metric]
            rows.writerow([*names, *formatted, len(result.values), result.is_complete, result.cell.paper, *selection])
        return file.getvalue()


def format_assignments(values: Values) -> str:
    return ", ".join(f"{name}={str(v).lower() if isinstance(v, bool) else v}" for name, v in values.items())


def format_rows(rows: Sequence[Sequence[str]], table_format: str = "plain") -> str:
    """Align `rows`, of which the first is the header, in a tabulate format."""
    cells = [[" ".join(cell.split()) for cell in row] for row in rows]
    return tabulate(cells, "firstrow", table_format, disable_numparse=True) if cells else ""


def _summarize_cell(runs: RunIndex, cell: Cell) -> CellResult:
    selection = runs.select_point(cell)
    summaries = [run.read_json(SUMMARY_FILE) for run in selection.runs]
    metric = "nuclear_norm" if any(summary["target_accuracy"] is None for summary in summaries) else "target_accuracy"
    all_runs = [run for stage in (cell, cell.refines) if stage for point in runs.get_candidates(stage) for run in point]
    reported = [run for selected in selection.runs for run in (selected, selected.parent) if run]
    used_labels = any(run.settings.get("select") == "target_labels" for run in reported)
    is_complete = all(run.state == "finished" for run in all_runs)
    return CellResult(cell, selection, metric, [summary[metric] for summary in summaries], is_complete, used_labels)


def _format_paper_result(accuracy: float | None) -> str:
    return "" if accuracy is None else f" ({accuracy:.1f})"


def _format_markdown_table(rows: list[list[str]]) -> str:
    return format_rows([list(map(_escape_markdown, row)) for row in rows], "github")


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))
