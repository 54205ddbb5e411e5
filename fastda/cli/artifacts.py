"""`fastda export` and `fastda report`."""

from pathlib import Path
from typing import Any

import click

from fastda.cli.options import FILE_PATH, data_root_option, device_option, drop_unset


@click.command()
@click.argument("run")
@click.option("--out", metavar="FILE.onnx|FILE.pt2", required=True, type=FILE_PATH)
def export(run: str, out: Path) -> None:
    """Write a run's model as one file that runs without fastda."""
    from fastda.export import export

    export(run, out)
    click.echo(f"Wrote {out} ({out.stat().st_size / 1e6:,.1f} MB)")


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", metavar="FILE.html", required=True, type=FILE_PATH)
@click.option("--images", metavar="N", type=int, help="How many of each domain to analyse.  [3000; of photos, 800]")
@click.option("--pictures", is_flag=True, help="Embed the target images with the lowest confidence.")
@click.option("--paths", is_flag=True, help="Show the paths of those images and of the datasets.")
@data_root_option
@click.option("--source", metavar="DATA", help="The source's new path, if it has moved.")
@click.option("--target", metavar="DATA", help="The target's new path, if it has moved.")
@click.option("--target-test", metavar="DATA", help="Labelled target images to analyse.")
@click.option("--download", is_flag=True, help="Download missing named datasets.")
@device_option
def report(runs: tuple[str, ...], out: Path, **flags: Any) -> None:
    """Write one self-contained page on a run, or on several side by side."""
    from fastda.analysis import report

    report(runs, out, **drop_unset(flags))
    click.echo(f"Wrote {out}", err=not out.is_file())
