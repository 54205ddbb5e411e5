"""Reproduces the papers' accuracy results in order of priority, evaluating each run at its last step.

At the time limit the current run is checkpointed, and the same command resumes it. accuracy.json in --out is updated
after each run.
"""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import click

from bench.gpu.stages import Stage, run_stage
from bench.record import record_results
from fastda.engine.device import choose_device
from fastda.storage.checkpoint import CHECKPOINT_FILE
from fastda.storage.run_directory import SUMMARY_FILE, read_metrics


class Run(NamedTuple):
    paper: float | None  # published accuracy, in percent
    command: str  # arguments of `fastda`; {name} is the directory of a previous run


MNIST_TO_SVHN = "train --amp --source mnist --target svhn --method"
RUNS = {
    "coda_bn": Run(81.4, f"{MNIST_TO_SVHN} coda_bn"),
    "coda_bn_dirt_t": Run(86.5, "refine {coda_bn}"),
    "fixmatch": Run(None, f"{MNIST_TO_SVHN} fixmatch"),
    "mixup": Run(None, f"{MNIST_TO_SVHN} coda_bn --set mixup=true"),
    "mixup_dirt_t": Run(None, "refine {mixup}"),
    "vada": Run(73.3, f"{MNIST_TO_SVHN} vada"),
    "coda": Run(81.7, f"{MNIST_TO_SVHN} coda"),
    "svhn_mnist": Run(98.5, "train --amp --method coda_bn --source svhn --target mnist"),
    "mnist_mnist_m": Run(98.0, "train --amp --method coda_bn --source mnist --target mnist_m"),
    "amazon_webcam": Run(94.5, "train --amp --method dada --source office31:amazon --target office31:webcam"),
    "webcam_amazon": Run(71.5, "train --amp --method dada --source office31:webcam --target office31:amazon"),
}


def build_arguments(name: str, seed: int, out: Path, rehearse: bool) -> list[object]:
    directories = {other: out / f"{other}-{seed}" for other in RUNS}
    if (directories[name] / CHECKPOINT_FILE).exists():
        return ["train", "--resume", directories[name]]
    arguments: list[object] = [word.format_map(directories) for word in RUNS[name].command.split()]
    if rehearse:
        arguments += ["--steps=3"]
    if rehearse and arguments[0] == "train":
        arguments += ["--model=small", "--width=4", "--image-size=8", "--batch-size=4"]
    return [*arguments, f"--set=seed={seed}", "--out", directories[name]]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(RUNS)))
@click.option("--seed", "seeds", multiple=True, default=[0])
@click.option("--seconds", default=570, help="The time limit for all runs together.", show_default=True)
@click.option("--data-root", default="data", type=click.Path(path_type=Path))
@click.option("--out", default="runs/accuracy", type=click.Path(path_type=Path), show_default=True)
@click.option("--rehearse", is_flag=True, help="Three steps of a tiny model for each run.")
def main(
    names: tuple[str, ...], seeds: tuple[int, ...], seconds: int, data_root: Path, out: Path, rehearse: bool
) -> None:
    out, deadline, finished = out.resolve(), time.monotonic() + seconds, True
    out.mkdir(parents=True, exist_ok=True)
    for seed, name in ((seed, name) for seed in seeds for name in names or RUNS):
        directory, remaining_seconds = out / f"{name}-{seed}", deadline - time.monotonic()
        if remaining_seconds > 15 and not (directory / SUMMARY_FILE).exists():
            arguments = ["fastda", *build_arguments(name, seed, out, rehearse), "--data-root", data_root.resolve()]
            run_stage(Stage(directory.name, remaining_seconds, [arguments]), out / f"{directory.name}.log")
        summary = json.loads((directory / SUMMARY_FILE).read_text()) if (directory / SUMMARY_FILE).exists() else None
        curve = {r["step"]: r["target_accuracy"] for r in read_metrics(directory) if "target_accuracy" in r}
        result = {"command": f"fastda {RUNS[name].command}", "paper": RUNS[name].paper, "summary": summary}
        record_results(
            out / "accuracy.json", choose_device("auto"), {"runs": {directory.name: result | {"curve": curve}}}
        )
        status = f"{summary['target_accuracy']:.2f}% in {summary['seconds']:.0f} s" if summary else "unfinished"
        print(f"{directory.name:<24}{status:<22}paper: {RUNS[name].paper or '-'}", flush=True)
        finished &= summary is not None
    sys.exit(not finished)


if __name__ == "__main__":
    main()
