"""`refine --labels`, and `evaluate --labels` on its result."""

import dataclasses
import json

import numpy as np
import pytest
import torch

import fastda
from fastda.analysis import estimate_accuracy, sample
from fastda.errors import UserError
from fastda.storage.checkpoint import read_checkpoint
from tests.analysis.test_accuracy import invoke
from tests.analysis.test_compare import fill_labels, read_rows
from tests.support.clusters import create_clusters
from tests.support.fixtures import create_color_images
from tests.support.runs import find_differing_tensors

pytestmark = pytest.mark.slow
TARGET = create_clusters([40] * 4, 2)
TARGET["labels"] = np.array([1, 0, 2, 3])[TARGET["labels"]]  # only labels reveal that two classes are swapped


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A run whose source has been deleted."""
    directory = tmp_path_factory.mktemp("parent")
    np.savez(source := directory / "source.npz", **create_clusters([20] * 4, 1))
    np.savez(target := directory / "target.npz", **TARGET)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTDA_KERNELS", "torch")
        result = fastda.train(source=source, target=target, steps=40, width=32, out=directory / "run", quiet=True)
    source.unlink()
    return result


def label_sample(run, path, labels=TARGET["labels"], **options):
    sample(fastda.load(run), out=path, **options)
    fill_labels(path, lambda number, row: str(labels[int(row)]))
    return path


def refine_run(run, out, **settings):
    return fastda.refine(run, out=out, quiet=True, **{"steps": 80} | settings)


def test_labels_repair_the_model_and_give_an_interval(parent, tmp_path):
    path = label_sample(parent, tmp_path / "ask.csv")
    output = invoke("refine", parent.path, "--labels", path, "--steps", 80, "--out", tmp_path / "run").stdout
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    expected = summary["expected_accuracy"]
    assert parent.summary["target_accuracy"] < 55 and summary["target_accuracy"] > 90 and "cross-fitted" in output
    assert 70 < expected["low"] <= summary["target_accuracy"] <= expected["high"] and expected["basis"] == "labels"
    assert (summary["labelled_target"], summary["images_scored"]) == (30, 130)
    assert all(low < 25 < high for low, high in summary["class_share_ranges"].values())
    estimate = json.loads(invoke("evaluate", tmp_path / "run", "--labels", path, "--json").stdout)
    assert all(estimate[key] == expected[key] for key in ("accuracy", "low", "high"))
    assert (estimate["cross_fitted"], estimate["images"]) == (30, 130)
    census = estimate_accuracy(fastda.load(tmp_path / "run"), labels=label_sample(tmp_path / "run", path, count=999))
    assert census.low == census.high == pytest.approx(summary["target_accuracy"])


def test_memorised_labels_do_not_raise_the_estimate_in_a_second_round(parent, tmp_path):
    random_labels, path = np.random.default_rng(0).integers(4, size=160), tmp_path / "ask.csv"
    first = refine_run(parent, tmp_path / "first", labels=label_sample(parent, path, random_labels), steps=40)
    label_sample(first, path, random_labels, count=10)
    second = refine_run(first, tmp_path / "second", labels=path, steps=None)
    assert second.summary["steps"] == first.summary["steps"]
    assert second.summary["labelled_target"] == 40 and second.summary["signs_of_failure"]
    assert second.summary["expected_accuracy"]["accuracy"] < 40  # chance is 25
    direct = refine_run(parent, tmp_path / "direct", labels=path, steps=1)
    assert fastda.load(second).cross_fit.predictions == fastda.load(direct).cross_fit.predictions


def test_undertrained_model_does_not_get_the_interval_of_its_teacher(parent, tmp_path):
    summary = refine_run(parent, tmp_path / "run", labels=label_sample(parent, tmp_path / "ask.csv"), steps=1).summary
    assert summary["expected_accuracy"]["low"] < summary["target_accuracy"] < 55


def test_resume_is_exact_without_the_annotation_file(parent, tmp_path):
    path = label_sample(parent, tmp_path / "ask.csv", seed=3)
    options = {"labels": path, "sample_seed": 3, "steps": 6}
    uninterrupted = refine_run(parent, tmp_path / "first", **options)

    def interrupt_at_step_4(record):
        if record["step"] == 4:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        refine_run(parent, tmp_path / "run", log_every=1, checkpoint_every=3, callback=interrupt_at_step_4, **options)
    path.unlink()
    resumed = fastda.train(resume=tmp_path / "run", quiet=True)
    assert find_differing_tensors(uninterrupted, resumed) == []
    assert resumed.summary["expected_accuracy"] == uninterrupted.summary["expected_accuracy"]
    assert refine_run(resumed, tmp_path / "again", steps=1).summary["expected_accuracy"]["basis"] == "labels"


def test_selected_rows_train_like_labelled_target_without_an_interval(parent, tmp_path, save_arrays, caplog):
    rows = np.arange(0, 160, 10)
    (path := tmp_path / "few.csv").write_text("path,label\n" + "".join(f"{i},{TARGET['labels'][i]}\n" for i in rows))
    by_file = refine_run(parent, tmp_path / "run", labels=path)
    assert by_file.summary["expected_accuracy"]["basis"] == "ensemble" and "not the random sample" in caplog.text
    with pytest.raises(UserError, match="did not train this run"):
        estimate_accuracy(fastda.load(by_file), labels=path)
    labelled = save_arrays("few", {name: array[rows] for name, array in TARGET.items()})
    by_dataset = refine_run(parent, tmp_path / "other", labelled_target=labelled, steps=1)
    assert by_file.summary["target_accuracy"] > 90
    torch.testing.assert_close(
        *(read_checkpoint(run)["groundwork"]["guess"]["shares"] for run in (by_file, by_dataset))
    )


def test_unknown_class_rows_count_as_errors_and_are_excluded_from_training(parent, tmp_path, monkeypatch):
    monkeypatch.setattr("fastda.training.few_shot.MAX_FITTED_ROWS", 15)
    path = sample(fastda.load(parent), out=tmp_path / "ask.csv").csv
    no_class_rows = [row["path"] for row in read_rows(path)[:10]]
    fill_labels(path, lambda number, row: "none" if row in no_class_rows else str(TARGET["labels"][int(row)]))
    result = refine_run(parent, tmp_path / "run", labels=path, steps=1)
    estimate = dataclasses.asdict(estimate_accuracy(fastda.load(result), labels=path))
    assert result.summary["labelled_target"] == 20 and estimate["correct"] <= 15
    assert (estimate["labelled"], estimate["cross_fitted"], estimate["images"]) == (25, 15, 140)


def test_invalid_labels_raise_and_leave_no_run(parent, tmp_path):
    path = sample(fastda.load(parent), out=tmp_path / "ask.csv").csv
    (tmp_path / "wrong.csv").write_text("path,label\n999,1\n")
    for options, message in (
        ({"labels": path}, "no row with a class"),
        ({"labels": tmp_path / "wrong.csv"}, "line 2"),
        ({"labels": tmp_path / "missing.csv"}, "is not a file"),
        ({"labels": path, "labelled_target": "few.npz"}, "either --labels or"),
    ):
        with pytest.raises(UserError, match=message):
            refine_run(parent, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_labels_repair_a_pixel_model(train_run, save_arrays, tmp_path):
    pixels, labels = create_color_images(60, 5, size=12)
    source, labels = save_arrays("source", {"images": pixels, "labels": labels}), (labels + 1) % 3
    target = save_arrays("target", {"images": create_color_images(60, 6, size=12)[0], "labels": labels})
    settings = {"width": 8, "batch_size": 16, "average_decay": 0.5, "statistics_decay": 0.5, "lr": 0.01}
    parent = train_run(method="source_only", source=source, target=target, steps=12, **settings)
    path = label_sample(parent, tmp_path / "ask.csv", labels, count=20)
    summary = refine_run(parent, tmp_path / "refined", labels=path, steps=40).summary
    assert parent.summary["target_accuracy"] < 30 and summary["target_accuracy"] > 80
    assert summary["changed_share"] > 50 and not summary["signs_of_failure"]
    assert 50 < summary["expected_accuracy"]["low"] <= summary["target_accuracy"]
