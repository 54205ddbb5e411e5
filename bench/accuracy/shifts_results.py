"""Reads and aggregates the results of bench.accuracy.shifts."""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from bench.accuracy.domains import Case, iterate_cases
from bench.record import RESULTS

RESULTS_PATH = RESULTS / "shifts.csv"
DEFICIT_MARGIN = 5  # percentage points under logistic regression
Results = dict[str, dict[Case, list[float]]]  # the accuracy of each seed, by variant and case


def read_results(path: Path) -> dict[tuple[Case, str, int], float]:
    """Return the accuracies in the CSV file `path` by case, variant and seed."""
    rows = list(csv.reader(path.read_text().splitlines()))[1:]
    return {(Case(*case), variant, int(seed)): float(accuracy) for *case, variant, seed, accuracy in rows}


def load_results(path: Path = RESULTS_PATH) -> Results:
    results: Results = defaultdict(dict)
    for (case, variant, _), accuracy in read_results(path).items():
        results[variant].setdefault(case, []).append(accuracy)
    return results


def select_measured_cases(results: Results, *splits: str) -> list[Case]:
    """Return the cases of `splits` that have a result for the default run."""
    return [case for case in iterate_cases() if case.split in splits and case in results["default"]]


def group_by_family(cases: list[Case]) -> dict[str, list[Case]]:
    families = dict.fromkeys(case.family for case in cases)
    return {family.replace("_", " "): [case for case in cases if case.family == family] for family in families}


def compute_mean(results: Results, variant: str, cases: list[Case]) -> float | None:
    """Return the mean accuracy of `variant` on `cases`, or None unless all of them were measured."""
    is_complete = all(case in results[variant] for case in cases)
    return fmean(fmean(results[variant][case]) for case in cases) if is_complete else None


def count_deficits(results: Results, variant: str, cases: list[Case]) -> int | None:
    """Count the `cases` over `DEFICIT_MARGIN` under logistic regression, or return None if any is missing."""
    if any(compute_mean(results, name, cases) is None for name in (variant, "logistic")):
        return None
    return sum(fmean(results["logistic"][case]) - fmean(results[variant][case]) > DEFICIT_MARGIN for case in cases)
