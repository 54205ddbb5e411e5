"""Reads a run's config, log and summary for the report, tolerating corrupt files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fastda.analysis.findings import Findings
from fastda.config.io import DERIVED_FROM_KEY, DERIVED_KEY, read_toml
from fastda.errors import UserError
from fastda.storage.run_directory import CONFIG_FILE, SUMMARY_FILE, read_metrics, read_summary
from fastda.training.evaluation import has_collapsed


class Note(NamedTuple):
    text: str
    cause: str = ""  # exception message, which may contain paths


@dataclass
class ReportedRun:
    name: str
    config: dict[str, Any]
    records: list[dict[str, Any]]
    metrics: dict[str, Any]  # the summary, or the last logged values of an unfinished run
    notes: list[Note] = field(default_factory=list)
    changes: list[list[Any]] = field(default_factory=list)  # relative to the source-only model: [from, to, count]
    class_shares: dict[str, Any] = field(default_factory=dict)  # in percent, the largest first
    class_share_ranges: dict[str, list[float]] = field(default_factory=dict)
    verdict: dict[str, str] = field(default_factory=dict)  # see `Verdict`; empty for a run of an earlier release
    findings: Findings | None = None

    def get_series(self, name: str) -> tuple[list[int], list[float]]:
        records = [record for record in self.records if name in record]
        return [record["step"] for record in records], [record[name] for record in records]


def read_run(path: Path, name: str) -> ReportedRun:
    if not (path / CONFIG_FILE).is_file():
        raise UserError(f"{path} is not a run directory: it has no {CONFIG_FILE}")
    config = {k: v for k, v in read_toml(path / CONFIG_FILE).items() if k not in (DERIVED_KEY, DERIVED_FROM_KEY)}
    records = [record for record in map(_filter_numeric, read_metrics(path)) if "step" in record]
    summary = read_summary(path) or {}
    run = ReportedRun(name, config, records, _filter_numeric(summary))
    run.changes = [entry for entry in _get_typed(summary, "changes", list) if _has_types(entry, [str, str, int])]
    run.class_shares = _filter_numeric(_get_typed(summary, "class_shares", dict))
    ranges = _get_typed(summary, "class_share_ranges", dict)
    run.class_share_ranges = {name: bounds for name, bounds in ranges.items() if _has_types(bounds, [float, float])}
    run.verdict = {key: str(text) for key, text in _get_typed(summary, "verdict", dict).items()}
    if not run.metrics:
        run.metrics = {name: value for record in records for name, value in record.items()}
        run.metrics["steps"] = run.metrics.get("step", 0)
        state = "Its summary is damaged" if (path / SUMMARY_FILE).exists() else "Unfinished"
        fallback = "The metrics are the last logged ones, and the model is the last checkpoint."
        run.notes.append(Note(f"{state}: its log ends at step {run.metrics['steps']:,}. {fallback}"))
    if "signs_of_failure" in summary:
        run.notes += [Note(str(warning)) for warning in _get_typed(summary, "signs_of_failure", list)]
    elif {"class_balance", "largest_class_share"} <= run.metrics.keys() and has_collapsed(run.metrics):
        percentage = run.metrics["largest_class_share"]
        run.notes.append(Note(f"Predictions have collapsed: {percentage:.0f}% of the target goes to one class."))
    if config.get("select") == "target_labels":
        run.notes.append(Note("Labels of target training images chose its checkpoint."))
    if count := run.metrics.get("labelled_target"):
        run.notes.append(Note(f"The labels of {count:,} target images trained."))
    return run


def _get_typed(summary: dict[str, Any], name: str, expected_type: type) -> Any:
    return summary[name] if isinstance(summary.get(name), expected_type) else expected_type()


def _has_types(entry: Any, types: list[type]) -> bool:
    return isinstance(entry, list) and list(map(type, entry)) == types


def _filter_numeric(record: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `record` whose values are plottable numbers."""
    return {name: value for name, value in record.items() if type(value) in (int, float) and abs(value) < 1e100}
