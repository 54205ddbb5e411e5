"""Measures `predict --unknown` with a random third of the classes withheld from the source, and with none."""

import tempfile
from pathlib import Path

import click
import numpy as np
import torch

import fastda
from bench.accuracy.domains import Domain, load_domain, reuse_encoders
from bench.record import RESULTS, record_results
from fastda import encoders
from fastda.adaptation.open_set import find_unknown_samples
from fastda.engine.device import choose_device

TASKS = (
    *(f"office31 {pair}" for pair in ("amazon webcam", "webcam amazon", "amazon dslr", "dslr amazon")),
    "pacs cartoon sketch",
    "traffic_signs china germany",
    "plant_leaves lab field",
    "aerial_scenes eurosat rsscn7_fine",
)


def find_rejected_rows(source: Domain, target: Domain) -> np.ndarray:
    """Return the mask of `predict --unknown` on cached features. It does not depend on the method or the steps."""
    assert target.image_paths is not None
    with tempfile.TemporaryDirectory() as name:
        (manifest := Path(name, "target.csv")).write_text("path\n" + "\n".join(target.image_paths))
        source_path = source.save_samples(Path(name, "source"))
        run = fastda.train(
            "source_only",
            source=source_path,
            target=manifest,
            encoder=encoders.DEFAULT_ENCODER,
            steps=1,
            out=Path(name, "run"),
            quiet=True,
        )
        model = fastda.load(run)
        outputs = list(model.iter_cached_outputs(model.open_dataset(manifest)))
    labels = torch.cat([batch.probabilities.argmax(1) for batch in outputs])
    return find_unknown_samples(model.class_prototypes, torch.cat([batch.inputs for batch in outputs]), labels).numpy()


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=click.Path(path_type=Path))
@click.option("--seed", "seeds", multiple=True, default=[0, 1, 2], type=click.IntRange(0), help="Selects the classes.")
@click.option("--task", "tasks", multiple=True, default=TASKS, type=click.Choice(TASKS))
@click.option("--out", default=RESULTS / "open_set.json", type=click.Path(path_type=Path))
@reuse_encoders()
def main(data_root: Path, seeds: tuple[int, ...], tasks: tuple[str, ...], out: Path) -> None:
    for task in tasks:
        family, *names = task.split()
        source, target = (load_domain(data_root, family, name, encoders.DEFAULT_ENCODER) for name in names)
        results: dict[str, list[float]] = {"found": [], "rejected": []}
        for seed in seeds:
            withheld = np.random.default_rng(seed).permutation(len(source.classes))[: len(source.classes) // 3]
            is_rejected = find_rejected_rows(source.select_rows(~np.isin(source.labels, withheld)), target)
            results["found"].append(100 * float(is_rejected[np.isin(target.labels, withheld)].mean()))
            results["rejected"].append(100 * float(is_rejected[~np.isin(target.labels, withheld)].mean()))
        results["rejected_without_unknown"] = [100 * float(find_rejected_rows(source, target).mean())]
        record_results(out, choose_device("auto"), {"tasks": {task: results}})
        print(task, {name: np.round(values, 1).tolist() for name, values in results.items()}, flush=True)


if __name__ == "__main__":
    main()
