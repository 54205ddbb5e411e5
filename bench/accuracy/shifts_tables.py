"""Prints the tables of docs/benchmarks.md that come from bench/results/shifts.csv."""

from typing import Any

from bench.accuracy.domains import Case, iterate_cases
from bench.accuracy.shifts_results import (
    DEFICIT_MARGIN,
    Results,
    compute_mean,
    count_deficits,
    group_by_family,
    load_results,
    select_measured_cases,
)
from bench.record import RESULTS
from bench.tables import print_table, read_json

# By heading: the variants whose best result is shown.
COLUMNS = {
    "Logistic regression": ["logistic"],
    "Standardised per domain": ["logistic_per_domain"],
    "skada's best": ["skada_coral", "skada_subspace", "skada_linear_ot"],
    "0.4.0": ["reference"],
    "Source-only": ["source_only"],
    "Default": ["default"],
}
METHOD_VARIANTS = {
    "distillation_only": "soft targets alone (`vada`, `lambda_ce=0`)",
    "default": "`coda_bn`, the default",
    "coda": "`coda`",
    "dada": "`dada`",
}


def format_caption() -> str:
    environment = read_json("shifts")["default"][0]
    return f"`shifts.csv`: {environment.get('gpu') or environment['cpu']}"


def compute_best_mean(results: Results, variants: list[str], cases: list[Case]) -> float | None:
    return max(filter(None, (compute_mean(results, variant, cases) for variant in variants)), default=None)


def select_columns(results: Results, cases: list[Case]) -> dict[str, list[str]]:
    """Return the `COLUMNS` whose variants were measured on all `cases`."""
    return {
        heading: variants
        for heading, variants in COLUMNS.items()
        if all(compute_mean(results, variant, cases) is not None for variant in variants)
    }


def print_headline() -> None:
    """Print the README's sentence about the unseen families."""
    results = load_results()
    cases = select_measured_cases(results, "unseen")
    means = {heading: compute_best_mean(results, variants, cases) for heading, variants in COLUMNS.items()}
    skada_mean = means["skada's best"]
    print(
        f"\nOn {len(cases)} cases from {len(group_by_family(cases))} families of data that chose no setting, fastda "
        f"averages **{means['Default']:.1f}%**, logistic regression {means['Logistic regression']:.1f}% "
        f"({means['Standardised per domain']:.1f}% with each domain standardised), "
        f"and the best of three skada methods {skada_mean:.1f}%."
    )


def print_families(split: str) -> None:
    results = load_results()
    cases = select_measured_cases(results, split)
    columns = select_columns(results, cases)
    rows: list[list[Any]] = [
        [name, len(group), *(compute_best_mean(results, variants, group) for variants in columns.values())]
        for name, group in (group_by_family(cases) | {"**mean**": cases}).items()
    ]
    counts = (min(count_deficits(results, name, cases) or 0 for name in names) for names in columns.values())
    rows.append([f"deficits over {DEFICIT_MARGIN} points", None, *counts])
    print_table(["Family", "Cases", *columns], rows, format_caption())


def print_tasks(family: str) -> None:
    """Print the accuracy on each pair of `family` with its whole target, also with SigLIP 2 where measured."""
    cases = sorted((c for c in iterate_cases() if (c.family, c.mix) == (family, "full")), key=lambda case: case[2:])
    names = [f"{case.source} to {case.target}{'†' * (case.split != 'held_out')}" for case in cases]
    groups, rows = [*([case] for case in cases), cases], []
    for suffix, results in (("", load_results()), (", with SigLIP 2", load_results(RESULTS / "shifts_siglip.csv"))):
        for heading, variants in select_columns(results, cases).items():
            seed_count = min(len(results[variant][case]) for variant in variants for case in cases)
            means = (compute_best_mean(results, variants, group) for group in groups)
            rows.append([heading + suffix, seed_count, *means])
    print_table(["", "Seeds", *names, "Mean"], rows, format_caption())


def print_ablations() -> None:
    results, rows = load_results(), []
    for variant in [name for name in results if name.startswith("without_")]:
        cases = list(results[variant])
        means = [compute_mean(results, name, cases) for name in ("teacher", variant)]
        name = variant.removeprefix("without_")
        rows.append([f"`{name}`", len(cases), *means, count_deficits(results, variant, cases)])
    columns = ["Part", "Cases", "Teacher", "Without the part", f"Deficits over {DEFICIT_MARGIN} points"]
    print_table(columns, rows, format_caption())


def print_method_terms() -> None:
    results = load_results()
    cases = [case for case in iterate_cases() if all(case in results[variant] for variant in METHOD_VARIANTS)]
    variants = {"teacher": "the teacher itself"} | METHOD_VARIANTS
    rows = ([label, len(cases), compute_mean(results, variant, cases)] for variant, label in variants.items())
    print_table(["Method", "Cases", "Accuracy"], rows, format_caption())
