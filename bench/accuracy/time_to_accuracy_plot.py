"""Plots docs/figures/time_to_accuracy.png from the results of bench.accuracy.time_to_accuracy."""

import json

import matplotlib.pyplot as plt

from bench.record import FIGURES, RESULTS

CURVES = {
    "mnist to svhn": ("fastda, three seeds", "tab:blue"),
    "mnist to svhn, plain PyTorch": ("the same recipe in plain PyTorch", "0.5"),
}
PAPERS = {"Co-DA and DIRT-T": 88.0, "Co-DA": 81.7, "VADA": 73.3}  # the Co-DA paper's Table 1


def main() -> None:
    results = json.loads((RESULTS / "time_to_accuracy.json").read_text())
    figure, axis = plt.subplots(figsize=(8, 3.8), layout="constrained")
    for name, (label, colour) in CURVES.items():
        for i, run in enumerate(results[name].values()):
            seconds, accuracies = zip(*run["curve"], strict=True)
            axis.plot(seconds, accuracies, color=colour, linewidth=1.2, label=None if i else label)
            axis.scatter(seconds[-1], accuracies[-1], color=colour, s=16)
    for name, accuracy in PAPERS.items():
        axis.axhline(accuracy, color="tab:orange", linestyle=":", linewidth=1)
        text = f"{name}: the paper's last figure, without augmentation"
        transform = axis.get_yaxis_transform()  # x in axes coordinates, y in data coordinates
        axis.text(1, accuracy - 0.3, text, transform=transform, ha="right", va="top", color="tab:orange", fontsize=8)
    axis.set(title="MNIST to SVHN with fixmatch, on two CPU cores", xlim=(0, None), ylim=(65, 100))
    axis.set(xlabel="seconds, with start-up", ylabel="test accuracy, %")
    axis.spines[["top", "right"]].set_visible(False)
    axis.legend(loc="upper left", frameon=False, ncols=2)
    figure.savefig(FIGURES / "time_to_accuracy.png", dpi=110)


if __name__ == "__main__":
    main()
