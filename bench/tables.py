"""Prints the tables of docs/benchmarks.md from bench/results. `make docs` inserts them into the page."""

import json
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

from bench.record import RESULTS

LOSS_SHAPES = ("64x10", "1024x1000", "32x32768")


def read_json(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def format_cell(value: Any, digits: int | None) -> str:
    """Format a float with `digits` decimals or else as stored, a list as comma-separated cells, and None as empty."""
    match value:
        case list():
            return ", ".join(format_cell(item, digits) for item in value)
        case float() if digits is not None:
            return f"{value:,.{digits}f}"
        case int() | float():
            return f"{value:,}"
        case _:
            return value or ""


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], caption: str, digits: int | None = 1) -> None:
    """Print a Markdown table with right-aligned numeric columns, and `caption` in italics below it."""
    rows = list(rows)
    alignments = ["---" if isinstance(value, str) else "---:" for value in rows[0]]
    lines = [f"| {' | '.join(format_cell(value, digits) for value in row)} |" for row in (columns, *rows)]
    print("", lines[0], f"|{'|'.join(alignments)}|", *lines[1:], "", f"*{caption}*", "", sep="\n")


def describe_source(name: str) -> str:
    """Return the file name, hardware and commit of the results file `name`."""
    results = read_json(name)
    threads = f", {results['threads']} thread{'s' * (results['threads'] > 1)}" if "threads" in results else ""
    return f"`{name}.json`: {results.get('gpu') or results['cpu']}{threads}, commit {results['commit']}"


def get_sections(name: str) -> dict[str, Any]:
    """Return the measurements in the results file `name`, without the description of its environment."""
    return {key: value for key, value in read_json(name).items() if isinstance(value, dict) and key != "versions"}


def print_transcribed(section: str) -> None:
    table = read_json("transcribed")[section]
    print_table(table["columns"], table["rows"], describe_source("transcribed"), digits=None)


def print_target_size() -> None:
    sizes = read_json("target_size")["columns=128 steps=400"]
    rows = ([int(count), row["target_mb"], round(row["cpu_seconds"]), row["peak_mb"]] for count, row in sizes.items())
    print_table(["Target rows", "MB", "CPU seconds", "Peak MB"], rows, describe_source("target_size"))


def print_time_to_accuracy() -> None:
    rows = [
        [name, [run["target_accuracy"] for run in runs.values()], [round(run["seconds"]) for run in runs.values()]]
        for name, runs in sorted(get_sections("time_to_accuracy").items())
    ]
    print_table(["Pair and variant", "Accuracy, by seed", "Seconds"], rows, describe_source("time_to_accuracy"))


def print_methods() -> None:
    methods = read_json("methods_digits")["seeds [0, 1, 2]"]
    rows: list[list[Any]] = [
        [f"`{name}`", fmean(accuracies), accuracies, round(row["seconds"])]
        for name, row in methods.items()
        for accuracies in row["accuracy"].values()
    ]
    rows.sort(key=lambda row: row[1], reverse=True)
    print_table(["Method", "Mean", "Seeds 0 to 2", "CPU seconds"], rows, describe_source("methods_digits"))


def shorten_case(case: str) -> str:
    return case.removesuffix(" at 32 px")


def print_step_times(name: str, variants: Sequence[str]) -> None:
    """Print fastda's step time, and the time of each of `variants` in its fastest mode relative to it."""
    rows = []
    for case, results in read_json(name)["cases"].items():
        step_ms = results["fastda"]["ms"]
        times = ([row["ms"] for key, row in results.items() if key.partition(",")[0] == v] for v in variants)
        rows.append(
            [
                shorten_case(case),
                round(step_ms) if step_ms >= 100 else step_ms,
                *(min(ms) / step_ms if ms else None for ms in times),
            ]
        )
    print_table(["Case", "fastda, ms", *(f"`{variant}`" for variant in variants)], rows, describe_source(name), 2)


def print_vector_step() -> None:
    results = read_json("head_cpu")
    row = [results["steps"]["fastda, fp32"]["ms"], *results["speedups"].values()]
    print_table(["fastda, ms", "Eager", "Tuned", "Compiled"], [row], describe_source("head_cpu"), 2)


def print_matrix_rate() -> None:
    rows = []
    for case, row in read_json("matrix_rate")["steps"].items():
        fraction = 1000 * row["gflop"] / row["ms"] / row["matrix_gflops"]
        counts = (round(row[key]) for key in ("ms", "gflop", "matrix_gflops"))
        rows.append([shorten_case(case), *counts, fraction, row["checkout_ms"] / row["ms"]])
    columns = ["Case", "ms", "GFLOP", "Matrix GFLOP/s", "Fraction", "Release 0.4.0"]
    print_table(columns, rows, describe_source("matrix_rate"), 2)


def print_estimator_times() -> None:
    fits = read_json("estimator_cpu")["fit"]
    best = max((name for name in fits if name.startswith("skada")), key=lambda name: fits[name]["accuracy"])
    rows = ([f"`{name}`", fits[name]["seconds"], fits[name]["accuracy"]] for name in ("fastda", best))
    print_table(["Variant", "Seconds", "Accuracy"], rows, describe_source("estimator_cpu"))


def print_losses() -> None:
    results = read_json("losses_cpu")
    rows = []
    for name, host in results["host"].items():
        timings = (results["float32"][f"{name} {shape} forward+backward"] for shape in LOSS_SHAPES)
        ratios = (timing["eager"]["call_us"] / timing["fastda"]["call_us"] for timing in timings)
        rows.append([f"`{name}`", sum(host["launches"]), sum(host["plain_operations"]), *ratios])
    print_table(["Loss", "Launches", "PyTorch operators", *LOSS_SHAPES], rows, describe_source("losses_cpu"), 2)


def print_encoding() -> None:
    rows = (
        [case, row["fastda"], *(row[name] / row["fastda"] if name in row else None for name in ("eager", "compiled"))]
        for case, row in read_json("encoding_cpu")["seconds"].items()
    )
    print_table(["Input", "fastda, seconds", "Eager", "Compiled"], rows, describe_source("encoding_cpu"), 2)


def print_precision() -> None:
    families = get_sections("precision")
    rows = ([name, *map(fmean, row["accuracy"].values()), row["median_distance"]] for name, row in families.items())
    print_table(["Family", "fp32", "int8", "Median distances"], rows, describe_source("precision"), 2)


def print_commands() -> None:
    """Print the seconds of each command and, in brackets, of its Python equivalent, with one column per input."""
    sections = get_sections("commands")
    inputs = sorted({name.partition(",")[0] for name in sections if "," in name}, key=lambda name: name.split()[::-1])

    def format_seconds(name: str, operation: str) -> str:
        command, call = (sections[f"{name}, {interface}"].get(operation) for interface in ("command", "Python"))
        return f"{format_cell(command, 1)} {'' if call is None else f'({call:.2f})'}".strip()

    operations = dict.fromkeys(operation for name, row in sections.items() if "," in name for operation in row)
    rows = ([operation, *(format_seconds(name, operation) for name in inputs)] for operation in operations)
    print_table(["Seconds", *inputs], rows, describe_source("commands"))
    print(f"`doctor` takes {sections['no input']['doctor']:.1f} seconds.")


def print_version_comparison() -> None:
    rounds = read_json("commands")["rounds"]
    rows = (
        [name, median(row["current"]) / median(row["checkout"]), *(", ".join(map(str, x)) for x in row.values())]
        for name, row in rounds.items()
    )
    print_table(["Command", "Ratio of medians", "Seconds", "Release 0.4.0"], rows, describe_source("commands"), 2)
