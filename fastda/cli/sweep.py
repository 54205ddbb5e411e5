"""`fastda sweep`."""

from pathlib import Path
from typing import Any

import click

from fastda.cli.options import data_root_option, drop_unset, overrides_option
from fastda.errors import UserError
from fastda.storage.paths import expand_path

POSITIVE_INT = click.IntRange(min=1)


@click.command()
@click.argument("file", metavar="FILE.toml|RECIPE")
@click.option("--out", metavar="DIR", type=expand_path, help="Output directory. Reuse it to resume.  [sweeps/NAME]")
@click.option("--dry-run", is_flag=True, help="List the runs and the data that is missing, and estimate the time.")
@click.option("--small", is_flag=True, help="Shrink it to a CPU's budget, as its [small] table says.")
@click.option("--method", "rows", metavar="NAME", multiple=True, help="Only this row; may be repeated, or contain a *.")
@click.option(
    "--task", "tasks", metavar="NAME", multiple=True, help="Only this column; may be repeated, or contain a *."
)
@click.option("--seeds", metavar="N", type=click.IntRange(1, 1000), help="Seeds 0 to N - 1, in place of the file's.")
@click.option("--choose", metavar="SCORE", help="nuclear_norm, information, silhouette or target_labels.")
@overrides_option
@data_root_option
@click.option("--device", metavar="D", help="auto, cpu or cuda.")
@click.option("--address", metavar="HOST:PORT", help="Join this Ray cluster.  [start a private local Ray]")
@click.option("--per-gpu", metavar="N", type=POSITIVE_INT, help="Runs that share a GPU.")
@click.option("--cpus", metavar="N", type=POSITIVE_INT, help="Cores for each run.  [1; on GPUs, divided equally]")
@click.option("--jobs", metavar="N", type=POSITIVE_INT, help="Maximum concurrent runs.  [as many as fit]")
def sweep(file: str, out: Path | None, dry_run: bool, small: bool, overrides: dict[str, str], **flags: Any) -> None:
    """Train every method on every task and seed, and make the table.

    RECIPE is coda_table1, coda_search, dada_table1, dada_table2 or dada_search. Finished runs are never repeated.
    """
    from fastda.sweep import driver, spec

    flags["seeds"] = flags["seeds"] and list(range(flags["seeds"]))
    options = drop_unset({name: flags[name] for name in ("seeds", "choose", "per_gpu")})
    overrides = drop_unset({name: flags[name] for name in ("data_root", "device")}) | overrides
    sweep_spec = spec.read_sweep(file, small, overrides, options, flags["rows"], flags["tasks"])
    out = out or Path("sweeps", Path(file).stem + "-small" * small)
    if dry_run:
        for paragraph in driver.describe_dry_run(sweep_spec, out, flags["cpus"]):
            click.echo(paragraph)
        return
    try:
        table, failed = driver.run_sweep(sweep_spec, out, flags["address"], flags["jobs"], flags["cpus"])
    except KeyboardInterrupt:
        click.echo("\nStopped. The same command resumes from each run's last checkpoint.", err=True)
        raise
    click.echo(f"\n{table.format_text()}\n\nWrote {out / 'table.md'} and {out / 'table.csv'}")
    for run in failed:
        click.echo(f"{run.name}: {driver.read_failure_reason(run)}", err=True)
    if failed:
        count = f"{len(failed):,} run{'s' * (len(failed) > 1)}"
        raise UserError(f"{count} failed; details are in {out / 'errors'}. Rerun the command to retry.")
