"""Scores the teacher without each subset of the hypotheses that assume no shift, on the pairs that guide its design.

Runs stop before the method's first step. A subset is selected by mean accuracy, among those with no more regressions
against logistic regression than the whole ensemble, once on all families and once with each family left out.

The stored results are of the commit that they name, which also had `linear_probe`: logistic regression without moment
matching. They selected its removal.
"""

import contextlib
import functools
import itertools
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import click
import torch

import fastda
from bench.accuracy.domains import Case, iterate_cases, reuse_encoders
from bench.accuracy.shifts_results import DEFICIT_MARGIN, read_results
from bench.accuracy.shifts_results import RESULTS_PATH as SUITE_RESULTS_PATH
from bench.record import RESULTS, record_results
from fastda import encoders
from fastda.adaptation.ensemble import Teacher
from fastda.adaptation.hypotheses import VIEW_HYPOTHESES
from fastda.training import teaching

OPTIONAL_HYPOTHESES = ("quantile_kernel", "network")
RESULTS_PATH = RESULTS / "teacher_selection.json"
Accuracies = dict[str, float]  # in percent, by variant


def get_case_name(case: Case) -> str:
    return f"{case.source}>{case.target} {case.mix}"


def measure_subsets(case: Case, data_root: Path) -> Accuracies:
    source, target = case.load_domains(data_root, encoders.DEFAULT_ENCODER)
    settings: dict[str, Any] = {} if source.image_paths is None else {"encoder": encoders.DEFAULT_ENCODER}
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(teaching, "compute_soft_targets", side_effect=InterruptedError) as spy,
        mock.patch.object(teaching, "create_teacher", wraps=teaching.create_teacher) as factory_spy,
        reuse_encoders(),
        contextlib.suppress(InterruptedError),
    ):
        settings |= {"source": source.save_samples(Path(name, "s")), "target": target.save_samples(Path(name, "t"))}
        fastda.train(out=Path(name, "run"), quiet=True, device="cpu", **settings)
    teacher: Teacher = spy.call_args.args[0]
    classes = factory_spy.call_args.args[1].factory.task.classes
    labels = torch.tensor([classes.index(name) for name in target.classes])[target.labels]
    for hypothesis in teacher.hypotheses:
        hypothesis.compute_logits = functools.cache(hypothesis.compute_logits)  # type: ignore[method-assign]
    accuracies = {}
    for count in range(len(OPTIONAL_HYPOTHESES) + 1):
        for omitted in itertools.combinations(OPTIONAL_HYPOTHESES, count):
            remaining = [hypothesis for hypothesis in teacher.hypotheses if hypothesis.name not in omitted]
            for hypothesis in remaining:
                if hypothesis.name == "class_names":
                    hypothesis.vote_count = sum(item.name not in omitted for item in VIEW_HYPOTHESES)
            with torch.no_grad():
                probabilities = teacher._replace(hypotheses=remaining).predict(spy.call_args.args[1]).probabilities
            is_correct = teacher.class_indices[probabilities.argmax(1)] == labels
            accuracies["+".join(omitted) or "none"] = 100 * float(is_correct.double().mean())
    return accuracies


def summarize_subset(subset: str, rows: list[Accuracies]) -> tuple[float, int]:
    """Return the mean accuracy without `subset`, and the number of regressions in `rows`."""
    return fmean(row[subset] for row in rows), sum(row["logistic"] - row[subset] > DEFICIT_MARGIN for row in rows)


def select_subset(rows: list[Accuracies]) -> str:
    summaries = {subset: summarize_subset(subset, rows) for subset in rows[0] if subset != "logistic"}
    return max((name for name in summaries if summaries[name][1] <= summaries["none"][1]), key=summaries.__getitem__)


def print_selection(results: dict[str, dict[str, Accuracies]]) -> None:
    rows = [row for cases in results.values() for row in cases.values()]
    for subset in rows[0]:
        print("{}: mean {:.1f}, {} regressions".format(subset, *summarize_subset(subset, rows)))
    left_out_rows = []
    for family, cases in results.items():
        subset = select_subset([row for other in results if other != family for row in results[other].values()])
        left_out_rows += [row | {"selected": row[subset]} for row in cases.values()]
        print(f"without {family}, omit: {subset}")
    print("on the families left out: mean {:.1f}, {} regressions".format(*summarize_subset("selected", left_out_rows)))
    print(f"on all {len(rows)} cases, omit: {select_subset(rows)}")


@click.command(help=__doc__)
@click.option("--data-root", type=click.Path(path_type=Path), help="Without it, only the stored results are printed.")
@click.option("--out", default=RESULTS_PATH, type=click.Path(path_type=Path))
def main(data_root: Path | None, out: Path) -> None:
    cases = [case for case in iterate_cases() if case.split == "core"]
    stored = json.loads(out.read_text()) if out.exists() else {}
    for case in cases:
        if not data_root or get_case_name(case) in stored.get(case.family, {}):
            continue
        accuracies = {name: round(value, 2) for name, value in measure_subsets(case, data_root).items()}
        name = get_case_name(case)
        record_results(out, torch.device("cpu"), {case.family: {name: accuracies}})
        print(case.family, name, *accuracies.values(), flush=True)
    stored, controls = json.loads(out.read_text()), read_results(SUITE_RESULTS_PATH)
    for case in cases:
        stored[case.family][get_case_name(case)]["logistic"] = controls[case, "logistic", 0]
    print_selection({case.family: stored[case.family] for case in cases})


if __name__ == "__main__":
    main()
