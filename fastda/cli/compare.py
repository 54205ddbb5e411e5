"""`fastda compare`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastda.cli.options import FILE_PATH, data_root_option, device_option, drop_unset
from fastda.cli.sample import format_unlabelled_rows

if TYPE_CHECKING:
    from fastda.analysis.annotation import AnnotationRequest
    from fastda.analysis.comparison import Comparison


@click.command()
@click.argument("run")
@click.argument("other", metavar="[RUN2]", required=False)
@click.option("--out", metavar="FILE.csv", type=FILE_PATH, help="Write the images to label, or add more to this file.")
@click.option("--labels", metavar="FILE.csv", type=FILE_PATH, help="That file, filled in. Gives the verdict.")
@click.option("--count", metavar="N", type=int, help="Number of images to label.  [30]")
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as one JSON object.")
@click.option("--seed", metavar="N", type=int, help="Sampling seed; use the same with --out and --labels.  [0]")
@click.option("--target", metavar="DATA", help="The images to compare on.  [the runs' target]")
@data_root_option
@device_option
def compare(run: str, other: str | None, out: Path | None, labels: Path | None, as_json: bool, **flags: Any) -> None:
    """Find out from about 30 labels how much better RUN is on the whole target than RUN2, or than its own baseline.

    First --out picks images on which the two disagree. Label them, and give the file back with --labels.
    """
    if (out is None) == (labels is None):
        raise click.UsageError("pass exactly one of --out (sample images to label) and --labels (compare)")
    if (out and as_json) or (labels and flags["count"] is not None):
        raise click.UsageError("--count requires --out, and --json requires --labels")
    from fastda import analysis

    options = drop_unset(flags)
    if out:
        click.echo(_format_request(analysis.ask_labels(run, other, out=out, **options)), err=not out.is_file())
    elif labels:
        result = analysis.compare(run, other, labels=labels, **options)
        click.echo(json.dumps(dataclasses.asdict(result), indent=2) if as_json else _format_comparison(result, labels))


def _format_request(request: "AnnotationRequest") -> str:
    if not request.eligible_count:
        return (
            f"The models agree on all {request.images:,} images, so they are equally accurate, and may be equally "
            "wrong. To measure their accuracy, run `fastda sample`."
        )
    return (
        f"The models disagree on {request.eligible_count:,} of {request.images:,} images.\n"
        f"{format_unlabelled_rows(request)}\nFor the verdict, run this again with --labels in place of --out."
    )


def _format_comparison(result: "Comparison", labels: Path) -> str:
    from fastda.analysis.comparison import EQUIVALENCE_MARGIN
    from fastda.training import console

    is_exact = result.low == result.high
    wins, losses, neither = result.wins, result.losses, result.neither
    rows = [
        ("gain", f"{result.gain:+.1f} points for {result.first} over {result.second}"),
        ("95% interval", "exact" if is_exact else f"{result.low:+.1f} to {result.high:+.1f}"),
        ("disagreements", f"{result.disagreements:,} of {result.images:,} images"),
        ("labelled", f"{wins + losses + neither:,}: {wins:,} for, {losses:,} against, {neither:,} neither"),
    ]
    if result.skipped:
        rows.append(("skipped", f"{result.skipped:,}, which widens the interval; label them (none if no class fits)"))
    verdict_messages = {
        "better": f"{result.first} is better than {result.second}.",
        "worse": f"{result.first} is worse than {result.second}.",
        "equal": "The two are equally accurate.",
        "practically equal": f"The two are practically equal: they differ by {EQUIVALENCE_MARGIN:g} points at most.",
    }
    inconclusive = f"More labels are needed to tell which is better. Run this again with --out {labels} to add images."
    return f"{console.format_table(rows)}\n\n{verdict_messages.get(result.verdict, inconclusive)}"
