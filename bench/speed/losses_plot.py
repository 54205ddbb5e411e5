"""Plots the loss microbenchmark: each baseline's forward and backward time, relative to fastda's."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

MARKERS = {"eager": ("o", "#0072b2"), "compiled": ("s", "#e69f00"), "liger": ("^", "#009e73")}
METRICS = {"call_us": "eager call", "replay_us": "graph replay"}


def plot_timings(timings: dict[str, dict[str, dict[str, Any]]], path: Path) -> None:
    """`timings` maps "loss ROWSxCOLUMNS passes" to each implementation's results."""
    cases = {tuple(title.split()[:2]): results for title, results in timings.items() if title.endswith("backward")}
    names = list(dict.fromkeys(name for name, _ in cases))
    shapes = sorted({shape for _, shape in cases}, key=lambda shape: [int(n) for n in shape.split("x")][::-1])
    metrics = [metric for metric in METRICS if all(metric in results["fastda"] for results in cases.values())]
    figure = Figure(
        figsize=(2.5 + 2.2 * len(shapes), 1 + (0.8 + 0.25 * len(names)) * len(metrics)), layout="constrained"
    )
    grid = figure.subplots(len(metrics), len(shapes), sharex=True, sharey=True, squeeze=False)
    for metric, row in zip(metrics, grid, strict=True):
        for shape, axes in zip(shapes, row, strict=True):
            for baseline, (marker, colour) in MARKERS.items():
                results = [(i, cases[name, shape]) for i, name in enumerate(names)]
                points = [
                    (r[baseline][metric] / r["fastda"][metric], i) for i, r in results if metric in r.get(baseline, ())
                ]
                if points:
                    axes.scatter(*zip(*points, strict=True), marker=marker, color=colour, label=baseline, zorder=3)
            axes.axvline(1, color="black", linewidth=0.8)
            axes.update_datalim([(0.5, 0), (2, 0)])  # ensures ticks on both sides of 1
            axes.set_title(f"{shape.replace('x', ' x ')}, {METRICS[metric]}", fontsize=10)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.grid(alpha=0.3)
    grid[0, 0].set_yticks(range(len(names)), names)
    grid[0, 0].invert_yaxis()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False)
    figure.supxlabel("Baseline time / fastda's, forward + backward. Right of the line, fastda is faster.", fontsize=10)
    figure.savefig(path, dpi=100)
