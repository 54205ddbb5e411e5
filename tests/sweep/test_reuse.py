import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastda.config import recipes
from fastda.config.io import format_toml, read_toml
from fastda.errors import UserError
from fastda.sweep import driver, identity, legacy, spec
from fastda.sweep.runs import RunIndex, execute_run
from tests.sweep.conftest import DEMO_TASK, TINY_SETTINGS

FORMAT_1_RUN = Path(__file__).parents[1] / "storage" / "format_1"
FORMAT_1_SWEEP = f"{DEMO_TASK}[methods.coda_bn]\nwidth = 6\nimage_size = 8\nsteps = 300\nlr = 0.01\n"


@pytest.fixture
def list_runs(write_sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, **overrides: RunIndex(
        spec.read_sweep(write_sweep(text), overrides=overrides), tmp_path / "out"
    ).list_runs()


def roll_array(file, key):
    with np.load(file) as saved:
        np.savez(file, **dict(saved) | {key: np.roll(saved[key], 1, 0)})


def override_defaults(monkeypatch, **values):
    entries = [*recipes.load_recipes(), {"when": {}, "set": values}]
    monkeypatch.setattr(recipes, "load_recipes", lambda: entries)


@pytest.mark.parametrize("file", ["source", "target", "test"])
@pytest.mark.parametrize("key", ["images", "labels"])
def test_changed_data_at_same_path_changes_run_identity(file, key, list_runs, array_task):
    text = f"{TINY_SETTINGS}{array_task}target_test = 'test.npz'\n[methods.source_only]"
    (before,) = list_runs(text)
    roll_array(f"{file}.npz", key)
    assert list_runs(text)[0].path != before.path
    with pytest.raises(UserError, match="changed since the sweep began"):
        execute_run(before)


def test_changed_default_changes_run_identity(list_runs, monkeypatch):
    (before,) = list_runs(f"{DEMO_TASK}[methods.vada]")
    override_defaults(monkeypatch, model="large")
    assert list_runs(f"{DEMO_TASK}[methods.vada]")[0].path != before.path
    assert list_runs(f"{DEMO_TASK}[methods.vada]", model="small")[0].path == before.path


def test_weights_file_is_identified_by_content(list_runs, tmp_path):
    def get_run_name(file, content):
        (tmp_path / file).write_text(content)
        return list_runs(f"{DEMO_TASK}[methods.dann]", weights=file)[0].name

    assert get_run_name("a.pt", "one") == get_run_name("b.pt", "one") != get_run_name("a.pt", "other")


def test_new_setting_at_default_preserves_run_identity():
    class ExtendedMethod(recipes.METHODS["vada"]):
        @dataclasses.dataclass(frozen=True)
        class Settings(recipes.METHODS["vada"].Settings):
            new: int = 1

    before = identity.get_identity_settings({"lr": 0.5}, recipes.METHODS["vada"])
    assert (
        identity.get_identity_settings({"lr": 0.5, "new": 1}, ExtendedMethod)
        == before
        != identity.get_identity_settings({"lr": 0.5, "new": 2}, ExtendedMethod)
    )


@pytest.mark.slow
def test_moved_data_and_corrupt_summary_do_not_retrain(list_runs, array_task, tmp_path):
    text = f"{TINY_SETTINGS}{array_task}[methods]\nsource_only = {{}}\nafter = {{ refines = 'source_only' }}"
    (run,) = list_runs(text)
    execute_run(run)
    accuracy = run.read_json("summary.json")["target_accuracy"]
    (tmp_path / "moved").mkdir()
    for file in tmp_path.glob("*.npz"):
        shutil.move(file, tmp_path / "moved")
    (run.path / "summary.json").write_text('{"target_accuracy": ')
    (relocated,) = list_runs(text, data_root="moved")
    assert (relocated.path, relocated.state) == (run.path, "started")
    execute_run(relocated)
    execute_run(refined := list_runs(text, data_root="moved")[1])
    assert relocated.read_json("summary.json")["target_accuracy"] == accuracy and refined.state == "finished"


@pytest.mark.slow
def test_run_identity_includes_additional_sources_and_labelled_target(list_runs, array_task, tmp_path, monkeypatch):
    shutil.copy("test.npz", "few.npz")
    task = array_task.replace('"source.npz"', '["source.npz", "test.npz"]') + "labelled_target = 'few.npz'\n"
    text = f"{TINY_SETTINGS}{task}[methods]\nsource_only = {{}}\nafter = {{ refines = 'source_only' }}"
    for stage in range(2):
        run = list_runs(text)[stage]
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path.parent)  # workers have another working directory
            execute_run(run)
    assert [run.state for run in list_runs(text)] == ["finished"] * 2
    for file in ("test.npz", "few.npz"):
        before = list_runs(text)[0].name
        roll_array(file, "labels")
        assert list_runs(text)[0].name != before


@pytest.fixture
def format_1_directory(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / driver.MARKER_FILE).touch()
    return shutil.copytree(FORMAT_1_RUN, tmp_path / "out" / "runs" / "coda_bn-digits-digits_photo-seed0-0123456789")


def test_format_1_run_is_reused_if_resolved_settings_match(format_1_directory, list_runs, monkeypatch):
    assert [(run.path, run.state) for run in list_runs(FORMAT_1_SWEEP)] == [(format_1_directory, "finished")]
    assert list_runs(FORMAT_1_SWEEP, lambda_p=0.5)[0].state == "new"
    override_defaults(monkeypatch, model="large")
    assert (
        list_runs(FORMAT_1_SWEEP)[0].state == "new"
        and list_runs(FORMAT_1_SWEEP, model="small")[0].path == format_1_directory
    )


def test_format_1_run_with_different_data_is_not_reused(format_1_directory, list_runs):
    (format_1_directory / "config.toml").write_text(
        format_toml(read_toml(format_1_directory / "config.toml") | {"target": "usps"})
    )
    assert list_runs(FORMAT_1_SWEEP)[0].state == "new"


def test_claimed_format_1_run_is_identified_by_data_fingerprint(
    format_1_directory, list_runs, write_sweep, monkeypatch
):
    monkeypatch.setattr(driver.cluster, "check_cluster", lambda address: None)
    list(driver.describe_dry_run(spec.read_sweep(write_sweep(FORMAT_1_SWEEP)), format_1_directory.parents[1]))
    assert not (format_1_directory / legacy.CLAIM_FILE).exists()
    table, failed = driver.run_sweep(spec.read_sweep(write_sweep(FORMAT_1_SWEEP)), format_1_directory.parents[1])
    assert (
        format_1_directory.name in table.format_csv()
        and not failed
        and list_runs(FORMAT_1_SWEEP)[0].path == format_1_directory
    )
    monkeypatch.setattr(identity.base, "hash_array", lambda labels: "other labels")
    assert list_runs(FORMAT_1_SWEEP)[0].state == "new"


BASELINE_ROWS = "[methods]\nvada = {}\nrefined = { refines = 'vada' }"
# The directory names that release 0.4.0 gives these two runs, for either value of `baseline`.
RELEASED_NAMES = ["vada-source-target-seed0-919ac0ac8282", "vada-source-target-seed0-dirt_t-cece09b1e1f4"]


def test_baseline_changes_run_identity_only_if_method_trains_one(list_runs, array_task):
    text = f"{TINY_SETTINGS}{array_task}[methods]\nvada = {{}}\nsource_only = {{}}"
    enabled, disabled = (list_runs(text, baseline=value) for value in (True, False))
    assert enabled[0].path != disabled[0].path and enabled[1].path == disabled[1].path


@pytest.mark.slow
@pytest.mark.parametrize("baseline", [True, False])
def test_format_2_run_and_refinement_are_reused_only_for_stored_baseline(baseline, list_runs, array_task):
    text, settings = f"{TINY_SETTINGS}{array_task}{BASELINE_ROWS}", {"lambda_b": 0, "baseline": baseline}
    for stage, name in enumerate(RELEASED_NAMES):
        run = list_runs(text, **settings)[stage]
        execute_run(run)
        run.path.rename(run.path.with_name(name))
    reused = [(run.path.name, run.state) for run in list_runs(text, **settings)]
    assert reused == [(name, "finished") for name in RELEASED_NAMES]
    (other,) = list_runs(text, **settings | {"baseline": not baseline})
    assert other.state == "new" and not other.path.exists()


def test_format_2_run_with_ids_as_classes_is_reused(list_runs, array_task):
    text = f"{TINY_SETTINGS}{array_task}[methods.source_only]"
    (with_ids,) = list_runs(text)
    with np.load("source.npz") as source:
        np.savez("source.npz", **dict(source), classes=["cat", "dog"])
    assert list_runs(text)[0].path != with_ids.path
    with_ids.path.mkdir(parents=True)
    assert list_runs(text)[0].path == with_ids.path
