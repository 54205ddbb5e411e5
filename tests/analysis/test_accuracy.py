import json
import math

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import example, given
from hypothesis import strategies as st

import fastda
from fastda.analysis import ask_labels, estimate_accuracy, sample
from fastda.cli import cli
from fastda.errors import UserError
from fastda.labelling.estimation import compute_interval
from tests.analysis.test_compare import fill_labels, read_rows

CLASS_NAMES = np.array(["ant", "bee", "cow"])
LABELS = np.arange(150) % 3


def get_true_label(number, row):
    return CLASS_NAMES[LABELS[int(row)]]


def invoke(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """Overlapping classes, so that a model makes errors."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("vectors")
    for name in ("source", "target"):
        features = rng.normal(size=(150, 3)) + 1.5 * np.eye(3)[LABELS]
        np.savez(directory / f"{name}.npz", features=features, labels=CLASS_NAMES[LABELS])
    return {"source": directory / "source.npz", "target": directory / "target.npz", "image_size": None}


@pytest.fixture(scope="module")
def vector_run(train, datasets):
    return train("run", steps=20, **datasets)


@given(st.integers(0, 3) | st.integers(0, 300), st.integers(1, 300), st.integers(1, 30))
@example(0, 300, 30)
@pytest.mark.slow
def test_interval_coverage_is_at_least_nominal(correct_total, wrong_total, count):
    total = correct_total + wrong_total
    sample_size, covered = min(count, total), 0
    for correct_count in range(sample_size + 1):
        if combinations := math.comb(correct_total, correct_count) * math.comb(
            wrong_total, sample_size - correct_count
        ):
            low, high = compute_interval(correct_count, sample_size, total)
            covered += combinations * (low <= correct_total <= high)
    assert covered / math.comb(total, sample_size) >= 0.95


def test_interval_matches_clopper_pearson_and_is_exact_for_census():
    assert compute_interval(24, 30, 10**6) == pytest.approx((614_300, 922_900), abs=100)
    assert [compute_interval(count, 12, 12) for count in (0, 7, 12)] == [(0, 0), (7, 7), (12, 12)]
    assert compute_interval(7, 12, 12, skipped=2) == (7, 9)


@pytest.mark.slow
def test_estimate_converges_to_exact_accuracy(vector_run, tmp_path):
    path, expected = tmp_path / "ask.csv", fastda.evaluate(fastda.load(vector_run))["accuracy"]
    assert "30 of them to label" in invoke("sample", vector_run, "--out", path).stdout
    with pytest.raises(UserError, match="no labels yet"):
        invoke("evaluate", vector_run, "--labels", path)
    fill_labels(path, get_true_label)
    estimate = json.loads(invoke("evaluate", vector_run, "--labels", path, "--json").stdout)
    assert 0 < estimate["low"] < expected < estimate["high"] < 100
    assert estimate["accuracy"] == pytest.approx(100 * estimate["correct"] / 30)
    invoke("sample", vector_run, "--out", path, "--count", 999)
    fill_labels(path, get_true_label, header=("path", "label"))
    output = invoke("evaluate", vector_run, "--labels", path).stdout
    assert f"{expected:.1f}%" in output and "exact" in output


@pytest.mark.slow
def test_estimate_rejects_samples_that_are_not_uniform(vector_run, train, datasets, tmp_path):
    model, other = fastda.load(vector_run), train("other", seed=1, lr=1e-6, estimate_shares=False, **datasets)
    fill_labels(ask_labels(vector_run, other, out=tmp_path / "disagreements.csv").csv, get_true_label)
    (tmp_path / "first.csv").write_text("path,label\n" + "".join(f"{row},ant\n" for row in range(0, 90, 3)))
    for name in ("disagreements.csv", "first.csv"):
        with pytest.raises(UserError, match="random sample"):
            estimate_accuracy(model, labels=tmp_path / name)


@pytest.mark.slow
def test_estimate_ignores_labels_that_trained_the_run(vector_run, train, datasets, tmp_path):
    fill_labels(path := sample(fastda.load(vector_run), out=tmp_path / "ask.csv").csv, get_true_label)
    rows = [int(row["path"]) for row in read_rows(path)]
    np.savez(tmp_path / "few.npz", **{name: array[rows] for name, array in np.load(datasets["target"]).items()})
    model = fastda.load(train("labelled", "vada", labelled_target=tmp_path / "few.npz", **datasets))
    with pytest.raises(UserError, match="did not train this run"):
        estimate_accuracy(model, labels=path)
    assert sample(model, out=path, count=10).added_count == 10
    fill_labels(path, get_true_label)
    estimate = estimate_accuracy(model, labels=path)
    assert (estimate.labelled, estimate.images) == (10, 120)
