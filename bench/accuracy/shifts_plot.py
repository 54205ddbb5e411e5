"""Draws docs/figures/shifts.png from the results of bench.accuracy.shifts."""

import math

from matplotlib.figure import Figure

from bench.accuracy.shifts_results import (
    group_by_family,
    load_results,
    select_measured_cases,
)
from bench.accuracy.shifts_tables import compute_best_mean
from bench.record import FIGURES

PANELS = {
    "Families that chose no setting": ("unseen",),
    "Families that guided the design": ("core", "development", "held_out"),
}
# By legend label: the variants whose best mean is drawn, the marker and the colour.
SERIES = {
    "logistic regression": (["logistic"], "s", "0.45"),
    "skada, best of three methods in each row": (["skada_coral", "skada_subspace", "skada_linear_ot"], "^", "C1"),
    "fastda": (["default"], "o", "C0"),
}


def main() -> None:
    results, figure = load_results(), Figure(figsize=(9, 4.6), layout="constrained")
    for axes, (title, splits) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        cases = select_measured_cases(results, *splits)
        groups = group_by_family(cases) | {"mean": cases}
        for label, (variants, marker, color) in SERIES.items():
            means = [compute_best_mean(results, variants, group) or math.nan for group in groups.values()]
            axes.plot(means, range(len(groups)), marker, color=color, label=label, alpha=0.9)
        axes.set(title=f"{title}\n({len(cases)} cases)", xlabel="target accuracy (%)", xlim=(20, 102))
        axes.set_yticks(range(len(groups)), list(groups))
        axes.set_ylim(len(groups) - 0.5, -0.5)
        axes.axhline(len(groups) - 1.5, color="black", linewidth=0.6)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(SERIES), frameon=False)
    figure.savefig(FIGURES / "shifts.png", dpi=110)


if __name__ == "__main__":
    main()
