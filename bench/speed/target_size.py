"""Measures the CPU time and peak memory of a default run on synthetic vectors, for each number of target rows."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import torch

from bench.record import RESULTS, record_results

CLASS_COUNT, SOURCE_ROWS = 10, 2000


def write_clusters(path: Path, row_count: int, column_count: int, offset: float) -> None:
    random, labels = np.random.default_rng(0), np.arange(row_count) % CLASS_COUNT
    means = random.standard_normal((CLASS_COUNT, column_count), np.float32) * 0.4 + offset
    np.savez(
        path, features=means[labels] + random.standard_normal((row_count, column_count), np.float32), labels=labels
    )


@click.command(help=__doc__)
@click.option("--rows", "row_counts", multiple=True, default=[1000, 100_000, 1_000_000], type=click.IntRange(1))
@click.option("--columns", "column_count", default=128, type=click.IntRange(1))
@click.option("--steps", type=click.IntRange(1), help="Default: the run's default for the number of rows.")
@click.option("--out", default=RESULTS / "target_size.json", type=click.Path(path_type=Path))
def main(row_counts: tuple[int, ...], column_count: int, steps: int | None, out: Path) -> None:
    for row_count in row_counts:
        with tempfile.TemporaryDirectory() as directory:
            source, target = Path(directory, "source.npz"), Path(directory, "target.npz")
            write_clusters(source, SOURCE_ROWS, column_count, 0.0)
            write_clusters(target, row_count, column_count, 0.5)
            arguments = ["--source", source, "--target", target, "--out", Path(directory, "run"), "--device", "cpu"]
            command = [sys.executable, "-m", "fastda", "train", *arguments, *(["--steps", steps] if steps else [])]
            with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise click.ClickException(f"the run with row_count={row_count} ended with wait status {status}")
        result = {"cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1), "peak_mb": usage.ru_maxrss * 1024 // 10**6}
        result["target_mb"] = 4 * row_count * column_count // 10**6
        record_results(out, torch.device("cpu"), {f"columns={column_count} steps={steps}": {str(row_count): result}})
        print(row_count, result, flush=True)


if __name__ == "__main__":
    main()
