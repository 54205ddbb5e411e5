"""Trains coda_bn from MNIST to SVHN for 1,000 steps. Fails if the engine falls back to a slower execution mode."""

import tempfile
from pathlib import Path

import click

import fastda
from bench.record import RESULTS, record_results
from fastda.engine.device import choose_device

RECORDED_KEYS = ("steps", "skipped_steps", "ms_per_step", "seconds", "target_accuracy", "execution")


@click.command(help=__doc__)
@click.option("--data-root", default="data", show_default=True)
@click.option("--out", "output_path", default=RESULTS / "gpu.json", type=click.Path(path_type=Path))
@click.option("--demo", is_flag=True, help="Three steps on the demonstration's data, which needs no files.")
def main(data_root: str, output_path: Path, demo: bool) -> None:
    source, target, steps = ("digits", "digits_photo", 3) if demo else ("mnist", "svhn", 1000)
    with tempfile.TemporaryDirectory() as run_directory:
        summary = fastda.train(
            "coda_bn", amp=True, source=source, target=target, steps=steps, data_root=data_root, out=run_directory
        ).summary
    results = {key: value for key, value in summary.items() if key in RECORDED_KEYS}
    record_results(output_path, choose_device("auto"), {"main_job": {f"{source} to {target}": results}})
    if fallbacks := summary["execution"]["stepped_down"]:
        raise click.ClickException(f"the engine fell back to a slower execution mode: {fallbacks}")


if __name__ == "__main__":
    main()
