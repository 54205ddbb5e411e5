"""`fastda evaluate` and `fastda predict`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastda.cli.options import (
    FILE_PATH,
    data_root_option,
    device_option,
    drop_unset,
    loader_option,
    skip_bad_images_option,
)
from fastda.storage.atomic_write import check_replaceable

if TYPE_CHECKING:
    from fastda.analysis import AccuracyEstimate


@click.command()
@click.argument("run")
@click.option("--data", metavar="DATA", help="Labelled images.  [the run's evaluation set]")
@click.option("--labels", metavar="FILE.csv", type=FILE_PATH, help="The labelled file of `fastda sample`.")
@click.option("--seed", metavar="N", type=int, help="With --labels: the seed that `sample` was given.  [0]")
@click.option("--target", metavar="DATA", help="With --labels: the target that `sample` was given.  [the run's]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@data_root_option
@device_option
@loader_option
@skip_bad_images_option
def evaluate(
    run: str, data: str | None, labels: Path | None, as_json: bool, data_root: str | None, **flags: Any
) -> None:
    """Overall, class-mean and per-class accuracy of a run, or with --labels an estimate for its whole target."""
    sampling_options = drop_unset({name: flags.pop(name) for name in ("seed", "target")})
    if data and labels:
        raise click.UsageError("--data and --labels are mutually exclusive")
    if sampling_options and not labels:
        raise click.UsageError("--seed and --target require --labels")
    from fastda import inference
    from fastda.training import console

    model = inference.load(run, device=flags.pop("device") or "auto", **flags)
    if labels:
        from fastda.analysis import estimate_accuracy

        estimate = estimate_accuracy(model, labels=labels, data_root=data_root, **sampling_options)
        click.echo(json.dumps(dataclasses.asdict(estimate), indent=2) if as_json else _format_estimate(estimate))
        return
    metrics = inference.evaluate(model, data, data_root)
    if as_json:
        click.echo(json.dumps(metrics, indent=2))
        return
    rows = [
        ("data", f"{metrics['data']}: {metrics['images']:,} images"),
        ("accuracy", f"{metrics['accuracy']:6.2f}%"),
        ("class mean", f"{metrics['class_mean_accuracy']:6.2f}%"),
    ]
    counts, accuracies = metrics["per_class_images"], metrics["per_class_accuracy"]
    rows += [(f"- {name}", f"{value:6.2f}% of {counts[name]:,}") for name, value in accuracies.items()]
    click.echo(console.format_table(rows))


def _format_estimate(estimate: "AccuracyEstimate") -> str:
    from fastda.training import console

    rows = [
        ("accuracy", f"{estimate.accuracy:.1f}% of the target's {estimate.images:,} samples"),
        ("95% interval", "exact" if estimate.low == estimate.high else f"{estimate.low:.1f}% to {estimate.high:.1f}%"),
        ("labelled", f"{estimate.labelled:,}, of which the model has {estimate.correct:,} right"),
    ]
    if estimate.cross_fitted:
        rows.append(
            ("cross-fitted", f"{estimate.cross_fitted:,} trained this run, so each was scored by a refit without it")
        )
    if estimate.skipped:
        rows.append(("skipped", f"{estimate.skipped:,}, which widens the interval; label them (none if no class fits)"))
    return console.format_table(rows)


@click.command()
@click.argument("run")
@click.argument("images")
@click.option("--out", metavar="FILE.csv", required=True, type=FILE_PATH)
@click.option("--unknown", is_flag=True, help="Give the label `unknown` to samples that match no class.")
@data_root_option
@device_option
@loader_option
@skip_bad_images_option
def predict(
    run: str, images: str, out: Path, unknown: bool, data_root: str | None, device: str | None, **flags: Any
) -> None:
    """Write each image's path, label and confidence. IMAGES is any DATA, or one image."""
    check_replaceable(out)  # fail before loading the model
    from fastda import inference

    model = inference.load(run, device=device or "auto", **flags)
    count = inference.write_predictions(model, images, out, data_root, unknown)
    click.echo(f"Wrote {count:,} predictions to {out}", err=not out.is_file())
