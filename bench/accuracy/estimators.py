"""Compares `DomainAdaptationClassifier` with skada's methods on the vector families of bench.accuracy.shifts.

Each accuracy and the CPU seconds of its fit and prediction are appended to a CSV file, and cases that it already has
are skipped. The means are printed. A skada method's time excludes the cross-validation that selects its classifier's
penalty, which is the time of `logistic`.
"""

import importlib.metadata
import itertools
import json
import time
from pathlib import Path

import click
import pandas as pd
import torch

import fastda
from bench.accuracy import shifts
from bench.accuracy.domains import Case, iterate_cases
from bench.record import RESULTS, describe_environment
from bench.tables import print_table

RESULTS_PATH = RESULTS / "estimators.csv"
VARIANTS = ("logistic", *shifts.SKADA_METHODS, "fastda")
COLUMNS = (*Case._fields, "variant", "accuracy", "seconds")


def measure_variant(variant: str, case: Case, data_root: Path) -> tuple[shifts.Accuracies, float]:
    """Return the target accuracies of `variant` on `case`, and the CPU seconds."""
    source, target = case.load_domains(data_root, "")
    if variant == "logistic":
        shifts.fit_logistic_regression.cache_clear()
    elif variant != "fastda":
        shifts.fit_logistic_regression(data_root, case.family, case.source, "")
    classifier, start_time = fastda.DomainAdaptationClassifier(device="cpu"), time.process_time()
    if variant == "fastda":
        classifier.fit(source.features, source.labels, X_target=target.features)
        accuracies = {variant: 100 * classifier.score(target.features, target.labels)}
    else:
        accuracies = shifts.measure_control(variant, case, data_root, "")
    return accuracies, time.process_time() - start_time


def read_column(path: Path, name: str) -> pd.DataFrame:
    """Return the column `name` of the CSV file `path` by case and variant, for the cases that every variant has."""
    return pd.read_csv(path).pivot(index=list(Case._fields), columns="variant", values=name).dropna()


def print_comparison(path: Path = RESULTS_PATH) -> None:
    """Print the mean accuracies and seconds in the CSV file `path`."""
    accuracies, seconds = read_column(path, "accuracy"), read_column(path, "seconds")
    cases = accuracies.index.to_frame()
    groups = {
        "All": accuracies,
        "Held-out pairs": accuracies[cases["split"] == "held_out"],
        "Whole targets": accuracies[cases["mix"] == "full"],
    }
    table = pd.DataFrame({f"{name} ({len(group)})": group.mean() for name, group in groups.items()})
    table = table.sort_values(table.columns[0], ascending=False)
    rows = [[f"`{variant}`", *means, seconds[variant].mean()] for variant, means in table.iterrows()]
    if "fastda" in table.index:
        lead = table.loc["fastda"] - table.filter(like="skada", axis="index").max()
        rows.append(["Lead over skada's best", *lead, None])
    environment = next(iter(json.loads(path.with_suffix(".json").read_text()).values()))[0]
    caption = f"`{path.name}`: {environment['cpu']}, skada {environment['versions']['skada']}"
    print_table(["Variant", *table.columns, "CPU seconds"], rows, caption)


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--variant", "variants", multiple=True, default=VARIANTS, type=click.Choice(VARIANTS))
@click.option("--out", default=RESULTS_PATH, type=click.Path(path_type=Path))
def main(data_root: Path, variants: tuple[str, ...], out: Path) -> None:
    if not out.exists():
        out.write_text(",".join(COLUMNS) + "\n")
    environment = describe_environment(torch.device("cpu"))
    environment["versions"] |= {name: importlib.metadata.version(name) for name in ("scikit-learn", "skada")}
    measured = set(pd.read_csv(out)[list(COLUMNS[:-2])].itertuples(index=False, name=None))
    cases = [case for case in iterate_cases() if case.split != "unseen"]
    cases = [case for case in cases if (data_root / "shifts" / case.family / f"{case.source}.npz").exists()]
    for case, variant in itertools.product(cases, variants):
        if (*case, variant) in measured:
            continue
        accuracies, seconds = measure_variant(variant, case, data_root)
        shifts.record_environment(out.with_suffix(".json"), variant, environment)
        with out.open("a") as file:
            file.writelines(
                f"{','.join(case)},{name},{value:.2f},{seconds:.2f}\n" for name, value in accuracies.items()
            )
    print_comparison(out)


if __name__ == "__main__":
    main()
