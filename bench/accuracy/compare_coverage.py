"""Measures the coverage of the confidence interval of `fastda compare`, by resampling real runs with target labels.

Each argument is RUN, which is compared with its source-only model, or RUN,RUN2. Exits 1 if a coverage is below 93%.
"""

import click
import numpy as np
from tabulate import tabulate

import fastda
from fastda.analysis.annotation import DEFAULT_SAMPLE_COUNT
from fastda.analysis.comparison import compute_comparison
from fastda.analysis.disagreements import Disagreements, find_disagreements
from fastda.labelling.random_sample import LabelledSample
from fastda.pipelines.task import open_labelled

MIN_COVERAGE_PERCENT = 93


def measure_coverage(disagreements: Disagreements, true_labels: np.ndarray, count: int, draws: int) -> dict[str, float]:
    """Simulate `draws` annotation samples with the true labels. An inconclusive sample is extended by a second one."""
    correct_counts = (disagreements.predicted == true_labels)[:, ~disagreements.population.is_trained].sum(1)
    gain, rows = 100 / disagreements.population.held_out_count * int(correct_counts[0] - correct_counts[1]), []
    for seed in range(draws):
        order = disagreements.population.get_sampling_order(seed)
        first, second = (
            compute_comparison(disagreements, LabelledSample(order[:size], true_labels[order[:size]], 0))
            for size in (count, 2 * count)
        )
        decided = first.verdict != "more labels needed"
        covers = [comparison.low <= gain <= comparison.high for comparison in (first, first if decided else second)]
        rows.append([100 * covers[0], 100 * covers[1], first.high - first.low, 100 * decided])
    means = dict(zip(("coverage %", "with a second round %", "width", "decided %"), np.mean(rows, 0), strict=True))
    return {"images": disagreements.population.held_out_count, "disagreements": len(order), "true gain": gain} | means


@click.command(help=__doc__)
@click.argument("pairs", metavar="RUN[,RUN2]...", nargs=-1, required=True)
@click.option("--count", default=DEFAULT_SAMPLE_COUNT, type=click.IntRange(1), show_default=True)
@click.option("--draws", default=1000, type=click.IntRange(1), show_default=True)
def main(pairs: tuple[str, ...], count: int, draws: int) -> None:
    results = []
    for pair in pairs:
        run, _, other = pair.partition(",")
        disagreements, config = find_disagreements(run, other or None), fastda.load(run).config
        population = disagreements.population
        labelled = open_labelled(
            config.target, config.data_root, population.classes, config.skip_bad_images, population.class_ids
        )
        assert labelled.labels is not None and labelled.hash_content() == population.images.hash_content()
        results.append(measure_coverage(disagreements, labelled.labels, count, draws))
    print(tabulate(results, "keys", "github", ".1f", showindex=pairs))
    if min(result["coverage %"] for result in results) < MIN_COVERAGE_PERCENT:
        raise click.ClickException(f"a coverage is below the minimum of {MIN_COVERAGE_PERCENT}%")


if __name__ == "__main__":
    main()
