"""`fastda sample`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastda.cli.options import FILE_PATH, data_root_option, drop_unset

if TYPE_CHECKING:
    from fastda.analysis.annotation import AnnotationRequest


@click.command()
@click.argument("run")
@click.option("--out", metavar="FILE.csv", required=True, type=FILE_PATH, help="Created, or extended with more rows.")
@click.option("--count", metavar="N", type=int, help="Number of samples to label.  [30]")
@click.option("--seed", metavar="N", type=int, help="Sampling seed; pass the same to `evaluate`.  [0]")
@click.option("--target", metavar="DATA", help="The samples to draw from.  [the run's target]")
@data_root_option
def sample(run: str, out: Path, **flags: Any) -> None:
    """Draw target samples at random, and write a CSV and a page to label them in."""
    from fastda import analysis, inference

    model, _ = inference.load_without_encoder(run)
    request = analysis.sample(model, out=out, **drop_unset(flags))
    next_step = "Pass the labelled file to `fastda evaluate --labels` for the accuracy, or to `fastda refine --labels`."
    click.echo(
        f"The target has {request.images:,} samples.\n{format_unlabelled_rows(request)}\n{next_step}",
        err=not out.is_file(),
    )


def format_unlabelled_rows(request: "AnnotationRequest") -> str:
    if not request.unlabelled_count:
        return f"{request.csv} has a label for each of them."
    page_note = f" Label them in {request.page}, or in a spreadsheet." if request.page else ""
    counts = f"{request.unlabelled_count:,} of them to label, {request.added_count:,} of which are new"
    return f"{request.csv} has {counts}.{page_note}"
