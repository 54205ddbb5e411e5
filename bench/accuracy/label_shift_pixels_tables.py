"""Prints the tables of docs/benchmarks.md from the results of `label_shift_pixels`."""

from statistics import fmean

from bench.accuracy.domains import MIXES
from bench.accuracy.label_shift_pixels import DIGIT_PAIRS, MAIN_METHODS, SCENE_PAIRS, Case, read_results
from bench.tables import describe_source, print_table

PAIR_NAMES = dict(zip((*DIGIT_PAIRS, *SCENE_PAIRS), ("MNIST", "MNIST-M", "Signs", "Aerial"), strict=True))
CAPTION = describe_source("label_shift_pixels").replace(".json", ".csv")


def read_runs() -> dict[Case, dict[str, str]]:
    return {Case(*(row[name] for name in Case._fields)): row for row in read_results()}


def format_accuracy(row: dict[str, str] | None, column: str = "accuracy") -> str:
    """Format the accuracy in `column`, with † if the run fell back. An unmeasured case is empty."""
    return f"{float(row[column]):.1f}" + "†" * (column == "accuracy" and row[column] != row["adapted"]) if row else ""


def print_main_methods() -> None:
    runs, rows = read_runs(), []
    for pair, name in PAIR_NAMES.items():
        setup = "fast" if pair in DIGIT_PAIRS else "fast_32"
        for mix, variant in [*((mix, "default") for mix in MIXES), *((mix, "unprotected") for mix in MIXES)]:
            if any(results := [runs.get(Case(setup, pair, mix, method, variant)) for method in MAIN_METHODS]):
                baseline = format_accuracy(runs[Case(setup, pair, mix, MAIN_METHODS[0])], "source_only")
                label = f"{name}, {mix}" + ", unprotected" * (variant != "default")
                rows.append([label, baseline, *map(format_accuracy, results)])
    print_table(["Target", "`source_only`", *(f"`{method}`" for method in MAIN_METHODS)], rows, CAPTION)


def print_other_setups() -> None:
    """Print the mean accuracy and the gain over the source-only model for each group of the remaining runs."""
    groups: dict[str, list[tuple[float, float]]] = {}
    for case, row in read_runs().items():
        if not (case.setup.startswith("fast") and case.method in MAIN_METHODS):
            method = "other methods" if case.setup == "fast" else f"`{case.method}`"
            label = f"{PAIR_NAMES[case.pair]}, {case.setup}, {'`refine`' if case.variant == 'refined' else method}"
            groups.setdefault(label, []).append((float(row["accuracy"]), float(row["source_only"])))
    rows = []
    for label, pairs in sorted(groups.items()):
        gains = [accuracy - baseline for accuracy, baseline in pairs]
        rows.append([label, len(pairs), fmean(accuracy for accuracy, _ in pairs), fmean(gains), min(gains)])
    print_table(["Target, setup, method", "Runs", "Accuracy", "Mean gain", "Smallest"], rows, CAPTION)
