"""`fastda compare`: estimates two models' accuracy difference from labels of a sample of their disagreements."""

import dataclasses
from typing import Any, Literal

from fastda.analysis import annotation, gain
from fastda.analysis.annotation import DEFAULT_SAMPLE_COUNT, AnnotationRequest
from fastda.analysis.disagreements import Disagreements, find_disagreements
from fastda.errors import UserError
from fastda.labelling.random_sample import LabelledSample, read_sample
from fastda.storage.paths import expand_path
from fastda.training.request import StrPath

Verdict = Literal["better", "worse", "equal", "practically equal", "more labels needed"]
EQUIVALENCE_MARGIN = 2.0  # percentage points: an interval within this distance of 0 means "practically equal"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The first model's target accuracy minus the second's: `gain`, `low` and `high` are in percentage points."""

    gain: float
    low: float
    high: float
    verdict: Verdict
    first: str
    second: str
    images: int
    disagreements: int
    wins: int  # labelled images that only the first model classifies correctly
    losses: int
    neither: int
    skipped: int  # blank rows before the last label


def ask_labels(
    run: StrPath,
    other: StrPath | None = None,
    *,
    out: StrPath,
    count: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
    **options: Any,
) -> AnnotationRequest:
    """Write a CSV of `count` random images on which two runs disagree, and beside it a page of their pictures.

    Args:
        run: A run directory.
        other: The run to compare it with. The default is the run's source-only model.
        out: The CSV. If it holds labels, they stay and rows are added.
        count: Number of images to label.
        seed: Sampling seed.
        **options: `target` and `data_root`, if the images have moved; `device` and `model`, as for `fastda.load`.

    Returns:
        The paths of the two files, and the number of unlabelled rows.
    """
    annotation.check_request(out := expand_path(out), count)
    return annotation.write_request(find_disagreements(run, other, **options).population, out, count, seed)


def compare(
    run: StrPath, other: StrPath | None = None, *, labels: StrPath, seed: int = 0, **options: Any
) -> Comparison:
    """Estimate the target accuracy gain of `run` over `other` from the filled-in CSV of `ask_labels`.

    Args:
        run, other, seed, **options: The values that were passed to `ask_labels`.
        labels: The CSV.

    Returns:
        The gain in points, its 95% interval and a verdict.
    """
    if not (path := expand_path(labels)).exists():
        raise UserError(f"{path} does not exist; create it with --out, then add labels")
    disagreements = find_disagreements(run, other, **options)
    sample = read_sample(disagreements.population, path, seed)
    comparison = compute_comparison(disagreements, sample)
    if not sample.size and comparison.verdict == "more labels needed":
        raise UserError(f"{path} has no labels yet; fill in its column `label`, and save it as CSV")
    return comparison


def compute_comparison(disagreements: Disagreements, sample: LabelledSample) -> Comparison:
    """Estimate the gain from a labelled random `sample` of the disagreements."""
    population, labelled_count = disagreements.population, len(sample.indices)
    disagreement_count, percent_per_sample = int(population.is_eligible.sum()), 100 / population.held_out_count
    wins, losses = (disagreements.predicted[:, sample.indices] == sample.labels).sum(1).tolist()
    bounds = gain.compute_interval(wins, losses, sample.size, disagreement_count, sample.skipped_count)
    low, high = (percent_per_sample * bound for bound in bounds)
    estimate = percent_per_sample * (wins - losses) * disagreement_count / max(labelled_count, 1)
    return Comparison(
        gain=min(max(estimate, low), high),
        low=low,
        high=high,
        verdict=get_verdict(low, high),
        first=disagreements.models[0],
        second=disagreements.models[1],
        images=population.held_out_count,
        disagreements=disagreement_count,
        wins=wins,
        losses=losses,
        neither=labelled_count - wins - losses,
        skipped=sample.skipped_count,
    )


def get_verdict(low: float, high: float) -> Verdict:
    """Classify the interval from `low` to `high`, in percentage points."""
    if low > 0 or high < 0:
        return "better" if low > 0 else "worse"
    if low == high:
        return "equal"
    return "practically equal" if max(-low, high) <= EQUIVALENCE_MARGIN else "more labels needed"
