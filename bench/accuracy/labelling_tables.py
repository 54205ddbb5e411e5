"""Prints the tables of docs/benchmarks.md that come from bench.accuracy.labelling and bench.accuracy.open_set."""

from collections.abc import Callable
from statistics import fmean

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from bench.accuracy.labelling import RESULTS_PATH, Row, read_results
from bench.tables import describe_source, print_table, read_json

LABELLING_CAPTION = "`labelling.csv`: AMD EPYC"
SPLIT_NAMES = {
    "unseen": "unseen families",
    "core": "18 design pairs",
    "development": "design pairs of Office-31 and PACS",
    "held_out": "held-out pairs",
    "pixels": "digits on pixels",
}


def group_rows(stage: str) -> dict[str, list[Row]]:
    """Return the results of `stage` by split. "before" is the first run's accuracy."""
    results, groups = read_results(RESULTS_PATH), {}
    for split, split_name in SPLIT_NAMES.items():
        rows = [
            row | {"before": results[case, "train", 0]["accuracy"]}
            for (case, row_stage, _), row in sorted(results.items())
            if (case.split, row_stage) == (split, stage)
        ]
        if rows:
            groups[split_name] = rows
    return groups


def compute_column_mean(rows: list[Row], name: str) -> float | None:
    values = [row[name] for row in rows if name in row]
    return fmean(values) if values else None


def count_rows(rows: list[Row], predicate: Callable[[Row], object]) -> str:
    return f"{sum(map(bool, map(predicate, rows)))} of {len(rows)}" if rows else ""


def is_in_range(row: Row) -> bool:
    return row["low"] <= row["accuracy"] <= row["high"]


def compute_confidence_error(rows: list[Row]) -> float:
    return fmean(abs(row["confidence"] - row["accuracy"]) for row in rows)


def print_confidence() -> None:
    columns = ["Cases", "Confidence error", "AUROC", "Source-only AUROC", "Warned, under 60%", "Warned, over 85%"]
    table = (
        [
            name,
            compute_confidence_error(rows),
            *(compute_column_mean(rows, key) for key in ("auroc", "baseline_auroc")),
            count_rows([row for row in rows if row["accuracy"] < 60], lambda row: row["warned"]),
            count_rows([row for row in rows if row["accuracy"] > 85], lambda row: row["warned"]),
            count_rows(rows, is_in_range),
            *(compute_column_mean(rows, key) for key in ("shares_covered", "interval_coverage")),
        ]
        for name, rows in group_rows("train").items()
    )
    print_table(
        [*columns, "Accuracy in range", "Class prior in range, %", "Coverage of `evaluate --labels`, %"],
        table,
        LABELLING_CAPTION,
    )


def print_left_out_calibration() -> None:
    """Refit the line of `calibrate_probabilities` to the design pairs, with each family left out in turn.

    The stored estimates are an invertible linear function of the raw ones, as log-odds, so the refit is equivalent.
    """
    design = {
        case: row
        for (case, stage, _), row in read_results(RESULTS_PATH).items()
        if stage == "train" and case.split in ("core", "development")
    }
    families = np.array([case.family for case in design])
    accuracies = np.array([row["accuracy"] for row in design.values()])
    log_odds = logit(np.array([min(row["expected"], 99.9) for row in design.values()]) / 100)

    def compute_errors(line: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return abs(100 * expit(line[0] * log_odds[mask] + line[1]) - accuracies[mask])

    errors = np.empty(len(design))
    for family in set(families):
        is_left_out = families == family
        fit = minimize(lambda *x: compute_errors(*x).mean(), [1, 0], args=(~is_left_out,), method="Nelder-Mead")
        errors[is_left_out] = compute_errors(fit.x, is_left_out)
    print(f"With each family left out of the fit, the {len(design)} design cases have an error of {errors.mean():.1f}.")


def print_refinement() -> None:
    groups = group_rows("refine") | {"leaves, `--labelled-target`": group_rows("labelled_target")[SPLIT_NAMES["core"]]}
    columns = ["Cases", "Before", "Logistic regression", "The same, weighted", "fastda", "In the interval"]
    table = (
        [
            name,
            *(compute_column_mean(rows, key) for key in ("before", "logistic", "logistic_weighted", "accuracy")),
            count_rows(rows, is_in_range),
            compute_confidence_error(rows),
        ]
        for name, rows in groups.items()
    )
    print_table([*columns, "Confidence error"], table, LABELLING_CAPTION)


def print_open_set() -> None:
    tasks = read_json("open_set")["tasks"]
    rows = (["{}: {} to {}".format(*task.split()).replace("_", " "), *row.values()] for task, row in tasks.items())
    columns = ["Task", "Withheld classes found", "Other classes rejected", "Rejected, with none withheld"]
    print_table(columns, rows, describe_source("open_set"))
