"""The fallback to the source-only model when the teacher rates it above the adapted model."""

import json

import pytest
import torch
import torch.nn.functional as F

import fastda
from fastda import analysis
from fastda.adaptation.fallback import Degradation, find_degradation
from fastda.errors import UserError
from fastda.methods import SourceOnly
from fastda.methods.base import Term
from fastda.methods.parts import get_domain_images
from fastda.models.passes import SOURCE
from fastda.storage.checkpoint import read_checkpoint
from tests.support.patterns import IMBALANCED_PRIOR, UNIFORM_PRIOR, create_pattern_dataset, create_pattern_model
from tests.support.runs import find_differing_tensors


@pytest.mark.parametrize(
    ("adapted", "gradient_labels", "expected"),
    [
        pytest.param([1, 1, 1], [0, 0, 0], Degradation(5 / 6, 1 / 6), id="both references favour the baseline"),
        pytest.param([1, 1, 1], [1, 1, 0], None, id="the gradients favour the adapted model"),
        pytest.param([0, 1, 0], [0, 0, 0], None, id="the teacher favours the adapted model"),
        pytest.param([0, 0, 0], [0, 0, 0], None, id="equal predictions"),
    ],
)
def test_degradation_averages_both_references(adapted, gradient_labels, expected):
    soft_targets = {"rows": torch.tensor([2, 3, 5, 7]), "labels": torch.tensor([[1], [1], [0], [0]])}
    soft_targets |= {"calibration_rows": torch.tensor([7, 2, 5]), "gradient_labels": torch.tensor(gradient_labels)}
    assert find_degradation(torch.zeros(3).long(), torch.tensor(adapted), soft_targets) == pytest.approx(expected)


class PermutedLabels(SourceOnly):
    """Trains each class k with the label k + 1."""

    uses_target = True

    def step(self, batch, run):
        logits = self.network.clean(self.network.start(get_domain_images(batch, SOURCE), SOURCE, SOURCE)).logits[0, 0]
        yield {"all": [Term("classification", F.cross_entropy(logits, (batch.labels + 1) % 5))]}


def create_data():
    return {
        "source": create_pattern_dataset(UNIFORM_PRIOR, 1),
        "target": create_pattern_dataset(IMBALANCED_PRIOR, 2, 0.9),
        "model": create_pattern_model,
    }


def train_on_patterns(out, method=PermutedLabels, **settings):
    sizes = {"image_size": 4, "batch_size": 32, "steps": 60, "lr": 0.01, "baseline": True, "quiet": True}
    return fastda.train(method, out=out, device="cpu", **create_data(), **sizes | settings)


def resume_run(path, **settings):
    return fastda.train(PermutedLabels, resume=path, quiet=True, **create_data(), **settings)


def evaluate_accuracy(path, **options):
    return fastda.evaluate(fastda.load(path, model=create_pattern_model, **options), create_data()["target"])[
        "accuracy"
    ]


@pytest.fixture
def fallback_run(tmp_path_factory):
    return train_on_patterns(tmp_path_factory.mktemp("fell_back"))


@pytest.mark.slow
def test_summary_and_predictor_use_baseline_after_fallback(fallback_run):
    summary = fallback_run.summary
    assert (
        summary["fell_back"]
        and summary["target_accuracy"] == summary["baseline_accuracy"] > 80 > 10 > summary["adapted_accuracy"]
    )
    assert evaluate_accuracy(fallback_run.path) == pytest.approx(summary["target_accuracy"])
    assert evaluate_accuracy(fallback_run.path, adapted=True) == pytest.approx(summary["adapted_accuracy"])
    assert next(iter(summary["class_shares"])) == "2" and "The teacher estimates" in summary["signs_of_failure"][0]
    assert json.loads((fallback_run.path / "summary.json").read_text())["fell_back"]
    with pytest.raises(UserError, match="mutually exclusive"):
        evaluate_accuracy(fallback_run.path, adapted=True, baseline=True)


@pytest.mark.slow
def test_printed_summary_reports_fallback(tmp_path, capsys):
    train_on_patterns(tmp_path, quiet=False)
    output = capsys.readouterr().out
    assert "the source-only model" in output and "the adapted model's is" in output
    assert "fall_back=false" in output and "adaptation changed" not in output


@pytest.mark.slow
def test_run_without_degradation_keeps_adapted_weights(tmp_path):
    run = train_on_patterns(tmp_path, "coda_bn")
    assert not run.summary["fell_back"] and "set_aside" not in read_checkpoint(run.path)["predictor"]


@pytest.mark.slow
def test_selection_by_target_labels_disables_fallback(tmp_path):
    assert not train_on_patterns(tmp_path, select="target_labels").summary["fell_back"]


@pytest.mark.slow
def test_compare_evaluates_adapted_weights_after_fallback(fallback_run, tmp_path):
    options = {"target": (target := create_data()["target"]), "model": create_pattern_model}
    csv = analysis.ask_labels(fallback_run.path, out=tmp_path / "ask.csv", **options).csv
    header, *rows = csv.read_text().splitlines()
    csv.write_text("\n".join([header, *(f"{row}{int(target[int(row.split(',')[1])][1])}" for row in rows)]))
    result = analysis.compare(fallback_run.path, labels=csv, **options)
    assert (result.verdict, result.first) == ("worse", f"the adapted model of {fallback_run.path}")


@pytest.mark.slow
@pytest.mark.parametrize("select", ["last", "information"])
def test_resume_toggles_fallback_without_changing_training_weights(select, tmp_path):
    result = train_on_patterns(tmp_path, select=select)
    weights = read_checkpoint(tmp_path)["training"]["weights"]
    assert not resume_run(tmp_path, fall_back=False).summary["fell_back"]
    assert evaluate_accuracy(tmp_path) == pytest.approx(result.summary["adapted_accuracy"])
    assert resume_run(tmp_path, fall_back=True).summary["fell_back"]
    assert evaluate_accuracy(tmp_path) == pytest.approx(result.summary["target_accuracy"])
    torch.testing.assert_close(read_checkpoint(tmp_path)["training"]["weights"], weights, rtol=0, atol=0)


@pytest.mark.slow
def test_extended_run_resumes_from_adapted_weights(fallback_run, tmp_path):
    reference = train_on_patterns(tmp_path / "reference", fall_back=False)
    resume_run(fallback_run.path, steps=65, fall_back=False)
    resume_run(reference.path, steps=65)
    assert find_differing_tensors(fallback_run.path, reference.path) == []


@pytest.mark.slow
def test_refine_starts_from_baseline_after_fallback(fallback_run, tmp_path):
    data = {name: value for name, value in create_data().items() if name != "source"}
    refined = fastda.refine(fallback_run.path, out=tmp_path, steps=2, quiet=True, **data)
    assert refined.summary["target_accuracy"] > 60


@pytest.mark.slow
def test_refinement_of_source_only_run_uses_parent_as_baseline(tmp_path):
    parent = train_on_patterns(tmp_path / "parent", "source_only")
    refined = fastda.refine(
        parent.path,
        target=create_data()["target"],
        model=create_pattern_model,
        out=tmp_path / "refined",
        steps=2,
        quiet=True,
    )
    assert refined.summary["baseline_accuracy"] == parent.summary["target_accuracy"]
