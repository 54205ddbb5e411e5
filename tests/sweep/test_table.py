import csv
import errno
import json

import numpy as np
import pytest
from click.testing import CliRunner

import fastda
from fastda.cli import cli
from fastda.errors import UserError
from fastda.pipelines.datasets import download
from fastda.storage.lock import LEASE_FILE
from fastda.sweep import driver, spec
from fastda.sweep.metrics import compute_selection_metrics
from fastda.sweep.runs import VALIDATION_FILE, RunIndex, execute_run
from fastda.sweep.table import Table
from tests.support.locks import simulate_shared_file_system, write_stale_lease
from tests.sweep.conftest import DEMO_TASK, TINY_SETTINGS


def write_fake_results(run, accuracy, score):
    run.path.mkdir(parents=True)
    (run.path / "summary.json").write_text(json.dumps({"target_accuracy": accuracy, "nuclear_norm": 0.25}))
    (run.path / VALIDATION_FILE).write_text(json.dumps({"format": 2, run.selection_metric: score}))


def test_selection_uses_validation_metric_not_test_accuracy(write_sweep, tmp_path):
    rows = """[methods]
    "=1|<b>" = { method = "vada", paper = [75], grid = { lr = [1, 2, 3] } }
    after = { refines = "=1|<b>" }"""
    sweep = spec.read_sweep(write_sweep(f"seeds = [0, 1]\n{DEMO_TASK}{rows}"))
    runs = RunIndex(sweep, tmp_path)
    best_on_test, best_on_validation, one_seed = runs.get_candidates(sweep.cells[0])
    for run, *scores in zip([*best_on_test, *best_on_validation], (99, 99, 70, 74), (0.9, 0.1, 0.5, 0.6), strict=True):
        write_fake_results(run, *scores)
    write_fake_results(one_seed[0], 50, 1.0)
    (refinements,) = runs.get_candidates(sweep.cells[1])
    assert [run.parent.name for run in refinements] == [run.name for run in best_on_validation]
    write_fake_results(refinements[0], None, 0)

    table = Table(runs)
    assert table.build_grid() == [["", "demo"], ["=1|<b>", "72.0 ± 2.8* (75.0)"], ["after", "0.250†*"]]
    assert "lr=2.0" in table.format_text() and "(no labels)" in table.format_text()
    assert r"| =1\|\<b\> | 72.0 ± 2.8\* (75.0) |" in table.format_markdown()
    (one_seed[0].path / VALIDATION_FILE).write_text(json.dumps({"nuclear_norm": 0.9, "target_labels": 50.0}))
    assert one_seed[0].state != "finished" and one_seed[0].validation == {"target_labels": 50}
    first_row = next(csv.DictReader(table.format_csv().splitlines()))
    assert [first_row[key] for key in ("method", "mean", "std", "seeds")] == ["'=1|<b>", "72.0", "2.8284", "2"]


@pytest.mark.slow
def test_new_selection_metric_uses_training_split_without_retraining(write_sweep, array_task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write_sweep(
        f"{TINY_SETTINGS}{array_task}target_test = 'test.npz'\n[methods.source_only]\n[grid]\nlr = [0.1, 0.2]"
    )
    checkpoint_mtimes = set()
    for choose in ("information", "target_labels"):
        runs = RunIndex(spec.read_sweep(file, options={"choose": choose}), tmp_path / "out")
        driver.validate_runs(runs)
        run = runs.list_runs()[0]
        assert run.state != "finished"
        execute_run(run)
        checkpoint_mtimes.add((run.path / "checkpoint.pt").stat().st_mtime_ns)
        assert run.state == "finished" and list(run.read_json(VALIDATION_FILE))[-1] == choose
    accuracy = fastda.evaluate(fastda.load(run.path), "target.npz")["accuracy"]
    assert run.read_json(VALIDATION_FILE)["target_labels"] == pytest.approx(accuracy) and len(checkpoint_mtimes) == 1
    assert accuracy != run.read_json("summary.json")["target_accuracy"]
    assert "TARGET LABELS WERE USED" in Table(runs).format_text()


@pytest.mark.parametrize("test", ["", "target_test = 'target.npz'", "labelled_target = 'few.npz'"])
def test_selection_by_test_labels_is_rejected(write_sweep, array_task, tmp_path, test):
    with np.load(tmp_path / "target.npz") as target:
        np.savez(tmp_path / "few", images=target["images"][:4], labels=target["labels"][:4])
    file = write_sweep(f"choose = 'target_labels'\n{array_task}{test}\n[methods.vada]\n[grid]\nlr = [0.1, 0.2]")
    with pytest.raises(UserError, match="would choose by test labels"):
        driver.validate_runs(RunIndex(spec.read_sweep(file, overrides={"data_root": tmp_path}), tmp_path))


def test_dry_run_lists_runs_and_missing_data_without_writing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(download, "_download_file", lambda *_: pytest.fail("a download"))
    arguments = "sweep coda_table1 --dry-run --task *SVHN --method VADA* --seeds 2"
    output = CliRunner().invoke(cli, arguments, catch_exceptions=False).output
    assert "16 runs" in output and output.count("DIGITS to SVHN") == 8
    assert "mnist: will be downloaded" in output and "syn_digits has no stable download URL" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_sweep_without_flock_takes_over_stale_lease_but_not_live_one(error_number, tmp_path):
    with simulate_shared_file_system(error_number, lease_seconds=2):
        write_stale_lease(tmp_path / LEASE_FILE)
        with driver._lock_directory(tmp_path), pytest.raises(UserError, match="another sweep"):
            driver._lock_directory(tmp_path)


def test_sweep_rejects_unwritable_directory_before_opening_data(write_sweep, tmp_path, monkeypatch):
    sweep = spec.read_sweep(write_sweep(f"{TINY_SETTINGS}{DEMO_TASK}[methods.vada]"))
    (tmp_path / "file").touch()
    monkeypatch.setattr(driver, "validate_runs", lambda _: pytest.fail("the data was opened"))
    with pytest.raises(UserError, match="cannot write to"):
        driver.run_sweep(sweep, tmp_path / "file" / "out")


def test_sweep_rejects_unrelated_or_locked_directory(write_sweep, tmp_path):
    sweep = spec.read_sweep(write_sweep(f"{TINY_SETTINGS}{DEMO_TASK}[methods.vada]"))
    with pytest.raises(UserError, match="not a sweep directory"):
        driver.run_sweep(sweep, tmp_path)
    with (
        driver._lock_directory(tmp_path / "out"),
        pytest.raises(UserError, match="another sweep"),
        driver._lock_directory(tmp_path / "out"),
    ):
        pass


@pytest.mark.slow
def test_silhouette_is_higher_for_clustered_classes(tmp_path):
    labels = np.arange(90) % 3
    features = np.random.default_rng(0).normal(size=(90, 3)) + 8 * np.eye(3)[labels]
    silhouettes = []
    for name, training_labels in (("clusters", labels), ("stripes", (features[:, 0] + features[:, 1] > 8).astype(int))):
        np.savez(data := tmp_path / f"{name}.npz", features=features, labels=training_labels)
        run = fastda.train("source_only", source=data, target=data, steps=60, out=tmp_path / name, quiet=True)
        silhouettes.append(compute_selection_metrics(fastda.load(run), features)["silhouette"])
    assert silhouettes[0] > 0.9 > silhouettes[1] + 0.3
